import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax import optim
from tests.support import assert_close, assert_identical, normal

get = optax.tree.get


def apply(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, loss_fn, params, steps):
    def step(carry, _):
        params, state = carry
        _, grads = optim.scaled_value_and_grad(loss_fn, state)(params)
        return apply(tx, params, state, grads), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]


def regression(params, rows=slice(None)):
    x = normal(32, 6)[rows].astype(params["bias"].dtype)
    y = nnjax.fully_connected(x, params["weight"], params["bias"], activation="tanh")
    return jnp.square(y.astype(jnp.float32) - 0.5 * normal(32, 5)[rows]).mean()


def weights(dtype=jnp.float16):
    return {
        "weight": jnp.asarray(0.3 * normal(6, 5), jnp.float16).astype(dtype),
        "bias": jnp.zeros(5, dtype),
    }


def test_adam_in_float16_survives_zero_gradients_and_keeps_its_step_size():
    tx, start = optim.mixed_precision(optax.adam(1e-3)), jnp.float16([0.01, -0.02])
    params, state = start, tx.init(start)
    for _ in range(3):
        params, state = apply(tx, params, state, jnp.zeros(2, jnp.float16))
    assert_identical(params, start)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    moved, _ = apply(tx, start, tx.init(start), jnp.full(2, 3e-3, jnp.float16))
    np.testing.assert_allclose(np.float32(start) - np.float32(moved), 1e-3, rtol=0.02)


def test_the_master_keeps_small_updates():
    tx = optim.mixed_precision(optax.sgd(1e-4), loss_scale=1024)
    weight, _ = train(tx, lambda w: w.astype(jnp.float32), jnp.float16(1), 1000)
    assert weight == np.float16(0.9)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "initial", [1024, 1024.0, np.float16(1024), jnp.bfloat16(1024), np.float64(1024)]
)
def test_the_scale_is_float32_and_bounded(initial):
    tx = optim.mixed_precision(
        optax.adam(1e-3), loss_scale=optim.dynamic_loss_scale(initial, growth_interval=2)
    )
    step, traces = jax.jit(lambda *args: traces.append(1) or apply(tx, *args)), []
    params, state = weights(), tx.init(weights())
    for value, limit in [(0.0, 2.0**24), (jnp.inf, 2.0**-14)]:
        for _ in range(60):
            params, state = step(
                params,
                state,
                jax.tree.map(lambda p, v=value: jnp.full(p.shape, v, jnp.float32), params),
            )
        assert_identical(get(state, "loss_scale"), np.float32(limit))
    assert len(traces) == 1


def test_a_tiny_loss_gets_true_gradients_once_the_scale_has_adapted():
    def tiny(params):
        return 1e-8 * regression(params)

    def error(state):
        found = optim.scaled_value_and_grad(tiny, state)(weights())[1]["weight"]
        expected = jax.grad(regression)(weights(jnp.float32))["weight"]
        return np.linalg.norm(found * 1e8 - expected) / np.linalg.norm(expected)

    tx = optim.mixed_precision(optax.sgd(0.0))
    assert error(train(tx, tiny, weights(), 2000)[1]) < 0.002 < error(tx.init(weights()))


def test_a_huge_loss_still_trains():
    tx = optim.mixed_precision(optax.adam(1e-2))
    params, state = train(tx, lambda params: 1e7 * regression(params), weights(), 300)
    best, _ = train(optax.adam(1e-2), regression, weights(jnp.float32), 300)
    assert get(state, "loss_scale") < 1
    assert regression(params) < 1.01 * regression(best)


def test_overflow_that_persists_is_reported_by_name():
    def loss(params):
        return regression(params) + jnp.sqrt(params["bias"].astype(jnp.float32)).sum()

    tx = optim.mixed_precision(optax.adam(1e-2))
    optim.raise_if_stuck(train(tx, loss, weights(), 40)[1])
    params, state = train(tx, loss, weights(), 50)
    assert_identical(params, weights())
    assert get(state, "loss_scale") == 2.0**-14
    with pytest.raises(nnjax.NonFiniteError, match="gradient of bias"):
        optim.raise_if_stuck(state)


def test_each_group_of_weights_can_lower_the_scale_and_be_found_stuck():
    def loss(params):
        return params["calm"].astype(jnp.float32) / 8 + 128 * params["steep"].astype(jnp.float32)

    def in_groups(**options):
        each = {name: optim.mixed_precision(optax.sgd(2**-10), **options) for name in start}
        return optax.partition(each, {name: name for name in start})

    start = {"calm": jnp.float16(0), "steep": jnp.float16(0)}
    # From 2^15, seven halvings bring a gradient of 128 into float16's range.
    assert train(in_groups(), loss, start, 10)[0] == {"calm": -10 / 2**13, "steep": -3 / 8}
    with pytest.raises(nnjax.NonFiniteError, match="gradient of steep"):
        optim.raise_if_stuck(train(in_groups(loss_scale=2**15), loss, start, 50)[1])


def test_a_loss_that_is_itself_infinite_leaves_the_scale():
    tx = optim.dynamic_loss_scale(8)
    scales = [
        tx.update(jnp.inf, tx.init(None), value=value)[1].loss_scale for value in (1.0, jnp.inf)
    ]
    assert scales == [4, 8]


