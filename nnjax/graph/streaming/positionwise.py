"""Streaming rules for the layers that treat each position in time alone, or only move time."""

import math
from collections.abc import Sequence
from typing import Any

from nnjax import nn
from nnjax.errors import NnjaxError, any_batch
from nnjax.graph.ir import Op
from nnjax.graph.streaming.builder import Chunk, StepBuilder, looks_ahead, resized
from nnjax.ops.activations import ROW_ACTIVATIONS
from nnjax.ops.windows import per_axis

_ELEMENTWISE = (
    *(nn.Activation, nn.Power, nn.Cast, nn.Dropout, nn.StopGradient, nn.Embedding),
    *(nn.Add, nn.Subtract, nn.Multiply, nn.Divide, nn.Maximum, nn.Minimum),
)


def positionwise(step: StepBuilder, op: Op, *inputs: Chunk, axis: int | None = None) -> list[Chunk]:
    """Run an op on the chunks as they are. `axis` is its outputs' time axis, if that moves."""
    inputs = aligned(step, op, inputs)
    x = next(x for x in inputs if x.axis)
    axes = [axis or min(x.time, y.ndim - 1) for y in op.outputs]
    shapes = [resized(y.shape, at, x.length) for y, at in zip(op.outputs, axes, strict=True)]
    outputs = zip(step.run(op, inputs, shapes), axes, strict=True)
    return [y.but(axis=at, delay=x.delay) for y, at in outputs]


def aligned(step: StepBuilder, op: Op, inputs: Sequence[Chunk]) -> tuple[Chunk, ...]:
    """The inputs of an op that joins branches, with the earlier ones delayed to meet the latest."""
    streams = [x for x in inputs if x.axis]
    time, delay = streams[0].time, max(x.delay for x in streams)
    if len({(x.axis, x.length) for x in streams}) > 1:
        raise NnjaxError(
            "it cannot stream, because its inputs advance along different axes or at different "
            "rates. Give its branches the same strides."
        )
    for x, whole in zip(inputs, op.inputs, strict=False):
        is_per_step = not x.axis and whole.ndim == len(streams[0].shape) and whole.shape[time] > 1
        if is_per_step and not isinstance(op.layer, nn.MatMul):
            raise NnjaxError(
                f"it cannot stream, because its input of shape {any_batch(whole.shape)} has a "
                "value for each step of a sequence of one length. Make that an input of the model."
            )
    return tuple(
        step.delayed(step.as_read_by(op, x, i), delay - x.delay)
        if x.axis and x.delay < delay
        else x
        for i, x in enumerate(inputs)
    )


def by_default(step: StepBuilder, op: Op, *inputs: Chunk) -> list[Chunk]:
    """The rule of a layer that has none of its own: it streams if it leaves time alone."""
    x = next(x for x in inputs if x.axis)
    if (mixed := _mixed_axes(op, op.step_inputs[0].ndim)) is None:
        raise NnjaxError(
            "it cannot stream, because nothing says how it uses time. If "
            "it treats each step alone, wrap it in TimeDistributed. Otherwise give it an `expand` "
            "method that builds it from other layers."
        )
    if axis_within(op, x.time) in mixed:
        raise mixes_time()
    return positionwise(step, op, *inputs)


def axis_within(op: Op, axis: int) -> int | None:
    """An axis as the op's layer sees it, or None if a TimeDistributed takes it away."""
    for mapped in op.time_axes:
        if mapped == axis:
            return None
        axis -= mapped < axis
    return axis


def permute(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    assert isinstance(op.layer, nn.Permute)
    return positionwise(step, op, x, axis=op.layer.order.index(x.time) + 1)


def reshape(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    """A reshape regroups the steps. If it flattens time, it sees a sliding window."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    outer, size = math.prod(before[: x.time]), math.prod(before[x.time + 1 :])
    axes = [axis for axis in range(1, len(after)) if math.prod(after[:axis]) == outer]
    sizes = (1, *getattr(op.layer, "shape", after[1:]))  # a size of -1 follows time
    axis = next((axis for axis in axes if sizes[axis] != 1), axes[0] if axes else 0)
    is_flattened = axis == len(after) - 1 and size > 1
    if not axis or is_flattened or getattr(op.layer, "order", None) == "chw":
        return step.run(op, [step.latest(step.quantized_early(op, x), before[x.time])], [after])
    new_size = math.prod(after[axis + 1 :])
    group = new_size // math.gcd(size, new_size)
    step.require_multiple(x, group)
    if x.delay % group:
        x = step.delayed(step.quantized_early(op, x), -x.delay % group)
    shape = resized(after, axis, x.length * size // new_size)
    (y,) = step.run(op, [x], [shape], nn.Reshape(shape[1:]))
    return [y.but(axis=axis, delay=x.delay * size // new_size)]


def mixes_time() -> NnjaxError:
    return looks_ahead(
        "it combines all steps, and time is axis 1 of the model's input",
        "Apply it to the features of each step, or reduce time before it",
    )


def _mixed_axes(op: Op, rank: int) -> set[int] | None:
    """The axes along which a layer mixes values or has weights. None if that is unknown."""
    layer: Any = op.layer
    last = {rank - 1} if getattr(layer, "activation", None) in ROW_ACTIVATIONS else set()
    if not type(layer).apply.__module__.startswith("nnjax."):
        return None
    match layer:
        case nn.BatchNorm() | nn.Concatenate() | nn.Split() | nn.Slice():
            return last | {layer.axis % rank}
        case nn.LayerNorm() | nn.PReLU():
            is_fixed = not getattr(layer, "trainable", True) or layer.axes is None
            return last | {axis % rank for axis in per_axis(() if is_fixed else layer.axes, 1)}
        case nn.MatMul():
            return {rank - 1, rank - 2}
        case _ if isinstance(layer, _ELEMENTWISE):
            return last
    return {rank - 1} if op.traits.acts_on_last_axis else None
