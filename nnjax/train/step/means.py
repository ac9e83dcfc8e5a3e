"""Averaging a loss over a batch's items, with their masks, sample weights and class weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.data.dataset import Batch
from nnjax.errors import NnjaxError, any_batch
from nnjax.ops.losses import Scores
from nnjax.ops.masks import covers, expand_mask

Metrics = dict[str, jax.Array]


def mean_scores(
    scores: Scores,
    mask: jax.Array | None,
    batch: Batch,
    by_class: jax.Array | None = None,
    auxiliary: jax.Array | None = None,
) -> Metrics:
    """Average the scores over the items that are neither padding nor unlabelled.

    An item counts as many times as its sample weight says. Only a weighted batch has `weight`,
    which is what `loss` is a mean over: `count`, but with the class weights too.

    Args:
        by_class: The weight of each item's class.
        auxiliary: The layers' loss for each example. Its mean over the items is the `penalty`.
    """
    loss = scores.loss
    items = next(own.shape for own in (scores.correct, scores.labelled, loss) if own is not None)
    if loss.shape != items and loss.shape[: len(items)] == items:
        loss = loss.reshape(*items, math.prod(loss.shape[len(items) :])).mean(-1)
    real = jnp.ones(items, bool)
    for flags in (mask, batch.rows, real):
        if flags is not None and not covers(flags, loss):
            raise NnjaxError(
                f"the loss has shape {loss.shape}, but it must begin with "
                f"{any_batch(flags.shape)}. "
                "Return one value for each example or, where labels are by step, for each step."
            )
        real = real if flags is None else real & expand_mask(flags, real)
    shares = counted = real if scores.labelled is None else real & scores.labelled
    if batch.weights is None and by_class is None:
        metrics = _unweighted(loss, scores.correct, real, counted)
    else:
        counts = _times(real.astype(jnp.float32), batch.weights, "sample weights")
        shares = _times(jnp.where(counted, counts, 0), by_class, "class weights")
        fractions = shares / divisor(shares.sum())
        metrics = {
            "loss": (jnp.where(shares != 0, loss, 0) * fractions).sum(),
            "weight": shares.sum(),
            "count": jnp.where(counted, counts, 0).sum(),
            "unlabelled": jnp.where(counted, 0, counts).sum(),
        }
        if scores.correct is not None:
            metrics["correct"] = jnp.where(counted & scores.correct, counts, 0).sum()
    if auxiliary is not None:
        metrics["penalty"] = _mean_by_share(auxiliary, shares)
    return metrics


def weights_by_class(table: jax.Array, outputs: jax.Array, labels: Any) -> jax.Array:
    """Look up each item's class weight. A soft label mixes the weights of its classes.

    Args:
        table: A weight for each class; or for binary outputs, a row of two for each output.
    """
    table, labels = jnp.asarray(table), jnp.asarray(jax.tree.leaves(labels)[0])
    if table.ndim == 2:
        positive = labels.reshape(outputs.shape).astype(jnp.float32)
        negatives, positives = (jnp.broadcast_to(own, outputs.shape) for own in table.T)
        return (1 - positive) * negatives + positive * positives
    if labels.shape == outputs.shape:
        return (labels.astype(jnp.float32) * jnp.broadcast_to(table, labels.shape)).sum(-1)
    return table[labels.reshape(outputs.shape[:-1]).astype(jnp.int32)]


def divisor(weight: jax.Array) -> jax.Array:
    """What to divide a weighted sum by, so that an empty one has a mean of 0."""
    return jnp.where(weight == 0, 1, weight)


def _unweighted(loss: jax.Array, correct: Any, real: jax.Array, counted: jax.Array) -> Metrics:
    count = counted.sum(dtype=jnp.float32)
    metrics = {
        "loss": jnp.where(counted, loss, 0).sum() / jnp.maximum(count, 1),
        "count": count,
        "unlabelled": real.sum(dtype=jnp.float32) - count,
    }
    if correct is not None:
        metrics["correct"] = (counted & correct).sum(dtype=jnp.float32)
    return metrics


def _times(items: jax.Array, weights: jax.Array | None, name: str) -> jax.Array:
    """Multiply the items that count by their weights. The others' weights may even be NaN."""
    if weights is None:
        return items
    weights = weights[..., 0] if weights.shape == (*items.shape, 1) else weights
    if not covers(weights, items):
        raise NnjaxError(
            f"the {name} have shape {any_batch(weights.shape)}, but the loss has a value for each "
            f"of {any_batch(items.shape)}. Give both one value for each example, or for each step."
        )
    # A traced weight cannot be refused. NaN is the next best.
    weights = expand_mask(jnp.where(weights < 0, jnp.nan, weights), items)
    return jnp.where(items == 0, 0, items * weights)


def _mean_by_share(auxiliary: jax.Array, shares: jax.Array) -> jax.Array:
    """Weigh each example as the loss does, so that micro-batches add up to the whole batch."""
    if auxiliary.shape not in ((), shares.shape[:1]):
        raise NnjaxError(
            f"a layer adds a loss for {len(auxiliary)} examples, but the batch has {len(shares)}. "
            "Give ctx.add_loss an array with the batch axis first, or one number."
        )
    by_example = shares.reshape(len(shares), -1).sum(1, dtype=jnp.float32)
    return (jnp.where(by_example != 0, auxiliary, 0) * by_example).sum() / divisor(by_example.sum())
