"""Reading and writing onert-micro's training config, which says what a device trains."""

import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from nnjax.errors import NnjaxError, listing, located, require_file
from nnjax.filesystem import write_atomically
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.schema import ABSENT, IDENTIFIERS, Program, TfliteOperator
from nnjax.nn.model import Model
from nnjax.nn.traversal import leaf_layers, unwrap_time
from nnjax.nn.weights import named_weights
from nnjax.train.options import Trainable
from nnjax.train.step.trainable import parts_by_weight, select_trainable

File = str | os.PathLike[str]

_HEADER, _MAGIC, _VERSION = struct.Struct("<HBxI"), 29, 1
_KINDS = ("all", "biases", "first half", "second half")
_HAS_WEIGHTS = (
    *("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"),
    *("TRANSPOSE_CONV", "UNIDIRECTIONAL_SEQUENCE_LSTM", "WHILE"),
)
_HAS_BACKWARD = ("FULLY_CONNECTED", "CONV_2D", "MAX_POOL_2D", "RESHAPE", "SOFTMAX", "STRIDED_SLICE")


def read_training_config(path: File, model_file: File) -> dict[str, str]:
    """Read onert-micro's training config as a `trainable` table for `fit`.

    Args:
        path: The training config.
        model_file: The .circle or .tflite whose operators it counts.

    Returns:
        A kind for each layer of `nnjax.load(model_file)` that trains and has weights.
    """
    program, _, layers = _load(model_file)
    count = len(program.operators)
    with located(path):
        content = _read_bytes(path)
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

    Raises:
        NnjaxError: If onert-micro would fail on those layers, or learn other weights than `fit`.
    """
    program, model, layers = _load(model_file)
    select_trainable(trainable, model)
    weights = named_weights(model)
    drops_zero_biases = _read_bytes(model_file)[4:8] != IDENTIFIERS["circle"]
    asked, listed = parts_by_weight(trainable, weights), dict[int, int]()
    for index, layer in layers.items():
        kinds = {w.role: asked[name] for name, w in weights.items() if (*w.path, "*")[0] == layer}
        kind = kinds.get("weight", next(iter(kinds.values())))  # an LSTM has several
        bias = kinds.get("bias", kind)
        kind = "biases" if kind == "none" and bias != "none" else kind
        if kind != "none" and (kind not in _KINDS or bias == "none"):
            raise NnjaxError(
                f"{layer}: onert-micro cannot train its weight as {kind!r} and its bias as "
                f"{bias!r}. Give the layer one of: {listing(_KINDS)}."
            )
        if "bias" not in kinds and (kind == "biases" or (kind != "none" and drops_zero_biases)):
            raise NnjaxError(
                f"{layer}: it has no bias in {model_file}, so onert-micro cannot learn one. If the "
                "layer has a bias of zeros, export the model as a .circle, which keeps it."
            )
        listed |= {} if kind == "none" else {index: _KINDS.index(kind)}
    if not listed:
        raise NnjaxError(
            f"{trainable!r} selects no layer that onert-micro can train. It trains dense layers "
            f"and convolutions, of: {listing(layers.values())}."
        )
    with located(model_file):
        _require_trainable(program, {index: _KINDS[kind] for index, kind in listed.items()}, layers)
    body = struct.pack(f"<{len(listed)}H{len(listed)}B", *listed, *listed.values())
    write_atomically(Path(path), _HEADER.pack(_MAGIC, _VERSION, len(listed)) + body)


def _require_trainable(
    program: Program, kinds: Mapping[int, str], layers: Mapping[int, str]
) -> None:
    """Check each operator of the backward pass, from the last one to the first that trains."""
    first = min(kinds)
    for index in reversed(range(first, len(program.operators))):
        for obstacle in _obstacles(program, index, kinds.get(index), is_first=index == first):
            later = [name for other, name in layers.items() if other > index]
            raise NnjaxError(
                f"onert-micro cannot train {layers[first]}: operator {index}, "
                f"{layers.get(index, program.operators[index].name)}, {obstacle}. Change the model"
                + (f", or train only layers after it: {listing(later)}." if later else ".")
            )


def _obstacles(program: Program, index: int, kind: str | None, *, is_first: bool) -> Iterator[str]:
    """Yield the reasons why an operator's backward kernel would fail, or give a wrong gradient."""
    operator = program.operators[index]
    tensors = [program.tensors[p] for p in operator.inputs + operator.outputs if p != ABSENT]
    if operator.name not in _HAS_BACKWARD:
        yield f"is {operator.name}, which has no backward kernel"
    has_weights = operator.name in _HAS_WEIGHTS
    for tensor in tensors if has_weights else tensors[:1]:
        if tensor.type != "float32" or tensor.sparsity:
            yield f"has {'sparse' if tensor.sparsity else tensor.type} values, not dense float32"
    fused = operator.options.get("fused_activation_function", "none")
    if fused != "none" and not (has_weights and fused == "relu"):
        yield f"has a fused {fused}, which has no backward kernel"
    following = program.operators[index + 1 :]
    if operator.outputs != (following[0].inputs[:1] if following else program.outputs):
        yield "is not part of one chain that leads to the only output"
    if has_weights:
        yield from _weight_obstacles(program, operator, kind, is_first=is_first)


