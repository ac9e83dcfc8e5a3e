"""The .bin file: raw weights, then perhaps a tag, Adam's moments and two counters."""

import dataclasses
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from nnjax.errors import NnjaxError, require_file
from nnjax.interop.nntrainer.slots import Slot

_TAG = b"adam"
_COUNTERS = struct.Struct("<II")
# Read as a counter, any float32 from 1e-37 up is larger. So surplus weights do not pass for one.
_MOST_EPOCHS = 2**25


class Counters(NamedTuple):
    epoch: int
    step: int


@dataclasses.dataclass(frozen=True)
class WeightsFile:
    """All that a .bin holds. Arrays have their stored shape and type, and go by `Slot.name`.

    Attributes:
        tagged: Whether the weights are followed by `adam`.
        moments: Adam's m and v. They come only after a tag.
    """

    weights: Mapping[str, np.ndarray]
    tagged: bool = False
    moments: Mapping[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict)
    counters: Counters | None = None

    @classmethod
    def read(cls, path: Path, slots: Sequence[Slot]) -> Self:
        require_file(path, "Give the .bin that was saved with this .ini.")
        size = path.stat().st_size
        with path.open("rb") as file:
            form = next((form for form in _forms(slots) if form.fits(file, size)), None)
            if form is None:
                raise _wrong_length(size, slots)
            file.seek(0)

            def array(slot: Slot, dtype: np.dtype) -> np.ndarray:
                return np.fromfile(file, dtype, slot.size).reshape(slot.shape)

            weights = {s.name: array(s, s.stored_type(training=form.training)) for s in slots}
            file.read(len(_TAG) * form.tagged)
            wide = np.dtype("<f4")
            moments = {s.name: (array(s, wide), array(s, wide)) for s in form.with_moments}
            counters = Counters(*_COUNTERS.unpack(file.read())) if form.counted else None
        return cls(weights, form.tagged, moments, counters)

    def to_bytes(self) -> bytes:
        weights = (array.tobytes() for array in self.weights.values())
        moments = (array.tobytes() for pair in self.moments.values() for array in pair)
        counters = _COUNTERS.pack(*self.counters) if self.counters else b""
        return b"".join([*weights, _TAG * self.tagged, *moments, counters])


class _Form(NamedTuple):
    """Which parts a file has. Nothing in it says so, but its length and the tag."""

    training: bool
    weight_bytes: int
    tagged: bool
    with_moments: Sequence[Slot]
    counted: bool

    @property
    def size(self) -> int:
        moments = sum(8 * slot.size for slot in self.with_moments)
        return self.weight_bytes + len(_TAG) * self.tagged + moments + _COUNTERS.size * self.counted

    def fits(self, file: BinaryIO, size: int) -> bool:
        if size != self.size:
            return False
        file.seek(self.weight_bytes)
        if self.tagged and file.read(len(_TAG)) != _TAG:
            return False
        file.seek(size - _COUNTERS.size * self.counted)
        return not self.counted or _COUNTERS.unpack(file.read())[0] < _MOST_EPOCHS


def _forms(slots: Sequence[Slot]) -> Iterator[_Form]:
    trained = [slot for slot in slots if slot.has_moments]
    # A file may come from before its layers were frozen, as a backbone's does.
    unfrozen = [slot for slot in slots if not slot.is_state]
    tails = [(False, []), (True, []), (True, trained), (True, unfrozen)]
    for training, (tagged, moments), counted in itertools.product(
        (True, False), tails, (True, False)
    ):
        if training or not (moments or counted):
            yield _Form(training, _weight_bytes(slots, training), tagged, moments, counted)


def _weight_bytes(slots: Sequence[Slot], training: bool) -> int:
    return sum(slot.size * slot.stored_type(training=training).itemsize for slot in slots)


def _wrong_length(size: int, slots: Sequence[Slot]) -> NnjaxError:
    needed = _weight_bytes(slots, training=True)
    whole = _Form(True, needed, True, [slot for slot in slots if slot.has_moments], True).size
    rest = (
        f"What follows them is not NNTrainer's tag, moments or counters, which make up to {whole}. "
        if size > needed
        else ""
    )
    return NnjaxError(
        f"it has {size} bytes, but the weights of this .ini take {needed}. {rest}"
        "Give the .bin that was saved with these layers and this model_tensor_type."
    )
