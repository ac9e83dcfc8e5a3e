"""The kernel `matmul`, and how each format's arrays go into it. `src/call.h` is the C++ side."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.affine import Affine
from nnjax.formats.encoded import FLOAT_TYPES, Dense, Weight
from nnjax.formats.ggml import Ggml
from nnjax.formats.microscaling import Microscaled
from nnjax.formats.scaled import Scaled
from nnjax.formats.shuffled import Shuffled
from nnjax.formats.sparse import Sparse
from nnjax.kernels.cpu import ffi


class MatmulOperation(enum.IntEnum):
    """What a call computes, in the order of the enum of the same name in `src/call.h`."""

    FLOAT = 0
    TRANSPOSED = enum.auto()
    HYBRID = enum.auto()
    HYBRID_ASYMMETRIC = enum.auto()
    BLOCKS = enum.auto()
    BLOCKS_HALF_SCALES = enum.auto()
    SUMS = enum.auto()
    REQUANTIZED = enum.auto()
    LAYER = enum.auto()
    INPUT_GRADIENT = enum.auto()
    WEIGHT_GRADIENT = enum.auto()


_STORAGES = (
    *("float32", "float16", "bfloat16", "shuffled_16x1"),
    *("int8", "int4", "q8_0", "q4_0"),
    *("float8_e4m3fn", "float8_e5m2", "mxfp8", "mxfp4", "nf4"),
    *("sparse", "sparse_16x1", "sparse_1x4"),
)
_SMOOTH_ACTIVATIONS = (None, "tanh", "sigmoid")


class KernelWeight(NamedTuple):
    """A weight's arrays as the kernels take them."""

    storage: str
    values: jax.Array
    scales: jax.Array | None = None
    zero_points: jax.Array | None = None
    sums: jax.Array | None = None
    indices: jax.Array | None = None
    segments: jax.Array | None = None


def kernel_weight(weight: Weight) -> KernelWeight | None:
    """Unpack a weight for the kernels, undoing casts of its leaves. None if none reads it."""
    if getattr(weight, "output_axis", 1) != 1:
        return None
    match weight:
        case jax.Array() if weight.dtype.name in FLOAT_TYPES:
            return KernelWeight(weight.dtype.name, weight)
        case Dense():
            return kernel_weight(weight.values)
        case Shuffled():
            return KernelWeight(weight.format, weight.values.astype(jnp.float32))
        case Affine():
            storage, scale = f"int{weight.bits}", weight.scale.astype(jnp.float32)
            return KernelWeight(storage, weight.cells, scale, weight.zero_point, weight.sums)
        case Ggml():
            return KernelWeight(weight.format, weight.cells, weight.scales.astype(jnp.float16))
        case Scaled():
            scales = weight.scales.astype("uint8" if isinstance(weight, Microscaled) else "float32")
            return KernelWeight(weight.format, weight.cells, scales)
        case Sparse() if weight.indices.dtype == jnp.uint16:
            stored = KernelWeight(weight.format, weight.values.astype(jnp.float32))
            return stored._replace(indices=weight.indices, segments=weight.segments)
    return None


def call(
    operation: MatmulOperation,
    sizes: tuple[int, ...],
    x: jax.Array,
    weight: KernelWeight,
    y: jax.ShapeDtypeStruct,
    extra: jax.ShapeDtypeStruct | None = None,
    *,
    bias: jax.Array | None = None,
    quant: jax.Array | None = None,
    mask: jax.Array | None = None,
    low: float | None = None,
    high: float | None = None,
    smooth: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Run a matmul of `sizes` (rows, inputs, units), and return results like `y` and `extra`.

    Its activation is a clamp between `low` and `high`, or the name of a `smooth` one.
    """
    result, extra_result = ffi.call(
        "matmul",
        (x, *weight[1:], bias, quant, mask),
        (y, extra),
        sizes=sizes,
        operation=operation,
        storage=_STORAGES.index(weight.storage),
        smooth=_SMOOTH_ACTIVATIONS.index(smooth),
        low=-np.inf if low is None else low,
        high=np.inf if high is None else high,
    )
    return result, extra_result
