"""`TableSet`: files with the same columns, which are read one at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from nnjax.data.tables.reading import read_table
from nnjax.data.tables.table import Table, TableFormat
from nnjax.errors import NnjaxError, listing, located

_SAMPLED_FILES, _SAMPLED_CELLS = 8, 2**18


@dataclasses.dataclass(frozen=True, eq=False)
class TableSet:
    """Tables whose columns are spelt as in the first, with the fields of their paths as more.

    Attributes:
        file_names: What messages call each file, unless there is only one.
        first: The first file's own columns.
        fields: The fields that stand as columns, each with one text for each file.
        names: The columns to read, which every file must have.
        allowed: The other columns that a file may have, or None if it may have any.
    """

    paths: Sequence[Path]
    file_names: Sequence[str]
    format: TableFormat
    first: Table
    fields: Mapping[str, Sequence[str]]
    names: tuple[str, ...] = ()
    allowed: Collection[str] | None = None

    @classmethod
    def open(
        cls,
        paths: Sequence[Path],
        fields: Mapping[str, Sequence[str]],
        inferred: Collection[str],
        format: TableFormat,
    ) -> Self:
        """Read the first file. A field hides a column of its name, unless it is only `inferred`."""
        written = fields.keys() - inferred
        format = format._replace(names=tuple(n for n in format.names if n not in written))
        with _naming(fields["file"], 0):
            first = read_table(paths[0], format)
        if format.had_header is None:  # this settles any other file that leaves it open
            format = format._replace(had_header=first.has_header)
        kept = {name: own for name, own in fields.items() if name in written or not first.has(name)}
        return cls(paths, fields["file"], format, first, kept)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def own_columns(self) -> list[str]:
        return [name for name in self.first.columns if not self.is_field(name)]

    def is_field(self, name: str) -> bool:
        return any(name.casefold() == field.casefold() for field in self.fields)

    def find(self, name: str) -> str:
        """The spelling of a field's or a column's name."""
        fields = (field for field in self.fields if name.casefold() == field.casefold())
        return next(fields, None) or self.first.find(name)

    def has(self, name: str) -> bool:
        return self.is_field(name) or self.first.has(name)

    def reading(self, names: Sequence[str], allowed: Collection[str] | None = None) -> Self:
        return dataclasses.replace(self, names=tuple(dict.fromkeys(names)), allowed=allowed)

    def with_names(self, names: Sequence[str]) -> Self:
        """Give the columns of files without a header these names, in order."""
        format = self.format._replace(positions=tuple(names))
        columns = dict(zip(names, self.first.columns.values(), strict=True))
        first = dataclasses.replace(self.first, columns=columns)
        return dataclasses.replace(self, format=format, first=first)

    def read(self, index: int) -> Table:
        """One file, which has at least the columns in `names`."""
        table = self.first if index == 0 else self._like_first(index)
        constants = {
            name: pa.repeat(texts[index], len(table))
            for name, texts in self.fields.items()
            if name in self.names
        }
        return dataclasses.replace(table, columns=table.columns | constants)

    def read_named(self, index: int) -> Table:
        """Do as `read` does, but name the file in errors and in the table's places."""
        with _naming(self.file_names, index):
            table = self.read(index)
        name = f"{self.file_names[index]}: " if len(self) > 1 else ""
        return dataclasses.replace(table, where=lambda row: name + table.where(row))

    @functools.cached_property
    def samples(self) -> list[Table]:
        """The only file, or the first rows of a few files from all over the set."""
        if len(self) == 1:
            return [self.read(0)]
        indices = np.unique(np.linspace(0, len(self) - 1, _SAMPLED_FILES, dtype=int))
        most = max(_SAMPLED_CELLS // len(self.first.columns), 64)
        tables = map(self.read_named, indices)
        return [own if len(own) <= most else _head(own, most) for own in tables]

    @functools.cached_property
    def sample(self) -> Table:
        """The `samples` as one table, to judge what the columns hold."""
        tables = self.samples
        if len(tables) == 1:
            return tables[0]
        columns = {n: pa.concat_arrays([own.text(n) for own in tables]) for n in self.names}
        starts = np.cumsum([0, *map(len, tables)])

        def where(row: int) -> str:
            index = np.searchsorted(starts, row, "right") - 1
            return tables[index].where(row - starts[index])

        return dataclasses.replace(tables[0], columns=columns, where=where)

    def _like_first(self, index: int) -> Table:
        table = read_table(self.paths[index], self.format)
        wanted = [name for name in self.names if name not in self.fields]
        found = {name: table.find(name) for name in wanted if table.has(name)}
        lacking = [name for name in wanted if name not in found]
        extra = []
        if self.allowed is not None:
            allowed = {table.find(n) for n in (*self.allowed, *self.fields) if table.has(n)}
            extra = [n for n in table.columns if n not in allowed and n not in found.values()]
        elif not (table.has_header or self.first.has_header):  # a column more may shift the rest
            extra = list(table.columns)[len(self.first.columns) :]
        if lacking or extra:
            changes = [("lacks", lacking), ("also has", extra)]
            finding = " and ".join(f"{how} {listing(map(repr, n), 8)}" for how, n in changes if n)
            raise NnjaxError(
                f"its columns differ from those of {self.file_names[0]}: it {finding}. Give all "
                "files the same columns, or list those that they share in columns under [data]. "
                "If only some files are the data, name them with a pattern such as 'logs/*/*.csv'."
            )
        others = {n: own for n, own in table.columns.items() if n not in found.values()}
        columns = others | {name: table.columns[own] for name, own in found.items()}
        return dataclasses.replace(table, columns=columns)


def _head(table: Table, count: int) -> Table:
    empty = [row for row in table.empty_rows() if row.rows_above < count]
    return dataclasses.replace(table.take(np.arange(count)), empty_rows=lambda: empty)


def _naming(file_names: Sequence[str], index: int) -> contextlib.AbstractContextManager[None]:
    return located(file_names[index]) if len(file_names) > 1 else contextlib.nullcontext()
