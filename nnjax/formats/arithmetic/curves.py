"""Smooth activations. For 8 bits, each is worked out for all 256 codes and then looked up."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.arithmetic.exponentials import ONE, exp, expf, reciprocal, twice_reciprocal
from nnjax.formats.arithmetic.grid import Grid
from nnjax.formats.exact import divide, multiply, round_away, round_even
from nnjax.formats.fixed_point import scaled, shift_away, split, wide

Curve = Callable[[jax.Array], jax.Array]


def in_float32(x: jax.Array, grid: Grid, output: Grid, curve: Curve) -> jax.Array:
    return output.codes(round_even(curve(grid.values(x)) * divide(1, output.scale)))


def from_table(x: jax.Array, grid: Grid, output: Grid, curve: Curve) -> jax.Array:
    steps = curve(grid.values(_every_code(x))) * divide(1, output.scale)
    return _looked_up(output.codes(round_away(steps)), x)


def from_xnnpack_table(x: jax.Array, grid: Grid, output: Grid, curve: Curve) -> jax.Array:
    """It adds the zero point before it rounds."""
    steps = multiply(curve(grid.values(_every_code(x))), divide(1, output.scale))
    return _looked_up(output.saturated(round_away(steps + output.zero)), x)


def sigmoid_in_fixed_point(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    steps, sizes, fits = _magnitudes(x, grid)
    upper = jnp.where(fits, reciprocal(exp(-sizes, 4)), ONE)
    shares = jnp.where(steps == 0, 2**30, jnp.where(steps > 0, upper, ONE - upper))
    return _looked_up(output.codes(shift_away(shares, 23)), x)


def tanh_in_fixed_point(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    steps, sizes, fits = _magnitudes(x, grid)
    upper = jnp.where(fits, 4 * (twice_reciprocal(exp(-sizes, 5)) - 2**29), ONE)
    return _looked_up(output.codes(jnp.sign(steps) * shift_away(upper, 24)), x)


def sigmoid(x: jax.Array) -> jax.Array:
    return divide(1, 1 + expf(jnp.minimum(-x, 80)))


def elu_by_exp(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, expf(x) - 1, x)


def gelu(x: jax.Array) -> jax.Array:
    return multiply(0.5 * x, rounded_once(lax.erfc)(multiply(x, -math.sqrt(0.5))))


def gelu_by_tanh(x: jax.Array) -> jax.Array:
    cube = multiply(multiply(multiply(0.044715, x), x), x)
    inner = multiply(math.sqrt(2 / math.pi), x + cube)
    return multiply(0.5 * x, 1 + rounded_once(jnp.tanh)(inner))


def rounded_once(curve: Curve) -> Curve:
    return lambda x: curve(wide(x)).astype(jnp.float32)


def _magnitudes(x: jax.Array, grid: Grid) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For every code: its steps, its size with 4 whole bits, and whether those are enough."""
    steps, ratio = grid.steps(_every_code(x)), grid.scale * 2**27
    fits = jnp.abs(steps) < (15 * 2**27) >> jnp.maximum(split(ratio)[1], 0)
    return steps, jnp.abs(scaled(steps, ratio)), fits


def _every_code(x: jax.Array) -> jax.Array:
    return jnp.asarray(np.arange(256, dtype=np.uint8).view(x.dtype))


def _looked_up(table: jax.Array, x: jax.Array) -> jax.Array:
    return table[x.view(jnp.uint8).astype(jnp.int32)]
