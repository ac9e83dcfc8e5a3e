"""Means and maxima, over whole axes or over windows. Padding takes no part in a window."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.errors import NnjaxError
from nnjax.formats.arithmetic.grid import Bounds, Grid
from nnjax.formats.requantize import Rule
from nnjax.formats.targets import Target
from nnjax.ops.integer.grids import Quant, bounds_of, grid_of, require_gain, run
from nnjax.ops.masks import spread, zero_padding
from nnjax.ops.reductions import count_real
from nnjax.ops.windows import Window, require_rank


def mean(
    x: jax.Array,
    axes: Sequence[int],
    input_quant: Quant,
    output_quant: Quant,
    target: Target,
    keepdims: bool = False,
    mask: jax.Array | None = None,
) -> jax.Array:
    """With a mask, each example gives what its real values would alone, or zero if it has none."""
    kernel = target.kernel("mean", x.dtype.name)
    grid = grid_of("input_quant", input_quant, x.dtype)
    output = grid_of("output_quant", output_quant, x.dtype)
    require_gain("mean", kernel, output.scale, grid.scale)
    count = math.prod(x.shape[axis] for axis in axes)
    _require_countable(count, x.dtype)
    total = jnp.sum(zero_padding(x, mask), tuple(axes), jnp.int32, keepdims=keepdims)
    if mask is None:
        return run(kernel.rule, total, grid, output, count=count)
    counts = count_real(x, tuple(axes), mask).astype(jnp.int32)
    counts = counts if keepdims else counts.squeeze(tuple(axes))
    total = jnp.where(counts > 0, total, grid.zero_point)
    return run(kernel.rule, total, grid, output, jnp.maximum(counts, 1))


def average_pool(
    x: jax.Array,
    window: Window,
    quant: Quant,
    target: Target,
    activation: str | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """The result has the input's scale and zero point."""
    _require_countable(math.prod(window.size), x.dtype)
    return _pool("average_pool", _averages, x, window, quant, target, activation, mask)


def max_pool(
    x: jax.Array,
    window: Window,
    quant: Quant,
    target: Target,
    activation: str | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """The result has the input's scale and zero point."""
    return _pool("max_pool", _maxima, x, window, quant, target, activation, mask)


def _pool(
    operator: str,
    function: Any,
    x: jax.Array,
    window: Window,
    quant: Quant,
    target: Target,
    activation: str | None,
    mask: jax.Array | None,
) -> jax.Array:
    require_rank(x.shape, window)
    clamping = target.kernel(operator, x.dtype.name).rule
    grid, bounds = grid_of("quant", quant, x.dtype), bounds_of(activation)
    return run(function, x, mask, grid, window=window, bounds=bounds, clamping=clamping)


def _averages(
    x: jax.Array, mask: Any, grid: Grid, window: Window, bounds: Bounds, clamping: Rule
) -> jax.Array:
    """Every runtime averages the codes themselves, and rounds halves away from code 0."""
    inside = jnp.ones((1, *x.shape[1:-1], 1), jnp.int32)
    inside = inside if mask is None else jnp.where(spread(mask, x), inside, 0)
    total = _reduced(zero_padding(x, mask).astype(jnp.int32), 0, lax.add, window)
    count = jnp.maximum(_reduced(inside, 0, lax.add, window), 1)
    codes = jnp.sign(total) * ((jnp.abs(total) + count // 2) // count)
    return grid.clamped(codes.astype(x.dtype), bounds, clamping)


def _maxima(
    x: jax.Array, mask: Any, grid: Grid, window: Window, bounds: Bounds, clamping: Rule
) -> jax.Array:
    least = np.iinfo(x.dtype).min
    x = x if mask is None else jnp.where(spread(mask, x), x, x.dtype.type(least))
    return grid.clamped(_reduced(x, least, lax.max, window), bounds, clamping)


def _reduced(x: jax.Array, start: int, combine: Any, window: Window) -> jax.Array:
    size, stride, dilation = ((1, *each, 1) for each in window[:3])
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(x, x.dtype.type(start), combine, size, stride, padding, None, dilation)


def _require_countable(count: int, dtype: np.dtype) -> None:
    most = 2 ** (31 - 8 * dtype.itemsize)
    if not 0 < count <= most:
        raise NnjaxError(
            f"a mean of {dtype} sums in int32, so it takes from 1 to {most} values; this one has "
            f"{count}. Pool in two steps."
        )
