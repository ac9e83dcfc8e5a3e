"""Converting weights of any format, sparse ones too, to a file's tensors and back, without loss.

| Layout | nnjax | File |
|---|---|---|
| `dense` | (in, out) | (out, in) |
| `convolution` | (height, width, in, out) | (out, height, width, in) |
| `depthwise` | (height, width, 1, out) | (1, height, width, out) |
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import FLOAT_TYPES, Encoded, Weight, as_float32, format_of, without_proxy
from nnjax.formats.prepared import require_unstacked
from nnjax.formats.registry import from_arrays
from nnjax.interop.tflite.reading import damaged
from nnjax.interop.tflite.schema import SparseAxis, Sparsity, TfliteTensor

# For each of the file's axes, which of nnjax's it is.
_AXES = {"dense": (1, 0), "convolution": (3, 0, 1, 2), "depthwise": (2, 0, 1, 3)}
_AFFINE = ("int8", "int4", "uint8", "hybrid_int8")

# The size of a block along each axis that it declares. onert wants both axes of a 16x1 block, and
# LiteRT only the second of a 1x4 one.
_BLOCKS: dict[str, dict[int, int]] = {
    "sparse": {},
    "sparse_16x1": {0: 16, 1: 1},
    "sparse_1x4": {1: 4},
}

# Unlike a dense tensor's, a sparse one's shape is not bounded by the size of the file.
_FREE_VALUES, _VALUES_PER_KEPT = 2**22, 1000


def to_tensor(name: str, weight: Weight, layout: str) -> TfliteTensor:
    """A weight as a constant tensor in one of the layouts. A 1-D kernel gets a height of 1.

    The operator's options must say what a tensor cannot: `weights_format` for `shuffled_16x1`,
    and `asymmetric_quantize_inputs` for `hybrid_int8`.
    """
    weight, axes = without_proxy(weight), _AXES[layout]
    format, own = format_of(weight), (1,) * (len(axes) - len(weight.shape)) + weight.shape
    shape = tuple(own[axis] for axis in axes)
    if format in FLOAT_TYPES:
        values = weight.to_arrays()["values"] if isinstance(weight, Encoded) else weight
        return TfliteTensor(name, shape, format, np.asarray(values).reshape(own).transpose(axes))
    assert isinstance(weight, Encoded)
    require_unstacked(weight)
    if weight.options["output_axis"] != len(weight.shape) - 1:
        raise NnjaxError(
            f"its {format} weight has its units on axis {weight.options['output_axis']}, and a "
            "file needs them on the last. Encode it again without output_axis."
        )
    arrays = jax.device_get(weight.to_arrays())
    if format in _AFFINE:
        integers = _unpack_int4(arrays["codes"], own) if format == "int4" else arrays["codes"]
        integers = integers.reshape(own).transpose(axes)
        return TfliteTensor(
            name,
            shape,
            format.removeprefix("hybrid_"),
            _pack_int4(integers) if format == "int4" else integers,
            arrays["scale"],
            arrays.get("zero_point"),
            _units_axis(layout) if len(arrays["scale"]) > 1 else 0,
        )
    if layout != "dense":
        raise NnjaxError(
            f"only FULLY_CONNECTED takes {format} weights. Give a convolution float32, float16, "
            "int8 or hybrid_int8."
        )
    if format in _BLOCKS:
        rows = SparseAxis(arrays["segments"], arrays["indices"])
        values, block = arrays["values"].astype(np.float32), _BLOCKS[format]
        levels: tuple[int | SparseAxis, ...] = (shape[0] // block.get(0, 1), rows, *block.values())
        sparsity = Sparsity(tuple(range(len(levels))), tuple(block), levels)
        return TfliteTensor(name, shape, data=values, sparsity=sparsity)
    if format == "shuffled_16x1":
        return TfliteTensor(name, shape, data=arrays["values"].astype(np.float32).reshape(shape))
    return TfliteTensor(name, shape, format, arrays["blocks"].ravel())


def rearranged(
    weight: Any, change: Callable[[np.ndarray], np.ndarray], units: slice = slice(None)
) -> Any:
    """Some `units` of a kernel, after `change` has moved its values or put zeros between them.

    The last axis must stay. Quantised values keep their scales, and a sparse kernel becomes dense.
    """
    weight = without_proxy(weight)
    if (format := format_of(weight)) not in ("int8", "int4", "uint8"):
        values = np.asarray(as_float32(weight))
        return change(values.astype(np.float16) if format == "float16" else values)[..., units]
    arrays = jax.device_get(weight.to_arrays())
    codes, zero = arrays.pop("codes"), arrays.get("zero_point", 0)
    codes = _unpack_int4(codes, weight.shape) if format == "int4" else codes
    codes = (change(codes.astype(np.int32) - zero) + zero)[..., units].astype(codes.dtype)
    arrays = {name: array[units] if len(array) > 1 else array for name, array in arrays.items()}
    arrays["codes"] = _pack_int4(codes) if format == "int4" else codes
    return from_arrays(format, codes.shape, arrays)


def to_sparse_tensor(name: str, weight: Weight, layout: str) -> TfliteTensor:
    """A sparse weight as a constant for DENSIFY, which also takes the kernel of a convolution.

    A kernel is compressed along its last axis, in the format's blocks where its shape allows that.
    """
    if layout == "dense":
        return to_tensor(name, weight, layout)
    dense, units = to_tensor(name, as_float32(weight), layout), _units_axis(layout)
    axis, size = {"sparse_16x1": (units, 16), "sparse_1x4": (3, 4)}.get(format_of(weight), (3, 1))
    size = size if dense.shape[axis] % size == 0 else 1
    cut = np.asarray(dense.data).reshape(*dense.shape[:axis], -1, size, *dense.shape[axis + 1 :])
    blocks = np.moveaxis(cut, axis + 1, -1)
    kept = blocks.any(-1)
    rows = SparseAxis(np.append(0, kept.sum(-1).cumsum()), np.nonzero(kept)[-1])
    sparsity = Sparsity((0, 1, 2, 3, 4), (axis,), (*kept.shape[:3], rows, size))
    return dataclasses.replace(dense, data=blocks[kept].ravel(), sparsity=sparsity)


def to_weight(
    tensor: TfliteTensor,
    layout: str,
    *,
    hybrid: bool = False,
    asymmetric: bool = False,
    shuffled: bool = False,
) -> Weight:
    """A constant tensor as a weight for params. The flags come from the operator that takes it."""
    if len(tensor.shape) != len(_AXES[layout]) or not tensor.size:
        raise NnjaxError(
            f"it has shape {list(tensor.shape)}, but a {layout} weight has {len(_AXES[layout])} "
            "axes, none of them empty. Copy or export the file again."
        )
    axes = tuple(np.argsort(_AXES[layout]).tolist())
    shape = tuple(tensor.shape[axis] for axis in axes)
    if tensor.sparsity and (found := _sparse_format(tensor)):
        kept = np.empty(0, np.float32) if tensor.data is None else tensor.data
        return from_arrays(found[0], shape, {"values": kept, **found[1]._asdict()})
    if tensor.type in ("q4_0", "q8_0") and layout == "dense" and tensor.data is not None:
        blocks = tensor.data if tensor.data.size % shape[1] else tensor.data.reshape(shape[1], -1)
        return from_arrays(tensor.type, shape, {"blocks": blocks})
    values = stored_values(tensor)
    if shuffled:
        return from_arrays("shuffled_16x1", shape, {"values": values.ravel()})
    if tensor.type in FLOAT_TYPES:
        return jax.device_put(values.transpose(axes))
    arrays = _scales_and_zero_points(tensor, layout)
    integers = values.transpose(axes)
    arrays["codes"] = _pack_int4(integers) if tensor.type == "int4" else integers
    if hybrid:
        return from_arrays("hybrid_int8", shape, arrays, asymmetric=asymmetric)
    return from_arrays(tensor.type, shape, arrays)


def stored_values(tensor: TfliteTensor) -> np.ndarray:
    """A constant's floats or quantised integers, as a dense array of its shape."""
    if tensor.type not in (*FLOAT_TYPES, *_AFFINE, "int16", "int32", "int64") or (
        tensor.sparsity and tensor.type == "int4"
    ):
        raise NnjaxError(
            f"nnjax takes no {'sparse ' * bool(tensor.sparsity)}constant of type {tensor.type} "
            "here. Convert the model to float32 or int8."
        )
    values = _densify(tensor) if tensor.sparsity else tensor.data
    if values is None:  # an empty constant, such as the shape of a scalar
        return np.empty(tensor.shape, np.int32)
    if tensor.type in FLOAT_TYPES and not np.isfinite(values).all():
        raise NnjaxError("it holds NaN or an infinity. Copy or export the file again.")
    return _unpack_int4(values, tensor.shape) if tensor.type == "int4" else values


