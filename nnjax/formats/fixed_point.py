"""Integer arithmetic as devices do it. 32-bit words are held in 64, which callers enable."""

import jax
import jax.numpy as jnp
from jax import lax


def wide(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float64)


def split(ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`ratio = multiplier * 2 ** (exponent - 31)`, the multiplier having 31 bits."""
    # Rounding the bits as one number lets a carry out of the fraction raise the exponent.
    bits = shift_up(lax.bitcast_convert_type(jnp.abs(wide(ratio)), jnp.int64), 22)
    size, exponent = bits & (2**30 - 1) | 2**30, (bits >> 30) - 1022
    multiplier = jnp.where(ratio < 0, -size, size)
    return jnp.where(exponent < -31, 0, multiplier), jnp.where(exponent < -31, 0, exponent)


def shift_up(values: jax.Array, bits: jax.Array | int) -> jax.Array:
    """A shift to the right that rounds, with ties upward."""
    return (values + (1 << bits >> 1)) >> bits


def shift_away(values: jax.Array, bits: jax.Array | int) -> jax.Array:
    """A shift to the right that rounds, with ties away from zero."""
    return jnp.sign(values) * shift_up(jnp.abs(values), bits)


def product(a: jax.Array, b: jax.Array | int) -> jax.Array:
    """Of two numbers with 31 bits of fraction."""
    return shift_up(a * b, 31)


def high_product(
    values: jax.Array, multiplier: jax.Array, exponent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The product, and the shift to the right that it still needs."""
    left, right = jnp.maximum(exponent, 0), jnp.maximum(-exponent, 0)
    # The devices shift in 32 bits, so a value that overflows there does here.
    shifted = (values.astype(jnp.int64) << left).astype(jnp.int32).astype(jnp.int64)
    return product(shifted, multiplier), right


def scaled(values: jax.Array, ratio: jax.Array) -> jax.Array:
    """gemmlowp's `values * ratio`: a doubling high product, then a shift, each rounded."""
    return shift_away(*high_product(values, *split(ratio)))


def scaled_upward(values: jax.Array, ratio: jax.Array) -> jax.Array:
    """ruy's: the same, but the shift rounds ties up."""
    return shift_up(*high_product(values, *split(ratio)))


def scaled_downward(values: jax.Array, ratio: jax.Array) -> jax.Array:
    """The same, but the shift rounds down."""
    high, right = high_product(values, *split(ratio))
    return high >> right


def scaled_once(values: jax.Array, ratio: jax.Array) -> jax.Array:
    """`values * ratio` as NEON kernels compute it: rounded only once, with ties upward."""
    multiplier, exponent = split(ratio)
    return shift_up(values.astype(jnp.int64) * multiplier, 31 - exponent)
