"""Scoring a model on a data set: its loss, its metrics and its confusion matrix."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset, require_within_types
from nnjax.data.feed import Feed, FeedOptions, make_feed
from nnjax.data.feed.blocks import Steps, batch_at
from nnjax.data.predict import inference_batch_size
from nnjax.distributed.devices import Devices, DevicesLike
from nnjax.errors import NnjaxError
from nnjax.jit_cache import jit_cache
from nnjax.nn.layer import Params, State
from nnjax.nn.model import Model, positional_batch, require_model
from nnjax.targets.runtimes import find_target
from nnjax.train.checks import check_dataset, no_labels_error, refuse_signed_labels
from nnjax.train.loop.nonfinite import nonfinite_error
from nnjax.train.loop.runner import DETERMINISTIC, data_key
from nnjax.train.metrics import (
    MAX_STEPS,
    add_to_totals,
    fetch_metrics,
    metric_columns,
    run_steps,
    summarize,
)
from nnjax.train.options import LossLike, MetricsLike
from nnjax.train.scoring import formulas
from nnjax.train.scoring.by_class import class_reports, default_metrics
from nnjax.train.scoring.kinds import output_kinds
from nnjax.train.scoring.predictions import Gatherer, Predictions
from nnjax.train.scoring.selection import MetricSet
from nnjax.train.step.means import Metrics
from nnjax.train.step.objective import Objective, loss_names
from nnjax.train.step.step import array_layout

# Divides an epoch's batches into smaller ones, to save memory.
Cut = Callable[..., Iterator[Steps]]


def evaluate(
    model: Model,
    data: Any,
    *,
    loss: LossLike | None = None,
    loss_weights: Sequence[float] | None = None,
    metrics: MetricsLike = None,
    batch_size: int | None = None,
    target: str | None = None,
    devices: DevicesLike = None,
) -> dict[str, float]:
    """Compute a model's loss and metrics on a data set, without dropout or a regulariser.

    Args:
        model: The model to score. It computes in the precision that it was trained in.
        data: As in `fit`.
        loss: As in `fit`. The default is the built-in loss that the model was trained with.
        loss_weights: As in `fit`. The default is the weights that the model was trained with.
        metrics: As in `fit`. One that the data does not define, as AUC for one class, is NaN.
        batch_size: How many rows of arrays to take at a time. The default is as in `predict`.
        target: A device runtime to compute as, as in `model(x, target=...)`.
        devices: As in `fit`. With several hosts, all must make this call.

    Returns:
        `loss`; `accuracy` from 0 to 1, where there are classes; each of `metrics`; the `count` of
        items scored; and how many were left out as `unlabelled`. An item counts as many times as
        its sample weight says.
    """
    objective = scoring_objective(model, loss, loss_weights, target)
    with _scoring_feed(objective, model, data, batch_size, devices) as feed:
        chosen = MetricSet.of(metrics, objective, model, feed.first)
        return score(objective, feed.devices.replicate(model), feed, chosen)


def evaluate_by_class(
    model: Model, data: Dataset, loss: LossLike, metrics: MetricsLike, target: str | None
) -> dict[str, Any]:
    """Do as `evaluate` does, and add `class_reports`. By default, take the metrics that suit."""
    objective = scoring_objective(model, loss, target=target)
    with _scoring_feed(objective, model, data) as feed:
        metrics = metrics or default_metrics(objective, model, data)
        chosen = MetricSet.of(metrics, objective, model, data)
        scores, predictions = _score(objective, feed.devices.replicate(model), feed, chosen, iter)
    return scores | (class_reports(chosen, predictions, model.task) if chosen else {})


def scoring_objective(
    model: Model,
    loss: LossLike | None,
    loss_weights: Sequence[float] | None = None,
    target: str | None = None,
) -> Objective:
    """Build the objective to score a model with. The default loss is the one it trained with."""
    require_model(model)
    loss = model.task.loss if loss is None else loss
    if loss is None:
        raise NnjaxError('the model remembers no loss. Name one, such as "cross_entropy" or "mse".')
    if loss_weights is None and loss_names(loss) == model.task.loss:
        loss_weights = model.task.loss_weights or None
    find_target(target)
    return dataclasses.replace(Objective.of(model, loss, loss_weights), target=target)


def score(
    objective: Objective, model: Model, feed: Feed, metrics: MetricSet | None, cut: Cut = iter
) -> dict[str, float]:
    """Compute the loss and the metrics over a feed, on whose devices `model` must already be."""
    return _score(objective, model, feed, metrics, cut)[0]


def measure(metrics: MetricSet, model: Model, feed: Feed, cut: Cut) -> dict[str, float]:
    """Do as `score` does, but without the loss."""
    return metrics.measure(_gathered(metrics.gatherer(model, feed), cut(feed.epoch(0))))


def confusion_matrix(objective: Objective, model: Model, data: Any) -> np.ndarray:
    """Count each pair of label (row) and prediction (column), over what `evaluate` scores."""
    with _scoring_feed(objective, model, data, devices=jax.local_devices()[:1]) as feed:
        kinds = output_kinds(objective, model, feed.first, expects_classes=True)
        terms = [i for i, kind in enumerate(kinds) if kind.has_classes and not kind.is_multi_label]
        if not terms:
            raise NnjaxError(
                "a confusion matrix needs one class for each item, and this loss scores none. "
                'Give loss="cross_entropy", or for a single output "binary_cross_entropy".'
            )
        model = feed.devices.replicate(model)
        gatherer = Gatherer(objective, kinds, model, feed, keeps_scores=False)
        found = _gathered(gatherer, feed.epoch(0))[terms[0]]
    if not len(found.weights):
        raise no_labels_error(feed.first.name)
    return formulas.confusion_matrix(found)


def unbatched_feed(objective: Objective, model: Model, data: Any) -> Feed:
    """Check data, and wrap it for a caller that takes its own batches from `datasets()`."""
    check = functools.partial(check_dataset, objective, model)
    return make_feed(
        data, FeedOptions("data", check, arrange=functools.partial(positional_batch, model))
    )


@contextlib.contextmanager
def _scoring_feed(
    objective: Objective,
    model: Model,
    data: Any,
    batch_size: int | None = None,
    devices: DevicesLike = None,
) -> Iterator[Feed]:
    """Check data and batch it, with its devices in use."""
    batch_size = inference_batch_size(model, batch_size)
    chosen, may_pad = Devices.of(devices), objective.ignores_batch_padding

    def check(dataset: Dataset) -> None:
        check_dataset(objective, model, dataset)
        require_within_types(model, dataset, objective.target)

    check_pass = functools.partial(refuse_signed_labels, objective, model)
    options = FeedOptions("data", check, check_pass, batch_size, may_pad=may_pad, devices=chosen)
    with chosen.in_use():
        feed = make_feed(data, options._replace(arrange=functools.partial(positional_batch, model)))
        if chosen.hosts.count > 1:
            chosen.hosts.require_same(feed.signature() | {"model": array_layout(model)})
        yield feed


def _score(
    objective: Objective, model: Model, feed: Feed, metrics: MetricSet | None, cut: Cut
) -> tuple[dict[str, float], list[Predictions]]:
    """Score in one pass. The next batches are read while the devices work."""
    sums: dict[str, float] = {}
    waiting = (
        Steps(block, start, min(start + MAX_STEPS, last))
        for block, first, last in cut(feed.epoch(0))
        for start in range(first, last, MAX_STEPS)
    )
    devices, steps, columns = feed.devices, next(waiting, None), metric_columns(objective)
    score_steps = _score_steps(jax.tree.structure(objective), data_key(feed))
    gatherer = metrics and metrics.gatherer(model, feed)
    while steps:
        block, start, stop = steps
        table = score_steps(devices, objective, model.params, model.state, steps)
        steps = next(waiting, None)
        by_step = fetch_metrics(table, stop - start, columns)
        for bad in np.flatnonzero(~np.isfinite(by_step["loss"]))[:1]:
            batch = batch_at(block, start + int(bad), devices)
            raise nonfinite_error(feed.first.name, devices.uncommit(model), batch, "the loss")
        sums = add_to_totals(sums, by_step)
        if gatherer:
            gatherer.add(Steps(block, start, stop))
    if not sums["count"]:
        raise no_labels_error(feed.first.name)
    scores, predictions = summarize(sums), gatherer.predictions() if gatherer else []
    counts = {name: scores.pop(name) for name in ("count", "unlabelled")}
    return scores | (metrics.measure(predictions) if metrics else {}) | counts, predictions


def _gathered(gatherer: Gatherer, epoch: Iterator[Steps]) -> list[Predictions]:
    for steps in epoch:
        gatherer.add(steps)
    return gatherer.predictions()


@jit_cache(static_argnums=0, compiler_options=DETERMINISTIC)
def _score_steps(
    devices: Devices, objective: Objective, params: Params, state: State, steps: Steps
) -> jax.Array:
    def step(_: None, batch: Batch) -> tuple[None, Metrics]:
        return None, objective(params, state, batch)[0]

    return devices.constrain_replicated(run_steps(step, None, steps, metric_columns(objective))[1])
