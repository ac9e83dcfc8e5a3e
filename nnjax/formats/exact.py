"""Float operations that round as written under `jit`, so that results match other programs'.

Those that weights are quantised with also take NumPy arrays, and then give the bits that XLA would.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Compilers fuse `a * b + c` for Arm, and not for plain x86-64.
MultiplyAdd = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def divide(numerator: Any, divisor: Any) -> jax.Array:
    """Divide finite numbers with correct rounding, on a GPU too."""
    # XLA regroups chains of quotients, and multiplies by the reciprocal of a broadcast divisor.
    # Adding zeros made from both gives each the full shape, under `vmap` too.
    zeros = 0 * numerator + 0 * divisor
    if _is_numpy(zeros):
        return _flushed(_flushed(numerator + zeros) / _flushed(divisor + zeros))
    numerator, divisor = lax.optimization_barrier((numerator + zeros, divisor + zeros))
    is_float32 = numerator.dtype == jnp.float32
    return _float32_quotient(numerator, divisor) if is_float32 else numerator / divisor


@jax.custom_jvp
@jax.jit
def _float32_quotient(numerator: jax.Array, divisor: jax.Array) -> jax.Array:
    """Divide in float64 on a GPU, where XLA's float32 division can be one bit off."""
    return lax.platform_dependent(
        numerator, divisor, cuda=_through_float64, rocm=_through_float64, default=lax.div
    )


_float32_quotient.defjvps(
    lambda tangent, quotient, numerator, divisor: tangent / divisor,
    lambda tangent, quotient, numerator, divisor: -tangent * quotient / divisor,
)


def _through_float64(numerator: jax.Array, divisor: jax.Array) -> jax.Array:
    """Divide in float64. With over twice the digits, rounding twice equals rounding once."""
    with jax.enable_x64():
        numerator, divisor = numerator.astype(jnp.float64), divisor.astype(jnp.float64)
        # Without the added zero, LLVM would see that too, and divide in float32 after all.
        return lax.div(numerator, divisor + 0 * numerator).astype(jnp.float32)


def multiply(a: Any, b: Any) -> jax.Array:
    """Multiply, and stop XLA from fusing or regrouping the product before it is rounded."""
    product = a * b
    if _is_numpy(product):
        return _flushed(product)
    return jnp.where(product == product, product, jnp.nan)


def fused_multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """Compute float32 `a * b + c` with one rounding. The caller enables 64-bit types."""
    a, b, c = (term.astype(jnp.float64) for term in (a, b, c))
    return (a * b + c).astype(jnp.float32)


def multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """Compute `a * b + c`, rounding the product first."""
    return multiply(a, b) + c


def round_away(values: Any) -> Any:
    if _is_numpy(values):
        below_half = np.nextafter(values.dtype.type(0.5), 0)
        return np.trunc(values + np.copysign(below_half, values))
    return lax.round(values, lax.RoundingMethod.AWAY_FROM_ZERO)


def round_even(values: Any) -> Any:
    if _is_numpy(values):
        return np.rint(values)
    return lax.round(values, lax.RoundingMethod.TO_NEAREST_EVEN)


def round_stochastically(values: jax.Array, dither: jax.Array) -> jax.Array:
    """Round up with a probability of the fraction, given `dither` that is uniform in [0, 1)."""
    below = jnp.floor(values)
    return below + (dither < values - below).astype(below.dtype)


def _is_numpy(values: Any) -> bool:
    return isinstance(values, np.ndarray | np.generic)


def _flushed(values: Any) -> Any:
    """Replace subnormal numbers by zero, as XLA does on a CPU."""
    return values * ~(np.abs(values) < np.finfo(values.dtype).tiny)


@jax.custom_jvp
def straight_through(value: jax.Array, smooth: jax.Array) -> jax.Array:
    """Return `value` with the derivatives of `smooth`: the straight-through estimator."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))
