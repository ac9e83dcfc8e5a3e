import numpy as np
import pytest

import nnjax
from tests.support import assert_identical, blobs


@pytest.fixture
def train(cli, tmp_path):
    x, y = blobs(80)
    np.savez(tmp_path / "d.npz", x=x, y=y)
    (tmp_path / "c.toml").write_text("""
        data = { train = "d.npz", validation = 0.25, standardize = true, shuffle = false }
        optimizer = { learning_rate = 0.03 }
        train = { loss = "cross_entropy", epochs = 8, batch_size = 10 }
        [model]
        layers = [
          { type = "fully_connected", units = 16, activation = "relu", name = "hidden" },
          { type = "fully_connected", units = 3, name = "head" },
        ]""")

    def run(folder, *overrides, flags=(), status=0):
        settings = [word for override in overrides for word in ("--set", override)]
        out = ("--out", tmp_path / folder, "--json", *flags)
        return cli("train", tmp_path / "c.toml", *out, *settings, status=status)

    return run


@pytest.mark.slow
def test_compressing_after_training_equals_the_python_calls(train, tmp_path):
    train("plain")
    settings = ("prune.sparsity=0.5", "prune.when=after", "quantize.format=int8")
    printed = train("small", *settings).json
    x, y = blobs(80)
    expected = nnjax.quantize(
        nnjax.prune(nnjax.load(tmp_path / "plain"), 0.5), "int8", calibration=x[:60]
    )
    assert_identical(nnjax.load(tmp_path / "small"), expected)
    assert printed["stored_val_loss"] == nnjax.evaluate(expected, (x[60:], y[60:]))["loss"]


@pytest.mark.slow
def test_pruning_during_training_and_then_training_through_quantisation(train, tmp_path):
    assert (
        train("few", "prune.sparsity=0.75", "prune.structure=units").json["stored_val_accuracy"]
        > 0.8
    )
    assert nnjax.load(tmp_path / "few").params["head"]["weight"].shape == (4, 3)
    aware = ("quantize.format=int4", "quantize.when=before", "quantize.target=tflm")
    assert train("aware", *aware).json["val_accuracy"] > 0.8
    model = nnjax.load(tmp_path / "aware")
    assert (model.params["head"]["weight"].format, model.state["head"]["result"]["steps"]) == (
        "int4",
        48,
    )
    train("aware", *aware, flags=["--resume"])
    assert_identical(nnjax.load(tmp_path / "aware"), model)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["quantize.format=int9"], "quantize: unknown format"),
        (["quantize.target=tflm"], "quantize.format is missing"),
        (["prune.sparsity=0.5", "prune.end=49"], "the run has 48"),
        (["prune.sparsity=0.5", "quantize.format=int8", "quantize.when=before"], "prune.when"),
    ],
)
def test_a_mistake_shows_before_training(train, tmp_path, overrides, message):
    assert message in train("run", *overrides, status=2).err
    assert not (tmp_path / "run").exists()
