"""Layers as plain data, and the model file: safetensors with that data as JSON in its metadata."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import (
    NnjaxError,
    UnregisteredError,
    listing,
    located,
    require_choice,
    require_integer,
    require_keys,
    require_version,
    unknown,
)
from nnjax.formats.encoded import FLOAT_TYPES, is_encoded, is_float
from nnjax.formats.prepared import require_unstacked
from nnjax.formats.registry import FORMATS, from_arrays, in_file_form
from nnjax.limits import require_count, require_max_size, require_shallow
from nnjax.nn.containers import Sequential
from nnjax.nn.graph import Graph, Node
from nnjax.nn.inputs import Example
from nnjax.nn.interface import Interface
from nnjax.nn.layer import ADDED_LATER, BUILT_IN, Layer
from nnjax.nn.model import Model, require_model
from nnjax.nn.scan import StepInputs
from nnjax.nn.task import FIELDS, task_fields, task_from
from nnjax.patterns import map_named, named_leaves
from nnjax.targets.runtimes import find_target

Types = Mapping[str, type[Layer]]

VERSION = 2
# The task's fields that version 2 added. A file without them says 1, so older releases read it.
_SINCE_VERSION_2 = FIELDS[FIELDS.index("categories") :]
# The metadata of a file that holds some weights and no network.
WEIGHTS_KEY = "nnjax_weights"
WIRING = ("inputs", "shares")


def to_safetensors(model: Model) -> bytes:
    require_model(model)
    trees = {"params": in_file_form(model.params), "state": model.state}
    return safetensors_of(trees, {"nnjax": json.dumps(describe(model))})


def safetensors_of(tree: Any, metadata: dict[str, str]) -> bytes:
    import safetensors.numpy  # training needs only JAX and Optax

    tensors = named_leaves(tree)
    # safetensors writes a strided array's memory, not its values.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata)


def read_safetensors(path: Path) -> Model:
    import safetensors

    with reporting_damage("damaged, or not a model file"):
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if "nnjax" not in metadata:
                raise NnjaxError(
                    "it holds tensors but no network. Give a model file, with this as its weights."
                )
            description = json.loads(metadata["nnjax"])
            template = template_of(description)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return fill_template(template, jax.device_put(tensors), description["encoded"])


def describe(model: Model) -> dict[str, Any]:
    """Describe all of a model but its arrays, as JSON values."""
    weights = named_leaves(model.params, is_encoded)
    encoded = encoded_options(weights)
    network = to_settings(model.network)
    require_shallow(network)  # so that what is written can be read
    require_few_layers(model.network)
    fields = task_fields(model.task).items()
    task = {name: value for name, value in fields if value or name not in _SINCE_VERSION_2}
    pruned = [name for name in model.pruned if name in weights]
    holdout = model.task.holdout and dataclasses.asdict(model.task.holdout)
    optional = {"pruned": pruned, "holdout": holdout, "export_target": model.export_target}
    optional["interface"] = model.interface.to_json() if model.interface else None
    return {
        "version": 2 if task.keys() & _SINCE_VERSION_2 else 1,
        "network": network,
        "inputs": _describe_inputs(model.example.structure.unflatten(model.example.arrays)),
        "precision": model.precision,
        "encoded": encoded,
        "task": task,
    } | {name: value for name, value in optional.items() if value}


def encoded_options(weights: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `from_arrays` needs for each encoded weight, by its name."""
    encoded = {}
    for name, weight in weights.items():
        with located(name):
            require_unstacked(weight)
        if is_encoded(weight):
            encoded[name] = {"format": weight.format, **weight.options}
    return encoded


