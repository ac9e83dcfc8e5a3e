"""The shipped configs reach the figures that docs/benchmarks.md gives."""

import runpy
import statistics
from pathlib import Path

import pytest

from tests.support import ROOT, unavailable


@pytest.fixture
def train(cli, tmp_path):
    def run(config, *overrides):
        settings = [word for override in overrides for word in ("--set", override)]
        out = ("--out", tmp_path / "run", "--overwrite", "--json")
        return cli("train", ROOT / "configs" / config, *out, *settings).json

    return run


@pytest.fixture
def accuracy(train):
    return lambda *arguments: train(*arguments)["val_accuracy"]


def from_file(path):
    return f"data.train.path={path}", f"data.validation.path={path}"


def test_digits_in_float16_over_five_seeds(accuracy):
    half, full = (
        statistics.mean(
            accuracy("digits.toml", f"seed={seed}", f"train.precision={precision}")
            for seed in range(5)
        )
        for precision in ("float16", "float32")
    )
    assert half >= 0.96
    assert abs(half - full) <= 0.01


def test_occupancy_with_a_label_for_each_step(accuracy, reference):
    folder = reference / "data/occupancy"
    assert (
        accuracy(
            "occupancy.toml",
            f"data.train={folder}/datatraining.txt",
            f"data.validation={folder}/datatest.txt",
        )
        >= 0.97
    )


def test_japanese_vowels_in_float16(accuracy):
    assert accuracy("vowels.yaml") >= 0.96


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("config", "least"), [("fashion_mnist.toml", 0.885), ("fashion_mnist_conv.toml", 0.9)]
)
def test_fashion_mnist_in_float16(accuracy, config, least):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        unavailable("Debian's package dataset-fashion-mnist is not installed")
    assert accuracy(config) >= least


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("config", "data", "least"),
    [("hapt.toml", "hapt.npz", 0.88), ("spoken_digits.toml", "fsdd_logmel.npz", 0.98)],
)
def test_sequences_in_float16(accuracy, reference, config, data, least):
    assert accuracy(config, *from_file(reference / "data" / data)) >= least


@pytest.mark.accuracy
def test_tiny_shakespeare_in_float16(train, reference, tmp_path):
    write_windows = runpy.run_path(str(ROOT / "configs/characters.py"))["write_windows"]
    write_windows(reference / "data/tinyshakespeare.txt", tmp_path / "text.npz")
    assert train("shakespeare.toml", *from_file(tmp_path / "text.npz"))["val_loss"] <= 1.7


@pytest.mark.accuracy
def test_personalising_to_a_new_speaker(reference):
    example = runpy.run_path(str(ROOT / "examples/personalise.py"))
    model, few, rest = example["without"]("lucas", reference / "data/fsdd_logmel.npz")
    size, head = example["personalise"](model, few, rest, "last 1")
    assert example["accuracy"](model, rest) < 0.8 < head
    assert example["personalise"](model, few, rest, "auto", budget=2 * size)[1] > head - 0.01
