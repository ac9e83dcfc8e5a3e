import dataclasses

import jax
import numpy as np
import optax
import pytest

import nnjax
from tests.support import assert_close, assert_identical, blobs, fit, two_layers


def with_params(state, **layers):
    model = dataclasses.replace(state.model, params=state.model.params | layers)
    return state._replace(model=model)


def halve_the_head(state, history):
    return with_params(state, head=jax.tree.map(lambda w: w / 2, state.model.params["head"]))


def test_it_sees_each_epoch_and_can_stop():
    seen = []

    def on_epoch(state, history):
        seen.append(state)
        return "stop" if len(history) == 2 else None

    run = fit(epochs=5, on_epoch=on_epoch)
    assert [int(state.step) for state in seen] == [row["step"] for row in run.history] == [5, 10]
    assert_identical([state.model for state in seen], [fit(epochs=n).model for n in (1, 2)])
    assert_identical(run.state.model, run.model)
    assert jax.random.key_data(seen[0].key).any()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [{"precision": "bfloat16"}, {"ema": 0.9, "devices": 2, "shard_optimizer": True}],
    ids=str,
)
def test_a_changed_weight_is_not_undone_by_its_master_or_average(options):
    run = fit(optimizer=optax.sgd(0.0), epochs=3, on_epoch=halve_the_head, **options)
    start = fit(optimizer=optax.sgd(0.0), epochs=0, **options).model.params["head"]
    assert_identical(run.model.params["head"], jax.tree.map(lambda w: w / 8, start))


def test_it_can_go_back_to_the_untrained_model():
    start = two_layers()
    run = fit(start, classes=list("abc"), on_epoch=lambda state, _: state._replace(model=start))
    assert_identical(run.model.params, start.params)
    assert run.model.task.classes == tuple("abc")


def test_a_learning_rate_can_be_edited_in_place():
    def freeze(state, history):
        state.opt_state[-1].hyperparams["learning_rate"] = 0

    optimizer = optax.inject_hyperparams(optax.sgd)(0.1)
    frozen = fit(optimizer=optimizer, epochs=3, on_epoch=freeze)
    assert_identical(frozen.model, fit(optimizer=optimizer).model)


@pytest.mark.slow
def test_a_changed_frozen_layer_reaches_the_cached_features():
    def silence(state, history):
        return with_params(state, hidden=jax.tree.map(np.zeros_like, state.model.params["hidden"]))

    run = fit(optimizer=optax.sgd(0.0), trainable={"head": "all"}, epochs=2, on_epoch=silence)
    assert run.history[1]["loss"] == pytest.approx(np.log(3))


def test_ema_is_the_debiased_average_of_the_weights():
    weights, options = [], {"batch_size": 40, "epochs": 4}
    fit(**options, on_epoch=lambda state, _: weights.append(state.model.params))
    shares = 0.8 ** np.arange(3, -1, -1)
    expected = jax.tree.map(lambda *each: np.average(each, 0, shares), *weights)
    assert_close(fit(**options, ema=0.8).model.params, expected)


@pytest.mark.slow
def test_every_option_resumes_to_the_same_bits(tmp_path):
    options = {
        "data": (*blobs(43), None, np.arange(43) % 4),
        "optimizer": optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(0.5, 1)),
        "precision": {"compute": "float16", "weights": {"hidden": "int8"}},
        **{"class_weight": "balanced", "metrics": ["f1", "auc"], "monitor": "val_auc", "ema": 0.5},
        **{"validation": 0.3, "epochs": 9},
    }

    def until(epoch):
        return lambda state, history: "stop" if len(history) == epoch else None

    def on_epoch(state, history):
        return until(6)(state, history) or halve_the_head(state, history)

    unbroken = fit(**options, on_epoch=on_epoch)
    options |= {"checkpoints": tmp_path, "checkpoint_every": 2, "resume": True}
    fit(**options, on_epoch=lambda *given: until(3)(*given) or on_epoch(*given))
    for _ in range(2):
        resumed = fit(**options, on_epoch=on_epoch)
        assert resumed.history == unbroken.history and len(resumed.history) == 6
        assert_identical(resumed.state[:3], unbroken.state[:3])
    for name, value in [("class_weight", None), ("ema", 0.6), ("monitor", "val_f1")]:
        with pytest.raises(nnjax.NnjaxError, match=name):
            fit(**options | {name: value})


@pytest.mark.parametrize(
    ("on_epoch", "message"),
    [
        (lambda state, _: True, 'or "stop"'),
        (lambda state, _: with_params(state, head={}), "other layers, names"),
        (lambda state, _: state._replace(step=1.5), r"step was int32\[\]"),
        (lambda state, _: state._replace(key=jax.random.key(1)), "state.key"),
        ("stop", "Give a function"),
    ],
)
def test_a_wrong_answer_is_explained(on_epoch, message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        fit(on_epoch=on_epoch)
