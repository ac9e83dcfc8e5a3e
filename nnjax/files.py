"""`load` and `export`, which pick the reader or writer of a model file by its suffix."""

import contextlib
import dataclasses
import json
import mmap
import operator
import os
import pkgutil
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnjax.errors import NnjaxError, listing, located, require_choice, require_file
from nnjax.filesystem import (
    MODEL_FILE,
    holds_data,
    overwrite_error,
    was_written_for,
    write_atomically,
    write_together,
    write_with_receipt,
    writing,
)
from nnjax.interop.c import LEARNT_MAGIC
from nnjax.interop.c import SIGNATURE as C_SIGNATURE
from nnjax.interop.nntrainer.model import read_ini, to_bin
from nnjax.interop.tflite.exporter import DEFAULT_TARGETS
from nnjax.nn.model import Model
from nnjax.nn.serialization import read_safetensors, to_safetensors
from nnjax.nn.task import Holdout, Section
from nnjax.nn.weight_files import (
    NamedArrays,
    Patterns,
    holds_network,
    read_weights_file,
    to_weights_file,
    with_named_arrays,
)
from nnjax.train.options import Trainable

EXPORT = "an export"  # the purpose that an exported file's receipt names

# What shows that nnjax wrote a file: the first line of a header, or the name of its metadata.
_SIGNATURES = {".h": b"written by nnjax. */"} | dict.fromkeys(
    [".tflite", ".circle", ".gguf", ".safetensors"], b"nnjax"
)
_UNREADABLE = OSError, LookupError, RecursionError, TypeError, ValueError


def _on_demand(name: str) -> Callable[..., Any]:
    """The `module:function` of `interop`, imported on its first call, since that is slow."""
    return lambda *args, **kwargs: pkgutil.resolve_name(f"nnjax.interop.{name}")(*args, **kwargs)


_READERS: dict[str, Callable[[Path], Model]] = {
    ".safetensors": read_safetensors,
    **dict.fromkeys([".tflite", ".circle"], _on_demand("tflite.importer.model:read_tflite")),
    ".gguf": _on_demand("gguf:read_gguf"),
    ".ini": read_ini,
}
_WRITERS = {".safetensors": to_safetensors, ".gguf": _on_demand("gguf:to_gguf"), ".bin": to_bin}
EXPORT_SUFFIXES = [*_WRITERS, *DEFAULT_TARGETS, ".c"]
_export_c = _on_demand("c.files:export_c")
_export_for_runtime = _on_demand("tflite.exporter.files:export_for_runtime")


def load(path: str | os.PathLike[str], *, weights: str | os.PathLike[str] | None = None) -> Model:
    """Read a run folder, or a .safetensors, .tflite, .circle, .gguf or .ini. No code is run.

    Args:
        path: The file or folder.
        weights: A .safetensors, a .gguf or a board's learnt bytes, for `load_weights`; or the .bin
            of an .ini. Without any, an .ini's initialisers give the weights.
    """
    if weights is not None and (
        Path(weights).suffix.lower() in (".gguf", ".safetensors") or _holds_learnt_values(weights)
    ):
        return load_weights(load(path), weights)
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    with located(file):
        require_file(file, "Give a model file, or the folder of a finished run.")
        if file.suffix.lower() == ".bin":
            raise NnjaxError("a .bin holds only weights. Give its .ini, with this as the weights.")
        require_choice("kind of model file", file.suffix.lower(), _READERS)
        if weights is not None:
            if file.suffix.lower() != ".ini":
                raise NnjaxError(
                    "it holds its own weights. Give a .bin only beside an .ini, or one "
                    "that a board has saved with this model."
                )
            return read_ini(file, Path(weights))
        model = _READERS[file.suffix.lower()](file)
    return _with_holdout_of_run(model, file)


def load_weights(
    model: Model,
    source: Mapping[str, Any] | Model | str | os.PathLike[str] | bytes,
    *,
    only: Patterns | None = None,
) -> Model:
    """Replace a model's weights and state by name. One error lists every mismatch.

    Each array takes the format of the weight that it replaces, and an encoded weight stays encoded.
    LoRA factors may come alone, and add LoRA to the layers that they adapt.

    Args:
        model: The model. It is not changed.
        source: A dict, nested or with names such as `head/weight`; another model; a .safetensors
            or .gguf; or a run folder. It must hold all of the model's arrays and no others, unless
            `export` wrote it with `only`. Or the bytes that a board has saved after learning, or
            a file of them: the result is then the model's `learner`, with those values.
        only: A pattern, or a list of them. Just these arrays are loaded, and `source` may hold any
            others.

    >>> from nnjax import nn
    >>> model = Model.create(nn.FullyConnected(1), [[0.0, 0.0]])
    >>> load_weights(model, {"weight": [[1.0], [2.0]], "bias": [0.5]})([[1.0, 1.0]]).item()
    3.5
    """
    if isinstance(source, bytes | bytearray | memoryview):
        if only is not None:
            raise NnjaxError("a board's learnt values are loaded together. Leave out `only`.")
        return _on_demand("c.learning.saved:with_learnt_values")(model, bytes(source))
    if not isinstance(source, str | os.PathLike):
        return with_named_arrays(model, NamedArrays.of(source), only)
    file = Path(source) / MODEL_FILE if Path(source).is_dir() else Path(source)
    with located(file):
        require_file(file, "Check the path.")
        if _holds_learnt_values(file):
            return load_weights(model, file.read_bytes(), only=only)
        require_choice("kind of weights file", file.suffix.lower(), [".safetensors", ".gguf"])
        if file.suffix.lower() == ".gguf":
            if only is not None:
                raise NnjaxError("a .gguf replaces all of a model's weights. Leave out `only`.")
            return _on_demand("gguf:with_gguf_weights")(model, file)
        arrays = read_weights_file(file) or NamedArrays.of(read_safetensors(file))
        return with_named_arrays(model, arrays, only)


