"""Emitting what follows from a file's length input: masks, counts of real steps, and fills.

Masks are given as thresholds, as in `graph/masks.py`. None stands for no padding.
"""

import dataclasses
import functools
import math

import numpy as np

from nnjax.graph.backend import View
from nnjax.interop.tflite.exporter import shaping
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.targets.quant_params import QuantParams

_STORED_INTEGERS = 64  # a longer list is computed, if it has a pattern
_PERIODS = range(16, 4096)
_FLAG = QuantParams("int8", 1.0, 0)


def fill_padding(
    builder: ProgramBuilder, x: View, thresholds: np.ndarray | None, value: float = 0.0
) -> View:
    """Put a real `value` in the padding, whatever that holds. An infinity is the type's end."""
    if thresholds is None or (thresholds < 0).all():
        return x
    view = x
    if x.ndim > builder.limits.max_rank:
        thresholds = without_repeats(thresholds)
        kinds = [n > 1 for n in thresholds.shape]
        view = x.reshape(*shaping.merge_axes(x.shape, kinds))
        thresholds = thresholds.reshape(shaping.merge_axes(thresholds.shape, kinds))
    real = emit_real(builder, thresholds)
    fill = builder.embed(np.full((1,) * view.ndim, _stored(x, value), x.dtype), x.quant)
    y = emit_select(builder, real, view, fill).reshape(*x.shape)
    return dataclasses.replace(y, stays_quantized=x.stays_quantized)


def zero_padding(builder: ProgramBuilder, x: View, thresholds: np.ndarray | None) -> View:
    """Zero the padding of the model's own array, which may hold quantised values."""
    zero = -x.quant.zero_point * x.quant.scale if x.quant and x.stays_quantized else 0.0
    return fill_padding(builder, x, thresholds, zero)


def emit_real(builder: ProgramBuilder, thresholds: np.ndarray) -> View:
    """Booleans that are true at real values. They have size 1 along axes that do not matter."""
    assert builder.length is not None
    own = emit_integers(builder, without_repeats(thresholds))
    return emit_less(builder, own, builder.length.reshape(*[1] * own.ndim))


def emit_less(builder: ProgramBuilder, a: View, b: View) -> View:
    return builder.emit("LESS", [a, b], np.broadcast_shapes(a.shape, b.shape), dtype="bool")


def emit_select(builder: ProgramBuilder, condition: View, a: View, b: View) -> View:
    """`a` where the condition holds, and otherwise `b`. Both have the same type and scale."""
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    if a.dtype in ("int32", "int64") and not builder.has_kernel("select", a.dtype):
        flags = builder.cast(condition, a.dtype)
        if b.data is not None and not b.data.any():
            return emit_on_integers(builder, "MUL", a, flags)
        change = emit_on_integers(builder, "MUL", emit_on_integers(builder, "SUB", a, b), flags)
        return emit_on_integers(builder, "ADD", change, b)
    if a.quant and not builder.limits.selects_integers:
        y = emit_select(builder, condition, builder.convert(a, None), _as_floats(builder, b))
        # onert quantises only to uint8.
        shifted = a.quant.zero_point + 128 * (a.dtype == "int8")
        y = builder.convert(y, dataclasses.replace(a.quant, dtype="uint8", zero_point=shifted))
        return y if y.quant == a.quant else builder.convert(y, a.quant)
    return builder.emit("SELECT_V2", [condition, a, b], shape, a.quant, a.dtype)


