"""From floats to codes, and from one grid's codes to another's."""

import math

import jax
import jax.numpy as jnp

from nnjax.formats.arithmetic.grid import Grid
from nnjax.formats.exact import (
    MultiplyAdd,
    divide,
    fused_multiply_add,
    multiply,
    multiply_add,
    round_away,
    round_even,
)
from nnjax.formats.fixed_point import scaled, scaled_upward, shift_up, wide


def by_quotient(x: jax.Array, output: Grid) -> jax.Array:
    beyond_any_code = output.scale * 2**17
    finite = jnp.clip(x, -beyond_any_code, beyond_any_code)
    return output.codes(round_away(divide(finite, output.scale)))


def by_reciprocal(x: jax.Array, output: Grid) -> jax.Array:
    return output.codes(round_even(x * divide(1, output.scale)))


def by_eights(x: jax.Array, output: Grid) -> jax.Array:
    return in_vectors(8, by_reciprocal(x, output), by_quotient(wide(x), output))


def by_eights_in_onert(x: jax.Array, output: Grid) -> jax.Array:
    return in_vectors(8, by_reciprocal(x, output), by_quotient(x, output))


BY_PLACE = (by_eights, by_eights_in_onert)


def to_values_by_eights(x: jax.Array, grid: Grid) -> jax.Array:
    """onert's NEON loop scales the zero point apart from the values."""
    offset = multiply(-grid.zero, grid.scale)
    return in_vectors(8, fused_multiply_add(x, grid.scale, offset), grid.values(x))


def to_values(x: jax.Array, grid: Grid) -> jax.Array:
    return grid.values(x)


def in_float32(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    return output.codes(round_even(grid.steps(x).astype(jnp.float32) * grid.ratio(output)))


def in_fixed_point(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    return output.codes(scaled(grid.steps(x), grid.wide_ratio(output)))


def in_sixteens(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    upward = output.codes(scaled_upward(grid.steps(x), grid.wide_ratio(output)))
    return in_vectors(16, upward, in_fixed_point(x, grid, output))


def in_xnnpack(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    return output.codes(scaled_coarsely(grid.steps(x), grid.ratio(output)))


def scaled_coarsely(steps: jax.Array, ratio: jax.Array) -> jax.Array:
    """XNNPACK keeps eight bits of the ratio's fraction."""
    return shift_up(steps * round_even(256 * ratio).astype(jnp.int32), 8)


def copied(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    return x


def for_concatenation(
    x: jax.Array, grid: Grid, output: Grid, multiply_add: MultiplyAdd = multiply_add
) -> jax.Array:
    """The zero point is scaled apart from the codes."""
    ratio = multiply(grid.scale, divide(1, output.scale))
    steps = multiply_add(x.astype(jnp.float32), ratio, multiply(-grid.zero, ratio))
    same = (grid.scale == output.scale) & (grid.zero_point == output.zero_point)
    return jnp.where(same, x, output.codes(round_away(steps)))


def in_vectors(
    lanes: int, vector: jax.Array, scalar: jax.Array, axes: int | None = None
) -> jax.Array:
    """`vector` up to the last full vector of a kernel's loop, and `scalar` for what is left.

    The loop spans so many last `axes`, by default those of a file's one example.
    """
    axes = axes or max(vector.ndim - 1, 1)
    loop = (1,) * (vector.ndim - axes) + vector.shape[-axes:]
    size = math.prod(loop)
    return jnp.where(jnp.arange(size).reshape(loop) < size - size % lanes, vector, scalar)
