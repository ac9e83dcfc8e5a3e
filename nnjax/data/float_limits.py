"""Checks that data fits the float types that a model computes in.

float32 lacks the precision for some features, such as timestamps, and float16 the range for others.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax import nn
from nnjax.data.mapped import Mapped, check_in_chunks, on_host, take
from nnjax.errors import Element, ElementError, NnjaxError, NonFiniteError
from nnjax.nn.layer import Layer, traits
from nnjax.nn.model import Model
from nnjax.nn.traversal import Place, leaf_layers, propagate, unwrap_time
from nnjax.ops.masks import covers, outside_padding
from nnjax.patterns import KeyPath, subtree

FLOAT16_MAX = float(np.finfo(np.float16).max)

# Rounding errors, as fractions of a feature's standard deviation.
_NOTICEABLE, _RUINOUS = 0.01, 0.1
# The rounding error that float32 arithmetic leaves on numbers of ordinary size.
_NOISE = 1e-6
_SAMPLED_VALUES, _SAMPLED_EXAMPLES = 2**16, 16


class LossyFeature(NamedTuple):
    """A feature that rounding to float32 changes by a noticeable fraction of its spread.

    Attributes:
        finding: The message that names it and says what happens to it.
        error: The largest rounding error.
        deviation: The standard deviation of the values as they were given.
        place: The position of its input, and its index on the last axis. None for a label.
    """

    finding: str
    error: float
    deviation: float
    place: tuple[int, int] | None = None


class Float16RangeError(ElementError, NonFiniteError):
    """An input value that would overflow in float16."""


def find_lossy_features(
    inputs: Any, labels: Any = None, mask: Any = None
) -> tuple[LossyFeature, ...]:
    """Find the features of a user's arrays that float32 cannot hold, from a sample of rows."""
    found = []
    for kind, tree in [("inputs", inputs), ("labels", labels)]:
        arrays = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, list))
        for position, array in enumerate(arrays):
            own = kind if len(arrays) == 1 else f"array {position} of the {kind}"
            for feature, values in _suspects(array, mask):
                if lossy := assess_rounding(f"feature {feature} of {own}", values):
                    place = (position, feature) if kind == "inputs" else None
                    found.append(lossy._replace(place=place))
    return tuple(found)


def assess_rounding(
    name: str, values: np.ndarray, advice: str = "", differ: bool = False
) -> LossyFeature | None:
    """Describe what rounding to float32 does to one feature, or give None if it does no harm.

    Args:
        name: What the message calls the feature.
        values: Float64 or integers, with none missing.
        advice: More for the message to suggest.
        differ: Whether the values are known to differ, perhaps by less than float64 can show.
    """
    exact = values.astype(np.float64)
    with np.errstate(over="ignore"):
        error = float(np.abs(exact - exact.astype(np.float32)).max(initial=0))
    if not 0 < error < np.inf:
        return None
    deviation = float((values - values.min()).std(dtype=np.float64))
    # 0.3 beside 0.30000000000000004 is a constant, but long ids may differ by as little.
    is_noise = values.dtype.kind == "f" and deviation <= 1e-15 * abs(exact[0]) < 1
    is_noise |= not deviation or (error < _NOISE and is_constant(exact[0], deviation))
    if (is_noise and not differ) or error <= _NOTICEABLE * deviation:
        return None
    finding = (
        f"{name} runs from {exact.min():.17g} to {exact.max():.17g}, and float32 would move such "
        f"values by up to {error:.3g}, which blurs their differences. Subtract a constant from it"
        f"{advice}."
    )
    return LossyFeature(finding, error, deviation)


def require_float_limits(
    model: Model, inputs: Any, mask: Any, lossy_features: Sequence[LossyFeature], target: str | None
) -> None:
    """Refuse inputs whose precision or range the model's float types cannot hold."""
    require_float32_precision(model, lossy_features)
    if model.precision == "float16" and not target:
        require_float16_inputs(model, inputs, mask)


def require_float32_precision(
    model: Model, lossy_features: Sequence[LossyFeature], *, is_training_set: bool = False
) -> None:
    """Refuse features whose rounding to float32 the model would notice.

    A few close timestamps do no harm to a model that was fitted to years of them, so the scale of
    its Standardize layer decides. Without one, only a whole training set can be judged, by its own
    spread.
    """
    scales = _fitted_scales(model) if lossy_features else {}
    for feature in lossy_features:
        if scale := scales.get(feature.place):
            if feature.error > _RUINOUS * scale:
                raise NnjaxError(feature.finding)
        elif is_training_set:
            refuse_or_warn(feature)


