"""Detecting anomalies by how badly an autoencoder reconstructs an example.

The score is the mean of `((output - input) / scale) ** 2` over an example's values. The scale is
that of the model's `Standardize` layer, so that features count alike whatever their units.

No network could give back the samples of a sound. An autoencoder that starts with `LogMel` gives
back the features instead. They exist only inside the model, so its output is already their error.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from nnjax import nn
from nnjax.data.dataset import Dataset
from nnjax.data.float_limits import standardized_inputs
from nnjax.data.mapped import Mapped, counting_from, take
from nnjax.data.predict import inference_batch_size, predict
from nnjax.errors import NnjaxError, any_batch
from nnjax.nn.layer import traits
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import with_float_outputs
from nnjax.nn.task import REFIT_THRESHOLD, without_threshold
from nnjax.nn.traversal import leaf_layers, unwrapped_layers
from nnjax.ops.masks import outside_padding
from nnjax.patterns import subtree

DEFAULT_QUANTILE = 0.99
# Quantisation's effect on the threshold is averaged over this fraction of the examples.
_NEAR_THRESHOLD = 0.02


def gives_its_error(model: Model) -> bool:
    """Whether an autoencoder's output is its error, as for sound, and not its input again."""
    return any(traits(layer).takes_sound for layer in unwrapped_layers(model.network).values())


def with_error_as_output(network: nn.Layer) -> nn.Layer:
    """For an autoencoder with `LogMel`, subtract the features from the layers' output."""
    layers = network.layers if isinstance(network, nn.Sequential) else [network]
    ends = [
        i + 1
        for i, layer in enumerate(layers)
        if all(isinstance(own, nn.LogMel | nn.Standardize) for _, own in leaf_layers(layer))
    ]
    if not any(isinstance(layer, nn.LogMel) for _, layer in leaf_layers(network)):
        return network
    if not ends or ends[-1] == len(layers):
        raise NnjaxError(
            "an autoencoder of sound must be a plain list of layers: log_mel, and then those that "
            "give back its features."
        )
    return nn.Graph(
        nn.Node(nn.Sequential(*layers[: ends[-1]]), name="features"),
        nn.Node(nn.Sequential(*layers[ends[-1] :]), name="autoencoder"),
        nn.Node(nn.Subtract(), ("autoencoder", "features"), name="error"),
    )


def reconstruction_labels(
    model: Model, inputs: tuple[Any, ...], mask: Any, outputs: tuple[int, ...]
) -> Any:
    """An autoencoder's labels: its input in float32, in the shape of its output; or no error."""
    x, *others = inputs
    if others:
        raise NnjaxError(f"an autoencoder takes one input, but there are {len(inputs)}. Name one.")
    if (is_error := gives_its_error(model)) and mask is not None:
        raise NnjaxError(
            "an autoencoder of sound needs examples of one length. Set window under [data] to cut "
            "the clips up, or shape to pad them."
        )
    if not is_error and (size := math.prod(x.shape[1:])) != math.prod(outputs[1:]):
        raise NnjaxError(
            f"an autoencoder gives back its input, of shape {any_batch(x.shape)}, but the model's "
            f"output has shape {any_batch(outputs)}. End it with that shape, or with {size} units."
        )

    def convert(rows: np.ndarray) -> np.ndarray:
        if is_error:
            return np.zeros((len(rows), *outputs[1:]), np.float32)
        return rows.astype(np.float32, copy=False).reshape(len(rows), *outputs[1:])

    return x.converted(convert) if isinstance(x, Mapped) else convert(x)


def anomaly_scores(
    model: Model, inputs: Any, mask: Any, target: str | None = None, batch_size: int | None = None
) -> np.ndarray:
    """Each example's score. Padded steps do not count."""
    model = dataclasses.replace(model, network=with_float_outputs(model.network))
    scales = np.array(model.task.anomaly_scales or _input_scales(model))
    (x,), size = jax.tree.leaves(inputs), inference_batch_size(model, batch_size)
    scores, is_error = np.empty(len(x), np.float32), gives_its_error(model)
    for start in range(0, len(x), size):
        given, own = take((x, mask), slice(start, start + size))
        with counting_from(start):
            found = predict(model, given, batch_size=size, mask=own, target=target)
        output = jax.tree.leaves(found)[0].astype(float)
        errors = output if is_error else (output.reshape(given.shape) - given) / scales
        real = outside_padding(np.ones(errors.shape, bool), own).reshape(len(given), -1)
        sums = np.square(errors).reshape(real.shape).sum(1, where=real)
        scores[start : start + size] = (sums / np.maximum(real.sum(1), 1)).clip(max=3e38)
    return scores


def are_anomalies(model: Model, scores: np.ndarray) -> np.ndarray:
    if (threshold := model.task.anomaly_threshold) is None:
        raise NnjaxError(
            "the autoencoder has no threshold. If its training has not finished, resume it. If its "
            f"weights have changed since, it needs a new one. {REFIT_THRESHOLD}"
        )
    return scores > np.float32(threshold)


def with_fitted_threshold(
    model: Model, datasets: Iterable[Dataset], batch_size: int | None = None
) -> Model:
    """Set an autoencoder's threshold to its quantile of the scores of this data."""
    model = awaiting_threshold(model)
    examples = (dataset.without_weightless().examples for dataset in datasets)
    scores = [anomaly_scores(model, own.inputs, own.mask, None, batch_size) for own in examples]
    quantile = model.task.anomaly_quantile or DEFAULT_QUANTILE
    return _with_threshold(model, np.quantile(np.concatenate(scores), quantile, method="higher"))


def with_moved_threshold(model: Model, original: Model, inputs: Any, mask: Any) -> Model:
    """Move a compressed autoencoder's threshold, so that it flags as many of these examples."""
    if (threshold := original.task.anomaly_threshold) is None:
        return model
    before, after = (np.sort(anomaly_scores(own, inputs, mask)) for own in (original, model))
    rank, reach = int(before.searchsorted(threshold)), math.ceil(_NEAR_THRESHOLD * len(before) / 2)
    shift = float(np.median((after - before)[max(rank - reach, 0) : rank + reach]))
    return _with_threshold(model, max(threshold + shift, threshold / 2))


def awaiting_threshold(model: Model) -> Model:
    """The model without its threshold, for a caller that will change it and then fit another."""
    return dataclasses.replace(model, task=without_threshold(model.task))


def _with_threshold(model: Model, threshold: Any) -> Model:
    task = dataclasses.replace(
        model.task,
        anomaly_threshold=_shortest(max(threshold, np.finfo(np.float32).tiny)),
        anomaly_scales=model.task.anomaly_scales or _input_scales(model),
    )
    return dataclasses.replace(model, task=task)


def _input_scales(model: Model) -> tuple[float, ...]:
    if gives_its_error(model):
        return ()
    for path, position in standardized_inputs(model).items():
        if position == 0:
            return tuple(map(_shortest, np.asarray(subtree(model.state, path)["scale"])))
    return (1.0,)


def _shortest(value: Any) -> float:
    """The shortest digits that give the float32, for the files that hold it as text."""
    return float(str(np.float32(value)))
