"""A model as a header for firmware, in C that is also C++."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax.interop.tflite.exporter.arena import arena_sizes
from nnjax.interop.tflite.exporter.lowering.model import Input
from nnjax.interop.tflite.program import Program, Tensor
from nnjax.nn.model import Task

# Those of MicroMutableOpResolver that are not the operator's name in camel case.
_METHODS = {"UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM"}

_PREAMBLE = """\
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


def to_header(
    stem: str,
    content: bytes,
    program: Program,
    target: str,
    task: Task,
    inputs: Sequence[Input],
) -> bytes:
    """Its names start with `stem`, as far as C allows."""
    c = _Names(_identifier(stem))
    guard = f"NNJAX_{c.prefix.upper()}_H"
    ports = [
        *(
            _input(c.within("input", i, len(inputs)), program.tensors[place], own)
            for i, (place, own) in enumerate(zip(program.inputs, inputs, strict=True))
        ),
        *(
            _port(c.within("output", i, len(program.outputs)), program.tensors[place])
            for i, place in enumerate(program.outputs)
        ),
    ]
    parts: list[Iterable[str]] = [
        [f"/* A model for {target}, written by nnjax. */", f"#ifndef {guard}", f"#define {guard}"],
        [_PREAMBLE],
        _arena(c, program) if target == "tflm" else [],
        _resources(c, program),
        *ports,
        _names(c, "column", task.columns),
        _features(c, task),
        _names(c, "class", task.classes),
        [
            c.macro("model_size", len(content)),
            "NNJAX_ALIGNED " + c.array("unsigned char", "model", _bytes(content)),
        ],
        ["#endif"],
    ]
    return ("\n\n".join(filter(None, map("\n".join, parts))) + "\n").encode("ascii")


class _Names(NamedTuple):
    prefix: str

    def within(self, kind: str, position: int, count: int) -> "_Names":
        return _Names(f"{self.prefix}_{kind}" + f"_{position}" * (count > 1))

    def macro(self, name: str, value: object) -> str:
        return f"#define {self.prefix.upper()}_{name.upper()} {value}"

    def array(self, type: str, name: str, lines: Iterable[str]) -> str:
        body = "".join(f"  {line}\n" for line in lines)
        qualified = "NNJAX_CONSTANT char *const" if type == "text" else f"NNJAX_CONSTANT {type}"
        return f"{qualified} {self.prefix}_{name}[] = {{\n{body}}};"


def _arena(c: _Names, program: Program) -> Iterator[str]:
    sizes, macro = arena_sizes(program), f"{c.prefix.upper()}_ARENA_SIZE"
    yield "/* Bytes of tensor arena, enough for the reference kernels, CMSIS-NN (with DSP or"
    yield "   Helium) and ESP-NN. To use another size, define this before including the header. */"
    yield from (f"#ifndef {macro}", f"#define {macro} {max(sizes.values())}", "#endif")
    yield "/* Each of these is enough for one library of kernels. */"
    yield from (c.macro(f"arena_for_{kernels}", size) for kernels, size in sizes.items())


def _resources(c: _Names, program: Program) -> Iterator[str]:
    names = sorted({operator.name for operator in program.operators})
    yield c.macro("operator_count", len(names))
    yield f"/* For a tflite::MicroMutableOpResolver<{c.prefix.upper()}_OPERATOR_COUNT>. */"
    methods = (_METHODS.get(name) or name.title().replace("_", "") for name in names)
    calls = "".join(f"    (resolver).Add{method}(); \\\n" for method in methods)
    yield f"#define {c.prefix.upper()}_ADD_OPERATORS(resolver) do {{ \\\n{calls}  }} while (0)"
    yield c.array("text", "operators", (f"{_string(name)}," for name in names))
    yield "/* If 1, call Reset() before each sequence: the state of an LSTM outlasts Invoke(). */"
    yield c.macro("has_state", int(any(tensor.is_variable for tensor in program.tensors)))


def _port(c: _Names, tensor: Tensor) -> Iterator[str]:
    yield f"typedef {'float' if tensor.type == 'float32' else f'{tensor.type}_t'} {c.prefix}_t;"
    yield c.macro("size", tensor.size)
    yield c.macro("rank", len(tensor.shape))
    yield c.array("int32_t", "shape", _wrapped(map(str, tensor.shape)))
    if tensor.scales is None or tensor.zero_points is None:
        yield "/* These are values, not codes. */"
        scale, zero_point = 1.0, 0
    else:
        yield "/* value = SCALE * (code - ZERO_POINT) */"
        scale, zero_point = tensor.scales[0], tensor.zero_points[0]
    yield c.macro("scale", _float(scale))
    yield c.macro("zero_point", f"({zero_point})")


def _input(c: _Names, tensor: Tensor, own: Input) -> Iterator[str]:
    yield from _port(c, tensor)
    if own.standardizing:
        yield (
            "/* Before quantising, take (x - mean[i]) / std[i] for each feature i. */"
            if own.is_codes
            else "/* The model standardises with these itself. Give it the raw values. */"
        )
        yield c.macro("features", len(own.standardizing["mean"]))
        for name, key in [("mean", "mean"), ("std", "scale")]:
            yield c.array("float", name, _wrapped(map(_float, own.standardizing[key])))


def _names(c: _Names, kind: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        yield c.macro(f"{kind}_count", len(names))
        yield c.array("text", f"{kind}_names", (f"{_string(name)}," for name in names))


def _features(c: _Names, task: Task) -> Iterator[str]:
    """How a row of a table becomes the input."""
    if task.fills:
        yield "/* For each column of numbers, the value to give in place of a missing one. */"
        yield c.array("float", "column_fills", _wrapped(map(_float, task.fills)))
    if task.categories:
        columns, categories = zip(*task.features(), strict=True)
        yield "/* Feature i comes from column feature_columns[i]. If feature_categories[i] is null,"
        yield "   it is that column's number. If not, it is 1 where the column holds this text, and"
        yield "   0 for any other or none. */"
        yield c.macro("feature_count", len(columns))
        yield c.array("int32_t", "feature_columns", _wrapped(map(str, columns)))
        texts = ("0," if text is None else f"{_string(text)}," for text in categories)
        yield c.array("text", "feature_categories", texts)


def _identifier(stem: str) -> str:
    words = re.findall(r"[a-z0-9]+", stem.lower())
    return "_".join(words if words and words[0][0].isalpha() else ["model", *words])


def _string(text: str) -> str:
    """In UTF-8. An octal escape ends after three digits, and a `?` could start a trigraph."""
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
