import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from tests.support import ROOT, assert_identical, blobs
from tests.train.loop.test_tensorboard import scalars

RUN = Path("runs/première fois [1]")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_config_equals_the_python_call(cli, project):
    result = cli("train", project / "c.toml", "--out", RUN, "--json").json
    network = nn.Sequential(
        nn.Standardize(),
        nn.FullyConnected(8, activation="relu", name="hidden"),
        nn.Dropout(0.1),
        nn.FullyConnected(3, name="head"),
    )
    model = nnjax.Model.create(network, blobs()[0], seed=1)
    run = nnjax.fit(
        model,
        blobs(),
        loss="cross_entropy",
        optimizer=optax.adam(0.05),
        precision="float16",
        epochs=4,
        batch_size=8,
        validation=0.25,
        seed=1,
    )
    saved = nnjax.load(RUN)
    assert_identical((saved.params, saved.state), (run.model.params, run.model.state))
    assert metrics(RUN) == list(run.history)
    assert result == run.history[-1] | {"model": str(RUN / "model.safetensors")}
    assert sorted(path.name for path in RUN.iterdir()) == [
        "checkpoints",
        "config.toml",
        "metrics.jsonl",
        "model.safetensors",
    ]
    cli("train", RUN / "config.toml", "--out", "again")
    assert_identical(nnjax.load("again"), saved)


@pytest.mark.slow
def test_a_run_resumes_in_a_new_process_to_the_same_bytes(cli, project):
    cli("train", project / "c.toml", "--out", "whole")
    cli("train", project / "c.toml", "--out", RUN, "--set", "train.epochs=2", "--resume")
    shutil.rmtree(RUN / "checkpoints" / "8")  # as if killed after the epoch's line was written
    moved = project.rename("moved")
    command = [
        sys.executable,
        "-m",
        "nnjax",
        "train",
        moved / "c.toml",
        "--out",
        RUN,
        "--resume",
        "--json",
    ]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert json.loads(done.stdout)["epoch"] == 4
    first, *epochs = done.stderr.splitlines()
    assert first.startswith("resuming from step 5 ")
    assert [line.split()[1] for line in epochs] == ["2/4", "3/4", "4/4"]
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (RUN / name).read_bytes() == Path("whole", name).read_bytes()


def test_a_run_folder_is_never_overwritten_unasked(cli, project):
    train = ("train", project / "c.toml", "--out", RUN)
    cli(*train)
    (RUN / "notes.txt").write_text("mine")
    before = contents(RUN)
    assert "--overwrite" in cli(*train, status=2).err
    assert (
        "learning_rate was 0.05 and is now 0.1"
        in cli(*train, "--resume", "--set", "optimizer.learning_rate=0.1", status=2).err
    )
    assert "reached epoch 4" in cli(*train, "--resume", "--set", "train.epochs=1", status=2).err
    assert (
        "matches nothing"
        in cli(*train, "--overwrite", "--set", "train.trainable.x=all", status=2).err
    )
    assert contents(RUN) == before
    cli(*train, "--overwrite", "--set", "train.epochs=1")
    assert len(metrics(RUN)) == 1
    assert (RUN / "notes.txt").read_text() == "mine"


def test_a_users_own_config_toml_is_not_replaced(cli, project):
    own = (project / "c.toml").rename(project / "config.toml")
    assert (
        "your own config.toml" in cli("train", own, "--out", project, "--overwrite", status=2).err
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "model.layers.0.unit=3",
            "layers[0]: unknown fully_connected key 'unit'. Did you mean 'units'?",
        ),
        ("model.layers.1.type=dropuot", "Did you mean 'dropout'"),
        ("model.layers.0.weight_initializer=none", "'none' would leave"),
        ("model.layers.1={ type = 'reshape', shape = [3, 3] }", "cannot reshape (batch, 8)"),
        ("model.layers.1={ type = 'time_distributed' }", "needs the key `layer`"),
        ("model.layers.1=flatten", '{ type = "flatten" }'),
        ("model.layers.head.units=2", "3 classes"),
        ("model.load=x.safetensors", "x.safetensors: no such file"),
        ("data.train=absent.csv", "absent.csv: no such file"),
        ("data.label=knid", "Did you mean 'kind'"),
        ("train.regularizer.l7=1", "unknown regularizer"),
        ("train.loss=xent", "cross_entropy"),
        ("train.loss=absent.py:f", "no such file"),
        ("train.precision=half", "float16"),
    ],
)
def test_a_mistake_gives_one_message_and_no_folder(cli, project, override, message):
    result = cli("train", project / "c.toml", "--out", RUN, "--set", override, "--json", status=2)
    assert message in result.err
    assert (len(result.err.splitlines()), result.out, RUN.exists()) == (1, "", False)


