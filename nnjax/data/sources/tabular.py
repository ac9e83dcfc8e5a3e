"""Tables as data: delimited text and Parquet."""

import abc
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from nnjax.data.dataset import Batch, Dataset
from nnjax.data.float_limits import Float16RangeError, refuse_or_warn, require_float16_inputs
from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.source import LabelsAndClasses, Selection, Source
from nnjax.data.splitting import sorted_class_sizes
from nnjax.data.tables.categories import TextColumn, class_indices
from nnjax.data.tables.delimited import read_delimited
from nnjax.data.tables.features import Columns, assess_column_rounding, text_columns
from nnjax.data.tables.numbers import read_numbers
from nnjax.data.tables.parquet import read_parquet
from nnjax.data.tables.table import MISSING, EmptyRow, Table, is_missing, normalize_name
from nnjax.errors import NnjaxError, listing, unknown
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.model import Model
from nnjax.nn.task import Task
from nnjax.ops.losses import UNLABELLED


class TableSource(Source):
    """The base class of tables. An example is a row or, with a window, a sequence of rows.

    The last sequence is padded if the window does not divide the rows. A kind of table only has to
    define `suffixes` and `_read`.
    """

    has_columns = True

    def __init__(self, files: FileSet, selection: Selection, remembered: Task | None) -> None:
        super().__init__(files, selection, remembered)
        if selection.lengths:
            raise NnjaxError(
                "lengths names an array, but this is a table. "
                "Use window to make sequences of its rows."
            )
        # A model that was trained without class names knows its classes by their numbers.
        # A new head, which is about to train, has yet to get its classes.
        known = self._remembered
        is_new = remembered is None or bool(selection.divide and not (known.loss or known.label))
        self._has_numbered_classes = not (is_new or known.classes)
        label = selection.label or (known.label if known.columns else ())
        self._table = self._read([*(selection.inputs or known.columns), *label, *selection.drop])
        self._weights = self._weights_column(selection)
        self.task = Task(
            columns=self._input_columns(selection, known),
            label=label,
            classes=known.classes,
            window=selection.window or known.window,
        )
        if selection.label or selection.is_scored:
            self._drop_unlabelled()
        self.rows, window = len(self._table), self.task.window
        self.inputs = (self._windows(self._features(selection, known)),)
        if window and self.rows % window:
            self.mask = np.arange(len(self.inputs[0]) * window).reshape(-1, window) < self.rows

    def read_labels(self, outputs: tuple[int, ...], loss: str | None) -> LabelsAndClasses:
        if not self.task.label:
            raise NnjaxError(
                "no column is named as the label. Set label under [data], or pass --label; "
                f"the file has: {listing(self._table.columns)}."
            )
        names, width = self._label_columns(), outputs[-1] if len(outputs) > 1 else 1
        is_classes = (
            len(names) == 1 and loss not in ("mse", "mae") and (loss is not None or width > 1)
        )
        scored = self._scored_rows(outputs)
        if is_classes and not self._has_numbered_classes:
            labels, classes = self._class_labels(names[0], width)
            return labels[scored], classes
        labels = self._numeric_labels(names, scored, is_classes or loss == "binary_cross_entropy")
        if is_classes and (labels == labels.round()).all() and np.abs(labels).max() < 2**31:
            return labels[..., 0].astype(np.int32), ()
        return labels, ()

    def read_weights(self, outputs: tuple[int, ...]) -> np.ndarray | None:
        return None if self._weights is None else self._row_weights[self._scored_rows(outputs)]

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            with super().locating_errors():
                yield
        except Float16RangeError as error:
            *steps, feature = error.element.position
            row = int(np.ravel_multi_index(steps, self.inputs[0].shape[:-1]))
            column, _ = self.task.features()[feature]
            error.describe_as(self._table.cell(row, self.task.columns[column]))
            raise

    def require_within_float16(self, model: Model) -> None:
        with self.locating_errors():
            require_float16_inputs(model, self.inputs, self.mask)

    def by_row(self, outputs: np.ndarray) -> np.ndarray:
        if outputs.ndim > 2 and outputs.shape[1] == self.task.window:
            return outputs.reshape(-1, *outputs.shape[2:])[: self.rows]
        return outputs

    def empty_rows(self, count: int) -> list[EmptyRow]:
        return self._table.empty_rows() if count == self.rows else []

    @abc.abstractmethod
    def _read(self, known_names: Sequence[str]) -> Table:
        """Read the file. `known_names` are columns that it should have, to find its header by."""

    def _scored_rows(self, outputs: tuple[int, ...]) -> np.ndarray:
        """The row of each item. One output for a whole window is scored against its last row."""
        rows = self._windows(np.arange(self.rows))
        return rows[:, -1] if self.task.window and len(outputs) < 3 else rows

    def _weights_column(self, selection: Selection) -> str | None:
        if selection.weights:
            return self._table.find(selection.weights)
        with contextlib.suppress(NnjaxError):
            return selection.training_weights and self._table.find(selection.training_weights)
        return None

    @functools.cached_property
    def _row_weights(self) -> np.ndarray:
        if self._weights is None:
            return np.ones(self.rows)
        (weights,) = read_numbers(self._table, [self._weights])
        for row in np.flatnonzero(~(weights >= 0))[:1]:
            cell = self._table.cell(int(row), self._weights)
            raise NnjaxError(f"{cell}, but a weight is a number, 0 or more. Correct it.")
        return weights

    def _input_columns(self, selection: Selection, known: Task) -> tuple[str, ...]:
        others = filter(None, (*selection.drop, *selection.label, self._weights))
        excluded = set(map(self._table.find, others))
        named = selection.inputs or known.columns
        if sorted(map(normalize_name, named)) == sorted(map(normalize_name, known.columns)):
            named = known.columns  # the model's own columns, listed in another order
        columns = tuple(map(self._table.find, named)) or tuple(
            name for name in self._table.columns if name not in excluded
        )
        if len(set(columns)) < len(set(named)):  # `x` cannot also stand for `X`
            absent = next(name for name in named if name not in columns)
            raise unknown("column", absent, self._table.columns)
        if both := excluded.intersection(columns):
            raise NnjaxError(
                f"{listing(sorted(both))} is an input, and also the label, the weights or dropped. "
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
        """Encode the input columns, with the model's categories and fill values if it has any."""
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
        columns = Columns(table, names, texts)
        is_new_run = selection.divide is not None and not selection.is_resumed
        columns.check_totals(would_train=is_new_run)
        self.task = dataclasses.replace(self.task, categories=known.categories, fills=known.fills)
        if selection.divide:
            is_sorted = is_new_run and bool(sorted_class_sizes(self._label_numbers()))
            columns.check_numbers(bool(selection.inputs or known.columns), is_sorted)
            if not known.fills:
                self.holdout = selection.divide(self._unfitted_dataset(columns), self.task)
                self.task = columns.fit(self.task, self._training_rows())
        else:
            self.lossy_features = columns.lossy_features(self.task)
        features, counts = columns.encode(self.task, self.path)
        self.counts = {kind: n for kind, n in {**counts, **self.counts}.items() if n}
        return features

    def _unfitted_dataset(self, columns: Columns) -> Dataset:
        """The examples before anything is fitted to them, with a number for each distinct text."""
        values = [own.indices if isinstance(own, TextColumn) else own for own in columns.values]
        inputs = self._windows(np.stack(values, -1, dtype=np.float32))
        examples = Batch((inputs,), [own[:: self.task.window] for own in self._label_numbers()])
        return Dataset(examples, "training data")

    def _label_numbers(self) -> list[np.ndarray]:
        """The first label column, if there is one, with a number for each distinct value."""
        names = self._label_columns()[:1]
        return [self._table.text(name).dictionary_encode().indices.to_numpy() for name in names]

    def _training_rows(self) -> np.ndarray:
        """The rows to fit to. One without weight is still an input if it is a step of a window."""
        window, rows = self.task.window or 1, np.arange(self.rows)
        if window == 1 and self._row_weights.any():
            rows = np.flatnonzero(self._row_weights)
        if self.holdout is None:
            return rows
        examples, _ = self.holdout.rows(-(-self.rows // window))
        return rows[np.isin(rows // window, examples)]

    def _drop_unlabelled(self) -> None:
        """Warn of rows without a label, and drop them unless they are steps of a window."""
        missing = {name: self._is_missing(name) for name in self._label_columns()}
        unlabelled = np.any(list(missing.values()), axis=0)
        if not unlabelled.any():
            return
        row = int(unlabelled.argmax())
        name = next(name for name, cells in missing.items() if cells[row])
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

    def _is_missing(self, name: str) -> np.ndarray:
        classes = set(map(str.lower, self.task.classes))
        return is_missing(self._table.text(name), [word for word in MISSING if word not in classes])

    def _windows(self, rows: np.ndarray) -> np.ndarray:
        """Group rows into windows, if there are any, and pad the last with its last row."""
        window = self.task.window
        if not window:
            return rows
        require_plausible_unpacking(
            self.path, window * rows[0].nbytes, f"Use a window shorter than {window}."
        )
        padding = [(0, -len(rows) % window)] + [(0, 0)] * (rows.ndim - 1)
        return np.pad(rows, padding, mode="edge").reshape(-1, window, *rows.shape[1:])

    def _class_labels(self, name: str, width: int) -> LabelsAndClasses:
        rows = np.flatnonzero(~self._is_missing(name))
        labels = np.full(self.rows, UNLABELLED, np.int32)
        labels[rows], classes = class_indices(
            self._table.text(name).take(rows).to_numpy(zero_copy_only=False),
            self.task.classes,
            width,
            lambda i: self._table.place(int(rows[i]), name),
        )
        return labels, classes

    def _numeric_labels(
        self, names: list[str], scored: np.ndarray, may_be_missing: bool
    ) -> np.ndarray:
        columns = read_numbers(self._table, names)
        for name, values in zip(names, columns, strict=True):
            refuse_or_warn(assess_column_rounding(self._table, name, values))
            for row in () if may_be_missing else scored[np.isnan(values[scored])][:1]:
                raise NnjaxError(
                    f"{self._table.cell(int(row), name)}, a missing label, which this loss cannot "
                    "skip. Fill it in, or remove the row."
                )
        return np.nan_to_num(np.stack(columns, -1)[scored], nan=UNLABELLED).astype(np.float32)


class DelimitedSource(TableSource):
    """A text file with a header row, and commas, semicolons, tabs or bars between its cells."""

    suffixes = (".csv", ".tsv", ".txt")

    def _read(self, known_names: Sequence[str]) -> Table:
        return read_delimited(self.path, known_names)


class ParquetSource(TableSource):
    """A Parquet file."""

    suffixes = (".parquet",)

    def _read(self, known_names: Sequence[str]) -> Table:
        return read_parquet(self.path)
