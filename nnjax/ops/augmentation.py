"""Random changes to a batch of examples, each with its own draw.

A function that takes a `mask` works on each example's real steps, as if they had no padding. The
mask covers the leading axes of `x`, or is None. Every result has the shape and the type of `x`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from nnjax.formats.encoded import is_float
from nnjax.ops.masks import expand_mask
from nnjax.ops.packing import apply_packed, lengths, positions

# From examples that start at step 0, an axis and their float lengths along it, (batch, 1).
_AlongAxis = Callable[[jax.Array, int, jax.Array], jax.Array]


def random_gain(key: jax.Array, x: jax.Array, decibels: float) -> jax.Array:
    gain = 10 ** (decibels / 20 * jax.random.uniform(key, x.shape[:1], jnp.float32, -1, 1))
    return _in_type_of(x, x.astype(jnp.float32) * expand_mask(gain, x))


def random_noise(key: jax.Array, x: jax.Array, stddev: float) -> jax.Array:
    noise = stddev * jax.random.normal(key, x.shape, jnp.float32)
    return _in_type_of(x, x.astype(jnp.float32) + noise)


def random_shift(
    key: jax.Array, x: jax.Array, mask: jax.Array | None, axes: Sequence[int], fraction: float
) -> jax.Array:
    def shifted(x: jax.Array, axis: int, length: jax.Array) -> jax.Array:
        offset = jnp.round(fraction * length * (2 * _uniform(key, axis, x) - 1))
        return _take(x, axis, _steps(x, axis) - offset, length)

    return _along_each(shifted, x, mask, axes)


def random_flip(
    key: jax.Array, x: jax.Array, mask: jax.Array | None, axes: Sequence[int]
) -> jax.Array:
    def flipped(x: jax.Array, axis: int, length: jax.Array) -> jax.Array:
        steps = _steps(x, axis)
        source = jnp.where(_uniform(key, axis, x) < 0.5, length - 1 - steps, steps)
        return _take(x, axis, source, length)

    return _along_each(flipped, x, mask, axes)


def random_crop(
    key: jax.Array, x: jax.Array, mask: jax.Array | None, axes: Sequence[int], fraction: float
) -> jax.Array:
    """Cut up to `fraction` off the axes, and stretch the rest back by linear interpolation."""
    cut = fraction * _uniform(key, 0, x)

    def cropped(x: jax.Array, axis: int, length: jax.Array) -> jax.Array:
        source = cut * (length - 1) * _uniform(key, axis, x) + (1 - cut) * _steps(x, axis)
        below = jnp.floor(source)
        first, second = (_take(x, axis, below + offset, length) for offset in (0, 1))
        return first + (second - first) * _spread(source - below, axis, x)

    return _in_type_of(x, _along_each(cropped, x.astype(jnp.float32), mask, axes))


def random_mask(
    key: jax.Array, x: jax.Array, mask: jax.Array | None, axis: int, fraction: float, count: int
) -> jax.Array:
    """Replace `count` spans of an axis, each of up to `fraction` of it, by the mean along it."""
    length, steps = _lengths(x, mask, axis), _steps(x, axis)
    if mask is not None and axis < mask.ndim:
        steps = positions(mask, axis).astype(jnp.float32)
    widths, starts = jax.random.uniform(key, (len(x), 2, count), jnp.float32).swapaxes(0, 1)
    widths = jnp.round(widths * fraction * length)
    starts = jnp.floor(starts * (length - widths + 1))
    offsets = steps[:, :, None] - starts[:, None]
    is_hidden = ((offsets >= 0) & (offsets < widths[:, None])).any(-1)
    values = x.astype(jnp.float32)
    values = values if mask is None else jnp.where(expand_mask(mask, x), values, 0)
    mean = values.sum(axis, keepdims=True) / expand_mask(jnp.maximum(length, 1), x)
    return jnp.where(_spread(is_hidden, axis, x), _in_type_of(x, mean), x)


def _along_each(
    change: _AlongAxis, x: jax.Array, mask: jax.Array | None, axes: Sequence[int]
) -> jax.Array:
    def changed(x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return functools.reduce(lambda x, axis: change(x, axis, _lengths(x, mask, axis)), axes, x)

    if mask is None:
        return changed(x, None)
    padded_axes = [axis for axis in axes if axis < mask.ndim]
    return apply_packed(changed, x, mask, padded_axes, lambda mask: mask, mask)


def _lengths(x: jax.Array, mask: jax.Array | None, axis: int) -> jax.Array:
    if mask is None or axis >= mask.ndim:
        return jnp.full((len(x), 1), x.shape[axis], jnp.float32)
    return lengths(mask, axis).astype(jnp.float32)


def _steps(x: jax.Array, axis: int) -> jax.Array:
    return jnp.arange(x.shape[axis], dtype=jnp.float32)[None]


def _uniform(key: jax.Array, axis: int, x: jax.Array) -> jax.Array:
    """A number in [0, 1) for each example, and another for each axis: (batch, 1)."""
    return jax.random.uniform(jax.random.fold_in(key, axis), (len(x), 1), jnp.float32)


def _take(x: jax.Array, axis: int, source: jax.Array, length: jax.Array) -> jax.Array:
    """Gather each example's steps `source`. Beyond its ends, the first or the last repeats."""
    source = jnp.clip(source, 0, jnp.maximum(length - 1, 0)).astype(jnp.int32)
    return jax.vmap(functools.partial(jnp.take, axis=axis - 1, mode="clip"))(x, source)


def _spread(steps: jax.Array, axis: int, x: jax.Array) -> jax.Array:
    """Reshape an array of (batch, steps) so that it broadcasts to `x` along `axis`."""
    return expand_mask(jnp.expand_dims(steps, tuple(range(1, axis))), x)


def _in_type_of(x: jax.Array, y: jax.Array) -> jax.Array:
    """Convert float32 values to the type of `x`. They saturate, as a sensor's would."""
    if x.dtype == bool:
        return y > 0.5
    if is_float(x):
        largest = float(jnp.finfo(x.dtype).max)
        return (jnp.clip(y, -largest, largest) if x.dtype == jnp.float16 else y).astype(x.dtype)
    limits = jnp.iinfo(x.dtype)
    return jnp.clip(jnp.round(y), float(limits.min), float(limits.max)).astype(x.dtype)
