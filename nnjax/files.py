"""Loading and exporting. The suffix picks the kind of file."""

import contextlib
import dataclasses
import importlib
import json
import operator
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnjax.atomic import write_atomically
from nnjax.errors import NnjaxError, listing, located, require_choice, require_file
from nnjax.interop.nntrainer.model import read_ini, to_bin
from nnjax.interop.tflite.exporter import USUAL_TARGETS
from nnjax.nn.holdout import Holdout, Section
from nnjax.nn.model import Model
from nnjax.nn.model_file import read_safetensors, to_safetensors
from nnjax.receipts import write_with_receipt

MODEL_FILE = "model.safetensors"
EXPORT = "an export"  # the purpose that its receipt names

_UNREADABLE = OSError, LookupError, RecursionError, TypeError, ValueError


def _on_demand(module: str, function: str) -> Callable[..., Any]:
    """The packages behind these files take long to import, and most runs need none."""

    def call(*arguments: Any) -> Any:
        return getattr(importlib.import_module(f"nnjax.interop.{module}"), function)(*arguments)

    return call


_READERS: dict[str, Callable[[Path], Model]] = {
    ".safetensors": read_safetensors,
    **dict.fromkeys([".tflite", ".circle"], _on_demand("tflite.importer.model", "read_tflite")),
    ".gguf": _on_demand("gguf", "read_gguf"),
    ".ini": read_ini,
}
_WRITERS = {".safetensors": to_safetensors, ".gguf": _on_demand("gguf", "to_gguf"), ".bin": to_bin}
EXPORT_SUFFIXES = [*_WRITERS, *USUAL_TARGETS]
_for_device = _on_demand("tflite.exporter.files", "for_device")


def load(path: str | os.PathLike[str], *, weights: str | os.PathLike[str] | None = None) -> Model:
    """Read a run folder, or a .safetensors, .tflite, .circle, .gguf or .ini. No code is run.

    Args:
        path: The file or folder.
        weights: A .gguf, whose tensors replace the model's weights by name; or the .bin of an
            .ini. Without either, an .ini's initialisers give the weights.
    """
    if weights is not None and Path(weights).suffix.lower() == ".gguf":
        model = load(path)
        with located(weights):
            return _on_demand("gguf", "with_gguf_weights")(model, Path(weights))
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    with located(file):
        require_file(file, "Give a model file, or the folder of a finished run.")
        if file.suffix.lower() == ".bin":
            raise NnjaxError("a .bin holds only weights. Give its .ini, with this as the weights.")
        require_choice("kind of model file", file.suffix.lower(), _READERS)
        if weights is not None:
            if file.suffix.lower() != ".ini":
                raise NnjaxError("it holds its own weights. Give a .bin only beside an .ini.")
            return read_ini(file, Path(weights))
        model = _READERS[file.suffix.lower()](file)
    return _with_holdout_of_run(model, file)


def _with_holdout_of_run(model: Model, file: Path) -> Model:
    """An older run says what it held out only in its config, which may have been lost."""
    if file.name != MODEL_FILE or model.task.holdout:
        return model
    with contextlib.suppress(*_UNREADABLE):
        if (path := file.with_name("config.toml")).is_file():
            config = tomllib.loads(path.read_text("utf-8"))
            data, seed = config["data"], operator.index(config.get("seed", 0))
            fraction = data["validation"] if isinstance(data.get("validation"), float) else 0.0
            section = Section(0, fraction, seed if data.get("shuffle", True) else None)
            checksum = _training_checksum(file.parent)
            is_known = fraction or checksum is not None
            holdout = Holdout((section,), training_checksum=checksum) if is_known else None
            return dataclasses.replace(model, task=dataclasses.replace(model.task, holdout=holdout))
    return model


def _training_checksum(run: Path) -> int | None:
    for path in filter(Path.is_file, run.glob("checkpoints/*/run/metadata")):
        with contextlib.suppress(*_UNREADABLE):
            return operator.index(json.loads(path.read_bytes())["signature"]["data"][0])
    return None


def export(
    model: Model,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    io: str | None = None,
    verify: Any = False,
) -> None:
    """Write a model to the kind of file that the suffix names. A failure writes nothing.

    A .tflite, .circle or .h gives on its target what `model(x, target=target)` gives. A
    .safetensors holds all of a model, and a .bin the weights of one made from an .ini.

    Args:
        model: Its formats become the file's; `nnjax.quantize` changes them.
        path: The file.
        target: The default is the one that the model was quantised for; else `tflm` for a .h,
            and both `litert` and `tflm` for a .tflite. If tflite-micro cannot run the model, it
            refuses to load that .tflite. Only `onert` reads a .circle.
        io: With `integer` the file takes and gives codes, and with `float` values. The default
            is as the model does.
        verify: True, to run the file in the real runtime on random inputs; or the inputs to run
            it on. Any mismatch is an error.
    """
    file = Path(path)
    with located(file):
        require_choice("kind of model file", file.suffix.lower(), EXPORT_SUFFIXES)
        if file.suffix.lower() in USUAL_TARGETS:
            content = _for_device(model, file, target, io, verify).content
        elif target is not None or io is not None or verify is not False:
            raise NnjaxError(
                f"target, io and verify are for the files that devices run: "
                f"{listing(USUAL_TARGETS)}. Leave them out."
            )
        else:
            content = _WRITERS[file.suffix.lower()](model)
    if file.suffix.lower() == ".bin":  # the one kind that cannot say who wrote it
        write_with_receipt(file, content, EXPORT)
    else:
        write_atomically(file, content)
