"""Finding a text table's delimiter and its header row, or that it has none.

A row of data must never pass for the header, since it would be lost. Where the first lines leave
that open, the user is asked.
"""

import collections
import csv
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from nnjax.data.tables.table import MISSING, TableFormat, normalize_name
from nnjax.errors import NnjaxError

HEADER_WITHIN_LINES = 50
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[+\u2212-]?[\d.,]*\d([\d.,]*\d|\.)?([eE][+-]?\d+)?")
# A row of data does not count from 0 or 1 over this many columns by chance.
_SURE_NUMBERING = 4


class Header(NamedTuple):
    """A row of names. The data begins below `line`, the number of the row's last line."""

    line: int
    delimiter: str
    names: list[str]
    is_in_file: bool = True

    @property
    def looks_like_data(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.names))


def is_spaced(lines: Sequence[str], known_names: Sequence[str]) -> bool:
    """Whether spaces, and no other mark, separate the cells of the table that has these lines."""
    if not (rows := _usual_rows(lines, " ")):
        return False
    cells, delimiter = rows[-1].names, _usual_delimiter(lines)
    known = set(map(normalize_name, known_names))
    if delimiter is None:  # it may be one column of text
        return known.isdisjoint(map(normalize_name, lines))
    # The commas may be decimal marks, and the tabs may only help to align the columns.
    has_fewer = len(_usual_rows(lines, delimiter)[-1].names) < len(cells)
    is_split_wrongly = any(
        " " in cell and all(map(_NUMBER.fullmatch, cell.split())) and re.search(r"[.,]|  ", cell)
        for cell in _split(lines[rows[-1].line - 1], delimiter)
    )
    if delimiter == ",":
        names = (normalize_name(cell) for row in _usual_rows(lines, ",") for cell in row.names)
        if any(name in known and not name.isdecimal() for name in names):
            return False
        words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
        return len(cells) - len(words) > 1 and not any("," in word for word in words)
    return delimiter == "\t" and has_fewer and is_split_wrongly and len(rows) > len(lines) / 2


def split_at_spaces(line: str) -> list[str]:
    return re.findall(r'"[^"]*"|\S+', line) if '"' in line else line.split()


def find_header(lines: Sequence[str], format: TableFormat, delimiter: str = "") -> Header:
    """Find the header among a table's first lines, or else name the columns 0, 1 and so on."""
    delimiters = delimiter or _DELIMITERS
    candidates = [
        _header_at(lines, start, own)
        for start, line in enumerate(lines)
        for own in delimiters
        if line.strip(f'{_DELIMITERS} "')
    ]
    if not candidates:
        raise NnjaxError("the file is empty. Give at least one row of data.")
    known = set(map(normalize_name, format.names))
    words = {name for name in known if not name.isdecimal()}
    is_named = any(not words.isdisjoint(map(normalize_name, own.names)) for own in candidates)
    delimiter = delimiter or _usual_delimiter(lines) or ","
    rows = _usual_rows(lines, delimiter) or [
        own for own in candidates if own.delimiter == delimiter
    ]
    first, *below = list(itertools.dropwhile(_is_title, rows)) or rows
    above = [own for own in candidates if own.delimiter == delimiter and own.line < first.line]
    if format.has_header is None:
        has_header = is_named or _has_header(above[-1:], first, below, format)
    else:
        has_header = format.has_header
    if has_header:
        is_numbered = not is_named and first.looks_like_data and not _names_columns(above, first)
        return first if is_numbered else _likeliest_header(candidates, known, len(first.names))
    for skipped in [own for own in above if _may_be_row(own, first)][:1]:
        warnings.warn(
            f"line {skipped.line} has {len(skipped.names)} cells where the rows have "
            f"{len(first.names)}, so it is skipped. If it is a row, complete it.",
            stacklevel=2,
        )
    return Header(first.line - 1, delimiter, [str(i) for i in range(len(first.names))], False)


def _usual_delimiter(lines: Sequence[str]) -> str | None:
    """The mark that cuts the most lines alike. A comma comes last, as it may be a decimal mark."""
    counts = {delimiter: len(_usual_rows(lines, delimiter)) for delimiter in "\t;|,"}
    enough = max(max(counts.values()) - 1, 1)
    return next((delimiter for delimiter, count in counts.items() if count >= enough), None)


def _usual_rows(lines: Sequence[str], delimiter: str) -> list[Header]:
    """The lines that have the commonest number of cells, if that is several."""
    rows = [
        Header(number, delimiter, _split(line, delimiter))
        for number, line in enumerate(lines, 1)
        if line.strip(f'{_DELIMITERS} "')
    ]
    widths = collections.Counter(len(row.names) for row in reversed(rows))
    width = max(widths, key=widths.__getitem__, default=0)
    return [row for row in rows if len(row.names) == width > 1]


