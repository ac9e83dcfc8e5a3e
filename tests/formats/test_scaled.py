"""float8, the microscaling formats and nf4, against ml_dtypes, their specifications and gguf."""

import statistics

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.formats.minifloat import E2M1, E4M3, E5M2
from tests.interop.tflite.random_networks import assert_files_match
from tests.support import SCALED_FORMATS, assert_identical, normal

ELEMENTS = {"float8_e4m3fn": E4M3, "float8_e5m2": E5M2, "float4_e2m1fn": E2M1}


def spread(inputs=96, units=7):
    """Units of very different sizes, one of zeros, and one of bfloat16 values with many ties."""
    values = normal(inputs, units) ** 3 * np.float32([1, 1e-30, 1e30, 0, 1, 1e-3, 300])[:units]
    values[:, 4] = values[:, 4].astype(ml_dtypes.bfloat16)
    return values


def cast(values, dtype):
    return values.astype(dtype).astype(np.float64)


@pytest.mark.parametrize("name", ELEMENTS)
def test_elements_equal_ml_dtypes_at_every_value_and_every_tie(name):
    element, dtype = ELEMENTS[name], getattr(ml_dtypes, name)
    expected = np.arange(2**element.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    np.testing.assert_array_equal(element.levels, np.where(np.isinf(expected), np.nan, expected))
    levels = np.unique(expected[np.isfinite(expected)])
    ties = (levels[1:] + levels[:-1]) / 2
    values = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    for encode in (element.encode, jax.jit(element.encode)):
        np.testing.assert_array_equal(encode(values), values.astype(dtype).view(np.uint8))


@pytest.mark.parametrize("format", SCALED_FORMATS[:2])
def test_float8_is_a_cast_after_the_smallest_power_of_two_that_fits(format):
    values, dtype = np.delete(spread(), 3, 1), getattr(ml_dtypes, format)
    ratio = np.abs(values).max(0).astype(float) / float(ml_dtypes.finfo(dtype).max)
    scale = 2 ** np.ceil(np.log2(ratio))
    weight = nnjax.encode(values, format)
    np.testing.assert_array_equal(weight.to_arrays()["scale"], scale)
    np.testing.assert_allclose(weight.decode(), cast(values / scale, dtype) * scale, 0, 2**-126)

    given = normal(5, 3).astype(dtype)
    loaded = nnjax.from_arrays(format, (5, 3), {"codes": given, "scale": 0.3})
    np.testing.assert_array_equal(loaded.decode(), given.astype(np.float32) * np.float32(0.3))


@pytest.mark.parametrize(
    ("format", "dtype", "top_exponent"),
    [("mxfp8", ml_dtypes.float8_e4m3fn, 8), ("mxfp4", ml_dtypes.float4_e2m1fn, 2)],
)
def test_microscaling_follows_the_ocp_conversion(format, dtype, top_exponent):
    values, largest = spread(75), float(ml_dtypes.finfo(dtype).max)
    values[:32, 0] = np.linspace(-1.999, 1.999, 32)  # the ends saturate
    values[32:64, 0] = 2.0**-126 * (1 + np.arange(32) % 2)  # the scale is the smallest
    expected = []
    for block in np.split(values.astype(float), [32, 64]):
        with np.errstate(divide="ignore"):
            exponent = np.floor(np.log2(np.abs(block).max(0))) - top_exponent
        scale = 2 ** np.maximum(exponent, -127)
        expected.append(cast(np.clip(block / scale, -largest, largest), dtype) * scale)
    np.testing.assert_array_equal(nnjax.encode(values, format).decode(), np.concatenate(expected))


def test_mxfp4_has_the_bytes_of_gguf_and_reads_any():
    kind, values = gguf.GGMLQuantizationType.MXFP4, np.delete(spread(), 4, 1)
    blocks = nnjax.encode(values, "mxfp4").to_arrays()["blocks"]
    np.testing.assert_array_equal(blocks, gguf.quantize(values.T, kind))
    blocks = np.random.default_rng(0).integers(2, 253, (20, 3 * 17), np.uint8)
    weight = nnjax.from_arrays("mxfp4", (96, 20), {"blocks": blocks})
    np.testing.assert_array_equal(weight.decode(), gguf.dequantize(blocks, kind).T)


def test_nf4_takes_the_nearest_quantile_of_the_normal_distribution():
    edge, quantile = 0.9677083, np.vectorize(statistics.NormalDist().inv_cdf)
    sides = [quantile(np.linspace(0.5, edge, count + 1)[1:]) for count in (7, 8)]
    levels = np.concatenate([-sides[0][::-1], [0], sides[1]]) / quantile(edge)
    values = normal(128, 3)
    blocks = values.T.reshape(-1, 64)
    scales = np.abs(blocks).max(1, keepdims=True)
    indices = np.abs((blocks / scales)[..., None] - levels).argmin(-1)
    weight = nnjax.encode(values, "nf4")
    np.testing.assert_allclose(weight.decode().T, (levels[indices] * scales).reshape(3, -1), 2e-6)
    pairs, arrays = indices.reshape(-1, 2), weight.to_arrays()
    np.testing.assert_array_equal(arrays["codes"], pairs[:, 0] << 4 | pairs[:, 1])
    np.testing.assert_array_equal(arrays["scales"], scales.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("format", SCALED_FORMATS)
def test_jit_gives_the_same_bits_and_passes_nan_on(format):
    @jax.jit
    def round_trip(values):
        weight = nnjax.encode(values, format)
        return weight, weight.decode(), nnjax.fully_connected(np.ones(75, np.float32), weight)

    values = spread(75)
    values[0, 0], values[:, 1] = np.finfo(np.float32).max, values[:, 1] * 1e-8
    weight = nnjax.encode(values, format)
    assert_identical(round_trip(values)[:2], (weight, weight.decode()))
    assert np.isfinite(weight.decode()).all()
    values[70, 5] = np.nan
    _, decoded, y = round_trip(values)
    assert np.isnan(decoded[70, 5])
    assert np.isnan(y).nonzero()[0].tolist() == [5]
    with pytest.raises(nnjax.NnjaxError, match="must be finite"):
        nnjax.encode(values, format)


@pytest.fixture(scope="module")
def model():
    """A layer in each format. Neither the kernel nor the last weight fills its blocks."""
    network = nn.Sequential(
        nn.Conv(4, (3, 3), padding="same", name="kernel"),
        nn.Flatten(),
        *(nn.FullyConnected(40, activation="tanh", name=name) for name in reversed(SCALED_FORMATS)),
    )
    formats = {"kernel": "mxfp4"} | {name: name for name in SCALED_FORMATS}
    return nnjax.quantize(nnjax.Model.create(network, normal(1, 4, 4, 2)), formats)


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_model_comes_back_from_its_file(model, suffix, tmp_path):
    nnjax.export(model, path := tmp_path / f"model.{suffix}")
    assert_identical(nnjax.load(path), model)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tflm", "litert"])
def test_a_runtime_gives_the_models_numbers(model, target):
    assert_files_match(target, [model])


BYTES = np.zeros((3, 2), np.uint8)


@pytest.mark.parametrize(
    ("format", "arrays", "message"),
    [
        ("float8_e4m3fn", {"codes": BYTES + 0x7F, "scale": 1.0}, "codes holds NaN"),
        ("float8_e5m2", {"codes": BYTES + 0xFC, "scale": 1.0}, "or an infinity"),
        ("float8_e5m2", {"codes": BYTES, "scale": -1.0}, "negative"),
        ("float8_e5m2", {"codes": BYTES.view(ml_dtypes.float8_e4m3fn), "scale": 1.0}, "codes is"),
        ("mxfp8", {"codes": BYTES, "scales": [[1], [255]]}, "scale holds 255"),
        ("mxfp4", {"blocks": np.full((2, 17), 255)}, "scale holds 255"),
        ("mxfp4", {"blocks": np.zeros((2, 18), np.uint8)}, r"must be \(2, 17\)"),
        ("nf4", {"codes": [0, 0, 0], "scales": [1.0, np.inf]}, "must be finite"),
    ],
)
def test_arrays_that_are_not_finite_or_do_not_fit_are_refused(format, arrays, message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        nnjax.from_arrays(format, (3, 2), arrays)
