"""Fusing operators, so that their intermediate results take neither memory nor a pass of their own.

A fused operator keeps its name and its layer, and gains options:
- `input_shape` and `edges`, for a PAD of a convolution's rows and columns.
- `crop`, for a SLICE after a TRANSPOSE_CONV: the first row and column it keeps, and how many.
- `before_table`, for an int8 LOOK_UP after a layer with weights: the tensor and the activation of
  the layer's own result, and the `table`.
- `before_add`, for an ADD after a CONV_2D or FULLY_CONNECTED: the tensor and the activation of the
  first term. The other term becomes a fourth input.

Its output may then have another shape than it computes, with the same values in the same order.
Tables in a row become one, and one that changes nothing becomes a RESHAPE.
An int8 ADD that no layer takes becomes a RESIDUAL_ADD, which has the same short kernel.
"""

import collections
import dataclasses
from typing import Any

import numpy as np

from nnjax.interop.c.operators.residual import is_residual_add
from nnjax.interop.tflite.schema import Program, TfliteOperator, TfliteTensor

_CLAMPS = {"RELU": "relu", "RELU6": "relu6", "RELU_N1_TO_1": "relu_n1_to_1"}
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_WITH_WEIGHTS = (*_CONVOLUTIONS, "TRANSPOSE_CONV", "FULLY_CONNECTED")
_CAN_CLAMP = (*_WITH_WEIGHTS, "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIDUAL_ADD", "ADD", "SUB", "MUL")


def fuse(program: Program) -> Program:
    """Move padding, cropping, activations and residual adds into the operators beside them."""
    graph = _Fuser(program)
    for position, operator in enumerate(program.operators):
        if operator.name in _CONVOLUTIONS:
            _absorb_padding(graph, position)
        elif operator.name in _CLAMPS:
            _fuse_activation(graph, position)
        elif operator.name == "LOOK_UP" and len(operator.inputs) == 2:
            _fuse_table(graph, position)
        elif operator.name == "SLICE":
            _fuse_crop(graph, position)
        elif operator.name == "ADD" and not _fuse_bias(graph, position):
            _fuse_residual(graph, position)
    operators = tuple(graph.operators[position] for position in sorted(graph.operators))
    tensors, subgraphs = tuple(graph.tensors), tuple(map(fuse, program.subgraphs))
    return dataclasses.replace(program, tensors=tensors, operators=operators, subgraphs=subgraphs)


class _Fuser:
    """A program's operators by their positions, while some are merged."""

    def __init__(self, program: Program) -> None:
        self.tensors, self.operators = list(program.tensors), dict(enumerate(program.operators))
        self.writers = {y: at for at, op in self.operators.items() for y in op.outputs}
        read = (x for operator in program.operators for x in operator.inputs)
        self.readers = collections.Counter([*read, *program.outputs])

    def source(self, tensor: int) -> list[int]:
        """The positions of the operator that computes a tensor and of the RESHAPEs that follow.

        There are none if anything else reads a tensor on that way.
        """
        way: list[int] = []
        while self.readers[tensor] == 1 and tensor in self.writers:
            way.insert(0, self.writers[tensor])
            if self.operators[way[0]].name != "RESHAPE":
                return way
            tensor = self.operators[way[0]].inputs[0]
        return []

    def unreshaped(self, tensor: int) -> int:
        while tensor in self.writers and self.operators[self.writers[tensor]].name == "RESHAPE":
            tensor = self.operators[self.writers[tensor]].inputs[0]
        return tensor

    def change(self, position: int, inputs: tuple[int, ...] | None = None, **options: Any) -> None:
        operator = self.operators[position]
        self.operators[position] = dataclasses.replace(
            operator, inputs=inputs or operator.inputs, options={**operator.options, **options}
        )

    def merge(self, way: list[int], last: int) -> None:
        """Let the first operator of a `source` write the output of its reader, which goes."""
        outputs = self.operators[last].outputs
        self.operators[way[0]] = dataclasses.replace(self.operators[way[0]], outputs=outputs)
        self.writers[outputs[0]] = way[0]
        for position in [*way[1:], last]:
            del self.operators[position]


def _absorb_padding(graph: _Fuser, position: int) -> None:
    x, *others = graph.operators[position].inputs
    way = graph.source(x)
    if not way or (pad := graph.operators[way[0]]).name != "PAD":
        return
    padded, shape = graph.tensors[pad.outputs[0]].shape, graph.tensors[x].shape
    edges = _on_axes(np.asarray(graph.tensors[pad.inputs[1]].data).reshape(-1, 2), padded, shape)
    if edges is None or edges[[0, 3]].any():
        return
    for own in way:
        del graph.operators[own]
    options = {"input_shape": (shape - edges.sum(1)).tolist(), "edges": edges[1:3].tolist()}
    graph.change(position, (pad.inputs[0], *others), **options)


def _on_axes(edges: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]) -> np.ndarray | None:
    """A pair of lengths for each axis of `old`, on the axes of `new`.

    There is no answer if an axis whose pair is not zero is split or merged in `new`.
    """
    ends = {(int(np.prod(new[:axis])), n): axis for axis, n in enumerate(new)}
    moved = np.zeros((len(new), 2), int)
    for axis in np.flatnonzero(edges.any(1)):
        key = int(np.prod(old[:axis])), old[axis]
        if key not in ends:
            return None
        moved[ends[key]] = edges[axis]
    return moved


