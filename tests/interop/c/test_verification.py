"""Verifying notices wrong C, and then nothing is written."""

import dataclasses

import pytest

import nnjax
from nnjax import nn
from nnjax.interop.c import files, verification
from nnjax.interop.c.export import to_c
from nnjax.interop.tflite.exporter.verification import MismatchError
from tests.interop.c.toolchains import needs
from tests.interop.tflite.random_networks import filled
from tests.support import normal

X = normal(8, 6, 3)


@pytest.fixture(scope="module")
def model():
    network = nn.Conv(2, 3, padding="causal")
    return nnjax.quantize(filled(network, (6, 3)), "int8", calibration=X, io="integer")


def changed(generated, field, old, new):
    assert old in getattr(generated, field)
    head, _, tail = getattr(generated, field).rpartition(old)
    return dataclasses.replace(generated, **{field: head + new + tail})


@needs("host")
def test_one_wrong_bit_stops_the_export(model, tmp_path, monkeypatch):
    wrong = changed(to_c(model, "board"), "source", "return 0;", "output[5] ^= 1; return 0;")
    with monkeypatch.context() as patched:
        patched.setattr(files, "to_c", lambda *_, **__: wrong)
        with pytest.raises(MismatchError, match=r"8 mismatches in 96 outputs.* by up to 1,"):
            nnjax.export(model, tmp_path / "board.c", verify=X)
    assert list(tmp_path.iterdir()) == []
    nnjax.export(model, tmp_path / "board.c", verify=X)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["board.c", "board.h"]


@needs("host")
def test_state_that_is_not_reset_is_noticed(model):
    generated = to_c(nnjax.streaming(model)[0], "own")
    calls = verification.verify(generated, "host", X).calls
    assert (calls.count, calls.stream) == (48, 6)
    start = "void own_reset(own_arena_t *arena) {"
    with pytest.raises(MismatchError):
        verification.verify(changed(generated, "source", start, start + "return;"), "host", X)


@needs("cortex-m0")
def test_a_stack_beyond_the_stated_one_is_noticed(model):
    deep = "{ volatile char a[4000]; a[0] = 0; } return 0;"
    with pytest.raises(MismatchError, match=r"uses 4,\d+ bytes of stack"):
        verification.verify(changed(to_c(model, "m"), "source", "return 0;", deep), "cortex-m0", X)


def test_a_model_for_another_runtime_is_warned_of(tmp_path):
    small = nnjax.quantize(
        filled(nn.FullyConnected(2), (6, 3)), "int8", calibration=X, target="litert"
    )
    with pytest.warns(match="quantised for litert"):
        nnjax.export(small, tmp_path / "m.c")
