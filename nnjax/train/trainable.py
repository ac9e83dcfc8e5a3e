"""The `trainable` setting: which weights train."""

import dataclasses
import re
from collections.abc import Collection, Mapping

from nnjax.errors import NnjaxError, listing, located, require_choice, unknown
from nnjax.formats.encoded import is_encoded
from nnjax.nn.layer import Params
from nnjax.nn.model import Model
from nnjax.nn.structure import rewritten
from nnjax.nn.walk import NamedWeight, named_weights
from nnjax.optim.trees import map_weights
from nnjax.patterns import assign, map_named

Trainable = str | Mapping[str, str]

_PARTS = ("all", "biases", "none")


def trained_names(trainable: Trainable, weights: Mapping[str, NamedWeight]) -> frozenset[str]:
    with located("trainable"):
        parts = _parts(trainable, weights)
        for part in parts.values():
            require_choice("part", part, _PARTS)
        names = frozenset(
            name
            for name, part in parts.items()
            if part == "all" or (part == "biases" and weights[name].role == "bias")
        )
        if not names:
            raise NnjaxError(
                f"{trainable!r} leaves nothing to train. The weights are: {listing(weights)}."
            )
        return names


def _parts(trainable: Trainable, weights: Mapping[str, NamedWeight]) -> dict[str, str]:
    if isinstance(trainable, Mapping):
        # A table lists what trains, unless all that it lists is frozen.
        rest = "all" if all(part == "none" for part in trainable.values()) else "none"
        listed: dict[str, str] = assign(trainable, weights)
        return dict.fromkeys(weights, rest) | listed
    if trainable in _PARTS:
        return dict.fromkeys(weights, trainable)
    last = re.fullmatch(r"last (\d+)", str(trainable))
    if not last:
        raise unknown("setting", trainable, ["all", "biases", "last 2", '{ PATTERN = "all" }'])
    layers, count = list(dict.fromkeys(weight.layer for weight in weights.values())), int(last[1])
    if count > len(layers):
        raise NnjaxError(
            f"{trainable!r} asks for more layers than the {len(layers)} that have weights: "
            f"{listing(layers)}. Ask for at most {len(layers)}."
        )
    chosen = layers[len(layers) - count :]
    return {name: "all" for name, weight in weights.items() if weight.layer in chosen}


def with_frozen_layers(model: Model, trains: Collection[str]) -> Model:
    """A layer none of whose weights train may also hold its state still."""
    learning = {weight.layer for name, weight in named_weights(model).items() if name in trains}
    network = rewritten(
        model.network,
        lambda place, layer: layer if "/".join(place.home) in learning else layer._frozen(),
    )
    return dataclasses.replace(model, network=network)


def only(names: Collection[str], params: Params) -> Params:
    """The params with None for every other weight, so that it gets no gradient and no slot."""
    return map_named(lambda name, w: w if name in names else None, params, is_leaf=is_encoded)


def merged(params: Params, trained: Params) -> Params:
    return map_weights(lambda frozen, new: frozen if new is None else new, params, trained)
