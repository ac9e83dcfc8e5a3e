"""Float steps that keep their own rounding under `jit`, so that codes match other programs'."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def divide(numerator: Any, divisor: Any) -> jax.Array:
    """A correctly rounded quotient of finite numbers."""
    # XLA regroups chains of quotients, and multiplies by the reciprocal of a broadcast divisor.
    # Adding zeros made from both gives each the full shape, under `vmap` too.
    zeros = 0 * numerator + 0 * divisor
    numerator, divisor = lax.optimization_barrier((numerator + zeros, divisor + zeros))
    return numerator / divisor


def multiply(a: Any, b: Any) -> jax.Array:
    """A product that is rounded before anything is added to it, or multiplies it again."""
    product = a * b
    return jnp.where(product == product, product, jnp.nan)


def round_away(values: jax.Array) -> jax.Array:
    return lax.round(values, lax.RoundingMethod.AWAY_FROM_ZERO)


def round_even(values: jax.Array) -> jax.Array:
    return lax.round(values, lax.RoundingMethod.TO_NEAREST_EVEN)


@jax.custom_jvp
def straight_through(value: jax.Array, smooth: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `smooth`. Rounding has no useful slope of its own."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))
