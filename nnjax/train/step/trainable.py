"""The `trainable` option: which part of each weight trains, and splitting the params by it.

What does not train is absent from the tree that is differentiated and optimised, so it costs no
matrix multiplication, gradient, master weight or optimiser state.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jax import lax

from nnjax import nn
from nnjax.errors import NnjaxError, listing, located, unknown
from nnjax.formats.adapted import Sliced, Units
from nnjax.formats.encoded import decoded, is_encoded
from nnjax.formats.prepared import Prepared
from nnjax.nn.layer import Context, OutputAndState, Params, State, Wrapper, for_training, traits
from nnjax.nn.model import Model
from nnjax.nn.traits import Traits
from nnjax.nn.traversal import Place, leaf_layers, map_layers, unwrap_time
from nnjax.nn.weights import NamedWeight, named_weights, with_lora
from nnjax.patterns import assign, float_names, map_named, matching
from nnjax.train.options import Trainable

_KINDS = ("all", "biases", "none", "first half", "second half", "units 0:8", "lora 4")


class UnitRange(NamedTuple):
    """The output units `start:stop` of a weight, along its `axis`."""

    start: int
    stop: int
    axis: int


@dataclasses.dataclass(frozen=True)
class TrainableParts:
    """The names of the weights that train, and the units of those that train only some."""

    names: frozenset[str]
    ranges: tuple[tuple[str, UnitRange], ...] = ()

    def of(self, params: Params) -> Params:
        """The params with None for a frozen weight, and only the units that train."""
        ranges = dict(self.ranges)

        def part(name: str, weight: Any) -> Any:
            if name not in ranges:
                return weight if name in self.names else None
            start, stop, axis = ranges[name]
            is_one_matrix = isinstance(weight, Prepared) and weight.shape == weight.form.dims
            if is_one_matrix and weight.output_axis == axis:
                return Units(weight, start, stop)
            return lax.slice_in_dim(decoded(weight), start, stop, axis=axis)

        return map_named(part, params, is_leaf=is_encoded)

    def insert(self, params: Params, parts: Params) -> Params:
        """Insert `parts` into params that already hold their values, for differentiation."""
        ranges = dict(self.ranges)

        def joined(name: str, whole: Any, part: Any) -> Any:
            if name not in ranges:
                return whole if part is None else part
            return Sliced(whole, decoded(part), ranges[name].start, ranges[name].axis)

        return map_named(joined, params, parts, is_leaf=is_encoded)

    def write_back(self, params: Params, parts: Params) -> Params:
        """Store new values of the parts in the params."""
        ranges = dict(self.ranges)

        def replaced(name: str, whole: Any, part: Any) -> Any:
            if name not in ranges:
                return whole if part is None else part
            if isinstance(part, Units):
                return part.whole
            start, _, axis = ranges[name]
            values = decoded(whole)
            values = lax.dynamic_update_slice_in_dim(values, part.astype(values.dtype), start, axis)
            return whole.refilled(values) if is_encoded(whole) else values

        return map_named(replaced, params, parts, is_leaf=is_encoded)


class _PartSpec(NamedTuple):
    """A parsed entry of `trainable`: "units 0:8" has the name "units" and the numbers (0, 8)."""

    name: str
    numbers: tuple[int, ...] = ()

    @classmethod
    def of(cls, text: object, what: str = "part", others: Collection[str] = ()) -> "_PartSpec":
        """Parse an entry. An error calls it `what`, and also suggests the `others`."""
        form = r"(all|biases|none)|(first|second) half|(units) (\d{1,9}):(\d{1,9})|(lora) (\d{1,9})"
        if not (match := re.fullmatch(form, " ".join(str(text).lower().split()))):
            raise unknown(what, text, [*_KINDS, *others])
        name, *numbers = filter(None, match.groups())
        return cls(name, tuple(map(int, numbers)))


def with_defaults(trainable: Trainable | None, model: Model) -> Trainable:
    """Add the weights that the model itself freezes, if the option is absent or only freezes."""
    if isinstance(trainable, Mapping) and _only_freezes(trainable):
        return {**dict.fromkeys(_frozen_by_default(model), "none"), **trainable}
    if trainable is None:
        return dict.fromkeys(_frozen_by_default(model), "none") or "all"
    return trainable


def select_trainable(
    trainable: Trainable | None, model: Model, seed: int = 0
) -> tuple[Model, TrainableParts]:
    """Add any LoRA that the option asks for, and give the model and the parts that train."""
    with located("trainable"):
        weights, trainable = named_weights(model), with_defaults(trainable, model)
        texts = parts_by_weight(trainable, weights)
        kinds = {name: _PartSpec.of(text) for name, text in texts.items()}
        ranks = _ranks(kinds, weights)
        _require_matrices(trainable, weights)
        model, listed = with_lora(model, ranks, seed), assign(trainable, weights)
        names, ranges = set(), {}
        for name, weight in named_weights(model).items():
            kind, adapted = kinds.get(name, _PartSpec("none")), _adapted_by(name, weight.layer)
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
    return model, TrainableParts(frozenset(names), tuple(sorted(ranges.items())))


def parts_by_weight(trainable: Trainable, weights: Mapping[str, NamedWeight]) -> dict[str, str]:
    """Resolve the option to a part, such as "all" or "lora 4", for each weight's name."""
    if isinstance(trainable, Mapping):
        # A table lists what trains, unless all that it lists is frozen.
        rest = "all" if _only_freezes(trainable) else "none"
        listed: dict[str, str] = assign(trainable, weights)
        return dict.fromkeys(weights, rest) | listed
    if trainable == "auto":
        raise NnjaxError('"auto" chooses for a budget. Give one to fit or plan, such as "2MiB".')
    last = re.fullmatch(r"last (\d+)", str(trainable))
    if not last:
        _PartSpec.of(trainable, "setting", ["last 2", "auto", '{ PATTERN = "all" }'])
        return dict.fromkeys(weights, trainable)
    owners = _layers_in_floats(weights)
    layers, count = list(dict.fromkeys(owners.values())), int(last[1])
    if count > len(layers):
        raise NnjaxError(
            f"{trainable!r} asks for more layers than the {len(layers)} that have weights: "
            f"{listing(layers)}. Ask for at most {len(layers)}."
        )
    chosen = layers[len(layers) - count :]
    return {name: "all" if layer in chosen else "none" for name, layer in owners.items()}


