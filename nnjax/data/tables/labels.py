"""Reading a table's labels and weights, with an entry for each row."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnjax.data.float_limits import refuse_or_warn
from nnjax.data.tables.categories import class_indices
from nnjax.data.tables.features import assess_column_rounding
from nnjax.data.tables.numbers import read_numbers
from nnjax.data.tables.rows import Column, Rows
from nnjax.data.tables.windows import Array, Windows
from nnjax.errors import NnjaxError
from nnjax.ops.losses import UNLABELLED


def unlabelled_rows(rows: Rows, names: Sequence[str], path: Path) -> np.ndarray:
    """Find the rows without a label, and warn of them."""
    slots = [rows.slot(Column(name, "text")) for name in names]
    found = rows.where(lambda values: np.isnan(values[:, slots]).any(1))
    if not len(found):
        return found
    table, row = rows.locate(found[0])
    name = next((name for name in names if rows.is_missing(table, name)[row]), names[0])
    cell = table.cell(row, name)
    if len(found) == len(rows):
        raise NnjaxError(f"no row has a label: {cell}. Fill them in.")
    warnings.warn(
        f"{path}: {len(found):,} of {len(rows):,} rows have no label, and are neither "
        f"trained on nor scored. The first: {cell}. If that is a class, rename it.",
        stacklevel=2,
    )
    return found


def class_labels(
    rows: Rows, name: str, known: tuple[str, ...], width: int
) -> tuple[Array, tuple[str, ...]]:
    """Each row's class number, and the classes, for a model with `width` outputs."""
    column = Column(name, "text")
    distinct = rows.distinct(column)
    indices, classes = class_indices(
        np.array(distinct.texts, object),
        known,
        width,
        lambda i: rows.place(distinct.first_rows[i], name),
        distinct.counts,
    )
    look_up = functools.partial(distinct.look_up, values=indices, missing=UNLABELLED)
    return rows.converted(lambda values: look_up(values[:, rows.slot(column)])), classes


def numeric_labels(rows: Rows, names: Sequence[str], required: Windows | None) -> Array:
    """The label columns in float32. A missing label is NaN, or an error in the `required` rows."""
    slots = [rows.slot(Column(name, "label")) for name in names]
    for row in rows.where(lambda values: np.isinf(values[:, slots]).any(1))[:1]:
        read_numbers(rows.locate(row)[0], names)  # which says what is wrong
    by_row = rows.converted(lambda values: values[:, slots].astype(np.float32))
    for name, slot in zip(names, slots, strict=True):
        refuse_or_warn(assess_column_rounding(rows.tables.sample, name, rows.sample[1][:, slot]))
    if required is not None:
        missing = rows.where(lambda values: np.isnan(values[:, slots]).any(1))
        for row in missing[required.membership()(missing)][:1]:
            name = names[int(np.isnan(by_row[row : row + 1]).argmax())]
            raise NnjaxError(
                f"{rows.cell(row, name)}, a missing label, which this loss cannot skip. "
                "Fill it in, or remove the row."
            )
    return by_row


def require_weights(rows: Rows, name: str) -> None:
    for numbers, values in rows.chunks():
        for row in numbers[~(values[:, rows.slot(Column(name, "number"))] >= 0)][:1]:
            cell = rows.cell(row, name)
            raise NnjaxError(f"{cell}, but a weight is a number, 0 or more. Correct it.")
