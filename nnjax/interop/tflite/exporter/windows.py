"""Lowering convolutions and pooling.

TFLite's are 2-D. So a 1-D window gets a height of 1, and one with more axes has them unfolded.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import as_float32, format_of, is_encoded, without_proxy
from nnjax.graph.backend import Shape, View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter import dense, elementwise, shaping
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.operators import emit_binary
from nnjax.interop.tflite.weights import rearranged, to_tensor
from nnjax.ops import windows
from nnjax.ops.activations import CLAMPS
from nnjax.ops.windows import Window
from nnjax.targets.runtimes import to_supported_format

POOLS: dict[type[nn.Layer], str] = {nn.MaxPool: "MAX_POOL_2D", nn.AveragePool: "AVERAGE_POOL_2D"}


def convolution(builder: ProgramBuilder, op: Op, x: View) -> View:
    y = _convolve(builder, op, x, _window_of(op, x))
    return elementwise.emit_activation(builder, y, elementwise.split_fusable(op)[1])


def transposed_convolution(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Emit TRANSPOSE_CONV, or where that will not do, convolve the input with zeros put between."""
    window, weight = _window_of(op, x), op.params["weight"]
    dense.refuse_dynamic_quantization(weight)
    is_int4 = op.quant and format_of(weight) == "int4"
    if builder.limits.has_transposed_conv and x.ndim <= 4 and not is_int4:
        return _transpose_conv(builder, op, *_as_2d(x, window)).reshape(*op.outputs[0].shape)
    flipped = _with_kernel(builder, op, lambda kernel: np.flip(kernel, tuple(range(x.ndim - 2))))
    y = _convolve(builder, flipped, *_spread_out(builder, x, window))
    return elementwise.emit_activation(builder, y, elementwise.split_fusable(op)[1])


def pool(builder: ProgramBuilder, op: Op, x: View) -> View:
    return _pool(builder, POOLS[type(op.layer)], x, _window_of(op, x))


def _convolve(builder: ProgramBuilder, op: Op, x: View, window: Window) -> View:
    """Emit a convolution over any number of axes, with the activation that it can fuse."""
    weight = op.params["weight"]
    shape = _output_shape(x, window, weight.shape[-1])
    if x.ndim > 4:
        dense.refuse_dynamic_quantization(weight)
        merged = _with_kernel(builder, op, lambda kernel: kernel.reshape(-1, *kernel.shape[2:]))
        return _convolve(builder, merged, *_unfold(builder, x, window)).reshape(*shape)
    groups, is_depthwise = x.shape[-1] // weight.shape[-2], _is_depthwise(builder, op, x)
    if groups == 1 or is_depthwise or _keeps_groups(builder, op):
        return _conv_2d(builder, op, *_as_2d(x, window), is_depthwise).reshape(*shape)

    def group(index: int) -> View:
        width, units = weight.shape[-2], weight.shape[-1] // groups
        channels = shaping.emit_slice(builder, x, x.ndim - 1, index * width, (index + 1) * width)
        own = _with_kernel(
            builder, op, lambda kernel: kernel, slice(index * units, (index + 1) * units)
        )
        return _convolve(builder, own, channels, window)

    return shaping.emit_concatenation(
        builder, list(map(group, range(groups))), x.ndim - 1, op.quant
    )


def _is_depthwise(builder: ProgramBuilder, op: Op, x: View) -> bool:
    weight = op.params["weight"]
    by_channel = weight.shape[-2] == 1 < x.shape[-1]
    if not op.quant:
        return by_channel
    # On integers it must be the model's own choice, wherever the rounding depends on that.
    is_plain = (x.dtype, format_of(weight)) in [("int8", "int8"), ("int16", "int8")]
    rounds_alike = is_plain and builder.target.name != "onert_arm"
    return type(op.layer) is nn.DepthwiseConv or (by_channel and rounds_alike)


def _keeps_groups(builder: ProgramBuilder, op: Op) -> bool:
    """Whether one CONV_2D takes all groups. Many boards' optimised kernels know of none."""
    if not builder.limits.has_grouped_conv or not op.quant:
        return builder.limits.has_grouped_conv
    return format_of(op.params["weight"]) == "int8" and not builder.limits.on_boards


