"""How runtimes scale an integer sum to the output's step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.exact import divide, multiply, round_away, round_even
from nnjax.formats.fixed_point import scaled, scaled_once, scaled_upward, shift_up, split, wide


class Rule(NamedTuple):
    """One kernel's rounding.

    Attributes:
        requantize: From the sums and the float32 scales of input, weight and output to whole
            steps. All but `FLOAT32` need 64-bit types, which the caller switches on.
        bound: From a clamp's bound, in steps, and the output's zero point to a code.
    """

    requantize: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
    bound: Callable[[jax.Array, jax.Array], jax.Array] = lambda steps, zero_point: (
        round_away(steps) + zero_point
    )


def _in_float32(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    return round_even(sums.astype(jnp.float32) * divide(multiply(x, weight), y))


def _in_float64(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    return round_away(wide(sums) * _ratio(x, weight, y))


def _twice(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    return scaled(sums, _ratio(x, weight, y))


def _twice_upward(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    return scaled_upward(sums, _ratio(x, weight, y))


def _twice_by_eights(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    """LiteRT's depthwise kernel rounds as ruy does only in whole vectors of units."""
    units, ratio = sums.shape[-1], _ratio(x, weight, y)
    in_vectors = lax.broadcast_to_rank(jnp.arange(units) < units - units % 8, sums.ndim)
    return jnp.where(in_vectors, scaled_upward(sums, ratio), scaled(sums, ratio))


def _twice_narrow(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    """The product of the two scales is rounded to float32."""
    return scaled(sums, divide(wide(multiply(x, weight)), wide(y)))


def _twice_narrowest(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    """So is its quotient by the third."""
    return scaled(sums, divide(multiply(x, weight), y))


def _short_multiplier(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    """For sums of up to 48 bits, the multiplier is cut to 16."""
    multiplier, exponent = split(_ratio(x, weight, y))
    short, shift = jnp.minimum((multiplier + 2**15) >> 16, 2**15 - 1), 15 - exponent
    return shift_up(sums.astype(jnp.int64) * short, shift)


def _once(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    return scaled_once(sums, _ratio(x, weight, y))


def _once_narrowest(sums: jax.Array, x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    """XNNPACK's `rndnu`, whose multiplier is worked out in float32."""
    return scaled_once(sums, divide(multiply(x, weight), y))


def _ratio(x: jax.Array, weight: jax.Array, y: jax.Array) -> jax.Array:
    return divide(multiply(wide(x), wide(weight)), wide(y))


FLOAT32 = Rule(_in_float32, bound=lambda steps, zero_point: round_even(steps + zero_point))
FLOAT64 = Rule(_in_float64)
TWICE = Rule(_twice)
TWICE_UPWARD = Rule(_twice_upward)
TWICE_BY_EIGHTS = Rule(_twice_by_eights)
TWICE_NARROW = Rule(_twice_narrow)
TWICE_NARROWEST = Rule(_twice_narrowest)
SHORT = Rule(_short_multiplier)
ONCE = Rule(_once)
ONCE_NARROWEST = Rule(_once_narrowest, FLOAT32.bound)
