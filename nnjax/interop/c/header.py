"""The header of a generated C file: its types, its functions, and what its numbers mean."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from nnjax.graph.backend import input_encodings
from nnjax.graph.ir import flatten
from nnjax.graph.masks import longest_length
from nnjax.interop.c import SIGNATURE
from nnjax.interop.c.ir import ERRORS, Function
from nnjax.interop.c.library import C_TYPES
from nnjax.interop.c.memory import Arena
from nnjax.interop.c.source import member_name, signature
from nnjax.interop.tflite.exporter.c_text import (
    PREAMBLE,
    CNames,
    describe_input,
    describe_output,
    describe_task,
)
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.nn.model import Model

# More than the deepest kernel takes on a 32-bit core at any level of optimisation, with libm's
# sine of a huge angle.
STACK_BYTES = 1024


def to_header(
    prefix: str,
    model: Model,
    inputs: Sequence[TfliteTensor],
    outputs: Sequence[TfliteTensor],
    functions: Sequence[Function],
    arena: Arena,
    extra: Iterable[Iterable[str]] = (),
    errors: Mapping[str, str] = ERRORS,
) -> str:
    """The header's text. `extra` has further paragraphs, which come before the functions."""
    c, task, encodings = CNames(prefix), model.task, input_encodings(flatten(model))
    guard = f"NNJAX_{prefix.upper()}_H"
    starts = [c.within("input", i, len(inputs)) for i in range(len(inputs))]
    paragraphs: list[Iterable[str]] = [
        [*_usage(prefix, functions), f"#ifndef {guard}", f"#define {guard}"],
        [PREAMBLE],
        _arena(c, arena),
        *map(describe_input, starts, inputs, encodings),
        _length(c, longest_length(model)) if task.lengths else [],
        _streaming(c, inputs[0].shape[1]) if task.delays else [],
        *(
            describe_output(c.within("output", i, len(outputs)), y, task.delays[i : i + 1])
            for i, y in enumerate(outputs)
        ),
        *describe_task(c, task),
        *extra,
        _errors(c, errors),
        ["#ifdef __cplusplus", 'extern "C" {', "#endif"],
        *([*_paragraph(own.comment), signature(prefix, own) + ";"] for own in functions),
        [
            *_paragraph(
                "A place inside the arena where you may put an input, to save a buffer of your "
                "own. Pass it as that input. Each call overwrites it."
            ),
            *(f"{own.prefix}_t *{own.prefix}({prefix}_arena_t *arena);" for own in starts),
        ],
        ["#ifdef __cplusplus", "}", "#endif"],
        ["#endif"],
    ]
    return "\n\n".join(filter(None, map("\n".join, paragraphs))) + "\n"


def _usage(prefix: str, functions: Sequence[Function]) -> Iterator[str]:
    yield f"{SIGNATURE} It needs no runtime, and allocates nothing."
    yield ""
    yield f"     static {prefix}_arena_t arena;"
    for function in [own for name in ("reset", "run") for own in functions if own.name == name]:
        names = (re.findall(r"\w+", parameter)[-1] for parameter in function.parameters)
        yield f"     {prefix}_{function.name}({', '.join(['&arena', *names])});"
    yield "*/"


def _arena(c: CNames, arena: Arena) -> Iterator[str]:
    yield from _paragraph(
        "All the RAM that the model needs, besides STACK_SIZE bytes of stack. Models that keep no "
        "state, and do not run at the same time, can share theirs in a union."
    )
    yield "typedef union {"
    # int32 aligns the arena for kernels that read words.
    members = {member_name(dtype): dtype for dtype in sorted({*arena.dtypes, "int32"})}
    for name, dtype in members.items():
        yield f"  {C_TYPES[dtype]} {name}[{arena.size // np.dtype(dtype).itemsize}];"
    yield f"}} {c.prefix}_arena_t;"
    yield c.macro("arena_size", arena.size)
    yield c.macro("stack_size", STACK_BYTES)


def _length(c: CNames, most: int) -> Iterator[str]:
    yield from _paragraph(
        "Put the real steps of a sequence first, and pass their number, from 0 to MAX_LENGTH, as "
        "the length. The rest of the input may hold anything."
    )
    yield c.macro("max_length", most)


def _streaming(c: CNames, hop: int) -> Iterator[str]:
    yield "/* Each call takes this many time steps of a stream. */"
    yield c.macro("hop", hop)


def _errors(c: CNames, errors: Mapping[str, str]) -> Iterator[str]:
    yield "/* A function returns 0, or one of these. Its outputs then mean nothing. */"
    for code, (name, meaning) in enumerate(errors.items(), 1):
        yield f"{c.macro(name, code)} /* {meaning} */"


def _paragraph(text: str) -> list[str]:
    lines = textwrap.wrap(text, 97, initial_indent="/* ", subsequent_indent="   ")
    return [*lines[:-1], lines[-1] + " */"]
