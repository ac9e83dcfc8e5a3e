"""The exponential and the reciprocal, as C libraries and gemmlowp approximate them."""

import math

import jax
import jax.numpy as jnp

from nnjax.formats.exact import round_even
from nnjax.formats.fixed_point import product, shift_away, wide

ONE = 2**31 - 1  # as near as 31 bits of fraction come

_CUBIC = [
    float.fromhex(f"0x1.{c}") for c in ("c6af84b912394p-5", "ebfce50fac4f3p-3", "62e42ff0c52d6p-1")
]


def expf(x: jax.Array) -> jax.Array:
    """That of glibc, musl and Android: a table in 32nds of an octave, and a cubic between them."""
    octaves = wide(jnp.clip(x, -110, 110)) * math.log2(math.e)
    nearest = round_even(octaves * 32) / 32
    rest = octaves - nearest
    between = ((_CUBIC[0] * rest + _CUBIC[1]) * rest + _CUBIC[2]) * rest + 1
    return (jnp.exp2(nearest) * between).astype(jnp.float32)


def exp(x: jax.Array, whole_bits: int) -> jax.Array:
    """Of `x <= 0`, which has `whole_bits` before the point. The result has none."""
    quarter = 29 - whole_bits
    rest = (x & (2**quarter - 1)) - 2**quarter
    # A Taylor series around -1/8 serves the last quarter, and each bit before it is a factor.
    v = (rest << whole_bits) + 2**28
    square = product(v, v)
    cubic = product(shift_away(product(square, square), 2) + product(square, v), _fraction(1 / 3))
    centre = _fraction(math.exp(-1 / 8))
    result = centre + product(v + shift_away(cubic + square, 1), centre)
    for bit in range(whole_bits + 2):
        factor = _fraction(math.exp(-(2.0**bit) / 4))
        is_set = (rest - x) >> (quarter + bit) & 1
        result = product(result, 2**31 + is_set * (factor - 2**31))
    return jnp.where(x == 0, ONE, result)


def twice_reciprocal(x: jax.Array) -> jax.Array:
    """`2 / (1 + x)` for `x` in [0, 1), by Newton's method. The result has 29 bits of fraction."""
    half = (x + 2**31) >> 1
    estimate = _fraction(12 / 17) + product(half, -_fraction(8 / 17))
    for _ in range(3):
        estimate += 4 * product(estimate, 2**29 - product(half, estimate))
    return estimate


def reciprocal(x: jax.Array) -> jax.Array:
    """`1 / (1 + x)` for `x` in [0, 1)."""
    return jnp.minimum(2 * twice_reciprocal(x), ONE)


def _fraction(value: float) -> int:
    return round(value * 2**31)
