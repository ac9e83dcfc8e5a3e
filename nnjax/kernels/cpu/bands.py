"""The three products of a float layer with many rows. They read and write 16 bits as they are."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.formats.encoded import FLOAT_TYPES
from nnjax.kernels.cpu import library, products
from nnjax.kernels.cpu.operands import Product, call_in_bands

FEWEST_ROWS = 16


def has_rows(x: jax.Array) -> bool:
    return _rows(x) >= FEWEST_ROWS


def takes(x: jax.Array, other: Any) -> bool:
    """Whether they take this pair of operands, and are faster than XLA."""
    pair = x, other
    if not all(isinstance(a, jax.Array) and a.dtype.name in FLOAT_TYPES and a.size for a in pair):
        return False
    if x.dtype == other.dtype == jnp.float32:
        return has_rows(x) and library.has_avx512()
    return has_rows(x) and products.is_native()


def takes_forward(x: jax.Array, weight: Any) -> bool:
    """Few rows do not repay packing a large weight, which `products` reads in place."""
    if not takes(x, weight):
        return False
    few, large = (64, 2**16) if x.dtype == jnp.float32 else (24, 2**20)
    return _rows(x) > few or weight.size < large or not products.takes(x, weight)


def forward(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    keeps_mask: bool = False,
    **activation: Any,
) -> tuple[jax.Array, jax.Array]:
    """The outputs in the type of `x`, and the mask of `ops/bits.py` for those that were clamped.

    The activation is a clamp between `low` and `high`, or a `curve`.
    """
    rows, (inputs, units) = _rows(x), weight.shape
    y = jax.ShapeDtypeStruct((*x.shape[:-1], units), x.dtype)
    mask = jax.ShapeDtypeStruct((-(-rows // 8) * keeps_mask, units), jnp.uint8)
    bias = None if bias is None else bias.astype(jnp.float32)
    sizes = rows, inputs, units
    return call_in_bands(Product.LAYER, sizes, x, weight, y, mask, bias=bias, **activation)


def input_gradient(g: jax.Array, weight: jax.Array, mask: jax.Array | None) -> jax.Array:
    dx = jax.ShapeDtypeStruct((*g.shape[:-1], len(weight)), g.dtype)
    sizes = _rows(g), *weight.shape
    return call_in_bands(Product.INPUT_GRADIENT, sizes, g, weight, dx, mask=mask)[0]


def weight_gradients(
    x: jax.Array, g: jax.Array, mask: jax.Array | None, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """That of the weight, and that of the bias in float32."""
    sizes = _rows(x), x.shape[-1], g.shape[-1]
    dweight = jax.ShapeDtypeStruct(sizes[1:], dtype)
    dbias = jax.ShapeDtypeStruct(sizes[2:], jnp.float32)
    return call_in_bands(Product.WEIGHT_GRADIENT, sizes, x, g, dweight, dbias, mask=mask)


def _rows(x: jax.Array) -> int:
    return math.prod(x.shape[:-1])
