"""Seeded random networks of every layer and type, as plain C, match their models on every board.

For a longer search, NNJAX_NETWORKS=10 draws ten networks of each kind in every format, and deeper
ones. NNJAX_FIRST_SEED gives other networks.
"""

import dataclasses
import functools
import os
import warnings

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.c.boards import SANITIZERS
from nnjax.interop.tflite.exporter.verification import random_inputs
from nnjax.nn.task import Task
from tests.interop.c.networks import cases_of, mismatches
from tests.interop.c.toolchains import needs
from tests.interop.tflite import random_networks as drawn

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("c_networks")]

COUNT, FIRST = (int(os.environ.get(f"NNJAX_{name}", 0)) for name in ("NETWORKS", "FIRST_SEED"))
CALIBRATED = ("int8", "int16", "int4")


def in_format(model, format, seed):
    """`pruned_int8` and the like are pruned first, with a structure that the seed chooses."""
    if format.startswith("pruned"):
        structure = ("weights", "1x4", "16x1")[seed % 3]
        model = nnjax.prune(model, (0.9, 0.6)[seed % 2], structure=structure)
    format = format.removeprefix("pruned_")
    if format not in CALIBRATED:
        return model
    inputs = random_inputs(dataclasses.replace(model, task=Task()), 32)
    return nnjax.quantize(model, format, calibration=tuple(inputs), target="tflm")


def every_operator(seed, format):
    return drawn.model_of_every_operator(seed, format, "tflm")


def built_layers(seed, format):
    return in_format(drawn.model_of_built_layers("tflm"), format, seed)


def chain(seed, format):
    return drawn.random_model(seed, format, "tflm", 5 if COUNT else 3)


def built_chain(seed, format):
    return drawn.random_model_of_built_layers(seed, format, "tflm")


def pictures(seed, format):
    """A deep chain of the layers that are fused, tuned and computed in place."""
    kinds = ["convolution", "depthwise"] * 2 + ["add", "pad", "activation", "dense"]
    kinds += ["max_pool", "average_pool"]
    rng = np.random.default_rng(seed)
    drawing = drawn.Drawing(rng, drawn.CLAMPS, kinds, widths=(1, 3, 4, 7, 8, 16, 32))
    shape = drawing.pick((12, 11, 3), (9, 10, 4), (16, 7, 1), (20, 8))
    body = drawing.network(shape, 8 if COUNT else 5, most=5000)
    last = nn.FullyConnected(16), nn.FullyConnected(16)  # which any structure can prune
    return in_format(drawn.filled(nn.Sequential(body, *last), shape, seed=seed), format, seed)


def with_lengths(seed, format):
    kinds = ["convolution", "depthwise", "max_pool", "average_pool", "dense"]
    drawing = drawn.Drawing(np.random.default_rng(seed), drawn.CLAMPS, kinds)
    body = drawing.network((11, 4), 2)
    after = drawn.shape_after(body, (11, 4))
    last = (drawing.recurrent, drawing.attention)[seed % 2](after)
    heads = nn.Node(last, "body", name="last"), nn.Node(nn.MeanOverTime(), "body", name="mean")
    network = nn.Graph(nn.Node(body, name="body"), *heads, outputs=["last", "mean"])
    model = in_format(drawn.filled(network, (11, 4), seed=seed), format, seed)
    return dataclasses.replace(model, task=Task(lengths="lengths"))


def streaming(seed, format):
    pick = drawn.Drawing(np.random.default_rng(seed), [], []).pick
    window = {"kernel_size": pick(2, 3), "dilation": pick(1, 2), "padding": pick("causal", "valid")}
    network = nn.Sequential(
        nn.Conv(pick(3, 8), 3, stride=pick(1, 2), padding="causal", activation="relu"),
        pick(nn.DepthwiseConv(**window), nn.Conv(4, **window), nn.MaxPool(2, padding="causal")),
        (
            nn.MeanOverTime(),
            nn.GRU(3, return_sequences=True),
            nn.LSTM(3),
            nn.MultiHeadAttention(1, causal=True, window=3),
        )[seed % 4],
        nn.FullyConnected(4),
    )
    return nnjax.streaming(in_format(drawn.filled(network, (24, 3), seed=seed), format, seed))[0]


def tokens(seed, format):
    network = nn.Sequential(nn.Embedding(11, 8), nn.LayerNorm(), nn.FullyConnected(5))
    model = nnjax.Model.create(network, np.zeros((1, 6), np.int32), seed=seed)
    return in_format(model, format, seed)


# The suite's part. Side by side, the first two kinds hold every layer and hide no error.
FORMATS = {
    every_operator: ["float32", "int8", "int16"],
    built_layers: ["int8"],
    pictures: ["int4", "pruned_int8"],
    with_lengths: ["int8"],
    streaming: ["int8"],
}
if COUNT:
    FORMATS = dict.fromkeys([*FORMATS, chain, built_chain, tokens], ("float32", *CALIBRATED))
    FORMATS[pictures] += ("pruned_int8", "pruned_int16", "pruned_float32")
    FORMATS[chain] += ("float16", "bfloat16", "int8+", "int4+", "sparse", "sparse_16x1")


@functools.lru_cache(1)
def cases(seed):
    kinds = [kind for kind in FORMATS if kind is not built_layers or seed == FIRST]
    with warnings.catch_warnings(action="ignore"):  # of layers that keep their format
        models = {
            f"{kind.__name__}_{format.replace('+', '_weights')}": kind(seed, format)
            for kind in kinds
            for format in FORMATS[kind]
        }
        return cases_of(models, 16 if COUNT else 6)


@pytest.mark.parametrize(
    ("board", "flags", "cpp"),
    [
        pytest.param("host", [*SANITIZERS, "-O0"], False, marks=needs("host"), id="sanitized"),
        pytest.param("host", ["-O0"], True, marks=needs("host"), id="c++"),
        pytest.param("cortex-m0", ["-Os"], False, marks=needs("cortex-m0"), id="cortex-m0"),
        pytest.param("cortex-m4", [], False, marks=needs("cortex-m4"), id="cortex-m4"),
        pytest.param("cortex-m55", [], True, marks=needs("cortex-m55"), id="cortex-m55"),
        pytest.param("riscv32", ["-Os"], False, marks=needs("riscv32"), id="riscv32"),
    ],
)
@pytest.mark.parametrize("seed", range(FIRST, FIRST + (COUNT or 1)))
def test_the_c_gives_the_models_numbers_within_its_stated_stack(seed, board, flags, cpp):
    assert mismatches(cases(seed), board, flags, cpp) == {}
