"""Streaming rules for reductions. One over time gives its value for the sequence so far."""

import dataclasses
import math
from collections.abc import Sequence

from nnjax import nn
from nnjax.graph.builder import Shape
from nnjax.graph.ir import Op
from nnjax.graph.streaming.builder import Chunk, StepBuilder
from nnjax.graph.streaming.positionwise import mixes_time, positionwise
from nnjax.nn.layers.running import RunningTotal
from nnjax.nn.quantized.ranges import range_state
from nnjax.ops.integer.pooling import mean_fraction
from nnjax.targets.quant_params import QuantParams


def reduce(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    layer = op.layer if isinstance(op.layer, nn.Reduce) else nn.Reduce("mean", axes=1)
    axes = layer.reduced_axes(op.inputs[0])
    if x.time not in axes:
        gone = 0 if layer.keep_axes else sum(axis < x.time for axis in axes)
        return positionwise(step, op, x, axis=x.time - gone)
    x = step.as_read_by(op, x) if op.quantized else x.but(quant=None)
    if layer.operation in ("max", "min"):
        y = _running_extreme(step, layer.operation, x, axes)
    elif op.quantized:
        y = _spread_total(step, op, layer.operation, x, axes)
        if y.quant != x.quant or y.shape != op.inputs[0].shape:
            y = step.add(nn.Reshape(op.outputs[0].shape[1:]), [y], op.outputs[0].shape)
            op = _requantized(op, y)
    else:
        y = _running_total(step, step.overwritten(x, x.delay), axes)
        if layer.operation == "mean":
            y = step.add(nn.Divide(), [y, _running_count(step, x, axes)], y.shape)
    # The model's own op rounds the result, drops the axes, and gives the output its type.
    (y,) = step.run(op, [y], [op.outputs[0].shape])
    return [Chunk(y.tensor, quant=y.quant, summary=op.name)]


def arg_max(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    assert isinstance(op.layer, nn.ArgMax)
    if (axis := op.layer.axis % len(x.shape)) == x.time:
        raise mixes_time()
    return positionwise(step, op, x, axis=x.time - (axis < x.time))


def _running_extreme(step: StepBuilder, operation: str, x: Chunk, axes: Sequence[int]) -> Chunk:
    layer, worst = (nn.Maximum(), -math.inf) if operation == "max" else (nn.Minimum(), math.inf)
    each = _reduced(step, operation, step.overwritten(x, x.delay, worst), axes)
    # Until a real value has come, it is zero, as that of an empty sequence is.
    y = _accumulated(step, layer, each, worst)
    return step.overwritten(y.but(axis=x.time), x.delay // x.length)


def _running_total(step: StepBuilder, x: Chunk, axes: Sequence[int]) -> Chunk:
    return _accumulated(step, nn.Add(), _reduced(step, "sum", x, axes), 0)


def _running_count(step: StepBuilder, x: Chunk, axes: Sequence[int]) -> Chunk:
    """How many values a reduction has seen so far, but at least 1."""
    each = math.prod(x.shape[axis] for axis in axes) // x.length
    count = _running_total(step, step.switch(x, x.delay, 0, each), [x.time])
    if not x.delay:
        return count
    return step.add(nn.Maximum(), [count, step.constant(1, count.shape, count)], count.shape)


def _spread_total(
    step: StepBuilder, op: Op, operation: str, x: Chunk, axes: Sequence[int]
) -> Chunk:
    """Quantised values of the whole sequence's shape, with the mean or the sum of those so far.

    For a model that takes lengths, a mean is given as that model's own division leaves it.
    """
    assert x.quant is not None
    whole, axes, quant = op.inputs[0].shape, tuple(sorted(axes)), x.quant
    sizes = tuple(whole[axis] for axis in axes)
    is_masked = step.has_lengths and operation == "mean" and quant.dtype != "uint8"
    fraction = mean_fraction(quant.dtype, math.prod(sizes)) if is_masked else 0
    layer = RunningTotal(
        operation, axes, sizes, quant.dtype, float(quant.scale), int(quant.zero_point), fraction
    )
    real = step.switch(x.but(quant=QuantParams(quant.dtype, 1.0, 0)), x.delay, 0, 1)
    real = step.add(nn.Activation("none"), [real], real.shape)
    shapes = _without(x.shape, axes), (1,) * len(whole)
    state = [step.state(shape, None, dtype="int32") for shape in shapes]
    inputs = [each.tensor for each in (step.overwritten(x, x.delay), real, *state)]
    spread, *new = step.builder.add_several(
        layer, inputs, [shapes[0] if fraction else whole, *shapes]
    )
    for old, value in zip(state, new, strict=True):
        step.update(old, Chunk(value))
    return Chunk(spread, quant=layer.output_quant)


def _requantized(op: Op, mean: Chunk) -> Op:
    """The op that ends a mean under a mask, by requantising its int16 result."""
    assert op.quantized is not None
    assert mean.quant is not None
    wrapper = dataclasses.replace(op.quantized, source_dtypes=("int16",), takes_codes=False)
    state = dict.fromkeys(["input_0", "result"], op.state["result"])
    state["source_0"] = range_state(mean.quant)
    return op.but(layer=nn.Activation("none"), quantized=wrapper, state=state)


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _reduced(step: StepBuilder, operation: str, x: Chunk, axes: Sequence[int]) -> Chunk:
    shape = _without(x.shape, axes)
    layer = nn.Reduce(operation, axes=tuple(axes), keep_axes=True)
    return x if shape == x.shape else step.add(layer, [x], shape)


def _accumulated(step: StepBuilder, layer: nn.Layer, x: Chunk, initial: float) -> Chunk:
    before = step.state(x.shape, x.quant, initial)
    y = step.add(layer, [x, before], x.shape)
    step.update(before, y)
    return y
