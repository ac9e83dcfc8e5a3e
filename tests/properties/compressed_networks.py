"""Seeded random networks in every format, each with the data that it was calibrated on.

For a longer search, NNJAX_NETWORKS=10 draws ten deeper networks for every case.
"""

import os
import warnings
import zlib
from typing import NamedTuple

import numpy as np

import nnjax
from nnjax import nn
from nnjax.compress.selection import ACTIVATION_DTYPES
from nnjax.formats.registry import FORMATS
from nnjax.targets.runtimes import find_target
from tests.interop.tflite.random_networks import CLAMPS, CURVES, Drawing, filled, random_model
from tests.support import SCALED_FORMATS

_ON_INTEGERS = [
    *("dense", "convolution", "depthwise", "activation", "move", "branch", "halves"),
    *("average_pool", "max_pool", "mean", "distributed"),
]


class Case(NamedTuple):
    """With a calibration `method`, the activations are integers too."""

    format: str
    method: str | None = None
    target: str | None = None
    io: str = "float"
    is_mixed: bool = False  # whether some layers may have no integer form

    def __str__(self):
        parts = *self[:3], self.io == "integer" and "io", self.is_mixed and "mixed"
        return "-".join(filter(None, parts))


CALIBRATED = [
    Case("int8", "min_max"),
    Case("int8", "percentile", "tflm", "integer"),
    Case("int8", "least_error", "litert", is_mixed=True),
    Case("int4", "least_error", "tflm"),
    Case("int4", "min_max", "litert_reference", is_mixed=True),
    Case("uint8", "percentile", "onert"),
    Case("uint8", "min_max", "litert", "integer"),
    Case("int16", "least_error", "litert"),
    Case("int16", "percentile", "tflm", is_mixed=True),
]
BUILT_IN = [name for name, kind in FORMATS.items() if not hasattr(kind, "codec")]
# mxfp4 stands for the formats of its base class.
CASES = [*(Case(f) for f in BUILT_IN if f == "mxfp4" or f not in SCALED_FORMATS), *CALIBRATED]


def networks(case):
    """Models, each with inputs that have heavy tails, so that there are rare values to clip."""
    count = int(os.environ.get("NNJAX_NETWORKS", 0))
    for number in range(count or 1):
        yield _drawn(case, zlib.crc32(f"{case} {number}".encode()), depth=5 if count else 3)


def _drawn(case, seed, depth):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(keeps its format|stays|compute in floats)")
        model = _float_model(case, seed, depth)
        x = np.random.default_rng(seed).standard_t(3, (24, *model.example.arrays[0].shape[1:]))
        x = x.astype(np.float32)
        if case.method:
            options = {"method": case.method, "target": case.target, "io": case.io}
            model = nnjax.quantize(model, case.format, calibration=x, **options)
    return model, x


def _float_model(case, seed, depth):
    """For a case without calibration, it is in that case's format already."""
    if case.method is None:
        weights_only = "+" * (case.format in ("int8", "int4", "uint8"))
        return random_model(seed, case.format + weights_only, case.target, depth)
    if case.is_mixed:
        return random_model(seed, "float32", case.target, depth)
    runtime, dtype = find_target(case.target), ACTIVATION_DTYPES[case.format]
    activations = [name for name in CLAMPS + CURVES if name == "none" or runtime.runs(name, dtype)]
    drawing = Drawing(np.random.default_rng(seed), activations, _ON_INTEGERS)
    shape = drawing.pick((9, 4), (7, 6, 3))
    layers = [nn.Standardize(), *drawing.network(shape, depth).layers, nn.FullyConnected(4)]
    return filled(nn.Sequential(*layers), shape, seed=seed)
