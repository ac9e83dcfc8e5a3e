"""Writing a .tflite model as a header for firmware, in C that is also valid C++."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax.graph.backend import InputEncoding, input_encodings
from nnjax.graph.ir import flatten
from nnjax.graph.masks import longest_length
from nnjax.interop.tflite.exporter.arena import arena_sizes
from nnjax.interop.tflite.schema import Program, TfliteTensor
from nnjax.nn.model import Model
from nnjax.nn.task import Task

# The methods of MicroMutableOpResolver that are not named after their operator in camel case.
_METHODS = {"UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM"}

_PREAMBLE = """\
#include <stddef.h>
#include <stdint.h>

#ifndef NNJAX_CONSTANT
#if defined(__GNUC__)
#define NNJAX_CONSTANT __attribute__((unused)) static const
#define NNJAX_ALIGNED __attribute__((aligned(16)))
#elif defined(__cplusplus)
#define NNJAX_CONSTANT static const
#define NNJAX_ALIGNED alignas(16)
#else
#define NNJAX_CONSTANT static const
#define NNJAX_ALIGNED _Alignas(16)
#endif
#endif"""


def to_header(stem: str, content: bytes, program: Program, model: Model, target: str) -> bytes:
    """The text of a header that holds a file's `content`. Its identifiers start with `stem`."""
    c, task, inputs = _CNames(_identifier(stem)), model.task, input_encodings(flatten(model))
    guard = f"NNJAX_{c.prefix.upper()}_H"
    # A file with variables has no inputs and outputs for its state.
    states = 0 if task.variables else len(task.initial_state)
    starts = program.inputs[: len(program.inputs) - states - bool(task.lengths)]
    ends = program.outputs[: len(program.outputs) - states]
    io_tensors = [
        *(
            _input(c.within("input", i, len(starts)), program.tensors[index], inputs[i])
            for i, index in enumerate(starts)
        ),
        _length(c, len(inputs), longest_length(model)) if task.lengths else [],
        *(
            _output(
                c.within("output", i, len(ends)), program.tensors[index], task.delays[i : i + 1]
            )
            for i, index in enumerate(ends)
        ),
        _streaming(c, program, task),
    ]
    parts: list[Iterable[str]] = [
        [f"/* A model for {target}, written by nnjax. */", f"#ifndef {guard}", f"#define {guard}"],
        [_PREAMBLE],
        _arena(c, program) if target == "tflm" else [],
        _operators(c, program),
        *io_tensors,
        _name_list(c, "column", task.columns),
        _features(c, task),
        _name_list(c, "class", task.classes),
        [
            c.macro("model_size", len(content)),
            "NNJAX_ALIGNED " + c.array("unsigned char", "model", _bytes(content)),
        ],
        ["#endif"],
    ]
    return ("\n\n".join(filter(None, map("\n".join, parts))) + "\n").encode("ascii")


class _CNames(NamedTuple):
    """Writes C definitions whose names share a prefix."""

    prefix: str

    def within(self, kind: str, position: int, count: int) -> "_CNames":
        return _CNames(f"{self.prefix}_{kind}" + f"_{position}" * (count > 1))

    def macro(self, name: str, value: object) -> str:
        return f"#define {self.prefix.upper()}_{name.upper()} {value}"

    def array(self, type: str, name: str, lines: Iterable[str]) -> str:
        body = "".join(f"  {line}\n" for line in lines)
        qualified = "NNJAX_CONSTANT char *const" if type == "text" else f"NNJAX_CONSTANT {type}"
        return f"{qualified} {self.prefix}_{name}[] = {{\n{body}}};"


def _arena(c: _CNames, program: Program) -> Iterator[str]:
    sizes, macro = arena_sizes(program), f"{c.prefix.upper()}_ARENA_SIZE"
    yield "/* The size of the tensor arena in bytes. It is enough for the reference kernels,"
    yield "   CMSIS-NN (with DSP or Helium) and ESP-NN. To use another size, define it before"
    yield "   including this header. */"
    yield from (f"#ifndef {macro}", f"#define {macro} {max(sizes.values())}", "#endif")
    yield "/* The arena size that is enough for each library of kernels. */"
    yield from (c.macro(f"arena_for_{kernels}", size) for kernels, size in sizes.items())


def _operators(c: _CNames, program: Program) -> Iterator[str]:
    names = sorted({operator.name for graph in program.graphs for operator in graph.operators})
    yield "/* The operators that the model uses. */"
    yield c.macro("operator_count", len(names))
    yield f"/* Add them to a tflite::MicroMutableOpResolver<{c.prefix.upper()}_OPERATOR_COUNT>. */"
    methods = (_METHODS.get(name) or name.title().replace("_", "") for name in names)
    calls = "".join(f"    (resolver).Add{method}(); \\\n" for method in methods)
    yield f"#define {c.prefix.upper()}_ADD_OPERATORS(resolver) do {{ \\\n{calls}  }} while (0)"
    yield c.array("text", "operators", (f"{_string(name)}," for name in names))
    count = sum(operator.name == "VAR_HANDLE" for operator in program.operators)
    if count:
        yield "/* The model keeps state between calls of Invoke(). Give the interpreter a"
        yield "   tflite::MicroResourceVariables with this many variables. */"
        yield c.macro("variable_count", count)
    else:
        yield "/* The interpreter keeps nothing between calls of Invoke(), and needs no Reset(). */"
    yield c.macro("has_state", int(count > 0))


