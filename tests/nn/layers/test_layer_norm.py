"""Layer norm is quantised and exported through its `expand` alone."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.compress.integer_io import with_integer_io
from nnjax.graph.expand import expand
from nnjax.graph.ir import flatten
from nnjax.interop.tflite.interpreters import RuntimeJob
from tests.support import ROOT, assert_close, assert_identical, fit, normal, quick_jit
from tests.targets.runners import imported, require_runtime, run_files

RANDOM = {"scale_initializer": "normal", "bias_initializer": "normal"}


def rows(count, width, spread=10, seed=0):
    """Rows whose standard deviations lie up to `spread` times apart. The first is all zeros."""
    sizes = np.append(0, np.geomspace(1 / spread, 1, count - 1))
    return np.float32(normal(count, width, seed=seed) * sizes[:, None])


def in_float64(x, axes=-1, epsilon=1e-5):
    x = np.float64(x) - np.float64(x).mean(axes, keepdims=True)
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)


def float_ops(model):
    ops = flatten(model)
    return [op.name for op in ops if not (op.quantized or op.keeps_values or not op.inputs)]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(activation="relu", **RANDOM),
        nn.LayerNorm(axes=2, epsilon=0.3, activation="softmax", **RANDOM),
        nn.LayerNorm(axes=(1, 3), **RANDOM),
        nn.LayerNorm(axes=1, **RANDOM),
        nn.TimeDistributed(nn.LayerNorm(axes=(1, 2), **RANDOM)),
    ],
    ids=["last", "middle", "time and last", "time", "distributed"],
)
def test_the_expansion_has_the_same_outputs_and_gradients(layer):
    x = normal(4, 5, 3, 6) * np.float32([1e-3, 1, 1e3, 0])[:, None, None, None]
    model = nnjax.Model.create(layer, x)

    @quick_jit
    def measure(model):
        def loss(params):
            y = dataclasses.replace(model, params=params)(x, mask=[5, 3, 4, 2])
            return (y**2).sum(), y

        grads, y = jax.grad(loss, has_aux=True)(model.params)
        return y, [grad.ravel() for grad in jax.tree.leaves(grads)]

    assert_close(measure(expand(model)), measure(model))


NORM = nn.LayerNorm(**RANDOM)
# In each, padding has left the leading axes before the norm, and later layers need its mask.
REARRANGED = {
    "flatten": (nn.Flatten(), NORM, nn.Reshape((5, 6)), nn.AveragePool(2, stride=1)),
    "softmax": (nn.Flatten(), nn.LayerNorm(activation="softmax", **RANDOM)),
    "reshape": (nn.Reshape((3, 10)), NORM, nn.Reduce("mean", axes=(1, 2))),
    "permute": (nn.Permute([2, 1]), NORM, nn.Reduce("mean", axes=2)),
    "summed": (nn.Permute([2, 1]), nn.LayerNorm(axes=1, **RANDOM), nn.FullyConnected(2)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", REARRANGED)
def test_the_expansion_treats_rearranged_padding_as_the_layer_does(name):
    x = normal(4, 5, 6) + 2
    model = nnjax.Model.create(nn.Sequential(*REARRANGED[name]), x)
    assert_close(
        *quick_jit(lambda *ms: [m(x, mask=[5, 3, 1, 2]) for m in ms])(expand(model), model)
    )


@pytest.mark.slow
def test_int8_counts_flattened_padding_as_zeros_and_reloads(tmp_path):
    x, lengths = normal(16, 4, 3) + 2, np.arange(16) % 4 + 1
    model = nnjax.Model.create(nn.Sequential(nn.Flatten(), nn.LayerNorm()), x)
    small = nnjax.quantize(model, "int8", calibration=x, mask=lengths)
    assert float_ops(small) == []
    nnjax.export(small, path := tmp_path / "m.safetensors")
    real = (np.arange(4) < lengths[:, None]).repeat(3, 1)
    expected = in_float64(x.reshape(16, -1) * real) * real
    assert_close(nnjax.load(path)(x, mask=lengths), expected, 0.03)


@pytest.mark.slow
def test_int8_is_accurate_for_small_large_and_zero_rows():
    """Squaring these rows in int8 without rescaling them gives an error of about 0.3."""
    x = rows(200, 64)
    dense = nn.FullyConnected(64, weight_initializer="orthogonal")
    model = nnjax.Model.create(nn.Sequential(dense, nn.LayerNorm()), x)
    small = nnjax.quantize(model, "int8", calibration=x, target="tflm")
    assert float_ops(small) == []
    x = rows(200, 64, seed=1)[np.linspace(0, 199, 128).astype(int)]
    y = np.asarray(small(x))
    assert (y[0] == 0).all()
    assert (y - in_float64(x @ model.params["fully_connected"]["weight"])).std() < 0.07


@pytest.mark.slow
def test_it_stays_in_floats_where_int8_would_spoil_the_outputs():
    x = rows(128, 16, spread=1000)
    with pytest.warns(UserWarning, match="would spoil the outputs.*: layer_norm"):
        small = nnjax.quantize(nnjax.Model.create(nn.LayerNorm(), x), "int8", calibration=x)
    assert_close(small(x), in_float64(x))


@pytest.mark.slow
def test_it_stays_whole_if_an_operator_is_missing():
    x = normal(8, 3, 4)
    model = nnjax.Model.create(nn.Sequential(nn.Conv(4, 1), nn.LayerNorm()), x)
    with pytest.warns(UserWarning, match="compute in floats: layer_norm."):
        small = nnjax.quantize(model, "int8", calibration=x, target="onert")
    assert_identical(small.params["layer_norm"], model.params["layer_norm"])


@pytest.mark.slow
def test_a_float_format_by_pattern_keeps_it_in_floats():
    x = normal(8, 4)
    model = nnjax.Model.create(nn.Sequential(nn.FullyConnected(4), nn.LayerNorm()), x)
    with pytest.warns(UserWarning, match="compute in floats: layer_norm."):
        small = nnjax.quantize(model, {"*": "int8", "layer_norm": "float16"}, calibration=x)
    assert small.params["layer_norm"]["scale"].dtype == np.float16


@pytest.fixture(scope="module")
def sequences():
    x = rows(128 * 3, 8, spread=4).reshape(3, 128, 8).transpose(1, 0, 2)
    step = nn.Sequential(nn.FullyConnected(16), nn.LayerNorm(activation="relu", **RANDOM))
    network = nn.Sequential(nn.TimeDistributed(step, name="body"), nn.FullyConnected(3))
    return nnjax.Model.create(network, x), x


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tflm", "litert", "litert_reference", "onert"])
def test_it_exports_in_float32(sequences, target, tmp_path):
    require_runtime(target)
    model, x = sequences
    path = tmp_path / ("m.circle" if target == "onert" else "m.tflite")
    nnjax.export(model, path, target=target, verify=x[:8])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "int16"])
@pytest.mark.parametrize("target", ["tflm", "litert", "litert_arm"])
def test_the_runtimes_give_the_same_bits_with_no_float_operator(
    sequences, target, format, tmp_path
):
    model, x = sequences
    small = nnjax.quantize(model, format, calibration=x, target=target)
    nnjax.export(with_integer_io(small), path := tmp_path / "m.tflite")
    interpreter = imported("ai_edge_litert.interpreter").Interpreter(str(path))
    tensors, (output,) = interpreter.get_tensor_details(), interpreter.get_output_details()
    assert np.float32 not in {tensor["dtype"] for tensor in tensors}

    scale, zero_point = tensors[0]["quantization"]
    limits = np.iinfo(format)
    given = np.clip(np.round(x / scale) + zero_point, limits.min, limits.max).astype(format)
    ((theirs,),) = run_files(target, [RuntimeJob(path.read_bytes(), [given[:, None]])], 2**16)
    # With float inputs of this shape, `small` reuses the program that `quantize` has compiled.
    out_scale, out_zero_point = output["quantization"]
    found = np.round(small(np.float32((np.int32(given) - zero_point) * scale)) / out_scale)
    assert_identical((np.asarray(found) + out_zero_point).astype(format), theirs[:, 0])
    assert len(np.unique(theirs)) > 100
    assert_identical(nnjax.load(path)(given, target=target), theirs[:, 0])


@pytest.mark.slow
def test_the_quantised_layer_trains_by_its_old_names_reports_and_reloads(sequences, tmp_path):
    model, x = sequences
    small = nnjax.quantize(model, "int8", calibration=x, target="tflm")
    data = x, (x[..., 0] > 0).astype(int), np.arange(128) % 3 + 1
    run = fit(small, data, trainable={"layer_norm/scale": "all"}, batch_size=32, epochs=3)
    assert run.history[-1]["loss"] < run.history[0]["loss"]
    old, new = (m.params["body"]["layer_norm"] for m in (small, run.model))
    assert_identical(new["bias"], old["bias"])
    assert np.abs(new["scale"]["value"] - old["scale"]["value"]).max() > 0.01

    errors = {row["layer"]: row["output_error"] for row in nnjax.report(small, model, x).rows}
    assert 0 < errors["body/layer_norm/output"] < 0.05
    nnjax.export(run.model, tmp_path / "m.safetensors")
    assert_identical(nnjax.load(tmp_path / "m.safetensors"), run.model)


def digits():
    table = np.loadtxt(ROOT / "configs/data/digits.csv", delimiter=",", skiprows=1)
    x, y = np.float32(table[:, :-1] / 16), np.int32(table[:, -1])
    hidden = nn.FullyConnected(64), nn.LayerNorm(activation="relu")
    return nn.Sequential(*hidden, nn.FullyConnected(10)), (x[:1200], y[:1200]), (x[1200:], y[1200:])


def vowels():
    """A file has no mask, so the padding is part of the data: rows of zeros."""
    data = np.load(ROOT / "configs/data/japanese_vowels.npz")
    hidden = nn.Conv(32, 3, padding="same", use_bias=False), nn.LayerNorm(activation="relu")
    network = nn.Sequential(*hidden, nn.MeanOverTime(), nn.FullyConnected(9))
    return network, *((np.float32(data[f"x_{p}"]), data[f"y_{p}"]) for p in ("train", "test"))


@pytest.mark.accuracy
@pytest.mark.parametrize("task", [digits, vowels])
def test_int8_in_tflite_micro_is_within_a_point_of_float(task, tmp_path):
    require_runtime("tflm")
    network, train, (x, y) = task()
    options = {"optimizer": optax.adam(1e-2), "batch_size": 32, "epochs": 30}
    model = fit(nnjax.Model.create(network, x), train, **options).model
    small = nnjax.quantize(model, "int8", calibration=train[0], target="tflm")
    assert float_ops(small) == []
    nnjax.export(small, tmp_path / "m.tflite", verify=x)
    before, after = (float((m(x).argmax(-1) == y).mean()) for m in (model, small))
    assert before > 0.9
    assert after > before - 0.01
