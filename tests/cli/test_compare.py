import json
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w

from nnjax.train.scoring.selection import METRICS
from tests.support import ROOT

DENSE = {"type": "fully_connected", "units": 3}


def write_run(name, rows, *, finished=True, layers=(DENSE,), seed=0, data=(), **train):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    data, model = (
        {"train": "/gone/d.csv", "validation": 0.2, **dict(data)},
        {"layers": list(layers)},
    )
    config = {"seed": seed, "data": data, "model": model, "train": train}
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    lines = (json.dumps({"epoch": i, "step": 5 * i, **row}) for i, row in enumerate(rows, 1))
    (folder / "metrics.jsonl").write_text("".join(line + "\n" for line in lines))
    if finished:
        (folder / "model.safetensors").touch()
    return folder


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_table_has_what_differs_and_the_kept_epoch(cli):
    rows = [{"val_loss": 0.5, "val_accuracy": 0.75}, {"val_loss": 0.7, "val_accuracy": 0.5}]
    write_run("b16", rows, batch_size=16, keep_best=True)
    write_run("b8", rows, batch_size=8)
    live = write_run("live", [], finished=False, seed=1)
    (live / "metrics.jsonl").write_text('{"epoch": 1, "st')
    assert [line.split() for line in cli("compare", "runs", live).out.splitlines()] == [
        line.split()
        for line in [
            "run seed train.batch_size train.keep_best epoch val_loss val_accuracy last_epoch",
            "b8 0 8 false 2 0.7 50.00% -",
            "b16 0 16 true 1 0.5 75.00% 2",
            "live (unfinished) 1 32 false - - - -",
            "",
            "These runs were not all validated on the same examples.",
        ]
    ]


def test_the_keys_that_decide_the_split_are_known(cli):
    plain = write_run("plain", [])
    others = [{"data": {"label": "y"}}, {"data": {"header": False}}, {"loss": "mse"}]
    for i, other in enumerate([*others, {"data": {"standardize": True}}]):
        result = cli("compare", plain, write_run(str(i), [], **other), "--json").json
        assert result["same_validation"] == (other not in others)


def test_layers_are_compared_by_key_or_as_a_whole(cli):
    small, wide = write_run("a", []), write_run("b", [], layers=[DENSE | {"units": 9}])
    deep = write_run("c", [], layers=[DENSE, DENSE])
    runs = cli("compare", small, wide, "--json").json["runs"]
    assert [run["settings"] for run in runs] == [{"model.layers.0.units": n} for n in (3, 9)]
    assert cli("compare", small, deep).out.count("fully_connected units=3") == 3


@pytest.mark.parametrize("name", METRICS)
def test_the_best_run_is_listed_first(cli, name):
    for run, rows in {"none": [], "min": [{name: 0.1}], "max": [{name: 0.9}]}.items():
        write_run(run, rows)
    runs = cli("compare", "runs", "--sort", name, "--json").json["runs"]
    assert (runs[0]["run"], runs[2]["run"]) == (f"runs/{METRICS[name].mode}", "runs/none")


def test_bad_folders_and_metrics(cli):
    run = write_run("a", [{"loss": 1.0}])
    assert "lost: no such folder" in cli("compare", "lost", status=2).err
    assert "no run is here" in cli("compare", ".", status=2).err
    assert "Did you mean 'loss'" in cli("compare", run, "--sort", "los", status=2).err
    (run / "metrics.jsonl").write_text("[1]\n")
    assert "metrics.jsonl: line 1 is not" in cli("compare", run, status=2).err


def test_it_imports_neither_jax_nor_a_runs_code():
    Path("own.py").write_text("raise SystemExit('ran')")
    write_run("own", [{"loss": 1.0}], loss=f"{Path('own.py').absolute()}:loss")
    program = "import sys; sys.modules['jax'] = None; from nnjax.cli import main; main()"
    released = ROOT / "tests/fixtures/version_1", ROOT / "tests/fixtures/version_2"
    command = [sys.executable, "-c", program, "compare", "runs", *released, "--json"]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["runs"]
    assert ["loss" in run["metrics"] for run in runs] == [True] * 3
