"""What `fit` does to the ranges, scales and biases of a calibrated model."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from tests.support import assert_close, assert_identical, normal

LINE = np.linspace(-1, 1, 32, dtype=np.float32)[:, None]


def dense(weight, bias):
    model = nnjax.Model.create(nn.FullyConnected(len(bias)), np.zeros((1, len(weight))))
    params = {"weight": jnp.float32(np.array(weight)), "bias": jnp.float32(np.array(bias))}
    return dataclasses.replace(model, params=params)


def fit(model, x, y, optimizer, **options):
    return nnjax.fit(model, (x, y), loss="mse", optimizer=optimizer, **options).model


def span(state):
    return (np.array([-128, 127]) - int(state["zero_point"])) * float(state["scale"])


def with_rare_value(value):
    x = np.random.default_rng(0).uniform(-1, 1, (256, 1)).astype(np.float32)
    x[100] = value
    return x


def test_a_rare_value_survives_training():
    x = with_rare_value(8)
    small = nnjax.quantize(dense([[1]], [0]), "int8", calibration=x)
    trained = fit(small, x, x, optax.adam(1e-4), batch_size=8, epochs=2)
    assert_close(trained(x), x, 0.005)


@pytest.mark.slow
@pytest.mark.parametrize("ranges", ["moving", "fixed"])
def test_data_that_lacks_the_rare_values_narrows_no_range(ranges):
    small = nnjax.quantize(dense([[1]], [0]), "int8", calibration=8 * LINE, ranges=ranges)
    trained = fit(small, LINE, LINE + 0.1, optax.sgd(0.1), epochs=20, validation=(99 * LINE, LINE))
    assert trained.params["bias"] > 0.05
    for tensor in ("input_0", "result"):
        assert_identical(span(trained.state[tensor]), span(small.state[tensor]))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "uint8", "int16"])
def test_ranges_widen_as_the_weights_grow_and_cover_the_rare_value(format):
    x = with_rare_value(8)
    small = nnjax.quantize(dense([[1]], [0]), format, calibration=x)
    trained = fit(small, x, 3 * x, optax.sgd(0.05), epochs=30)
    assert_close(trained(x), 3 * x, 0.01)


@pytest.mark.slow
def test_ranges_that_clip_outliers_follow_the_weights_and_still_clip_them():
    x = normal(20_000, 4)
    x[0, 0] = 100
    small = nnjax.quantize(dense(np.eye(4), [0] * 4), "int8", calibration=x, method="percentile")
    trained = fit(small, x, 3 * x.clip(-4, 4), optax.sgd(0.1), batch_size=100, epochs=2)
    assert_identical(span(trained.state["input_0"]), span(small.state["input_0"]))
    assert_close(span(trained.state["result"]), 3 * span(small.state["result"]), 0.15)
    assert np.sqrt(np.mean((trained(x[1:]) - 3 * x[1:]) ** 2)) < 0.1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("format", "scales", "weights", "trainable"),
    [
        ("int8", "per_unit", [1, 0], "all"),
        ("int8", "per_tensor", [0, 0], "all"),
        ("int8", "per_unit", [1, 1e-12], "biases"),
        ("int4", "per_unit", [1, 0], "second half"),
        ("uint8", "per_tensor", [0, 0], "all"),
        ("int16", "per_unit", [1, 1e-6], "all"),
    ],
)
@pytest.mark.parametrize("bias", [2, 0], ids=["keeps", "learns"])
def test_the_bias_of_a_pruned_or_tiny_unit(format, scales, weights, trainable, bias):
    model = dense([weights], [2.5, bias])
    model = dataclasses.replace(model, pruned=("weight",) * (0 in weights))
    small = nnjax.quantize(model, format, calibration=LINE, scales=scales)
    wanted = LINE * np.float32([weights]) + np.float32([2.5, 2])
    trained = fit(small, LINE, wanted, optax.sgd(0.3), epochs=30, trainable=trainable)
    assert_close(trained(LINE), wanted, 0.01)


@pytest.mark.slow
def test_a_batch_norm_between_integer_layers_keeps_the_statistics_that_calibration_saw():
    network = nn.Sequential(
        nn.FullyConnected(4, activation="relu"), nn.BatchNorm(name="norm"), nn.FullyConnected(1)
    )
    with pytest.warns(UserWarning, match="compute in floats: norm"):
        small = nnjax.quantize(
            nnjax.Model.create(network, LINE), {"*": "int8", "norm": "float32"}, calibration=LINE
        )
    trained = fit(small, LINE, LINE, optax.sgd(0.1), epochs=3)
    assert_identical(trained.state["norm"], small.state["norm"])
    assert (trained.params["norm"]["bias"] != 0).any()


@pytest.mark.slow
@pytest.mark.parametrize("between", [[], [nn.AveragePool(1)]], ids=["directly", "through a pool"])
def test_values_that_dropout_enlarges_are_not_clipped(between):
    layers = nn.Activation("tanh"), nn.Dropout(0.5), *between, nn.FullyConnected(1, name="head")
    x = np.repeat(3 * LINE, 64, 1)[:, None]
    model = nnjax.Model.create(nn.Sequential(*layers), x)
    mean = {"weight": jnp.full((64, 1), 1 / 64), "bias": jnp.zeros(1)}
    model = dataclasses.replace(model, params={"head": mean})
    small, y = nnjax.quantize(model, "int8", calibration=x), np.tanh(x[..., :1])
    trained = fit(small, x, y, optax.sgd(0.002), epochs=40, micro_batches=2)
    assert_close(trained(x), y, 0.05)


@pytest.mark.slow
def test_micro_batches_give_the_ranges_of_the_whole_batch():
    small = nnjax.quantize(dense([[1]], [0]), "int8", calibration=LINE / 4)
    whole, parts = (fit(small, LINE, -LINE, optax.sgd(0.1), micro_batches=n) for n in (1, 4))
    for tensor in ("input_0", "result"):
        assert_identical(span(parts.state[tensor]), span(whole.state[tensor]))
    assert_close(span(parts.state["input_0"]), np.array([-1, 1]), 0.01)


@pytest.mark.slow
def test_an_imported_model_is_unchanged_by_a_rate_of_0_and_keeps_a_tiny_units_bias(tmp_path):
    model = dense([[1, 0]], [0.3, 2])
    small = nnjax.quantize(model, "int8", calibration=LINE, target="litert")
    nnjax.export(small, tmp_path / "m.tflite")
    loaded, wanted = nnjax.load(tmp_path / "m.tflite"), np.asarray(model(LINE))
    assert_identical(fit(loaded, LINE, -wanted, optax.adam(0.0))(LINE), loaded(LINE))
    assert_close(fit(loaded, LINE, wanted, optax.sgd(0.01), epochs=5)(LINE), wanted, 0.01)
