"""What an exported file holds, and that the real runtimes give the model's numbers for it."""

import collections
import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.compress.integer_io import with_integer_io
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import bytes_of
from nnjax.interop.tflite.exporter.files import export_for_runtime
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.exporter.verification import tolerance_of
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.task import Task
from nnjax.nn.weights import named_weights
from nnjax.ops.activations import ACTIVATIONS
from tests.interop.tflite.programs import in_runtime
from tests.interop.tflite.random_networks import assert_files_match, filled
from tests.support import normal
from tests.targets.runners import require_runtime

TARGETS = ["tflm", "litert", "onert"]


@pytest.fixture
def exported(tmp_path):
    def program(model, name="m.tflite", **options):
        nnjax.export(model, tmp_path / name, **options)
        return read_program((tmp_path / name).read_bytes())

    return program


def names(program):
    return [operator.name for operator in program.operators]


def constants(program, shape):
    return [t for t in program.tensors if t.data is not None and t.shape == shape]


def integer(model, format="int8", **options):
    x = tuple(normal(16, *like.shape[1:]) for like in model.example.arrays)
    return nnjax.quantize(model, format, calibration=x, **options)


def dense(*layers, shape=(32,)):
    return filled(nn.Sequential(*layers or [nn.FullyConnected(32)]), shape)


@pytest.fixture(scope="module")
def small():
    layers = nn.Standardize(), nn.FullyConnected(8, activation="relu"), nn.FullyConnected(3)
    model = integer(dense(*layers, shape=(5,)))
    return dataclasses.replace(model, task=Task(classes=("a", "b", "zèbre"), columns=(*"vwxyz",)))


@pytest.mark.parametrize(("format", "axis"), [("float32", 2), ("int8", 1)])
def test_a_distributed_dense_layer_is_one_operator_and_one_weight(exported, format, axis):
    layer = nn.TimeDistributed(nn.FullyConnected(6, activation="relu"), axis=axis)
    model = filled(layer, (7, 2, 5))
    model = integer(model, io="integer") if format == "int8" else model
    program = exported(model, target="litert")
    assert names(program) == ["FULLY_CONNECTED"]
    assert len(constants(program, (6, 5))) == 1
    assert_files_match("tflm", [model])


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
def test_square_weights_flattening_and_batch_norm_come_out_right(target):
    """A transposed weight, the other order or a forgotten statistic would each fit the shapes."""

    def network(order):
        return nn.Sequential(
            nn.Conv(3, (3, 3), padding="same", use_bias=False),
            nn.BatchNorm(activation="relu"),
            nn.Flatten(order=order),
            nn.FullyConnected(27, activation="tanh"),
            nn.BatchNorm(),
        )

    models = [filled(network(order), (3, 3, 3)) for order in ("hwc", "chw")]
    plain, channels_first = assert_files_match(target, models)
    assert names(plain) == ["CONV_2D", "RESHAPE", "FULLY_CONNECTED", "TANH", "MUL", "ADD"]
    assert names(channels_first).count("TRANSPOSE") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
def test_every_activation_runs_everywhere(target):
    positive = ["sqrt", "rsqrt", "log"]
    lacking = {*positive, "tan"}
    every = [name for name in ACTIVATIONS if name not in lacking]
    nodes = [nn.Node(nn.Activation(name), "wide", name=name) for name in every]
    network = nn.Graph(
        nn.FullyConnected(16, weight_initializer="normal", name="wide"),
        *nodes,
        *(nn.Node(nn.Activation(name), "sigmoid", name=name) for name in positive),
        nn.Node(nn.Activation("tan"), "tanh", name="tan"),
        outputs=[*every, *positive, "tan"],
    )
    model = filled(network, (4,))
    params = {"wide": {name: 4 * array for name, array in model.params["wide"].items()}}
    assert_files_match(target, [dataclasses.replace(model, params=params)])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_unusual_shapes(target):
    many = nn.Graph(
        nn.Split(12, name="cut"), nn.Node(nn.Concatenate(), [f"cut/{11 - i}" for i in range(12)])
    )
    deep = nn.Sequential(
        nn.Permute((3, 4, 1, 2)),
        nn.BatchNorm(axis=2),
        nn.Slice(1, axis=3),
        nn.Reduce("mean", axes=(1, 2, 4)),
    )
    models = [
        filled(nn.AveragePool((3, 3), stride=2, padding=1), (6, 6, 2)),
        filled(nn.MaxPool(3, stride=1, padding="causal"), (6, 2)),
        filled(nn.TimeDistributed(nn.Conv(3, 2, dilation=2, padding="causal"), axis=2), (6, 2, 4)),
        filled(many, (24,)),
        filled(deep, (3, 4, 2, 5)),
    ]
    models += [
        filled(nn.ConvTranspose(3, (2, 3), stride=3, dilation=(1, 2), padding="same"), (3, 4, 2)),
        filled(nn.ConvTranspose(2, (2, 3, 1), stride=(1, 2, 2), padding="same"), (2, 3, 2, 2)),
        filled(nn.Conv(6, 3, groups=2), (5, 4)),
        filled(nn.Reduce("sum", axes=(1, 3)), (3, 2, 4, 2)),
        filled(nn.Permute((5, 3, 1, 4, 2)), (2, 3, 2, 3, 2)),
    ]
    assert_files_match(target, models)


