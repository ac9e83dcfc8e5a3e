"""What an example of a table is: a row, a window of a recording, or a whole recording.

A recording is a file. It also ends at a blank line, and where the group column changes.
"""

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Sequence

import numpy as np

from nnjax.data.sources.source import Selection
from nnjax.data.tables.rows import Column, Rows
from nnjax.data.tables.table import Table
from nnjax.data.tables.table_set import TableSet
from nnjax.data.tables.windows import Windows
from nnjax.errors import NnjaxError, listing
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.task import Task

# Blank lines that are usually closer than this only space the rows out.
_MIN_ROWS_BETWEEN_BLANKS = 4
_MIN_SERIES_LENGTH = 16


def with_layout(task: Task, tables: TableSet, selection: Selection, known: Task) -> Task:
    """Add to a task how its examples are cut: as the config says, or else as suits the model."""
    window, shape = selection.window or known.window, selection.shape
    task = dataclasses.replace(
        task,
        window=window,
        stride=selection.stride or known.stride,
        whole_recordings=selection.whole_recordings or known.whole_recordings,
        row_shape=known.row_shape,
    )
    features = len(known.features() or task.columns)
    if task.whole_recordings and (task.stride or task.horizon):
        raise NnjaxError('stride and horizon need windows of some rows, not window = "recording".')
    if not window and (task.stride or task.horizon):
        raise NnjaxError(
            f"{'horizon' if task.horizon else 'stride'} needs a window. Set window under [data] "
            "to the number of rows that the model sees at a time."
        )
    if shape and not known.columns and not (window and shape == (window, features)):
        task = _with_shape(task, shape, features)
    elif not (window or task.whole_recordings or known.columns or selection.is_resumed):
        task = _as_suits_the_model(task, tables, selection)
    if not task.window or task.whole_recordings:
        return task
    is_new = not known.window and not selection.is_resumed
    if task.horizon or task.anomaly_quantile:
        return dataclasses.replace(task, stride=task.stride or (1 if task.horizon else window))
    # A few rows at the end of each of many recordings are no example of a whole window's class.
    if is_new and not task.stride and _has_recordings(task, tables):
        outputs = selection.output_shape((task.window, features))
        if outputs and len(outputs) < 3:
            return dataclasses.replace(task, stride=window)
    return task


@dataclasses.dataclass(frozen=True)
class Recordings:
    """Runs of rows. Recording i has those from `bounds[i]` to `bounds[i + 1]`."""

    rows: Rows
    bounds: np.ndarray

    @classmethod
    def of(cls, rows: Rows, task: Task, group: Column | None) -> "Recordings":
        bounds = rows.offsets if group is None else np.union1d(rows.offsets, rows.changes(group))
        # One table in windows that follow one another is one recording, whatever its empty rows.
        if task.stride or task.whole_recordings or len(bounds) > 2:
            finer = np.union1d(bounds, rows.after_empty_rows())
            bounds = finer if are_recordings(np.diff(finer)) else bounds
        return cls(rows, bounds)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    def windows(self, task: Task, selection: Selection, is_labelled: bool) -> Windows:
        """Cut the examples, and report the recordings that do not fit them."""
        window, stride, bounds = task.window, task.stride, self.bounds
        assert window is not None
        row_bytes = 4 * len(task.columns)
        advice = f"Use a window shorter than {window}."
        require_plausible_unpacking(self.rows.tables.paths[0], window * row_bytes, advice)
        if task.whole_recordings:
            self._report(self.lengths > window, f"longer than the model's {window:,} rows", "cut")
            return Windows.whole(bounds, window)
        if task.horizon:
            return self._forecast_windows(window, stride or 1, task.horizon if is_labelled else 0)
        if stride or len(bounds) > 2:
            shortfall = f"shorter than the window of {window:,} rows"
            self._report(self.lengths < window, shortfall, "padded", bool(selection.divide))
        if stride and not (selection.divide or selection.stride or task.anomaly_quantile):
            outputs = selection.output_shape((window, len(task.features())))
            if outputs and outputs[1:-1] == (window,):  # score and predict each row once
                stride = None
        return Windows.sliding(bounds, window, stride) if stride else Windows.tiling(bounds, window)

    def _forecast_windows(self, window: int, stride: int, needed: int) -> Windows:
        """The windows that `needed` more rows follow. With 0, one ends at each recording's end."""
        is_short = self.lengths < window + needed
        beyond = f" and the horizon of {needed:,}" * bool(needed)
        self._report(
            is_short, f"shorter than the window of {window:,} rows{beyond}", "left out", True
        )
        windows = Windows.sliding(self.bounds, window + needed, stride)
        starts = windows.starts[windows.lengths == window + needed]
        if not needed:
            starts = np.union1d(starts, self.bounds[1:][~is_short] - window)
        return Windows.starting_at(starts, window)

    def _report(self, unfit: np.ndarray, how: str, outcome: str, needs_one: bool = False) -> None:
        """Warn of the `unfit` recordings. If it `needs_one` that fits, and none does, raise."""
        if not (count := int(unfit.sum())):
            return
        shown = [self._describe(index) for index in np.flatnonzero(unfit)[:3]]
        examples = "; ".join([*shown, *[f"and {count - 3:,} more"] * (count > 3)])
        if needs_one and unfit.all():
            raise NnjaxError(
                f"every recording is {how}: {examples}. The longest has {self.lengths.max():,}. "
                "Use a shorter window. Blank lines, and changes of the group, end a recording."
            )
        warnings.warn(
            f"{count:,} of {len(unfit):,} recordings {'is' if count == 1 else 'are'} {how}, and "
            f"{outcome}: {examples}.",
            stacklevel=2,
        )

    def _describe(self, index: int) -> str:
        start, stop = self.bounds[index : index + 2]
        tables, file = self.rows.tables, int(self.rows.file_of(start))
        size = f"{stop - start:,} row{'s' * int(stop - start > 1)}"
        if (start, stop) == tuple(self.rows.offsets[file : file + 2]):
            return f"{tables.file_names[file]} has {size}"
        table, row = self.rows.locate(start)
        name = f"{tables.file_names[0]}: " if len(tables) == 1 else ""
        return f"{name}{table.where(row)} starts {size}"


