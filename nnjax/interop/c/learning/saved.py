"""The bytes that `NAME_save` writes, as docs/learning.md defines them, and loading them."""

import dataclasses
import hashlib
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nnjax import host, nn
from nnjax.compress.learner import learner_of_parts
from nnjax.compress.lora import merge_lora
from nnjax.errors import NnjaxError, require_version
from nnjax.formats.encoded import as_float32, is_encoded
from nnjax.graph.backend import Shape
from nnjax.graph.ir import flatten
from nnjax.interop.c import LEARNT_MAGIC
from nnjax.nn.model import Model
from nnjax.nn.weights import NamedWeight, named_weights
from nnjax.patterns import map_named, named_leaves
from nnjax.train.step.trainable import TrainableParts, UnitRange

VERSION = 1

_WORD = np.dtype("<u4")
_FIXED_WORDS = 8  # magic, version, size, moments, steps, two of the model's check, and the count


class WeightSlot(NamedTuple):
    """Where a weight's trained values start among all, and their `units` if only some train."""

    start: int
    shape: Shape
    units: range | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> tuple[Any, ...]:
        """The index of those values in the weight."""
        return (..., slice(self.units.start, self.units.stop)) if self.units else (...,)


def slots_of(model: Model, parts: TrainableParts) -> dict[str, WeightSlot]:
    """The trained weights, in the order of their names."""
    weights, ranges, slots, start = named_weights(model), dict(parts.ranges), {}, 0
    for name in sorted(parts.names):
        shape = weights[name].value.shape
        units = range(*ranges[name][:2]) if name in ranges else None
        slots[name] = WeightSlot(start, (*shape[:-1], len(units)) if units else shape, units)
        start += slots[name].size
    return slots


def header_of(learner: Model, slots: Mapping[str, WeightSlot], moments: int) -> np.ndarray:
    """The words that come before the floats, with 0 for the number of steps."""
    numbers = {name: number for number, name in enumerate(sorted(named_weights(learner)))}
    table = [
        word
        for name, slot in slots.items()
        for word in (
            numbers[name],
            *((slot.units.start, slot.units.stop) if slot.units else (0, 0)),
        )
    ]
    floats = sum(slot.size for slot in slots.values()) * (1 + moments)
    size = _WORD.itemsize * (_FIXED_WORDS + len(table) + floats + 1)
    magic, check = np.frombuffer(LEARNT_MAGIC, _WORD), np.frombuffer(_check_of(learner), _WORD)
    return np.array([*magic, VERSION, size, moments, 0, *check, len(slots), *table], np.uint32)


def with_learnt_values(model: Model, content: bytes) -> Model:
    """The `learner` of a model, with the values that a board has saved."""
    words, model = _whole_words(content), merge_lora(model)
    moments, table = int(words[3]), words[_FIXED_WORDS:-1][: 3 * int(words[7])]
    other = NnjaxError(
        "these values were learnt by another model. Give the one that the C file was exported "
        "from: with --format, that is the .quantized.safetensors beside it."
    )
    if not (parts := _parts_in(table, named_weights(model))) or moments > 2:
        raise other
    learner = learner_of_parts(model, parts)
    slots = slots_of(learner, parts)
    header = header_of(learner, slots, moments)
    header[4] = words[4]
    if not np.array_equal(header, words[: len(header)]):
        raise other
    values = words[len(header) : -1].view("<f4")
    if not np.isfinite(values).all():
        raise NnjaxError("the learnt values hold NaN or an infinity, which no board saves.")

    def learnt(name: str, weight: np.ndarray) -> object:
        if (slot := slots.get(name)) is None:
            return weight
        weight = np.array(weight)
        weight[slot.columns] = values[slot.start :][: slot.size].reshape(slot.shape)
        return host.to_jax(weight)

    return dataclasses.replace(
        learner, params=map_named(learnt, learner.params, is_leaf=is_encoded)
    )


def _whole_words(content: bytes) -> np.ndarray:
    """The words up to the checksum, if that is right. More may follow, as in a dump of flash."""
    size = int.from_bytes(content[8:12], "little")
    if not content.startswith(LEARNT_MAGIC):
        raise NnjaxError("these are not the bytes that a model's save function writes.")
    is_whole = _WORD.itemsize * _FIXED_WORDS < size <= len(content) and size % _WORD.itemsize == 0
    words = np.frombuffer(content[:size] if is_whole else b"", _WORD)
    if not is_whole or zlib.crc32(content[: size - _WORD.itemsize]) != words[-1]:
        raise NnjaxError(
            "the learnt values are damaged or incomplete. Save them again, and copy all the bytes."
        )
    require_version(int(words[1]), VERSION)
    return words


def _parts_in(table: np.ndarray, weights: Mapping[str, NamedWeight]) -> TrainableParts | None:
    """The parts that a file's table lists, or None if the model has no such parts."""
    names, trained, ranges = sorted(weights), [], []
    for number, start, stop in table[: len(table) // 3 * 3].reshape(-1, 3).tolist():
        if number >= len(names):
            return None
        shape = weights[names[number]].value.shape
        if stop and not (shape and start < stop <= shape[-1]):
            return None
        trained.append(names[number])
        ranges += [(names[number], UnitRange(start, stop, len(shape) - 1))] * bool(stop)
    return TrainableParts(frozenset(trained), tuple(ranges)) if trained else None


def _check_of(learner: Model) -> bytes:
    """Eight bytes that depend on what a model computes, but not on the types of its inputs."""

    def pieces() -> Iterator[bytes]:
        yield json.dumps(learner.task.classes).encode()
        for op in flatten(learner):
            if type(op.layer) is nn.Activation and op.layer.activation == "none":
                continue  # integer inputs may have added it
            kind = op.layer.type_name, getattr(op.layer, "activation", None)
            yield json.dumps([op.name, kind, [y.shape for y in op.outputs]]).encode()
            state = op.state
            if type(op.layer) is nn.Standardize:  # for integer inputs it also has a scale
                state = {name: state[name] for name in ("mean", "scale")}
            for tree in (op.params, state):
                for _, array in sorted(named_leaves(tree, is_encoded).items()):
                    yield np.asarray(
                        as_float32(array) if is_encoded(array) else array, "<f4"
                    ).tobytes()

    return hashlib.sha256(b"".join(pieces())).digest()[:8]
