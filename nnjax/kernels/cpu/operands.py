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


_STORAGES = (
    *("float32", "float16", "bfloat16", "shuffled_16x1"),
    *("int8", "int4", "q8_0", "q4_0", "sparse", "sparse_16x1", "sparse_1x4"),
)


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
    arrays = [np.zeros(0, np.uint8) if a is None else a for a in (x, *parts[1:], bias, quant)]
    settings = {
        "rows": np.int64(math.prod(shape[:-1])),
        "inputs": np.int64(inputs),
        "units": np.int64(units),
        "product": np.int32(product),
        "storage": np.int32(_STORAGES.index(parts.storage)),
        "instructions": np.int32(library.instruction_sets().index(library.chosen())),
        "threads": np.int32(library.thread_limit()),
        "low": np.float32(-np.inf if low is None else low),
        "high": np.float32(np.inf if high is None else high),
    }
    return _custom_call(jax.ShapeDtypeStruct(shape, dtype), arrays, settings)


def _custom_call(result: jax.ShapeDtypeStruct, arrays: list[Any], settings: Any) -> jax.Array:
    return jax.ffi.ffi_call(_registered(), result, vmap_method="sequential")(*arrays, **settings)


@functools.cache
def _registered() -> str:
    name = "nnjax_product"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library.load(), name)), "cpu")
    return name
