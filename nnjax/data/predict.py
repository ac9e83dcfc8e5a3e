"""A model's outputs for a whole data set, computed in batches."""

from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import require_finite_inputs
from nnjax.data.float_limits import find_lossy_features, require_float_limits
from nnjax.data.mapped import counting_from
from nnjax.errors import NnjaxError, listing, require_integer
from nnjax.nn.inputs import as_array, as_arrays
from nnjax.nn.layer import traits
from nnjax.nn.model import Model, positional_inputs, require_model
from nnjax.nn.traversal import leaf_layers
from nnjax.ops.masks import as_input_mask


def predict(
    model: Model,
    inputs: Any,
    *,
    batch_size: int | None = None,
    mask: Any = None,
    target: str | None = None,
) -> Any:
    """Compute a model's outputs in batches, so that only one batch's activations are in memory.

    Args:
        model: The model. As in `model(x)`, it runs without dropout and in its own precision.
        inputs: An array with the batch axis first, or a tuple of them for several inputs. A
            memory-mapped array is read one batch at a time.
        batch_size: How many examples to take at a time. The default is 256, or the `batch_size`
            of an NNTrainer .ini whose `normalization` spans the batch.
        mask: (batch, time) booleans, or lengths.
        target: A device runtime to compute as, as in `model(x, target=...)`.

    Returns:
        What `model(x)` gives, as NumPy arrays.

    Raises:
        NnjaxError: If the inputs do not fit the model, or an output is not finite.

    >>> from nnjax import nn
    >>> x = np.zeros((1000, 5))
    >>> predict(Model.create(nn.FullyConnected(3), x[:1]), x).shape
    (1000, 3)
    """
    require_model(model)
    batch_size = inference_batch_size(model, batch_size)
    data = jax.tree.map(
        lambda x: x if hasattr(x, "shape") else as_array(x),
        (positional_inputs(model, inputs if isinstance(inputs, tuple) else (inputs,)), mask),
        is_leaf=lambda node: isinstance(node, list),
    )
    count, outputs = _example_count(data), None
    for start in range(0, count, batch_size):
        rows = slice(start, min(start + batch_size, count))
        with counting_from(start):
            x, own_mask = jax.tree.map(lambda array, rows=rows: array[rows], data)
            _require_usable(model, x, own_mask, target)
            batch = jax.device_get(model(*x, mask=own_mask, target=target))
        if outputs is None:
            outputs = jax.tree.map(lambda y: np.empty((count, *y.shape[1:]), y.dtype), batch)
        for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(batch), strict=True):
            _require_finite(part, start, "float32" if target else model.precision)
            whole[rows] = part
    return outputs


def inference_batch_size(model: Model, asked: int | None = None) -> int:
    """The batch size outside training: the one asked for, else the model's own, else 256."""
    if asked is not None:
        require_integer("batch_size", asked)
        return asked
    fixed = (traits(layer).fixed_batch_size for _, layer in leaf_layers(model.network))
    return next(filter(None, fixed), 256)


def _require_usable(model: Model, given: Any, mask: Any, target: str | None) -> None:
    """Refuse inputs that an activation could turn into finite but meaningless outputs."""
    inputs = as_arrays(given)
    model.example.require_like(inputs)
    mask = None if mask is None else as_input_mask(mask, inputs)
    require_finite_inputs(inputs, mask)
    require_float_limits(model, inputs, mask, find_lossy_features(given, mask=mask), target)


def _example_count(data: Any) -> int:
    shapes = [x.shape for x in jax.tree.leaves(data)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in [(), (0,)]:
        raise NnjaxError(
            f"the inputs and their mask have shape {listing(shapes)}. "
            "Give each the same number of examples, one or more, on its first axis."
        )
    return shapes[0][0]


def _require_finite(outputs: np.ndarray, start: int, precision: str) -> None:
    for row in np.flatnonzero(~np.isfinite(outputs.reshape(len(outputs), -1)).all(1))[:1]:
        raise NnjaxError(
            f"example {start + row} gives outputs that are not finite in {precision}. "
            "Check it for values far outside those seen in training."
        )
