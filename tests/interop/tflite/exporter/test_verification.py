"""Verifying finds what is wrong, says what is missing, and leaves no file behind."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.tflite import interpreters
from nnjax.interop.tflite.exporter import files, verification
from nnjax.interop.tflite.exporter.lowering import to_program
from tests.interop.tflite.random_networks import filled
from tests.support import normal
from tests.targets.runners import require_runtime

X = normal(20, 32)


@pytest.fixture(scope="module")
def floats():
    layers = nn.FullyConnected(32, activation="relu", name="a"), nn.FullyConnected(8, name="b")
    return filled(nn.Sequential(nn.Standardize(), *layers), (32,))


@pytest.fixture(scope="module")
def small(floats):
    return nnjax.quantize(floats, "int8", calibration=X)


@pytest.mark.slow
@pytest.mark.parametrize("io", ["float", "integer"])
@pytest.mark.parametrize("data", [True, X, jnp.asarray(X)], ids=lambda x: type(x).__name__)
def test_it_takes_any_inputs_that_the_model_does(small, tmp_path, data, io):
    require_runtime("tflm")
    file = files.export_for_runtime(small, tmp_path / "m.tflite", "tflm", io, data)
    assert (file.verified, file.tolerance) == (256 if data is True else 20, 0)


def test_one_wrong_step_fails_and_the_old_file_stays(small, tmp_path, monkeypatch):
    require_runtime("litert")

    def off_by_one(model, *arguments):
        remainder = model.state["b"]["bias_remainder"].at[3].add(100)
        state = model.state | {"b": model.state["b"] | {"bias_remainder": remainder}}
        return to_program(dataclasses.replace(model, state=state), *arguments)

    monkeypatch.setattr(files, "to_program", off_by_one)
    (tmp_path / "m.tflite").write_bytes(b"old")
    with pytest.raises(verification.MismatchError, match=r"m\.tflite: \d+ mismatches") as error:
        nnjax.export(small, tmp_path / "m.tflite", io="integer", verify=X)
    assert 0 < error.value.count <= len(X)
    assert "by up to 1," in str(error.value)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("m.tflite", b"old")]


@pytest.mark.parametrize("found", [[1, np.nan], [1, 2.001], [1, np.inf], [[1, 2]]])
def test_no_kind_of_difference_passes(found):
    with pytest.raises(verification.MismatchError):
        verification.require_match([np.float32([found])], [np.float32([[1, 2]])], 1e-4, "tflm")


def test_the_tolerance_follows_from_what_the_file_computes(floats, small):
    mixed = nnjax.quantize(floats, {"b": "int8"}, calibration=X)
    hybrid = nnjax.quantize(floats, "hybrid_int8")
    found = [
        verification.tolerance_of(to_program(m, "litert")) for m in (small, floats, mixed, hybrid)
    ]
    assert found == [0, verification.FLOAT_TOLERANCE, *[verification.ROUNDED_TOLERANCE] * 2]


def test_inputs_of_another_length_are_refused(tmp_path):
    require_runtime("litert")
    with pytest.raises(NnjaxError, match=r"the file takes \(batch, 2, 3\)"):
        nnjax.export(
            filled(nn.FullyConnected(4), (2, 3)), tmp_path / "m.tflite", verify=normal(4, 5, 3)
        )


@pytest.mark.parametrize(
    ("name", "extra"), [("m.tflite", "litert"), ("m.h", "tflm"), ("m.circle", "onert")]
)
def test_a_missing_runtime_is_named_with_its_extra(floats, tmp_path, monkeypatch, name, extra):
    monkeypatch.setattr(interpreters, "is_installed", lambda _: False)
    with pytest.raises(NnjaxError, match=rf'pip install -e "\.\[{extra}\]"'):
        nnjax.export(floats, tmp_path / name, verify=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("os.abort()", r"not verified: litert crashed \(Aborted\)"),
        ("print('no such kernel'); os._exit(0)", r"(?s)exited with status 0.*no such kernel"),
        ("os.kill(os.getpid(), signal.SIGILL)", "instructions that this processor lacks"),
    ],
)
def test_a_runtime_that_dies_is_no_success(floats, tmp_path, monkeypatch, program, message):
    require_runtime("litert")
    runner = tmp_path / "runner.py"
    runner.write_text(
        f"import os, signal, sys\nsys.stdout.reconfigure(line_buffering=True)\n{program}"
    )
    monkeypatch.setattr(interpreters, "_RUNNER", runner)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NnjaxError, match=message):
        nnjax.export(floats, "m.tflite", verify=True)
    assert not (tmp_path / "m.tflite").exists()


def test_ggml_is_verified_or_said_not_to_be(floats, tmp_path):
    require_runtime("onert")
    try:
        nnjax.export(nnjax.quantize(floats, "q8_0"), tmp_path / "m.circle", verify=X)
    except interpreters.UnfitProcessorError as error:
        assert "not verified" in str(error)
        assert list(tmp_path.iterdir()) == []
    else:
        assert (tmp_path / "m.circle").exists()
