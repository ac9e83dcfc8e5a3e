"""Whether data fits the float types that a model computes in."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnjax import nn
from nnjax.data.dataset import Dataset
from nnjax.data.mapped import check_in_pieces, on_host
from nnjax.data.rounding import require_digits
from nnjax.errors import NonFiniteError, listing, located
from nnjax.nn.dense import Product
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model
from nnjax.nn.structure import Path, single_layers, subtree, undistributed
from nnjax.ops.masks import covers, spread

FLOAT16_MOST = float(np.finfo(np.float16).max)


def require_within_types(model: Model, dataset: Dataset, target: str | None = None) -> None:
    """Refuse inputs whose digits or size the model's float types cannot hold."""
    with located(dataset.name):
        require_digits(model, dataset.blurs)
        if model.precision == "float16" and not target:
            require_float16_inputs(model, dataset.examples.inputs, dataset.examples.mask)


def require_float16_inputs(
    model: Model, inputs: Any, mask: Any, cell: Callable[..., str] | None = None
) -> None:
    """Refuse a value that would overflow on its way in, since an activation might hide that.

    Args:
        cell: Says where the value at an index came from, if that was no array.
    """
    path, layer = _first_to_compute(model)
    x, *others = jax.tree.leaves(inputs)
    # Others, such as a norm or a user's own, may bring their input down in float32.
    if others or not isinstance(layer, nn.Standardize | Product | nn.RNN | nn.LSTM | nn.GRU):
        return
    mean, reach, name = np.zeros(()), np.array(FLOAT16_MOST), "/".join(path) or layer.type_name
    outcome = (
        f"the input of {name}, in float16, is not finite. Correct it, standardise the inputs "
        '(nn.Standardize, or standardize = true under [data]), or use precision "bfloat16"'
    )
    if isinstance(layer, nn.Standardize):
        state = subtree(model.state, path)
        if not state["fitted"] or state["mean"].shape != x.shape[-1:]:
            return
        mean, reach = np.asarray(state["mean"], float), reach * np.asarray(state["scale"], float)
        outcome = "it lies that far out even when standardised. Correct it"
    low, high = mean - reach, mean + reach

    def refuse(x: np.ndarray, mask: Any) -> None:
        if not x.size or low.max() <= x.min() <= x.max() <= high.min():
            return
        wrong = (x < low) | (x > high)
        if mask is not None and covers(mask, x):
            wrong &= spread(np.asarray(mask), x)
        if wrong.any():
            first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            value = cell(*first) if cell else f"inputs[{listing(first)}] is {x[first]!s}"
            raise NonFiniteError(
                f"{value}, which is beyond float16's range ({FLOAT16_MOST:g}): {outcome}."
            )

    check_in_pieces(refuse, on_host(x), mask)


def _first_to_compute(model: Model) -> tuple[Path, Layer | None]:
    for path, outer in single_layers(model.network):
        layer = undistributed(outer)
        if not isinstance(layer, nn.Dropout | nn.Flatten | nn.Reshape | nn.StopGradient):
            return path, layer
    return (), None
