"""A back end is only a table: one that computes in NumPy gets the model's outputs through it."""

import numpy as np
import pytest

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.backend import Backend, View, lower, simplify
from nnjax.graph.ir import flatten
from tests.interop.tflite.random_networks import filled
from tests.support import assert_close, normal


class Interpreter(Backend):
    """Computes each operator at once, in float64."""

    def __init__(self, x):
        super().__init__("tflm")
        self.x, self.arrays = x, []

    def new_tensor(self, shape, quant=None, role="", dtype="float32"):
        return self.result(self.x if role == "input" else np.zeros(shape))

    def embed(self, data, quant=None):
        return View(self.result(data).tensor, data.shape, data=data)

    def convert(self, x, quant):
        raise AssertionError("a float model needs no conversion")

    def cast(self, x, dtype):
        assert x.dtype == dtype
        return x

    def result(self, array):
        self.arrays.append(np.asarray(array, np.float64))
        return View(len(self.arrays) - 1, array.shape)

    def values(self, x):
        return self.arrays[x.tensor].reshape(x.shape)


def computing(function):
    def lowering(backend, op, *inputs):
        y = backend.result(function(op, *map(backend.values, inputs)))
        assert (op.time_axes, y.shape) == ((), op.outputs[0].shape)
        return y

    return lowering


TABLE = {
    nn.FullyConnected: computing(lambda op, x: x @ np.float64(op.params["weight"])),
    nn.Permute: computing(lambda op, x: x.transpose(0, *op.layer.order)),
    nn.Subtract: computing(lambda op, a, b: a - b),
    nn.MeanOverTime: computing(lambda op, x: x.mean(1)),
}
DENSE = nn.FullyConnected(6, use_bias=False)
SHIFT = nn.Graph(nn.Constant(shape=(5,), name="c"), nn.Node(nn.Subtract(), ["c", "input"]))


def interpreted(model, x):
    backend = Interpreter(x)
    _, (y,) = lower(flatten(simplify(model, TABLE)), backend, TABLE)
    return backend.values(y)


@pytest.mark.parametrize(
    "network",
    [
        nn.TimeDistributed(nn.Sequential(DENSE, nn.Dropout(0.5)), axis=2),
        nn.TimeDistributed(DENSE, axis=4),
        nn.TimeDistributed(nn.MeanOverTime(), axis=3),
        nn.TimeDistributed(nn.TimeDistributed(nn.MeanOverTime(), axis=2), axis=2),
        nn.TimeDistributed(nn.TimeDistributed(SHIFT), axis=3),
    ],
    ids=["rows", "time last", "mean", "nested", "constant"],
)
def test_lowerings_never_see_time_or_identities(network):
    model, x = filled(network, (2, 3, 4, 5)), normal(1, 2, 3, 4, 5)
    assert_close(np.float32(interpreted(model, x)), model(x))


def test_each_layer_that_the_table_lacks_is_named():
    model = filled(nn.Sequential(nn.Flatten(name="a"), DENSE, nn.Power(2, name="b")), (2, 3))
    with pytest.raises(NnjaxError, match=r"a: Flatten has no operator.*\n  b: Power has no"):
        interpreted(model, normal(1, 2, 3))
