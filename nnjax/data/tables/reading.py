"""Reading one table, of whichever kind its file's name says."""

from pathlib import Path

from nnjax.data.tables.delimited import read_delimited
from nnjax.data.tables.parquet import read_parquet
from nnjax.data.tables.table import Table, TableFormat
from nnjax.data.tables.workbook import read_workbook
from nnjax.errors import NnjaxError


def read_table(path: Path, format: TableFormat) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        return read_workbook(path, format)
    if format.sheet:
        raise NnjaxError("sheet names a part of an .xlsx workbook, and this is none. Remove it.")
    try:
        return read_parquet(path) if suffix == ".parquet" else read_delimited(path, format)
    except OSError as error:
        raise NnjaxError(f"cannot read it ({error.strerror}). Check the file.") from None
