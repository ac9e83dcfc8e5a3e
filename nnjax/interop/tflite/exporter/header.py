"""Writing a .tflite model as a header for firmware, in C that is also valid C++."""

from collections.abc import Iterable, Iterator

import numpy as np

from nnjax.graph.backend import input_encodings
from nnjax.graph.ir import flatten
from nnjax.graph.masks import longest_length
from nnjax.interop.tflite.exporter.arena import arena_sizes
from nnjax.interop.tflite.exporter.c_text import (
    PREAMBLE,
    CNames,
    c_type,
    describe_input,
    describe_output,
    describe_task,
    float_literal,
    identifier,
    string_literal,
    wrapped,
)
from nnjax.interop.tflite.schema import Program
from nnjax.nn.model import Model
from nnjax.nn.task import Task

# The methods of MicroMutableOpResolver that are not named after their operator in camel case.
_METHODS = {"UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM"}


def to_header(stem: str, content: bytes, program: Program, model: Model, target: str) -> bytes:
    """The text of a header that holds a file's `content`. Its identifiers start with `stem`."""
    c, task, inputs = CNames(identifier(stem)), model.task, input_encodings(flatten(model))
    guard = f"NNJAX_{c.prefix.upper()}_H"
    # A file with variables has no inputs and outputs for its state.
    states = 0 if task.variables else len(task.initial_state)
    starts = program.inputs[: len(program.inputs) - states - bool(task.lengths)]
    ends = program.outputs[: len(program.outputs) - states]
    io_tensors = [
        *(
            describe_input(c.within("input", i, len(starts)), program.tensors[index], inputs[i])
            for i, index in enumerate(starts)
        ),
        _length(c, len(inputs), longest_length(model)) if task.lengths else [],
        *(
            describe_output(
                c.within("output", i, len(ends)), program.tensors[index], task.delays[i : i + 1]
            )
            for i, index in enumerate(ends)
        ),
        _streaming(c, program, task),
    ]
    parts: list[Iterable[str]] = [
        [f"/* A model for {target}, written by nnjax. */", f"#ifndef {guard}", f"#define {guard}"],
        [PREAMBLE],
        _arena(c, program) if target == "tflm" else [],
        _operators(c, program),
        *io_tensors,
        *describe_task(c, task),
        [
            c.macro("model_size", len(content)),
            "NNJAX_ALIGNED " + c.array("unsigned char", "model", _bytes(content)),
        ],
        ["#endif"],
    ]
    return ("\n\n".join(filter(None, map("\n".join, parts))) + "\n").encode("ascii")


def _arena(c: CNames, program: Program) -> Iterator[str]:
    sizes, macro = arena_sizes(program), f"{c.prefix.upper()}_ARENA_SIZE"
    yield "/* The size of the tensor arena in bytes. It is enough for the reference kernels,"
    yield "   CMSIS-NN (with DSP or Helium) and ESP-NN. To use another size, define it before"
    yield "   including this header. */"
    yield from (f"#ifndef {macro}", f"#define {macro} {max(sizes.values())}", "#endif")
    yield "/* The arena size that is enough for each library of kernels. */"
    yield from (c.macro(f"arena_for_{kernels}", size) for kernels, size in sizes.items())


def _operators(c: CNames, program: Program) -> Iterator[str]:
    names = sorted({operator.name for graph in program.graphs for operator in graph.operators})
    yield "/* The operators that the model uses. */"
    yield c.macro("operator_count", len(names))
    yield f"/* Add them to a tflite::MicroMutableOpResolver<{c.prefix.upper()}_OPERATOR_COUNT>. */"
    methods = (_METHODS.get(name) or name.title().replace("_", "") for name in names)
    calls = "".join(f"    (resolver).Add{method}(); \\\n" for method in methods)
    yield f"#define {c.prefix.upper()}_ADD_OPERATORS(resolver) do {{ \\\n{calls}  }} while (0)"
    yield c.array("text", "operators", (f"{string_literal(name)}," for name in names))
    count = sum(operator.name == "VAR_HANDLE" for operator in program.operators)
    if count:
        yield "/* The model keeps state between calls of Invoke(). Give the interpreter a"
        yield "   tflite::MicroResourceVariables with this many variables. */"
        yield c.macro("variable_count", count)
    else:
        yield "/* The interpreter keeps nothing between calls of Invoke(), and needs no Reset(). */"
    yield c.macro("has_state", int(count > 0))


def _streaming(c: CNames, program: Program, task: Task) -> Iterator[str]:
    """The hop of a streaming model, and what firmware needs to keep its state in one buffer."""
    if not task.delays:
        return
    yield "/* Each call takes this many time steps of a stream. */"
    yield c.macro("hop", program.tensors[program.inputs[0]].shape[1])
    if task.variables or not (count := len(task.initial_state)):
        yield c.macro("state_count", 0)
        return
    tensors, prefix = [program.tensors[i] for i in program.inputs[-count:]], c.prefix.upper()
    sizes = [tensor.size * np.dtype(tensor.type).itemsize for tensor in tensors]
    yield f"/* State i enters as input {prefix}_STATE_INPUT + i, and leaves as output"
    yield f"   {prefix}_STATE_OUTPUT + i, with the same type and scale. Keep it in a"
    yield f"   {c.prefix}_state_t: copy it in before each Invoke(), and out after it. */"
    yield c.macro("state_count", count)
    yield c.macro("state_input", len(program.inputs) - count)
    yield c.macro("state_output", len(program.outputs) - count)
    yield "typedef struct {"
    yield from (f"  {c_type(tensor)} state_{i}[{tensor.size}];" for i, tensor in enumerate(tensors))
    yield f"}} {c.prefix}_state_t;"
    yield c.array("int32_t", "state_bytes", wrapped(map(str, sizes)))
    offsets = (f"offsetof({c.prefix}_state_t, state_{i})," for i in range(count))
    yield c.array("size_t", "state_offsets", offsets)
    for i, (tensor, fill) in enumerate(zip(tensors, task.initial_state, strict=True)):
        value = float_literal(fill) if tensor.type == "float32" else int(fill)
        yield c.macro(f"state_{i}_initial", f"({value})")
    yield "/* Call this before each stream. */"
    yield f"static inline void {c.prefix}_reset({c.prefix}_state_t *state) {{"
    for i, tensor in enumerate(tensors):
        assignment = f"state->state_{i}[i] = {prefix}_STATE_{i}_INITIAL"
        yield f"  for (int32_t i = 0; i < {tensor.size}; i++) {assignment};"
    yield "}"


def _length(c: CNames, position: int, most: int) -> Iterator[str]:
    yield "/* Put the real steps of a sequence first; the rest of the input may hold anything."
    yield "   Before each Invoke(), write their number, from 0 to MAX_LENGTH, to"
    yield "   input(LENGTH_INPUT)->data.i32[0]. */"
    yield c.macro("length_input", position)
    yield c.macro("max_length", most)


def _bytes(content: bytes) -> Iterator[str]:
    for start in range(0, len(content), 16):
        yield "0x" + content[start : start + 16].hex(",").replace(",", ", 0x") + ","
