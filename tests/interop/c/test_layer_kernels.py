"""The kernels of dense layers, convolutions and pools, on random shapes, against NumPy."""

import functools
import io
import re

import numpy as np
import pytest

from nnjax.interop.c import boards
from tests.interop.c.operator_cases import add_case, layer_case, pool_case, program_of
from tests.interop.c.toolchains import needs

LAYERS = ["FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"]
# The type of the inputs, the format of the weights, and how many cases each layer gets.
KINDS = [
    *[("int8", "int8", 14), ("int8", "int4", 6), ("int16", "int8", 4), ("float32", "float32", 4)],
    *[("float32", format, 1) for format in ("float16", "bfloat16", "int8", "int4")],
]


@functools.cache
def random_cases(seed):
    rng, cases = np.random.default_rng(seed), []
    for dtype, format, count in KINDS:
        cases += [layer_case(rng, name, dtype, format) for name in LAYERS * count]
        cases += [
            layer_case(rng, name, dtype, format, pruning)
            for pruning in [(1, 1), (1, 4), (16, 1)]
            for name in LAYERS[:2] * (count // 4)
        ]
    for dtype in ["int8", "int8", "int8", "int16", "float32"] * 2:
        cases += [pool_case(rng, name, dtype) for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")]
    cases += [add_case(rng) for _ in range(8)]
    return cases, program_of(cases)


def failures(seed, board, flags, cpp=False):
    cases, files = random_cases(seed)
    data = b"".join(values.tobytes() for case in cases for values in case.inputs.values())
    run = boards.run(files, board, data=data, flags=[*boards.WARNINGS, *flags], cpp=cpp)
    output, wrong = io.BytesIO(run.output), []
    for case in cases:
        expected = case.expected.ravel()
        found = np.frombuffer(output.read(expected.nbytes), expected.dtype)
        tolerance = 1e-5 * max(np.abs(expected).max(), 10) if expected.dtype.kind == "f" else 0
        if not np.allclose(found, expected, rtol=0, atol=tolerance):
            wrong.append(case.description)
    return wrong


@pytest.mark.slow
@pytest.mark.parametrize(
    ("board", "flags"),
    [
        pytest.param(board, flags, marks=needs(board), id=f"{board}{flags[0]}")
        for board, flags in [
            ("host", ["-O0", *boards.SANITIZERS]),
            ("cortex-m0", ["-Os"]),
            ("cortex-m4", ["-O2"]),
            ("cortex-m55", ["-O0"]),  # which leaves the fewest registers to the assembly
        ]
    ],
)
def test_kernels_give_what_numpy_does(board, flags):
    assert failures(2 if board == "host" else 0, board, flags) == []


def test_the_cases_reach_every_stage():
    _, files = random_cases(0)
    used = set(re.findall(r"/\* (?:multiply|finish) \*/ (\w+)", files["cases.c"]))
    layouts = ["int8", "int4", "blocks", "sparse"]
    assert used == {
        *(f"multiply_{inputs}_by_{layout}" for inputs in ("tile", "pixel") for layout in layouts),
        *(f"multiply_floats_by_{format}" for dtype, format, _ in KINDS if dtype == "float32"),
        *("multiply_int16_by_int8", "multiply_int16_by_sparse", "multiply_float32_by_sparse"),
        *(f"finish_{y}" for y in ("int8", "int8_tile", "int8_pixel", "int16", "float32")),
        *(f"finish_int8_{y}_by_table" for y in ("tile", "pixel")),
    }
    assert len(re.findall(r"/\* selections \*/ (?!NULL)", files["cases.c"])) > 4