def _fuse_activation(graph: _Fuser, position: int) -> None:
    clamp = graph.operators[position]
    way = graph.source(clamp.inputs[0])
    x, y = graph.tensors[clamp.inputs[0]], graph.tensors[clamp.outputs[0]]
    if not way or not _has_same_quant(x, y):
        return
    producer = graph.operators[way[0]]
    keeps_shape = len(way) == 1 or producer.name not in ("ADD", "SUB", "MUL")
    if producer.name in _CAN_CLAMP and keeps_shape and _is_linear(producer):
        graph.change(way[0], fused_activation_function=_CLAMPS[clamp.name])
        graph.merge(way, position)


def _fuse_table(graph: _Fuser, position: int) -> None:
    look_up = graph.operators[position]
    entries, x, y = (graph.tensors[index] for index in (*look_up.inputs, *look_up.outputs))
    table, way = np.asarray(entries.data).ravel(), graph.source(look_up.inputs[1])
    producer = graph.operators[way[0]] if way else None
    if _has_same_quant(x, y) and np.array_equal(table, range(-128, 128)):
        inputs = look_up.inputs[1:]
        graph.operators[position] = dataclasses.replace(look_up, name="RESHAPE", inputs=inputs)
    elif producer and producer.name == "LOOK_UP":
        first = graph.tensors[producer.inputs[0]]
        both = _looked_up(first.data, table)
        graph.tensors.append(dataclasses.replace(entries, shape=both.shape, data=both))
        graph.change(way[0], (len(graph.tensors) - 1, *producer.inputs[1:]))
        graph.merge(way, position)
    elif producer and producer.name in _WITH_WEIGHTS:
        if y.type != "int8" or "before_add" in producer.options:
            return
        own = producer.options.get("before_table", (x, _activation(producer)))
        if "table" in producer.options:
            table = _looked_up(producer.options["table"], table)
        graph.change(way[0], before_table=own, table=table, fused_activation_function="none")
        graph.merge(way, position)


def _looked_up(values: Any, table: np.ndarray) -> np.ndarray:
    return table[np.asarray(values, int) + 128]


def _fuse_crop(graph: _Fuser, position: int) -> None:
    crop = graph.operators[position]
    way = graph.source(crop.inputs[0])
    x, begin, y = (graph.tensors[index] for index in (*crop.inputs[:2], *crop.outputs))
    if not way or graph.operators[way[0]].name != "TRANSPOSE_CONV" or begin.data is None:
        return
    starts, shape = _transposed_output(graph, graph.operators[way[0]])
    cut = np.stack([begin.data, np.subtract(x.shape, y.shape) - begin.data], 1)
    edges = _on_axes(cut, x.shape, shape)
    if edges is not None and not edges[[0, 3]].any():
        lengths = (shape - edges.sum(1))[1:3]
        graph.change(way[0], crop=((starts + edges[1:3, 0]).tolist(), lengths.tolist()))
        graph.merge(way, position)


def _fuse_bias(graph: _Fuser, position: int) -> bool:
    """Give a float TRANSPOSE_CONV the bias that is added after it."""
    add = graph.operators[position]
    way, bias = graph.source(add.inputs[0]), graph.tensors[add.inputs[1]]
    if not way or bias.data is None or bias.type != "float32":
        return False
    layer = graph.operators[way[0]]
    if layer.name != "TRANSPOSE_CONV" or len(layer.inputs) > 3 or not _is_linear(layer):
        return False
    _, shape = _transposed_output(graph, layer)
    if not bias.size == bias.shape[-1] == shape[3] == graph.tensors[add.inputs[0]].shape[-1]:
        return False
    graph.change(way[0], (*layer.inputs, add.inputs[1]), fused_activation_function=_activation(add))
    graph.merge(way, position)
    return True


def _fuse_residual(graph: _Fuser, position: int) -> None:
    add = graph.operators[position]
    a, b, y = (graph.tensors[index] for index in (*add.inputs, *add.outputs))
    if not is_residual_add(a, b, y):
        return
    # Only the later term's operator has the other term at hand.
    residual, last = sorted(add.inputs, key=lambda x: graph.writers.get(graph.unreshaped(x), -1))
    way = graph.source(last)
    layer = graph.operators[way[0]] if way else add
    if layer.name in ("CONV_2D", "FULLY_CONNECTED") and "before_add" not in layer.options:
        own = graph.tensors[layer.outputs[0]], _activation(layer)
        base = graph.unreshaped(residual)
        graph.readers[base] += base != residual
        inputs = (*layer.inputs, base)
        graph.change(way[0], inputs, before_add=own, fused_activation_function=_activation(add))
        graph.merge(way, position)
    elif y.type == "int8":
        graph.operators[position] = dataclasses.replace(add, name="RESIDUAL_ADD")


def _transposed_output(graph: _Fuser, layer: TfliteOperator) -> tuple[np.ndarray, tuple[int, ...]]:
    """The first row and column that a TRANSPOSE_CONV keeps, and the shape of what it keeps."""
    batch, *lengths, units = np.asarray(graph.tensors[layer.inputs[0]].data).tolist()
    starts, lengths = layer.options.get("crop", ((0, 0), lengths))
    return np.array(starts), (batch, *lengths, units)


def _activation(operator: TfliteOperator) -> str:
    return operator.options.get("fused_activation_function", "none")


def _is_linear(operator: TfliteOperator) -> bool:
    return _activation(operator) == "none" and "table" not in operator.options


def _has_same_quant(x: TfliteTensor, y: TfliteTensor) -> bool:
    pairs = (x.scales, y.scales), (x.zero_points, y.zero_points)
    return x.type == y.type and all(np.array_equal(np.asarray(a), np.asarray(b)) for a, b in pairs)
