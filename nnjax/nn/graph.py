"""Layers wired by name: branches, several inputs and outputs, and shared weights."""

import dataclasses
import functools
import graphlib
import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from nnjax.errors import NnjaxError, listing, located, require_choice
from nnjax.nn.adapters import as_layer
from nnjax.nn.containers import Container, Sequential, as_input_masks, as_inputs, by_name
from nnjax.nn.layer import Call, Layer, Params, State, renamed, split_activation
from nnjax.ops.masks import Masks, are_several
from nnjax.ops.packing import align_steps

Names = str | tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Node(Layer):
    """A layer of a `Graph`, with its wiring. Its name is the layer's, unless it has its own.

    Attributes:
        layer: A layer, a network or a function. With `shares`, the default is that node's.
        inputs: Names of other nodes or of the graph's inputs. `name/1` picks one of several
            outputs, by position or key. The default is the node listed before.
        shares: The name of the node whose weights and state this one uses.
    """

    layer: Any = None
    inputs: Names | None = None
    shares: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.layer is not None or self.shares is None:
            object.__setattr__(self, "layer", as_layer(self.layer))
        if self.inputs is not None:
            object.__setattr__(self, "inputs", _names("inputs", self.inputs))
        if not isinstance(self.shares, str | None):
            raise NnjaxError(f"shares is {self.shares!r}. Give the name of one other layer.")

    def init(self, key: jax.Array, *inputs: Any) -> tuple[Params, State]:
        raise NnjaxError("a Node names its inputs, which only a Graph can give it. Use a Graph.")

    def _given_name(self) -> str | None:
        return self.layer._given_name() if self.name is None and self.layer else self.name

    def _default_name(self) -> str:
        return self.layer._default_name() if self.layer else f"{self.shares}_again"


class _Wired(NamedTuple):
    layer: Layer
    inputs: tuple[str, ...]
    owner: str


