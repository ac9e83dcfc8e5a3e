"""Smooth activations. For 8 bits, each is worked out for all 256 codes and then looked up."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.arithmetic.exponentials import LONG, SHORT, expf
from nnjax.formats.arithmetic.grid import Grid
from nnjax.formats.exact import MultiplyAdd, divide, multiply, multiply_add, round_away, round_even
from nnjax.formats.fixed_point import scaled, shift_away, shift_up, split, wide

Curve = Callable[[jax.Array], jax.Array]


def in_float32(x: jax.Array, grid: Grid, output: Grid, curve: Curve) -> jax.Array:
    return output.codes(round_even(curve(grid.values(x)) * divide(1, output.scale)))


def from_table(x: jax.Array, grid: Grid, output: Grid, curve: Curve) -> jax.Array:
    steps = curve(grid.values(_every_code(x))) * divide(1, output.scale)
    return _looked_up(output.codes(round_away(steps)), x)


def from_xnnpack_table(
    x: jax.Array, grid: Grid, output: Grid, curve: Curve, multiply_add: MultiplyAdd = multiply_add
) -> jax.Array:
    """It adds the zero point before it rounds."""
    codes = multiply_add(curve(grid.values(_every_code(x))), divide(1, output.scale), output.zero)
    return _looked_up(output.saturated(round_even(codes)), x)


def sigmoid_in_fixed_point(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    return _looked_up(output.codes(shift_away(LONG.sigmoid(_words(x, grid), 4), 23)), x)


def tanh_in_fixed_point(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    return _looked_up(output.codes(shift_away(LONG.tanh(_words(x, grid), 4), 24)), x)


def sigmoid_of_int16(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    places = _places(x, grid, exponents=(-12,))
    upper = _interpolated_sigmoid(jnp.abs(places), 9, beyond=(2**15 - 1) << 10)
    return output.codes(shift_up(jnp.where(places < 0, 2**25 - 1 - upper, upper), 10))


def tanh_of_int16(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    """`2 * sigmoid(2 * x) - 1`."""
    places = _places(x, grid, exponents=(-12, -11))
    upper = _interpolated_sigmoid(jnp.abs(places), 8, beyond=(2**16 - 1) << 8) - 2**23
    return output.codes(shift_up(jnp.where(places < 0, -1 - upper, upper), 8))


def sigmoid_of_int16_in_litert(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    """It has another kernel for inputs with 3 whole bits."""
    direct = output.codes(SHORT.sigmoid(grid.steps(x), 3))
    return jnp.where(_is_near(grid, -12), direct, sigmoid_of_int16(x, grid, output))


def tanh_of_int16_in_litert(x: jax.Array, grid: Grid, output: Grid) -> jax.Array:
    """Likewise, and it doubles inputs with 4."""
    words = grid.steps(grid.codes(grid.steps(x) * (1 + _is_near(grid, -11))))
    is_direct = _is_near(grid, -12) | _is_near(grid, -11)
    return jnp.where(is_direct, output.codes(SHORT.tanh(words, 3)), tanh_of_int16(x, grid, output))


def sigmoid(x: jax.Array) -> jax.Array:
    return divide(1, 1 + expf(jnp.minimum(-x, 80)))


def elu_by_exp(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, expf(x) - 1, x)


def gelu(x: jax.Array) -> jax.Array:
    # JAX 0.12 expands its own erfc when it compiles, by when float64 is off again.
    erfc = rounded_once(lambda z: 1 - lax.erf(z))
    return multiply(0.5 * x, erfc(multiply(x, -math.sqrt(0.5))))


def gelu_by_tanh(x: jax.Array) -> jax.Array:
    cube = multiply(multiply(multiply(0.044715, x), x), x)
    inner = multiply(math.sqrt(2 / math.pi), x + cube)
    return multiply(0.5 * x, 1 + rounded_once(jnp.tanh)(inner))


def rounded_once(curve: Curve) -> Curve:
    return lambda x: curve(wide(x)).astype(jnp.float32)


def _words(x: jax.Array, grid: Grid) -> jax.Array:
    """Every code's value with 4 whole bits. From a radius on, it counts as the greatest."""
    steps, ratio = grid.steps(_every_code(x)), grid.scale * 2**27
    radius = (15 * 2**27) >> jnp.maximum(split(ratio)[1], 0)
    greatest = jnp.where(steps > -radius, LONG.one, -LONG.one)
    return jnp.where(jnp.abs(steps) < radius, scaled(steps, ratio), greatest)


def _is_near(grid: Grid, exponent: int) -> jax.Array:
    """Such a scale counts as that power of two."""
    return jnp.abs(jnp.log2(wide(grid.scale)) - exponent) < 1e-3


def _places(x: jax.Array, grid: Grid, exponents: tuple[int, ...]) -> jax.Array:
    """In steps of 1 / (3 * 2**12)."""
    scale = grid.scale
    for exponent in exponents:
        scale = jnp.where(_is_near(grid, exponent), 2.0**exponent, scale)
    ratio = wide(scale) * (3 * 2**12)
    bits = jnp.sum(ratio * 2.0 ** np.arange(31) <= (2**15 - 1) / 2)
    multiplier = (ratio * (1 << bits)).astype(jnp.int64)
    return shift_up(x.astype(jnp.int64) * multiplier, bits)


def _interpolated_sigmoid(places: jax.Array, bits: int, beyond: int) -> jax.Array:
    """Knots lie 1/24 apart, each raised so that the chords straddle the curve."""
    samples = 2**16 / (1 + np.exp(-np.arange(-1, 256) / 24))
    knots = np.round(samples[1:-1] - np.diff(samples, 2) / 16)
    table, index = jnp.asarray(np.append(knots, 2**16 - 1), jnp.int64), places >> bits
    left, right = (table[jnp.minimum(index + i, 255)] for i in (0, 1))
    return jnp.where(index < 255, (left << bits) + (places % 2**bits) * (right - left), beyond)


def _every_code(x: jax.Array) -> jax.Array:
    return jnp.asarray(np.arange(256, dtype=np.uint8).view(x.dtype))


def _looked_up(table: jax.Array, x: jax.Array) -> jax.Array:
    return table[x.view(jnp.uint8).astype(jnp.int32)]
