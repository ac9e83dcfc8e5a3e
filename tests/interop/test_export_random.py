"""Seeded random networks, in each format for each target, match the real runtime.

For a longer search, NNJAX_NETWORKS=10 draws ten deeper networks for every pair.
"""

import os
import warnings
import zlib

import pytest

from nnjax.formats.targets import TARGETS
from tests.interop.random_networks import assert_files_match, random_model

LITERTS = ["litert", "litert_reference"]
# A `+` stands for integer weights under a float input.
RUNS = {
    "float32": TARGETS,
    "float16": TARGETS,
    "bfloat16": ["litert"],
    "int8": ["tflm", *LITERTS],
    "int4": ["tflm", *LITERTS],
    "int16": ["tflm", *LITERTS],
    "uint8": [*LITERTS, "onert"],
    "int8+": ["tflm", *LITERTS],
    "int4+": LITERTS,
    "uint8+": LITERTS,
    "hybrid_int8": [*LITERTS, "onert"],
    "sparse": TARGETS,
    "sparse_16x1": TARGETS,
    "sparse_1x4": TARGETS,
    "shuffled_16x1": ["tflm", "litert"],
    "q4_0": ["onert"],
    "q8_0": ["onert"],
}
COUNT = int(os.environ.get("NNJAX_NETWORKS", 0))
# Each pair compiles a model, so the suite takes fewer.
BRIEF = {
    "float32": ["litert_reference", "onert"],
    "float16": ["litert"],
    "bfloat16": [],
    "int4": ["tflm", "litert"],
    "int16": ["tflm"],
    "uint8": ["litert", "onert"],
    "hybrid_int8": ["litert", "onert"],
    "int8+": ["litert"],
    "int4+": ["litert_reference"],
    "uint8+": [],
    "sparse": ["litert"],
    "sparse_16x1": ["litert_reference"],
    "sparse_1x4": [],
    "shuffled_16x1": [],
    "q8_0": [],
}
PAIRS = [
    (f, target) for f, targets in (RUNS if COUNT else RUNS | BRIEF).items() for target in targets
]


@pytest.mark.sweep
@pytest.mark.parametrize(("format", "target"), PAIRS)
def test_the_runtime_gives_the_models_numbers(format, target):
    # A format's targets share their seeds, and so most of what is compiled.
    seeds = range(first := zlib.crc32(format.encode()) % 1000 * 1000, first + (COUNT or 1))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(keeps its format|stays|compute in floats)")
        models = [random_model(seed, format, target, 5 if COUNT else 2) for seed in seeds]
    assert_files_match(target, models)
