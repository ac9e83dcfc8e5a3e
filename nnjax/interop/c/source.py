"""The text of a generated C file: the kernels that it reaches, its constants and its functions."""

import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax.interop.c import SIGNATURE, library
from nnjax.interop.c.ir import (
    Buffer,
    Call,
    Code,
    ConstantArray,
    ForLoop,
    Function,
    Step,
    Struct,
    walk,
)
from nnjax.interop.c.library import C_TYPES, Field
from nnjax.interop.c.memory import Arena
from nnjax.interop.tflite.exporter.c_text import float_literal, identifier

_WIDTH = 100
_LONGEST_NAME = 48
_COMPILER_CHECKS = """\
#if INT_MAX < 2147483647
#error "This model needs a 32-bit core: its sums would overflow a 16-bit int."
#endif

/* Reordered float arithmetic would change results, such as the steps of a quantised input. */
#if defined(__FAST_MATH__) && defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-fast-math")
#endif"""
_SIZES = {c_type: np.dtype(dtype).itemsize for dtype, c_type in C_TYPES.items()}


class LayerCost(NamedTuple):
    """What a layer takes in one run. It ends with `NNJAX_AFTER_LAYER` of its position in the list.

    Attributes:
        constant_bytes: Those of the constants that it is the first to use.
        arena_bytes: The most that are in use during it.
    """

    name: str
    multiply_adds: int
    constant_bytes: int
    arena_bytes: int


class SourceFile(NamedTuple):
    text: str
    layers: tuple[LayerCost, ...]


def to_source(
    prefix: str,
    functions: Sequence[Function],
    arena: Arena,
    inputs: Sequence[Buffer],
    header: str,
    include: str,
    results: Mapping[str, str] | None = None,
) -> SourceFile:
    """Write the file whose `header` is given. The first function is the one that runs the model.

    Args:
        prefix: That of the public names.
        functions: The public functions.
        arena: The plan of their memory.
        inputs: The model's inputs, each of which gets a function that gives its place in the arena.
        header: Its text, with whose names nothing in the file may collide.
        include: The text that stands for it in the file.
        results: What each layer gives, for the comment above its calls.
    """
    public = set(library.identifiers(header))
    writer = _Writer(
        prefix, arena, {own for own in public if own.lower().startswith(prefix)}, results or {}
    )
    bodies = [writer.function(own, marks_layers=own is functions[0]) for own in functions]
    bodies += [writer.place_of_input(x) for x in inputs]
    definitions = library.reachable(["NNJAX_KERNEL", "NNJAX_AFTER_LAYER", *writer.uses])
    calls = (step for own in functions for step, _ in walk(own.steps) if isinstance(step, Call))
    called = "|".join(call.kernel for call in calls)
    entry = re.compile(rf"^static (?!inline)(?=[\w *]+\b(?:{called})\()", re.MULTILINE)
    kernels = [writer.renamed(entry.sub("NNJAX_KERNEL ", own.text)) for own in definitions]
    headers = {"limits.h", "stddef.h", "stdint.h"}.union(*(own.headers for own in definitions))
    headers |= {"math.h"} if {"INFINITY", "NAN"} & set(writer.uses) else set()
    paragraphs = [
        f"{SIGNATURE} Export the model again, rather than edit this file. */",
        include,
        "\n".join(f"#include <{name}>" for name in sorted(headers)),
        _COMPILER_CHECKS,
        *_section("Kernels", kernels),
        *_section("Constants", writer.constants),
        *_section("The model", bodies),
    ]
    return SourceFile("\n\n".join(paragraphs) + "\n", tuple(writer.layers))


def signature(prefix: str, function: Function) -> str:
    parameters = [
        f"{prefix}_arena_t *arena",
        *(p.replace("$", prefix) for p in function.parameters),
    ]
    return _with_arguments(f"{function.returns} {prefix}_{function.name}", parameters, "")


def comment(text: str) -> str:
    """A comment that holds any text, in ASCII, and that nothing in the text can end or continue."""
    plain = re.sub(r"[^ -~]|\\|(?<=\?)\?|(?<=\*)/|(?<=/)\*", "_", text)
    return f"/* {plain} */"


