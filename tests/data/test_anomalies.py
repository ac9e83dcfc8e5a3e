"""Autoencoders, from a config to the threshold in a C header."""

import csv
import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import optax
import pytest
import soundfile

import nnjax
from nnjax import nn
from nnjax.data.anomalies import anomaly_scores, with_fitted_threshold
from nnjax.data.dataset import Dataset
from nnjax.interop.tflite.exporter import c_text
from nnjax.nn.task import Task
from tests.interop.tflite.exporter.test_header import COMPILERS, compiler_runs

CONFIG = """
[data]
train = "t.csv"
label = "state"
autoencoder = true
normal = "fine"
validation = 0.25
anomaly_quantile = 0.9
standardize = true
[model]
layers = [{ type = "fully_connected", units = 1 }, { type = "fully_connected", units = 2 }]
[optimizer]
learning_rate = 0.05
[train]
loss = "mse"
epochs = 15
"""
FIRMWARE = r"""
#include <stdio.h>
#include "m.h"
int main(void) {
  const float input[] = {1000.0f, 0.001f}, output[] = {1100.0f, 0.003f};
  printf("%.9g %.9g\n", (double)m_anomaly_score(input, output, 2), (double)M_ANOMALY_THRESHOLD);
  return 0;
}
"""


def readings():
    """Two features of very different sizes, which agree except in every tenth row."""
    rng, is_faulty = np.random.default_rng(0), np.arange(200) % 10 == 0
    load = rng.uniform(-1, 1, 200)
    small = load + 0.02 * rng.normal(size=200) + is_faulty
    return np.float32(np.stack([1000 + 500 * load, 0.001 * small], 1)), is_faulty


def scores_of(model, x):
    scale = np.asarray(model.state["standardize"]["scale"], float)
    return np.square((np.asarray(model(x), float) - x) / scale).mean(1)


@pytest.mark.slow
def test_the_threshold_goes_from_the_validation_data_to_the_device(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, is_faulty = readings()
    rows = (
        f"{a},{b},{'worn' if bad else 'fine'}" for (a, b), bad in zip(x, is_faulty, strict=True)
    )
    Path("t.csv").write_text("\n".join(["rpm,drift,state", *rows]))
    Path("c.toml").write_text(CONFIG)
    threshold = cli("train", "c.toml", "--out=run", "--json").json["anomaly_threshold"]
    model = nnjax.load("run")
    held = model.task.holdout.rows(200)[1]
    normal = x[held[~is_faulty[held]]]

    def quantile(model):
        return pytest.approx(np.quantile(scores_of(model, normal), 0.9, method="higher"), 1e-3)

    assert threshold == model.task.anomaly_threshold == quantile(model)
    report = cli("eval", "run", "t.csv", "--json").json
    assert (report["anomaly_recall"], report["anomaly_auc"]) == (1, 1)

    Path("new.csv").write_text("\n".join(["drift,rpm", *(f"{b},{a}" for a, b in x)]))
    cli("predict", "run", "new.csv", "--out=p.csv")
    with Path("p.csv").open() as file:
        scores, flags = np.float64([(r["score"], r["anomaly"]) for r in csv.DictReader(file)]).T
    np.testing.assert_allclose(scores, scores_of(model, x), 1e-3, 1e-7)
    assert flags.sum() == report["anomalies"] and flags[is_faulty].all()

    cli("export", "run", "m.safetensors", "--format=int8")
    small = nnjax.load("m.safetensors")
    assert threshold != small.task.anomaly_threshold == quantile(small)
    cli("export", "m.safetensors", "m.h")
    Path("main.c").write_text(FIRMWARE)
    expected = np.square(np.divide([100, 0.002], model.task.anomaly_scales)).mean()
    for compiler in COMPILERS:
        compiler_runs(compiler, "main.c", "-o", "main")
        printed = subprocess.run(["./main"], check=True, capture_output=True, text=True).stdout
        wanted = expected, small.task.anomaly_threshold
        np.testing.assert_allclose(np.float64(printed.split()), wanted, 1e-5)


def test_arrays_of_pixels_are_their_own_labels(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).integers(256, size=(8, 1, 2), dtype=np.uint8))
    config = CONFIG.replace("t.csv", "x.npy").replace('label = "state"', "")
    Path("c.toml").write_text(config.replace('normal = "fine"', ""))
    assert cli("inspect", "c.toml", "--json").json["layers"][-1]["type"] == "destandardize"
    refusal = cli("inspect", "c.toml", "--set=model.layers.1.units=3", status=2).err
    assert "gives back its input, of shape (batch, 1, 2)" in refusal


def near_identity(x):
    model = nnjax.Model.create(nn.FullyConnected(x.shape[-1]), x[:1])
    params = model.params | {"weight": np.float32(0.999 * np.eye(x.shape[-1]))}
    return dataclasses.replace(model, params=params, task=Task(anomaly_quantile=0.9))


