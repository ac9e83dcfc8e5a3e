"""What training fits to a table goes with the model, to every command and to the device."""

import csv
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nnjax
from tests.interop.tflite.exporter.test_header import COMPILERS, compiler_runs
from tests.support import assert_close, assert_identical, normal
from tests.targets.runners import require_runtime

CONFIG = """
[data]
train = "t.csv"
label = "kind"
validation = 0.25
shuffle = false
standardize = true
[model]
layers = [{ type = "fully_connected", units = 2 }]
[optimizer]
learning_rate = 0.1
[train]
loss = "cross_entropy"
precision = "float16"
epochs = 2
batch_size = 8
"""
COATS = ["*/ ??/", "long", "rasé"]
MASS = np.float32(1e6 + 1e5 * normal(32)).round()
NEW = "coat,extra,MASS\nrasé,x,900000\ncurly,y,\n"

FIRMWARE = r"""
#include <stdio.h>
#include <string.h>
#include "pets.h"
int main(void) {
  for (int i = 0; i < PETS_FEATURE_COUNT; i++) {
    const char *category = pets_feature_categories[i];
    const int32_t column = pets_feature_columns[i];
    const float x = category ? (float)!strcmp(category, "rasé") : pets_column_fills[column];
    printf("%s %.1f\n", pets_column_names[column], (double)x);
  }
  return 0;
}
"""


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    """The first mass is missing, and the last rows, which are held out, are far heavier."""
    monkeypatch.chdir(tmp_path)
    masses = ["NA", *MASS[1:24], *(MASS[24:] + 1e6)]
    rows = (f"{mass},{COATS[i % 3]},{'007' if i % 3 else '=A1'}" for i, mass in enumerate(masses))
    Path("t.csv").write_text("\n".join(["mass,coat,kind", *rows]), "utf-8")
    Path("new.csv").write_text(NEW, "utf-8")
    Path("c.toml").write_text(CONFIG)

    def train(*changes, out="run", flags=(), status=0):
        settings = (f"--set={change}" for change in changes)
        return cli("train", "c.toml", "--out", out, "--json", *flags, *settings, status=status)

    return train


@pytest.mark.slow
def test_predictions_stay_beside_their_rows_after_empty_ones(train, cli):
    train()
    first, second = '9e5,long,"two\n\nlines"', "1e6,long,"
    Path("dense.csv").write_text(f"mass,coat,note\n{first}\n{second}\n")
    Path("gaps.csv").write_text(f"mass,coat,note\n\n{first}\n,,\n \n{second}\n\n")
    cli("predict", "run", "dense.csv", "--out=dense_p.csv")
    assert not cli("predict", "run", "gaps.csv", "--out=gaps_p.csv").err
    header, a, b = Path("dense_p.csv").read_text().splitlines()
    assert Path("gaps_p.csv").read_text().splitlines() == [header, "", a, ",,", "", b]


@pytest.mark.slow
def test_predict_and_eval_apply_what_the_training_part_gave(train, cli):
    trained = train()
    assert "missing values: 1 in 'mass'" in trained.err and trained.json["missing"] == 1
    model, median = nnjax.load("run"), np.median(MASS[1:24])
    filled = np.float64([median, *MASS[1:24]])
    assert_close(model.state["standardize"]["mean"] / filled.mean(), np.array([1, 0, 0, 0]))
    assert model.state["standardize"]["scale"][1:].tolist() == [1, 1, 1]

    done = cli("predict", "run/model.safetensors", "new.csv", "--out", "p.npy", "--json")
    assert (done.json["missing"], done.json["unseen"], "'curly'" in done.err) == (1, 1, True)
    assert_identical(np.load("p.npy"), model(np.float32([[9e5, 0, 0, 1], [median, 0, 0, 0]])))

    for rest, warns in [("\n,,\n", False), (",,\nlong,z,1e6\n", True)]:
        Path("new.csv").write_text(NEW + rest, "utf-8")
        assert ("line 4 is empty" in cli("predict", "run", "new.csv", "--out=p.npy").err) == warns

    Path("e.csv").write_text("mass,coat,kind\n1e6,long,7\n1e6,long,\n")
    scores = cli("eval", "run", "e.csv", "--json").json
    expected = nnjax.evaluate(model, (np.float32([[1e6, 0, 1, 0]]), [0])) | {"unlabelled": 1}
    assert scores.items() >= expected.items()
    assert cli("inspect", "run", "--json").json["columns"] == [
        {"name": "mass", "fill": median},
        {"name": "coat", "categories": COATS},
    ]

    cli("predict", "run", "t.csv", "--out", "p.csv")
    with Path("p.csv").open(encoding="utf-8") as file:
        assert {row["prediction"] for row in csv.DictReader(file)} <= {"'007", "'=A1"}


