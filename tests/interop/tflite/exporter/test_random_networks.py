"""Seeded random networks, in each format for each target, match the real runtime.

The targets for Arm run under qemu-user. For a longer search, NNJAX_NETWORKS=10 draws ten networks
of each kind for every pair, and deeper ones.
"""

import os
import warnings
import zlib

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.compress.selection import ACTIVATION_DTYPES
from nnjax.formats.registry import FORMATS
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from nnjax.targets.runtimes import TARGETS
from tests.interop.tflite.random_networks import (
    assert_files_match,
    built_layers,
    filled,
    model_of_built_layers,
    model_of_every_operator,
    random_model,
    random_model_of_built_layers,
)
from tests.support import SCALED_FORMATS, assert_close, assert_identical, normal

# A `+` stands for integer weights under a float input.
ALL_FORMATS = [*FORMATS, "int16", "int8+", "int4+", "uint8+"]
COUNT = int(os.environ.get("NNJAX_NETWORKS", 0))

_NAMES = {
    "CONV_2D": "convolution",
    "DEPTHWISE_CONV_2D": "depthwise_convolution",
    "AVERAGE_POOL_2D": "average_pool",
    "MAX_POOL_2D": "max_pool",
    "CONCATENATION": "concatenate",
    "BATCH_MATMUL": "matmul",
    "SUB": "subtract",
    "MUL": "multiply",
    "LOGISTIC": "sigmoid",
    "L2_NORMALIZATION": "l2_normalize",
    "RESIZE_BILINEAR": "resize_linear",
    "RESIZE_NEAREST_NEIGHBOR": "resize_nearest",
}
# The operators that `model_of_built_layers` uses, and `model_of_every_operator` leaves to it.
_FOR_BUILT_LAYERS = {
    *("hard_swish", "exp", "log", "log_softmax", "l2_normalize", "prelu", "squared_difference"),
    *("maximum", "minimum", "sum", "reduce_max", "reduce_min", "resize_linear", "resize_nearest"),
    *("gather", "strided_slice", "depth_to_space", "matmul"),
}


def is_only_imported(row, target):
    """`quantize` makes no such layer. Other tests run each in a file of its own."""
    is_one_way = row[0] == "dequantize" and not TARGETS[target].runs("quantize", row[1])
    return is_one_way or row[0] in ("requantize", "lstm") or row[1:] == ("int16", "int4")


def rows_of(format, target):
    """The rows of the target's table that a model in this format must use."""
    type, weights = ACTIVATION_DTYPES.get(format, "float32"), format.replace("int16", "int8")
    has_others = format in (*ACTIVATION_DTYPES, "float32")
    return {
        row
        for row in TARGETS[target]._table
        if not is_only_imported(row, target)
        and row[1] == type
        and (row[2] == weights if len(row) == 3 else has_others)
    }


def is_exported(format, target):
    """A format that rounds activations needs an operator. Any other can be stored as float32."""
    if format in (*ACTIVATION_DTYPES, "hybrid_int8", "q4_0", "q8_0"):
        return any(len(row) == 3 for row in rows_of(format, target))
    return (format, target) != ("shuffled_16x1", "onert")  # its file runs in onert_arm only


PAIRS = [(format, target) for format in ALL_FORMATS for target in TARGETS]
# Every file holds these as float32, so by default tests/formats/test_scaled.py is enough for them.
PAIRS = [pair for pair in PAIRS if is_exported(*pair) and (COUNT or pair[0] not in SCALED_FORMATS)]


def rows_in(program):
    """Each operator as a row of a table, with the format of its weight as the file stores it."""
    sources = {op.outputs[0]: op.inputs[0] for op in program.operators if len(op.inputs) == 1}
    for op in program.operators:
        name = _NAMES.get(op.name, op.name.lower())
        name = "tanh_gelu" if op.options.get("approximate") else name
        type = program.tensors[op.outputs[0] if name == "quantize" else op.inputs[0]].type
        if name not in ("fully_connected", "convolution", "depthwise_convolution"):
            yield name, type
            continue
        weight = program.tensors[sources.get(op.inputs[1], op.inputs[1])]
        if weight.sparsity:
            blocks = tuple(n for n in weight.sparsity.levels[len(weight.shape) :] if n != 1)
            yield name, type, {(16,): "sparse_16x1", (4,): "sparse_1x4"}.get(blocks, "sparse")
        elif (type, weight.type) == ("float32", "int8") and op.inputs[1] not in sources:
            yield name, type, "hybrid_int8"
        else:
            yield name, type, op.options.get("weights_format", weight.type)


