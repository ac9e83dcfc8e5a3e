"""The products that multiply codes by codes, in plain XLA. They define what native code gives."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.affine import Affine
from nnjax.formats.encoded import Weight, uncarried
from nnjax.formats.exact import multiply, straight_through
from nnjax.formats.ggml import Ggml, round_input
from nnjax.formats.hybrid import Hybrid, RowQuantizer
from nnjax.formats.requantize import FLOAT32, Rule
from nnjax.formats.targets import Target
from nnjax.kernels import xla

Sums = Callable[[jax.Array, Affine], jax.Array]


class Quant(NamedTuple):
    """The six float32 numbers that go with an integer product. Bounds are output codes."""

    input_scale: jax.Array
    input_zero: jax.Array
    output_scale: jax.Array
    output_zero: jax.Array
    low: jax.Array
    high: jax.Array


def forward(x: jax.Array, weight: Weight, precision: xla.Precision, target: Target) -> jax.Array:
    """`x @ weight` for a float input, which some formats quantise first."""
    plain = xla.forward(x, weight, precision)
    if not isinstance(own := uncarried(weight), Hybrid | Ggml):
        return plain
    x, fixed = lax.stop_gradient((x.astype(jnp.float32), own.gathered()))
    if isinstance(fixed, Hybrid):
        rounded = hybrid(x, fixed, target.row_quantizer(fixed))
    else:
        rounded = xla.forward(round_input(x, target.half_scales), fixed, precision)
    return straight_through(rounded.astype(plain.dtype), plain)


def sums(codes: jax.Array, weight: Affine) -> jax.Array:
    """int8 rows times the weight's codes less its zero points, exactly, in int32."""
    middle = 2 ** (weight.bits - 1)
    products = xla.forward(codes, (weight.raised_codes() - middle).view(jnp.int8).T, None)
    if weight.zero_point is None:
        return products
    totals = codes.sum(-1, jnp.int32, keepdims=True)
    return products + totals * _per_unit(middle - weight.zero_point, totals)


def hybrid(x: jax.Array, weight: Hybrid, quantize: RowQuantizer, sums: Sums = sums) -> jax.Array:
    rows = quantize(x)
    total = sums(rows.codes, weight)
    if rows.zero_point is not None:
        total -= rows.zero_point * _per_unit(weight.unit_sums(), x)
    return multiply(total.astype(jnp.float32), multiply(rows.scale, _per_unit(weight.scale, x)))


def integer(
    x: jax.Array,
    weight: Affine,
    bias: jax.Array | None,
    quant: jax.Array,
    rule: Rule,
    sums: Sums = sums,
) -> jax.Array:
    """Integer rows to integer outputs. For int16, the bias is two rows: high and low words."""
    numbers, weight = Quant(*quant), weight.gathered()
    is_narrow = rule is FLOAT32 and x.dtype != jnp.int16
    with contextlib.nullcontext() if is_narrow else jax.enable_x64():
        if x.dtype == jnp.int16:
            total = _wide_total(x, weight, bias, sums)
        else:
            total = _total(x, weight, bias, numbers.input_zero.astype(jnp.int32), sums)
        scales = numbers.input_scale, _per_unit(weight.scale, x), numbers.output_scale
        steps = rule.requantize(total, *scales)
        codes = steps.astype(jnp.float32) + numbers.output_zero
    return jnp.clip(codes, numbers.low, numbers.high).astype(x.dtype)


def _total(
    x: jax.Array, weight: Affine, bias: jax.Array | None, zero_point: jax.Array, sums: Sums
) -> jax.Array:
    if x.dtype == jnp.uint8:
        x, zero_point = (x ^ 128).view(jnp.int8), zero_point - 128
    offset = (0 if bias is None else bias) - zero_point * weight.unit_sums()
    return sums(x, weight) + _per_unit(offset, x)


def _wide_total(x: jax.Array, weight: Affine, bias: jax.Array | None, sums: Sums) -> jax.Array:
    """An int16 is 256 times its high byte, plus its low byte as a signed one, plus 128."""
    halves = jnp.stack([x >> 8, (x & 255) - 128]).astype(jnp.int8)
    high, low = sums(halves, weight).astype(jnp.int64)
    offset = 128 * weight.unit_sums().astype(jnp.int64)
    if bias is not None:
        offset += (bias[0].astype(jnp.int64) << 32) + bias[1].view(jnp.uint32).astype(jnp.int64)
    return 256 * high + low + _per_unit(offset, x)


def _per_unit(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(values, like.ndim)
