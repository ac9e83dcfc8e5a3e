"""Operators on two quantised tensors, such as ADD. `sign` is that of the second term."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nnjax.formats.exact import divide, round_even
from nnjax.targets.arithmetic.conversions import quantize_by_reciprocal
from nnjax.targets.fixed_point import (
    as_float64,
    in_vectors,
    multiply_rounding_down,
    rounding_right_shift,
)
from nnjax.targets.quant_params import Bounds, QuantParams
from nnjax.targets.requantize import FLOAT32, GEMMLOWP, SINGLE_ROUNDING, Rounding

Quants = tuple[QuantParams, QuantParams, QuantParams]  # of the two inputs and the output


def add_in_float32(
    a: jax.Array, b: jax.Array, quants: Quants, bounds: Bounds, sign: int
) -> jax.Array:
    first, second, output = quants
    total = first.dequantize(a) + sign * second.dequantize(b)
    return output.clamp(quantize_by_reciprocal(total, output), bounds, FLOAT32)


def add_in_fixed_point(
    a: jax.Array,
    b: jax.Array,
    quants: Quants,
    bounds: Bounds,
    sign: int,
    negates_first: bool = False,
    scale_term: Callable[[jax.Array, jax.Array], jax.Array] = GEMMLOWP.apply,
) -> jax.Array:
    """Rescale both terms to one much finer scale, add them, and requantise.

    With `negates_first` the second term is negated before it is rescaled, which moves ties.
    """
    first, second, output = quants
    bits = 15 if output.dtype == "int16" else 20
    common = 2 * as_float64(jnp.maximum(first.scale, second.scale))

    def term(steps: jax.Array, quant: QuantParams) -> jax.Array:
        return scale_term(steps << bits, divide(as_float64(quant.scale), common))

    before, after = (sign, 1) if negates_first else (1, sign)
    total = term(first.subtract_zero_point(a), first)
    total += after * term(before * second.subtract_zero_point(b), second)
    steps = GEMMLOWP.apply(total, divide(common, as_float64(output.scale) * 2**bits))
    return output.clamp(output.add_zero_point(steps), bounds, GEMMLOWP)


def add_in_onert_on_arm(
    a: jax.Array, b: jax.Array, quants: Quants, bounds: Bounds, sign: int
) -> jax.Array:
    """Add as onert does on Arm, whose NEON loops round differently from their scalar tail."""
    scalar = add_in_fixed_point(a, b, quants, bounds, sign, negates_first=True)
    axes, repeats_a_value = _inner_loop(a.shape[1:], b.shape[1:])
    if not axes or (repeats_a_value and a.dtype == jnp.uint8):
        return scalar
    by_sixteens = a.dtype == jnp.int8 and not repeats_a_value
    lanes, scale_term = (16, SINGLE_ROUNDING.apply) if by_sixteens else (8, multiply_rounding_down)
    vector = add_in_fixed_point(a, b, quants, bounds, sign, True, scale_term)
    return in_vectors(lanes, vector, scalar, axes)


def add_in_litert(
    a: jax.Array, b: jax.Array, quants: Quants, bounds: Bounds, sign: int
) -> jax.Array:
    """Add as XNNPACK does, with 21-bit multipliers. It declines multipliers far from 1."""
    first, second, output = quants
    ratios = jnp.stack([first.multiplier_to(output), sign * second.multiplier_to(output)])
    bits = 21 - jnp.frexp(jnp.abs(ratios).max())[1]
    multipliers = round_even(ratios * (1 << bits).astype(jnp.float32)).astype(jnp.int32)
    total = first.subtract_zero_point(a) * multipliers[0]
    total += second.subtract_zero_point(b) * multipliers[1]
    return jnp.where(
        ((jnp.abs(ratios) >= 2**-10) & (jnp.abs(ratios) < 2**8)).all(),
        output.clamp(output.add_zero_point(rounding_right_shift(total, bits)), bounds, FLOAT32),
        add_in_fixed_point(a, b, quants, bounds, sign),
    )


def mul(a: jax.Array, b: jax.Array, quants: Quants, bounds: Bounds, rule: Rounding) -> jax.Array:
    first, second, output = quants
    product = first.subtract_zero_point(a) * second.subtract_zero_point(b)
    steps = rule.requantize(product, first.scale, second.scale, output.scale)
    return output.clamp(output.add_zero_point(steps), bounds, rule)


def mul_in_litert(
    a: jax.Array, b: jax.Array, quants: Quants, bounds: Bounds, rule: Rounding = FLOAT32
) -> jax.Array:
    """Multiply as XNNPACK does. It leaves multipliers far from 1 to the built-in kernel."""
    ratio = FLOAT32.multiplier(*(quant.scale for quant in quants))
    fits = (ratio >= 2**-16) & (ratio < 2**8)
    return jnp.where(fits, mul(a, b, quants, bounds, rule), mul(a, b, quants, bounds, GEMMLOWP))


def prelu(a: jax.Array, b: jax.Array, quants: Quants, bounds: Bounds, rule: Rounding) -> jax.Array:
    """Requantise the values of `a` that are not negative, and multiply the others by `b`."""
    first, _, output = quants
    steps = first.subtract_zero_point(a)
    above = rule.requantize(steps, first.scale, jnp.float32(1), output.scale)
    return jnp.where(steps < 0, mul(a, b, quants, bounds, rule), output.add_zero_point(above))


def squared_difference(a: jax.Array, b: jax.Array, quants: Quants, bounds: Bounds) -> jax.Array:
    """Rescale both int8 terms to one finer scale, and square their difference."""
    first, second, output = quants
    common = 2 * as_float64(jnp.maximum(first.scale, second.scale))
    x, y = (
        GEMMLOWP.apply(quant.subtract_zero_point(q) << 7, divide(as_float64(quant.scale), common))
        for q, quant in [(a, first), (b, second)]
    )
    multiplier = divide(common * common, as_float64(output.scale) * 2**14)
    return output.add_zero_point(GEMMLOWP.apply((x - y) ** 2, multiplier))


def _inner_loop(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, bool]:
    """Count the last axes that onert's inner loop spans, and tell if an input is constant there.

    It spans none if the inputs take turns at being broadcast, which needs a general loop.
    """
    pairs = list(zip(a, b, strict=True))[::-1]
    equal = next((i for i, (m, n) in enumerate(pairs) if m != n), len(pairs))
    if equal == len(pairs):
        return equal, False
    rest = [pair if pairs[equal][0] == 1 else pair[::-1] for pair in pairs[equal:]]
    repeated = next((i for i, (m, _) in enumerate(rest) if m != 1), len(rest))
    # Further out, only the other input may be broadcast, and only over one run of axes.
    outer = "".join(
        "=" if m == n else "b" if n == 1 else "a" for m, n in rest[repeated:] if m * n > 1
    )
    if set(outer.strip("=")) - {"b"}:
        return 0, False
    if math.prod(m for m, _ in pairs[:equal]) > 1:
        return equal, False
    return equal + repeated, True
