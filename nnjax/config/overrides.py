"""Changing a config's keys, as `--set section.key=value` does."""

import copy
import re
from typing import Any

from nnjax.config.syntax import InvalidSyntaxError, parse_toml
from nnjax.errors import NnjaxError, require_choice

# What a plain value becomes when `--set` gives it a further key.
_SHORT_FOR = {"precision": "compute", "schedule": "type", "train": "path", "validation": "path"}


def apply_override(override: str, settings: dict[str, Any]) -> None:
    keys, equals, text = override.partition("=")
    if not equals or not keys.strip():
        raise NnjaxError("write it as section.key=value, such as train.epochs=10.")
    *parents, last = keys.strip().split(".")
    node: Any = settings
    for key in parents:
        at = _position(node, key)
        if isinstance(node, dict) and not isinstance(node.get(at), dict | list):
            is_short = key in _SHORT_FOR and isinstance(node.get(at), str)
            node[at] = {_SHORT_FOR[key]: node[at]} if is_short else {}
        # Copying keeps the change from the other users of a YAML anchor.
        node[at] = copy.copy(node[at])
        node = node[at]
    node[_position(node, last)] = _value(text.strip())


def _position(node: Any, key: str) -> Any:
    """In a list of layers, a key is a position or a layer's `name`."""
    if isinstance(node, dict):
        return key
    items = node if isinstance(node, list) else []
    positions = {str(i): i for i in range(len(items))}
    positions |= {
        item["name"]: i
        for i, item in enumerate(items)
        if isinstance(item, dict) and isinstance(item.get("name"), str)
    }
    require_choice("item", key, positions)
    return positions[key]


def _value(text: str) -> Any:
    """A TOML value. Anything else is text, so that names need no quotes."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except InvalidSyntaxError as error:
        if text.startswith(("[", "{")):
            raise NnjaxError(
                f'not a TOML value ({error}). Text in a list or table needs quotes: ["a", "b"].'
            ) from None
        return {"True": True, "False": False}.get(
            text, float(text) if re.fullmatch(r"\.\d+", text) else text
        )
