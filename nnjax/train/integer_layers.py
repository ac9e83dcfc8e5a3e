"""The scales of integer layers in quantisation-aware training, before and after a step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.affine import Affine, short_scale
from nnjax.nn.elementwise import Dropout
from nnjax.nn.grids import groups_of, keeps_grid, passed_on, widened_ranges
from nnjax.nn.layer import Layer, Params, State
from nnjax.nn.model import Model
from nnjax.nn.quantized import Quantized, least_scale
from nnjax.nn.standardize import Standardize
from nnjax.nn.structure import Path, Place, placed, single_layers, subtree, trace, undistributed
from nnjax.optim.trees import all_true

# How far a bias may outgrow `least_scale`, so that a frozen weight is not rounded anew each step.
_SLACK = 1.5


def has_integer_layers(model: Model) -> bool:
    return any(isinstance(undistributed(one), Quantized) for _, one in single_layers(model.network))


def with_room_for_dropout(model: Model, state: State) -> State:
    """`state` for a training step, with larger scales wherever dropout has enlarged the values.

    Dropout divides what it keeps by `1 - rate`, so the calibrated range would clip it. A scale
    that is divided likewise leaves the quantised values as they were before the dropout.
    """
    factors: dict[Path, float] = {}

    def visit(place: Place, outer: Layer, given: tuple[Any, ...], _: Any) -> Any:
        """A value is the factor by which dropout has enlarged a tensor, or None for 1."""
        layer, own = undistributed(outer), [x if isinstance(x, float) else 1.0 for x in given]
        if isinstance(layer, Dropout):
            return own[0] / (1 - layer.rate or 1)
        if not isinstance(layer, Quantized) or isinstance(layer.layer, Standardize):
            return passed_on(layer, own[0]) if keeps_grid(layer, len(own)) else None
        shared = max(own) if layer._form(len(own)).shares else None
        for name, factor in zip(layer._tensors(len(own)), [*own, 1.0], strict=False):
            path = (*place.home, name)
            factors[path] = max(factors.get(path, 1.0), shared or factor)
        return shared

    if has_integer_layers(model):
        trace(model.network, model.example.symbols(), visit)
    for path in (path for path, factor in factors.items() if factor > 1):
        scale = subtree(model.state, path)["scale"] * factors[path]
        state = placed(state, path, subtree(state, path) | {"scale": scale})
    return state


def with_scales_following(old: Model, new: Model) -> Model:
    """`new` with activation ranges that cover what its step saw, and biases that fit int32.

    A step that changes no weight changes no scale either.
    """
    if not has_integer_layers(old):
        return new
    groups = groups_of(old.network, old.example.symbols())
    pairs = zip(*(jax.tree.leaves(model.params) for model in (old, new)), strict=True)
    has_moved = ~all_true([(a == b).all() for a, b in pairs if a is not b])
    params, state = new.params, widened_ranges(groups, old.state, new.state, has_moved)
    for home in dict.fromkeys(tensor.path[:-1] for group in groups for tensor in group.members):
        before, own, own_state = (subtree(tree, home) for tree in (old.params, params, state))
        if "bias" in own and isinstance(own["weight"], Affine):
            own = _with_room_for_bias(own, own_state, has_moved)
            params = placed(params, home, own)
            state = placed(state, home, _without_stale_remainder(before, own, own_state))
    return dataclasses.replace(new, params=params, state=state)


def _with_room_for_bias(params: Params, state: State, has_moved: jax.Array) -> Params:
    """A bias is held in steps of its unit's scale, which is tiny if the unit is pruned or tiny."""
    weight = params["weight"]
    least = least_scale(weight, params["bias"], state["input_0"]["scale"])
    is_short_of_room = least > _SLACK * weight.scale
    scale = jnp.where(is_short_of_room, short_scale(least), weight.scale)
    stored = lax.cond(
        has_moved & is_short_of_room.any(),
        lambda: weight.with_scale(scale, weight.decode()),
        lambda: weight,
    )
    return params | {"weight": stored}


def _without_stale_remainder(old: Params, new: Params, state: State) -> State:
    """The steps that an imported bias has beyond float32's digits belong to its old value."""
    is_same = (old["bias"] == new["bias"]) & (old["weight"].scale == new["weight"].scale)
    return state | {"bias_remainder": jnp.where(is_same, state["bias_remainder"], 0)}
