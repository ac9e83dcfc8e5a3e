"""Splits keep the classes' proportions, groups and recordings."""

import dataclasses
import itertools
import json

import numpy as np
import optax
import pytest

import nnjax
from nnjax.data.dataset import Dataset, Spans
from nnjax.data.splitting import choose_holdout, hold_out_groups, remembered_holdout, training_rows
from nnjax.nn.task import Holdout, Section, Task
from nnjax.train.fit import run_training
from nnjax.train.options import FitOptions
from tests.support import assert_identical, blobs, fit, normal, two_layers


def dataset(labels, **places):
    x = normal(1000, 2)[: len(labels)] if len(labels) <= 1000 else normal(len(labels), 2)
    return dataclasses.replace(Dataset.of((x, labels), "data"), **places)


def split(data, fraction=0.2, seed=0, after=None):
    task = Task(holdout=after and remembered_holdout(after[0].examples, after[1]))
    holdout = choose_holdout(data, task, fraction, seed=seed, shuffle=True, has_classes=True)
    return holdout, *holdout.rows(data.examples.size)


def windows(labels_by_recording, size=8, stride=2):
    counts = list(map(len, labels_by_recording))
    starts = np.concatenate([stride * np.arange(count) for count in counts])
    spans = Spans(np.arange(len(counts)).repeat(counts), starts, starts + size)
    return dataset(np.concatenate(labels_by_recording), spans=spans)


def rows_read(data, examples):
    spans = zip(*(own[examples] for own in data.spans), strict=True)
    return {(recording, row) for recording, start, stop in spans for row in range(start, stop)}


@pytest.mark.parametrize("form", [np.int32, np.float32, np.eye(4).__getitem__, lambda y: 3 - y])
def test_each_class_keeps_its_proportion_in_any_form_of_label(form):
    y = np.random.default_rng(0).permutation(np.arange(4).repeat([100, 50, 10, 5]))
    held = [split(dataset(form(y)), seed=seed)[2] for seed in range(3)]
    assert [np.bincount(y[own]).tolist() for own in held] == [[20, 10, 2, 1]] * 3
    assert len({own.tobytes() for own in held}) == 3
    assert_identical(held[0], split(dataset(y))[2])


def test_no_class_is_held_out_whole():
    y = np.arange(6).repeat([1, 2, 2, 3, 3, 9])
    assert set(y[split(dataset(y), 0.9)[1]]) == set(range(6))


def test_the_stored_split_of_many_examples_is_small_and_needs_no_labels():
    y = np.random.default_rng(0).integers(10, size=200_000)
    holdout, trained, _ = split(data := dataset(y))
    holdout = remembered_holdout(data.examples, holdout)
    assert len(json.dumps(dataclasses.asdict(holdout))) < 2000
    assert_identical(training_rows(data.examples._replace(labels=0 * y), holdout), trained)
    with pytest.raises(nnjax.NnjaxError, match="damaged"):
        dataclasses.replace(holdout, flipped=holdout.flipped[:40]).rows(len(y))


def test_groups_stay_whole_and_come_as_near_the_fraction_as_any_choice():
    for rng in map(np.random.default_rng, range(10)):
        sizes = rng.integers(5, 100, size=8)
        groups = rng.permutation(np.array(list("abcdefgh")).repeat(sizes))
        _, trained, held = split(dataset(np.zeros(len(groups), int), groups=groups))
        assert not set(groups[trained]) & set(groups[held])
        sums = np.array(list(itertools.product([0, 1], repeat=8))) @ sizes
        assert abs(len(held) - len(groups) / 5) <= np.abs(sums - len(groups) / 5).min() + 1


def test_groups_keep_proportions_and_leave_every_class_in_training():
    groups = np.arange(200).repeat(np.arange(200) % 7 + 1)
    y = np.where(groups == 199, 4, groups % 4)
    for seed in range(5):
        _, trained, held = split(dataset(y, groups=groups), seed=seed)
        assert 4 in y[trained]
        np.testing.assert_allclose(np.bincount(y[held]), np.bincount(y)[:4] / 5, atol=2)
    with pytest.raises(nnjax.NnjaxError, match="each has a class to itself"):
        split(dataset(y, groups=y))


@pytest.mark.parametrize(
    ("recordings", "whole"),
    [
        ([[i % 3] * 20 for i in range(15)], 3),
        ([[i % 3] * 20 for i in range(12)], 3),
        ([[i] * 100 for i in range(3)], 0),
        ([[0] * 100, *([1 + i % 2] * 20 for i in range(10))], 2),
        ([[0] * 80 + [1] * 60 + [0] * 20 + [2] * 60], 0),
    ],
)
def test_windows_never_overlap_across_the_split_and_each_class_is_on_both_sides(recordings, whole):
    _, trained, held = split(data := windows(recordings))
    assert not rows_read(data, trained) & rows_read(data, held)
    y, recording = data.examples.labels, data.spans.recording
    np.testing.assert_allclose(np.bincount(y[held]) / np.bincount(y), 0.2, atol=0.051)
    assert len(set(recording[held]) - set(recording[trained])) == whole
    for unused in set(range(len(y))) - {*trained, *held}:
        assert rows_read(data, [unused]) & rows_read(data, held)


