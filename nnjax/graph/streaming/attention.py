"""The streaming rules of attention and of positional encoding."""

import dataclasses

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.ir import Op
from nnjax.graph.streaming import positionwise
from nnjax.graph.streaming.builder import Chunk, StepBuilder, looks_ahead
from nnjax.nn.layers.attention import with_defaults
from nnjax.nn.layers.streamed import CachedAttention, Counter, Sinusoids
from nnjax.nn.quantized.ranges import range_state
from nnjax.ops.integer import positions
from nnjax.targets.quant_params import QuantParams


def attention(step: StepBuilder, op: Op, *inputs: Chunk) -> list[Chunk]:
    """Keep the keys and values of the window as state, and a flag for each that is real."""
    layer = op.layer
    assert isinstance(layer, nn.Attention)
    query, key, value = with_defaults(inputs)
    if len(inputs) > 3 or layer.output != "values":
        raise NnjaxError(
            "it cannot stream, because its score bias or its attention weights have an entry for "
            "each pair of steps. Leave those out."
        )
    if query.axis == 1 and not (key.axis or value.axis or layer.causal):
        return step.run(op, inputs, [query.shape[:2] + value.shape[2:]])
    if not layer.causal or {x.axis for x in inputs} != {1}:
        raise looks_ahead("each query sees all keys", "Set causal, and give it a window")
    if layer.window is None:
        raise NnjaxError(
            "it cannot stream, because it would have to keep every earlier key. Give it a window: "
            "the number of steps that each query sees."
        )
    inputs = positionwise.aligned(step, op, inputs)
    inputs = tuple(step.as_read_by(op, x, i) for i, x in enumerate(inputs))
    query, past = inputs[0], layer.window - 1
    cached = [step.with_history(x, past) for x in inputs[1:] or inputs]
    unit = QuantParams(op.quantized.dtype, 2.0, 0) if op.quantized else None
    flags = step.with_history(step.switch(query.but(quant=unit), query.delay, 0, 2), past)
    settings = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
    shape = (*query.shape[:2], value.shape[2])
    given = [query, cached[0], cached[-1], flags]
    return step.run(_with_four_inputs(op, unit), given, [shape], CachedAttention(**settings))


def positional_encoding(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    """Count the steps in the state, and add the encodings of the positions from there."""
    if x.time == len(x.shape) - 1:
        raise NnjaxError("it cannot stream, because time is the axis of its features. Permute it.")
    if x.time < len(x.shape) - 2:  # the positions are along another axis
        return step.run(op, [x], [x.shape])
    count = step.state((1, 1), None, -x.delay % positions.PERIOD, "int32")
    step.update(count, step.add(Counter(x.length), [count], count.shape))
    layer, wrapper, state = Sinusoids(*x.shape[-2:]), None, {}
    if op.quantized:
        wrapper = nn.Quantized(
            layer, dtype=op.quantized.dtype, target=op.quantized.target, ranges="fixed"
        )
        state = {"result": range_state(positions.QUANTS[wrapper.dtype])}
        op = op.but(state=op.state | {"input_1": state["result"]})
    shape, name = (1, *x.shape[-2:]), f"{step.layer}.sinusoids".replace("/", ".")
    added = Chunk(
        step.builder.add(
            layer, [count.tensor], {}, state, name=name, shape=shape, quantized=wrapper
        )
    )
    if (extra := len(x.shape) - 3) > 0:
        shape = (1,) * extra + shape
        added = step.add(nn.Reshape(shape[1:]), [added], shape)
    return step.run(op, [x, added], [x.shape], nn.Add())


def _with_four_inputs(op: Op, flags: QuantParams | None) -> Op:
    """A quantised op with scales for query, key, value and flags, however many inputs it had."""
    if op.quantized is None or flags is None:
        return op
    state, given = dict(op.state), with_defaults(range(len(op.inputs)))
    for position, source in enumerate(given):
        for tensor in ("input", "source"):
            if f"{tensor}_{source}" in state:
                state[f"{tensor}_{position}"] = state[f"{tensor}_{source}"]
    dtypes = tuple(dict(enumerate(op.quantized.source_dtypes)).get(i) for i in given)
    wrapper = dataclasses.replace(op.quantized, source_dtypes=dtypes if any(dtypes) else ())
    return op.but(state=state | {"input_3": range_state(flags)}, quantized=wrapper)
