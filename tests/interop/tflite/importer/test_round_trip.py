"""Files that nnjax wrote come back as the same model; damaged, they give a clear error."""

import dataclasses
import functools
import os
import warnings

import flatbuffers
import numpy as np
import pytest
import tflite

import nnjax
from nnjax import nn
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.schema import SparseAxis, Sparsity, TfliteTensor
from nnjax.nn.task import Task
from tests.interop.damage import survey_damage
from tests.interop.tflite.programs import Sketch, assert_matches, computed, in_runtime
from tests.interop.tflite.random_networks import filled, random_model
from tests.support import assert_identical, normal, weight_for

FORMATS = {
    **dict.fromkeys(["float16", "int8", "int4", "uint8", "hybrid_int8"], "litert"),
    **dict.fromkeys(["sparse", "sparse_1x4", "sparse_16x1"], "litert"),
    **dict.fromkeys(["q4_0", "q8_0", "shuffled_16x1"], "onert"),
}


def dense_model(format):
    weight = nnjax.encode(weight_for(format, 32, 16), format)
    model = nnjax.Model.create(
        nn.Sequential(nn.FullyConnected(16, activation="relu", name="head")), normal(1, 32)
    )
    weight = weight.values if format == "float16" else weight
    return dataclasses.replace(model, params={"head": {"weight": weight, "bias": normal(16)}})


def exported(model, folder, target="litert", **options):
    path = folder / ("model.circle" if target == "onert" else "model.tflite")
    with warnings.catch_warnings(action="ignore"):  # of weights that are widened, or need Arm
        nnjax.export(model, path, target=target, **options)
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_a_dense_layer_returns_in_its_format(format, tmp_path):
    model = dense_model(format)
    again = nnjax.load(exported(model, tmp_path, FORMATS[format]))
    assert again.network == model.network
    assert_identical(again.params, model.params)


FLOAT_NETWORKS = {
    "recurrent": nn.Sequential(
        nn.LSTM(3, bidirectional=True, return_sequences=True, cell_clip=0.2),
        nn.LSTM(2, bidirectional=True),
        nn.Activation("softplus"),
    ),
    "sliding": nn.Sequential(
        nn.Conv(4, 3, padding="causal", dilation=2),
        nn.ConvTranspose(2, 2, stride=3, padding="same"),
        nn.MaxPool(3, padding=[[2, 0]]),
        nn.Reshape((3, 4, 1)),
        nn.TimeDistributed(nn.Sequential(nn.DepthwiseConv(2, multiplier=2), nn.Reduce("mean"))),
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FLOAT_NETWORKS)
def test_layers_of_several_operators_return_with_their_numbers(name, tmp_path):
    x = normal(5, 6, 4)
    model = filled(FLOAT_NETWORKS[name], (6, 4))
    again = nnjax.load(exported(model, tmp_path))
    assert_matches(again(x), np.asarray(model(x)), 1e-5)


# Integers compile slowly, so they share the four networks out. NNJAX_NETWORKS gives each its own.
SEEDS = {
    **dict.fromkeys([("float32", "tflm"), ("float32", "onert")], (0, 1, 2, 3)),
    **dict.fromkeys([("float16", "litert"), ("q4_0", "onert")], (0, 1, 2, 3)),
    ("int8", "litert"): (1, 3),
    ("int16", "tflm"): (0,),
    ("uint8", "litert_reference"): (2,),
}
COUNT = int(os.environ.get("NNJAX_NETWORKS", 0))


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("format", "target", "seed"),
    [(*pair, seed) for pair, seeds in SEEDS.items() for seed in range(COUNT) or seeds],
)
def test_a_random_network_returns_and_exports_again(format, target, seed, tmp_path):
    model = random_model(seed, format, target)
    path = exported(model, tmp_path, target)
    again, (x,) = nnjax.load(path), verification.random_inputs(model, 16)
    content = exported(again, tmp_path, target).read_bytes()
    tolerance = verification.tolerance_of(read_program(content))
    found = np.asarray(again(x, target=target))
    assert_matches(found, np.asarray(model(x, target=target)), tolerance)
    assert_matches(found, in_runtime(target, (content, [x]))[0][0], tolerance)


@functools.cache
def classifier():
    network = nn.Sequential(
        nn.Standardize(), nn.Conv(2, 2), nn.MaxPool(2), nn.Flatten(), nn.FullyConnected(2)
    )
    model = filled(network, (6, 4))
    task = Task("cross_entropy", tuple("abcd"), label=("y",), classes=("no", "yes"), window=6)
    model = dataclasses.replace(model, task=task)
    return nnjax.quantize(model, "int8", calibration=normal(20, 6, 4))


