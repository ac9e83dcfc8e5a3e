"""Native matmuls that read a weight as it is stored, and when they replace XLA's."""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax.formats.affine import Affine, Hybrid
from nnjax.formats.encoded import Weight, format_of, without_proxy
from nnjax.formats.ggml import Ggml
from nnjax.kernels import quantized, xla
from nnjax.kernels.cpu import ffi, library
from nnjax.kernels.cpu.matmul_call import MatmulOperation, call, kernel_weight
from nnjax.kernels.xla import Bias, count_rows
from nnjax.targets import dynamic_range
from nnjax.targets.requantize import FLOAT32, Rounding
from nnjax.targets.runtimes import Target

_ROW_QUANTIZERS = {
    dynamic_range.symmetric: MatmulOperation.HYBRID,
    dynamic_range.asymmetric: MatmulOperation.HYBRID_ASYMMETRIC,
}


def supports(x: jax.Array, weight: Weight, transposed: bool = False) -> bool:
    """Tell whether there is a native kernel for this matmul that is faster than XLA."""
    if x.dtype == jnp.float64 or 0 in (*x.shape, *weight.shape):
        return False
    if format_of(weight) == "float32" and (transposed or not _beats_xla_in_float32(x, weight)):
        return False
    return kernel_weight(without_proxy(weight)) is not None and ffi.is_native()


def forward(
    x: jax.Array,
    weight: Weight,
    bias: Bias,
    target: Target,
    low: float | None = None,
    high: float | None = None,
) -> jax.Array:
    """Compute `x @ weight + bias`, clamped, in float32."""
    x, weight, operation = x.astype(jnp.float32), without_proxy(weight), MatmulOperation.FLOAT
    bias = None if bias is None else bias.astype(jnp.float32)
    if isinstance(weight, Ggml):
        operation = (
            MatmulOperation.BLOCKS_HALF_SCALES if target.half_scales else MatmulOperation.BLOCKS
        )
    elif isinstance(weight, Hybrid):
        quantize = target.row_quantizer(weight)
        if quantize not in _ROW_QUANTIZERS:
            z = quantized.hybrid(x, weight, quantize, sums)
            return jnp.clip(xla.add_bias(z, bias), low, high)
        operation = _ROW_QUANTIZERS[quantize]
    return _matmul(operation, x, weight, bias=bias, low=low, high=high)


def input_gradient(g: jax.Array, weight: Weight) -> jax.Array:
    """Compute `g @ weight.T`, in float32."""
    return _matmul(MatmulOperation.TRANSPOSED, g.astype(jnp.float32), without_proxy(weight))


def integer(
    x: jax.Array, weight: Affine, bias: Bias, quant: jax.Array, rule: Rounding
) -> jax.Array:
    """Multiply and requantise. Only the `FLOAT32` rule is fused; XLA applies the others."""
    if rule is FLOAT32 and x.dtype != jnp.int16:
        return _matmul(MatmulOperation.REQUANTIZED, x, weight, x.dtype, bias=bias, quant=quant)
    return quantized.integer(x, weight, bias, quant, rule, sums)


def sums(q: jax.Array, weight: Affine) -> jax.Array:
    return _matmul(MatmulOperation.SUMS, q, weight, jnp.int32)


def centered_sums(x: jax.Array, weight: Affine, quant: jax.Array) -> jax.Array:
    return _matmul(MatmulOperation.SUMS, x, weight, jnp.int32, quant=quant)


def _matmul(
    operation: MatmulOperation,
    x: jax.Array,
    weight: Weight,
    dtype: Any = jnp.float32,
    **options: Any,
) -> jax.Array:
    (inputs, units), stored = weight.shape, kernel_weight(weight)
    assert stored is not None
    outputs = inputs if operation == MatmulOperation.TRANSPOSED else units
    y = jax.ShapeDtypeStruct((*x.shape[:-1], outputs), dtype)
    return call(operation, (count_rows(x), inputs, units), x, stored, y, **options)[0]


def _beats_xla_in_float32(x: jax.Array, weight: Weight) -> bool:
    """Tell whether the native kernel is faster than XLA, which packs the weight on every call."""
    fills_a_column_panel = weight.shape[1] >= 32
    return count_rows(x) > 1 and fills_a_column_panel and library.has_avx()
