"""Attention, matmuls and embeddings in files: against the runtimes, the floats, and imported."""

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from tests.interop.tflite.random_networks import assert_files_match
from tests.support import assert_close, normal

STEPS, VOCABULARY = 37, 11  # enough steps for the file to compute positions
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(32, STEPS), dtype=np.int32)
BIAS = normal(32, 1, 5, STEPS)


def side_by_side():
    """Each kind of attention, on embedded tokens and with a bias for its scores."""
    nodes = [
        nn.Node(nn.Embedding(VOCABULARY, 6, weight_initializer="he_normal"), "tokens", name="rows"),
        nn.PositionalEncoding(name="x"),
        nn.Slice(0, 5, axis=1, name="few"),
        nn.Node(nn.MultiHeadAttention(2, causal=True, window=4), "x", name="windowed"),
        nn.Node(
            nn.MultiHeadAttention(3, value_units=1, return_weights="mean"),
            ("few", "x", "x", "bias"),
            name="cross",
        ),
        nn.Node(nn.Attention(causal=True, window=2, output="weights"), ("x", "few"), name="blind"),
        nn.Node(nn.Permute((2, 1)), "few", name="transposed"),
        nn.Node(nn.MatMul(), ("x", "transposed"), name="product"),
    ]
    outputs = ["x", "windowed", "cross/0", "cross/1", "blind", "product"]
    network = nn.Graph(*nodes, input_names=("tokens", "bias"), outputs=outputs)
    return nnjax.Model.create(network, TOKENS, BIAS)


def quantized(model, format, calibration, **options):
    if format == "float32":
        return model
    return nnjax.quantize(model, format, calibration=calibration, **options)


def relative_error(found, exact):
    return np.sqrt(np.mean((np.asarray(found) - exact) ** 2)) / np.std(exact)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "targets"),
    [
        ("float32", ["tflm", "litert", "onert"]),
        ("int8", ["tflm"]),
        ("int8", ["litert_arm"]),
        ("int16", ["litert"]),
    ],
)
def test_the_runtimes_give_the_models_numbers(format, targets):
    floats = side_by_side()
    model = quantized(floats, format, (TOKENS, BIAS), target=targets[0])
    program, *_ = [assert_files_match(target, [model])[0] for target in targets]
    assert program.tensors[program.inputs[0]].type == "int32"
    found = verification.expected_outputs(model, [TOKENS, BIAS], targets[0])
    if targets[0] == "tflm":
        again = to_model(read_program(write_program(program)))
        outputs = verification.expected_outputs(again, [TOKENS, BIAS], "tflm")
        assert_close(outputs, found, verification.tolerance_of(program))
        assert_files_match("tflm", [again])
    if format == "float32":
        return
    on_floats = [op for op in program.operators if program.tensors[op.inputs[0]].type == "float32"]
    assert [op.name for op in on_floats if op.name != "RESHAPE"] == ["QUANTIZE"]
    assert [t.type for t in program.tensors if t.shape == (VOCABULARY, 6)] == ["int8"]
    exact = verification.expected_outputs(floats, [TOKENS, BIAS], None)
    assert max(map(relative_error, found, exact)) < {"int8": 0.06, "int16": 0.02}[format]
