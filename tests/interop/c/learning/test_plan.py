"""What exporting a model that learns refuses, keeps out of RAM, and verifies."""

import re

import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.c import verification
from nnjax.interop.c.export import to_c
from nnjax.interop.c.footprint import footprint
from tests.interop.c.learning.cases import Case, dense, quantized
from tests.interop.c.toolchains import needs
from tests.support import normal

SMALL = Case(dense(last="softmax"), (5,), "last 1")


@pytest.fixture(scope="module")
def wide():
    hidden = (nn.FullyConnected(256, activation="relu", name=name) for name in ("a", "b"))
    return Case(nn.Sequential(*hidden, nn.FullyConnected(4)), (64,), "", convert=quantized()).model


@pytest.mark.parametrize(
    ("learn", "values"),
    [("last 1", 257 * 4), ("biases", 516), ({"b/weight": "units 8:16"}, 256 * 8)],
)
def test_only_what_trains_is_in_ram_and_the_rest_stays_int8(wide, learn, values):
    generated = to_c(wide, "m", learn=learn, optimizer="sgd", loss="mse")
    assert generated.learning.values == values
    assert generated.arena_bytes < 2 * 4 * values + 3 * 4 * 256
    assert max(map(int, re.findall(r"static const float \w+\[(\d+)\]", generated.source))) <= 256


@pytest.mark.parametrize(
    ("format", "sparsity", "bytes_each"),
    [
        ("int4", 0, 0.5),
        ("float16", 0, 2),
        ("bfloat16", 0, 2),
        ("float32", 0.8, 1),
        ("int8", 0.8, 0.4),
    ],
)
def test_frozen_weights_stay_compressed(format, sparsity, bytes_each):
    model = nnjax.Model.create(nn.FullyConnected(512), normal(1, 64))
    model = nnjax.quantize(nnjax.prune(model, sparsity) if sparsity else model, format)
    generated = to_c(model, "m", learn="biases", loss="mse")
    constants = sum(layer.constant_bytes for layer in generated.layers)
    assert constants < 64 * 512 * bytes_each + 4 * 512 + 1024


def test_the_backward_pass_stops_at_the_first_trained_layer(wide):
    source = to_c(wide, "m", learn="last 1", loss="mse").source
    assert "filter_weight_gradient_int8(" in source
    assert "input_gradient" not in source


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learn": "lora 2"}, "does not train LoRA"),
        ({"learn": "last 9"}, "learn: .* more layers than the 3"),
        ({"learn": "all", "optimizer": "lion"}, "optimiser for a board 'lion'"),
        ({"learn": "all", "optimizer": optax.adam(0.1)}, "cannot run Python"),
        ({"learn": "all", "optimizer": {"momentum": 0.9}}, "setting of adam 'momentum'"),
        ({"learn": "all", "optimizer": {"learning_rate": 0}}, "positive number"),
        ({"learn": "all", "optimizer": {"type": "sgd", "momentum": 1}}, "below 1"),
        ({"learn": "all", "loss": optax.l2_loss}, "needs a built-in loss"),
        ({"learn": "all", "loss": "binary_cross_entropy"}, "ends in probabilities"),
        ({"optimizer": "sgd"}, "no use here"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        nnjax.export(SMALL.model, tmp_path / "m.c", **options)
    assert not list(tmp_path.iterdir())


def test_a_layer_without_a_backward_pass_is_refused_by_name_unless_it_is_in_front():
    network = nn.Sequential(nn.Conv(2, 1), nn.GRU(2, name="memory"), nn.FullyConnected(2))
    model = nnjax.Model.create(network, normal(1, 3, 2))
    with pytest.raises(nnjax.NnjaxError, match=r"no backward pass in C:\n  memory \(GRU\)\n"):
        to_c(model, "m", learn={"conv": "all"}, loss="mse")
    assert "m_learn(" in to_c(model, "m", learn="last 1", loss="mse").header


def test_the_command_keeps_the_model_that_it_quantises(tmp_path, cli):
    nnjax.export(SMALL.model, source := tmp_path / "m.safetensors")
    np.save(data := tmp_path / "x.npy", SMALL.x)
    flags = "--learn", "biases", "--format", "int8", "--calibration", data, "--io", "integer"
    kept = cli("export", source, tmp_path / "m.c", *flags, "--json").json["quantized_model"]
    assert "typedef int8_t m_input_t;" in (tmp_path / "m.h").read_text()
    header = to_c(nnjax.load(kept), "m", learn="biases").learning.header
    assert all(str(word) in (tmp_path / "m.c").read_text() for word in header)


@pytest.mark.slow
@needs("host")
def test_the_command_verifies_learning(tmp_path, cli):
    nnjax.export(SMALL.model, source := tmp_path / "m.safetensors")
    flags = "--learn", "head", "--learn", "hidden=biases", "--momentum", 0.5, "--verify", "--json"
    result = cli("export", source, tmp_path / "own.c", *flags).json
    assert (result["learnt_values"], result["learning_steps"], result["mismatches"]) == (31, 8, 0)
    assert result["optimizer"] == "optax.sgd(learning_rate=0.0015, momentum=0.5)"
    assert "only plain C" in cli("export", source, tmp_path / "m.tflite", *flags, status=2).err


@pytest.mark.slow
@needs("cortex-m4")
def test_the_footprint_counts_a_step_and_blames_it():
    found = footprint(SMALL.generated("m"), "cortex-m4")
    assert found.learning_instructions > found.total("instructions")
    assert "a step of learning needs" in next(found.excesses(found.ram - 1, None))
    assert "Even without the arena" in next(found.excesses(found.stack, None))


@pytest.mark.slow
@needs("host")
def test_verifying_finds_a_wrong_gradient():
    generated = SMALL.generated("m")
    source = generated.source.replace("+= value * slopes[unit]", "-= value * slopes[unit]")
    object.__setattr__(generated, "source", source)
    with pytest.raises(nnjax.NnjaxError, match="steps of learning end"):
        verification.verify(generated, data=np.asarray(SMALL.x))
