"""The operators that move values without computing any."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjax.interop.c.ir import Array, Buffer, Call, ConstantArray, Step, Struct
from nnjax.interop.c.operation import Operation
from nnjax.interop.c.operators.grid import Shape, Strided, broadcast, over_grid, strides_of
from nnjax.interop.tflite.schema import Program, TfliteOperator
from nnjax.ops.resizing import block_layout
from nnjax.targets.arithmetic import resizing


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
    return _offset(begin.data, x.shape)


def copy(source: Array, destination: Buffer) -> Call:
    if isinstance(source, ConstantArray) and len(np.unique(source.values)) == 1:
        return fill(destination, source.values.flat[0])
    return Call(f"copy_{destination.dtype}", [source, destination, destination.size])


def fill(buffer: Buffer, value: Any) -> Call:
    return Call(f"fill_{buffer.dtype}", [buffer, buffer.size, np.dtype(buffer.dtype).type(value)])


def transposed(x: Array, shape: Shape, order: Shape, y: Buffer) -> Step:
    sizes, strides = ([own[axis] for axis in order] for own in (shape, strides_of(shape)))
    return _strided_copy(sizes, Strided(x, strides), Strided(y, strides_of(sizes)))


def transpose(op: Operation) -> Iterator[Step]:
    x, order = op.inputs
    yield transposed(x.array, x.shape, order.data.tolist(), op.output.buffer)


def depth_to_space(op: Operation) -> Iterator[Step]:
    (x,) = op.inputs
    blocks, order, _ = block_layout(x.shape, (op.options["block_size"],) * 2)
    yield transposed(x.array, blocks, order, op.output.buffer)


def slice_(op: Operation) -> Iterator[Step]:
    (x, begin, *rest), y = op.inputs, op.output
    steps = rest[1].data if op.name == "STRIDED_SLICE" else 1
    strides = (np.array(strides_of(x.shape)) * steps).tolist()
    source = Strided(x.array, strides, _offset(begin.data, x.shape))
    yield _strided_copy(y.shape, source, Strided(y.array, strides_of(y.shape)))


def pad(op: Operation) -> Iterator[Step]:
    (x, widths), y = op.inputs, op.output
    yield fill(y.buffer, y.zero_point)
    inside = Strided(y.array, strides_of(y.shape), _offset(widths.data[:, 0], y.shape))
    yield _strided_copy(x.shape, Strided(x.array, strides_of(x.shape)), inside)


def concatenation(op: Operation) -> Iterator[Step]:
    y, axis, start = op.output, op.options["axis"], 0
    strides = strides_of(y.shape)
    for x in op.inputs:
        if math.prod(y.shape[:axis]) == 1:
            yield copy(x.array, y.buffer.part(start, x.size))
        else:
            source = Strided(x.array, strides_of(x.shape))
            yield _strided_copy(x.shape, source, Strided(y.array, strides, start))
        start += x.shape[axis] * strides[axis]


def gather(op: Operation) -> Iterator[Step]:
    """A third input holds the factors of a table whose rows are packed int4 codes."""
    (x, indices, factors, *_), y = (*op.inputs, None), op.output
    axis, arguments = op.options.get("axis", 0), [x.array, indices.array, y.array]
    if factors:
        kernel = f"gather_packed_{y.dtype}"
        arguments += [x.shape[0], indices.size, y.shape[-1]]
        arguments += [factors.array, int(factors.size > 1), y.zero_point]
    else:
        kernel, inner = f"gather_{x.dtype}", math.prod(x.shape[axis + 1 :])
        arguments += [math.prod(x.shape[:axis]), x.shape[axis], indices.size, inner]
    yield Call(kernel, arguments, error=None if indices.is_constant else "bad_index")


def select(op: Operation) -> Iterator[Step]:
    y, names = op.output, ("condition", "a", "b")
    arrays = {name: broadcast(x, len(y.shape)) for name, x in zip(names, op.inputs, strict=True)}
    params = Struct("select_params_t", {})
    yield over_grid(f"select_{y.dtype}", params, y.shape, arrays, y.buffer, in_place=True)


def resize(op: Operation) -> Iterator[Step]:
    x, y = op.inputs[0], op.output
    coordinates = "half_pixel" if op.options["half_pixel_centers"] else "asymmetric"
    coordinates = "align_corners" if op.options["align_corners"] else coordinates
    method = "linear" if op.name == "RESIZE_BILINEAR" else "nearest"

    def taps(role: str, length: int, size: int) -> Struct:
        fields: dict[str, Any] = {"high": None, "weights": None, "length": length, "size": size}
        if method == "nearest":
            low = resizing.nearest_cells(length, size, coordinates)
        else:
            find = resizing.fixed_point_taps if x.is_quantized else resizing.float_taps
            low, high, weights = find(length, size, coordinates)
            fields["high"] = ConstantArray(f"next_{role}", high.astype(np.int32))
            weights = weights.astype(np.int32 if x.is_quantized else np.float32)
            fields["weights"] = ConstantArray(f"{role}_weights", weights)
        return Struct(
            "taps_t", fields | {"low": ConstantArray(role, low.astype(np.int32))}, f"{role}_taps"
        )

    axes = map(taps, ("rows", "columns"), x.shape[1:3], y.shape[1:3])
    yield Call(f"resize_{method}_{x.dtype}", [x.array, y.array, x.shape[0], x.shape[3], *axes])


def _strided_copy(shape: Shape, x: Strided, y: Strided) -> Step:
    params = Struct("strided_copy_params_t", {})
    return over_grid(f"strided_copy_{y.array.dtype}", params, shape, {"x": x, "y": y})


def _offset(index: np.ndarray, shape: Shape) -> int:
    return int(np.dot(index.astype(np.int64), strides_of(shape)))
