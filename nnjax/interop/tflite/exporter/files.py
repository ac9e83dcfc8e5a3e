"""From a Model to the bytes of a .tflite, .circle or .h file."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from nnjax import nn
from nnjax.compress.boundary import with_integer_io
from nnjax.compress.merging import merge_lora
from nnjax.errors import NnjaxError, how_to_install, listing, require_choice
from nnjax.formats.targets import find_target
from nnjax.interop.tflite import runtimes
from nnjax.interop.tflite.exporter import USUAL_TARGETS, verifying
from nnjax.interop.tflite.exporter.header import to_header
from nnjax.interop.tflite.exporter.lowering.boards import is_for_litert_alone
from nnjax.interop.tflite.exporter.lowering.model import inputs_of, to_program
from nnjax.interop.tflite.program import Program
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.layer import Layer
from nnjax.nn.model import Example, Model, require_model, targets_of
from nnjax.nn.structure import rewritten


class Exported(NamedTuple):
    """A file's content, and what is known of it.

    Attributes:
        model_bytes: The size of the model, which for a header is not that of its text.
        targets: The runtimes in which it gives the model's outputs.
        tolerance: As a fraction of the largest output. 0 means bit for bit.
        verified: On how many examples that was checked.
        verified_in: The targets in which it was checked.
    """

    content: bytes
    model_bytes: int
    targets: tuple[str, ...]
    tolerance: float
    verified: int = 0
    verified_in: tuple[str, ...] = ()


def for_device(
    model: Model,
    path: Path,
    target: str | None = None,
    io: str | None = None,
    verify: Any = False,
) -> Exported:
    """The content of a .tflite, .circle or .h file.

    `verify` is a flag, or the inputs to verify on.
    """
    require_model(model)
    suffix = path.suffix.lower()
    target, kind = target_for(model, suffix, target), "circle" if suffix == ".circle" else "tflite"
    model = with_io(merge_lora(model), io)
    program = to_program(model, target, kind)
    if model.task.lengths:
        warnings.warn(
            "the model was trained with sequence lengths, but devices have no masks. The file "
            f"takes every step of {listing(x.shape for x in model.example.arrays)} as real.",
            stacklevel=3,
        )
    content, targets = write_program(program, kind), _targets_of(program, target)
    exported = Exported(content, len(content), targets, verifying.tolerance_of(program, target))
    if verify is not False and verify is not None:
        data, installed = None if verify is True else verify, _installed(targets)
        counts = [verifying.verify(model, program, content, own, data) for own in installed]
        exported = exported._replace(verified=counts[0], verified_in=installed)
    if suffix != ".h":
        return exported
    text = to_header(path.stem, content, program, targets[0], model.task, inputs_of(model))
    return exported._replace(content=text)


def target_for(model: Model, suffix: str, asked: str | None) -> str | None:
    """That asked for, else the one that the model was quantised for, else the usual one."""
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
    return asked or next(iter(own), USUAL_TARGETS[suffix])


def with_io(model: Model, io: str | None) -> Model:
    if io is None:
        return model
    require_choice("io", io, ["float", "integer"])
    if io == "integer":
        return with_integer_io(model)

    def on_values(_: Any, layer: Layer) -> Layer:
        if not isinstance(layer, nn.Quantized):
            return layer
        return dataclasses.replace(layer, takes_codes=False, gives_codes=False)

    floats = tuple(x.update(dtype="float32") for x in model.example.arrays)
    example = Example(model.example.structure, floats)
    return dataclasses.replace(model, network=rewritten(model.network, on_values), example=example)


def _targets_of(program: Program, target: str | None) -> tuple[str, ...]:
    if target:
        return (target,)
    return ("litert",) if is_for_litert_alone(program) else ("litert", "tflm")


def _installed(targets: tuple[str, ...]) -> tuple[str, ...]:
    """The targets that can verify a file. There must be one."""
    installed = tuple(filter(runtimes.is_installed, targets))
    if not installed:
        runtimes.require_installed(targets[0])
    for missing in set(targets) - set(installed):
        warnings.warn(
            f"the file is verified in {installed[0]}, but not in {missing}, which is not "
            f"installed. {how_to_install(missing)}",
            stacklevel=4,
        )
    return installed
