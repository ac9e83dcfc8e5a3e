"""The model file: safetensors, with the network as JSON in its metadata."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from nnjax.errors import (
    NnjaxError,
    UnregisteredError,
    listing,
    located,
    require_choice,
    require_integer,
    require_version,
    unknown,
)
from nnjax.formats.encoded import FLOAT_TYPES, is_encoded, is_float
from nnjax.formats.prepared import require_unstacked
from nnjax.formats.registry import FORMATS, from_arrays, in_file_form
from nnjax.formats.targets import find_target
from nnjax.limits import require_modest, require_shallow
from nnjax.nn.model import Example, Model, require_model
from nnjax.nn.settings import from_settings, require_few_layers, to_settings
from nnjax.nn.stored_task import task_fields, task_from
from nnjax.patterns import map_named, named_leaves

VERSION = 2
# The task's fields that version 2 added. A file without them says 1, so older releases read it.
_SINCE_VERSION_2 = ("categories", "fills")


def to_safetensors(model: Model) -> bytes:
    require_model(model)
    tensors = named_leaves({"params": in_file_form(model.params), "state": model.state})
    # safetensors writes a strided array's memory, not its values.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(contiguous, {"nnjax": json.dumps(describe(model))})


def describe(model: Model) -> dict[str, Any]:
    """All of a model but its arrays, as JSON values."""
    weights = named_leaves(model.params, is_encoded)
    for name, weight in weights.items():
        with located(name):
            require_unstacked(weight)
    encoded = {
        name: {"format": weight.format, **weight.options}
        for name, weight in weights.items()
        if is_encoded(weight)
    }
    network = to_settings(model.network)
    require_shallow(network)  # so that what is written can be read
    require_few_layers(model.network)
    fields = task_fields(model.task).items()
    task = {name: value for name, value in fields if value or name not in _SINCE_VERSION_2}
    pruned = [name for name in model.pruned if name in weights]
    holdout = model.task.holdout and dataclasses.asdict(model.task.holdout)
    optional = {"pruned": pruned, "holdout": holdout, "export_target": model.export_target}
    return {
        "version": 2 if task.keys() & _SINCE_VERSION_2 else 1,
        "network": network,
        "inputs": _describe_inputs(model.example.structure.unflatten(model.example.arrays)),
        "precision": model.precision,
        "encoded": encoded,
        "task": task,
    } | {name: value for name, value in optional.items() if value}


def read_safetensors(path: Path) -> Model:
    with reporting_damage("damaged, or not a model file"):
        with safetensors.safe_open(path, framework="flax") as file:
            metadata = file.metadata() or {}
            if "nnjax" not in metadata:
                raise NnjaxError("it holds tensors but no network. Give a file that nnjax wrote.")
            description = json.loads(metadata["nnjax"])
            template = template_of(description)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return filled(template, tensors, description["encoded"])


@contextlib.contextmanager
def reporting_damage(finding: str) -> Iterator[None]:
    """A description steers the tracing of its network, so damage can surface as any error."""
    try:
        yield
    except (MemoryError, NnjaxError, OSError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise NnjaxError(f"{finding} ({cause}). Copy or export it again.") from None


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
    return dataclasses.replace(template, pruned=pruned, export_target=target)


def filled(template: Model, tensors: dict[str, Any], encoded: dict[str, Any]) -> Model:
    trees = {"params": template.params, "state": template.state}
    wanted = named_leaves(trees)
    for name, weight in named_leaves(template.params).items():
        if name in encoded:
            prefix = f"params/{name}/"
            own = [key for key in tensors if key.startswith(prefix)]
            arrays = {key.removeprefix(prefix): tensors.pop(key) for key in own}
            with located(name):
                tensors[prefix[:-1]] = from_arrays(
                    shape=weight.shape, arrays=arrays, **encoded[name]
                )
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
    require_modest("an input", node["shape"])
    return jax.ShapeDtypeStruct((1, *node["shape"]), jnp.dtype(node["dtype"]))
