"""Resizing against JAX's and NumPy's own, and the newer layers on integers under a mask."""

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from tests.interop.tflite.random_networks import filled
from tests.support import assert_close, assert_identical, blobs, fit, normal, quick_jit

X = normal(2, 5, 7, 4)


def outputs(layers, x, mask=None):
    models = [nnjax.Model.create(layer, x) for layer in layers]
    return quick_jit(lambda x: [model(x, mask=mask) for model in models])(x)


def test_each_kind_of_coordinates_places_the_cells_as_documented():
    def along_width(positions):
        return np.apply_along_axis(lambda row: np.interp(positions, range(7), row), 2, X)

    layers = [
        nn.Resize((9, 3)),
        nn.Resize((9, 3), method="nearest"),
        nn.Resize((5, 10), coordinates="align_corners"),
        nn.Resize((5, 10), coordinates="asymmetric"),
    ]
    expected = [
        *(jax.image.resize(X, (2, 9, 3, 4), own, antialias=False) for own in ("linear", "nearest")),
        along_width(np.linspace(0, 6, 10)),
        along_width(np.arange(10) * 0.7),
    ]
    assert_close(outputs(layers, X), expected)


def test_depth_to_space_fills_each_block_in_rows():
    (y,) = outputs([nn.DepthToSpace((2, 2))], X)
    for channel, (i, j) in enumerate(np.ndindex(2, 2)):
        assert_identical(y[:, i::2, j::2, 0], X[..., channel])


def test_arg_max_neither_finds_nor_counts_padding():
    x, mask = np.float32([[[9], [1], [9], [2], [0]]]), np.array([[False, True, False, True, True]])
    layers = [nn.ArgMax(axis=1), nn.ArgMax(axis=1, smallest=True)]
    assert [y.item() for y in outputs(layers, x, mask)] == [1, 2]


def test_a_network_that_ends_in_arg_max_trains_on_its_scores():
    x, y = blobs()
    model = nnjax.Model.create(nn.Sequential(nn.FullyConnected(3), nn.ArgMax()), x)
    assert (fit(model, epochs=20).model(x) == y).mean() > 0.9


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Resize((6, 7)), "has padded steps"),
        (nn.Resize(6), "one size for each axis"),
        (nn.DepthToSpace((3, 1)), "a multiple of 3 channels"),
        (nn.Slice(3, axis=1, step=-1), "count from the end"),
    ],
)
def test_a_mistake_is_explained(layer, message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        outputs([layer], X, np.array([5, 3]))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "int16"])
def test_on_integers_they_train_and_a_padded_sequence_gives_what_it_would_alone(format):
    def gated(join):
        return nn.Graph(nn.Activation("sigmoid"), nn.Node(join, ["input", "activation"]))

    network = nn.Sequential(
        nn.ConvTranspose(4, 3, stride=2, padding="same", activation="hard_swish"),
        nn.Upsample(2, method="linear"),
        nn.PReLU(),
        nn.Conv(4, 2, groups=2, activation="swish"),
        gated(nn.Divide()),
        gated(nn.Maximum()),
        nn.Reduce("max"),
        nn.BatchNorm(),
        nn.FullyConnected(3, activation="log_softmax"),
    )
    x, lengths = normal(16, 5, 2), np.arange(16) % 4 + 2
    small = nnjax.quantize(
        filled(network, (5, 2)), format, calibration=x, mask=lengths, target="tflm"
    )
    assert_identical(small(x, mask=lengths)[1:2], small(x[1:2, :3]))
    options = {
        "loss": "cross_entropy",
        "optimizer": optax.adam(2e-2),
        "epochs": 40,
        "batch_size": 16,
    }
    run = nnjax.fit(small, (x, x[:, 0].argmax(1)), **options)
    assert run.history[-1]["loss"] < 0.6 * run.history[0]["loss"]
    slopes = (model.params["prelu"]["slope"]["value"] for model in (small, run.model))
    assert np.not_equal(*slopes).all()