def _weight_obstacles(
    program: Program, operator: TfliteOperator, kind: str | None, *, is_first: bool
) -> Iterator[str]:
    x, weight, y = (program.tensors[p] for p in (*operator.inputs[:2], operator.outputs[0]))
    if weight.data is None:
        yield "has compressed weights, not dense float32"
    # Constants are updated in place, so one that two operators share would stay tied.
    others = [i for op in program.operators if op is not operator for i in op.inputs]
    for role, own in zip(["weight", "bias"], operator.inputs[1:], strict=False):
        is_trained = kind is not None and (kind != "biases" or role == "bias")
        if is_trained and any(_share_a_buffer(program, own, other) for other in others):
            fix = " (export a .circle, where each layer has its own)" * (role == "bias")
            yield f"shares its {role} with another operator{fix}"
    if (kind and y.shape[0] > 1) or (operator.name == "FULLY_CONNECTED" and len(x.shape) > 2):
        yield "is applied at several steps, and only the first would count"
    if operator.name == "CONV_2D" and not (is_first and kind == "biases"):
        is_plain = x.shape[3] == weight.shape[3] and all(
            operator.options.get(f"stride_{name}", 1) == 1
            and operator.options.get(f"dilation_{name}_factor", 1) == 1
            and y.shape[axis] == x.shape[axis] - weight.shape[axis] + 1
            for axis, name in [(1, "h"), (2, "w")]
        )
        if not is_plain:
            yield "has padding, a stride, dilation or groups, for which its gradient is wrong"


def _share_a_buffer(program: Program, *indices: int) -> bool:
    """Whether two constants are the same tensor, or tensors that name the same buffer."""
    first, second = (None if i == ABSENT else program.tensors[i].data for i in indices)
    return first is not None and second is not None and np.shares_memory(first, second)


def _load(model_file: File) -> tuple[Program, Model, dict[int, str]]:
    """Read a file's program, its model, and the layer name of each operator that has weights."""
    with located(model_file):
        program = read_program(_read_bytes(model_file))
        model = to_model(program)
        indices = [i for i, one in enumerate(program.operators) if one.name in _HAS_WEIGHTS]
        names = dict.fromkeys(
            path[0] if path else "*"  # a loop stands for all the layers of its step
            for path, layer in leaf_layers(model.network)
            if unwrap_time(layer).weight_roles()
        )
        if len(names) != len(indices):
            raise NnjaxError("some of its operators reach no output. Export it again without them.")
    return program, model, dict(zip(indices, names, strict=True))


def _read_bytes(path: File) -> bytes:
    require_file(Path(path), "Check the path.")
    return Path(path).read_bytes()
