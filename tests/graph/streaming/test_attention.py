"""Attention over a window, and positions, a step at a time."""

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

# Longer than the model is built for, and than one digit of a position.
TOKENS = np.random.default_rng(0).integers(7, size=(4, 24), dtype=np.int32)


def network():
    return nn.Sequential(
        nn.Embedding(7, 4),
        nn.Conv(4, 3),  # its first outputs are warm-up, which no query may see
        nn.PositionalEncoding(),
        nn.MultiHeadAttention(2, value_units=3, causal=True, window=4),
        nn.Attention(causal=True, window=9),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "target", "hop"),
    [("float32", "litert", 3), ("int8", "tflm", 1), ("int16", "litert", 2)],
)
def test_the_steps_give_the_whole_sequence_in_jax_and_in_a_file(format, target, hop):
    model = nnjax.Model.create(network(), TOKENS[:, :12])
    if format != "float32":
        model = nnjax.quantize(model, format, calibration=TOKENS[:, :12], target=target)
    (step, state), outputs = nnjax.streaming(model, hop=hop), []
    for t in range(0, 24, hop):
        y, *state = step(TOKENS[:, t : t + hop], *state)
        outputs.append(y)
    assert_close(np.concatenate(outputs, 1)[:, 2:], model(TOKENS), 1e-5 * (format == "float32"))
    (program,) = assert_files_match(target, [step])
    again, inputs = (
        to_model(read_program(write_program(program))),
        verification.random_inputs(step, 4),
    )
    found, expected = (verification.expected_outputs(m, inputs, target) for m in (again, step))
    assert_close(found, expected, verification.tolerance_of(program))
    if format != "float32":
        assert "float32" not in {
            program.tensors[op.inputs[0]].type for op in program.operators if op.name != "RESHAPE"
        }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "looks ahead"),
        ({"causal": True}, "Give it a window"),
        ({"causal": True, "window": 2, "return_weights": "mean"}, "each pair of steps"),
    ],
)
def test_attention_that_cannot_stream_is_refused_by_name(options, message):
    layer = nn.MultiHeadAttention(1, name="mixing", **options)
    with pytest.raises(nnjax.NnjaxError, match=f"mixing.*{message}"):
        nnjax.streaming(nnjax.Model.create(nn.Sequential(layer), normal(1, 4, 2)))
