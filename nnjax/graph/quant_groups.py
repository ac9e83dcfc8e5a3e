"""Groups of tensors that must share a scale and zero point, and how each group gets them."""

import functools
from collections.abc import Collection, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nnjax import host, nn
from nnjax.graph.ir import FlatGraph, Op
from nnjax.nn.layer import State
from nnjax.nn.layers.requantize import is_wide
from nnjax.nn.quantized.ranges import Ends, quant_for_range, widen_quant
from nnjax.patterns import KeyPath, subtree, with_subtree


class Observer(NamedTuple):
    """The entry in a quantised layer's state with one tensor's range, scale and zero point."""

    path: KeyPath
    layer: nn.Quantized

    @property
    def dtype(self) -> str:
        return self.layer.dtype_of(self.path[-1])

    @property
    def is_imposed(self) -> bool:
        """Whether the operator dictates its quantisation parameters, as a softmax does."""
        return self.path[-1] == "activated" and self.layer.fixed_output is not None

    @property
    def is_pinned(self) -> bool:
        """Whether training keeps the range fixed: by request, or because callers depend on it."""
        layer, name = self.layer, self.path[-1]
        is_first = name.startswith(("input", "source")) or isinstance(layer.layer, nn.Standardize)
        is_last = name == layer.tensor_names(1)[-1]
        is_at_boundary = (layer.takes_codes and is_first) or (layer.gives_codes and is_last)
        return self.is_imposed or layer.ranges == "fixed" or is_at_boundary


class QuantGroup(NamedTuple):
    """Tensors with one scale and zero point, which must cover the ranges of the `sources`."""

    members: tuple[Observer, ...]
    sources: tuple[Observer, ...]


def observers(op: Op) -> list[Observer]:
    """The observers of a quantised op: one for each input, then one for each computed tensor."""
    if not op.quantized:
        return []
    names = op.quantized.tensor_names(len(op.inputs))
    return [Observer((*op.owner, name), op.quantized) for name in names]


def arrivals(op: Op) -> list[Observer]:
    """The observer in which each input arrives: its own, unless it is requantised first."""
    if not op.quantized:
        return []
    names = map(op.quantized.arrival, range(len(op.inputs)))
    return [Observer((*op.owner, name), op.quantized) for name in names]


def quant_groups(graph: FlatGraph) -> list[QuantGroup]:
    """Group each quantised output with the inputs that read it, by union-find."""
    leaders: dict[Hashable, Hashable] = {}
    found: dict[KeyPath, Observer] = {}
    sources: set[KeyPath] = set()

    def leader(key: Hashable) -> Hashable:
        while leaders.get(key, key) != key:
            key = leaders[key]
        return key

    def join(a: Hashable, b: Hashable) -> None:
        leaders[leader(a)] = leader(b)

    def is_imposed(path: KeyPath) -> bool:
        return any(o.is_imposed and leader(o.path) == leader(path) for o in found.values())

    for op in graph:
        if not op.quantized:
            continue
        own = observers(op)
        found.update({observer.path: observer for observer in own + arrivals(op)})
        inputs = op.inputs if op.quantized.quantizes_inputs else ()
        shares = bool(inputs) and op.quantized.operator(len(inputs)).shares
        # Its scale must also cover other values: another input's, or those of a loop's state.
        needs_room = shares and (len(inputs) > 1 or is_wide(op.layer))
        sources.update(observer.path for observer in own[len(inputs) :] if not shares)
        for observer, arrival, x in zip(own, arrivals(op), map(graph.origin, inputs), strict=False):
            producer, is_requantized = graph.producer(x), arrival.path != observer.path
            before = observers(producer)[-1] if producer and producer.quantized else None
            if before is None:  # floats are quantised once, for all that read them
                join(arrival.path, (producer or x, arrival.dtype))
                sources.add(arrival.path)
            elif before.dtype != arrival.dtype or (
                needs_room and not is_requantized and is_imposed(before.path)
            ):
                sources.add(arrival.path)
            else:
                join(arrival.path, before.path)
            if is_requantized:
                sources.add(observer.path)
            if shares:
                join(observer.path, own[-1].path)
    for first, last in graph.loops.items():  # a loop carries its state in one scale
        for pair in zip(graph.ops[first].inputs[1:], last.inputs[1:], strict=False):
            producers = (graph.producer(graph.origin(x)) for x in pair)
            both = [observers(op)[-1] for op in producers if op and op.quantized]
            if len(both) == 2 and both[0].dtype == both[1].dtype:
                join(both[0].path, both[1].path)
    members: dict[Hashable, list[Observer]] = {}
    for path, observer in found.items():
        members.setdefault(leader(path), []).append(observer)
    return [
        QuantGroup(tuple(group), tuple(o for o in group if o.path in sources))
        for group in members.values()
    ]


def with_quant_params(
    state: State, groups: list[QuantGroup], settled: Collection[KeyPath] = ()
) -> State:
    """The state with each group's scale and zero point computed from the ranges of its sources.

    The `settled` layers were quantised earlier. A group takes their scale, if they agree on one.
    """
    for group in groups:
        imposed = [subtree(state, o.path) for o in group.members if o.is_imposed]
        earlier = [subtree(state, o.path) for o in group.members if o.path[:-1] in settled]
        if len({(float(own["scale"]), int(own["zero_point"])) for own in earlier}) == 1:
            imposed += earlier
        dtype = group.members[0].dtype
        quant = imposed[0] if imposed else quant_for_range(*_ends(state, group), dtype)
        for path, _ in group.members:
            own = subtree(state, path) | {key: quant[key] for key in ("scale", "zero_point")}
            state = with_subtree(state, path, own)
    return state


def widen_ranges(groups: list[QuantGroup], old: State, seen: State, widens: jax.Array) -> State:
    """The state `seen` in a training step, with ranges that cover its extremes if `widens`.

    Otherwise the ranges are the `old` ones, as pinned ones always are.
    """
    state = seen
    for group in groups:
        first, is_free = group.members[0], not any(o.is_pinned for o in group.members)
        if is_free:
            ends = _ends(old, group), _ends(seen, group)
            quant = widen_quant(subtree(old, first.path), *ends, first.dtype)
        for path, _ in group.members:
            own = subtree(old, path)
            if is_free:
                wider = subtree(seen, path) | quant
                own = jax.tree.map(functools.partial(jnp.where, widens), wider, own)
            state = with_subtree(state, path, own)
    return state


def _ends(state: State, group: QuantGroup) -> Ends:
    ranges = [subtree(state, observer.path) for observer in group.sources]
    return _outermost([own["low"] for own in ranges], [own["high"] for own in ranges])


@host.numpy_if_small
def _outermost(lows: list[jax.Array], highs: list[jax.Array]) -> Ends:
    xp = host.namespace(lows, highs)
    return functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs)
