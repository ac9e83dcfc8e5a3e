"""Deciding what an example of a table is: a row, a window of rows, or a whole recording."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from nnjax.starter.survey import InputKind, Setting, roughness

_WINDOWS = (128, 64, 32, 16)
_MIN_RECORDING, _MAX_RECORDING = 8, 512
_PLAIN_WINDOW = 32  # for forecasts and autoencoders, whose dense layers grow with it
_MANY_WINDOWS = 2000


class Cutting(NamedTuple):
    """The keys that cut rows into examples, and the rows in each: none if a row is an example."""

    description: str
    kind: InputKind
    rows: int | None
    examples: int
    settings: tuple[Setting, ...] = ()


@dataclasses.dataclass(frozen=True)
class Signals:
    """The numbers in some tables, end to end.

    Attributes:
        values: (rows, columns).
        bounds: Recording i has the rows from `bounds[i]` to `bounds[i + 1]`.
        classes: A number for each row's class. All are 0 if there are none.
        has_clock: Whether a column holds times.
    """

    values: np.ndarray
    bounds: np.ndarray
    classes: np.ndarray
    has_clock: bool

    @functools.cached_property
    def is_time_series(self) -> bool:
        """Whether neighbouring rows are alike, by more than their classes explain."""
        values = self._within_classes
        values = values[:, values.var(0) > 0]
        if len(values) < 4 * _WINDOWS[-1] or not values.size:
            return False
        near, *far = (np.median(np.abs(values[lag:] - values[:-lag]), 0) for lag in (1, 3, 8))
        # Rows that are only sorted by something are as like those further off as their neighbours.
        drifts = near <= 0.75 * np.max(far, 0)
        limits = 0.8 if self.has_clock else np.where(drifts, 0.5, 0.02)
        return bool(np.mean(roughness(values) < limits) >= 0.5)

    def for_classes(self, is_label_in_path: bool) -> Cutting:
        lengths = np.diff(self.bounds)
        changes = np.flatnonzero(np.diff(self.classes)) + 1
        usual, longest = int(np.median(lengths)), int(lengths.max())
        has_one_class_each = np.isin(changes, self.bounds).all()
        are_many = len(lengths) >= 3 * len(np.unique(self.classes))
        is_ordered = is_label_in_path or self.has_clock or self.is_time_series
        is_short = usual >= _MIN_RECORDING and longest <= min(_MAX_RECORDING, 4 * usual)
        if has_one_class_each and are_many and is_short and is_ordered:
            comment = "each file, or each block between blank lines, is one example"
            kind: InputKind = "windows" if np.ptp(lengths) else "series"
            whole = (Setting("window", "recording", comment),)
            return Cutting(f"recordings of about {usual} rows", kind, longest, len(lengths), whole)
        runs = np.union1d(self.bounds, changes)
        if has_one_class_each and is_ordered and (size := self._event_size()):
            setting = Setting("window", size, f"the values jump after every {size} rows")
            count = len(self.values) // size
            return Cutting(f"events of {size} rows each", "series", size, count, (setting,))
        shortest = np.quantile(np.diff(runs), 0.25 if has_one_class_each else 0.5)
        is_long = (is_label_in_path or self.has_clock) and shortest >= 4 * _WINDOWS[0]
        if (self.is_time_series or is_long) and not self._is_slow():
            # Few recordings are split into stretches, which need room for a gap between them.
            room = 2 if len(runs) > 5 * len(np.unique(self.classes)) and has_one_class_each else 8
            for size in _WINDOWS:
                if room * size <= shortest:
                    return self.in_windows(size)
        return self.in_rows()

    def for_anomalies(self) -> Cutting:
        is_long = np.median(np.diff(self.bounds)) >= 4 * _PLAIN_WINDOW
        is_signal = is_long and (self.is_time_series or self.has_clock) and len(self.values) >= 1000
        return self.in_windows(_PLAIN_WINDOW) if is_signal else self.in_rows()

    def for_forecasts(self, size: int | None, horizon: int) -> Cutting:
        size = size or int(np.clip(np.median(np.diff(self.bounds)) // 8, 1, _PLAIN_WINDOW))
        settings = (
            Setting("window", size, "the rows that the model sees at a time"),
            Setting("horizon", horizon, "how many rows ahead it forecasts"),
        )
        return Cutting(f"windows of {size} rows", "features", size, len(self.values), settings)

    def in_windows(self, size: int, may_overlap: bool = True) -> Cutting:
        stride = max(size // (4 if len(self.values) < _MANY_WINDOWS * size else 1), 1)
        stride = stride if may_overlap else size
        settings = (
            Setting("window", size, "the rows that the model sees at a time"),
            Setting("stride", stride, "the rows from one window to the next"),
        )
        count = max(len(self.values) // stride, 1)
        return Cutting(f"windows of {size} rows", "windows", size, count, settings)

    def of_size(self, size: int) -> Cutting:
        """Windows of the user's size. If it divides every recording, they are whole events."""
        return self.in_windows(size, may_overlap=bool((np.diff(self.bounds) % size).any()))

    def in_rows(self) -> Cutting:
        if not self.is_time_series:
            return Cutting("single rows", "features", None, len(self.values))
        comment = "each row is an example; its neighbours are alike, so stretches are held out"
        settings = (Setting("window", 1, comment),)
        return Cutting("single rows", "features", 1, len(self.values), settings)

    @functools.cached_property
    def _within_classes(self) -> np.ndarray:
        sums = np.zeros((self.classes.max() + 1, self.values.shape[1]))
        np.add.at(sums, self.classes, self.values)
        return (
            self.values - (sums / np.maximum(np.bincount(self.classes), 1)[:, None])[self.classes]
        )

    def _is_slow(self) -> bool:
        """Whether a window would hold hardly more than its last row does."""
        lags = (roughness(self._within_classes, lag).max() for lag in range(1, 9))
        return max(lags) < 0.5 and np.median(roughness(self._within_classes, 8)) < 0.05

    def _event_size(self) -> int | None:
        """The number of rows after which the values always jump, as when gestures are joined."""
        scaled = self.values / np.maximum(self.values.std(0), np.finfo(float).tiny)
        jumps = np.abs(np.diff(scaled, axis=0)).sum(1)
        ranks = np.sort(jumps).searchsorted(jumps) / len(jumps)
        for size in range(_WINDOWS[-1], _MAX_RECORDING + 1):
            starts = (
                np.arange(a + size, b, size)
                for a, b in zip(self.bounds, self.bounds[1:], strict=False)
            )
            own = ranks[np.concatenate(list(starts)) - 1]
            divides = not (np.diff(self.bounds) % size).any()
            if len(own) >= (4 if divides else 12) and np.quantile(own, 0.25) > (
                0.7 if divides else 0.9
            ):
                return size
        return None
