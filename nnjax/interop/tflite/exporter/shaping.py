"""Lowering the layers that reshape, reorder, join, cut or pad. All take integers as well."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError, any_batch
from nnjax.graph.backend import Shape, View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.ops.resizing import block_layout
from nnjax.ops.windows import per_axis
from nnjax.targets.quant_params import QuantParams


def reshape(builder: ProgramBuilder, op: Op, x: View) -> View:
    return x.reshape(*op.outputs[0].shape)


def flatten(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, nn.Flatten)
    if op.layer.order == "chw" and x.ndim > 2:
        x = emit_transpose(builder, x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
    return reshape(builder, op, x)


def permute(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, nn.Permute)
    return emit_transpose(builder, x, (0, *op.layer.order))


def slice_(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, nn.Slice)
    axis = axis_of(op, x)
    kept = range(x.shape[axis])[op.layer.part]
    return emit_slice(builder, x, axis, kept.start, kept.stop, kept.step)


def depth_to_space(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, nn.DepthToSpace)
    block = per_axis(op.layer.block, 1)
    blocks, order, shape = block_layout(x.shape, block)
    has_operator = x.dtype == "float32" or builder.target.runs("depth_to_space", x.dtype)
    if has_operator and len(block) == 2 and block[0] == block[1] > 1:
        return builder.emit("DEPTH_TO_SPACE", [x], shape, x.quant, x.dtype, block_size=block[0])
    return emit_transpose(builder, x.reshape(*blocks), order).reshape(*shape)


def split(builder: ProgramBuilder, op: Op, x: View) -> list[View]:
    axis = axis_of(op, x)
    edges = itertools.accumulate((part.shape[axis] for part in op.outputs), initial=0)
    return [emit_slice(builder, x, axis, *ends) for ends in itertools.pairwise(edges)]


def concatenate(builder: ProgramBuilder, op: Op, *parts: View) -> View:
    return emit_concatenation(builder, parts, axis_of(op, parts[0]), op.quant)


def pad(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, nn.Pad)
    for target in builder.targets if x.quant else ():
        target.kernel("pad", x.dtype)
    widths, view = op.layer.widths(x), x
    if x.ndim > builder.limits.max_rank:
        # Neighbouring axes without padding count as one.
        kinds = [axis if any(width) else None for axis, width in enumerate(widths)]
        view = x.reshape(*merge_axes(x.shape, kinds))
        widths = tuple(widths[axis or 0] for axis, _ in itertools.groupby(kinds))
        require_rank(builder, view.shape, x)
    return emit_pad(builder, view, widths).reshape(*op.outputs[0].shape)


def axis_of(op: Op, x: View) -> int:
    """The `axis` field of an op's layer, counted from the front."""
    layer: Any = op.layer
    return layer.axis % x.ndim


def merge_axes(shape: Shape, kinds: Sequence[Hashable]) -> Shape:
    """Merge each run of neighbouring axes of one kind into a single axis."""
    runs = itertools.groupby(zip(kinds, shape, strict=True), lambda axis: axis[0])
    return tuple(math.prod(n for _, n in run) for _, run in runs)


def require_rank(builder: ProgramBuilder, shape: Shape, x: View) -> None:
    """Refuse an operator on `x` that has too many axes even in the merged `shape`."""
    if len(shape) > builder.limits.max_rank:
        raise NnjaxError(
            f"on {any_batch(x.shape)} it needs an operator with {len(shape)} axes, and "
            f"{builder.target} takes {builder.limits.max_rank}. Do it in two steps."
        )


def emit_transpose(builder: ProgramBuilder, x: View, order: Sequence[int]) -> View:
    shape = tuple(x.shape[axis] for axis in order)
    long = [axis for axis in order if x.shape[axis] > 1]
    if long == sorted(long):
        return x.reshape(*shape)
    view = x
    if x.ndim > builder.limits.max_rank:
        # Axes that stay side by side move as one.
        ranks = np.argsort(np.argsort(long))
        runs = np.split(long, np.flatnonzero(np.diff(ranks) != 1) + 1)
        order = np.argsort(np.argsort([run[0] for run in runs])).tolist()
        view = x.reshape(*(math.prod(x.shape[a] for a in run) for run in sorted(runs, key=min)))
    if view.ndim > builder.limits.max_rank:
        # Moving one axis takes four at most: those before, those it passes, itself and the rest.
        place = next(i for i, axis in enumerate(order) if axis != i)
        first = [*order[: place + 1], *sorted(order[place + 1 :])]
        y = emit_transpose(builder, view, first)
        return emit_transpose(builder, y, [first.index(axis) for axis in order]).reshape(*shape)
    axes = builder.constant("order", order, "int32")
    y = _emit_move(builder, "TRANSPOSE", view, [axes], tuple(view.shape[axis] for axis in order))
    return y.reshape(*shape)


