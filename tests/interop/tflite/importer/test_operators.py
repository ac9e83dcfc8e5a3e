"""What converters write and nnjax's exporter does not, against LiteRT; and what is refused."""

import dataclasses

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.tflite.schema import SparseAxis, Sparsity, TfliteTensor
from nnjax.nn.traversal import leaf_layers, unwrap_time
from nnjax.nn.weights import named_weights
from tests.interop.tflite.programs import Sketch, assert_matches, computed, in_runtime, stored
from tests.support import assert_identical, fit, normal

TARGET = "litert_reference"
ONES = {"stride_h": 1, "stride_w": 1}
CASES = {}


def case(*layers):
    """With the kinds of layers that it must become."""
    return lambda sketch: CASES.setdefault(sketch.__name__, (sketch, layers))


def floats(*shape):
    return stored(normal(*shape))


def int8s(*shape, scales=0.01, **fields):
    return stored(np.int8(np.clip(normal(*shape) * 40, -127, 127)), scales, **fields)


def integers(*shape):
    return computed(*shape, type="int32")


@case("time_distributed", "flatten")
def time_folded_by_computed_shapes(f):
    x = computed(1, 3, 4)
    shape = f.SHAPE(x, to=integers(3), out_type="int32")
    width = f.STRIDED_SLICE(shape, [2], [3], [1], to=integers(), shrink_axis_mask=1)
    leading = f.REDUCE_PROD(f.GATHER(shape, [0, 1], to=integers(2)), [0], to=integers())
    folded = f.PACK(leading, width, to=integers(2), values_count=2)
    rows = f.RESHAPE(x, folded, to=computed(1, 1, open_axes=(0, 1)))
    y = f.FULLY_CONNECTED(rows, floats(5, 4), None, to=computed(3, 5))
    return [x], [f.RESHAPE(y, to=computed(1, 15), new_shape=(1, -1))]


@case("standardize", *["constant"] * 5, *["multiply"] * 3, "add", "subtract", "flatten", "softmax")
def constant_operands(f):
    x = computed(1, 3, 4)
    y = f.DIV(f.SUB(x, floats(4), to=computed(1, 3, 4)), floats(1, 4), to=computed(1, 3, 4))
    y = f.MUL(floats(4), y, to=computed(1, 3, 4))
    y = f.ADD(y, floats(1, 1, 4), to=computed(1, 3, 4), fused_activation_function="relu6")
    y = f.SUB(stored(np.float32(2)), y, to=computed(1, 3, 4))
    y = f.RESHAPE(f.MUL(y, floats(3, 1), to=computed(1, 3, 4)), [1, 12], to=computed(1, 12))
    return [x], [f.SOFTMAX(y, to=computed(1, 12), beta=0.3)]


@case("exp", "reshape", *["constant"] * 3, "divide", "subtract", "divide")
def constants_away_from_the_input(f):
    x = computed(1, 4)
    y = f.DIV(floats(3, 4), f.EXP(x, to=computed(1, 4)), to=computed(3, 4))
    y = f.DIV(f.SUB(y, floats(4), to=computed(3, 4)), floats(4), to=computed(3, 4))
    return [x], [f.EXPAND_DIMS(y, 0, to=computed(1, 3, 4))]


@case(*["constant"] * 3, "multiply", "add", "subtract", "pad")
def constants_and_padding_on_integers(f):
    x, quant = computed(1, 3, 4, grid=(0.05, 3)), (0.04, -20)
    y = f.MUL(x, int8s(4, zero_points=np.int64([5])), to=computed(1, 3, 4, grid=(0.02, 1)))
    y = f.ADD(y, int8s(3, 4), to=computed(1, 3, 4, grid=(0.03, -7)))
    y = f.SUB(int8s(1), y, to=computed(1, 3, 4, grid=quant), fused_activation_function="relu")
    return [x], [f.PAD(y, [[0, 0], [1, 0], [2, 1]], to=computed(1, 4, 7, grid=quant))]


@case("abs", "rsqrt")
def a_magnitude_and_a_root_on_integers(f):
    x = computed(1, 8, grid=(0.05, 3))
    y = f.ABS(x, to=computed(1, 8, grid=(0.03, -128)))
    return [x], [f.RSQRT(y, to=computed(1, 8, grid=(0.02, -128)))]


