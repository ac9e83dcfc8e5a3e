"""`Alignment`: which rows of a table a model's outputs are for, to score them or to write them."""

import dataclasses
import math

import numpy as np

from nnjax.data.mapped import iter_chunks
from nnjax.data.tables.rows import Rows
from nnjax.data.tables.windows import Array, Windows
from nnjax.errors import NnjaxError, any_batch
from nnjax.nn.task import Task

Places = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Alignment:
    """The examples that a `task` has cut from some `rows`, as `windows`."""

    rows: Rows
    windows: Windows
    task: Task

    def scored(self, by_row: Array, outputs: tuple[int, ...], columns: int = 0) -> Array:
        """Of an entry for each row, those that outputs of this shape are compared with.

        Args:
            columns: For a regression, how many labels a row has.
        """
        windows, horizon = self.windows, self.task.horizon or 0
        is_sequence = self.task.window and len(outputs) > 2
        if horizon > 1 and is_sequence and outputs[1] == horizon:
            return windows.following(horizon).of(by_row)
        if is_sequence:
            return windows.shifted(horizon).of(by_row)
        if not (horizon and columns) or outputs[1:] in ((), (columns,)):
            return windows.shifted(horizon).last_of(by_row)
        if outputs[1:] != (horizon * columns,):
            raise NnjaxError(
                f"the model's output has shape {any_batch(outputs)}. Give the last layer {columns} "
                f"unit{'s' * (columns > 1)} to forecast the row at the horizon, or "
                f"{horizon * columns} to forecast every row up to it."
            )
        return windows.following(horizon).of(by_row).reshape(-1, horizon * columns)

    def target_rows(self, outputs: tuple[int, ...]) -> Windows:
        """The rows at the horizon: that of each step's output, or of each example's last row."""
        windows = self.windows.shifted(self.task.horizon or 0)
        return windows if self._is_by_step(outputs) else Windows.starting_at(windows.stops - 1, 1)

    def last_value_scores(self, by_row: Array, labels: Array, is_classes: bool) -> dict[str, float]:
        """For a forecast, score the repetition of each window's last label as a baseline."""
        if not self.task.horizon:
            return {}
        is_shifted = labels.ndim > by_row.ndim and labels.shape[1] != self.task.horizon
        last = self.windows.of(by_row) if is_shifted else self.windows.last_of(by_row)
        sums = np.zeros(4)
        for _, (guess, truth) in iter_chunks((last, labels)):
            shape = len(guess), -1, guess[0].size
            errors = truth.reshape(shape).astype(np.float64) - guess.reshape(shape)
            errors = errors[~np.isnan(errors)]
            sums += errors.size, np.sum(errors == 0), np.abs(errors).sum(), np.square(errors).sum()
        accuracy, mae, mse = (sums[1:] / max(sums[0], 1)).tolist()
        if is_classes:
            return {"last_value_accuracy": accuracy}
        return {"last_value_mae": mae, "last_value_rmse": math.sqrt(mse)}

    def placed(self, outputs: np.ndarray, is_regression: bool) -> tuple[np.ndarray, Places]:
        """Arrange outputs as predictions, and say which file and rows each is for."""
        windows, task, has_many = self.windows, self.task, len(self.rows.tables) > 1
        if task.horizon:
            outputs, steps = self._by_step_ahead(outputs, is_regression)
            last, ahead = (windows.stops - 1).repeat(len(steps)), np.tile(steps, len(windows))
            places = self._places(last, "row", ahead) | {"ahead": ahead}
        elif self._has_one_for_each_row(outputs.shape):
            outputs = outputs[np.arange(windows.size) < windows.lengths[:, None]]
            places = self._places(np.arange(len(outputs)), "row") if has_many else {}
        elif not task.window:
            places = self._places(windows.starts, "row") if has_many else {}
        elif task.stride or task.whole_recordings or has_many:
            places = self._places(windows.starts, "start")
            places["stop"] = places["start"] + windows.lengths
        else:
            places = {}
        return outputs, places

    def _is_by_step(self, outputs: tuple[int, ...]) -> bool:
        return len(outputs) > 2 and outputs[1] == self.task.window

    def _has_one_for_each_row(self, outputs: tuple[int, ...]) -> bool:
        """Whether outputs of this shape are the steps of windows that hold each row once."""
        windows = self.windows
        is_tiling = windows.lengths.sum() == len(self.rows) == windows.stops[-1]
        is_tiling &= (windows.starts[1:] == windows.stops[:-1]).all()
        return bool(self._is_by_step(outputs) and is_tiling and not self.task.anomaly_quantile)

    def _by_step_ahead(
        self, outputs: np.ndarray, is_regression: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """A forecast's outputs with an entry for each row ahead, and how far ahead those are."""
        horizon, columns = self.task.horizon or 0, len(self.task.label)
        if outputs.ndim > 2 and outputs.shape[1] != horizon:  # the last step looks furthest
            outputs = outputs[:, -1]
        elif outputs.ndim > 2 or (is_regression and outputs.shape[1:] == (horizon * columns,)):
            return outputs.reshape(len(outputs) * horizon, -1), np.arange(1, horizon + 1)
        return outputs, np.array([horizon])

    def _places(self, rows: np.ndarray, name: str, ahead: np.ndarray | int = 0) -> Places:
        """The file of each of these rows, if there are several, and its number in that file."""
        tables, files = self.rows.tables, self.rows.file_of(rows)
        named = {"file": np.array(tables.file_names)[files]} if len(tables) > 1 else {}
        return named | {name: rows - self.rows.offsets[files] + ahead}
