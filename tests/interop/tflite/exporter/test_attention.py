"""Attention, matmuls and embeddings in files: against the runtimes, the floats, and imported."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from tests.interop.tflite.random_networks import assert_files_match
from tests.support import assert_close, assert_identical, fit, normal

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
        ("int16", ["litert_arm"]),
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
    if format == "float32":
        return
    on_floats = [op for op in program.operators if program.tensors[op.inputs[0]].type == "float32"]
    assert [op.name for op in on_floats if op.name != "RESHAPE"] == ["QUANTIZE"]
    assert [t.type for t in program.tensors if t.shape == (VOCABULARY, 6)] == ["int8"]
    exact = verification.expected_outputs(floats, [TOKENS, BIAS], None)
    assert max(map(relative_error, found, exact)) < {"int8": 0.06, "int16": 0.02}[format]


def language_model(steps, *first):
    attention = nn.MultiHeadAttention(2, causal=True, window=5, dropout=0.1)
    layers = nn.Embedding(VOCABULARY, 8), *first, nn.PositionalEncoding(), attention
    return nnjax.Model.create(nn.Sequential(*layers), np.zeros((1, steps), np.int32))


@pytest.fixture(scope="module")
def small():
    return nnjax.quantize(language_model(STEPS), "int8", calibration=TOKENS)


@pytest.mark.slow
def test_hidden_keys_change_no_bit(small):
    whole, lengths = np.asarray(small(TOKENS)), np.full(32, 9)
    assert_identical(small(TOKENS[:, :9]), whole[:, :9])
    assert_identical(small(TOKENS, mask=lengths)[:, :9], whole[:, :9])
    other_start = np.asarray(small(np.where(np.arange(STEPS) < 3, 0, TOKENS)))
    assert_identical(other_start[:, 7:], whole[:, 7:])
    assert (other_start[:, 6] != whole[:, 6]).any()


def test_a_window_is_that_of_jax():
    q, k, v = (normal(2, 9, 6, seed=seed) for seed in range(3))
    layer = nn.Attention(causal=True, window=3, heads=2)
    heads = (x.reshape(2, 9, 2, 3) for x in (q, k, v))
    expected = jax.nn.dot_product_attention(*heads, local_window_size=(2, 0))
    assert_close(nnjax.Model.create(layer, q, k, v)(q, k, v), expected.reshape(2, 9, 6))
    with pytest.raises(nnjax.NnjaxError, match="set causal"):
        nn.MultiHeadAttention(2, window=3)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["float32", "int8"])
def test_a_file_does_not_grow_with_the_sequence(format, small):
    def size(steps):
        model = language_model(steps)
        if format == "int8":
            model = dataclasses.replace(small, example=model.example)
        return len(write_program(to_program(model, "tflm")))

    assert size(4000) < size(100) + 800


@pytest.mark.slow
@pytest.mark.parametrize(("format", "target"), [("float32", "tflm"), ("int8", "litert")])
def test_a_file_with_lengths_leaves_padded_keys_out(format, target):
    nodes = [
        nn.Embedding(VOCABULARY, 4, name="x"),
        nn.MultiHeadAttention(2, return_weights="heads", name="all"),
        nn.Node(nn.Permute((2, 1)), "x", name="transposed"),
        nn.Node(nn.MatMul(), ("transposed", "all/0"), name="product"),
    ]
    tokens = TOKENS[:, :6]
    model = nnjax.Model.create(nn.Graph(*nodes, outputs=("all/0", "all/1", "product")), tokens)
    model = dataclasses.replace(model, task=dataclasses.replace(model.task, lengths="lengths"))
    assert_files_match(target, [quantized(model, format, tokens, target=target)])


@pytest.mark.slow
def test_a_bias_may_hide_keys_and_long_rows_keep_their_small_weights():
    x, bias = normal(2, 700, 4), np.tile(np.float32([0, -1, -1e9, -2]), (2, 1, 1, 175))
    layer = nn.MultiHeadAttention(1)
    model = nnjax.Model.create(layer, x[:, :8], x, x, bias)
    small = nnjax.quantize(model, "int8", calibration=(x[:, :8], x, x, bias))
    assert relative_error(small(x[:, :8], x, x, bias), model(x[:, :8], x, x, bias)) < 0.05


@pytest.mark.slow
def test_it_trains_on_integers_and_refuses_unknown_tokens(small):
    labels = TOKENS % 8
    options = {"optimizer": optax.adam(0.03), "epochs": 15, "batch_size": 16}
    trained = fit(small, (TOKENS, labels), **options).model
    assert (np.argmax(trained(TOKENS), -1) == labels).mean() > 0.5
    with pytest.raises(nnjax.NnjaxError, match="vocabulary has 11"):
        small(TOKENS + 1)


@pytest.mark.slow
def test_a_table_of_integer_weights_stays_in_bytes():
    model = nnjax.Model.create(nn.Embedding(VOCABULARY, 6), TOKENS)
    models = [nnjax.quantize(model, format) for format in ("int8", "uint8", "int4")]
    for target in ("tflm", "litert", "onert"):
        for program in assert_files_match(target, models):
            assert [t.data.itemsize for t in program.tensors if t.shape == (VOCABULARY, 6)] == [1]
