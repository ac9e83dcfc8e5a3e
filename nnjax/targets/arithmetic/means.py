"""MEAN and SUM: from the int32 total of `count` quantised values to the quantised result."""

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.exact import MultiplyAdd, divide, multiply, multiply_add, round_away, round_even
from nnjax.targets.fixed_point import (
    high_mul_and_shift,
    quantize_multiplier,
    rounding_divide_by_pot,
)
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.requantize import GEMMLOWP


def in_float32(
    total: jax.Array,
    quant: QuantParams,
    output: QuantParams,
    count: int,
    multiply_add: MultiplyAdd = multiply_add,
    averages: bool = True,
) -> jax.Array:
    """Compute the mean or the sum as XNNPACK does, with both zero points in one offset."""
    ratio = quant.multiplier_to(output)
    ratio = multiply(ratio, divide(jnp.float32(1), count)) if averages else ratio
    zero_points = (-count * quant.zero_point).astype(jnp.float32)
    offset = multiply_add(zero_points, ratio, output.float_zero_point)
    return output.saturate(round_even(multiply_add(total.astype(jnp.float32), ratio, offset)))


def in_fixed_point(
    total: jax.Array, quant: QuantParams, output: QuantParams, count: int
) -> jax.Array:
    """Divide the multiplier by the count, keeping as many bits as the shift allows."""
    multiplier, exponent = quantize_multiplier(quant.multiplier64_to(output))
    bits = jnp.minimum(31 - lax.clz(jnp.int32(count)), 31 + exponent)
    steps = total - count * quant.zero_point
    high = high_mul_and_shift(steps, (multiplier << bits) // count, exponent - bits)
    return output.add_zero_point(rounding_divide_by_pot(*high))


def sum_in_fixed_point(
    total: jax.Array, quant: QuantParams, output: QuantParams, count: int
) -> jax.Array:
    steps = total - count * quant.zero_point
    return output.add_zero_point(GEMMLOWP.apply(steps, quant.multiplier64_to(output)))


def sum_of_int16(
    total: jax.Array, quant: QuantParams, output: QuantParams, count: int
) -> jax.Array:
    """Scale the sum in float32, as LiteRT's optimised kernel does."""
    return output.saturate(round_away(total.astype(jnp.float32) * quant.multiplier_to(output)))


def in_onert(
    total: jax.Array,
    quant: QuantParams,
    output: QuantParams,
    count: int,
    multiply_add: MultiplyAdd = multiply_add,
) -> jax.Array:
    """Compute the mean as onert does: divide in float32, then rescale."""
    ratio, mean = quant.multiplier_to(output), divide(total.astype(jnp.float32), count)
    steps = multiply_add(mean, ratio, multiply(-quant.float_zero_point, ratio))
    return output.saturate(jnp.trunc(steps + output.float_zero_point + 0.5))
