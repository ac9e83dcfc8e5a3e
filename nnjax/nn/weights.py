"""A model's weights by name, the record of which are pruned, and adding LoRA to them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import Weight, as_float32, format_of, is_encoded
from nnjax.formats.sparse import Sparse
from nnjax.nn.layer import Layer, Params, WeightRole, key_for
from nnjax.nn.layers.low_rank import LowRank
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import Quantized
from nnjax.nn.traversal import Place, leaf_layers, map_layers, unwrapped_layers
from nnjax.patterns import KeyPath, named_leaves, subtree, with_subtree

_NEGLIGIBLE = 1e-20


class NamedWeight(NamedTuple):
    """A weight, the `path` of its layer, and the fields of its `WeightRole`."""

    value: Weight
    path: KeyPath
    role: str
    output_axis: int | None

    @property
    def layer(self) -> str:
        return "/".join(self.path)


def named_weights(model: Model) -> dict[str, NamedWeight]:
    """Every weight by its full name, such as `head/bias`."""
    weights = {}
    for path, layer in leaf_layers(model.network):
        roles = layer.weight_roles()
        for name, value in named_leaves(subtree(model.params, path), is_encoded).items():
            default = WeightRole("bias" if name.split("/")[-1] == "bias" else "weight")
            full_name = "/".join(filter(None, (*path, name)))
            weights[full_name] = NamedWeight(value, path, *roles.get(name, default))
    return weights


def pruned_weights(model: Model) -> frozenset[str]:
    """The names in `model.pruned`, and those of weights that a format or layer marks as pruned."""
    weights = named_leaves(model.params, is_encoded)
    sparse = (name for name, weight in weights.items() if isinstance(weight, Sparse))
    on_integers = ("/".join((*path, "weight")) for path in _pruned_integer_layers(model))
    return frozenset(weights.keys() & {*model.pruned, *sparse, *on_integers})


def mark_pruned(model: Model, names: Iterable[str]) -> Model:
    """The model with exactly these weights listed as pruned."""
    return dataclasses.replace(model, pruned=tuple(sorted(set(names))))


def with_zeros(model: Model, names: Iterable[str]) -> set[str]:
    """The names, among these, of the weights that hold a zero."""
    weights = named_leaves(model.params, is_encoded)
    return {name for name in names if not np.asarray(as_float32(weights[name])).all()}


def with_only_pruned_zeros(model: Model) -> Params:
    """The params to start master weights from, which must be zero only where pruned.

    An integer layer knows which weights are `kept`. Those of them that rounded to zero get a value
    too small to matter, and so train on.
    """
    params = model.params
    for path in _pruned_integer_layers(model):
        if own := subtree(params, path):  # a layer that shares its weights has none
            values = as_float32(own["weight"])
            kept = jnp.unpackbits(subtree(model.state, path)["kept"], count=values.size)
            values = jnp.where(values == 0, kept.reshape(values.shape) * _NEGLIGIBLE, values)
            params = with_subtree(params, path, own | {"weight": values})
    return params


def _pruned_integer_layers(model: Model) -> list[KeyPath]:
    layers = unwrapped_layers(model.network).items()
    return [path for path, layer in layers if isinstance(layer, Quantized) and layer.pruned]


def with_lora(model: Model, ranks: Mapping[str, int], seed: int = 0) -> Model:
    """Wrap layers in `LowRank`, with new factors of the rank that is given for each one's name."""
    params, pruned = model.params, pruned_weights(model)

    def wrapped(place: Place, layer: Layer) -> Layer:
        nonlocal params
        name = "/".join(place.owner)
        if name not in ranks or not any(role.output_axis for role in layer.weight_roles().values()):
            return layer
        with located(name):
            if isinstance(layer, Quantized):
                raise NnjaxError(
                    "LoRA needs float activations. Quantise without calibration, or train a "
                    "range of its units."
                )
            if isinstance(layer, LowRank):
                if layer.rank == ranks[name]:
                    return layer
                raise NnjaxError(
                    f'it has LoRA already. Ask for "lora {layer.rank}", or merge that.'
                )
            layer = LowRank(layer, ranks[name])
        zeroed = (w for w in layer.adapted_names() if "/".join((*place.owner, w)) in pruned)
        layer = dataclasses.replace(layer, pruned=tuple(zeroed))
        key, own = key_for(jax.random.key(seed), name), subtree(model.params, place.owner)
        params = with_subtree(params, place.owner, layer.with_factors(key, own))
        return layer

    network = map_layers(model.network, wrapped)
    return dataclasses.replace(model, network=network, params=params)


def require_zeros_kept(pruned: Weight, converted: Weight) -> None:
    """Raise if a format, which may be a user's, turns a pruned weight's zeros into other values."""
    before, after = np.asarray(as_float32(pruned)), np.asarray(as_float32(converted))
    if ((before == 0) & (after != 0)).any():
        raise NnjaxError(
            f"it is pruned, and {format_of(converted)} turns its zeros into other values. Use a "
            "format that holds zero exactly."
        )
