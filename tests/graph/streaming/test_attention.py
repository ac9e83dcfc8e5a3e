"""Attention over a window, and positions, a step at a time."""

import numpy as np
import pytest

import nnjax
from nnjax import nn
from tests.support import assert_close, normal
from tests.targets.runners import require_runtime

# Longer than the model is built for, and than one digit of a position.
TOKENS = np.random.default_rng(0).integers(7, size=(4, 24), dtype=np.int32)


def network():
    return nn.Sequential(
        nn.Embedding(7, 4),
        nn.Conv(4, 3),  # its first outputs are warm-up, which no query may see
        nn.PositionalEncoding(),
        nn.MultiHeadAttention(2, value_units=3, causal=True, window=4),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("format", "hop"), [("float32", 3), ("int8", 1)])
def test_the_steps_give_the_whole_sequence_in_a_file(format, hop, tmp_path):
    model = nnjax.Model.create(network(), TOKENS[:, :12])
    if format != "float32":
        model = nnjax.quantize(model, format, calibration=TOKENS[:, :12], target="tflm")
    (step, state), outputs = nnjax.streaming(model, hop=hop), []
    require_runtime("tflm")
    verify = {"input": TOKENS} if format == "float32" else True
    nnjax.export(step, tmp_path / "step.tflite", target="tflm", verify=verify)
    if format == "float32":
        step, state = nnjax.streaming(nnjax.load(tmp_path / "step.tflite"))
    for t in range(0, 24, hop):
        y, *state = step(TOKENS[:1, t : t + hop], *state)
        outputs.append(y)
    whole = model(TOKENS[:1])
    assert_close(np.concatenate(outputs, 1)[:, 2:], whole, 1e-5 * (format == "float32"))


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
