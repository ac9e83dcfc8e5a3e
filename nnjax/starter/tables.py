"""Surveys of tables: one or many, of independent rows or of a sensor's readings."""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.series import are_recordings
from nnjax.data.sources.source import Selection
from nnjax.data.sources.table_columns import open_tables
from nnjax.data.tables.table import Table, is_missing
from nnjax.data.tables.table_set import TableSet
from nnjax.errors import NnjaxError, listing
from nnjax.nn.task import Task
from nnjax.starter.columns import ColumnGuesses
from nnjax.starter.folders import Arrangement
from nnjax.starter.series import Cutting, Signals
from nnjax.starter.survey import (
    Goal,
    Request,
    Setting,
    Survey,
    normal_setting,
    row_layout,
    spread_out,
)

_SAMPLED_FILES, _SAMPLED_CELLS = 64, 2**21
# Classes are counted in at most this many files and bytes.
_COUNTED_FILES, _COUNTED_BYTES = 2000, 2**28
_SENSOR = re.compile(r"(?<![a-z])(acc(?:el(?:erometer)?)?|gyro(?:scope)?|magnetometer)(?![a-z])")


def survey_tables(arrangement: Arrangement, request: Request) -> Survey:
    _require_one_sensor(arrangement.files)
    tables = _opened(arrangement.files, request.label)
    sampled, samples = _sample(tables)
    columns = ColumnGuesses(samples, tables.own_columns)
    arrangement, label, source = _find_label(arrangement, tables, columns, request)
    texts = None if label in columns.names else arrangement.files.fields.get(label or "")
    group = columns.group(label)
    dropped = {name: why for name, why in columns.useless(label).items() if name != group}
    marker, normal = None, list[Setting]()
    if label is None:  # an autoencoder's size must not depend on which categories train
        marker, normal = _normal_rows(arrangement, columns)
        texts_only = set(columns.names) - {*columns.numeric, *dropped, group, marker}
        dropped |= dict.fromkeys(sorted(texts_only), "text")
        dropped.pop(marker or "", None)
        arrangement = arrangement.without_validation()  # its anomalies would raise the threshold
    others = {*dropped, group, marker, None if request.horizon else label}
    if not (inputs := [name for name in columns.names if name not in others]):
        raise NnjaxError(f"no column is left as an input. It has: {listing(columns.names)}.")

    if label is None:
        advice = "To predict a column, pass --label; and to forecast it, --horizon too."
        goal = Goal.anomalies("" if request.autoencoder else advice)
    elif texts:
        sizes = collections.Counter(filter(None, texts))
        goal = Goal.classes(source, list(sizes), list(sizes.values()))
        arrangement = arrangement.with_scorable_validation(label)
    else:
        goal = _column_goal(tables, columns, label, source)
        if (held_out := arrangement.validation_files()) and not _opened(held_out).first.has(label):
            arrangement = arrangement.without_validation()

    classes = columns.codes(label) if label and goal.has_classes and not texts else None
    if texts:
        by_file = np.unique([texts[i] for i in sampled], return_inverse=True)[1]
        classes = by_file.repeat(list(map(len, samples)))
    signals = _signals(columns, inputs, classes, group)
    may_reshape = label and not (request.window or request.horizon)
    kind, shape = row_layout(signals.values) if _are_nameless(columns, inputs) else ("features", ())
    if may_reshape and kind != "features":
        setting = Setting("shape", shape, "what each row holds")
        description = f"rows of {len(inputs):,} values"
        cutting = Cutting(description, kind, None, len(signals.values), (setting,))
    else:
        cutting = _cutting(signals, goal, request, bool(texts))
        if cutting.rows == 1 and not (request.window or request.horizon):
            has_gaps = label in columns.numeric and np.isnan(columns.numbers([label])).any()
            cutting = _without_window(cutting, bool(arrangement.validation), has_gaps)
        shape = (cutting.rows, len(inputs)) if cutting.rows else (len(inputs),)
    if label is None and not (request.autoencoder or signals.is_time_series or signals.has_clock):
        raise NnjaxError(
            "nothing says which column is the label. Pass --label with one of: "
            f"{listing(columns.names)}. Or pass --autoencoder, to detect unusual rows."
        )

    if group and arrangement.validation and not cutting.rows:  # it has nothing left to decide
        dropped[group], group = "ids", None
    if group and _shares_groups(arrangement.validation_files(), columns.table, group):
        arrangement = arrangement.without_validation()
    named = _column_settings(arrangement, label, texts, group, dropped)
    data = [*arrangement.settings(), *named, *normal]
    files, share = len(tables), _sampled_fraction(tables, sampled, samples)
    description = (
        f"{f'{files:,} tables' if files > 1 else 'a table'} with {len(inputs):,} input "
        f"column{'s' * (len(inputs) > 1)}, read as {cutting.description}"
    )
    examples = round(cutting.examples / share)
    return Survey(description, (*data, *cutting.settings), goal, cutting.kind, shape, examples)


