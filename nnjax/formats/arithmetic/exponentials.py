"""The exponential and its kin, as C libraries and gemmlowp approximate them."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from nnjax.formats.exact import round_even
from nnjax.formats.fixed_point import shift_away, shift_up, wide

_CUBIC = [
    float.fromhex(f"0x1.{c}") for c in ("c6af84b912394p-5", "ebfce50fac4f3p-3", "62e42ff0c52d6p-1")
]


def expf(x: jax.Array) -> jax.Array:
    """That of glibc, musl and Android: a table in 32nds of an octave, and a cubic between them."""
    octaves = wide(jnp.clip(x, -110, 110)) * math.log2(math.e)
    nearest = round_even(octaves * 32) / 32
    rest = octaves - nearest
    between = ((_CUBIC[0] * rest + _CUBIC[1]) * rest + _CUBIC[2]) * rest + 1
    return (jnp.exp2(nearest) * between).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Words:
    """gemmlowp's functions for words of a sign and `bits` bits. Results have no whole bits."""

    bits: int

    @property
    def one(self) -> int:
        return 2**self.bits - 1

    def exp(self, x: jax.Array, whole_bits: int) -> jax.Array:
        """Of `x <= 0`, which has `whole_bits` before the point."""
        quarter = self.bits - 2 - whole_bits
        rest = (x & (2**quarter - 1)) - 2**quarter
        # A Taylor series around -1/8 serves the last quarter, and each bit before it is a factor.
        v, centre = (rest << whole_bits) + self._word(1 / 8), self._word(math.exp(-1 / 8))
        square = self._times(v, v)
        higher = shift_away(self._times(square, square), 2) + self._times(square, v)
        series = v + shift_away(self._times(higher, self._word(1 / 3)) + square, 1)
        result = jnp.minimum(centre + self._times(series, centre), self.one)
        for bit in range(whole_bits + 2):
            factor = self._word(math.exp(-(2.0**bit) / 4))
            is_set = (rest - x) >> (quarter + bit) & 1
            result = self._times(result, jnp.where(is_set, factor, self._word(1)))
        return jnp.where(x == 0, self.one, result)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        """`1 / (1 + x)` for `x` in [0, 1)."""
        return jnp.minimum(2 * self._half_reciprocal(x), self.one)

    def sigmoid(self, x: jax.Array, whole_bits: int) -> jax.Array:
        upper = self.reciprocal(self.exp(-jnp.abs(x), whole_bits))
        return jnp.where(x == 0, self._word(1 / 2), jnp.where(x > 0, upper, self.one - upper))

    def tanh(self, x: jax.Array, whole_bits: int) -> jax.Array:
        half = self._half_reciprocal(self.exp(-jnp.abs(x), whole_bits + 1))
        return jnp.sign(x) * jnp.minimum(4 * half - self._word(1), self.one)

    def _half_reciprocal(self, x: jax.Array) -> jax.Array:
        """Three steps of Newton's method."""
        middle = (x + self._word(1)) >> 1
        estimate = self._word(12 / 17) + self._times(middle, -self._word(8 / 17))
        for _ in range(3):
            error = self._word(1 / 4) - self._times(middle, estimate)
            estimate += 4 * self._times(estimate, error)
        return estimate

    def _times(self, a: jax.Array, b: jax.Array | int) -> jax.Array:
        return shift_up(a * b, self.bits)

    def _word(self, value: float) -> int:
        return round(value * 2**self.bits)


LONG, SHORT = Words(31), Words(15)
