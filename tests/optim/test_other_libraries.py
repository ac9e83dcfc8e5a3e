"""`nnjax.optim` on the parameters of Linen and Equinox, against plain Optax in float32."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

from nnjax import optim
from tests.support import assert_close, blobs, quick_jit

X, Y = blobs()


def linen_model():
    module = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(3)])
    return quick_jit(module.init)(jax.random.key(0), X), module.apply


def equinox_model():
    module = eqx.filter_jit(eqx.nn.MLP)(4, 3, 8, 1, jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(module, eqx.is_inexact_array)
    return params, lambda params, x: jax.vmap(eqx.combine(params, static))(x)


@pytest.mark.slow
@pytest.mark.parametrize("build", [linen_model, equinox_model])
def test_float16_weights_follow_float32_training(build):
    start, apply = build()

    def trained(params, tx, dtype):
        def loss_fn(params):
            logits = apply(params, X.astype(dtype))
            assert logits.dtype == dtype
            return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), Y).mean()

        def step(carry, _):
            params, opt_state = carry
            mixed = optim.scaled_value_and_grad(loss_fn, opt_state)
            loss, grads = (mixed if dtype == jnp.float16 else jax.value_and_grad(loss_fn))(params)
            updates, opt_state = tx.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), loss

        (params, _), losses = quick_jit(
            lambda params: jax.lax.scan(step, (params, tx.init(params)), length=30)
        )(params)
        return params, losses

    sgd = optax.sgd(0.3)
    half, losses = trained(optim.store(start, "float16"), optim.mixed_precision(sgd), jnp.float16)
    assert losses[-1] < losses[0] / 3
    assert {weight.dtype.name for weight in jax.tree.leaves(half)} == {"float16"}
    assert_close((half, losses), trained(start, sgd, jnp.float32), 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["float16", "int8"])
def test_a_stock_equinox_module_trains_in_its_storage_types(storage):
    mlp = eqx.filter_jit(eqx.nn.MLP)(4, 3, 8, 1, jnp.tanh, key=jax.random.key(0))
    module = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25, inference=True)])
    start = optim.store(module, storage, output_axis=0)
    tx = optim.mixed_precision(optax.sgd(0.3), loss_scale=64, micro_batches=2)

    def loss_fn(module):
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(module)(X), Y).mean()

    @eqx.filter_jit
    def step(module, opt_state):
        loss, grads = optim.scaled_value_and_grad(loss_fn, opt_state)(module)
        updates, opt_state = tx.update(grads, opt_state, module)
        return eqx.apply_updates(module, updates), opt_state, loss

    module, opt_state, first = step(start, tx.init(start))
    for _ in range(59):
        module, opt_state, loss = step(module, opt_state)
    assert loss < first / 3
    assert module.layers[1].p == 0.25
    assert eqx.tree_equal(*(eqx.filter_eval_shape(lambda m: m, m) for m in (module, start)))
