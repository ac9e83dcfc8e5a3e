"""Reductions over the real entries of an array, in float32."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.encoded import as_float32, is_float
from nnjax.formats.exact import straight_through
from nnjax.ops.masks import expand_mask, zero_padding

REDUCTIONS = ("mean", "sum", "max", "min")


def reduce(
    x: jax.Array, operation: str, axes: tuple[int, ...], mask: jax.Array | None = None
) -> jax.Array:
    """Reduce the real entries, keeping `axes` with size 1. Where none is real, give zero."""
    values = as_float32(x)
    if mask is None:
        return getattr(jnp, operation)(values, axes, keepdims=True)
    count = count_real(values, axes, mask)
    if operation in ("mean", "sum"):
        total = zero_padding(values, mask).sum(axes, keepdims=True)
        return total if operation == "sum" else total / jnp.maximum(count, 1)
    loser = -jnp.inf if operation == "max" else jnp.inf
    extreme = reduce(jnp.where(expand_mask(mask, x), values, loser), operation, axes)
    return jnp.where(count > 0, extreme, 0)


def moments(
    x: jax.Array,
    axes: tuple[int, ...],
    mask: jax.Array | None = None,
    mapped_axes: tuple[str, ...] = (),
    known: Sequence[jax.Array | None] = (None, None),
) -> tuple[jax.Array, jax.Array]:
    """Return the mean and biased variance over `axes` and the named `vmap` axes.

    A `mask` of floats weights the entries. If the moments' values are `known`, only their
    derivatives are computed.
    """
    values = as_float32(x)
    count = count_real(values, axes, mask, mapped_axes)
    weights = expand_mask(mask, x) if mask is not None and is_float(mask) else None
    count = jnp.maximum(count, 1) if weights is None else jnp.where(count > 0, count, 1)

    def mean(values: jax.Array, value: jax.Array | None) -> jax.Array:
        values = values if weights is None else values * weights
        found = lax.psum(values.sum(axes, keepdims=True), mapped_axes) / count
        return found if value is None else straight_through(value.reshape(found.shape), found)

    centre = mean(zero_padding(values, mask), known[0])
    return centre, mean(jnp.square(zero_padding(values - centre, mask)), known[1])


def count_real(
    x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None, mapped_axes: tuple[str, ...] = ()
) -> jax.Array:
    """Count the real entries of a reduction, as floats, keeping `axes` with size 1."""
    real = expand_mask(jnp.ones((), bool) if mask is None else mask, x)
    repeats = math.prod(x.shape[axis] for axis in axes if real.shape[axis] == 1)
    return lax.psum(real.sum(axes, as_float32(x).dtype, keepdims=True) * repeats, mapped_axes)
