"""Generating C from start to end: lower the model, schedule it, plan its memory, write the text."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax.compress.lora import merge_lora
from nnjax.errors import NnjaxError
from nnjax.graph.streaming.model import streaming
from nnjax.interop.c import memory
from nnjax.interop.c.header import to_header
from nnjax.interop.c.ir import Buffer, Code, Constant, Function, Step, buffers_in, walk
from nnjax.interop.c.lowering import to_program
from nnjax.interop.c.operators.shaping import copy
from nnjax.interop.c.schedule import schedule
from nnjax.interop.c.source import LayerCost, to_source
from nnjax.interop.tflite.exporter.c_text import identifier
from nnjax.interop.tflite.exporter.files import with_io
from nnjax.interop.tflite.exporter.streaming import require_matching_state
from nnjax.interop.tflite.schema import Program, TfliteTensor
from nnjax.nn.model import Model, require_model
from nnjax.nn.traversal import require_named_activations
from nnjax.targets.quant_params import QuantParams

# The system headers that a generated file includes, itself or through others.
_SYSTEM_HEADERS = (
    *("stddef", "stdint", "string", "strings", "math", "float", "limits", "features", "alloca"),
    *("endian", "newlib", "picolibc", "arm_acle", "arm_mve", "stdc-predef"),
)


class Port(NamedTuple):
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
    """

    name: str
    source: str
    header: str
    header_name: str
    model: Model
    program: Program
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    takes_length: bool
    is_streaming: bool
    arena: memory.Arena
    layers: tuple[LayerCost, ...]

    @property
    def arena_bytes(self) -> int:
        return self.arena.size


def to_c(model: Model, name: str, *, io: str | None = None) -> CModel:
    """Generate the files `name.c` and `name.h`. Their identifiers are made from `name`."""
    require_model(model)
    if name.lower() in _SYSTEM_HEADERS:
        raise NnjaxError(f"its header would hide the C library's {name}.h. Choose another name.")
    model = with_io(merge_lora(model), io)
    require_named_activations(model.network)
    model, state = _step_and_state(model)
    program = to_program(model)
    require_matching_state(model, program)

    takes_length = bool(model.task.lengths)
    starts = [program.tensors[index] for index in program.inputs]
    ends = [program.tensors[index] for index in program.outputs]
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
    functions = [_run(program, given, takes_length, kept, results)]
    if model.task.delays or state:
        functions.append(_reset(kept, state))

    prefix, arena = identifier(name), memory.plan(functions)
    header = to_header(prefix, model, starts, ends, functions, arena)
    # C does not define what other characters mean in an #include, so such a header is repeated.
    include = (
        f'#include "{name}.h"' if re.fullmatch(r"[\w .+()-]+", name, re.ASCII) else header.strip()
    )
    source = to_source(prefix, functions, arena, given, header, include)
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
        is_streaming=len(functions) > 1,
        arena=arena,
        layers=source.layers,
    )


def _step_and_state(model: Model) -> tuple[Model, list[np.ndarray]]:
    """The model whose last inputs and outputs are any state, and the state's initial values."""
    if not (model.task.variables or model.task.delays):
        return model, []
    step, state = streaming(model)
    return step, list(map(np.asarray, state))


def _ports(kind: str, tensors: Sequence[TfliteTensor]) -> tuple[Port, ...]:
    def quant(tensor: TfliteTensor) -> QuantParams | None:
        if tensor.scales is None or tensor.zero_points is None:
            return None
        return QuantParams(tensor.type, float(tensor.scales[0]), int(tensor.zero_points[0]))

    return tuple(
        Port(kind + f"_{i}" * (len(tensors) > 1), tensor.shape, tensor.type, quant(tensor))
        for i, tensor in enumerate(tensors)
    )


def _run(
    program: Program,
    inputs: Sequence[Buffer],
    takes_length: bool,
    state: Sequence[Buffer],
    outputs: Sequence[Buffer],
) -> Function:
    length = [Buffer.new("&length", "int32", 1, "argument")] * takes_length
    steps, _ = schedule(program, [*inputs, *state, *length], [*outputs, *state])
    used = {buffer.memory for step, _ in walk(steps) for buffer in buffers_in(step)}
    checks: list[Step] = [Code("(void){};", [x]) for x in inputs if x.memory not in used]
    if takes_length:
        checks.append(Code("if (length < 0 || length > $_MAX_LENGTH) return $_BAD_LENGTH;"))
    parameters = [
        *(f"const $_{x.memory.name}_t *{x.memory.name}" for x in inputs),
        *["int32_t length"] * takes_length,
        *(f"$_{y.memory.name}_t *{y.memory.name}" for y in outputs),
    ]
    summary = "Runs the model on the next hop of a stream. An error leaves the state as it was."
    summary = summary if state else "Runs the model on one example."
    comment = f"{summary} An output must not overlap an input or the arena."
    return Function("run", parameters, [*checks, *steps], comment)


def _reset(state: Sequence[Buffer], values: Sequence[np.ndarray]) -> Function:
    steps = [
        copy(Constant("initial_state", np.asarray(initial, buffer.dtype)), buffer)
        for buffer, initial in zip(state, values, strict=True)
    ]
    return Function("reset", [], steps, "Starts a stream. Call it before the first run.", "void")
