"""Choosing each tensor's range from the values that data gives it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.data.dataset import Dataset, as_examples_mask, require_finite_inputs
from nnjax.data.mapped import as_examples, check_in_pieces, take
from nnjax.data.rounding import blurs_in, require_digits
from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import widened
from nnjax.nn.layer import Context, Layer, masks_after, with_masks
from nnjax.nn.model import Model
from nnjax.nn.quantized import Quantized
from nnjax.nn.structure import Path, Place, require_input_values, subtree, trace
from nnjax.ops.activations import activate
from nnjax.ops.masks import (
    Masks,
    common_mask,
    covers,
    input_masks,
    leading_masks,
    spread,
    zero_padding,
)
from nnjax.ops.rearranged import real_values

METHODS = ("min_max", "percentile", "least_error")

_BATCH_SIZE, _BINS = 128, 4096
_KEPT_SHARE = 0.9999
_CANDIDATES = np.geomspace(1 / 64, 1, 49)

Ranges = dict[Path, Any]  # the two ends of each


@dataclasses.dataclass(frozen=True)
class Samples:
    """Inputs without labels."""

    inputs: tuple[Any, ...]
    mask: Any = None

    @classmethod
    def of(cls, data: Any, mask: Any, model: Model, name: str) -> "Samples":
        """An array, or a tuple with one for each input."""
        if isinstance(data, Dataset):
            data, mask = data.examples.inputs, data.examples.mask
        if isinstance(data, Samples):
            data, mask = data.inputs, data.mask
        with located(name):
            inputs = as_examples(data if type(data) is tuple else (data,))
            if len(inputs) > len(model.example.symbols()):
                raise NnjaxError(
                    f"found {len(inputs)} arrays, more than the model has inputs. Give no labels."
                )
            model.example.require_like(inputs)
            if len(sizes := {len(x) for x in jax.tree.leaves(inputs)}) > 1 or 0 in sizes:
                raise NnjaxError("give each input the same number of examples, and at least one.")
            mask = None if mask is None else as_examples_mask(mask, inputs)
            require_finite_inputs(inputs, mask)
            require_digits(model, blurs_in(data, mask=mask))
            check_in_pieces(functools.partial(require_input_values, model.network), inputs, mask)
        return cls(inputs, mask)

    def batches(self) -> Iterator[tuple[Any, Any, np.ndarray]]:
        """Inputs, mask and real rows, all of one size: the last batch repeats its last row."""
        count = len(jax.tree.leaves(self.inputs)[0])
        for start in range(0, count, _BATCH_SIZE):
            rows = start + np.arange(min(count, _BATCH_SIZE))
            inputs, mask = take((self.inputs, self.mask), np.minimum(rows, count - 1))
            yield inputs, mask, rows < count


def calibrate(
    model: Model, integer: Mapping[Path, Quantized], samples: Samples, method: str
) -> tuple[Ranges, Ranges]:
    """The range of each tensor of the `integer` layers, and the extremes that reach it.

    Ranges come from the float model's values. The extremes are those that are left once the
    tensors before have been clipped to their ranges, and are what training compares with.
    """
    plan = tuple(integer.items())

    def extremes(limits: Ranges) -> Ranges:
        each = [_extremes(model, plan, limits, *batch) for batch in samples.batches()]
        return jax.tree.map(lambda *parts: np.array([np.min(parts), np.max(parts)]), *each)

    ends = extremes({})
    for path, (low, high) in ends.items():
        if not np.isfinite([low, high]).all():
            raise NnjaxError(
                f"{'/'.join(path[:-1])}: the calibration data gives its {path[-1]} values that are "
                "not finite. Check the data and the weights."
            )
    if method == "min_max":
        return ends, ends
    each = [jax.device_get(_counts(model, plan, ends, *batch)) for batch in samples.batches()]
    counts = jax.tree.map(lambda *parts: np.sum(parts, 0, np.float64), *each)
    ranges = {}
    for path, (low, high) in ends.items():
        edges, dtype = np.linspace(low, high, _BINS + 1), integer[path[:-1]].dtype
        if method == "percentile":
            ranges[path] = _without_outliers(edges, counts[path])
        else:
            ranges[path] = _with_least_error(edges, counts[path], dtype)
    limits = {
        path: np.array([min(low, 0), max(high, 0)], np.float32)
        for path, (low, high) in ranges.items()
    }
    reached = {path: [*own, *limits[path]] for path, own in extremes(limits).items()}
    return limits, {path: (min(values), max(values)) for path, values in reached.items()}


Plan = tuple[tuple[Path, Quantized], ...]


@functools.partial(jax.jit, static_argnums=1)
def _extremes(model: Model, plan: Plan, limits: Ranges, *batch: Any) -> dict[Path, jax.Array]:
    def ends(x: jax.Array, real: jax.Array) -> jax.Array:
        # A vectorised maximum can miss a NaN.
        found = jnp.stack([x.min(initial=0, where=real), x.max(initial=0, where=real)])
        return jnp.where(jnp.isnan(x).any(where=real), jnp.nan, found)

    tensors = _tensors(model, dict(plan), limits, *batch).items()
    return {path: jnp.stack([ends(*use) for use in uses]) for path, uses in tensors}


@functools.partial(jax.jit, static_argnums=1)
def _counts(model: Model, plan: Plan, ends: Any, *batch: Any) -> dict[Path, jax.Array]:
    """Zeros are left out: they are many after a ReLU, and every grid holds them exactly."""

    def histogram(ends: jax.Array, x: jax.Array, real: jax.Array) -> jax.Array:
        low, high = ends
        bins = jnp.clip((x - low) / jnp.maximum(high - low, 1e-30) * _BINS, 0, _BINS - 1)
        counted = (real & (x != 0)).astype(jnp.int32)
        return jnp.zeros(_BINS, jnp.int32).at[bins.astype(jnp.int32).ravel()].add(counted.ravel())

    tensors = _tensors(model, dict(plan), {}, *batch).items()
    return {
        path: jnp.stack([histogram(ends[path], *use) for use in uses]).sum(0)
        for path, uses in tensors
    }


def _tensors(
    model: Model,
    integer: Mapping[Path, Quantized],
    limits: Ranges,
    inputs: Any,
    mask: Any,
    rows: jax.Array,
) -> dict[Path, list[tuple[jax.Array, jax.Array]]]:
    """Each tensor's values and where they are real, once for each layer that shares it.

    A tensor that has `limits` is passed on clipped to them.
    """
    found: dict[Path, list[tuple[jax.Array, jax.Array]]] = {}

    def visit(place: Place, layer: Layer, inputs: Sequence[jax.Array], masks: Masks) -> Any:
        params, state = subtree(model.params, place.home), subtree(model.state, place.home)
        ctx, wrapper = with_masks(Context(precision="float32"), masks), integer.get(place.path)
        if wrapper is None:
            return layer.apply(params, state, *inputs, ctx=ctx)[0]
        names = wrapper._tensors(len(inputs))

        def noted(name: str, x: jax.Array, masks: Masks) -> jax.Array:
            if name not in names:
                return x
            x, own, path = widened(x), common_mask(leading_masks(masks)), (*place.home, name)
            real = spread(rows, x) & (
                spread(own, x) if own is not None and covers(own, x) else True
            )
            found.setdefault(path, []).append((x, real))
            return jnp.clip(x, *limits[path]) if path in limits else x

        core = layer if wrapper._unfused == "none" else layer._without_activation()[0]
        inputs = [noted(f"input_{i}", x, masks) for i, x in enumerate(inputs)]
        result = core.apply(params, state, *inputs, ctx=ctx)[0]
        after = masks_after(layer, masks, tuple(inputs), result)
        result = noted("result", result, after)
        activated = activate(result, wrapper._unfused, real_values(result, after))
        return noted("activated", activated, after)

    masks = input_masks(inputs, mask)
    trace(model.network, zero_padding(inputs, masks), visit, masks)
    return found


def _without_outliers(edges: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    spare = (1 - _KEPT_SHARE) * counts.sum()
    first = np.searchsorted(counts.cumsum(), spare, side="right")
    last = len(counts) - np.searchsorted(counts[::-1].cumsum(), spare, side="right")
    return (edges[first], edges[last]) if first < last else (edges[0], edges[-1])


def _with_least_error(edges: np.ndarray, counts: np.ndarray, dtype: str) -> tuple[float, float]:
    """The ends that give the least squared error: of clipping outside, and of rounding inside."""
    centres = (edges[1:] + edges[:-1]) / 2
    low, high = edges[0] * _CANDIDATES[:, None], edges[-1] * _CANDIDATES[None, :]
    below, above = np.maximum(low - centres, 0), np.maximum(centres - high.T, 0)
    clipping = (below**2 @ counts)[:, None] + (above**2 @ counts)[None, :]
    step = np.maximum(-low, high) / 32767 if dtype == "int16" else (high - low) / 255
    best = np.unravel_index((clipping + counts.sum() * step**2 / 12).argmin(), clipping.shape)
    return low[best[0], 0], high[0, best[1]]
