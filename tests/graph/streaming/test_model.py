"""The steps of a streaming model give the outputs of the whole sequence."""

import jax
import numpy as np
import pytest

import nnjax
from nnjax import Model, NnjaxError, nn
from nnjax.graph.ir import flatten

STEPS = 24
X = np.random.default_rng(0).normal(1, 2, (3, STEPS, 2)).astype(np.float32)


def causal(filters, size, **settings):
    return nn.Conv(filters, size, padding="causal", bias_initializer="normal", **settings)


def valid(filters, size, **settings):
    return nn.Conv(filters, size, bias_initializer="normal", **settings)


def branches(**ends):
    """A network with an output for each (source, *layers), so that all compile at once."""
    nodes = (
        nn.Node(nn.Sequential(*layers), source, name=name)
        for name, (source, *layers) in ends.items()
    )
    return nn.Graph(*nodes, outputs=tuple(ends))


def windows():
    return branches(
        dilated=("input", causal(3, 3, dilation=2, activation="relu"), nn.Dropout(0.5)),
        late=("input", valid(3, 4)),
        padded=("late", nn.DepthwiseConv(3, stride=2, padding="causal")),
        pooled=("late", nn.MaxPool(3, stride=1, padding="causal"), nn.AveragePool(2)),
        averaged=("late", nn.AveragePool(3, stride=1, padding="causal")),
        zeros=("dilated", nn.Pad([[2, 0]]), valid(2, 3)),
        chomped=("input", valid(2, 3, padding=2), nn.Slice(0, -2, axis=1)),
        shifted=("late", nn.Pad([[1, 0]]), nn.Slice(0, -1, axis=1)),
        cropped=("dilated", nn.Slice(3, axis=1)),
        joined=(("cropped", "late"), nn.Add(), nn.Slice(1, step=2, axis=1)),
        doubled=("pooled", nn.ConvTranspose(2, 3, stride=2, padding="causal"), nn.Upsample(2)),
        picture=("input", nn.Reshape((-1, 2, 1)), causal(2, (2, 2)), nn.Reshape((-1, 4))),
    )


def summaries():
    return branches(
        late=("input", valid(3, 4)),
        mean=("late", nn.MeanOverTime(), nn.FullyConnected(2)),
        total=("late", nn.Reduce("sum", axes=(1, 2), keep_axes=True)),
        most=("late", nn.Permute((2, 1)), nn.Reduce("max", axes=2)),
        last=("late", nn.Slice(-1, axis=1), nn.Flatten()),
        flat=("late", nn.MaxPool(2), nn.Flatten(), nn.FullyConnected(2)),
    )


def recurrences():
    return branches(
        late=("input", valid(3, 4)),
        gru=("late", nn.GRU(3, return_sequences=True)),
        frames=("gru", nn.Slice(1, axis=1), nn.Reshape((-1, 2, 3))),
        lstm=("frames", nn.TimeDistributed(nn.Sequential(valid(2, 2), nn.Flatten())), nn.LSTM(2)),
    )


def late_rnn():
    return branches(last=("input", valid(2, 2), nn.RNN(2)))


def run_steps(step, state, x, **options):
    """The outputs of all steps, each stacked along a new first axis."""
    hop, results = step.example.arrays[0].shape[1], []
    for t in range(0, x.shape[1], hop):
        outputs = step(x[:, t : t + hop], *state, **options)
        count = len(outputs) - len(state)
        results.append(outputs[:count])
        state = outputs[count:]
    return [np.stack(each) for each in zip(*results, strict=True)]


def require_same_outputs(model, tolerance, **options):
    step, state = nnjax.streaming(model)
    found, wanted = run_steps(step, state, X, **options), jax.tree.leaves(model(X, **options))
    names = np.atleast_1d(model.network.outputs)
    for name, steps, y, delay in zip(names, found, wanted, step.task.delays, strict=True):
        is_summary = steps.shape[1:] == y.shape
        own = steps[-1] if is_summary else np.concatenate(steps, 1)[:, delay:]
        np.testing.assert_allclose(own, y, rtol=0, atol=tolerance, err_msg=name)
    return step, state


@pytest.mark.slow
@pytest.mark.parametrize("network", [windows, summaries, recurrences])
def test_the_steps_give_the_whole_in_floats(network):
    require_same_outputs(Model.create(network(), X), 2e-5)


