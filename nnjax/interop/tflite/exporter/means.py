"""Emitting the mean of a sequence's real steps, whose number a runtime's MEAN cannot be told."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from nnjax.graph.backend import View
from nnjax.interop.tflite.exporter import shaping
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.lengths import (
    emit_count,
    emit_integer_sum,
    emit_on_integers,
    fill_padding,
    without_repeats,
)
from nnjax.interop.tflite.exporter.operators import emit_binary, emit_reduction
from nnjax.ops.integer.pooling import divides_integers, mean_fraction, signed
from nnjax.targets.quant_params import QuantParams

_BYTES_IN_INT16 = 128  # how many can be added without overflow


def emit_mean_of_real(
    builder: ProgramBuilder,
    x: View,
    axes: Sequence[int],
    thresholds: np.ndarray,
    quant: QuantParams | None,
) -> View:
    """Average the real values along some axes. The others follow in order, as one axis."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    order, count = [*sorted(axes), *kept], math.prod(x.shape[axis] for axis in axes)
    thresholds = without_repeats(thresholds)
    is_alike = all(thresholds.shape[axis] == 1 for axis in kept)
    sizes = [1 if is_alike and axis in kept else n for axis, n in enumerate(x.shape)]
    thresholds = np.broadcast_to(thresholds, sizes).transpose(order).reshape(1, count, -1)
    if in_floats := quant and not divides_integers(builder.target):
        x = builder.convert(x, None)
    x = shaping.emit_transpose(builder, x, order).reshape(1, count, -1)
    # Where nothing is real, the first value is counted, so that zero is divided by one.
    counted = np.sort(thresholds, 1)
    counted[:, 0] = -1
    x, divisor = fill_padding(builder, x, thresholds), emit_count(builder, counted, 1)
    if quant and not in_floats:
        return _on_integers(builder, x, divisor, quant)
    total = emit_reduction(builder, "sum", x, [1])
    y = emit_binary(builder, "DIV", total, builder.cast(divisor, "float32"))
    return builder.convert(y, quant) if quant else y


def _on_integers(builder: ProgramBuilder, x: View, divisor: View, quant: QuantParams) -> View:
    """Do as `ops.integer.pooling.accumulate` does under a mask."""
    assert x.quant is not None
    emit, fraction = (
        functools.partial(emit_on_integers, builder),
        mean_fraction(x.dtype, x.shape[1]),
    )
    total = _total(builder, x)
    if x.dtype == "int16":
        whole = emit("DIV", total, divisor)
        rest = emit("SUB", total, emit("MUL", whole, divisor))
        mean = emit("ADD", whole, emit("DIV", emit("ADD", rest, rest), divisor))
    else:
        mean = emit("DIV", emit("MUL", total, fraction), divisor)
    fine = QuantParams("int16", x.quant.scale / fraction, 0)
    y = builder.convert(builder.emit("CAST", [mean], mean.shape, fine), signed(quant))
    return y if y.quant == quant else builder.convert(y, quant)


def _total(builder: ProgramBuilder, x: View) -> View:
    """The exact int32 sum along axis 1, less the zero points."""
    assert x.quant is not None
    if x.dtype != "int16":
        x = builder.convert(x, QuantParams("int16", x.quant.scale, 0))
        rows = min(x.shape[1], _BYTES_IN_INT16)
        x = shaping.emit_pad(builder, x, [(0, 0), (0, -x.shape[1] % rows), (0, 0)])
        blocks = x.reshape(-1, rows, x.shape[2])
        x = emit_reduction(builder, "sum", blocks, [1], x.quant).reshape(1, -1, x.shape[2])
    return emit_integer_sum(builder, builder.cast(x, "int32"), 1)