@pytest.mark.sweep
@pytest.mark.parametrize(("format", "target"), PAIRS)
def test_the_runtime_gives_the_models_numbers(format, target):
    # A format's targets share their seeds, and so most of what is compiled.
    seeds = range(first := zlib.crc32(format.encode()) % 1000 * 1000, first + (COUNT or 1))
    wanted = {row for row in rows_of(format, target) if row[0] not in _FOR_BUILT_LAYERS}
    has_dense = any(row[0] == "fully_connected" for row in wanted)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(keeps its format|stays|compute in floats)")
        models = [model_of_every_operator(seed, format, target) for seed in seeds]
        if has_dense or (COUNT and not wanted):
            models += [random_model(seed, format, target, 5 if COUNT else 2) for seed in seeds]
    programs = assert_files_match(target, models)
    if target == "tflm":  # boards get these values as int8
        wanted -= {("depthwise_convolution", "int8", "int4")}
    assert wanted - set(rows_in(programs[0])) == set()


BUILT_PAIRS = [
    *[("float32", "tflm"), ("float32", "litert"), ("float32", "onert")],
    *[("int8", "tflm"), ("int8", "litert"), ("int8", "litert_arm")],
    *[("int16", "tflm"), ("int16", "litert"), ("uint8", "onert")],
]
if COUNT:
    BUILT_PAIRS += [("int8", "litert_reference"), ("int16", "litert_arm"), ("uint8", "onert_arm")]
    BUILT_PAIRS += [
        ("uint8", "litert"),
        ("uint8", "litert_arm"),
        ("int4", "tflm"),
        ("int4", "litert"),
    ]
# The most error, as a fraction of the float outputs' standard deviation.
ERRORS = {"int8": 0.06, "uint8": 0.06, "int16": 0.01, "int4": 0.2}
# These jump, so a step of the input can be a large error. l2_normalize has 8 bits at most.
COARSE = {"floor", "round", "arg_max", "arg_min", "l2_normalize"}


@pytest.mark.slow
@pytest.mark.parametrize(("format", "target"), BUILT_PAIRS)
def test_layers_that_targets_build_from_other_operators(format, target):
    model = floats = model_of_built_layers(target)
    x = normal(32, 4, 5, 4)
    if format != "float32":
        model = nnjax.quantize(floats, format, calibration=x, target=target)  # floats would warn
    seeds = range(COUNT if "onert" not in target else 0)
    chains = [random_model_of_built_layers(seed, format, target) for seed in seeds]
    program, *_ = assert_files_match(target, [model, *chains])
    wanted = {row for row in rows_of(format, target) if row[0] in _FOR_BUILT_LAYERS}
    assert wanted - set(rows_in(program)) == set()
    found = verification.expected_outputs(model, [x], target)
    if target == "tflm":
        again = to_model(read_program(write_program(program)))
        tolerance = verification.tolerance_of(program)
        assert_close(verification.expected_outputs(again, [x], target), found, tolerance)
    if format == "float32":
        return
    on_floats = [
        op.name for op in program.operators if program.tensors[op.inputs[0]].type == "float32"
    ]
    # onert has no uint8 requantisation, which the maximum needs for its tanh.
    assert on_floats.count("QUANTIZE") == 1 + ("onert" in target)
    assert set(on_floats) <= {"QUANTIZE", "RESHAPE"}
    exact = verification.expected_outputs(floats, [x], None)
    errors = {
        name: np.sqrt(np.mean((y - wanted) ** 2)) / wanted.std()
        for name, y, wanted in zip(built_layers(target), found, exact, strict=True)
    }
    assert {n: e for n, e in errors.items() if e > (0.3 if n in COARSE else ERRORS[format])} == {}


@pytest.mark.parametrize("target", TARGETS)
def test_no_operator_or_type_is_left_out(target):
    drawn = set().union(*(rows_of(*pair) for pair in PAIRS if pair[1] == target))
    left_out = {row for row in TARGETS[target]._table if not is_only_imported(row, target)} - drawn
    shuffled = {("fully_connected", "float32", "shuffled_16x1")}
    assert left_out == (shuffled if target == "onert" else set())


@pytest.mark.slow
def test_int8_values_are_moved_as_uint8_in_onert_and_load_again(tmp_path):
    layers = nn.Conv(4, (2, 2)), nn.Permute((3, 1, 2)), nn.Slice(1, None, axis=2)
    model, x = filled(nn.Sequential(*layers), (6, 5, 3)), normal(8, 6, 5, 3)
    small = nnjax.quantize(model, "int8", calibration=x, target="onert", io="integer")
    assert_files_match("onert", [small])
    nnjax.export(small, tmp_path / "moved.circle")
    x = (x * 30).astype("int8")
    assert_identical(nnjax.load(tmp_path / "moved.circle")(x, target="onert"), small(x))
