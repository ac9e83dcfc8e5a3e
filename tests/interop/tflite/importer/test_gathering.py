"""BATCH_MATMUL and the gathers as other converters write them, against LiteRT."""

import numpy as np
import pytest

from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.importer.model import to_model
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from tests.interop.tflite.programs import Sketch, assert_matches, computed, in_runtime, stored
from tests.support import normal, quick_jit

GRID = (0.02, -3)


def as_int8(values):
    return np.int8(np.clip(np.round(values * 50), -127, 127))


def sketch(quantized):
    """A file with an output for each form, from (1, 3, 4) values and (1, 2, 2) indices below 3."""
    s, grid = Sketch(), GRID if quantized else None

    def values(*shape):
        return computed(*shape, grid=grid)

    def constant(*shape):
        floats = normal(*shape, seed=len(shape))
        return (
            stored(as_int8(floats), GRID[0], zero_points=np.int64([-3])) if grid else stored(floats)
        )

    x, at = values(1, 3, 4), computed(1, 2, 2, type="int32")
    rows, flat = s.RESHAPE(x, [3, 4], to=values(3, 4)), computed(4, type="int32")
    s.RESHAPE(at, [4], to=flat)
    wide = {"grid": (0.05, 2) if quantized else None}
    outputs = [
        s.BATCH_MATMUL(x, x, to=computed(1, 3, 3, **wide), adj_y=True),
        s.BATCH_MATMUL(rows, x, to=computed(1, 4, 4, **wide), adj_x=True),
        s.BATCH_MATMUL(x, constant(4, 5), to=computed(1, 3, 5, **wide)),
        s.BATCH_MATMUL(constant(2, 5, 3), x, to=computed(2, 5, 4, **wide)),
        s.GATHER(constant(3, 2, 5), at, to=values(1, 2, 2, 2, 5)),
        s.GATHER(constant(2, 3, 5), flat, to=values(2, 4, 5), axis=1),
        s.GATHER(x, [3, 0, 1, 1, 2], to=values(1, 3, 5), axis=-1),
        s.GATHER(x, at, to=values(1, 2, 2, 4), axis=1, batch_dims=1),
        s.GATHER_ND(constant(3, 4, 2), at, to=values(1, 2, 2)),
        s.GATHER_ND(x, [[0, 2], [0, 0]], to=values(2, 4)),
        s.GATHER_ND(rows, at, to=values(1, 2)),
        s.EMBEDDING_LOOKUP(flat, constant(3, 6), to=values(4, 6)),
    ]
    if not quantized:
        table = stored(as_int8(normal(3, 8)), [0.1, 0.02, 0.05])
        outputs.append(s.EMBEDDING_LOOKUP(flat, table, to=values(4, 8)))
    return s.file([x, at], outputs)


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [False, True])
def test_they_give_the_runtimes_numbers_and_export_again(quantized):
    file, x = sketch(quantized), normal(8, 3, 4)
    inputs = [
        as_int8(x) if quantized else x,
        np.random.default_rng(0).integers(0, 3, (8, 2, 2), "i4"),
    ]
    model = to_model(read_program(file))
    again = write_program(to_program(model, "litert"))
    expected, exported = in_runtime("litert", (file, inputs), (again, inputs))
    found = quick_jit(lambda *x: model(*x, target="litert"))(*inputs)
    for own, second, wanted in zip(found, exported, expected, strict=True):
        for y in (own, second):
            assert_matches(np.reshape(y, wanted.shape), wanted, 0 if quantized else 1e-5)