@case("abs", "rsqrt", "log", "exp")
def functions_of_one_value(f):
    x = y = computed(1, 4)
    for operator in (f.EXP, f.RSQRT, f.LOG, f.ABS):
        y = operator(y, to=computed(1, 4))
    return [x], [y]


@case("pad", "conv", "reshape", "pad")
def padded_channels_and_a_padded_first_axis(f):
    x = computed(1, 3, 3, 2)
    y = f.PAD(x, [[0, 0], [1, 0], [0, 0], [1, 2]], to=computed(1, 4, 3, 5))
    y = f.CONV_2D(y, floats(2, 1, 2, 5), floats(2), to=computed(1, 4, 3, 2), **ONES)
    y = f.PAD(y, [[1, 1], [0, 0], [0, 1], [0, 0]], to=computed(3, 4, 4, 2))
    return [x], [f.EXPAND_DIMS(y, 0, to=computed(1, 3, 4, 4, 2))]


@case("fully_connected", "relu", "constant", "add", "reshape", "multiply")
def a_shared_result_takes_nothing_in(f):
    x, other = computed(1, 4), computed(1, 2, 3)
    y = f.FULLY_CONNECTED(x, floats(3, 4), None, to=computed(1, 3))
    rectified, shifted = f.RELU(y, to=computed(1, 3)), f.ADD(y, floats(3), to=computed(1, 3))
    return [x, other], [f.MUL(other, shifted, to=computed(1, 2, 3)), rectified]


@case("prelu")
def another_slope(f):
    x = computed(1, 4)
    return [x], [f.LEAKY_RELU(x, to=computed(1, 4), alpha=0.3)]


@case("permute", "slice", "slice", "reshape", "reduce", "reshape")
def axes(f):
    x = computed(1, 3, 4, 5)
    y = f.TRANSPOSE(x, [0, 3, 1, 2], to=computed(1, 5, 3, 4))
    masks = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 4}
    y = f.STRIDED_SLICE(y, [9, 1, -1], [0, -1, 0], [1, 1, 1], to=computed(1, 3, 4), **masks)
    y = f.MEAN(f.SQUEEZE(y, to=computed(3, 4)), [0], to=computed(4))
    return [x], [f.EXPAND_DIMS(f.EXPAND_DIMS(y, 0, to=computed(1, 4)), -1, to=computed(1, 4, 1))]


@case("conv_transpose", "conv_transpose", "pad", "max_pool", "relu")
def windows(f):
    x, strides = computed(1, 3, 2, 2), {"stride_h": 2, "stride_w": 3}
    y = computed(1, 6, 6, 3)
    f.TRANSPOSE_CONV([1, 6, 6, 3], floats(3, 3, 2, 2), x, floats(3), to=y, **strides)
    y = f.TRANSPOSE_CONV(
        [1, 11, 16, 1], floats(1, 4, 3, 3), y, to=computed(1, 11, 16, 1), **strides
    )
    y = f.PAD(y, [[0, 0], [1, 0], [0, 2], [0, 0]], to=computed(1, 12, 18, 1))
    size = {"filter_height": 2, "filter_width": 3, "fused_activation_function": "relu"}
    return [x], [f.MAX_POOL_2D(y, to=computed(1, 6, 6, 1), **size, **strides)]


@case("conv")
def a_pruned_half_kernel(f):
    x, kernel = computed(1, 4, 4, 4), np.float16(normal(2, 3, 1, 4))
    pairs, kept = kernel.reshape(6, 2, 2), normal(6, 2) > 0
    rows = SparseAxis(np.cumsum([0, *kept.sum(1)]), kept.nonzero()[1])
    nesting = Sparsity((0, 1, 2, 3, 4), (3,), (2, 3, 1, rows, 2))
    sparse = TfliteTensor("", kernel.shape, "float16", pairs[kept].ravel(), sparsity=nesting)
    half = f.DENSIFY(sparse, to=computed(*kernel.shape, type="float16"))
    weight = f.DEQUANTIZE(half, to=computed(*kernel.shape))
    padded = f.PAD(x, [[0, 0], [2, 0], [0, 1], [0, 0]], to=computed(1, 6, 5, 4))
    return [x], [f.CONV_2D(padded, weight, floats(2), to=computed(1, 6, 5, 2), **ONES)]


