"""Reading delimited text, such as CSV, as a `Table` whose cells are all text.

Files come as people and spreadsheets save them, so the header row and the delimiter are detected,
and titles, empty rows and unnamed index columns are skipped.
"""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from nnjax.data.tables.header import HEADER_WITHIN_LINES, find_header, is_spaced, split_at_spaces
from nnjax.data.tables.table import PANDAS_INDEX, EmptyRow, Table, TableFormat, by_name, matches
from nnjax.errors import NnjaxError
from nnjax.filesystem import read_text

# What the Arduino IDE's serial monitor puts before each line.
_MONITOR_TIME = re.compile(r"^\d\d:\d\d:\d\d[.:]\d{3} -> ?", re.MULTILINE)
# What tflite-micro's magic wand prints before each gesture
_DASHES = re.compile(r"^-(,-)+$", re.MULTILINE)
# A cell for Arduino's serial plotter, such as `aX:0.25`
_PLOTTED = re.compile(r"([A-Za-z_]\w*): ?[+-]?\d+(?:\.\d+)?")


def read_delimited(path: Path, format: TableFormat) -> Table:
    """Read a text file whose cells are separated by commas, semicolons, tabs, bars or spaces."""
    text = read_text(path)
    if _MONITOR_TIME.match(text):
        text = _MONITOR_TIME.sub("", text)
    if "-,-" in text:
        text = _DASHES.sub("", text)
    if names := _plotted_names(_top(text)):
        return _parse_plotted(text, names)
    rows = _top(text)[1:]
    if rows and all(line.count(";") == 1 and re.search(r",.*[.,].*;$", line) for line in rows):
        text = _without_closing_semicolons(text, rows[0].count(","))
    if not is_spaced(_top(text), format.names):
        return parse_delimited(text, format)
    text = "\n".join("\t".join(split_at_spaces(line)) for line in text.split("\n"))
    return parse_delimited(re.sub(r"(?m)^#\t", "", text), format, "\t")  # NumPy's header


def parse_delimited(text: str, format: TableFormat, delimiter: str = "") -> Table:
    """Parse text whose delimiter is this one, or else is detected."""
    lines = text.split("\n", HEADER_WITHIN_LINES)
    header = find_header(lines[:HEADER_WITHIN_LINES], format, delimiter)
    rows = "\n".join(lines[header.line :])
    if header.is_in_file and not header.looks_like_data:
        # A board prints its header again when it restarts.
        rows = rows.replace(f"\n{lines[header.line - 1]}\n", "\n\n")
    body = _Body(rows, header.delimiter, header.line)
    cells = body.cells(len(header.names))
    if header.is_in_file:
        columns = _name_columns(header.names, cells, body)
    else:
        while not _is_filled(cells[-1]).any():
            cells.pop()
        names = format.positions if len(format.positions) == len(cells) else header.names
        columns = dict(zip(names, cells, strict=False))
    return Table(columns, body.where, header.delimiter, body.empty_rows, header.is_in_file)


def _top(text: str) -> list[str]:
    """The first lines that are not blank."""
    return list(filter(str.strip, text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]))


def _without_closing_semicolons(text: str, commas: int) -> str:
    """Mend rows as WISDM has them: some share a line, and some have a comma too many."""
    rows = re.sub(r"(?m);$", "", text).replace(";", "\n").split("\n")
    return "\n".join(row.removesuffix(",") if row.count(",") > commas else row for row in rows)


def _plotted_names(lines: list[str]) -> tuple[str, ...]:
    """The columns' names, if every cell holds its own name and a number."""
    if any(_PLOTTED.sub("", line).strip(", \t") for line in lines):
        return ()
    names, *others = {tuple(_PLOTTED.findall(line)) for line in lines} or {()}
    return names if not others and len(set(names)) == len(names) else ()


def _parse_plotted(text: str, names: tuple[str, ...]) -> Table:
    row = r"[,\t ]+".join(rf"{name}: ?([^,\s]+)" for name in names)
    text = re.sub(rf"(?m)^ *{row}[,\t ]*$", lambda found: ",".join(found.groups()), text)
    table = parse_delimited(text, TableFormat(has_header=False, positions=names), ",")
    return dataclasses.replace(table, has_header=True)


