"""Sums, differences and products of two tensors. `sign` is that of the second term."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nnjax.formats.arithmetic.conversions import in_vectors
from nnjax.formats.arithmetic.grid import Bounds, Grid
from nnjax.formats.exact import divide, multiply, round_even
from nnjax.formats.fixed_point import scaled, scaled_downward, scaled_once, shift_up, wide
from nnjax.formats.requantize import FLOAT32, TWICE, Rule

Grids = tuple[Grid, Grid, Grid]  # of the two inputs and the output


def sum_in_float32(
    a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, sign: int
) -> jax.Array:
    first, second, output = grids
    total = first.values(a) + sign * second.values(b)
    codes = output.codes(round_even(total * divide(1, output.scale)))
    return output.clamped(codes, bounds, FLOAT32)


def sum_in_fixed_point(
    a: jax.Array,
    b: jax.Array,
    grids: Grids,
    bounds: Bounds,
    sign: int,
    negates_first: bool = False,
    scale_term: Callable[[jax.Array, jax.Array], jax.Array] = scaled,
) -> jax.Array:
    """Both terms move to one much finer grid. A term negated before that rounds otherwise."""
    first, second, output = grids
    bits = 15 if output.dtype == jnp.int16 else 20
    common = 2 * wide(jnp.maximum(first.scale, second.scale))

    def term(steps: jax.Array, grid: Grid) -> jax.Array:
        return scale_term(steps << bits, divide(wide(grid.scale), common))

    before, after = (sign, 1) if negates_first else (1, sign)
    total = term(first.steps(a), first) + after * term(before * second.steps(b), second)
    codes = output.codes(scaled(total, divide(common, wide(output.scale) * 2**bits)))
    return output.clamped(codes, bounds, TWICE)


def sum_in_onert_on_arm(
    a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, sign: int
) -> jax.Array:
    """Its NEON loops round the terms differently from the scalar loop that takes what is left."""
    scalar = sum_in_fixed_point(a, b, grids, bounds, sign, negates_first=True)
    axes, repeats_a_value = _inner_loop(a.shape[1:], b.shape[1:])
    if not axes or (repeats_a_value and a.dtype == jnp.uint8):
        return scalar
    by_sixteens = a.dtype == jnp.int8 and not repeats_a_value
    lanes, scale_term = (16, scaled_once) if by_sixteens else (8, scaled_downward)
    vector = sum_in_fixed_point(a, b, grids, bounds, sign, True, scale_term)
    return in_vectors(lanes, vector, scalar, axes)


def _inner_loop(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, bool]:
    """How many last axes onert's inner loop spans, and whether one input is a single value there.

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


def sum_in_litert(a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, sign: int) -> jax.Array:
    """XNNPACK gives the larger ratio 21 bits, and declines ratios far from 1."""
    first, second, output = grids
    ratios = jnp.stack([first.ratio(output), sign * second.ratio(output)])
    bits = 21 - jnp.frexp(jnp.abs(ratios).max())[1]
    multipliers = round_even(ratios * (1 << bits).astype(jnp.float32)).astype(jnp.int32)
    total = first.steps(a) * multipliers[0] + second.steps(b) * multipliers[1]
    return jnp.where(
        ((jnp.abs(ratios) >= 2**-10) & (jnp.abs(ratios) < 2**8)).all(),
        output.clamped(output.codes(shift_up(total, bits)), bounds, FLOAT32),
        sum_in_fixed_point(a, b, grids, bounds, sign),
    )


def product(a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, rule: Rule) -> jax.Array:
    first, second, output = grids
    steps = rule.requantize(first.steps(a) * second.steps(b), *(grid.scale for grid in grids))
    return output.clamped(output.codes(steps), bounds, rule)


def product_in_litert(
    a: jax.Array, b: jax.Array, grids: Grids, bounds: Bounds, rule: Rule = FLOAT32
) -> jax.Array:
    """XNNPACK declines ratios far from 1."""
    first, second, output = grids
    ratio = divide(multiply(first.scale, second.scale), output.scale)
    return jnp.where(
        (ratio >= 2**-16) & (ratio < 2**8),
        product(a, b, grids, bounds, rule),
        product(a, b, grids, bounds, TWICE),
    )