def test_padding_does_not_count():
    x = np.float32([[[1000], [9000]], [[1000], [1000]]])
    scores = anomaly_scores(near_identity(x), (x,), np.array([[True, False], [True, True]]))
    np.testing.assert_allclose(scores, [1, 1], 1e-3)


def test_quantising_keeps_the_rate_of_false_alarms():
    x, new = np.random.default_rng(0).uniform(-1, 1, (2, 1024, 4)).astype(np.float32)
    model = with_fitted_threshold(near_identity(x), [Dataset.of((x, x), "x")])
    small = nnjax.quantize(model, "int8", calibration=x)
    scores = np.square(np.asarray(small(new)) - new).mean(1)
    assert (scores > model.task.anomaly_threshold).mean() > 0.9
    assert (scores > small.task.anomaly_threshold).mean() == pytest.approx(0.1, abs=0.04)


CHANGES = {
    "pruning": lambda model: nnjax.prune(model, 0.8),
    "quantising": lambda model: nnjax.quantize(model, "float16"),
    "loading": lambda model: nnjax.load_weights(model, {"weight": np.eye(4), "bias": np.ones(4)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_threshold_does_not_outlive_its_weights(change):
    x = np.random.default_rng(0).uniform(-1, 1, (64, 4)).astype(np.float32)
    model = with_fitted_threshold(near_identity(x), [Dataset.of((x, x), "x")])
    with pytest.warns(UserWarning, match=f"{change}.* the threshold is removed"):
        assert CHANGES[change](model).task.anomaly_threshold is None


def test_a_step_removes_the_threshold_and_a_fit_of_no_epochs_gives_one():
    x = np.random.default_rng(0).uniform(-1, 1, (64, 4)).astype(np.float32)
    model = with_fitted_threshold(near_identity(x), [Dataset.of((x, x), "x")])
    options = {"loss": "mse", "optimizer": optax.sgd(0.1)}
    stepped = nnjax.make_step(model, **options)[0].model
    assert stepped.task.anomaly_threshold is None
    with pytest.warns(UserWarning, match="without validation data, the autoencoder has no"):
        assert nnjax.fit(model, (x, x), **options).model.task.anomaly_threshold is None
    fitted = nnjax.fit(stepped, (x, x), validation=(x, x), epochs=0, **options).model
    assert fitted.task.anomaly_threshold == pytest.approx(model.task.anomaly_threshold)


def test_a_stream_keeps_the_threshold():
    task = Task(window=3, anomaly_quantile=0.9, anomaly_threshold=0.5, anomaly_scales=(2.0,))
    step, _ = nnjax.streaming(dataclasses.replace(near_identity(np.ones((1, 3, 2))), task=task))
    kept = step.task.anomaly_threshold, step.task.anomaly_scales, step.task.window
    assert kept == (0.5, (2.0,), 3)


@pytest.mark.slow
def test_an_autoencoder_of_sound_scores_the_error_of_its_features(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(0, 0.01, (9, 512)).astype(np.float32)
    x[8] += 0.3 * np.sin(np.arange(512))
    for i, clip in enumerate(x):
        soundfile.write(f"{'hum' if i < 8 else 'whine'}{i}.wav", clip, 4000, "FLOAT")
    Path("c.toml").write_text("""
        data = { train = "hum*.wav", autoencoder = true, validation = 0.25, standardize = true }
        model.layers = [
          { type = "log_mel", sample_rate = 4000, bands = 4 },
          { type = "fully_connected", units = 4 },
        ]
        train.loss = "mse"
    """)
    cli("train", "c.toml", "--out=run")
    model = nnjax.load("run")
    features, head = model.up_to("features")(x), model.params["autoencoder"]["fully_connected"]
    errors = np.asarray(features) @ head["weight"] + head["bias"] - features
    cli("predict", "run", "*.wav", "--out=p.npz")
    with np.load("p.npz") as found:
        np.testing.assert_allclose(found["scores"], np.square(errors).mean((1, 2)), 1e-4)
        assert found["anomalies"][8] and found["scores"][8] > 10 * found["scores"][:8].max()
    assert cli("eval", "run", "--json").json["examples"] == 2
    header = "\n".join(c_text._anomalies(c_text.CNames("m"), model.task))
    assert "const float *output, size_t count" in header and "input" not in header


def test_a_config_without_validation_data_is_refused(cli, tmp_path):
    (tmp_path / "t.csv").write_text("a,b,state\n1,2,fine\n")
    (tmp_path / "c.toml").write_text(CONFIG.replace("validation = 0.25\n", ""))
    error = cli("train", tmp_path / "c.toml", "--out", tmp_path / "run", status=2).err
    assert "data.autoencoder needs validation data" in error
