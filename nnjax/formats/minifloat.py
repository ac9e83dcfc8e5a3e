"""Float types with fewer bits than float32: rounding to them, and their bit patterns.

It is all float32 and integer arithmetic, so NumPy and every XLA backend give the same bits.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.exact import round_even, round_stochastically
from nnjax.host import namespace

MIN_EXPONENT, MAX_EXPONENT = -126, 127  # of a normal float32


@dataclasses.dataclass(frozen=True)
class Minifloat:
    """A binary float type with a sign bit and subnormal numbers.

    Attributes:
        min_exponent: That of the smallest normal number.
        largest: The largest finite number.
    """

    bits: int
    mantissa_bits: int
    min_exponent: int
    largest: float

    @classmethod
    def of(cls, dtype: Any) -> Self:
        info = jnp.finfo(dtype)
        # A spacing that is subnormal in float32 would be flushed to zero.
        min_exponent = max(info.minexp, MIN_EXPONENT + info.nmant)
        return cls(info.bits, info.nmant, min_exponent, float(info.max))

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def levels(self) -> np.ndarray:
        """The value of each bit pattern, with NaN for those that are not finite."""
        exponent, mantissa = np.divmod(np.arange(2 ** (self.bits - 1)), 2**self.mantissa_bits)
        steps = mantissa + (exponent > 0) * 2**self.mantissa_bits
        spacing = 2.0 ** (np.maximum(exponent - 1, 0) + self.min_exponent - self.mantissa_bits)
        magnitudes = np.where(steps * spacing <= self.largest, steps * spacing, np.nan)
        return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)

    def round(self, values: jax.Array, dither: jax.Array | None = None) -> jax.Array:
        """Round float32 values to this type's precision, with ties to even or by `dither`."""
        steps, exponent = self._in_steps(abs(values), dither)
        magnitudes = steps * power_of_two(exponent - self.mantissa_bits)
        return namespace(values).copysign(magnitudes, values)

    def encode(self, values: jax.Array, dither: jax.Array | None = None) -> jax.Array:
        """Round as `round` does, saturate, and return the bit patterns as uint8."""
        xp = namespace(values)
        steps, exponent = self._in_steps(xp.fmin(abs(values), self.largest), dither)
        magnitudes = ((exponent - self.min_exponent) << self.mantissa_bits) + steps.astype(np.int32)
        signs = xp.signbit(values).astype(np.uint8) << (self.bits - 1)
        return magnitudes.astype(np.uint8) | signs

    def fitting_exponent(self, magnitudes: jax.Array) -> jax.Array:
        """Return the smallest `e` for which `magnitudes / 2**e` is at most `largest`."""
        own = namespace(magnitudes).clip(exponent_of(magnitudes), MIN_EXPONENT, MAX_EXPONENT)
        is_beyond = magnitudes > power_of_two(own) * (self.largest / 2**self.max_exponent)
        return own - self.max_exponent + is_beyond.astype(np.int32)

    def _in_steps(self, magnitudes: jax.Array, dither: jax.Array | None) -> tuple[Any, Any]:
        """Round each magnitude to a multiple of the spacing at its exponent, and return both."""
        exponent = namespace(magnitudes).maximum(exponent_of(magnitudes), self.min_exponent)
        steps = magnitudes * power_of_two(self.mantissa_bits - exponent)
        whole = round_even(steps) if dither is None else round_stochastically(steps, dither)
        return whole, exponent


E4M3 = Minifloat(bits=8, mantissa_bits=3, min_exponent=-6, largest=448.0)
E5M2 = Minifloat(bits=8, mantissa_bits=2, min_exponent=-14, largest=57344.0)
E2M1 = Minifloat(bits=4, mantissa_bits=1, min_exponent=0, largest=6.0)


def exponent_of(magnitudes: jax.Array) -> jax.Array:
    """Compute `floor(log2(x))` of float32 exactly. It is -127 for zero, and 128 if not finite."""
    return (magnitudes.view(np.int32) >> 23 & 0xFF) - 127


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Compute `2**exponent` in float32, for int32 exponents of normal numbers."""
    return ((exponent + 127) << 23).view(np.float32)
