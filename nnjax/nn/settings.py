"""Layers as plain data, for configs and model files: `{"type": ..., field: value}`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjax.errors import NnjaxError, UnregisteredError, listing, located, unknown
from nnjax.limits import require_count, require_shallow
from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import BUILT_IN, Layer
from nnjax.nn.sequential import Sequential

Types = Mapping[str, type[Layer]]

_WIRING = ("inputs", "shares")


def from_settings(settings: Any, *, saved: bool = False) -> Layer:
    """A config may leave `nnjax.` off a built-in type. What was `saved` in a file never does."""
    require_shallow(settings)
    require_count(_listed(settings), "layers")  # before the time is spent on making them
    bare = {} if saved else {name.removeprefix(BUILT_IN): k for name, k in Layer.types.items()}
    network = _layer(settings, bare | Layer.types)
    require_few_layers(network)
    return network


def require_few_layers(network: Layer) -> None:
    """A shared part counts at each use, since parts within parts can double at every level."""
    waiting, count = [network], 0
    while waiting:
        layer = waiting.pop()
        wrapped = (value for value in vars(layer).values() if isinstance(value, Layer))
        inner = list(layer._chain().values() or wrapped)
        waiting += inner
        require_count(count := count + (not inner), "layers")


def _listed(value: Any) -> int:
    """Containers and wrappers count only by what they hold."""
    if isinstance(value, Mapping):
        return max(_listed(list(value.values())), 1)
    return sum(map(_listed, value)) if isinstance(value, list) else 0


def is_wired(settings: Any) -> bool:
    """Whether a layer's table also says how it is wired into a graph."""
    return isinstance(settings, Mapping) and bool(_wiring(settings, Layer.types))


def _layer(settings: Any, types: Types) -> Layer:
    if not isinstance(settings, Mapping) or "type" not in settings:
        found = f"the keys {listing(settings)}" if isinstance(settings, Mapping) else repr(settings)
        raise NnjaxError(f'a layer needs a `type`, as in {{ type = "flatten" }}; found {found}.')
    if not isinstance(settings["type"], str) or settings["type"] not in types:
        shown = (name for name in types if name.removeprefix(BUILT_IN) not in types.keys() - {name})
        is_users = not str(settings["type"]).startswith(BUILT_IN)
        error = unknown("layer type", settings["type"], sorted(shown))
        raise UnregisteredError(*error.args) if is_users else error
    kind = types[settings["type"]]
    fields = _fields(kind)
    values = {key: value for key, value in settings.items() if key != "type"}
    for key in values:
        if key not in fields:
            raise unknown(f"{kind.type_name} key", key, fields)
    for key, field in fields.items():
        if key not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise NnjaxError(f"{kind.type_name} needs the key `{key}`. Add it.")
    # A subclass that adds no field is made as its container is, whatever its constructor takes.
    base = next(base for base in kind.__mro__ if "__dataclass_fields__" in vars(base))
    if base not in (Sequential, Graph):
        return kind(**{key: _from_plain(value, key, types) for key, value in values.items()})
    listed, layers = values.pop("layers"), []
    for i, member in enumerate(listed if isinstance(listed, list) else [listed]):
        with located(f"layers[{i}]"):
            layers.append(_member(member, types) if base is Graph else _layer(member, types))
    container: Any = object.__new__(kind)
    base.__init__(container, *layers, **values)
    return container


def _member(settings: Any, types: Types) -> Layer:
    """In a graph, a layer's own table may hold the keys of its `Node`."""
    wiring = _wiring(settings, types) if isinstance(settings, Mapping) else {}
    if not wiring:
        return _layer(settings, types)
    own = {key: value for key, value in settings.items() if key not in wiring}
    if "shares" in wiring and own.keys() <= {"name"}:
        return Node(**wiring, **own)
    return Node(_layer(own, types), **wiring)


def _wiring(settings: Mapping[str, Any], types: Types) -> dict[str, Any]:
    fields = _fields(types.get(str(settings.get("type")), Layer))
    return {key: settings[key] for key in _WIRING if key in settings and key not in fields}


def _fields(kind: type[Layer]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind) if field.init}


def _from_plain(value: Any, place: str, types: Types) -> Any:
    if isinstance(value, list):
        return tuple(_from_plain(item, f"{place}[{i}]", types) for i, item in enumerate(value))
    if isinstance(value, Mapping):
        with located(place):
            return _layer(value, types)
    if isinstance(value, int) and value.bit_length() > 64:
        raise NnjaxError(f"{place} has more than 64 bits. Give a smaller number.")
    return value


def to_settings(layer: Layer) -> dict[str, Any]:
    layer._require_rewritable()
    if Layer.types.get(layer._saved_name(), Layer).__qualname__ != type(layer).__qualname__:
        raise _not_data(layer._default_name())
    settings = {"type": layer._saved_name()}
    for field in dataclasses.fields(layer):
        value = getattr(layer, field.name)
        # An initialiser has done its work by the time there are weights to save.
        if field.init and not (field.name.endswith("_initializer") and callable(value)):
            settings[field.name] = _to_plain(value, f"{layer.type_name}.{field.name}")
    return settings


def _to_plain(value: Any, place: str) -> Any:
    if isinstance(value, Layer):
        return to_settings(value)
    if isinstance(value, tuple):
        return [_to_plain(item, place) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise _not_data(place)


def _not_data(place: str) -> NnjaxError:
    return NnjaxError(
        f"the network holds Python code ({place}), which a model file cannot. Use a built-in "
        "layer, or a subclass of nnjax.nn.Layer with a name of its own whose fields are numbers, "
        "text, tuples or layers."
    )
