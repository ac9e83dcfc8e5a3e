"""Weights without their network: saving some of them, and loading them into a model by name."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax import host
from nnjax.errors import NnjaxError, located, require_version
from nnjax.formats.encoded import Weight, as_float32, format_of, is_encoded, is_finite, is_float
from nnjax.formats.registry import from_arrays, in_file_form, in_storage
from nnjax.formats.sparse import Sparse
from nnjax.nn.model import Model, require_model
from nnjax.nn.serialization import (
    WEIGHTS_KEY,
    encoded_options,
    reporting_damage,
    safetensors_of,
)
from nnjax.nn.task import Task, after_new_weights
from nnjax.nn.weights import mark_pruned, named_weights, pruned_weights, with_lora
from nnjax.patterns import map_named, matching, named_leaves

Patterns = str | Sequence[str]

VERSION = 1
_FACTOR = re.compile(r"(?:params/)?((?:.+?/)??)lora/(.+)/(down|up)")


class NamedArrays(NamedTuple):
    """Weights and state by name.

    Attributes:
        arrays: Each is an array or an encoded weight.
        pruned: The names of the weights whose zeros must stay.
        is_partial: Whether they are meant to replace only some of a model's.
        head: The last layer that has weights, in the model that they come from.
        classes: The names of the classes that `head` scores.
    """

    arrays: Mapping[str, Any]
    pruned: Collection[str] = ()
    is_partial: bool = False
    head: str | None = None
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Model | Mapping[str, Any]) -> "NamedArrays":
        if isinstance(source, Model):
            return cls(_arrays_of(source), pruned_weights(source), **_head_and_classes(source))
        if not isinstance(source, Mapping):
            raise NnjaxError(
                f"the weights are a {type(source).__name__}. Give a dict by name, a Model, or the "
                "path of a .safetensors."
            )
        return cls(named_leaves(dict(source), lambda x: is_encoded(x) or isinstance(x, list)))


def to_weights_file(model: Model, only: Patterns) -> bytes:
    """A .safetensors with the weights and state that patterns select, and no network."""
    require_model(model)
    arrays = _arrays_of(model)
    chosen = {name: arrays[name] for name in _selected(only, arrays)}
    weights = {_short(name): own for name, own in chosen.items() if name.startswith("params/")}
    pruned = sorted(pruned_weights(model) & weights.keys())
    description = {"version": VERSION, "encoded": encoded_options(weights), "pruned": pruned}
    description["shapes"] = {name: weight.shape for name, weight in weights.items()}
    description |= _head_and_classes(model)
    return safetensors_of(in_file_form(chosen), {WEIGHTS_KEY: json.dumps(description)})


def holds_network(path: Path) -> bool:
    """Whether there is a model file at `path`."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return "nnjax" in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def read_weights_file(path: Path) -> NamedArrays | None:
    """Read a .safetensors from `to_weights_file` or another program. None for a model file."""
    import safetensors

    with reporting_damage("damaged, or not a .safetensors file"):
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if "nnjax" in metadata:
                return None
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if WEIGHTS_KEY not in metadata:
            return NamedArrays(arrays)
        description = json.loads(metadata[WEIGHTS_KEY])
        require_version(description["version"], VERSION)
        for name, options in description["encoded"].items():
            prefix = f"params/{name}/"
            own = [key for key in arrays if key.startswith(prefix)]
            parts = {key.removeprefix(prefix): arrays.pop(key) for key in own}
            with located(name):
                shape = tuple(description["shapes"][name])
                arrays[prefix[:-1]] = from_arrays(shape=shape, arrays=parts, **options)
        head, classes = description.get("head"), tuple(map(str, description.get("classes", ())))
        pruned = tuple(description["pruned"])
        return NamedArrays(arrays, pruned, is_partial=True, head=head, classes=classes)


def with_named_arrays(model: Model, source: NamedArrays, only: Patterns | None = None) -> Model:
    """Replace a model's weights and state by name, or raise one error with every mismatch."""
    require_model(model)
    factors = {name: match for name in source.arrays if (match := _FACTOR.fullmatch(name))}
    model = _with_room_for_lora(model, source, factors, only)
    wanted = _arrays_of(model)
    given = {_full_name(name, wanted): value for name, value in source.arrays.items()}
    problems = ["two of the names stand for one weight"] * (len(given) < len(source.arrays))
    if only is not None:
        required = _selected(only, wanted)
        given = {name: given[name] for name in required if name in given}
    elif source.is_partial or (factors and len(factors) == len(given)):
        halves = (f"params/{m[1]}lora/{m[2]}/{h}" for m in factors.values() for h in ("down", "up"))
        required = [name for name in dict.fromkeys(halves) if name in wanted]
    else:
        required = list(wanted)
    problems += [f"{_short(name)} is missing" for name in required if name not in given]
    new = {}
    for name, value in given.items():
        try:
            if name not in wanted:
                raise NnjaxError("belongs to no layer")
            new[name] = _converted(value, wanted[name])
        except NnjaxError as error:
            problems.append(f"{_short(name)} {error}")
    if problems or not new:
        raise NnjaxError(
            "the weights do not fit the model:\n  "
            + "\n  ".join(problems or ["there are none"])
            + "\nRename or reshape them, or load only some, with only=PATTERN."
        )
    trees = {"params": model.params, "state": model.state}
    trees = map_named(lambda name, old: new.get(name, old), trees, is_leaf=is_encoded)
    loaded = dataclasses.replace(model, **trees, task=_task_after(model, source, new))
    replaced = {name for name in named_weights(model) if f"params/{name}" in new}
    lost = {
        name
        for name in replaced.intersection(model.pruned)
        if not _keeps_zeros(wanted[f"params/{name}"], new[f"params/{name}"])
    }
    return mark_pruned(loaded, (set(model.pruned) - lost) | replaced.intersection(source.pruned))


