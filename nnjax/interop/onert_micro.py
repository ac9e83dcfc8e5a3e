"""onert-micro's training config: which operators of a .circle train, and which part of each."""

import os
import struct
from pathlib import Path

from nnjax.atomic import write_atomically
from nnjax.errors import NnjaxError, listing, located
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.nn.model import Model
from nnjax.nn.structure import single_layers, undistributed
from nnjax.nn.walk import named_weights
from nnjax.train.trainable import Trainable, select, texts

File = str | os.PathLike[str]

_HEADER, _MAGIC, _VERSION = struct.Struct("<HBxI"), 29, 1
_KINDS = ("all", "biases", "first half", "second half")
_WITH_WEIGHTS = (
    *("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"),
    *("TRANSPOSE_CONV", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
)


def read_training_config(path: File, model_file: File) -> dict[str, str]:
    """Read onert-micro's training config as a `trainable` table for `fit`.

    Args:
        path: The training config.
        model_file: The .circle or .tflite whose operators it counts.

    Returns:
        A kind for each layer of `nnjax.load(model_file)` that trains and has weights.
    """
    _, layers, count = _operators(model_file)
    with located(path):
        content = _bytes_of(path)
        magic, version, entries = _HEADER.unpack_from(content.ljust(_HEADER.size, b"\xff"))
        if (magic, version) != (_MAGIC, _VERSION):
            raise NnjaxError(
                f"it starts with {content[:3]!r}. Give a training config of version 1."
            )
        if not entries or len(content) != _HEADER.size + 3 * entries:
            raise NnjaxError(
                f"it lists {entries} operators in {len(content)} bytes. It needs at least one, "
                "in 8 bytes and 3 more for each. Write it again."
            )
        numbers = struct.unpack_from(f"<{entries}H{entries}B", content, _HEADER.size)
        listed = dict(zip(numbers[:entries], numbers[entries:], strict=True))
        if max(listed) >= count or max(listed.values()) >= len(_KINDS) or len(listed) < entries:
            raise NnjaxError(
                f"it gives the operators {listing(numbers[:entries])} the kinds "
                f"{listing(numbers[entries:])}. Each operator, from 0 to {count - 1} in "
                f"{model_file}, may have one kind, from 0 to 3."
            )
        table = {layers[index]: _KINDS[kind] for index, kind in listed.items() if index in layers}
        if not table:
            raise NnjaxError(
                f"none of its operators has weights. Those that do: {listing(layers)}."
            )
        return table


def write_training_config(path: File, model_file: File, trainable: Trainable) -> None:
    """Write a training config, which tells onert-micro what to train on the device.

    Args:
        path: The file to write.
        model_file: The .circle or .tflite that it is for.
        trainable: As in `fit`, with the names of `nnjax.load(model_file)`. The file knows only
            `all`, `biases`, `first half` and `second half`.
    """
    model, layers, _ = _operators(model_file)
    select(trainable, model)
    weights = named_weights(model)
    asked, listed = texts(trainable, weights), dict[int, int]()
    for index, layer in layers.items():
        kinds = {w.role: asked[name] for name, w in weights.items() if (w.layer or "*") == layer}
        kind, bias = kinds["weight"], kinds.get("bias", kinds["weight"])
        kind = "biases" if kind == "none" and bias != "none" else kind
        if kind != "none" and (kind not in _KINDS or bias == "none"):
            raise NnjaxError(
                f"{layer}: onert-micro cannot train its weight as {kind!r} and its bias as "
                f"{bias!r}. Give the layer one of: {listing(_KINDS)}."
            )
        listed |= {} if kind == "none" else {index: _KINDS.index(kind)}
    body = struct.pack(f"<{len(listed)}H{len(listed)}B", *listed, *listed.values())
    write_atomically(Path(path), _HEADER.pack(_MAGIC, _VERSION, len(listed)) + body)


def _operators(model_file: File) -> tuple[Model, dict[int, str], int]:
    """The model, the layer of each operator that has weights, and the number of operators."""
    with located(model_file):
        program = read_program(_bytes_of(model_file))
        model = to_model(program)
        indices = [i for i, one in enumerate(program.operators) if one.name in _WITH_WEIGHTS]
        names = [
            "/".join(path) or "*"
            for path, layer in single_layers(model.network)
            if undistributed(layer).weight_roles()
        ]
        if len(names) != len(indices):
            raise NnjaxError("some of its operators reach no output. Export it again without them.")
    return model, dict(zip(indices, names, strict=True)), len(program.operators)


def _bytes_of(path: File) -> bytes:
    if not Path(path).is_file():
        raise NnjaxError("no such file. Check the path.")
    return Path(path).read_bytes()
