"""Validation scores only examples that training has not seen."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import nnjax
from nnjax import nn
from nnjax.data.overlap import window_gap
from tests.support import ROOT, blobs, fit, normal


def walk(steps, features=2):
    return normal(steps, features).cumsum(0)


def scored_rows(x, model=None, **options):
    """The run's model, and the examples that it trained on and that it scored.

    Each example's label is its number, and the loss notes those that it is given.
    """
    labels = np.arange(len(x), dtype=np.float32)[:, None]
    model = model or nnjax.Model.create(nn.Sequential(nn.Flatten(), nn.FullyConnected(1)), x)
    run = fit(model, (x, labels), loss=_noting, batch_size=len(x), **options)
    jax.effects_barrier()
    trained, scored = _NOTED[-2:]
    return run.model, trained, scored


_NOTED = []


def _noting(outputs, labels):
    jax.debug.callback(lambda y: _NOTED.append(set(y.ravel().astype(int).tolist())), labels)
    return 0 * outputs


@pytest.mark.parametrize("stride", [1, 3, 8])
def test_windows_of_a_recording_are_held_out_as_a_stretch_that_shares_no_row(stride):
    x = sliding_window_view(walk(800), 8, axis=0).swapaxes(1, 2)[::stride][:100]
    _, trained, scored = scored_rows(x, validation=0.2)
    assert scored == set(range(80, 100))
    assert trained == {i for i in range(80) if i * stride + 8 <= 80 * stride}


def test_overlapping_windows_of_noise_and_flattened_ones_are_recognised():
    windows = sliding_window_view(normal(200, 3), 10, axis=0).swapaxes(1, 2)[::2]
    assert window_gap(windows) == window_gap(windows.reshape(len(windows), -1)) == 4


def test_independent_examples_are_not_taken_for_windows():
    pictures = np.pad(normal(300, 6, 6), [(0, 0), (3, 3), (3, 3)])
    one_hot = np.eye(9)[np.random.default_rng(0).integers(9, size=300)]
    by_class = normal(300, 5, 2) + np.repeat(10 * normal(3, 1, 2), 100, 0)
    with_a_time = np.c_[np.arange(300), normal(300, 3)]
    for x in (normal(300, 8), normal(300, 8) > 0, pictures, one_hot, by_class, with_a_time):
        assert window_gap(x) is None


@pytest.mark.parametrize("form", ["indices", "one_hot", "one_mislabelled"])
def test_rows_sorted_by_class_are_held_out_from_each_class(form):
    x, y = (array[np.argsort(blobs(60)[1], kind="stable")] for array in blobs(60))
    if form == "one_mislabelled":
        y[[3, 25]] = y[[25, 3]]
    labels = np.eye(3)[y] if form == "one_hot" else y
    with pytest.warns(UserWarning, match="sorted by class"):
        run = fit(data=(x, labels), validation=0.35, shuffle=False, epochs=10, batch_size=64)
    last_of_each = np.arange(60) % 20 >= 13
    expected = nnjax.evaluate(run.model, (x[last_of_each], labels[last_of_each]))
    assert run.history[-1]["val_loss"] == pytest.approx(expected["loss"])
    assert run.history[-1]["val_accuracy"] > 0.8


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
def test_a_loaded_model_keeps_its_split(suffix, tmp_path):
    x = normal(40, 3)
    model, trained, scored = scored_rows(x, validation=0.25, seed=1)
    nnjax.export(model, tmp_path / f"m{suffix}")
    loaded = nnjax.load(tmp_path / f"m{suffix}")
    for options in ({"seed": 2}, {"shuffle": False}):
        assert scored_rows(x, loaded, validation=0.25, **options)[1:] == (trained, scored)


@pytest.mark.slow
def test_further_training_never_scores_what_has_trained():
    x = normal(60, 3)
    model, trained, scored = scored_rows(x[:40], validation=0.25, seed=1)
    with pytest.warns(UserWarning, match="only 10 of the 40"):
        assert scored_rows(x[:40], model, validation=0.5)[2] == scored
    assert scored_rows(x[:40], model, validation=0.1)[2] < scored
    assert scored_rows(x[:30], model, validation=0.25)[2] == {i for i in scored if i < 30}
    edited = np.where(np.arange(60)[:, None] == 0, 1, x)
    longer = scored_rows(edited, model, validation=0.25)[2]
    assert len(longer) == 15 and longer > scored and not longer & trained


def test_other_data_is_split_by_its_own_seed():
    model, x = scored_rows(normal(40, 3), validation=0.25, seed=1)[0], normal(40, 3, seed=1)
    assert scored_rows(x, model, validation=0.25)[2] == scored_rows(x, validation=0.25)[2]


def test_a_fraction_of_examples_that_have_trained_is_refused():
    x, y = blobs()
    with pytest.raises(nnjax.NnjaxError, match=r"already trained.*none held out"):
        fit(fit().model, validation=0.25)
    with pytest.raises(nnjax.NnjaxError, match=r"already trained.*another order"):
        fit(fit(validation=0.25).model, (x[::-1], y[::-1]), validation=0.25)
    with pytest.raises(nnjax.NnjaxError, match=r"already trained.*some of them"):
        fit(fit(validation=0.25).model, (x[len(x) // 2 :], y[len(x) // 2 :]), validation=0.25)
    fit(fit(epochs=0).model, validation=0.25)


def test_new_examples_that_repeat_old_ones_by_chance_are_not_refused():
    old, new = np.random.default_rng(0).integers(4, size=(2, 64, 3)).astype(np.float32)
    model = scored_rows(old, validation=0.25, seed=1)[0]
    assert len(scored_rows(new, model, validation=0.25)[2]) == 16


def table(path, x, y):
    names = [*(f"c{i}" for i in range(x.shape[1])), "y"]
    np.savetxt(path, np.c_[x, y], delimiter=",", header=",".join(names), comments="")


def test_the_command_holds_out_the_end_of_a_windowed_table(cli, tmp_path):
    x, y = normal(200, 2), np.arange(200) // 10 % 2
    table(tmp_path / "all.csv", x, y)
    table(tmp_path / "end.csv", x[160:], y[160:])
    (tmp_path / "c.toml").write_text("""
        data = { train = "all.csv", label = "y", window = 5, validation = 0.2, standardize = true }
        model.layers = [{ type = "mean_over_time" }, { type = "fully_connected", units = 2 }]
        train.loss = "cross_entropy"
    """)
    result = cli("train", tmp_path / "c.toml", "--out", tmp_path / "run", "--json").json
    end = cli("eval", tmp_path / "run", tmp_path / "end.csv", "--json").json
    assert result["val_loss"] == pytest.approx(end["loss"])
    mean = nnjax.load(tmp_path / "run").state["standardize"]["mean"]
    np.testing.assert_allclose(mean, x[:160].mean(0), atol=1e-6)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.slow
def test_the_command_trains_a_run_further_on_the_same_split(released, cli, tmp_path):
    source, run = ROOT / "tests/fixtures/version_2", tmp_path / "run"
    if released:
        shutil.copytree(source, run)
    else:
        cli("train", source / "config.toml", "--out", run)
    (tmp_path / "more.toml").write_text(f"""
        seed = 7
        data = {{ train = '{source / "data.csv"}', label = "kind", validation = 0.2 }}
        model.load = "run"
        optimizer = {{ type = "sgd", learning_rate = 0 }}
    """)
    result = cli("train", tmp_path / "more.toml", "--out", tmp_path / "more", "--json").json
    history = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert result["val_loss"] == pytest.approx(min(row["val_loss"] for row in history))


@pytest.mark.slow
@pytest.mark.parametrize("is_resumed", [False, True])
def test_windows_that_a_released_run_chose_from_at_random_are_not_scored(is_resumed, cli, tmp_path):
    source = ROOT / "tests/fixtures/windowed_regression"
    run = shutil.copytree(source, tmp_path / "run")
    cli("train", source / "config.toml", "--out", run, "--resume")
    if not is_resumed:  # the fixture has no model file, so make the one that the release wrote
        model = nnjax.load(run)
        task = dataclasses.replace(model.task, holdout=None)
        nnjax.export(dataclasses.replace(model, task=task), run / "model.safetensors")
    header, *rows = (source / "data.csv").read_text().splitlines()
    other = np.loadtxt(rows, delimiter=",") + 1
    np.savetxt(tmp_path / "other.csv", other, delimiter=",", header=header, comments="")

    def train_on(data, status):
        (tmp_path / "more.toml").write_text(f"""
            data = {{ train = '{data}', label = "y", validation = 0.25 }}
            model.load = "run"
        """)
        return cli("train", tmp_path / "more.toml", "--out", tmp_path / "more", status=status)

    assert "from all along the recording" in train_on(source / "data.csv", 2).err
    if not is_resumed:
        shutil.move(run / "checkpoints", tmp_path)
        assert "without its checkpoints" in train_on(source / "data.csv", 2).err
        shutil.move(tmp_path / "checkpoints", run)
    train_on("other.csv", 0)
