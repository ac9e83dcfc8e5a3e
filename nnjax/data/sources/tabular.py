"""Tables as data: delimited text, workbooks and Parquet, in one file or in many."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnjax.data.dataset import Batch, Dataset, Spans
from nnjax.data.float_limits import Float16RangeError, require_float16_inputs
from nnjax.data.mapped import iter_chunks
from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.series import Recordings, with_layout
from nnjax.data.sources.source import LabelsAndClasses, Selection, Source, is_classification
from nnjax.data.sources.table_columns import input_columns, open_tables
from nnjax.data.splitting import sorted_class_sizes
from nnjax.data.tables.alignment import Alignment
from nnjax.data.tables.features import Features, text_columns
from nnjax.data.tables.labels import class_labels, numeric_labels, require_weights, unlabelled_rows
from nnjax.data.tables.rows import Column, Rows
from nnjax.data.tables.table import EmptyRow
from nnjax.data.tables.table_set import TableSet
from nnjax.data.tables.windows import Array, Windows, converted, loaded
from nnjax.errors import NnjaxError, listing
from nnjax.nn.model import Model
from nnjax.nn.task import Task
from nnjax.ops.losses import UNLABELLED


class TableSource(Source):
    """Tables. An example is a row, a window of rows or a whole recording, as `series` decides."""

    has_columns = reads_many = is_resized = True

    # Large arrays are `Mapped`.
    inputs: tuple[Any, ...]
    mask: Any

    def __init__(self, files: FileSet, selection: Selection, remembered: Task | None) -> None:
        super().__init__(files, selection, remembered)
        if selection.lengths:
            raise NnjaxError(
                "lengths names an array, but this is a table. "
                "Use window to make sequences of its rows."
            )
        self._parse(open_tables(files, selection, self._remembered))
        self._cut()
        self.inputs = (self._as_examples(self._encode()),)

    def read_labels(self, outputs: tuple[int, ...], loss: str | None) -> LabelsAndClasses:
        if not (names := self._labels):
            raise NnjaxError(
                "no column is named as the label. Set label under [data], or pass --label; "
                f"the file has: {listing(self._rows.tables.own_columns)}."
            )
        width = outputs[-1] if len(outputs) > 1 else 1
        is_classes = is_classification(names, width, loss)
        if is_classes and not self._has_numbered_classes:
            by_row, classes = class_labels(self._rows, names[0], self.task.classes, width)
            labels = self._alignment.scored(by_row, outputs)
            self.baselines = self._alignment.last_value_scores(by_row, labels, is_classes)
            return labels, classes
        may_be_missing = is_classes or loss == "binary_cross_entropy"
        required = None if may_be_missing else self._alignment.target_rows(outputs)
        by_row = numeric_labels(self._rows, names, required)
        labels = self._alignment.scored(by_row, outputs, 0 if is_classes else len(names))
        self.baselines = self._alignment.last_value_scores(by_row, labels, may_be_missing)
        labels = converted(labels, functools.partial(np.nan_to_num, nan=UNLABELLED))
        chunks = (chunk for _, chunk in iter_chunks(labels))
        if is_classes and all((x == x.round()).all() and np.abs(x).max() < 2**31 for x in chunks):
            return converted(labels, lambda own: own[..., 0].astype(np.int32)), ()
        return labels, ()

    def read_weights(self, outputs: tuple[int, ...]) -> np.ndarray | None:
        if self._weights is None:
            return None
        weights = self._rows.column(Column(self._weights, "number"))
        is_one_each = self.task.anomaly_quantile or self.task.horizon
        return loaded(self._alignment.scored(weights, outputs[:1] if is_one_each else outputs))

    def label_texts(self) -> np.ndarray | None:
        return self._texts(Column(self._labels[0], "text")) if self._labels else None

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            with super().locating_errors():
                yield
        except Float16RangeError as error:
            example, *within = error.element.position
            shape = self.inputs[0].shape[1:]
            features = self.task.features()
            step, feature = divmod(int(np.ravel_multi_index(within, shape)), len(features))
            name = self.task.columns[features[feature][0]]
            error.describe_as(self._rows.cell(self._windows.starts[example] + step, name))
            raise

    def require_within_float16(self, model: Model) -> None:
        with self.locating_errors():
            require_float16_inputs(model, self.inputs, self.mask)

    def placed(self, outputs: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        is_regression = not self.task.classes and self._remembered.loss != "cross_entropy"
        return self._alignment.placed(outputs, is_regression)

    def empty_rows(self, count: int) -> list[EmptyRow]:
        is_by_row = count == len(self._rows) and not (self._has_many or self.task.horizon)
        return self._rows.tables.first.empty_rows() if is_by_row else []

    @property
    def _alignment(self) -> Alignment:
        return Alignment(self._rows, self._windows, self.task)

    @property
    def _has_many(self) -> bool:
        return len(self.files.paths) > 1

    def _parse(self, tables: TableSet) -> None:
        """Decide what each column is for, and parse those that are needed."""
        selection, known = self._selection, self._remembered
        horizon = selection.horizon or known.horizon
        label = selection.label or (known.label if known.columns else ())
        is_labelled = bool(selection.label or selection.is_scored)
        if quantile := self.anomaly_quantile:  # its labels only tell normal examples from others
            is_there = selection.label or all(map(tables.has, label))
            is_labelled &= bool((selection.normal or known.normal) and is_there)
        self._labels = [tables.find(name) for name in label] if is_labelled else []
        if horizon and (quantile or not label or any(map(tables.is_field, self._labels))):
            raise NnjaxError("a forecast needs a column to predict. Name it as label under [data].")
        self._weights = _column(tables, selection.weights, selection.training_weights)
        self._group = _column(tables, selection.group, known.group)
        others = list(filter(None, (self._weights, self._group)))
        names = input_columns(tables, selection, known, others, may_read_label=bool(horizon))
        is_chosen = selection.inputs or known.columns
        tables = tables.reading(
            [*names, *self._labels, *others], None if is_chosen else tuple(tables.own_columns)
        )
        task = Task(
            columns=names,
            label=tuple(self._labels) if horizon and selection.label else label,
            classes=known.classes,
            categories=known.categories,
            fills=known.fills,
            horizon=horizon,
            group=self._group,
            header=known.header if known.columns else None if tables.first.has_header else "absent",
            anomaly_quantile=quantile,
        )
        self.task = with_layout(task, tables, selection, known)
        texts = self._text_columns(tables)
        inputs = tuple(Column(name, "text" if name in texts else "number") for name in names)
        columns = [
            *inputs,
            *(Column(name, kind) for name in self._labels for kind in ("label", "text")),
            *([Column(self._weights, "number")] if self._weights else []),
            *([Column(self._group, "key")] if self._group else []),
        ]
        # A step of a sequence is an input even if it has no label.
        is_sequence = self.task.window or self.task.whole_recordings
        self._rows = Rows(tables, columns, known.classes, () if is_sequence else self._labels)
        self._features = Features(self._rows, inputs)

    def _text_columns(self, tables: TableSet) -> set[str]:
        selection, known, names = self._selection, self._remembered, self.task.columns
        declared = list(map(tables.find, selection.categories))
        texts = {name for name, own in zip(names, known.categories, strict=False) if own}
        if selection.divide and not known.columns:
            texts = text_columns(tables.sample, names, declared, selection.drop)
        if others := [name for name in declared if name not in texts]:
            raise NnjaxError(
                f"categories names {listing(map(repr, others))}, which this model does not take "
                "as a column of text. Remove it from that list."
            )
        return texts

    def _cut(self) -> None:
        """Choose each example's rows, and note where it lies."""
        rows, task = self._rows, self.task
        unlabelled = unlabelled_rows(rows, self._labels, self.path)
        group = Column(self._group, "key") if self._group else None
        if task.window or task.whole_recordings:
            recordings = Recordings.of(rows, task, group)
            if not task.window:
                is_padded = np.ptp(recordings.lengths) > 0
                task = dataclasses.replace(task, window=int(recordings.lengths.max()))
                task = dataclasses.replace(task, lengths="lengths" if is_padded else None)
            elif task.whole_recordings:
                is_padded = not self._remembered.columns and recordings.lengths.min() < task.window
                lengths = "lengths" if is_padded else self._remembered.lengths
                task = dataclasses.replace(task, lengths=lengths)
            windows = recordings.windows(task, self._selection, bool(self._labels))
            if task.horizon and len(unlabelled):
                windows = self._with_known_future(windows, unlabelled)
            self.task, self.mask = task, windows.mask()
        else:
            windows = Windows.starting_at(np.delete(np.arange(len(rows)), unlabelled), 1)
            self.counts = {"unlabelled": len(unlabelled)}
        self._windows = windows
        self.groups = self._texts(group) if group else None
        files = rows.file_of(windows.starts)
        self.file_of = files if self._has_many else None
        # The rows of a file that has one label are a recording too, whose neighbours are alike.
        if task.window or any(map(rows.tables.is_field, self._labels)):
            starts, beyond = windows.starts - rows.offsets[files], task.horizon or 0
            self.spans = Spans(files, starts, starts + windows.lengths + beyond)
        if self._weights:
            require_weights(rows, self._weights)

    def _texts(self, column: Column) -> np.ndarray:
        """The text in each example's last row."""
        distinct = self._rows.distinct(column)
        hashes = loaded(self._windows.last_of(self._rows.column(column)))
        return distinct.look_up(hashes, np.array(distinct.texts), "")

    def _with_known_future(self, windows: Windows, unlabelled: np.ndarray) -> Windows:
        """Leave out the forecasts that have an `unlabelled` row within their horizon."""
        ahead = windows.following(self.task.horizon or 0)
        is_known = unlabelled.searchsorted(ahead.starts) == unlabelled.searchsorted(ahead.stops)
        if not is_known.any():
            raise NnjaxError("every window has a missing label within its horizon. Fill them in.")
        self.counts = {"unlabelled": int((~is_known).sum())}
        return windows.only(is_known)

    def _encode(self) -> Array:
        """Encode the input columns, with the model's categories and fill values if it has any."""
        selection, known, features = self._selection, self._remembered, self._features
        is_new_run = selection.divide is not None and not selection.is_resumed
        features.check_totals(would_train=is_new_run)
        if selection.divide:
            labels = self._label_numbers()
            is_sorted = is_new_run and bool(sorted_class_sizes(labels))
            features.check_numbers(bool(selection.inputs or known.columns), is_sorted)
            if not known.fills:
                examples = Batch((self._as_examples(features.unfitted(), is_final=False),), labels)
                unfitted = self._located(Dataset(examples, "training data"))
                self.holdout = selection.divide(unfitted, self.task)
                self.task = features.fit(self.task, self._training_rows())
        else:
            self.lossy_features = features.lossy(self.task)
        encoded, counts = features.encode(self.task, self.path)
        self.counts = {kind: n for kind, n in {**counts, **self.counts}.items() if n}
        return encoded

    def _as_examples(self, rows: Array, is_final: bool = True) -> Array:
        if self.task.window:
            return self._windows.of(rows)
        examples, shape = self._windows.last_of(rows), self.task.row_shape
        if not (shape and is_final):
            return examples
        if math.prod(shape) != rows.shape[1]:
            raise NnjaxError(
                f"a row has {rows.shape[1]} features with its categories, which do not fill the "
                f"shape {list(shape)}. Leave the columns of text out with drop under [data]."
            )
        return examples.reshape(-1, *shape)

    def _label_numbers(self) -> list[np.ndarray]:
        """Each example's first label, if there is one, as a number for each distinct value."""
        if not self._labels:
            return []
        by_row = self._rows.column(Column(self._labels[0], "text"))
        # Earlier rules split by a window's first label.
        is_first = self._selection.is_resumed
        hashes = (
            by_row[self._windows.starts]
            if is_first
            else loaded(self._alignment.scored(by_row, (1,)))
        )
        numbers = np.unique(hashes, return_inverse=True)[1]
        return [np.where(np.isnan(hashes), UNLABELLED, numbers).astype(np.int32)]

    def _training_rows(self) -> Callable[[np.ndarray], np.ndarray]:
        """Picks the rows to fit to. One without weight is an input only as a step of a window."""
        examples = np.arange(len(self._windows))
        if self.holdout is not None:
            examples, _ = self.holdout.rows(len(examples))
        if self._windows.size == 1 and (weights := self.read_weights((1,))) is not None:
            examples = examples[weights[examples] > 0] if weights.any() else examples
        return self._windows.only(examples).membership()


class DelimitedSource(TableSource):
    """Text with commas, semicolons, tabs, bars or spaces between its cells."""

    suffixes = (".csv", ".tsv", ".txt", ".log", ".data")


class WorkbookSource(TableSource):
    """A sheet of an Excel workbook."""

    suffixes = (".xlsx",)


class ParquetSource(TableSource):
    """A Parquet file."""

    suffixes = (".parquet",)


def _column(tables: TableSet, required: str | None, optional: str | None) -> str | None:
    """The spelling of the `required` column, or else of the `optional` one if it is there."""
    if required:
        return tables.find(required)
    return tables.find(optional) if optional and tables.has(optional) else None