def require_float16_inputs(model: Model, inputs: Any, mask: Any) -> None:
    """Refuse a value that would overflow in the first layer, as an activation might hide that."""
    path, layer = _first_to_compute(model)
    x, *others = jax.tree.leaves(inputs)
    # Other layers, such as a norm or a user's own, may scale their input down in float32.
    if others or not (layer and (isinstance(layer, nn.Standardize) or traits(layer).casts_input)):
        return
    mean, reach, name = np.zeros(()), np.array(FLOAT16_MAX), "/".join(path) or layer.type_name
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
        wrong = outside_padding((x < low) | (x > high), mask)
        if wrong.any():
            first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise Float16RangeError(
                Element("inputs", first, x[first]),
                f", which is beyond float16's range ({FLOAT16_MAX:g}): {outcome}.",
            )

    check_in_chunks(refuse, on_host(x), mask)


def refuse_or_warn(lossy: LossyFeature | None) -> None:
    """Refuse a feature that rounding ruins, and warn of one that it only harms."""
    if lossy and lossy.error > _RUINOUS * lossy.deviation:
        raise NnjaxError(lossy.finding)
    if lossy:
        warnings.warn(lossy.finding, stacklevel=2)


def is_constant(mean: Any, deviation: Any) -> Any:
    """Whether values differ by no more than their last few bits in float32."""
    limits = np.finfo(np.float32)
    return deviation <= np.maximum(4 * limits.eps * np.abs(mean), limits.tiny)


def standardized_inputs(model: Model) -> dict[KeyPath, int | None]:
    """Map each Standardize layer's state to the model input that it takes, or to None."""
    found: dict[KeyPath, int | None] = {}

    def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], _: Any) -> Any:
        layer = unwrap_time(layer)
        if isinstance(layer.layer if isinstance(layer, nn.Quantized) else layer, nn.Standardize):
            found[place.owner] = inputs[0]
        return inputs[0] if traits(layer).is_identity else None

    propagate(model.network, model.example.symbols(), visit)
    return found


def _fitted_scales(model: Model) -> dict[tuple[int, int] | None, float]:
    """The scale that Standardize divides each feature by, keyed as `LossyFeature.place` is."""
    scales: dict[int, list[float]] = {}
    for path, position in standardized_inputs(model).items():
        state = subtree(model.state, path)
        if position is not None and state["fitted"]:
            scales.setdefault(position, state["scale"].tolist())
    return {(i, j): scale for i, own in scales.items() for j, scale in enumerate(own)}


def _suspects(array: Any, mask: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the features that vary little for their size, each with a sample of its values."""
    array = array if isinstance(array, Mapped | jax.Array) else np.asarray(array)
    if array.dtype.kind not in "fiu" or array.dtype.itemsize < 4 or array.dtype == np.float32:
        return
    size = max(math.prod(array.shape[1:]), 1)
    count = min(len(array), max(_SAMPLED_VALUES // size, _SAMPLED_EXAMPLES))
    rows = np.linspace(0, len(array) - 1, count, dtype=np.int64)
    sample = np.asarray(array[rows])
    is_masked = mask is not None and not isinstance(mask, tuple | dict) and covers(mask, array)
    features = sample.shape[-1] if sample.ndim > (mask.ndim if is_masked else 1) else 1
    sample = sample[take(mask, rows)] if is_masked else sample
    if sample.size:
        sample = sample.reshape(-1, features)
        with np.errstate(all="ignore"):
            is_suspect = sample.std(0) < 1e-4 * np.abs(sample.mean(0))
        for feature in np.flatnonzero(is_suspect).tolist():
            yield feature, sample[:, feature]


def _first_to_compute(model: Model) -> tuple[KeyPath, Layer | None]:
    """The first layer that does more than reshape its input, and its path."""
    for path, outer in leaf_layers(model.network):
        layer = unwrap_time(outer)
        if not (traits(layer).is_identity or isinstance(layer, nn.Flatten | nn.Reshape)):
            return path, layer
    return (), None
