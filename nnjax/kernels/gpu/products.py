"""The GPU's products, and when they are taken in place of XLA's. Pallas loads with the first."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.errors import NnjaxError
from nnjax.formats.affine import Affine
from nnjax.formats.encoded import FLOAT_TYPES, Weight, format_of, is_float, uncarried
from nnjax.formats.ggml import Ggml, quantize_input
from nnjax.formats.hybrid import Hybrid
from nnjax.formats.requantize import Rule
from nnjax.formats.targets import Target
from nnjax.kernels import quantized
from nnjax.kernels.cpu import library
from nnjax.kernels.gpu import tiles
from nnjax.kernels.gpu.tiles import Tile


def has_kernel(weight: Weight) -> bool:
    weight = uncarried(weight)
    return isinstance(weight, Affine | Ggml) and weight.output_axis == 1


def takes(x: jax.Array, weight: Weight, transposed: bool = False) -> bool:
    """Whether a kernel is there for this product, and was measured to be faster or is asked for."""
    if not has_kernel(weight) or 0 in (*x.shape, *weight.shape):
        return False
    if _rows(x) > tiles.MOST_ROWS or (is_float(x) and x.dtype.name not in FLOAT_TYPES):
        return False
    if library.asks_for_pallas():
        _require_hopper()
        return True
    if library.asked_for() and library.chosen() == "xla":
        return False
    return _measured(x, weight, transposed) is not None


def forward(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    target: Target,
    low: float | None = None,
    high: float | None = None,
    tile: Tile | None = None,
) -> jax.Array:
    """`x @ weight + bias`, clamped, in float32. XLA fuses all that follows the kernel's sums."""
    from nnjax.kernels.gpu import packed

    tile, fixed = tile or _tile(x, weight), uncarried(weight)
    rows = x.reshape(-1, x.shape[-1])
    assert isinstance(fixed, Affine | Ggml)
    if isinstance(fixed, Ggml):
        codes, scales = quantize_input(rows.astype(jnp.float32), target.half_scales)
        codes = codes.astype(jnp.float16).reshape(rows.shape)
        z = packed.times_codes(codes, fixed, tile, scales[..., 0])
    elif isinstance(fixed, Hybrid):
        quantize, exact = target.row_quantizer(fixed), functools.partial(sums, tile=tile)
        z = quantized.hybrid(rows.astype(jnp.float32), fixed, quantize, exact)
    else:
        product = functools.partial(packed.times_codes, weight=fixed, tile=tile)
        z = _in_pieces(product, rows) if x.dtype == jnp.float32 else product(rows)
        if fixed.zero_point is not None:
            z += rows.sum(1, jnp.float32, keepdims=True) * _offsets(fixed, z.dtype)
        z *= fixed.scale.astype(jnp.float32)[None]
    z = z if bias is None else z + bias.astype(jnp.float32)[None]
    return jnp.clip(z, low, high).reshape(*x.shape[:-1], -1)


def input_gradient(g: jax.Array, weight: Weight, tile: Tile | None = None) -> jax.Array:
    """`g @ weight.T`, in float32."""
    from nnjax.kernels.gpu import packed

    tile, fixed = tile or _tile(g, weight, transposed=True), uncarried(weight)
    rows = g.reshape(-1, g.shape[-1]).astype(jnp.float32)
    assert isinstance(fixed, Affine | Ggml)
    if isinstance(fixed, Affine):
        rows *= fixed.scale.astype(jnp.float32)[None]
    dx = _in_pieces(functools.partial(packed.times_turned_codes, weight=fixed, tile=tile), rows)
    if isinstance(fixed, Affine) and fixed.zero_point is not None:
        dx += (rows * _offsets(fixed, dx.dtype)).sum(1, keepdims=True)
    return dx.reshape(*g.shape[:-1], -1)


def integer(
    x: jax.Array, weight: Affine, bias: jax.Array | None, quant: jax.Array, rule: Rule
) -> jax.Array:
    exact = functools.partial(sums, tile=_tile(x, weight))
    return quantized.integer(x, weight, bias, quant, rule, exact)


def sums(codes: jax.Array, weight: Affine, tile: Tile) -> jax.Array:
    """As `quantized.sums`."""
    from nnjax.kernels.gpu import packed

    rows = codes.reshape(-1, codes.shape[-1])
    total = packed.times_codes(rows, weight, tile)
    if weight.zero_point is not None:
        total += rows.sum(1, jnp.int32, keepdims=True) * _offsets(weight, total.dtype)
    return total.reshape(*codes.shape[:-1], -1)


def _in_pieces(product: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """A float32 row is the sum of three bfloat16 rows, which go through the kernel together."""
    from nnjax.kernels.gpu.packed import leading_bits

    first = leading_bits(rows)
    rest = jnp.where(jnp.isinf(rows), 0, rows - first)
    second = leading_bits(rest)
    pieces = jnp.concatenate([first, second, rest - second]).astype(jnp.bfloat16)
    return product(pieces).reshape(3, len(rows), -1).sum(0)


def _offsets(weight: Affine, dtype: Any) -> jax.Array:
    """What each unit's codes lack, when they were centred on their middle."""
    assert weight.zero_point is not None
    return lax.broadcast_to_rank(2 ** (weight.bits - 1) - weight.zero_point, 2).astype(dtype)


def _rows(x: jax.Array) -> int:
    return math.prod(x.shape[:-1])


def _tile(x: jax.Array, weight: Weight, transposed: bool = False) -> Tile:
    return _measured(x, weight, transposed) or Tile()


def _measured(x: jax.Array, weight: Weight, transposed: bool) -> Tile | None:
    case = tiles.case(format_of(weight), weight.shape, _rows(x), x.dtype.name, transposed)
    return tiles.measured(jax.devices()[0].device_kind, case)


def is_hopper(device: Any) -> bool:
    return getattr(device, "compute_capability", None) == "9.0"


def _require_hopper() -> None:
    device = jax.devices()[0]
    if device.platform != "cpu" and not is_hopper(device):
        raise NnjaxError(
            f"NNJAX_KERNELS is 'pallas', but those kernels need an NVIDIA Hopper card, such as an "
            f"H100, and this is {device.device_kind}. Unset it."
        )
