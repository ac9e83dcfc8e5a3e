import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.nn.task import Task
from tests.support import assert_close, assert_identical, blobs, fit, normal, quick_jit, two_layers

HEAD = {"weight": np.ones((8, 3), np.float32), "bias": np.zeros(3, np.float32)}
USES = {
    "call": lambda model, _: model(normal(1, 4)),
    "fit": lambda model, _: fit(model),
    "evaluate": lambda model, _: nnjax.evaluate(model, blobs(), loss="cross_entropy"),
    "make_step": lambda model, _: nnjax.make_step(model, loss="mse", optimizer=optax.sgd(1)),
    "quantize": lambda model, _: nnjax.quantize(model, "int8"),
    "safetensors": lambda model, folder: nnjax.export(model, folder / "m.safetensors"),
    "tflite": lambda model, folder: nnjax.export(model, folder / "m.tflite"),
}


@pytest.mark.parametrize("use", USES)
def test_weights_under_a_mistyped_name_are_refused(use, tmp_path):
    model = two_layers()
    model = dataclasses.replace(model, params=model.params | {"heed": HEAD})
    with pytest.raises(nnjax.NnjaxError, match=r"'heed'. Did you mean 'head'.*hidden"):
        USES[use](model, tmp_path)


@pytest.mark.parametrize(
    ("part", "entries", "message"),
    [
        ("params", {"head": {"kernel": HEAD["weight"]}}, "params/head: .*Did you mean 'weight'"),
        ("params", {"head": {"weight": HEAD["weight"]}}, "params/head lacks 'bias'"),
        ("params", {"head": list(HEAD.values())}, "params/head is a list"),
        ("params", {"head/bias": HEAD["bias"]}, "unknown name 'head/bias'"),
        ("state", {"batch_norm": {"moving_mean": np.ones(8)}}, "Did you mean 'mean'"),
    ],
)
def test_so_are_mistakes_within_a_layer_and_in_the_state(part, entries, message):
    model = two_layers(nn.BatchNorm())
    with pytest.raises(nnjax.NnjaxError, match=message):
        dataclasses.replace(model, **{part: getattr(model, part) | entries})(normal(1, 4))


def test_a_model_matches_its_start_after_training_but_jit_keeps_classes_apart():
    start = two_layers()
    trained = fit(start, classes=["a", "b", "c"], precision="bfloat16").model
    change = jax.tree.map(np.subtract, trained, start)
    assert change.task == trained.task
    assert_identical(change.params, jax.tree.map(np.subtract, trained.params, start.params))
    other = dataclasses.replace(trained, task=Task("cross_entropy", classes=("x", "y", "z")))
    same = jax.jit(lambda model: model)
    assert [same(model).task.classes[0] for model in (trained, other)] == ["a", "x"]
    wider = dataclasses.replace(trained, precision="float32")
    assert [same(m).precision for m in (trained, wider, start)] == ["bfloat16", *["float32"] * 2]
    with pytest.raises(ValueError, match=r"metadata|Mismatch"):
        jax.tree.map(np.subtract, trained, other)


@pytest.mark.parametrize("order", [1, -1])
def test_jit_gives_each_model_its_own_task_back(order):
    start = two_layers()
    tasks = [Task(), Task("cross_entropy", classes=tuple("abc")), Task(columns=tuple("pqrs"))]
    models = [dataclasses.replace(start, task=task) for task in tasks[::order]]
    first = jax.jit(lambda one, other: jax.tree.map(lambda a, _: a, one, other))
    assert [first(model, start).task for model in models] == tasks[::order]
    assert len({jax.tree.structure(model) for model in models}) == len(models)


def test_a_step_with_lengths_can_be_scanned():
    x, y, lengths = normal(2, 4, 3, 2), normal(2, 4, 3, 1), np.full((2, 4), 2)
    model = nnjax.Model.create(nn.FullyConnected(1), x[0])
    state, step = nnjax.make_step(model, loss="mse", optimizer=optax.sgd(0.1))
    after, _ = jax.eval_shape(lambda: jax.lax.scan(step, state, (x, y, lengths)))
    assert jax.tree.structure(after) == jax.tree.structure(state)


def test_a_seed_may_be_a_key_or_traced():
    x, network = normal(2, 4), nn.FullyConnected(3)
    create = lambda seed: nnjax.Model.create(network, x, seed=seed)  # noqa: E731
    for seed in (jax.random.key(1), jax.random.PRNGKey(1), jnp.int32(1)):
        assert_identical(create(seed), create(1))
    outputs = quick_jit(jax.vmap(lambda seed: create(seed)(x)))(jnp.arange(2))
    assert_close(outputs, np.stack([x @ create(seed).params["weight"] for seed in (0, 1)]))
    with pytest.raises(nnjax.NnjaxError, match=r"for several, use jax\.vmap"):
        create(jax.random.split(jax.random.key(0)))


def test_a_call_in_training_drops_out_and_gives_the_next_state():
    x = 3 + normal(64, 4)
    model = nnjax.Model.create(nn.Sequential(nn.BatchNorm(momentum=0.5), nn.Dropout(0.5)), x)
    y, state = model(x, training=True, key=jax.random.key(0), return_state=True)
    kept = np.asarray(y) != 0
    assert 0.35 < kept.mean() < 0.65
    assert_close(y, 2 * kept * (x - x.mean(0)) / x.std(0), 1e-3)
    assert_close(state["batch_norm"]["mean"], x.mean(0) / 2)
    with pytest.raises(nnjax.NnjaxError, match="dropout needs a key"):
        model(x, training=True)


@pytest.mark.slow
def test_forward_mode_agrees_with_reverse_mode():
    layers = nn.Conv(2, 2, activation="relu"), nn.GRU(3), nn.FullyConnected(2, activation="gelu")
    x, mask = normal(2, 4, 2), np.array([4, 3])
    model = nnjax.Model.create(nn.Sequential(*layers), x)
    barred = jax.jit(lambda model, x: model(x, mask=mask, forward_mode=True))

    @quick_jit
    def jacobians(model, x):
        call = lambda model, x: model(x, mask=mask)  # noqa: E731
        modes = (jax.jacfwd, call), (jax.jacfwd, barred), (jax.jacrev, call)
        return [jax.tree.leaves(mode(f, (0, 1))(model, x)) for mode, f in modes]

    direct, through_jit, reverse = jacobians(model, x)
    assert_close((direct, through_jit), (reverse, reverse))


@pytest.mark.parametrize(
    ("function", "name"),
    [(jax.nn.gelu, "tanh_gelu"), (jax.nn.relu, "relu"), (jnp.tanh, "tanh"), ("silu", "swish")],
)
def test_a_known_activation_function_stands_for_its_name(function, name):
    for layer in (nn.FullyConnected, nn.GRU):
        assert layer(3, activation=function) == layer(3, activation=name)


def test_any_function_of_one_value_is_an_activation(tmp_path):
    x, cubed = normal(2, 4), lambda z: z**3
    model = nnjax.Model.create(nn.FullyConnected(3, activation=cubed), x)
    weight = np.asarray(model.params["weight"])
    assert_close(model(x), (x @ weight) ** 3)
    assert_close(nnjax.fully_connected(x, weight, activation="exp"), np.exp(x @ weight))
    for suffix in ("safetensors", "tflite"):
        with pytest.raises(nnjax.NnjaxError, match="Python code"):
            nnjax.export(model, tmp_path / f"m.{suffix}")
    with pytest.raises(nnjax.NnjaxError, match="not a function of each value alone"):
        nn.FullyConnected(3, activation=jax.nn.standardize)