@pytest.mark.parametrize("target", ["tflm", "onert"])
def test_several_inputs_and_outputs_and_shared_weights(target):
    network = nn.Graph(
        nn.Node(nn.FullyConnected(6), "a", name="first"),
        nn.Node(inputs="b", shares="first", name="second"),
        nn.Node(nn.Add(activation="relu"), ["first", "second", "first"], name="sum"),
        input_names=["a", "b"],
        outputs=["sum", "a", "sum", "second"],
    )
    (program,) = assert_files_match(target, [filled(network, (5,), (5,))])
    assert len(constants(program, (6, 5))) == 1
    assert len({*program.inputs, *program.outputs}) == 6


@pytest.mark.slow
def test_integers_pass_between_quantised_layers_and_through_reshaping():
    network = nn.Sequential(
        nn.Conv(4, 3, padding="causal"),
        nn.Permute((2, 1)),
        nn.Dropout(0.5),
        nn.Split(2),
        nn.Add(),
        nn.Activation("relu6"),  # tflite-micro's own cannot change the scale
        nn.Flatten(order="chw"),
        nn.FullyConnected(5),
    )
    (program,) = assert_files_match("tflm", [integer(filled(network, (8, 3)), target="tflm")])
    counts = collections.Counter(names(program))
    assert (counts["QUANTIZE"], counts["DEQUANTIZE"], counts["PAD"]) == (1, 1, 1)
    assert tolerance_of(program) == 0


@pytest.mark.slow
def test_integers_of_two_types_are_requantised_without_floats():
    model = dense(nn.FullyConnected(8, name="a"), nn.FullyConnected(4, name="b"))
    (program,) = assert_files_match("tflm", [integer(model, {"a": "int8", "b": "int16"})])
    assert names(program) == [*["QUANTIZE", "FULLY_CONNECTED"] * 2, "DEQUANTIZE"]
    assert tolerance_of(program) == 0


def test_litert_rounds_all_steps_to_int16_as_one_tensor():
    """It rounds in vectors of eight, and otherwise after the last of them."""
    model = integer(filled(nn.TimeDistributed(nn.FullyConnected(8)), (7, 5)), "int16")
    assert_files_match("litert", [model], examples=512)


@pytest.mark.parametrize("target", TARGETS)
def test_standardising_is_exact(target):
    models = [filled(nn.Standardize(), shape) for shape in [(1,), (37,), (5, 1), (5, 3)]]
    programs = assert_files_match(target, models, examples=128)
    assert {(*names(p), tolerance_of(p)) for p in programs} == {("SUB", "DIV", 0)}


def test_onert_runs_int8_convolutions_with_integer_io(exported):
    model = integer(filled(nn.Conv(4, (2, 2), padding="same"), (4, 4, 3)), target="onert")
    with pytest.raises(NnjaxError, match=r'cannot quantise floats to int8.* io="integer"'):
        exported(model, "m.circle")
    assert names(exported(model, "m.circle", io="integer")) == ["CONV_2D"]
    assert_files_match("onert", [with_integer_io(model)])


def test_what_onert_gets_wrong_is_rewritten(exported):
    clamped = nn.FullyConnected(32, activation="relu_n1_to_1")
    one_row, three_rows = (
        nnjax.prune(dense(clamped, shape=shape), 0.5, structure="16x1")
        for shape in [(32,), (3, 32)]
    )
    hybrid = nnjax.quantize(dense(clamped), "hybrid_int8", target="onert")
    programs = assert_files_match("onert", [one_row, three_rows, hybrid])
    assert [any(t.sparsity for t in p.tensors) for p in programs] == [True, False, False]
    with pytest.warns(UserWarning, match="fully_connected: onert does not run these sparse_16x1"):
        exported(three_rows, "m.circle")


