"""Booleans kept at one bit each between the forward and the backward pass.

Eight rows share a row of bytes, row i in bit i, so that both directions are vector operations.
(With `jnp.packbits`, XLA keeps the 32-bit sums that it packs through.) The native kernels read and
write the same order. Under eight rows, or with sharded ones, eight slabs of a row take their place.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from nnjax.kernels.xla import placed


def pack_bits(flags: jax.Array) -> jax.Array:
    slabs = _by_rows(flags) if _has_rows(flags) else _by_slabs(flags)
    bits = jnp.where(slabs, _bit_of_slab(slabs.ndim), jnp.uint8(0))
    # Without the barrier XLA may keep the floats and derive the bits from them later.
    return lax.optimization_barrier(lax.reduce_sum(bits, (slabs.ndim - 2,)))


def cleared(values: jax.Array, packed: jax.Array | None) -> jax.Array:
    """`values`, with zeros where a bit is set."""
    if packed is None:
        return values
    slabs = (packed[..., None, :] & _bit_of_slab(packed.ndim + 1)) != 0
    *leading, size = values.shape
    if _has_rows(values):
        flags = slabs.reshape(8 * len(packed), size)[: math.prod(leading)].reshape(values.shape)
    else:
        flags = slabs.reshape(*leading, 8 * packed.shape[-1])[..., :size]
    return jnp.where(placed(flags, jax.typeof(values).sharding), 0, values)


def _has_rows(array: jax.Array) -> bool:
    return math.prod(array.shape[:-1]) >= 8 and not any(jax.typeof(array).sharding.spec)


def _by_rows(flags: jax.Array) -> jax.Array:
    rows, size = math.prod(flags.shape[:-1]), flags.shape[-1]
    padded = jnp.pad(flags.reshape(rows, size), [(0, -rows % 8), (0, 0)])
    return padded.reshape(len(padded) // 8, 8, size)


def _by_slabs(flags: jax.Array) -> jax.Array:
    *leading, size = flags.shape
    # Slabs cross the shards of the last axis, so that axis is gathered.
    sharding = jax.typeof(flags).sharding
    flags = placed(flags, sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:-1], None)))
    padded = jnp.pad(flags, [(0, 0)] * len(leading) + [(0, -size % 8)])
    return padded.reshape(*leading, 8, padded.shape[-1] // 8)


def _bit_of_slab(ndim: int) -> jax.Array:
    return lax.broadcast_to_rank(1 << lax.broadcasted_iota(jnp.uint8, (8, 1), 0), ndim)