@pytest.mark.sweep
@pytest.mark.parametrize("storage", ["float32", "float16", "int4"])
def test_an_inf_in_one_micro_batch_skips_one_step(storage):
    tx = optim.mixed_precision(optax.adam(optax.linear_schedule(0.1, 0.01, 10)), micro_batches=4)
    step = jax.jit(lambda *args: apply(tx, *args))
    clean = {"weight": normal(6, 5), "bias": normal(5)}

    def one_step(carry, spoilt=None):
        for i in range(4):
            carry = step(
                *carry, clean | {"bias": np.full(5, np.inf, np.float32)} if i == spoilt else clean
            )
        return carry

    def kept(carry):
        return carry[0], get(carry[1], "MasterState")

    start = optim.store(weights() | {"bias": -jnp.zeros(5)}, storage)
    assert_identical(one_step((start, tx.init(start)), spoilt=0)[0], start)
    before = one_step((start, tx.init(start)))
    skipped = one_step(before, spoilt=1)
    assert_identical(kept(skipped), kept(before))
    assert get(skipped[1], "skipped_steps") == 1
    assert get(skipped[1], "loss_scale") == 2.0**14
    assert_identical(kept(one_step(skipped)), kept(one_step(before)))
    assert not np.array_equal(one_step(skipped)[0]["bias"], before[0]["bias"])


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 2e-4)])
def test_four_micro_batches_equal_one_batch(dtype, tolerance):
    whole, _ = train(optax.sgd(1.0), regression, weights(jnp.float32), 1)
    tx, params = optim.mixed_precision(optax.sgd(1.0), micro_batches=4), weights(dtype)
    state = tx.init(params)
    for start in range(0, 32, 8):
        grads = jax.grad(regression)(params, slice(start, start + 8))
        params, state = apply(tx, params, state, grads)
        assert get(state, "accumulated")["weight"].dtype == jnp.float32
    assert_close(params if dtype == "float32" else get(state, "masters"), whole, tolerance)


def test_clipping_and_decay_see_unscaled_gradients():
    inner = optax.chain(
        optax.clip_by_global_norm(0.05), optax.add_decayed_weights(0.1), optax.sgd(1.0)
    )
    expected, _ = train(inner, regression, weights(jnp.float32), 1)
    for scale in (1, 1024):
        _, state = train(optim.mixed_precision(inner, loss_scale=scale), regression, weights(), 1)
        assert_close(get(state, "masters"), expected, 1e-4)


def test_each_part_works_alone():
    expected, _ = train(optax.sgd(0.5), regression, weights(jnp.float32), 3)
    for tx, steps in [
        (optax.chain(optim.dynamic_loss_scale(), optax.sgd(0.5)), 3),
        (optax.chain(optim.fixed_loss_scale(64), optax.sgd(0.5)), 3),
        (optim.skip_nonfinite(optax.sgd(0.5)), 3),
        (optim.master_weights(optax.sgd(0.5)), 3),
        (optim.accumulate(optax.sgd(0.5), 2), 6),
    ]:
        assert_close(train(tx, regression, weights(jnp.float32), steps)[0], expected)


def test_aux_and_any_pytree():
    params = [jnp.float16([1, 2]), {"count": jnp.int32(3), "nothing": None}, (jnp.bfloat16(1),)]
    tx = optim.mixed_precision(optax.adamw(0.25, weight_decay=1.0), loss_scale=8)

    def loss(params, gain):
        return gain * (params[0].sum() * params[1]["count"] + params[2][0]), "aux"

    (value, aux), grads = optim.scaled_value_and_grad(loss, tx.init(params), has_aux=True)(
        params, gain=2
    )
    assert (value, value.dtype, aux, grads[0].tolist()) == (20, jnp.float32, "aux", [6, 6])
    stepped, _ = apply(tx, params, tx.init(params), grads)
    assert_identical(stepped, [jnp.float16([0.5, 1.25]), params[1], (jnp.bfloat16(0.5),)])


@pytest.mark.parametrize("scale", [0, -1, 2.0**25, float("nan"), "big"])
def test_a_scale_out_of_range_is_refused(scale):
    with pytest.raises(nnjax.NnjaxError, match=r"2\^-14 to 2\^24"):
        optim.mixed_precision(optax.sgd(1.0), loss_scale=scale)


def test_complex_weights_train_as_they_are():
    def loss(params):
        return jnp.abs(params["z"]) ** 2

    params = {"z": jnp.complex64(1 + 2j)}
    assert_identical(
        train(optim.mixed_precision(optax.sgd(0.1)), loss, params, 2)[0],
        train(optax.sgd(0.1), loss, params, 2)[0],
    )
    assert optim.scaled_value_and_grad(loss, ())(params)[1] == jax.grad(loss)(params)


def test_the_loss_of_every_micro_batch_counts():
    tx = optim.mixed_precision(optax.sgd(1.0), micro_batches=2)
    state = tx.init(1.0)
    for value in (jnp.nan, 1.0):
        _, state = tx.update(value, state, 1.0, value=value)
    assert (get(state, "skipped_steps"), get(state, "loss_scale")) == (1, 2**15)


def test_mistakes_in_asking_for_gradients():
    with pytest.raises(nnjax.NnjaxError, match="Pass its state"):
        optim.scaled_value_and_grad(regression, optim.mixed_precision(optax.sgd(1.0)))
    with pytest.raises(nnjax.NnjaxError, match="has_aux"):
        optim.scaled_value_and_grad(lambda w: (w, "aux"), ())(1.0)