def _require_one_sensor(files: FileSet) -> None:
    """Refuse a file for each sensor, as phones save them: all call their columns x, y and z."""
    examples = {
        frozenset(word[:3] for word in _SENSOR.findall(path.stem.lower())): path.name
        for path in files.paths
    }
    if len(named := [name for sensors, name in examples.items() if sensors]) > 1:
        raise NnjaxError(
            f"files such as {listing(named)} come from different sensors, and would be mixed up. "
            "Join their columns, or give --from a path template for one sensor, such as "
            f"'{{label}}/*/{named[0]}'."
        )


def _shares_groups(validation: FileSet | None, training: Table, group: str) -> bool:
    """Whether a sample of the validation files has a group that trains, which `train` refuses."""
    if validation is None or not (tables := _opened(validation)).has(group):
        return False
    trained = set(training.text(group).to_pylist())
    held = (table.text(tables.find(group)).to_pylist() for table in tables.samples)
    return not all(map(trained.isdisjoint, held))


def _opened(files: FileSet, label: str | None = None) -> TableSet:
    is_beside = label and os.path.isfile(files.paths[0].parent / label)  # noqa: PTH113 (long names)
    tables = open_tables(files, Selection(label=(label,) if label and is_beside else ()), Task())
    return tables.reading(tables.own_columns, tables.own_columns)


