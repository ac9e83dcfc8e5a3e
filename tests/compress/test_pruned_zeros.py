"""Pruned weights stay zero through formats, LoRA and files, and in training after each."""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.formats.encoded import as_float32, format_of
from nnjax.formats.registry import FORMATS
from nnjax.nn.weights import named_weights
from tests.interop.tflite.random_networks import filled
from tests.properties.compressed_networks import BUILT_IN
from tests.support import assert_close, normal

X = normal(16, 32)
SEQUENCES = normal(16, 5, 4)


def dense():
    layers = nn.FullyConnected(32, activation="tanh", name="a"), nn.FullyConnected(16, name="b")
    return filled(nn.Sequential(*layers), X.shape[1:])


def pruned():
    """Only the first layer is, so that the second shows what is free to move."""
    return nnjax.prune(dense(), {"a": 0.75})


def trained(model, x=X, **options):
    labels = normal(*model(x).shape)
    options = {"optimizer": optax.adam(0.03), "epochs": 3} | options
    return nnjax.fit(model, (x, labels), loss="mse", **options).model


def matrices(model):
    weights = named_weights(nnjax.merge_lora(model)).values()
    return [np.asarray(as_float32(w.value)).ravel() for w in weights if w.output_axis is not None]


def assert_zeros_stay(start, end):
    """In the first matrix, whose other weights have moved."""
    before, after = matrices(start)[0], matrices(end)[0]
    assert (before == 0).mean() == 0.75
    assert not after[before == 0].any()
    assert (after != before)[before != 0].mean() > 0.5
    assert (after == 0).mean() < 0.77


def through(file, model, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*holds them in float32")
        nnjax.export(model, file, **options)
    return nnjax.load(file)


@pytest.mark.sweep
@pytest.mark.parametrize("format", BUILT_IN)
def test_in_every_format(format):
    start = nnjax.quantize(pruned(), format)
    assert_zeros_stay(pruned(), trained(start))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"precision": {"compute": "float16", "weights": "int8"}},
        {"precision": {"weights": "bfloat16"}},
        {"optimizer": optax.chain(optax.adam(0.03), optax.add_noise(1e-6, 0, key=0))},
        {"optimizer": optax.contrib.muon(0.03)},
        {"trainable": "units 0:16", "precision": {"weights": "float32"}, "weight_decay": 0.1},
    ],
    ids=["int8 storage", "bfloat16 storage", "noise", "muon", "some units"],
)
def test_whatever_the_training_and_in_a_second_run(options):
    assert_zeros_stay(pruned(), trained(trained(pruned(), **options)))


@pytest.mark.slow
def test_zeros_of_a_weight_that_is_not_pruned_are_free():
    model = pruned()
    params = model.params | {"b": model.params["b"] | {"weight": jnp.zeros((32, 16))}}
    start = nnjax.quantize(dataclasses.replace(model, params=params), "float16")
    assert matrices(trained(start))[1].all()


@pytest.mark.slow
def test_a_kept_weight_that_only_rounds_to_zero_trains_on_in_a_calibrated_layer():
    model = nnjax.Model.create(nn.FullyConnected(1, use_bias=False), X[:, :3])
    weight = nnjax.encode(np.float32([[1], [0.01], [0]]), "sparse")
    small = nnjax.quantize(
        dataclasses.replace(model, params={"weight": weight}), "int4", calibration=X[:, :3]
    )
    assert not matrices(small)[0][1:].any()
    data = X[:, :3], X[:, :3].sum(1, keepdims=True)
    run = nnjax.fit(small, data, loss="mse", optimizer=optax.sgd(0.2), epochs=20)
    assert (matrices(run.model)[0] != 0).tolist() == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["sparse", "float16", "int8", "q8_0"])
def test_under_lora_and_after_merging_it(format, tmp_path):
    start = nnjax.quantize(pruned(), {"a": format})
    tuned = through(tmp_path / "m.safetensors", trained(start, trainable="lora 2"))
    merged = nnjax.merge_lora(tuned)
    assert_zeros_stay(start, merged)
    assert_close(merged(X), tuned(X), 0.01 if format == "q8_0" else 1e-5)
    assert (format_of(merged.params["a"]["weight"]) == "sparse") == (format == "sparse")
    assert_zeros_stay(start, trained(merged))
    assert_zeros_stay(start, trained(tuned))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format", "calibration", "target"),
    [
        ("m.safetensors", "int8", None, None),
        ("m.gguf", "q8_0", None, None),
        ("m.gguf", "int8", X, None),
        ("m.tflite", "int8", X, None),
        ("m.tflite", "int8", None, "litert"),
        ("m.tflite", "float16", None, "litert"),
        ("m.tflite", "hybrid_int8", None, "litert"),
        ("m.tflite", "sparse", None, "tflm"),
        ("m.tflite", "sparse", None, "litert"),
        ("m.circle", "q8_0", None, None),
        ("m.circle", "uint8", X, None),
    ],
    ids=lambda value: "calibrated" if value is X else str(value),
)
def test_through_a_file_and_through_a_second_one(name, format, calibration, target, tmp_path):
    small = nnjax.quantize(pruned(), {"a": format}, calibration=calibration)
    loaded = through(tmp_path / name, small, target=target)
    loaded = through(tmp_path / name, loaded, target=target)
    assert loaded.pruned == ("a/weight",)
    assert_zeros_stay(small, trained(loaded))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [nn.Conv(8, 2), nn.DepthwiseConv(4), nn.ConvTranspose(4, 2), nn.LSTM(4, bidirectional=True)],
    ids=lambda layer: layer.type_name,
)
def test_in_other_layers_through_lora_and_a_file(layer, tmp_path):
    start = nnjax.prune(filled(nn.Sequential(layer), SEQUENCES.shape[1:]), 0.75)
    tuned = trained(start, SEQUENCES, trainable="lora 2")
    assert_close(nnjax.merge_lora(tuned)(SEQUENCES), tuned(SEQUENCES))
    end = trained(through(tmp_path / "m.tflite", tuned, target="litert"), SEQUENCES)
    before, after = (sorted((w == 0).tolist() for w in matrices(own)) for own in (start, end))
    assert before == after


def test_a_gguf_file_of_weights_brings_its_own_pruning(tmp_path):
    nnjax.export(dense(), tmp_path / "m.safetensors")
    nnjax.export(nnjax.quantize(pruned(), "float16"), tmp_path / "m.gguf")
    loaded = nnjax.load(tmp_path / "m.safetensors", weights=tmp_path / "m.gguf")
    assert loaded.pruned == ("a/weight",)


@pytest.mark.slow
def test_after_gradual_pruning_without_a_call_of_prune():
    optimizer = nnjax.prune_gradually(optax.adam(0.01), dense(), {"a": 0.75}, end=2)
    start = trained(dense(), optimizer=optimizer)
    assert_zeros_stay(start, trained(start))
    assert nnjax.prune(dense(), {"a": 0.5}, structure="units").pruned == ()


def test_a_format_without_a_zero_is_refused(monkeypatch):
    monkeypatch.setitem(FORMATS, "signs", None)
    nnjax.register_format("signs", lambda m: {"up": m > 0}, lambda a, _: 2.0 * a["up"] - 1)
    with pytest.raises(nnjax.NnjaxError, match="a/weight: it is pruned, and signs turns its zeros"):
        nnjax.quantize(pruned(), {"a": "signs"})
    with pytest.raises(nnjax.NnjaxError, match="a/weight: it is pruned, and signs turns its zeros"):
        trained(pruned(), precision={"weights": {"a": "signs"}})
