"""Sums, differences and products of two tensors. `sign` is that of the second term."""

import jax
import jax.numpy as jnp

from nnjax.formats.arithmetic.grid import Bounds, Grid
from nnjax.formats.exact import divide, multiply, round_even
from nnjax.formats.fixed_point import scaled, shift_up, wide
from nnjax.formats.requantize import FLOAT32, TWICE, Rule

Grids = tuple[Grid, Grid, Grid]  # of the two inputs and the output


def sum_in_float32(
    a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, sign: int
) -> jax.Array:
    first, second, output = grids
    total = first.values(a) + sign * second.values(b)
    codes = output.codes(round_even(total * divide(1, output.scale)))
    return output.clamped(codes, bounds, FLOAT32)


def sum_in_fixed_point(
    a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, sign: int, negates_first: bool = False
) -> jax.Array:
    """Both terms move to one much finer grid. A term negated before that rounds otherwise."""
    first, second, output = grids
    bits = 15 if output.dtype == jnp.int16 else 20
    common = 2 * wide(jnp.maximum(first.scale, second.scale))

    def term(steps: jax.Array, grid: Grid) -> jax.Array:
        return scaled(steps << bits, divide(wide(grid.scale), common))

    before, after = (sign, 1) if negates_first else (1, sign)
    total = term(first.steps(a), first) + after * term(before * second.steps(b), second)
    codes = output.codes(scaled(total, divide(common, wide(output.scale) * 2**bits)))
    return output.clamped(codes, bounds, TWICE)


def sum_in_litert(a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, sign: int) -> jax.Array:
    """XNNPACK gives the larger ratio 21 bits, and declines ratios far from 1."""
    first, second, output = grids
    ratios = jnp.stack([first.ratio(output), sign * second.ratio(output)])
    bits = 21 - jnp.frexp(jnp.abs(ratios).max())[1]
    multipliers = round_even(ratios * (1 << bits).astype(jnp.float32)).astype(jnp.int32)
    total = first.steps(a) * multipliers[0] + second.steps(b) * multipliers[1]
    return jnp.where(
        ((jnp.abs(ratios) >= 2**-10) & (jnp.abs(ratios) < 2**8)).all(),
        output.clamped(output.codes(shift_up(total, bits)), bounds, FLOAT32),
        sum_in_fixed_point(a, b, grids, bounds, sign),
    )


def product(a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, rule: Rule) -> jax.Array:
    first, second, output = grids
    steps = rule.requantize(first.steps(a) * second.steps(b), *(grid.scale for grid in grids))
    return output.clamped(output.codes(steps), bounds, rule)


def product_in_litert(
    a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, rule: Rule = FLOAT32
) -> jax.Array:
    """XNNPACK declines ratios far from 1."""
    first, second, output = grids
    ratio = divide(multiply(first.scale, second.scale), output.scale)
    return jnp.where(
        (ratio >= 2**-16) & (ratio < 2**8),
        product(a, b, grids, bounds, rule),
        product(a, b, grids, bounds, TWICE),
    )
