"""A file that takes a length gives `model(x, mask=lengths)`, in the runtimes and imported again."""

import dataclasses

import numpy as np
import optax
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


@pytest.mark.slow
def test_training_with_lengths_gives_a_file_that_takes_them_and_trains_on(tmp_path):
    pytest.importorskip("ai_edge_litert")
    x, lengths = (
        np.random.default_rng(0).standard_normal((8, 5, 2), np.float32),
        np.arange(8) % 4 + 2,
    )
    x[np.arange(5) >= lengths[:, None]] = np.nan
    data, path = (x, np.ones((8, 3), int), lengths), tmp_path / "m.tflite"
    training = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1)}
    network = nn.Conv(3, 3, stride=2, padding="same")
    model = nnjax.fit(nnjax.Model.create(network, x), data, **training).model
    nnjax.export(model, path, target="litert", verify=(x, lengths))

    # The loss leaves out the same steps, so the next epoch is that of the model itself.
    own, imported = (nnjax.fit(m, data, **training) for m in (model, nnjax.load(path)))
    assert imported.history[0]["loss"] == pytest.approx(own.history[0]["loss"], rel=1e-5)
    np.testing.assert_allclose(imported.model(x, lengths), own.model(x, mask=lengths), atol=1e-6)

    nnjax.export(imported.model, tmp_path / "m.h", target="tflm")
    header = (tmp_path / "m.h").read_text()
    assert "#define M_LENGTH_INPUT 1\n#define M_MAX_LENGTH 5\n" in header


def test_calibrating_with_lengths_gives_a_file_that_takes_them():
    x, lengths = np.ones((2, 5, 2), np.float32), np.array([2, 5])
    model = nnjax.Model.create(nn.FullyConnected(1), x)
    for mask, inputs in [(None, 1), (lengths, 2)]:
        small = nnjax.quantize(model, "int8", calibration=x, mask=mask)
        assert len(to_program(small, "tflm").inputs) == inputs


def test_a_file_does_not_grow_with_the_number_of_steps():
    network = S(nn.Conv(2, 3, stride=2, padding="same"), nn.MeanOverTime())
    short, long = (to_program(with_lengths(network, (n, 1))[0], "tflm") for n in (200, 1000))
    assert len(write_program(long)) < len(write_program(short)) + 300


def test_a_file_that_only_names_lengths_takes_none():
    model, _ = with_lengths(nn.MeanOverTime(), (3, 2))
    program = to_program(dataclasses.replace(model, task=Task()), "tflm")
    older = dataclasses.replace(program, metadata={"nnjax": b'{"task": {"lengths": "n"}}'})
    assert to_model(older).task.lengths is None


@pytest.mark.slow
def test_a_float_file_is_imported_quantised_and_exported_again(tmp_path):
    if not is_installed("tflm"):
        pytest.skip("tflm is not installed")
    (model, x), lengths = with_lengths(branches([nn.Reduce("max")]), (4, 2)), np.arange(16) % 4 + 1
    imported = to_model(read_program(write_program(to_program(model, "tflm"))))
    small = nnjax.quantize(imported, "int8", calibration=x, mask=lengths, target="tflm")
    np.testing.assert_allclose(small(x, mask=lengths), model(x, mask=lengths), atol=0.1)
    nnjax.export(small, tmp_path / "m.tflite", verify=(x, lengths))
