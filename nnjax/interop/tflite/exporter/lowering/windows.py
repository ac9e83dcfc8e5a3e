"""Convolutions and pooling. Devices have them for two axes, so one axis gets a height of 1."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import format_of, uncarried, widened
from nnjax.formats.hybrid import Hybrid
from nnjax.formats.runnable import runnable
from nnjax.interop.tflite.exporter.lowering.builder import Builder, Step, Value
from nnjax.interop.tflite.exporter.lowering.elementwise import activated, combined, fusing
from nnjax.interop.tflite.exporter.lowering.products import (
    as_floats,
    bias_of,
    needs_second_row,
    note_widening,
    refuse_rounding_inputs,
)
from nnjax.interop.tflite.exporter.lowering.shaping import joined, padded, sliced, transposed
from nnjax.interop.tflite.weights import to_tensor
from nnjax.ops import windows
from nnjax.ops.windows import Window

POOLS = {nn.MaxPool: "MAX_POOL_2D", nn.AveragePool: "AVERAGE_POOL_2D"}


def convolution(builder: Builder, step: Step, x: Value) -> Value:
    image, window = _planar(step.layer, x)
    weight: Any = uncarried(step.params["weight"])
    groups, units = x.shape[-1] // weight.shape[-2], weight.shape[-1]
    # The model's own choice, on which its rounding depends.
    is_depthwise = (
        type(step.layer) is nn.DepthwiseConv if step.result else weight.shape[-2] == 1 < groups
    )
    is_grouped = groups > 1 and not is_depthwise
    if is_grouped and not builder.limits.has_groups:
        raise NnjaxError(
            f"{builder.target} has no convolution in groups. Split the channels and give each part "
            "a Conv of its own, or use litert or tflm."
        )
    layout = "depthwise" if is_depthwise else "convolution"
    if not step.result:
        runnable(weight, "depthwise_convolution" if is_depthwise else layout, builder.target)
    elif is_depthwise and format_of(weight) == "int4" and builder.limits.on_boards:
        # CMSIS-NN's int4 kernels are wrong for most depth multipliers.
        weight = weight.as_int8()
        builder.board_only.append(builder.layer)
    if step.result or (isinstance(weight, Hybrid) and not is_grouped):
        place = builder.stored(to_tensor("weight", weight, layout))
    else:
        place = as_floats(builder, weight, layout)

    shape = (x.shape[0], *window.positions(image.shape[1:3]), units)
    columns = shape[2]
    if shape[:3] == (1, 1, 1) and not is_depthwise and needs_second_row(builder, step):
        heights, (before, after) = window.padding
        window = window._replace(padding=(heights, (before, after + window.stride[1])))
        shape = (1, 1, 2, units)
    if (padding := _named_padding(image, window)) is None:
        image, padding = padded(builder, image, window.padding), "valid"
    fused, rest = fusing(step.layer)
    y = builder.emit(
        "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
        [image, place, bias_of(builder, step, x)],
        shape,
        step.result,
        **_sliding(window, padding),
        dilation_h_factor=window.dilation[0],
        dilation_w_factor=window.dilation[1],
        fused_activation_function=fused,
        **{"depth_multiplier": units // groups} if is_depthwise else {},
    )
    return activated(builder, _like(x, sliced(builder, y, 2, 0, columns)), rest)


def transposed_convolution(builder: Builder, step: Step, x: Value) -> Value:
    """The operator gives the whole output, from which the layer's padding is then cut."""
    if not builder.limits.has_transposed:
        raise NnjaxError(f"{builder.target} has no transposed convolution. Use litert or tflm.")
    image, window = _planar(step.layer, x)
    weight = step.params["weight"]
    refuse_rounding_inputs(weight)
    if max(window.dilation) > 1:
        spread = np.zeros((*window.spans, *weight.shape[-2:]), np.float32)
        spread[:: window.dilation[0], :: window.dilation[1]] = widened(weight)
        place = builder.stored(to_tensor("weight", spread, "convolution"))  # type: ignore[arg-type]
        note_widening(builder, weight, widened(weight).nbytes)
    else:
        place = as_floats(builder, weight, "convolution")
    axes = zip(image.shape[1:3], window.stride, window.spans, strict=True)
    shape = (x.shape[0], *((n - 1) * stride + span for n, stride, span in axes), weight.shape[-1])
    inputs = builder.constant("shape", shape, "int32"), place, image
    y = builder.emit("TRANSPOSE_CONV", inputs, shape, **_sliding(window, "valid"))
    for axis, (before, after) in enumerate(window.padding, 1):
        y = sliced(builder, y, axis, before, shape[axis] - max(after, 0))
    y = padded(builder, y, [(0, max(-after, 0)) for _, after in window.padding])
    if not np.any(bias := step.params.get("bias")):
        return activated(builder, _like(x, y), step.layer.activation or "none")
    fused, rest = fusing(step.layer)
    y = combined(builder, "ADD", y, builder.constant("bias", bias), fused)
    return activated(builder, _like(x, y), rest)