def emit_count(builder: ProgramBuilder, thresholds: np.ndarray, axis: int) -> View:
    """The int32 number of real values along an axis, which stays: the place of the first other."""
    rising = np.sort(np.moveaxis(thresholds, axis, -1), -1)
    real = emit_real(builder, rising.reshape(1, -1, rising.shape[-1]))
    quant = _FLAG if builder.limits.selects_integers else None
    dtype = quant.dtype if quant else "float32"
    rows = math.prod(rising.shape[:-1])
    shape = 1, rows, rising.shape[-1]
    sizes = (1 if have == n else n for have, n in zip(real.shape, shape, strict=True))
    one, zero = np.ones(tuple(sizes), dtype), np.zeros((1, 1, 1), dtype)
    flags = emit_select(builder, real, builder.embed(one, quant), builder.embed(zero, quant))
    inputs = [
        shaping.emit_pad(builder, flags, [(0, 0), (0, 0), (0, 1)]),
        builder.constant("axis", 2, "int32"),
    ]
    count = builder.emit("ARG_MIN", inputs, (1, rows), dtype="int32", output_type="int32")
    return count.reshape(*thresholds.shape[:axis], 1, *thresholds.shape[axis + 1 :])


def emit_integers(builder: ProgramBuilder, values: np.ndarray) -> View:
    """Store int32 values; or compute long ones from short, so that a file does not grow with time.

    After a head, they are the sums of a column of starts and a row of offsets.
    """
    flat = values.ravel()
    for period in _PERIODS if len(flat) > _STORED_INTEGERS else ():
        rises = flat[period:] - flat[:-period]
        if len(rises) < 2 * period:
            break
        rows = (len(flat) - np.flatnonzero(rises != rises[-1]).max(initial=-1) - 1) // period
        if 2 * rows * period < len(flat):
            continue
        head, tail = np.split(flat, [len(flat) - rows * period])
        starts = emit_integers(builder, tail[::period, None] - tail[0])
        offsets = builder.constant("offsets", tail[None, :period], "int32")
        y = emit_on_integers(builder, "ADD", starts, offsets).reshape(-1)
        if len(head):
            parts = [builder.constant("head", head, "int32"), y]
            y = builder.emit("CONCATENATION", parts, flat.shape, dtype="int32", axis=0)
        return y.reshape(*values.shape)
    return builder.constant("thresholds", values, "int32")


def without_repeats(thresholds: np.ndarray) -> np.ndarray:
    """The same thresholds, with size 1 along each axis along which they do not change."""
    for axis in range(thresholds.ndim):
        first = thresholds.take([0], axis)
        thresholds = first if (thresholds == first).all() else thresholds
    return thresholds


def emit_on_integers(builder: ProgramBuilder, name: str, a: View, b: View | int) -> View:
    if not isinstance(b, View):
        b = builder.constant("operand", np.full((1,) * a.ndim, b), a.dtype)
    return builder.emit(name, [a, b], np.broadcast_shapes(a.shape, b.shape), dtype=a.dtype)


def emit_integer_sum(builder: ProgramBuilder, x: View, axis: int) -> View:
    """Sum along an axis, which stays. tflite-micro has no SUM of int32, so this adds halves."""
    if builder.has_kernel("sum", "int32"):
        shape = *x.shape[:axis], 1, *x.shape[axis + 1 :]
        return builder.emit(
            "SUM", [x, builder.constant("axes", axis, "int32")], shape, None, x.dtype
        )
    add, odd = functools.partial(emit_on_integers, builder, "ADD"), []
    while half := x.shape[axis] // 2:
        cut = functools.partial(shaping.emit_slice, builder, x, axis)
        if x.shape[axis] % 2:
            odd.append(cut(2 * half, 2 * half + 1))
        x = add(cut(0, half), cut(half, 2 * half))
    return functools.reduce(add, odd, x)


def _as_floats(builder: ProgramBuilder, x: View) -> View:
    if x.data is None or not x.quant:
        return builder.convert(x, None)
    return builder.embed((x.data.astype(np.float32) - x.quant.zero_point) * x.quant.scale)


def _stored(x: View, value: float) -> float:
    """The number that stands for a real value in a tensor."""
    if x.dtype == "float32":
        return float(np.nan_to_num(np.float32(value)))
    ends = np.iinfo(x.dtype)
    steps = value / x.quant.scale + x.quant.zero_point if x.quant else value
    return round(min(max(steps, ends.min), ends.max))
