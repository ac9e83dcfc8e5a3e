"""Cutting a model with `up_to`, and using one as a layer."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import Model, NnjaxError, nn
from nnjax.nn.task import Task
from nnjax.nn.weights import pruned_weights
from tests.support import assert_close, assert_identical, blobs, fit, normal, two_layers

X, Y = blobs()


def dense(name, units=4):
    return nn.FullyConnected(units, name=name, bias_initializer="normal")


def by_hand(params, x):
    return x @ params["weight"] + params["bias"]


def with_head(base, x=X):
    return Model.create(nn.Sequential(base, nn.FullyConnected(3, name="new")), x)


def test_a_cut_inside_nested_networks_keeps_names_weights_and_masks():
    frames = nn.TimeDistributed(nn.Sequential(dense("a"), dense("b"), name="frames"))
    x = normal(2, 5, 4)
    model = Model.create(nn.Sequential(frames, nn.MeanOverTime(), dense("head")), x)
    first, own = model.up_to("a"), model.params["frames"]["a"]
    assert_identical(first.params, {"frames": {"a": own}})
    real = np.arange(5)[:, None] < np.array([5, 2])[:, None, None]
    assert_close(first(x, mask=[5, 2]), by_hand(own, x) * real)
    pooled = Model.create(nn.Sequential(first, nn.MeanOverTime()), x)
    assert_close(pooled(x, mask=[5, 2])[1], by_hand(own, x[1, :2]).mean(0))


def test_a_cut_graph_drops_other_branches_and_keeps_weights_that_they_held():
    network = nn.Graph(
        nn.Node(dense("left"), "input"),
        nn.Node(dense("stem"), "input"),
        nn.Node(shares="left", name="right"),
        nn.Node(nn.Add(), ["left", "right"]),
    )
    model = Model.create(network, X)
    first, params = model.up_to("right"), model.params
    assert_identical(first.params, {"stem": params["stem"], "right": params["left"]})
    assert_close(first(X), by_hand(params["left"], by_hand(params["stem"], X)))
    assert_identical(model.up_to("add").params, params)


def test_a_wrong_name_is_refused_with_the_right_ones():
    blocks = (nn.Sequential(dense("inner"), name=name) for name in ("one", "two"))
    model = Model.create(nn.Sequential(*blocks), X)
    with pytest.raises(NnjaxError, match=r"unknown layer 'tow'. Did you mean 'two'.*one/inner"):
        model.up_to("tow")
    with pytest.raises(NnjaxError, match="any of the layers one/inner, two/inner"):
        model.up_to("inner")


def test_inputs_that_the_weights_do_not_fit_are_refused_with_every_mismatch():
    base = Model.create(nn.Sequential(nn.LayerNorm(), dense("a")), X)
    with pytest.raises(NnjaxError, match=r"base: .*a/weight is \(4, 4\).*layer_norm/scale is"):
        with_head(base, normal(1, 6))


def test_a_new_model_reads_inputs_as_its_base_did_and_forgets_the_labels(tmp_path):
    task = Task("cross_entropy", columns=tuple("abcd"), label=("y",), classes=tuple("pqr"))
    base = nnjax.prune(two_layers(), 0.5)
    base = dataclasses.replace(base, task=task, precision="bfloat16", pruned=("hidden/weight",))
    nnjax.export(with_head(base.up_to("hidden")), tmp_path / "m.safetensors")
    model = nnjax.load(tmp_path / "m.safetensors")
    assert (model.task, model.precision) == (Task(columns=tuple("abcd")), "bfloat16")
    assert model.pruned == tuple(pruned_weights(model)) == ("base/hidden/weight",)
    assert_identical(model.params["base"], {"hidden": base.params["hidden"]})
    assert Model.create(nn.Sequential(dense("before"), base), X).task == Task()


@pytest.mark.slow
def test_a_frozen_base_keeps_its_weights_and_statistics_and_the_run_resumes(tmp_path):
    base = nnjax.quantize(two_layers(nn.Activation("tanh"), nn.BatchNorm()), {"hidden": "int4"})
    base = base.up_to("batch_norm")
    options = {"trainable": {"new": "all"}, "precision": "bfloat16", "optimizer": optax.adam(0.1)}
    whole = fit(with_head(base), epochs=2, **options).model
    fit(with_head(base), epochs=1, checkpoints=tmp_path, **options)
    resumed = fit(with_head(base), epochs=2, checkpoints=tmp_path, resume=True, **options).model
    assert_identical(resumed.params, whole.params)
    assert_identical(whole.params["base"]["hidden"]["weight"], base.params["hidden"]["weight"])
    assert_identical(whole.state["base"], base.state)


@pytest.mark.slow
def test_quantising_a_new_head_leaves_an_integer_base_as_it_was():
    base = nnjax.quantize(two_layers(), "int8", calibration=X, io="integer")
    assert base(X).dtype == np.int8
    model = with_head(base)
    small = nnjax.quantize(model, "int8", calibration=X[:8])
    assert isinstance(small.network.layers[-1], nn.Quantized)
    assert_identical((small.params["base"], small.state["base"]), (base.params, base.state))
    features = np.asarray(base.up_to("head")(X[:8]))
    assert_close(small(X[:8]), by_hand(jax.device_get(model.params["new"]), features), 0.03)
