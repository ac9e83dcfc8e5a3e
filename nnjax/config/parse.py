"""Parsing TOML, YAML and `--set` overrides into plain values, within the size limits."""

import copy
import datetime
import itertools
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from nnjax.config.schema import is_turned_off
from nnjax.errors import NnjaxError, require_choice
from nnjax.filesystem import read_text
from nnjax.limits import MAX_NESTING, require_config_size, require_shallow, too_deep

PARSED_SUFFIXES = (".toml", ".yaml", ".yml")
# The key that a plain value stands for, when an override turns it into a table.
SHORT_FOR = {"precision": "compute", "schedule": "type", "train": "path", "validation": "path"}

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_NESTING}}}")
_PLAIN_TAGS = ("null", "bool", "int", "float", "str", "timestamp", "seq", "map")


class InvalidSyntaxError(NnjaxError):
    """Text that is not valid TOML or YAML. The message gives the problem and its line."""


def parse_file(path: Path) -> dict[str, Any]:
    """Read the settings in a .toml or .yaml file."""
    require_config_size(path.stat().st_size)
    text, suffix = read_text(path), path.suffix.lower()
    try:
        settings = parse_toml(text) if suffix == ".toml" else parse_yaml(text)
    except InvalidSyntaxError as error:
        raise NnjaxError(f"not valid {suffix[1:].upper()}: {error}. {_advice(text)}") from None
    if not isinstance(settings, dict):
        raise NnjaxError("the file holds no keys. A config needs at least [data] and [model].")
    return settings


def parse_toml(text: str) -> dict[str, Any]:
    if _LONG_DOTTED_KEY.search(text):  # tomllib's time and memory are quadratic in its length
        raise too_deep()
    try:
        settings = tomllib.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise InvalidSyntaxError(str(error)) from None
    return _require_supported(settings)


def parse_yaml(text: str) -> Any:
    try:
        settings = yaml.load(text, _Loader)
    except NnjaxError:
        raise
    except yaml.MarkedYAMLError as error:
        parts = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
        raise InvalidSyntaxError(", ".join(_at(*part) for part in parts if part[0])) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InvalidSyntaxError(f"line {line} has the character {error.character:#x}") from None
    except (OverflowError, ValueError) as error:
        raise InvalidSyntaxError(str(error)) from None
    return _require_supported(settings)


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def is_short_form(key: str, value: Any) -> bool:
    """Whether a value stands for a table that has only the key `SHORT_FOR[key]`."""
    return key in SHORT_FOR and isinstance(value, str | list if SHORT_FOR[key] == "path" else str)


def apply_override(override: str, settings: dict[str, Any]) -> None:
    """Change `settings` in place, as `--set section.key=value` asks."""
    keys, equals, text = override.partition("=")
    if not equals or not keys.strip():
        raise NnjaxError("write it as section.key=value, such as train.epochs=10.")
    *parents, last = keys.strip().split(".")
    node: Any = settings
    for key, inner in itertools.pairwise([*parents, last]):
        at = _position(node, key)
        if isinstance(node, dict) and is_short_form(key, node.get(at)) and not inner.isdecimal():
            node[at] = {SHORT_FOR[key]: node[at]}
        elif isinstance(node, dict) and not isinstance(node.get(at), dict | list):
            node[at] = {}
        # Copy, so that other uses of the same YAML anchor stay unchanged.
        node[at] = copy.copy(node[at])
        node = node[at]
    value = parse_value(text.strip())
    node[_position(node, last)] = None if is_turned_off([*parents, last], value) else value


def _advice(text: str) -> str:
    """Point out curly quotes and the like, which come with text pasted from a web page."""
    found = re.search(r"(?m)^[^#\n]*?(```|[\xa0\u2018\u2019\u201c\u201d])", text)
    if not found:
        return "Fix the syntax there."
    line, mark = text.count("\n", 0, found.end()) + 1, found[1]
    if mark == "```":
        return f"Remove the ``` of line {line}."
    name = unicodedata.name(mark).lower()
    return f"Line {line} has a {name}. Replace it with the ASCII character."


def _position(node: Any, key: str) -> Any:
    """The index that a key selects. In a list, a key is a position or a layer's `name`."""
    if isinstance(node, dict):
        return key
    items = node if isinstance(node, list) else []
    positions = {str(i): i for i in range(len(items))}
    for i, item in enumerate(items):
        if isinstance(item, dict) and isinstance(item.get("name"), str):
            positions[item["name"]] = i
    require_choice("item", key, positions)
    return positions[key]


def parse_value(text: str) -> Any:
    """Parse a TOML value. Anything else is taken as text, so that names need no quotes."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except InvalidSyntaxError as error:
        if text.startswith(("[", "{")) and not re.match(r"\{\w+(:d)?\}.", text):  # a path template
            raise NnjaxError(
                f'not a TOML value ({error}). Text in a list or table needs quotes: ["a", "b"].'
            ) from None
    if re.fullmatch(r"\.\d+", text):
        return float(text)
    return {"True": True, "False": False}.get(text, text)


def _require_supported(settings: Any) -> Any:
    require_shallow(settings)
    _require_plain(settings, "")
    return settings


def _require_plain(value: Any, place: str) -> None:
    """Reject dates and huge integers, which no key takes and later checks do not expect."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _require_plain(item, f"{place}.{key}" if place else str(key))
    elif isinstance(value, int) and value.bit_length() > 64:
        raise NnjaxError(f"{place} has more than 64 bits. Give a smaller number.")
    elif isinstance(value, datetime.date | datetime.time):
        raise InvalidSyntaxError(f"{place} is {value}, a date or time; put text in quotes")


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads 1e-3 as a number and keys as text, and rejects repeated keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._size = 0, 0
        self._sizes: dict[yaml.Node, int] = {}
        self._extends = False

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforce the limits on depth and size, counting each alias at its expanded size."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._size
        if self._depth > MAX_NESTING:
            raise too_deep()
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._size += max(len(node.value), 1) if isinstance(node, yaml.ScalarNode) else 1
            self._sizes[node] = self._size - before
        elif node in self._sizes:
            self._size += self._sizes[node]
        else:
            raise _invalid(node, "an alias is within its own anchor")
        require_config_size(self._size, ", once its aliases are written out")
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
            raise _invalid(node, f"a config cannot hold a {node.tag} value")
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError):  # as for `!!bool maybe`
            raise _invalid(node, f"the value is not a valid {node.tag}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        self._extends |= any(key.value == "extends" for key, _ in pairs)
        for key, value in pairs:
            if not isinstance(key, yaml.ScalarNode):
                raise _invalid(key, "a key is a list or table")
            if key.value in seen:
                raise _invalid(key, f"the key {key.value!r} is repeated")
            # YAML reads nothing as null, which would silently remove what the key inherits.
            if self._extends and value.tag.endswith(":null") and not value.value:
                raise _invalid(key, f"{key.value!r} needs a value, or null to remove it,")
            seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def _invalid(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _at(problem: str | None, mark: Any) -> str:
    return f"{problem} at line {mark.line + 1}, column {mark.column + 1}" if mark else str(problem)