class _Writer:
    """Writes functions, and collects the constants and the kernels' names that they use."""

    def __init__(
        self, prefix: str, arena: Arena, public: set[str], results: Mapping[str, str]
    ) -> None:
        self.prefix, self.arena, self.public, self.results = prefix, arena, public, results
        self.constants: list[str] = []
        self.layers: list[LayerCost] = []
        self.uses: dict[str, None] = {}
        self._names: dict[Hashable, str] = {}
        self._taken = set(public)
        self._layer, self._constant_bytes = "", 0

    def function(self, function: Function, marks_layers: bool) -> str:
        paragraphs = []
        for name, group in itertools.groupby(function.steps, lambda step: step.layer):
            steps, before = list(group), self._constant_bytes
            lines = list(self._block(steps, "  "))
            if marks_layers and name:
                lines.append(f"  NNJAX_AFTER_LAYER({len(self.layers)});")
                self.layers.append(self._cost(name, steps, self._constant_bytes - before))
            paragraphs.append("\n".join(lines))
        if not re.search(r"\barena->", "".join(paragraphs)):
            paragraphs.insert(0, "  (void)arena;")
        paragraphs += ["  return 0;"] if function.returns == "int" else []
        return signature(self.prefix, function) + " {\n" + "\n\n".join(paragraphs) + "\n}"

    def place_of_input(self, x: Buffer) -> str:
        name, place = f"{self.prefix}_{x.memory.name}", self._in_arena(x)
        return f"{name}_t *{name}({self.prefix}_arena_t *arena) {{\n  return {place};\n}}"

    def renamed(self, text: str) -> str:
        """Text from the kernels, with an underscore after each name that the header also has."""
        clashes = [name for name in library.identifiers(text) if name in self.public]
        pattern = "|".join(name for name in clashes if library.find(name))
        return re.sub(rf"\b({pattern})\b", r"\1_", text) if pattern else text

    def _cost(self, name: str, steps: Sequence[Step], constant_bytes: int) -> LayerCost:
        every = list(walk(steps))
        work = sum(step.multiply_adds * n for step, n in every if isinstance(step, Call))
        return LayerCost(name, work, constant_bytes, max(self.arena.alive[s] for s, _ in every))

    def _block(self, steps: Sequence[Step], indent: str, outer: str = "") -> Iterator[str]:
        for position, step in enumerate(steps):
            self._layer = step.layer or outer
            if self._layer != (steps[position - 1].layer or outer if position else outer):
                title = [self._layer[:_LONGEST_NAME] or "the rest", self.results.get(self._layer)]
                yield indent + comment(": ".join(filter(None, title)))
            if isinstance(step, ForLoop):
                yield f"{indent}{self._loop_head(step)} {{"
                yield from self._block(step.body, indent + "  ", self._layer)
                yield indent + "}"
            elif isinstance(step, Code):
                yield from (indent + line for line in self._value(step).splitlines())
            else:
                kernel, arguments = self._use(step.kernel), list(map(self._value, step.arguments))
                if step.error:
                    yield _with_arguments(f"{indent}if (!{kernel}", arguments, ")")
                    yield f"{indent}  return {self.prefix.upper()}_{step.error.upper()};"
                else:
                    yield _with_arguments(indent + kernel, arguments, ";")

    def _loop_head(self, loop: ForLoop) -> str:
        t, stop = loop.variable, str(loop.count)
        if loop.stop:
            place = self._value(loop.stop)
            stop = place[1:] if place.startswith("&") else f"*({place})"
        if loop.reverse:
            return f"for (int32_t {t} = {stop} - 1; {t} >= 0; {t}--)"
        return f"for (int32_t {t} = 0; {t} < {stop}; {t}++)"

    def _use(self, text: str) -> str:
        self.uses |= dict.fromkeys(library.identifiers(text))
        return self.renamed(text)

    def _value(self, value: Any) -> str:
        match value:
            case None:
                return "NULL"
            case str():
                return self._use(value)
            case Code():
                template = self._use(value.template).replace("$", self.prefix.upper())
                return template.format(*map(self._value, value.arguments))
            case Buffer() if value.memory.lifetime in ("argument", "input"):
                return _address(value.memory.name, value.offset // value.itemsize, value)
            case Buffer():
                return self._in_arena(value)
            case ConstantArray():
                return self._constant(value) if value.size else "NULL"
            case float():
                return self._use(_literals(np.array([value], np.float32))[0])
            case Struct():
                return "&" + self._structs(value.role, [value], is_array=False)
            case tuple() | list():
                return "{" + ", ".join(map(self._value, value)) + "}"
        number = np.asarray(value)
        return self._use(_literals(number.reshape(1))[0])

    def _in_arena(self, x: Buffer) -> str:
        return _address(f"arena->{member_name(x.dtype)}", self.arena.start(x) // x.itemsize, x)

    def _constant(self, constant: ConstantArray) -> str:
        values = np.ascontiguousarray(constant.values).ravel()
        if values.dtype.name.endswith("float16"):  # whose kernels take the bits
            values = values.view(f"uint{8 * values.itemsize}")
        key = values.dtype, constant.alignment, values.tobytes()
        if key not in self._names:
            self._names[key] = name = self._new_name(constant.role)
            self._constant_bytes += values.nbytes
            texts = _literals(values)
            self.uses |= dict.fromkeys({"INFINITY", "NAN"} & {text.lstrip("-") for text in texts})
            declaration = f"static const {C_TYPES[values.dtype.name]} {name}[{values.size}]"
            if constant.alignment > values.itemsize:
                declaration += self._use(f" NNJAX_ALIGNED_TO({constant.alignment})")
            self.constants.append(f"{declaration} = {_in_columns(texts, len(declaration))};")
        return self._names[key]

    def _structs(self, role: str, structs: Sequence[Struct], is_array: bool) -> str:
        type = self._use(structs[0].type)
        if is_array:
            text = "{\n" + "".join(f"    {self._fields(own, '    ')},\n" for own in structs) + "}"
        else:
            text = self._fields(structs[0], "")
        if (type, text) not in self._names:
            self._names[type, text] = name = self._new_name(role)
            self._constant_bytes += len(structs) * _size_of(structs[0].type)
            self.constants.append(f"static const {type} {name}{'[]' * is_array} = {text};")
        return self._names[type, text]

    def _fields(self, struct: Struct, indent: str) -> str:
        """An initialiser of every field in order, since C++ has no designators before C++20."""
        fields = library.fields_of(struct.type)
        assert {field.name for field in fields} == set(struct.fields), f"fields of {struct.type}"
        inner = indent + "    "
        lines = (
            f"{inner}/* {field.name} */ {self._field(field, struct.fields[field.name], inner)},\n"
            for field in fields
        )
        return "{\n" + "".join(lines) + indent + "}"

    def _field(self, field: Field, value: Any, indent: str) -> str:
        if isinstance(value, Struct) and not field.is_pointer:
            return self._fields(value, indent)
        if isinstance(value, tuple | list) and value and isinstance(value[0], Struct):
            if not field.length:
                return self._structs(field.name, value, is_array=True)
            return "{" + ", ".join(self._field(field, own, indent) for own in value) + "}"
        return self._value(float(value) if field[1:] == ("float", False, "") else value)

    def _new_name(self, role: str) -> str:
        stem = identifier(self._layer or "model")[:_LONGEST_NAME].rstrip("_")
        stem += "_" + identifier(role or "values")[:_LONGEST_NAME].rstrip("_")
        names = (f"{stem}_{n}" if n > 1 else stem for n in itertools.count(1))
        name = next(own for own in names if own not in self._taken and not library.find(own))
        self._taken.add(name)
        return name


def member_name(dtype: str) -> str:
    """The member of the arena's union that holds a type. SDKs have macros such as `int8`."""
    return f"as_{'uint8' if dtype == 'bool' else dtype}"


def _address(base: str, start: int, buffer: Buffer) -> str:
    moves = (f"{variable} * {stride}" for variable, stride in buffer.moves)
    return " + ".join([base, *[str(start)] * bool(start), *moves])


def _literals(values: np.ndarray) -> list[str]:
    if values.dtype == np.float64:
        return list(map(repr, values.tolist()))
    if values.dtype.kind == "f":
        special = {"inff": "INFINITY", "-inff": "-INFINITY", "nanf": "NAN"}
        return [special.get(text, text) for text in map(float_literal, values)]
    # The least integer of a type is not a literal: C reads its digits before its sign.
    return [
        f"({n + 1} - 1)"
        if n in (-(2**31), -(2**63))
        else f"{n}u"
        if 2**31 <= n < 2**32 and values.dtype.kind == "u"
        else str(int(n))
        for n in values.tolist()
    ]


def _in_columns(texts: Sequence[str], used: int) -> str:
    if len(texts) < _WIDTH and used + len(line := "{" + ", ".join(texts) + "}") + 4 <= _WIDTH:
        return line
    width = max(map(len, texts))
    count = 2 ** int(math.log2((_WIDTH - 3) // (width + 2)))
    cells = [text.rjust(width) for text in texts]
    rows = (", ".join(cells[start : start + count]) for start in range(0, len(cells), count))
    return "{\n" + "".join(f"    {row},\n" for row in rows) + "}"


def _with_arguments(head: str, arguments: Iterable[str], tail: str) -> str:
    """`head(arguments)tail`, continued under the first argument where a line is full."""
    lines = [head + "("]
    for argument in arguments:
        if not lines[-1].endswith("(") and len(lines[-1] + argument + tail) + 1 > _WIDTH:
            lines[-1:] = lines[-1].rstrip(), " " * (len(head) + 1)
        lines[-1] += argument + ", "
    return "\n".join(lines).removesuffix(", ") + ")" + tail


def _size_of(type: str) -> int:
    """About `sizeof` of a struct on a 32-bit core."""

    def size(field: Field) -> int:
        count = int(field.length) if field.length.isdigit() else 1
        if field.is_pointer:
            return count * 4
        definition = library.find(field.type)
        is_struct = definition and "typedef struct" in definition.text
        return count * (_size_of(field.type) if is_struct else _SIZES.get(field.type, 4))

    return -(-sum(map(size, library.fields_of(type))) // 4) * 4


def _section(title: str, paragraphs: Sequence[str]) -> list[str]:
    return [f"/* ---- {title} ".ljust(_WIDTH - 3, "-") + " */", *paragraphs] if paragraphs else []
