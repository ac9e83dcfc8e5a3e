"""`streaming`: walking a model's ops, and rewriting each by the rule for its type of layer."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from nnjax import host, nn
from nnjax.errors import NnjaxError, any_batch, located, require_integer
from nnjax.graph.expand import expand
from nnjax.graph.ir import FlatGraph, Op, Tensor, flatten
from nnjax.graph.loops import with_whole_loops
from nnjax.graph.streaming import attention, positionwise, recurrent, reductions, windows
from nnjax.graph.streaming.builder import Chunk, HopTooShortError, StepBuilder, looks_ahead, resized
from nnjax.nn.interface import (
    Interface,
    distinct,
    given_input_names,
    given_output_names,
    leaf_names,
)
from nnjax.nn.layer import Layer
from nnjax.nn.layers.augmentation import Augmentation
from nnjax.nn.layers.masking import Lengths, Mask, Unmask
from nnjax.nn.model import Model, require_model
from nnjax.nn.scan import Scan, StepInputs
from nnjax.nn.task import Task
from nnjax.nn.traversal import propagate, require_plain_containers, unwrap_time
from nnjax.patterns import KeyPath

# A rule takes the builder, an op and a chunk of each input, and gives a chunk of each output. It
# is called only if an input has a time axis, and no TimeDistributed is around the layer.
_RULES: Mapping[type[Layer], Callable[..., list[Chunk]]] = {
    **dict.fromkeys([nn.Conv, nn.DepthwiseConv, nn.MaxPool, nn.AveragePool], windows.sliding),
    nn.LogMel: windows.sliding,
    nn.ConvTranspose: windows.transposed,
    **dict.fromkeys([nn.Upsample, nn.Resize, nn.DepthToSpace], windows.stretching),
    nn.Pad: windows.pad,
    nn.Slice: windows.slice_,
    **dict.fromkeys([nn.Reshape, nn.Flatten], positionwise.reshape),
    nn.Permute: positionwise.permute,
    **dict.fromkeys([nn.Reduce, nn.MeanOverTime], reductions.reduce),
    nn.ArgMax: reductions.arg_max,
    **dict.fromkeys([nn.RNN, nn.GRU, nn.LSTM], recurrent.recurrent),
    Scan: recurrent.scan,
    nn.Attention: attention.attention,
    nn.PositionalEncoding: attention.positional_encoding,
    **dict.fromkeys([Mask, Unmask], lambda step, op, x, *_: [x]),  # a stream has no padding
}


def streaming(model: Model, *, hop: int | None = None) -> tuple[Model, tuple[jax.Array, ...]]:
    """Turn a causal model into one that takes a step at a time, and give its initial state.

    The step takes `hop` positions along axis 1 of each sequence, and then the state. It gives the
    model's outputs for those positions, and then the next state. An output without a time axis,
    such as a mean over time, is its value for the sequence so far. Quantise the model first: its
    state is then integers, and the steps give its outputs bit for bit.

    Args:
        model: The model. A layer that looks ahead in time is refused. A step, such as one that
            was saved and loaded, is returned with its initial state.
        hop: The positions in each step. The default is the fewest that the model's strides allow,
            and any other must be a multiple of that. It is `step.example.arrays[0].shape[1]`.

    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(2, 8, 3))
    >>> model = Model.create(nn.Sequential(nn.Conv(4, 3, padding="causal"), nn.GRU(5)), x)
    >>> step, state = streaming(model)
    >>> for t in range(8):
    ...     y, *state = step(x[:, t : t + 1], *state)
    >>> np.allclose(y, model(x), atol=1e-5)
    True
    """
    require_model(model)
    require_integer("hop", 1 if hop is None else hop)
    if model.task.delays:
        if hop not in (None, own := model.example.arrays[0].shape[1]):
            raise NnjaxError(f"the model streams already, with a hop of {own}. Leave hop out.")
        return dataclasses.replace(
            model, task=dataclasses.replace(model.task, variables=())
        ), initial_state(model)
    if (first := model.example.arrays[0]).ndim < 2:
        raise NnjaxError(
            f"the model's input has shape {any_batch(first.shape)}, but streaming needs "
            "(batch, time, ...)."
        )
    require_plain_containers(model.network)
    model, least = expand(model, _has_no_rule), 1
    graph = flatten(model)
    if any(type(op.layer) is Lengths for op in graph):
        raise NnjaxError(
            "the model cannot stream, because its file computes with the whole sequence's length. "
            "Stream the model that the file was exported from."
        )
    ops = list(_whole_ops(model, graph))
    while True:
        try:
            step = _build(model, graph, ops, least)
            break
        except HopTooShortError as error:
            least *= error.factor
    if hop and hop % least:
        raise NnjaxError(f"a hop of {hop} does not fit the strides. Give a multiple of {least}.")
    step = step if hop in (None, least) else _build(model, graph, ops, hop)
    return step, initial_state(step)


def _has_no_rule(op: Op) -> bool:
    """Whether an op streams only as the layers that it expands to."""
    return not op.traits.is_built_in or type(op.layer) is nn.MultiHeadAttention


def initial_state(step: Model) -> tuple[jax.Array, ...]:
    """The state with which a streaming model starts a sequence, for a batch of any size."""
    if len(step.task.initial_state) >= len(step.example.arrays):
        raise NnjaxError("the model's task lists more state than it has inputs. Export it again.")
    arrays = step.example.arrays[len(step.example.arrays) - len(step.task.initial_state) :]
    pairs = zip(arrays, step.task.initial_state, strict=True)
    return tuple(host.full(x.shape, fill, x.dtype) for x, fill in pairs)


def state_ops(model: Model, graph: FlatGraph) -> set[KeyPath]:
    """The paths of the ops through which a streaming model's state enters and leaves."""
    count = len(model.task.initial_state)
    inputs, outputs = graph.inputs[::-1][:count], graph.outputs[::-1][:count]
    readers = {op.path for op in graph if any(graph.origin(x) in inputs for x in op.inputs)}
    return readers | {y.source for y in map(graph.origin, outputs) if y.source}


