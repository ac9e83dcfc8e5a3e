"""Generating C from start to end: lower the model, schedule it, plan its memory, write the text."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax.compress.lora import merge_lora
from nnjax.errors import NnjaxError
from nnjax.graph.streaming.model import streaming
from nnjax.interop.c import memory
from nnjax.interop.c.header import to_header
from nnjax.interop.c.ir import (
    LEARNING_ERRORS,
    Buffer,
    Code,
    ConstantArray,
    Function,
    Step,
    buffers_in,
    walk,
)
from nnjax.interop.c.learning.functions import LearningSteps, describe_learning
from nnjax.interop.c.learning.optimizers import OptimizerLike
from nnjax.interop.c.learning.plan import Learning
from nnjax.interop.c.lowering import program_of, to_program
from nnjax.interop.c.moves import plan_with_moves
from nnjax.interop.c.operators.shaping import copy
from nnjax.interop.c.schedule import schedule
from nnjax.interop.c.source import LayerCost, to_source
from nnjax.interop.tflite.exporter.c_text import CNames, identifier
from nnjax.interop.tflite.exporter.files import with_io
from nnjax.interop.tflite.exporter.streaming import require_matching_state
from nnjax.interop.tflite.schema import Program, TfliteTensor
from nnjax.nn.model import Model, require_model
from nnjax.nn.traversal import require_named_activations
from nnjax.targets.quant_params import QuantParams
from nnjax.train.options import Trainable

# The system headers that a generated file includes, itself or through others.
_SYSTEM_HEADERS = (
    *("stddef", "stdint", "string", "strings", "math", "float", "limits", "features", "alloca"),
    *("endian", "newlib", "picolibc", "arm_acle", "arm_mve", "stdc-predef"),
)


class CPort(NamedTuple):
    """An input or output of `NAME_run`. Its type in C is `NAME_name_t`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    quant: QuantParams | None


@dataclasses.dataclass(frozen=True)
class CModel:
    """A model as C.

    Attributes:
        name: The prefix of its public names.
        header_name: The name under which the source includes the header.
        model: The model whose outputs it gives, for the target tflm. If it streams, its last
            inputs and outputs are the state, which the C keeps in its arena.
        program: Its operators.
        inputs: In the order of the arguments. Any length follows them, and then the `outputs`.
        is_streaming: Whether it keeps state between calls, and so has `NAME_reset`.
        learning: How it learns, if it does. `model` is then where it starts, and `program` holds
            only the frozen layers in front.
    """

    name: str
    source: str
    header: str
    header_name: str
    model: Model
    program: Program
    inputs: tuple[CPort, ...]
    outputs: tuple[CPort, ...]
    takes_length: bool
    is_streaming: bool
    arena: memory.Arena
    layers: tuple[LayerCost, ...]
    learning: Learning | None = None

    @property
    def needs_reset(self) -> bool:
        return self.is_streaming or self.learning is not None

    @property
    def arena_bytes(self) -> int:
        return self.arena.size


def to_c(
    model: Model,
    name: str,
    *,
    io: str | None = None,
    learn: Trainable | None = None,
    optimizer: OptimizerLike = None,
    loss: Any = None,
) -> CModel:
    """Generate the files `name.c` and `name.h`. Their identifiers are made from `name`.

    The options are those of `nnjax.export`.
    """
    require_model(model)
    if name.lower() in _SYSTEM_HEADERS:
        raise NnjaxError(f"its header would hide the C library's {name}.h. Choose another name.")
    model = with_io(merge_lora(model), io)
    require_named_activations(model.network)
    learning = None if learn is None else Learning.of(model, learn, optimizer, loss)
    if learning:
        model, state = learning.model, list[np.ndarray]()
        program = program_of(*learning.front, dequantizes=False)
    else:
        model, state = _step_and_state(model)
        program = to_program(model)
        require_matching_state(model, program)

    takes_length = bool(model.task.lengths)
    starts = [program.tensors[index] for index in program.inputs]
    ends = [program.tensors[index] for index in program.outputs]
    if learning:
        ends = [TfliteTensor("output", y.shape, "float32") for y in learning.rest.graph.outputs]
    starts, ends = starts[: len(starts) - len(state) - takes_length], ends[: len(ends) - len(state)]
    inputs, outputs = _ports("input", starts), _ports("output", ends)
    given = [
        Buffer.new(x.name, x.dtype, t.size, "input") for x, t in zip(inputs, starts, strict=True)
    ]
    results = [
        Buffer.new(y.name, y.dtype, t.size, "argument") for y, t in zip(outputs, ends, strict=True)
    ]
    kept = [
        Buffer.new("state", tensor.type, tensor.size, "state")
        for tensor in (
            program.tensors[index] for index in program.inputs[len(starts) :][: len(state)]
        )
    ]
    length = [Buffer.new("&length", "int32", 1, "argument")] * takes_length
    if learning:
        functions = _learning_functions(learning, program, given, length, results)
    else:
        steps, _ = schedule(program, [*given, *kept, *length], [*results, *kept])
        functions = [_run(steps, given, takes_length, results, bool(kept))]
    if model.task.delays or state:
        functions.append(_reset(kept, state))

    prefix, (functions, arena) = identifier(name), plan_with_moves(functions)
    extra = (describe_learning(CNames(prefix), learning), LEARNING_ERRORS) if learning else ()
    header = to_header(prefix, model, starts, ends, functions, arena, *extra)
    # C does not define what other characters mean in an #include, so such a header is repeated.
    include = (
        f'#include "{name}.h"' if re.fullmatch(r"[\w .+()-]+", name, re.ASCII) else header.strip()
    )
    source = to_source(prefix, functions, arena, given, header, include, _results(program))
    return CModel(
        name=prefix,
        source=source.text,
        header=header,
        header_name=f"{name}.h",
        model=model,
        program=program,
        inputs=inputs,
        outputs=outputs,
        takes_length=takes_length,
        is_streaming=bool(model.task.delays or state),
        arena=arena,
        layers=source.layers,
        learning=learning,
    )


