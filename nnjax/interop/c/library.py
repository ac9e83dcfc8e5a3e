"""The kernels in `kernels/*.c`, cut into definitions so that a file holds only those it reaches.

All files share one namespace. A definition is a paragraph at the top level: a function, a type,
a macro, a table, or a whole `#if` block. One whose name has a `T` or a `U` between underscores or
at its end is a template: a use of `cast_int8_to_float32` makes that from `cast_T_to_U`.
"""

import functools
import importlib.resources
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

C_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "bool": "uint8_t",
    "int4": "int8_t",  # two to a byte
} | {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")
_PARAMETER = re.compile(r"(?<=_)([TU])(?=_|\b)")
_DEFINED = re.compile(
    r"^#\s*define (\w+)|^(?:\}|typedef [^{;(]*) ?\b(\w+);|^typedef [^{;(]*\(\*(\w+)\)"
    r"|^(?:static|NNJAX_\w+)\b(?:__attribute__\(\(.*?\)\)|NNJAX_\w+\(\w*\)|[^(\[=])*?"
    r"\b(?!__attribute__|NNJAX_)(\w+)(?:[(\[]| =)",
    re.MULTILINE,
)


class Definition(NamedTuple):
    """A paragraph of C, the names that it defines, and the standard headers of its file."""

    text: str
    names: tuple[str, ...]
    headers: tuple[str, ...]


class Field(NamedTuple):
    """A member of a struct. `length` is the text in its brackets, if it is an array."""

    name: str
    type: str
    is_pointer: bool
    length: str


def reachable(names: Iterable[str]) -> list[Definition]:
    """The definitions of these names and of all that they use, each before its first use."""
    seen, found = set[Definition](), list[Definition]()

    def visit(name: str) -> None:
        if (definition := find(name)) and definition not in seen:
            seen.add(definition)
            for used in identifiers(definition.text):
                visit(used)
            found.append(definition)

    for name in names:
        visit(name)
    return found


@functools.cache
def find(name: str) -> Definition | None:
    """The definition of a name, which is made from a template if it has none of its own."""
    definitions = _definitions()
    if name in definitions:
        return definitions[name]
    for pattern, template in _templates():
        if match := pattern.fullmatch(name):
            text = _instantiate(template.text, match.groupdict())
            return Definition(text, _names_in(text), template.headers)
    return None


@functools.cache
def fields_of(type: str) -> tuple[Field, ...]:
    """The members of a struct type, in order."""
    definition = find(type)
    assert definition, f"no kernel file defines {type}"
    body = re.search(rf"\{{([^{{}}]*)\}} {type};", _COMMENT.sub("", definition.text))
    assert body, f"{type} is not a plain struct"
    fields = []
    for declaration in body[1].split(";")[:-1]:
        base, declarators = declaration.replace("const ", "").split(None, 1)
        for pointer, name, length in re.findall(r"(\*?)\s*(\w+)((?:\[.*?\])*)", declarators):
            is_pointer = bool(pointer) or base.endswith("*")
            fields.append(Field(name, base.rstrip("*"), is_pointer, length[1:-1]))
    return tuple(fields)


def identifiers(text: str) -> list[str]:
    return list(dict.fromkeys(_IDENTIFIER.findall(_COMMENT.sub("", text))))


@functools.cache
def _definitions() -> dict[str, Definition]:
    definitions: dict[str, Definition] = {}
    folder = importlib.resources.files("nnjax.interop.c") / "kernels"
    for file in sorted(folder.iterdir(), key=lambda file: file.name):
        paragraphs = list(_paragraphs(file.read_text("ascii"))) if file.name.endswith(".c") else []
        includes = (text for text in paragraphs if text.startswith("#include"))
        headers = tuple(re.findall(r"#include <(.*)>", "\n".join(includes)))
        for text in paragraphs:
            definition = Definition(text, _names_in(text), headers)
            for name in definition.names:
                assert name not in definitions, f"{file.name} defines {name} again"
                definitions[name] = definition
    return definitions


@functools.cache
def _templates() -> list[tuple[re.Pattern[str], Definition]]:
    any_type = rf"(?P<\1>{'|'.join(C_TYPES)})"
    return [
        (re.compile(_PARAMETER.sub(any_type, name)), definition)
        for name, definition in _definitions().items()
        if _PARAMETER.search(name) and not name.isupper()
    ]


def _instantiate(text: str, dtypes: dict[str, str]) -> str:
    """Put types in place of `T` and `U`, of `T_MIN` and `T_MAX`, and of the `_T` in names."""

    def replace(match: re.Match[str]) -> str:
        word = match[0]
        if word in dtypes:
            return C_TYPES[dtypes[word]]
        if word[0] in dtypes and word[1:] in ("_MIN", "_MAX"):
            limit = dtypes[word[0]].upper() + word[1:]
            return "0" if re.fullmatch(r"UINT\d+_MIN", limit) else limit
        return word if word.isupper() else _PARAMETER.sub(lambda own: dtypes[own[0]], word)

    return _IDENTIFIER.sub(replace, text)


def _names_in(text: str) -> tuple[str, ...]:
    code = _COMMENT.sub("", text)
    names = ["".join(groups) for groups in _DEFINED.findall(code)]
    for members in re.findall(r"^(?:typedef )?enum \{(.*?)\}", code, re.MULTILINE | re.DOTALL):
        names += [member.split()[0] for member in members.split(",") if member.strip()]
    return tuple(dict.fromkeys(names))


def _paragraphs(text: str) -> Iterator[str]:
    """Split a file at the empty lines that lie outside any braces, `#if` block or comment."""
    lines, conditions, in_braces, in_comment = list[str](), 0, False, False
    for line in [*text.splitlines(), ""]:
        if line or conditions or in_braces or in_comment:
            lines.append(line)
        elif lines:
            yield "\n".join(lines)
            lines = []
        conditions += bool(re.match(r"#\s*if", line)) - bool(re.match(r"#\s*endif", line))
        in_braces = line.endswith("{") or (in_braces and not line.startswith("}"))
        in_comment = line.rfind("/*") > line.rfind("*/") or (in_comment and "*/" not in line)
