"""Lowering dense layers, and storing the weights and biases of any layer."""

from typing import Any

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import (
    FLOAT_TYPES,
    Weight,
    as_float32,
    bytes_of,
    format_of,
    without_proxy,
)
from nnjax.formats.ggml import Ggml
from nnjax.formats.sparse import Sparse
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.elementwise import emit_activation, split_fusable
from nnjax.interop.tflite.exporter.operators import emit_binary
from nnjax.interop.tflite.exporter.shaping import emit_concatenation, emit_slice
from nnjax.interop.tflite.schema import ABSENT, TfliteTensor
from nnjax.interop.tflite.weights import to_sparse_tensor, to_tensor
from nnjax.targets.boards import is_misread_on_boards
from nnjax.targets.runtimes import needs_int64_bias, to_supported_format


def fully_connected(builder: ProgramBuilder, op: Op, x: View) -> View:
    weight: Any = without_proxy(op.params["weight"])
    rows, units = _as_rows(builder, x), weight.shape[1]
    # XNNPACK takes the layer if its width is even.
    if x.size == x.shape[-1] and x.size % 2 and needs_second_row(builder, op):
        twice = emit_concatenation(builder, [x.reshape(1, 1, -1)] * 2, 1, x.quant)
        y = emit_slice(builder, fully_connected(builder, op, twice), 1, 0, 1)
        return y.reshape(*x.shape[:-1], units)
    if x.quant and op.quant and builder.limits.on_boards:
        if is_misread_on_boards(weight, x.quant, op.quant):
            return _as_convolution(builder, op, x)
        rows = x.reshape(-1, x.shape[-1])  # CMSIS-NN can abort on more axes
    if op.quant:
        stored = builder.store(to_tensor("weight", weight, "dense"))
    else:
        weight, stored = _weight_for_float_input(builder, weight, rows.size // x.shape[-1])
    unfusable = builder.limits.unfusable.get(format_of(weight), ())
    fused, unfused = split_fusable(op, unfusable)
    options: dict[str, Any] = {"fused_activation_function": fused}
    if rows.ndim > 2:
        options["keep_num_dims"] = True
    if isinstance(weight, Hybrid):
        options["asymmetric_quantize_inputs"] = weight.asymmetric
    if format_of(weight) == "shuffled_16x1":
        options["weights_format"] = "shuffled_16x1"
    bias = op.params.get("bias")
    may_train = builder.kind == "circle" and format_of(weight) == "float32"  # in onert-micro
    has_bias = bias is not None and bool(op.quant or may_train or np.asarray(bias).any())
    has_bias |= needs_int64_bias(x.dtype, weight)
    fused_bias = store_bias(builder, op, x) if has_bias and "bias" not in unfusable else ABSENT
    shape = (*rows.shape[:-1], units)
    y = builder.emit("FULLY_CONNECTED", [rows, stored, fused_bias], shape, op.quant, **options)
    if has_bias and fused_bias == ABSENT:
        fused, unfused = split_fusable(op)
        y = emit_binary(builder, "ADD", y, builder.constant("bias", bias), fused)
    return emit_activation(builder, y.reshape(*x.shape[:-1], units), unfused)


def needs_second_row(builder: ProgramBuilder, op: Op) -> bool:
    """Whether a matmul of one row must get a dummy second row, to round as the model does."""
    is_int4 = op.quant is not None and format_of(op.params["weight"]) == "int4"
    return is_int4 and builder.limits.has_int4_gemv


def store_bias(builder: ProgramBuilder, op: Op, x: View) -> int:
    """Store a layer's bias, or zeros if it has none, in the type that suits its input."""
    weight, bias = op.params["weight"], op.params.get("bias")
    bias = np.zeros(weight.shape[-1]) if bias is None else np.asarray(bias)
    if x.quant is None:
        return builder.constant("bias", bias).tensor
    dtype = "int64" if x.dtype == "int16" else "int32"
    # XNNPACK takes no subnormal scale, which that of a unit of zeros could become.
    scales = np.maximum(x.quant.scale * np.asarray(weight.scale), np.finfo(np.float32).tiny)
    return builder.store(TfliteTensor("bias", bias.shape, dtype, bias.astype(dtype), scales))


def float32_weight(builder: ProgramBuilder, weight: Any, layout: str, role: str = "weight") -> int:
    """A float32 tensor of a weight's values. They stay compressed if the target can decode them."""
    weight = without_proxy(weight)
    if builder.limits.decoded_as_read:
        return builder.store(to_tensor(role, _for_decoding_kernels(builder, weight), layout))
    is_sparse = isinstance(weight, Sparse)
    is_decoded = format_of(weight) in builder.limits.decoded_at_load
    if is_decoded and (not is_sparse or np.asarray(as_float32(weight)).any()):
        tensor = (to_sparse_tensor if is_sparse else to_tensor)(role, weight, layout)
        operator = "DENSIFY" if is_sparse else "DEQUANTIZE"
        return builder.emit(operator, [builder.store(tensor)], tensor.shape).tensor
    values = as_float32(weight)
    warn_if_larger(builder, weight, values.nbytes)
    return builder.store(to_tensor(role, values, layout))


def _for_decoding_kernels(builder: ProgramBuilder, weight: Any) -> Any:
    """A weight in a format that kernels decode. They find a sparse one's zeros themselves."""
    if format_of(weight) in ("float32", *builder.limits.decoded_as_read):
        return weight
    values = np.asarray(as_float32(weight))
    if isinstance(weight, Sparse):
        return values
    narrow = values.astype(FLOAT_TYPES["bfloat16"])
    values = narrow if np.array_equal(narrow.astype(np.float32), values) else values
    if values.nbytes > bytes_of(weight):
        builder.warn(
            f"there is no kernel for these {format_of(weight)} weights, so the file holds them in "
            f"{values.dtype}. Its numbers are the same, but it is larger"
        )
    return values


def warn_if_larger(builder: ProgramBuilder, weight: Weight, size: int) -> None:
    """Warn if `size` bytes in the file are more than a weight takes in the model."""
    if size <= bytes_of(weight):
        return
    format = format_of(weight)
    is_smaller_in_litert = any(format in t.limits.decoded_at_load for t in builder.targets[1:])
    builder.warn(
        f"{builder.target} does not run these {format} weights, so the file holds them in "
        "float32. Its numbers are the same, but it is larger"
        + (". If only LiteRT will run it, name the target litert" if is_smaller_in_litert else "")
    )


def refuse_dynamic_quantization(weight: Weight) -> None:
    """Refuse a weight that quantises its layer's input, for an operator that would not."""
    if isinstance(without_proxy(weight), Hybrid | Ggml):
        raise NnjaxError(
            f"no runtime computes this layer with {format_of(weight)} weights as nnjax does. Leave "
            "it in float32 or float16."
        )


def _as_convolution(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Emit an integer dense layer as a 1x1 CONV_2D, which tflite-micro rounds in the same way."""
    weight, (fused, _) = op.params["weight"], split_fusable(op)
    if (x.dtype, format_of(weight)) != ("int8", "int8"):
        builder.board_only.append(builder.layer)
    image, units = x.reshape(1, 1, -1, x.shape[-1]), weight.shape[1]
    kernel = builder.store(to_tensor("weight", weight, "convolution"))
    y = builder.emit(
        "CONV_2D",
        [image, kernel, store_bias(builder, op, x)],
        (*image.shape[:-1], units),
        op.quant,
        image.dtype,
        padding="valid",
        fused_activation_function=fused,
        **dict.fromkeys(["stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"], 1),
    )
    return y.reshape(*x.shape[:-1], units)


def _as_rows(builder: ProgramBuilder, x: View) -> View:
    """The input in a shape that FULLY_CONNECTED takes, and if possible in that of its tensor."""
    width, stored = x.shape[-1], builder.as_stored(x)
    if not builder.limits.has_keep_num_dims:
        return x.reshape(-1, width)
    rows = stored if stored.shape[-1] == width else x
    return rows if rows.ndim <= builder.limits.max_rank else rows.reshape(1, -1, width)


def _weight_for_float_input(builder: ProgramBuilder, weight: Any, rows: int) -> tuple[Weight, int]:
    """The weight in the format in which FULLY_CONNECTED gets it, and the index of its tensor."""
    format, limits = format_of(weight), builder.limits
    is_direct = (
        to_supported_format(weight, "fully_connected", builder.target) is weight
        and format != "float16"
        and (rows == 1 or format not in limits.single_row_only)
        and (not isinstance(weight, Sparse) or 0 < len(weight.indices) <= limits.max_sparse_blocks)
        and (format != "shuffled_16x1" or builder.kind == "circle")
    )
    if not is_direct:
        return as_float32(weight), float32_weight(builder, weight, "dense")
    if isinstance(weight, Ggml) and builder.kind != "circle":
        raise NnjaxError(f"only a .circle file can hold {format} weights. Export to one.")
    if format in limits.arm_only:
        builder.warn(f"only the Arm builds of {builder.target} run {format} weights")
    return weight, builder.store(to_tensor("weight", weight, "dense"))
