from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk

import nnjax
from tests.support import blobs, normal

CONFIG = """
[data]
train = "t.csv"
label = "kind"
weights = "w"
validation = "t.csv"
[model]
layers = [{ type = "fully_connected", units = 3, activation = "softmax" }]
[optimizer]
learning_rate = 0.05
plateau = { patience = 1, factor = 0.5 }
[train]
loss = "cross_entropy"
classes = ["cat", "dog", "emu"]
class_weight = { emu = 2 }
metrics = ["f1", "own.py:total"]
monitor = "val_f1"
on_epoch = "own.py:enough"
ema = 0.5
epochs = 9
"""
CODE = """
def total(outputs, labels, weights):
    return weights.sum()

def enough(state, history):
    return "stop" if len(history) == 4 else None
"""


@pytest.mark.slow
def test_a_config_trains_with_every_option_and_eval_reports_by_class(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y, w = blobs()[0] + normal(40, 4, seed=1), blobs()[1], np.arange(40) % 4
    table = np.column_stack([x, y, w])
    np.savetxt("t.csv", table, "%.9g", ",", header="a,b,c,d,kind,w", comments="")
    Path("c.toml").write_text(CONFIG)
    Path("own.py").write_text(CODE)
    last = cli("train", "c.toml", "--out", "run", "--json").json
    assert (last["epoch"], last["total"], last["val_total"]) == (4, 60, 60)
    assert cli("train", "c.toml", "--out", "run", "--resume", "--json").json == last
    weighted = cli("eval", "run", "t.csv", "--sample-weights", "w", "--json").json
    assert (weighted["f1"], weighted["count"]) == (last["val_f1"], 60)
    assert all(word in cli("eval", "run", "t.csv").out for word in ("emu", "recall", "confusion"))

    small = nnjax.quantize(nnjax.load("run"), "int8", calibration=x, target="tflm")
    nnjax.export(small, "m.tflite")
    found = cli("eval", "m.tflite", "t.csv", "--target", "tflm", "--json").json
    scores = np.asarray(small(x))
    assert found["confusion"] == sk.confusion_matrix(y, scores.argmax(1)).tolist()
    by_class = sk.precision_recall_fscore_support(y, scores.argmax(1), zero_division=0)
    for i, row in enumerate(found["by_class"]):
        assert row.pop("class") == ["cat", "dog", "emu"][i]
        names = ("precision", "recall", "f1", "count")
        expected = {name: own[i] for name, own in zip(names, by_class, strict=True)}
        assert row == pytest.approx(expected | {"auc": sk.roc_auc_score(y == i, scores[:, i])})

    wrong = ("train", "c.toml", "--out", "other")
    assert "unknown metric 'f2'" in cli(*wrong, "--set", "train.metrics=f2", status=2).err
    assert "a weight is a number, 0 or more" in cli(*wrong, "--set", "data.weights=a", status=2).err
    assert not Path("other").exists()
