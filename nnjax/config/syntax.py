"""TOML and YAML text as plain values, within the limits."""

import datetime
import re
import tomllib
from typing import Any

import yaml

from nnjax.errors import NnjaxError
from nnjax.limits import MOST_NESTING, require_config_size, require_shallow, too_deep

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MOST_NESTING}}}")


class InvalidSyntaxError(NnjaxError):
    """The parser's own words, with the line."""


def parse_toml(text: str) -> dict[str, Any]:
    if _LONG_DOTTED_KEY.search(text):  # tomllib takes time and memory by the square of its length
        raise too_deep()
    try:
        settings = tomllib.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise InvalidSyntaxError(str(error)) from None
    return _checked(settings)


def parse_yaml(text: str) -> Any:
    try:
        settings = yaml.load(text, _Loader)
    except NnjaxError:
        raise
    except (yaml.YAMLError, OverflowError, ValueError) as error:
        raise InvalidSyntaxError(
            " ".join(str(error).replace('in "<unicode string>",', "at").split())
        ) from None
    return _checked(settings)


def _checked(settings: Any) -> Any:
    require_shallow(settings)
    _require_plain(settings, "")
    return settings


def _require_plain(value: Any, place: str) -> None:
    """Both parsers give values that no key takes, and that later checks would stumble over."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _require_plain(item, f"{place}.{key}" if place else str(key))
    elif isinstance(value, int) and value.bit_length() > 64:
        raise NnjaxError(f"{place} has more than 64 bits. Give a smaller number.")
    elif isinstance(value, datetime.date | datetime.time):
        raise InvalidSyntaxError(f"{place} is {value}, a date or time, where text needs quotes")


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number and every key as text, and refuses a repeated key."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._size = 0, 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts an alias as all that it stands for, before anything is built from it."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._size
        if self._depth > MOST_NESTING:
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
            raise _invalid(node, "an alias stands within its own anchor")
        require_config_size(self._size, ", once its aliases are written out")
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
            raise _invalid(node, f"a config takes no {node.tag} value")
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError):  # as for `!!bool maybe`
            raise _invalid(node, f"the value is no {node.tag}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise _invalid(key, "a key is a list or table")
            if key.value in seen:
                raise _invalid(key, f"the key {key.value!r} is repeated")
            seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


_PLAIN_TAGS = ("null", "bool", "int", "float", "str", "timestamp", "seq", "map")

_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def _invalid(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
