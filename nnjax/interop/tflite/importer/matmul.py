"""Importing BATCH_MATMUL."""

import dataclasses
import math

import numpy as np

from nnjax import nn
from nnjax.interop.tflite.importer import linear
from nnjax.interop.tflite.importer.network import OperatorCall
from nnjax.interop.tflite.importer.operands import Computed, Stored, malformed, unsupported
from nnjax.interop.tflite.weights import stored_values


def batch_matmul(call: OperatorCall) -> Computed:
    call.require_kernel("matmul")
    shapes, right = [call.operand(i).shape for i in (0, 1)], call.operand(1)
    if min(map(len, shapes)) < 2:
        raise malformed(f"it multiplies shapes {list(shapes[0])} and {list(shapes[1])}")
    rank = max(map(len, shapes))
    if isinstance(right, Stored) and call.result is None:
        if math.prod(right.shape[:-2]) == 1 and not call.options["adj_x"]:
            y = _as_fully_connected(call, right)
            return y.reshaped((1,) * (rank - len(y.shape)) + y.shape)
        if not right.is_float:
            raise unsupported("a hybrid BATCH_MATMUL of several matrices", "Leave it in floats.")
    a, b = (_operand(call, i, max(rank, 3)) for i in (0, 1))
    y = call.network.add(nn.MatMul(), [a, b], result=call.result)
    return y.reshaped(y.shape[-rank:])


def _operand(call: OperatorCall, index: int, rank: int) -> Computed:
    """An operand with `rank` axes, transposed if the operator says so."""
    network, x = call.network, call.operand(index)
    order = list(range(rank))
    if call.options[("adj_x", "adj_y")[index]]:
        order[-2:] = order[-1], order[-2]
    if isinstance(x, Computed):
        x = call.input(index)
        return network.permuted(x.reshaped((1,) * (rank - len(x.shape)) + x.shape), order)
    values = x.real_values().reshape((1,) * (rank - len(x.shape)) + x.shape).transpose(order)
    values = np.repeat(values, network.batch, 0) if len(values) == 1 else values
    return network.constant(values, x.quant, trainable_as="matrix" if index else None)


def _as_fully_connected(call: OperatorCall, matrix: Stored) -> Computed:
    """A float input times one stored matrix, which may be hybrid, is a dense layer."""
    tensor, has_units_first = matrix.tensor, call.options["adj_y"]
    values = stored_values(tensor).reshape(tensor.shape[-2:])
    values = np.ascontiguousarray(values if has_units_first else values.T)
    units_axis = len(tensor.shape) - 1 - has_units_first
    if tensor.scales is not None and len(tensor.scales) > 1 and tensor.quantized_axis != units_axis:
        raise unsupported("a matrix with a scale for each input", "Give each output a scale.")
    weight = dataclasses.replace(
        tensor,
        shape=values.shape,
        type=values.dtype.name,
        data=values,
        quantized_axis=0,
        sparsity=None,
    )
    options = {
        "fused_activation_function": "none",
        "weights_format": "default",
        "keep_num_dims": True,
        "asymmetric_quantize_inputs": call.options["asymmetric_quantize_inputs"],
    }
    operands = [call.operand(0), Stored(weight, matrix.is_dequantized)]
    return linear.fully_connected(dataclasses.replace(call, operands=operands, options=options))
