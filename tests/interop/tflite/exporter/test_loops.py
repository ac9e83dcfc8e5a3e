"""Recurrent layers as loops: in the runtimes, with no reset between calls, and imported again."""

import dataclasses

import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.graph.expand import expand
from nnjax.graph.ir import flatten
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.task import Task
from nnjax.nn.weights import named_weights
from nnjax.train.step.trainable import select_trainable
from tests.graph.streaming.test_model import run_steps
from tests.interop.tflite.random_networks import assert_files_match, filled
from tests.support import assert_close, fit, normal

X, H = normal(16, 5, 3), 2 * normal(16, 4, seed=1)
LENGTHS = np.arange(16) % 5 + 1
EVERYTHING = {"return_sequences": True, "return_state": True, "bidirectional": True}


def with_lengths(model):
    return dataclasses.replace(model, task=Task(lengths="lengths"))


def imported(program):
    return to_model(read_program(write_program(program)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tflm", "litert", "onert"])
def test_in_floats(target):
    strided = nn.Sequential(nn.Conv(3, 2, stride=2), nn.GRU(2, bidirectional=True))
    models = [
        with_lengths(filled(nn.LSTM(2, cell_clip=0.3, **EVERYTHING), (5, 3), (4,), (4,))),
        with_lengths(filled(strided, (7, 3))),
        filled(nn.TimeDistributed(nn.GRU(2, reset_after=False, return_sequences=True)), (2, 5, 3)),
        filled(nn.RNN(2, activation="relu", use_recurrent_bias=True), (1, 3)),
    ]
    programs = assert_files_match(target, models)
    if target == "tflm":
        again = list(map(imported, programs))
        assert_files_match(target, again)
        for pair in zip(models, again, strict=True):
            x = verification.random_inputs(pair[0], 32)
            assert_close(*(verification.expected_outputs(own, x, target) for own in pair))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "inputs", "format", "target"),
    [
        (nn.LSTM(2, cell_clip=0.5, return_sequences=True), (X,), "int8", "tflm"),
        (nn.GRU(2, reset_after=False), (X,), "int8", "litert_arm"),
        (nn.RNN(2, **EVERYTHING), (X, H), "int16", "litert"),
        (nn.RNN(2, return_sequences=True), (X,), "uint8", "onert"),
    ],
    ids=["lstm", "gru", "rnn", "onert"],
)
def test_on_integers_with_lengths(layer, inputs, format, target):
    floats = with_lengths(filled(layer, *(x.shape[1:] for x in inputs)))
    model = nnjax.quantize(floats, format, calibration=inputs, mask=LENGTHS, target=target)
    (program,) = assert_files_match(target, [model], len(X))
    x = [*inputs, np.int32(LENGTHS)]
    found, exact = (verification.expected_outputs(own, x, target) for own in (model, floats))
    assert_close(found, exact, 0.04)
    if target != "onert":  # which selects only floats
        types = {tensor.type for graph in program.subgraphs for tensor in graph.tensors}
        assert "float32" not in types
    if format == "int16":
        again = imported(program)
        assert_close(verification.expected_outputs(again, x, target), found, 0)
        bodies = to_program(again, target).subgraphs
        assert "float32" not in {tensor.type for graph in bodies for tensor in graph.tensors}


@pytest.mark.slow
def test_an_imported_loop_with_lengths_quantises_and_streams():
    network = nn.Sequential(nn.Conv(3, 2, padding="causal"), nn.RNN(2))
    floats = with_lengths(filled(network, (5, 3)))
    small = nnjax.quantize(imported(to_program(floats, "tflm")), "int8", calibration=X)
    graphs = to_program(small, "tflm").graphs
    on_floats = [
        op.name for g in graphs for op in g.operators if g.tensors[op.inputs[0]].type == "float32"
    ]
    assert on_floats == ["QUANTIZE"]
    (steps,) = run_steps(*nnjax.streaming(small), X)
    assert_close(steps[LENGTHS - 1, range(len(X))], floats(X, mask=LENGTHS), 0.04)


def test_a_file_does_not_grow_with_the_steps():
    layer = nn.GRU(2, **EVERYTHING)
    programs = (to_program(filled(layer, (steps, 3)), "tflm") for steps in (8, 8000))
    short, long = (len(write_program(program)) for program in programs)
    assert abs(long - short) < 64


@pytest.mark.slow
def test_calibration_sees_each_real_step_and_no_other():
    model = nnjax.Model.create(nn.RNN(1, activation="none", name="sum"), X[..., :1])
    ones = {name: np.full(p.shape, name != "bias", np.float32) for name, p in model.params.items()}
    model, x = dataclasses.replace(model, params=ones), np.ones((2, 5, 1), np.float32)
    small = nnjax.quantize(model, "int8", calibration=x, mask=[2, 4])
    (sums,) = (op for op in flatten(small) if op.path[-1] == "sums")
    assert (sums.quant.dtype, float(sums.state["result"]["high"])) == ("int16", 4)
    assert {row["activations"] for row in nnjax.report(small, model).rows} == {"int8", "int16"}


def test_patterns_select_what_they_did_in_the_float_model():
    layer = nn.GRU(2, bidirectional=True, use_recurrent_bias=True, name="gru")
    model = nnjax.Model.create(nn.Sequential(layer, nn.FullyConnected(2, name="head")), X)
    both = model, expand(model)
    patterns = "weight", "bias", "gru/weight", "recurrent_weight", "gru/reverse/recurrent_bias"
    for trainable in ["last 2", *({pattern: "all"} for pattern in patterns)]:
        before, after = (select_trainable(trainable, own)[1].names for own in both)
        sizes = (
            sorted(named_weights(own)[name].value.shape for name in names)
            for own, names in zip(both, (before, after), strict=True)
        )
        assert next(sizes) == next(sizes), trainable
    assert after == {"gru/reverse/step/recurrent_weight/bias"}


@pytest.mark.slow
def test_patterns_keep_their_weights_and_training_goes_through_the_loop(tmp_path):
    network = nn.Sequential(
        nn.RNN(4, dropout=0.1, name="memory"), nn.FullyConnected(2, name="head")
    )
    x = normal(64, 5, 3)
    data = x, np.int32(x[:, 0, 0] > 0), np.full(64, 3)  # only the first step tells
    formats = dict.fromkeys(["memory/weight", "memory/recurrent_weight", "head"], "int8")
    start = nnjax.quantize(nnjax.Model.create(network, x), formats, calibration=x, target="tflm")
    assert [w.value.format for w in named_weights(start).values() if w.output_axis] == ["int8"] * 3
    nnjax.export(start, tmp_path / "start.safetensors")
    start = nnjax.load(tmp_path / "start.safetensors")
    run = fit(start, data, optimizer=optax.adam(0.03), epochs=40, batch_size=32)
    assert run.history[-1]["loss"] < 0.3 < 0.6 < run.history[0]["loss"]
    assert_files_match("tflm", [run.model])