def _output(c: _CNames, tensor: TfliteTensor, delays: Sequence[int]) -> Iterator[str]:
    yield from _io_tensor(c, tensor)
    for delay in delays:
        yield "/* The first DELAY positions of a stream are warm-up. Discard them. */"
        yield c.macro("delay", delay)


def _streaming(c: _CNames, program: Program, task: Task) -> Iterator[str]:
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
    yield from (f"  {_type(tensor)} state_{i}[{tensor.size}];" for i, tensor in enumerate(tensors))
    yield f"}} {c.prefix}_state_t;"
    yield c.array("int32_t", "state_bytes", _wrapped(map(str, sizes)))
    offsets = (f"offsetof({c.prefix}_state_t, state_{i})," for i in range(count))
    yield c.array("size_t", "state_offsets", offsets)
    for i, (tensor, fill) in enumerate(zip(tensors, task.initial_state, strict=True)):
        value = _float(fill) if tensor.type == "float32" else int(fill)
        yield c.macro(f"state_{i}_initial", f"({value})")
    yield "/* Call this before each stream. */"
    yield f"static inline void {c.prefix}_reset({c.prefix}_state_t *state) {{"
    for i, tensor in enumerate(tensors):
        assignment = f"state->state_{i}[i] = {prefix}_STATE_{i}_INITIAL"
        yield f"  for (int32_t i = 0; i < {tensor.size}; i++) {assignment};"
    yield "}"


def _type(tensor: TfliteTensor) -> str:
    return "float" if tensor.type == "float32" else f"{tensor.type}_t"


def _io_tensor(c: _CNames, tensor: TfliteTensor) -> Iterator[str]:
    yield f"typedef {_type(tensor)} {c.prefix}_t;"
    yield c.macro("size", tensor.size)
    yield c.macro("rank", len(tensor.shape))
    yield c.array("int32_t", "shape", _wrapped(map(str, tensor.shape)))
    if tensor.scales is None or tensor.zero_points is None:
        yield "/* This tensor holds real values. It is not quantised. */"
        scale, zero_point = 1.0, 0
    else:
        yield "/* real value = SCALE * (quantised value - ZERO_POINT) */"
        scale, zero_point = tensor.scales[0], tensor.zero_points[0]
    yield c.macro("scale", _float(scale))
    yield c.macro("zero_point", f"({zero_point})")


def _input(c: _CNames, tensor: TfliteTensor, own: InputEncoding) -> Iterator[str]:
    yield from _io_tensor(c, tensor)
    if own.standardization:
        yield (
            "/* Standardise each feature i before quantising it: (x - mean[i]) / std[i]. */"
            if own.is_quantized
            else "/* The model itself standardises with this mean and std. Give it raw values. */"
        )
        yield c.macro("features", len(own.standardization["mean"]))
        for name, key in [("mean", "mean"), ("std", "scale")]:
            yield c.array("float", name, _wrapped(map(_float, own.standardization[key])))


def _length(c: _CNames, position: int, most: int) -> Iterator[str]:
    yield "/* Put the real steps of a sequence first; the rest of the input may hold anything."
    yield "   Before each Invoke(), write their number, from 0 to MAX_LENGTH, to"
    yield "   input(LENGTH_INPUT)->data.i32[0]. */"
    yield c.macro("length_input", position)
    yield c.macro("max_length", most)


def _name_list(c: _CNames, kind: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        yield c.macro(f"{kind}_count", len(names))
        yield c.array("text", f"{kind}_names", (f"{_string(name)}," for name in names))


def _features(c: _CNames, task: Task) -> Iterator[str]:
    """The arrays with which firmware turns a row of a table into the model's input."""
    if task.fills:
        yield "/* For each numeric column, the value to use in place of a missing one. */"
        yield c.array("float", "column_fills", _wrapped(map(_float, task.fills)))
    if task.categories:
        columns, categories = zip(*task.features(), strict=True)
        yield "/* Feature i comes from column feature_columns[i]. If feature_categories[i] is null,"
        yield "   the feature is that column's value. Otherwise it is 1 if the column holds"
        yield "   this text, and 0 if it holds another or is missing. */"
        yield c.macro("feature_count", len(columns))
        yield c.array("int32_t", "feature_columns", _wrapped(map(str, columns)))
        texts = ("0," if text is None else f"{_string(text)}," for text in categories)
        yield c.array("text", "feature_categories", texts)


def _identifier(stem: str) -> str:
    words = re.findall(r"[a-z0-9]+", stem.lower())
    return "_".join(words if words and words[0][0].isalpha() else ["model", *words])


def _string(text: str) -> str:
    """A C string literal in UTF-8. Octal escapes have a fixed length, and `?` starts trigraphs."""
    raw = text.encode(errors="backslashreplace")
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in raw)
    return f'"{"".join(escaped)}"'


def _float(value: float) -> str:
    return f"{np.float32(value)!s}f"


def _wrapped(items: Iterable[str]) -> list[str]:
    return textwrap.wrap(", ".join(items), 96, break_on_hyphens=False)


def _bytes(content: bytes) -> Iterator[str]:
    for start in range(0, len(content), 16):
        yield "0x" + content[start : start + 16].hex(",").replace(",", ", 0x") + ","