@pytest.mark.slow
@pytest.mark.parametrize("io", ["float", "integer"])
def test_the_task_and_the_standardising_return(io, tmp_path):
    model, x = classifier(), normal(20, 6, 4)
    first = exported(model, tmp_path, "tflm", io=io).read_bytes()
    again = nnjax.load(tmp_path / "model.tflite")
    assert again.task == model.task
    found = again(x, target="tflm")
    if io == "integer":
        program = read_program(first)
        output = program.tensors[program.outputs[0]]
        found = np.float32(np.int64(found) - output.zero_points) * output.scales
    assert_identical(found, model(x, target="tflm"))
    assert read_program(exported(again, tmp_path, "tflm").read_bytes()).metadata == (
        read_program(first).metadata
    )


def test_every_cut_is_noticed(tmp_path):
    path = exported(classifier(), tmp_path)
    content = path.read_bytes()
    for size in [*range(12), *range(12, len(content), 41), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(nnjax.NnjaxError, match=r"model.tflite: .*(cut short|not a .tflite)"):
            nnjax.load(path)


def damageable(kind, folder):
    if kind == "integer":
        return exported(classifier(), folder, io="integer")
    if kind in FLOAT_NETWORKS:
        return exported(filled(FLOAT_NETWORKS[kind], (6, 4)), folder)
    return exported(dense_model(kind), folder, FORMATS[kind])


@pytest.mark.parametrize("kind", ["integer", "sparse_1x4"])
def test_damage_gives_an_error_or_a_model(kind, tmp_path):
    assert survey_damage(damageable(kind, tmp_path), rounds=120) > 30


@pytest.mark.accuracy
@pytest.mark.parametrize("kind", ["integer", *FLOAT_NETWORKS, "sparse_16x1", "int4", "q4_0"])
def test_much_damage_gives_errors_or_models(kind, tmp_path):
    assert survey_damage(damageable(kind, tmp_path), rounds=500, seed=1) > 100


def refusal(content, folder):
    (folder / "model.tflite").write_bytes(content)
    with pytest.raises(nnjax.NnjaxError) as raised:
        nnjax.load(folder / "model.tflite")
    return str(raised.value)


ONE_ROW = SparseAxis(np.array([0, 1]), np.array([0]))


@pytest.mark.parametrize(
    ("shape", "sparsity", "message"),
    [
        ((2**15, 2**15), None, "takes 4294967296 bytes, not 4"),
        ((2**30, 2**30), None, "has shape"),
        ((1, 2**27), Sparsity((0, 1), (), (1, ONE_ROW)), "stores 1 values"),
        ((1, 2**30), Sparsity((0, 1), (), (1, ONE_ROW)), "would unpack to 4,294,967,296"),
    ],
)
def test_a_shape_beyond_the_file_allocates_nothing(shape, sparsity, message, tmp_path):
    f, x = Sketch(), computed(1, shape[1])
    weight = TfliteTensor("", shape, data=np.ones(1, np.float32), sparsity=sparsity)
    y = f.FULLY_CONNECTED(x, weight, None, to=computed(1, shape[0]))
    assert message in refusal(f.file([x], [y]), tmp_path)


@pytest.mark.parametrize("notes", [b"{", b"[]", b'{"task":{"classes":3}}', b'{"standardize":[1]}'])
def test_damaged_metadata_is_named(notes, tmp_path):
    f, x = Sketch(), computed(1, 4)
    y = f.RELU(x, to=computed(1, 4))
    assert "metadata 'nnjax'" in refusal(f.file([x], [y], nnjax=notes), tmp_path)


def test_several_subgraphs_are_refused(tmp_path):
    builder = flatbuffers.Builder()
    tflite.SubGraphStart(builder)
    graph = tflite.SubGraphEnd(builder)
    builder.StartVector(4, 2, 4)
    builder.PrependUOffsetTRelative(graph)
    builder.PrependUOffsetTRelative(graph)
    graphs = builder.EndVector()
    tflite.ModelStart(builder)
    tflite.ModelAddSubgraphs(builder, graphs)
    builder.Finish(tflite.ModelEnd(builder), b"TFL3")
    assert "2 subgraphs" in refusal(builder.Output(), tmp_path)
