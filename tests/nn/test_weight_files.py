"""Loading weights by name, and saving some of them alone."""

import dataclasses

import jax
import numpy as np
import pytest
import safetensors.numpy

import nnjax
from nnjax import Model, NnjaxError, nn
from nnjax.formats.encoded import as_float32
from nnjax.nn.task import Task
from nnjax.nn.weights import named_weights, pruned_weights, with_lora
from nnjax.patterns import named_leaves
from tests.support import assert_close, assert_identical, blobs, normal, two_layers

X, _ = blobs()
MODEL = two_layers(nn.BatchNorm())
OTHER = jax.tree.map(lambda a: np.abs(normal(*a.shape, seed=1)).astype(a.dtype), MODEL)
FLAT = named_leaves(OTHER.params) | named_leaves(OTHER.state)


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    dotted = {name.replace("/", "."): np.asarray(array) for name, array in FLAT.items()}
    safetensors.numpy.save_file(dotted, tmp_path / "plain.safetensors")
    nnjax.export(OTHER, tmp_path / "model.safetensors")
    nested = {"params": OTHER.params, "state": OTHER.state}
    for source in (FLAT, nested, OTHER, tmp_path / "plain.safetensors", tmp_path):
        assert_identical(nnjax.load_weights(MODEL, source), OTHER)


def test_one_error_lists_every_mismatch():
    given = FLAT | {
        "head/weight": FLAT["head/weight"].T,
        "head/bias": [1, 2, 3],
        "hidden/bias": np.full(8, np.nan),
        "tail/bias": np.zeros(3),
    }
    del given["batch_norm/mean"]
    with pytest.raises(NnjaxError) as raised:
        nnjax.load_weights(MODEL, given)
    assert sorted(line.strip() for line in str(raised.value).splitlines()[1:-1]) == [
        "batch_norm/mean is missing",
        "head/bias is int64, not a float type",
        "head/weight has shape (3, 8), not (8, 3), its transpose",
        "hidden/bias holds NaN or an infinity",
        "tail/bias belongs to no layer",
    ]


def test_only_selects_what_is_loaded():
    loaded = nnjax.load_weights(MODEL, FLAT | {"head/bias": [0.0]}, only=["hidden", "batch_norm"])
    assert_identical(loaded.params, OTHER.params | {"head": MODEL.params["head"]})
    assert_identical(loaded.state, OTHER.state)
    with pytest.raises(NnjaxError, match="only: the pattern 'tail' matches nothing"):
        nnjax.load_weights(MODEL, FLAT, only="tail")


def test_formats_and_pruned_zeros_follow_the_weights(tmp_path):
    plain, path = two_layers(), tmp_path / "w.safetensors"
    new = Model.create(plain.network, X, seed=1)
    small, sparse = nnjax.quantize(plain, "int8"), nnjax.prune(plain, 0.5)
    assert_identical(nnjax.load_weights(small, new).params, nnjax.quantize(new, "int8").params)
    dense_again = nnjax.load_weights(sparse, new)
    assert_identical(dense_again.params, new.params)
    assert not pruned_weights(dense_again)
    nnjax.export(sparse, path, only="hidden")
    loaded = nnjax.load_weights(new, path)
    assert_identical(loaded.params["hidden"], sparse.params["hidden"])
    assert pruned_weights(loaded) == {"hidden/weight"}


def test_lora_factors_are_saved_alone_and_adapt_a_plain_base(tmp_path):
    base, path = two_layers(), tmp_path / "lora.safetensors"
    factors = {"hidden/lora/weight/down": normal(4, 2), "hidden/lora/weight/up": normal(2, 8)}
    nnjax.export(nnjax.load_weights(base, factors), path, only="lora")
    assert safetensors.numpy.load_file(path).keys() == {f"params/{name}" for name in factors}
    nnjax.export(base, tmp_path / "base.safetensors")
    merged = nnjax.merge_lora(nnjax.load(tmp_path / "base.safetensors", weights=path))
    expected = base.params["hidden"]["weight"] + normal(4, 2) @ normal(2, 8)
    assert_close(merged.params["hidden"]["weight"], expected)
    with pytest.raises(NnjaxError, match=r"up has shape \(2, 8\), not \(3, 8\)"):
        nnjax.load_weights(with_lora(base, {"hidden": 3}), path)
    with pytest.raises(NnjaxError, match="hidden/lora/weight/down is missing"):
        nnjax.load_weights(base, {"hidden/lora/weight/up": normal(2, 8)})


def test_class_names_follow_the_head(tmp_path):
    old = dataclasses.replace(MODEL, task=Task(classes=tuple("abc")))
    tuned = dataclasses.replace(OTHER, task=Task(classes=tuple("xyz")))
    for only, names in [("head", "xyz"), ("hidden", "abc")]:
        nnjax.export(tuned, tmp_path / "part.safetensors", only=only)
        for source in (tuned, tmp_path / "part.safetensors"):
            assert nnjax.load_weights(old, source, only=only).task.classes == tuple(names)
    assert nnjax.load_weights(old, FLAT).task.classes == tuple("abc")


def test_values_that_keep_the_zeros_stay_pruned():
    pruned = nnjax.prune(two_layers(), 0.5)
    doubled = {name: 2 * as_float32(weight.value) for name, weight in named_weights(pruned).items()}
    assert pruned_weights(nnjax.load_weights(pruned, doubled)) == {"hidden/weight", "head/weight"}


def test_some_weights_never_overwrite_a_whole_model(tmp_path):
    path = tmp_path / "base.safetensors"
    nnjax.export(MODEL, path)
    with pytest.raises(NnjaxError, match="holds a whole model"):
        nnjax.export(OTHER, path, only="head")
    assert_identical(nnjax.load(path), MODEL)
