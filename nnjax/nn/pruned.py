"""Which weights of a model are pruned. Their zeros stay zero, whatever format holds them."""

import dataclasses
from collections.abc import Iterable

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import Weight, format_of, is_encoded, widened
from nnjax.formats.sparse import Sparse
from nnjax.nn.model import Model
from nnjax.nn.quantized import Quantized
from nnjax.nn.structure import single_layers, undistributed
from nnjax.patterns import named_leaves


def pruned_weights(model: Model) -> frozenset[str]:
    """The names in `model.pruned`, and those of weights that a format or layer marks as pruned."""
    weights = named_leaves(model.params, is_encoded)
    sparse = (name for name, weight in weights.items() if isinstance(weight, Sparse))
    on_integers = (
        "/".join((*path, "weight"))
        for path, outer in single_layers(model.network)
        if isinstance(layer := undistributed(outer), Quantized) and layer.pruned
    )
    return frozenset(weights.keys() & {*model.pruned, *sparse, *on_integers})


def marked(model: Model, names: Iterable[str]) -> Model:
    """The model with exactly these weights listed as pruned."""
    return dataclasses.replace(model, pruned=tuple(sorted(set(names))))


def with_zeros(model: Model, names: Iterable[str]) -> set[str]:
    """Those of the named weights that hold a zero."""
    weights = named_leaves(model.params, is_encoded)
    return {name for name in names if not widened(weights[name]).all()}


def require_zeros_kept(pruned: Weight, converted: Weight) -> None:
    """Every built-in format holds zero exactly, but a user's may not."""
    if ((widened(pruned) == 0) & (widened(converted) != 0)).any():
        raise NnjaxError(
            f"it is pruned, and {format_of(converted)} turns its zeros into other values. Use a "
            "format that holds zero exactly."
        )
