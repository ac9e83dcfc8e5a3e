"""Prepared weights against the arrays that files hold."""

import jax
import numpy as np
import pytest

import nnjax
from nnjax.formats.registry import FORMATS
from tests.support import assert_identical, normal, weight_for

every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.sweep
@every_format
@pytest.mark.parametrize("size", [(3, 1), (403, 21)])
def test_a_weight_comes_back_from_its_arrays_and_is_at_most_2_percent_larger(format, size):
    weight = nnjax.encode(weight_for(format, *size), format)
    arrays = jax.tree.map(np.asarray, weight.to_arrays())
    assert_identical(nnjax.from_arrays(format, weight.shape, arrays), weight)
    in_file = sum(array.nbytes for array in arrays.values())
    padding = 16 * size[1] * (format == "mxfp4")  # a file fills each unit's last block
    assert in_file - padding <= weight.nbytes <= 1.02 * in_file


@pytest.mark.sweep
@every_format
def test_either_layout_gives_the_same_weight(format):
    values = weight_for(format, 32, 32)
    weight = nnjax.encode(values, format)
    assert_identical(nnjax.encode(values.T, format, layout="out_in"), weight)
    arrays = nnjax.encode(values.T, format, output_axis=0).to_arrays()
    assert_identical(nnjax.from_arrays(format, (32, 32), arrays, layout="out_in"), weight)


@pytest.mark.parametrize("format", ["sparse", "sparse_16x1", "sparse_1x4", "shuffled_16x1"])
def test_float32_formats_lose_nothing(format):
    for values in (weight_for(format, 9, 20), 0 * weight_for(format, 9, 20)):
        np.testing.assert_array_equal(nnjax.encode(values, format).decode(), values)


def test_shuffled_order():
    values = normal(5, 32)
    flat = nnjax.encode(values, "shuffled_16x1").to_arrays()["values"]
    assert flat[(1 * 5 + 3) * 16 + 7] == values[3, 16 + 7]


def test_a_sparse_weight_keeps_its_pattern():
    weight = nnjax.encode([[0, 2], [0, 0], [1, 3]], "sparse")
    assert jax.tree.map(lambda a: a.tolist(), weight.to_arrays()) == {
        "values": [1, 2, 3],
        "indices": [2, 0, 2],
        "segments": [0, 1, 3],
    }
    refilled = jax.jit(type(weight).encode_like)(weight, np.full((3, 2), 5.0))
    assert refilled.decode().tolist() == [[0, 5], [0, 0], [5, 5]]
    with pytest.raises(nnjax.NnjaxError, match="Encode it outside"):
        jax.jit(lambda w: nnjax.encode(w, "sparse"))(normal(2, 2))


def test_columns_past_the_range_of_uint16():
    values = np.zeros((70000, 1), np.float32)
    values[69999] = 2
    x = np.arange(70000, dtype=np.float32)
    assert nnjax.fully_connected(x, nnjax.encode(values, "sparse")) == 2 * 69999


@pytest.mark.parametrize("scales", ["per_tensor", "per_unit"])
def test_uint8_follows_the_formula(scales):
    values = normal(9, 4) + np.float32([0, 5, -5, 1])
    axis = 0 if scales == "per_unit" else None
    low, high = values.min(axis, initial=0), values.max(axis, initial=0)
    scale = (high - low) / np.float32(255)
    zero = np.round(-low / scale)
    arrays = nnjax.encode(values, "uint8", scales=scales).to_arrays()
    np.testing.assert_array_equal(arrays["zero_point"], np.ravel(zero))
    np.testing.assert_array_equal(arrays["codes"], np.clip(np.round(values / scale) + zero, 0, 255))


SPARSE = {"values": [1.0, 2.0, 3.0], "indices": [2, 0, 2], "segments": [0, 1, 3]}
INT8 = {"codes": np.ones((3, 2), np.int8), "scale": 1.0}


@pytest.mark.parametrize(
    ("format", "arrays", "message"),
    [
        ("sparse", SPARSE | {"indices": [3, 0, 2]}, "indices holds 3.*within 0 and 2"),
        ("sparse", SPARSE | {"indices": [-1, 0, 2]}, "indices holds -1"),
        ("sparse", SPARSE | {"indices": [2**32, 0, 2]}, "indices holds 4294967296"),
        ("sparse", SPARSE | {"indices": [2, 2, 0]}, r"indices\[2\] is 0, after 2 in row 1"),
        ("sparse", SPARSE | {"indices": [2, 1, 1]}, "give each once"),
        ("sparse", SPARSE | {"segments": [0, 4, 3]}, "never fall"),
        ("sparse", SPARSE | {"segments": [0, 1, 2]}, "number of indices, 3"),
        ("sparse", SPARSE | {"values": [1.0, np.nan, 2.0]}, "must be finite"),
        ("sparse", SPARSE | {"values": [1.0]}, r"values has shape \(1,\).*\(3,\)"),
        ("int8", INT8 | {"codes": np.full((3, 2), 200)}, "codes holds 200"),
        ("int8", INT8 | {"codes": np.ones((3, 2))}, "codes is float64"),
        ("int8", INT8 | {"codes": np.ones((2, 3), np.int8)}, r"codes has shape \(2, 3\)"),
        ("int8", INT8 | {"scale": [1.0, 0.0]}, "above 0"),
        ("int8", INT8 | {"scale": np.inf}, "must be finite"),
        ("uint8", INT8, "Give exactly: codes, scale, zero_point"),
        ("uint8", INT8 | {"zero_point": 256}, "zero_point holds 256"),
        ("q4_0", {}, "multiple of 32 inputs"),
    ],
)
def test_arrays_that_do_not_add_up_are_refused(format, arrays, message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        nnjax.from_arrays(format, (3, 2), arrays)