def _step_and_state(model: Model) -> tuple[Model, list[np.ndarray]]:
    """The model whose last inputs and outputs are any state, and the state's initial values."""
    if not (model.task.variables or model.task.delays):
        return model, []
    step, state = streaming(model)
    return step, list(map(np.asarray, state))


def _results(program: Program) -> dict[str, str]:
    """The type and shape of the last tensor that each layer computes."""
    return {
        op.options["layer"]: f"{y.type} {y.shape}"
        for graph in program.graphs
        for op in graph.operators
        for y in [graph.tensors[op.outputs[-1]]]
        if op.name != "RESHAPE"
    }


def _ports(kind: str, tensors: Sequence[TfliteTensor]) -> tuple[CPort, ...]:
    def quant(tensor: TfliteTensor) -> QuantParams | None:
        if tensor.scales is None or tensor.zero_points is None:
            return None
        return QuantParams(tensor.type, float(tensor.scales[0]), int(tensor.zero_points[0]))

    return tuple(
        CPort(kind + f"_{i}" * (len(tensors) > 1), tensor.shape, tensor.type, quant(tensor))
        for i, tensor in enumerate(tensors)
    )


def _run(
    steps: Sequence[Step],
    inputs: Sequence[Buffer],
    takes_length: bool,
    outputs: Sequence[Buffer],
    has_state: bool = False,
) -> Function:
    parameters = [f"$_{y.memory.name}_t *{y.memory.name}" for y in outputs]
    summary = "Runs the model on the next hop of a stream. An error leaves the state as it was."
    summary = summary if has_state else "Runs the model on one example."
    comment = f"{summary} An output must not overlap an input or the arena."
    return _taking_inputs(Function("run", parameters, steps, comment), inputs, takes_length)


def _learning_functions(
    learning: Learning,
    program: Program,
    inputs: Sequence[Buffer],
    length: Sequence[Buffer],
    outputs: Sequence[Buffer],
) -> list[Function]:
    steps = LearningSteps(learning, program, inputs, next(iter(length), None))
    parameters = [label.parameter for label in learning.labels]
    comment = "Takes one step of learning on one example. From then on, run uses the new weights."
    learn = Function("learn", parameters, steps.learn(), comment)
    return [
        _run(steps.run(outputs), inputs, bool(length), outputs),
        _taking_inputs(learn, inputs, bool(length)),
        *steps.others(),
    ]


def _taking_inputs(function: Function, inputs: Sequence[Buffer], takes_length: bool) -> Function:
    """The function with the model's inputs and any length before its own parameters."""
    used = {buffer.memory for step, _ in walk(function.steps) for buffer in buffers_in(step)}
    checks: list[Step] = [Code("(void){};", [x]) for x in inputs if x.memory not in used]
    if takes_length:
        checks.append(Code("if (length < 0 || length > $_MAX_LENGTH) return $_BAD_LENGTH;"))
    parameters = [
        *(f"const $_{x.memory.name}_t *{x.memory.name}" for x in inputs),
        *["int32_t length"] * takes_length,
        *function.parameters,
    ]
    return dataclasses.replace(function, parameters=parameters, steps=[*checks, *function.steps])


def _reset(state: Sequence[Buffer], values: Sequence[np.ndarray]) -> Function:
    steps = [
        copy(ConstantArray("initial_state", np.asarray(initial, buffer.dtype)), buffer)
        for buffer, initial in zip(state, values, strict=True)
    ]
    return Function("reset", [], steps, "Starts a stream. Call it before the first run.", "void")