@dataclasses.dataclass(frozen=True)
class _OnTarget(Wrapper):
    """A layer without weights that computes in training as a runtime does."""

    target: str | None

    def init(self, key: Any, x: Any) -> tuple[Params, State]:
        return self.layer.init(key, x)

    def apply(self, params: Params, state: State, x: Any, *, ctx: Context) -> OutputAndState:
        return self.layer.apply(params, state, x, ctx=dataclasses.replace(ctx, target=self.target))

    def _traits(self) -> Traits:
        return traits(self.layer)


def with_frozen_layers(model: Model, trains: Collection[str]) -> Model:
    """Put each layer none of whose weights train in its frozen form, which keeps its state.

    A batch norm before a quantised layer is frozen too, as the ranges were calibrated with its
    statistics. Frozen quantised layers with fixed ranges get the very inputs that they do on their
    target, where a difference in the last bit could move a value by a whole step.
    """
    layers = [(path, unwrap_time(layer)) for path, layer in leaf_layers(model.network)]
    ends = [i for i, (_, layer) in enumerate(layers) if isinstance(layer, nn.Quantized)]
    calibrated = {
        path for path, layer in layers[: max(ends, default=0)] if isinstance(layer, nn.BatchNorm)
    }
    learning = collections.defaultdict(list)
    for name, weight in named_weights(model).items():
        if name in trains:
            learning[weight.layer].append(name.removeprefix(f"{weight.layer}/"))

    front = dict(itertools.takewhile(lambda own: "/".join(own[0]) not in learning, layers))
    targets = {
        layer.target
        for layer in front.values()
        if isinstance(layer, nn.Quantized) and layer.ranges == "fixed"
    }

    def in_training(place: Place, layer: nn.Layer) -> nn.Layer:
        own = learning["/".join(place.owner)]
        inner = layer.layer if isinstance(layer, nn.Quantized) else layer
        if place.path in front and type(inner) in (nn.LogMel, nn.Standardize) and len(targets) == 1:
            return _OnTarget(layer, *targets)
        return for_training(layer, () if place.owner in calibrated else own)

    return dataclasses.replace(model, network=map_layers(model.network, in_training))


def _frozen_by_default(model: Model) -> list[str]:
    """The weights that the model's own description freezes, as an .ini can."""
    names = {
        "/".join((*path[:-1], name))
        for path, layer in leaf_layers(model.network)
        for name in traits(layer).frozen_siblings
    }
    return [name for name in named_weights(model) if name in names]


def _layers_in_floats(weights: Mapping[str, NamedWeight]) -> dict[str, str]:
    """The layer of each weight, with all that a recurrent layer has expanded into as one."""
    return {
        name: weights[name].layer if before == name else re.sub(r"/?(reverse/)?[^/]+$", "", before)
        for name, before in float_names(weights).items()
    }


def _only_freezes(table: Mapping[str, str]) -> bool:
    return all(part == "none" for part in table.values())


def _range(kind: _PartSpec, weight: NamedWeight) -> UnitRange:
    """Resolve a range of units. As in onert-micro, an odd last unit is in neither half."""
    axis = (weight.output_axis or 0) % len(weight.value.shape)
    units = weight.value.shape[axis]
    half = units // 2
    start, stop = kind.numbers or ((0, half) if kind.name == "first" else (half, 2 * half))
    if not kind.numbers and not half:
        raise NnjaxError('it has one unit, and so no halves. Give it "all", "biases" or "none".')
    if not start < stop <= units:
        raise NnjaxError(f'it has {units} units. Give a range within "units 0:{units}".')
    return UnitRange(start, stop, axis)


def _ranks(kinds: Mapping[str, _PartSpec], weights: Mapping[str, NamedWeight]) -> dict[str, int]:
    """The rank of each layer that gets LoRA."""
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
    """Raise if a pattern asks for LoRA on weights that have no matrix to adapt."""
    for pattern, text in trainable.items() if isinstance(trainable, Mapping) else ():
        own = {name: weights[name] for name in matching(pattern, weights)}
        adapts = any(w.output_axis or _adapted_by(name, w.layer) for name, w in own.items())
        if _PartSpec.of(text).name == "lora" and not adapts:
            raise NnjaxError(
                f"the pattern {pattern!r} selects {listing(own)}, but LoRA adapts only the "
                'matrices of dense layers and the kernels of convolutions. Give it "all", '
                '"biases" or a range of units.'
            )
