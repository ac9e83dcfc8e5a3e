"""Guessing what each column of a table is for, from its name and its values."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnjax.data.tables.categories import why_not_categories
from nnjax.data.tables.numbers import holds_numbers, read_numbers
from nnjax.data.tables.table import Table, is_missing, normalize_name
from nnjax.data.tables.timestamps import time_stamps
from nnjax.starter.survey import MAX_NUMBERED_CLASSES, are_classes

_FAULT = r"(.* )?(fault|failure|anomaly)"
# From the surest names of a label to the least sure.
_LABELS = (
    r"(.* )?(labels?|target)( .*)?|class|ground truth",
    r"(class|activity|gesture|category)( (name|id))?|species|diagnosis|outcome|digit",
    rf"y|output|response|churn|survived|.*price|quality|medv|mpg|rul|(.* )?class|{_FAULT}",
)
PEOPLE = r"(subject|speaker|user|participant|person|patient|device|machine)( ?(id|no|name))?"
_RECORDINGS = r"(recording|session|trial|series|sequence|take)( ?(id|no|name))?"
_ID, _CALENDAR = r"(.* )?id", r"year|month|day|weekday|hour|minute"
_MIN_RUN = 16


@dataclasses.dataclass(frozen=True)
class ColumnGuesses:
    """What the columns seem to hold.

    Attributes:
        samples: Some of the files, which all have the columns in `names`.
    """

    samples: Sequence[Table]
    names: Sequence[str]

    @functools.cached_property
    def table(self) -> Table:
        """The samples end to end."""
        first, *others = self.samples
        if not others:
            return first
        starts = np.cumsum([0, *map(len, self.samples)])

        def where(row: int) -> str:
            index = int(starts.searchsorted(row, "right")) - 1
            return self.samples[index].where(row - starts[index])

        joined = {n: pa.concat_arrays([own.text(n) for own in self.samples]) for n in self.names}
        return dataclasses.replace(first, columns=joined, where=where)

    @functools.cached_property
    def stamps(self) -> dict[str, str]:
        """The columns of times and row numbers, each with what it holds."""
        return time_stamps(max(self.samples, key=len), self.names)

    @functools.cached_property
    def numeric(self) -> list[str]:
        return [name for name in self.names if holds_numbers(self.table, name)]

    @functools.cached_property
    def unnamed_ids(self) -> list[str]:
        """The first column of a log without a header, if it numbers people or machines.

        The next column then names an activity, as in WISDM, or counts each machine's cycles.
        """
        if self.table.has_header or len(self.names) < 3 or self.names[0] not in self.numeric:
            return []
        first, second, *rest = self.names
        if not self._has_runs(first):
            return []
        if second not in self.numeric:
            are_readings = set(rest) <= {*self.numeric, *self.stamps}
            is_activity = self._has_runs(second) and self._is_label_like(second, False)
            return [first] if are_readings and is_activity else []
        ids = self.codes(first)
        counts = np.diff(self.numbers([second])[:, 0]) == 1
        has_cycles = (counts == (np.diff(ids) == 0)).all()
        is_once_each = (np.diff(ids) >= 0).all()
        return [first] if has_cycles and is_once_each and ids.max() >= MAX_NUMBERED_CLASSES else []

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """(rows, columns), with NaN for a missing value."""
        return np.stack(read_numbers(self.table, names), 1)

    def codes(self, name: str) -> np.ndarray:
        """A number for each distinct value of a column."""
        return self.table.text(name).dictionary_encode().indices.to_numpy()

    def has_classes(self, name: str, is_expected: bool = False) -> bool:
        if name in self.numeric:
            return are_classes(self.numbers([name]), is_expected)
        return is_expected or why_not_categories(self.table, name, False) is None

    def named_label(self, sure_only: bool) -> str | None:
        """The column whose name says that it is the label."""
        # Beside x and z, y is an axis.
        names = [n for n in self.names if n.lower() != "y" or not self.table.has("z")]
        found = label_names(names, sure_only)
        return "label" if "label" in found else next(iter(found), None)

    def anomaly_label(self) -> str | None:
        """The column that says which rows are unusual, and so must not be an input."""
        named = self.named_label(sure_only=True) or next(iter(_matching(self.names, _FAULT)), None)
        return named if named and self.has_classes(named) else None

    def placed_label(self) -> str | None:
        """The last or the first column, if it holds classes where a label usually stands."""
        others = _matching(self.names, f"{PEOPLE}|{_RECORDINGS}|{_ID}|{_CALENDAR}")
        names = [name for name in self.names if name not in (*others, *self.stamps)]
        names = [name for name in names if name not in self.unnamed_ids]
        if len(names) < 2:
            return None
        if self.unnamed_ids and self.names[1] in self.numeric:  # the cycles, which are no classes
            return names[-1] if self._is_label_like(names[-1], False) else None
        is_bare = not self.table.has_header
        first, last = (self._is_label_like(name, is_bare) for name in (names[0], names[-1]))
        if first and is_bare and names[-1] in self.numeric:
            # Pixels and counts at the end of a row look like classes too, as do their neighbours.
            last &= names[0] in self.numeric and not self.has_classes(names[-2])
        if last:
            return names[-1]
        is_alone = first and not any(map(self.has_classes, names[1:]))
        return names[0] if is_alone or (first and is_bare) else None

    def group(self, label: str | None) -> str | None:
        """A column of people or of recordings, which must not be on both sides of the split."""
        people = _matching(self.names, PEOPLE) + self.unnamed_ids
        for name in people + _matching(self.names, f"{_RECORDINGS}|{_ID}"):
            count = self.codes(name).max() + 1
            is_whole = not is_missing(self.table.text(name)).any()
            if name != label and is_whole and 3 <= count <= len(self.table) / 2:
                return None if self._is_same(name, label) else name
        return None

    def useless(self, label: str | None) -> dict[str, str]:
        """The columns that new data would not share, or that give the label away; and why."""
        found = dict(self.stamps)
        for name in self.names:
            if name in found or name == label:
                continue
            if name in self.unnamed_ids or _matching([name], f"{PEOPLE}|{_ID}"):
                found[name] = "ids"
            elif name not in self.numeric and why_not_categories(self.table, name, False):
                found[name] = "text that hardly repeats"
            elif self._is_same(name, label):
                found[name] = "the label in other words"
            elif name in self.numeric and self._counts_rows(name):
                found[name] = "row numbers"
        return {name: why for name, why in found.items() if name != label}

    def _has_runs(self, name: str) -> bool:
        """Whether a column keeps each value for many rows."""
        return _MIN_RUN * int(np.count_nonzero(np.diff(self.codes(name)))) < len(self.table)

    def _counts_rows(self, name: str) -> bool:
        try:
            first = np.array(self.table.text(name)[:32].to_pylist(), float)
        except ValueError:
            return False
        return len(first) == 32 and bool((np.diff(first) == 1).all()) and not self.has_classes(name)

    def _is_label_like(self, name: str, is_expected: bool) -> bool:
        varies = len(pc.unique(self.table.text(name))) > 1
        return varies and self.has_classes(name, is_expected and name in self.numeric)

    def _is_same(self, name: str, label: str | None) -> bool:
        """Whether a column's values and the label's classes stand for each other."""
        if label is None or label not in self.names:
            return False
        codes = self.codes(label)  # which are numbered as they occur
        are_classes = codes.max() < len(codes) / 4
        is_named = name not in self.numeric or _matching([name], "|".join((*_LABELS, PEOPLE, _ID)))
        return bool(are_classes and is_named and (self.codes(name) == codes).all())


def label_names(names: Sequence[str], sure_only: bool) -> list[str]:
    """The names that suggest a label, from the surest to the least sure."""
    patterns = _LABELS[: 2 if sure_only else None]
    return [name for pattern in patterns for name in _matching(names, pattern)]


def group_fields(names: Sequence[str]) -> list[str]:
    """The names of people, or of the folds that a data set's authors keep apart."""
    return _matching(names, f"{PEOPLE}|fold")


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    def words(name: str) -> str:
        return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))

    return [name for name in names if re.fullmatch(pattern, words(name))]