def _head(model: Model) -> str | None:
    return next((weight.layer for weight in reversed(named_weights(model).values())), None)


def _head_and_classes(model: Model) -> dict[str, Any]:
    """A model's class names and its last layer, unless they may belong to another output."""
    if not model.task.classes:
        return {}
    outputs = jax.tree.leaves(jax.eval_shape(lambda own: own(*own.example.zeros()), model))
    return {"head": _head(model), "classes": model.task.classes} if len(outputs) == 1 else {}


def _task_after(model: Model, source: NamedArrays, new: Collection[str]) -> Task:
    """The model's task, with the source's class names if its head has become the source's."""
    layers = {own.layer for name, own in named_weights(model).items() if f"params/{name}" in new}
    task = after_new_weights(model.task, "loading weights")
    if source.classes and source.head in layers and source.head == _head(model):
        return dataclasses.replace(task, classes=source.classes)
    return task


def _keeps_zeros(old: Weight, new: Weight) -> bool:
    return not np.asarray(as_float32(new))[np.asarray(as_float32(old)) == 0].any()


def _arrays_of(model: Model) -> dict[str, Any]:
    return named_leaves({"params": model.params, "state": model.state}, is_encoded)


def _short(name: str) -> str:
    return re.sub(r"^(params|state)/", "", name)


def _full_name(name: str, known: Collection[str]) -> str:
    """The name in `known` that `name` stands for, which may have dots in place of slashes."""
    spellings = (name, name.replace(".", "/"))
    options = (prefix + own for own in spellings for prefix in ("", "params/", "state/"))
    return next((option for option in options if option in known), name)


def _selected(only: Patterns, names: Collection[str]) -> list[str]:
    patterns = [only] if isinstance(only, str) else only
    if not (isinstance(patterns, Sequence) and patterns and all(type(p) is str for p in patterns)):
        raise NnjaxError(f"only is {only!r}. Give a pattern such as 'lora', or a list of patterns.")
    short = list(map(_short, names))
    with located("only"):
        chosen = {name for pattern in patterns for name in matching(pattern, short)}
    return [name for name in names if _short(name) in chosen]


def _with_room_for_lora(
    model: Model, source: NamedArrays, factors: Mapping[str, re.Match[str]], only: Patterns | None
) -> Model:
    """Add LoRA to each layer that has none yet, and for which factors are about to be loaded."""
    weights, ranks = named_weights(model), {}
    for name, match in factors.items():
        adapted, shape = weights.get(match[1] + match[2]), np.shape(source.arrays[name])
        is_new = adapted and adapted.output_axis and _short(name) not in weights
        if adapted and is_new and match[3] == "up" and len(shape) == 2 and shape[0]:
            ranks[adapted.layer] = shape[0]
    if only is not None and ranks:
        chosen = _selected(only, _arrays_of(with_lora(model, ranks)))
        layers = {own[1].rstrip("/") for own in map(_FACTOR.fullmatch, chosen) if own}
        ranks = {layer: rank for layer, rank in ranks.items() if layer in layers}
    return with_lora(model, ranks) if ranks else model


def _converted(value: Any, old: Any) -> Any:
    """Put a value in the format of the one that it replaces. An error's text follows its name."""
    if not (is_encoded(value) or isinstance(value, jax.Array)):
        try:
            value = np.array(value)  # a copy, since the caller may change theirs
        except ValueError:
            raise NnjaxError("has rows of different lengths") from None
    if value.shape != old.shape:
        hint = ", its transpose" * (value.shape == old.shape[::-1])
        raise NnjaxError(f"has shape {value.shape}, not {old.shape}{hint}")
    if is_encoded(value):
        is_usable = format_of(value) == format_of(old) or not is_encoded(old)
        return value if is_usable or isinstance(old, Sparse) else _converted(value.decode(), old)
    if not (is_encoded(old) or is_float(old)):
        if value.dtype != old.dtype and not (value.dtype.kind in "iu" and old.dtype.kind in "iu"):
            raise NnjaxError(f"is {value.dtype}, not {old.dtype}")
        return host.to_jax(value, old.dtype)
    if value.dtype.kind in "biuOSUc":
        raise NnjaxError(f"is {value.dtype}, not a float type")
    values = host.to_jax(value, np.float32)
    if not is_finite(values) and is_finite(old):
        raise NnjaxError("holds NaN or an infinity")
    if isinstance(old, Sparse):  # its zeros were those of other values
        return values
    try:
        return old.encode_like(values) if is_encoded(old) else in_storage(values, format_of(old))
    except NnjaxError:
        raise NnjaxError(f"has values that {format_of(old)} cannot hold") from None
