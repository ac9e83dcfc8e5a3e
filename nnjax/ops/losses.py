"""Losses, scored item by item so that padding and unlabelled steps can be left out."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnjax.errors import NnjaxError, any_batch
from nnjax.formats.encoded import is_float

UNLABELLED = -1


class Scores(NamedTuple):
    """Arrays with one entry for each item: an example, a step, or one output of either."""

    loss: jax.Array
    correct: jax.Array | None = None
    labelled: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Loss:
    """A way to score outputs against labels. It applies `activation` to logits itself."""

    score: Callable[[jax.Array, jax.Array], Scores]
    activation: str | None = None
    per_item: bool = True


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> Scores:
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise NnjaxError(
            f"cross_entropy needs one output for each class, but the outputs have shape "
            f"{logits.shape}. For a single yes-or-no output, use binary_cross_entropy."
        )
    if labels.shape == logits.shape:
        loss = optax.softmax_cross_entropy(logits, labels.astype(logits.dtype))
        labelled = (labels != UNLABELLED).any(-1)
        return Scores(loss, logits.argmax(-1) == labels.argmax(-1), labelled)
    classes = _shaped(labels, logits.shape[:-1], logits).astype(jnp.int32)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(classes, 0))
    # A traced label cannot be refused. NaN, which one too large already gives, is the next best.
    loss = jnp.where(classes < UNLABELLED, jnp.nan, loss)
    return Scores(loss, logits.argmax(-1) == classes, classes != UNLABELLED)


def _binary_cross_entropy(logits: jax.Array, labels: jax.Array) -> Scores:
    labels = _shaped(labels, logits.shape, logits).astype(logits.dtype)
    loss = optax.sigmoid_binary_cross_entropy(logits, labels)
    return Scores(loss, (logits > 0) == (labels > 0.5), labels != UNLABELLED)


def _error(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    return outputs - _shaped(labels, outputs.shape, outputs).astype(outputs.dtype)


def _shaped(labels: jax.Array, wanted: tuple[int, ...], outputs: jax.Array) -> jax.Array:
    """Add or drop a last axis of size 1, and nothing else: broadcasting would hide a mistake."""
    if labels.shape in (wanted, (*wanted, 1)) or (*labels.shape, 1) == wanted:
        return labels.reshape(wanted)
    hint = " For one label a sequence, flatten or average over time first." * (outputs.ndim > 2)
    raise NnjaxError(
        f"the labels have shape {any_batch(labels.shape)}, but outputs of shape "
        f"{any_batch(outputs.shape)} need labels of shape {any_batch(wanted)}. "
        f"Change the labels or the last layer.{hint}"
    )


LOSSES = {
    "mse": Loss(lambda outputs, labels: Scores(jnp.square(_error(outputs, labels)))),
    "mae": Loss(lambda outputs, labels: Scores(jnp.abs(_error(outputs, labels)))),
    "cross_entropy": Loss(_cross_entropy, "softmax"),
    "binary_cross_entropy": Loss(_binary_cross_entropy, "sigmoid"),
}


def are_class_indices(outputs: Any, labels: Any) -> bool:
    """Whether the labels of a user's loss each name one output, so that accuracy has a meaning."""
    if not (hasattr(outputs, "shape") and hasattr(labels, "shape")) or is_float(labels):
        return False
    return outputs.ndim > 1 and outputs.shape[-1] > 1 and labels.shape == outputs.shape[:-1]


def score_with(function: Callable[[Any, Any], jax.Array], outputs: Any, labels: Any) -> Scores:
    """Score with a user's `function(outputs, labels)`."""
    if not are_class_indices(outputs, labels):
        return Scores(jnp.asarray(function(outputs, labels), jnp.float32))
    classes = labels.astype(jnp.int32)
    loss = jnp.asarray(function(outputs, jnp.maximum(classes, 0)), jnp.float32)
    return Scores(loss, outputs.argmax(-1) == classes, classes != UNLABELLED)
