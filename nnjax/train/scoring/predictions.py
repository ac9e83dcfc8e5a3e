"""Gathering a model's outputs, with their labels and weights, for every item that is scored."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.data.dataset import Batch
from nnjax.data.feed import Feed
from nnjax.data.feed.blocks import BLOCK_BYTES, Steps, batch_at
from nnjax.distributed.devices import Devices, bytes_per_device
from nnjax.errors import NnjaxError
from nnjax.jit_cache import jit_cache
from nnjax.nn.layer import Layer, Params, State, split_activation
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import with_float_outputs
from nnjax.ops.masks import covers, expand_mask, zero_padding
from nnjax.ops.sample_weights import weights_over
from nnjax.train.checks import no_labels_error
from nnjax.train.loop.nonfinite import nonfinite_error
from nnjax.train.loop.runner import DETERMINISTIC, data_key
from nnjax.train.scoring.kinds import OutputKind
from nnjax.train.step.objective import LossTerm, Objective


class Predictions(NamedTuple):
    """One output's items in NumPy, a row for each, without padding or unlabelled ones.

    Attributes:
        outputs: What the model gives; or for `classes`, perhaps only the index of the largest.
        labels: Indices for `classes`. For `binary` and `values` they have the outputs' shape.
        weights: One for each row. For `binary` and `values`, one for each output, which is 0
            where that output is not scored.
    """

    kind: OutputKind
    outputs: Any
    labels: Any
    weights: np.ndarray


class Gatherer:
    """Collects the `Predictions` of each loss over one pass of a feed.

    The outputs are the model's own, final activation included, so that their ties are those that
    a device would see.
    """

    def __init__(
        self,
        objective: Objective,
        kinds: Sequence[OutputKind],
        model: Model,
        feed: Feed,
        *,
        keeps_scores: bool,
    ) -> None:
        network = functools.reduce(_giving_scores, objective.terms, model.network)
        network = with_float_outputs(network)
        self._objective = dataclasses.replace(objective, network=network, class_weights=None)
        self._kinds, self._model, self._feed = tuple(kinds), model, feed
        self._keeps_scores = keeps_scores
        self._gather = _gather(jax.tree.structure(self._objective), data_key(feed))
        self._chunks: list[list[_Items]] = []

    def add(self, steps: Steps) -> None:
        block, start, stop = steps
        model, devices = self._model, self._feed.devices
        while start < stop:
            given = self._objective, model.params, model.state, Steps(block, start, stop)
            stacks = jax.device_get(self._gather(devices, self._kinds, *given))
            for bad in _nonfinite_steps(stacks)[:1]:
                batch, name = batch_at(block, start + int(bad), devices), self._feed.first.name
                raise nonfinite_error(name, devices.uncommit(model), batch, "an output")
            self._chunks.append(list(map(self._scored, self._kinds, stacks)))
            start += len(stacks[0].weights)

    def predictions(self) -> list[Predictions]:
        by_term = zip(self._kinds, zip(*self._chunks, strict=True), strict=True)
        found = [Predictions(kind, *jax.tree.map(_joined, *chunks)) for kind, chunks in by_term]
        if not any(len(own.weights) for own in found):
            raise no_labels_error(self._feed.first.name)
        return found

    def _scored(self, kind: OutputKind, items: "_Items") -> "_Items":
        kept = (items.weights > 0).any(-1) if _has_columns(kind) else items.weights > 0
        items = jax.tree.map(lambda x: x[kept], items)
        if kind.name == "classes" and not self._keeps_scores:
            return items._replace(outputs=items.outputs.argmax(-1).astype(np.int32))
        return items


def _giving_scores(network: Layer, term: LossTerm) -> Layer:
    """Remove a final `ArgMax` whose input the term's loss scores."""
    stripped, final = split_activation(network, term.output)
    is_softmax = term.built_in and term.built_in.activation == "softmax"
    return stripped if is_softmax and final == "arg_max" else network


class _Items(NamedTuple):
    """The arrays of `Predictions`, with the batch's axes. What is not scored has no weight."""

    outputs: Any
    labels: Any
    weights: Any


@jit_cache(static_argnums=(0, 1), compiler_options=DETERMINISTIC)
def _gather(
    devices: Devices,
    kinds: tuple[OutputKind, ...],
    objective: Objective,
    params: Params,
    state: State,
    steps: Steps,
) -> list[_Items]:
    """Stack the items of as many of the first steps as fit in a block's memory."""

    def items_of(batch: Batch) -> list[_Items]:
        outputs, _, masks = objective.forward(params, state, batch)
        compared = objective.pair_with_labels(outputs, masks, batch.labels)
        return [_items(kind, batch, *part) for kind, part in zip(kinds, compared, strict=True)]

    def store(batch: Batch, step: jax.Array, stacks: list[_Items]) -> list[_Items]:
        def into(stack: jax.Array, x: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice(stack, x[None], (step - steps.start, *[0] * x.ndim))

        return jax.tree.map(into, stacks, items_of(batch))

    like = jax.eval_shape(lambda: items_of(steps.block.batch(steps.start)))
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    count = min(steps.block.capacity, math.ceil(BLOCK_BYTES / bytes_per_device(like)))
    stacks = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), like)
    first: Any = jnp.minimum(steps.stop, steps.start + count)
    return devices.constrain_replicated(steps._replace(stop=first).loop(store, stacks))


def _items(
    kind: OutputKind, batch: Batch, term: LossTerm, outputs: Any, labels: Any, masks: Any
) -> _Items:
    outputs, labels, mask = term.without_padding(outputs, labels, masks)
    labelled, first = term.score(outputs, labels).labelled, jax.tree.leaves(labels)[0]
    given = mask, batch.rows, labelled, zero_padding(batch.weights, batch.mask)
    factors = [factor for factor in given if factor is not None]
    if kind.name == "classes":
        shape = outputs.shape[:-1]
        labels = first.argmax(-1) if first.shape == outputs.shape else first.reshape(shape)
        labels = labels.astype(jnp.int32)
    elif _has_columns(kind):
        outputs = outputs[..., None] if kind.width == 1 else outputs
        shape, labels = outputs.shape, first.reshape(outputs.shape).astype(jnp.float32)
    else:
        arrays = jax.tree.leaves((outputs, labels))
        shared = (own.shape for own in factors if all(covers(own, x) for x in arrays))
        shape = max(shared, key=len, default=(batch.size,))
    weights = jnp.ones(shape, jnp.float32)
    for factor in factors:
        weights *= expand_mask(weights_over(factor, shape), weights).astype(jnp.float32)
    return _Items(outputs, labels, weights)


def _has_columns(kind: OutputKind) -> bool:
    return kind.name in ("binary", "values")


def _nonfinite_steps(stacks: Sequence[_Items]) -> np.ndarray:
    """The steps at which an output that is scored is not finite."""
    wrong = (
        ~np.isfinite(y) & expand_mask(items.weights > 0, y)
        for items in stacks
        for y in jax.tree.leaves(items.outputs)
    )
    return np.flatnonzero(np.any([own.reshape(len(own), -1).any(1) for own in wrong], axis=0))


def _joined(*chunks: np.ndarray) -> np.ndarray:
    if len(shapes := sorted({chunk.shape[1:] for chunk in chunks})) > 1:
        raise NnjaxError(
            f"metrics need one shape for all items, but the batches give {shapes[0]} and "
            f"{shapes[1]}. Pad the batches to one length, and give their lengths."
        )
    return np.concatenate(chunks)
