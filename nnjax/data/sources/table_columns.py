"""Opening tables, and deciding which of their columns are a model's inputs."""

import collections
import dataclasses
import os
import warnings
from collections.abc import Collection
from pathlib import Path

from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.source import Selection
from nnjax.data.tables.reading import read_table
from nnjax.data.tables.table import TableFormat, config_line, normalize_name
from nnjax.data.tables.table_set import TableSet
from nnjax.data.tables.timestamps import time_stamps
from nnjax.errors import NnjaxError, listing, located, unknown
from nnjax.nn.task import Task


def open_tables(files: FileSet, selection: Selection, known: Task) -> TableSet:
    """Read the first file, as the model whose task is `known` expects it."""
    label = selection.label or (known.label if known.columns else ())
    had_header = known.header != "absent" if known.columns or selection.is_resumed else None
    names = (*(selection.inputs or known.columns), *label, *selection.drop)
    format = TableFormat(names, selection.header, had_header, selection.sheet)
    fields, inferred = dict(files.fields), ["file", "label"][: 1 + files.is_label_inferred]
    if label == ("label",) and "label" not in fields:
        # One file of a set that was named after its classes
        stems = (files.paths[0].stem, files.paths[0].absolute().parent.name)
        if len(files.paths) == 1 and (named := [own for own in stems if own in known.classes]):
            fields["label"], inferred = (named[0],), ["file", "label"]
    tables = TableSet.open(files.paths, fields, inferred, format)
    for name in filter(None, (*selection.label, selection.group, selection.weights)):
        beside = filter(os.path.isfile, (files.paths[0].parent / name, Path(name)))
        if (
            len(tables) == 1
            and "." in name
            and not tables.has(name)
            and (path := next(beside, None))
        ):
            tables = _with_column_from(path, name, tables)
    first = tables.first
    is_bare = not (first.has_header or selection.inputs or selection.label or selection.is_scored)
    if is_bare and known.header == "absent" and len(first.columns) == len(known.columns):
        return tables.with_names(known.columns)  # new data, which lacks the label's column
    return tables


def _with_column_from(path: Path, name: str, tables: TableSet) -> TableSet:
    """Add the only column of another file, as data sets such as UCI HAR keep their labels."""
    first = tables.first
    with located(path):
        other = read_table(path, TableFormat(has_header=False))
        cells, *rest = other.columns.values()
        has_header = first.has_header and len(cells) == len(first) + 1
        if rest or len(cells) - has_header != len(first):
            raise NnjaxError(
                f"it has {len(cells):,} rows of {len(other.columns)} cells. Give one cell for each "
                f"of the table's {len(first):,} rows."
            )
    columns = first.columns | {name: cells[int(has_header) :]}
    return dataclasses.replace(tables, first=dataclasses.replace(first, columns=columns))


def input_columns(
    tables: TableSet,
    selection: Selection,
    known: Task,
    others: Collection[str],
    may_read_label: bool,
) -> tuple[str, ...]:
    """The columns that the config or the model names, or else those that have no other use.

    Args:
        others: The columns of the weights and the group.
        may_read_label: Whether the label is an input too, as its past is for a forecast.
    """
    label = set(map(tables.find, selection.label))
    excluded = set(map(tables.find, selection.drop)) | (set() if may_read_label else label)
    named = selection.inputs or known.columns
    if sorted(map(normalize_name, named)) == sorted(map(normalize_name, known.columns)):
        named = known.columns  # the model's own columns, listed in another order
    columns = tuple(map(tables.find, named))
    if not named:
        columns = tuple(n for n in tables.own_columns if n not in excluded and n not in others)
        if selection.divide and not selection.is_resumed:
            asked = {*label, *map(tables.find, selection.categories)}
            candidates = tables.reading(columns, tables.own_columns)
            columns = _without_time_stamps(candidates, asked, selection.drop)
    if len(set(columns)) < len(set(named)):  # `x` cannot also stand for `X`
        absent = next(name for name in named if name not in columns)
        raise unknown("column", absent, tables.own_columns)
    if selection.weights:
        excluded.add(tables.find(selection.weights))
    if both := excluded.intersection(columns):
        raise NnjaxError(
            f"{listing(sorted(both))} is an input, and also the label, the weights or dropped. "
            "Keep it in one place."
        )
    if not columns:
        raise NnjaxError(
            f"no column is left as an input. The file has: {listing(tables.own_columns)}."
        )
    if known.columns and len(columns) != len(known.columns):
        raise NnjaxError(
            f"{len(columns)} input columns are named, but the model takes "
            f"{len(known.columns)}: {listing(known.columns)}. Name one for each, in that order."
        )
    return columns


def _without_time_stamps(
    tables: TableSet, asked: Collection[str], dropped: Collection[str]
) -> tuple[str, ...]:
    """Leave out, with a warning, what half of the sampled files show to be a time stamp."""
    judged = [name for name in tables.names if name not in asked]
    findings = [time_stamps(table, judged) for table in tables.samples]
    votes = collections.Counter(name for own in findings for name in own)
    stamps = {
        name: finding
        for own in findings
        for name, finding in own.items()
        if 2 * votes[name] >= len(findings)
    }
    kept = tuple(name for name in tables.names if name not in stamps)
    if not kept:  # then the model is a function of time
        return tables.names
    if stamps:
        each = "; ".join(f"column {name!r} holds {finding}" for name, finding in stamps.items())
        it = "it" if len(stamps) == 1 else "them"
        warnings.warn(
            f"{each}, so the model does not get {it}. To silence this, set "
            f"{config_line('drop', [*dropped, *stamps])}. To keep such a column of numbers, list "
            "all the inputs in columns there.",
            stacklevel=2,
        )
    return kept
