import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax import optim
from tests.support import assert_close, assert_identical, normal


def loss(params):
    y = nnjax.fully_connected(normal(16, 7), params["weight"], params["bias"])
    return jnp.square(y - normal(16, 5)).mean()


@pytest.mark.sweep
@pytest.mark.parametrize("storage", ["float16", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize(
    "start", [normal(7, 5), np.zeros((7, 5), np.float32)], ids=["random", "zeros"]
)
def test_weights_equal_the_encoded_masters_after_every_step(storage, start):
    tx = optim.mixed_precision(optax.adam(0.05), loss_scale=128)

    @jax.jit
    def step(params, state):
        value, grads = optim.scaled_value_and_grad(loss, state)(params)
        updates, state = tx.update(grads, state, params)
        assert {leaf.dtype.name for leaf in jax.tree.leaves((value, grads))} == {"float32"}
        assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, params)
        return optax.apply_updates(params, updates), state

    first = params = optim.store({"weight": start, "bias": normal(5)}, storage)
    state = tx.init(params)
    for _ in range(60):
        params, state = step(params, state)
        master = optax.tree.get(state, "masters")["weight"]
        assert_identical(params["weight"], optim.store(master, storage))
    assert loss(params) < 0.7 * loss(first)


def test_a_weight_that_all_but_cancels_still_equals_its_rounded_master():
    tx, params = optim.master_weights(optax.sgd(1.0)), jnp.full(3, 1.0, jnp.bfloat16)
    state = tx.init(params)._replace(masters=jnp.zeros(3))
    updates, state = tx.update(-jnp.float32([1e-9, 3e-7, 0.5]), state, params)
    assert_identical(optax.apply_updates(params, updates), state.masters.astype(jnp.bfloat16))


@pytest.mark.parametrize("use", [nnjax.fully_connected, lambda x, weight: x @ weight.decode()])
def test_an_integer_weight_gets_the_gradient_of_its_values(use):
    weight, x = nnjax.encode(normal(7, 5), "int4"), normal(3, 7)
    _, found = optim.scaled_value_and_grad(lambda w: jnp.sin(use(x, w)).sum(), ())(weight)
    assert_close(found, jax.grad(lambda w: jnp.sin(x @ w).sum())(weight.decode()))


def test_float32_weights_get_no_second_copy():
    params = {"wide": normal(100), "narrow": jnp.zeros(10, jnp.float16)}
    state = optim.mixed_precision(optax.sgd(0.1)).init(params)
    assert [leaf.shape for leaf in jax.tree.leaves(state) if leaf.ndim] == [(10,)]


def test_storage_by_pattern():
    layer = {"weight": normal(4, 3), "bias": normal(3)}
    stored = optim.store({"a": layer, "b": layer, "c": layer}, {"a": "int8", "b/*": "bfloat16"})
    assert stored["a"]["weight"].scale.shape == (3,)
    assert [stored[name]["bias"].dtype for name in "abc"] == [
        jnp.float32,
        jnp.bfloat16,
        jnp.float32,
    ]
    with pytest.raises(nnjax.NnjaxError, match="a/bias, a/weight"):
        optim.store({"a": layer}, {"z": "int8"})
