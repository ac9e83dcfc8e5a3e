"""A published model that keeps its state in variables, over a run of consecutive calls."""

import numpy as np
import optax
import pytest

import nnjax
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.schema import Program, TfliteOperator, TfliteTensor
from nnjax.interop.tflite.variables import with_variables
from nnjax.interop.tflite.writing import write_program
from tests.interop.tflite.programs import in_runtime
from tests.support import fit

pytestmark = pytest.mark.slow

CALLS = 60


@pytest.fixture
def file(reference):
    return reference / "reference/tflite/public/okay_nabu.tflite"


@pytest.fixture
def calls():
    """Features that drift slowly, to which the output responds more than to noise."""
    walk = np.random.default_rng(0).normal(0, 12, (CALLS * 3, 40)).cumsum(0)
    return (np.abs(walk % 510 - 255) - 128).astype(np.int8).reshape(CALLS, 3, 40)


@pytest.mark.parametrize("target", ["tflm", "litert"])
def test_it_matches_before_and_after_exporting_again(file, calls, target, tmp_path):
    model, again = nnjax.load(file), tmp_path / "again.tflite"
    nnjax.export(model, again, target=target)
    jobs = ((path.read_bytes(), [calls]) for path in (file, again))
    (before,), (after,) = in_runtime(target, *jobs)
    assert len(np.unique(before)) > 1
    np.testing.assert_array_equal(after, before)
    np.testing.assert_array_equal(model(calls.reshape(1, -1, 40), target=target)[0], before)
    old, new = (read_program(path.read_bytes()) for path in (file, again))
    assert (new.signature, len(new.inputs)) == (old.signature, 1)


def test_it_fine_tunes_on_sequences(file, calls, tmp_path):
    x, labels = calls.reshape(6, -1, 40), np.ones((6, CALLS // 6, 1), np.float32)
    model, optimizer = nnjax.load(file), optax.adam(1e-3)
    run = fit(model, (x, labels), loss="mse", optimizer=optimizer, batch_size=6, epochs=8)
    assert np.mean(run.model(x)) > np.mean(model(x))
    nnjax.export(run.model, tmp_path / "tuned.tflite", target="tflm", verify=True)


@pytest.mark.parametrize(("outputs", "start"), [(1, [1, 2]), (2, [3, 3])])
def test_a_variable_may_start_from_other_values_than_zero(outputs, start, tmp_path):
    tensors = tuple(TfliteTensor(name, (1, 2)) for name in ("x", "old", "new", "y", "z"))
    operators = [("ADD", (0, 1), (2,)), ("MUL", (2, 0), (3,)), ("SUB", (2, 0), (4,))][: 1 + outputs]
    ends = (*(3, 4)[:outputs], 2)
    program = Program(tensors, tuple(TfliteOperator(*op) for op in operators), (0, 1), ends)
    file, again = tmp_path / "total.tflite", tmp_path / "again.tflite"
    file.write_bytes(write_program(with_variables(program, ["total"], [np.float32([start])])))
    nnjax.export(nnjax.load(file), again, target="litert")
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    for found in in_runtime("litert", *((path.read_bytes(), [x]) for path in (file, again))):
        assert len(found) == outputs
        np.testing.assert_array_equal(found[0], (x.cumsum(0) + start) * x)
