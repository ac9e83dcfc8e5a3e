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
from nnjax.ops.windows import Window, require_rank


def mean(
    x: jax.Array,
    axes: Sequence[int],
    input_quant: Quant,
    output_quant: Quant,
    target: Target,
    keepdims: bool = False,
) -> jax.Array:
    kernel = target.kernel("mean", x.dtype.name)
    grid = grid_of("input_quant", input_quant, x.dtype)
    output = grid_of("output_quant", output_quant, x.dtype)
    require_gain("mean", kernel, output.scale, grid.scale)
    count = math.prod(x.shape[axis] for axis in axes)
    _require_countable(count, x.dtype)
    total = jnp.sum(x, tuple(axes), jnp.int32, keepdims=keepdims)
    return run(kernel.rule, total, grid, output, count=count)


def average_pool(
    x: jax.Array, window: Window, quant: Quant, target: Target, activation: str | None = None
) -> jax.Array:
    """The result has the input's scale and zero point."""
    _require_countable(math.prod(window.size), x.dtype)
    return _pool("average_pool", _averages, x, window, quant, target, activation)


def max_pool(
    x: jax.Array, window: Window, quant: Quant, target: Target, activation: str | None = None
) -> jax.Array:
    """The result has the input's scale and zero point."""
    return _pool("max_pool", _maxima, x, window, quant, target, activation)


def _pool(
    operator: str,
    function: Any,
    x: jax.Array,
    window: Window,
    quant: Quant,
    target: Target,
    activation: str | None,
) -> jax.Array:
    require_rank(x.shape, window)
    clamping = target.kernel(operator, x.dtype.name).rule
    grid, bounds = grid_of("quant", quant, x.dtype), bounds_of(activation)
    return run(function, x, grid, window=window, bounds=bounds, clamping=clamping)


def _averages(
    x: jax.Array, grid: Grid, window: Window, bounds: Bounds, clamping: Rule
) -> jax.Array:
    """Every runtime averages the codes themselves, and rounds halves away from code 0."""
    inside = jnp.ones((1, *x.shape[1:-1], 1), jnp.int32)
    total, count = (_reduced(a, 0, lax.add, window) for a in (x.astype(jnp.int32), inside))
    codes = jnp.sign(total) * ((jnp.abs(total) + count // 2) // count)
    return grid.clamped(codes.astype(x.dtype), bounds, clamping)


def _maxima(x: jax.Array, grid: Grid, window: Window, bounds: Bounds, clamping: Rule) -> jax.Array:
    return grid.clamped(_reduced(x, np.iinfo(x.dtype).min, lax.max, window), bounds, clamping)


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
