"""The metrics equal scikit-learn's."""

import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import nnjax
from nnjax import nn, plot
from tests.support import batches, blobs, fit, normal, two_layers

OF_CLASSES, OF_VALUES = ["accuracy", "precision", "recall", "f1", "auc"], ["mae", "rmse", "r2"]
# A model that gives its inputs, so that a test chooses the outputs and their ties.
IDENTITY = nn.Activation("none")
WEIGHTS = np.random.default_rng(0).choice(np.float32([0, 0.25, 1, 3]), (37, 5))


def of_classes(labels, found, scores, weights, average="macro"):
    options = {"average": average, "sample_weight": weights, "zero_division": 0}
    values = sk.precision_recall_fscore_support(labels, found, **options)[:3]
    accuracy = np.average(found == labels, 0, weights).mean()
    auc = sk.roc_auc_score(labels, scores, sample_weight=weights, multi_class="ovr")
    return dict(zip(OF_CLASSES, [accuracy, *values, auc], strict=True))


def assert_has(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["arrays", "two devices", "batches", "own loss"])
def test_classes_with_masks_weights_ties_and_a_short_batch(form):
    x, lengths = normal(37, 5, 4).round(), np.arange(37) % 6
    y, mask = np.random.default_rng(1).integers(-1, 4, (37, 5)), np.arange(5) < lengths[:, None]
    data = x, y, lengths, np.where(mask, WEIGHTS, np.nan)
    own = form == "own loss"
    found = nnjax.evaluate(
        nnjax.Model.create(IDENTITY, x),
        iter(batches(data)) if form == "batches" else data,
        loss=optax.softmax_cross_entropy_with_integer_labels if own else "cross_entropy",
        metrics=[OF_CLASSES, {"total": lambda outputs, labels, weights: weights @ labels}],
        batch_size=8,
        devices=2 if form == "two devices" else None,
    )
    real = mask & (y >= 0) & (WEIGHTS > 0)
    scores, labels, weights = softmax(np.float64(x[real]), 1), y[real], np.float64(WEIGHTS[real])
    assert_has(found, of_classes(labels, x[real].argmax(1), scores, weights))
    assert_has(found, {"total": weights @ labels, "count": weights.sum()})
    assert found["loss"] == pytest.approx(sk.log_loss(labels, scores, sample_weight=weights))


def test_binary_multi_label_and_regression_outputs_together():
    x, weights = normal(37, 6).round(1), np.float64(WEIGHTS[:, 0])
    binary, several = normal(37) > 0, normal(37, 3) > 0.3
    far = np.float32(1e6 + 4 * normal(37, 2))
    x[:, 4:] += far
    model = nnjax.Model.create(nn.Split(axis=-1, parts=(1, 3, 2)), x)
    found = nnjax.evaluate(
        model,
        (x, (binary, several, far), None, weights),
        loss=["binary_cross_entropy", "binary_cross_entropy", "mse"],
        metrics=OF_CLASSES + OF_VALUES,
        batch_size=8,
    )
    assert_has(found, of_classes(binary, x[:, 0] > 0, x[:, 0], weights, "binary"))
    expected = of_classes(several, x[:, 1:4] > 0, x[:, 1:4], weights)
    assert_has(found, {f"output_1_{name}": value for name, value in expected.items()})
    each = sk.mean_absolute_error, sk.root_mean_squared_error, sk.r2_score
    values = [f(np.float64(far), np.float64(x[:, 4:]), sample_weight=weights) for f in each]
    assert_has(found, dict(zip(OF_VALUES, values, strict=True)))


def test_classes_that_do_not_occur_are_left_out():
    x, y = np.eye(4, dtype=np.float32)[[0, 0, 2, 0]], np.zeros(4, int)
    model = nnjax.Model.create(IDENTITY, x)
    found = nnjax.evaluate(model, (x, y), loss="cross_entropy", metrics=["f1", "auc"])
    assert found["f1"] == pytest.approx(sk.f1_score(y, x.argmax(1), average="macro"))
    assert np.isnan(found["auc"])