@dataclasses.dataclass(frozen=True, init=False)
class Graph(Container):
    """Layers that take their inputs by name. Params and state are dicts by layer name.

    Attributes:
        layers: `Node`s, in any order. A plain layer takes the output of the one listed before it.
        input_names: A name for each input of the graph.
        outputs: The name whose value it gives, or several for a tuple. The default is the last.

    >>> from nnjax import Model, nn
    >>> block = Graph(nn.FullyConnected(3, name="branch"), Node(nn.Add(), ["input", "branch"]))
    >>> Model.create(block, jax.numpy.ones((1, 3))).params["branch"]["weight"].shape
    (3, 3)
    """

    layers: tuple[Layer, ...]
    input_names: Names = "input"
    outputs: Names | None = None

    def __init__(
        self,
        *layers: Any,
        input_names: str | Sequence[str] = "input",
        outputs: str | Sequence[str] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(outputs, str | None):
            outputs = _names("outputs", outputs)
            outputs = outputs if len(outputs) > 1 else outputs[0]
        input_names = _names("input_names", input_names)
        self._set_members(layers, input_names=input_names, outputs=outputs, name=name)

    @functools.cached_property
    def _listed(self) -> dict[str, Layer]:
        return by_name(self.layers, taken=self.input_names)

    @property
    def _outputs(self) -> tuple[str, ...]:
        return _names("outputs", self.outputs or list(self._listed)[-1])

    @functools.cached_property
    def _wiring(self) -> dict[str, _Wired]:
        """The nodes in the order in which they run."""
        wiring, before = {}, tuple(self.input_names)
        known = dict.fromkeys([*self.input_names, *self._listed])
        for name, layer in self._listed.items():
            node = layer if isinstance(layer, Node) else Node(layer)
            with located(name):
                owner, shared = self._shared(name)
                wiring[name] = _Wired(node.layer or shared, tuple(node.inputs or before), owner)
                for source in _sources(wiring[name].inputs):
                    require_choice("input", source, known)
            before = (name,)
        for source in _sources(self._outputs):
            require_choice("output", source, known)
        wiring = {name: wiring[name] for name in _running_order(wiring)}
        used = {*_sources(self._outputs), *(s for n in wiring.values() for s in _sources(n.inputs))}
        for name in wiring:
            if name not in used:
                raise NnjaxError(
                    f"{name}: nothing takes its output. Name it in another layer's inputs or in "
                    "the outputs, or remove it."
                )
        return wiring

    def _shared(self, name: str) -> tuple[str, Layer]:
        """The node that holds the weights of this one, and its layer."""
        seen = [name]
        while isinstance(node := self._listed[seen[-1]], Node) and node.shares is not None:
            require_choice("layer to share", node.shares, self._listed)
            if node.shares in seen:
                raise NnjaxError(
                    f"the weights of {listing(seen)} are shared in a circle. "
                    "Leave `shares` out of the one that holds them."
                )
            seen.append(node.shares)
        return seen[-1], node.layer if isinstance(node, Node) else node

    def _chain(self) -> Mapping[str, Layer]:
        return {name: node.layer for name, node in self._wiring.items()}

    def _owner(self, member: str) -> str:
        return self._wiring[member].owner

    def _flow(self, inputs: Any, masks: Masks, call: Call) -> tuple[Any, Masks]:
        names = self.input_names
        unknown = inputs is None or (len(inputs) == 1 and inputs[0] is None)
        if not unknown and len(inputs) != len(names):
            raise NnjaxError(
                f"the graph names {len(names)} inputs ({listing(names)}), but was given "
                f"{len(inputs)}. Give one for each of its input_names."
            )
        values = {
            name: (None if unknown else inputs[i], masks[i] if are_several(masks) else masks)
            for i, name in enumerate(names)
        }
        for name, node in self._wiring.items():
            with located(name):
                given, given_masks = _gather(values, node.inputs)
                aligned = align_steps(as_inputs(given), as_input_masks(given_masks))
                values[name] = call(name, *aligned)
        with located("outputs"):
            return _gather(values, self._outputs)

    def _with_members(self, members: Mapping[str, Layer]) -> Layer:
        def placed(name: str, old: Layer) -> Layer:
            # A node without a layer of its own would follow a change in the one that it shares.
            if all(members[own] == self._wiring[own].layer for own in (name, self._owner(name))):
                return renamed(old, name)
            node = old if isinstance(old, Node) else Node(old)
            return dataclasses.replace(node, layer=members[name], name=name)

        return self._with_layers(placed(name, old) for name, old in self._listed.items())

    def _ending_in(self, name: str, layer: Layer) -> "Graph":
        """The nodes that `name` depends on, and then `layer` in its place as the output."""
        needed = {name}
        for own, node in reversed(self._wiring.items()):
            needed.update(_sources(node.inputs) if own in needed else ())
        kept = {own: node for own, node in self._wiring.items() if own in needed}
        # Weights whose owner is cut off pass to the first node that shares them.
        owners = {node.owner: own for own, node in reversed(kept.items())} | {
            own: own for own, node in kept.items() if node.owner == own
        }
        sharing = [own for own, node in kept.items() if node.owner == kept[name].owner]
        if len(sharing) > 1 and layer is not kept[name].layer:
            raise NnjaxError(
                f"{listing(sharing)} share their weights, so {name} cannot be cut. Name all of it."
            )
        kept[name] = kept[name]._replace(layer=layer)
        nodes = (
            Node(new, inputs, shares=None if owners[owner] == own else owners[owner], name=own)
            for own, (new, inputs, owner) in kept.items()
        )
        return Graph(*nodes, input_names=self.input_names, outputs=name, name=self.name)

    def _without_activation(self) -> tuple[Layer, str | None]:
        return self._without_activation_of(self._outputs[0] if len(self._outputs) == 1 else None)

    def _without_activation_at(self, output: int) -> tuple[Layer, str | None]:
        ends = self._outputs
        return self._without_activation_of(ends[output] if len(ends) > 1 else f"{ends[0]}/{output}")

    def _without_activation_of(self, reference: str | None) -> tuple[Layer, str | None]:
        name, _, part = (reference or "").partition("/")
        uses = [*self._outputs, *(use for node in self._wiring.values() for use in node.inputs)]
        if name not in self._wiring or sum(use in (name, reference) for use in uses) > 1:
            return self, None  # whatever else takes this output needs it as it is
        layer = self._wiring[name].layer
        layer, activation = split_activation(layer, int(part) if part.isdigit() else None)
        return self._with_members({**self._chain(), name: layer}), activation


def _names(setting: str, names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, list | tuple) else (names,)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise NnjaxError(f"{setting} is {names!r}. Give a name, or a list of names.")
    return listed


def _sources(references: Sequence[str]) -> list[str]:
    return [reference.partition("/")[0] for reference in references]


def _running_order(wiring: Mapping[str, _Wired]) -> list[str]:
    """Sort the nodes topologically, keeping the listed order wherever possible."""
    needs = {name: wiring.keys() & _sources(node.inputs) for name, node in wiring.items()}
    sorter, position = graphlib.TopologicalSorter(needs), {n: i for i, n in enumerate(wiring)}
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise NnjaxError(
            f"the layers form a cycle: {' -> '.join(error.args[1])}. Change the inputs of one."
        ) from None
    order: list[str] = []
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (position[name], name))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return order


