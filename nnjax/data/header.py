"""Finding a table's header row and its delimiter."""

import csv
import itertools
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from nnjax.errors import NnjaxError

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[+-]?[\d.,]*\d[\d.,]*([eE][+-]?\d+)?")


class Header(NamedTuple):
    """`line` is the number of its last line."""

    line: int
    delimiter: str
    names: list[str]

    @property
    def looks_like_data(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.names))


def find_header(lines: Sequence[str], known_names: Sequence[str]) -> Header:
    """The line that holds the most `known_names`, or else the widest line of words."""
    known = set(map(spelt_loosely, known_names))

    def likelihood(header: Header) -> tuple[int, ...]:
        matches = len(known & set(map(spelt_loosely, header.names)))
        # A spreadsheet pads a title with empty cells, and pandas leaves the first name out.
        width = sum(map(bool, header.names[1:]))
        return matches, width > 0 and not header.looks_like_data, width, len(header.names)

    candidates = [
        _starting_at(lines, start, delimiter)
        for start, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if line.strip(f'{_DELIMITERS} "')
    ]
    if not candidates:
        raise NnjaxError("the file is empty. Give a header row and at least one row of data.")
    best = max(candidates, key=likelihood)
    above = [
        other
        for other in candidates
        if other.line < best.line and other.delimiter == best.delimiter
    ]
    # Columns may be named by numbers, so a row of data could pass for the header.
    data_above = [
        other.line
        for other in above
        if other.looks_like_data and sum(map(bool, other.names)) == len(best.names)
    ]
    if len(best.names) == 1 and not likelihood(best)[0] and _is_spaced(best.names[0], known):
        raise NnjaxError("spaces separate its cells. Save it with commas or tabs between them.")
    is_named = likelihood(best)[0] and not _matches_by_chance(best.names, known)
    if best.looks_like_data and (data_above or not is_named):
        raise NnjaxError("no line names the columns. Add a header row above the data.")
    if data_above:  # as when the header was sorted or shuffled with the rows
        warnings.warn(
            f"the header is in line {best.line}, so line {data_above[0]} is passed over as a "
            "title, but it looks like a row. If it is one, move the header to the top.",
            stacklevel=2,
        )
    return best


def loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def spelt_loosely(name: str) -> str:
    """One tool's `bill_length` is another's `Bill Length` or `bill.length`."""
    bare = loosely(name).removeprefix("# ")  # NumPy writes a header as a comment
    return re.sub(r"(?<=\w)[\s_.-]+(?=\w)", " ", bare)


def _matches_by_chance(names: Sequence[str], known: set[str]) -> bool:
    """A label named 0 is in many a row of data. In a header, the other numbers count upwards."""
    if len(known) > 1 or not all(map(str.isdecimal, known)):
        return False
    others = [name for name in names if name not in known and _NUMBER.fullmatch(name)]
    return not all(map(str.isdecimal, others)) or others != sorted(set(others), key=float)


def _is_spaced(line: str, known: set[str]) -> bool:
    return len(line.split()) > 1 and not known.isdisjoint(map(spelt_loosely, line.split()))


def _starting_at(lines: Sequence[str], start: int, delimiter: str) -> Header:
    """A name that was wrapped in its cell goes on in the next line."""
    if lines[start].count('"') % 2 and re.search(rf'(^|[{delimiter}])"[^"]*$', lines[start]):
        rest = (f"{line} " for line in lines[start:])
        for end, joined in enumerate(itertools.accumulate(rest), start + 1):
            if joined.count('"') % 2 == 0:
                return Header(end, delimiter, _split(joined, delimiter))
    return Header(start + 1, delimiter, _split(lines[start], delimiter))


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]
