"""Parsing a table's cells as numbers, with a decimal point or a decimal comma."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnjax.data.tables.table import MISSING, Table, as_booleans, drop_advice, is_missing, matches
from nnjax.errors import NnjaxError

# "none" means a missing number, but in a column of text it is a category.
_MISSING_NUMBERS = (*MISSING, "none")

_OTHER_MARK = {".": ",", ",": "."}
_SPACES = " '\u2019\u00a0\u2009\u202f"
_EXPONENT = r"([eE][+-]?\d+)?"
# What a spreadsheet shows where it has no number.
_PLACEHOLDER = r"[-.\x{2013}\x{2014}]+|#[a-z/0]+[!?]|#+|[+-]?inf(inity)?"


def holds_numbers(table: Table, name: str) -> bool:
    """Whether most of a column's cells or distinct values are numbers, making the rest errors."""
    if parse_plain_numbers(table, name) is not None:
        return True
    counted = pc.value_counts(table.text(name))
    cells, counts = _clean(counted.field("values")), counted.field("counts").to_numpy()
    amounts = matches(cells, _amount_pattern())
    words = as_booleans(cells.is_valid()) & ~amounts & ~matches(cells, _PLACEHOLDER)
    outnumber = counts[amounts].sum() >= counts[words].sum() or amounts.sum() > words.sum()
    return bool(amounts.any() and outnumber)


def read_numbers(table: Table, names: Sequence[str]) -> list[np.ndarray]:
    """Parse columns as float64, with NaN for a missing value. The rest are finite in float32."""
    values: dict[str, Any] = {name: parse_plain_numbers(table, name) for name in names}
    if any(own is None for own in values.values()) or _may_hold_thousands(table, names):
        cells = {n: _clean(table.text(n)) for n in names if not _is_typed(table.columns[n])}
        mark = _decimal_mark(table, cells)
        values |= {name: _parse(table, name, own, mark) for name, own in cells.items()}
    for name, own in values.items():
        for row in np.flatnonzero(np.abs(own) > np.finfo(np.float32).max)[:1]:
            raise _not_a_number_error(table, name, int(row))
    return [values[name] for name in names]


def _is_typed(column: pa.Array) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(is_kind(column.type) for is_kind in kinds)


def parse_plain_numbers(table: Table, name: str) -> np.ndarray | None:
    """Parse a column of numbers as programs write them, or give None if it holds others."""
    if _is_typed(table.columns[name]):
        return _floats(table.columns[name])
    cells = table.text(name)
    cells = pc.if_else(is_missing(cells), None, cells)
    try:
        _floats(cells[:64])  # Arrow is slow to fail on a whole column
        return _floats(cells)
    except pa.ArrowInvalid:
        return None


def _may_hold_thousands(table: Table, names: Sequence[str]) -> bool:
    """Whether 1.250 may be 1250. Labels are read apart from inputs, so other columns count too."""
    if table.delimiter in (";", ""):
        return bool(table.delimiter)
    pointed = (own.filter(pc.match_substring(own, "."))[:64] for own in map(table.text, names))
    is_unsure = any(len(own) and matches(own, _number_pattern(",")).all() for own in pointed)
    return is_unsure and _marks_in(table, table.columns.keys() - names) == {","}


def _floats(column: pa.Array) -> np.ndarray:
    return pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _clean(cells: pa.Array) -> pa.Array:
    """Replace missing values by null, true and false by digits, and Unicode's minus by ASCII's."""
    lower = pc.replace_substring(pc.ascii_lower(cells), "\u2212", "-")
    for word, meant in [("true", "1"), ("false", "0")]:
        lower = pc.if_else(pc.equal(lower, word), meant, lower)
    return pc.if_else(is_missing(lower, _MISSING_NUMBERS), None, lower)


def _number_pattern(mark: str) -> str:
    """The regex of a number with this decimal mark, and perhaps thousands separators."""
    whole = rf"\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACES}]\d{{3}})+"
    return rf"[+-]?(({whole})([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}"


