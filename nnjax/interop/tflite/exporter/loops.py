"""Lowering a `Scan` to WHILE, so that a file's size does not depend on the number of steps.

The loop's variables are the step `t`, the input `x`, the outputs `ys` so far, and the state. With
lengths, `ahead` is the number of real steps from `t` on. Each step shifts its output into the
others by SLICE and CONCATENATION, since only recent releases of tflite-micro can update a slice.
"""

from collections.abc import Sequence

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.graph.backend import View
from nnjax.graph.loops import LoopPlan
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.lengths import emit_count, emit_less, emit_select
from nnjax.interop.tflite.exporter.operators import emit_binary
from nnjax.interop.tflite.exporter.shaping import emit_concatenation, emit_pad, emit_slice
from nnjax.targets.quant_params import QuantParams


def scan(builder: ProgramBuilder, loop: LoopPlan, x: View, *start: View) -> list[View]:
    """Emit the loop, and return its outputs at all steps and its last state."""
    batch, steps, *features = x.shape
    start = start or tuple(stored_zeros(builder, *state) for state in loop.states)
    (_, *y_shape), y_quant = loop.output
    if steps == 1 and loop.thresholds is None:
        y, *new = loop.step(builder, x.reshape(batch, *features), *start)
        return [y.reshape(batch, 1, *y_shape), *new]
    first, stride = (steps - 1, -1) if loop.reverse else (0, 1)
    variables = {"t": builder.constant("first_step", first, "int32")}
    variables["x"] = x.reshape(batch, steps, -1)
    if loop.thresholds is not None:
        variables["ahead"] = plus(builder, real_steps(builder, loop.thresholds, x), -first)
    if loop.gives_sequence:  # PAD makes the zeros, which as a constant would grow with the steps
        zeros = stored_zeros(builder, *loop.output).reshape(batch, 1, -1)
        variables["ys"] = emit_pad(builder, zeros, [(0, 0), (0, steps - 1), (0, 0)])
    given = [*variables.values(), *start]

    def by_name(views: Sequence[View]) -> tuple[dict[str, View], Sequence[View]]:
        return dict(zip(variables, views, strict=False)), views[len(variables) :]

    condition, (t, *_) = builder.subgraph(given)
    end = condition.constant("end", first + stride * steps, "int32")
    goes_on = emit_less(condition, *((end, t) if loop.reverse else (t, end)))

    body, inputs = builder.subgraph(given)
    own, old = by_name(inputs)
    y, *new = loop.step(body, _step_of(body, own["x"], own["t"]).reshape(batch, *features), *old)
    if "ahead" in own:
        is_real = emit_less(body, body.constant("zero", [[0]], "int32"), own["ahead"])
        y, zero = y.reshape(batch, -1), stored_zeros(body, (1, 1), y.quant)
        pairs = zip([y, *new], [zero, *old], strict=True)
        y, *new = (emit_select(body, is_real, *pair) for pair in pairs)
        own["ahead"] = plus(body, own["ahead"], -stride)
    if "ys" in own:
        own["ys"] = shifted_in(body, y.reshape(batch, 1, -1), own["ys"], loop.reverse)
    own["t"] = plus(body, own["t"], stride)

    parts = (condition, [goes_on]), (body, [*own.values(), *new])
    results, last = by_name(builder.emit_while(given, *parts))
    whole = batch, steps, *y_shape
    y = results["ys"].reshape(*whole) if "ys" in results else builder.new_tensor(whole, y_quant)
    return [y, *last]


def real_steps(builder: ProgramBuilder, thresholds: np.ndarray, x: View) -> View:
    """The number of real steps in each row of the batch, as (batch, 1)."""
    thresholds = np.broadcast_to(thresholds.reshape(thresholds.shape[:2]), x.shape[:2])
    if (np.diff(thresholds) < 0).any():
        raise NnjaxError("it gets padded steps before real ones. Keep the real steps first.")
    if builder.length and np.array_equal(thresholds, [np.arange(x.shape[1])]):
        return builder.length.reshape(1, 1)
    return emit_count(builder, thresholds, 1)


def plus(builder: ProgramBuilder, x: View, number: int) -> View:
    if number == 0:
        return x
    addend = builder.constant("addend", np.full((1,) * x.ndim, number), "int32")
    return emit_binary(builder, "ADD", x, addend)


def stored_zeros(builder: ProgramBuilder, shape: Sequence[int], quant: QuantParams | None) -> View:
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


def shifted_in(builder: ProgramBuilder, y: View, others: View, at_front: bool = False) -> View:
    """`others` with `y` at one end, and without the step at its other end."""
    if (steps := others.shape[1]) == 1:
        return y
    kept = emit_slice(builder, others, 1, *((0, steps - 1) if at_front else (1, steps)))
    return emit_concatenation(builder, [y, kept] if at_front else [kept, y], 1, y.quant)
