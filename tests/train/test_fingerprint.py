import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax.train.optimizer import Optimizer
from tests.support import assert_close, blobs, two_layers

WEIGHTS = {"w": jax.ShapeDtypeStruct((3,), jnp.float32)}


def of(optimizer):
    return Optimizer.of(optimizer, WEIGHTS)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: optax.adam(x),
        lambda x: optax.adam(np.float32(x)),
        lambda x: optax.adam(jnp.asarray(x)),
        lambda x: optax.adam(0.1, b1=x),
        lambda x: optax.adam(0.1, nesterov=x > 0.3),
        lambda x: optax.inject_hyperparams(optax.sgd)(x),
        lambda x: optax.sgd(lambda step: jnp.where(step < 10**6, 0.1, x)),
        lambda x: optax.sgd(lambda step: jnp.asarray(np.r_[np.ones(5000), x, np.ones(5000)])[step]),
        lambda x: optax.sgd(jax.jit(lambda step: jnp.array([0.1, x])[step])),
        lambda x: optax.MultiSteps(optax.sgd(x), 2),
        lambda x: optax.noisy_sgd(0.1, key=jax.random.key(int(10 * x))),
        lambda x: optax.adamw(0.1, mask={"w": x > 0.3}),
        lambda x: nnjax.optim.adam_8bit(x),
    ],
)
def test_optimizers_are_equal_just_when_their_settings_are(make):
    first = of(make(0.2))
    assert first == of(make(0.2))
    assert first.fingerprint.digest != of(make(0.4)).fingerprint.digest


def test_the_type_of_a_rate_makes_no_difference():
    rates = 0.1, np.float32(0.1), np.float64(0.1), np.array(0.1), jnp.asarray(0.1), jnp.float32(0.1)
    assert len({of(optax.sgd(rate)) for rate in rates}) == 1


def test_callbacks_are_not_taken_for_each_other():
    def asking(rate):
        shape = jax.ShapeDtypeStruct((), jnp.float32)
        return optax.sgd(lambda step: jax.pure_callback(lambda _: np.float32(rate), shape, step))

    first = asking(0.1)
    assert of(first) == of(first) != of(asking(0.2))
    assert of(first).fingerprint == of(asking(0.1)).fingerprint


@pytest.mark.slow
def test_a_rate_may_be_traced():
    def bias_after_a_step(rate):
        state, step = nnjax.make_step(model, loss="cross_entropy", optimizer=optax.sgd(rate))
        return step(state, blobs(8))[0].model.params["head"]["bias"]

    model = two_layers()
    small, large = jax.jit(jax.vmap(bias_after_a_step))(jnp.array([0.1, 0.3]))
    assert_close(3 * small, large)
    assert np.abs(small).max() > 1e-3
