import re

import pytest

from nnjax import NnjaxError
from nnjax.config.grid import read_grid
from tests.support import ROOT

DIGITS = ROOT / "nnjax/cli/starter/digits.toml"


def test_values_of_every_kind_get_distinct_portable_names():
    texts = ["a/../b", "A", "a", "1", "true", " é", "x" * 300, "x" * 301, "[", 'q"']
    listed = ", ".join(f"'{text}'" for text in texts)
    grid = read_grid(DIGITS, [f"data.weights=[{listed}]"])
    assert [config.data.weights for config in grid.values()] == texts
    assert len({name.lower() for name in grid}) == len(texts)
    assert all(re.fullmatch(r"[\w.,=+-]{1,120}", name, re.ASCII) for name in grid)


def test_a_swept_table_keeps_the_keys_that_are_set_inside_it():
    tables = "optimizer=[{type='sgd', momentum=0.5}, {type='muon'}]"
    sgd, muon = read_grid(DIGITS, [tables], ["optimizer.learning_rate=0.25"]).values()
    assert (sgd.optimizer.momentum, muon.optimizer.type) == (0.5, "muon")
    assert sgd.optimizer.learning_rate == muon.optimizer.learning_rate == 0.25


@pytest.mark.parametrize(
    ("sweep", "override", "split_seeds"),
    [
        ("seed=[7, 8]", "train.epochs=1", {0}),
        ("seed=[7, 8]", "data.split_seed=3", {3}),
        ("seed=[7, 8]", "data.shuffle=false", {None}),
        ("data.shuffle=[true, false]", "seed=5", {5}),
    ],
)
def test_the_runs_share_a_split(sweep, override, split_seeds):
    grid = read_grid(DIGITS, [sweep], [override])
    assert {config.data.split_seed for config in grid.values()} == split_seeds


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["seed"], "write it as"),
        (["seed=1,2"], "write it as"),
        (["seed=[]"], "a value is missing"),
        (["seed=[1,,2]"], "a value is missing"),
        (["seed=[1]", "seed=[2]"], "another flag sets seed"),
        (["train.epochs=[1]"], "another flag sets train.epochs"),
        (["optimizer.learning_rate=[1, 1.0]"], "the same run as"),
        (["optimizer.learning_rate=[0.1, nan]"], "a finite number"),
        (["train.batch=[1]"], "Did you mean 'batch_size'"),
        ([f"{key}={list(range(1, 99))}" for key in ("seed", "train.patience")], "limit is 1,024"),
    ],
)
def test_bad_sweeps(sweeps, message):
    with pytest.raises(NnjaxError, match=message):
        read_grid(DIGITS, sweeps, ["train.epochs=2"])


def test_false_turns_an_option_off():
    sweeps = ["train.class_weight=[false, balanced]", "quantize=[false, {format='int8'}]"]
    found = [(c.train.class_weight, bool(c.quantize)) for c in read_grid(DIGITS, sweeps).values()]
    assert found == [(None, False), (None, True), ("balanced", False), ("balanced", True)]


def test_no_run_takes_another_runs_weights_as_an_input():
    grid = read_grid(DIGITS, ["data.weights=[false, a, b]"])
    assert [config.data.drop for config in grid.values()] == [["a", "b"], ["b"], ["a"]]


def test_swept_files_with_different_seeds_share_a_split(tmp_path):
    for seed in (3, 4):
        (tmp_path / f"{seed}.toml").write_text(f"extends = '{DIGITS}'\nseed = {seed}")
    (tmp_path / "c.toml").write_text("train.epochs = 1")
    grid = read_grid(tmp_path / "c.toml", ["extends=[3.toml, 4.toml]"])
    assert [(own.seed, own.data.split_seed) for own in grid.values()] == [(3, 3), (4, 3)]
