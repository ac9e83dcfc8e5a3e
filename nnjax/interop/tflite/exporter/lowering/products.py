"""FullyConnected, and the weights and biases of all products."""

import dataclasses
from typing import Any

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import Weight, bytes_of, format_of, uncarried, widened
from nnjax.formats.ggml import Ggml
from nnjax.formats.hybrid import Hybrid
from nnjax.formats.runnable import runnable
from nnjax.formats.sparse import Sparse
from nnjax.formats.targets import needs_wide_sums
from nnjax.interop.tflite.exporter.lowering.boards import is_misread
from nnjax.interop.tflite.exporter.lowering.builder import Builder, Step, Value
from nnjax.interop.tflite.exporter.lowering.elementwise import activated, combined, fusing
from nnjax.interop.tflite.exporter.lowering.limits import LIMITS
from nnjax.interop.tflite.exporter.lowering.shaping import joined, sliced
from nnjax.interop.tflite.program import ABSENT, Compressed, Sparsity, Tensor
from nnjax.interop.tflite.weights import to_tensor


def fully_connected(builder: Builder, step: Step, x: Value) -> Value:
    weight: Any = uncarried(step.params["weight"])
    rows, units = _rows(builder, x), weight.shape[1]
    # XNNPACK takes the layer if its width is even.
    if x.size == x.shape[-1] and x.size % 2 and needs_second_row(builder, step):
        both = fully_connected(builder, step, joined(builder, [x.reshape(1, 1, -1)] * 2, 1, x.grid))
        return sliced(builder, both, 1, 0, 1).reshape(*x.shape[:-1], units)
    if x.grid and step.result and builder.limits.on_boards:
        if is_misread(weight, x.grid, step.result):
            return _as_convolution(builder, step, x)
        rows = x.reshape(-1, x.shape[-1])  # CMSIS-NN can abort on more axes
    if step.result:
        place = builder.stored(to_tensor("weight", weight, "dense"))
    else:
        weight, place = _dense_weight(builder, weight, rows.size // x.shape[-1])
    unfused = builder.limits.unfused.get(format_of(weight), ())
    fused, rest = fusing(step.layer, unfused)
    options: dict[str, Any] = {"fused_activation_function": fused}
    if rows.ndim > 2:
        options["keep_num_dims"] = True
    if isinstance(weight, Hybrid):
        options["asymmetric_quantize_inputs"] = weight.asymmetric
    if format_of(weight) == "shuffled_16x1":
        options["weights_format"] = "shuffled_16x1"
    bias = step.params.get("bias")
    may_train = builder.kind == "circle" and format_of(weight) == "float32"  # in onert-micro
    has_bias = bias is not None and bool(step.result or may_train or np.any(bias))
    has_bias |= needs_wide_sums(x.dtype, weight)
    own_bias = bias_of(builder, step, x) if has_bias and "bias" not in unfused else ABSENT
    shape = (*rows.shape[:-1], units)
    y = builder.emit("FULLY_CONNECTED", [rows, place, own_bias], shape, step.result, **options)
    if has_bias and own_bias == ABSENT:
        fused, rest = fusing(step.layer)
        y = combined(builder, "ADD", y, builder.constant("bias", bias), fused)
    return activated(builder, y.reshape(*x.shape[:-1], units), rest)


def needs_second_row(builder: Builder, step: Step) -> bool:
    is_int4 = step.result is not None and format_of(step.params["weight"]) == "int4"
    return is_int4 and builder.limits.has_int4_gemv


def bias_of(builder: Builder, step: Step, x: Value) -> int:
    """Zeros, if the layer has none."""
    weight, bias = step.params["weight"], step.params.get("bias")
    bias = np.zeros(weight.shape[-1]) if bias is None else np.asarray(bias)
    if x.grid is None:
        return builder.constant("bias", bias).tensor
    dtype = "int64" if x.dtype == "int16" else "int32"
    # XNNPACK takes no subnormal scale, which that of a unit of zeros could become.
    scales = np.maximum(x.grid.scale * np.asarray(weight.scale), np.finfo(np.float32).tiny)
    return builder.stored(Tensor("bias", bias.shape, dtype, bias.astype(dtype), scales))


def as_floats(builder: Builder, weight: Weight, layout: str, role: str = "weight") -> int:
    """A float32 tensor of a weight's values, stored as small as the target allows."""
    weight = uncarried(weight)
    format, is_sparse = format_of(weight), isinstance(weight, Sparse)
    if format in builder.limits.expands and (not is_sparse or np.any(widened(weight))):
        tensor = (_sparse_tensor if is_sparse else to_tensor)(role, weight, layout)
        operator = "DENSIFY" if is_sparse else "DEQUANTIZE"
        return builder.emit(operator, [builder.stored(tensor)], tensor.shape).tensor
    values = widened(weight)
    note_widening(builder, weight, values.nbytes)
    return builder.stored(to_tensor(role, values, layout))


def note_widening(builder: Builder, weight: Weight, size: int) -> None:
    if size <= bytes_of(weight):
        return
    format = format_of(weight)
    is_smaller_in_litert = len(builder.targets) > 1 and format in LIMITS["litert"].expands
    builder.note(
        f"{builder.target} does not run these {format} weights, so the file holds them in "
        "float32. Its numbers are the same, but it is larger"
        + ". If only LiteRT will run it, name the target litert"
        * is_smaller_in_litert
    )


def refuse_rounding_inputs(weight: Weight) -> None:
    if isinstance(uncarried(weight), Hybrid | Ggml):
        raise NnjaxError(
            f"no device runs this layer with {format_of(weight)} weights as nnjax does. Leave it "
            "in float32 or float16."
        )


def require_no_overflow(weight: Any, bias: Any, grid: Any, result: Any) -> None:
    """Runtimes clamp a scaled sum only after it has wrapped around in int32."""
    codes = np.iinfo(grid.dtype)
    if grid.dtype != "int16" and _largest_sum(weight, bias, grid) >= 2**31:
        raise NnjaxError(
            f"its sums over {weight.form.width} inputs, with its bias, can overflow int32. Split "
            "the layer, or use int16, whose sums are int64."
        )
    sums = weight.form.width * 2.0**weight.bits * (codes.max - codes.min)
    sums += 0 if bias is None else np.abs(np.asarray(bias, np.float64))
    if np.max(sums * np.asarray(weight.scale)) * grid.scale / result.scale >= 2**31:
        raise NnjaxError(
            f"its output has the scale {result.scale:g}, so small that a device's sums could "
            "overflow. Calibrate on data for which its outputs are not all close to zero."
        )


def _largest_sum(weight: Any, bias: Any, grid: Any) -> int:
    """The greatest magnitude that any input gives any unit."""
    values, limits = np.asarray(weight.centred_codes()), np.iinfo(grid.dtype)
    positive, negative = (np.sum(values, 1, np.int64, where=w) for w in (values > 0, values < 0))
    ends = np.array([[limits.min], [limits.max]]) - grid.zero_point
    sums = ends * positive + ends[::-1] * negative
    return int(np.abs(sums if bias is None else sums + np.asarray(bias)).max())


def _as_convolution(builder: Builder, step: Step, x: Value) -> Value:
    """An integer dense layer as a 1x1 CONV_2D, which tflite-micro rounds in the same way."""
    weight, (fused, _) = step.params["weight"], fusing(step.layer)
    if (x.dtype, format_of(weight)) != ("int8", "int8"):
        builder.board_only.append(builder.layer)
    image, units = x.reshape(1, 1, -1, x.shape[-1]), weight.shape[1]
    kernel = builder.stored(to_tensor("weight", weight, "convolution"))
    y = builder.emit(
        "CONV_2D",
        [image, kernel, bias_of(builder, step, x)],
        (*image.shape[:-1], units),
        step.result,
        padding="valid",
        fused_activation_function=fused,
        **dict.fromkeys(["stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"], 1),
    )
    return y.reshape(*x.shape[:-1], units)


def _rows(builder: Builder, x: Value) -> Value:
    """`x` in a shape that the operator takes, and if possible that of its tensor."""
    width, stored = x.shape[-1], builder.as_stored(x)
    if not builder.limits.keeps_axes:
        return x.reshape(-1, width)
    rows = stored if stored.shape[-1] == width else x
    return rows if rows.ndim <= 4 else rows.reshape(1, -1, width)


def _dense_weight(builder: Builder, weight: Weight, rows: int) -> tuple[Weight, int]:
    """The weight as the operator gets it, for a float input; and its tensor."""
    format, limits = format_of(weight), builder.limits
    is_direct = (
        runnable(weight, "fully_connected", builder.target) is weight
        and format != "float16"
        and (rows == 1 or format not in limits.one_row)
        and (not isinstance(weight, Sparse) or 0 < _blocks(weight) <= limits.most_blocks)
        and (format != "shuffled_16x1" or builder.kind == "circle")
    )
    if not is_direct:
        return widened(weight), as_floats(builder, weight, "dense")
    if isinstance(weight, Ggml) and builder.kind != "circle":
        raise NnjaxError(f"only a .circle file can hold {format} weights. Export to one.")
    if format in limits.arm_only:
        builder.note(f"only the Arm builds of {builder.target} run {format} weights")
    return weight, builder.stored(to_tensor("weight", weight, "dense"))


def _sparse_tensor(role: str, weight: Weight, layout: str) -> Tensor:
    """A kernel's rows are those of its last axis, in blocks where the format's lie along one."""
    if layout == "dense":
        return to_tensor(role, weight, layout)
    dense = to_tensor(role, widened(weight), layout)
    units = 0 if layout == "convolution" else 3
    axis, size = {"sparse_16x1": (units, 16), "sparse_1x4": (3, 4)}.get(format_of(weight), (3, 1))
    size = size if dense.shape[axis] % size == 0 else 1
    cut = np.reshape(dense.data, (*dense.shape[:axis], -1, size, *dense.shape[axis + 1 :]))  # type: ignore[arg-type]
    blocks = np.moveaxis(cut, axis + 1, -1)
    kept = blocks.any(-1)
    rows = Compressed(np.append(0, kept.sum(-1).cumsum()), np.nonzero(kept)[-1])
    sparsity = Sparsity((0, 1, 2, 3, 4), (axis,), (*kept.shape[:3], rows, size))
    return dataclasses.replace(dense, data=blocks[kept].ravel(), sparsity=sparsity)


def _blocks(weight: Any) -> int:
    return len(weight.indices)
