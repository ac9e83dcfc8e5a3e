"""Lowering the layers in which an imported file handles its padding."""

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.graph.backend import View, dequantized
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.lengths import emit_count, emit_integers, emit_less, emit_select


def lengths(builder: ProgramBuilder, op: Op) -> View:
    mask = op.masks[0] if op.masks else None
    if builder.length is None or mask is None or mask.leading is None:
        raise NnjaxError("it needs a length. Set `lengths` in the model's task again.")
    steps = mask.leading.min(tuple(range(2, mask.leading.ndim)))
    is_as_given = np.array_equal(steps[0], np.arange(builder.most_steps))
    return builder.length.reshape(1, 1) if is_as_given else emit_count(builder, steps, 1)


def first_input(builder: ProgramBuilder, op: Op, x: View, *_: View) -> View:
    """Lower a layer that changes only the mask."""
    return x


def less(builder: ProgramBuilder, op: Op, *inputs: View) -> View:
    def is_whole(x: View) -> bool:
        if x.data is None or x.quant:
            return x.dtype == "int32"
        return bool(((x.data % 1 == 0) & (abs(x.data) < 2**31)).all())

    if not all(map(is_whole, inputs)):
        return emit_less(builder, *(dequantized(builder, x) for x in inputs))
    operands = (
        x if x.data is None else emit_integers(builder, x.data.astype("i4")) for x in inputs
    )
    return emit_less(builder, *operands)


def where(builder: ProgramBuilder, op: Op, condition: View, a: View, b: View) -> View:
    if condition.dtype != "bool":
        size = builder.unary("ABS", dequantized(builder, condition))
        condition = emit_less(builder, builder.embed(np.zeros((1,) * size.ndim, "f4")), size)
    if not a.quant and not b.quant and b.data is not None:
        b = builder.embed(b.data.astype(a.dtype))
    if (a.quant, a.dtype) != (b.quant, b.dtype) or a.stays_quantized or b.stays_quantized:
        a, b = dequantized(builder, a), dequantized(builder, b)
    y = emit_select(builder, condition, a, b)
    if b.data is not None and b.dtype == "float32" and abs(b.data).max() == np.finfo("f4").max:
        builder.unbounded.add(y.tensor)
    return y
