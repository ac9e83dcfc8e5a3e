"""Small models, data and comparisons that the tests share."""

import contextlib
import os
import resource
from pathlib import Path

import jax
import jax.extend
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn

ROOT = Path(__file__).parent.parent
SCALED_FORMATS = ["float8_e4m3fn", "float8_e5m2", "mxfp8", "mxfp4", "nf4"]


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@contextlib.contextmanager
def files_of_at_most(size):
    """As a full disk does, this lets a write get part of the way."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def quick_jit(function):
    """For small programs that run once or twice, where compiling is all the cost."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weight_for(format, inputs, units):
    """Random values of at least this size, rounded up and pruned as the format needs."""
    across = 32 if format.startswith("q") else 4 if "1x4" in format else 1
    down = 16 if "16x1" in format else 1
    weight = normal(inputs + -inputs % across, units + -units % down)
    if "sparse" in format:
        kept = normal(len(weight) // across, weight.shape[1] // down, seed=1) > 0.5
        weight *= kept.repeat(across, 0).repeat(down, 1)
    return weight


def blobs(rows=40):
    """Three classes in four features."""
    y = np.arange(rows) % 3
    return normal(rows, 4) + 3 * np.eye(4, dtype=np.float32)[y], y


def batches(data, size=8):
    return [tuple(array[i : i + size] for array in data) for i in range(0, len(data[0]), size)]


def two_layers(*between):
    network = nn.Sequential(
        nn.FullyConnected(8, activation="relu", name="hidden"),
        *between,
        nn.FullyConnected(3, name="head"),
    )
    return nnjax.Model.create(network, normal(1, 4))


def fit(model=None, data=None, **options):
    defaults = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "batch_size": 8}
    return nnjax.fit(model or two_layers(), blobs() if data is None else data, **defaults | options)


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    return zip(
        *(map(np.asarray, jax.tree.leaves(tree)) for tree in (actual, expected)), strict=True
    )


def assert_close(actual, expected, tolerance=1e-5):
    """Each array is within `tolerance` of the largest expected magnitude, or of 1."""
    for found, wanted in _pairs(actual, expected):
        assert found.shape == wanted.shape
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        limit = tolerance * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=limit, equal_nan=False)


def assert_identical(actual, expected):
    for found, wanted in _pairs(actual, expected):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tobytes() == wanted.tobytes()


def primitives(function, *arguments):
    """The name of every operation in the traced program, nested ones included."""

    def names(jaxpr):
        yield from (equation.primitive.name for equation in jaxpr.eqns)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from names(inner)

    return list(names(jax.make_jaxpr(function)(*arguments).jaxpr))


def quant_of(model, layer, tensor):
    own = model.state[layer][tensor] if layer else model.state[tensor]
    return float(own["scale"]), int(own["zero_point"])


def span(model, layer, tensor):
    scale, zero_point = quant_of(model, layer, tensor)
    return np.array([-128 - zero_point, 127 - zero_point]) * scale