def test_further_training_keeps_classes_and_groups_where_they_were():
    y, groups = np.arange(300) % 3, np.r_[np.arange(200) // 10, np.arange(100) // 4]
    for own in (None, groups):
        first = dataset(y[:200], groups=None if own is None else own[:200])
        holdout, trained, held = split(first)
        assert_identical(split(first, seed=5, after=(first, holdout))[2], held)
        fewer = split(first, 0.1, after=(first, holdout))[2]
        assert len(fewer) == 20 and set(fewer) < set(held)
        _, now_trained, more = split(dataset(y, groups=own), after=(first, holdout))
        assert set(more) > set(held) and not set(more) & set(trained)
        assert own is None or not set(own[more]) & set(own[now_trained])
    at_random = dataset(y[:200]), split(dataset(y[:200]))[0]
    with pytest.raises(nnjax.NnjaxError, match=r"already trained.*every group"):
        split(first, after=at_random)
    with pytest.raises(nnjax.NnjaxError, match=r"already trained.*those of 3"):
        hold_out_groups(
            first, Task(holdout=remembered_holdout(first.examples, at_random[1])), ["3"]
        )
    with pytest.raises(nnjax.NnjaxError, match="inserted or removed"):
        split(first.take(np.delete(np.arange(200), 180)), after=(first, holdout))


def test_a_class_with_one_example_is_named_and_trains():
    x, y = blobs(21)
    y = np.where(np.arange(21) == 7, 2, y % 2)
    with pytest.warns(UserWarning, match=r"only one example of the class 'owl' \(example 8\)"):
        run = fit(data=(x, y), validation=0.5, classes=["cat", "dog", "owl"])
    assert 7 in run.model.task.holdout.rows(21)[0]


def test_a_run_resumes_with_the_split_that_it_began_with(tmp_path):
    options = {"validation": 0.25, "optimizer": optax.sgd(0.1), "checkpoints": tmp_path, "seed": 1}
    began = FitOptions(loss="cross_entropy", batch_size=8, data_rules=2, **options)
    run_training(two_layers(), blobs(), began)
    resumed = fit(epochs=2, resume=True, **options).model.task.holdout.held_out()
    assert_identical(resumed, Holdout((Section(40, 0.25, 1),)).held_out())
    assert (resumed != fit(validation=0.25, seed=1).model.task.holdout.held_out()).any()


@pytest.mark.slow
def test_a_sweep_holds_out_each_group_in_turn(cli, tmp_path):
    (x, y), speakers = blobs(24), np.array(["ann", "bo", "07"]).repeat(8)
    np.savez(tmp_path / "data.npz", x=x, y=y, speaker=speakers)
    (config := tmp_path / "c.toml").write_text("""
        data = { train = "data.npz", group = "speaker", validation = 0.3, standardize = true }
        model.layers = [{ type = "fully_connected", units = 3 }]
        train.loss = "cross_entropy"
    """)
    table = cli("train", config, "--out", tmp_path, "--sweep", "data.hold_out=[ann,bo,07]").out
    scores = []
    for run in tmp_path.glob("data.hold_out=*"):
        model = nnjax.load(run)
        is_held = np.char.endswith(speakers, run.name[-1])
        assert_identical(model.task.holdout.held_out(), is_held)
        np.testing.assert_allclose(model.state["standardize"]["mean"], x[~is_held].mean(0), 1e-5)
        scores.append(json.loads((run / "metrics.jsonl").read_text())["val_loss"])
    assert len(scores) == 3
    assert cli("eval", run, "--json").json["loss"] == pytest.approx(scores[-1], 1e-5)
    np.savez(tmp_path / "more.npz", x=x[:2], y=y[:2], speaker=["cy", "bo"])
    assert float(table.rpartition("val_loss ")[2].split(",")[0]) == (
        pytest.approx(np.mean(scores), 1e-3)
    )
    for setting, message in [
        (f"data.validation={tmp_path}/more.npz", "both have the speaker 'bo', so"),
        ("data.hold_out=anne", "Did you mean 'ann'"),
        ("data.hold_out=['ann','bo','07']", "nothing to train on"),
    ]:
        assert (
            message in cli("train", config, "--out", tmp_path / "x", "--set", setting, status=2).err
        )
    np.savez(tmp_path / "data.npz", x=x[::-1], y=y, speaker=speakers)
    assert "held out other examples" in cli("eval", run, status=2).err
