"""Reading a sheet of an .xlsx workbook as a `Table`."""

import collections
import csv
import dataclasses
import datetime
import io
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnjax.data.tables.delimited import parse_delimited
from nnjax.data.tables.header import HEADER_WITHIN_LINES
from nnjax.data.tables.table import Table, TableFormat, normalize_name
from nnjax.errors import NnjaxError, listing, located, require_choice
from nnjax.limits import require_plausible_unpacking

_CELL_BYTES = 32  # calamine stores every cell between the first and the last, even an empty one
_CELL = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]*)(\d+)""")
_SHARED_TEXT = re.compile(rb"<(?:\w+:)?si[\s>/]")
_SHARED_CELL = re.compile(rb"""\st\s*=\s*["']s["'][^>]*>\s*<[\w:]+>(\d{1,18})""")

Cells = list[list[Any]]


def read_workbook(path: Path, format: TableFormat) -> Table:
    """Read the sheet that `format` names, or else the only one that holds such a table."""
    sheets = _sheets(path, format.sheet)
    name = _choose_sheet(sheets, format.names)
    text = io.StringIO()
    # As text, it gets the same search for the header. Each row keeps its number as a line.
    rows = (list(map(_as_text, row)) for row in sheets[name])
    csv.writer(text, lineterminator="\n").writerows(rows)
    with located(f"sheet {name!r}"):
        table = parse_delimited(text.getvalue(), format, ",")

    def where(row: int) -> str:
        return f"sheet {name!r}, {table.where(row).replace('line', 'row')}"

    return dataclasses.replace(table, where=where)


def _sheets(path: Path, wanted: str | None) -> dict[str, Cells]:
    """The cells of the wanted sheet, or of each visible one, without empty columns at the left."""
    import python_calamine as calamine

    try:
        _require_plausible_size(path)
        with calamine.CalamineWorkbook.from_path(path) as book:
            if wanted:
                require_choice("sheet", wanted, book.sheet_names)
            visible = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
                and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            ]
            names = [wanted] if wanted else visible
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            return {
                sheet.name: [[]] * sheet.start[0] + sheet.to_python()
                for sheet in sheets
                if sheet.start
            }
    except NnjaxError:
        raise
    except (
        calamine.CalamineError,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise NnjaxError(
            f"damaged, protected by a password, or not an .xlsx workbook ({error}). Save it again."
        ) from None


def _require_plausible_size(path: Path) -> None:
    """Refuse a small file that would fill memory: as XML, as a vast range, or as repeated text."""
    advice = "Clear any cells far from the table, or save the sheet as .csv."
    with zipfile.ZipFile(path) as archive:
        require_plausible_unpacking(path, sum(own.file_size for own in archive.filelist), advice)
        area, text_bytes, uses = 0, dict[int, int](), collections.Counter[int]()
        for member in archive.filelist:
            content = archive.read(member)
            if member.filename.lower().endswith("sharedstrings.xml"):
                text_bytes = dict(enumerate(map(len, _SHARED_TEXT.split(content)[1:])))
            elif b"sheetData" in content:
                area += _area(content)
                uses.update(int(found[1]) for found in _SHARED_CELL.finditer(content))
    repeated = sum(text_bytes.get(index, 0) * count for index, count in uses.items())
    require_plausible_unpacking(path, _CELL_BYTES * area + repeated, advice)


def _area(sheet: bytes) -> int:
    """The number of cells from A1 to the last row and column of a sheet's XML."""
    rows, last = 0, b""
    for found in _CELL.finditer(sheet):
        rows = max(rows, int(found[2][:18]))
        if (len(found[1]), found[1].upper()) > (len(last), last):
            last = found[1][:9].upper()
    return rows * sum((letter - 64) * 26**place for place, letter in enumerate(last[::-1]))


def _choose_sheet(sheets: Mapping[str, Cells], known_names: Sequence[str]) -> str:
    """The only sheet with the most known names or, if none has any, with a table of numbers."""
    known = set(map(normalize_name, known_names))

    def likelihood(rows: Cells) -> tuple[int, bool]:
        top = [row for row in rows[:HEADER_WITHIN_LINES] if sum(cell != "" for cell in row) > 1]
        texts = [{normalize_name(x) for x in row if isinstance(x, str)} for row in top]
        numeric = [row for row in top if any(isinstance(x, int | float) for x in row)]
        matches = max((len(known & own) for own in texts), default=0)
        return matches, bool(matches or numeric)

    if not sheets:
        raise NnjaxError("the sheet is empty. Give at least one row of data.")
    scores = {name: likelihood(rows) for name, rows in sheets.items()}
    best, *others = (name for name in sheets if scores[name] == max(scores.values()))
    if others:
        raise NnjaxError(
            f"the sheets {listing(map(repr, [best, *others]))} each hold a table. Choose one, as "
            f'in sheet = "{best}" under [data], or with --sheet.'
        )
    return best


def _as_text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):  # a workbook has no other kind of number
        return repr(cell).removesuffix(".0")
    return str(cell).replace("\r", " ").replace("\n", " ")