def test_a_maximum_during_warm_up_is_that_of_an_empty_sequence():
    model = Model.create(nn.Sequential(valid(2, 3), nn.Reduce("max")), X[:, :3])
    (found,) = run_steps(*nnjax.streaming(model), X[:, :3])
    np.testing.assert_allclose(found[:, 0], model(X[[0, 0, 0], :3], mask=[1, 2, 3]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("network", [windows, summaries, late_rnn])
def test_the_steps_give_the_whole_bit_for_bit_in_int8(network):
    model = nnjax.quantize(Model.create(network(), X), "int8", calibration=X)
    step, state = require_same_outputs(model, 0, target="tflm")
    assert all(np.issubdtype(part.dtype, np.integer) for part in state)
    graph = flatten(step)
    for x, y in zip(graph.inputs[::-1], graph.outputs[: -len(state) - 1 : -1], strict=False):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)


def test_a_reduction_gives_the_value_so_far_beyond_the_built_length():
    network = branches(mean=("input", nn.MeanOverTime()), least=("input", nn.Reduce("min")))
    mean, least = run_steps(*nnjax.streaming(Model.create(network, X[:, :4])), X)
    counts = np.arange(1, STEPS + 1)[:, None]
    np.testing.assert_allclose(mean.swapaxes(0, 1), X.cumsum(1) / counts, atol=1e-5)
    np.testing.assert_array_equal(least.swapaxes(0, 1), np.minimum.accumulate(X, 1))


def test_a_step_saves_with_its_initial_state(tmp_path):
    network = nn.Sequential(nn.MaxPool(3, stride=2, padding="causal"))
    step, state = nnjax.streaming(Model.create(network, X), hop=4)
    nnjax.export(step, tmp_path / "step.safetensors")
    loaded, again = nnjax.streaming(nnjax.load(tmp_path / "step.safetensors"))
    np.testing.assert_array_equal(again[0], np.full((1, 2, 2), np.finfo(np.float32).min))
    np.testing.assert_array_equal(loaded(X[:, :4], *again)[0], step(X[:, :4], *state)[0])
    with pytest.raises(NnjaxError, match=r"each call takes.*4, 2"):
        step(X[:, :2], *state)


def test_a_model_without_state_still_gives_a_tuple():
    model = Model.create(nn.FullyConnected(2), X)
    step, state = nnjax.streaming(model)
    y, *state = step(X[:, :1], *state)
    assert state == []
    np.testing.assert_allclose(y, model(X[:, :1]), atol=1e-6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Conv(2, 3, padding="same", name="it"), nn.Dropout(0.1)], 'padding = "causal"'),
        ([nn.MaxPool(3, stride=2, padding="same", name="it")], "1 later step"),
        ([nn.GRU(2, bidirectional=True, name="it")], "bidirectional = false"),
        ([nn.Slice(-1, step=-1, axis=1, name="it")], "reverses time"),
        ([nn.LayerNorm(axes=(1, 2), name="it")], "combines all steps"),
        ([nn.Permute((2, 1)), nn.Activation("softmax", name="it")], "combines all steps"),
        ([nn.Upsample(2, method="linear", name="it")], "nearest"),
        ([nn.Pad([[1, 0]], name="it")], "adds steps"),
        (
            [nn.Reduce("mean", keep_axes=True), nn.Node(nn.Add(), ["input", "reduce"], name="it")],
            "output of reduce",
        ),
    ],
)
def test_a_layer_that_looks_ahead_is_refused_by_name(layers, message):
    with pytest.raises(NnjaxError, match=f"^it: it cannot stream.*{message}"):
        nnjax.streaming(Model.create(nn.Graph(*layers), X))


def test_a_function_must_be_time_distributed():
    with pytest.raises(NnjaxError, match=r"^function: .*wrap it in TimeDistributed"):
        nnjax.streaming(Model.create(nn.Sequential(jax.numpy.tanh), X))


def test_a_hop_must_fit_the_strides():
    with pytest.raises(NnjaxError, match=r"hop of 3.*multiple of 2"):
        nnjax.streaming(Model.create(nn.MaxPool(2), X), hop=3)


def test_an_input_without_time_can_start_a_recurrence():
    first = np.float32([[1, -1], [0.5, 0], [0, 2]])
    layers = nn.Node(valid(2, 2, name="late"), "x"), nn.Node(nn.RNN(2), ["late", "first"])
    model = Model.create(nn.Graph(*layers, input_names=["x", "first"]), X[:, :3], first)
    step, state = nnjax.streaming(model)
    for t in range(3):
        y, *state = step(X[:, t : t + 1], first, *state)
    np.testing.assert_allclose(y, model(X[:, :3], first), atol=1e-6)
