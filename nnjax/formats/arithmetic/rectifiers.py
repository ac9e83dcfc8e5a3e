"""The ReLU family as operators of their own."""

import jax
import jax.numpy as jnp

from nnjax.formats.arithmetic import conversions
from nnjax.formats.arithmetic.grid import Bounds, Grid
from nnjax.formats.exact import divide, multiply, round_even
from nnjax.formats.fixed_point import scaled, wide
from nnjax.formats.requantize import FLOAT32, TWICE


def clamp_in_float32(x: jax.Array, grid: Grid, output: Grid, bounds: Bounds) -> jax.Array:
    return output.clamped(conversions.in_float32(x, grid, output), bounds, FLOAT32)


def clamp_in_fixed_point(x: jax.Array, grid: Grid, output: Grid, bounds: Bounds) -> jax.Array:
    return output.clamped(conversions.in_fixed_point(x, grid, output), bounds, TWICE)


def leaky_in_float32(x: jax.Array, grid: Grid, output: Grid, alpha: float) -> jax.Array:
    steps = jax.nn.leaky_relu(grid.steps(x).astype(jnp.float32), alpha)
    return output.codes(round_even(steps * grid.ratio(output)))


def leaky_in_fixed_point(
    x: jax.Array, grid: Grid, output: Grid, alpha: float, negates_first: bool = False
) -> jax.Array:
    """A negative slope's sign is applied after the rounding or before it, which moves ties."""
    steps, sign = grid.steps(x), -1 if alpha < 0 and not negates_first else 1
    slope = divide(wide(grid.scale) * wide(jnp.float32(sign * alpha)), wide(output.scale))
    above = scaled(steps, grid.wide_ratio(output))
    return output.codes(jnp.where(steps < 0, sign * scaled(steps, slope), above))


def leaky_in_litert(x: jax.Array, grid: Grid, output: Grid, alpha: float) -> jax.Array:
    """XNNPACK declines slopes that its 16 bits do not hold."""
    steps, above = grid.steps(x), grid.ratio(output)
    below = multiply(above, alpha)
    fits = (jnp.minimum(above, jnp.abs(below)) >= 2**-8) & (jnp.maximum(above, below) <= 128)
    return jnp.where(
        fits & (below >= 2**-8 - 128),
        output.codes(conversions.scaled_coarsely(steps, jnp.where(steps < 0, below, above))),
        leaky_in_fixed_point(x, grid, output, alpha),
    )
