"""Folding a per-channel scale and offset, such as a batch norm's, into the layer before it."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from nnjax import nn
from nnjax.compress.survey import Change, Site, changed, current, survey
from nnjax.formats.encoded import format_of, widened
from nnjax.nn.model import Model
from nnjax.nn.structure import Path, Place, single_layers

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


def fold_destandardize(model: Model) -> Model:
    """Fold each into the float32 dense layer or convolution before it, leaving an identity."""
    if not any(type(layer) is nn.Destandardize for _, layer in single_layers(model.network)):
        return model
    sites, changes = survey(model), dict[Place, Change]()
    for site in sites.values():
        if type(site.layer) is not nn.Destandardize or site.sources[0] is None:
            continue
        before, state = sites[site.sources[0]], current(model, site).state
        layer, params, _ = current(model, before)
        # A positive scale commutes with ReLU, but an offset does not.
        activations = ("none", None) if site.layer.center else ("none", None, "relu")
        if _takes(before, site, activations) and format_of(params["weight"]) == "float32":
            bias = widened(params.get("bias", jnp.zeros(params["weight"].shape[-1])))
            folded = {
                "weight": _per_unit(params["weight"], state["scale"]),
                "bias": bias * state["scale"] + state["mean"],
            }
            changes[before.place] = Change(dataclasses.replace(layer, use_bias=True), folded, {})  # type: ignore[call-arg]
            changes[site.place] = Change(nn.Activation("none"), {}, {})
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


def _takes(before: Site, norm: Site, activations: Collection[Any] = ("none", None)) -> bool:
    return (
        type(before.layer) in _PRODUCTS
        and before.layer._without_activation()[1] in activations
        and before.users == (norm.place.path,)
        and not before.is_shared
        and _keeps_channels_last(before)
    )


def _per_unit(weight: jax.Array, factor: jax.Array) -> jax.Array:
    return weight * jax.lax.broadcast_to_rank(factor, weight.ndim)
