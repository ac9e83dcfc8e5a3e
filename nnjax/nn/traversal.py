"""Walking a network's containers: listing, running and rewriting its leaf layers."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import is_concrete
from nnjax.nn.containers import Container
from nnjax.nn.inputs import Example
from nnjax.nn.layer import (
    Context,
    Layer,
    Params,
    State,
    Wrapper,
    expansion_of,
    is_composite,
    layer_name,
    masks_after,
    renamed,
    traits,
    with_masks,
)
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.ops.masks import Masks, input_masks, zero_input_padding, zero_padding
from nnjax.patterns import KeyPath, subtree


class Place(NamedTuple):
    """The path of a layer, and that of its weights' `owner`. They differ if it shares weights."""

    path: KeyPath = ()
    owner: KeyPath = ()

    def within(self, container: Layer, member: str) -> "Place":
        return Place((*self.path, member), (*self.owner, container._owner(member)))


Visit = Callable[[Place, Layer, tuple[Any, ...], Masks], Any]


def leaf_layers(network: Layer, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Layer]]:
    """The layers inside all containers. One inside TimeDistributed comes wrapped in it."""
    chain = network._chain()
    if not chain:
        yield path, network
    for name, layer in chain.items():
        yield from leaf_layers(layer, (*path, name))


def unwrapped_layers(network: Layer) -> dict[KeyPath, Layer]:
    """The `leaf_layers` by path, each without any TimeDistributed around it."""
    return {path: unwrap_time(layer) for path, layer in leaf_layers(network)}


def require_plain_containers(network: Layer, path: KeyPath = ()) -> None:
    """Raise if a container overrides `apply`, since a rewrite follows only its wiring."""
    layer = unwrap_time(network)
    with located("/".join(path) or "the network"):
        layer._require_rewritable()
    if layer._chain() and type(layer).apply is not Container.apply:
        raise NnjaxError(
            f"{'/'.join(path) or 'the network'}: {type(layer).__name__} has an apply of its own, "
            "which cannot be rewritten or exported. Build it as an nn.Graph."
        )
    for name, member in layer._chain().items():
        require_plain_containers(member, (*path, name))


def require_named_activations(network: Layer) -> None:
    """Raise if an activation is a user's function, for which no runtime has an operator."""
    for path, layer in unwrapped_layers(network).items():
        while isinstance(layer, Wrapper):
            layer = layer.layer
        if any(callable(getattr(layer, name, None)) for name in ("activation", "gate_activation")):
            raise NnjaxError(
                f"{layer_name(layer, path)}: its activation is Python code, which a device cannot "
                "run. Use one that nn.Activation knows by name."
            )


def time_axes(layer: Layer) -> tuple[int, ...]:
    """The axis of each TimeDistributed around a layer, from the outermost in."""
    return (layer.axis, *time_axes(layer.layer)) if isinstance(layer, TimeDistributed) else ()


def step_shape(x: Any, time_axes: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """The shape and type of one time step of `x`."""
    shape = x.shape
    for axis in time_axes:
        shape = shape[:axis] + shape[axis + 1 :]
    return jax.ShapeDtypeStruct(shape, x.dtype)


def unwrap_time(layer: Layer) -> Layer:
    """The layer inside any TimeDistributed wrappers."""
    return unwrap_time(layer.layer) if isinstance(layer, TimeDistributed) else layer


def propagate(network: Layer, inputs: Any, visit: Visit, masks: Masks = None) -> Any:
    """Send values of any kind through a network. `visit` stands in for each of `leaf_layers`.

    A value of None means "not known": it may stand for any number of outputs. With `masks`, the
    values must be arrays.
    """
    return propagate_with_masks(network, inputs, visit, masks)[0]


def propagate_with_masks(
    network: Layer, inputs: Any, visit: Visit, masks: Masks
) -> tuple[Any, Masks]:
    """Send arrays through a network as `propagate` does, and also return the outputs' masks."""

    def run(place: Place, layer: Layer, inputs: Any, masks: Masks) -> tuple[Any, Masks]:
        members = layer._chain()
        if not members:
            output = visit(place, layer, inputs, masks)
            return output, masks_after(layer, masks, inputs, output)
        return layer._flow(
            inputs,
            masks,
            lambda name, *given: run(place.within(layer, name), members[name], *given),
        )

    return run(Place(), network, inputs, masks)


def layer_values(
    network: Layer, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
) -> dict[KeyPath, tuple[Any, Any]]:
    """Run the network, and give the inputs and the output of each leaf layer, in running order."""
    values = {}

    def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], masks: Masks) -> Any:
        own = subtree(params, place.owner), subtree(state, place.owner)
        output, _ = layer.apply(*own, *inputs, ctx=with_masks(ctx, masks))
        values[place.path] = inputs, output
        return output

    masks = input_masks(inputs, ctx.mask)
    propagate(network, zero_padding(inputs, masks), visit, masks)
    return collections.OrderedDict(values)  # JAX would sort the keys of a plain dict