def pool(builder: Builder, step: Step, x: Value) -> Value:
    is_batched = x.grid and x.shape[0] > 1 and builder.limits.on_boards
    pooled = _pooled_as_one_image if is_batched else _pooled
    return _like(x, pooled(builder, POOLS[type(step.layer)], *_planar(step.layer, x)))


def _pooled_as_one_image(builder: Builder, name: str, images: Value, window: Window) -> Value:
    """The Arduino library's integer pools compute only the first image of a batch."""
    count, height, width, channels = images.shape
    positions, stride = window.positions((height, width)), window.stride[0]
    if window.size[0] <= stride and height % stride == 0 and not any(window.padding[0]):
        # No window crosses from one image into the next, so they can be stacked.
        y = _pooled(builder, name, images.reshape(1, count * height, width, channels), window)
    else:
        side_by_side = transposed(builder, images.reshape(1, count, -1, channels), (0, 2, 1, 3))
        y = _pooled(builder, name, side_by_side.reshape(1, height, width, -1), window)
        y = transposed(builder, y.reshape(1, -1, count, channels), (0, 2, 1, 3))
    return y.reshape(count, *positions, channels)


def _pooled(builder: Builder, name: str, image: Value, window: Window) -> Value:
    """Padding takes no part, so where it has no name, each edge is pooled with a smaller window."""
    if padding := _named_padding(image, window):
        shape = (image.shape[0], *window.positions(image.shape[1:3]), image.shape[3])
        size = {"filter_height": window.size[0], "filter_width": window.size[1]}
        return builder.emit(name, [image], shape, image.grid, **size, **_sliding(window, padding))
    axis = 0 if any(window.padding[0]) else 1

    def part(start: int, stop: int, size: int) -> Value:
        sizes, edges = list(window.size), list(window.padding)
        sizes[axis], edges[axis] = size, (0, 0)
        inner = window._replace(size=tuple(sizes), padding=tuple(edges))
        return _pooled(builder, name, sliced(builder, image, axis + 1, start, stop), inner)

    parts = list(itertools.starmap(part, _stretches(image.shape[1:3], window, axis)))
    return joined(builder, parts, axis + 1, image.grid)


def _stretches(lengths: Any, window: Window, axis: int) -> Iterator[tuple[int, int, int]]:
    """Start, stop and window size: for the whole windows together, and for each cut one alone."""
    size, first = window.size[axis], -window.padding[axis][0]
    starts = (first + i * window.stride[axis] for i in range(window.positions(lengths)[axis]))
    cells = [(max(start, 0), min(start + size, lengths[axis])) for start in starts]
    for are_whole, run in itertools.groupby(cells, lambda ends: ends[1] - ends[0] == size):
        ends = list(run)
        if are_whole:
            yield ends[0][0], ends[-1][1], size
        else:
            yield from ((start, stop, stop - start) for start, stop in ends)


def _planar(layer: Any, x: Value) -> tuple[Value, Window]:
    window = layer._window(x.shape)
    if x.ndim > 4:
        raise NnjaxError(
            f"its window has {x.ndim - 2} axes, and devices take one or two. Put a layer with two "
            "inside TimeDistributed."
        )
    if x.ndim == 4:
        return x, window
    flat = Window(*((1, *sizes) for sizes in window[:3]), ((0, 0), *window.padding))  # type: ignore[call-arg, arg-type]
    return x.reshape(x.shape[0], 1, *x.shape[1:]), flat


def _like(x: Value, image: Value) -> Value:
    return image if x.ndim == 4 else image.reshape(image.shape[0], *image.shape[2:])


def _named_padding(image: Value, window: Window) -> str | None:
    """The name of a padding that puts every window where this one does, if there is one."""

    def places(window: Window) -> Any:
        return [before for before, _ in window.padding], window.positions(image.shape[1:3])

    named = {
        "valid": windows.unpadded(*window[:3]),
        "same": windows.resolve(image.shape, window.size, window.stride, window.dilation, "same"),
    }
    return next((name for name, other in named.items() if places(other) == places(window)), None)


def _sliding(window: Window, padding: str) -> dict[str, Any]:
    return {"padding": padding, "stride_h": window.stride[0], "stride_w": window.stride[1]}