def test_a_ggml_matmul_leaves_its_bias_and_activation_to_other_operators(exported):
    model = nnjax.quantize(dense(nn.FullyConnected(8, activation="relu")), "q4_0")
    matmul, addition = exported(model, "m.circle").operators
    assert (matmul.inputs[2], matmul.options["fused_activation_function"]) == (-1, "none")
    assert (addition.name, addition.options["fused_activation_function"]) == ("ADD", "relu")
    with pytest.raises(NnjaxError, match=r"only a \.circle file can hold q4_0"):
        exported(model, target="onert")
    with pytest.raises(NnjaxError, match=r"not available for litert.*a target that has it: onert"):
        exported(model)


def test_shuffled_weights_stay_so_only_for_one_row_in_a_circle_file(exported):
    model = nnjax.quantize(dense(), "shuffled_16x1")
    with pytest.warns(UserWarning, match="only the Arm builds of onert"):
        program = exported(model, "m.circle")
    assert program.operators[0].options["weights_format"] == "shuffled_16x1"
    stored = model.params["fully_connected"]["weight"].decode().T.reshape(2, 16, 32).swapaxes(1, 2)
    np.testing.assert_array_equal(constants(program, (32, 32))[0].data.ravel(), stored.ravel())
    assert_files_match("onert", [nnjax.quantize(dense(shape=(3, 32)), "shuffled_16x1")])


def test_a_zero_bias_is_dropped_from_floats_but_not_from_integers(exported):
    model = nnjax.Model.create(nn.FullyConnected(8), normal(1, 5))
    assert exported(model).operators[0].inputs[2] == -1
    program = exported(integer(model, "int16", io="integer"))
    assert program.tensors[program.operators[0].inputs[2]].type == "int64"


def test_a_unit_of_zeros_keeps_litert_exact():
    model = dense(nn.FullyConnected(4), shape=(5,))
    own = model.params["fully_connected"]
    own = {"weight": own["weight"] * np.float32([0, 0, 1, 1]), "bias": own["bias"] * np.arange(4.0)}
    assert_files_match(
        "litert", [integer(dataclasses.replace(model, params={"fully_connected": own}))]
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("structure", "name", "layer", "shape"),
    [
        ("16x1", "m.tflite", nn.FullyConnected(128), (128,)),
        ("16x1", "m.circle", nn.FullyConnected(128), (128,)),
        ("1x4", "m.tflite", nn.FullyConnected(128), (128,)),
        ("16x1", "m.tflite", nn.Conv(64, (2, 2)), (3, 3, 64)),
        ("1x4", "m.tflite", nn.Conv(64, (2, 2)), (3, 3, 64)),
    ],
)
def test_three_quarters_pruned_is_under_two_fifths_of_the_file(
    tmp_path, structure, name, layer, shape
):
    model, file = filled(layer, shape), tmp_path / name
    nnjax.export(model, file)
    whole, pruned = file.stat().st_size, nnjax.prune(model, 0.75, structure=structure)
    target = "onert" if name == "m.circle" else "litert"
    nnjax.export(pruned, file, target=target)
    assert file.stat().st_size < 0.4 * whole
    assert_files_match(target, [pruned])


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["float16", "int8", "int4", "q4_0"])
def test_a_file_is_little_larger_than_its_weights(tmp_path, format):
    layers = nn.FullyConnected(128, activation="relu"), nn.FullyConnected(10)
    model = dense(*layers, shape=(256,))
    model = integer(model) if format == "int8" else nnjax.quantize(model, format)
    file = tmp_path / ("m.circle" if format == "q4_0" else "m.tflite")
    nnjax.export(model, file, target="onert" if format == "q4_0" else "litert")
    weights = sum(bytes_of(weight.value) for weight in named_weights(model).values())
    assert 0.97 * weights < file.stat().st_size <= 1.05 * weights + 4096


def test_storing_weights_as_float32_for_a_target_warns(exported):
    with pytest.warns(UserWarning, match="tflm does not run these float16 weights"):
        program = exported(nnjax.quantize(dense(), "float16"), target="tflm")
    assert {tensor.type for tensor in program.tensors} == {"float32"}


