"""Lowering a `Scan` to WHILE, so that a file's size does not depend on the number of steps.

The loop's variables are a counter, the state, the outputs so far, and its invariants: the input
and the lengths. Each step shifts its output into the others by SLICE and CONCATENATION, since only
recent releases of tflite-micro can update a slice.
"""

from collections.abc import Sequence

import numpy as np

from nnjax.graph.backend import View
from nnjax.graph.loops import Loop
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.operators import emit_binary
from nnjax.interop.tflite.exporter.shaping import emit_concatenation, emit_pad, emit_slice
from nnjax.targets.quant_params import QuantParams


def scan(builder: ProgramBuilder, loop: Loop, x: View, *start: View) -> list[View]:
    """Emit the loop, and return its outputs at all steps and its last state."""
    batch, steps, *features = x.shape
    start = start or tuple(_zeros(builder, *state) for state in loop.states)
    y_shape, y_quant = loop.output
    x, lengths = x.reshape(batch, steps, -1), [] if loop.lengths is None else [loop.lengths]
    if steps == 1 and not lengths:
        y, *last = loop.step(builder, x.reshape(batch, *features), *start)
        return [y.reshape(batch, 1, *y_shape[1:]), *last]
    counter = builder.constant("first_step", (steps - 1) * loop.reverse, "int32")
    ys = []
    if loop.gives_sequence:  # PAD makes the zeros, which as a constant would grow with the steps
        zeros = _zeros(builder, y_shape, y_quant).reshape(batch, 1, -1)
        ys = [emit_pad(builder, zeros, [(0, 0), (0, steps - 1), (0, 0)])]
    variables = [counter, x, *lengths, *ys, *start]

    condition, (t, *_) = builder.subgraph(variables)
    end = condition.constant("end", -1 if loop.reverse else steps, "int32")
    goes_on = _less(condition, *((end, t) if loop.reverse else (t, end)))

    body, (t, x, *rest) = builder.subgraph(variables)
    lengths, ys = rest[: len(lengths)], rest[len(lengths) : len(lengths) + len(ys)]
    old = rest[len(lengths) + len(ys) :]
    y, *new = loop.step(body, _step_of(body, x, t).reshape(batch, *features), *old)
    y = y.reshape(batch, 1, -1)
    for length in lengths:
        is_real = _less(body, t, length)
        new = [_select(body, is_real, *pair) for pair in zip(new, old, strict=True)]
        y = _select(body, is_real, y, _zeros(body, y.shape, y.quant))
    ys = [_shifted_in(body, y, others, loop.reverse) for others in ys]
    stride = body.constant("stride", -1 if loop.reverse else 1, "int32")
    after = [emit_binary(body, "ADD", t, stride), x, *lengths, *ys, *new]

    results = builder.emit_while(variables, (condition, [goes_on]), (body, after))
    whole = (batch, steps, *y_shape[1:])
    y = results[-len(new) - 1].reshape(*whole) if ys else builder.new_tensor(whole, y_quant)
    return [y, *results[-len(new) :]]


def _zeros(builder: ProgramBuilder, shape: Sequence[int], quant: QuantParams | None) -> View:
    zero = np.array(quant.zero_point, quant.dtype) if quant else np.float32(0)
    return builder.embed(np.full(shape, zero), quant)


def _step_of(builder: ProgramBuilder, x: View, t: View) -> View:
    shape = x.shape[0], 1, x.shape[2]
    if not x.quant or builder.target.runs("gather", x.dtype):
        return builder.emit("GATHER", [x, t], shape, x.quant, axis=1)
    zero = builder.constant("zero", 0, "int32")
    begin = builder.emit("CONCATENATION", [zero, t, zero], (3,), dtype="int32", axis=0)
    size = builder.constant("size", shape, "int32")
    return builder.emit("SLICE", [x, begin, size], shape, x.quant)


def _shifted_in(builder: ProgramBuilder, y: View, others: View, at_front: bool) -> View:
    """`others` with `y` at one end, and without the step at its other end."""
    if (steps := others.shape[1]) == 1:
        return y
    kept = emit_slice(builder, others, 1, *((0, steps - 1) if at_front else (1, steps)))
    return emit_concatenation(builder, [y, kept] if at_front else [kept, y], 1, y.quant)


def _less(builder: ProgramBuilder, a: View, b: View) -> View:
    return builder.emit("LESS", [a, b], np.broadcast_shapes(a.shape, b.shape), dtype="bool")


def _select(builder: ProgramBuilder, is_real: View, new: View, old: View) -> View:
    is_real = is_real.reshape(-1, *[1] * (new.ndim - 1))
    return builder.emit("SELECT_V2", [is_real, new, old], new.shape, new.quant)
