"""A weight in any format as a file's tensor, and back, with no code or scale changed.

| Layout | nnjax | File |
|---|---|---|
| `dense` | (in, out) | (out, in) |
| `convolution` | (height, width, in, out) | (out, height, width, in) |
| `depthwise` | (height, width, 1, out) | (1, height, width, out) |
"""

import math
from typing import Any

import jax
import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import FLOAT_TYPES, Encoded, Weight, format_of, uncarried
from nnjax.formats.prepared import require_unstacked
from nnjax.formats.registry import from_arrays
from nnjax.interop.tflite import sparsity
from nnjax.interop.tflite.program import Compressed, Tensor

# For each of the file's axes, which of nnjax's it is.
_AXES = {"dense": (1, 0), "convolution": (3, 0, 1, 2), "depthwise": (2, 0, 1, 3)}
_AFFINE = ("int8", "int4", "uint8", "hybrid_int8")

# One program for each shape, in place of one for each step. Its arrays must be checked before.
_from_codes = jax.jit(from_arrays, static_argnums=(0, 1), static_argnames="asymmetric")


def to_tensor(name: str, weight: Weight, layout: str) -> Tensor:
    """A kernel over one axis becomes one of height 1.

    The operator's options must say what a tensor cannot: `weights_format` for `shuffled_16x1`,
    and `asymmetric_quantize_inputs` for `hybrid_int8`.
    """
    weight, axes = uncarried(weight), _AXES[layout]
    format, own = format_of(weight), (1,) * (len(axes) - len(weight.shape)) + weight.shape
    shape = tuple(own[axis] for axis in axes)
    if format in FLOAT_TYPES:
        values = weight.to_arrays()["values"] if isinstance(weight, Encoded) else weight
        return Tensor(name, shape, format, np.asarray(values).reshape(own).transpose(axes))
    assert isinstance(weight, Encoded)
    require_unstacked(weight)
    if weight.options["output_axis"] != len(weight.shape) - 1:
        raise NnjaxError(
            f"its {format} weight has its units on axis {weight.options['output_axis']}, and a "
            "file needs them on the last. Encode it again without output_axis."
        )
    arrays = jax.device_get(weight.to_arrays())
    if format in _AFFINE:
        codes = _unpacked(arrays["codes"], own) if format == "int4" else arrays["codes"]
        codes = codes.reshape(own).transpose(axes)
        return Tensor(
            name,
            shape,
            format.removeprefix("hybrid_"),
            _packed(codes) if format == "int4" else codes,
            arrays["scale"],
            arrays.get("zero_point"),
            _units_axis(layout) if len(arrays["scale"]) > 1 else 0,
        )
    if layout != "dense":
        raise NnjaxError(
            f"only FULLY_CONNECTED takes {format} weights. Give a convolution float32, float16, "
            "int8 or hybrid_int8."
        )
    if format in sparsity.FORMATS:
        rows = Compressed(arrays["segments"], arrays["indices"])
        values = arrays["values"].astype(np.float32)
        return Tensor(name, shape, data=values, sparsity=sparsity.declared(format, shape[0], rows))
    if format == "shuffled_16x1":
        return Tensor(name, shape, data=arrays["values"].astype(np.float32).reshape(shape))
    return Tensor(name, shape, format, arrays["blocks"].ravel())


def to_weight(
    tensor: Tensor,
    layout: str,
    *,
    hybrid: bool = False,
    asymmetric: bool = False,
    shuffled: bool = False,
) -> Weight:
    """A constant tensor as params hold it. The flags come from the operator that takes it."""
    if len(tensor.shape) != len(_AXES[layout]) or not tensor.size:
        raise NnjaxError(
            f"it has shape {list(tensor.shape)}, but a {layout} weight has {len(_AXES[layout])} "
            "axes, none of them empty. Copy or export the file again."
        )
    axes = tuple(np.argsort(_AXES[layout]).tolist())
    shape = tuple(tensor.shape[axis] for axis in axes)
    if tensor.sparsity and (found := sparsity.recognized(tensor)):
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
    arrays = _quantization(tensor, layout)
    codes = values.transpose(axes)
    arrays["codes"] = _packed(codes) if tensor.type == "int4" else codes
    if hybrid:
        return _from_codes("hybrid_int8", shape, arrays, asymmetric=asymmetric)
    return _from_codes(tensor.type, shape, arrays)


def stored_values(tensor: Tensor) -> np.ndarray:
    """A constant's floats or codes, one for each place in its shape."""
    if tensor.type not in (*FLOAT_TYPES, *_AFFINE, "int16", "int32", "int64") or (
        tensor.sparsity and tensor.type == "int4"
    ):
        raise NnjaxError(
            f"nnjax takes no {'sparse ' * bool(tensor.sparsity)}constant of type {tensor.type} "
            "here. Convert the model to float32 or int8."
        )
    values = sparsity.expanded(tensor) if tensor.sparsity else tensor.data
    if values is None:  # the shape of a scalar, for one
        return np.empty(tensor.shape, np.int32)
    if tensor.type in FLOAT_TYPES and not np.isfinite(values).all():
        raise NnjaxError("it holds NaN or an infinity. Copy or export the file again.")
    return _unpacked(values, tensor.shape) if tensor.type == "int4" else values


def require_scales(tensor: Tensor) -> np.ndarray:
    scales = tensor.scales
    if scales is None or not (np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)).all():
        raise NnjaxError(
            f"it is {tensor.type}, but {'has no' if scales is None else 'has an unusable'} scale. "
            "Convert the model again: codes need scales that are finite and above 0."
        )
    return scales


def _quantization(tensor: Tensor, layout: str) -> dict[str, Any]:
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


def _packed(codes: np.ndarray) -> np.ndarray:
    """Two to a byte, the earlier one in the low half."""
    halves = np.pad(codes.ravel().view(np.uint8) & 0xF, (0, codes.size % 2))
    return halves[::2] | halves[1::2] << 4


def _unpacked(packed: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    halves = np.stack([packed << 4, packed], -1).view(np.int8) >> 4
    return halves.ravel()[: math.prod(shape)].reshape(shape)
