"""The `trainable` setting: which part of each weight trains."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax

from nnjax import nn
from nnjax.errors import NnjaxError, listing, located, unknown
from nnjax.nn.layer import key_for
from nnjax.nn.model import Model
from nnjax.nn.pruned import pruned_weights
from nnjax.nn.structure import Place, placed, rewritten, single_layers, subtree, undistributed
from nnjax.nn.walk import NamedWeight, named_weights
from nnjax.patterns import assign, matching
from nnjax.train.parts import Parts, UnitRange

Trainable = str | Mapping[str, str]

_KINDS = ("all", "biases", "none", "first half", "second half", "units 0:8", "lora 4")


class _Kind(NamedTuple):
    """`name` is the first word of one of `_KINDS`."""

    name: str
    numbers: tuple[int, ...] = ()

    @classmethod
    def of(cls, text: object) -> "_Kind":
        form = r"(all|biases|none)|(first|second) half|(units) (\d{1,9}):(\d{1,9})|(lora) (\d{1,9})"
        if not (match := re.fullmatch(form, " ".join(str(text).lower().split()))):
            raise unknown("part", text, _KINDS)
        name, *numbers = filter(None, match.groups())
        return cls(name, tuple(map(int, numbers)))


def with_defaults(trainable: Trainable | None, model: Model) -> Trainable:
    """Where the setting is absent or only freezes, what the model itself freezes stays frozen."""
    if isinstance(trainable, Mapping) and _only_freezes(trainable):
        return {**dict.fromkeys(_frozen_by_default(model), "none"), **trainable}
    if trainable is None:
        return dict.fromkeys(_frozen_by_default(model), "none") or "all"
    return trainable


def _frozen_by_default(model: Model) -> list[str]:
    """The weights that the model's own description freezes, as an .ini can."""
    names = {
        "/".join((*path[:-1], name))
        for path, layer in single_layers(model.network)
        for name in undistributed(layer)._frozen_siblings()
    }
    return [name for name in named_weights(model) if name in names]


def _only_freezes(table: Mapping[str, str]) -> bool:
    return all(part == "none" for part in table.values())


def select(trainable: Trainable | None, model: Model, seed: int = 0) -> tuple[Model, Parts]:
    """What trains, and the model with any LoRA that this asks for."""
    with located("trainable"):
        weights, trainable = named_weights(model), with_defaults(trainable, model)
        kinds = {name: _Kind.of(text) for name, text in texts(trainable, weights).items()}
        ranks = _ranks(kinds, weights)
        _require_matrices(trainable, weights)
        model, listed = _with_lora(model, ranks, seed), assign(trainable, weights)
        names, ranges = set(), {}
        for name, weight in named_weights(model).items():
            kind, adapted = kinds.get(name, _Kind("none")), _adapted_by(name, weight.layer)
            # Factors that no pattern names follow their matrix, whether they are new or not.
            if name not in listed and adapted in kinds and kinds[adapted].name == "lora":
                kind = kinds[adapted]
            if kind.name in ("first", "second", "units") and weight.output_axis is not None:
                with located(name):
                    ranges[name] = _range(kind, weight)
            trains = {"all": True, "none": False, "lora": adapted is not None}
            if name in ranges or trains.get(kind.name, weight.role == "bias"):
                names.add(name)
        if not names:
            raise NnjaxError(
                f"{trainable!r} leaves nothing to train. The weights are: {listing(weights)}."
            )
    return model, Parts(frozenset(names), tuple(sorted(ranges.items())))


def texts(trainable: Trainable, weights: Mapping[str, NamedWeight]) -> dict[str, str]:
    """The kind of part for each weight, in words."""
    if isinstance(trainable, Mapping):
        # A table lists what trains, unless all that it lists is frozen.
        rest = "all" if _only_freezes(trainable) else "none"
        listed: dict[str, str] = assign(trainable, weights)
        return dict.fromkeys(weights, rest) | listed
    if trainable == "auto":
        raise NnjaxError('"auto" chooses for a budget. Give one to fit or plan, such as "2MiB".')
    last = re.fullmatch(r"last (\d+)", str(trainable))
    if not last:
        try:
            _Kind.of(trainable)
        except NnjaxError:
            raise unknown(
                "setting", trainable, [*_KINDS, "last 2", "auto", '{ PATTERN = "all" }']
            ) from None
        return dict.fromkeys(weights, trainable)
    layers, count = list(dict.fromkeys(weight.layer for weight in weights.values())), int(last[1])
    if count > len(layers):
        raise NnjaxError(
            f"{trainable!r} asks for more layers than the {len(layers)} that have weights: "
            f"{listing(layers)}. Ask for at most {len(layers)}."
        )
    chosen = layers[len(layers) - count :]
    return {name: "all" if weight.layer in chosen else "none" for name, weight in weights.items()}


