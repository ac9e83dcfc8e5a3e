"""A table beside sound or pictures gives them fields."""

from pathlib import Path

import pytest

from nnjax.data.sources.registry import find_files


def labels(folder, tables, field="label"):
    for name in ("train/1.jpg", "train/2.jpg", "train/3.jpg", "test/1.jpg", "test/2.jpg"):
        tables = {name: "", **tables}
    for name, text in tables.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(text.replace(" ", "\n"))
    files = find_files(Path("set", folder))
    return files.fields[field] if files.table else None


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "id,label 3,owl 1,cat 2,dog"),
        ("labels.csv", "3.jpg,owl 1.jpg,cat 2.jpg,dog"),
        ("trainLabels.tsv", "label\tpath owl\t/x/train/3.jpg cat\ttrain\\1.JPG dog\t./2.jpg"),
        ("train/any.csv", "row,name,label 1,3.jpg,owl 2,1.jpg,cat 3,2.jpg,dog"),
        ("meta/all.csv", "name,label 1.jpg,cat 2.jpg,dog 3.jpg,owl 4.jpg,emu"),
    ],
)
def test_a_table_labels_the_files_that_it_names_and_not_their_namesakes(name, text):
    assert labels("train", {name: text}) == ("cat", "dog", "owl")
    assert labels("test", {}) is None


def test_a_file_that_is_unlisted_or_disputed_has_no_label():
    assert labels("train", {"labels.csv": "id,label 1,a 2,a 2,b"}) == ("a", "", "")


@pytest.mark.parametrize("name", ["test_submission.csv", "prices.csv", "train.csv"])
def test_other_tables_are_passed_over(name):
    assert labels("test", {name: "id,label 1,a 2,b"}) is None


def test_a_template_wins_over_a_table():
    table = {"train.csv": "id,label,who 1,a,x 2,b,y 3,c,z"}
    assert labels("train/{label}.jpg", table) == ("1", "2", "3")
    assert labels("train/{label}.jpg", table, "who") == ("x", "y", "z")
