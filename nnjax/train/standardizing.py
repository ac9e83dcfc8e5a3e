"""Fitting a model's Standardize and Destandardize layers to its training data."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.data.dataset import Dataset
from nnjax.data.feeds import Feed, StreamFeed
from nnjax.data.hosts import Hosts
from nnjax.data.mapped import on_host
from nnjax.data.rounding import is_constant, standardized_inputs
from nnjax.errors import NnjaxError
from nnjax.nn.model import Model
from nnjax.nn.structure import Path, placed, single_layers, subtree, undistributed
from nnjax.ops.masks import is_sequence
from nnjax.train.objective import Objective
from nnjax.train.regression import real_labels, with_destandardizing

_VALUES_AT_A_TIME = 2**20


def unfitted_layers(model: Model) -> dict[Path, nn.Standardize | nn.Destandardize]:
    """Those that have seen no data yet."""
    return {
        path: layer
        for path, outer in single_layers(model.network)
        if isinstance(layer := undistributed(outer), nn.Standardize | nn.Destandardize)
        and not subtree(model.state, path).get("fitted", True)
    }


def require_fitted(model: Model) -> None:
    for path, layer in unfitted_layers(model).items():
        if isinstance(layer, nn.Standardize):
            _input_of(model, path)  # which refuses one that no fit could help
        raise NnjaxError(
            f"the model's {type(layer).__name__} layer has seen no data. "
            "Fit it first: nnjax.fit(model, data, epochs=0, ...).model."
        )


def prepared(model: Model, objective: Objective, dataset: Dataset) -> tuple[Model, Objective]:
    """A model that is about to standardise its inputs gets layers to do so for its labels too."""
    if not any(isinstance(layer, nn.Standardize) for layer in unfitted_layers(model).values()):
        return model, objective
    model = with_destandardizing(model, objective, dataset)
    return model, objective.for_network(model.network)


def standardized(model: Model, objective: Objective, feed: Feed) -> Model:
    """Fit every unfitted layer, in one pass over the data."""
    if not (layers := unfitted_layers(model)):
        return model
    readers = {path: _reader(model, objective, path, layer) for path, layer in layers.items()}
    sums: dict[Path, _Sums] = {}
    # Arrays are whole on every host, but of an iterable each has a part.
    hosts = feed.devices.hosts if isinstance(feed, StreamFeed) else Hosts()
    with hosts.together():
        for dataset in feed.datasets():
            for path, read in readers.items():
                for own in (_Sums.of(rows) for rows in read(dataset) if len(rows)):
                    sums[path] = sums[path].joined(own) if path in sums else own
    state = model.state
    for path, layer in layers.items():
        each = hosts.gathered([np.asarray(x).tolist() for x in sums.get(path, ())])
        parts = [_Sums(*map(np.asarray, part)) for part in each if part]
        if not parts:
            raise NnjaxError("every step of the training data is padding. Check the lengths.")
        mean, scale = _constants(model, layer, functools.reduce(_Sums.joined, parts))
        shape = subtree(state, path)["mean"].shape
        fitted = {"mean": jnp.full(shape, mean, jnp.float32), "fitted": jnp.array(True)}
        state = placed(state, path, fitted | {"scale": jnp.full(shape, scale, jnp.float32)})
    return dataclasses.replace(model, state=state)


class _Sums(NamedTuple):
    """Of the offsets of some rows from an origin, and of their squares, in float64.

    Measuring from a real row keeps large offsets exact, and a constant's variance zero.
    """

    rows: Any
    origin: np.ndarray
    offsets: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        origin = rows[0].astype(np.float64)
        offsets = rows - origin
        return cls(len(rows), origin, offsets.sum(0), np.einsum("ij,ij->j", offsets, offsets))

    def joined(self, other: Self) -> Self:
        shift = other.origin - self.origin
        return self._replace(
            rows=self.rows + other.rows,
            offsets=self.offsets + other.offsets + other.rows * shift,
            squares=self.squares + other.squares + shift * (2 * other.offsets + other.rows * shift),
        )


def _constants(model: Model, layer: nn.Layer, sums: _Sums) -> tuple[np.ndarray, np.ndarray]:
    offset = sums.offsets / sums.rows
    mean = sums.origin + offset
    deviation = np.sqrt(np.maximum(sums.squares / sums.rows - offset**2, 0))
    if isinstance(layer, nn.Destandardize) and not layer.center:
        mean, deviation = np.zeros_like(mean), np.hypot(mean, deviation)
    # What is left of a constant is rounding noise, which must not be scaled up.
    scale = np.where(is_constant(mean, deviation), np.maximum(deviation, 1), deviation)
    # Categories stay 0 or 1: scaled up, a rare one would take most of an integer input's range.
    is_category = np.array([category is not None for _, category in model.task.features()])
    if isinstance(layer, nn.Standardize) and is_category.shape == mean.shape:
        return np.where(is_category, 0, mean), np.where(is_category, 1, scale)
    return mean, scale


def _reader(model: Model, objective: Objective, path: Path, layer: nn.Layer) -> Any:
    """A function from a data set to the rows that the layer is fitted to, some at a time."""
    if isinstance(layer, nn.Standardize):
        return functools.partial(_real_inputs, index=_input_of(model, path))
    term = next((term for term in objective.terms if term.destandardized == path), None)
    if term is None:
        raise NnjaxError(
            "Destandardize is fitted to the labels, but no regression loss scores its output. "
            "Make it the last layer, or remove it."
        )
    features = len(subtree(model.state, path)["mean"])

    def read(dataset: Dataset) -> Iterator[np.ndarray]:
        for rows in real_labels(objective, model, dataset, term):
            yield rows if rows.shape[1] == features else rows.reshape(-1, 1)

    return read


def _input_of(model: Model, path: Path) -> int:
    if (index := standardized_inputs(model)[path]) is None:
        raise NnjaxError(
            "Standardize is fitted to the data itself, but other layers come before it. "
            "Make it the first layer."
        )
    return index


def _real_inputs(dataset: Dataset, index: int) -> Iterable[np.ndarray]:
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
        yield (x[part] if mask is None else x[part][mask[part]]).reshape(-1, x.shape[-1])
