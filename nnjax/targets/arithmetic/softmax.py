"""SOFTMAX and LOG_SOFTMAX of quantised values, over the last axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.exact import MultiplyAdd, divide, multiply, multiply_add, round_away, round_even
from nnjax.targets.arithmetic.conversions import quantize_by_division
from nnjax.targets.fixed_point import (
    Q31,
    as_float64,
    expf,
    interpolate,
    logarithm,
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rounding_divide_by_pot,
    rounding_doubling_high_mul,
    rounding_right_shift,
)
from nnjax.targets.quant_params import QuantParams


def in_float32(x: jax.Array, quant: QuantParams, output: QuantParams, beta: float) -> jax.Array:
    logits = _distances_to_max(x).astype(jnp.float32) * (-beta * quant.scale)
    return output.add_zero_point(round_even(jax.nn.softmax(logits) / output.scale))


def from_float_table(
    x: jax.Array, quant: QuantParams, output: QuantParams, beta: float
) -> jax.Array:
    """Look up float32 exponentials, as LiteRT and onert do on x86-64."""
    powers = _exponentials(quant, beta)[_distances_to_max(x)]
    steps = multiply(powers, divide(1, _sum_in_order(powers) * output.scale))
    rounded = jnp.trunc(steps + 0.5) if output.dtype == "uint8" else round_away(steps)
    return output.add_zero_point(rounded)


def from_uint16_table(
    x: jax.Array, quant: QuantParams, output: QuantParams, beta: float
) -> jax.Array:
    """Sum 16-bit exponentials exactly and scale them in fixed point, as LiteRT does on Arm."""
    table = round_away(multiply(_exponentials(quant, beta), 65535)).astype(jnp.int32)
    powers = table[_distances_to_max(x)]
    total = powers.sum(-1, keepdims=True).astype(jnp.float32)
    steps = multiply_by_quantized_multiplier(powers, divide(1, total * output.scale))
    return output.add_zero_point(steps)


def through_floats(x: jax.Array, quant: QuantParams, output: QuantParams, beta: float) -> jax.Array:
    """Chain the reference kernels of DEQUANTIZE, a float32 SOFTMAX and QUANTIZE."""
    logits = quant.dequantize(x)
    powers = expf(multiply(logits - logits.max(-1, keepdims=True), beta))
    return quantize_by_division(divide(powers, _sum_in_order(powers)), output)


def in_fixed_point(x: jax.Array, quant: QuantParams, output: QuantParams, beta: float) -> jax.Array:
    """Compute gemmlowp's softmax: exponents have 5 integer bits, and their sum has 12."""
    _, _, powers, total = fixed_point_terms(x, quant, beta)
    zeros = lax.clz(total) - 32
    probabilities = rounding_doubling_high_mul(powers, Q31.reciprocal((total << zeros) - 2**31))
    return output.add_zero_point(rounding_divide_by_pot(probabilities, 35 - zeros))


def from_int16_tables(
    x: jax.Array,
    quant: QuantParams,
    output: QuantParams,
    beta: float,
    precision: type,
) -> jax.Array:
    """Interpolate in the two `int16_tables`."""
    exponentials, inverses = (jnp.asarray(table) for table in int16_tables(precision))
    ratio = divide(as_float64(quant.scale) * as_float64(jnp.float32(beta)), 10 / 65535)
    positions = multiply_by_quantized_multiplier(-_distances_to_max(x), ratio) + 65535
    powers = interpolate(exponentials, positions)
    total = powers.sum(-1, keepdims=True)
    zeros = lax.clz(total) - 32
    inverse = interpolate(inverses, rounding_right_shift(total << (zeros - 1), 14) - 2**16)
    return output.add_zero_point(rounding_right_shift(powers * inverse, 31 - zeros))


def int16_tables(precision: type) -> tuple[np.ndarray, np.ndarray]:
    """Two lookup tables built in `precision`: exp on [-10, 0], and 1 / x on [1, 2]."""
    exponentials: np.ndarray = np.exp(np.linspace(-10, 0, 1025)).astype(precision)
    return _knots(exponentials), _knots(1 / np.linspace(1, 2, 1025, dtype=precision))


def log_in_float32(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    logits = _distances_to_max(x).astype(jnp.float32) * -quant.scale
    return output.add_zero_point(round_even(jax.nn.log_softmax(logits) / output.scale))


def log_from_float_table(
    x: jax.Array,
    quant: QuantParams,
    output: QuantParams,
    multiply_add: MultiplyAdd = multiply_add,
) -> jax.Array:
    """Subtract the logarithm of a sum of float32 exponentials, as LiteRT and onert do."""
    powers = _exponentials(quant, 1.0)[_distances_to_max(x)]
    log_total = jnp.log(as_float64(_sum_in_order(powers))).astype(jnp.float32)
    q = x.astype(jnp.float32)
    offset = divide(multiply_add(q.max(-1, keepdims=True), quant.scale, log_total), output.scale)
    return output.add_zero_point(round_even(multiply_add(q, quant.multiplier_to(output), -offset)))


def log_in_fixed_point(x: jax.Array, quant: QuantParams, output: QuantParams) -> jax.Array:
    """Subtract the logarithm of gemmlowp's sum of exponentials. The output's scale is 1/16."""
    exponents, fits, _, total = fixed_point_terms(x, quant, 1.0)
    distances = _distances_to_max(x)
    steps = rounding_divide_by_pot(exponents[distances] - logarithm(total), 22)
    return output.add_zero_point(jnp.where(fits[distances], steps, -256))


def fixed_point_terms(x: jax.Array, quant: QuantParams, beta: float) -> tuple[jax.Array, ...]:
    """Each distance's exponent, whether it fits Q5.26, the exponentials of `x`, and their sum."""
    ratio = jnp.minimum(as_float64(quant.scale) * as_float64(jnp.float32(beta)) * 2**26, 2**31 - 1)
    distances = jnp.arange(256)
    fits = distances <= (31 * 2**26) >> jnp.maximum(quantize_multiplier(ratio)[1], 0)
    exponents = multiply_by_quantized_multiplier(-distances, ratio)
    powers = jnp.where(fits, Q31.exp(exponents, 5), 0)[_distances_to_max(x)]
    return exponents, fits, powers, rounding_divide_by_pot(powers, 12).sum(-1, keepdims=True)


def _exponentials(quant: QuantParams, beta: float) -> jax.Array:
    """Tabulate the exponential of each distance that a byte can have to its row's maximum."""
    return expf(multiply(jnp.arange(256, dtype=jnp.float32), multiply(quant.scale, -beta)))


def _sum_in_order(powers: jax.Array) -> jax.Array:
    columns = jnp.moveaxis(powers, -1, 0)
    total, _ = lax.scan(lambda total, column: (total + column, None), columns[0], columns[1:])
    return total[..., None]


def _distances_to_max(x: jax.Array) -> jax.Array:
    return x.max(-1, keepdims=True).astype(jnp.int32) - x.astype(jnp.int32)


def _knots(samples: np.ndarray) -> np.ndarray:
    """Return the ends of 512 chords, each moved to halve the error at its middle sample."""

    def away(values: np.ndarray) -> np.ndarray:
        return np.trunc(values + np.copysign(np.float64(0.5), values)).astype(values.dtype)

    ends, middles = samples[::2] * 2**15, samples[1::2] * 2**15
    errors = away((away(ends[:-1]) + ends[1:]) / 2) - away(middles)
    knots = away(ends) - np.append(away(errors / 2), 0)
    return np.minimum(knots, 2**15 - 1).astype(np.int64)
