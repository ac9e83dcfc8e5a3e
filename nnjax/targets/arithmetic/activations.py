"""Activations as operators of their own. Smooth ones on 8 bits use a 256-entry lookup table."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.exact import MultiplyAdd, divide, multiply, multiply_add, round_away, round_even
from nnjax.targets.arithmetic import conversions
from nnjax.targets.fixed_point import (
    Q15,
    Q31,
    as_float64,
    expf,
    high_mul_and_shift,
    interpolate,
    inverse_sqrt,
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rounding_divide_by_pot,
    rounding_doubling_high_mul,
    rounding_right_shift,
)
from nnjax.targets.quant_params import Bounds, QuantParams
from nnjax.targets.requantize import FLOAT32, GEMMLOWP

Activation = Callable[[jax.Array], jax.Array]

# The int16 kernels take a scale that is near one of these powers of two for exactly that.
SIGMOID_EXPONENTS, TANH_EXPONENTS = (-12,), (-12, -11)


def in_float32(
    x: jax.Array, quant: QuantParams, output: QuantParams, activation: Activation
) -> jax.Array:
    """Dequantise, apply the activation in float32, and quantise."""
    return conversions.quantize_by_reciprocal(activation(quant.dequantize(x)), output)


def from_table(
    x: jax.Array, quant: QuantParams, output: QuantParams, activation: Activation
) -> jax.Array:
    """Use a lookup table as TFLite's reference kernels build it."""
    steps = activation(quant.dequantize(_all_byte_values(x))) * divide(1, output.scale)
    return _look_up(output.add_zero_point(round_away(steps)), x)


def from_xnnpack_table(
    x: jax.Array,
    quant: QuantParams,
    output: QuantParams,
    activation: Activation,
    multiply_add: MultiplyAdd = multiply_add,
) -> jax.Array:
    """Use a lookup table as XNNPACK builds it, adding the zero point before rounding."""
    values = activation(quant.dequantize(_all_byte_values(x)))
    q = multiply_add(values, divide(1, output.scale), output.float_zero_point)
    return _look_up(output.saturate(round_even(q)), x)


