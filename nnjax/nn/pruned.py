"""Which weights of a model are pruned. Their zeros stay zero, whatever format holds them."""

import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import Weight, format_of, is_encoded, widened
from nnjax.formats.sparse import Sparse
from nnjax.nn.layer import Params
from nnjax.nn.model import Model
from nnjax.nn.quantized import Quantized
from nnjax.nn.structure import Path, placed, single_layers, subtree, undistributed
from nnjax.patterns import named_leaves

_NEGLIGIBLE = 1e-20


def pruned_weights(model: Model) -> frozenset[str]:
    """The names in `model.pruned`, and those of weights that a format or layer marks as pruned."""
    weights = named_leaves(model.params, is_encoded)
    sparse = (name for name, weight in weights.items() if isinstance(weight, Sparse))
    on_integers = ("/".join((*path, "weight")) for path in _pruned_integer_layers(model))
    return frozenset(weights.keys() & {*model.pruned, *sparse, *on_integers})


def marked(model: Model, names: Iterable[str]) -> Model:
    """The model with exactly these weights listed as pruned."""
    return dataclasses.replace(model, pruned=tuple(sorted(set(names))))


def with_zeros(model: Model, names: Iterable[str]) -> set[str]:
    """Those of the named weights that hold a zero."""
    weights = named_leaves(model.params, is_encoded)
    return {name for name in names if not widened(weights[name]).all()}


def with_only_pruned_zeros(model: Model) -> Params:
    """The params as master weights start from them, which must be zero only where pruned.

    An integer layer knows which weights are `kept`. Those of them that rounded to zero get a value
    too small to matter, and so train on.
    """
    params = model.params
    for path in _pruned_integer_layers(model):
        if own := subtree(params, path):  # a layer that shares its weights has none
            values = widened(own["weight"])
            kept = jnp.unpackbits(subtree(model.state, path)["kept"], count=values.size)
            values = jnp.where(values == 0, kept.reshape(values.shape) * _NEGLIGIBLE, values)
            params = placed(params, path, own | {"weight": values})
    return params


def _pruned_integer_layers(model: Model) -> list[Path]:
    layers = ((path, undistributed(layer)) for path, layer in single_layers(model.network))
    return [path for path, layer in layers if isinstance(layer, Quantized) and layer.pruned]


def require_zeros_kept(pruned: Weight, converted: Weight) -> None:
    """Every built-in format holds zero exactly, but a user's may not."""
    if ((widened(pruned) == 0) & (widened(converted) != 0)).any():
        raise NnjaxError(
            f"it is pruned, and {format_of(converted)} turns its zeros into other values. Use a "
            "format that holds zero exactly."
        )
