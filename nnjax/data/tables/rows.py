"""`Rows`: the rows of a set of tables, end to end, as one matrix of numbers.

A text stands in the matrix as its hash, and is read again from a file when it is needed. So each
file is parsed on its own, and the matrix can stay on disk.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from nnjax.data import mapped
from nnjax.data.mapped import Mapped, iter_chunks
from nnjax.data.media.cache import CachedFiles, Decoder
from nnjax.data.tables.numbers import holds_numbers, read_numbers
from nnjax.data.tables.table import MISSING, Table, is_missing
from nnjax.data.tables.table_set import TableSet
from nnjax.data.tables.windows import Array, converted
from nnjax.errors import NnjaxError

# The first value of each row of the matrix.
_PLAIN, _AFTER_EMPTY_ROW, _SKIPPED = 0, 1, 2
_SAMPLED_VALUES = 2**20


class Column(NamedTuple):
    """A column, and how its cells are stored. A missing one is NaN.

    Attributes:
        kind: A `number` is parsed. A `label` is too if it can be, and is otherwise infinite. A
            `text` is hashed, and so is a `key`, of which none counts as missing.
    """

    name: str
    kind: Literal["number", "label", "text", "key"]


class Distinct(NamedTuple):
    """The distinct texts of a column, in the order of their hashes."""

    hashes: np.ndarray
    texts: list[str]
    first_rows: np.ndarray
    counts: np.ndarray

    def look_up(self, hashes: np.ndarray, values: np.ndarray, missing: int | str) -> np.ndarray:
        """The entry of `values` for each hash. NaN sorts last, and gets `missing`."""
        return np.append(values, np.array(missing, values.dtype))[self.hashes.searchsorted(hashes)]


class Rows:
    """Some columns of a set of tables.

    Attributes:
        values: A float64 matrix, with a row for each row of the files.
        offsets: The number of each file's first row, and then the number of rows.
    """

    def __init__(
        self,
        tables: TableSet,
        columns: Sequence[Column],
        classes: Sequence[str] = (),
        required: Sequence[str] = (),
    ) -> None:
        """Parse every file.

        Args:
            classes: Labels that do not mean a missing value, even if they are spelt like one.
            required: Labels without which a row is skipped, whatever else it holds.
        """
        self.tables, self._required = tables, tuple(required)
        self._slots = {column: i for i, column in enumerate(dict.fromkeys(columns), 1)}
        self._missing_labels = [word for word in MISSING if word not in map(str.lower, classes)]
        self._table = functools.lru_cache(1)(tables.read_named)
        if len(tables) == 1:
            self.values: Array = self._parse(tables.read(0))
            self.offsets = np.array([0, len(self.values)])
        else:
            self.values, self.offsets = self._parse_all()

    def __len__(self) -> int:
        return len(self.values)

    def slot(self, column: Column) -> int:
        """A column's index in the matrix."""
        return self._slots[column]

    def converted(self, convert: Callable[[np.ndarray], np.ndarray]) -> Array:
        """Apply `convert` to the matrix: at once, or as it is read if it is on disk."""
        return converted(self.values, convert)

    def column(self, column: Column) -> Array:
        return self.converted(lambda values: values[:, self.slot(column)].copy())

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers and the values of the rows that are not skipped, some at a time."""
        for start, values in iter_chunks(self.values):
            kept = np.flatnonzero(values[:, 0] != _SKIPPED)
            yield start + kept, values if len(kept) == len(values) else values[kept]

    def where(self, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The numbers of the rows, skipped or not, whose values pass a test."""
        found = [start + np.flatnonzero(test(values)) for start, values in iter_chunks(self.values)]
        return np.concatenate(found)

    def after_empty_rows(self) -> np.ndarray:
        return self.where(lambda values: values[:, 0] == _AFTER_EMPTY_ROW)

    def changes(self, column: Column) -> np.ndarray:
        """The numbers of the rows in which a key differs from the one above."""
        found, last = [], np.nan
        for start, own in iter_chunks(self.column(column)):
            found.append(start + np.flatnonzero(np.diff(own, prepend=last)))
            last = own[-1]
        return np.concatenate(found)

    @functools.cached_property
    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """As `chunks` gives, in one piece: all rows of one file, or evenly spread rows of many."""
        size = len(self) * self.values.shape[1]
        step = 1 if len(self.tables) == 1 else -(-size // _SAMPLED_VALUES)
        if step == 1 and isinstance(self.values, np.ndarray):
            return next(self.chunks())
        picked = [(own[own % step == 0], values[own % step == 0]) for own, values in self.chunks()]
        numbers, values = map(np.concatenate, zip(*picked, strict=True))
        return numbers, values

    def distinct(
        self, column: Column, picks: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Distinct:
        """The texts in a hashed column: of all rows, or of those that it `picks` by number."""
        parts = []
        for numbers, values in self.chunks():
            own = values[:, self.slot(column)]
            kept = ~np.isnan(own) & (True if picks is None else picks(numbers))
            hashes, first, counts = np.unique(own[kept], return_index=True, return_counts=True)
            parts.append((hashes, numbers[kept][first], counts))
        hashes, rows, counts = map(np.concatenate, zip(*parts, strict=True))
        hashes, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        rows = rows[first]
        texts = dict(self._texts(np.sort(rows), column.name))
        return Distinct(hashes, [texts[row] for row in rows], rows, np.bincount(inverse, counts))

    def file_of(self, rows: np.ndarray) -> np.ndarray:
        return (self.offsets.searchsorted(rows, "right") - 1).astype(np.int32)

    def locate(self, row: int) -> tuple[Table, int]:
        """Read the table that holds a row, and give the row's number in it."""
        index = int(self.file_of(np.array(row)))
        return self._table(index), int(row - self.offsets[index])

    def place(self, row: int, name: str) -> str:
        table, row = self.locate(row)
        return table.place(row, name)

    def cell(self, row: int, name: str) -> str:
        table, row = self.locate(row)
        return table.cell(row, name)

    def is_missing(self, table: Table, label: str) -> np.ndarray:
        return is_missing(table.text(label), self._missing_labels)

    def _texts(self, rows: np.ndarray, name: str) -> Iterator[tuple[int, str]]:
        """Yield each of these sorted rows with its cell, reading no file twice."""
        files, firsts = np.unique(self.file_of(rows), return_index=True)
        for index, own in zip(files.tolist(), np.split(rows, firsts[1:]), strict=False):
            if name in self.tables.fields:
                texts = [self.tables.fields[name][index]] * len(own)
            else:
                texts = self._table(index).text(name).take(own - self.offsets[index]).to_pylist()
            yield from zip(own.tolist(), texts, strict=True)

    def _parse_all(self) -> tuple[Array, np.ndarray]:
        """The `values` and `offsets` of many files, which are parsed only if they have changed."""
        tables, width = self.tables, 1 + len(self._slots)
        indices = {path: index for index, path in enumerate(tables.paths)}

        def decode(
            path: Path,
        ) -> Iterator[np.ndarray]:  # lazily, so one file is in memory at a time
            yield self._parse(tables.read(indices[path]))

        fields = [tables.fields.get(name) for name in tables.names]
        reading = tables.format, tables.allowed, self._missing_labels, self._required
        decoder = Decoder("reading tables", (*self._slots, fields, *reading), np.float64, decode)
        estimate = 8 * width * len(tables.first) * len(tables)
        largest = 4 * sum(path.stat().st_size for path in tables.paths if path.exists())
        decoded = CachedFiles(tables.paths, tables.file_names).decoded(
            decoder, min(estimate, largest)
        )
        offsets = np.append(0, (decoded.lengths // width).cumsum())
        count = int(offsets[-1])

        def read(rows: slice | np.ndarray) -> np.ndarray:
            if isinstance(rows, slice) and rows.step is None:
                start, stop, _ = rows.indices(count)
                return decoded.read(start * width, max(stop - start, 0) * width).reshape(-1, width)
            numbers = np.arange(*rows.indices(count)) if isinstance(rows, slice) else rows
            return decoded.rows((width,), numbers.astype(np.int64) * width)[:]

        values = Mapped(read, (count, width), np.dtype(np.float64), 8 * width)
        return values if 8 * width * count > mapped.LOADED_BYTES else values[:], offsets

    def _parse(self, table: Table) -> np.ndarray:
        values = np.full((len(table), 1 + len(self._slots)), np.nan)
        values[:, 0] = _PLAIN
        values[[row.rows_above for row in table.empty_rows()], 0] = _AFTER_EMPTY_ROW
        for name in self._required:
            values[self.is_missing(table, name), 0] = _SKIPPED
        kept: slice | np.ndarray = slice(None)
        if (values[:, 0] == _SKIPPED).any():
            kept = np.flatnonzero(values[:, 0] != _SKIPPED)
            table = table.take(kept)
        if len(table):
            for column, own in self._parse_columns(table).items():
                values[kept, self.slot(column)] = own
        return values

    def _parse_columns(self, table: Table) -> dict[Column, np.ndarray]:
        numbers, labels = (
            [own for own in self._slots if own.kind == kind] for kind in ("number", "label")
        )
        found = dict(zip(numbers, read_numbers(table, [own.name for own in numbers]), strict=True))
        found |= dict.fromkeys(labels, np.array(np.inf))
        names = [own.name for own in labels]
        if all(holds_numbers(table, name) for name in names):
            with contextlib.suppress(NnjaxError):  # they may yet be the names of classes
                found |= zip(labels, read_numbers(table, names), strict=True)
        for column in self._slots.keys() - found.keys():
            words = self._missing_labels if column.name in names else MISSING
            found[column] = _hashes(table.text(column.name), () if column.kind == "key" else words)
        return found


def _hashes(cells: pa.Array, missing: Sequence[str]) -> np.ndarray:
    """A hash of each cell in 48 bits, which float64 holds exactly, or NaN if it is missing."""
    encoded = cells.dictionary_encode()
    texts = encoded.dictionary.cast(pa.large_binary()).to_pylist()
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    hashes = (np.frombuffer(digests, "<u8") >> np.uint64(16)).astype(np.float64)
    hashes[is_missing(encoded.dictionary, missing)] = np.nan
    return hashes[encoded.indices.to_numpy()]
