"""Pooling on (batch, *space, channels), leaving out edge and sequence padding.

Where a native kernel fits, a pool is a primitive, and the transpose of its tangent is the backward
kernel. Under `vmap` those primitives have more leading axes than the batch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.encoded import as_float32
from nnjax.kernels.cpu import pooling as cpu
from nnjax.kernels.cpu.sliding_window import output_shape
from nnjax.ops.masks import expand_mask, zero_padding
from nnjax.ops.reductions import reduce
from nnjax.ops.rowwise import is_unpartitioned, rowwise, tangent_primitive
from nnjax.ops.windows import Window, shifted, unpadded


def max_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    """Take each window's maximum. Of equal values, the first gets the gradient."""
    if mask is not None:
        x = jnp.where(expand_mask(mask, x), x, -jnp.inf)
    is_native = is_unpartitioned(x) and cpu.supports_maxima(x, window)
    largest = _max_pool(x, window=window) if is_native else _maxima(x, window)
    return largest if mask is None else jnp.where(_count_cells(x, window, mask) > 0, largest, 0)


def average_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    """Average the real cells of each window, in float32."""
    if mask is None and is_unpartitioned(x) and cpu.supports_averages(x, window):
        return _average_pool(x, window=window)
    return _averages(x, window, mask)


def global_mean(x: jax.Array) -> jax.Array:
    """Average the axes between batch and channels in float32, keeping them with size 1."""
    window = unpadded(x.shape[1:-1], x.shape[1:-1])
    # XLA does this as fast in float32, but takes several times as long in 16 bits.
    if x.dtype.itemsize == 2 and is_unpartitioned(x) and cpu.supports_averages(x, window):
        return _average_pool(x, window=window)
    return reduce(x, "mean", tuple(range(1, x.ndim - 1))).astype(x.dtype)


