"""Seeded random networks, in each format for each target, match the real runtime.

NNJAX_NETWORKS sets how many are drawn of each, for a longer search.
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
COUNT = int(os.environ.get("NNJAX_NETWORKS", 1))


@pytest.mark.parametrize(
    ("format", "target"), [(format, target) for format in RUNS for target in RUNS[format]]
)
def test_the_runtime_gives_the_models_numbers(format, target):
    # A format's targets share their seeds, and so most of what is compiled.
    seeds = range(first := zlib.crc32(format.encode()) % 1000 * 1000, first + COUNT)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(keeps its format|stays|compute in floats)")
        models = [random_model(seed, format, target, 3 if COUNT == 1 else 5) for seed in seeds]
    assert_files_match(target, models)