def emit_slice(
    builder: ProgramBuilder, x: View, axis: int, start: int, stop: int, step: int = 1
) -> View:
    """Keep the positions in `range(start, stop, step)` along an axis."""
    kept = range(start, stop, step)
    if kept == range(x.shape[axis]):
        return x
    view, at = within_rank(builder, x, axis)
    begin, size = _resized((0,) * view.ndim, at, start), _resized(view.shape, at, len(kept))
    if step == 1 or len(kept) == 1:
        ends = builder.constant("begin", begin, "int32"), builder.constant("size", size, "int32")
        y = _emit_move(builder, "SLICE", view, ends, size)
    elif x.quant and not builder.target.runs("strided_slice", x.dtype):
        y = emit_gather(builder, view, at, kept)
    else:
        # Going backwards, an end of -1 would count from the end.
        end = _resized(view.shape, at, kept[-1] + 1 if step > 0 else max(kept[-1] - 1, 0))
        lists = {"begin": begin, "end": end, "step": _resized((1,) * view.ndim, at, step)}
        operands = [builder.constant(role, values, "int32") for role, values in lists.items()]
        reaches_front = step < 0 and kept[-1] == 0
        y = _emit_move(builder, "STRIDED_SLICE", view, operands, size, end_mask=reaches_front << at)
    return y.reshape(*_resized(x.shape, axis, len(kept)))


def emit_gather(builder: ProgramBuilder, x: View, axis: int, cells: Any) -> View:
    """Take the listed positions along an axis."""
    indices = builder.constant("indices", cells, "int32")
    return _emit_move(
        builder, "GATHER", x, [indices], _resized(x.shape, axis, len(cells)), axis=axis
    )


def emit_concatenation(
    builder: ProgramBuilder, parts: Sequence[View], axis: int, quant: QuantParams | None
) -> View:
    if len(parts) == 1 and parts[0].quant == quant:
        return parts[0]
    if len(parts) > (most := builder.limits.max_concatenated):
        first = emit_concatenation(builder, parts[:most], axis, quant)
        return emit_concatenation(builder, [first, *parts[most:]], axis, quant)
    views, (at, *_) = zip(*(within_rank(builder, x, axis) for x in parts), strict=True)
    length = sum(x.shape[axis] for x in parts)
    y = builder.emit("CONCATENATION", views, _resized(views[0].shape, at, length), quant, axis=at)
    return y.reshape(*_resized(parts[0].shape, axis, length))


def emit_pad(builder: ProgramBuilder, x: View, widths: Sequence[tuple[int, int]]) -> View:
    """Emit a PAD with zeros. `widths` has (before, after) for each axis, the batch included."""
    edges = np.array(widths)
    if not edges.any():
        return x
    shape = tuple((edges.sum(1) + x.shape).tolist())
    return builder.emit("PAD", [x, builder.constant("padding", edges, "int32")], shape, x.quant)


def _emit_move(
    builder: ProgramBuilder,
    name: str,
    x: View,
    operands: Sequence[View],
    shape: Shape,
    **options: Any,
) -> View:
    """Emit an operator such as SLICE, by way of uint8 if the target's does not take int8."""
    if not x.quant or x.dtype != "int8" or builder.limits.moves_int8:
        return builder.emit(name, [x, *operands], shape, x.quant, x.dtype, **options)
    unsigned = dataclasses.replace(x.quant, dtype="uint8", zero_point=x.quant.zero_point + 128)
    y = builder.emit(name, [builder.convert(x, unsigned), *operands], shape, unsigned, **options)
    return builder.convert(y, x.quant)


def within_rank(builder: ProgramBuilder, x: View, axis: int) -> tuple[View, int]:
    """A view of `x` with no more axes than the target takes, and where `axis` is among them."""
    if x.ndim <= builder.limits.max_rank:
        return x, axis
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1), 1


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
