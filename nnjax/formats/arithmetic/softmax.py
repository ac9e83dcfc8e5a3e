"""Softmax over the last axis.

Where `real` is false, a value is padding and counts for nothing. It must not be its row's largest.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.arithmetic.conversions import by_quotient
from nnjax.formats.arithmetic.exponentials import LONG, expf
from nnjax.formats.arithmetic.grid import Grid
from nnjax.formats.exact import divide, multiply, round_away, round_even
from nnjax.formats.fixed_point import product, scaled, shift_away, shift_up, split, wide


def in_float32(x: jax.Array, grid: Grid, output: Grid, beta: float, real: Any = None) -> jax.Array:
    shares = jax.nn.softmax(_gaps(x).astype(jnp.float32) * (-beta * grid.scale), where=real)
    return output.codes(round_even(shares / output.scale))


def from_float_table(
    x: jax.Array, grid: Grid, output: Grid, beta: float, real: Any = None
) -> jax.Array:
    powers = _counted(_exponentials(grid, beta)[_gaps(x)], real)
    steps = multiply(powers, divide(1, _sum_in_order(powers) * output.scale))
    return output.codes(jnp.trunc(steps + 0.5) if output.dtype == jnp.uint8 else round_away(steps))


def from_uint16_table(
    x: jax.Array, grid: Grid, output: Grid, beta: float, real: Any = None
) -> jax.Array:
    """LiteRT's on Arm, which sums 16-bit exponentials exactly and scales them in fixed point."""
    table = round_away(multiply(_exponentials(grid, beta), 65535)).astype(jnp.int32)
    powers = _counted(table[_gaps(x)], real)
    total = powers.sum(-1, keepdims=True).astype(jnp.float32)
    return output.codes(scaled(powers, divide(1, total * output.scale)))


def through_floats(
    x: jax.Array, grid: Grid, output: Grid, beta: float, real: Any = None
) -> jax.Array:
    """The reference kernels of DEQUANTIZE, a float32 SOFTMAX and QUANTIZE, one after another."""
    logits = grid.values(x)
    powers = _counted(expf(multiply(logits - logits.max(-1, keepdims=True), beta)), real)
    return by_quotient(divide(powers, _sum_in_order(powers)), output)


def in_fixed_point(
    x: jax.Array, grid: Grid, output: Grid, beta: float, real: Any = None
) -> jax.Array:
    """Exponents have 5 whole bits, and the sum of their powers has 12."""
    ratio = jnp.minimum(wide(grid.scale) * wide(jnp.float32(beta)) * 2**26, 2**31 - 1)
    gaps = jnp.arange(256)
    fits = gaps <= (31 * 2**26) >> jnp.maximum(split(ratio)[1], 0)
    powers = _counted(jnp.where(fits, LONG.exp(scaled(-gaps, ratio), 5), 0)[_gaps(x)], real)
    total = shift_away(powers, 12).sum(-1, keepdims=True)
    zeros = lax.clz(total) - 32
    shares = product(powers, LONG.reciprocal((total << zeros) - 2**31))
    return output.codes(shift_away(shares, 35 - zeros))


def from_int16_tables(
    x: jax.Array, grid: Grid, output: Grid, beta: float, precision: type, real: Any = None
) -> jax.Array:
    """Two tables, worked out in `precision`: exponents from -10 to 0, and divisors from 1 to 2."""
    exponentials = _knots(np.exp(np.linspace(-10, 0, 1025)).astype(precision))
    inverses = _knots(1 / np.linspace(1, 2, 1025, dtype=precision))
    ratio = divide(wide(grid.scale) * wide(jnp.float32(beta)), 10 / 65535)
    powers = _counted(_interpolated(exponentials, scaled(-_gaps(x), ratio) + 65535), real)
    total = powers.sum(-1, keepdims=True)
    zeros = lax.clz(total) - 32
    inverse = _interpolated(inverses, shift_up(total << (zeros - 1), 14) - 2**16)
    return output.codes(shift_up(powers * inverse, 31 - zeros))


def _exponentials(grid: Grid, beta: float) -> jax.Array:
    """For each gap that an 8-bit value can have to the largest of its row."""
    return expf(multiply(jnp.arange(256, dtype=jnp.float32), multiply(grid.scale, -beta)))


def _counted(powers: jax.Array, real: jax.Array | None) -> jax.Array:
    return powers if real is None else jnp.where(real, powers, jnp.zeros((), powers.dtype))


def _sum_in_order(powers: jax.Array) -> jax.Array:
    columns = jnp.moveaxis(powers, -1, 0)
    total, _ = lax.scan(lambda total, column: (total + column, None), columns[0], columns[1:])
    return total[..., None]


def _gaps(x: jax.Array) -> jax.Array:
    return x.max(-1, keepdims=True).astype(jnp.int32) - x.astype(jnp.int32)


def _knots(samples: np.ndarray) -> jax.Array:
    """The ends of 512 chords, each moved to halve the error at the sample in its middle."""

    def away(values: np.ndarray) -> np.ndarray:
        return np.trunc(values + np.copysign(np.float64(0.5), values)).astype(values.dtype)

    ends, middles = samples[::2] * 2**15, samples[1::2] * 2**15
    errors = away((away(ends[:-1]) + ends[1:]) / 2) - away(middles)
    knots = away(ends) - np.append(away(errors / 2), 0)
    return jnp.asarray(np.minimum(knots, 2**15 - 1), jnp.int64)


def _interpolated(knots: jax.Array, places: jax.Array) -> jax.Array:
    """`places` run from 0 to 65535."""
    places = jnp.clip(places, 0, 65535)
    left, right = knots[places >> 7], knots[(places >> 7) + 1]
    return left + shift_up((right - left) * (places & 127), 7)