def test_all_layers_that_cannot_be_exported_are_named_at_once(exported, tmp_path):
    class Dense(nn.FullyConnected):
        pass

    network = nn.Sequential(
        Dense(4, name="first"),
        nn.FullyConnected(4, name="fine"),
        nn.Sequential(
            nn.Reduce("min", axes=2, keep_axes=True), Dense(4, activation="gelu"), name="block"
        ),
        nn.Activation("gelu", name="gelu"),
        nn.LSTM(3, activation="relu", return_sequences=True),
        nn.Reduce("max", name="peak"),
    )
    with pytest.raises(NnjaxError) as error:
        exported(filled(network, (5, 3)), target="tflm")
    places = [line.split(":")[0].strip() for line in str(error.value).splitlines()[1:]]
    assert places == ["first", "block/dense"]
    assert list(tmp_path.iterdir()) == []


def test_a_layer_that_calibration_never_activated_is_exact_or_refused(exported):
    model = dense(nn.FullyConnected(4, activation="relu", name="a"), shape=(2,))
    own = {"weight": np.full((2, 4), 0.1, np.float32), "bias": np.float32([0, 0.01, 0.02, 0.03])}
    model = dataclasses.replace(model, params={"a": own})
    dead = nnjax.quantize(model, "int16", calibration=-np.float32([[1, 2]]))
    assert_files_match("tflm", [dead])
    state = dead.state["a"] | {"result": dead.state["a"]["result"] | {"scale": np.float32(3e-11)}}
    with pytest.raises(NnjaxError, match=r"a: its output has the scale 3e-11.* could overflow"):
        exported(dataclasses.replace(dead, state={"a": state}), target="tflm")


def test_a_weight_that_is_not_finite_is_refused(exported):
    model = dense()
    own = model.params["fully_connected"] | {"bias": np.full(32, np.nan, np.float32)}
    with pytest.raises(NnjaxError, match="fully_connected: its bias holds NaN"):
        exported(dataclasses.replace(model, params={"fully_connected": own}))


def test_onert_takes_a_tflite_file_too(tmp_path):
    require_runtime("onert")
    nnjax.export(
        dense(shape=(3, 32)), tmp_path / "m.tflite", target="onert", verify=normal(4, 3, 32)
    )
    assert (tmp_path / "m.tflite").read_bytes()[4:8] == b"TFL3"


def test_an_integer_format_that_a_target_lacks_is_refused_with_alternatives(exported, small):
    with pytest.raises(NnjaxError, match=r"onert cannot quantise floats to int8"):
        exported(small, "m.circle")
    with pytest.raises(NnjaxError, match="uint8 by uint8"):
        exported(small, "m.circle", io="integer")


def test_the_default_target_is_the_one_quantised_for(exported):
    layers = nn.FullyConnected(8, name="a"), nn.FullyConnected(4, name="b")
    mixed = integer(dense(*layers), {"a": "int8", "b": "float16"}, target="litert")
    assert "float16" in {tensor.type for tensor in exported(mixed).tensors}
    mixed = integer(dense(*layers), {"a": "int8", "b": "float16"}, target="tflm")
    with pytest.warns(UserWarning, match="b: tflm does not run"):
        exported(mixed)


def test_metadata_has_the_task_and_what_the_caller_must_do(exported, small):
    task = {"columns": [*"vwxyz"], "classes": ["a", "b", "zèbre"]}
    assert json.loads(exported(small).metadata["nnjax"]) == {"task": task}
    program = exported(small, io="integer")
    (constants,) = json.loads(program.metadata["nnjax"])["standardize"]
    for name in ("mean", "scale"):
        np.testing.assert_array_equal(np.float32(constants[name]), small.state["standardize"][name])
    assert names(program) == ["FULLY_CONNECTED"] * 2
    assert {program.tensors[i].type for i in program.inputs + program.outputs} == {"int8"}


def test_float_io_undoes_integer_io(exported, small):
    with_integers = with_integer_io(small)
    assert names(exported(with_integers, io="float")) == names(exported(small))


def test_pixels_come_in_as_floats(exported):
    program = exported(nnjax.Model.create(nn.FullyConnected(2), np.zeros((1, 4), np.uint8)))
    assert program.tensors[program.inputs[0]].type == "float32"


