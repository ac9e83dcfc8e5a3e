"""Merging LoRA's factors into the weights that they adapt."""

import dataclasses
from typing import Any

import jax

from nnjax import nn
from nnjax.formats.adapted import LowRanked
from nnjax.formats.encoded import is_encoded
from nnjax.formats.sparse import Sparse
from nnjax.nn.model import Model, require_model
from nnjax.nn.pruned import marked, pruned_weights
from nnjax.nn.structure import Place, placed, rewritten, subtree


def merge_lora(model: Model) -> Model:
    """The same function without LoRA.

    A pruned weight keeps its zeros, and its format if that is sparse. Any other merged weight is
    float32, whatever its base was.
    """
    require_model(model)
    params, pruned = model.params, set(pruned_weights(model))

    def unwrapped(place: Place, layer: nn.Layer) -> nn.Layer:
        nonlocal params
        if not isinstance(layer, nn.LowRank):
            return layer
        adapted = layer._adapted(subtree(model.params, place.home))
        params = placed(params, place.home, jax.tree.map(_merged, adapted, is_leaf=is_encoded))
        for name in set(layer._adapted_names()) - set(layer.pruned):
            pruned.discard("/".join((*place.home, name)))
        return layer.layer

    network = rewritten(model.network, unwrapped)
    if params is model.params:
        return model
    return marked(dataclasses.replace(model, network=network, params=params), pruned)


def _merged(weight: Any) -> Any:
    if not isinstance(weight, LowRanked):
        return weight
    stays_sparse = weight.is_pruned and isinstance(weight.base, Sparse)
    return weight.base.refilled(weight.decode()) if stays_sparse else weight.decode()
