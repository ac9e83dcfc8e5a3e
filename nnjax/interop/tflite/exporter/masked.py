"""Lowering layers whose inputs have padding. Each deals with that, and calls its plain lowering."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError, any_batch
from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import without_proxy
from nnjax.graph.backend import Lowerings, View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter import elementwise, shaping
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.lengths import (
    emit_count,
    emit_less,
    emit_real,
    emit_select,
    fill_padding,
    without_repeats,
)
from nnjax.interop.tflite.exporter.means import emit_mean_of_real
from nnjax.interop.tflite.exporter.operators import InFile
from nnjax.nn.layer import split_activation
from nnjax.ops.activations import ROW_ACTIVATIONS
from nnjax.ops.integer import rows
from nnjax.ops.integer.tables import Pointwise
from nnjax.ops.windows import Window
from nnjax.targets.quant_params import QuantParams

Plain = Callable[..., View]


def with_masks(lowerings: Lowerings) -> Lowerings:
    """The lowerings, with those that padding affects wrapped in what it needs."""

    def wrapped(plain: Plain, masked: Plain, builder: ProgramBuilder, op: Op, *x: View) -> View:
        has_padding = any(op.masks) or op.output_mask
        return masked(plain, builder, op, *x) if has_padding else plain(builder, op, *x)

    own = {kind: functools.partial(wrapped, lowerings[kind], f) for kind, f in _MASKED.items()}
    return {**lowerings, **own}


def _rearranged(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    is_still_masked = op.output_mask and op.output_mask.is_leading
    return plain(builder, op, x if is_still_masked else fill_padding(builder, x, _leading(op)))


def _after_zeros(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    return plain(builder, op, fill_padding(builder, x, _leading(op)))


def _convolution(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    layer: Any = op.layer
    window, axis = layer.window_for(x.shape), _time_axis(op, x)
    starts = _front_paddings(layer, window, axis) if axis else []
    looks_ahead = not axis or starts or window.padding[axis - 1][1]
    if looks_ahead or isinstance(without_proxy(op.params["weight"]), Hybrid):  # by its range
        x = fill_padding(builder, x, _leading(op))
    if len(set(starts)) < 2:
        return plain(builder, op, x)
    total, most = sum(window.padding[axis - 1]), max(starts)
    size = x.shape[axis] + total
    widths = _replaced([(0, 0)] * x.ndim, axis, (most, total))
    padded = shaping.pad(builder, _as_pad(op, x, widths), x)

    def shifted(start: int) -> View:
        return shaping.emit_slice(builder, padded, axis, most - start, most - start + size)

    layer = dataclasses.replace(layer, padding=_replaced(window.padding, axis - 1, (0, 0)))
    return plain(builder, op.but(layer=layer), _by_phase(builder, op, axis, starts, shifted))


def _pool(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    """Pool once for each way in which a sequence's end can cut a window, and choose among them."""
    layer: Any = op.layer
    window, axis, thresholds = layer.window_for(x.shape), _time_axis(op, x), _leading(op)
    if not axis or thresholds is None:
        return plain(builder, op, x)
    size, stride = window.size[axis - 1], window.stride[axis - 1]
    count, steps = window.positions(x.shape[1:-1])[axis - 1], x.shape[axis]

    def of_first_cells(before: int, cells: int) -> View:
        empty = max(-((cells - 1 - before) // stride), 0)  # these windows lie before the input
        start, stop = empty * stride - before, (count - 1) * stride - before + cells
        edges = max(-start, 0), max(stop - steps, 0)
        own = type(layer)(
            _replaced(window.size, axis - 1, cells),
            stride=window.stride,
            padding=_replaced(window.padding, axis - 1, edges),
        )
        part = shaping.emit_slice(builder, x, axis, max(start, 0), min(stop, steps))
        y = plain(builder, op.but(layer=own), part)
        return shaping.emit_pad(builder, y, _replaced([(0, 0)] * x.ndim, axis, (empty, 0)))

    def pooled(before: int, after: int | None = None) -> View:
        after = before + 1 if after is None else after  # the most that `same` adds
        first, *others = range(max(size - after, before - (count - 1) * stride + 1, 1), size + 1)
        y = of_first_cells(before, first)
        for cells in others:
            last = thresholds.take(
                np.arange(count) * stride - before + cells - 1, axis, mode="clip"
            )
            y = emit_select(builder, emit_real(builder, last), of_first_cells(before, cells), y)
        return y

    if starts := _front_paddings(layer, window, axis):
        return _by_phase(builder, op, axis, starts, pooled)
    return pooled(*window.padding[axis - 1])


def _resize(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    """Repeat the last real step, as a kernel does beyond the edge of its input."""
    layer: Any = op.layer
    axis, thresholds = _time_axis(op, x), _leading(op)
    if layer.method == "linear" and axis and thresholds is not None:
        parts = [shaping.emit_slice(builder, x, axis, 0, n) for n in (1, x.shape[axis] - 1)]
        later = shaping.emit_concatenation(builder, parts, axis, x.quant)
        x = emit_select(builder, emit_real(builder, thresholds), x, later)
    return plain(builder, op, x)


def _reduce(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    layer = op.layer if isinstance(op.layer, nn.Reduce) else nn.Reduce("mean", axes=1)
    if (mask := op.masks[0]) is None:
        return plain(builder, op, x)
    axes, thresholds = layer.reduced_axes(x), mask.exact(x.shape)
    crosses_padding = any(thresholds.shape[axis] > 1 for axis in axes)
    if not crosses_padding and op.output_mask and op.output_mask.is_leading:
        return plain(builder, op, x)
    if layer.operation == "mean" and crosses_padding:
        y = emit_mean_of_real(builder, x, axes, thresholds, op.quant)
    elif layer.operation in ("mean", "sum"):
        y = plain(builder, op, fill_padding(builder, x, thresholds))
    else:
        loser = -math.inf if layer.operation == "max" else math.inf
        y = plain(builder, op, fill_padding(builder, x, thresholds, loser))
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        y = fill_padding(builder, y.reshape(*kept), thresholds.min(axes, keepdims=True))
    return y.reshape(*op.outputs[0].shape)


def _arg_max(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    layer: Any = op.layer
    axis, mask = shaping.axis_of(op, x), op.masks[0]
    if mask is None or mask.real.shape[axis] == 1:
        return plain(builder, op, x)
    if (np.diff(mask.real, axis=axis) < 0).any():
        raise NnjaxError(
            f"along axis {axis} of {any_batch(x.shape)}, padding lies between real values, and a "
            "file's index would count it. Keep the time axis first when flattening."
        )
    x = x if x.quant else builder.cast(x, "float32")
    loser = math.inf if layer.smallest else -math.inf
    return plain(builder, op, fill_padding(builder, x, mask.real, loser))


def _activated(plain: Plain, builder: ProgramBuilder, op: Op, *inputs: View) -> View:
    """Lower a layer whose activation leaves padding out, as `ops.activations.activate` does."""
    name, real = elementwise.activation_of(op), op.output_mask and op.output_mask.real
    if type(op.layer) is nn.Divide and op.masks[1]:
        inputs = inputs[0], fill_padding(builder, inputs[1], op.masks[1].real, 1)
    is_over_padding = name in ROW_ACTIVATIONS and real is not None and real.shape[-1] > 1
    has_pole = name in ("sqrt", "rsqrt", "exp", "log") and not op.quant
    if not (is_over_padding or has_pole):
        return plain(builder, op, *inputs)
    x = inputs[0]
    if type(op.layer) is not nn.Activation:
        x = plain(builder, op.but(layer=split_activation(op.layer)[0]), *inputs)

    def fill(x: View, value: float) -> View:
        return fill_padding(builder, x, real, value)

    if op.quant:
        return rows.activate_real(_OnRows(builder), Pointwise(name), x, op.quant, fill)
    x = fill(x, 1 if has_pole else 0 if name == "l2_normalize" else -math.inf)
    return fill(elementwise.emit_activation(builder, x, name), 0)


def _power(plain: Plain, builder: ProgramBuilder, op: Op, x: View) -> View:
    real = None if op.quant or not op.masks[0] else op.masks[0].real
    return fill_padding(builder, plain(builder, op, fill_padding(builder, x, real, 1)), real)


class _OnRows(InFile):
    """The operators of a formula over rows, which take any number of axes."""

    def row_maxima(self, x: View) -> View:
        return super().row_maxima(x.reshape(1, -1, x.shape[-1])).reshape(*x.shape[:-1], 1)

    def row_sums(self, x: View, quant: QuantParams) -> View:
        return super().row_sums(x.reshape(1, -1, x.shape[-1]), quant).reshape(*x.shape[:-1], 1)


def _leading(op: Op) -> np.ndarray | None:
    return op.masks[0].leading if op.masks[0] else None


def _time_axis(op: Op, x: View) -> int:
    """The axis between batch and channels along which the padding lies, or 0 if there is none."""
    thresholds = _leading(op)
    sizes = () if thresholds is None else without_repeats(thresholds).shape
    axes = [axis for axis, n in enumerate(sizes[:-1]) if axis and n > 1]
    if len(axes) > 1:
        raise NnjaxError(
            f"time is spread over several axes of {any_batch(x.shape)}. Keep it on one."
        )
    return axes[0] if axes else 0


def _front_paddings(layer: Any, window: Window, axis: int) -> list[int]:
    """If it depends on the length, the padding in front for each `(length - 1) % stride`."""
    span, stride = window.spans[axis - 1], window.stride[axis - 1]
    is_centred = layer.padding == "same" or (layer.padding == "causal" and axis > 1)
    return [max(span - 1 - phase, 0) // 2 for phase in range(stride)] * (is_centred and stride > 1)


def _by_phase(
    builder: ProgramBuilder, op: Op, axis: int, starts: list[int], make: Callable[[int], View]
) -> View:
    """Choose `make(start)` by the place of the last real step within its stride."""
    thresholds: Any = _leading(op)
    own, stride = without_repeats(thresholds), len(starts)

    def count(phase: int) -> View:
        return emit_count(builder, own.take(range(phase, own.shape[axis], stride), axis), axis)

    y = make(starts[0])
    for phase in range(1, min(stride, own.shape[axis])):
        if starts[phase] != starts[phase - 1]:
            ends_earlier = emit_less(builder, count(phase), count(0))
            y = emit_select(builder, ends_earlier, y, make(starts[phase]))
    return y


def _as_pad(op: Op, x: View, widths: tuple[tuple[int, int], ...]) -> Op:
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True))
    outputs = (dataclasses.replace(op.outputs[0], shape=shape),)
    return op.but(layer=nn.Pad(widths[1:]), outputs=outputs)


def _replaced(items: Any, position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


_MASKED: dict[type[nn.Layer], Plain] = {
    **dict.fromkeys([nn.Reshape, nn.Flatten, nn.Permute], _rearranged),
    **dict.fromkeys([nn.Pad, nn.ConvTranspose], _after_zeros),
    **dict.fromkeys([nn.Conv, nn.DepthwiseConv], _convolution),
    **dict.fromkeys([nn.MaxPool, nn.AveragePool], _pool),
    **dict.fromkeys([nn.Upsample, nn.Resize], _resize),
    **dict.fromkeys([nn.Reduce, nn.MeanOverTime], _reduce),
    **dict.fromkeys([nn.Activation, nn.BatchNorm, *elementwise.ARITHMETIC], _activated),  # type: ignore[arg-type]
    nn.ArgMax: _arg_max,
    nn.Power: _power,
}
