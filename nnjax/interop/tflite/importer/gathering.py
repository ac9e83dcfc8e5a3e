"""Importing GATHER, GATHER_ND and EMBEDDING_LOOKUP."""

import dataclasses
import math
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.formats.registry import encode
from nnjax.interop.tflite.importer.network import (
    ImportedNetwork,
    OperatorCall,
    normalize_axis,
)
from nnjax.interop.tflite.importer.operands import Computed, Shape, Stored, malformed, unsupported
from nnjax.interop.tflite.weights import require_scales, stored_values
from nnjax.limits import require_count
from nnjax.targets.quant_params import QuantParams

Operand = Computed | Stored


def gather(call: OperatorCall) -> Operand:
    shape = call.input_shape
    axis, given = normalize_axis(call.options["axis"], len(shape)), call.operand(1)
    leading = call.options["batch_dims"] + len(given.shape) * (call.options["batch_dims"] < 0)
    if not 0 <= leading <= axis or math.prod(shape[:leading]) != 1:
        raise unsupported("a GATHER with indices for each row", "Convert it with a batch of one.")
    indices = _indices(call, 1)
    is_on_time = isinstance(call.operand(0), Computed) and (len(shape), axis) == (3, 1)
    if is_on_time and isinstance(given, Stored) and _is_reversal(given.integers(), shape[1]):
        x = call.moved_input(reversed=True)  # a bidirectional LSTM can do this itself
        return dataclasses.replace(x, is_reversed=not x.is_reversed)
    result = (*shape[:axis], *indices.shape[leading:], *shape[axis + 1 :])
    return _take(call, _data(call, 0), shape, axis, indices, result)


def gather_nd(call: OperatorCall) -> Operand:
    shape, indices, network = call.input_shape, _indices(call, 1), call.network
    *outer, depth = indices.shape or (0,)
    if not 0 < depth <= len(shape):
        raise malformed(f"its indices have shape {list(indices.shape)}, for {len(shape)} axes")
    rows = math.prod(shape[:depth])
    strides = np.array([math.prod(shape[axis + 1 : depth]) for axis in range(depth)])
    if isinstance(indices, np.ndarray):
        if ((indices < 0) | (indices >= shape[:depth])).any():
            raise malformed(f"it takes a position outside {list(shape)}")
        indices = np.asarray(indices @ strides)
    elif depth > 1:
        if rows > 2**24:
            raise unsupported(f"a GATHER_ND among {rows} rows", "Use GATHER.")
        listed = indices.reshaped((network.batch, math.prod(outer) // network.batch, depth))
        terms = network.add_with_constant(nn.Multiply(), listed, strides.astype("f4"))
        indices = network.add(nn.Reduce("sum", axes=2), [terms])
    result = (*outer, *shape[depth:])
    return _take(call, _data(call, 0), (rows, *shape[depth:]), 0, indices, result)


def embedding_lookup(call: OperatorCall) -> Operand:
    """EMBEDDING_LOOKUP. Unlike GATHER, it can dequantise the rows that it looks up."""
    indices, table = _indices(call, 0), call.operand(1)
    if isinstance(table, Stored) and call.result is None and table.tensor.scales is not None:
        table = Stored(table.tensor, is_dequantized=True)
    else:
        table = _data(call, 1)
    if len(table.shape) < 2:
        raise malformed(f"its table has shape {list(table.shape)}")
    return _take(call, table, table.shape, 0, indices, (*indices.shape, *table.shape[1:]))


def _is_reversal(indices: np.ndarray, steps: int) -> bool:
    return indices.shape == (steps,) and np.array_equal(indices, np.arange(steps)[::-1])


def _data(call: OperatorCall, index: int) -> Operand:
    data = call.operand(index)
    data = data if isinstance(data, Stored) else call.input(index)
    call.require_same_quant(data)
    return data


def _indices(call: OperatorCall, index: int) -> Computed | np.ndarray:
    if isinstance(given := call.operand(index), Stored):
        return given.integers()
    if given.quant:
        raise malformed("its indices are quantised")
    return call.input(index)


def _take(
    call: OperatorCall,
    data: Operand,
    shape: Shape,
    axis: int,
    indices: Computed | np.ndarray,
    result: Shape,
) -> Computed:
    """Take positions along an axis of `data`, seen with `shape`, and give them shaped `result`."""
    network, size = call.network, shape[axis]
    if not math.prod(shape) or not math.prod(result):
        raise malformed(f"it takes {list(result)} from {list(shape)}")
    if isinstance(indices, np.ndarray):
        if ((indices < 0) | (indices >= size)).any():
            raise malformed(f"it takes a position outside the {size} of axis {axis}")
        if isinstance(data, Stored):
            values = data.real_values().reshape(shape).take(indices, axis)
            return network.constant(values.reshape(result), data.quant)
        parts = [network.sliced(data.reshaped(shape), axis, run) for run in _runs(indices.ravel())]
        y = parts[0] if len(parts) == 1 else network.joined(parts, axis, data.quant)
        return y.reshaped(result)
    before, count = math.prod(shape[:axis]), math.prod(indices.shape)
    if isinstance(data, Computed):
        rows = data.reshaped((1, before, size, math.prod(shape[axis + 1 :])))
        choices = _one_hot(network, indices.reshaped((1, 1, count, 1)), size, data.quant)
        return network.add(nn.MatMul(), [choices, rows], result=data.quant).reshaped(result)
    y = network.add_embedding(_table(data, shape, axis), indices, call.result)
    if before > 1:
        y = y.reshaped((1, count, before, math.prod(shape[axis + 1 :])))
        y = network.permuted(y, (0, 2, 1, 3))
    return y.reshaped(result)


def _table(data: Stored, shape: Shape, axis: int) -> Any:
    """The rows along `axis`. Symmetric int8 rows that give floats stay int8."""
    tensor = data.tensor
    rows = np.moveaxis(data.real_values().reshape(shape), axis, 0).reshape(shape[axis], -1)
    if not (data.is_dequantized and tensor.type in ("int8", "int4")):
        return rows
    scales = require_scales(tensor)
    is_by_row = len(scales) == 1 or (tensor.quantized_axis, tensor.shape) == (axis, shape)
    if not is_by_row or np.any(tensor.zero_points) or (stored_values(tensor) == -128).any():
        return rows
    kind = "per_tensor" if len(scales) == 1 else "per_unit"
    encoded: Any = encode(rows, "int8", output_axis=0, scales=kind)
    return encoded.with_scale(scales, rows)


def _runs(indices: np.ndarray) -> list[range]:
    """The indices, as few runs of evenly spaced positions."""
    runs: list[range] = []
    for index in indices.tolist():
        last = runs[-1] if runs else range(0)
        step = last.step if len(last) > 1 else index - last.start
        if last and step and index == last[-1] + step:
            runs[-1] = range(last.start, index + step, step)
        else:
            runs.append(range(index, index + 1))
    require_count(len(runs), "runs of indices")
    return runs


def _one_hot(
    network: ImportedNetwork, indices: Computed, size: int, like: QuantParams | None
) -> Computed:
    """Ones at the indices, and zeros elsewhere, with which a matmul selects rows exactly."""
    steps = np.arange(size, dtype="f4")
    distances = network.add_with_constant(nn.Subtract(activation="abs"), indices, steps)
    ones = network.add_with_constant(
        nn.Subtract(activation="relu"), distances, np.ones((), "f4"), constant_first=True
    )
    if like is None:
        return ones
    return dataclasses.replace(ones, quant=QuantParams(like.dtype, 1.0, 0), holds="unrounded")
