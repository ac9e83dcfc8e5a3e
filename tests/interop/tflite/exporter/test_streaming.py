"""A streaming file, fed its own state in a real runtime, gives the whole sequence's outputs."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pytest

import nnjax
from nnjax import Model, nn
from nnjax.interop.tflite.reading import read_program
from nnjax.nn.task import Task
from tests.graph.streaming.test_model import X, branches, causal, run_steps, valid
from tests.support import unavailable

pytestmark = pytest.mark.slow


def quantized(network, format="int8", **options):
    return nnjax.quantize(Model.create(network, X), format, calibration=X, **options)


def test_an_integer_file_verifies_and_has_no_floats(tmp_path):
    network = branches(
        late=("input", valid(3, 2)),
        pooled=("late", nn.MaxPool(2, padding="causal")),
        mean=("late", nn.MeanOverTime()),
        total=("late", nn.Reduce("sum")),
    )
    step, state = nnjax.streaming(quantized(network))
    nnjax.export(step, tmp_path / "step.tflite", io="integer", verify=X)
    program = read_program((tmp_path / "step.tflite").read_bytes())
    assert "float32" not in {tensor.type for tensor in program.tensors}
    assert len(program.inputs) == 1 + len(state)


def test_a_model_with_lengths_streams_without_them(tmp_path):
    model = quantized(nn.Sequential(causal(3, 2), nn.MeanOverTime()), target="tflm")
    model = dataclasses.replace(model, task=Task(lengths="lengths"))
    step, state = nnjax.streaming(model)
    (means,), lengths = run_steps(step, state, X), np.array([5, 24, 11])
    np.testing.assert_array_equal(means[lengths - 1, range(3)], model(X, mask=lengths))
    nnjax.export(step, tmp_path / "step.tflite", verify=True)


def test_onert_is_refused_a_running_mean_on_integers(tmp_path):
    model = quantized(nn.Sequential(causal(3, 2), nn.MeanOverTime()), "uint8", target="onert")
    with pytest.raises(nnjax.NnjaxError, match="int32 operators of a running mean"):
        nnjax.export(nnjax.streaming(model)[0], tmp_path / "step.circle")


def test_a_float_file_verifies(tmp_path):
    network = nn.Sequential(valid(3, 2), nn.GRU(2, return_sequences=True), nn.MeanOverTime())
    step, _ = nnjax.streaming(Model.create(network, X))
    nnjax.export(step, tmp_path / "step.tflite", verify=True)
    loaded, state = nnjax.streaming(nnjax.load(tmp_path / "step.tflite"))
    (found,) = run_steps(loaded, state, X)
    np.testing.assert_allclose(found[-1], Model.create(network, X)(X), atol=1e-5)


def test_the_header_resets_the_state(cli, tmp_path):
    if not shutil.which("gcc"):
        unavailable("gcc is not installed")
    model = quantized(nn.Sequential(causal(2, 3, stride=2), valid(2, 2)))
    nnjax.export(model, tmp_path / "m.safetensors")
    result = cli("export", tmp_path / "m.safetensors", tmp_path / "m.h", "--streaming", "--json")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "m.h"\nint main(void) { m_state_t state; m_reset(&state);\n'
        "const int8_t *bytes = (const int8_t *)&state;\n"
        'printf("%d %d %d", M_HOP, M_OUTPUT_DELAY, M_STATE_INPUT);\n'
        "for (int i = 0; i < M_STATE_COUNT; i++) for (int j = 0; j < m_state_bytes[i]; j++)\n"
        'printf(" %d", bytes[m_state_offsets[i] + (size_t)j]); }'
    )
    flags = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
    subprocess.run(["gcc", *flags, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    state = np.concatenate([np.ravel(part) for part in nnjax.streaming(model)[1]])
    assert list(map(int, printed.split())) == [2, 1, 1, *state]
    assert (result.json["hop"], result.json["state_bytes"]) == (2, len(state))
