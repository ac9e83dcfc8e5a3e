"""Sample weights, class weights and auxiliary losses."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.utils.class_weight import compute_sample_weight

import nnjax
from nnjax import nn
from nnjax.data.dataset import as_batch
from nnjax.nn.remat import segmented
from nnjax.train.step.objective import Objective
from tests.support import assert_close, assert_identical, blobs, fit, normal

X, LENGTHS = normal(12, 4, 3), 1 + np.arange(12) % 4
MASK = np.arange(4) < LENGTHS[:, None]
Y, TIMES = np.random.default_rng(0).choice([-1, 0, 0, 0, 1, 2], (12, 4)), np.arange(12) % 3
WHOLE = {"batch_size": 64, "epochs": 2}


def tagger(*between):
    layers = nn.Standardize(), nn.FullyConnected(4), *between, nn.FullyConnected(3)
    return nnjax.Model.create(nn.Sequential(*layers), X)


def assert_same_run(found, expected):
    assert_close(*((run.model.params, run.model.state, run.history) for run in (found, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("by_step", [False, True])
def test_a_weight_of_0_leaves_out_and_2_repeats(by_step):
    model = tagger(nn.BatchNorm(), nn.TimeDistributed(nn.BatchNorm(activation="tanh")))
    # Tiny weights must not be taken for a count below one.
    weights = np.where(MASK, TIMES[:, None], np.nan) if by_step else TIMES / 1024
    weighted = [(X, Y, LENGTHS, weights)] if by_step else (X, Y, LENGTHS, weights)
    repeated = tuple(array.repeat(TIMES, 0) for array in (X, Y, LENGTHS))
    runs = [
        fit(model, data, validation=data, class_weight="balanced", metrics="f1", **WHOLE)
        for data in (weighted, repeated)
    ]
    for row in (row for run in runs for row in run.history if not by_step):
        del row["unlabelled"], row["val_unlabelled"]
    assert_same_run(*runs)


@pytest.mark.slow
def test_labels_are_standardized_with_their_weights():
    data = X[:, 0], 100 + 10 * normal(12, 3)
    model = nnjax.Model.create(nn.Sequential(nn.Standardize(), nn.FullyConnected(3)), data[0])
    both = (*data, None, TIMES), tuple(array.repeat(TIMES, 0) for array in data)
    assert_same_run(*(fit(model, own, loss="mse", **WHOLE) for own in both))


def test_examples_without_weight_fill_no_batch():
    (x, y), weights = blobs(), np.arange(40) % 5
    kept = tuple(array[weights > 0] for array in (x, y, weights))
    runs = fit(data=(x, y, None, weights)), fit(data=(*kept[:2], None, kept[2]))
    assert_identical(*(run.model.params for run in runs))


@dataclasses.dataclass(frozen=True)
class AuxLoss(nn.Layer):
    def apply(self, params, state, x, *, ctx):
        return x, ctx.add_loss(state, 0.5 * jnp.square(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"micro_batches": 5}, {"micro_batches": 5, "budget": "1MiB", "devices": 2}],
    ids=str,
)
def test_parts_of_a_batch_add_up_to_the_whole(options):
    model, weights = tagger(nn.TimeDistributed(AuxLoss())), np.abs(normal(12, 4)) / 100
    settings = WHOLE | {"data": (X, Y, LENGTHS, weights), "class_weight": {1: 3, 2: 0}}
    assert_same_run(fit(model, **settings, **options), fit(model, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["indices", "one-hot", "binary"])
def test_balanced_weights_are_scikit_learns_and_leave_validation_alone(form):
    x, y = blobs()[0], np.arange(40) % 7 // (5 if form == "binary" else 3)
    model = nnjax.Model.create(nn.FullyConnected(1 if form == "binary" else 3), x)
    labels = np.eye(3)[y] if form == "one-hot" else y
    options = WHOLE | {"loss": "binary_cross_entropy" if form == "binary" else "cross_entropy"}
    run = fit(model, (x, labels), class_weight="balanced", validation=(x, labels), **options)
    expected = fit(model, (x, labels, None, compute_sample_weight("balanced", y)), **options)
    assert_close(run.model.params, expected.model.params)
    assert_close(run.history[-1]["loss"], expected.history[-1]["loss"])
    assert_close(run.history[-1]["val_loss"], nnjax.evaluate(run.model, (x, labels))["loss"])


@pytest.mark.parametrize("place", ["plain", "in time", "recomputed"])
def test_an_auxiliary_loss_joins_the_loss_and_its_gradient(place):
    layers = nn.FullyConnected(3, name="a"), AuxLoss(), nn.Activation("tanh"), AuxLoss()
    network = nn.Sequential(*layers)
    model = nnjax.Model.create(nn.TimeDistributed(network) if place == "in time" else network, X)
    objective, labels = Objective.of(model, "mse"), normal(12, 4, 3, seed=1)
    if place == "recomputed":
        objective = dataclasses.replace(objective, network=segmented(network, 0, lambda _: 2))

    def loss(params, key):
        metrics, state = objective(params, model.state, as_batch((X, labels, LENGTHS)), key)
        assert state == model.state and ("penalty" in metrics) == (key is not None)
        return metrics["loss"]

    def plain(params):
        z = (X @ params["a"]["weight"] + params["a"]["bias"])[MASK]
        return ((jnp.tanh(z) - labels[MASK]) ** 2 + (z**2 + jnp.tanh(z) ** 2) / 2).mean()

    found = jax.jit(jax.value_and_grad(loss))(model.params, jax.random.key(0))
    assert_close(found, jax.jit(jax.value_and_grad(plain))(model.params))
    jax.eval_shape(loss, model.params, None)


def test_class_names_reach_the_header(tmp_path):
    run = fit(classes=np.array(["cat", "dog", "emu"]), class_weight={"emu": 2}, epochs=0)
    nnjax.export(run.model, tmp_path / "pets.h")
    assert '"emu",' in (tmp_path / "pets.h").read_text()


def weighted(weights):
    return {"data": (*blobs(), None, weights)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (weighted(1.0 - np.arange(40)), r"weights\[2\] is -1.0"),
        (weighted(np.full(40, np.nan)), "a finite number"),
        (weighted(np.zeros(40)), "every weight is 0"),
        (weighted(np.ones(39)), "there are 40 examples"),
        (weighted(np.ones((40, 2))), r"sample weights have shape \(batch, 2\)"),
        (weighted(np.ones(40)) | {"loss": lambda z, y: z.sum()}, "account for sample weights"),
        (weighted(np.ones(40)) | {"optimizer": optax.contrib.dpsgd(1, 1, 1, 0)}, "Leave them out"),
        ({"class_weight": "balance"}, "Did you mean 'balanced'"),
        ({"class_weight": {1: -2}}, "weight of class 1 must be a number, 0 or more"),
        ({"class_weight": {3: 2}}, "at most 2"),
        ({"class_weight": [1, 2]}, "a list of 3 weights"),
        ({"class_weight": {"emu": 2}}, "unknown class 'emu'"),
        ({"class_weight": {}, "loss": "mse", "data": (blobs()[0], normal(40, 3))}, "no classes"),
        ({"classes": ["a", "b"]}, "has 3 classes"),
        ({"classes": "abc"}, "Give a list of names"),
    ],
)
def test_a_mistake_shows_before_the_first_step(options, message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        fit(**options, on_progress=pytest.fail)
