"""A model's layers, shapes, formats and bytes, as JSON values."""

import math
from typing import Any

import jax

from nnjax.formats.encoded import bytes_of, format_of
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model
from nnjax.nn.structure import single_layers, subtree
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.nn.walk import layer_values, named_weights


def summarize(model: Model) -> dict[str, Any]:
    """Shapes have None for the batch axis. `bytes` counts weights and state."""
    values = jax.eval_shape(lambda model: layer_values(model, model.example.zeros()), model)
    weights = named_weights(model)
    layers: list[dict[str, Any]] = []
    for (path, layer), (_, output) in zip(single_layers(model.network), values, strict=True):
        own = {
            name: weight.value for name, weight in weights.items() if weight.layer == "/".join(path)
        }
        layers.append(
            {
                "name": "/".join(path) or layer.type_name,
                "type": _type_of(layer),
                "outputs": _shapes(output),
                "weights": [
                    {
                        "name": name,
                        "shape": list(w.shape),
                        "format": format_of(w),
                        "bytes": bytes_of(w),
                    }
                    for name, w in sorted(own.items(), key=lambda item: -len(item[1].shape))
                ],
                "parameters": sum(math.prod(w.shape) for w in own.values()),
                "bytes": sum(
                    map(bytes_of, [*own.values(), *jax.tree.leaves(subtree(model.state, path))])
                ),
            }
        )
    return {
        "inputs": _shapes(model.example.arrays),
        "precision": model.precision,
        "loss": model.task.loss,
        "classes": list(model.task.classes),
        "layers": layers,
        "parameters": sum(layer["parameters"] for layer in layers),
        "bytes": sum(layer["bytes"] for layer in layers),
    }


def _type_of(layer: Layer) -> str:
    if isinstance(layer, TimeDistributed):
        return f"{layer.type_name}({_type_of(layer.layer)})"
    return layer._default_name()


def _shapes(arrays: Any) -> list[list[int | None]]:
    return [[None, *array.shape[1:]] for array in jax.tree.leaves(arrays)]
