"""Replacing layers by the networks of simpler layers that their `expand` builds."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax

from nnjax import host
from nnjax.errors import NnjaxError, listing, located
from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import Weight, as_float32, format_of, is_encoded, without_proxy
from nnjax.formats.ggml import Ggml
from nnjax.graph.ir import Op, flatten, replace
from nnjax.nn.inputs import Example
from nnjax.nn.layer import defines_expand, expanded_weights, expansion_of, is_composite
from nnjax.nn.model import Model
from nnjax.nn.traversal import unwrapped_layers
from nnjax.nn.weights import mark_pruned
from nnjax.patterns import PyTree, map_named, named_leaves


def expand(model: Model, where: Callable[[Op], bool] = lambda _: True) -> Model:
    """The same function, with each op that `where` selects replaced by its expansion.

    This repeats on the new ops. Ops that share weights are expanded together.
    """
    return expand_with_names(model, where)[0]


def expand_with_names(model: Model, where: Callable[[Op], bool]) -> tuple[Model, dict[str, str]]:
    """The expanded model, and the former name of each weight that did more than gain a last part.

    A pattern that selected any other weight still does.
    """
    if not any(map(defines_expand, unwrapped_layers(model.network).values())):
        return model, {}
    candidates = [op for op in flatten(model) if defines_expand(op.wrapped)]
    owners = {op.owner for op in candidates if is_composite(op.layer) or where(op)}
    ops = {op: new for op in candidates if op.owner in owners and (new := _expand_op(op))}
    if not ops:
        return model, {}
    model = replace(model, ops.values())
    names = named_leaves(model.params, is_encoded)
    moved = {
        op.weight_name(name): op.weight_name(source)
        for op in ops
        for name, (source, _) in expanded_weights(op.layer).items()
        if op.weight_name(name) in names
    }
    pruned = (n for n in names if moved.get(n, _source_name(n, model.pruned)) in model.pruned)
    model, later = expand_with_names(mark_pruned(model, pruned), where)
    return model, moved | later


def primitive_ops(op: Op) -> list[Op]:
    """The ops of the network that an op expands to in the end. Empty if it has no expansion."""
    if not defines_expand(op.wrapped) or (new := _expand_op(op)) is None:
        return []
    alone = Model(new.layer, new.params, new.state, Example.of(op.step_inputs))
    return list(flatten(expand(alone)))


def _expand_op(op: Op) -> Op | None:
    with located(op.name):
        if (network := expansion_of(op.layer, op.step_inputs)) is None:
            return None
        inputs = (host.full(x.shape, 0, x.dtype) for x in op.step_inputs)
        params, state = network.init(jax.random.key(0), *inputs)
        params = _transfer(_renamed_params(op), params, needs_all=True)
        return op.but(layer=network, params=params, state=_transfer(op.state, state))


def _renamed_params(op: Op) -> PyTree:
    """An op's params under the names that its layer gives them in its expansion."""
    if not (places := expanded_weights(op.layer)):
        return op.params
    own = named_leaves(op.params, is_encoded)
    return {name: _columns(own[old], part) for name, (old, part) in places.items() if old in own}


def _columns(weight: Weight, part: slice) -> Weight:
    if part == slice(None):
        return weight
    if isinstance(without_proxy(weight), Hybrid | Ggml):
        raise NnjaxError(
            f"no runtime computes this layer with {format_of(weight)} weights as nnjax does. Leave "
            "it in float32 or float16, or quantise it with calibration."
        )
    return (as_float32(weight) if is_encoded(weight) else weight)[..., part]


def _transfer(own: PyTree, initial: PyTree, needs_all: bool = False) -> PyTree:
    """Put a layer's `own` arrays in place of the `initial` arrays of its expansion."""
    arrays, unmatched = named_leaves(own, is_encoded), []
    unused = set(arrays)

    def take(name: str, like: Any) -> Any:
        source = _source_name(name, arrays)
        if source not in unused or math.prod(arrays[source].shape) != like.size:
            unmatched.append(name)
            return like
        unused.remove(source)
        array = arrays[source]
        if array.shape == like.shape:
            return array
        return (as_float32(array) if is_encoded(array) else array).reshape(like.shape)

    # A layer's name stands for its largest array: a dense layer's weight, and not its bias.
    wanted = sorted(named_leaves(initial).items(), key=lambda item: -item[1].ndim)
    taken = {name: take(name, like) for name, like in wanted}
    if unused or (needs_all and unmatched):
        raise NnjaxError(
            f"the layer has the arrays {_shapes(arrays)}, but the network from its expand has "
            f"{_shapes(named_leaves(initial))}. Give them the same names and sizes, or remove the "
            "layer's init and apply."
        )
    return map_named(lambda name, _: taken[name], initial)


def _source_name(name: str, old_names: Collection[str]) -> str:
    """The name that an array had before expanding: its own, or else that of its new layer."""
    return name if name in old_names else name.rpartition("/")[0]


def _shapes(arrays: dict[str, Any]) -> str:
    return listing(f"{name} {array.shape}" for name, array in arrays.items()) or "none"
