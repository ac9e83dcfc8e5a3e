"""Layers that only move values. Codes pass through them."""

import itertools
import math
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from nnjax.errors import NnjaxError, any_batch
from nnjax.interop.tflite.exporter.lowering.builder import Builder, Grid, Shape, Step, Value
from nnjax.interop.tflite.exporter.lowering.limits import MOST_AXES, MOST_JOINED
from nnjax.nn.arguments import axes_of
from nnjax.nn.layer import Context


def unchanged(builder: Builder, step: Step, x: Value) -> Value:
    return x


def reshape(builder: Builder, step: Step, x: Value) -> Value:
    return x.reshape(x.shape[0], *step.layer.shape)


def flatten(builder: Builder, step: Step, x: Value) -> Value:
    if step.layer.order == "chw" and x.ndim > 2:
        x = moved_axis(builder, x, x.ndim - 1, 1)
    return x.reshape(x.shape[0], -1)


def permute(builder: Builder, step: Step, x: Value) -> Value:
    return transposed(builder, x, (0, *step.layer.order))


def slice_(builder: Builder, step: Step, x: Value) -> Value:
    (axis,) = axes_of(x, step.layer.axis)  # type: ignore[arg-type]
    kept = range(x.shape[axis])[step.layer.start : step.layer.stop]
    return sliced(builder, x, axis, kept.start, kept.stop)


def split(builder: Builder, step: Step, x: Value) -> tuple[Value, ...]:
    (axis,) = axes_of(x, step.layer.axis)  # type: ignore[arg-type]
    like = jax.ShapeDtypeStruct(x.shape, "float32")
    parts = jax.eval_shape(lambda x: step.layer.apply({}, {}, x, ctx=Context())[0], like)
    edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return tuple(sliced(builder, x, axis, *ends) for ends in itertools.pairwise(edges))


def concatenate(builder: Builder, step: Step, *parts: Value) -> Value:
    (axis,) = axes_of(parts[0], step.layer.axis)  # type: ignore[arg-type]
    return joined(builder, parts, axis, step.result)


def merged(shape: Shape, kinds: Sequence[Hashable]) -> Shape:
    """`shape` with each run of axes of one kind as a single axis."""
    runs = itertools.groupby(zip(kinds, shape, strict=True), lambda axis: axis[0])
    return tuple(math.prod(n for _, n in run) for _, run in runs)


def require_few_axes(shape: Shape, x: Value) -> None:
    if len(shape) > MOST_AXES:
        raise NnjaxError(
            f"on {any_batch(x.shape)} it needs an operator with {len(shape)} axes, and devices "
            f"take {MOST_AXES}. Do it in two steps."
        )


def moved_axis(builder: Builder, x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return transposed(builder, x, order)


def transposed(builder: Builder, x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    long = [axis for axis in order if x.shape[axis] > 1]
    if long == sorted(long):
        return x.reshape(*shape)
    view = x
    if x.ndim > MOST_AXES:
        # Axes that stay side by side move as one.
        ranks = np.argsort(np.argsort(long))
        runs = np.split(long, np.flatnonzero(np.diff(ranks) != 1) + 1)
        order = np.argsort(np.argsort([run[0] for run in runs])).tolist()
        view = x.reshape(*(math.prod(x.shape[a] for a in run) for run in sorted(runs, key=min)))
        require_few_axes(view.shape, x)
    axes = builder.constant("order", order, "int32")
    y = _moved(builder, "TRANSPOSE", view, [axes], tuple(view.shape[axis] for axis in order))
    return y.reshape(*shape)


def sliced(builder: Builder, x: Value, axis: int, start: int, stop: int) -> Value:
    if stop - start == x.shape[axis]:
        return x
    view, at = _around(x, axis)
    begin, size = resized((0,) * view.ndim, at, start), resized(view.shape, at, stop - start)
    ends = builder.constant("begin", begin, "int32"), builder.constant("size", size, "int32")
    y = _moved(builder, "SLICE", view, ends, size)
    return y.reshape(*resized(x.shape, axis, stop - start))


def joined(builder: Builder, parts: Sequence[Value], axis: int, grid: Grid | None) -> Value:
    if len(parts) == 1 and parts[0].grid == grid:
        return parts[0]
    if len(parts) > MOST_JOINED:
        first = joined(builder, parts[:MOST_JOINED], axis, grid)
        return joined(builder, [first, *parts[MOST_JOINED:]], axis, grid)
    views, (at, *_) = zip(*(_around(x, axis) for x in parts), strict=True)
    length = sum(x.shape[axis] for x in parts)
    y = builder.emit("CONCATENATION", views, resized(views[0].shape, at, length), grid, axis=at)
    return y.reshape(*resized(parts[0].shape, axis, length))


def padded(builder: Builder, x: Value, padding: Sequence[tuple[int, int]]) -> Value:
    """With zeros, around the axes between batch and channels."""
    edges = np.array([(0, 0), *padding, (0, 0)])
    if not edges.any():
        return x
    shape = tuple((edges.sum(1) + x.shape).tolist())
    return builder.emit("PAD", [x, builder.constant("padding", edges, "int32")], shape, x.grid)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _moved(builder: Builder, name: str, x: Value, others: Sequence[Value], shape: Shape) -> Value:
    if not x.grid or x.dtype != "int8" or builder.limits.moves_int8:
        return builder.emit(name, [x, *others], shape, x.grid)
    unsigned = x.grid._replace(dtype="uint8", zero_point=x.grid.zero_point + 128)
    y = builder.emit(name, [builder.each("QUANTIZE", x, unsigned), *others], shape, unsigned)
    return builder.each("QUANTIZE", y, x.grid)


def _around(x: Value, axis: int) -> tuple[Value, int]:
    """`x` with few enough axes, and where `axis` is among them."""
    if x.ndim <= MOST_AXES:
        return x, axis
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1), 1
