"""From a table's columns to a model's features, in the way that training settled."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from nnjax.data.categories import ABSENT, MOST_DECLARED, UNSEEN, Words
from nnjax.data.numbers import holds_numbers, read_numbers
from nnjax.data.rounding import Blur, blur_of, require_told_apart
from nnjax.data.table import Table, config_line, leave_out
from nnjax.errors import NnjaxError, listing
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.model import Task

# In fewer rows, a column may count or sum the others by chance.
_TELLING_ROWS = 20


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's input columns, each as numbers with NaN for a gap, or as words."""

    table: Table
    names: tuple[str, ...]
    values: tuple[np.ndarray | Words, ...]

    @classmethod
    def read(cls, table: Table, names: tuple[str, ...], texts: Collection[str]) -> Self:
        numeric = [name for name in names if name not in texts]
        numbers = dict(zip(numeric, read_numbers(table, numeric), strict=True))
        values = tuple(numbers[n] if n in numbers else Words.of(table, n) for n in names)
        return cls(table, names, values)

    def check_numbers(self, are_chosen: bool, order_tells: bool) -> None:
        """For training.

        Args:
            are_chosen: Whether someone named the columns, so that all are inputs on purpose.
            order_tells: Whether a row's place in the file gives its label away.
        """
        for name, own in zip(self.names, self.values, strict=True):
            if isinstance(own, Words):
                continue
            require_told_apart(column_blur(self.table, name, own))
            if are_chosen or len(own) < _TELLING_ROWS or (np.diff(own) != 1).any():
                continue
            if order_tells:
                raise NnjaxError(
                    f"column {name!r} counts the rows, which are sorted by label, so it gives the "
                    f"label away. If it is an id, {leave_out([name])}. To keep it, list all input "
                    "columns in columns there."
                )
            warnings.warn(
                f"column {name!r} counts the rows, so a model may learn the file's order from "
                f"it. If it is an id, {leave_out([name])}.",
                stacklevel=2,
            )

    def blurs(self, task: Task) -> tuple[Blur, ...]:
        """The columns whose differences float32 blurs, each with its place among the features."""
        blurs = {
            feature: column_blur(self.table, self.names[column], values)
            for feature, (column, _) in enumerate(task.features())
            if not isinstance(values := self.values[column], Words)
        }
        return tuple(blur._replace(place=(0, i)) for i, blur in blurs.items() if blur)

    def check_totals(self, would_train: bool) -> None:
        """A spreadsheet's last row often sums the others, and would outweigh them all."""
        columns = [own for own in self.values if not isinstance(own, Words) and abs(own[-1]) > 0]
        sums = [own for own in columns if np.isclose(own[-1], np.nansum(own[:-1]), 1e-3, 0)]
        if len(self.table) < _TELLING_ROWS or len(sums) <= len(columns) / 2:
            return
        finding = f"{self.table.where(len(self.table) - 1)} holds the sums of the rows above it."
        if would_train and any(abs(own[-1]) > 4 * np.nanmax(np.abs(own[:-1])) for own in sums):
            raise NnjaxError(f"{finding} Remove it; or if it is an example, move it up.")
        warnings.warn(f"{finding} If it is a total and no example, remove it.", stacklevel=2)

    def fitted(self, task: Task, rows: np.ndarray) -> Task:
        """`task` with the categories and the medians of these rows."""
        categories, fills = [], []
        for name, own in zip(self.names, self.values, strict=True):
            found = own.categories(rows, name) if isinstance(own, Words) else ()
            known = () if isinstance(own, Words) else own[rows][~np.isnan(own[rows])]
            if not found and not len(known):
                raise NnjaxError(
                    f"column {name!r} has no value in the rows that train. "
                    f"Fill it in, or {leave_out([name])}."
                )
            categories.append(found)
            # The shortest digits that give the float32, for the files that hold it as text.
            fills.append(0.0 if found else float(str(np.float32(np.median(known)))))
        return dataclasses.replace(
            task, categories=tuple(categories) if any(categories) else (), fills=tuple(fills)
        )

    def features(self, task: Task, path: Path) -> "Features":
        width = len(task.features())
        require_plausible_unpacking(
            path, 4 * width * len(self.table), "Drop the columns that have the most categories."
        )
        result, start = Features(np.zeros((len(self.table), width), np.float32), {}, {}), 0
        for i, (name, own) in enumerate(zip(self.names, self.values, strict=True)):
            if isinstance(own, Words):
                codes = own.among(task.categories[i])
                gaps, unseen, seen = codes == ABSENT, codes == UNSEEN, np.flatnonzero(codes >= 0)
                result.rows[seen, start + codes[seen]] = 1
                if unseen.any():
                    result.unseen[name] = int(unseen.sum()), own.values[own.codes[unseen.argmax()]]
            else:
                gaps = np.isnan(own)
                if gaps.any() and not task.fills:
                    raise NnjaxError(
                        f"{self.table.cell(int(gaps.argmax()), name)}, a missing value, and this "
                        "model remembers none to put in its place. Fill it in, or remove the row."
                    )
                result.rows[:, start] = np.where(gaps, task.fills[i], own) if gaps.any() else own
            if gaps.any():
                result.missing[name] = int(gaps.sum())
            start += len(task.categories[i]) if isinstance(own, Words) else 1
        return result


