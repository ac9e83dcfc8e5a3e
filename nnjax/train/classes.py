"""The options `classes` and `class_weight`: the names of a model's classes, and their weights."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Dataset
from nnjax.data.feed import Feed
from nnjax.data.feed.iterables import IterableFeed
from nnjax.distributed.hosts import Hosts
from nnjax.errors import NnjaxError, located, require_choice, require_integer, require_number
from nnjax.nn.model import Model
from nnjax.ops.losses import UNLABELLED
from nnjax.ops.masks import expand_mask
from nnjax.ops.sample_weights import weights_over
from nnjax.train.checks import iter_paired
from nnjax.train.options import ClassWeight
from nnjax.train.scoring.kinds import OutputKind, output_kinds
from nnjax.train.step.objective import Objective


def with_class_names(model: Model, classes: Any, objective: Objective, dataset: Dataset) -> Model:
    """Make the model remember the names of the classes of its first output that has any."""
    if classes is None:
        return model
    is_list = hasattr(classes, "__len__") and not isinstance(classes, str | Mapping | Set)
    if not is_list or not all(isinstance(name, str) for name in classes):
        raise NnjaxError(f"classes is {classes!r}. Give a list of names, in the outputs' order.")
    names = tuple(map(str, classes))
    kinds = output_kinds(objective, model, dataset, expects_classes=True)
    with located("classes"):
        kind = kinds[_with_classes(kinds, objective)[0]]
        if not len(names) == len(set(names)) == kind.classes:
            raise NnjaxError(
                f"there are {len(names)} names, {len(set(names))} of them different, but the model "
                f"has {kind.classes} classes. Give each one name of its own."
            )
    return dataclasses.replace(model, task=dataclasses.replace(model.task, classes=names))


def class_weight_tables(
    option: ClassWeight, objective: Objective, model: Model, feed: Feed
) -> tuple[np.ndarray | None, ...] | None:
    """Resolve `class_weight` to `Objective.class_weights`.

    "balanced" applies to each output that has classes, and a table to the first.
    """
    if option is None:
        return None
    kinds = output_kinds(objective, model, feed.first, expects_classes=True)
    with located("class_weight"):
        terms = _with_classes(kinds, objective)
        if isinstance(option, str):
            require_choice("setting", option, ["balanced"])
            counts = _count_classes(objective, model, feed, kinds, terms)
            tables = dict(zip(terms, map(_balanced, counts), strict=True))
        else:
            tables = {terms[0]: _table(option, kinds[terms[0]], model.task.classes)}
    found = tuple(tables[i].astype(np.float32) if i in tables else None for i in range(len(kinds)))
    weighted = dataclasses.replace(objective, class_weights=found)
    jax.eval_shape(weighted, model.params, model.state, feed.batch_like())  # the loss may refuse
    return found


def _with_classes(kinds: Sequence[OutputKind], objective: Objective) -> list[int]:
    if terms := [i for i, kind in enumerate(kinds) if kind.has_classes]:
        return terms
    raise NnjaxError(
        f"{objective.terms[0].name} scores no classes. Use a cross-entropy, or leave this out."
    )


def _table(option: Any, kind: OutputKind, names: Sequence[str]) -> np.ndarray:
    """A table in the form that `weights_by_class` takes. A class that is not listed has 1."""
    size, names = (2, ()) if kind.is_multi_label else (kind.classes, names)
    if not isinstance(option, Mapping):
        if isinstance(option, Set) or not hasattr(option, "__len__") or len(option) != size:
            raise NnjaxError(
                f'found {option!r}. Give "balanced", a dict from classes to weights, or a list '
                f"of {size} weights."
            )
        option = dict(enumerate(np.asarray(option, object).tolist()))
    # A config's keys are text. They stand for indices, unless classes have such names.
    numbers = [] if any(name.isdigit() for name in names) else list(map(str, range(size)))
    indices = {name: i for own in (names, numbers) for i, name in enumerate(own)}
    table = np.ones(size)
    for key, weight in option.items():
        if isinstance(key, str):
            require_choice("class", key, indices)
        else:
            require_integer("a class", key, least=0, most=size - 1)
        require_number(f"the weight of class {key!r}", weight, float(np.finfo(np.float32).max))
        table[indices[key] if isinstance(key, str) else key] = weight
    if not table.any():
        raise NnjaxError("every weight is 0. Give at least one class a positive weight.")
    return table[None] if kind.name == "binary" else table


def _balanced(counts: np.ndarray) -> np.ndarray:
    """Weights that give each class that occurs the same total, and have a mean of 1."""
    occurring = np.maximum((counts > 0).sum(-1, keepdims=True), 1)
    each = counts.sum(-1, keepdims=True) / occurring
    return np.divide(each, counts, out=np.ones_like(counts), where=counts > 0)


def _count_classes(
    objective: Objective, model: Model, feed: Feed, kinds: Sequence[OutputKind], terms: list[int]
) -> list[np.ndarray]:
    """Add up the sample weights of each class of these terms, in one pass over the data."""
    # Arrays are whole on every host, but of an iterable each has a part.
    hosts = feed.devices.hosts if isinstance(feed, IterableFeed) else Hosts()
    totals: list[Any] = [0.0] * len(terms)
    with hosts.sharing_errors():
        for dataset in feed.datasets():
            for compared, weights in iter_paired(objective, model, dataset):
                found = (_counts(kinds[i], weights, *compared[i][1:]) for i in terms)
                totals = list(map(np.add, totals, found))
    by_host = hosts.all_gather([own.tolist() for own in totals])
    return [functools.reduce(np.add, map(np.array, own)) for own in zip(*by_host, strict=True)]


def _counts(kind: OutputKind, weights: Any, outputs: Any, labels: Any, mask: Any) -> np.ndarray:
    labels = np.asarray(jax.tree.leaves(labels)[0])
    counted = np.ones(outputs.shape if kind.name == "binary" else outputs.shape[:-1])
    for factor in (own for own in (mask, weights) if own is not None):
        counted *= expand_mask(weights_over(np.asarray(factor), counted.shape), counted)
    if labels.size != outputs.size:
        labels = labels.reshape(counted.shape)
        kept = (counted > 0) & (labels != UNLABELLED)
        return np.bincount(labels[kept].astype(int), counted[kept], kind.width).astype(float)
    labels = labels.reshape(outputs.shape)
    counted = expand_mask(counted, labels) * (labels != UNLABELLED)
    positives, totals = (
        own.reshape(-1, kind.width).sum(0)
        for own in (np.where(counted > 0, labels, 0) * counted, counted)
    )
    return np.stack([totals - positives, positives], 1) if kind.name == "binary" else positives
