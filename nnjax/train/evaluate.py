"""Loss and accuracy over a data set."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nnjax.data.blocks import Block, Steps, batch_at
from nnjax.data.dataset import Batch, Dataset
from nnjax.data.devices import Devices, DevicesLike
from nnjax.data.feeds import Feed, feed_of
from nnjax.data.predict import inference_batch_size
from nnjax.data.ranges import require_within_types
from nnjax.errors import NnjaxError, NonFiniteError
from nnjax.formats.targets import find_target
from nnjax.nn.layer import Params, State
from nnjax.nn.model import Model, require_model
from nnjax.train import totals
from nnjax.train.diagnosis import ADVICE, first_nonfinite
from nnjax.train.labels import check_dataset, nothing_labelled, without_signed_labels
from nnjax.train.objective import LossLike, Metrics, Objective, remembered
from nnjax.train.placement import layout_of
from nnjax.train.programs import DETERMINISTIC


def evaluate(
    model: Model,
    data: Any,
    *,
    loss: LossLike | None = None,
    loss_weights: Sequence[float] | None = None,
    batch_size: int | None = None,
    target: str | None = None,
    devices: DevicesLike = None,
) -> dict[str, float]:
    """Score a model, without dropout or a regulariser.

    Args:
        model: It computes in the precision that it was trained in.
        data: As in `fit`.
        loss: As in `fit`. The default is the built-in loss that the model was trained with.
        loss_weights: Likewise.
        batch_size: How many rows of arrays to take at a time. The default is as in `predict`.
        target: A device runtime to compute as, as in `model(x, target=...)`.
        devices: As in `fit`. With several hosts, all must make this call.

    Returns:
        `loss`; `accuracy` from 0 to 1, where there are classes; the `count` of items scored; and
        how many were left out as `unlabelled`.
    """
    objective = objective_for(model, loss, loss_weights, target)
    batch_size = inference_batch_size(model, batch_size)
    check = functools.partial(check_for_scoring, objective, model)
    chosen, may_fill = Devices.of(devices), objective.ignores_filler
    with chosen.in_use():
        feed = feed_of(
            data,
            "data",
            batch_size,
            None,
            check=check,
            check_pass=functools.partial(without_signed_labels, objective, model),
            may_fill=may_fill,
            devices=chosen,
        )
        if chosen.hosts.count > 1:
            chosen.hosts.require_same(feed.signature() | {"model": layout_of(model)})
        return score(objective, chosen.copied(model), feed)


def check_for_scoring(objective: Objective, model: Model, dataset: Dataset) -> None:
    check_dataset(objective, model, dataset)
    require_within_types(model, dataset, objective.target)


def objective_for(
    model: Model,
    loss: LossLike | None,
    loss_weights: Sequence[float] | None = None,
    target: str | None = None,
) -> Objective:
    """What is not given, the model remembers from its training."""
    require_model(model)
    loss = model.task.loss if loss is None else loss
    if loss is None:
        raise NnjaxError('the model remembers no loss. Name one, such as "cross_entropy" or "mse".')
    if loss_weights is None and remembered(loss) == model.task.loss:
        loss_weights = model.task.loss_weights or None
    find_target(target)
    return dataclasses.replace(Objective.of(model, loss, loss_weights), target=target)


def score(objective: Objective, model: Model, feed: Feed) -> dict[str, float]:
    """`model` lies on the feed's devices. The next rows are read while they work."""
    sums: totals.Totals = {}
    devices, waiting = feed.devices, _dispatches(feed)
    steps = next(waiting, None)
    while steps:
        block, start, stop = steps
        table = _score_steps((objective, devices), model.params, model.state, *steps)
        steps = next(waiting, None)
        metrics = totals.fetch(table, stop - start)
        for bad in np.flatnonzero(~np.isfinite(metrics["loss"]))[:1]:
            batch = batch_at(block, start + int(bad), devices)
            culprit = first_nonfinite(devices.ordinary(model), batch) or "the loss"
            raise NonFiniteError(f"{feed.first.name}: {culprit} is not finite. {ADVICE}")
        sums = totals.added(sums, metrics)
    if not sums["count"]:
        raise nothing_labelled(feed.first.name)
    return totals.report(sums)


def _dispatches(feed: Feed) -> Iterator[Steps]:
    for block, first, last in feed.epoch(0):
        for start in range(first, last, totals.MOST_STEPS):
            yield Steps(block, start, min(start + totals.MOST_STEPS, last))


@functools.partial(jax.jit, static_argnums=0, compiler_options=DETERMINISTIC)
def _score_steps(
    static: tuple[Objective, Devices],
    params: Params,
    state: State,
    block: Block,
    start: int,
    stop: int,
) -> jax.Array:
    objective, devices = static

    def step(_: None, batch: Batch) -> tuple[None, Metrics]:
        return None, objective(params, state, batch)[0]

    return devices.whole(totals.run_steps(step, None, block, start, stop, objective.outputs)[1])
