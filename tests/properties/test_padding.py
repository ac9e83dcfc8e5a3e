"""Padding changes no output and no gradient: random networks, against each sequence run alone."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.graph.ir import flatten
from nnjax.nn.model import output_masks
from nnjax.nn.traversal import leaf_layers
from nnjax.optim import scaled_value_and_grad
from tests.support import assert_close, assert_identical, normal, quick_jit

STEPS, LENGTHS, WIDTH = 18, (13, 14), 4


def layouts(length, rng):
    """Masks with the padding behind, in front, on both sides, and scattered."""
    behind = np.arange(STEPS) < length
    return [behind, behind[::-1], np.roll(behind, 1), rng.permutation(behind)]


def window(rng):
    padding = ["same", "same", "causal", "valid", 1, [[0, 1]]][rng.integers(6)]
    return {"stride": int(rng.integers(1, 4)), "padding": padding}


def product(rng):
    return {"bias_initializer": "normal", "activation": str(rng.choice(["none", "relu", "tanh"]))}


def convolution(rng, **settings):
    return nn.Conv(WIDTH, int(rng.integers(2, 5)), **product(rng), **settings)


def dense(rng, units=WIDTH):
    return nn.FullyConnected(units, **product(rng))


def branches(joining, first, second):
    return nn.Graph(
        nn.Node(first, "input", name="first"),
        nn.Node(second, "input", name="second"),
        nn.Node(joining, ["first", "second"]),
    )


def unchanged():
    return nn.Dropout(0.0)


def flattening(rng):
    return [nn.Flatten(), nn.Flatten(order="chw"), nn.Reshape((-1,))][rng.integers(3)]


def weights_over_time(rng):
    softmax = nn.Activation("softmax")
    scores = nn.Sequential(dense(rng, 1), flattening(rng), softmax, nn.Reshape((-1, 1)))
    return branches(nn.Multiply(), unchanged(), scores)


def attention_by_hand(rng):
    return nn.Graph(
        nn.Node(dense(rng), "input", name="values"),
        nn.Permute([2, 1], name="keys"),
        nn.Node(nn.MatMul(), ["input", "keys"]),
        nn.Activation("softmax", name="weights"),
        nn.Node(nn.MatMul(), ["weights", "values"]),
    )


def longer_then_shorter(rng):
    """It gives the length back, but not the positions of a scattered sequence."""
    there_and_back = nn.Sequential(nn.ConvTranspose(WIDTH, 3), nn.Conv(WIDTH, 3))
    return nn.Sequential(branches(nn.Concatenate(), there_and_back, unchanged()), dense(rng))


# Each takes (batch, time, WIDTH) to (batch, time, WIDTH). Those that shorten it come once.
SHORTENING = {
    "conv": lambda rng: convolution(rng, **window(rng)),
    "dilated_conv": lambda rng: convolution(rng, dilation=2, **window(rng)),
    "depthwise_conv": lambda rng: nn.DepthwiseConv(3, **product(rng), **window(rng)),
    "max_pool": lambda rng: nn.MaxPool(int(rng.integers(2, 5)), **window(rng)),
    "average_pool": lambda rng: nn.AveragePool(int(rng.integers(2, 5)), **window(rng)),
    "slice": lambda rng: nn.Slice(1, 7, axis=1),
    "strided_branches": lambda rng: branches(
        nn.Add(), convolution(rng, stride=2, padding="same"), nn.MaxPool(3, stride=2, padding=1)
    ),
    "as_an_image": lambda rng: nn.Sequential(
        nn.Reshape((-1, 2, 2)),
        nn.Permute([2, 1, 3]),
        nn.Conv(WIDTH, (2, 3), stride=2, padding="same", **product(rng)),
        nn.Reshape((-1, WIDTH)),
    ),
}
OTHERS = {
    "dense": dense,
    "same_conv": lambda rng: convolution(rng, padding=str(rng.choice(["same", "causal"]))),
    "conv_transpose": lambda rng: nn.ConvTranspose(WIDTH, 3, **product(rng), **window(rng)),
    "upsample": lambda rng: nn.Upsample(2, method=str(rng.choice(["nearest", "linear"]))),
    "batch_norm": lambda rng: nn.BatchNorm(bias_initializer="normal"),
    "layer_norm": lambda rng: nn.LayerNorm(bias_initializer="normal"),
    "positions": lambda rng: nn.PositionalEncoding(),
    "attention": lambda rng: nn.MultiHeadAttention(2, causal=bool(rng.integers(2))),
    "causal_cross_attention": lambda rng: branches(
        nn.Attention(causal=True), unchanged(), nn.Upsample(2)
    ),
    "lstm": lambda rng: nn.LSTM(WIDTH // 2, bidirectional=True, return_sequences=True),
    "gru": lambda rng: nn.GRU(WIDTH, return_sequences=True),
    "distributed": lambda rng: nn.TimeDistributed(nn.Sequential(dense(rng), dense(rng))),
    "residual": lambda rng: branches(nn.Add(), unchanged(), convolution(rng, padding="same")),
    "weights_over_time": weights_over_time,
    "attention_by_hand": attention_by_hand,
    "longer_then_shorter": longer_then_shorter,
    "flattened_and_back": lambda rng: nn.Sequential(
        nn.Flatten(), nn.Activation("sigmoid"), nn.Reshape((-1, WIDTH))
    ),
    "transposed_softmax": lambda rng: nn.Sequential(
        nn.Permute([2, 1]), nn.Activation("softmax"), nn.Permute([2, 1])
    ),
    "half_steps": lambda rng: nn.Sequential(nn.Reshape((-1, 2)), dense(rng)),
}
ENDINGS = {
    "steps": lambda rng: unchanged(),
    "mean": lambda rng: nn.MeanOverTime(),
    "reduce": lambda rng: nn.Reduce(str(rng.choice(["mean", "sum", "max", "min"]))),
    "last_state": lambda rng: nn.RNN(3),
    "flat_softmax": lambda rng: nn.Sequential(flattening(rng), nn.Activation("softmax")),
    "flat_mean": lambda rng: nn.Sequential(flattening(rng), nn.Reduce("mean", axes=1)),
    "transposed_mean": lambda rng: nn.Sequential(nn.Permute([2, 1]), nn.Reduce("mean", axes=2)),
}
BLOCKS = SHORTENING | OTHERS | ENDINGS

FORMATS = [
    ("float32", {}),
    ("int8", {"calibrated": True, "target": "tflm"}),
    ("int8", {}),
    ("uint8", {"calibrated": True, "target": "litert"}),
    ("hybrid_int8", {}),
    ("int16", {"calibrated": True, "target": "tflm"}),
    ("float16", {}),
    ("int8", {"calibrated": True, "target": "litert"}),
    ("int4", {}),
    ("uint8", {"calibrated": True, "target": "onert"}),
]


def drawn(table, rng):
    return table[str(rng.choice(list(table)))](rng)


def in_format(model, format, calibrated=False, target=None):
    if format == "float32":
        return model
    calibration = normal(8, STEPS, WIDTH) if calibrated else None
    with warnings.catch_warnings(action="ignore"):  # some layers have no integer form
        return nnjax.quantize(model, format, calibration=calibration, target=target)


def measure(model, x, mask=None):
    """The outputs, and the gradients of the weights and of the inputs."""

    def loss(both):
        y = dataclasses.replace(model, params=both[0])(both[1], mask=mask)
        return jnp.sin(y).sum(), y

    (_, y), gradients = scaled_value_and_grad(loss, None, has_aux=True)((model.params, x))
    return y, *gradients


def assert_padding_changes_nothing(model, rng):
    alone = [rng.standard_normal((1, length, WIDTH), np.float32) for length in LENGTHS]
    mask = np.array([row for length in LENGTHS for row in layouts(length, rng)])
    copies = len(mask) // len(alone)
    x = np.full((*mask.shape, WIDTH), np.nan, np.float32)
    x[mask] = np.concatenate([own[0] for own in alone for _ in range(copies)])

    # Under a mask, an integer mean, sum or softmax rounds as a file with a length input does.
    on_integers = any(op.quantized for op in flatten(model))

    @quick_jit
    def both(model):
        whole = [np.ones(own.shape[:2], bool) if on_integers else None for own in alone]
        return measure(model, x, mask), [
            measure(model, *each) for each in zip(alone, whole, strict=True)
        ]

    (y, weights, inputs), expected = jax.device_get(both(model))
    real = output_masks(model.network, (x,), mask)
    for row in range(len(mask)):
        wanted, _, wanted_inputs = expected[row // copies]
        found = y[row] if real is None else y[row][real[row]]
        assert_close(found.reshape(wanted.shape), wanted, 1e-5)
        assert_close(inputs[row][mask[row]], wanted_inputs[0], 1e-4)
    assert not inputs[~mask].any()
    assert real is None or not y[~real].any()
    stored = jax.tree.leaves(model.params)
    # Each call rounds the gradient of a float16 weight to float16, by up to 2**-11 of its size.
    rounding = 2.0**-11 if any(w.dtype == np.float16 for w in stored) else 0
    for found, a, b in zip(
        *map(jax.tree.leaves, (weights, *(e[1] for e in expected))), strict=True
    ):
        wanted = copies * (a + b)
        allowed = rounding * (abs(found) + copies * (abs(a) + abs(b)))
        np.testing.assert_array_less(
            abs(found - wanted), allowed + 1e-4 * abs(wanted).max(initial=1)
        )


@pytest.mark.sweep
@pytest.mark.parametrize("name", BLOCKS)
def test_each_kind_of_layer(name):
    rng = np.random.default_rng(list(name.encode()))
    network = nn.Sequential(nn.FullyConnected(WIDTH, bias_initializer="normal"), BLOCKS[name](rng))
    assert_padding_changes_nothing(nnjax.Model.create(network, normal(1, STEPS, WIDTH)), rng)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("format", "target"),
    [
        ("int8", "tflm"),
        ("int16", "tflm"),
        ("int8", "litert"),
        ("int8", "litert_arm"),
        ("uint8", "onert"),
    ],
)
def test_integer_windows_means_and_softmax_round_as_they_do_alone(format, target):
    rng = np.random.default_rng(0)
    network = nn.Graph(
        convolution(rng, stride=2, padding="same"),
        nn.AveragePool(3, stride=1, padding="same"),
        nn.MaxPool(3, stride=2, padding="same", name="steps"),
        nn.MeanOverTime(name="mean"),
        nn.Node(nn.Flatten(), "steps"),
        nn.Activation("softmax", name="shares"),
        outputs=["mean", "shares"],
    )
    model = in_format(nnjax.Model.create(network, normal(1, STEPS, WIDTH)), format, True, target)
    assert all(
        isinstance(layer, nn.Quantized | nn.Flatten) for _, layer in leaf_layers(model.network)
    )
    alone = normal(16, 11, WIDTH)
    mask = np.array([row for _ in range(4) for row in layouts(11, rng)])
    x = np.full((*mask.shape, WIDTH), np.nan, np.float32)
    x[mask], whole = alone.reshape(-1, WIDTH), np.full(16, 11)
    (mean, shares), expected = quick_jit(
        lambda model: (model(x, mask=mask), model(alone, mask=whole))
    )(model)
    real = output_masks(model.network, (x,), mask)[1]
    assert_identical((mean, np.asarray(shares)[real].reshape(16, -1)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_networks_in_each_format(seed):
    rng = np.random.default_rng(seed)
    layers = [drawn(table, rng) for table in (OTHERS, SHORTENING, OTHERS, ENDINGS)]
    model = nnjax.Model.create(nn.Sequential(*layers), normal(1, STEPS, WIDTH), seed=seed)
    format, options = FORMATS[seed % len(FORMATS)]
    assert_padding_changes_nothing(in_format(model, format, **options), rng)
