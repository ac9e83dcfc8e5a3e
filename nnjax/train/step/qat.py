"""Quantisation-aware training: keeping the scales of quantised layers valid around each step."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from nnjax import nn
from nnjax.formats.affine import Affine, short_scale
from nnjax.graph.ir import FlatGraph, Tensor, flatten
from nnjax.graph.quant_groups import QuantGroup, arrivals, observers, quant_groups, widen_ranges
from nnjax.nn.layer import Params, State
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import min_weight_scale
from nnjax.nn.traversal import unwrapped_layers
from nnjax.optim.trees import all_true, any_nonzero
from nnjax.patterns import KeyPath, subtree, with_subtree

# Leeway over `min_weight_scale`, so that a frozen weight is not rounded anew at each step.
_SLACK = 1.5


def has_quantized_layers(model: Model) -> bool:
    return any(isinstance(one, nn.Quantized) for one in unwrapped_layers(model.network).values())


@dataclasses.dataclass(frozen=True)
class ScaleTracker:
    """Adjusts a model's quantisation scales in training. For a float model it does nothing.

    Attributes:
        groups: The tensors that share a scale and a zero point.
        dropout_factors: The state path of each tensor that dropout enlarges, and by how much.
    """

    groups: tuple[QuantGroup, ...] = ()
    dropout_factors: tuple[tuple[KeyPath, float], ...] = ()

    @classmethod
    def of(cls, model: Model) -> Self:
        if not has_quantized_layers(model):
            return cls()
        graph = flatten(model)
        return cls(tuple(quant_groups(graph)), _dropout_factors(graph))

    def before_step(self, model: Model, state: State) -> State:
        """Enlarge the model's scales in `state` wherever dropout enlarges the values.

        Dropout divides what it keeps by `1 - rate`, so the calibrated range would clip it. Dividing
        the scale by the same number leaves the quantised values as they were before the dropout.
        """
        for path, factor in self.dropout_factors:
            scale = subtree(model.state, path)["scale"] * factor
            state = with_subtree(state, path, subtree(state, path) | {"scale": scale})
        return state

    def after_step(self, old: Model, new: Model) -> Model:
        """Widen activation ranges to cover what the step saw, and keep biases within int32.

        A step that changes no weight changes no scale either.
        """
        if not (groups := list(self.groups)):
            return new
        pairs = zip(*(jax.tree.leaves(model.params) for model in (old, new)), strict=True)
        has_moved = ~all_true([~any_nonzero(a != b) for a, b in pairs if a is not b])
        params, state = new.params, widen_ranges(groups, old.state, new.state, has_moved)
        owners = dict.fromkeys(tensor.path[:-1] for group in groups for tensor in group.members)
        for owner in owners:
            before, own, own_state = (subtree(tree, owner) for tree in (old.params, params, state))
            if "bias" in own and isinstance(own["weight"], Affine):
                own = _with_room_for_bias(own, own_state, has_moved)
                params = with_subtree(params, owner, own)
                state = with_subtree(state, owner, _without_stale_remainder(before, own, own_state))
        return dataclasses.replace(new, params=params, state=state)


def _dropout_factors(graph: FlatGraph) -> tuple[tuple[KeyPath, float], ...]:
    enlarged, factors = dict[Tensor, float](), dict[KeyPath, float]()
    for op in graph:
        given = [enlarged.get(x, 1.0) for x in op.inputs]
        if isinstance(op.layer, nn.Dropout):
            result = given[0] / (1 - op.layer.rate or 1)
        elif not (op.quantized and op.quantized.quantizes_inputs):
            result = given[0] if op.keeps_values else 1.0
        else:
            result = max(given) if op.quantized.operator(len(given)).shares else 1.0
            for (path, _), factor in zip(observers(op), [*given, result], strict=False):
                factors[path] = max(factors.get(path, 1.0), factor, result)
            for (path, _), factor in zip(arrivals(op), given, strict=True):
                factors[path] = max(factors.get(path, 1.0), factor)
        enlarged |= dict.fromkeys(op.outputs, result)
    return tuple((path, factor) for path, factor in factors.items() if factor > 1)


def _with_room_for_bias(params: Params, state: State, has_moved: jax.Array) -> Params:
    """Raise each weight scale that is too small for its bias to fit int32, as after pruning."""
    weight = params["weight"]
    least = min_weight_scale(weight, params["bias"], state["input_0"]["scale"])
    is_too_small = least > _SLACK * weight.scale

    def rescaled() -> Affine:
        scale = jnp.where(is_too_small, short_scale(least), weight.scale)
        return weight.with_scale(scale, weight.decode())

    stored = lax.cond(has_moved & any_nonzero(is_too_small), rescaled, lambda: weight)
    return params | {"weight": stored}


def _without_stale_remainder(old: Params, new: Params, state: State) -> State:
    """Clear the part of an imported int32 bias that float32 cannot hold, once the bias changes."""
    is_same = (old["bias"] == new["bias"]) & (old["weight"].scale == new["weight"].scale)
    return state | {"bias_remainder": jnp.where(is_same, state["bias_remainder"], 0)}
