"""Fitting a model's Standardize layer to its training data."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.data.dataset import Dataset
from nnjax.data.feeds import Feed, StreamFeed
from nnjax.data.hosts import Hosts
from nnjax.data.mapped import on_host
from nnjax.data.rounding import is_constant
from nnjax.errors import NnjaxError
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model
from nnjax.nn.standardize import Standardize
from nnjax.nn.structure import Path, Place, placed, subtree, trace, undistributed
from nnjax.ops.masks import is_sequence

_VALUES_AT_A_TIME = 2**20


def unfitted_layers(model: Model) -> dict[Path, int]:
    """The Standardize layers that have seen no data yet, each with the input that it takes."""
    found: dict[Path, int] = {}

    def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], _: Any) -> None:
        state = subtree(model.state, place.home)
        if isinstance(undistributed(layer), Standardize) and not state["fitted"]:
            if inputs[0] is None:
                raise NnjaxError(
                    "Standardize is fitted to the data itself, but other layers come before it. "
                    "Make it the first layer."
                )
            found[place.home] = inputs[0]

    trace(model.network, model.example.symbols(), visit)
    return found


def require_fitted(model: Model) -> None:
    if unfitted_layers(model):
        raise NnjaxError(
            "the model's Standardize layer has seen no data. "
            "Fit it first: nnjax.fit(model, data, epochs=0, ...).model."
        )


def standardized(model: Model, feed: Feed) -> Model:
    """Each unfitted layer takes one pass over the data."""
    for path, index in unfitted_layers(model).items():
        model = _fitted(model, path, index, feed)
    return model


def _fitted(model: Model, path: Path, index: int, feed: Feed) -> Model:
    # Arrays are whole on every host, but of an iterable each has a share.
    hosts = feed.devices.hosts if isinstance(feed, StreamFeed) else Hosts()
    with hosts.together():
        own = _sums(rows for dataset in feed.datasets() for rows in _real_rows(dataset, index))
    shares = [[np.asarray(x) for x in share] for share in hosts.gathered(own) if share]
    if not shares:
        raise NnjaxError("every step of the training data is padding. Check the lengths.")
    count, origin, sums, squares = functools.reduce(_joined, shares)
    deviation = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0)).astype(np.float32)
    mean, varies = origin + sums / count, ~is_constant(origin + sums / count, deviation)
    # Categories stay 0 or 1: scaled up, a rare one would take most of an integer input's range.
    is_category = np.array([category is not None for _, category in model.task.features()])
    if is_category.shape == mean.shape:
        mean, varies = np.where(is_category, 0, mean), varies & ~is_category
    fitted = {
        "mean": jnp.asarray(mean, jnp.float32),
        "scale": jnp.asarray(np.where(varies, deviation, np.maximum(deviation, 1))),
        "fitted": jnp.array(True),
    }
    return dataclasses.replace(model, state=placed(model.state, path, fitted))


def _sums(pieces: Iterable[np.ndarray]) -> list[Any] | None:
    """The rows' count, an origin, and the sums of their offsets from it and of the squares."""
    count, origin, sums, squares = 0, None, np.zeros(()), np.zeros(())
    for rows in pieces:
        # Measuring from a real row keeps large offsets exact, and a constant's variance zero.
        origin = rows[0].astype(np.float64) if origin is None else origin
        offsets = rows - origin
        count += len(rows)
        sums, squares = sums + offsets.sum(0), squares + np.einsum("ij,ij->j", offsets, offsets)
    return None if origin is None else [count, origin.tolist(), sums.tolist(), squares.tolist()]


def _joined(first: list[np.ndarray], other: list[np.ndarray]) -> list[np.ndarray]:
    count, origin, sums, squares = other
    shift = origin - first[1]
    moved = count, 0, sums + count * shift, squares + shift * (2 * sums + count * shift)
    return [a + b for a, b in zip(first, moved, strict=True)]


def _real_rows(dataset: Dataset, index: int) -> Iterable[np.ndarray]:
    inputs = dataset.examples.inputs
    x = on_host(jax.tree.leaves(inputs)[index])
    mask = on_host(dataset.examples.mask) if is_sequence(x, inputs) else None
    examples = max(_VALUES_AT_A_TIME // max(x[:1].size, 1), 1)
    for start in range(0, len(x), examples):
        part = slice(start, start + examples)
        if mask is not None and mask.ndim == x.ndim:
            raise NnjaxError(
                f"{dataset.name}: Standardize needs an axis of features after the masked ones."
            )
        rows = (x[part] if mask is None else x[part][mask[part]]).reshape(-1, x.shape[-1])
        if len(rows):
            yield rows