def _sample(tables: TableSet) -> tuple[list[int], list[Table]]:
    """Some files' indices, and the first rows of each."""
    indices = spread_out(len(tables), _SAMPLED_FILES)
    most = max(_SAMPLED_CELLS // len(tables.first.columns) // len(indices), 1024)

    def head(table: Table) -> Table:
        if len(table) <= most or len(tables) == 1:  # one file may be sorted by class
            return table
        empty = [row for row in table.empty_rows() if row.rows_above < most]
        return dataclasses.replace(table.take(np.arange(most)), empty_rows=lambda: empty)

    return indices, [head(tables.read_named(index)) for index in indices]


def _sampled_fraction(tables: TableSet, indices: Sequence[int], samples: Sequence[Table]) -> float:
    """About what fraction of all rows the samples hold, judged by the files' sizes."""
    row_bytes = tables.paths[0].stat().st_size / len(tables.first)
    sampled_bytes = sum(tables.paths[index].stat().st_size for index in indices)
    of_their_files = min(sum(map(len, samples)) * row_bytes / sampled_bytes, 1)
    return of_their_files * len(indices) / len(tables)


def _find_label(
    arrangement: Arrangement, tables: TableSet, columns: ColumnGuesses, request: Request
) -> tuple[Arrangement, str | None, str]:
    """The label's column or field, and where it is in words. It may take a template to read."""
    if request.autoencoder:
        return arrangement, None, ""
    if request.label:
        asked = tables.find(request.label)
        if tables.is_field(asked):
            return arrangement, asked, arrangement.label_source(asked)
        return arrangement, asked, f"the column {asked!r}"
    if request.horizon:
        raise NnjaxError(f"--horizon needs --label, with one of: {listing(columns.names)}.")
    is_written = tables.is_field("label") and not arrangement.files.is_label_inferred
    guess = "the column {!r}, judged by its {} (--label names another)"
    if not is_written and (name := columns.named_label(sure_only=True)):
        return arrangement, name, guess.format(name, "name")
    placed = columns.placed_label()
    by_values = placed and (arrangement, placed, guess.format(placed, "place and values"))
    templated = arrangement.with_template("subject").with_takes()
    has_folders = not templated.is_flat and len(set(templated.files.fields.get("label", ()))) > 1
    if not (is_written or has_folders or templated.are_named_for_classes):
        has_axes = columns.table.has("x") and len(columns.names) - len(columns.stamps) <= 2
        name = columns.named_label(sure_only=False)
        if name and not (has_axes and columns.stamps):
            return arrangement, name, guess.format(name, "name")
        return by_values or (arrangement, None, "")
    # Classes that change within a file are not the file's, which may be named for a person or day.
    if by_values and placed and not is_written and _changes_in_runs(columns.samples, placed):
        return by_values
    return templated, "label", templated.label_source("label")


def _normal_rows(
    arrangement: Arrangement, columns: ColumnGuesses
) -> tuple[str | None, list[Setting]]:
    """For an autoencoder, any column that labels the rows, and the keys that pick normal ones."""
    if name := columns.anomaly_label():
        label = Setting("label", name, "it marks anomalies, and is no input")
        return name, [label, *normal_setting(columns.table.text(name).to_pylist())]
    has_classes = not arrangement.is_flat or arrangement.are_named_for_classes
    return None, normal_setting(arrangement.files.fields.get("label", ())) if has_classes else []


def _changes_in_runs(samples: Sequence[Table], name: str) -> bool:
    """Whether a column changes within most files, though seldom."""
    codes = (table.text(name).dictionary_encode().indices.to_numpy() for table in samples)
    return bool(
        np.median([0 < np.mean(np.diff(own) != 0) < 0.05 for own in codes if len(own) > 1] or 0)
    )


def _column_goal(tables: TableSet, columns: ColumnGuesses, label: str, source: str) -> Goal:
    is_expected = not tables.first.has_header or label == columns.named_label(sure_only=True)
    if label in columns.numeric and not columns.has_classes(label, is_expected):
        return Goal.quantity(source)
    sizes, read = collections.Counter[str](), 0
    for index in np.random.default_rng(0).permutation(len(tables))[:_COUNTED_FILES]:
        cells = tables.read_named(index).text(label)
        counted = pc.value_counts(cells.filter(~is_missing(cells))).to_pylist()
        sizes.update({own["values"]: own["counts"] for own in counted})
        if (read := read + tables.paths[index].stat().st_size) > _COUNTED_BYTES:
            break
    if len(sizes) > max(sizes.total() / 2, 2):
        raise NnjaxError(
            f"the column {label!r} has {len(sizes):,} different texts in {sizes.total():,} rows, "
            "too many for classes. Pass another as --label."
        )
    return Goal.classes(source, sorted(sizes), [sizes[name] for name in sorted(sizes)])


def _signals(
    columns: ColumnGuesses, inputs: Sequence[str], classes: np.ndarray | None, group: str | None
) -> Signals:
    numeric, size = [name for name in inputs if name in columns.numeric], len(columns.table)
    values = columns.numbers(numeric) if numeric else np.zeros((size, 1))
    is_known = np.isfinite(values)
    means = np.where(is_known, values, 0).sum(0) / np.maximum(is_known.sum(0), 1)
    bounds = np.cumsum([0, *map(len, columns.samples)])
    blanks = (
        start + row.rows_above
        for start, table in zip(bounds, columns.samples, strict=False)
        for row in table.empty_rows()
    )
    if are_recordings(np.diff(finer := np.unique([*bounds, *blanks]))):
        bounds = finer
    if group:
        bounds = np.union1d(bounds, np.flatnonzero(np.diff(columns.codes(group))) + 1)
    has_clock = any("time" in finding for finding in columns.stamps.values())
    classes = np.zeros(size, int) if classes is None else classes
    return Signals(np.where(is_known, values, means), bounds, classes, has_clock)


def _are_nameless(columns: ColumnGuesses, inputs: Sequence[str]) -> bool:
    """Whether the inputs are numbers, with names that differ only in digits."""
    stems = {re.sub(r"[\d.]+", "", name) for name in inputs}
    return len(stems) == 1 and set(inputs) <= set(columns.numeric)


def _cutting(signals: Signals, goal: Goal, request: Request, is_label_in_path: bool) -> Cutting:
    if request.horizon:
        return signals.for_forecasts(request.window, request.horizon)
    if request.window:
        return signals.of_size(request.window)
    if goal.has_classes:
        return signals.for_classes(is_label_in_path)
    return signals.in_rows() if goal.outputs else signals.for_anomalies()


def _without_window(cutting: Cutting, has_validation: bool, lacks_labels: bool) -> Cutting:
    """Drop a window of one row, if no split needs it, or if rows without a label rule it out."""
    if has_validation:
        return cutting._replace(rows=None, settings=())
    in_order = Setting("shuffle", False, "neighbouring rows are alike, so hold out the last")
    return cutting._replace(rows=None, settings=(in_order,)) if lacks_labels else cutting


def _column_settings(
    arrangement: Arrangement,
    label: str | None,
    field_texts: Sequence[str] | None,
    group: str | None,
    dropped: dict[str, str],
) -> Iterator[Setting]:
    if label and not (field_texts and label == "label"):
        yield Setting("label", label, "what to predict")
    if dropped:
        reasons = (reason for reason, _ in itertools.groupby(sorted(dropped.values())))
        yield Setting("drop", list(dropped), f"columns that hold {', '.join(reasons)}")
    if group:
        yield Setting("group", group, "rows with one value of this stay on one side of the split")
    else:
        yield from arrangement.group_suggestions(label or "")