@dataclasses.dataclass(frozen=True)
class _Body:
    """The lines below the header."""

    text: str
    delimiter: str
    header_line: int

    def where(self, row: int) -> str:
        for line, _ in itertools.islice(self._records(), row, None):
            return f"line {line}"
        return f"row {row + 1}"

    def empty_rows(self) -> list[EmptyRow]:
        if not re.search(f"\n[{self._blank}]*\n", f"\n{self.text}".rstrip(f"{self._blank}\n")):
            return []
        empty, filled = [], 0
        for line, cells in self._all_records():
            if _holds_a_value(cells):
                filled += 1
            else:
                empty.append(EmptyRow(line, filled, len(cells) > 1 or cells == [""]))
        return [row for row in empty if row.rows_above < filled]

    @property
    def _blank(self) -> str:
        """The characters that an empty row may hold."""
        return f'{self.delimiter} \t"'

    def _records(self, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        return (row for row in self._all_records(strict=strict) if _holds_a_value(row[1]))

    def _all_records(self, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yield rows with their line numbers, which Arrow does not keep. This is slow."""
        # A StringIO would copy all of the text, at four bytes a character.
        lines = (found[0] for found in re.finditer(r".*\n|.+", self.text))
        reader = csv.reader(lines, delimiter=self.delimiter, strict=strict)
        line = self.header_line + 1
        try:
            for cells in reader:
                yield line, cells
                line = self.header_line + reader.line_num + 1
        except csv.Error:
            raise NnjaxError(
                f"line {line}: a quote opens a cell but does not close it. Close or remove it."
            ) from None

    def cells(self, names: int) -> list[pa.Array]:
        """Parse the rows into columns of text, below a header that has this many `names`."""
        widths = collections.Counter(
            len(cells) for _, cells in itertools.islice(self._records(), 100)
        )
        if not widths:
            raise _no_rows_error()
        usual = widths.most_common(1)[0][0]
        width = usual if abs(usual - names) == 1 and len(widths) == 1 else names
        keys = [str(i) for i in range(width)]
        body = self.text.encode()

        def skip_if_empty(row: Any) -> str:
            return "error" if row.text.strip(self._blank) else "skip"

        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(body),
                pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=2**26),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=skip_if_empty,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            )
        except pa.ArrowInvalid as error:
            for line, cells in self._records():
                if len(cells) != width:
                    raise NnjaxError(
                        f"line {line} has {len(cells)} cells where {width} are expected. Fix or "
                        f"remove that line; a cell that holds {self.delimiter!r} needs quotes, "
                        "with no space before them."
                    ) from None
            raise NnjaxError(f"cannot read it as a table ({error}). Save it as CSV.") from None
        if any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns):
            # Arrow lets a stray quote swallow the rows after it.
            collections.deque(self._records(strict=True), maxlen=0)
        columns = [_trim(column.combine_chunks()) for column in table.columns]
        filled = np.any([_is_filled(column) for column in columns], axis=0)
        if not filled.any():
            raise _no_rows_error()
        return columns if filled.all() else [column.filter(filled) for column in columns]


def _holds_a_value(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _no_rows_error() -> NnjaxError:
    return NnjaxError("there is a header but no rows. Add at least one.")


def _name_columns(names: list[str], columns: list[pa.Array], body: _Body) -> dict[str, pa.Array]:
    """Pair the header's names with the columns, without an index or empty unnamed columns."""
    while len(names) > len(columns) and not names[-1]:
        names = names[:-1]
    if len(columns) > len(names) and not _is_filled(columns[-1]).any():
        columns = columns[:-1]
    if len(columns) > len(names) and _has_row_names(columns, body):
        names = ["", *names]
    if len(columns) != len(names):
        commas = body.delimiter == "," and len(columns) > len(names)
        raise NnjaxError(
            f"the header has {len(names)} names, but the rows have {len(columns)} cells. "
            f"Name every column{', and put numbers with a decimal comma in quotes' * commas}."
        )
    kept: list[int] = []
    for position, (name, column) in enumerate(zip(names, columns, strict=True)):
        if not name or PANDAS_INDEX.fullmatch(name):
            # Frames that were joined repeat their row numbers.
            is_index = _is_index(column) or matches(column, r"\d+").all()
            if not _is_filled(column).any() or (is_index and not kept):
                continue
        if not name:
            raise NnjaxError(
                f"column {position + 1} holds values but has no name. Name it, or remove it."
            )
        kept.append(position)
    return by_name([names[i] for i in kept], [columns[i] for i in kept])


def _has_row_names(columns: list[pa.Array], body: _Body) -> bool:
    """Whether the first column holds row names, which R writes with no name above them."""
    if re.match(r'\s*"', body.text):
        return _is_index(columns[0])
    # 1,5 and 2,5 may as well be two fractions.
    is_ambiguous = body.delimiter == "," and matches(columns[1], r"\d+").all()
    return _counts_rows(columns[0]) and not is_ambiguous


def _trim(column: pa.Array) -> pa.Array:
    # Arrow sees a quote only at the very start of a cell, and people type a space before it.
    if pc.any(pc.starts_with(column, " ")).as_py():
        column = pc.replace_substring_regex(column, r'^ +"(.*)" *$', r"\1")
    return pc.utf8_trim_whitespace(column)


def _is_filled(column: pa.Array) -> np.ndarray:
    return pc.binary_length(column).to_numpy() > 0


def _is_index(column: pa.Array) -> bool:
    measured = pc.any(pc.match_substring_regex(column, r"^[+-]?\d*[.,]\d+$")).as_py()
    return not measured and pc.count_distinct(column).as_py() == len(column)


def _counts_rows(column: pa.Array) -> bool:
    cells = column.to_pylist()
    start = int(cells[0]) if cells[0].isdecimal() else 0
    return len(cells) > 1 and cells == [str(start + row) for row in range(len(cells))]
