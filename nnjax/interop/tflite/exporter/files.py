"""From a Model to the bytes of a .tflite, .circle or .h file."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from nnjax import nn
from nnjax.compress.boundary import with_integer_io
from nnjax.compress.merging import merge_lora
from nnjax.errors import NnjaxError, listing, require_choice
from nnjax.formats.targets import find_target
from nnjax.interop.tflite import runtimes
from nnjax.interop.tflite.exporter import USUAL_TARGETS, verifying
from nnjax.interop.tflite.exporter.header import to_header
from nnjax.interop.tflite.exporter.lowering.model import inputs_of, to_program
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.layer import Layer
from nnjax.nn.model import Example, Model, require_model
from nnjax.nn.structure import rewritten, single_layers, undistributed


class Exported(NamedTuple):
    """A file's content, and what is known of it.

    Attributes:
        model_bytes: The size of the model, which for a header is not that of its text.
        tolerance: As a share of the largest output. 0 means bit for bit.
        verified: On how many examples the runtime gave the model's outputs.
    """

    content: bytes
    model_bytes: int
    target: str
    tolerance: float
    verified: int = 0


def for_device(
    model: Model, path: Path, target: str | None = None, io: str | None = None, verify: Any = False
) -> Exported:
    """`verify` is a flag, or the inputs to verify on."""
    require_model(model)
    suffix, verifies = path.suffix.lower(), verify is not False and verify is not None
    target, kind = target_for(model, suffix, target), "circle" if suffix == ".circle" else "tflite"
    if verifies:
        runtimes.require_installed(target)
    model = with_io(merge_lora(model), io)
    program = to_program(model, target, kind)
    if model.task.lengths:
        warnings.warn(
            "the model was trained with sequence lengths, but devices have no masks. The file "
            f"takes every step of {listing(x.shape for x in model.example.arrays)} as real.",
            stacklevel=3,
        )
    content, examples = write_program(program, kind), 0
    if verifies:
        data = None if verify is True else verify
        examples = verifying.verify(model, program, content, target, data)
    exported = Exported(content, len(content), target, verifying.tolerance_of(program), examples)
    if suffix != ".h":
        return exported
    text = to_header(path.stem, content, program, target, model.task, inputs_of(model))
    return exported._replace(content=text)


def target_for(model: Model, suffix: str, asked: str | None) -> str:
    """That asked for, else the one that the model was quantised for, else the usual one."""
    find_target(asked)
    if suffix == ".circle":
        if asked not in (None, "onert"):
            raise NnjaxError(f"only onert reads .circle files. For {asked}, export a .tflite.")
        return "onert"
    layers = (undistributed(layer) for _, layer in single_layers(model.network))
    own = {layer.target for layer in layers if isinstance(layer, nn.Quantized) and layer.target}
    if asked is None and len(own) > 1:
        raise NnjaxError(f"its layers were quantised for {listing(sorted(own))}. Name one target.")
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
