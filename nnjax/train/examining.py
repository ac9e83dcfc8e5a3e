"""A closer look at a model on data: its gradients, and the classes that it confuses."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.data.dataset import Batch
from nnjax.data.devices import Devices
from nnjax.data.feeds import Feed, StreamFeed, feed_of
from nnjax.data.mapped import take
from nnjax.data.predict import inference_batch_size
from nnjax.errors import NnjaxError, NonFiniteError
from nnjax.formats.encoded import is_encoded, is_float, widened
from nnjax.nn.layer import Context, Layer, Params, State, key_for, with_masks
from nnjax.nn.model import Model, forward_with_masks
from nnjax.nn.structure import Place, subtree, trace_with_masks
from nnjax.ops.masks import Masks, input_masks, spread, zero_padding
from nnjax.ops.rearranged import exact_masks
from nnjax.optim.scaling import carried_by, carrier_for
from nnjax.optim.trees import map_weights
from nnjax.train.diagnosis import ADVICE, first_nonfinite
from nnjax.train.labels import check_dataset, nothing_labelled, without_signed_labels
from nnjax.train.objective import Objective, minimized
from nnjax.train.standardizing import prepared, standardized


def layer_gradients(
    objective: Objective, model: Model, data: Any, batch_size: int
) -> dict[str, dict[str, Sequence[jax.Array]]]:
    """For each layer, the gradients of its `weights` and `outputs` in a float32 training step.

    Of arrays the batch is evenly spaced rows, as they may be sorted; of an iterable, the first.
    """
    feed = _checked(objective, model, data)
    batch = feed.first.examples
    if isinstance(feed, StreamFeed):
        batch_size = batch.size
    rows = np.linspace(0, batch.size, min(batch_size, batch.size), endpoint=False, dtype=int)
    model, objective = prepared(model, objective, feed.first)
    model = standardized(model, objective, feed)
    params = map_weights(
        lambda w: w if is_encoded(w) or not is_float(w) else widened(w), model.params
    )
    objective = dataclasses.replace(objective, precision="float32")
    weights, outputs = _gradients(objective, params, model.state, take(batch, rows))
    return {
        "/".join(place.path) or model.network._default_name(): {
            "weights": jax.tree.leaves(subtree(weights, place.home)),
            "outputs": own,
        }
        for (_, place), own in outputs.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _gradients(objective: Objective, params: Params, state: State, batch: Batch) -> Any:
    """That of a layer's output is the gradient of zeros that are added to it."""
    masks = input_masks(batch.inputs, batch.mask)

    def loss(carriers: Params, zeros: Any) -> tuple[jax.Array, Any]:
        weights, seen = map_weights(carried_by, params, carriers), dict[Any, Any]()

        def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], masks: Masks) -> Any:
            key = key_for(jax.random.key(0), "/".join(place.path))
            ctx = with_masks(Context(key=key, training=True, precision="float32"), masks)
            own = subtree(weights, place.home), subtree(state, place.home)
            arrays, structure = jax.tree.flatten(layer.apply(*own, *inputs, ctx=ctx)[0])
            name = len(seen), place  # JAX sorts a dict's keys
            seen[name] = [jnp.zeros_like(y) for y in arrays if is_float(y)]
            added = iter((zeros or seen)[name])
            nudged = [y + next(added) if is_float(y) else y for y in arrays]
            return jax.tree.unflatten(structure, nudged)

        inputs = zero_padding(batch.inputs, masks)
        outputs, after = trace_with_masks(objective.network, inputs, visit, masks)
        after = exact_masks(after)
        return minimized(
            objective.measured(zero_padding(outputs, after), after, batch, state)
        ), seen

    carriers = map_weights(carrier_for, params)
    return jax.grad(loss, (0, 1), has_aux=True)(carriers, loss(carriers, None)[1])[0]


def confusion_matrix(objective: Objective, model: Model, data: Any) -> np.ndarray:
    """How often each label (a row) got each prediction, of the items that `evaluate` counts."""
    feed, counts = _checked(objective, model, data), np.zeros((), np.int64)
    batch_size = inference_batch_size(model)
    for dataset in without_signed_labels(objective, model, feed.datasets()):
        if isinstance(feed, StreamFeed):
            check_dataset(objective, model, dataset)
        for start in range(0, dataset.examples.size, batch_size):
            batch = take(dataset.examples, slice(start, start + batch_size))
            own, is_finite = _counts(objective, model.params, model.state, batch)
            if not is_finite:
                culprit = first_nonfinite(model, batch) or "an output"
                raise NonFiniteError(f"{dataset.name}: {culprit} is not finite. {ADVICE}")
            counts = counts + np.asarray(own)
    if not counts.any():
        raise nothing_labelled(feed.first.name)
    return counts


@functools.partial(jax.jit, static_argnums=0)
def _counts(objective: Objective, params: Params, state: State, batch: Batch) -> Any:
    precision = "float32" if objective.target else objective.precision
    ctx = Context(mask=batch.mask, precision=precision, target=objective.target)
    outputs, _, masks = forward_with_masks(objective.network, params, state, batch.inputs, ctx)
    for term, *parts in objective.compared(outputs, masks, batch.labels):
        scores, labels, mask = term.without_padding(*parts)
        _, correct, counted = term.score(scores, labels)
        if correct is None or counted is None:
            continue
        labels = jax.tree.leaves(labels)[0]
        if correct.shape != scores.shape:
            classes, found = scores.shape[-1], scores.argmax(-1)
            wanted = labels.argmax(-1) if labels.shape == scores.shape else labels
        elif scores.ndim == 1 or scores.shape[-1] == 1:
            classes, found, wanted = 2, scores > 0, labels > 0.5
        else:
            continue
        if mask is not None:
            counted &= spread(mask, counted)
        wanted = wanted.reshape(found.shape).astype(int)
        counts = jnp.zeros((classes, classes), int).at[wanted, found.astype(int)]
        return counts.add(counted.astype(int), mode="drop"), jnp.isfinite(scores).all()
    raise NnjaxError(
        "a confusion matrix needs one class for each item, and this loss scores none. "
        'Give loss="cross_entropy", or for a single output "binary_cross_entropy".'
    )


def _checked(objective: Objective, model: Model, data: Any) -> Feed:
    check = functools.partial(check_dataset, objective, model)
    return feed_of(data, "data", 1, None, check=check, may_fill=False, devices=Devices())