def _build(model: Model, graph: FlatGraph, ops: list[Op], hop: int) -> Model:
    step, length = StepBuilder(graph, bool(model.task.lengths)), graph.inputs[0].shape[1]
    chunks: dict[Tensor, Chunk] = {}
    for name, x in zip(_input_names(model), graph.inputs, strict=True):
        is_sequence = x.shape[1:2] == (length,)
        shape = resized(x.shape, 1, hop) if is_sequence else x.shape
        chunks[x] = Chunk(step.builder.add_input(name, shape, x.dtype), 1 if is_sequence else None)
    for op in ops:
        step.layer, inputs = op.name, [chunks[x] for x in op.inputs]
        try:
            with located(op.name):
                chunks.update(zip(op.outputs, _rewrite(step, op, inputs), strict=True))
        except windows.OverhangError:
            raise windows.OverhangError(inputs[0].overhang) from None
    outputs = [chunks[y] for y in graph.outputs]
    for y in outputs:
        windows.require_no_overhang(y)
    return _finish(model, step, outputs)


def _rewrite(step: StepBuilder, op: Op, inputs: list[Chunk]) -> list[Chunk]:
    if isinstance(op.layer, Augmentation) and op.traits.is_identity:
        return inputs
    stream = next((x for x in inputs if x.axis), None)
    summary = next((x.summary for x in inputs if x.summary), None)
    is_distributed = stream and positionwise.axis_within(op, stream.time) is None
    if op.traits.is_constant and not is_distributed:
        return [Chunk(y.tensor) for y in step.run(op, inputs, [op.outputs[0].shape])]
    if stream is None:
        outputs = step.run(op, inputs, [y.shape for y in op.outputs])
        return [y.but(summary=summary) for y in outputs]
    if summary:
        raise looks_ahead(
            f"each step would need the output of {summary}, which covers the whole sequence",
            "Use a causal convolution, a causal pool or a recurrent layer there",
        )
    rule = None if op.time_axes else _RULES.get(type(op.layer))
    if rule is not windows.slice_:
        for x in inputs:
            windows.require_no_overhang(x, before=rule is not windows.sliding)
    if is_distributed:
        return positionwise.positionwise(step, op, *inputs)
    return (rule or positionwise.by_default)(step, op, *inputs)


def _finish(model: Model, step: StepBuilder, outputs: list[Chunk]) -> Model:
    ends = [*(y.tensor for y in outputs), *(step.updates[x] for x in step.initial)]
    if len(ends) == 1:  # so that it still gives a tuple
        ends = [step.builder.add(nn.Split(1), ends, name="outputs", shape=ends[0].shape)]
    step.builder.remove_unused(ends)
    kept = ["columns", "classes", "categories", "fills", "anomaly_threshold", "anomaly_scales"]
    kept += ["window", "horizon"] if model.task.horizon or model.task.anomaly_threshold else []
    task = Task(
        **{name: getattr(model.task, name) for name in kept},
        initial_state=tuple(map(float, step.initial.values())),
        delays=tuple(y.delay for y in outputs),
    )
    names = leaf_names((0,) * len(outputs), given_output_names(model.network), "output")
    names += tuple(f"next_state_{i}" for i in range(len(step.initial)))
    interface = Interface(tuple(step.builder.inputs), distinct(names))
    fields = {"task": task, "export_target": model.export_target, "interface": interface}
    return step.builder.model(ends, **fields)


def _input_names(model: Model) -> tuple[str, ...]:
    if model.interface and len(model.interface.inputs) == len(model.example.arrays):
        return distinct(
            [re.sub(r"\W", "_", key) or "input" for key in model.interface.input_keys()]
        )
    return leaf_names(model.example.symbols(), given_input_names(model.network), "input")


def _whole_ops(model: Model, graph: FlatGraph) -> Iterator[Op]:
    """The ops, with each `Scan` as one, and each `Constant` with the input that it is like."""
    inputs: dict[KeyPath, tuple[Tensor, ...]] = {}

    def visit(place: Any, layer: Layer, given: Any, _: Any) -> Any:
        inputs[place.path], outputs = tuple(jax.tree.leaves(given)), graph.ops[place.path].outputs
        return outputs if len(outputs) > 1 or type(unwrap_time(layer)) is nn.Split else outputs[0]

    if any(op.traits.is_constant for op in graph):
        propagate(model.network, model.example.structure.unflatten(graph.inputs), visit)
    for op in with_whole_loops(graph):
        if isinstance(op.layer, StepInputs):
            arrays = {"params": {"step": op.params}, "state": {"step": op.state}}
            yield op.but(path=op.path[:-1], owner=op.owner[:-1], layer=op.layer.scan, **arrays)
        else:
            yield op.but(inputs=inputs.get(op.path, op.inputs))
