"""A config that gives a trained model a new head."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.nn.traversal import unwrapped_layers
from tests.support import assert_identical, unavailable

CONFIG = """
[data]
train = "{data}"
{label}
[model]
load = "{base}"
up_to = "{last}"
layers = [{{ type = "flatten" }}, {{ type = "fully_connected", units = {units}, name = "new" }}]
[optimizer]
learning_rate = 0.05
[train]
loss = "cross_entropy"
trainable = {{ base = "none" }}
epochs = 20
"""


@pytest.mark.slow
def test_a_new_head_learns_other_classes_from_the_same_columns(cli, project):
    cli("train", project / "c.toml", "--out", "first")
    rows = (project / "mes données.csv").read_text("utf-8").splitlines()[1:]
    rows = [",".join(["striped" if "zèbre" in r else "plain", *r.split(",")[3::-1]]) for r in rows]
    Path("coats.csv").write_text("\n".join(["coat,d,c,b,a", *rows]))
    settings = {"base": "first", "last": "hidden", "units": 2, "label": 'label = "coat"'}
    Path("c.toml").write_text(CONFIG.format(data="coats.csv", **settings))
    assert cli("train", "c.toml", "--out", "second", "--json").json["accuracy"] > 0.9
    first, second = nnjax.load("first"), nnjax.load("second")
    assert (second.task.columns, second.task.classes) == (tuple("abcd"), ("plain", "striped"))
    assert_identical(second.params["base"], {"hidden": first.params["hidden"]})
    error = cli("train", "c.toml", "--out", "third", "--set=model.up_to=hiden", status=2).err
    assert "unknown layer 'hiden'. Did you mean 'hidden'?" in error
    assert not Path("third").exists()


@pytest.mark.accuracy
def test_person_detect_gets_a_new_head_and_exports_as_int8(cli, reference, tmp_path, monkeypatch):
    if not importlib.util.find_spec("ai_edge_litert"):
        unavailable("needs LiteRT")
    monkeypatch.chdir(tmp_path)
    y, noise = np.arange(3), np.random.default_rng(0).integers(-20, 20, (3, 96, 96, 1))
    down, across = np.indices((96, 96, 1))[:2] // 8 % 2
    x = (np.stack([down, across, down ^ across])[y] * 200 - 100 + noise).astype(np.int8)
    np.savez("stripes.npz", x=x, y=y)
    base = (reference / "reference/tflite/person_detect.tflite").as_posix()
    settings = {"base": base, "last": "average_pool", "units": 3, "label": ""}
    Path("c.toml").write_text(CONFIG.format(data="stripes.npz", **settings))
    assert cli("train", "c.toml", "--out", "run", "--json").json["accuracy"] == 1
    cli(
        "export",
        "run",
        "new.tflite",
        "--format=int8",
        "--io=integer",
        "--target=litert",
        "--verify",
    )
    layers = unwrapped_layers(nnjax.load("new.tflite").network).values()
    assert {type(layer) for layer in layers} <= {nn.Quantized, nn.Flatten}
