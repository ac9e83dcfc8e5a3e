"""Tables that give sound or picture files their labels, as a `labels.csv` beside them does."""

import collections
import dataclasses
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnjax.data.sources.file_set import FileSet
from nnjax.data.tables.reading import read_table
from nnjax.data.tables.table import Table, TableFormat
from nnjax.errors import NnjaxError

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_META_FOLDER = re.compile(r"(?i)meta(data)?|annotations?|labels?")
_LABELS = re.compile(r"(?i)label|meta|annot|truth")
_SPLIT = re.compile(r"(?<![A-Za-z])(?i:(train|test|val)(?:ing|id|idation)?)(?![a-z])")
# A folder with more tables has one for each of its files, or is not a data set's own.
_MAX_TABLES = 8

Rows = dict[int, dict[str, str]]


def with_table_fields(files: FileSet) -> FileSet:
    """Add as fields the columns of the nearby tables that list these files.

    A column replaces an inferred label, but no field of a path template.
    """
    rows, tables = Rows(), list[Path]()
    for path in _nearby_tables(files):
        if listed := _rows_by_file(path, files):
            rows, tables = listed | rows, [*tables, path]
    if not tables:
        return files
    written = files.fields.keys() - ({"label"} if files.is_label_inferred else set())
    names = dict.fromkeys(name for row in rows.values() for name in row if name not in written)
    added = {n: tuple(rows.get(i, {}).get(n, "") for i in range(len(files.paths))) for n in names}
    return dataclasses.replace(
        files,
        fields={**files.fields, **added},
        is_label_inferred=files.is_label_inferred and "label" not in added,
        table_fields=tuple(added),
        table=tables[0],
    )


def _nearby_tables(files: FileSet) -> Iterator[Path]:
    """The tables in the files' folder, and those beside it whose names suggest labels."""
    top = Path(os.path.commonpath(list(map(os.path.abspath, files.paths))))
    for folder in (top, top.parent):
        try:
            entries = sorted(entry.name for entry in os.scandir(folder))
            meta = (folder / name for name in entries if _META_FOLDER.fullmatch(name))
            described = [_tables_in(own, sorted(os.listdir(own))) for own in meta if own.is_dir()]  # noqa: PTH208
        except OSError:
            continue
        for path in _tables_in(folder, entries):
            is_named = _LABELS.search(path.stem) or _split(path.stem) or path.stem == top.name
            if folder == top or is_named:
                yield path
        yield from (path for own in described for path in own)


def _tables_in(folder: Path, names: Sequence[str]) -> list[Path]:
    """Leaves out nnjax's own predictions, and the made-up labels of a sample submission."""
    receipts = {name for name in names if name.endswith(".nnjax")}
    found = [
        folder / name
        for name in names
        if name.lower().endswith((*_SUFFIXES, "labels.txt"))
        and not (name.startswith((".", "~$")) or f".{name}.nnjax" in receipts)
        and "submission" not in name.lower()
    ]
    return found if len(found) <= _MAX_TABLES else []


def _split(name: str) -> str | None:
    return found[1].lower() if (found := _SPLIT.search(name)) else None


def _rows_by_file(path: Path, files: FileSet) -> Rows:
    """The table's other cells for each file that one of its columns names, by the file's index."""
    if not (places := _places(path, files)):
        return {}
    suffixes = {os.path.splitext(own)[1].lower() for own in places.values()}  # noqa: PTH122
    try:
        table = read_table(path, TableFormat())
        key, found = _best_column(table, places, suffixes)
        if table.has_header and _find([key], places, suffixes):  # it was a row, of words alone
            table = read_table(path, TableFormat(has_header=False))
            key, found = _best_column(table, places, suffixes)
        columns = {name: _texts(table, name) for name in table.columns if name != key}
    except NnjaxError as error:
        if _LABELS.search(path.stem):
            warnings.warn(f"{path} is passed over: {error}", stacklevel=2)
        return {}
    if not columns or 2 * len(found) < min(len(places), len(table)):
        return {}
    if not table.has_header and len(columns) == 1:
        columns = {"label": next(iter(columns.values()))}

    def row(numbers: list[int]) -> dict[str, str]:
        # Rows that disagree, as those of several objects in a picture do, give no value.
        values = {name: {texts[i] for i in numbers} for name, texts in columns.items()}
        return {n: own.pop() if len(own) == 1 else "" for n, own in values.items()}

    return {index: row(numbers) for index, numbers in found.items()}


def _places(table: Path, files: FileSet) -> dict[int, str]:
    """The paths of the files that a table may describe, from its data set's folder.

    Both `train/` and `test/` may hold a `1.jpg`, so `train.csv` says nothing of the latter. Where
    all files share a folder, `test.csv` is not read, so that its files do not train.
    """
    base = table.parent.parent if _META_FOLDER.fullmatch(table.parent.name) else table.parent
    start, wanted = len(os.path.join(base.parent, "")), _split(table.stem)  # noqa: PTH118
    places = (os.path.abspath(path)[start:] for path in files.paths)  # noqa: PTH100
    kept = {}
    for index, place in enumerate(places):
        outer, *inner = place.split("/")[:-1] or [""]
        split = next(filter(None, map(_split, inner)), None)
        if (split or _split(outer) or "train") == wanted or (not wanted and split != "test"):
            kept[index] = unicodedata.normalize("NFC", place)
    return kept


def _best_column(
    table: Table, places: dict[int, str], suffixes: set[str]
) -> tuple[str, dict[int, list[int]]]:
    """The column that names the most files. Whole names beat numbers, which may count rows."""

    def merit(name: str) -> tuple[int, bool]:
        return len(found[name]), not "".join(texts[name][:1]).isdecimal()

    texts = {name: _texts(table, name) for name in table.columns}
    found = {name: _find(own, places, suffixes) for name, own in texts.items()}
    return (best := max(found, key=merit)), found[best]


def _find(cells: Sequence[str], places: dict[int, str], suffixes: set[str]) -> dict[int, list[int]]:
    """The cells that name each file: by its name, with or without its suffix and its folder."""

    def parts(path: str) -> list[str]:
        stem, suffix = os.path.splitext(path.replace("\\", "/").removeprefix("./"))  # noqa: PTH122
        return (stem if suffix.lower() in suffixes else stem + suffix).split("/")

    by_name = collections.defaultdict(list)
    for index, place in places.items():
        own = parts(place)
        by_name[own[-1]].append((index, own))
    found = collections.defaultdict(list)
    for number, named in enumerate(map(parts, cells)):
        alike = by_name.get(named[-1], [])
        for depth in range(2, len(named) + 1):  # the folder must fit, and those above break ties
            if depth == 2 or len(alike) > 1:
                alike = [(index, own) for index, own in alike if own[-depth:] == named[-depth:]]
        if len(alike) == 1:
            found[alike[0][0]].append(number)
    return found


def _texts(table: Table, name: str) -> list[str]:
    return [unicodedata.normalize("NFC", text) for text in table.text(name).to_pylist()]
