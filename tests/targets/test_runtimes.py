"""What the tables say without running anything: float operators, imposed scales and refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax.errors import NnjaxError
from nnjax.ops import integer, windows
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import TARGETS, find_target
from tests.targets import operator_cases as files
from tests.targets.flatbuffer import constant
from tests.targets.operator_draws import draw
from tests.targets.runners import in_runtime

TFLM, LITERT, ONERT = map(find_target, ["tflm", "litert", "onert"])
VALUES = np.arange(-64, 64, dtype=np.int8).reshape(2, 4, 4, 4)
QUANT, WIDE = QuantParams("int8", 0.1, 0), QuantParams("int16", 0.1, 0)
WINDOW = windows.unpadded((2, 2), 2)


def float_cases():
    """For each operator, a file and its result."""
    x, y = np.random.default_rng(0).normal(0, 3, (2, 1, 4, 4, 3)).astype(np.float32)
    none, cells, weight = (None, 0), x.reshape(1, 2, 2, 2, 2, 3), y[:, :2, :2]
    unary = {
        "relu": ({}, np.maximum(x, 0)),
        "relu6": ({}, np.clip(x, 0, 6)),
        "relu_n1_to_1": ({}, np.clip(x, -1, 1)),
        "leaky_relu": ({"alpha": 0.2}, np.maximum(x, x / 5)),
        "sigmoid": ({}, jax.nn.sigmoid(x)),
        "tanh": ({}, np.tanh(x)),
        "elu": ({}, jax.nn.elu(x)),
        "gelu": ({"approximate": False}, jax.nn.gelu(x, False)),
        "tanh_gelu": ({"approximate": True}, jax.nn.gelu(x)),
        "hard_swish": ({}, x * np.clip(x + 3, 0, 6) / 6),
        "softmax": ({"beta": 0.5}, jax.nn.softmax(x / 2)),
    }
    for name, (settings, result) in unary.items():
        yield name, files.unary(name.removeprefix("tanh_"), x, none, none, **settings), result
    for name in ["add", "subtract", "multiply"]:
        yield name, files.binary(name, x, y, none, none, none), getattr(np, name)(x, y)
    yield "prelu", files.binary("prelu", x, y[0], none, none, none), np.where(x < 0, x * y, x)
    yield "reduce_min", files.reduction("reduce_min", x, none, none, (1,), False), x.min(1)
    nearest = files.resizing("resize_nearest", x, none, (8, 4), "half_pixel")
    yield "resize_nearest", nearest, x.repeat(2, 1)
    yield "concatenate", files.concatenation([x, y], [none] * 2, none, 1), np.hstack([x, y])
    yield "mean", files.reduction("mean", x, none, none, (1,), True), x.mean(1, keepdims=True)
    yield "average_pool", files.pooling("average_pool", x, none, WINDOW), cells.mean((2, 4))
    yield "max_pool", files.pooling("max_pool", x, none, WINDOW), cells.max((2, 4))
    sums = np.einsum("biujvc,uvc->bijc", cells, weight[0])
    results = {"depthwise_convolution": sums, "convolution": sums.sum(-1, keepdims=True)}
    for name, result in results.items():
        bias = constant(np.ones(result.shape[-1], np.float32))
        yield (
            name,
            files.convolution(name, x, constant(weight), bias, none, none, WINDOW),
            result + 1,
        )


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
def test_float_operators_run_where_the_table_says(target):
    listed = {key[0] for key in TARGETS[target].kernels if key[1] == "float32"}
    names, cases, results = zip(*(each for each in float_cases() if each[0] in listed), strict=True)
    assert set(names) == listed
    for name, found, wanted in zip(names, in_runtime(target, cases), results, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("target", "key"),
    [
        ("litert", ("depthwise_convolution", "int16", "int4")),
        ("litert_reference", ("depthwise_convolution", "int16", "int4")),
        ("onert", ("quantize", "int8")),
        ("tflm", ("relu6", "int8")),
        ("tflm", ("concatenate", "int16")),
    ],
)
def test_what_a_runtime_gets_silently_wrong_is_refused(target, key):
    call = draw(np.random.default_rng(0), key, "random", 0)
    (theirs,) = in_runtime(target, [call.case])
    assert np.abs(np.int32(call(None)) - theirs).max() > 10
    with pytest.raises(NnjaxError, match=r"is not available|needs one scale"):
        call(target)


def test_a_target_answers_without_running_anything():
    assert TFLM.runs("convolution", "int8", "int4", "per_unit")
    assert TFLM.runs("fully_connected", "int8", "int4")
    assert not TFLM.runs("fully_connected", "int8", "int4", "per_unit")
    assert not TFLM.runs("gelu", "float32")
    assert ONERT.runs("fully_connected", "float32", "q4_0")
    assert find_target(None).runs("fully_connected", "float32", "bfloat16")
    assert ONERT.fixed_output("tanh", "uint8") == (1 / 128, 128)
    assert LITERT.fixed_output("elu", "int8") is None
    assert LITERT.shares_quant("concatenate", "int8")
    assert not LITERT.shares_quant("concatenate", "uint8")


def test_nnjax_itself_runs_all_that_any_target_does():
    own = find_target(None).kernels
    assert all(key in own for target in TARGETS.values() for key in target.kernels)


def convolve(shape, target=TFLM, output_quant=QUANT, bias=None, x=VALUES):
    weight = nnjax.encode(np.ones(shape, np.float32), "int8")
    return integer.convolution(x, weight, bias, WINDOW, QUANT, output_quant, target)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ONERT.kernel("mean", "int8"), "float32, uint8; or .*: tflm, litert, litert_arm"),
        (lambda: ONERT.kernel("convolution", "uint8", "uint8", "per_unit"), "scales='per_tensor'"),
        (lambda: integer.activate(VALUES, "tanh", QUANT, QUANT, TFLM), "fixed output"),
        (lambda: integer.activate(VALUES, "swish", QUANT, QUANT, TFLM), "not available"),
        (
            lambda: integer.add(VALUES, VALUES, QUANT, QUANT, QuantParams("int8", 1e-4, 0), LITERT),
            "multiplier of 1000,",
        ),
        (
            lambda: integer.add(VALUES, VALUES, QUANT, QUANT, QUANT, TFLM, "tanh"),
            "fused activation",
        ),
        (lambda: integer.add(VALUES, np.int16(VALUES), QUANT, QUANT, QUANT, TFLM), "one type"),
        (
            lambda: integer.multiply(
                *[np.int16(VALUES)] * 2, WIDE, WIDE, QuantParams("int16", 0.001, 0), TFLM
            ),
            "multiplier of 10,",
        ),
        (
            lambda: integer.softmax(np.int16(VALUES), QuantParams("int16", 6.0, 0), TFLM),
            "logits is 6, but tflm",
        ),
        (lambda: integer.dequantize(VALUES, QuantParams("int8", 0.0, 0), TFLM), "scale 0"),
        (lambda: integer.quantize(np.ones(3), QuantParams("int16", 1.0, 1), TFLM), "zero point 1"),
        (lambda: integer.mean(np.ones(2**16, np.int16), [0], WIDE, WIDE, TFLM), "two steps"),
        (lambda: integer.dequantize(VALUES, WIDE, TFLM), "for int16, but its tensor is int8"),
        (lambda: convolve((2, 2, 3, 5)), r"needs \(2, 2, 4, units\)"),
        (lambda: convolve((2, 2, 4, 5), bias=np.ones(4, np.int32)), "each of 5 units"),
        (lambda: convolve((2, 2, 4, 5), x=np.float32(VALUES)), "Quantise it"),
        (lambda: convolve((2, 2, 4, 5), LITERT, QuantParams("int8", 1e-6, 0)), "from 0 to 255.999"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises(NnjaxError, match=message):
        call()


@pytest.mark.parametrize("operator", ["convolution", "depthwise_convolution"])
def test_any_padding_is_that_of_the_zero_point(operator):
    rng, quant = np.random.default_rng(0), QuantParams("int8", 0.1, 7)
    weight = nnjax.encode(rng.normal(size=(3, 4 if operator == "convolution" else 1, 8)), "int8")
    x, plain = VALUES.reshape(2, 16, 4), windows.unpadded(3, 2, 2)
    padded = np.pad(x, [(0, 0), (4, 1), (0, 0)], constant_values=7)
    found, wanted = (
        getattr(integer, operator)(
            codes, weight, None, window, quant, QuantParams("int8", 0.5, 0), TFLM
        )
        for codes, window in [(x, plain._replace(padding=((4, 1),))), (padded, plain)]
    )
    np.testing.assert_array_equal(found, wanted)
    assert len(np.unique(found)) > 20


@pytest.mark.parametrize("target", [TFLM, LITERT], ids=str)
def test_quantize_saturates(target):
    x = np.float32([np.inf, -np.inf, 1e30, -1e30])
    assert integer.quantize(x, QuantParams("int8", 1e-20, 3), target).tolist() == [
        127,
        -128,
        127,
        -128,
    ]


def test_quantised_values_are_constants_to_a_gradient():
    """Training through quantisation makes its scales from the values that it differentiates."""
    weight = nnjax.encode(np.ones((2, 2, 4, 5), np.float32), "int8")

    def rounded(x):
        quant = QuantParams("int8", jnp.abs(x).max() / 127, 0)
        codes = integer.quantize(x, quant, TFLM)
        codes = integer.convolution(codes, weight, None, WINDOW, quant, quant, TFLM)
        codes = integer.add(codes, codes, quant, quant, quant, TFLM)
        return integer.dequantize(codes, quant, TFLM).sum() + x.sum()

    x = np.float32(VALUES)
    np.testing.assert_array_equal(jax.jit(jax.grad(jax.checkpoint(rounded)))(x), np.ones_like(x))
