"""Stochastic rounding: unbiased in every format, and as `fit` uses it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn, optim
from nnjax.formats.encoded import as_float32
from nnjax.formats.registry import FORMATS
from tests.support import (
    SCALED_FORMATS,
    assert_identical,
    fit,
    normal,
)

STOCHASTIC = {"compute": "bfloat16", "rounding": "stochastic"}


def stepped(weight, step, key):
    tx = optim.stochastic_rounding(optax.identity(), key)
    return optax.apply_updates(weight, tx.update(step, tx.init(weight), weight)[0])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "format", ["bfloat16", "float16", "int8", "uint8", "q8_0", "q4_0", *SCALED_FORMATS]
)
def test_the_mean_is_the_exact_step_and_a_step_of_zero_changes_no_bit(format):
    weight = optim.store(normal(32, 3), format)
    values, draws = np.asarray(as_float32(weight)), 4096
    nearest_error = np.abs(values - normal(32, 3)).max()
    step = (normal(32, 3, seed=1) * nearest_error / 4).astype(np.float32)
    each = jax.jit(jax.vmap(lambda step, key: stepped(weight, step, key), (None, 0)))
    keys = jax.random.split(jax.random.key(0), draws)
    found = np.asarray(as_float32(each(step, keys)), float)
    # The second term is for a probability so small that no draw may have rounded up.
    margin = 5 * found.std(0) / draws**0.5 + nearest_error / 100
    assert (np.abs(found.mean(0) - values - step) <= margin).all()
    assert np.abs(step).mean() > 3 * margin.mean()
    assert_identical(jax.tree.map(lambda leaf: leaf[0], each(0 * step, keys)), weight)


def test_small_steps_add_up_with_independent_noise():
    params = dict.fromkeys("ab", jnp.full(4000, 1.5, jnp.bfloat16)) | {"c": jnp.ones(1)}
    tx = optim.skip_nonfinite(optim.stochastic_rounding(optax.sgd(2**-11), jax.random.PRNGKey(1)))

    def step(carry, gradient):
        params, state = carry
        grads = jax.tree.map(lambda w: jnp.full_like(w, gradient), params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    gradients = jnp.ones(257).at[9].set(jnp.inf)
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), gradients)
    assert params["c"] == 0.875
    # Each step moves a weight to the next value with probability 1/16.
    a, b = ((1.5 - np.float32(params[name])) * 128 for name in "ab")
    np.testing.assert_allclose([a.mean(), a.var()], [16, 15], 0.07)
    assert np.abs(np.corrcoef([a, b, np.roll(a, 1)]) - np.eye(3)).max() < 0.06


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"precision": STOCHASTIC, "optimizer": optim.adam_8bit(0.01), "ema": 0.9},
        {"precision": STOCHASTIC | {"weights": "mxfp8"}, "budget": "1MiB", "micro_batches": 2},
    ],
)
def test_fit_keeps_no_masters_and_resumes_to_the_same_bits(options, tmp_path):
    whole = fit(epochs=4, **options)
    assert whole.history[-1]["loss"] < 0.8 * whole.history[0]["loss"]
    assert not jax.tree.leaves(optax.tree.get(whole.state.opt_state, "masters"))
    fit(epochs=1, checkpoints=tmp_path, **options)
    assert_identical(fit(epochs=4, checkpoints=tmp_path, resume=True, **options).model, whole.model)
    options = options | {"precision": options["precision"] | {"rounding": "nearest"}}
    with pytest.raises(nnjax.NnjaxError, match="rounding"):
        fit(epochs=5, checkpoints=tmp_path, resume=True, **options)


@pytest.mark.slow
def test_the_plan_counts_no_masters_also_if_the_optimizer_asks():
    x, adam = normal(8, 512), optim.adam_8bit(1e-3)
    model = nnjax.Model.create(nn.FullyConnected(512), x)
    with_masters, without = (
        nnjax.plan(model, (x, x), loss="mse", optimizer=optimizer, precision="bfloat16")
        for optimizer in (adam, optim.stochastic_rounding(adam))
    )
    totals, count = without.totals, 513 * 512
    assert totals["masters"] == 0
    assert 4 * count < totals["weights"] + totals["optimizer"] < 4.1 * count
    assert without.peak_bytes <= with_masters.peak_bytes - 3.9 * count


@pytest.mark.slow
def test_pruned_weights_and_users_formats_keep_their_masters(monkeypatch):
    monkeypatch.setitem(FORMATS, "halved", None)
    nnjax.register_format("halved", lambda w: {"half": w / 2}, lambda own, _: own["half"] * 2)
    layers = (nn.FullyConnected(4, name=name) for name in ("pruned", "own", "ranged"))
    model = nnjax.prune(nnjax.Model.create(nn.Sequential(*layers), normal(1, 4)), {"pruned": 0.5})
    formats = {"pruned": "int8", "own": "halved", "ranged": "float8_e4m3fn"}
    model = nnjax.quantize(model, formats)
    trainable = {"*": "all", "ranged": "units 0:2"}
    run = fit(model, precision={"rounding": "stochastic"}, trainable=trainable)
    masters = optax.tree.get(run.state.opt_state, "masters")
    assert {name for name in formats if masters[name]["weight"] is not None} == {"pruned", "own"}
    before, after = (
        {n: m.params[n]["weight"].decode() for n in formats} for m in (model, run.model)
    )
    assert not after["pruned"][before["pruned"] == 0].any()
    assert (after["ranged"] != before["ranged"]).any(0).tolist() == [True, True, False, False]
    with pytest.raises(nnjax.NnjaxError, match=r"own/weight is halved.*master_weights"):
        optim.stochastic_rounding(optax.sgd(0.1)).init(model.params)


def test_an_equinox_module_keeps_its_types():
    layers = [eqx.nn.Linear(4, 3, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)]
    module = optim.store(eqx.nn.Sequential(layers), {"*": "bfloat16", "*/weight": "int8"})
    tx = optim.stochastic_rounding(optax.sgd(0.5))

    @eqx.filter_jit
    def step(module):
        state = tx.init(module)
        _, grads = optim.scaled_value_and_grad(lambda m: m(jnp.ones(4)).sum(), state)(module)
        return eqx.apply_updates(module, tx.update(grads, state, module)[0])

    before, after = module.layers[0], step(module).layers[0]
    assert (after.weight.format, after.bias.dtype) == ("int8", jnp.bfloat16)
    assert (after.weight.decode() < before.weight.decode()).all()


def test_mistakes_are_explained():
    with pytest.raises(nnjax.NnjaxError, match="wraps an optimiser"):
        optim.stochastic_rounding(jax.random.key(0))
    with pytest.raises(nnjax.NnjaxError, match="key"):
        optim.stochastic_rounding(optax.sgd(0.1), 0.5)
    with pytest.raises(nnjax.NnjaxError, match="key is float32 of shape"):
        optim.stochastic_rounding(optax.sgd(0.1), jnp.ones(3))
    with pytest.raises(nnjax.NnjaxError, match=r"precision: .*rounding.*stochastic"):
        fit(precision={"rounding": "random"})