def _gather(values: Mapping[str, Any], references: Sequence[str]) -> tuple[Any, Masks]:
    """The value and masks that one name stands for; for several, a tuple of each."""
    picked = [_pick(values, reference) for reference in references]
    if len(picked) == 1:
        return picked[0]
    for reference, (value, _) in zip(references, picked, strict=True):
        if type(value) is tuple:
            raise NnjaxError(f"{reference} has {len(value)} outputs. Pick one, as {reference}/0.")
    parts, masks = zip(*picked, strict=True)
    return parts, masks if jax.tree.leaves(masks) else None


def _pick(values: Mapping[str, Any], reference: str) -> tuple[Any, Masks]:
    name, *path = reference.split("/")
    value, masks = values[name]
    for step in path:
        if hasattr(value, "shape"):
            raise NnjaxError(f"{reference} picks from a single output. Write just {name}.")
        value, masks = _part(value, step, name), _part(masks, step, name)
    return value, masks


def _part(whole: Any, step: str, name: str) -> Any:
    """Pick a part of a tuple or dict. Anything else, such as one mask, holds for all parts."""
    if not isinstance(whole, tuple | dict):
        return whole
    parts = whole if isinstance(whole, dict) else {str(i): part for i, part in enumerate(whole)}
    require_choice(f"output of {name}", step, parts)
    return parts[step]


def can_append_to(network: Layer) -> bool:
    """Whether `append_layer` applies. A user's subclass may do more than run its members."""
    return type(network) in (Sequential, Graph)


def append_layer(network: Layer, layer: Layer, output: int | None, outputs: int) -> Layer:
    """Add a layer after a network's only output, or after number `output` of its `outputs`.

    Its layers keep their names, and its other outputs their last activations.
    """
    if isinstance(network, Graph):
        ends = list(network._outputs)
        if len(ends) < outputs:  # one member gives them all
            ends = [f"{ends[0]}/{i}" for i in range(outputs)]
        taken = {*network._chain(), *network.input_names}
        stems = (f"{layer.type_name}_{n}" if n else layer.type_name for n in range(len(taken) + 1))
        name = next(name for name in stems if name not in taken)
        node, ends[output or 0] = Node(layer, ends[output or 0], name=name), name
        return Graph(
            *network.layers, node, input_names=network.input_names, outputs=ends, name=network.name
        )
    assert isinstance(network, Sequential)
    *before, last = network.layers
    if output is None:
        return network._with_layers([*before, last, layer])
    if can_append_to(last):
        return network._with_layers([*before, append_layer(last, layer, output, outputs)])
    names = [f"output_{i}" for i in range(outputs)]
    ends = [layer.type_name if i == output else name for i, name in enumerate(names)]
    routing = Graph(Node(layer, names[output]), input_names=names, outputs=ends)
    return network._with_layers([*before, last, routing])