def test_an_ini_exports(tmp_path):
    (tmp_path / "m.ini").write_text(
        "[Model]\nLoss=cross\n"
        "[in]\nType=input\nInput_Shape=2:6:6\n"
        "[conv]\nType=conv2d\nFilters=3\nKernel_Size=3,3\nPadding=1,1\nActivation=relu\n"
        "[norm]\nType=batch_normalization\n"
        "[pool]\nType=pooling2d\nPooling=max\nPool_Size=2,2\nStride=2,2\n"
        "[flat]\nType=flatten\n"
        "[out]\nType=fully_connected\nUnit=4\nActivation=softmax\n"
    )
    (program,) = assert_files_match("tflm", [nnjax.load(tmp_path / "m.ini")])
    assert program.tensors[program.inputs[0]].shape == (1, 2, 6, 6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.circle", {"target": "litert"}, r"only onert reads \.circle"),
        ("m.tflite", {"target": "tflite"}, "unknown target"),
        ("m.tflite", {"io": "int8"}, "unknown io"),
        ("m.tflite", {"io": "integer"}, "computes in floats"),
        ("m.safetensors", {"verify": True}, "for the files that devices run"),
        ("m.onnx", {}, r"Choose from: .*\.tflite"),
    ],
)
def test_a_mistake_is_explained(exported, name, options, message):
    with pytest.raises(NnjaxError, match=message):
        exported(dense(), name, **options)


def side_by_side(layers, shape):
    """A model with an output for each of these layers, which all take its input."""
    nodes = [nn.Node(layer, "input", name=f"y{i}") for i, layer in enumerate(layers)]
    return filled(nn.Graph(*nodes, outputs=[f"y{i}" for i in range(len(nodes))]), shape)


def with_constant(layer, shape, first=False):
    order = ["constant", "input"] if first else ["input", "constant"]
    return nn.Graph(nn.Constant(shape=shape, name="constant"), nn.Node(layer, order))


def in_format(layers, shape, format, target):
    """The layers side by side. To be quantised, a model also needs a layer with weights."""
    if format == "float32":
        return side_by_side(layers, shape)
    return integer(side_by_side([*layers, nn.FullyConnected(2)], shape), format, target=target)


EVERY_TYPE = [
    *(("float32", target) for target in TARGETS),
    *[("int8", "tflm"), ("int8", "litert"), ("int16", "tflm"), ("int16", "litert")],
    *[("uint8", "litert"), ("uint8", "onert")],
]


@pytest.mark.sweep
@pytest.mark.parametrize(("format", "target"), EVERY_TYPE)
def test_pad_is_one_operator_at_any_rank(format, target):
    layers = [
        nn.Pad([(1, 2), 1, (0, 1)]),
        nn.Sequential(nn.Flatten(), nn.Pad([(2, 1)])),
        nn.Sequential(nn.Reshape((6, 4)), nn.Pad([(1, 0), (2, 1)])),
        nn.Sequential(nn.Reshape((2, 3, 2, 2)), nn.Pad([0, (1, 0), 0, (0, 2)])),
        nn.TimeDistributed(nn.Pad([(2, 0)]), axis=2),
    ]
    model = in_format(layers, (2, 3, 4), format, target)
    (program,) = assert_files_match(target, [model])
    pads = [operator for operator in program.operators if operator.name == "PAD"]
    assert [program.tensors[pad.outputs[0]].type for pad in pads] == [format] * len(layers)
    assert tolerance_of(program) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("format", "target"), EVERY_TYPE)
def test_a_constant_is_either_operand_and_broadcasts(format, target):
    kinds = [nn.Add, nn.Subtract, nn.Multiply] + [nn.Divide] * (format == "float32")
    shapes = itertools.cycle([(), (5,), (3, 1), (2, 3, 5), (2, 1, 1)])
    layers = [
        with_constant(kind(), next(shapes), first)
        for kind in kinds
        for first in (False, True) * (5 if format == "float32" else 1)
    ]
    layers += [
        with_constant(nn.Concatenate(axis=1), (1, 3, 5), first=True),
        nn.TimeDistributed(with_constant(nn.Multiply(), (3, 5)), axis=1),
        nn.TimeDistributed(with_constant(nn.Subtract(), (2, 1), first=True), axis=2),
        nn.TimeDistributed(with_constant(nn.Concatenate(), (2, 4)), axis=2),
        nn.Sequential(nn.Reshape((2, 3, 5, 1)), with_constant(nn.Add(), (5, 2))),
    ]
    model = in_format(layers, (2, 3, 5), format, target)
    (program,) = assert_files_match(target, [model])
    converted = (op.inputs[0] for op in program.operators if op.name == "QUANTIZE")
    assert all(program.tensors[index].data is None for index in converted)
    assert format == "float32" or tolerance_of(program) == 0


