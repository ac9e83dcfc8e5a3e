"""Loops in the forms that TensorFlow's converter gives Keras's layers, and the integer LSTM."""

import dataclasses

import numpy as np
import pytest

import nnjax
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from tests.interop.tflite.programs import (
    Sketch,
    assert_matches,
    before_and_after,
    computed,
    in_runtime,
    stored,
)
from tests.support import normal

STEPS, FEATURES, UNITS = 4, 3, 2


def scalar(type="int32"):
    return computed(type=type)


def indices(n):
    return computed(n, type="int32")


def variables(kept):
    """Two counters, the outputs so far, the state, the sequence with time first, and a weight."""
    arrays = (kept, 1, UNITS), (1, UNITS), (STEPS, 1, FEATURES), (UNITS, FEATURES)
    return [scalar(), scalar(), *(computed(*shape) for shape in arrays)]


def written(f, outputs, h, at, by_slices):
    step = f.EXPAND_DIMS(h, 0, to=computed(1, 1, UNITS))
    at = f.RESHAPE(at, [1], to=indices(1))
    whole = computed(*outputs.shape)
    if not by_slices:
        begin = f.CONCATENATION(at, [0, 0], axis=0, to=indices(3))
        return f.DYNAMIC_UPDATE_SLICE(outputs, step, begin, to=whole)
    size = f.CONCATENATION(at, [-1, -1], axis=0, to=indices(3))
    begin = f.CONCATENATION(f.ADD(at, [1], to=indices(1)), [0, 0], axis=0, to=indices(3))
    parts = [
        f.SLICE(outputs, *ends, to=computed(1, 1, UNITS, open_axes=(0,)))
        for ends in (([0, 0, 0], size), (begin, [-1, -1, -1]))
    ]
    return f.CONCATENATION(parts[0], step, parts[1], axis=0, to=whole)


def keras_rnn(by_slices=True, kept=STEPS, stride=1):
    f, (count, t, *_) = Sketch(), (given := variables(kept))
    limits = [f.LESS(counter, STEPS, to=scalar("bool")) for counter in (count, t)]
    condition = read_program(f.file(given, [f.LOGICAL_AND(*limits, to=scalar("bool"))]))

    f, (count, t, outputs, h, x, weight) = Sketch(), (given := variables(kept))
    step = f.GATHER(x, t, axis=0, to=computed(1, FEATURES))
    sums = [
        f.FULLY_CONNECTED(*pair, None, to=computed(1, UNITS))
        for pair in ((step, weight), (h, stored(normal(UNITS, UNITS))))
    ]
    h = f.TANH(f.ADD(*sums, to=computed(1, UNITS)), to=computed(1, UNITS))
    outputs = written(f, outputs, h, t if kept > 1 else stored(0), by_slices)
    counters = [f.ADD(counter, stride, to=scalar()) for counter in (count, t)]
    body = read_program(f.file(given, [*counters, outputs, h, x, weight]))

    f, x = Sketch(), computed(1, STEPS, FEATURES)
    steps = f.TRANSPOSE(x, [1, 0, 2], to=computed(STEPS, 1, FEATURES))
    zeros = (stored(np.zeros(shape, np.float32)) for shape in ((kept, 1, UNITS), (1, UNITS)))
    given = 0, 0, *zeros, steps, stored(normal(UNITS, FEATURES, seed=1))
    results = f.WHILE(*given, cond_subgraph_index=1, body_subgraph_index=2, to=variables(kept))
    y = f.TRANSPOSE(results[2], [1, 0, 2], to=computed(1, kept, UNITS))
    main = read_program(f.file([x], [y, results[3]]))
    return dataclasses.replace(main, subgraphs=(condition, body))


@pytest.mark.slow
def test_the_loops_of_keras():
    programs, x = [keras_rnn(), keras_rnn(False), keras_rnn(kept=1)], normal(3, STEPS, FEATURES)
    models = [to_model(read_program(write_program(program))) for program in programs]
    programs += [to_program(model, "litert") for model in models]
    results = in_runtime("litert", *((write_program(program), [x]) for program in programs))
    for model, outputs in zip(models * 2, results, strict=True):
        for found, expected in zip(model(x), outputs, strict=True):
            assert_matches(found, expected, 1e-5)


@pytest.mark.parametrize("stride", [0, 2])
def test_a_loop_that_repeats_or_skips_steps_is_refused(stride):
    with pytest.raises(nnjax.NnjaxError, match=r"WHILE.*a loop that does not take each step once"):
        to_model(keras_rnn(stride=stride))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tflm", "litert", "litert_arm"])
def test_every_step_of_an_integer_lstm_is_exact(reference, target):
    file = reference / "reference/tflite/public/keras_lstm_mnist_ptq.tflite"
    program = read_program(file.read_bytes())
    lstm = program.operators[1]
    alone = dataclasses.replace(
        program, operators=(lstm,), inputs=lstm.inputs[:1], outputs=lstm.outputs
    )
    x = np.random.default_rng(0).integers(-128, 128, (6, 28, 28), np.int8)
    model, content = to_model(alone), write_program(alone)
    again = write_program(to_program(model, target))
    [expected], [repeated] = before_and_after(target, content, again, [x])
    assert_matches(model(x, target=target), expected, 0)
    assert_matches(repeated, expected, 0)
