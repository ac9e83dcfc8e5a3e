"""Opening a data file by its suffix."""

from pathlib import Path

from nnjax.data.array_files import is_idx
from nnjax.data.array_source import ArraySource
from nnjax.data.dataset import require_finite_inputs
from nnjax.data.record_source import Record, RecordSource
from nnjax.data.source import Selection, Source
from nnjax.data.table_source import TableSource
from nnjax.errors import NnjaxError, listing, located, require_file
from nnjax.nn.model import Task

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def holds_one_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy" or is_idx(path)


def holds_records(path: Path) -> bool:
    return path.suffix.lower() == ".dat"


def open_source(
    path: Path, selection: Selection, remembered: Task | None = None, record: Record | None = None
) -> Source:
    """`remembered` is the task of the trained model that will take the data, if there is one.

    A .dat can only be read with the `record` of that model.
    """
    with located(path):
        if path.is_dir():
            raise NnjaxError("this is a folder. Join its parts into one file, and name that.")
        require_file(path, "Check the path; one in a config starts from the config's folder.")
        if selection.categories and not is_table(path):
            raise NnjaxError("categories names columns, but this file is no table. Remove it.")
        source: Source
        if record and holds_records(path):
            source = RecordSource(path, selection, remembered, record)
        elif is_table(path):
            source = TableSource(path, selection, remembered)
        elif holds_one_array(path) or path.suffix.lower() == ".npz":
            source = ArraySource(path, selection, remembered)
        else:
            raise NnjaxError(
                f"cannot read data from {path.suffix or 'such'} files. "
                f"Save it as {listing(_TABLE_SUFFIXES)}, .npz, .npy, .dat or IDX (-ubyte)."
            )
        require_finite_inputs(source.inputs, source.mask)
        return source
