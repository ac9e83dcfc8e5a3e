"""Standardising inputs and regression labels.

A model's `Standardize` layers are fitted to the training inputs, or to their log-mel features. Such
a model also gets a `Destandardize` layer after each regression output, fitted to the labels, so
that it trains on values near 1 and still predicts in the labels' units.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.data.anomalies import gives_its_error
from nnjax.data.dataset import Dataset, real_weights
from nnjax.data.feed import Feed
from nnjax.data.feed.iterables import IterableFeed
from nnjax.data.float_limits import FLOAT16_MAX, is_constant, standardized_inputs
from nnjax.data.mapped import on_host, take
from nnjax.distributed.hosts import Hosts
from nnjax.errors import NnjaxError
from nnjax.graph.ir import flatten
from nnjax.nn.graph import append_layer, can_append_to
from nnjax.nn.layer import Context, final_activation, traits
from nnjax.nn.model import Model, forward_with_masks
from nnjax.nn.traversal import leaf_layers, unwrap_time, unwrapped_layers
from nnjax.ops.masks import covers, expand_mask, is_sequence
from nnjax.ops.sample_weights import weights_over
from nnjax.patterns import KeyPath, subtree, with_subtree
from nnjax.train.checks import ends_linearly, iter_paired, paired_shapes
from nnjax.train.step.objective import LossTerm, Objective

_VALUES_AT_A_TIME = 2**20
# New layers give about 1, and Adam moves a weight by about its learning rate at each step.
_FAR_FROM_OUTPUTS = 100
_POSITIVE = ("relu", "softplus", "elu", "selu", "gelu", "tanh_gelu", "swish", "mish")


def unfitted_layers(model: Model) -> dict[KeyPath, nn.Standardize | nn.Destandardize]:
    """Find the Standardize and Destandardize layers that have seen no data yet."""
    return {
        path: layer
        for path, outer in leaf_layers(model.network)
        if isinstance(layer := unwrap_time(outer), nn.Standardize | nn.Destandardize)
        and not subtree(model.state, path).get("fitted", True)
    }


def require_fitted(model: Model) -> None:
    """Raise if a Standardize or Destandardize layer has seen no data yet."""
    for path, layer in unfitted_layers(model).items():
        if isinstance(layer, nn.Standardize) and _sound_features(model, path) is None:
            _input_of(model, path)  # raises a better error if the layer is not the first
        raise NnjaxError(
            f"the model's {type(layer).__name__} layer has seen no data. "
            "Fit it first: nnjax.fit(model, data, epochs=0, ...).model."
        )


def with_label_standardization(
    model: Model, objective: Objective, dataset: Dataset
) -> tuple[Model, Objective]:
    """If the inputs are about to be standardised, add `Destandardize` after unbounded outputs."""
    standardizes = any(isinstance(one, nn.Standardize) for one in unfitted_layers(model).values())
    may_regress = any(callable(one.loss) or one.loss in ("mse", "mae") for one in objective.terms)
    is_error = model.task.anomaly_quantile and gives_its_error(model)
    if is_error or not (standardizes and may_regress and can_append_to(model.network)):
        return model, objective
    for term, outputs, labels, mask in paired_shapes(objective, model, dataset.examples):
        if term.destandardized is not None or not _is_regression(term, outputs, labels):
            continue
        if (center := _may_center(model, objective, term)) is None:
            continue
        steps = [x.shape[1] for x in jax.tree.leaves(dataset.examples.inputs) if x.ndim > 2]
        ends_in_time = (outputs.ndim == 2 and outputs.shape[1] in steps) or (
            mask is not None and mask.ndim == outputs.ndim
        )
        layer = nn.Destandardize(per_feature=not ends_in_time, center=center)
        model = _with_last_layer(model, layer, term.output, objective.outputs or 1, outputs)
    return model, objective.for_network(model.network)


def fit_standardization(model: Model, objective: Objective, feed: Feed) -> Model:
    """Fit every unfitted layer, in one pass over the data."""
    if not (layers := unfitted_layers(model)):
        return model
    readers = {path: _reader(model, objective, path, layer) for path, layer in layers.items()}
    sums: dict[KeyPath, _Moments] = {}
    # Arrays are whole on every host, but of an iterable each has a part.
    hosts = feed.devices.hosts if isinstance(feed, IterableFeed) else Hosts()
    with hosts.sharing_errors():
        for dataset in feed.datasets():
            for path, read in readers.items():
                for own in (_Moments.of(rows) for rows in read(dataset) if len(rows.values)):
                    sums[path] = sums[path].joined(own) if path in sums else own
    state, forecast, of_inputs = model.state, model.task.forecast_features(), None
    for path, layer in layers.items():
        each = hosts.all_gather([np.asarray(x).tolist() for x in sums.get(path, ())])
        parts = [_Moments(*map(np.asarray, part)) for part in each if part]
        if not parts:
            raise NnjaxError("every step of the training data is padding. Check the lengths.")
        mean, scale = _constants(model, layer, functools.reduce(_Moments.joined, parts))
        shape = subtree(state, path)["mean"].shape
        if isinstance(layer, nn.Standardize) and len(mean) == len(model.task.features()):
            of_inputs = mean[forecast], scale[forecast]
        is_shifted = isinstance(layer, nn.Destandardize) and layer.center
        if is_shifted and forecast and of_inputs and shape[0] % len(forecast) == 0:
            # A forecast that repeats an input must give that very value.
            mean, scale = (np.resize(own, shape) for own in of_inputs)
        fitted = {"mean": jnp.full(shape, mean, jnp.float32), "fitted": jnp.array(True)}
        state = with_subtree(state, path, fitted | {"scale": jnp.full(shape, scale, jnp.float32)})
    return dataclasses.replace(model, state=state)


def require_reachable_labels(objective: Objective, model: Model, dataset: Dataset) -> None:
    """Check labels that are not standardised against float16 and against the model's outputs."""
    for term in objective.terms:
        if term.loss not in ("mse", "mae") or term.destandardized is not None:
            continue
        labels = _real_labels(objective, model, dataset, term)
        each = (np.abs(own) for own, _ in labels if own.size)
        sizes = [(own.max(), np.median(own[:: 1 + len(own) // 1024])) for own in each] or [(0, 0)]
        largest, usual = float(np.max(sizes, 0)[0]), float(np.median(sizes, 0)[1])
        if usual < _FAR_FROM_OUTPUTS and largest <= FLOAT16_MAX:
            continue
        name = f"the label {model.task.label[0]!r}" if len(model.task.label) == 1 else "a label"
        advice = (
            "Standardise it, with standardize = true under [data] for new layers, or with "
            "nn.Destandardize() as the last layer"
        )
        reached = _largest_output(model, dataset, term)
        if model.precision == "float16" and max(reached, FLOAT16_MAX) < largest:
            raise NnjaxError(
                f"{dataset.name}: {name} reaches {largest:g}, which is beyond float16's range "
                f'({FLOAT16_MAX:g}). {advice}; or use precision "bfloat16" or "float32".'
            )
        if usual >= _FAR_FROM_OUTPUTS * max(reached / 10, 1):
            warnings.warn(
                f"{dataset.name}: {name} is usually about {usual:.3g} in size, and the model gives "
                f"at most {reached:.3g}, so training may never reach it. {advice}.",
                stacklevel=2,
            )


class _Rows(NamedTuple):
    """A matrix of real values, with a positive weight for each row or with none."""

    values: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def of(cls, values: np.ndarray, mask: Any, weights: Any) -> Self:
        """Flatten all axes but the last. `mask` and `weights` cover leading ones, or are None."""

        def as_matrix(array: np.ndarray) -> np.ndarray:
            real = array if mask is None else array[mask]
            return real.reshape(-1, real.shape[-1] if real.ndim > 1 else 1)

        if weights is None:
            return cls(as_matrix(values), None)
        weights = as_matrix(np.broadcast_to(expand_mask(weights, values), values.shape)).max(1)
        return cls(as_matrix(values)[weights > 0], weights[weights > 0])

    def as_one_column(self) -> Self:
        weights = None if self.weights is None else self.weights.repeat(self.values.shape[1])
        return type(self)(self.values.reshape(-1, 1), weights)


class _Moments(NamedTuple):
    """The sums of some rows' offsets from an origin, and of their squares, in float64.

    Measuring from a real row keeps large values exact, and a constant's variance zero.
    """

    rows: Any
    origin: np.ndarray
    offsets: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, rows: _Rows) -> Self:
        values, weights = rows
        origin = values[0].astype(np.float64)
        offsets = values - origin
        weighted = offsets if weights is None else offsets * weights[:, None]
        count = len(values) if weights is None else weights.sum(dtype=np.float64)
        return cls(count, origin, weighted.sum(0), np.einsum("ij,ij->j", weighted, offsets))

    def joined(self, other: Self) -> Self:
        shift = other.origin - self.origin
        return self._replace(
            rows=self.rows + other.rows,
            offsets=self.offsets + other.offsets + other.rows * shift,
            squares=self.squares + other.squares + shift * (2 * other.offsets + other.rows * shift),
        )


def _constants(model: Model, layer: nn.Layer, sums: _Moments) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the scale to give the layer."""
    offset = sums.offsets / sums.rows
    mean = sums.origin + offset
    deviation = np.sqrt(np.maximum(sums.squares / sums.rows - offset**2, 0))
    if isinstance(layer, nn.Destandardize) and not layer.center:
        mean, deviation = np.zeros_like(mean), np.hypot(mean, deviation)
    # What is left of a constant is rounding noise, which must not be scaled up.
    scale = np.where(is_constant(mean, deviation), np.maximum(deviation, 1), deviation)
    # Categories stay 0 or 1: scaled up, a rare one would take most of an integer input's range.
    is_category = np.array([category is not None for _, category in model.task.features()])
    if isinstance(layer, nn.Standardize) and is_category.shape == mean.shape:
        return np.where(is_category, 0, mean), np.where(is_category, 1, scale)
    return mean, scale


def _reader(model: Model, objective: Objective, path: KeyPath, layer: nn.Layer) -> Any:
    """A function from a data set to the rows that the layer is fitted to, some at a time."""
    if isinstance(layer, nn.Standardize):
        if (features := _sound_features(model, path)) is not None:
            return functools.partial(_real_features, features=features)
        return functools.partial(_real_inputs, index=_input_of(model, path))
    term = next((term for term in objective.terms if term.destandardized == path), None)
    if term is None:
        raise NnjaxError(
            "Destandardize is fitted to the labels, but no regression loss scores its output. "
            "Make it the last layer, or remove it."
        )
    width = len(subtree(model.state, path)["mean"])

    def read(dataset: Dataset) -> Iterator[_Rows]:
        for rows in _real_labels(objective, model, dataset, term):
            yield rows if rows.values.shape[1] == width else rows.as_one_column()

    return read


def _input_of(model: Model, path: KeyPath) -> int:
    if (index := standardized_inputs(model)[path]) is None:
        raise NnjaxError(
            "Standardize is fitted to the data itself, but other layers come before it. "
            "Make it the first layer, or put it after LogMel."
        )
    return index


def _sound_features(model: Model, path: KeyPath) -> Model | None:
    """The model up to an unfitted layer, if that gets features of sound that no weight changes.

    The layer itself is included, since it does nothing yet.
    """
    if not any(traits(layer).takes_sound for layer in unwrapped_layers(model.network).values()):
        return None
    part = model.up_to("/".join(path))
    has_sound = any(traits(layer).takes_sound for layer in unwrapped_layers(part.network).values())
    is_fixed = not jax.tree.leaves(part.params) and len(unfitted_layers(part)) == 1
    return part if has_sound and is_fixed else None


def _real_features(dataset: Dataset, features: Model) -> Iterator[_Rows]:
    inputs, _, mask, _, weights = on_host(dataset.examples)
    x = max(jax.tree.leaves(inputs), key=lambda x: x[:1].size)
    examples = max(min(_VALUES_AT_A_TIME // max(x[:1].size, 1), len(x)), 1)
    for start in range(0, len(x), examples):
        rows = np.arange(start, start + examples).clip(max=len(x) - 1)  # one shape, to compile once
        found = jax.device_get(_with_mask(features, *take((inputs, mask), rows)))
        values, real, own = take((*found, take(weights, rows)), slice(len(x) - start))
        own = None if own is None else weights_over(real_weights(own, real), values.shape[:-1])
        yield _Rows.of(values, real, own)


@jax.jit
def _with_mask(model: Model, inputs: tuple[Any, ...], mask: Any) -> tuple[jax.Array, Any]:
    parts = model.network, model.params, model.state
    output, _, output_mask = forward_with_masks(*parts, inputs, Context(mask=mask))
    return output, output_mask


def _real_inputs(dataset: Dataset, index: int) -> Iterator[_Rows]:
    inputs, _, mask, _, weights = on_host(dataset.examples)
    x = jax.tree.leaves(inputs)[index]
    is_masked = mask is not None and is_sequence(x, inputs)
    if is_masked and mask.ndim == x.ndim:
        raise NnjaxError(
            f"{dataset.name}: Standardize needs an axis of features after the masked ones."
        )
    examples = max(_VALUES_AT_A_TIME // max(x[:1].size, 1), 1)
    for start in range(0, len(x), examples):
        values, real, own = take((x, mask, weights), slice(start, start + examples))
        own = None if own is None else weights_over(real_weights(own, real), values.shape[:-1])
        yield _Rows.of(values, real if is_masked else None, own)


def _real_labels(
    objective: Objective, model: Model, dataset: Dataset, term: LossTerm
) -> Iterator[_Rows]:
    """Yield a term's unpadded labels as rows, with a column for each output if they fit."""
    for compared, weights in iter_paired(objective, model, dataset):
        _, outputs, own, mask = compared[objective.terms.index(term)]
        own = np.asarray(jax.tree.leaves(own)[0])
        own = own.reshape(outputs.shape) if own.size == outputs.size else own[..., None]
        mask = np.asarray(mask) if mask is not None and covers(mask, own) else None
        yield _Rows.of(own, mask, None if weights is None else weights_over(weights, own.shape))


def _largest_output(model: Model, dataset: Dataset, term: LossTerm) -> float:
    inputs, mask = take((dataset.examples.inputs, dataset.examples.mask), slice(32))
    outputs = model(*inputs, mask=mask)
    return float(np.abs(outputs if term.output is None else outputs[term.output]).max())


def _is_regression(term: LossTerm, outputs: Any, labels: Any) -> bool:
    """Whether the loss grows with the error and depends on nothing else, as Huber's does."""
    if not (hasattr(outputs, "shape") and hasattr(labels, "shape")) or outputs.size != labels.size:
        return False
    if not callable(function := term.loss):
        return term.loss in ("mse", "mae")

    def loss(label: int, error: int) -> float:
        given = jnp.full(outputs.shape, label + error, np.float32)
        return float(function(given, jnp.full(labels.shape, label, labels.dtype)).mean())

    at_one, at_five = ([loss(label, error) for error in (-1, 0, 1)] for label in (1, 5))
    return at_one[0] > at_one[1] < at_one[2] and np.allclose(at_one, at_five)


def _may_center(model: Model, objective: Objective, term: LossTerm) -> bool | None:
    """Decide how to standardise an output: True to shift and scale it, False to only scale it.

    An output that is meant to be positive is only scaled. None leaves it as it is, because it is
    bounded or its user has already scaled it.
    """
    graph = flatten(model)
    earlier = jax.eval_shape(objective.example_outputs, model)[: term.output] if term.output else ()
    op = graph.producer(graph.outputs[len(jax.tree.leaves(earlier))])
    while op and op.traits.keeps_range:
        op = graph.producer(op.inputs[0])
    if op is None:
        return None
    bias = op.params.get("bias", 0) if isinstance(op.params, dict) else 0
    if np.abs(np.asarray(bias, float)).max() > 1:
        return None
    activation = final_activation(op.wrapped) or "none"
    if activation in _POSITIVE:
        return False
    if activation not in ("none", "leaky_relu"):
        return None
    has_weights = bool(jax.tree.leaves(op.params))
    return op.traits.ends_linearly or (has_weights and ends_linearly(model, term.output)) or None


def _with_last_layer(
    model: Model, layer: nn.Layer, output: int | None, outputs: int, like: Any
) -> Model:
    network, state = append_layer(model.network, layer, output, outputs), model.state
    (path,) = (
        path
        for path, own in leaf_layers(network)
        if isinstance(unwrap_time(own), nn.Destandardize) and not subtree(state, path)
    )
    state = with_subtree(state, path, layer.init(jax.random.key(0), like)[1])
    return dataclasses.replace(model, network=network, state=state)