def _is_word(cell: str) -> bool:
    return not _NUMBER.fullmatch(cell) and cell.lower() not in (*MISSING, "none", "inf", "-inf")


def _is_title(row: Header) -> bool:
    """Whether a row is one phrase, which a spreadsheet has padded with empty cells."""
    return len(row.names) > 1 and _is_word(row.names[0]) and not any(row.names[1:])


def _may_be_row(line: Header, first: Header) -> bool:
    """Whether a line has a number, and no more words than the `first` row of data has."""
    words, usual = (sum(map(_is_word, own.names)) for own in (line, first))
    return line.looks_like_data and words <= usual


def _names_columns(above: Sequence[Header], first: Header) -> bool:
    """Whether the line above the first row has a word for each of its cells, give or take one."""
    names = [name for row in above[-1:] for name in row.names if name]
    is_near = abs(len(names) - len(first.names)) <= 1 < len(names)
    return is_near and all(map(_is_word, names)) and above[-1].line == first.line - 1


def _has_header(
    above: Sequence[Header], first: Header, below: Sequence[Header], format: TableFormat
) -> bool:
    """Whether a table has a header, although no line holds a word that is a known name."""
    columns = list(zip(*(row.names for row in below), strict=False))
    positions = {str(i) for i in range(len(first.names))}
    by_position = bool(format.names) and positions.issuperset(format.names)
    if _names_columns(above, first) and not by_position:
        return True
    numbers = [name for name in first.names if _NUMBER.fullmatch(name)]
    words_over_numbers = sum(
        _is_word(name) and sum(map(bool, map(_NUMBER.fullmatch, cells))) > 0.9 * len(cells)
        for name, cells in zip(first.names, columns, strict=False)
    )
    if words_over_numbers > len(numbers):  # fewer are mistakes in a row of data
        return True
    if not first.looks_like_data:
        return not by_position
    held = set(format.names).intersection(first.names)
    if held - positions and 2 * len(held) > len(format.names) and format.had_header is not False:
        return True  # the columns are named by years, say
    counting = [[str(start + i) for i in range(len(numbers))] for start in (0, 1)]
    if numbers in counting and len(numbers) >= _SURE_NUMBERING:
        return True
    if len(numbers) < 2 or set(numbers) not in map(set, counting):
        return False
    if format.had_header is not None:
        return format.had_header
    under = [own for name, own in zip(first.names, columns, strict=False) if name in numbers]
    is_named = bool(format.names) and set(first.names).issuperset(format.names)
    if is_named and not all(cell.isdecimal() for cells in under for cell in cells):
        return True
    raise NnjaxError(
        f"line {first.line} ({', '.join(first.names[:8])}) may number the columns, or be the first "
        "row of data. Set header = true or header = false under [data]."
    )


def _likeliest_header(candidates: Sequence[Header], known: set[str], usual_width: int) -> Header:
    """Choose the line that holds the most `known` names, or else the widest line of words."""

    def likelihood(header: Header) -> tuple[int, ...]:
        names = known & set(map(normalize_name, header.names))
        matches = sum(not (name.isdecimal() and header.looks_like_data) for name in names)
        # A spreadsheet pads a title with empty cells, and pandas leaves the first name out.
        width = sum(map(bool, header.names[1:]))
        fits = width <= usual_width
        return matches, width > 0 and not header.looks_like_data, fits, width, len(header.names)

    best = max(candidates, key=likelihood)
    data_above = [
        other.line
        for other in candidates
        if other.line < best.line
        and other.delimiter == best.delimiter
        and other.looks_like_data
        and sum(map(bool, other.names)) == len(best.names)
    ]
    if data_above:  # as when the header was sorted or shuffled with the rows
        warnings.warn(
            f"the header is in line {best.line}, so line {data_above[0]} is skipped as a "
            "title, but it looks like a row. If it is one, move the header to the top.",
            stacklevel=2,
        )
    return best


def _header_at(lines: Sequence[str], start: int, delimiter: str) -> Header:
    """Parse the header that begins at line index `start`. A quoted name may span lines."""
    if lines[start].count('"') % 2 and re.search(rf'(^|[{delimiter}])"[^"]*$', lines[start]):
        rest = (f"{line} " for line in lines[start:])
        for end, joined in enumerate(itertools.accumulate(rest), start + 1):
            if joined.count('"') % 2 == 0:
                return Header(end, delimiter, _split(joined, delimiter))
    return Header(start + 1, delimiter, _split(lines[start], delimiter))


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return split_at_spaces(line)
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]
