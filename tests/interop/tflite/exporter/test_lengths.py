"""A file that takes a length gives `model(x, mask=lengths)`, in the runtimes and imported again."""

import dataclasses

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.exporter.arena import arena_bound
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.interpreters import is_installed, run_files
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.task import Task

S, TIME_LAST = nn.Sequential, nn.Permute((2, 1))
HEADS = {
    "windows": [
        S(nn.Conv(2, 5, stride=3, padding="same"), nn.DepthwiseConv(2, padding=[(1, 2)])),
        nn.AveragePool(3, stride=2, padding="same"),
        nn.MaxPool(3, stride=1, padding=2),
        S(nn.Pad([(1, 2)]), nn.Slice(2, 9, axis=1), nn.ConvTranspose(2, 3, stride=2)),
        nn.Upsample(2, method="linear"),
    ],
    "reductions": [
        nn.MeanOverTime(),
        nn.Reduce("sum"),
        nn.Reduce("min"),
        nn.ArgMax(axis=1),
        S(TIME_LAST, nn.Activation("softmax")),
        S(nn.Flatten(), nn.FullyConnected(2)),
        nn.TimeDistributed(S(nn.Reshape((3, 1)), nn.Conv(1, 2))),
    ],
}


def with_lengths(network, shape):
    x = np.random.default_rng(0).standard_normal((16, *shape), np.float32)
    model = nnjax.Model.create(network, x)
    return dataclasses.replace(model, task=Task(lengths="lengths")), x


def branches(heads):
    nodes = [nn.Node(head, "trunk", name=f"head_{i}") for i, head in enumerate(heads)]
    trunk = nn.FullyConnected(3, bias_initializer="ones", name="trunk")
    return nn.Graph(trunk, *nodes, outputs=[node.name for node in nodes])


def require_same_in_runtime(model, target, format):
    """The file and the file exported again must match the model, and so must the imported one."""
    program = to_program(model, target)
    imported = to_model(read_program(write_program(program)))
    programs = [program, to_program(imported, target)]
    inputs = verification.random_inputs(model, 48)
    expected = verification.expected_outputs(model, inputs, target)
    jobs = [verification.one_by_one(write_program(own), inputs) for own in programs]
    results = run_files(target, jobs, max(map(arena_bound, programs)))
    tolerance = 1e-5 if format == "float32" else 0
    for found in [*results, verification.expected_outputs(imported, inputs, target)]:
        verification.require_match(found, expected, tolerance, target)
    return imported, programs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "format", "target"),
    [
        ("windows", "float32", "litert"),
        ("windows", "int8", "tflm"),
        ("reductions", "float32", "tflm"),
        ("reductions", "int8", "litert"),
        ("reductions", "int16", "tflm"),
    ],
)
def test_a_file_follows_the_masks_of_the_model(heads, format, target):
    if not is_installed(target):
        pytest.skip(f"{target} is not installed")
    model, x = with_lengths(branches(HEADS[heads]), (11, 2))
    if format != "float32":
        model = nnjax.quantize(model, format, calibration=x, target=target)
    _, programs = require_same_in_runtime(model, target, format)
    for program in programs * (format != "float32"):
        in_floats = (
            op for op in program.operators if program.tensors[op.outputs[0]].type == "float32"
        )
        assert {op.name for op in in_floats} <= {"DEQUANTIZE", "RESHAPE"}
