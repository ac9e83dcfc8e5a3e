"""Noticing features, such as timestamps, whose differences float32 cannot hold."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax import nn
from nnjax.data.mapped import Mapped, take
from nnjax.errors import NnjaxError
from nnjax.nn.model import Model
from nnjax.nn.structure import Path, Place, subtree, trace, undistributed
from nnjax.ops.masks import covers

# Rounding errors, as fractions of a feature's standard deviation.
_NOTICEABLE, _RUINOUS = 0.01, 0.1
# What float32 arithmetic leaves on numbers of ordinary size.
_NOISE = 1e-6
_SAMPLED_VALUES, _SAMPLED_EXAMPLES = 2**16, 16


class Blur(NamedTuple):
    """A feature that rounding to float32 changes by a noticeable part of its spread.

    Attributes:
        finding: Which it is and what happens to it, for a message.
        error: The most that a value moves.
        deviation: The standard deviation of the values as they were given.
        place: The position of its input, and its own on the last axis. None for a label.
    """

    finding: str
    error: float
    deviation: float
    place: tuple[int, int] | None = None


def is_constant(mean: Any, deviation: Any) -> Any:
    """Whether values differ by no more than their last few bits in float32."""
    limits = np.finfo(np.float32)
    return deviation <= np.maximum(4 * limits.eps * np.abs(mean), limits.tiny)


def blur_of(name: str, values: np.ndarray, advice: str = "", differ: bool = False) -> Blur | None:
    """`values` are float64 or integers, with none missing. They may `differ` beyond float64."""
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
    return Blur(finding, error, deviation)


def blurs_in(inputs: Any, labels: Any = None, mask: Any = None) -> tuple[Blur, ...]:
    """Those of arrays as the user gave them, judged by a sample of their examples."""
    found = []
    for kind, tree in [("inputs", inputs), ("labels", labels)]:
        arrays = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, list))
        for position, array in enumerate(arrays):
            own = kind if len(arrays) == 1 else f"array {position} of the {kind}"
            for feature, values in _suspects(array, mask):
                if blur := blur_of(f"feature {feature} of {own}", values):
                    place = (position, feature) if kind == "inputs" else None
                    found.append(blur._replace(place=place))
    return tuple(found)


def _suspects(array: Any, mask: Any) -> Iterator[tuple[int, np.ndarray]]:
    """The features that vary little beside their size, each with a sample of its real values."""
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


def require_told_apart(blur: Blur | None) -> None:
    """Standardising cannot bring back what float32 has lost of a timestamp or a long id."""
    if blur and blur.error > _RUINOUS * blur.deviation:
        raise NnjaxError(blur.finding)
    if blur:
        warnings.warn(blur.finding, stacklevel=2)


def require_digits(model: Model, blurs: Iterable[Blur], *, is_training_set: bool = False) -> None:
    """Refuse rounding that the model would notice.

    A few close timestamps do no harm to a model that was fitted to years of them, so its scale
    decides. Where it has none yet, only a whole training set can speak for itself.
    """
    for blur in blurs:
        if scale := _fitted_scale(model, blur):
            if blur.error > _RUINOUS * scale:
                raise NnjaxError(blur.finding)
        elif is_training_set:
            require_told_apart(blur)


def standardized_inputs(model: Model) -> dict[Path, int | None]:
    """Each Standardize layer's state, and the input that it takes; None after other layers."""
    found: dict[Path, int | None] = {}

    def visit(place: Place, layer: nn.Layer, inputs: tuple[Any, ...], _: Any) -> None:
        layer = undistributed(layer)
        if isinstance(layer.layer if isinstance(layer, nn.Quantized) else layer, nn.Standardize):
            found[place.home] = inputs[0]

    trace(model.network, model.example.symbols(), visit)
    return found


def _fitted_scale(model: Model, blur: Blur) -> float | None:
    position, feature = blur.place or (None, 0)
    for path, own in standardized_inputs(model).items():
        state = subtree(model.state, path)
        if own is not None and own == position and state["fitted"]:
            return float(state["scale"][feature]) if feature < len(state["scale"]) else None
    return None
