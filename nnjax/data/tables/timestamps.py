"""Recognising the columns that only say when a row was written, or where it stands in its file.

A model would learn the order of the training file from them, which new data does not share.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnjax.data.tables.categories import holds_moments
from nnjax.data.tables.numbers import parse_plain_numbers
from nnjax.data.tables.table import Table, is_missing, normalize_name

# With fewer rows, a column might rise evenly by chance.
_MIN_ROWS_TO_JUDGE = 20
# Clocks restart, and loggers skip.
_MOST_STEPS = 0.8
# Seconds from 1970 to 1990 and to 2040
_EPOCH = 6.3e8, 2.2e9
# A spreadsheet's day numbers from 2000 to 2040, and dates such as 20240301
_DATES = (36526, 51136), (19000000, 21000000)

_UNIT = r"(s|secs?|seconds?|[mnuμ]s(ec)?|(milli|micro|nano)(s|seconds?))"
_CLOCK = r"(time|t|ts|zeit|temps|tiempo|tempo|date|datetime|clock|uptime|elapsed|epoch|ticks?)"
_QUALIFIER = (
    r"(absolute|relative|rel|system|sys|device|sensor|event|log(ging)?|utc|unix|total|in|min|h)"
)
_PART = rf"({_UNIT}|{_CLOCK}|{_QUALIFIER})"
_TIME_NAME = re.compile(rf"({_PART} ){{0,3}}({_UNIT}|{_CLOCK})( {_PART}){{0,3}}")
_STAMP = r"(time ?stamp|millis|micros|unix ?time|zeitstempel)"
_STAMP_NAME = re.compile(rf"{_STAMP}( {_PART}){{0,3}}")
_HAS_STAMP = re.compile(rf"\b{_STAMP}\b")  # as `latency_micros` has too
_ID_NAME = re.compile(r"(.* )?(id|idx|index|no|nr|num(ber)?)|unnamed.*")
_COUNTER_NAME = re.compile(
    r"((row|line|sample|frame|packet|record|step|seq(uence)?) ?)?"
    r"(id|idx|index|i|n|no|nr|num(ber)?|count(er)?)?"
)


def time_stamps(table: Table, names: Sequence[str]) -> dict[str, str]:
    """Find the time stamps and row numbers among these columns, each with what it holds."""
    first = next(iter(table.columns))
    found = {name: _finding(table, name, name == first) for name in names}
    return {name: finding for name, finding in found.items() if finding}


def _finding(table: Table, name: str, is_first: bool) -> str | None:
    if (values := parse_plain_numbers(table, name)) is None:
        cells = table.text(name)[:1024]
        cells = cells.filter(pa.array(~is_missing(cells)))
        if holds_moments(cells):
            return "dates or times"
        values = _rough_numbers(cells)
    values = values[np.isfinite(values)]
    words, steps = _words(name), np.diff(values)
    forward = steps[steps > 0]
    if _STAMP_NAME.fullmatch(words):
        return "time stamps"
    if len(forward) < 2:
        return None
    low, high, usual = values.min(), values.max(), np.median(forward)
    rises = len(forward) >= 0.9 * np.count_nonzero(steps)
    is_even = np.mean(np.abs(steps - usual) <= usual / 2) >= _MOST_STEPS
    is_epoch = any(_EPOCH[0] * k < low and high < _EPOCH[1] * k for k in (1, 1e3, 1e6, 1e9))
    is_time = _TIME_NAME.fullmatch(words) or _HAS_STAMP.search(words)
    is_symbol = name in ("T", "S") and not is_even  # of a temperature, say
    if is_time and (rises or is_epoch) and not is_symbol:
        return "time stamps"
    if len(values) < _MIN_ROWS_TO_JUDGE or not rises:
        return None
    if is_epoch and high < 1.5 * low:  # sorted prices or frequencies spread further
        return "time stamps"
    if is_even and usual <= 31 and any(a < low and high < b for a, b in _DATES):
        return "dates"
    is_unnamed = name.isdecimal() and not table.has_header
    is_counter = _COUNTER_NAME.fullmatch(words)
    if np.mean(steps == 1) >= _MOST_STEPS:
        # An hour or a month counts too, but starts again.
        is_id = (is_unnamed or (is_first and _ID_NAME.fullmatch(words))) and steps.min() >= 0
        return "row numbers" if is_counter or is_id else None
    return "evenly rising numbers" if is_even and (is_unnamed or is_counter) else None


def _rough_numbers(cells: pa.Array) -> np.ndarray:
    """The cells as numbers, without the odd one such as a unit. Empty if the column is text."""
    cells = pc.replace_substring(pc.replace_substring_regex(cells, r"[\pZ']", ""), ",", ".")
    numbers = cells.filter(pc.match_substring_regex(cells, r"^-?\d+(\.\d+)?([eE][+-]?\d+)?$"))
    is_numeric = len(numbers) > 0.8 * len(cells)
    return numbers.cast(pa.float64()).to_numpy() if is_numeric else np.zeros(0)


def _words(name: str) -> str:
    """A name as lower-case words: `loggingTime(txt)` gives `logging time txt`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", normalize_name(spaced)))