def _with_shape(task: Task, shape: tuple[int, ...], features: int) -> Task:
    if math.prod(shape) == features and not (task.window or task.whole_recordings):
        return dataclasses.replace(task, row_shape=shape)
    if shape[1:] == (features,) and not task.window:
        return dataclasses.replace(task, window=shape[0], whole_recordings=True)
    raise NnjaxError(
        f"shape is {list(shape)}, but a row has {features} inputs. Without a window, give a shape "
        f"that holds one row, such as [{features}, 1], or [rows, {features}] for whole recordings."
    )


def _as_suits_the_model(task: Task, tables: TableSet, selection: Selection) -> Task:
    """Give a model of sequences each row as a series, or whole recordings, as the files show."""
    features, is_series = len(task.columns), _are_numbered(task.columns)
    has_recordings = _has_recordings(task, tables) or bool(task.group)
    if not (is_series or has_recordings):
        return task
    takes_rows = selection.output_shape((features,)) is not None
    if is_series:
        fits = not takes_rows and selection.output_shape((features, 1))
        return dataclasses.replace(task, row_shape=(features, 1)) if fits else task
    longest = max(max(_blocks(table)) for table in tables.samples)
    if not (outputs := selection.output_shape((longest, features))):
        return task
    labels = tables.fields.get(task.label[0]) if task.label else None
    has_blocks = any(len(_blocks(table)) > 1 for table in tables.samples)
    is_one_each = labels is not None and len(set(labels)) == len(labels) and not has_blocks
    if is_one_each and not takes_rows:
        raise NnjaxError(
            f"the model takes sequences, but each label ({listing(labels or (), 6)}) has just one "
            "recording. Cut them into examples: set window under [data] to the rows of one."
        )
    # A network that flattens its input takes rows as well as sequences.
    is_flattened = len(outputs) == 2 and labels is not None and not is_one_each
    return dataclasses.replace(task, whole_recordings=is_flattened or not takes_rows)


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether columns are many, and differ only in a number that counts up, as `t1`, `t2` do."""
    stems = {name.rstrip("0123456789") for name in names}
    numbers = [int(found[0]) for name in names if (found := re.search(r"[0-9]{1,9}$", name))]
    counts = all(b == a + 1 for a, b in itertools.pairwise(numbers))
    return len(stems) == 1 and len(numbers) >= _MIN_SERIES_LENGTH and counts


def _has_recordings(task: Task, tables: TableSet) -> bool:
    """Whether there are several files, or blank lines between runs that have one label each."""
    table = tables.samples[0]
    if len(tables) > 1 or len(lengths := _blocks(table)) == 1:
        return len(tables) > 1 or bool(task.group)
    if not task.label:
        return True
    labels = table.text(tables.find(task.label[0])).dictionary_encode().indices.to_numpy()
    return bool(np.isin(np.flatnonzero(np.diff(labels)) + 1, lengths.cumsum()).all())


def _blocks(table: Table) -> np.ndarray:
    """The lengths of the recordings that blank lines divide a table into."""
    lengths = np.diff(np.unique([0, *(row.rows_above for row in table.empty_rows()), len(table)]))
    return lengths if are_recordings(lengths) else np.array([len(table)])


def are_recordings(lengths: np.ndarray) -> bool:
    """Whether runs of rows between blank lines, of these lengths, are recordings."""
    return bool(np.median(lengths) >= _MIN_ROWS_BETWEEN_BLANKS)
