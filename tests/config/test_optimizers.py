import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from nnjax import NnjaxError
from nnjax.config.checks import OPTIMIZER_KEYS, require_optimizer_keys
from nnjax.config.optimizers import build_optimizer
from nnjax.config.schema import OptimizerSection
from tests.support import assert_close, assert_identical, fit, two_layers


def steps_of(optimizer, count=6):
    state, steps = optimizer.init(jnp.array(1.0)), []
    for _ in range(count):
        step, state = optimizer.update(jnp.array(-1.0), state, jnp.array(1.0))
        steps.append(step)
    return np.array(steps)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1] * 6),
        ({"warmup_steps": 4}, [0, 0.25, 0.5, 0.75, 1, 1]),
        ("cosine", (1 + np.cos(np.arange(6) * np.pi / 6)) / 2),
        ({"type": "linear", "warmup_steps": 2, "final_rate": 0.2}, [0, 0.5, 1, 0.8, 0.6, 0.4]),
        ({"type": "exponential", "steps": 2, "factor": 0.25}, 0.5 ** np.arange(6)),
        (
            {"type": "step", "boundaries": [2, 5], "factor": 0.1, "warmup_steps": 1},
            [0, 1, 0.1, 0.1, 0.1, 0.01],
        ),
    ],
)
def test_schedules(schedule, rates):
    optimizer = build_optimizer(
        OptimizerSection(type="sgd", learning_rate=1.0, schedule=schedule), total_steps=6
    )
    assert_close(steps_of(optimizer), np.array(rates))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"momentum": 0.5, "nesterov": True}),
        ("adam", {"b1": 0.5, "b2": 0.6, "eps": 0.1}),
        ("adamw", {"weight_decay": 0.3}),
        ("adagrad", {"eps": 0.5}),
        ("lion", {"weight_decay": 0.2}),
        ("rmsprop", {"decay": 0.5, "momentum": 0.1}),
        ("lamb", {"learning_rate": 1e-3, "weight_decay": 0.2}),
    ],
)
def test_optimizers_are_optaxs(name, options):
    assert_close(
        steps_of(build_optimizer(OptimizerSection(type=name, **options), None)),
        steps_of(getattr(optax, name)(**{"learning_rate": 1e-3} | options)),
        1e-9,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "adma"}, "Did you mean 'adam'"),
        ({"weight_decay": 0.1}, "Use adamw"),
        ({"type": "sgd", "nesterov": True}, "needs a momentum"),
        ({"type": "schedule_free_sgd", "b1": 0}, "divides by b1"),
        ({"type": "schedule_free_adamw", "plateau": {}}, "Remove plateau"),
        ({"schedule": "cosine"}, "needs the key `steps`"),
    ],
)
def test_bad_optimizers(settings, message):
    with pytest.raises(NnjaxError, match=message):
        require_optimizer_keys(section := OptimizerSection(**settings))
        build_optimizer(section, None)


@pytest.mark.parametrize("name", OPTIMIZER_KEYS)
def test_every_optimizer_takes_its_keys_and_a_schedule(name):
    keys = {key: {"nesterov": True, "ns_steps": 3}.get(key, 0.5) for key in OPTIMIZER_KEYS[name]}
    section = OptimizerSection(type=name, schedule={"type": "cosine", "warmup_steps": 2}, **keys)
    optimizer, weights = build_optimizer(section, 6), {"weight": np.ones((2, 3), np.float32)}
    updates, _ = jax.eval_shape(lambda w: optimizer.update(w, optimizer.init(w), w), weights)
    assert updates["weight"].shape == (2, 3)


def test_the_adam_part_of_muon_follows_the_schedule():
    section = OptimizerSection(type="muon", adam_learning_rate=0.5, schedule="linear")
    adam = optax.adam(optax.linear_schedule(0.5, 0, 6), nesterov=True)
    assert_close(steps_of(build_optimizer(section, 6)), steps_of(adam))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "schedule_free_adamw", "prodigy"])
def test_newer_optimizers_train_in_half_precision_with_frozen_weights_and_resume(name, tmp_path):
    rate = {} if name == "prodigy" else {"learning_rate": 0.05}
    optimizer = build_optimizer(OptimizerSection(type=name, **rate), None)
    options = {"optimizer": optimizer, "precision": "bfloat16", "trainable": "last 1"}
    whole = fit(**options, epochs=20)
    fit(**options, epochs=3, checkpoints=tmp_path)
    resumed = fit(**options, epochs=20, checkpoints=tmp_path, resume=True)
    assert_identical(resumed.model, whole.model)
    assert whole.history[-1]["loss"] < whole.history[0]["loss"] / 2
    frozen = jax.tree.map(jnp.bfloat16, two_layers().params["hidden"])
    assert_identical(jax.tree.map(jnp.bfloat16, whole.model.params["hidden"]), frozen)