def sigmoid_in_fixed_point(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    steps = rounding_divide_by_pot(Q31.sigmoid(_to_q4_27(x, quant), 4), 23)
    return _look_up(output.add_zero_point(steps), x)


def tanh_in_fixed_point(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    steps = rounding_divide_by_pot(Q31.tanh(_to_q4_27(x, quant), 4), 24)
    return _look_up(output.add_zero_point(steps), x)


def sigmoid_of_int16(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    positions = _table_positions(x, quant, SIGMOID_EXPONENTS)
    upper = _interpolated_sigmoid(jnp.abs(positions), 9, beyond=(2**15 - 1) << 10)
    mirrored = jnp.where(positions < 0, 2**25 - 1 - upper, upper)
    return output.add_zero_point(rounding_right_shift(mirrored, 10))


def tanh_of_int16(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    """Compute `2 * sigmoid(2 * x) - 1` from the sigmoid's lookup table."""
    positions = _table_positions(x, quant, TANH_EXPONENTS)
    upper = _interpolated_sigmoid(jnp.abs(positions), 8, beyond=(2**16 - 1) << 8) - 2**23
    mirrored = jnp.where(positions < 0, -1 - upper, upper)
    return output.add_zero_point(rounding_right_shift(mirrored, 8))


def sigmoid_of_int16_in_litert(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    """Compute LiteRT's int16 sigmoid, which has a special kernel for Q3.12 inputs."""
    direct = output.add_zero_point(Q15.sigmoid(quant.subtract_zero_point(x), 3))
    return jnp.where(_is_near(quant, -12), direct, sigmoid_of_int16(x, quant, output))


def tanh_of_int16_in_litert(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    """Compute LiteRT's int16 tanh, which has a special kernel for Q3.12 and Q4.11 inputs."""
    q3_12 = quant.add_zero_point(quant.subtract_zero_point(x) * (1 + _is_near(quant, -11)))
    direct = output.add_zero_point(Q15.tanh(quant.subtract_zero_point(q3_12), 3))
    is_direct = _is_near(quant, -12) | _is_near(quant, -11)
    return jnp.where(is_direct, direct, tanh_of_int16(x, quant, output))


def sigmoid(x: jax.Array) -> jax.Array:
    return divide(1, 1 + expf(jnp.minimum(-x, 80)))


def elu_by_exp(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, expf(x) - 1, x)


def gelu(x: jax.Array) -> jax.Array:
    # JAX 0.12 expands its own erfc when it compiles, when float64 is off again.
    erfc = rounded_once(lambda z: 1 - lax.erf(z))
    return multiply(0.5 * x, erfc(multiply(x, -math.sqrt(0.5))))


def gelu_by_tanh(x: jax.Array) -> jax.Array:
    cube = multiply(multiply(multiply(0.044715, x), x), x)
    inner = multiply(math.sqrt(2 / math.pi), x + cube)
    return multiply(0.5 * x, 1 + rounded_once(jnp.tanh)(inner))


def exp(x: jax.Array) -> jax.Array:
    return expf(jnp.minimum(x, 40))  # any more saturates every output


def log(x: jax.Array) -> jax.Array:
    """Compute the logarithm, and a value that saturates any output where `x` is not positive."""
    return jnp.where(x > 0, rounded_once(jnp.log)(x), -1e20)


def rounded_once(activation: Activation) -> Activation:
    """Make an activation compute in float64, and round its result to float32."""
    return lambda x: activation(as_float64(x)).astype(jnp.float32)


def clamp_in_float32(
    x: jax.Array, quant: QuantParams, output: QuantParams, bounds: Bounds
) -> jax.Array:
    return output.clamp(conversions.in_float32(x, quant, output), bounds, FLOAT32)


def clamp_in_fixed_point(
    x: jax.Array, quant: QuantParams, output: QuantParams, bounds: Bounds
) -> jax.Array:
    return output.clamp(conversions.in_fixed_point(x, quant, output), bounds, GEMMLOWP)


def leaky_in_float32(
    x: jax.Array, quant: QuantParams, output: QuantParams, alpha: float
) -> jax.Array:
    steps = jax.nn.leaky_relu(quant.subtract_zero_point(x).astype(jnp.float32), alpha)
    return output.add_zero_point(round_even(steps * quant.multiplier_to(output)))


def leaky_in_fixed_point(
    x: jax.Array, quant: QuantParams, output: QuantParams, alpha: float, negates_first: bool = False
) -> jax.Array:
    """Compute leaky ReLU; `negates_first` applies a slope's sign before the rounding."""
    steps, sign = quant.subtract_zero_point(x), -1 if alpha < 0 and not negates_first else 1
    slope = as_float64(quant.scale) * as_float64(jnp.float32(sign * alpha))
    below = sign * multiply_by_quantized_multiplier(steps, divide(slope, as_float64(output.scale)))
    above = multiply_by_quantized_multiplier(steps, quant.multiplier64_to(output))
    return output.add_zero_point(jnp.where(steps < 0, below, above))


def leaky_in_litert(
    x: jax.Array, quant: QuantParams, output: QuantParams, alpha: float
) -> jax.Array:
    """Compute leaky ReLU as XNNPACK does, unless the slopes do not fit in its 16 bits."""
    steps, above = quant.subtract_zero_point(x), quant.multiplier_to(output)
    below = multiply(above, alpha)
    fits = (jnp.minimum(above, jnp.abs(below)) >= 2**-8) & (jnp.maximum(above, below) <= 128)
    fits &= below >= 2**-8 - 128
    q = output.add_zero_point(conversions.multiply_q8(steps, jnp.where(steps < 0, below, above)))
    return jnp.where(fits, q, leaky_in_fixed_point(x, quant, output, alpha))


def hard_swish_in_fixed_point(
    x: jax.Array, quant: QuantParams, output: QuantParams, in_neon: bool = False
) -> jax.Array:
    """Multiply the input by its hard sigmoid, both in 16 bits."""

    def short_multiplier(scale: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        multiplier, exponent = quantize_multiplier(divide(quant.scale / 128, scale))
        return jnp.minimum(rounding_right_shift(multiplier, 16), Q15.one), exponent

    def shifted_left(values: jax.Array, bits: jax.Array) -> jax.Array:
        return jnp.clip(values << bits, -(2**15), Q15.one)

    fine = quant.subtract_zero_point(_all_byte_values(x)).astype(jnp.int64) << 7
    multiplier, exponent = short_multiplier(3 / 2**15)
    gate = rounding_right_shift(shifted_left(fine, jnp.maximum(exponent - 1, 0)) * multiplier, 15)
    gate = shifted_left(gate, jnp.clip(exponent, 0, 1))
    shift_right = rounding_right_shift if in_neon else rounding_divide_by_pot
    gate = (shift_right(gate, jnp.maximum(-exponent, 0)) + 2**15) >> 1
    multiplier, exponent = short_multiplier(output.scale)
    product = gate * rounding_right_shift(fine * multiplier, 15)
    if in_neon:
        steps = rounding_right_shift(product >> 15, -exponent)
    else:
        high = jnp.sign(product) * (jnp.abs(product) >> 15)
        # From a shift of 16 bits on, the mask with which it rounds overflows.
        overflowed = jnp.where(high < 0, -1, 1)
        steps = jnp.where(exponent <= -16, overflowed, rounding_divide_by_pot(high, -exponent))
    return _look_up(output.add_zero_point(steps), x)


def l2_normalize(
    x: jax.Array, quant: QuantParams, output: QuantParams, real: jax.Array | None = None
) -> jax.Array:
    """Divide each row by its length, in fixed point. Where `real` is false, a value counts as 0."""
    steps = quant.subtract_zero_point(x)
    steps = steps if real is None else jnp.where(real, steps, 0)
    multiplier, exponent = inverse_sqrt(jnp.maximum((steps * steps).sum(-1, keepdims=True), 1))
    # The kernels for uint8 scale up before they multiply, and those for int8 shift less afterwards.
    steps, exponent = (128 * steps, exponent) if x.dtype == jnp.uint8 else (steps, exponent + 7)
    high = high_mul_and_shift(steps, multiplier, exponent)
    return output.add_zero_point(rounding_divide_by_pot(*high))


def abs_in_fixed_point(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    steps, multiplier = jnp.abs(quant.subtract_zero_point(x)), quant.multiplier64_to(output)
    return output.add_zero_point(multiply_by_quantized_multiplier(steps, multiplier))


def rsqrt(x: jax.Array) -> jax.Array:
    """Compute `1 / sqrt(x)`, and a value that saturates any output where `x` is not positive."""
    return jnp.where(x > 0, divide(1, rounded_once(jnp.sqrt)(x)), 1e20)


def rsqrt_in_fixed_point(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    """Compute rsqrt in fixed point. Zero saturates, as do negatives, on which runtimes fail."""
    steps = quant.subtract_zero_point(x)
    root = multiply(jnp.sqrt(as_float64(quant.scale)), as_float64(output.scale))
    multiplier, exponent = quantize_multiplier(divide(1, root))
    inverse, shift = inverse_sqrt(jnp.maximum(steps, 1))
    inverse = rounding_doubling_high_mul(1 << (20 + shift), inverse)
    y = rounding_divide_by_pot(*high_mul_and_shift(inverse, multiplier, exponent - 20))
    return output.add_zero_point(jnp.where(steps > 0, y, 2**16))


def rsqrt_from_int16_table(
    x: jax.Array, quant: QuantParams, output: QuantParams, multiply_add: MultiplyAdd = multiply_add
) -> jax.Array:
    """Interpolate in LiteRT's table, whose entries are moved to halve the error between them."""

    def span(scale: jax.Array) -> jax.Array:
        return multiply(scale, 32767) + scale * 32768

    def function(inputs: jax.Array) -> jax.Array:
        return jnp.where(inputs > 0, rsqrt(inputs), multiply(output.scale, 32767))

    step, factor = span(quant.scale) * 2**-9, divide(65536, span(output.scale))
    inputs = multiply_add(jnp.arange(513, dtype=jnp.float32), step, quant.scale * -32768)
    ends = function(inputs)
    samples, middles = (
        round_away(multiply(y, factor)) for y in (ends[:-1], function(inputs[:-1] + step * 0.5))
    )
    errors = round_away(multiply_add(ends[1:], factor, samples) * 0.5) - middles
    last = round_away(multiply(function(multiply(quant.scale, 32767)), factor))
    table = output.saturate(jnp.append(samples - round_away(errors * 0.5), last)).astype(jnp.int32)
    return output.saturate(interpolate(table, jnp.maximum(x.astype(jnp.int32), 0) + 2**15))


def _to_q4_27(x: jax.Array, quant: QuantParams) -> jax.Array:
    """Convert all 256 input values to Q4.27, saturating beyond the input radius."""
    steps, ratio = quant.subtract_zero_point(_all_byte_values(x)), quant.scale * 2**27
    radius = (15 * 2**27) >> jnp.maximum(quantize_multiplier(ratio)[1], 0)
    limit = jnp.where(steps > -radius, Q31.one, -Q31.one)
    return jnp.where(jnp.abs(steps) < radius, multiply_by_quantized_multiplier(steps, ratio), limit)


def _is_near(quant: QuantParams, exponent: int) -> jax.Array:
    """Tell whether the kernel treats the scale as exactly `2 ** exponent`."""
    return jnp.abs(jnp.log2(as_float64(quant.scale)) - exponent) < 1e-3


def _table_positions(x: jax.Array, quant: QuantParams, exponents: tuple[int, ...]) -> jax.Array:
    """Rescale the input to multiples of 1 / (3 * 2**12), which index the lookup table."""
    multiplier, bits = table_scaling(quant, exponents)
    return rounding_right_shift(x.astype(jnp.int64) * multiplier, bits)


def table_scaling(quant: QuantParams, exponents: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The multiplier and right shift from an int16 input to positions in the sigmoid's table."""
    scale = quant.scale
    for exponent in exponents:
        scale = jnp.where(_is_near(quant, exponent), 2.0**exponent, scale)
    ratio = as_float64(scale) * (3 * 2**12)
    bits = jnp.sum(ratio * 2.0 ** np.arange(31) <= (2**15 - 1) / 2)
    return (ratio * (1 << bits)).astype(jnp.int64), bits


def sigmoid_knots() -> np.ndarray:
    """The sigmoid in Q0.16 at 256 knots 1/24 apart, each raised to halve its chords' error."""
    samples = 2**16 / (1 + np.exp(-np.arange(-1, 256) / 24))
    return np.append(np.round(samples[1:-1] - np.diff(samples, 2) / 16), 2**16 - 1)


def _interpolated_sigmoid(positions: jax.Array, bits: int, beyond: int) -> jax.Array:
    table, index = jnp.asarray(sigmoid_knots(), jnp.int64), positions >> bits
    left, right = (table[jnp.minimum(index + i, 255)] for i in (0, 1))
    return jnp.where(index < 255, (left << bits) + (positions % 2**bits) * (right - left), beyond)


def _all_byte_values(x: jax.Array) -> jax.Array:
    return jnp.asarray(np.arange(256, dtype=np.uint8).view(x.dtype))


def _look_up(table: jax.Array, x: jax.Array) -> jax.Array:
    return table[x.view(jnp.uint8).astype(jnp.int32)]
