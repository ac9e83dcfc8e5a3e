"""Native forward and backward matmuls of a float layer with many rows, cut into row panels.

They read and write float16 and bfloat16 without converting whole arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax.formats.encoded import FLOAT_TYPES
from nnjax.kernels.cpu import ffi, library, matmul
from nnjax.kernels.cpu.matmul_call import KernelWeight, MatmulOperation, call
from nnjax.kernels.xla import Bias, count_rows

MIN_ROWS = 16


def has_many_rows(x: jax.Array) -> bool:
    return count_rows(x) >= MIN_ROWS


def supports(x: jax.Array, other: Any) -> bool:
    """Tell whether these kernels take this pair of operands, and are faster than XLA."""
    pair = x, other
    if not all(isinstance(a, jax.Array) and a.dtype.name in FLOAT_TYPES and a.size for a in pair):
        return False
    if x.dtype == other.dtype == jnp.float32:
        has_a_vector = 1 in (x.shape[-1], other.shape[-1])  # XLA has kernels for just that
        return has_many_rows(x) and library.has_avx() and not has_a_vector
    return has_many_rows(x) and ffi.is_native()


def supports_forward(x: jax.Array, weight: Any) -> bool:
    """Tell whether to pack the weight. Packing a large one for a few rows is slower."""
    if not supports(x, weight):
        return False
    if x.dtype == jnp.float32:
        few, large = 64 if library.has_avx512() else 32, 2**16
    else:
        few, large = 24, 2**20
    return count_rows(x) > few or weight.size < large or not matmul.supports(x, weight)


def forward(
    x: jax.Array, weight: jax.Array, bias: Bias, *, keeps_mask: bool = False, **activation: Any
) -> tuple[jax.Array, jax.Array]:
    """Return the outputs in the type of `x`, and the `pack_bits` mask of those clamped.

    The activation is a clamp between `low` and `high`, or the name of a `smooth` one.
    """
    rows, (inputs, units) = count_rows(x), weight.shape
    y = jax.ShapeDtypeStruct((*x.shape[:-1], units), x.dtype)
    mask = jax.ShapeDtypeStruct((-(-rows // 8) * keeps_mask, units), jnp.uint8)
    bias = None if bias is None else bias.astype(jnp.float32)
    sizes = rows, inputs, units
    return call(MatmulOperation.LAYER, sizes, x, _stored(weight), y, mask, bias=bias, **activation)


def input_gradient(g: jax.Array, weight: jax.Array, mask: jax.Array | None) -> jax.Array:
    dx = jax.ShapeDtypeStruct((*g.shape[:-1], len(weight)), g.dtype)
    sizes = count_rows(g), *weight.shape
    return call(MatmulOperation.INPUT_GRADIENT, sizes, g, _stored(weight), dx, mask=mask)[0]


def weight_gradients(
    x: jax.Array, g: jax.Array, mask: jax.Array | None, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Return the weight's gradient in `dtype`, and the bias's in float32."""
    sizes = count_rows(x), x.shape[-1], g.shape[-1]
    dweight = jax.ShapeDtypeStruct(sizes[1:], dtype)
    dbias = jax.ShapeDtypeStruct(sizes[2:], jnp.float32)
    return call(MatmulOperation.WEIGHT_GRADIENT, sizes, x, _stored(g), dweight, dbias, mask=mask)


def _stored(matrix: jax.Array) -> KernelWeight:
    return KernelWeight(matrix.dtype.name, matrix)