CODE = """
import dataclasses
import numpy as np, optax
from nnjax import nn

@dataclasses.dataclass(frozen=True)
class Gain(nn.Layer):
    gain: float
    def apply(self, params, state, x, *, ctx):
        return self.gain * x, state

def network():
    print("building")
    return nn.Sequential(Gain(2.0), nn.FullyConnected(3))

def arrays():
    with np.load("d.npz") as file:
        return file["x"], file["y"]

def batches():
    x, y = arrays()
    for i in range(0, 40, 8):
        yield x[i : i + 8], y[i : i + 8]

def loss(logits, labels):
    return 10 * optax.softmax_cross_entropy_with_integer_labels(logits, labels)

def broken():
    return 1 / 0
"""


@pytest.mark.slow
def test_a_config_can_name_python_functions(cli, project):
    np.savez("d.npz", x=blobs()[0], y=blobs()[1])
    (project / "my code.py").write_text(CODE)
    (project / "p.yaml").write_text(
        "data: {train: 'my code.py:batches', validation: 'my code.py:arrays', standardize: true}\n"
        "model: {function: 'my code.py:network'}\n"
        "optimizer: {learning_rate: 5e-2}\n"
        "train: {loss: 'my code.py:loss', epochs: 5}\n"
    )
    trained = cli("train", project / "p.yaml", "--out", RUN, "--json").json
    assert trained["val_accuracy"] > 0.9
    done = subprocess.run(
        [sys.executable, "-m", "nnjax", "eval", RUN, "d.npz", "--json", "--trust-code"],
        check=True,
        capture_output=True,
    )
    assert json.loads(done.stdout)["loss"] == pytest.approx(trained["val_loss"], rel=1e-5)
    assert cli("eval", RUN, "d.npz", "--loss", "cross_entropy", "--json").json[
        "loss"
    ] == pytest.approx(trained["val_loss"] / 10, rel=1e-5)
    failed = cli(
        "train", project / "p.yaml", "--out", "x", "--set", "data.train=my code.py:broken", status=2
    )
    assert "ZeroDivisionError at line 29" in failed.err


@pytest.mark.slow
def test_a_saved_model_is_tuned(cli, project):
    cli("train", project / "c.toml", "--out", RUN)
    overrides = [f"model={{ load = '../{RUN}' }}", "train.trainable=last 1", "train.epochs=1"]
    cli(
        "train",
        project / "c.toml",
        "--out",
        "tuned",
        *(word for o in overrides for word in ("--set", o)),
    )
    before, after = nnjax.load(RUN), nnjax.load("tuned")
    assert_identical((after.params["hidden"], after.state), (before.params["hidden"], before.state))
    assert after.task == before.task
    assert not np.array_equal(after.params["head"]["bias"], before.params["head"]["bias"])


def test_the_only_copy_of_a_model_is_not_put_at_risk(cli, project):
    train = ("train", project / "c.toml", "--out", RUN)
    cli(*train)
    for checkpoint in (RUN / "checkpoints").iterdir():
        shutil.rmtree(checkpoint)
    before = contents(RUN)
    assert "no run to resume" in cli(*train, "--resume", status=2).err
    in_place = ("--overwrite", "--set", f"model={{ load = '../{RUN}' }}")
    assert "the model that it starts from" in cli(*train, *in_place, status=2).err
    assert contents(RUN) == before


def test_validation_never_defaults_to_the_training_arrays(cli, tmp_path):
    same = "data.validation=data/japanese_vowels.npz"
    failed = cli("train", ROOT / "configs/vowels.yaml", "--out", tmp_path, "--set", same, status=2)
    assert "would score the training arrays" in failed.err


@pytest.mark.slow
def test_a_run_folders_log_follows_its_metrics(cli, project):
    def train(*flags):
        cli("train", project / "c.toml", "--out", "run", *flags)
        rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        return [(row["step"], pytest.approx(row["val_loss"])) for row in rows]

    logs, asked = Path("run/tensorboard"), "--set=train.tensorboard=true"
    train("--set=train.epochs=2")
    assert not logs.exists()
    assert train("--resume", asked) == scalars(logs)["val_loss"]
    assert train("--overwrite", "--set=train.epochs=1", asked) == scalars(logs)["val_loss"]
    assert len(list(logs.iterdir())) == 1
