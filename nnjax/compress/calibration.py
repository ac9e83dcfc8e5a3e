"""Calibration: choosing the range of each activation by running the float model on data."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.data.dataset import Dataset, as_examples_mask, require_finite_inputs
from nnjax.data.float_limits import find_lossy_features, require_float32_precision
from nnjax.data.mapped import as_examples, check_in_chunks, take
from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import as_float32
from nnjax.nn.layer import Context, Layer, masks_after, split_activation, with_masks
from nnjax.nn.model import Model, positional_inputs
from nnjax.nn.quantized.layer import Quantized
from nnjax.nn.traversal import Place, propagate, require_input_values
from nnjax.ops import fake_quant
from nnjax.ops.activations import activate
from nnjax.ops.masks import (
    Masks,
    common_mask,
    covers,
    expand_mask,
    input_masks,
    leading_masks,
    real_values,
    zero_padding,
)
from nnjax.patterns import KeyPath, subtree

METHODS = ("min_max", "percentile", "least_error")

_BATCH_SIZE, _BINS = 128, 4096
_KEPT_FRACTION = 0.9999  # by `percentile`, at each end
# The fractions of each extreme that `least_error` tries as an end of the range.
_CANDIDATES = np.geomspace(1 / 64, 1, 49)

# (low, high) for each tensor, by the path of its entry in the model's state.
Ranges = dict[KeyPath, Any]
# The wrapper of each layer that is to be quantised. It is a tuple, to be static under `jit`.
Wrappers = tuple[tuple[KeyPath, Quantized], ...]


@dataclasses.dataclass(frozen=True)
class Samples:
    """Validated inputs without labels, and their mask."""

    inputs: tuple[Any, ...]
    mask: Any = None

    @classmethod
    def of(cls, data: Any, mask: Any, model: Model, name: str) -> "Samples":
        """Validate `data`: an array, or a tuple with one for each of the model's inputs."""
        if isinstance(data, Dataset):
            data, mask = data.examples.inputs, data.examples.mask
        if isinstance(data, Samples):
            data, mask = data.inputs, data.mask
        with located(name):
            data = positional_inputs(model, data if type(data) is tuple else (data,))
            inputs = as_examples(data)
            if len(inputs) > len(model.example.symbols()):
                raise NnjaxError(
                    f"found {len(inputs)} arrays, more than the model has inputs. Give no labels."
                )
            model.example.require_like(inputs)
            if len(sizes := {len(x) for x in jax.tree.leaves(inputs)}) > 1 or 0 in sizes:
                raise NnjaxError("give each input the same number of examples, and at least one.")
            mask = None if mask is None else as_examples_mask(mask, inputs)
            require_finite_inputs(inputs, mask)
            require_float32_precision(model, find_lossy_features(data, mask=mask))
            check_in_chunks(functools.partial(require_input_values, model.network), inputs, mask)
        return cls(inputs, mask)

    @property
    def count(self) -> int:
        return len(jax.tree.leaves(self.inputs)[0])

    def batches(self) -> Iterator[tuple[Any, Any, np.ndarray]]:
        """Batches of (inputs, mask, real rows). A short last one is padded with its last row."""
        for start in range(0, self.count, _BATCH_SIZE):
            rows = start + np.arange(min(self.count, _BATCH_SIZE))
            inputs, mask = take((self.inputs, self.mask), np.minimum(rows, self.count - 1))
            yield inputs, mask, rows < self.count

    def outputs(self, model: Model) -> list[np.ndarray]:
        """The model's outputs for one batch of evenly spaced examples, to compare models by."""
        rows = np.linspace(0, self.count - 1, min(self.count, _BATCH_SIZE)).astype(int)
        inputs, mask = take((self.inputs, self.mask), rows)
        outputs = dataclasses.replace(model, precision="float32")(*inputs, mask=mask)
        return [np.asarray(y, np.float64) for y in jax.tree.leaves(outputs)]


def calibrate(
    model: Model, wrappers: Mapping[KeyPath, Quantized], samples: Samples, method: str
) -> tuple[Ranges, Ranges]:
    """Choose a range for each tensor of the layers that `wrappers` are to quantise.

    Returns:
        The ranges to quantise to, and the extremes that each tensor still reaches once those
        before it are clipped to their ranges. Training widens a range when it sees values beyond
        these extremes. For `min_max`, which clips nothing, the two are the same.
    """
    static = tuple(wrappers.items())

    def find_extremes(clip_to: Ranges) -> Ranges:
        found: Ranges = {}
        for batch in samples.batches():
            for path, uses in jax.device_get(_row_extremes(model, static, clip_to, *batch)).items():
                ends = [found.get(path, np.zeros(2, np.float32))]
                ends += [rows[real].ravel() for rows, real in uses]
                found[path] = np.array([f(np.concatenate(ends)) for f in (np.min, np.max)])
        return found

    extremes = find_extremes({})
    for (*layer, tensor), ends in extremes.items():
        if not np.isfinite(ends).all():
            raise NnjaxError(
                f"{'/'.join(layer)}: the calibration data gives its {tensor} values that are "
                "not finite. Check the data and the weights."
            )
    if method == "min_max":
        return extremes, extremes

    each = [_batch_histograms(model, static, extremes, *batch) for batch in samples.batches()]
    histograms = jax.tree.map(lambda *parts: np.sum(parts, 0, np.float64), *jax.device_get(each))
    ranges = {}
    for path, counts in histograms.items():
        edges = np.linspace(extremes[path][0], extremes[path][1], _BINS + 1)
        if method == "percentile":
            low, high = _percentile_range(edges, counts)
        else:
            low, high = _least_error_range(edges, counts, wrappers[path[:-1]].dtype)
        ranges[path] = np.array([min(low, 0), max(high, 0)], np.float32)
    reached = {path: [*ends, *ranges[path]] for path, ends in find_extremes(ranges).items()}
    return ranges, {path: (min(values), max(values)) for path, values in reached.items()}