@dataclasses.dataclass(frozen=True)
class Features:
    """(rows, features) in float32, and by column what could not be taken as it stood.

    Attributes:
        missing: How many cells had no value.
        unseen: How many held a category that training did not meet, and the first of them.
    """

    rows: np.ndarray
    missing: dict[str, int]
    unseen: dict[str, tuple[int, str]]

    @property
    def counts(self) -> dict[str, int]:
        unseen = sum(count for count, _ in self.unseen.values())
        return {"missing": sum(self.missing.values()), "unseen": unseen}

    def remarks(self) -> list[str]:
        remarks, counts = [], self.counts
        if self.missing:
            each = listing(f"{count:,} in {name!r}" for name, count in self.missing.items())
            remarks.append(
                f"missing values: {each}; {counts['missing']:,} in all. A number is replaced by "
                "its column's median in training, and text counts as none of its categories."
            )
        if self.unseen:
            each = listing(
                f"{count:,} in {name!r}, such as {first[:40]!r}"
                for name, (count, first) in self.unseen.items()
            )
            remarks.append(
                f"values that training did not see: {each}. Each counts as none of its column's "
                "categories."
            )
        return remarks


def column_blur(table: Table, name: str, values: np.ndarray) -> Blur | None:
    known = ~np.isnan(values)
    # Long ids may differ where float64 sees no difference.
    is_long = np.abs(values[known]).max(initial=0) >= 1e14
    differ = bool(is_long and len(table.columns[name].filter(known).unique()) > 1)
    advice = f" or, if it is an id or a time, {leave_out([name])}"
    return blur_of(f"column {name!r}", values[known], advice, differ)


def text_columns(
    table: Table, names: Sequence[str], declared: Collection[str], dropped: Sequence[str]
) -> set[str]:
    """Those to learn categories from. All that cannot serve are refused together."""
    texts = [name for name in names if name in declared or not holds_numbers(table, name)]
    objections = {name: Words.of(table, name).objection(name in declared) for name in texts}
    if refused := [name for name in texts if objections[name]]:
        it = "it" if len(refused) == 1 else "them"
        reasons = "; ".join(f"column {name!r} {objections[name]}" for name in refused[:24])
        insisting = config_line("categories", [*declared, *refused])
        raise NnjaxError(
            f"{reasons}. Text becomes categories, and an id or a date makes none that new rows "
            f"would share. Leave {it} out with {config_line('drop', [*dropped, *refused])}. "
            + (
                f"The limit is {MOST_DECLARED:,} categories."
                if set(refused) & set(declared)
                else f"Or, to take {it} as categories all the same, set {insisting}."
            )
        )
    return set(texts)
