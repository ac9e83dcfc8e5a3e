"""Pooling and upsampling on (batch, *space, channels). Padding of either kind has no say."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.encoded import widened
from nnjax.ops.masks import spread, zero_padding
from nnjax.ops.windows import Window, shifted

UPSAMPLINGS = ("nearest", "linear")


def max_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    """Of equal values, the first gets the gradient."""
    if mask is not None:
        x = jnp.where(spread(mask, x), x, -jnp.inf)
    # The gradient of `lax.reduce_window` takes some fifteen times as long on the CPU.
    largest = functools.reduce(
        lambda best, next: jnp.where((next > best) | jnp.isnan(next), next, best),
        shifted(x, window, -jnp.inf),
    )
    return largest if mask is None else jnp.where(_cells(x, window, mask) > 0, largest, 0)


def average_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    total = _window_sums(zero_padding(widened(x), mask), window)
    return (total / jnp.maximum(_cells(x, window, mask), 1).astype(total.dtype)).astype(x.dtype)


def upsample(
    x: jax.Array, factors: tuple[int, ...], method: str, mask: jax.Array | None = None
) -> jax.Array:
    """Repeat each cell, or interpolate between the cells' centres."""
    if method == "nearest":
        return repeated(x, factors)

    def resized(values: jax.Array) -> jax.Array:
        lengths = (n * factor for n, factor in zip(x.shape[1:-1], factors, strict=True))
        return jax.image.resize(values, (len(values), *lengths, values.shape[-1]), "linear")

    y = resized(zero_padding(widened(x), mask))
    if mask is not None:
        share = resized(_real(x, mask)).astype(y.dtype)
        y /= jnp.where(share > 0, share, 1)
    return y.astype(x.dtype)


def repeated(x: jax.Array, factors: tuple[int, ...]) -> jax.Array:
    for axis, factor in enumerate(factors[: x.ndim - 1], 1):
        x = x.repeat(factor, axis)
    return x


def _real(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """1 at the real cells of `x`, with one channel."""
    ones = jnp.ones((1, *x.shape[1:-1], 1), jnp.float32)
    return ones if mask is None else jnp.where(spread(mask, x), ones, 0)


def _cells(x: jax.Array, window: Window, mask: jax.Array | None) -> jax.Array:
    return _window_sums(_real(x, mask), window)


def _window_sums(x: jax.Array, window: Window) -> jax.Array:
    size, stride = (1, *window.size, 1), (1, *window.stride, 1)
    return lax.reduce_window(x, 0.0, lax.add, size, stride, ((0, 0), *window.padding, (0, 0)))
