"""After 50 steps in C, the weights are those that `fit` gives, for each kind of part."""

import functools

import pytest

import nnjax
from nnjax import nn
from nnjax.interop.c import boards
from nnjax.interop.c.harness import harness_files, run_commands
from nnjax.interop.c.header import STACK_BYTES
from nnjax.ops.activations import ACTIVATIONS
from tests.interop.c.learning.cases import (
    MOMENTUM,
    SGD,
    Case,
    dense,
    pictures,
    quantized,
    sequences,
)
from tests.interop.c.toolchains import needs

pytestmark = [pytest.mark.slow, needs("host")]


def every_activation():
    """Side by side. Those with a pole get positive values."""
    poles = ["sqrt", "rsqrt", "log"]
    others = sorted(ACTIVATIONS.keys() - {"none", "tan", "floor", "round", *poles})
    return nn.Graph(
        nn.FullyConnected(3, name="hidden"),
        *(nn.Node(nn.Activation(name), "hidden", name=name) for name in others),
        *(nn.Node(nn.Activation(name), "exp", name=name) for name in poles),
        nn.Node(nn.Concatenate(), (*others, *poles)),
        nn.FullyConnected(3),
    )


def three_outputs():
    return nn.Graph(
        nn.FullyConnected(6, name="hidden"),
        nn.StopGradient(name="fixed"),
        nn.Constant(1, (6,), trainable=True, name="gain"),
        nn.Node(nn.Multiply(), ("hidden", "fixed", "gain")),
        nn.FullyConnected(2, activation="sigmoid", name="flags"),
        nn.Node(nn.FullyConnected(2), "input", name="frozen"),
        nn.Node(nn.LayerNorm(), "hidden"),
        nn.PReLU(),
        nn.FullyConnected(2, name="values"),
        outputs=("flags", "frozen", "values"),
    )


def pruned_int8(model, x, lengths):
    return quantized()(nnjax.prune(model, 0.5), x, lengths)


def compressed(model, x, lengths):
    formats = {"first": "float16", "hidden": "int4", "wide": "int8", "head": "bfloat16"}
    return nnjax.quantize(nnjax.prune(model, {"wide": 0.9}), formats)


CASES = {
    "all": Case(pictures(), (7, 6, 2), "all", SGD),
    "last": Case(sequences(nn.Reduce("max"), nn.FullyConnected(3)), (9, 2), "last 3", padded=True),
    "int8_last": Case(dense(), (5,), "last 2", convert=pruned_int8),
    "int8_biases": Case(
        nn.Sequential(nn.Conv(4, 3, activation="relu"), nn.TimeDistributed(nn.FullyConnected(3))),
        (6, 2),
        "biases",
        convert=quantized(),
        padded=True,
    ),
    "int8_units": Case(
        nn.Sequential(
            nn.Conv(6, 2, groups=2, activation="relu"), nn.Flatten(), nn.FullyConnected(3)
        ),
        (4, 2),
        {"conv": "units 2:5", "fully_connected": "biases"},
        MOMENTUM,
        convert=quantized(io="integer"),
    ),
    "halves": Case(
        nn.Sequential(dense(nn.FullyConnected(600, name="wide"), outputs=2), nn.Destandardize()),
        (5,),
        "second half",
        SGD,
        "mse",
        compressed,
    ),
    "activations": Case(every_activation(), (4,), "all", SGD),
    "patterns": Case(
        three_outputs(), (5,), {"frozen": "none"}, SGD, ["binary_cross_entropy", "none", "mae"]
    ),
}


@functools.cache
def generated(name):
    return CASES[name].generated(name)


@functools.cache
def replies(board, names, *flags, cpp=False):
    jobs = [(generated(name), CASES[name].commands) for name in names]
    files = harness_files([model for model, _ in jobs])
    with boards.built(files, board, [*boards.WARNINGS, *flags], cpp=cpp) as firmware:
        return dict(zip(names, run_commands(firmware, jobs), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_fifty_steps_equal_those_of_fit(name):
    CASES[name].check(replies("host", tuple(CASES), *boards.SANITIZERS, "-O0")[name])


@pytest.mark.parametrize(
    ("board", "cpp"),
    [
        pytest.param(name, name == "cortex-m4", marks=needs(name))
        for name in ("cortex-m0", "cortex-m4")
    ],
)
def test_a_board_takes_the_same_steps_within_the_stated_stack(board, cpp):
    found = replies(board, ("int8_last",), "-Os", cpp=cpp)["int8_last"]
    CASES["int8_last"].check(found)
    assert max(reply.measurement.stack_bytes for reply in found) <= STACK_BYTES
