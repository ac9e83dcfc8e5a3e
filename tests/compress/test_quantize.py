import dataclasses

import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.formats.encoded import format_of
from nnjax.nn.weights import named_weights
from tests.support import (
    assert_close,
    assert_identical,
    blobs,
    fit,
    normal,
    quant_of,
    span,
    two_layers,
)

X, Y = blobs()


def formats(model):
    return {name: format_of(weight.value) for name, weight in named_weights(model).items()}


@pytest.fixture(scope="module")
def residual():
    """Batch norms with real statistics: one that folds, and one that follows an activation."""
    network = nn.Graph(
        nn.Conv(4, 3, padding="same", use_bias=False, name="conv"),
        nn.BatchNorm(activation="relu", bias_initializer="normal", name="folds"),
        nn.Node(nn.Add(name="sum"), ["input", "folds"]),
        nn.BatchNorm(name="alone"),
        nn.MaxPool(2, name="pool"),
        nn.Flatten(),
        nn.FullyConnected(3, activation="softmax", name="head"),
    )
    x = 1 + 2 * normal(40, 6, 4)
    return fit(nnjax.Model.create(network, x), (x, Y), epochs=4).model, x


@pytest.mark.slow
def test_folding_batch_norm_changes_no_output(residual):
    model, x = residual
    folded = nnjax.quantize(model, "float32")
    assert set(folded.params) == {"conv", "alone", "head"}
    assert_close(folded(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(("format", "tolerance"), [("int8", 0.1), ("uint8", 0.1), ("int16", 0.03)])
def test_integer_models_stay_close_and_the_report_lists_every_layer(
    residual, format, tolerance, tmp_path
):
    model, x = residual
    small = nnjax.quantize(model, format, calibration=x)
    assert_close(small(x), model(x), tolerance)
    rows = {row["layer"]: row for row in nnjax.report(small, model, x).rows}
    assert {name: row["activations"] for name, row in rows.items()} == dict.fromkeys(
        ["conv", "sum", "alone", "pool", "head"], format
    )
    error = np.linalg.norm(small(x) - model(x)) / np.linalg.norm(model(x))
    np.testing.assert_allclose(rows["head"]["output_error"], error, rtol=1e-4)
    assert 0 < rows["conv"]["weight_error"] < 0.01
    nnjax.export(small, tmp_path / "m.safetensors")
    assert_identical(nnjax.load(tmp_path / "m.safetensors"), small)


@pytest.mark.slow
def test_with_integer_io_the_caller_standardises():
    network = nn.Sequential(nn.Standardize(), nn.FullyConnected(3, name="head"))
    x = X * [1, 10, 100, 1000]
    model = fit(nnjax.Model.create(network, x), (x, Y)).model
    floats, codes = (
        nnjax.quantize(model, "int8", calibration=x, io=io) for io in ("float", "integer")
    )
    (sx, zx), (sy, zy) = quant_of(codes, "head", "input_0"), quant_of(codes, "head", "result")
    given = np.clip(np.round((x - x.mean(0)) / x.std(0) / sx) + zx, -128, 127).astype(np.int8)
    assert_identical(codes(given), codes(x))
    assert_close(sy * (np.int32(codes(given)) - zy), floats(x))
    tuned = fit(codes, (given, Y)).model
    assert (quant_of(tuned, "head", "input_0"), quant_of(tuned, "head", "result")) == (
        (sx, zx),
        (sy, zy),
    )


def test_methods_clip_outliers_and_padding_has_no_say():
    x = np.random.default_rng(0).laplace(size=(300, 100, 4)).astype(np.float32)
    x[0, 0, 0], x[1, 50:] = 100, np.nan
    lengths = np.where(np.arange(300) == 1, 50, 100)
    model, real = nnjax.Model.create(nn.FullyConnected(1), x), x[np.isfinite(x)]
    spans = {
        method: span(
            nnjax.quantize(model, "int8", calibration=x, mask=lengths, method=method), "", "input_0"
        )
        for method in ("min_max", "percentile", "least_error")
    }

    def error(low, high):
        step = (high - low) / 255
        return np.square(np.round(real.clip(low, high) / step) * step - real).mean()

    assert_close(spans["min_max"], np.array([real.min(), 100]), 0.005)
    assert_close(spans["percentile"], np.quantile(real, [1e-4, 1 - 1e-4]), 0.02)
    assert error(*spans["least_error"]) < min(error(*spans["min_max"]), error(*spans["percentile"]))


@pytest.mark.slow
def test_formats_mix_and_none_stays_float_in_silence():
    network = nn.Sequential(*(nn.FullyConnected(n, name=name) for n, name in [(32, "a"), (3, "b")]))
    model = nnjax.Model.create(network, X)
    with pytest.warns(UserWarning, match="a/weight: q4_0 needs a multiple of 32 inputs"):
        assert formats(nnjax.quantize(model, "q4_0"))["b/weight"] == "q4_0"
    with pytest.raises(nnjax.NnjaxError, match="a/weight: q4_0 needs"):
        nnjax.quantize(model, {"a": "q4_0"})
    mixed = nnjax.quantize(model, {"a": "int8", "b": "q8_0"}, calibration=X)
    lines = repr(nnjax.report(mixed, model)).splitlines()
    assert [line.split()[:3] for line in lines[1:3]] == [
        ["a", "int8", "int8"],
        ["b", "q8_0", "int8"],
    ]
    assert_close(mixed(X), model(X), 0.03)
    with pytest.warns(UserWarning, match="compute in floats: function"):
        nnjax.quantize(two_layers(lambda x: x**2), "int8", calibration=X)


@pytest.mark.slow
def test_a_target_picks_the_scales_that_it_runs_and_refuses_what_it_lacks():
    small = nnjax.quantize(two_layers(), "int4", calibration=X, target="tflm")
    assert small.params["head"]["weight"].per_tensor
    assert_identical(small(X), small(X, target="tflm"))
    with pytest.raises(nnjax.NnjaxError, match=r"weight: .* onert.* uint8 by uint8"):
        nnjax.quantize(two_layers(), "int8", calibration=X, target="onert")


@pytest.mark.slow
def test_joined_tensors_share_a_scale_unless_an_operator_imposes_one():
    network = nn.Graph(
        nn.FullyConnected(2, name="a"),
        nn.Node(nn.FullyConnected(2, activation="sigmoid", name="b"), "input"),
        nn.Node(nn.Concatenate(name="both"), ["a", "b", "input"]),
    )
    model = nnjax.Model.create(network, X)
    small = nnjax.quantize(model, "int8", calibration=X)
    assert (
        quant_of(small, "a", "result")
        == quant_of(small, "both", "result")
        == quant_of(small, "b", "input_0")
    )
    assert quant_of(small, "b", "activated") == (1 / 256, -128)
    assert_close(small(X, target="tflm"), model(X), 0.02)


def test_a_unit_with_vanished_weights_keeps_its_bias():
    model = nnjax.Model.create(nn.FullyConnected(2, bias_initializer="ones"), X)
    params = model.params | {"weight": model.params["weight"] * np.float32([1, 1e-12])}
    model = dataclasses.replace(model, params=params)
    assert_close(nnjax.quantize(model, "int8", calibration=X)(X), model(X), 0.02)


@pytest.mark.slow
def test_tensors_that_share_a_range_widen_together():
    start = nnjax.quantize(two_layers(), "int8", calibration=X / 10)
    model = fit(start).model
    assert_close(span(model, "hidden", "input_0"), np.array([X.min(), X.max()]), 0.01)
    assert quant_of(model, "hidden", "result") == quant_of(model, "head", "input_0")
    assert quant_of(model, "hidden", "result") != quant_of(start, "hidden", "result")


@pytest.mark.slow
def test_distribution_half_precision_partial_and_aware_training_and_export_together(tmp_path):
    body = nn.Sequential(
        nn.FullyConnected(8, activation="relu", name="a"), nn.FullyConnected(3, name="b")
    )
    data = X.reshape(8, 5, 4), Y.reshape(8, 5)
    model = nnjax.Model.create(nn.TimeDistributed(body), data[0])
    start = nnjax.quantize(model, "int8", calibration=data[0], target="tflm")
    options = {"precision": "float16", "trainable": "last 1", "optimizer": optax.adam(0.05)}
    run = fit(start, data, epochs=60, **options)
    assert run.history[-1]["accuracy"] > 0.9 > run.history[0]["accuracy"]
    assert_identical(run.model.params["a"]["weight"], start.params["a"]["weight"])
    pytest.importorskip("tflite_micro")
    nnjax.export(run.model, tmp_path / "m.tflite", verify=data[0])
    assert_identical(nnjax.load(tmp_path / "m.tflite")(data[0], target="tflm"), run.model(data[0]))


def int8(model=None, **options):
    return nnjax.quantize(model or two_layers(), "int8", **{"calibration": X} | options)


MISTAKES = {
    "Did you mean 'int8'": lambda: nnjax.quantize(two_layers(), "in8"),
    "matches nothing": lambda: nnjax.quantize(two_layers(), {"tail": "int8"}),
    "selects no matrix": lambda: nnjax.quantize(two_layers(), {"bias": "int8"}),
    "need data": lambda: nnjax.quantize(two_layers(), "int16"),
    "calibration: found 2 arrays.*no labels": lambda: int8(calibration=(X, Y)),
    "calibration: the inputs have shape": lambda: int8(calibration=X[0]),
    "at least one": lambda: int8(calibration=X[:0]),
    r"inputs\[0, 0\] is nan": lambda: int8(calibration=X * np.nan),
    "already compute on integers: hidden, head": lambda: int8(int8()),
    "needs integer layers at both ends": lambda: int8(calibration=None, io="integer"),
    "unknown method": lambda: int8(method="entropy"),
    "it is quantised": lambda: nnjax.prune(int8(), 0.5),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        MISTAKES[message]()


def test_a_container_with_an_apply_of_its_own_is_refused(tmp_path):
    class _Skip(nn.Sequential):
        def apply(self, params, state, x, *, ctx):
            return x + super().apply(params, state, x, ctx=ctx)[0], state

    model = two_layers(_Skip(nn.FullyConnected(8), name="block"))
    for verb in (int8, lambda model: nnjax.export(model, tmp_path / "m.tflite")):
        with pytest.raises(nnjax.NnjaxError, match="block: _Skip has an apply of its own"):
            verb(model)
