import shlex
from pathlib import Path

import pytest

from tests.support import files_of_at_most


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.slow
def test_the_printed_command_trains_the_starter(cli):
    folder = Path("-it's new/$HOME")
    (folder / "run").mkdir(parents=True)
    (folder / "run/config.toml").write_text("mine")
    printed = cli("new", "--", folder).out
    assert sorted(path.name for path in folder.iterdir()) == ["digits.csv", "digits.toml", "run"]
    result = cli(*shlex.split(printed.partition(" nnjax ")[2]), "--json").json
    assert result["val_accuracy"] > 0.95
    assert contents(folder / "run") == {"config.toml": b"mine"}


def test_json_names_the_files_and_the_next_command(cli):
    assert cli("new", "a/b", "--json").json == {
        "config": "a/b/digits.toml",
        "data": "a/b/digits.csv",
        "next": "nnjax train a/b/digits.toml --out a/b/run",
    }


@pytest.mark.parametrize("name", ["digits.toml", "digits.csv"])
def test_a_file_in_the_way_stays_and_nothing_is_written(cli, name):
    Path(name).write_text("mine")
    assert f"{name} exists already" in cli("new", ".", status=2).err
    assert contents(".") == {name: b"mine"}


def test_nothing_is_written_through_a_dangling_link(cli):
    Path("digits.csv").symlink_to("gone.csv")
    assert "digits.csv exists already" in cli("new", ".", status=2).err
    assert [path.name for path in Path().iterdir()] == ["digits.csv"]


def test_a_file_is_no_folder(cli):
    Path("start").write_text("mine")
    assert "start: cannot write" in cli("new", "start", status=2).err
    assert contents(".") == {"start": b"mine"}


def test_a_full_disk_leaves_no_part_to_block_a_second_try(cli):
    with files_of_at_most(10_000):
        assert "digits.csv: cannot write" in cli("new", "start", status=2).err
    assert contents("start") == {}
    cli("new", "start")