def layer_shapes(
    network: Layer, params: Params, state: State, example: Example, precision: str = "float32"
) -> dict[KeyPath, tuple[Any, Any]]:
    """The shapes of each leaf layer's inputs and output for a batch of one, without computing."""
    return _values_for_zeros.eval_shape(network, params, state, example, precision)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))  # so that a network is traced only once
def _values_for_zeros(
    network: Layer, params: Params, state: State, example: Example, precision: str
) -> dict[KeyPath, tuple[Any, Any]]:
    ctx = Context(precision=precision, _only_shapes=True)
    return layer_values(network, params, state, example.zeros(), ctx)


def expand_composites(network: Layer, params: Params, state: State, example: Example) -> Layer:
    """Replace each layer that only `expand` defines by its expansion. The weights stay valid."""
    if not any(map(is_composite, unwrapped_layers(network).values())):
        return network
    shapes, outer = layer_shapes(network, params, state, example), dict(leaf_layers(network))

    def expanded(place: Place, layer: Layer) -> Layer:
        if not is_composite(layer):
            return layer
        axes = time_axes(outer[place.path])
        inputs = jax.tree.map(lambda x: step_shape(x, axes), shapes[place.path][0])
        return expansion_of(layer, inputs) or layer

    return expand_composites(map_layers(network, expanded), params, state, example)


def map_layers(network: Layer, change: Callable[[Place, Layer], Layer]) -> Layer:
    """Apply `change` to each leaf layer. Names stay, and so does TimeDistributed."""

    def run(place: Place, layer: Layer) -> Layer:
        if isinstance(layer, TimeDistributed):
            return dataclasses.replace(layer, layer=run(place, layer.layer))
        old = layer._chain()
        if not old:
            return change(place, layer)
        new = {name: run(place.within(layer, name), member) for name, member in old.items()}
        if new == old:
            return layer
        return layer._with_members({name: renamed(member, name) for name, member in new.items()})

    return run(Place(), network)


def require_input_values(network: Layer, inputs: tuple[Any, ...], mask: Any) -> None:
    """Let layers refuse values, such as indices, that reach them as the caller gave them."""
    if not checks_values(network) or not is_concrete(inputs, mask):
        return

    def visit(_: Place, layer: Layer, inputs: tuple[Any, ...], masks: Masks) -> Any:
        if any(x is None for x in inputs):
            return None
        _innermost(unwrap_time(layer))._require_values(*jax.tree.map(np.asarray, inputs))
        moves = traits(layer).moves_values
        return layer.apply({}, {}, *inputs, ctx=Context())[0] if moves else None

    with jax.ensure_compile_time_eval():
        propagate(network, zero_input_padding(inputs, mask), visit)


@functools.lru_cache(maxsize=64)
def checks_values(network: Layer) -> bool:
    """Whether any layer validates its input values, as `Embedding` does."""
    kinds = (type(_innermost(layer)) for layer in unwrapped_layers(network).values())
    return any(kind._require_values is not Layer._require_values for kind in kinds)


def _innermost(layer: Layer) -> Layer:
    return _innermost(layer.layer) if isinstance(layer, Wrapper) else layer