@case("none", "fully_connected", "none")
def unsigned_ends_and_a_bias_beyond_float32(f):
    x = computed(1, 8, type="uint8", grid=(0.1, 120))
    signed = f.QUANTIZE(x, to=computed(1, 8, grid=(0.1, -8)))
    bias = stored(np.int32([2**30 + 77, -(2**27) - 3, 5]), [1e-8, 1e-7, 1e-3])
    weight = int8s(3, 8, scales=[1e-7, 1e-6, 1e-2])
    y = f.FULLY_CONNECTED(signed, weight, bias, to=computed(1, 3, grid=(0.3, 3)))
    return [x], [f.QUANTIZE(y, to=computed(1, 3, type="uint8", grid=(0.3, 131)))]


@case("fully_connected", "none", "none", "tanh")
def codes_that_leave_and_go_on(f):
    x = computed(1, 8)
    rounded = f.QUANTIZE(x, to=computed(1, 8, grid=(0.02, -3)))
    y = f.FULLY_CONNECTED(rounded, int8s(3, 8), None, to=computed(1, 3, grid=(0.03, 4)))
    coarse = f.QUANTIZE(y, to=computed(1, 3, grid=(0.07, 0)))
    return [x], [y, f.TANH(f.DEQUANTIZE(coarse, to=computed(1, 3)), to=computed(1, 3))]


def moving(f, x, new):
    """The operators that move values. `new(*shape)` makes a tensor of the type of `x`."""
    first, _, third = f.SPLIT_V(
        x, [1, -1, 2], 3, to=[new(1, 4, 6, n) for n in (1, 1, 2)], num_splits=3
    )
    rows = f.UNPACK(third, to=[new(1, 4, 6), new(1, 4, 6)], num=2, axis=3)
    edges, masks = [[0, 0], [2, 1], [0, 3], [0, 0]], {"ellipsis_mask": 1, "new_axis_mask": 4}
    blocks = f.SPACE_TO_BATCH_ND(x, [2, 3], [[1, 1], [0, 3]], to=new(6, 3, 3, 4))
    window = {"filter_height": 2, "filter_width": 2, "padding": "valid", **ONES}
    pooled = f.MAX_POOL_2D(blocks, to=new(6, 2, 2, 4), **window)

    def filled(value):
        return dataclasses.replace(new(), data=np.array(value, x.type))

    least = filled(-np.inf if x.type == "float32" else np.iinfo(x.type).min)
    unbeatable = f.PADV2(x, [[0, 0], [1, 0], [0, 1], [0, 0]], least, to=new(1, 5, 7, 4))
    stored_row = dataclasses.replace(new(1, 4, 6), data=(9 * abs(normal(1, 4, 6))).astype(x.type))
    return [
        f.PACK(rows[1], stored_row, rows[0], to=new(1, 3, 4, 6), values_count=3, axis=1),
        f.SPLIT(2, x, to=[new(1, 4, 3, 4), new(1, 4, 3, 4)], num_splits=2)[1],
        f.TILE(first, [1, 2, 1, 3], to=new(1, 8, 6, 3)),
        f.BROADCAST_TO(first, [1, 4, 6, 5], to=new(1, 4, 6, 5)),
        *(f.MIRROR_PAD(x, edges, to=new(1, 7, 9, 4), mode=m) for m in ("reflect", "symmetric")),
        f.PADV2(x, edges, filled(7), to=new(1, 7, 9, 4)),
        f.MAX_POOL_2D(unbeatable, to=new(1, 4, 6, 4), **window),
        f.STRIDED_SLICE(
            x, [0, 4, 0, 0], [0, 0, 0, 4], [1, -2, 1, 3], to=new(1, 4, 2, 1, 2), **masks
        ),
        f.REVERSE_V2(x, [3], to=new(1, 4, 6, 4)),
        f.DEPTH_TO_SPACE(x, to=new(1, 8, 12, 1), block_size=2),
        f.SPACE_TO_DEPTH(x, to=new(1, 2, 3, 16), block_size=2),
        f.BATCH_TO_SPACE_ND(pooled, [2, 3], [[0, 1], [1, 0]], to=new(1, 3, 5, 4)),
        f.RESIZE_NEAREST_NEIGHBOR(x, [7, 4], to=new(1, 7, 4, 4), align_corners=True),
        f.RESIZE_BILINEAR(x, [7, 4], to=new(1, 7, 4, 4), align_corners=True),
        f.MINIMUM(f.MAXIMUM(x, filled(-1), to=new(1, 4, 6, 4)), first, to=new(1, 4, 6, 4)),
    ]