def _holds_learnt_values(path: str | os.PathLike[str]) -> bool:
    if not Path(path).is_file():
        return False
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        return file.read(len(LEARNT_MAGIC)) == LEARNT_MAGIC
    return False


def _with_holdout_of_run(model: Model, file: Path) -> Model:
    """Recover the validation split of an older run, which only its config records."""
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
    """The checksum of the first training input, from any of a run's checkpoints."""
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
    board: str | None = None,
    learn: Trainable | None = None,
    optimizer: str | Mapping[str, Any] | None = None,
    loss: str | Sequence[str | None] | None = None,
    only: Patterns | None = None,
) -> None:
    """Write a model to the kind of file that the suffix names. A failure writes nothing.

    A .tflite, .circle or .h gives on its target what `model(x, target=target)` gives. A
    .safetensors holds all of a model, and a .bin the weights of one made from an .ini. A .c is
    plain C with the numbers of the target `tflm`. It comes with a .h of the same name, and neither
    replaces a file that is not plain C from nnjax.

    Args:
        model: The model. The file keeps its weight formats, which `nnjax.quantize` changes.
        path: The file to write.
        target: The runtime to export for. The default is the one that the model was quantised for;
            else `tflm` for a .h, and both `litert` and `tflm` for a .tflite. If tflite-micro cannot
            run the model, it refuses to load that .tflite. Only `onert` reads a .circle.
        io: `integer` for a file whose inputs and outputs are quantised values, or `float` for
            one that takes and gives floats. The default is what the model does.
        verify: True, to run the file in the real runtime on random inputs; or the inputs to run
            it on. Any mismatch is an error. A .c is compiled and run on the host.
        board: Verify a .c under QEMU instead: on `cortex-m0`, `cortex-m4`, `cortex-m55` or
            `riscv32`.
        learn: The parts that a .c can train on the board, as `trainable` names them, such as
            `last 1` or `biases`. The file then starts as `learner(model, learn)`.
        optimizer: With `learn`: `adam`, which is the default, or `sgd`; or a dict of `type`,
            `learning_rate`, and `momentum` for sgd or `b1`, `b2` and `eps` for adam.
        loss: With `learn`, a built-in loss, or one for each output. The default is the one that the
            model was trained with.
        only: A pattern such as `lora`, or a list of them. A .safetensors then holds just those
            weights and their state, for `load_weights`, and no network.
    """
    file = Path(path)
    if file.suffix.lower() == ".c":
        require_replaceable(file)
    with located(file):
        require_choice("kind of model file", file.suffix.lower(), EXPORT_SUFFIXES)
        if only is not None and file.suffix.lower() != ".safetensors":
            raise NnjaxError("only a .safetensors can hold some of the weights. Leave out `only`.")
        if only is not None and holds_network(file):
            raise NnjaxError(
                "it holds a whole model, which some weights alone cannot replace. "
                "Give them a file of their own."
            )
        if learn is None and not (optimizer is None and loss is None):
            raise NnjaxError('optimizer and loss have no use here. Add learn, such as "last 1".')
        if learn is not None and file.suffix.lower() != ".c":
            raise NnjaxError("only plain C can learn. Export a .c, or leave learn out.")
        if file.suffix.lower() == ".c":
            options = {"target": target, "io": io, "verify": verify, "board": board}
            options |= {"learn": learn, "optimizer": optimizer, "loss": loss}
            generated = _export_c(model, file, **options).generated
        elif board is not None:
            raise NnjaxError("only plain C runs on a board here. Export a .c, or leave board out.")
        elif file.suffix.lower() in DEFAULT_TARGETS:
            content = _export_for_runtime(model, file, target, io, verify).content
        elif target is not None or io is not None or verify is not False:
            raise NnjaxError(
                f"target, io and verify are for the files that devices run: "
                f"{listing([*DEFAULT_TARGETS, '.c'])}. Leave them out."
            )
        elif only is not None:
            content = to_weights_file(model, only)
        else:
            content = _WRITERS[file.suffix.lower()](model)
    if file.suffix.lower() == ".c":
        write_c(file, generated.source, generated.header)
    elif file.suffix.lower() == ".bin":  # the one kind that cannot say who wrote it
        write_with_receipt(file, content, EXPORT)
    else:
        write_atomically(file, content)


def write_c(path: Path, source: str, header: str) -> None:
    """Write a C file and the header beside it: both, or neither."""
    write_together({path.with_suffix(".h"): header.encode(), path: source.encode()})


def require_replaceable(path: Path) -> None:
    """Raise if exporting to `path` would replace anything but an earlier export of its kind."""
    if path.suffix.lower() == ".c":
        for own in (path, path.with_suffix(".h")):
            if holds_data(own) and not _is_generated_c(own):
                raise overwrite_error(own, "plain C")
    elif holds_data(path) and not _is_export(path):
        raise overwrite_error(path, EXPORT)


def _is_generated_c(path: Path) -> bool:
    with writing(path), path.open("rb") as file:
        return file.read(len(C_SIGNATURE)) == C_SIGNATURE.encode()


def _is_export(path: Path) -> bool:
    if path.name == MODEL_FILE and path.with_name("config.toml").exists():
        return False  # the model of a run
    if (signature := _SIGNATURES.get(path.suffix.lower())) is None:
        return was_written_for(EXPORT, path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(signature) >= 0
