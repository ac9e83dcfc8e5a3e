"""Letting `jax.export` serialise functions that take or return encoded weights."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax.export


def register_for_export(kind: Any) -> None:
    """Register a class that `jax.tree_util.register_dataclass` is about to make a pytree.

    Its static fields must be JSON values, or named tuples of those.
    """

    def build(aux_data: Sequence[Any], children: Sequence[Any]) -> Any:
        settings, arrays, values = iter(aux_data), iter(children), {}
        for field in dataclasses.fields(kind):
            value = next(settings if field.metadata.get("static") else arrays)
            is_named_tuple = field.metadata.get("static") and hasattr(field.type, "_make")
            values[field.name] = field.type(*value) if is_named_tuple else value  # type: ignore[operator]
        return kind(**values)

    # A name can be registered only once, but a notebook may define a user's format again.
    for version in range(1000):
        with contextlib.suppress(ValueError):
            jax.export.register_pytree_node_serialization(
                kind,
                serialized_name=f"nnjax.{kind.__qualname__}" + "'" * version,
                serialize_auxdata=lambda static: json.dumps(static).encode(),
                deserialize_auxdata=lambda text: _with_tuples(json.loads(text)),
                from_children=build,
            )
            return


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