def test_a_resumed_or_loaded_model_keeps_it(train):
    train("train.epochs=1")
    train(flags=["--resume"])
    train(out="whole")
    assert_identical(nnjax.load("run"), nnjax.load("whole"))

    Path("c.toml").write_text(CONFIG.replace("layers = [", 'load = "run" #'))
    Path("t.csv").write_text("kind,coat,mass\n" + "007,long,5e5\n=A1,curly,\n" * 8)
    assert "such as 'curly'" in train(out="tuned").err
    assert nnjax.load("tuned").task == nnjax.load("run").task


@pytest.mark.slow
def test_the_device_gets_it(train, cli):
    require_runtime("tflm")
    train()
    int8 = ("--format", "int8", "--target", "tflm")
    assert cli("export", "run", "m.tflite", *int8, "--verify", "--json").json["mismatches"] == 0
    assert nnjax.load("m.tflite").task == nnjax.load("run").task
    assert cli("eval", "m.tflite", "t.csv", "--json").json["missing"] == 1

    cli("export", "run", "pets.h", *int8, "--calibration", "new.csv")
    Path("main.c").write_text(FIRMWARE, "utf-8")
    for compiler in COMPILERS:
        compiler_runs(compiler, "main.c", "-o", "main")
        printed = subprocess.run(["./main"], check=True, capture_output=True, text=True).stdout
        assert printed == f"mass {np.median(MASS[1:24]):.1f}\ncoat 0.0\ncoat 0.0\ncoat 1.0\n"


def test_a_row_without_a_label_stays_in_its_window(train, cli):
    Path("t.csv").write_text(Path("t.csv").read_text("utf-8").replace("007", "", 1), "utf-8")
    assert "1 of 32 rows have no label" in train("data.window=5").err
    scores = cli("eval", "run", "t.csv", "--json").json
    assert (scores["count"], scores["unlabelled"]) == (31, 1)
    assert cli("predict", "run", "new.csv", "--out", "p.npy", "--json").json["rows"] == 2


def test_values_beyond_float16_are_named(train):
    refusal = train("data.standardize=false", status=2).err
    assert "column 'mass'" in refusal and "standardize = true" in refusal
    regression = "data.label=mass", "data.drop=kind", "train.loss=mse", "model.layers.0.units=1"
    refusal = train(*regression, "data.standardize=false", status=2).err
    assert "the label 'mass' reaches" in refusal and "bfloat16" in refusal


def test_labels_that_new_layers_would_not_reach_are_pointed_out(train, cli):
    numbers = "inspect", "c.toml", "--set=train.loss=mse", "--set=train.precision=float32"
    numbers += ("--set=model.layers=[{type='fully_connected', units=1}]",)
    Path("t.csv").write_text("a,kind\n" + "1,250000\n2,410000\n" * 8)
    assert "never reach" not in cli(*numbers).err
    numbers += ("--set=data.standardize=false",)
    assert "the label 'kind' is usually about 3.3e+05" in cli(*numbers).err
    Path("t.csv").write_text("a,kind\n" + "1,2.5\n2,4.1\n" * 8)
    assert "never reach" not in cli(*numbers).err


def test_sorted_rows_that_are_not_shuffled_are_pointed_out(train, cli):
    Path("t.csv").write_text("a,kind\n" + "1,cat\n" * 8 + "2,dog\n" * 8)
    assert "sorted by class" in cli("inspect", "c.toml").err
    assert "sorted by class" not in cli("inspect", "c.toml", "--set=data.shuffle=true").err
