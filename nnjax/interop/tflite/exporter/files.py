"""Exporting from start to end: choose the target, lower the model, write and verify the file."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from nnjax import nn
from nnjax.compress.integer_io import with_integer_io
from nnjax.compress.lora import merge_lora
from nnjax.errors import NnjaxError, how_to_install, listing, require_choice
from nnjax.graph.ir import flatten
from nnjax.graph.streaming.model import state_ops
from nnjax.interop.tflite import interpreters
from nnjax.interop.tflite.exporter import DEFAULT_TARGETS, streaming, verification
from nnjax.interop.tflite.exporter.header import to_header
from nnjax.interop.tflite.exporter.lowering import is_litert_only, to_program
from nnjax.interop.tflite.interface import interface_for, with_attachments
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.inputs import Example
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model, require_model, targets_of
from nnjax.nn.traversal import map_layers, require_named_activations
from nnjax.targets.runtimes import find_target


class ExportedFile(NamedTuple):
    """The content of an exported file, and what is known about it.

    Attributes:
        model_bytes: The size of the model, which for a header is not that of its text.
        targets: The runtimes in which it gives the model's outputs.
        tolerance: The difference allowed, as a fraction of the largest output. 0 means bit for bit.
        verified: The number of examples on which that was checked.
        verified_in: The targets in which it was checked.
    """

    content: bytes
    model_bytes: int
    targets: tuple[str, ...]
    tolerance: float
    verified: int = 0
    verified_in: tuple[str, ...] = ()


def export_for_runtime(
    model: Model, path: Path, target: str | None = None, io: str | None = None, verify: Any = False
) -> ExportedFile:
    """Build the content of a .tflite, .circle or .h file. Nothing is written to `path`.

    `verify` is a flag, or the inputs to verify on.
    """
    require_model(model)
    suffix = path.suffix.lower()
    target, kind = target_for(model, suffix, target), "circle" if suffix == ".circle" else "tflite"
    model = with_io(merge_lora(model), io)
    require_named_activations(model.network)
    attachments = interface_for(model).attachments
    if not model.task.variables:
        program = to_program(model, target, kind)
        streaming.require_matching_state(model, program)
    elif str(target).startswith("onert"):
        raise NnjaxError(
            "the model keeps its state in variables, which onert lacks. Export it with "
            "--streaming, or nnjax.streaming, for state as inputs and outputs."
        )
    else:
        lower = functools.partial(to_program, target=target, kind=kind)
        model, program = streaming.program_with_variables(model, lower)
    defaults = ("litert",) if is_litert_only(program) else ("litert", "tflm")
    targets = (target,) if target else defaults
    content, tolerance = write_program(program, kind), verification.tolerance_of(program, target)
    if suffix == ".tflite":
        content = with_attachments(content, attachments)
    exported = ExportedFile(content, len(content), targets, tolerance)
    if verify is not False and verify is not None:
        data, installed = None if verify is True else verify, _installed(targets)
        counts = [verification.verify(model, program, content, own, data) for own in installed]
        exported = exported._replace(verified=counts[0], verified_in=installed)
    if suffix != ".h":
        return exported
    return exported._replace(content=to_header(path.stem, content, program, model, targets[0]))


def target_for(model: Model, suffix: str, asked: str | None) -> str | None:
    """Choose the target: the one asked for, else the one quantised for, else the file's default."""
    find_target(asked)
    own = targets_of(model.network)
    if not own and model.export_target and suffix != ".h":
        own = [model.export_target]
    if suffix == ".circle":
        if asked not in (None, "onert", "onert_arm"):
            raise NnjaxError(f"only onert reads .circle files. For {asked}, export a .tflite.")
        return asked or ("onert_arm" if own == ["onert_arm"] else "onert")
    if asked is None and len(own) > 1:
        raise NnjaxError(f"its layers were quantised for {listing(own)}. Name one target.")
    return asked or next(iter(own), DEFAULT_TARGETS[suffix])


def with_io(model: Model, io: str | None) -> Model:
    """The model with `float` or `integer` inputs and outputs. None leaves them as they are."""
    if io is None:
        return model
    require_choice("io", io, ["float", "integer"])
    if io == "integer":
        return with_integer_io(model)

    count = len(model.example.arrays) - len(model.task.initial_state)
    kept = state_ops(model, flatten(model)) if model.task.initial_state else ()

    def with_float_io(place: Any, layer: Layer) -> Layer:
        if not isinstance(layer, nn.Quantized) or place.path in kept:
            return layer
        return dataclasses.replace(layer, takes_codes=False, gives_codes=False)

    floats = tuple(x.update(dtype="float32") for x in model.example.arrays[:count])
    example = Example(model.example.structure, floats + model.example.arrays[count:])
    network = map_layers(model.network, with_float_io)
    return dataclasses.replace(model, network=network, example=example)


def _installed(targets: tuple[str, ...]) -> tuple[str, ...]:
    """The installed runtimes among `targets`. Raises if there is none, and warns of the others."""
    installed = tuple(filter(interpreters.is_installed, targets))
    if not installed:
        interpreters.require_installed(targets[0])
    for missing in set(targets) - set(installed):
        warnings.warn(
            f"the file is verified in {installed[0]}, but not in {missing}, which is not "
            f"installed. {how_to_install(missing)}",
            stacklevel=4,
        )
    return installed
