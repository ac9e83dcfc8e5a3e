"""Windows that slide over the axes between batch and channels, for convolution and pooling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.errors import NnjaxError, any_batch
from nnjax.limits import require_count

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

PADDINGS = ("valid", "same", "causal")


class Window(NamedTuple):
    """One entry for each spatial axis. Padding is (before, after)."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def positions(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """How often it fits along axes of these lengths."""
        axes = zip(lengths, self.spans, self.stride, self.padding, strict=True)
        return tuple((n + sum(pad) - span) // stride + 1 for n, span, stride, pad in axes)


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * rank


def unpadded(size: Sizes, stride: Sizes = 1, dilation: Sizes = 1) -> Window:
    size = per_axis(size, 1)
    rank = len(size)
    return Window(size, per_axis(stride, rank), per_axis(dilation, rank), ((0, 0),) * rank)


def padded(window: Window, padding: Padding, totals: Sequence[int]) -> Window:
    """`same` splits `totals`, with the odd cell last. `causal` puts the first axis's in front."""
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
    """The window for an input of `shape`, which it must fit."""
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
    """Negative padding cuts cells off."""
    edges = [(0, 0, 0), *((*pad, 0) for pad in window.padding), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), edges)


def shifted(x: jax.Array, window: Window, fill: Any = 0) -> list[jax.Array]:
    """For each cell of the window, in row-major order, what it sees at every position."""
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
    """(batch, *positions, cells * channels), in the order of a flattened (*size, in) kernel."""
    return jnp.concatenate(shifted(x, window), -1)


def mask_after(mask: Any, window: Window, padding: Padding) -> Any:
    """A position is real if its sequence would still have it with the padded steps cut off."""
    fixed = padded(window, padding, [span - 1 for span in window.spans])
    for axis in range(1, min(mask.ndim, len(window.size) + 1)):
        length, stride = mask.shape[axis], window.stride[axis - 1]
        reach = window.spans[axis - 1] - 1 - sum(fixed.padding[axis - 1])
        starts = np.arange(0, length - reach, stride)
        first, last = (np.maximum(starts + offset, 0) for offset in (min(reach, 0), reach))
        mask = mask.take(first, axis) & mask.take(last, axis)
    return mask
