"""A model's outputs as a table that a spreadsheet shows as it is written."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nnjax.data.categories import MONTH
from nnjax.data.table import EmptyRow
from nnjax.nn.model import Model
from nnjax.ops.masks import covers

# What a spreadsheet would run as a formula, or turn into a number, a date or a time.
_REINTERPRETED = re.compile(
    rf"\s*[-=+@'\t\r\uff0b\uff0d\uff1d\uff20].*|(?=.*\d)([-\d\s.,:/%$()]+(e[+-]?\d+|[ap]m)?"
    rf"|[-\d ]*{MONTH}[-\d ]*)",
    re.IGNORECASE | re.DOTALL,
)
_SHOWN_AS_WRITTEN = re.compile(r"-?(0|[1-9]\d{0,10})(\.0|\.\d{0,3}[1-9])?")


def as_csv(model: Model, outputs: np.ndarray, mask: Any, empty_rows: Sequence[EmptyRow]) -> str:
    """The input's `empty_rows` are repeated, so that each prediction stands beside its row."""
    is_one_row = outputs.ndim == 1 or (outputs.shape[1:-1] == (1, 1) and mask is None)
    outputs = outputs.reshape(len(outputs), -1) if is_one_row else outputs
    real = np.ones(outputs.shape[:-1], bool)
    if mask is not None and covers(mask, real):
        real &= np.asarray(mask).reshape(mask.shape + (1,) * (real.ndim - mask.ndim))
    places: Any = np.argwhere(real).T if real.ndim > 1 else []
    place_names = ["example", "step", *(f"axis_{axis}" for axis in range(2, real.ndim))][
        : len(places)
    ]
    names, columns = _columns(model, outputs[real])
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, [*place_names, *names]))
    rows, written = zip(*places, *columns, strict=True), 0
    for empty in () if place_names else empty_rows:
        writer.writerows(itertools.islice(rows, empty.rows_above - written))
        # Readers such as pandas skip a blank line and keep empty cells, in both files alike.
        writer.writerow([""] * len(names) if empty.has_cells else [])
        written = empty.rows_above
    writer.writerows(rows)
    return text.getvalue()


def _columns(model: Model, outputs: np.ndarray) -> tuple[Sequence[str], Sequence[Any]]:
    """For a classifier, the likeliest class and each one's probability; else the outputs."""
    task, width = model.task, outputs.shape[1]
    binary = task.loss == "binary_cross_entropy" or (bool(task.classes) and width == 1)
    if not (binary or task.classes or task.loss == "cross_entropy"):
        names = task.label if len(task.label) == width else [f"output_{i}" for i in range(width)]
        return names, list(outputs.T)
    if model.network._without_activation()[1] != ("sigmoid" if binary else "softmax"):
        outputs = np.asarray(jax.nn.sigmoid(outputs) if binary else jax.nn.softmax(outputs))
    if binary and width > 1:
        return [
            f"p({name})" for name in (task.label if len(task.label) == width else range(width))
        ], list(outputs.T)
    probabilities = np.concatenate([1 - outputs, outputs], axis=1) if binary else outputs
    classes = task.classes or tuple(map(str, range(probabilities.shape[1])))
    probabilities = probabilities[:, : len(classes)]
    predictions = np.array([_as_text(name) for name in classes])[probabilities.argmax(1)]
    return ["prediction", *(f"p({name})" for name in classes)], [predictions, *probabilities.T]


def _as_text(name: str) -> str:
    """A leading apostrophe keeps a name text in a spreadsheet."""
    is_at_risk = _REINTERPRETED.fullmatch(name) and not _SHOWN_AS_WRITTEN.fullmatch(name)
    return f"'{name}" if is_at_risk else name