def error(outputs, labels):
    return np.mean(outputs.argmax(1) != labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"drop_last": True}, {"budget": "1MiB", "devices": 2}], ids=str
)
def test_fit_measures_all_the_data_and_monitors_any_metric(options):
    (x, y), validation = blobs(43), (blobs(21)[0] + normal(21, 4, seed=1), blobs(21)[1])
    options = options | {"metrics": ["f1", error], "epochs": 3, "validation": validation}
    run = fit(data=(x, y), **options, keep_best=True, monitor="val_f1")
    assert run.best_epoch == 1 + np.argmax([row["val_f1"] for row in run.history])
    for prefix, (inputs, labels) in [("", (x, y)), ("val_", validation)]:
        f1 = sk.f1_score(labels, run.model(inputs).argmax(1), average="macro")
        assert run.history[run.best_epoch - 1][f"{prefix}f1"] == pytest.approx(f1)
    errors = [row["error"] for row in run.history]
    for mode, best in [("min", np.argmin(errors)), ("max", np.argmax(errors))]:
        own = fit(data=(x, y), **options, keep_best=True, monitor="error", monitor_mode=mode)
        assert own.best_epoch == best + 1
    assert [axes.get_ylabel() for axes in plot.loss(run).axes] == ["loss", "f1", "error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["r2"]}, "r2 needs a regression, and does not suit cross_entropy"),
        ({"metrics": "f1", "loss": "mse", "data": (blobs()[0], normal(40, 3))}, "from: mae, rmse"),
        ({"metrics": ["precison"]}, "Did you mean 'precision'"),
        ({"metrics": ["f1", "f1"]}, "two are named"),
        ({"metrics": ["output_1_f1"]}, "no loss of its own"),
        ({"metrics": [lambda outputs, labels: 0]}, "Name it in a dict"),
        ({"metrics": {"loss": error}}, "Name it in a dict"),
        ({"metrics": {"own": lambda outputs: 0}}, r"own: too many .* of \(outputs, labels\)"),
        ({"on_epoch": lambda state: None}, r"on_epoch: too many .* of \(state, history\)"),
        ({"metrics": [sk.f1_score]}, "takes the labels first"),
        ({"metrics": [error], "data": (*blobs(), None, np.ones(40))}, "would ignore"),
        ({"metrics": [error], "monitor": "error", "patience": 1}, "Set monitor_mode"),
        ({"metrics": "f1", "monitor": "f1", "monitor_mode": "min", "patience": 1}, "at its max"),
        ({"monitor": "f1", "patience": 1}, "List any other in metrics"),
    ],
)
def test_a_mistake_shows_before_the_first_step(options, message):
    with pytest.raises(nnjax.NnjaxError, match=message):
        fit(two_layers(), **options, on_progress=pytest.fail)


def test_a_network_that_ends_in_arg_max_is_measured_by_its_scores():
    x, y = normal(12, 3), np.arange(12) % 3
    model = nnjax.Model.create(nn.Sequential(IDENTITY, nn.ArgMax()), x)
    found = nnjax.evaluate(model, (x, y), loss="cross_entropy", metrics=OF_CLASSES)
    assert_has(found, of_classes(y, x.argmax(1), softmax(x.astype(float), 1), None))


def test_a_metric_that_edits_its_arguments_changes_no_other():
    def sorts(outputs, labels):
        outputs.sort()
        return outputs[:, -1].mean()

    x, y = normal(12, 3), np.arange(12) % 3
    model = nnjax.Model.create(IDENTITY, x)
    found = nnjax.evaluate(model, (x, y), loss="cross_entropy", metrics=[sorts, "f1"])
    assert found["f1"] == pytest.approx(sk.f1_score(y, x.argmax(1), average="macro"))