@functools.partial(jax.jit, static_argnums=1)
def _row_extremes(model: Model, wrappers: Wrappers, clip_to: Ranges, *batch: Any) -> Ranges:
    """For each use of each tensor: the extremes of its rows, and which rows are not padding."""
    tensors = _record_tensors(model, dict(wrappers), clip_to, *batch)
    return {
        path: [(fake_quant.extremes(x, x.ndim - real.ndim), real) for x, real in uses]
        for path, uses in tensors.items()
    }


@functools.partial(jax.jit, static_argnums=1)
def _batch_histograms(
    model: Model, wrappers: Wrappers, extremes: Ranges, *batch: Any
) -> dict[KeyPath, jax.Array]:
    def histogram(ends: jax.Array, x: jax.Array, real: jax.Array) -> jax.Array:
        low, high = ends
        bins = jnp.clip((x - low) / jnp.maximum(high - low, 1e-30) * _BINS, 0, _BINS - 1)
        # Zeros do not count: they are many after a ReLU, and are always quantised exactly.
        counted = (expand_mask(real, x) & (x != 0)).astype(jnp.int32)
        return jnp.zeros(_BINS, jnp.int32).at[bins.astype(jnp.int32).ravel()].add(counted.ravel())

    return {
        path: jnp.stack([histogram(extremes[path], *use) for use in uses]).sum(0)
        for path, uses in _record_tensors(model, dict(wrappers), {}, *batch).items()
    }


def _record_tensors(
    model: Model,
    wrappers: Mapping[KeyPath, Quantized],
    clip_to: Ranges,
    inputs: Any,
    mask: Any,
    rows: jax.Array,
) -> dict[KeyPath, list[tuple[jax.Array, jax.Array]]]:
    """Run the float model on a batch, and record each tensor that is to be quantised.

    Each has a pair of (values, a mask over their leading axes) for every layer that shares it.
    A tensor with an entry in `clip_to` is clipped to that range after it is recorded.
    """
    recorded: dict[KeyPath, list[tuple[jax.Array, jax.Array]]] = {}

    def record(path: KeyPath, x: jax.Array, masks: Masks) -> jax.Array:
        x, steps, real = as_float32(x), common_mask(leading_masks(masks)), rows
        if steps is not None and covers(steps, x):
            real = expand_mask(rows, steps) & steps
        # An imported file hides padding from a maximum or a softmax behind float32's very end.
        seen = jnp.where(abs(x) == jnp.finfo(jnp.float32).max, 0, x)
        recorded.setdefault(path, []).append((seen, real))
        return jnp.clip(x, *clip_to[path]) if path in clip_to else x

    def run(place: Place, layer: Layer, inputs: Sequence[jax.Array], masks: Masks) -> Any:
        params, state = subtree(model.params, place.owner), subtree(model.state, place.owner)
        ctx, wrapper = with_masks(Context(precision="float32"), masks), wrappers.get(place.path)
        if wrapper is None:
            return layer.apply(params, state, *inputs, ctx=ctx)[0]
        names, activation = wrapper.tensor_names(len(inputs)), wrapper.unfused_activation
        if wrapper.quantizes_inputs:
            inputs = [record((*place.owner, f"input_{i}"), x, masks) for i, x in enumerate(inputs)]
        core = layer if activation == "none" else split_activation(layer)[0]
        y = core.apply(params, state, *inputs, ctx=ctx)[0]
        masks = masks_after(layer, masks, tuple(inputs), y)
        if "result" in names:
            y = record((*place.owner, "result"), y, masks)
        if "activated" in names:
            y = activate(y, activation, real_values(y, masks))
            y = record((*place.owner, "activated"), y, masks)
        return y

    masks = input_masks(inputs, mask)
    propagate(model.network, zero_padding(inputs, masks), run, masks)
    return recorded


def _percentile_range(edges: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The range of a histogram without the outliers at either end."""
    spare = (1 - _KEPT_FRACTION) * counts.sum()
    first = np.searchsorted(counts.cumsum(), spare, side="right")
    last = len(counts) - np.searchsorted(counts[::-1].cumsum(), spare, side="right")
    return (edges[first], edges[last]) if first < last else (edges[0], edges[-1])


def _least_error_range(edges: np.ndarray, counts: np.ndarray, dtype: str) -> tuple[float, float]:
    """The range with the least squared error: from clipping outside, and rounding inside."""
    centres = (edges[1:] + edges[:-1]) / 2
    low, high = edges[0] * _CANDIDATES[:, None], edges[-1] * _CANDIDATES[None, :]
    below, above = np.maximum(low - centres, 0), np.maximum(centres - high.T, 0)
    clipping = (below**2 @ counts)[:, None] + (above**2 @ counts)[None, :]
    step = np.maximum(-low, high) / 32767 if dtype == "int16" else (high - low) / 255
    best = np.unravel_index((clipping + counts.sum() * step**2 / 12).argmin(), clipping.shape)
    return low[best[0], 0], high[0, best[1]]
