"""Lowering a `RunningTotal`, in int32 operators."""

import functools
import math

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter import lengths
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.nn.layers.running import LARGEST_TOTAL, RunningTotal


def running_total(
    builder: ProgramBuilder, op: Op, x: View, real: View, total: View, count: View
) -> list[View]:
    layer = op.layer
    assert isinstance(layer, RunningTotal)
    if str(builder.target.name).startswith("onert"):
        raise NnjaxError(
            f"{builder.target} cannot run the int32 operators of a running mean or sum. Leave "
            "that layer in floats, or use the target litert."
        )
    add, subtract, multiply, divide, maximum, minimum = (
        functools.partial(lengths.emit_on_integers, builder, name)
        for name in ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM")
    )
    ends, each = np.iinfo(layer.dtype), math.prod(x.shape[axis] for axis in layer.axes)
    total = add(total, add(_summed(builder, x, layer.axes), -each * layer.zero_point))
    if layer.operation == "sum":
        total = maximum(minimum(total, LARGEST_TOTAL), -LARGEST_TOTAL)
        divisor = builder.constant("cells", np.full(count.shape, layer.cells), "int32")
    else:
        count = add(count, multiply(_summed(builder, real, layer.axes), each // real.size))
        halving = add(divide(count, layer.longest), 1)
        total, count = divide(total, halving), divide(count, halving)
        divisor = maximum(count, 1)
    if layer.fraction:
        mean = divide(multiply(total, layer.fraction), divisor)
        if layer.dtype == "int16":
            mean = add(mean, divide(multiply(subtract(total, multiply(mean, divisor)), 2), divisor))
        return [builder.emit("CAST", [mean], mean.shape, layer.output_quant), total, count]
    positive = add(total, multiply(divisor, layer.zero_point - ends.min))
    if layer.operation == "sum":
        positive = maximum(minimum(positive, (ends.max - ends.min) * layer.cells), 0)
    mean = divide(positive, divisor)
    larger = divide(multiply(subtract(positive, multiply(mean, divisor)), layer.cells), divisor)
    high, low = (
        builder.emit("CAST", [add(mean, ends.min + up)], mean.shape, layer.quant) for up in (1, 0)
    )
    positions = lengths.emit_integers(builder, layer.positions(x.ndim))
    is_larger = lengths.emit_less(builder, positions, larger)
    return [lengths.emit_select(builder, is_larger, high, low), total, count]


def _summed(builder: ProgramBuilder, x: View, axes: tuple[int, ...]) -> View:
    """The sums of the stored integers."""
    along = functools.partial(lengths.emit_integer_sum, builder)
    return functools.reduce(along, axes, builder.cast(x, "int32"))
