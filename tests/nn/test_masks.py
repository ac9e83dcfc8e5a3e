"""Where masked results lie, and what reaches losses, files and users' functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax import Model, nn
from tests.support import assert_close, fit, normal

X, LENGTHS = normal(3, 6, 2), np.array([6, 2, 5])
BEHIND = np.arange(6) < LENGTHS[:, None]
IN_FRONT = BEHIND[:, ::-1]
SQUEEZES = [nn.Flatten(), nn.Reshape((-1,)), nn.Reshape((6,))]


def column(*values):
    return np.float32(values).reshape(1, -1, 1)


@pytest.mark.parametrize(
    ("layer", "behind", "in_front"),
    [
        (nn.MaxPool(2), [2, 8, 0], [0, 2, 8]),
        (nn.MaxPool(3, stride=2, padding="same"), [3, 8, 0, 0], [0, 0, 3, 8]),
        (
            nn.Conv(1, 3, stride=2, padding="same", weight_initializer="ones"),
            [6, 11, 0, 0],
            [0, 0, 6, 11],
        ),
        (nn.Slice(2, axis=1), [3, 8, 0, 0, 0], [0, 0, 0, 3, 8]),
        (lambda x: x.cumsum(1), [1, 3, 6, 14, 0, 0, 0], [0, 0, 0, 1, 3, 6, 14]),
    ],
)
def test_the_outputs_padding_is_on_the_side_of_the_inputs(layer, behind, in_front):
    x = np.concatenate([column(1, 2, 3, 8, 9, 9, 9), column(9, 9, 9, 1, 2, 3, 8)])
    found = Model.create(layer, x)(x, mask=x[..., 0] < 9)
    assert found[..., 0].tolist() == [behind, in_front]


@pytest.mark.parametrize("squeeze", SQUEEZES)
def test_a_softmax_after_a_squeeze_gives_padding_nothing(squeeze):
    x = np.zeros((1, 6, 1), np.float32)
    model = Model.create(nn.Sequential(squeeze, nn.Activation("softmax")), x)
    assert model(x, mask=[2]).tolist() == [[0.5, 0.5, 0, 0, 0, 0]]


def test_a_dense_layer_after_flatten_takes_padded_steps_as_zeros_in_place():
    network = nn.Sequential(
        nn.Flatten(), lambda x: x / jnp.abs(x).max(1)[:, None], nn.FullyConnected(12)
    )
    model = Model.create(network, X)
    assert_close(model(X, mask=IN_FRONT), model(X * IN_FRONT[..., None]))


@pytest.mark.sweep
@pytest.mark.parametrize("squeeze", SQUEEZES)
def test_a_loss_after_a_squeeze_leaves_padded_steps_out(squeeze):
    scores = X[..., 0].astype(np.float64)
    model, x = Model.create(squeeze, X[..., :1]), X[..., :1]
    found = nnjax.evaluate(model, (x, np.where(BEHIND, 1, np.nan), LENGTHS), loss="mse")
    assert found["loss"] == pytest.approx(((scores - 1) ** 2)[BEHIND].mean(), 1e-5)

    # The steps are the classes.
    chosen, sums = np.array([3, 1, 0]), (np.exp(scores) * BEHIND).sum(1)
    for labels in (chosen, np.where(BEHIND, np.eye(6)[chosen], 7)):
        found = nnjax.evaluate(model, (x, labels, LENGTHS), loss="cross_entropy")
        assert found["loss"] == pytest.approx(
            (np.log(sums) - scores[range(3), chosen]).mean(), 1e-5
        )
        assert found["count"] == 3


def test_attention_weights_are_those_of_the_sequence_alone():
    model = Model.create(nn.MultiHeadAttention(2, return_weights="heads"), X)
    weights = np.array(model(X, mask=IN_FRONT)[1][1])
    assert_close(weights[:, 4:, 4:], model(X[1:2, 4:])[1][0])
    assert not weights[:, :4].any()


def test_batch_norm_after_a_transpose_takes_its_statistics_over_real_steps():
    network = nn.Sequential(nn.Permute([2, 1]), nn.BatchNorm(axis=1, momentum=0))
    params, state = network.init(jax.random.key(0), X)
    _, state = network.apply(params, state, X, ctx=nn.Context(training=True, mask=BEHIND))
    assert_close(state["batch_norm"], {"mean": X[BEHIND].mean(0), "variance": X[BEHIND].var(0)})


@pytest.mark.parametrize(
    "layers",
    [
        [lambda x: x - x.mean(1, keepdims=True)],
        [lambda x: x[:, ::-1]],
        [lambda x: x - x[:, -1:]],
        [lambda x: jax.nn.softmax(x @ x.mT) @ x],
        [nn.Flatten(), jax.nn.softmax],
    ],
)
def test_a_function_that_combines_all_steps_is_refused_under_a_mask(layers):
    with pytest.raises(nnjax.NnjaxError, match="combines all steps"):
        Model.create(nn.Sequential(*layers), X)(X, mask=LENGTHS)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + normal(50, 2)[None, : x.shape[1]],
        lambda x: x * np.arange(x.shape[1], dtype=np.float32)[None, :, None],
        lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 3, 1), (1, 1, 1), "SAME"),
    ],
    ids=["table", "NumPy's positions", "moving sum"],
)
def test_a_function_of_positions_sees_the_sequence_alone(function):
    x, mask = normal(1, 9, 2), np.arange(9)[None] >= 4
    model = Model.create(nn.Sequential(nn.FullyConnected(2, bias_initializer="ones"), function), x)
    assert_close(model(x, mask=mask)[:, 4:], model(x[:, 4:]))


def test_a_function_of_each_step_is_not_refused():
    model = Model.create(lambda x: jax.nn.softmax(x[..., ::-1] @ np.ones((2, 6), np.float32)), X)
    assert_close(model(X, mask=LENGTHS)[BEHIND], model(X)[BEHIND])


def test_a_mask_over_a_dense_layers_features_is_refused():
    with pytest.raises(nnjax.NnjaxError, match="covers the last axis"):
        Model.create(nn.FullyConnected(6), X[..., 0])(X[..., 0], mask=LENGTHS)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["float32", "int8"])
def test_a_loaded_tflite_follows_the_mask_as_its_model_did(format, tmp_path):
    network = nn.Sequential(
        nn.Conv(4, 3, padding="same", activation="relu", bias_initializer="ones"),
        nn.Conv(4, 3, stride=2, padding="same", bias_initializer="ones"),
        nn.MeanOverTime(),
        nn.FullyConnected(3),
    )
    model = Model.create(network, X)
    if format == "int8":
        model = nnjax.quantize(model, "int8", calibration=X, mask=LENGTHS, target="tflm")
    nnjax.export(model, tmp_path / "model.tflite", target="tflm")
    found = nnjax.load(tmp_path / "model.tflite")(X, mask=LENGTHS, target="tflm")
    assert_close(found[2:], model(X[2:, :5], target="tflm"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"trainable": "last 1"}, {"budget": "1MiB"}, {"micro_batches": 2}]
)
def test_training_is_the_same_with_the_padding_on_either_side(options):
    network = nn.Sequential(
        nn.Conv(1, 3, stride=2, padding="same"),
        nn.Flatten(),
        nn.Activation("softmax"),
        nn.Reshape((-1, 1)),
        nn.Reduce("max"),
        nn.FullyConnected(3),
    )
    moved = np.zeros_like(X)
    moved[IN_FRONT] = X[BEHIND]
    runs = [
        fit(Model.create(network, X), (x, np.arange(3), mask), epochs=2, **options)
        for x, mask in [(X, BEHIND), (moved, IN_FRONT)]
    ]
    assert_close(*(run.model.params for run in runs))


def test_sequences_inside_time_distributed_each_give_what_they_would_alone():
    inner = nn.Sequential(nn.Conv(2, 3, stride=2, padding="same"), nn.MeanOverTime())
    model = Model.create(nn.TimeDistributed(inner), X[None])
    one = Model.create(inner, X)
    alone = [one(x[real][None])[0] for x, real in zip(X, IN_FRONT, strict=True)]
    assert_close(model(X[None], mask=IN_FRONT[None])[0], np.stack(alone))


def test_an_image_padded_on_both_axes_gives_what_it_would_alone():
    network = nn.Sequential(nn.AveragePool((3, 3), stride=2, padding="same"), nn.Reduce("max"))
    x, mask = normal(1, 7, 7, 2), np.zeros((1, 7, 7), bool)
    mask[:, 3:, 1:6] = True
    alone = x[:, 3:, 1:6]
    assert_close(Model.create(network, x)(x, mask=mask), Model.create(network, alone)(alone))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_batch_may_be_sharded(kind):
    network = nn.Sequential(
        nn.PositionalEncoding(),
        nn.FullyConnected(2),
        nn.AveragePool(3, stride=1, padding="same"),
        nn.MaxPool(3, stride=2, padding="same"),
        nn.Flatten(),
        nn.Activation("softmax"),
    )
    model = Model.create(network, X)

    @jax.jit
    def gradients(model, x, mask):
        return jax.grad(lambda model: jnp.sin(model(x, mask=mask)).sum())(model).params

    mesh = jax.make_mesh((3,), ("rows",), (kind,), devices=jax.devices()[:3])
    with jax.set_mesh(mesh):
        rows = jax.device_put((X, IN_FRONT), jax.P("rows"))
        found = gradients(jax.device_put(model, jax.P()), *rows)
    assert_close(found, gradients(model, X, IN_FRONT))