def floats_of_published_models(f):
    x, two = computed(1, 4, 6, 4), stored(np.float32(2))
    unary = [f.HARD_SWISH, f.LOG_SOFTMAX, f.L2_NORMALIZATION, f.SQUARE, f.FLOOR, f.CEIL, f.ROUND]
    binary = [f.PRELU, f.SQUARED_DIFFERENCE, f.FLOOR_DIV, f.FLOOR_MOD]
    best = f.ARG_MAX(
        f.RESHAPE(x, [1, 24, 4], to=computed(1, 24, 4)), 1, to=integers(1, 4), output_type="int32"
    )
    row = f.FLOOR_DIV(best, 6, to=integers(1, 4))
    column = f.SUB(best, f.MUL(row, 6, to=integers(1, 4)), to=integers(1, 4))
    ones = f.FILL([1, 4, 6, 4], two, to=like(x))
    return [x], [
        *moving(f, x, computed),
        *(operator(x, to=like(x)) for operator in [*unary, f.RELU_0_TO_1]),
        *(operator(x, floats(1, 1, 4), to=like(x)) for operator in binary),
        f.POW(x, two, to=like(x)),
        f.POW(two, x, to=like(x)),
        f.ADD_N(x, ones, x, to=like(x)),
        f.PACK(row, column, to=integers(1, 4, 2), values_count=2, axis=2),
        f.CAST(row, to=computed(1, 4)),
        f.ARG_MIN(x, 3, to=computed(1, 4, 6, type="int64"), output_type="int64"),
    ]