def template_of(description: dict[str, Any]) -> Model:
    """The model that a description stands for, with shapes in place of arrays."""
    require_version(description["version"], VERSION)
    try:
        network = from_settings(description["network"], saved=True)
        require_choice("precision", description["precision"], FLOAT_TYPES)
        task = task_from(description["task"], description.get("holdout"))
        target = find_target(description.get("export_target")).name
    except UnregisteredError as error:
        raise UnregisteredError(
            f"{error} A layer of your own must be imported before loading."
        ) from None
    except NnjaxError as error:
        raise NnjaxError(f"{error} The file is damaged, or comes from a newer nnjax.") from None
    for options in description["encoded"].values():
        if options["format"] not in FORMATS:
            raise UnregisteredError(
                f"{unknown('format', options['format'], FORMATS)} A format of your own must be "
                "registered before loading. Otherwise the file is damaged, or comes from a newer "
                "nnjax."
            )
    require_shallow(description["inputs"])
    arrays, structure = jax.tree.flatten(_read_inputs(description["inputs"]))

    def create() -> Model:
        model = Model.create(network, *Example(structure, tuple(arrays)).zeros())
        return dataclasses.replace(model, precision=description["precision"], task=task)

    template = jax.eval_shape(create)
    weights, pruned = named_leaves(template.params), tuple(description.get("pruned", ()))
    if strangers := [repr(name) for name in pruned if name not in weights]:
        raise NnjaxError(f"it lists {listing(strangers)} as pruned weights. Export it again.")
    interface = (
        Interface.from_json(description["interface"]) if "interface" in description else None
    )
    return dataclasses.replace(template, pruned=pruned, export_target=target, interface=interface)


def fill_template(template: Model, tensors: dict[str, Any], encoded: dict[str, Any]) -> Model:
    """Put a file's tensors in place of the template's shapes, checking that they fit."""
    trees = {"params": template.params, "state": template.state}
    wanted = named_leaves(trees)
    for name, weight in named_leaves(template.params).items():
        if name in encoded:
            prefix = f"params/{name}/"
            own = [key for key in tensors if key.startswith(prefix)]
            arrays = {key.removeprefix(prefix): tensors.pop(key) for key in own}
            with located(name):
                weight = from_arrays(shape=weight.shape, arrays=arrays, **encoded[name])
            tensors[f"params/{name}"] = weight
    problems = [f"{name} is missing" for name in wanted if name not in tensors]
    for name, found in tensors.items():
        if name not in wanted:
            problems.append(f"{name} belongs to no layer")
        elif is_encoded(found):
            continue
        elif found.shape != wanted[name].shape:
            problems.append(f"{name} has shape {found.shape}, not {wanted[name].shape}")
        elif found.dtype != wanted[name].dtype and not (is_float(found) and is_float(wanted[name])):
            problems.append(f"{name} is {found.dtype}, not {wanted[name].dtype}")
    if problems:
        raise NnjaxError(
            f"its tensors do not fit its network: {listing(problems)}. Export it again."
        )
    return dataclasses.replace(template, **map_named(lambda name, _: tensors[name], trees))


