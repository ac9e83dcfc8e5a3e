"""Windows that slide over the axes between batch and channels, for convolution and pooling."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.errors import NnjaxError, any_batch
from nnjax.limits import require_count
from nnjax.ops import packing
from nnjax.ops.masks import expand_mask

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

PADDINGS = ("valid", "same", "causal")


class Window(NamedTuple):
    """A sliding window, with one entry for each spatial axis. Padding is (before, after)."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def example_axes(self) -> int:
        """The number of axes in one example: the spatial ones, and the channels."""
        return len(self.size) + 1

    def positions(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """Count the positions at which the window fits along axes of these lengths."""
        axes = zip(lengths, self.spans, self.stride, self.padding, strict=True)
        return tuple((n + sum(pad) - span) // stride + 1 for n, span, stride, pad in axes)


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * rank


def unpadded(size: Sizes, stride: Sizes = 1, dilation: Sizes = 1) -> Window:
    size = per_axis(size, 1)
    rank = len(size)
    return Window(size, per_axis(stride, rank), per_axis(dilation, rank), ((0, 0),) * rank)


def padded(window: Window, padding: Padding, totals: Sequence[int]) -> Window:
    """Set a window's padding, from numbers or from a name and each axis's total.

    `same` splits a total, with the odd cell last. `causal` puts all of the first axis's in front.
    """
    if not isinstance(padding, str):
        pairs = tuple(per_axis(p, 2) for p in per_axis(padding, len(totals)))
    elif padding == "valid":
        pairs = ((0, 0),) * len(totals)
    else:
        pairs = tuple((total // 2, total - total // 2) for total in totals)
        pairs = ((totals[0], 0), *pairs[1:]) if padding == "causal" else pairs
    return window._replace(padding=pairs)


def resolve(
    shape: Sequence[int], size: Sizes, stride: Sizes, dilation: Sizes, padding: Padding
) -> Window:
    """Make the window for an input of `shape`, and check that it fits."""
    window = unpadded(size, stride, dilation)
    require_rank(shape, window)
    lengths = shape[1:-1]
    totals = [
        max(span - (n % step or step), 0)
        for n, span, step in zip(lengths, window.spans, window.stride, strict=True)
    ]
    if padding == "causal":
        totals[0] = window.spans[0] - 1
    window = padded(window, padding, totals)
    if min(window.positions(lengths)) < 1:
        raise NnjaxError(
            f"a window that spans {list(window.spans)} does not fit in the input of shape "
            f'{any_batch(tuple(shape))}. Make it smaller, or set padding = "same".'
        )
    return window


def require_rank(shape: Sequence[int], window: Window) -> None:
    rank, found = len(window.size), len(shape) - 2
    if found != rank:
        advice = (
            f"Give one size for each axis, as in {[window.size[0]] * found}."
            if found > rank
            else "Add the missing axis; one channel is x[..., None], or a reshape."
        )
        raise NnjaxError(
            f"a window of size {list(window.size)} needs an input of shape "
            f"(batch, {'length, ' * rank}channels), but it has shape {any_batch(tuple(shape))}. "
            f"{advice}"
        )


def with_padding(x: jax.Array, window: Window, fill: Any = 0) -> jax.Array:
    """Pad the spatial axes of `x` with `fill`. Negative padding crops."""
    edges = [(0, 0, 0), *((*pad, 0) for pad in window.padding), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), edges)


def transposed_edges(window: Window) -> list[tuple[int, int]]:
    """The padding of the plain convolution that equals a transposed one. Negative padding crops."""
    axes = zip(window.spans, window.padding, strict=True)
    return [(span - 1 - before, span - 1 - after) for span, (before, after) in axes]


def spread_out(x: jax.Array, window: Window, fill: Any = 0) -> tuple[jax.Array, Window]:
    """Return the input and window on which a flipped kernel computes a transposed convolution."""
    gaps = zip(transposed_edges(window), window.stride, strict=True)
    edges = [(0, 0, 0), *((*pair, stride - 1) for pair, stride in gaps), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), edges), unpadded(window.size, 1, window.dilation)


def shifted(x: jax.Array, window: Window, fill: Any = 0) -> list[jax.Array]:
    """Return, for each cell of the window in row-major order, its input at every position."""
    require_count(math.prod(window.size), "cells in its window")
    positions = window.positions(x.shape[1:-1])
    x = with_padding(x, window, fill)

    def view(cell: tuple[int, ...]) -> jax.Array:
        starts = [i * d for i, d in zip(cell, window.dilation, strict=True)]
        axes = zip(starts, positions, window.stride, strict=True)
        stops = [start + (n - 1) * stride + 1 for start, n, stride in axes]
        return lax.slice(x, (0, *starts, 0), (len(x), *stops, x.shape[-1]), (1, *window.stride, 1))

    return [view(cell) for cell in itertools.product(*map(range, window.size))]


def patches(x: jax.Array, window: Window) -> jax.Array:
    """Extract patches (im2col): (batch, *positions, cells * channels), in a kernel's order."""
    return jnp.concatenate(shifted(x, window), -1)


def masked_axes(mask: jax.Array, window: Window) -> range:
    """Return the axes that the window slides along and the mask covers."""
    return range(1, min(mask.ndim, len(window.size) + 1))


def over_real_steps(
    slide: Callable[[jax.Array, Window, jax.Array | None], jax.Array],
    x: jax.Array,
    window: Window,
    padding: Padding,
    mask: jax.Array | None,
    fill: Any = 0,
) -> jax.Array:
    """Run `slide(x, window, mask)` with the windows placed on each sequence as if it were alone.

    With a stride, `same` padding depends on a sequence's own length. So each is moved behind its
    own padding, for which `slide` finds `fill` and a mask that is false.
    """
    if mask is None:
        return slide(x, window, None)
    axes, own, pairs = masked_axes(mask, window), mask, list(window.padding)
    for axis in axes:
        span, stride, pair = window.spans[axis - 1], window.stride[axis - 1], pairs[axis - 1]
        if stride > 1 and (padding == "same" or (padding == "causal" and axis > 1)):
            start = jnp.maximum(span - 1 - (packing.lengths(own, axis) - 1) % stride, 0) // 2
            x, own = packing.packed(x, own, axis, start, x.shape[axis] + sum(pair))
            pairs[axis - 1] = (0, 0)
        else:
            x, own = packing.packed(x, own, axis)
    x = jnp.where(expand_mask(own, x), x, jnp.asarray(fill).astype(x.dtype))
    y = slide(x, window._replace(padding=tuple(pairs)), own)
    resize = functools.partial(_fitting, window=window, padding=padding)
    return packing.unpacked(y, mask, axes, resize, mask_after(mask, window, padding))


def mask_after(mask: jax.Array, window: Window, padding: Padding) -> jax.Array:
    """Return the output's mask, in which each sequence has as many steps as it would alone."""
    axes, fixed = masked_axes(mask, window), _with_full_padding(window, padding)
    each = list(zip(window.spans, window.stride, fixed.padding, strict=True))[: len(axes)]
    if all(stride == 1 and sum(pair) == span - 1 for span, stride, pair in each):
        return mask
    resize = functools.partial(_fitting, window=window, padding=padding)
    return packing.resized_mask(mask, axes, resize)


def _with_full_padding(window: Window, padding: Padding) -> Window:
    """Set a named padding to its maximum, which gives as many positions as any less."""
    return padded(window, padding, [span - 1 for span in window.spans])


def _fitting(mask: jax.Array, window: Window, padding: Padding) -> jax.Array:
    """Flag the positions at which the window fits sequences that start at step 0."""
    fixed = _with_full_padding(window, padding)
    for axis in masked_axes(mask, window):
        length, stride = mask.shape[axis], window.stride[axis - 1]
        reach = window.spans[axis - 1] - 1 - sum(fixed.padding[axis - 1])
        starts = np.arange(0, length - reach, stride)
        first, last = (np.maximum(starts + offset, 0) for offset in (min(reach, 0), reach))
        mask = mask.take(first, axis) & mask.take(last, axis)
    return mask
