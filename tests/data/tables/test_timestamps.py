import datetime

import numpy as np
import pyarrow as pa
import pytest

from nnjax.data.sources.registry import open_source
from nnjax.data.sources.source import Selection
from nnjax.data.tables.table import Table
from nnjax.data.tables.timestamps import time_stamps
from nnjax.nn.task import Task

ROWS = np.arange(40)
NOISE = np.random.default_rng(0).normal(size=40)
MILLIS = 5000 + 20 * ROWS + ROWS % 3
DAYS = [datetime.datetime(2024, 3, 1) + datetime.timedelta(hours=int(i)) for i in ROWS]


def is_stamp(name, cells):
    columns = {name: pa.array(cells), "x": pa.array(NOISE)}
    return name in time_stamps(Table(columns, str, has_header=not name.isdigit()), [name])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("when", DAYS),
        ("when", [day.isoformat() + "Z" for day in DAYS]),
        ("when", [f"{day:%H:%M:%S.%f}" for day in DAYS]),
        ("when", [day.ctime() for day in DAYS]),
        ("when", 45352.5 + ROWS),
        ("logged", 1_700_000_000_000 + 10 * ROWS**2),
        ("timestamp", ROWS[::-1]),
        ("Time (s)", ROWS / 100),
        ("Zeit", [f"{i},5" for i in ROWS]),
        ("seconds_elapsed", ROWS**2 / 100),
        ("t_ms", MILLIS),
        ("time", ["ms", *(f"{x:,}".replace(",", "\u202f") for x in MILLIS[1:])]),
        ("sampleNo", 7 + ROWS),
        ("id", ROWS % 20),
        ("1", MILLIS),
        ("imu_timestamp", MILLIS),
        ("PassengerId", 1 + ROWS),
    ],
)
def test_time_stamps_are_recognised(name, cells):
    assert is_stamp(name, cells)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("time", 9 + NOISE),
        ("T", 20 + NOISE.cumsum()),
        ("reaction_time", np.sort(NOISE)),
        ("hour", ROWS % 24),
        ("year", 1980 + ROWS),
        ("position", ROWS / 10),
        ("revenue", 2e9 + 1e8 * NOISE),
        ("1", np.sort(NOISE)),
        ("1", np.zeros(40)),
        ("1", ROWS % 24),
        ("age", ROWS),
        ("T", 80 - 60 * 0.9**ROWS),
        ("latency_micros", 900 + 50 * NOISE),
        ("has_timestamp", ROWS % 2),
        ("hertz", 1e9 + 2e7 * ROWS),
    ],
)
def test_features_are_not(name, cells):
    assert not is_stamp(name, cells)


def test_a_stamp_is_left_out_only_from_a_new_run_that_did_not_ask_for_it(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("time,x,y\n" + "".join(f"{20 * i},{i % 7},{i % 2}\n" for i in ROWS))

    def columns(task=None, **more):
        selection = Selection(label=("y",), divide=lambda *_: None, **more)
        return open_source(path, selection, task).task.columns

    with pytest.warns(UserWarning, match=r"'time' holds time stamps.*drop = \[\"time\"\]"):
        assert columns() == ("x",)
    assert columns(drop=("time",)) == ("x",)
    assert columns(drop=("x",)) == ("time",)
    kept = (
        columns(inputs=("time", "x")),
        columns(is_resumed=True),
        columns(Task(columns=("time", "x"))),
    )
    assert set(kept) == {("time", "x")}
