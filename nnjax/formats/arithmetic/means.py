"""From a sum of `count` codes to the code of their mean."""

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.arithmetic.grid import Grid
from nnjax.formats.exact import MultiplyAdd, divide, multiply, multiply_add, round_even
from nnjax.formats.fixed_point import high_product, shift_away, split

# Under a mask, each total has its own.
Count = int | jax.Array


def in_float32(
    total: jax.Array,
    grid: Grid,
    output: Grid,
    count: Count,
    multiply_add: MultiplyAdd = multiply_add,
) -> jax.Array:
    """As XNNPACK does it, with both zero points in one offset."""
    ratio = multiply(grid.ratio(output), divide(jnp.float32(1), count))
    offset = multiply_add((-count * grid.zero_point).astype(jnp.float32), ratio, output.zero)
    return output.saturated(round_even(multiply_add(total.astype(jnp.float32), ratio, offset)))


def in_fixed_point(total: jax.Array, grid: Grid, output: Grid, count: Count) -> jax.Array:
    """The multiplier is divided by the count, keeping as many bits as the shift allows."""
    multiplier, exponent = split(grid.wide_ratio(output))
    bits = jnp.minimum(31 - lax.clz(jnp.int32(count)), 31 + exponent)
    steps = total - count * grid.zero_point
    high = high_product(steps, (multiplier << bits) // count, exponent - bits)
    return output.codes(shift_away(*high))


def in_onert(
    total: jax.Array,
    grid: Grid,
    output: Grid,
    count: Count,
    multiply_add: MultiplyAdd = multiply_add,
) -> jax.Array:
    ratio, mean = grid.ratio(output), divide(total.astype(jnp.float32), count)
    codes = multiply_add(mean, ratio, multiply(-grid.zero, ratio)) + output.zero
    return output.saturated(jnp.trunc(codes + 0.5))
