"""NNTrainer's losses. Each takes labels of its output's shape."""

import math

import jax
import jax.numpy as jnp
import optax

from nnjax.errors import NnjaxError, any_batch
from nnjax.ops.losses import Loss, Scores


def _mse(outputs: jax.Array, labels: jax.Array) -> Scores:
    labels = _like(outputs, labels)
    return Scores(jnp.square(outputs - labels), _same_largest(outputs, labels))


def _cross_softmax(logits: jax.Array, labels: jax.Array) -> Scores:
    """Summed over C and H. The gradient is p - y, even for labels that do not sum to 1."""
    labels = _like(logits, labels)
    value = -(labels * jnp.log(jax.nn.softmax(logits) + 1e-20)).sum(-1)
    slope = jax.nn.logsumexp(logits, -1) - (labels * logits).sum(-1)
    rows = math.prod(logits.shape[1:-1])
    return Scores(rows * with_gradient_of(slope, value), _same_largest(logits, labels))


def _cross_sigmoid(logits: jax.Array, labels: jax.Array) -> Scores:
    labels = _like(logits, labels)
    correct = (logits > 0) == (labels > 0.5) if logits.shape[-1] == 1 else None
    loss = optax.sigmoid_binary_cross_entropy(logits, labels)
    return Scores(loss, _same_largest(logits, labels) if correct is None else correct)


def _constant_derivative(outputs: jax.Array, labels: jax.Array) -> Scores:
    """Every output has slope 1, however many there are, so this is no mean of items."""
    return Scores(with_gradient_of(outputs.sum(), jnp.zeros((), outputs.dtype)))


def _distance_to_own_class(outputs: jax.Array, labels: jax.Array) -> Scores:
    labels = _like(outputs, labels)
    return Scores(-(outputs * labels).sum(-1), _same_largest(outputs, labels))


LOSSES = {
    "mse": Loss(_mse),
    "cross_softmax": Loss(_cross_softmax, "softmax"),
    "cross_sigmoid": Loss(_cross_sigmoid, "sigmoid"),
    "constant_derivative": Loss(_constant_derivative, per_item=False),
}
# centroid_knn takes a label too, though it has no gradient.
SCORES = LOSSES | {"centroid_knn": Loss(_distance_to_own_class)}


def with_gradient_of(slope: jax.Array, value: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(value) + (slope - jax.lax.stop_gradient(slope))


def _like(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    if labels.shape != outputs.shape:
        raise NnjaxError(
            f"the labels have shape {any_batch(labels.shape)}. NNTrainer's losses take them in "
            f"the output's shape, {any_batch(outputs.shape)}."
        )
    return labels.astype(outputs.dtype)


def _same_largest(outputs: jax.Array, labels: jax.Array) -> jax.Array | None:
    return outputs.argmax(-1) == labels.argmax(-1) if outputs.shape[-1] > 1 else None