@contextlib.contextmanager
def reporting_damage(finding: str) -> Iterator[None]:
    """Report any unexpected error as a damaged file, since tracing a bad network can raise any."""
    try:
        yield
    except (MemoryError, NnjaxError, OSError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise NnjaxError(f"{finding} ({cause}). Copy or export it again.") from None


def to_settings(layer: Layer) -> dict[str, Any]:
    """A layer as plain data, which `from_settings` reads back."""
    layer._require_rewritable()
    if Layer.types.get(layer._saved_name(), Layer).__qualname__ != type(layer).__qualname__:
        raise _not_data(layer._default_name())
    settings = {"type": layer._saved_name()}
    for field in dataclasses.fields(layer):
        value = getattr(layer, field.name)
        if field.metadata.get(ADDED_LATER) and value == field.default:
            continue
        # An initialiser has done its work by the time there are weights to save.
        if field.init and not (field.name.endswith("_initializer") and callable(value)):
            settings[field.name] = _to_plain(value, f"{layer.type_name}.{field.name}")
    return settings


def from_settings(settings: Any, *, saved: bool = False, first: Sequence[Layer] = ()) -> Layer:
    """Build a network from plain data: the tables of a config, or those `saved` in a file.

    A config may leave `nnjax.` off a built-in type. A file never does. The `first` layers go before
    those that the outermost container lists.
    """
    require_shallow(settings)
    require_count(_count_layers(settings), "layers")  # before the time is spent on making them
    bare = {} if saved else {name.removeprefix(BUILT_IN): k for name, k in Layer.types.items()}
    network = _layer(settings, bare | Layer.types, first)
    require_few_layers(network)
    return network


def is_wired(settings: Any) -> bool:
    """Whether a layer's table also says how it is wired into a graph."""
    return isinstance(settings, Mapping) and bool(_wiring(settings, Layer.types))


def layer_keys(kind: type[Layer]) -> tuple[list[str], list[str]]:
    """The keys that a layer's table may have, and those of them that it must have."""
    fields = [field for field in dataclasses.fields(kind) if field.init]
    required = (own for own in fields if own.default is own.default_factory is dataclasses.MISSING)
    return [field.name for field in fields], [field.name for field in required]


def require_few_layers(network: Layer) -> None:
    """Enforce the limit on layers, counting each use, since nested sharing can double them."""
    waiting, count = [network], 0
    while waiting:
        layer = waiting.pop()
        wrapped = (value for value in vars(layer).values() if isinstance(value, Layer))
        inner = [] if type(layer) is StepInputs else list(layer._chain().values() or wrapped)
        waiting += inner
        require_count(count := count + (not inner), "layers")


def _count_layers(value: Any) -> int:
    """Count the leaf layers in plain data, before any is built."""
    if isinstance(value, Mapping):
        return max(_count_layers(list(value.values())), 1)
    return sum(map(_count_layers, value)) if isinstance(value, list) else 0


def _layer(settings: Any, types: Types, first: Sequence[Layer] = ()) -> Layer:
    if not isinstance(settings, Mapping) or "type" not in settings:
        found = f"the keys {listing(settings)}" if isinstance(settings, Mapping) else repr(settings)
        raise NnjaxError(f'a layer needs a `type`, as in {{ type = "flatten" }}; found {found}.')
    if not isinstance(settings["type"], str) or settings["type"] not in types:
        shown = (name for name in types if name.removeprefix(BUILT_IN) not in types.keys() - {name})
        is_users = not str(settings["type"]).startswith(BUILT_IN)
        error = unknown("layer type", settings["type"], sorted(shown))
        raise UnregisteredError(*error.args) if is_users else error
    kind = types[settings["type"]]
    values = {key: value for key, value in settings.items() if key != "type"}
    require_keys(kind.type_name, values, *layer_keys(kind))
    # A subclass that adds no field is made as its container is, whatever its constructor takes.
    base = next(base for base in kind.__mro__ if "__dataclass_fields__" in vars(base))
    if base not in (Sequential, Graph):
        return kind(**{key: _from_plain(value, key, types) for key, value in values.items()})
    listed, layers = values.pop("layers"), list(first)
    for i, member in enumerate(listed if isinstance(listed, list) else [listed]):
        with located(f"layers[{i}]"):
            layers.append(_member(member, types) if base is Graph else _layer(member, types))
    container: Any = object.__new__(kind)
    base.__init__(container, *layers, **values)
    return container


def _member(settings: Any, types: Types) -> Layer:
    """Build a member of a graph, whose table may also hold the keys of its `Node`."""
    wiring = _wiring(settings, types) if isinstance(settings, Mapping) else {}
    if not wiring:
        return _layer(settings, types)
    own = {key: value for key, value in settings.items() if key not in wiring}
    if "shares" in wiring and own.keys() <= {"name"}:
        return Node(**wiring, **own)
    return Node(_layer(own, types), **wiring)


def _wiring(settings: Mapping[str, Any], types: Types) -> dict[str, Any]:
    known, _ = layer_keys(types.get(str(settings.get("type")), Layer))
    return {key: settings[key] for key in WIRING if key in settings and key not in known}


def _from_plain(value: Any, place: str, types: Types) -> Any:
    if isinstance(value, list):
        return tuple(_from_plain(item, f"{place}[{i}]", types) for i, item in enumerate(value))
    if isinstance(value, Mapping):
        with located(place):
            return _layer(value, types)
    if isinstance(value, int) and value.bit_length() > 64:
        raise NnjaxError(f"{place} has more than 64 bits. Give a smaller number.")
    return value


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


def _describe_inputs(node: Any) -> Any:
    if isinstance(node, tuple):
        return [_describe_inputs(item) for item in node]
    if isinstance(node, dict):
        return {"named": {name: _describe_inputs(item) for name, item in node.items()}}
    return {"shape": node.shape[1:], "dtype": node.dtype.name}


def _read_inputs(node: Any) -> Any:
    if isinstance(node, list):
        return tuple(map(_read_inputs, node))
    if "named" in node:
        return {name: _read_inputs(item) for name, item in node["named"].items()}
    for size in node["shape"]:
        require_integer("each size of an input", size, least=0)
    require_max_size("an input", node["shape"])
    return jax.ShapeDtypeStruct((1, *node["shape"]), jnp.dtype(node["dtype"]))
