"""Named columns, whatever file they came from."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnjax.data.header import loosely, spelt_loosely
from nnjax.errors import NnjaxError, listing, unknown

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")


class EmptyRow(NamedTuple):
    """A row without a value. It `has_cells` if it is more than a blank line, as `,,` is."""

    line: int
    rows_above: int
    has_cells: bool


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns of one length: trimmed text, or the types that a Parquet file gave them.

    Attributes:
        where: Says where a row stands in the file.
        delimiter: What stood between the cells, if anything.
        empty_rows: Finds those that were skipped above the last row.
    """

    columns: dict[str, pa.Array]
    where: Callable[[int], str]
    delimiter: str = ""
    empty_rows: Callable[[], list[EmptyRow]] = list

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, name: str) -> str:
        """The column's name as this file spells it."""
        if name in self.columns:
            return name
        for key in (loosely, spelt_loosely):
            if len(alike := [column for column in self.columns if key(column) == key(name)]) == 1:
                return alike[0]
        raise unknown("column", name, self.columns)

    def text(self, name: str) -> pa.Array:
        column = self.columns[name]
        try:
            return pc.cast(column, pa.large_string()).fill_null("")
        except pa.ArrowException:
            raise NnjaxError(
                f"column {name!r} holds {column.type}, not a number or text in each row. "
                f"Convert it, or {leave_out([name])}."
            ) from None

    def take(self, rows: np.ndarray) -> Self:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, where=lambda i: self.where(int(rows[i])))

    def place(self, row: int, name: str) -> str:
        return f"{self.where(row)}, column {name!r}"

    def cell(self, row: int, name: str) -> str:
        """A cell's place and content, for a message."""
        return f"{self.place(row, name)} is {self.text(name)[row].as_py()[:60]!r}"


def is_missing(cells: pa.Array, words: Sequence[str] = MISSING) -> np.ndarray:
    return flags(pc.is_in(pc.ascii_lower(cells), pa.array(words, cells.type)))


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(cells, f"^({pattern})$"))


def flags(booleans: pa.Array) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def by_name(names: Sequence[str], columns: Sequence[pa.Array]) -> dict[str, pa.Array]:
    named = {}
    for name, column in zip(names, columns, strict=True):
        if name in named:
            raise NnjaxError(
                f"two columns are named {name!r}. Rename one; the header is: {listing(names)}."
            )
        named[name] = column
    return named


def leave_out(names: Sequence[str]) -> str:
    return f"leave it out with {config_line('drop', names)}"


def config_line(key: str, names: Sequence[str]) -> str:
    """As it can be pasted: a JSON list of text is also one in TOML and YAML."""
    return f"{key} = {json.dumps(list(names), ensure_ascii=False)} under [data]"
