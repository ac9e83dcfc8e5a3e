"""The operators that move values without computing any."""

import math
from typing import Any

import numpy as np

from nnjax.interop.c.ir import Array, Buffer, Call, Constant
from nnjax.interop.tflite.schema import Program, TfliteOperator


def contiguous_start(graph: Program, operator: TfliteOperator) -> int | None:
    """Where an operator's output starts in its input, if it is just a run of that."""
    if operator.name == "RESHAPE":
        return 0
    if operator.name != "SLICE":
        return None
    x, begin = (graph.tensors[index] for index in operator.inputs[:2])
    shape = graph.tensors[operator.outputs[0]].shape
    first = next((axis for axis, n in enumerate(shape) if n > 1), len(shape))
    if begin.data is None or shape[first + 1 :] != x.shape[first + 1 :]:
        return None
    return sum(int(i) * math.prod(x.shape[axis + 1 :]) for axis, i in enumerate(begin.data))


def copy(source: Array, destination: Buffer) -> Call:
    if isinstance(source, Constant) and len(np.unique(source.values)) == 1:
        return fill(destination, source.values.flat[0])
    return Call(f"copy_{destination.dtype}", [source, destination, destination.size])


def fill(buffer: Buffer, value: Any) -> Call:
    return Call(f"fill_{buffer.dtype}", [buffer, buffer.size, np.dtype(buffer.dtype).type(value)])
