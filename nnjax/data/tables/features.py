"""Encoding a table's columns as a model's features.

A column of text is one-hot encoded, and a missing number is replaced by its column's median. The
categories and medians are fitted to the training rows, and stored in the model's `Task`.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from nnjax.data.float_limits import LossyFeature, assess_rounding, refuse_or_warn
from nnjax.data.tables.categories import (
    ABSENT,
    MAX_DECLARED_CATEGORIES,
    UNSEEN,
    as_categories,
    category_indices,
    why_not_categories,
)
from nnjax.data.tables.numbers import holds_numbers
from nnjax.data.tables.rows import Column, Rows
from nnjax.data.tables.table import Table, config_line, drop_advice, is_missing
from nnjax.data.tables.windows import Array
from nnjax.errors import NnjaxError, listing
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.task import Task

# With fewer rows, a column might count them, or a row sum the others, by chance.
_MIN_ROWS_TO_JUDGE = 20


@dataclasses.dataclass(frozen=True)
class Features:
    """The input `columns` of some `rows`."""

    rows: Rows
    columns: tuple[Column, ...]

    def check_numbers(self, are_chosen: bool, is_sorted_by_label: bool) -> None:
        """Refuse or warn of columns that would mislead training: row counters and lossy features.

        Args:
            are_chosen: Whether the user named the columns, so that all are inputs on purpose.
            is_sorted_by_label: Whether a row's position in the file gives its label away.
        """
        for name, own in self._sampled_numbers().items():
            refuse_or_warn(assess_column_rounding(self.rows.tables.sample, name, own))
            if are_chosen or len(own) < _MIN_ROWS_TO_JUDGE or (np.diff(own) != 1).any():
                continue
            if is_sorted_by_label:
                raise NnjaxError(
                    f"column {name!r} counts the rows, which are sorted by label, so it gives the "
                    f"label away. If it is an id, {drop_advice([name])}. To keep it, list all "
                    "input columns in columns there."
                )
            warnings.warn(
                f"column {name!r} counts the rows, so a model may learn the file's order from "
                f"it. If it is an id, {drop_advice([name])}.",
                stacklevel=2,
            )

    def lossy(self, task: Task) -> tuple[LossyFeature, ...]:
        """The columns that lose precision in float32, each with its place among the features."""
        numbers, sample = self._sampled_numbers(), self.rows.tables.sample
        return tuple(
            lossy._replace(place=(0, feature))
            for feature, (column, _) in enumerate(task.features())
            if (name := self.columns[column].name) in numbers
            and (lossy := assess_column_rounding(sample, name, numbers[name]))
        )

    def check_totals(self, would_train: bool) -> None:
        """Refuse or warn of a file's last row of totals, which would outweigh its other rows."""
        numbers, columns = self.rows.sample[0], list(self._sampled_numbers().values())
        if not columns or len(numbers) < _MIN_ROWS_TO_JUDGE:
            return
        starts = np.flatnonzero(np.diff(self.rows.file_of(numbers), prepend=-1))
        ends = np.append(starts[1:], len(numbers)) - 1
        filled, sums, is_far_larger = np.zeros((3, len(ends)), int)
        for column in columns:
            above, last = np.nan_to_num(column), column[ends]
            above[ends] = 0
            is_sum = (abs(last) > 0) & np.isclose(last, np.add.reduceat(above, starts), 1e-3, 0)
            filled += abs(last) > 0
            sums += is_sum
            is_far_larger |= is_sum & (abs(last) > 4 * np.maximum.reduceat(abs(above), starts))
        is_total = (sums > filled / 2) & (ends - starts + 1 >= _MIN_ROWS_TO_JUDGE)
        if len(starts) > 1:  # one of many files may end in its sum by chance
            is_total &= is_far_larger > 0
        if not is_total.any():
            return
        table, row = self.rows.locate(numbers[ends[is_total][0]])
        finding = f"{table.where(row)} holds the sums of the rows above it."
        if would_train and is_far_larger[is_total].any():
            raise NnjaxError(f"{finding} Remove it; or if it is an example, move it up.")
        warnings.warn(f"{finding} If it is a total and not an example, remove it.", stacklevel=2)

    def unfitted(self) -> Array:
        """The rows before anything is fitted to them, with a number for each distinct text."""
        slots = list(map(self.rows.slot, self.columns))
        return self.rows.converted(lambda values: values[:, slots].astype(np.float32))

    def fit(self, task: Task, trains: Callable[[np.ndarray], np.ndarray]) -> Task:
        """Return `task` with the categories and medians of the rows that `trains` picks."""
        categories, fills = [], []
        is_training, numbers = trains(self.rows.sample[0]), self._sampled_numbers()
        for column in self.columns:
            name, found, known = column.name, tuple[str, ...](), np.zeros(0)
            if name in numbers:
                known = numbers[name][is_training & ~np.isnan(numbers[name])]
            else:
                found = as_categories(self.rows.distinct(column, trains).texts, name)
            if not found and not len(known):
                raise NnjaxError(
                    f"column {name!r} has no value in the rows that train. "
                    f"Fill it in, or {drop_advice([name])}."
                )
            categories.append(found)
            # The shortest digits that give the float32, for the files that hold it as text.
            fills.append(0.0 if found else float(str(np.float32(np.median(known)))))
        return dataclasses.replace(
            task, categories=tuple(categories) if any(categories) else (), fills=tuple(fills)
        )

    def encode(self, task: Task, path: Path) -> tuple[Array, dict[str, int]]:
        """Encode every row with the categories and fill values of `task`.

        Returns:
            (rows, features) in float32, and how many cells were `missing` or held a category
            that was `unseen` in training. It warns of both.
        """
        rows, width = self.rows, len(task.features())
        if isinstance(rows.values, np.ndarray):
            advice = "Drop the columns that have the most categories."
            require_plausible_unpacking(rows.tables.paths[0], 4 * width * len(rows), advice)
        sources = np.array([rows.slot(self.columns[i]) for i, _ in task.features()])
        fills = np.array([task.fills[i] if task.fills else 0 for i, _ in task.features()])
        one_hot, unseen, start = [], {}, 0
        for column, categories in zip(self.columns, task.categories, strict=False):
            if categories:
                distinct = rows.distinct(column)
                indices = category_indices(distinct.texts, categories)
                one_hot.append((slice(start, start + len(categories)), distinct, indices))
                if len(new := np.flatnonzero(indices == UNSEEN)):
                    first = new[distinct.first_rows[new].argmin()]
                    unseen[column.name] = int(distinct.counts[new].sum()), distinct.texts[first]
            start += len(categories) or 1

        def encode(values: np.ndarray) -> np.ndarray:
            features = values.astype(np.float32).take(sources, axis=1)
            np.copyto(features, fills, "same_kind", np.isnan(features))
            for own, distinct, indices in one_hot:
                found = distinct.look_up(values[:, sources[own.start]], indices, ABSENT)
                features[:, own] = found[:, None] == np.arange(own.stop - own.start)
            return features

        return rows.converted(encode), _report_replaced(path, self._missing(task), unseen)

    def _missing(self, task: Task) -> dict[str, int]:
        """Count each column's missing cells, and refuse any that `task` cannot fill."""
        counts, slots = collections.Counter[str](), list(map(self.rows.slot, self.columns))
        for numbers, values in self.rows.chunks():
            is_absent = np.isnan(values)[:, slots]
            for i in np.flatnonzero(is_absent.any(0)):
                name, kind = self.columns[i]
                if kind == "number" and not task.fills:
                    raise NnjaxError(
                        f"{self.rows.cell(numbers[is_absent[:, i].argmax()], name)}, a missing "
                        "value, and this model remembers none to put in its place. "
                        "Fill it in, or remove the row."
                    )
                counts[name] += int(is_absent[:, i].sum())
        return counts

    def _sampled_numbers(self) -> dict[str, np.ndarray]:
        numeric = (column for column in self.columns if column.kind == "number")
        return {column.name: self.rows.sample[1][:, self.rows.slot(column)] for column in numeric}


