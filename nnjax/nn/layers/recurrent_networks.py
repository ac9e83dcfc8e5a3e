"""The networks of primitive layers that recurrent layers and cells expand into.

In an int8 model, their inputs and outputs have 8 bits, and their gates and state have 16.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import Layer
from nnjax.nn.layers.arithmetic import Add, Maximum, Minimum, Multiply, Subtract
from nnjax.nn.layers.dense import FullyConnected
from nnjax.nn.layers.elementwise import Activation, Constant, Dropout
from nnjax.nn.layers.requantize import Requantize
from nnjax.nn.layers.shaping import Concatenate, Split
from nnjax.nn.scan import Scan
from nnjax.ops import cells


class _Nodes(list[Node]):
    def add(self, name: str, layer: Layer, *inputs: str) -> str:
        self.append(Node(layer, inputs, name=name))
        return name

    def split(self, name: str, parts: int | tuple[int, ...], x: str) -> list[str]:
        self.add(name, Split(parts), x)
        return [f"{name}/{i}" for i in range(parts if isinstance(parts, int) else len(parts))]


class Step(NamedTuple):
    """One step of a recurrent layer."""

    cell: cells.Cell
    units: int
    use_bias: bool
    use_recurrent_bias: bool

    @property
    def states(self) -> tuple[str, ...]:
        return ("h", "c")[: self.cell.states]

    def weights(self) -> dict[str, tuple[str, slice]]:
        """For each weight of the network, the layer's weight that it is, and which columns."""
        whole, gates = slice(None), 2 * self.units
        parts = {"weight": ("", whole), "recurrent_weight": ("recurrent_", whole)}
        if isinstance(self.cell, cells.GruResetBefore):
            parts["recurrent_weight"] = "recurrent_", slice(gates)
            parts["candidate_weight"] = "recurrent_", slice(gates, None)
        return {
            f"{layer}/{role}": (kind + role, columns)
            for layer, (kind, columns) in parts.items()
            for role in ("weight", "bias")
        }

    def add_to(self, nodes: _Nodes, x: str, old: Sequence[str]) -> list[str]:
        """Add the layers from x and the old state to the new state."""
        x = nodes.add("wide_input", Requantize(wide=True), x)
        h = nodes.add("old_h", Requantize(wide=True), old[0])
        width = self.cell.gates * self.units
        products = nodes.add("weight", FullyConnected(width, use_bias=self.use_bias), x)
        if isinstance(self.cell, cells.Gru | cells.GruResetBefore):
            return [self._gru(nodes, self.cell, products, h)]
        recurrent = self._recurrent(nodes, "recurrent_weight", width, h)
        sums = nodes.add("sums", Add(), products, recurrent)
        if isinstance(self.cell, cells.Lstm):
            return self._lstm(nodes, self.cell, sums, old[1])
        return [nodes.add("new_h", Activation(self.cell.activation), sums)]

    def _recurrent(self, nodes: _Nodes, name: str, width: int, h: str) -> str:
        return nodes.add(name, FullyConnected(width, use_bias=self.use_recurrent_bias), h)

    def _lstm(self, nodes: _Nodes, cell: cells.Lstm, sums: str, c: str) -> list[str]:
        gate, activation = Activation(cell.gate_activation), Activation(cell.activation)
        names = "input_gate", "forget_gate", "candidate", "output_gate"
        layers = gate, gate, activation, gate
        i, f, g, o = map(nodes.add, names, layers, nodes.split("parts", 4, sums))
        kept, added = nodes.add("kept", Multiply(), f, c), nodes.add("added", Multiply(), i, g)
        c = nodes.add("new_c", Add(), kept, added)
        if clip := cell.cell_clip:
            c = nodes.add("capped_c", Minimum(), c, nodes.add("most", Constant(clip), sums))
            c = nodes.add("clipped_c", Maximum(), c, nodes.add("least", Constant(-clip), sums))
        return [nodes.add("new_h", Multiply(), o, nodes.add("activated_c", activation, c)), c]

    def _gru(
        self, nodes: _Nodes, cell: cells.Gru | cells.GruResetBefore, products: str, h: str
    ) -> str:
        units, resets_after = self.units, isinstance(cell, cells.Gru)
        x_gates, x_g = nodes.split("input_parts", (2 * units, units), products)
        h_gates = self._recurrent(nodes, "recurrent_weight", (2 + resets_after) * units, h)
        if resets_after:
            h_gates, h_g = nodes.split("recurrent_parts", (2 * units, units), h_gates)
        sums = nodes.add("gate_sums", Add(), x_gates, h_gates)
        z, r = nodes.split("parts", 2, nodes.add("gates", Activation(cell.gate_activation), sums))
        reset = nodes.add("reset", Multiply(), r, h_g if resets_after else h)
        if not resets_after:
            reset = self._recurrent(nodes, "candidate_weight", units, reset)
        sums = nodes.add("candidate_sums", Add(), x_g, reset)
        g = nodes.add("candidate", Activation(cell.activation), sums)
        kept = nodes.add("kept", Multiply(), z, nodes.add("difference", Subtract(), h, g))
        return nodes.add("new_h", Add(), g, kept)


def one_step(step: Step, has_state: bool) -> Graph:
    """A cell: from x and the state, if it is given, to the next state."""
    nodes, old = _Nodes(), step.states
    x = nodes.add("narrow_input", Requantize(), "input")
    if not has_state:
        old = (nodes.add("zeros", Constant(0, (step.units,)), x),) * len(old)
    new = step.add_to(nodes, x, old)
    return Graph(*nodes, input_names=("input", *step.states * has_state), outputs=new)


def all_steps(
    step: Step,
    has_state: bool,
    *,
    return_sequences: bool,
    return_state: bool,
    bidirectional: bool,
    dropout: float,
) -> Graph:
    """A recurrent layer: a `Scan` for each direction, named `forward` and `reverse`."""
    body = _Nodes()
    h, *c = step.add_to(body, "input", step.states)
    if has_state and isinstance(step.cell, cells.Elman):
        h = body.add("rescaled_h", Requantize(wide=True), h)  # the given h may exceed tanh's range
    h = body.add("dropout", Dropout(dropout), h) if dropout else h
    y = body.add("output", Requantize(), h) if return_sequences else h
    network = Graph(*body, input_names=("input", *step.states), outputs=(y, h, *c))

    nodes, sides = _Nodes(), ("forward", "reverse")[: 1 + bidirectional]
    x, starts = nodes.add("narrow_input", Requantize(), "input"), []
    for name in step.states * has_state:
        start = nodes.add(f"first_{name}", Requantize(wide=True), name)
        starts.append(nodes.split(f"{start}_halves", 2, start) if bidirectional else [start])
    for i, side in enumerate(sides):
        scan = Scan(network, (step.units,) * len(step.states), reverse=bool(i))
        nodes.add(side, scan, x, *(halves[i] for halves in starts))

    def output(name: str, position: int, wide: bool) -> str:
        halves = [f"{side}/{position}" for side in sides]
        whole = nodes.add(f"joined_{name}", Concatenate(), *halves) if bidirectional else halves[0]
        return nodes.add(name, Requantize(wide), whole)

    outputs = [output("output", 0 if return_sequences else 1, wide=False)]
    for position, name in enumerate(step.states * return_state, 1):
        outputs.append(output(f"last_{name}", position, wide=True))
    return Graph(*nodes, input_names=("input", *step.states * has_state), outputs=outputs)
