"""Cutting recordings into windows, which are read from the rows and do not copy them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from nnjax.data import mapped
from nnjax.data.mapped import Mapped, iter_chunks

Array = np.ndarray | Mapped


@dataclasses.dataclass(frozen=True)
class Windows:
    """Runs of consecutive rows, in order. One that is shorter than `size` repeats its last row."""

    starts: np.ndarray
    lengths: np.ndarray
    size: int

    @classmethod
    def tiling(cls, bounds: np.ndarray, size: int) -> Self:
        """Windows that hold each row once. `bounds` are where recordings start and end."""
        recording, place = _numbered(-(-np.diff(bounds) // size))
        starts = bounds[recording] + place * size
        return cls(starts, np.minimum(bounds[recording + 1] - starts, size), size)

    @classmethod
    def sliding(cls, bounds: np.ndarray, size: int, stride: int) -> Self:
        """Whole windows, `stride` rows apart. A recording shorter than one gives a padded one."""
        recording, place = _numbered(np.maximum(np.diff(bounds) - size, 0) // stride + 1)
        starts = bounds[recording] + place * stride
        return cls(starts, np.minimum(bounds[recording + 1] - starts, size), size)

    @classmethod
    def whole(cls, bounds: np.ndarray, size: int) -> Self:
        """The first `size` rows of each recording."""
        return cls(bounds[:-1], np.minimum(np.diff(bounds), size), size)

    @classmethod
    def starting_at(cls, starts: np.ndarray, size: int) -> Self:
        return cls(starts, np.broadcast_to(size, starts.shape), size)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def stops(self) -> np.ndarray:
        return self.starts + self.lengths

    def only(self, kept: np.ndarray) -> Self:
        return type(self)(self.starts[kept], self.lengths[kept], self.size)

    def shifted(self, rows: int) -> Self:
        return dataclasses.replace(self, starts=self.starts + rows)

    def following(self, size: int) -> Self:
        """The `size` rows after each window."""
        return self.starting_at(self.stops, size)

    def membership(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function that says, of each row number, whether a window holds that row."""
        stops = np.append(0, self.stops)
        return lambda rows: rows < stops[self.starts.searchsorted(rows, "right")]

    def mask(self) -> Array | None:
        """Booleans that are false at the padding, or None if there is none."""
        if (self.lengths == self.size).all():
            return None
        return _loaded_if_small(
            Mapped.of(self.lengths).converted(lambda own: np.arange(self.size) < own[:, None])
        )

    def of(self, rows: Array) -> Array:
        """The windows of an array of rows. They are lazy unless a copy is small."""

        def read(chosen: Any) -> np.ndarray:
            starts, lengths = self.starts[chosen], self.lengths[chosen]
            steps = np.minimum(np.arange(self.size), lengths[:, None] - 1)
            if isinstance(rows, np.ndarray):
                return rows.take(starts[:, None] + steps, axis=0)
            if not len(starts):
                return np.zeros((0, self.size, *rows.shape[1:]), rows.dtype)
            if np.ptp(starts) <= 2 * steps.size:  # neighbours take one read
                first = starts.min()
                return rows[first : (starts + lengths).max()][starts[:, None] - first + steps]
            stretches = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            joined = np.concatenate([rows[start:stop] for start, stop in stretches])
            return joined[(lengths.cumsum() - lengths)[:, None] + steps]

        row_bytes = rows.row_bytes if isinstance(rows, Mapped) else rows[:1].nbytes
        shape = (len(self), self.size, *rows.shape[1:])
        return _loaded_if_small(Mapped(read, shape, rows.dtype, self.size * row_bytes), rows)

    def last_of(self, rows: Array) -> Array:
        """The last row of each window."""
        if isinstance(rows, Mapped):
            return _loaded_if_small(rows.only(self.stops - 1))
        is_every_row = self.size == 1 and len(self) == len(rows)
        return rows if is_every_row else rows[self.stops - 1]


def converted(array: Array, convert: Callable[[np.ndarray], np.ndarray]) -> Array:
    return array.converted(convert) if isinstance(array, Mapped) else convert(array)


def loaded(array: Array) -> np.ndarray:
    """Read a lazy array, without holding more than a chunk of what it is computed from."""
    if isinstance(array, np.ndarray):
        return array
    whole = np.empty(array.shape, array.dtype)
    for start, chunk in iter_chunks(array):
        whole[start : start + len(chunk)] = chunk
    return whole


def _loaded_if_small(array: Mapped, rows: Array | None = None) -> Array:
    """Load an array that is small, or little larger than the `rows` that are in memory anyway."""
    in_memory = rows.nbytes if isinstance(rows, np.ndarray) else 0
    size = math.prod(array.shape) * array.dtype.itemsize
    return loaded(array) if size <= max(mapped.LOADED_BYTES, 1.25 * in_memory) else array


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, each member's group and its place in that group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]
