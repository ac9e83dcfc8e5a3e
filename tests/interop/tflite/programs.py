"""Small programs written operator by operator, and what the real runtimes make of a file."""

import numpy as np

from nnjax.interop.tflite.exporter.verification import one_by_one
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator, TfliteTensor
from nnjax.interop.tflite.writing import write_program
from tests.targets.runners import run_files


def computed(*shape, type="float32", grid=None, **fields):
    if grid:
        fields |= {"scales": np.float32([grid[0]]), "zero_points": np.int64([grid[1]])}
    return TfliteTensor("", shape, "int8" if grid and type == "float32" else type, **fields)


def stored(values, scales=None, **fields):
    data = np.asarray(values, np.int32 if isinstance(values, int | list) else None)
    scales = None if scales is None else np.float32(scales).ravel()
    return TfliteTensor("", data.shape, data.dtype.name, data, scales, **fields)


class Sketch:
    """`y = sketch.RELU(x, to=computed(1, 4))` adds an operator. Lists become int32 constants."""

    def __init__(self):
        self.places, self.operators = {}, []

    def __getattr__(self, name):
        def add(*inputs, to, **options):
            given = tuple(self.place(x) for x in inputs)
            outputs = tuple(map(self.place, to if isinstance(to, list) else [to]))
            version = 2 if name == "BROADCAST_TO" else 1  # LiteRT has no first version of it
            self.operators.append(TfliteOperator(name, given, outputs, options, version))
            return to

        return add

    def place(self, x):
        if x is None:
            return ABSENT
        return self.places.setdefault(
            x if isinstance(x, TfliteTensor) else stored(x), len(self.places)
        )

    def file(self, inputs, outputs, **metadata):
        starts, ends = (tuple(map(self.place, tensors)) for tensors in (inputs, outputs))
        program = Program(tuple(self.places), tuple(self.operators), starts, ends, metadata)
        return write_program(program)


def in_runtime(target, *jobs):
    """The outputs for each (file, inputs), one example at a time."""
    results = run_files(target, [one_by_one(*job) for job in jobs], arena=2**22)
    return [[np.concatenate(y) for y in outputs] for outputs in results]


def before_and_after(target, original, again, inputs):
    """The outputs of two files. If the first keeps an LSTM's state, each example starts afresh."""
    keeps_state = any(tensor.is_variable for tensor in read_program(original).tensors)
    rows = [slice(i, i + 1) for i in range(len(inputs[0]))] if keeps_state else [slice(None)]
    jobs = ((original, [x[part] for x in inputs]) for part in rows)
    *before, after = in_runtime(target, *jobs, (again, inputs))
    return [np.concatenate(parts) for parts in zip(*before, strict=True)], after


def assert_matches(found, expected, tolerance):
    """Within `tolerance` of the largest expected magnitude."""
    found = np.asarray(found)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    limit = tolerance * np.abs(expected.astype(float)).max()
    np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=limit, equal_nan=False)
