"""Merging LoRA's factors into the weights that they adapt."""

import dataclasses
from typing import Any

import jax

from nnjax import nn
from nnjax.formats.adapted import LowRanked
from nnjax.formats.encoded import is_encoded
from nnjax.nn.model import Model, require_model
from nnjax.nn.structure import Place, placed, rewritten, subtree


def merge_lora(model: Model) -> Model:
    """The same function without LoRA. A merged weight is float32, whatever its base was."""
    require_model(model)
    params = model.params

    def merged(weight: Any) -> Any:
        return weight.decode() if isinstance(weight, LowRanked) else weight

    def unwrapped(place: Place, layer: nn.Layer) -> nn.Layer:
        nonlocal params
        if not isinstance(layer, nn.LowRank):
            return layer
        adapted = layer._adapted(subtree(model.params, place.home))
        params = placed(params, place.home, jax.tree.map(merged, adapted, is_leaf=is_encoded))
        return layer.layer

    network = rewritten(model.network, unwrapped)
    return (
        model
        if params is model.params
        else dataclasses.replace(model, network=network, params=params)
    )
