"""A network seen through its containers: its single layers, and what flows between them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import is_concrete
from nnjax.nn.container import Container
from nnjax.nn.layer import Context, Layer, masks_after, renamed
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.ops.masks import Masks, zero_input_padding

Path = tuple[str, ...]


class Place(NamedTuple):
    """Where a layer stands, and where its params and state do. They differ if it shares them."""

    path: Path = ()
    home: Path = ()

    def within(self, container: Layer, member: str) -> "Place":
        return Place((*self.path, member), (*self.home, container._owner(member)))


Visit = Callable[[Place, Layer, tuple[Any, ...], Masks], Any]


def single_layers(network: Layer, path: Path = ()) -> Iterator[tuple[Path, Layer]]:
    """The layers inside all containers. One inside TimeDistributed comes wrapped in it."""
    chain = network._chain()
    if not chain:
        yield path, network
    for name, layer in chain.items():
        yield from single_layers(layer, (*path, name))


def require_plain_containers(network: Layer, path: Path = ()) -> None:
    """`trace` follows a container's wiring, and would pass over what a subclass's `apply` adds."""
    layer = undistributed(network)
    with located("/".join(path) or "the network"):
        layer._require_rewritable()
    if layer._chain() and type(layer).apply is not Container.apply:
        raise NnjaxError(
            f"{'/'.join(path) or 'the network'}: {type(layer).__name__} has an apply of its own, "
            "which cannot be rewritten or exported. Build it as an nn.Graph."
        )
    for name, member in layer._chain().items():
        require_plain_containers(member, (*path, name))


def undistributed(layer: Layer) -> Layer:
    return undistributed(layer.layer) if isinstance(layer, TimeDistributed) else layer


def subtree(tree: Any, path: Path) -> Any:
    return functools.reduce(lambda node, name: node.get(name, {}), path, tree)


def placed(tree: Any, path: Path, value: Any) -> Any:
    """`tree` with `value` at `path`. An empty dict there leaves no entry."""
    if not path:
        return value
    inner = placed(tree.get(path[0], {}), path[1:], value)
    return {k: v for k, v in (tree | {path[0]: inner}).items() if not (type(v) is dict and not v)}


def trace(network: Layer, inputs: Any, visit: Visit, masks: Masks = None) -> Any:
    """Send values of any kind through a network. `visit` stands in for each of `single_layers`.

    A value of None means "not known": it may stand for any number of outputs. With `masks`, the
    values must be arrays.
    """
    return trace_with_masks(network, inputs, visit, masks)[0]


def trace_with_masks(network: Layer, inputs: Any, visit: Visit, masks: Masks) -> tuple[Any, Masks]:
    """`trace`, and the masks of the outputs."""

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


def rewritten(network: Layer, change: Callable[[Place, Layer], Layer]) -> Layer:
    """The network with each single layer changed. Names stay, and so does TimeDistributed."""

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
        undistributed(layer)._require_values(*jax.tree.map(np.asarray, inputs))
        moves = undistributed(layer)._only_moves_values
        return layer.apply({}, {}, *inputs, ctx=Context())[0] if moves else None

    with jax.ensure_compile_time_eval():
        trace(network, zero_input_padding(inputs, mask), visit)


@functools.lru_cache(maxsize=64)
def checks_values(network: Layer) -> bool:
    kinds = (type(undistributed(layer)) for _, layer in single_layers(network))
    return any(kind._require_values is not Layer._require_values for kind in kinds)
