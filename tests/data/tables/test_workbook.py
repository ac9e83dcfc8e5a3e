import datetime
import zipfile

import openpyxl
import pytest

from nnjax import NnjaxError
from nnjax.data.tables.reading import read_table
from nnjax.data.tables.table import TableFormat
from nnjax.data.tables.timestamps import time_stamps

PETS = [["size", "kind"], [1.5, "cat"], [3000, "dog"]]


@pytest.fixture
def saved(tmp_path):
    def saved(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return saved


def cells(table):
    return {name: table.text(name).to_pylist() for name in table.columns}


def test_a_sheet_as_people_lay_it_out(saved):
    day, hour = datetime.datetime(2024, 3, 1, 9, 30), datetime.timedelta(hours=1)
    rows = [
        [],
        [None, "Pets, by kind"],
        [None, "day", "wait", "tame", "size\n(cm)", "kind"],
        [None, day, hour, True, 0.25, "007"],
        [],
        [None, day.date(), 2 * hour, False, 12, 'a, "b"'],
    ]
    table = read_table(saved(Notes=[["About this file"]], Data=rows), TableFormat())
    assert list(time_stamps(table, list(table.columns))) == ["day"]
    assert list(cells(table).items())[1:] == [
        ("wait", ["3600", "7200"]),
        ("tame", ["True", "False"]),
        ("size (cm)", ["0.25", "12"]),
        ("kind", ["007", 'a, "b"']),
    ]
    assert table.place(1, "kind") == "sheet 'Data', row 6, column 'kind'"


def test_a_sheet_without_a_header(saved):
    table = read_table(saved(Data=PETS[1:]), TableFormat(("1",)))
    assert cells(table) == {"0": ["1.5", "3000"], "1": ["cat", "dog"]}


def test_of_several_sheets_only_an_obvious_one_is_taken(saved):
    path = saved(Sums=[["a", "b"], [1, 2], [3, 4]], train=PETS, test=PETS[:2])
    assert list(read_table(path, TableFormat(("b",))).columns) == ["a", "b"]
    with pytest.raises(NnjaxError, match="the sheets 'train', 'test' each hold a table"):
        read_table(path, TableFormat(("kind",)))
    assert len(read_table(path, TableFormat(("kind",), sheet="test"))) == 1
    with pytest.raises(NnjaxError, match=r"unknown sheet 'tset'. Did you mean 'test'"):
        read_table(path, TableFormat(sheet="tset"))


def test_a_workbook_that_is_damaged_empty_or_would_explode_is_refused(saved):
    def refuses(path, message):
        with pytest.raises(NnjaxError, match=message):
            read_table(path, TableFormat())

    def edited(path, member, old, new):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        assert old in members[member]
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content.replace(old, new) if name == member else content)
        return path

    refuses(saved(Data=[]), "is empty")
    path = saved(Data=PETS)
    path.write_bytes(path.read_bytes()[:-100])
    refuses(path, "damaged")
    sheet = "xl/worksheets/sheet1.xml"
    refuses(edited(saved(Data=PETS), sheet, b"</sheetData>", b"<c"), "damaged")
    refuses(edited(saved(Data=PETS), sheet, b'r="B3"', b'r="XFD1048576"'), "would unpack")
    shared = b'<row r="4">' + b'<c t="s"><v>0</v></c>' * 300 + b"</row></sheetData>"
    path = edited(saved(Data=PETS), sheet, b"</sheetData>", shared)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/SharedStrings.xml", f"<sst><si><t>{'x' * 2**22}</t></si></sst>")
    refuses(path, "would unpack")