def _argmax_windows(x: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    """Return each window's largest value, or NaN, and the index of its cell."""
    best, *rest = shifted(x, window, -jnp.inf)
    winner = jnp.zeros(best.shape, np.min_scalar_type(len(rest)))
    for cell, value in enumerate(rest, 1):
        wins = (value > best) | jnp.isnan(value)
        best, winner = jnp.where(wins, value, best), jnp.where(wins, cell, winner)
    return best, winner


# The gradient of `lax.reduce_window` takes some fifteen times as long on the CPU.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maxima(x: jax.Array, window: Window) -> jax.Array:
    return _argmax_windows(x, window)[0]


@_maxima.defjvp
def _maxima_jvp(window: Window, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    best, winner = _argmax_windows(primals[0], window)
    return best, _select_winners(lax.optimization_barrier(winner), tangents[0], window)


@functools.partial(jax.checkpoint, static_argnums=2)  # saves indices, not a mask for each cell
def _select_winners(winner: jax.Array, x: jax.Array, window: Window) -> jax.Array:
    if window.stride != window.size or any(map(any, window.padding)):
        first, *rest = (jnp.where(winner == i, v, 0) for i, v in enumerate(shifted(x, window)))
        return sum(rest, first)
    # Windows that tile the input are a reshape, whose gradient is one pass.
    tiles = [n for pair in zip(winner.shape[1:-1], window.size, strict=True) for n in pair]
    x = x[:, *(slice(n * size) for n, size in zip(winner.shape[1:], window.size, strict=False))]
    inner = tuple(range(2, len(tiles) + 1, 2))
    cells = np.arange(math.prod(window.size), dtype=winner.dtype)
    cells = cells.reshape(1, *(n for size in window.size for n in (1, size)), 1)
    tiled = x.reshape(len(x), *tiles, x.shape[-1])
    return jnp.where(jnp.expand_dims(winner, inner) == cells, tiled, 0).sum(inner)


def _averages(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    if mask is None and window.size == x.shape[1:-1] and not any(map(any, window.padding)):
        return reduce(x, "mean", tuple(range(1, x.ndim - 1))).astype(x.dtype)
    total = _window_sums(zero_padding(as_float32(x), mask), window)
    count = jnp.maximum(_count_cells(x, window, mask), 1).astype(total.dtype)
    return (total / count).astype(x.dtype)


def _real(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Return 1 at the real cells of `x` and 0 elsewhere, with one channel."""
    ones = jnp.ones((1, *x.shape[1:-1], 1), jnp.float32)
    return ones if mask is None else jnp.where(expand_mask(mask, x), ones, 0)


def _count_cells(x: jax.Array, window: Window, mask: jax.Array | None) -> jax.Array:
    return _window_sums(_real(x, mask), window)


def _window_sums(x: jax.Array, window: Window) -> jax.Array:
    size, stride = (1, *window.size, 1), (1, *window.stride, 1)
    return lax.reduce_window(x, 0.0, lax.add, size, stride, ((0, 0), *window.padding, (0, 0)))


def _for_any_batch(pool: Callable[..., Any]) -> Callable[..., Any]:
    """Let `pool(*arrays, window)` take arrays with more leading axes than the batch."""

    def pooled(*arrays: jax.Array, window: Window) -> Any:
        if arrays[0].ndim > window.example_axes + 1:
            return jax.vmap(functools.partial(pooled, window=window))(*arrays)
        return pool(*arrays, window)

    return pooled


def _pooled_type(x: Any, window: Window) -> Any:
    return x.update(shape=output_shape(x.shape, window, x.shape[-1]), weak_type=False)


def _maxima_on_cpu(x: jax.Array, window: Window) -> jax.Array:
    if not cpu.supports_maxima(x, window):
        return _for_any_batch(_maxima)(x, window=window)
    return cpu.maxima(x, window)[0]


def _winners(x: jax.Array, window: Window) -> tuple[jax.Array, ...]:
    best, winner = _for_any_batch(_argmax_windows)(x, window=window)
    return best, lax.optimization_barrier(winner)


def _winners_on_cpu(x: jax.Array, window: Window) -> tuple[jax.Array, ...]:
    if not cpu.supports_maxima(x, window):
        return _winners(x, window)
    return cpu.maxima(x, window, keeps_winners=True)


def _winners_types(x: Any, window: Window) -> tuple[Any, Any]:
    y = _pooled_type(x, window)
    return y, y.update(dtype=jnp.dtype(jnp.uint8))


def _max_pool_jvp(primals: Any, tangents: Any, window: Window) -> tuple[jax.Array, jax.Array]:
    best, winner = _max_pool_and_winners(*primals, window=window)
    return best, _max_pool_tangent(winner, *tangents, window=window)


_selected = _for_any_batch(_select_winners)


def _maxima_gradient(g: jax.Array, winner: jax.Array, window: Window, like: Any) -> jax.Array:
    return jax.linear_transpose(functools.partial(_selected, winner, window=window), like)(g)[0]


def _maxima_gradient_on_cpu(g: jax.Array, winner: Any, window: Window, like: Any) -> jax.Array:
    gradient = cpu.maxima_gradient if cpu.supports_maxima(like, window) else _maxima_gradient
    return gradient(g, winner, window, like)


_max_pool = rowwise(
    "max_pool",
    _for_any_batch(_maxima),
    on_cpu=_maxima_on_cpu,
    row_axes=lambda window: window.example_axes,
    result_types=_pooled_type,
    jvp_rule=_max_pool_jvp,
)
_max_pool_and_winners = rowwise(
    "max_pool_and_winners",
    _winners,
    on_cpu=_winners_on_cpu,
    row_axes=None,
    several_results=True,
    result_types=_winners_types,
)
_max_pool_gradient = rowwise(
    "max_pool_gradient",
    _maxima_gradient,
    on_cpu=_maxima_gradient_on_cpu,
    row_axes=None,
    result_types=lambda *_, window, like: like,
)
_max_pool_tangent = tangent_primitive(
    "max_pool_tangent",
    _selected,
    result_types=lambda _, x, window: _pooled_type(x, window),
    transposed=lambda g, winner, x, window: _max_pool_gradient(g, winner, window=window, like=x),
)

_averaged = _for_any_batch(_averages)


def _averages_on_cpu(x: jax.Array, window: Window) -> jax.Array:
    averages = cpu.averages if cpu.supports_averages(x, window) else _averaged
    return averages(x, window=window)


def _average_pool_jvp(primals: Any, tangents: Any, window: Window) -> tuple[jax.Array, jax.Array]:
    return _average_pool(*primals, window=window), _average_pool(*tangents, window=window)


def _averages_gradient(g: jax.Array, window: Window, like: Any) -> jax.Array:
    return jax.linear_transpose(functools.partial(_averaged, window=window), like)(g)[0]


def _averages_gradient_on_cpu(g: jax.Array, window: Window, like: Any) -> jax.Array:
    gradient = cpu.averages_gradient if cpu.supports_averages(like, window) else _averages_gradient
    return gradient(g, window, like)


_average_pool_gradient = rowwise(
    "average_pool_gradient",
    _averages_gradient,
    on_cpu=_averages_gradient_on_cpu,
    row_axes=None,
    result_types=lambda _, window, like: like,
)
_average_pool = rowwise(
    "average_pool",
    _averaged,
    on_cpu=_averages_on_cpu,
    row_axes=lambda window: window.example_axes,
    result_types=_pooled_type,
    jvp_rule=_average_pool_jvp,
    transposed=lambda g, x, window: _average_pool_gradient(g, window=window, like=x),
)