def _range(kind: _Kind, weight: NamedWeight) -> UnitRange:
    """As in onert-micro, the last of an odd number of units is in neither half."""
    axis = (weight.output_axis or 0) % len(weight.value.shape)
    units = weight.value.shape[axis]
    half = units // 2
    start, stop = kind.numbers or ((0, half) if kind.name == "first" else (half, 2 * half))
    if not kind.numbers and not half:
        raise NnjaxError('it has one unit, and so no halves. Give it "all", "biases" or "none".')
    if not start < stop <= units:
        raise NnjaxError(f'it has {units} units. Give a range within "units 0:{units}".')
    return UnitRange(start, stop, axis)


def _ranks(kinds: Mapping[str, _Kind], weights: Mapping[str, NamedWeight]) -> dict[str, int]:
    """That of each layer that gets LoRA."""
    ranks: dict[str, int] = {}
    for name, kind in kinds.items():
        if kind.name == "lora":
            (rank,) = kind.numbers
            if (other := ranks.setdefault(weights[name].layer, rank)) != rank:
                raise NnjaxError(
                    f"{name} gets LoRA of rank {rank}, and another weight of its layer or Flax "
                    f"module rank {other}. Give them one rank."
                )
    return ranks


def _adapted_by(name: str, layer: str) -> str | None:
    """The matrix or kernel of which `name` is a LoRA factor, if it is one."""
    factor = re.fullmatch(r"(/?)lora/(.+)/(?:down|up)", name.removeprefix(layer))
    return layer + factor[1] + factor[2] if factor else None


def _require_matrices(trainable: Trainable, weights: Mapping[str, NamedWeight]) -> None:
    """A layer that a pattern singles out for LoRA must not stay frozen without a word."""
    for pattern, text in trainable.items() if isinstance(trainable, Mapping) else ():
        own = {name: weights[name] for name in matching(pattern, weights)}
        adapts = any(w.output_axis or _adapted_by(name, w.layer) for name, w in own.items())
        if _Kind.of(text).name == "lora" and not adapts:
            raise NnjaxError(
                f"the pattern {pattern!r} selects {listing(own)}, but LoRA adapts only the "
                'matrices and kernels of products. Give it "all", "biases" or a range of units.'
            )


def _with_lora(model: Model, ranks: Mapping[str, int], seed: int) -> Model:
    params, pruned = model.params, pruned_weights(model)

    def wrapped(place: Place, layer: nn.Layer) -> nn.Layer:
        nonlocal params
        name = "/".join(place.home)
        if name not in ranks or not any(role.output_axis for role in layer.weight_roles().values()):
            return layer
        with located(name):
            if isinstance(layer, nn.Quantized):
                raise NnjaxError(
                    "LoRA needs float activations. Quantise without calibration, or train a "
                    "range of its units."
                )
            if isinstance(layer, nn.LowRank):
                if layer.rank == ranks[name]:
                    return layer
                raise NnjaxError(
                    f'it has LoRA already. Ask for "lora {layer.rank}", or merge that.'
                )
            layer = nn.LowRank(layer, ranks[name])
        with_zeros = (w for w in layer._adapted_names() if "/".join((*place.home, w)) in pruned)
        layer = dataclasses.replace(layer, pruned=tuple(with_zeros))
        own = layer._with_factors(
            key_for(jax.random.key(seed), name), subtree(model.params, place.home)
        )
        params = placed(params, place.home, own)
        return layer

    network = rewritten(model.network, wrapped)
    return dataclasses.replace(model, network=network, params=params)


def with_frozen_layers(model: Model, trains: Collection[str]) -> Model:
    """A layer none of whose weights train may also hold its state still.

    So does a batch norm before an integer layer, whose range was calibrated on its statistics.
    """
    layers = [(path, undistributed(layer)) for path, layer in single_layers(model.network)]
    ends = [i for i, (_, layer) in enumerate(layers) if isinstance(layer, nn.Quantized)]
    calibrated = {
        path for path, layer in layers[: max(ends, default=0)] if isinstance(layer, nn.BatchNorm)
    }
    learning = collections.defaultdict(list)
    for name, weight in named_weights(model).items():
        if name in trains:
            learning[weight.layer].append(name.removeprefix(f"{weight.layer}/"))

    def in_training(place: Place, layer: nn.Layer) -> nn.Layer:
        own = learning["/".join(place.home)]
        return layer._training(own) if own and place.home not in calibrated else layer._frozen()

    return dataclasses.replace(model, network=rewritten(model.network, in_training))
