"""Fitting centroid_knn, which learns class means and takes no gradient."""

import dataclasses
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Dataset
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer.layers import NntrainerCentroids
from nnjax.nn.model import Model
from nnjax.nn.structure import single_layers
from nnjax.nn.walk import layer_values

_BATCH_SIZE = 256


def centroid_layers(model: Model) -> dict[int, str]:
    """Their names, by their place among `single_layers`."""
    layers = enumerate(single_layers(model.network))
    return {i: path[0] for i, (path, layer) in layers if isinstance(layer, NntrainerCentroids)}


def with_centroids(model: Model, dataset: Dataset) -> Model:
    """The model with every example added to the running mean of its class."""
    inputs, labels = dataset.examples.inputs, jax.tree.map(np.asarray, dataset.examples.labels)
    for place, name in centroid_layers(model).items():
        counts = np.array(model.state[name]["counts"], np.float64)
        sums = counts[:, None] * np.asarray(model.state[name]["means"])
        if isinstance(labels, tuple) or labels[0].size != len(counts):
            raise NnjaxError(
                f"[{name}]: it needs one label of {len(counts)} classes for each example. "
                "Make it the model's only output."
            )
        classes = labels.reshape(len(labels), -1).argmax(1)
        for start in range(0, len(classes), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            features = _input_at(place, model, tuple(x[rows] for x in inputs))
            np.add.at(sums, classes[rows], np.asarray(features))
        counts += np.bincount(classes, minlength=len(counts))
        learnt = {"means": sums / np.maximum(counts, 1)[:, None], "counts": counts}
        model = dataclasses.replace(model, state=model.state | {name: jax.device_put(learnt)})
    return model


@jax.jit(static_argnums=0)
def _input_at(place: int, model: Model, inputs: tuple[Any, ...]) -> jax.Array:
    return layer_values(model, inputs)[place][0][0]