def assess_column_rounding(table: Table, name: str, values: np.ndarray) -> LossyFeature | None:
    """Describe what rounding to float32 does to a column, or give None if it does no harm."""
    values, differ = values[~np.isnan(values)], False
    if (
        np.abs(values).max(initial=0) >= 1e14
    ):  # long ids may differ where float64 sees no difference
        cells = table.text(name).unique()
        differ = len(cells.filter(pa.array(~is_missing(cells)))) > 1
    advice = f" or, if it is an id or a time, {drop_advice([name])}"
    return assess_rounding(f"column {name!r}", values, advice, differ)


def text_columns(
    table: Table, names: Sequence[str], declared: Collection[str], dropped: Sequence[str]
) -> set[str]:
    """Choose the categorical columns. All that hold ids or dates are refused in one message."""
    texts = [name for name in names if name in declared or not holds_numbers(table, name)]
    objections = {name: why_not_categories(table, name, name in declared) for name in texts}
    if refused := [name for name in texts if objections[name]]:
        it = "it" if len(refused) == 1 else "them"
        reasons = "; ".join(f"column {name!r} {objections[name]}" for name in refused[:24])
        insisting = config_line("categories", [*declared, *refused])
        raise NnjaxError(
            f"{reasons}. Text becomes categories, and an id or a date makes none that new rows "
            f"would share. Leave {it} out with {config_line('drop', [*dropped, *refused])}. "
            + (
                f"The limit is {MAX_DECLARED_CATEGORIES:,} categories."
                if set(refused) & set(declared)
                else f"Or, to take {it} as categories all the same, set {insisting}."
            )
        )
    return set(texts)


def _report_replaced(
    path: Path, missing: dict[str, int], unseen: dict[str, tuple[int, str]]
) -> dict[str, int]:
    """Warn of each column's replaced cells, and return the totals. `unseen` has an example too."""
    totals = {"missing": sum(missing.values()), "unseen": sum(n for n, _ in unseen.values())}
    if missing:
        each = listing(f"{count:,} in {name!r}" for name, count in missing.items())
        warnings.warn(
            f"{path}: missing values: {each}; {totals['missing']:,} in all. A number is replaced "
            "by its column's median in training, and text counts as none of its categories.",
            stacklevel=2,
        )
    if unseen:
        each = listing(f"{n:,} in {name!r}, such as {x[:40]!r}" for name, (n, x) in unseen.items())
        warnings.warn(
            f"{path}: values that training did not see: {each}. Each counts as none of its "
            "column's categories.",
            stacklevel=2,
        )
    return totals