def integers_of_published_models(f):
    """Its uint8 ends have scales that differ in their last bit from those of the int8 inside."""
    pixels = computed(1, 4, 6, 4, type="uint8", grid=(np.nextafter(np.float32(0.02), 1), 125))
    x = f.QUANTIZE(pixels, to=computed(1, 4, 6, 4, grid=(0.02, -3)))

    def scaled(scale, zero_point, type="int8"):
        return computed(*x.shape, type=type, grid=(scale, zero_point))

    kernel, bias = (
        int8s(3, 3, 2, 4, scales=[0.01, 0.02, 0.03]),
        stored([50, -900, 7], [2e-4, 4e-4, 6e-4]),
    )
    larger = computed(1, 8, 12, 3, grid=(0.03, -50))
    options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": "relu"}
    swish = f.HARD_SWISH(x, to=scaled(0.011, -100))
    return [pixels], [
        *moving(f, x, lambda *shape: computed(*shape, grid=(0.02, -3))),
        f.TRANSPOSE_CONV([1, 8, 12, 3], kernel, x, bias, to=larger, **options),
        f.PRELU(x, int8s(1, 1, 4), to=scaled(0.017, 9)),
        f.LEAKY_RELU(x, to=scaled(0.012, -90), alpha=0.1),
        f.SQUARED_DIFFERENCE(x, swish, to=scaled(0.02, -128)),
        f.LOG_SOFTMAX(x, to=scaled(1 / 16, 127)),
        f.SUM(x, [1], to=computed(1, 6, 4, grid=(0.05, 1))),
        f.QUANTIZE(swish, to=scaled(0.0110001, 28, "uint8")),
        f.QUANTIZE(x, to=scaled(1e-4, 0, "int16")),
        f.CAST(x, to=computed(*x.shape)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("sketch", [floats_of_published_models, integers_of_published_models])
def test_operators_match_litert_before_and_after_exporting_again(sketch, tmp_path):
    model, x = loaded(file_of(sketch), tmp_path), inputs_for(sketch)
    nnjax.export(model, tmp_path / "again.tflite", target="litert")
    files = file_of(sketch), (tmp_path / "again.tflite").read_bytes()
    found, tolerance = model(*x, target="litert"), 1e-5 * (x[0].dtype == np.float32)
    before, after = in_runtime("litert", *((content, x) for content in files))
    for y, expected, again in zip(found, before, after, strict=True):
        assert_matches(again, expected, tolerance)
        assert_matches(np.asarray(y).astype(expected.dtype), expected, tolerance)


def file_of(sketch):
    f = Sketch()
    return f.file(*sketch(f))


def loaded(content, folder):
    (folder / "model.tflite").write_bytes(content)
    return nnjax.load(folder / "model.tflite")


def inputs_for(sketch):
    starts, _ = sketch(Sketch())
    return [
        normal(20, *x.shape[1:])
        if x.type == "float32"
        else np.clip(normal(20, *x.shape[1:]) * 50 + 128, 0, 255).astype(x.type)
        for x in starts
    ]


@pytest.fixture(scope="module")
def in_litert():
    jobs = [(file_of(sketch), inputs_for(sketch)) for sketch, _ in CASES.values()]
    return dict(zip(CASES, in_runtime(TARGET, *jobs), strict=True))


def kind_of(layer):
    layer = layer.layer if isinstance(layer, nn.Quantized) else layer
    return layer.activation if isinstance(layer, nn.Activation) else layer.type_name


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_a_file_becomes_these_layers_and_gives_litert_s_numbers(name, in_litert, tmp_path):
    sketch, kinds = CASES[name]
    model = loaded(file_of(sketch), tmp_path)
    assert sorted(kind_of(layer) for _, layer in leaf_layers(model.network)) == sorted(kinds)
    found = model(*inputs_for(sketch), target=TARGET)
    for y, expected in zip(
        found if type(found) is tuple else [found], in_litert[name], strict=True
    ):
        assert_matches(y, expected, 1e-5)


def test_only_scales_and_offsets_with_several_values_are_weights(tmp_path):
    model = loaded(file_of(CASES["constant_operands"][0]), tmp_path)
    roles = {name: weight.role for name, weight in named_weights(model).items()}
    assert roles == {"scale/value": "weight", "bias/value": "bias", "scale_1/value": "weight"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["constant_operands", "constants_and_padding_on_integers"])
def test_constants_fine_tune_and_export_again_on_integers(name, tmp_path):
    model, x = loaded(file_of(CASES[name][0]), tmp_path), normal(32, 3, 4)
    labels = np.zeros(model(x).shape, np.float32)
    tuned = fit(model, (x, labels), loss="mse", epochs=1).model
    assert (tuned.params["bias"]["value"] != model.params["bias"]["value"]).any()
    assert_identical(tuned.state["constant"], model.state["constant"])
    if name == "constant_operands":
        tuned = nnjax.quantize(tuned, "int8", calibration=x)  # a float island would warn
    nnjax.export(tuned, tmp_path / "tuned.tflite", target=TARGET, verify=x)


def test_a_bias_keeps_every_digit(tmp_path):
    model = loaded(file_of(CASES["unsigned_ends_and_a_bias_beyond_float32"][0]), tmp_path)
    name, layer = "fully_connected", unwrap_time(model.network.layers[1])
    _, bias = layer.integer_weights(model.params[name], model.state[name])
    assert bias.tolist() == [2**30 + 77, -(2**27) - 3, 5]


def test_a_file_with_a_batch_of_its_own_takes_any(tmp_path):
    f, x = Sketch(), computed(2, 3, 4)
    y = f.FULLY_CONNECTED(x, floats(5, 4), None, to=computed(6, 5))
    model = loaded(f.file([x], [y]), tmp_path)
    assert_matches(model(normal(7, 3, 4)), normal(7, 3, 4) @ normal(5, 4).T, 1e-6)


def lstm(f, x, **extras):
    state = [computed(1, 2, is_variable=True) for _ in "hc"]
    inputs = [x, *[floats(2, 4)] * 4, *[floats(2, 2)] * 4, *[None] * 3, *[floats(2)] * 4]
    inputs += [None, None, *state]
    for place, tensor in extras.pop("at", {}).items():
        inputs[place] = tensor
    options = {"fused_activation_function": "tanh"} | extras
    return f.UNIDIRECTIONAL_SEQUENCE_LSTM(*inputs, to=computed(1, 3, 2), **options)


GRID = (0.1, 0)
ROW, CODES, WIDE = (
    computed(1, 4),
    computed(1, 4, grid=GRID),
    computed(1, 4, type="int16", grid=GRID),
)
STEPS, PAIR, STATE = computed(1, 3, 4), computed(2, 4), computed(1, 2, is_variable=True)


def like(x, **changes):
    return dataclasses.replace(x, **changes)


def dense(f, x, weight, bias=None, **options):
    return f.FULLY_CONNECTED(x, weight, bias, to=like(x), **options)


REFUSALS = {
    "weight .* must be constant": (PAIR, lambda f, x: dense(f, x, f.RELU(x, to=like(x)))),
    "is not constant": (ROW, lambda f, x: dense(f, x, computed(4, 4))),
    "fuses the activation tanh": (
        ROW,
        lambda f, x: dense(f, x, floats(4, 4), fused_activation_function="tanh"),
    ),
    "NaN": (ROW, lambda f, x: dense(f, x, stored(np.full((4, 4), np.nan, np.float32)))),
    "3 values for 4 units": (ROW, lambda f, x: dense(f, x, floats(4, 4), floats(3))),
    "its weight takes 3": (ROW, lambda f, x: dense(f, x, floats(4, 3))),
    r"shape \[1, 5\], not \[1, 4\]": (ROW, lambda f, x: dense(f, x, floats(5, 4))),
    "int8 by float32": (CODES, lambda f, x: dense(f, x, floats(4, 4))),
    "unusable scale": (CODES, lambda f, x: dense(f, x, int8s(4, 4, scales=0))),
    "zero points": (CODES, lambda f, x: dense(f, x, int8s(4, 4, zero_points=np.int64([3])))),
    "scales lie along axis 1": (
        CODES,
        lambda f, x: dense(f, x, int8s(4, 4, scales=[1, 2, 3, 4], quantized_axis=1)),
    ),
    "beyond int32": (WIDE, lambda f, x: dense(f, x, int8s(4, 4), stored(np.full(4, 2**40)))),
    "int32 sums": (WIDE, lambda f, x: dense(f, x, int8s(4, 4), stored([0] * 4))),
    "no exact form": (WIDE, lambda f, x: f.EXP(x, to=like(x))),
    "int32 that has no scale": (ROW, lambda f, x: f.TANH(x, to=integers(1, 4))),
    "beta of 2": (CODES, lambda f, x: f.SOFTMAX(x, to=like(x), beta=2)),
    "runtimes give it the scale": (CODES, lambda f, x: f.TANH(x, to=like(x))),
    "it takes int8.* float32 to int8": (CODES, lambda f, x: f.ADD(x, floats(4), to=like(x))),
    "has 4 scales": (CODES, lambda f, x: f.MUL(x, int8s(4, scales=[1, 2, 3, 4]), to=like(x))),
    "no integer form": (CODES, lambda f, x: f.DIV(int8s(4), x, to=like(x))),
    "the inputs have shapes": (ROW, lambda f, x: f.ADD(x, floats(3), to=like(x))),
    "cannot rescale": (CODES, lambda f, x: f.RESHAPE(x, [4], to=computed(4, grid=(0.2, 0)))),
    "mixes the 2 examples": (PAIR, lambda f, x: f.MEAN(x, [0], to=computed(4))),
    "outputs do not fit": (ROW, lambda f, x: f.SPLIT(1, x, to=[computed(1, 1) for _ in "abc"])[0]),
    "peepholes and time as": (STEPS, lambda f, x: lstm(f, x, at={9: floats(2)}, time_major=True)),
    "first state other than zero": (STEPS, lambda f, x: lstm(f, x, at={18: floats(1, 2)})),
    "only runs backwards": (
        STEPS,
        lambda f, x: f.REVERSE_V2(
            lstm(f, f.REVERSE_V2(x, [1], to=like(x))), [1], to=computed(1, 3, 2)
        ),
    ),
    "carries state": (STEPS, lambda f, x: lstm(f, x, at={18: STATE, 19: STATE})),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_has_no_exact_layer_is_refused(message, tmp_path):
    f, (x, sketch) = Sketch(), REFUSALS[message]
    y = sketch(f, x)
    with pytest.raises(nnjax.NnjaxError, match=f"model.tflite: .*{message}"):
        loaded(f.file([x], [y]), tmp_path)
