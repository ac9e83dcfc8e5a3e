"""Streaming rules for recurrent layers, whose state is that of the layer itself."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from nnjax import nn
from nnjax.graph.ir import Op
from nnjax.graph.streaming.builder import Chunk, StepBuilder, looks_ahead, resized
from nnjax.graph.streaming.positionwise import mixes_time
from nnjax.targets.quant_params import QuantParams

# From a chunk and the state to the layer's outputs: all steps or the last, and then the state.
Advance = Callable[[Chunk, Sequence[Chunk]], list[Chunk]]


def recurrent(step: StepBuilder, op: Op, x: Chunk, *start: Chunk) -> list[Chunk]:
    """RNN, GRU and LSTM in floats."""
    layer: Any = op.layer
    if layer.bidirectional:
        raise _runs_backwards()
    count, own = 1 + isinstance(layer, nn.LSTM), dataclasses.replace(layer, return_state=True)
    shapes = [(1, layer.units)] * count

    def advance(x: Chunk, state: Sequence[Chunk]) -> list[Chunk]:
        first = (1, x.length, layer.units) if layer.return_sequences else shapes[0]
        y, *last = step.run(op, [x, *state], [first, *shapes], own)
        return [y if layer.return_sequences else y.but(axis=None), *last]

    return _continued(step, advance, x, start, shapes, [None] * count)[: len(op.outputs)]


def scan(step: StepBuilder, op: Op, x: Chunk, *start: Chunk) -> list[Chunk]:
    """A `Scan`, which is what a quantised or an imported recurrent layer is."""
    layer: Any = op.layer
    if layer.reverse:
        raise _runs_backwards()
    y, *last = op.outputs
    shapes = [part.shape for part in last]

    def advance(x: Chunk, state: Sequence[Chunk]) -> list[Chunk]:
        return step.run(op, [x, *state], [resized(y.shape, 1, x.length), *shapes])

    return _continued(step, advance, x, start, shapes, [part.quant for part in last])


def _continued(
    step: StepBuilder,
    advance: Advance,
    x: Chunk,
    start: Sequence[Chunk],
    shapes: Sequence[tuple[int, ...]],
    quants: Sequence[QuantParams | None],
) -> list[Chunk]:
    """Run a recurrence from the state of the step before. It starts once the warm-up is over."""
    if x.axis != 1 or any(part.axis for part in start):
        raise mixes_time()
    stored = [step.state(shape, quant) for shape, quant in zip(shapes, quants, strict=True)]
    steps, offset = divmod(x.delay, x.length)
    early, state = None, stored
    if offset:
        early, *state = advance(step.cut(x, 0, offset), state)
    if x.delay or start:
        given: Sequence[Chunk | None] = start or [None] * len(state)
        state = [_restarted(step, *pair, steps + 1) for pair in zip(state, given, strict=True)]
    y, *last = advance(step.cut(x, offset, x.length), state)
    for old, new in zip(stored, last, strict=True):
        step.update(old, new)
    if early and y.axis:
        y = step.joined(early, y)
    last = [Chunk(part.tensor, quant=part.quant, summary=step.layer) for part in (y, *last)]
    return [y if y.axis else last[0], *last[1:]]


def _restarted(step: StepBuilder, state: Chunk, start: Chunk | None, steps: int) -> Chunk:
    """A state that is `start`, or else zeros, in the first steps."""

    def as_stream(x: Chunk) -> Chunk:
        shape = (1, 1, *x.shape[1:])
        return step.add(nn.Reshape(shape[1:]), [x], shape).but(axis=1)

    if start is None:
        y = step.overwritten(as_stream(state), steps)
    else:
        y = step.spliced(as_stream(start), as_stream(state), steps)
    return step.add(nn.Reshape(state.shape[1:]), [y], state.shape)


def _runs_backwards() -> Exception:
    return looks_ahead(
        "it runs backwards in time", "Set bidirectional = false, and train the model again"
    )