def test_a_constant_is_stored_once_for_all_time_steps(exported):
    program = exported(filled(nn.TimeDistributed(with_constant(nn.Add(), (4,))), (9, 4)))
    assert names(program) == ["ADD"]
    assert [tensor.shape for tensor in program.tensors if tensor.data is not None] == [(1, 1, 4)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_constant_can_be_an_output_or_the_only_operand(target):
    table = nn.Constant(shape=(3, 4), trainable=True)
    layers = [nn.Activation("tanh"), table, nn.Sequential(table, nn.FullyConnected(5))]
    assert_files_match(target, [side_by_side(layers, (3, 4))])


@pytest.mark.slow
def test_a_constant_that_the_two_runtimes_round_apart_is_quantised_by_each(tmp_path):
    """tflite-micro rounds a tie away from zero, and LiteRT to the even neighbour."""
    model = in_format([with_constant(nn.Concatenate(), (4,))], (4,), "int8", None)
    quant = {"scale": np.float32(0.25), "zero_point": np.int32(0)}
    state = {
        "constant": {"value": np.float32([0.125, 0.375, 0.625, -0.125])},
        "concatenate": {
            name: own | quant for name, own in model.state["y0"]["concatenate"].items()
        },
    }
    model, x = dataclasses.replace(model, state=model.state | {"y0": state}), normal(4, 4)
    assert (model(x, target="tflm")[0] != model(x, target="litert")[0]).any()
    for target in ("tflm", "litert"):
        require_runtime(target)
    file = export_for_runtime(model, tmp_path / "m.tflite", verify=x)
    assert (file.verified_in, file.tolerance) == (("litert", "tflm"), 0)


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
def test_powers_of_positive_negative_and_zero_values(target):
    exponents = [0, 1, 2, 3, 6, -1, -2, 0.5, -0.5, 2.5, -1.5, 0.3, -1.7]
    model = side_by_side(list(map(nn.Power, exponents)), (6,))
    x = np.float32([[0.3, 1, 2.5, 40, -1.5, 0]])
    (found,) = in_runtime(target, (write_program(to_program(model, target)), [x]))
    with np.errstate(all="ignore"):
        for exponent, y in zip(exponents, found, strict=True):
            # Where the result is not a real number, XNNPACK may give anything.
            expected = np.float64(x) ** exponent
            real = np.isfinite(expected)
            np.testing.assert_allclose(y[real], expected[real], 1e-5, 1e-30, err_msg=str(exponent))


@dataclasses.dataclass(frozen=True)
class _Gated(nn.Layer):
    """`x * sigmoid(x)`, with an `apply` of its own for training."""

    def apply(self, params, state, x, *, ctx):
        return x * jax.nn.sigmoid(x), state

    def expand(self, x):
        gate = nn.Activation("sigmoid", name="gate")
        return nn.Graph(gate, nn.Node(nn.Multiply(), ["input", "gate"]))


def test_a_layer_without_an_operator_is_exported_through_its_expand():
    (program,) = assert_files_match("tflm", [filled(nn.TimeDistributed(_Gated()), (3, 4))])
    assert names(program) == ["LOGISTIC", "MUL"]


def test_a_cast_lets_a_file_take_and_give_plain_integers(exported):
    network = nn.Sequential(nn.Cast("float32"), nn.FullyConnected(40), nn.ArgMax(dtype="int64"))
    model = nnjax.Model.create(network, np.zeros((1, 12), np.uint8))
    (program,) = assert_files_match("litert", [model])
    assert [program.tensors[i].type for i in program.inputs + program.outputs] == ["uint8", "int64"]
    with pytest.raises(NnjaxError, match=r"(?s)tflm cannot cast uint8.*tflm gives no int64"):
        exported(model, target="tflm")


@pytest.mark.slow
def test_a_long_sequence_is_upsampled_without_drift_or_a_larger_file():
    """tflite-micro's own operator would be over a step off at the end of the longer one."""
    sizes = []
    for steps in (1200, 2400):
        x = np.sin(np.arange(steps, dtype=np.float32) / 3).reshape(1, -1, 1)
        layers = nn.Upsample(3, method="linear"), nn.FullyConnected(1, weight_initializer="ones")
        model = nnjax.Model.create(nn.Sequential(*layers), x)
        small = nnjax.quantize(model, "int8", calibration=x, target="tflm")
        content = write_program(to_program(small, "tflm"))
        sizes.append(len(content))
    [[found]] = in_runtime("tflm", (content, [x]))
    np.testing.assert_array_equal(found, small(x))
    np.testing.assert_allclose(found, model(x), atol=0.025)
    assert sizes[1] < sizes[0] + 100
