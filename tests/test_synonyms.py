"""Other frameworks' names are answered with the name of the same thing, or with none."""

import jax
import pytest

import nnjax
from nnjax import nn
from nnjax.nn.serialization import from_settings
from tests.support import assert_close, fit, normal


@pytest.mark.parametrize(
    ("mistake", "meant"),
    [
        (lambda: nn.Activation("hard_silu"), "hard_swish"),
        (lambda: nn.FullyConnected(2, activation="Swish"), "swish"),
        (lambda: nn.LSTM(2, activation="linear"), "none"),
        (lambda: nn.Activation("Hardswish"), "hard_swish"),
        (lambda: nn.Activation("gelu_new"), "tanh_gelu"),
        (lambda: nn.FullyConnected(2, weight_initializer="glorot_normal"), "xavier_normal"),
        (lambda: from_settings({"type": "Linear"}), "fully_connected"),
        (lambda: from_settings({"type": "Conv2DTranspose"}), "conv_transpose"),
        (lambda: from_settings({"type": "max_pool", "kernel_size": 2}), "size"),
        (lambda: fit(loss="sparse_categorical_crossentropy"), "cross_entropy"),
        (lambda: fit(loss="BCEWithLogitsLoss"), "binary_cross_entropy"),
        (lambda: fit(precision="bf16"), "bfloat16"),
    ],
)
def test_the_same_thing_is_suggested(mistake, meant):
    with pytest.raises(nnjax.NnjaxError, match=f"Did you mean '{meant}'"):
        mistake()


def test_swish_is_silu():
    x = normal(2, 5)
    assert_close(nnjax.Model.create(nn.Activation("swish"), x)(x), jax.nn.silu(x))


@pytest.mark.parametrize("name", ["celu", "prelu", "log_sigmoid", "softsign"])
def test_a_function_that_is_only_spelt_alike_is_not(name):
    with pytest.raises(nnjax.NnjaxError, match=f"'{name}'. Choose from"):
        nn.Activation(name)


def test_a_layer_under_keras_name_is_pointed_out():
    with pytest.raises(AttributeError, match="Did you mean 'FullyConnected'"):
        nn.Dense  # noqa: B018
