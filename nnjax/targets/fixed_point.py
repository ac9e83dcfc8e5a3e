"""Fixed-point arithmetic as gemmlowp, ruy and TFLite do it, under their names for it.

32-bit values are held in int64, so callers must enable 64-bit types.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.exact import round_even


def as_float64(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float64)


def in_vectors(
    lanes: int, vector: jax.Array, scalar: jax.Array, axes: int | None = None
) -> jax.Array:
    """Take `vector` up to the last full vector of a kernel's SIMD loop, and `scalar` for the tail.

    The loop spans the last `axes` axes: by default, all those of one example.
    """
    axes = axes or max(vector.ndim - 1, 1)
    loop = (1,) * (vector.ndim - axes) + vector.shape[-axes:]
    size = math.prod(loop)
    return jnp.where(jnp.arange(size).reshape(loop) < size - size % lanes, vector, scalar)


def quantize_multiplier(real_multiplier: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Split a real multiplier into `multiplier * 2 ** (exponent - 31)`, with 31 bits."""
    # Rounding the bits as one number lets a carry out of the fraction raise the exponent.
    bits = lax.bitcast_convert_type(jnp.abs(as_float64(real_multiplier)), jnp.int64)
    bits = rounding_right_shift(bits, 22)
    size, exponent = bits & (2**30 - 1) | 2**30, (bits >> 30) - 1022
    multiplier = jnp.where(real_multiplier < 0, -size, size)
    return jnp.where(exponent < -31, 0, multiplier), jnp.where(exponent < -31, 0, exponent)


def rounding_right_shift(values: jax.Array, bits: jax.Array | int) -> jax.Array:
    """Shift right and round to nearest, with ties upward."""
    return (values + (1 << bits >> 1)) >> bits


def rounding_divide_by_pot(values: jax.Array, bits: jax.Array | int) -> jax.Array:
    """Divide by a power of two and round to nearest, with ties away from zero."""
    return jnp.sign(values) * rounding_right_shift(jnp.abs(values), bits)


def rounding_doubling_high_mul(a: jax.Array, b: jax.Array | int) -> jax.Array:
    """Multiply two Q31 numbers, and round the result to Q31."""
    return rounding_right_shift(a * b, 31)