def require_scales(tensor: TfliteTensor) -> np.ndarray:
    """A quantised tensor's scales, which must be usable."""
    scales = tensor.scales
    if scales is None or not (np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)).all():
        raise NnjaxError(
            f"it is {tensor.type}, but {'has no' if scales is None else 'has an unusable'} scale. "
            "Convert the model again: its scales must be finite and above 0."
        )
    return scales


def _scales_and_zero_points(tensor: TfliteTensor, layout: str) -> dict[str, Any]:
    if tensor.type not in _AFFINE:
        raise NnjaxError(f"nnjax has no {tensor.type} weights. Convert the model with int8 ones.")
    scales = require_scales(tensor)
    if len(scales) > 1 and tensor.quantized_axis != _units_axis(layout):
        raise NnjaxError(
            f"its scales lie along axis {tensor.quantized_axis}, and its units along "
            f"{_units_axis(layout)}. Convert the model with a scale for each unit, or one for all."
        )
    zeros = np.broadcast_to(0 if tensor.zero_points is None else tensor.zero_points, scales.shape)
    highest = 255 if tensor.type == "uint8" else 0
    if zeros.min() < 0 or zeros.max() > highest:
        raise NnjaxError(
            f"its zero points run from {zeros.min()} to {zeros.max()}, but those of {tensor.type} "
            f"weights must be {'within 0 and 255' if highest else 0}. Convert the model again."
        )
    return {"scale": scales} | ({"zero_point": zeros.astype(np.int32)} if highest else {})


