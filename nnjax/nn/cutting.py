"""Cutting a network off after one of its layers, and putting a layer on one of its inputs."""

import dataclasses
from collections.abc import Iterator, Mapping

from nnjax.errors import NnjaxError, listing, unknown
from nnjax.nn.containers import Container, Sequential
from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import Layer, layer_name, renamed
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.patterns import KeyPath


def find_layer(network: Layer, name: str) -> KeyPath:
    """The path of the layer or nested network with this full name, or this unique end of one."""
    paths = {"/".join(path): path for path in _paths(network)} or {layer_name(network): ()}
    found = [name] if str(name) in paths else [own for own in paths if own.endswith(f"/{name}")]
    if not found:
        raise unknown("layer", name, paths)
    if len(found) > 1:
        raise NnjaxError(
            f"{name!r} could be any of the layers {listing(found)}. Give one of these."
        )
    return paths[found[0]]


def cut(network: Layer, path: KeyPath) -> tuple[Layer, dict[KeyPath, KeyPath]]:
    """Keep only what the layer at `path` needs, and make its output the network's.

    Returns:
        The network, in which all layers keep their names; and for each part that it keeps whole,
        the path of its weights in the new network and in the old one.
    """
    if not path:
        return network, {(): ()}
    if isinstance(network, TimeDistributed):
        inner, inner_moves = cut(network.layer, path)
        return dataclasses.replace(network, layer=inner), inner_moves
    if type(network).apply is not Container.apply or not isinstance(network, Sequential | Graph):
        raise NnjaxError(
            f"{type(network).__name__} has an apply of its own, and so cannot be cut. Name the "
            "whole of it, or build it as an nn.Graph."
        )
    name, members = path[0], network._chain()
    last, inner_moves = cut(members[name], path[1:])
    if isinstance(network, Graph):
        first: Layer = network._ending_in(name, last)
    else:
        before = list(members)[: list(members).index(name)]
        first = network._with_members(_named({own: members[own] for own in before} | {name: last}))
    moves: dict[KeyPath, KeyPath] = {
        (own,): (network._owner(own),) for own in first._chain() if first._owner(own) == own != name
    }
    if first._owner(name) == name:
        moves |= {(name, *new): (network._owner(name), *old) for new, old in inner_moves.items()}
    return first, moves


def _paths(network: Layer, path: KeyPath = ()) -> Iterator[KeyPath]:
    for name, member in network._chain().items():
        yield (*path, name)
        yield from _paths(member, (*path, name))


def _named(members: Mapping[str, Layer]) -> dict[str, Layer]:
    return {name: renamed(layer, name) for name, layer in members.items()}


def with_input_layer(network: Layer, position: int, inputs: int, layer: Layer) -> Layer | None:
    """The network with a named layer on one of its inputs. None if that would change any name."""
    if type(network) is Sequential and inputs == 1:
        members = (renamed(member, name) for name, member in network._chain().items())
        return Sequential(layer, *members, name=network.name)
    if type(network) is not Graph or len(network.input_names) != inputs:
        return None
    old, new = network.input_names[position], str(layer._given_name())
    nodes = (
        Node(
            member,
            tuple(new if source == old else source for source in sources),
            shares=None if owner == name else owner,
            name=name,
        )
        for name, (member, sources, owner) in network._wiring.items()
    )
    ends = {"input_names": network.input_names, "outputs": network._outputs}
    return Graph(Node(layer, old, name=new), *nodes, **ends, name=network.name)
