"""The C kernel gives `LogMel`'s bits, also where the compiler fuses multiplies and adds."""

import numpy as np
import pytest

import nnjax
from nnjax import Model, nn
from nnjax.interop.c import boards, verification
from nnjax.interop.c.export import to_c
from nnjax.interop.c.harness import call_models, harness_files
from tests.interop.c.toolchains import needs
from tests.interop.tflite.exporter.test_audio import FLOATS, LAYER, LENGTHS, PCM, classifier
from tests.nn.layers.test_audio import sound

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    pairs = sound(8, 700).reshape(4, 2, -1) / np.float32(32768)
    speech = Model.create(nn.TimeDistributed(nn.LogMel(8000, window=200, hop=80)), pairs)
    dense = Model.create(nn.LogMel(100, window=3, hop=1, bands=2), PCM)  # its output is larger
    step, _ = nnjax.streaming(Model.create(LAYER, PCM))
    jobs = [
        verification.calls_for(to_c(speech, "speech"), pairs),
        verification.calls_for(to_c(dense, "dense"), PCM),
        verification.calls_for(to_c(classifier(), "clip", io="integer"), (FLOATS, LENGTHS)),
        verification.calls_for(to_c(step, "stream"), PCM),
    ]
    return jobs, [verification.expected_for(job) for job in jobs]


@pytest.mark.parametrize(
    "board", [pytest.param(name, marks=needs(name)) for name in ("host", "cortex-m4")]
)
def test_features_are_exact(cases, board):
    jobs, expected = cases
    flags = [*boards.WARNINGS, *(boards.SANITIZERS if board == "host" else ())]
    with boards.built(harness_files([job.model for job in jobs]), board, flags) as firmware:
        results = call_models(firmware, jobs)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(found.outputs[0], wanted[0])


def test_quantised_features_replace_the_samples():
    x = sound(2, 8000)
    model = Model.create(nn.Sequential(nn.LogMel(8000), nn.FullyConnected(2)), x)
    small = nnjax.quantize(model, "int8", calibration=x, io="integer", target="tflm")
    assert to_c(small, "m").arena_bytes < x[0].nbytes + 1500