def _units_axis(layout: str) -> int:
    return _AXES[layout].index(len(_AXES[layout]) - 1)


def _pack_int4(integers: np.ndarray) -> np.ndarray:
    """Pack two values into each byte, with the earlier one in the low half."""
    halves = np.pad(integers.ravel().view(np.uint8) & 0xF, (0, integers.size % 2))
    return halves[::2] | halves[1::2] << 4


def _unpack_int4(packed: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    halves = np.stack([packed << 4, packed], -1).view(np.int8) >> 4
    return halves.ravel()[: math.prod(shape)].reshape(shape)


def _sparse_format(tensor: TfliteTensor) -> tuple[str, SparseAxis] | None:
    """The format and the rows of a sparse matrix that nnjax can keep as it is."""
    order, block_axes, levels = _validate_sparsity(tensor)
    sparse = [i for i, level in enumerate(levels) if isinstance(level, SparseAxis)]
    in_rows = len(tensor.shape) == 2 and sparse == [1] and order == tuple(sorted(order))
    if in_rows and tensor.type == "float32" and isinstance(rows := levels[1], SparseAxis):
        block = {axis: n for axis, n in zip(block_axes, levels[2:], strict=True) if n != 1}
        for format, known in _BLOCKS.items():
            if block == {axis: n for axis, n in known.items() if n != 1}:
                return format, rows
    return None


def _densify(tensor: TfliteTensor) -> np.ndarray:
    """All values of a sparse tensor, as an array of its shape."""
    order, block_axes, levels = sparsity = _validate_sparsity(tensor)
    sizes = _level_sizes(tensor.shape, sparsity)
    positions = np.zeros(1, np.int64)  # flat, within the levels so far
    for axis, level in zip(order, levels, strict=True):
        if isinstance(level, SparseAxis):
            counts: np.ndarray = np.diff(level.segments.astype(np.int64))
            fit = len(counts) == len(positions) and counts.sum() == len(level.indices)
            within = (level.indices >= 0) & (level.indices < np.int64(sizes[axis]))
            if not (fit and level.segments[0] == 0 and (counts >= 0).all() and within.all()):
                raise damaged("the indices of a sparse axis do not fit its shape")
            positions = np.repeat(positions, counts) * sizes[axis] + level.indices
            if (np.diff(positions) <= 0).any():
                raise damaged("the indices of a sparse axis are out of order")
        else:
            positions = (positions[:, None] * level + np.arange(level)).ravel()
    kept = np.empty(0, tensor.type) if tensor.data is None else tensor.data
    if len(kept) != len(positions):
        raise damaged(f"{len(kept)} sparse values are stored for {len(positions)} positions")
    values = np.zeros(tensor.size, kept.dtype)
    values[positions] = kept
    rank = len(tensor.shape)
    # Each axis within a block goes behind the axis that it subdivides.
    owners = [(axis, 0) if axis < rank else (block_axes[axis - rank], 1) for axis in order]
    nested = values.reshape([sizes[axis] for axis in order])
    return nested.transpose(sorted(range(len(order)), key=owners.__getitem__)).reshape(tensor.shape)


def _validate_sparsity(tensor: TfliteTensor) -> Sparsity:
    assert tensor.sparsity is not None
    order, block_axes, levels = tensor.sparsity
    rank = len(tensor.shape)
    is_nested = (
        sorted(order[:rank]) == list(range(rank))
        and list(order[rank:]) == list(range(rank, rank + len(block_axes)))
        and list(block_axes) == sorted(set(block_axes) & set(range(rank)))
        and all(isinstance(level, int) and level > 0 for level in levels[rank:])
    )
    sizes = _level_sizes(tensor.shape, tensor.sparsity) if is_nested else []
    if not (is_nested and 0 < math.prod(sizes) == tensor.size) or any(
        isinstance(level, int) and level != sizes[axis]
        for axis, level in zip(order, levels, strict=True)
    ):
        raise damaged(f"its sparse levels do not fit its shape, {list(tensor.shape)}")
    kept = 0 if tensor.data is None else tensor.data.size
    if tensor.size > max(_FREE_VALUES, _VALUES_PER_KEPT * kept):
        raise NnjaxError(
            f"it stores {kept} values for a shape of {list(tensor.shape)}. nnjax treats fewer than "
            f"one value in {_VALUES_PER_KEPT} as damage. Copy or export the file again."
        )
    return tensor.sparsity


def _level_sizes(shape: tuple[int, ...], sparsity: Sparsity) -> list[int]:
    """The size of each of the tensor's axes, counted in blocks, and then of each within a block."""
    within = [level for level in sparsity.levels[len(shape) :] if isinstance(level, int)]
    block = dict(zip(sparsity.block_axes, within, strict=True))
    return [n // block.get(axis, 1) for axis, n in enumerate(shape)] + within
