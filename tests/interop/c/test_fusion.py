"""Fused operators: what is left of a network, and that it still gives the model's outputs."""

import functools

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.c import boards
from nnjax.interop.c.export import to_c
from nnjax.interop.c.lowering import to_program
from tests.interop.c.networks import cases_of, mismatches
from tests.interop.c.toolchains import needs


def model_of(network, shape, format=None):
    x = np.random.default_rng(0).normal(size=(16, *shape)).astype(np.float32)
    model = nnjax.Model.create(network, x)
    rng = np.random.default_rng(1)
    biases = {
        name: rng.normal(size=weight.shape).astype(np.float32)
        for name, weight in nnjax.patterns.named_leaves(model.params).items()
        if name.endswith("bias")
    }
    model = nnjax.load_weights(model, biases, only="*bias")
    if format:
        return nnjax.quantize(model, format, calibration=x, target="tflm", io="integer")
    return model


def operators_of(model):
    return [op.name for op in to_program(model).operators if op.name != "RESHAPE"]


def residual_blocks():
    """A causal block whose shortcut is its input, and one whose shortcut is computed last."""
    return nn.Graph(
        nn.Conv(4, 3, padding="causal", name="causal"),
        nn.Node(nn.Add(name="first"), ["input", "causal"]),
        nn.Activation("relu", name="block"),
        nn.DepthwiseConv(3, padding="causal", name="branch"),
        nn.Node(nn.FullyConnected(4, name="shortcut"), ["block"]),
        nn.Node(nn.Add(name="second"), ["shortcut", "branch"]),
    )


def upsampling():
    return nn.Sequential(nn.ConvTranspose(3, (3, 3), stride=2, padding="same", activation="relu"))


def activations():
    """Activations that are layers of their own: of a term, of a pool, and two in a row."""
    relu, relu6 = (functools.partial(nn.Activation, name) for name in ("relu", "relu6"))
    branch = nn.DepthwiseConv(3, padding="same"), relu6(), nn.Conv(4, 1), relu()
    return nn.Graph(
        nn.Sequential(*branch, name="branch"),
        nn.Node(nn.Add(), ["input", "branch"]),
        nn.Sequential(nn.MaxPool(2), relu6(), nn.MaxPool(2), relu()),
    )


def shared_result():
    """The convolution's own result is needed again, so nothing may be fused into it."""
    return nn.Graph(
        nn.Conv(4, 1, name="conv"),
        nn.Node(nn.Add(name="once"), ["input", "conv"]),
        nn.Node(nn.Add(name="twice"), ["once", "conv"]),
    )


@pytest.mark.slow
@needs("host")
@pytest.mark.parametrize("format", [None, "int8"])
def test_fused_networks_give_their_models_outputs(format):
    models = {
        "residual": model_of(residual_blocks(), (9, 4), format),
        "upsampling": model_of(upsampling(), (3, 4, 2), format),
        "activations": model_of(activations(), (9, 4), format),
        "shared": model_of(shared_result(), (9, 4), format),
    }
    rescaling = ["LOOK_UP"] if format else []  # an int8 activation of a sum or a pool
    assert {name: operators_of(model) for name, model in models.items()} == {
        "residual": ["CONV_2D", *rescaling, "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"],
        "upsampling": ["TRANSPOSE_CONV"],
        "activations": ["DEPTHWISE_CONV_2D", "CONV_2D", "MAX_POOL_2D", *rescaling, "MAX_POOL_2D"],
        "shared": ["CONV_2D", *["RESIDUAL_ADD" if format else "ADD"] * 2],
    }
    assert mismatches(cases_of(models), "host", ["-O0", *boards.SANITIZERS]) == {}


def test_convolutions_work_nearly_in_place():
    layers = [nn.DepthwiseConv((3, 3), padding="same"), nn.Conv(16, (1, 1)), nn.MaxPool((2, 2))]
    model = nnjax.Model.create(nn.Sequential(*layers), np.zeros((1, 32, 32, 8), np.float32))
    largest = 32 * 32 * 16 * 4
    assert to_c(model, "m").arena_bytes < 1.02 * largest


@pytest.mark.parametrize(
    ("format", "fraction"), [("float16", 0.5), ("int8", 0.25), ("int4", 0.125)]
)
def test_float_layers_keep_their_weights_compressed(format, fraction):
    model = nnjax.Model.create(nn.FullyConnected(64), np.zeros((1, 256), np.float32))
    (layer,) = to_c(nnjax.quantize(model, format), "m").layers
    assert layer.constant_bytes < fraction * 4 * 256 * 64 + 1024