def high_mul_and_shift(
    values: jax.Array, multiplier: jax.Array, exponent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Multiply by a quantised multiplier; also return the right shift still to apply."""
    left, right = jnp.maximum(exponent, 0), jnp.maximum(-exponent, 0)
    # The devices shift in 32 bits, so a value that overflows there does here.
    shifted = (values.astype(jnp.int64) << left).astype(jnp.int32).astype(jnp.int64)
    return rounding_doubling_high_mul(shifted, multiplier), right


def multiply_by_quantized_multiplier(values: jax.Array, real_multiplier: jax.Array) -> jax.Array:
    """Multiply as gemmlowp does: a doubling high multiply and a shift, each rounded."""
    high, right = high_mul_and_shift(values, *quantize_multiplier(real_multiplier))
    return rounding_divide_by_pot(high, right)


def multiply_rounding_half_up(values: jax.Array, real_multiplier: jax.Array) -> jax.Array:
    """Multiply as ruy does: like gemmlowp, but the shift rounds ties upward."""
    return rounding_right_shift(*high_mul_and_shift(values, *quantize_multiplier(real_multiplier)))


def multiply_rounding_down(values: jax.Array, real_multiplier: jax.Array) -> jax.Array:
    """Multiply like gemmlowp, but with a shift that rounds down."""
    high, right = high_mul_and_shift(values, *quantize_multiplier(real_multiplier))
    return high >> right


def multiply_single_rounding(values: jax.Array, real_multiplier: jax.Array) -> jax.Array:
    """Multiply as NEON kernels do: with one rounding, whose ties go upward."""
    multiplier, exponent = quantize_multiplier(real_multiplier)
    return rounding_right_shift(values.astype(jnp.int64) * multiplier, 31 - exponent)


def inverse_sqrt(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Compute `1 / sqrt(values)` for positive integers, as a quantised multiplier and exponent.

    TFLite's `GetInvSqrtQuantizedMultiplierExp` scales a value into [1/4, 1) by a power of four,
    and takes five steps of Newton's method on numbers with 28 bits of fraction.
    """
    times = rounding_doubling_high_mul
    pairs = (lax.clz(values.astype(jnp.int32)).astype(jnp.int64) - 3) // 2
    half = values.astype(jnp.int64) << 2 * (pairs + 1) >> 4
    estimate = jnp.full_like(half, 2**28)
    for _ in range(5):
        cube = jnp.minimum(times(times(estimate, estimate), estimate) << 6, Q31.one)
        estimate = (times(estimate, 3 * 2**27) - times(half, cube)) << 3
    multiplier = times(estimate, round(2**30.5)) << jnp.maximum(pairs - 11, 0)
    exponent = jnp.minimum(pairs - 11, 0)
    return jnp.where(values == 1, Q31.one, multiplier), jnp.where(values == 1, 0, exponent)


def logarithm(x: jax.Array) -> jax.Array:
    """Compute the natural logarithm of a Q12.19 number of at least 1, in Q5.26, as TFLite does.

    It splits `x` into a power of the root of two, and a rest for a rational function.
    """
    times, root, fourth_root = rounding_doubling_high_mul, 1518500250, 1805811301  # of 1/2
    zeros = lax.clz(x) - 32
    other_zeros = lax.clz(times(x, root)) - 33
    rests = 2 * times(x << (zeros - 1), root), x << other_zeros
    rest = jnp.minimum(jnp.minimum(*rests), Q31.one)
    octaves = jnp.maximum(((12 - zeros) << 25) + 2**23, ((12 - other_zeros) << 25) - 2**23)
    mean, distance = (rest + fourth_root + 1) >> 1, 2 * (rest - fourth_root)
    square = times(distance, distance)
    numerator = times(distance, rest) + times(times(distance, square), 117049297)
    denominator = times(mean, 1057819769 + distance + times(square, 127690142))
    denominator += times(distance, 638450708)
    fraction = times(rounding_divide_by_pot(numerator, 6), Q31.reciprocal(denominator))
    return 2 * (times(octaves, round(math.log(2) * 2**31)) + fraction)


def interpolate(table: jax.Array, positions: jax.Array) -> jax.Array:
    """Interpolate linearly in an int16 lookup table of 513 entries, at positions up to 65535."""
    positions = jnp.clip(positions, 0, 65535)
    left, right = table[positions >> 7], table[(positions >> 7) + 1]
    return left + rounding_right_shift((right - left) * (positions & 127), 7)


_CUBIC = [
    float.fromhex(f"0x1.{c}") for c in ("c6af84b912394p-5", "ebfce50fac4f3p-3", "62e42ff0c52d6p-1")
]


def expf(x: jax.Array) -> jax.Array:
    """Compute `exp` as glibc, musl and Android do: a table in 32nds of an octave, and a cubic."""
    octaves = as_float64(jnp.clip(x, -110, 110)) * math.log2(math.e)
    nearest = round_even(octaves * 32) / 32
    rest = octaves - nearest
    between = ((_CUBIC[0] * rest + _CUBIC[1]) * rest + _CUBIC[2]) * rest + 1
    return (jnp.exp2(nearest) * between).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class FixedPoint:
    """gemmlowp's functions on numbers with a sign and `bits` bits. Results lie in [-1, 1]."""

    bits: int

    @property
    def one(self) -> int:
        return 2**self.bits - 1

    def exp(self, x: jax.Array, integer_bits: int) -> jax.Array:
        """Compute `exp(x)` for `x <= 0`, which has `integer_bits` before the binary point."""
        quarter = self.bits - 2 - integer_bits
        rest = (x & (2**quarter - 1)) - 2**quarter
        # A Taylor series around -1/8 serves the last quarter, and each bit before it is a factor.
        v, centre = (rest << integer_bits) + self._constant(1 / 8), self._constant(math.exp(-1 / 8))
        square = self._times(v, v)
        higher = rounding_divide_by_pot(self._times(square, square), 2) + self._times(square, v)
        series = v + rounding_divide_by_pot(self._times(higher, self._constant(1 / 3)) + square, 1)
        result = jnp.minimum(centre + self._times(series, centre), self.one)
        for bit in range(integer_bits + 2):
            factor = self._constant(math.exp(-(2.0**bit) / 4))
            is_set = (rest - x) >> (quarter + bit) & 1
            result = self._times(result, jnp.where(is_set, factor, self._constant(1)))
        return jnp.where(x == 0, self.one, result)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        """Compute `1 / (1 + x)` for `x` in [0, 1)."""
        return jnp.minimum(2 * self._half_reciprocal(x), self.one)

    def sigmoid(self, x: jax.Array, integer_bits: int) -> jax.Array:
        upper = self.reciprocal(self.exp(-jnp.abs(x), integer_bits))
        return jnp.where(x == 0, self._constant(1 / 2), jnp.where(x > 0, upper, self.one - upper))

    def tanh(self, x: jax.Array, integer_bits: int) -> jax.Array:
        half = self._half_reciprocal(self.exp(-jnp.abs(x), integer_bits + 1))
        return jnp.sign(x) * jnp.minimum(4 * half - self._constant(1), self.one)

    def _half_reciprocal(self, x: jax.Array) -> jax.Array:
        """Compute `0.5 / (1 + x)` in three steps of Newton's method."""
        middle = (x + self._constant(1)) >> 1
        estimate = self._constant(12 / 17) + self._times(middle, -self._constant(8 / 17))
        for _ in range(3):
            error = self._constant(1 / 4) - self._times(middle, estimate)
            estimate += 4 * self._times(estimate, error)
        return estimate

    def _times(self, a: jax.Array, b: jax.Array | int) -> jax.Array:
        return rounding_right_shift(a * b, self.bits)

    def _constant(self, value: float) -> int:
        return round(value * 2**self.bits)


Q31, Q15 = FixedPoint(31), FixedPoint(15)
