"""Folding batch norm, as it is outside training, into a product."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from nnjax import nn
from nnjax.compress.survey import Change, Site, changed, current, survey
from nnjax.formats.encoded import widened
from nnjax.nn.model import Model
from nnjax.nn.structure import Path, Place

_PRODUCTS = (nn.FullyConnected, nn.Conv, nn.DepthwiseConv, nn.ConvTranspose)


def fold_batch_norm(
    model: Model, among: Collection[Path] | None = None, alone: bool = False
) -> Model:
    """Fold each into the product before it, if that is `among` these paths. It leaves an identity.

    A folded weight is float32, and its zeros stay. With `alone`, a batch norm that follows no such
    product becomes a depthwise convolution of one cell where it can.
    """
    sites, changes = survey(model), dict[Place, Change]()
    for site in sites.values():
        norm = site.layer
        if type(norm) is not nn.BatchNorm or site.is_shared or not _is_on_channels(norm, site):
            continue
        factor, offset = affine(*current(model, site))
        before = None if site.sources[0] is None else sites[site.sources[0]]
        if before and _takes(before, site) and (among is None or before.place.path in among):
            layer, params, _ = current(model, before)
            folded = {
                "weight": _per_unit(widened(params["weight"]), factor),
                "bias": widened(params.get("bias", jnp.zeros_like(factor))) * factor + offset,
            }
            layer = dataclasses.replace(layer, activation=norm.activation, use_bias=True)  # type: ignore[call-arg]
            changes[before.place] = Change(layer, folded, {})
            changes[site.place] = Change(nn.Activation("none"), {}, {})
        elif alone and (rank := len(site.shapes[0]) - 2) in (1, 2):
            params = {"weight": factor.reshape(*[1] * (rank + 1), -1), "bias": offset}
            layer = nn.DepthwiseConv((1,) * rank, activation=norm.activation)
            changes[site.place] = Change(layer, params, {})
    return changed(model, changes)


def affine(norm: Any, params: Any, state: Any) -> tuple[jax.Array, jax.Array]:
    """The factor and offset of each channel."""
    factor = widened(params["scale"]) / jnp.sqrt(state["variance"] + norm.epsilon)
    return factor, widened(params["bias"]) - state["mean"] * factor


def _is_on_channels(norm: nn.BatchNorm, site: Site) -> bool:
    rank = len(site.shapes[0])
    return norm.axis % rank == rank - 1 and _keeps_channels_last(site)


def _keeps_channels_last(site: Site) -> bool:
    rank = len(site.shapes[0]) + len(site.distribution)
    return all(axis < rank - depth - 1 for depth, axis in enumerate(site.distribution))


def _takes(before: Site, norm: Site) -> bool:
    return (
        type(before.layer) in _PRODUCTS
        and before.layer._without_activation()[1] in ("none", None)
        and before.users == (norm.place.path,)
        and not before.is_shared
        and _keeps_channels_last(before)
    )


def _per_unit(weight: jax.Array, factor: jax.Array) -> jax.Array:
    return weight * jax.lax.broadcast_to_rank(factor, weight.ndim)
