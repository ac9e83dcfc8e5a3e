"""Moving a quantised model's boundary in, so that its caller gives and gets codes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from nnjax import nn
from nnjax.compress.survey import Change, Site, changed, current, survey
from nnjax.errors import NnjaxError
from nnjax.nn.grids import keeps_grid, passed_on
from nnjax.nn.model import Example, Model
from nnjax.nn.quantized import VALUE_TYPES
from nnjax.nn.structure import Path, Place, trace

# For each input of a layer, its position among the model's inputs, or None if it is computed.
Positions = tuple[int | None, ...]


def with_integer_io(model: Model) -> Model:
    """Given raw data, in floats or its own integer type, it still standardises and quantises it."""
    sites = survey(model)
    changes = {site.place: current(model, site) for site in sites.values()}

    def flag(site: Site, **flags: Any) -> None:
        layer, params, state = changes[site.place]
        if not isinstance(layer, nn.Quantized):
            raise _not_integer(site.name)
        changes[site.place] = Change(dataclasses.replace(layer, **flags), params, state)

    for site in sites.values():
        if type(site.layer) is nn.Standardize and site.sources == (None,):
            changes[site.place] = _standardizing_codes(model, site, sites)
    for last in _ends(sites):
        # int8 covers a range that includes 0, which could not tell labels such as 293 ± 2 apart.
        if type(last.layer) is nn.Destandardize:
            continue
        flag(last, gives_codes=True)
        for user in filter(None, _users(last, sites)):
            flag(user, takes_codes=True)

    types: dict[int, str] = {}
    given = [x.dtype.name for x in model.example.arrays]
    for site, inputs in _entrances(model, sites):
        flag(site, takes_codes=True)
        # The example of a model that has had integer inputs no longer shows its data's types.
        if not getattr(site.layer, "takes_codes", 0) and not getattr(site.layer, "value_types", 0):
            flag(site, value_types=_value_types(given, inputs))
        dtype: str = changes[site.place].layer.dtype  # type: ignore[attr-defined]
        types |= dict.fromkeys(jax.tree.leaves(inputs), dtype)
    arrays = tuple(
        jax.ShapeDtypeStruct(x.shape, types.get(i, x.dtype))
        for i, x in enumerate(model.example.arrays)
    )
    example = Example(model.example.structure, arrays)
    return dataclasses.replace(changed(model, changes), example=example)


def with_value_types(model: Model, types: Sequence[str | None]) -> Model:
    """A model with integer inputs, for which data of each input's type in `types` is raw."""
    changes = {}
    for site, inputs in _entrances(model, survey(model)):
        if isinstance(site.layer, nn.Quantized):
            layer = dataclasses.replace(site.layer, value_types=_value_types(types, inputs))
            changes[site.place] = current(model, site)._replace(layer=layer)
    return changed(model, changes)


def _entrances(model: Model, sites: Mapping[Path, Site]) -> list[tuple[Site, Positions]]:
    """The first layers to compute with the model's inputs, and which of those each one takes."""
    found = []

    def visit(place: Place, _: Any, inputs: Positions, masks: Any) -> Any:
        site = sites[place.path]
        if keeps_grid(site.layer, len(inputs)):
            return passed_on(site.layer, inputs[0])
        if jax.tree.leaves(inputs):
            found.append((site, inputs))
        return None

    trace(model.network, model.example.symbols(), visit)
    return found


def _value_types(types: Sequence[str | None], inputs: Positions) -> tuple[str | None, ...]:
    given = (None if index is None else types[index] for index in inputs)
    raw = tuple(name if name in VALUE_TYPES else None for name in given)
    return raw if any(raw) else ()


def _standardizing_codes(model: Model, site: Site, sites: Mapping[Path, Site]) -> Change:
    """Its result is on the grid of the layers that take it."""
    user = next(_users(site, sites))
    if user is None or not isinstance(user.layer, nn.Quantized):
        raise _not_integer(user.name if user else site.name)
    position = next(i for i, source in enumerate(user.sources) if _origin(source, sites) is site)
    grid = current(model, user).state[f"input_{position}"]
    layer = dataclasses.replace(
        user.layer, layer=site.layer, name=None, pruned=False, gives_codes=False
    )
    return Change(layer, {}, current(model, site).state | {"result": grid})


def _origin(path: Path | None, sites: Mapping[Path, Site]) -> Site | None:
    """The layer that computed the values that `path` gives."""
    if path is None:
        return None
    site = sites[path]
    return _origin(site.sources[0], sites) if keeps_grid(site.layer, len(site.sources)) else site


def _users(site: Site, sites: Mapping[Path, Site]) -> Iterator[Site | None]:
    """The layers that compute with its output. None stands for the caller."""
    for path in site.users:
        user = None if path is None else sites[path]
        passes_on = user and keeps_grid(user.layer, len(user.sources))
        yield from _users(user, sites) if user and passes_on else [user]


def _ends(sites: Mapping[Path, Site]) -> list[Site]:
    origins = (_origin(path, sites) for path, site in sites.items() if None in site.users)
    return [site for site in origins if site]


def _not_integer(name: str) -> NnjaxError:
    return NnjaxError(
        f'io="integer" needs integer layers at both ends, but {name} computes in floats. '
        'Quantise it to an integer format with calibration, or keep io="float".'
    )
