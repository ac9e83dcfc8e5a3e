"""`Table`: named columns, whatever kind of file they came from."""

import dataclasses
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnjax.errors import NnjaxError, listing, unknown

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")


class EmptyRow(NamedTuple):
    """A row without any value. `has_cells` tells one such as `,,` from a blank line."""

    line: int
    rows_above: int
    has_cells: bool


class TableFormat(NamedTuple):
    """What is known of a table before it is read.

    Attributes:
        names: Columns that it should have, to find its header or its sheet by.
        has_header: Whether a row names the columns, if the user has said so.
        had_header: Whether the training data had one. It decides only what the file leaves open.
        sheet: The name of a workbook's sheet.
        positions: The names for the columns of a file that has just so many, and no header.
    """

    names: tuple[str, ...] = ()
    has_header: bool | None = None
    had_header: bool | None = None
    sheet: str | None = None
    positions: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Table:
    """Arrow columns of one length: trimmed text, or the types that a Parquet file gave them.

    Attributes:
        where: Says where a row is in the file, such as `line 7`.
        delimiter: The character between the cells, if the file has one.
        empty_rows: Finds the rows that were skipped, above the last one, for being empty.
        has_header: Whether the file names the columns. If not, they are `0`, `1` and so on.
    """

    columns: dict[str, pa.Array]
    where: Callable[[int], str]
    delimiter: str = ""
    empty_rows: Callable[[], list[EmptyRow]] = list
    has_header: bool = True

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, name: str) -> str:
        """Return the file's spelling of a column's name, which may differ in case or separators."""
        if (found := self._spelling(name)) is not None:
            return found
        if not self.has_header and not name.isdecimal():
            raise NnjaxError(
                f"no line names the columns, so there is no {name!r}. Add a header row above the "
                f"data, or call the columns by their numbers, from 0 to {len(self.columns) - 1}. "
                "A label may also be a file of one column."
            )
        raise unknown("column", name, self.columns)

    def has(self, name: str) -> bool:
        return self._spelling(name) is not None

    def _spelling(self, name: str) -> str | None:
        if name in self.columns:
            return name
        for key in (fold_case, normalize_name):
            if len(alike := [column for column in self.columns if key(column) == key(name)]) == 1:
                return alike[0]
        return None

    def text(self, name: str) -> pa.Array:
        """A column as text, with "" for a null."""
        column = self.columns[name]
        try:
            return pc.cast(column, pa.large_string()).fill_null("")
        except pa.ArrowException:
            raise NnjaxError(
                f"column {name!r} holds {column.type}, not a number or text in each row. "
                f"Convert it, or {drop_advice([name])}."
            ) from None

    def take(self, rows: np.ndarray) -> Self:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        where = self.where
        return dataclasses.replace(self, columns=columns, where=lambda i: where(int(rows[i])))

    def place(self, row: int, name: str) -> str:
        """Say where a cell is in the file, for a message."""
        return f"{self.where(row)}, column {name!r}"

    def cell(self, row: int, name: str) -> str:
        """Say where a cell is and what it holds, for a message."""
        return f"{self.place(row, name)} is {self.text(name)[row].as_py()[:60]!r}"


def fold_case(name: str) -> str:
    """Normalise text for comparing it without regard to case or Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def normalize_name(name: str) -> str:
    """Normalise a column's name, so that `bill_length`, `Bill Length` and `bill.length` match."""
    bare = fold_case(name).removeprefix("# ")  # NumPy writes a header as a comment
    return re.sub(r"(?<=\w)[\s_.-]+(?=\w)", " ", bare)


def is_missing(cells: pa.Array, words: Sequence[str] = MISSING) -> np.ndarray:
    """Which cells hold one of the `words` that mean a missing value, in any case."""
    return as_booleans(pc.is_in(pc.ascii_lower(cells), pa.array(words, cells.type)))


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which cells match a regular expression in full."""
    return as_booleans(pc.match_substring_regex(cells, f"^({pattern})$"))


def as_booleans(booleans: pa.Array) -> np.ndarray:
    """Convert Arrow booleans to NumPy, with false for a null."""
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def by_name(names: Sequence[str], columns: Sequence[pa.Array]) -> dict[str, pa.Array]:
    """Map names to columns, and refuse a name that occurs twice."""
    named = {}
    for name, column in zip(names, columns, strict=True):
        if name in named:
            raise NnjaxError(
                f"two columns are named {name!r}. Rename one; the header is: {listing(names)}."
            )
        named[name] = column
    return named


def drop_advice(names: Sequence[str]) -> str:
    """The advice to drop these columns, for a message."""
    return f"leave it out with {config_line('drop', names)}"


def config_line(key: str, names: Sequence[str]) -> str:
    """Format a setting for a user to paste. A JSON list of text is also valid TOML and YAML."""
    return f"{key} = {json.dumps(list(names), ensure_ascii=False)} under [data]"
