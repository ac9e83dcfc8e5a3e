"""A table as inputs and labels."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np

from nnjax.data.categories import Words
from nnjax.data.classes import class_indices
from nnjax.data.dataset import Batch, Dataset
from nnjax.data.delimited import read_delimited
from nnjax.data.features import Columns, column_blur, text_columns
from nnjax.data.header import spelt_loosely
from nnjax.data.numbers import read_numbers
from nnjax.data.parquet import read_parquet
from nnjax.data.ranges import require_float16_inputs
from nnjax.data.rounding import require_told_apart
from nnjax.data.source import Selection, Source
from nnjax.data.splitting import sorted_class_sizes
from nnjax.data.table import MISSING, EmptyRow, is_missing
from nnjax.errors import NnjaxError, listing, located, unknown
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.model import Model, Task
from nnjax.ops.losses import UNLABELLED


class TableSource(Source):
    """Rows of a table or, with a window, sequences of rows. The last sequence may be padded."""

    def __init__(self, path: Path, selection: Selection, remembered: Task | None) -> None:
        if selection.lengths:
            raise NnjaxError(
                "lengths names an array, but this is a table. "
                "Use window to make sequences of its rows."
            )
        # A model that was trained without class names knows its classes by their numbers.
        self._numbered = remembered is not None and not remembered.classes
        known = remembered or Task()
        label = selection.label or (known.label if known.columns else ())
        names = [*(selection.inputs or known.columns), *label, *selection.drop]
        is_parquet = path.suffix.lower() == ".parquet"
        self.path, self.counts = path, {}
        self._table = read_parquet(path) if is_parquet else read_delimited(path, names)
        self.task = Task(
            columns=self._input_columns(selection, known),
            label=label,
            classes=known.classes,
            window=selection.window or known.window,
        )
        if selection.label or selection.is_scored:
            self._leave_out_unlabelled()
        self.rows, window = len(self._table), self.task.window
        self._rows = self._features(selection, known)
        self.inputs = (self._windows(self._rows),)
        if window and self.rows % window:
            self.mask = np.arange(len(self.inputs[0]) * window).reshape(-1, window) < self.rows

    def _input_columns(self, selection: Selection, known: Task) -> tuple[str, ...]:
        excluded = set(map(self._table.find, (*selection.drop, *selection.label)))
        named = selection.inputs or known.columns
        if sorted(map(spelt_loosely, named)) == sorted(map(spelt_loosely, known.columns)):
            named = known.columns  # the model's own columns, listed in another order
        columns = tuple(map(self._table.find, named)) or tuple(
            name for name in self._table.columns if name not in excluded
        )
        if len(set(columns)) < len(set(named)):  # `x` cannot also stand for `X`
            absent = next(name for name in named if name not in columns)
            raise unknown("column", absent, self._table.columns)
        if both := excluded.intersection(columns):
            raise NnjaxError(
                f"{listing(sorted(both))} is an input, and also the label or dropped. "
                "Keep it in one place."
            )
        if not columns:
            raise NnjaxError(
                f"no column is left as an input. The file has: {listing(self._table.columns)}."
            )
        if known.columns and len(columns) != len(known.columns):
            raise NnjaxError(
                f"{len(columns)} input columns are named, but the model takes "
                f"{len(known.columns)}: {listing(known.columns)}. Name one for each, in that order."
            )
        return columns

    def _features(self, selection: Selection, known: Task) -> np.ndarray:
        """A model that has met a table keeps what it learnt from that one."""
        table, names = self._table, self.task.columns
        declared = list(map(table.find, selection.categories))
        texts = {name for name, own in zip(names, known.categories, strict=False) if own}
        if selection.divide and not known.columns:
            texts = text_columns(table, names, declared, selection.drop)
        if others := [name for name in declared if name not in texts]:
            raise NnjaxError(
                f"categories names {listing(map(repr, others))}, which this model does not take "
                "as a column of text. Remove it from that list."
            )
        columns = Columns.read(table, names, texts)
        is_new_run = selection.divide is not None and not selection.is_resumed
        columns.check_totals(would_train=is_new_run)
        self.task = dataclasses.replace(self.task, categories=known.categories, fills=known.fills)
        if selection.divide:
            is_sorted = is_new_run and bool(sorted_class_sizes(self._label_numbers()))
            columns.check_numbers(bool(selection.inputs or known.columns), order_tells=is_sorted)
            if not known.fills:
                self.holdout = selection.divide(self._as_read(columns), self.task)
                self.task = columns.fitted(self.task, self._training_rows())
        else:
            self.blurs = columns.blurs(self.task)
        features = columns.features(self.task, self.path)
        self.counts = {kind: n for kind, n in (features.counts | dict(self.counts)).items() if n}
        for remark in features.remarks():
            warnings.warn(f"{self.path}: {remark}", stacklevel=2)
        return features.rows

    def _as_read(self, columns: Columns) -> Dataset:
        """The examples before anything is fitted to them, with a number for each different text."""
        values = [own.codes if isinstance(own, Words) else own for own in columns.values]
        inputs = self._windows(np.stack(values, -1, dtype=np.float32))
        examples = Batch((inputs,), [own[:: self.task.window] for own in self._label_numbers()])
        return Dataset(examples, "training data")

    def _label_numbers(self) -> list[np.ndarray]:
        """The first label column, if there is one, with a number for each different value."""
        names = self._label_columns()[:1]
        return [self._table.text(name).dictionary_encode().indices.to_numpy() for name in names]

    def _training_rows(self) -> np.ndarray:
        if self.holdout is None:
            return np.arange(self.rows)
        window = self.task.window or 1
        examples, _ = self.holdout.rows(-(-self.rows // window))
        return np.flatnonzero(np.isin(np.arange(self.rows) // window, examples))

    def _leave_out_unlabelled(self) -> None:
        """A row of a window stays, as a step of its sequence."""
        unlabelled = self._unlabelled()
        if not unlabelled.any():
            return
        row = int(unlabelled.argmax())
        name = next(name for name in self._label_columns() if self._lacks(name)[row])
        if unlabelled.all():
            raise NnjaxError(f"no row has a label: {self._table.cell(row, name)}. Fill them in.")
        warnings.warn(
            f"{self.path}: {unlabelled.sum():,} of {len(unlabelled):,} rows have no label, and are "
            f"neither trained on nor scored. The first: {self._table.cell(row, name)}. If that is "
            "a class, rename it.",
            stacklevel=2,
        )
        if not self.task.window:
            self.counts = {"unlabelled": int(unlabelled.sum())}
            self._table = self._table.take(np.flatnonzero(~unlabelled))

    def _label_columns(self) -> list[str]:
        return [self._table.find(name) for name in self.task.label]

    def _lacks(self, name: str) -> np.ndarray:
        classes = set(map(str.lower, self.task.classes))
        return is_missing(self._table.text(name), [word for word in MISSING if word not in classes])

    def _unlabelled(self) -> np.ndarray:
        return np.any([self._lacks(name) for name in self._label_columns()], axis=0)

    def _windows(self, rows: np.ndarray) -> np.ndarray:
        window = self.task.window
        if not window:
            return rows
        require_plausible_unpacking(
            self.path, window * rows[0].nbytes, f"Use a window shorter than {window}."
        )
        padding = [(0, -len(rows) % window)] + [(0, 0)] * (rows.ndim - 1)
        return np.pad(rows, padding, mode="edge").reshape(-1, window, *rows.shape[1:])

    def empty_rows(self) -> list[EmptyRow]:
        return self._table.empty_rows()

    def require_within_float16(self, model: Model) -> None:
        with located(self.path):
            require_float16_inputs(model, self._rows, None, self._cell)

    def _cell(self, row: int, feature: int) -> str:
        column, _ = self.task.features()[feature]
        return self._table.cell(row, self.task.columns[column])

    def _labels(
        self, outputs: tuple[int, ...], loss: str | None
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        if not self.task.label:
            raise NnjaxError(
                "no column is named as the label. Set label under [data], or pass --label; "
                f"the file has: {listing(self._table.columns)}."
            )
        names, width = self._label_columns(), outputs[-1] if len(outputs) > 1 else 1
        is_classes = (
            len(names) == 1 and loss not in ("mse", "mae") and (loss is not None or width > 1)
        )
        scored = self._windows(np.arange(self.rows))
        # A model with one output for a whole window is scored against the window's last row.
        scored = scored[:, -1] if self.task.window and len(outputs) < 3 else scored
        if is_classes and not self._numbered:
            labels, classes = self._classes(names[0], width)
            return labels[scored], classes
        labels = self._numbers(names, scored, is_classes or loss == "binary_cross_entropy")
        if is_classes and (labels == labels.round()).all() and np.abs(labels).max() < 2**31:
            return labels[..., 0].astype(np.int32), ()
        return labels, ()

    def _classes(self, name: str, width: int) -> tuple[np.ndarray, tuple[str, ...]]:
        rows, labels = np.flatnonzero(~self._lacks(name)), np.full(self.rows, UNLABELLED, np.int32)
        labels[rows], classes = class_indices(
            self._table.text(name).take(rows).to_numpy(zero_copy_only=False),
            self.task.classes,
            width,
            lambda i: self._table.place(int(rows[i]), name),
        )
        return labels, classes

    def _numbers(self, names: list[str], scored: np.ndarray, may_lack: bool) -> np.ndarray:
        columns = read_numbers(self._table, names)
        for name, values in zip(names, columns, strict=True):
            require_told_apart(column_blur(self._table, name, values))
            for row in () if may_lack else scored[np.isnan(values[scored])][:1]:
                raise NnjaxError(
                    f"{self._table.cell(int(row), name)}, a missing label, which this loss cannot "
                    "pass over. Fill it in, or remove the row."
                )
        return np.nan_to_num(np.stack(columns, -1)[scored], nan=UNLABELLED).astype(np.float32)
