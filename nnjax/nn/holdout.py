"""Which examples a model's training held out for validation."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax.errors import NnjaxError, require_integer


class Section(NamedTuple):
    """Consecutive examples, of which the last are held out, or with a seed a random choice.

    With one seed, a smaller fraction holds out a subset of what a larger one does.
    """

    size: int
    fraction: float
    seed: int | None = None

    def held_out(self) -> np.ndarray:
        order: np.ndarray = np.arange(self.size, dtype=np.int32 if self.size < 2**31 else np.int64)
        if self.seed is not None:
            np.random.default_rng(self.seed).shuffle(order)
        flags = np.zeros(self.size, bool)
        flags[order[self.size - round(self.size * self.fraction) :]] = True
        return flags


@dataclasses.dataclass(frozen=True)
class Holdout:
    """A division of a data set into training and validation examples.

    Attributes:
        sections: They cover the data set, in order. A single one of size 0 stands for a data set
            of which nothing is known.
        gap: How many examples on either side of a held-out one are left unused, because they
            share rows of a recording with it.
        checksums: The position and checksum of a few examples, to recognise the data set by.
        training_checksum: For a run that recorded no `checksums`, the CRC-32 of the first input
            of all the examples that trained, as its checkpoint has it.
    """

    sections: tuple[Section, ...]
    gap: int = 0
    checksums: tuple[tuple[int, int], ...] = ()
    training_checksum: int | None = None

    def __post_init__(self) -> None:
        require_integer("the number of sections", len(self.sections))
        require_integer("gap", self.gap, least=0, most=self.size)
        for size, fraction, seed in self.sections:
            if min(size, seed or 0) < 0 or not 0 <= fraction < 1:
                raise NnjaxError(f"{fraction} of {size} examples cannot be held out.")

    @property
    def size(self) -> int:
        return sum(section.size for section in self.sections)

    def rows(self, size: int) -> Sequence[np.ndarray]:
        """Of the first `size` examples, those that train and those that are held out."""
        held = np.concatenate([section.held_out() for section in self.sections])[:size]
        unused = held
        if self.gap:
            before, places = np.append(0, held.cumsum()), np.arange(len(held))
            ends = (np.clip(places + offset, 0, len(held)) for offset in (-self.gap, self.gap + 1))
            unused = np.less(*(before[end] for end in ends))
        dtype = np.int32 if size < 2**31 else np.int64
        return np.flatnonzero(~unused).astype(dtype), np.flatnonzero(held).astype(dtype)
