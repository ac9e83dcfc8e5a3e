import jax
import numpy as np
import optax
import pytest
from optax.contrib import reduce_on_plateau

import nnjax
from nnjax import nn
from tests.support import assert_close, blobs, fit

pytestmark = pytest.mark.slow


def distance(optimizer, **options):
    """How far a bias moves in 5 epochs of 4 steps, when its gradient is 1 and the loss stays 1."""
    x = np.zeros((4, 1), np.float32)
    model = nnjax.Model.create(nn.FullyConnected(1), x)

    def flat(outputs, _):
        return 1 + (outputs - jax.lax.stop_gradient(outputs)).sum(-1)

    run = fit(model, (x, x), loss=flat, optimizer=optimizer, batch_size=1, epochs=5, **options)
    return -float(run.model.params["bias"][0])


def halving(**settings):
    return optax.chain(optax.sgd(1.0), reduce_on_plateau(factor=0.5, patience=2, **settings))


def test_noisy_batches_do_not_lower_the_rate_while_epochs_improve():
    options = {"data": blobs(400), "epochs": 3, "validation": 0.2}
    optimizer = optax.chain(optax.adam(3e-3), reduce_on_plateau(patience=3))
    expected = fit(optimizer=optax.adam(3e-3), **options).model
    assert_close(fit(optimizer=optimizer, **options).model, expected)


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}, {"budget": "1MiB"}], ids=str)
def test_patience_counts_epochs(options):
    assert distance(halving(), **options) == 4 * (1 + 1 + 1 + 0.5 + 0.5)


def test_patience_counts_epochs_inside_a_wrapper():
    assert distance(optax.MultiSteps(halving(), 2)) == 2 * (1 + 1 + 1 + 0.5 + 0.5)


def test_with_an_accumulation_size_it_counts_runs_of_batches():
    # The third run of five batches ends the patience, at step 15.
    assert distance(halving(accumulation_size=5)) == 14 + 6 * 0.5


@pytest.mark.parametrize(
    ("scores", "epochs_at_full_rate"), [([7] * 5, 3), ([-7] * 5, 3), ([-2, -1, 0, 1, 2], 5)]
)
def test_a_metric_that_should_rise_can_decide(scores, epochs_at_full_rate):
    each = iter(scores)
    options = {"metrics": {"own": lambda outputs, labels: next(each)}, "monitor_mode": "max"}
    expected = 4 * (epochs_at_full_rate + (5 - epochs_at_full_rate) / 2)
    assert distance(halving(), monitor="own", **options) == expected


def test_the_validation_loss_decides():
    x, y = blobs()
    optimizer = optax.chain(optax.sgd(0.1), reduce_on_plateau(factor=1e-6, patience=1))
    history = fit(optimizer=optimizer, validation=(x, (y + 1) % 3), epochs=4).history
    losses = [row["val_loss"] for row in history]
    assert losses[1] > losses[0] + 0.01
    assert losses[3] == pytest.approx(losses[1], abs=1e-4)
