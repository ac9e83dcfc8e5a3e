import json
from pathlib import Path

import jax.extend
import numpy as np
import pytest

import nnjax
from nnjax.config import run_folder, sweep
from tests.interop.nntrainer.support import write_ini
from tests.support import assert_identical, blobs


@pytest.fixture
def train(cli, project):
    config = project / "c.toml"
    config.write_text(config.read_text("utf-8").replace("every = 5", "every = 500"), "utf-8")

    def run(*sweeps, flags=(), status=0, out="runs"):
        sweeps = (f"--sweep={one}" for one in sweeps)
        return cli("train", config, "--out", out, "--json", *sweeps, *flags, status=status)

    return run


def files(folder="runs"):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.mark.slow
def test_a_grid_trains_each_run_as_set_would_on_one_split(train, cli, compiles):
    alone = train(flags=["--set=optimizer.learning_rate=0.01"], out="alone").json
    compiles.clear()
    programs = len(jax.extend.backend.get_backend().live_executables())
    result = train("seed=[2, 1]", "optimizer.learning_rate=[0.1, 1e-2]").json
    assert not compiles
    assert len(jax.extend.backend.get_backend().live_executables()) <= programs
    assert [run["settings"] for run in result["runs"]] == [
        {"seed": seed, "optimizer.learning_rate": rate} for seed in (2, 1) for rate in (0.1, 0.01)
    ]
    models = [nnjax.load(run["run"]) for run in result["runs"]]
    assert {model.task.holdout for model in models} == {nnjax.load("alone").task.holdout}
    assert len({run["metrics"]["loss"] for run in result["runs"]}) == 4
    assert result["runs"][3]["run"] == "runs/optimizer.learning_rate=0.01,seed=1"
    assert result["runs"][3]["metrics"].items() <= alone.items()
    assert_identical(models[3], nnjax.load("alone"))
    assert result["same_validation"]
    assert cli("compare", *(run["run"] for run in result["runs"]), "--json").json == result
    cli("train", Path(result["runs"][0]["run"], "config.toml"), "--out", "again")
    assert_identical(nnjax.load("again"), models[0])


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_leaves_finished_runs_alone(train, monkeypatch):
    whole, write = train("seed=[2, 3]", out="whole").json, run_folder._RunWriter.__call__
    often = "--set=train.checkpoint_every=12"

    def interrupt(writer, progress):
        write(writer, progress)
        if writer._config.seed == 2 and len(progress.history) == 4:
            raise OSError("the power went")

    with monkeypatch.context() as patch:
        patch.setattr(run_folder._RunWriter, "__call__", interrupt)
        train("seed=[1, 2]", flags=[often], status=2)
    before, first = files(), files("runs/seed=1")
    assert "Pass --resume" in train("seed=[3, 2]", status=2).err
    changed = train("seed=[3, 1]", flags=["--resume", "--set=train.batch_size=4"], status=2)
    assert "train.batch_size was 8" in changed.err
    assert files() == before
    resumed = train("seed=[1, 2, 3]", flags=["--resume", often])
    assert "resuming from step" in resumed.err and files("runs/seed=1") == first
    for one, other in zip(resumed.json["runs"][1:], whole["runs"], strict=True):
        assert one["metrics"] == other["metrics"]
        assert_identical(nnjax.load(one["run"]), nnjax.load(other["run"]))
    longer = train("seed=[1]", flags=["--resume", "--set=train.epochs=5"]).json
    assert longer["runs"][0]["metrics"]["epoch"] == 5


@pytest.mark.slow
def test_a_run_that_diverges_does_not_stop_the_others(train):
    swept = train("optimizer.learning_rate=[1e30, 0.1]", flags=["--set=train.epochs=30"])
    assert [run["finished"] for run in swept.json["runs"]] == [False, True]
    assert "warning: run optimizer.learning_rate=1e+30" in swept.err


@pytest.mark.slow
def test_the_table_has_the_metrics_that_train_prints_for_a_compressed_model(train):
    flags = ["--set=train.keep_best=true", "--set=train.monitor=val_accuracy"]
    (run,) = train("prune.sparsity=[0.5]", flags=flags).json["runs"]
    alone = train(flags=[*flags, "--set=prune.sparsity=0.5"], out="alone").json
    assert run["metrics"] | {"model": "alone/model.safetensors"} == alone
    assert "stored_val_loss" in alone
    rows = map(json.loads, Path("alone/metrics.jsonl").read_text().splitlines())
    assert sum("stored_val_loss" in row for row in rows) == 1


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["train.epochs=[1, -1]"], "train.epochs is -1"),
        (["optimizer.type=[adam,sdg]"], "Did you mean 'sgd'"),
        (["model.layers.1.rate=[0.1, 1.5]"], "run model.layers.1.rate=1.5: "),
        (["data.label=[kind, knid]"], "Did you mean 'kind'"),
        pytest.param(['train.trainable=["all", "lats 1"]'], "lats", marks=pytest.mark.slow),
    ],
)
def test_a_bad_value_is_refused_before_anything_trains(train, monkeypatch, sweeps, message):
    monkeypatch.delattr(sweep, "train_into")
    assert message in train(*sweeps, status=2).err
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_runs_of_an_ini_do_not_share_its_save_path(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = blobs()
    np.hstack([x, np.eye(3, dtype=np.float32)[y]]).tofile(tmp_path / "train.dat")
    ini = write_ini(
        tmp_path,
        "[model]|loss = mse|batch_size = 8|save_path = m.bin|[optimizer]|type = sgd|"
        "[train_set]|type = file|path = train.dat|[in]|type = input|input_shape = 4|"
        "[head]|type = fully_connected|unit = 3",
    )
    flags = "--sweep", "optimizer.learning_rate=[1e-3, 0.1]", "--json"
    slow, fast = cli("train", ini, "--out", tmp_path / "runs", *flags).json["runs"]
    assert fast["settings"] == {"model.ini.optimizer.learning_rate": "0.1"}
    assert fast["metrics"]["loss"] < slow["metrics"]["loss"]
    assert not (tmp_path / "m.bin").exists()