def _conv_2d(
    builder: ProgramBuilder, op: Op, image: View, window: Window, is_depthwise: bool
) -> View:
    weight: Any = without_proxy(op.params["weight"])
    groups, units = image.shape[-1] // weight.shape[-2], weight.shape[-1]
    is_grouped = groups > 1 and not is_depthwise
    layout = "depthwise" if is_depthwise else "convolution"
    if not op.quant:
        operator = "depthwise_convolution" if is_depthwise else "convolution"
        to_supported_format(weight, operator, builder.target)  # for its refusals
    elif is_depthwise and format_of(weight) == "int4" and builder.limits.on_boards:
        # CMSIS-NN's int4 kernels are wrong for most depth multipliers.
        weight = weight.as_int8()
        builder.board_only.append(builder.layer)
    if op.quant or (isinstance(weight, Hybrid) and not is_grouped):
        kernel = builder.store(to_tensor("weight", weight, layout))
    else:
        kernel = dense.float32_weight(builder, weight, layout)

    shape = _output_shape(image, window, units)
    columns = shape[2]
    if shape[:3] == (1, 1, 1) and not is_depthwise and dense.needs_second_row(builder, op):
        heights, (before, after) = window.padding
        window = window._replace(padding=(heights, (before, after + window.stride[1])))
        shape = (1, 1, 2, units)
    if (padding := _padding_name(image, window)) is None:
        image = shaping.emit_pad(builder, image, [(0, 0), *window.padding, (0, 0)])
    y = builder.emit(
        "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
        [image, kernel, dense.store_bias(builder, op, image)],
        shape,
        op.quant,
        **_window_options(window, padding or "valid"),
        dilation_h_factor=window.dilation[0],
        dilation_w_factor=window.dilation[1],
        fused_activation_function=elementwise.split_fusable(op)[0],
        **{"depth_multiplier": units // groups} if is_depthwise else {},
    )
    return shaping.emit_slice(builder, y, 2, 0, columns)


def _transpose_conv(builder: ProgramBuilder, op: Op, image: View, window: Window) -> View:
    """Emit TRANSPOSE_CONV for the whole output, and then crop the layer's padding from that."""
    # The operator has no dilation, and no output beyond the last kernel: zeros stand in for both.
    beyond = [max(-after, 0) for _, after in window.padding]
    spans = [span + more for span, more in zip(window.spans, beyond, strict=True)]

    def dilate(kernel: np.ndarray) -> np.ndarray:
        dilated = np.zeros((*spans, *kernel.shape[-2:]), kernel.dtype)
        dilated[*map(slice, (0, 0), window.spans, window.dilation)] = kernel
        return dilated

    weight = op.params["weight"]
    if spans != list(window.size):
        weight = _with_kernel(builder, op, dilate).params["weight"]
    if op.quant:
        kernel = builder.store(to_tensor("weight", weight, "convolution"))
    else:
        kernel = dense.float32_weight(builder, weight, "convolution")
    axes = zip(image.shape[1:3], window.stride, spans, strict=True)
    shape = (
        image.shape[0],
        *((n - 1) * stride + span for n, stride, span in axes),
        weight.shape[-1],
    )
    inputs: list[View | int] = [builder.constant("shape", shape, "int32"), kernel, image]
    inputs += [dense.store_bias(builder, op, image)] if op.quant else []
    y = builder.emit("TRANSPOSE_CONV", inputs, shape, op.quant, **_window_options(window, "valid"))
    for axis, (before, after) in enumerate(window.padding, 1):
        y = shaping.emit_slice(builder, y, axis, before, shape[axis] - max(after, 0))
    fused, unfused = elementwise.split_fusable(op)
    if op.quant:
        return _clamped(builder, y, fused)
    if not np.any(bias := op.params.get("bias")):
        return elementwise.emit_activation(builder, y, elementwise.activation_of(op))
    y = emit_binary(builder, "ADD", y, builder.constant("bias", bias), fused)
    return elementwise.emit_activation(builder, y, unfused)


def _clamped(builder: ProgramBuilder, y: View, fused: str) -> View:
    """Apply an integer TRANSPOSE_CONV's activation, which older runtimes would silently ignore."""
    assert y.quant is not None
    if fused == "none":
        return y
    clamp, ends, zero_point = CLAMPS[fused], np.iinfo(y.dtype), y.quant.zero_point
    low, high = ((end - zero_point) * y.quant.scale for end in (ends.min, ends.max))
    if low >= clamp.low and high <= (clamp.high or math.inf):
        return y  # the type's range clamps it already
    zero = builder.embed(np.full((1,) * y.ndim, zero_point, y.dtype), y.quant)
    return emit_binary(builder, "ADD", y, zero, fused, y.quant)


def _spread_out(builder: ProgramBuilder, x: View, window: Window) -> tuple[View, Window]:
    """Do as `windows.spread_out`, but leave the padding at the edges to the convolution."""
    padding = []
    for axis, (before, after) in enumerate(windows.transposed_edges(window), 1):
        length, gap = x.shape[axis], window.stride[axis - 1] - 1
        cells = x.reshape(math.prod(x.shape[:axis]), length, 1, -1)
        cells = shaping.emit_pad(builder, cells, [(0, 0), (0, 0), (0, gap), (0, 0)])
        x, after = cells.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :]), after - gap
        x = shaping.emit_slice(builder, x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
        padding.append((max(before, 0), max(after, 0)))
    return x, windows.unpadded(window.size, 1, window.dilation)._replace(padding=tuple(padding))


def _unfold(builder: ProgramBuilder, x: View, window: Window) -> tuple[View, Window]:
    """Make each window's cells along the first two axes one axis, and its position the batch."""
    counts = window.positions(x.shape[1:-1])

    def tap(x: View, axis: int, cell: int) -> View:
        start, stride = cell * window.dilation[axis], window.stride[axis]
        return shaping.emit_slice(
            builder, x, axis + 1, start, start + counts[axis] * stride, stride
        )

    rows = x.reshape(*x.shape[:3], -1)
    rows = shaping.emit_pad(builder, rows, [(0, 0), *window.padding[:2], (0, 0)])
    taps = [
        tap(tap(rows, 0, i), 1, j).reshape(-1, 1, rows.shape[3])
        for i, j in np.ndindex(*window.size[:2])
    ]
    y = shaping.emit_concatenation(builder, taps, 1, x.quant).reshape(-1, len(taps), *x.shape[3:])
    size, stride, dilation, padding = (own[2:] for own in window)
    return y, Window((len(taps), *size), (1, *stride), (1, *dilation), ((0, 0), *padding))


def _pool(builder: ProgramBuilder, name: str, x: View, window: Window) -> View:
    """Emit a pool over any number of axes. A PAD would not do: padding takes no part in it."""
    shape = _output_shape(x, window, x.shape[-1])
    if x.ndim <= 4:
        is_batched = x.quant and x.shape[0] > 1 and builder.limits.on_boards
        emit = _pool_as_one_image if is_batched else _pool_2d
        return emit(builder, name, *_as_2d(x, window)).reshape(*shape)
    if any(map(any, window.padding[:2])):
        return _in_parts(builder, functools.partial(_pool, builder, name), x, window)
    return _pool(builder, name, *_unfold(builder, x, window)).reshape(*shape)


def _pool_as_one_image(builder: ProgramBuilder, name: str, images: View, window: Window) -> View:
    """Pool a batch as one image, since the Arduino library's integer pools do only the first."""
    count, height, width, channels = images.shape
    stride = window.stride[0]
    if window.size[0] <= stride and height % stride == 0 and not any(window.padding[0]):
        # No window crosses from one image into the next, so they can be stacked.
        return _pool_2d(builder, name, images.reshape(1, count * height, width, channels), window)
    pixels = images.reshape(1, count, -1, channels)
    side_by_side = shaping.emit_transpose(builder, pixels, (0, 2, 1, 3))
    y = _pool_2d(builder, name, side_by_side.reshape(1, height, width, -1), window)
    return shaping.emit_transpose(builder, y.reshape(1, -1, count, channels), (0, 2, 1, 3))


def _pool_2d(builder: ProgramBuilder, name: str, image: View, window: Window) -> View:
    if not (padding := _padding_name(image, window)):
        return _in_parts(builder, functools.partial(_pool_2d, builder, name), image, window)
    options = _window_options(window, padding)
    options |= {"filter_height": window.size[0], "filter_width": window.size[1]}
    shape = _output_shape(image, window, image.shape[3])
    return builder.emit(name, [image], shape, image.quant, **options)


def _in_parts(
    builder: ProgramBuilder, pool: Callable[[View, Window], View], x: View, window: Window
) -> View:
    """Pool without the padding of the first axis that has any: its edges get smaller windows."""
    axis = next(axis for axis, pair in enumerate(window.padding) if any(pair))

    def part(start: int, stop: int, size: int) -> View:
        sizes, edges = list(window.size), list(window.padding)
        sizes[axis], edges[axis] = size, (0, 0)
        inner = window._replace(size=tuple(sizes), padding=tuple(edges))
        return pool(shaping.emit_slice(builder, x, axis + 1, start, stop), inner)

    parts = list(itertools.starmap(part, _unpadded_parts(x.shape[1:-1], window, axis)))
    return shaping.emit_concatenation(builder, parts, axis + 1, x.quant)


def _unpadded_parts(lengths: Any, window: Window, axis: int) -> Iterator[tuple[int, int, int]]:
    """Yield (start, stop, window size): once for all whole windows, and for each cut one."""
    size, first = window.size[axis], -window.padding[axis][0]
    starts = (first + i * window.stride[axis] for i in range(window.positions(lengths)[axis]))
    cells = [(max(start, 0), min(start + size, lengths[axis])) for start in starts]
    for are_whole, run in itertools.groupby(cells, lambda ends: ends[1] - ends[0] == size):
        ends = list(run)
        if are_whole:
            yield ends[0][0], ends[-1][1], size
        else:
            yield from ((start, stop, stop - start) for start, stop in ends)


def _window_of(op: Op, x: View) -> Window:
    layer: Any = op.layer
    return layer.window_for(x.shape)


def _output_shape(x: View, window: Window, channels: int) -> Shape:
    return (x.shape[0], *window.positions(x.shape[1:-1]), channels)


def _with_kernel(
    builder: ProgramBuilder, op: Op, change: Callable[..., np.ndarray], units: slice = slice(None)
) -> Op:
    """The op with only some `units`, and with its kernel's values rearranged by `change`."""
    before, bias = op.params["weight"], op.params.get("bias")
    weight = rearranged(before, change, units)
    if not is_encoded(weight) and weight.dtype == np.float32:
        dense.warn_if_larger(builder, before, as_float32(before).nbytes)
    return op.but(
        params={"weight": weight, "bias": None if bias is None else np.asarray(bias)[units]}
    )


def _as_2d(x: View, window: Window) -> tuple[View, Window]:
    """The input as (batch, height, width, channels), and its window over those."""
    if x.ndim == 4:
        return x, window
    size, stride, dilation = ((1, *sizes) for sizes in window[:3])
    flat = Window(size, stride, dilation, ((0, 0), *window.padding))
    return x.reshape(x.shape[0], 1, *x.shape[1:]), flat


def _padding_name(image: View, window: Window) -> str | None:
    """The name, `valid` or `same`, of a padding that places every window as this one does."""

    def placement(window: Window) -> Any:
        return [before for before, _ in window.padding], window.positions(image.shape[1:3])

    named = {
        "valid": windows.unpadded(*window[:3]),
        "same": windows.resolve(image.shape, window.size, window.stride, window.dilation, "same"),
    }
    return next((name for name in named if placement(named[name]) == placement(window)), None)


def _window_options(window: Window, padding: str) -> dict[str, Any]:
    return {"padding": padding, "stride_h": window.stride[0], "stride_w": window.stride[1]}
