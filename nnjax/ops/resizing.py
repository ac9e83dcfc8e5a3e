"""Resizing the axes between batch and channels."""

import math

import jax
import jax.numpy as jnp

from nnjax.formats.encoded import as_float32
from nnjax.ops.masks import expand_mask, zero_padding
from nnjax.targets.arithmetic.resizing import float_taps, nearest

METHODS = ("nearest", "linear")


def resize(x: jax.Array, size: tuple[int, ...], method: str, coordinates: str) -> jax.Array:
    """Resize to any size, without antialiasing. Cells lie where the runtimes place them."""
    if method == "nearest":
        return nearest(x, size, coordinates)
    y = as_float32(x)
    for axis, n in enumerate(size, 1):
        if n != x.shape[axis]:
            taps = float_taps(x.shape[axis], n, coordinates)
            low, high = (jnp.take(y, cells, axis, mode="clip") for cells in taps[:2])
            weight = taps.weight.reshape([n if own == axis else 1 for own in range(x.ndim)])
            y = low + weight.astype(y.dtype) * (high - low)
    return y.astype(x.dtype)


def upsample(
    x: jax.Array, factors: tuple[int, ...], method: str, mask: jax.Array | None = None
) -> jax.Array:
    """Repeat each cell, or interpolate between the cells' centres."""
    if method == "nearest":
        return upsample_nearest(x, factors)

    def resized(values: jax.Array) -> jax.Array:
        lengths = (n * factor for n, factor in zip(x.shape[1:-1], factors, strict=True))
        return jax.image.resize(values, (len(values), *lengths, values.shape[-1]), "linear")

    y = resized(zero_padding(as_float32(x), mask))
    if mask is not None:
        ones = jnp.ones((1, *x.shape[1:-1], 1), jnp.float32)
        fraction = resized(jnp.where(expand_mask(mask, x), ones, 0)).astype(y.dtype)
        y /= jnp.where(fraction > 0, fraction, 1)
    return y.astype(x.dtype)


def upsample_nearest(x: jax.Array, factors: tuple[int, ...]) -> jax.Array:
    for axis, factor in enumerate(factors[: x.ndim - 1], 1):
        x = x.repeat(factor, axis)
    return x


def depth_to_space(x: jax.Array, block: tuple[int, ...]) -> jax.Array:
    """Spread each cell's channels over a block of cells, which they fill in row-major order."""
    blocks, order, shape = block_layout(x.shape, block)
    return x.reshape(blocks).transpose(order).reshape(shape)


def block_layout(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """`depth_to_space` as a reshape, an order of axes, and another reshape."""
    batch, *lengths, channels = shape
    rank, left = len(block), channels // math.prod(block)
    pairs = (axis for own in range(1, rank + 1) for axis in (own, own + rank))
    sizes = (n * cells for n, cells in zip(lengths, block, strict=True))
    return (batch, *lengths, *block, left), (0, *pairs, 2 * rank + 1), (batch, *sizes, left)
