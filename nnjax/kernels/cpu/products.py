"""The native products, and when they are taken in place of XLA's."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp

from nnjax.formats import hybrid
from nnjax.formats.affine import Affine
from nnjax.formats.encoded import Weight, format_of, uncarried
from nnjax.formats.ggml import Ggml
from nnjax.formats.requantize import FLOAT32, Rule
from nnjax.formats.targets import Target
from nnjax.kernels import quantized
from nnjax.kernels.cpu import library
from nnjax.kernels.cpu.operands import Product, call, stored

_ROW_QUANTIZERS = {hybrid.symmetric: Product.HYBRID, hybrid.asymmetric: Product.HYBRID_ASYMMETRIC}


def takes(x: jax.Array, weight: Weight, transposed: bool = False) -> bool:
    """Whether a native kernel is there for this product, and faster than XLA."""
    if x.dtype == jnp.float64 or 0 in (*x.shape, *weight.shape):
        return False
    if format_of(weight) == "float32" and (transposed or not _beats_xla_in_float32(x, weight)):
        return False
    return stored(uncarried(weight)) is not None and is_native()


def is_native() -> bool:
    if not library.instruction_sets() and not library.asked_for():
        _warn_once()
    return library.chosen() != "xla"


def _beats_xla_in_float32(x: jax.Array, weight: Weight) -> bool:
    """XLA first packs the weight, which few rows do not repay. Many go to `bands`."""
    fills_a_strip = weight.shape[1] >= 32
    return math.prod(x.shape[:-1]) > 1 and fills_a_strip and library.has_avx512()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "nnjax is running a product on plain XLA, which can be many times slower than its native "
        f"CPU kernels: {library.load()}. NNJAX_KERNELS=xla accepts this without a warning.",
        stacklevel=1,
    )


def forward(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    target: Target,
    low: float | None = None,
    high: float | None = None,
) -> jax.Array:
    """`x @ weight + bias`, clamped, in float32."""
    x, weight, product = x.astype(jnp.float32), uncarried(weight), Product.FLOAT
    bias = None if bias is None else bias.astype(jnp.float32)
    if isinstance(weight, Ggml):
        product = Product.BLOCKS_HALF_SCALES if target.half_scales else Product.BLOCKS
    elif isinstance(weight, hybrid.Hybrid):
        quantize = target.row_quantizer(weight)
        if quantize not in _ROW_QUANTIZERS:
            z = quantized.hybrid(x, weight, quantize, sums)
            z = z if bias is None else z + jax.lax.broadcast_to_rank(bias, z.ndim)
            return jnp.clip(z, low, high)
        product = _ROW_QUANTIZERS[quantize]
    return call(product, x, weight, bias=bias, low=low, high=high)


def input_gradient(g: jax.Array, weight: Weight) -> jax.Array:
    return call(Product.TRANSPOSED, g.astype(jnp.float32), uncarried(weight))


def integer(
    x: jax.Array, weight: Affine, bias: jax.Array | None, quant: jax.Array, rule: Rule
) -> jax.Array:
    """The usual rule is fused. For the others XLA does the rounding, so each is written once."""
    if rule is FLOAT32 and x.dtype != jnp.int16:
        return call(Product.REQUANTIZED, x, weight, x.dtype, bias=bias, quant=quant)
    return quantized.integer(x, weight, bias, quant, rule, sums)


def sums(codes: jax.Array, weight: Affine) -> jax.Array:
    return call(Product.SUMS, codes, weight, jnp.int32)
