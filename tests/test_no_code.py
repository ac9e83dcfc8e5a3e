"""A model file runs no code. A run folder's config does, only with --trust-code."""

import json
from pathlib import Path

import numpy as np
import pytest

import nnjax
from tests.fuzz.containers import with_description
from tests.support import ROOT, blobs, two_layers

CODE = """
import pathlib
import numpy as np

pathlib.Path(__file__).with_name("ran").touch()

def loss(outputs, labels):
    return outputs.sum(-1)

def data():
    return np.ones((8, 4), np.float32), np.zeros(8, np.int32)

def network():
    raise AssertionError("only training calls this")
"""
CONFIG = """
data.train = "../code.py:data"
model.function = "../code.py:network"
train.loss = "../code.py:loss"
"""


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """A run folder whose config names code for all that it can."""
    monkeypatch.chdir(tmp_path)
    Path("code.py").write_text(CODE)
    nnjax.export(two_layers(), "run/model.safetensors")
    Path("run/config.toml").write_text(CONFIG)
    np.savez("d.npz", **dict(zip("xy", blobs(8), strict=True)))
    return (tmp_path / "ran").exists


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("command", "runs_code"),
    [
        ("inspect run", False),
        ("predict run d.npz --out p.npy", False),
        ("export run m.tflite", False),
        ("export run m.tflite --format int8 --calibration d.npz", False),
        ("eval run d.npz --loss cross_entropy", False),
        ("eval run/model.safetensors d.npz --loss cross_entropy", False),
        ("eval run d.npz", True),
        ("export run m.tflite --format int8", True),
    ],
)
def test_a_run_folders_code_runs_only_if_it_is_needed_and_trusted(command, runs_code, ran, cli):
    refusal = cli(*command.split(), status=2 if runs_code else 0).err
    assert not ran()
    if runs_code:
        assert str(Path("code.py").resolve()) in refusal and "--trust-code" in refusal
    cli(*command.split(), "--trust-code")
    assert ran() == runs_code


def test_a_damaged_model_does_not_bring_the_configs_code_in(ran, cli):
    Path("run/model.safetensors").write_bytes(b"damage")
    assert "damaged" in cli("inspect", "run", status=2).err
    assert not ran()


def test_only_the_command_imports_a_folders_code_for_an_unknown_layer(ran, cli):
    path = Path("run/model.safetensors")
    path.write_bytes(with_description(path, lambda text: text.replace("fully_connected", "mine")))
    with pytest.raises(nnjax.NnjaxError, match="must be imported"):
        nnjax.load("run")
    cli("inspect", path, status=2)
    for command in ["inspect run", "predict run d.npz --out p.npy", "export run m.tflite"]:
        assert "code.py" in cli(*command.split(), status=2).err
    assert not ran()
    cli("inspect", "run", "--trust-code", status=2)
    assert ran()


def test_an_unknown_format_does_not_bring_the_configs_code_in(ran, cli):
    assert "code.py" in cli("export", "run", "m.gguf", "--format", "mine", status=2).err
    assert not ran()


@pytest.mark.parametrize("loss", ["code.py:loss", ["mse", "code:loss"]])
@pytest.mark.parametrize("name", ["pruned.safetensors", "quantized.gguf", "codes.tflite"])
def test_a_model_file_cannot_name_code_as_its_loss(name, loss, ran, cli):
    def naming_code(text):
        return json.dumps(json.loads(text) | {"task": {"loss": loss}})

    Path(name).write_bytes(with_description(ROOT / "tests/fixtures/models_1" / name, naming_code))
    assert "only built-in" in cli("eval", name, "d.npz", status=2).err
    assert not ran()


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz"])
def test_pickled_data_is_not_unpickled(name, ran, cli, tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (np.save if name.endswith("npy") else np.savez)(name, np.array([Touching()]))
    cli("predict", "run", name, "--out", "p.npy", status=2)
    assert not ran()