def _amount_pattern() -> str:
    """The regex of a number that may have a unit or a wrapper: 12%, $5, 3.5 kg or tensor(0.5).

    As categories, such values would silently lose their order.
    """
    number = rf"{_number_pattern('.')}|{_number_pattern(',')}|\d[\d,]*"
    marked = rf"[-+(\p{{Sc}} ]*({number})[-%)\p{{Sc}}{_SPACES}]*"
    wrapped = r"""[\w.=]*[\[('"]+-?\d+\.\d+[\])'"]*"""
    return rf"{marked}|{wrapped}|-?\d+[.,]\d+ ?[\pL°/]+"


def _decimal_mark(table: Table, cells: Mapping[str, pa.Array]) -> str:
    """Infer the decimal mark from the whole file, because 1,234 and 1.234 could each be either."""
    # For each mark, the first cell where it must be the decimal mark, and where it may be.
    sure: dict[str, tuple[int, str]] = {}
    unsure: dict[str, tuple[int, str]] = {}
    for name, own in cells.items():
        for mark in _OTHER_MARK:
            holds = as_booleans(pc.match_substring(own, mark))
            if not holds.any():
                continue
            point, comma = (holds & matches(own, _number_pattern(either)) for either in ".,")
            only_one = [(sure, ".", point & ~comma), (sure, ",", comma & ~point)]
            for found, key, rows in [(unsure, mark, point & comma), *only_one]:
                if rows.any():
                    found.setdefault(key, (int(rows.argmax()), name))
    if len(sure) > 1:
        raise _two_marks_error(table, sure[","], sure["."])
    if sure or not unsure:
        return next(iter(sure), ".")
    if len(shown := _marks_in(table, table.columns.keys() - cells.keys())) == 1:
        return shown.pop()
    if "," not in unsure and table.delimiter != ";":
        return "."
    raise NnjaxError(
        f"{table.cell(*unsure.get(',') or unsure['.'])}, where the mark may separate decimals or "
        "thousands. Save the file with commas between cells, decimal points and no thousands "
        "separator."
    )


def _marks_in(table: Table, names: Iterable[str]) -> set[str]:
    """The marks in these columns that can only be decimal marks."""
    texts = (table.text(n) for n in names if table.delimiter)
    return {
        mark
        for cells in texts
        for mark, other in _OTHER_MARK.items()
        if (matches(cells, rf"[+-]?\d*[{mark}]\d+") & ~matches(cells, _number_pattern(other))).any()
    }


def _parse(table: Table, name: str, cells: pa.Array, mark: str) -> np.ndarray:
    wrong = as_booleans(cells.is_valid()) & ~matches(cells, _number_pattern(mark))
    if wrong.any():
        raise _not_a_number_error(table, name, int(wrong.argmax()))
    other = _OTHER_MARK[mark]
    grouped, decimal = (as_booleans(pc.match_substring(cells, either)) for either in (other, mark))
    if grouped.any() and matches(cells, _number_pattern(other))[grouped].all():
        # Nothing in this column shows that 3.125 is not a fraction, typed with the wrong mark.
        row = int(grouped.argmax())
        if decimal.any():
            raise _two_marks_error(table, (row, name), (int(decimal.argmax()), name))
        warnings.warn(
            f"{table.cell(row, name)}. Its {other!r} is taken to separate thousands, since the "
            f"file's decimal mark is {mark!r}.",
            stacklevel=2,
        )
    digits = pc.replace_substring_regex(cells, f"[{other}{_SPACES}]", "")
    return _floats(pc.replace_substring(digits, mark, "."))


def _two_marks_error(table: Table, one: tuple[int, str], other: tuple[int, str]) -> NnjaxError:
    return NnjaxError(
        f"{table.cell(*one)}, but {table.cell(*other)}. "
        "Save all numbers with one decimal mark and no thousands separator."
    )


def _not_a_number_error(table: Table, name: str, row: int) -> NnjaxError:
    return NnjaxError(
        f"{table.cell(row, name)}, which is not a plain, finite number. Fix it, or empty it if it "
        "is not known. If the column is an input of a new model, you may also "
        f"{drop_advice([name])}, or list it in categories there."
    )
