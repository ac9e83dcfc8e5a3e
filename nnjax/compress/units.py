"""Taking whole units out of a layer, and their inputs out of the layers that follow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.compress.survey import Change, Site, changed, current, survey
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import format_of, widened
from nnjax.formats.registry import in_storage
from nnjax.nn.layer import Context
from nnjax.nn.model import Model
from nnjax.nn.structure import Path

_CHANNEL_BY_CHANNEL = (
    *(nn.Activation, nn.AveragePool, nn.BatchNorm, nn.Destandardize, nn.Dropout, nn.Flatten),
    *(nn.MaxPool, nn.MeanOverTime, nn.Reduce, nn.StopGradient, nn.Upsample),
)


class AreOutputs(NnjaxError):
    pass


def followers(site: Site, sites: Mapping[Path, Site]) -> list[Site]:
    """The layers that see each of its units apart, up to and with the products that mix them."""
    if None not in site.users and (
        not _is_product(site) or site.layer._without_activation()[1] == "softmax"
    ):
        raise NnjaxError("only a dense layer or plain convolution without softmax can lose units.")
    found, waiting = [], list(site.users)
    while waiting:
        if (path := waiting.pop(0)) is None:
            raise AreOutputs("its units are the model's outputs, which must all stay.")
        found.append(user := sites[path])
        if _is_product(user):
            continue
        if not _keeps_units_apart(user):
            raise NnjaxError(f"its units go on into {user.name}, which needs them all.")
        waiting += user.users
    return found


def without_units(model: Model, path: Path, keep: np.ndarray) -> Model:
    """A unit without weights still gives a constant. The next biases take that over."""
    sites = survey(model)
    site = sites[path]
    layer, params, state = current(model, site)
    width = "units" if isinstance(layer, nn.FullyConnected) else "filters"
    resized: Any = {width: int(keep.sum())}
    cut = {name: _taken(value, keep, -1) for name, value in params.items()}
    changes = {site.place: Change(dataclasses.replace(layer, **resized), cut, state)}
    bias = widened(params.get("bias", jnp.zeros(len(keep))))
    flowing = {path: (keep, _activated(layer, bias))}
    for user in followers(site, sites):
        (layer, params, state), (own, constant) = (
            current(model, user),
            flowing[user.sources[0] or ()],
        )
        if _is_product(user):
            changes[user.place] = _without_inputs(layer, params, own, constant)
        elif isinstance(layer, nn.BatchNorm):
            on_one_row = dataclasses.replace(layer, axis=-1)
            constant = on_one_row.apply(params, state, constant[None], ctx=Context())[0][0]
            less = jax.tree.map(lambda vector, own=own: vector[own], (params, state))
            changes[user.place] = Change(layer, *less)
        elif isinstance(layer, nn.Flatten):
            cells, spread = (
                np.prod(user.shapes[0][1:-1], dtype=int),
                np.tile if layer.order == "hwc" else np.repeat,
            )
            own, constant = spread(own, cells), jnp.asarray(spread(constant, cells))
        else:
            constant = _activated(layer, constant)
        flowing[user.place.path] = own, constant
    return changed(model, changes)


def _is_product(site: Site) -> bool:
    is_plain = type(site.layer) in (nn.FullyConnected, nn.Conv) and not site.is_shared
    return is_plain and getattr(site.layer, "groups", 1) == 1


def _keeps_units_apart(site: Site) -> bool:
    layer, last = site.layer, len(site.shapes[0]) - 1
    if type(layer) not in _CHANNEL_BY_CHANNEL or site.is_shared:
        return False
    if isinstance(layer, nn.Reduce):
        return layer.operation != "sum" and last not in layer._axes(np.empty((0,) * (last + 1)))
    on_channels = not isinstance(layer, nn.BatchNorm) or layer.axis in (-1, last)
    return on_channels and layer._without_activation()[1] != "softmax"


def _activated(layer: nn.Layer, x: jax.Array) -> jax.Array:
    activation = nn.Activation(layer._without_activation()[1] or "none")
    return activation.apply({}, {}, x, ctx=Context())[0]


def _without_inputs(layer: Any, params: Any, keep: np.ndarray, constant: jax.Array) -> Change:
    weight = widened(params["weight"])
    lost = jnp.where(keep, 0, constant) @ weight.reshape(-1, *weight.shape[-2:]).sum(0)
    params = params | {"weight": _taken(params["weight"], keep, -2)}
    if "bias" in params:
        params["bias"] = (widened(params["bias"]) + lost).astype(params["bias"].dtype)
    elif lost.any():
        layer, params["bias"] = dataclasses.replace(layer, use_bias=True), lost
    return Change(layer, params, {})


def _taken(weight: Any, keep: np.ndarray, axis: int) -> Any:
    return in_storage(jnp.compress(keep, widened(weight), axis), format_of(weight))
