"""Gathering the nodes of a Graph, while keeping track of where each axis lies.

NNTrainer's tensors are all B:C:H:W. Here each stays in the layout that its layer gave it, and is
rearranged only for a layer that needs another. So convolutions are channels-last throughout.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer.section import Shape, shown
from nnjax.interop.nntrainer.slots import Slot
from nnjax.nn.layer import renamed

Layout = tuple[int, ...]

C, H, W = 1, 2, 3
STORED, IMAGE, SEQUENCE, VECTOR = (C, H, W), (H, W, C), (H, W), (W,)


class Value(NamedTuple):
    """A tensor in the graph.

    Attributes:
        source: The node or input that gives it.
        shape: Its C:H:W.
        layout: Which of those axes its array has after the batch. The others have size 1.
    """

    source: str
    shape: Shape
    layout: Layout

    def size(self, axis: int) -> int:
        return self.shape[axis - 1]

    def position(self, axis: int) -> int:
        return self.layout.index(axis) + 1

    def resized(self, axis: int, size: int) -> Shape:
        channels, height, width = (size if a == axis else self.size(a) for a in STORED)
        return channels, height, width

    def long_axes(self, layout: Layout = STORED) -> Layout:
        return tuple(axis for axis in layout if self.size(axis) > 1)


def node_name(section: str) -> str:
    """A slash would read as a step of a path. No section's name holds a colon."""
    return section.replace("/", ":")


class Builder:
    """Of the layers that a section adds, one takes its name and the others `section+part`."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.nodes: dict[str, tuple[nn.Layer, tuple[str, ...]]] = {}
        self.slots: dict[str, tuple[Slot, ...]] = {}
        self.section = ""
        self._arranged: dict[tuple[Value, Layout], Value] = {}
        self._distributing = False

    def node(self, layer: nn.Layer, inputs: Iterable[Value], part: str = "") -> str:
        stem = name = node_name(self.section) + (part and f"+{part}")
        number = 0
        while name in self.nodes:
            number += 1
            name = f"{stem}+{number}"
        layer = renamed(layer, name)
        layer = nn.TimeDistributed(layer) if self._distributing else layer
        self.nodes[name] = layer, tuple(x.source for x in inputs)
        return name

    def add(
        self,
        layer: nn.Layer,
        *inputs: Value,
        shape: Shape | None = None,
        layout: Layout | None = None,
        part: str = "",
    ) -> Value:
        """Add a layer with one output. Its shape and layout default to the first input's."""
        name = self.node(layer, inputs, part)
        return Value(name, shape or inputs[0].shape, layout or inputs[0].layout)

    def store(self, *slots: Slot | None) -> None:
        """Note the weights of this section's layer, in stored order."""
        self.slots[self.section] = tuple(slot for slot in slots if slot)

    def arranged(self, x: Value, layout: Layout) -> Value:
        """`x` in this layout. Moving axes of size 1 takes only a reshape."""
        if x.layout == layout:
            return x
        if missing := [axis for axis in x.long_axes() if axis not in layout]:
            wanted = ":".join(name if a in layout else "1" for a, name in enumerate("CHW", 1))
            raise NnjaxError(
                f"an input has shape {shown(x.shape)}, but this layer takes {wanted}. "
                f"Reshape it, so that axis {missing[0]} has size 1."
            )
        if (x, layout) not in self._arranged:
            self._arranged[x, layout] = self._rearranged(x, layout)
        return self._arranged[x, layout]

    def having(self, x: Value, *axes: int) -> Value:
        """`x` with these axes in its array, even if they have size 1."""
        return self.arranged(x, (*(a for a in axes if a not in x.layout), *x.layout))

    def ending_in(self, x: Value, axis: int) -> Value:
        """`x` with this axis last, and no other of size 1."""
        return self.arranged(x, (*(a for a in x.long_axes(x.layout) if a != axis), axis))

    def alike(self, inputs: Sequence[Value], *axes: int) -> list[Value]:
        """The inputs in one layout, which has `axes`. The model's own is the last choice."""
        chosen = next((x.layout for x in inputs if x.layout != STORED), STORED)
        needed = {*axes, *(axis for x in inputs for axis in x.long_axes())}
        layout = (*sorted(needed - set(chosen)), *chosen)
        return [self.arranged(x, layout) for x in inputs]

    def activated(self, x: Value, activation: str) -> Value:
        """An activation becomes part of this section's layer, if that has room for one."""
        if activation == "softmax" and x.layout[-1] != W:
            x = self.ending_in(x, W)
        own = node_name(self.section)
        if x.source == own and (fused := _with_activation(self.nodes[own][0], activation)):
            self.nodes[own] = fused, self.nodes[own][1]
            return x
        return self.add(nn.Activation(activation), x, part="activation" * (own in self.nodes))

    @contextlib.contextmanager
    def distributing(self) -> Iterator[None]:
        """Layers added inside run on each step of a sequence, and values describe one step."""
        outside, self._arranged, self._distributing = self._arranged, {}, True
        yield
        self._arranged, self._distributing = outside, False

    def _rearranged(self, x: Value, layout: Layout) -> Value:
        if x.long_axes(x.layout) != x.long_axes(layout):
            order = (
                *(a for a in x.layout if a not in layout),
                *(a for a in layout if a in x.layout),
            )
            permute = nn.Permute(tuple(map(x.position, order)))
            x = self.add(permute, x, layout=order, part="permute")
        if x.layout == layout:
            return x
        return self.add(nn.Reshape(tuple(map(x.size, layout))), x, layout=layout, part="reshape")


def _with_activation(layer: nn.Layer, activation: str) -> nn.Layer | None:
    if isinstance(layer, nn.TimeDistributed):
        inner = _with_activation(layer.layer, activation)
        return inner and dataclasses.replace(layer, layer=inner)
    if isinstance(layer, nn.FullyConnected | nn.Conv | nn.ConvTranspose | nn.BatchNorm):
        return dataclasses.replace(layer, activation=activation)
    return None
