"""What quantisation-aware training does after the optimiser: it lets scales follow the weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.affine import Affine, short_scale
from nnjax.nn.grids import groups_of, widened_ranges
from nnjax.nn.layer import Params, State
from nnjax.nn.model import Model
from nnjax.nn.quantized import least_scale
from nnjax.nn.structure import placed, subtree
from nnjax.optim.trees import all_true

# How far a bias may outgrow `least_scale`, so that a frozen weight is not rounded anew each step.
_SLACK = 1.5


def with_scales_following(old: Model, new: Model) -> Model:
    """`new` with activation ranges that cover what its step saw, and biases that fit int32.

    A step that changes no weight changes no scale either.
    """
    groups = groups_of(old.network, old.example.symbols())
    if not groups:
        return new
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
