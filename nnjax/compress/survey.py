"""A model's single layers, with the shapes that they see and the layers that they feed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from nnjax.nn.layer import Layer, Params, State
from nnjax.nn.model import Model
from nnjax.nn.structure import (
    Path,
    Place,
    placed,
    require_plain_containers,
    rewritten,
    subtree,
    trace,
    undistributed,
)
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.nn.walk import layer_values


class Site(NamedTuple):
    """One layer, out of any TimeDistributed.

    Attributes:
        sources: The layer that gives each input, or None for an input of the model.
        users: The layer of each use of its output, or None for an output of the model.
        shapes: Those of its inputs as it sees them, without the time axes of `distribution`.
    """

    place: Place
    layer: Layer
    sources: tuple[Path | None, ...]
    users: tuple[Path | None, ...]
    shapes: tuple[tuple[int, ...], ...]
    distribution: tuple[int, ...]
    is_shared: bool

    @property
    def name(self) -> str:
        return "/".join(self.place.path) or self.layer._default_name()


@dataclasses.dataclass(frozen=True)
class _From:
    path: Path


def survey(model: Model) -> dict[Path, Site]:
    """In running order."""
    require_plain_containers(model.network)
    visits: list[tuple[Place, Layer, tuple[Path | None, ...]]] = []

    def origins(values: Any) -> tuple[Path | None, ...]:
        leaves = jax.tree.leaves(values)
        return tuple(leaf.path if isinstance(leaf, _From) else None for leaf in leaves)

    def visit(place: Place, layer: Layer, inputs: Any, _: Any) -> Any:
        visits.append((place, layer, origins(inputs)))
        return jax.tree.map(lambda _: _From(place.path), values[len(visits) - 1][1])

    values = jax.eval_shape(lambda model: layer_values(model, model.example.zeros()), model)
    outputs = origins(trace(model.network, model.example.symbols(), visit))
    users: dict[Path | None, list[Path | None]] = {}
    for user, sources in [*((place.path, own) for place, _, own in visits), (None, outputs)]:
        for source in sources:
            users.setdefault(source, []).append(user)
    homes = [place.home for place, *_ in visits]
    return {
        place.path: Site(
            place,
            undistributed(layer),
            sources,
            tuple(users.get(place.path, ())),
            tuple(_within(layer, x.shape) for x in jax.tree.leaves(inputs)),
            _time_axes(layer),
            homes.count(place.home) > 1,
        )
        for (place, layer, sources), (inputs, _) in zip(visits, values, strict=True)
    }


def _time_axes(layer: Layer) -> tuple[int, ...]:
    return (layer.axis, *_time_axes(layer.layer)) if isinstance(layer, TimeDistributed) else ()


def _within(layer: Layer, shape: tuple[int, ...]) -> tuple[int, ...]:
    for axis in _time_axes(layer):
        shape = shape[:axis] + shape[axis + 1 :]
    return shape


class Change(NamedTuple):
    layer: Layer
    params: Params
    state: State


def current(model: Model, site: Site) -> Change:
    home = site.place.home
    return Change(site.layer, subtree(model.params, home), subtree(model.state, home))


def changed(model: Model, changes: Mapping[Place, Change]) -> Model:
    params, state = model.params, model.state
    for place, change in changes.items():
        params = placed(params, place.home, change.params)
        state = placed(state, place.home, change.state)
    network = rewritten(
        model.network, lambda place, layer: changes[place].layer if place in changes else layer
    )
    return dataclasses.replace(model, network=network, params=params, state=state)
