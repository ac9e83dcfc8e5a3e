"""The one custom call, and how each format's arrays go into it. `src/call.h` is its other side."""

import enum
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.affine import Affine
from nnjax.formats.dense import Dense
from nnjax.formats.encoded import FLOAT_TYPES, Weight
from nnjax.formats.ggml import Ggml
from nnjax.formats.shuffled import Shuffled
from nnjax.formats.sparse import Sparse
from nnjax.kernels.cpu import library


class Product(enum.IntEnum):
    FLOAT = 0
    TRANSPOSED = enum.auto()
    HYBRID = enum.auto()
    HYBRID_ASYMMETRIC = enum.auto()
    BLOCKS = enum.auto()
    BLOCKS_HALF_SCALES = enum.auto()
    SUMS = enum.auto()
    REQUANTIZED = enum.auto()
    GATHERED = enum.auto()
    LAYER = enum.auto()
    INPUT_GRADIENT = enum.auto()
    WEIGHT_GRADIENT = enum.auto()


_STORAGES = (
    *("float32", "float16", "bfloat16", "shuffled_16x1"),
    *("int8", "int4", "q8_0", "q4_0", "sparse", "sparse_16x1", "sparse_1x4"),
)
_CURVES = (None, "tanh", "sigmoid")
_NO_RESULT = jax.ShapeDtypeStruct((0,), np.uint8)


class Stored(NamedTuple):
    """A weight as the kernels take it."""

    storage: str
    values: jax.Array
    scales: jax.Array | None = None
    zero_points: jax.Array | None = None
    sums: jax.Array | None = None
    indices: jax.Array | None = None
    segments: jax.Array | None = None


def stored(weight: Weight) -> Stored | None:
    """None if no kernel reads it. Float leaves that a user has cast are cast back."""
    if getattr(weight, "output_axis", 1) != 1:
        return None
    match weight:
        case jax.Array() if weight.dtype.name in FLOAT_TYPES:
            return Stored(weight.dtype.name, weight)
        case Dense():
            return stored(weight.values)
        case Shuffled():
            return Stored(weight.format, weight.values.astype(jnp.float32))
        case Affine():
            scale = weight.scale.astype(jnp.float32)
            return Stored(f"int{weight.bits}", weight.cells, scale, weight.zero_point, weight.sums)
        case Ggml():
            return Stored(weight.format, weight.cells, weight.scales.astype(jnp.float16))
        case Sparse() if weight.indices.dtype == jnp.uint16:
            values = weight.values.astype(jnp.float32)
            return Stored(weight.format, values, indices=weight.indices, segments=weight.segments)
    return None


def call(
    product: Product,
    x: jax.Array,
    weight: Any,
    dtype: Any = jnp.float32,
    *,
    bias: jax.Array | None = None,
    quant: jax.Array | None = None,
    low: float | None = None,
    high: float | None = None,
    gather: tuple[jax.Array, jax.Array] | None = None,
) -> jax.Array:
    """`gather` gives the offsets in `x` of each row, and of each input within a row."""
    (inputs, units), parts = weight.shape, stored(weight)
    assert parts is not None
    shape = (*x.shape[:-1], inputs if product == Product.TRANSPOSED else units)
    if gather:
        shape, parts = (
            (len(gather[0]), units),
            parts._replace(indices=gather[0], segments=gather[1]),
        )
    sizes = math.prod(shape[:-1]), inputs, units
    y = jax.ShapeDtypeStruct(shape, dtype)
    settings = _settings(product, sizes, (parts.storage, "float32", "float32"), low, high)
    return _custom_call((y, _NO_RESULT), _filled(x, *parts[1:], bias, quant, None), settings)[0]


def call_in_bands(
    product: Product,
    sizes: tuple[int, ...],
    x: jax.Array,
    values: jax.Array,
    y: jax.ShapeDtypeStruct,
    extra: jax.ShapeDtypeStruct = _NO_RESULT,
    *,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    **activation: Any,
) -> tuple[jax.Array, jax.Array]:
    """`sizes` are the layer's rows, inputs and units."""
    parts = Stored(values.dtype.name, values)
    settings = _settings(product, sizes, (parts.storage, x.dtype.name, y.dtype.name), **activation)
    return _custom_call((y, extra), _filled(x, *parts[1:], bias, None, mask), settings)


def _filled(*arrays: jax.Array | None) -> list[Any]:
    return [np.zeros(0, np.uint8) if array is None else array for array in arrays]


def _settings(
    product: Product,
    sizes: tuple[int, ...],
    storages: tuple[str, str, str],
    low: float | None = None,
    high: float | None = None,
    curve: str | None = None,
) -> dict[str, Any]:
    storage, x_storage, y_storage = (np.int32(_STORAGES.index(name)) for name in storages)
    return {
        **dict(zip(("rows", "inputs", "units"), map(np.int64, sizes), strict=True)),
        "product": np.int32(product),
        "storage": storage,
        "x_storage": x_storage,
        "y_storage": y_storage,
        "curve": np.int32(_CURVES.index(curve)),
        "instructions": np.int32(library.instruction_sets().index(library.chosen())),
        "threads": np.int32(library.thread_limit()),
        "low": np.float32(-np.inf if low is None else low),
        "high": np.float32(np.inf if high is None else high),
    }


def _custom_call(results: Any, arrays: list[Any], settings: Any) -> Any:
    call = jax.ffi.ffi_call(_registered(), results, vmap_method="sequential")
    return tuple(call(*arrays, **settings))


@functools.cache
def _registered() -> str:
    name = "nnjax_product"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library.load(), name)), "cpu")
    return name
