"""Lowering the embeddings of tokens and of positions."""

from typing import Any

import numpy as np

from nnjax.formats.affine import Affine
from nnjax.formats.encoded import as_float32, without_proxy
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.dense import warn_if_larger
from nnjax.interop.tflite.exporter.operators import InFile, InFloats, emit_binary
from nnjax.interop.tflite.exporter.shaping import emit_slice
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.nn.quantized.attention import position_table, quantize_rows, stored_rows_quant
from nnjax.ops.attention import sinusoids
from nnjax.ops.integer import positions
from nnjax.targets.quant_params import QuantParams

# Up to this many positions, their encodings take less room than what would compute them.
_MAX_STORED_POSITIONS = 2 * positions.RADIX
# The scale of a table of int8 rows that each have a further factor.
_ROW_STEP = 2.0**-7


def embedding(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Lower an `Embedding` to GATHER. Integer rows are dequantised only once they are looked up."""
    weight: Any = without_proxy(op.params["weight"])
    indices = builder.cast(x, "int32").reshape(1, -1)

    def gather(role: str, table: np.ndarray, quant: QuantParams | None = None) -> View:
        scaling: Any = quant and [np.float32([quant.scale]), np.array([quant.zero_point])]
        tensor = TfliteTensor(role, table.shape, table.dtype.name, table, *scaling or ())
        shape = (*indices.shape, table.shape[1])
        return builder.emit("GATHER", [builder.store(tensor), indices], shape, quant)

    if op.quant:
        quant = stored_rows_quant(weight, op.quant).concrete()
        builder.target.kernel("gather", quant.dtype)
        rows = gather("weight", np.asarray(quantize_rows(weight, quant)), quant)
        y = rows if quant == op.quant else builder.convert(rows, op.quant)
    elif isinstance(weight, Affine) and (weight.output_axis == 0 or weight.per_tensor):
        table, quant = _in_bytes(builder, weight)
        y = builder.convert(gather("weight", table, quant), None)
        if not weight.per_tensor:
            factors = np.asarray(weight.scale)[:, None] / np.float32(_ROW_STEP)
            y = emit_binary(builder, "MUL", y, gather("factors", factors))
    else:
        table = np.asarray(as_float32(weight))
        warn_if_larger(builder, weight, table.nbytes)
        y = gather("weight", table)
    return y.reshape(*op.outputs[0].shape)


def positional_encoding(builder: ProgramBuilder, op: Op, x: View) -> View:
    steps, width = x.shape[-2:]
    if steps > _MAX_STORED_POSITIONS:
        ops: Any = InFile(builder) if x.quant else InFloats(builder)
        table = positions.first_positions(ops, steps, width, in_int16=bool(x.quant))
        table = positions.narrowed(ops, table, x.dtype) if x.quant else table
        table = emit_slice(builder, table, 2, 0, steps)
    elif x.quant:
        values, quant = position_table(steps, width, x.dtype, builder.target)
        table = builder.embed(np.asarray(values), quant.concrete())
    else:
        table = builder.embed(sinusoids(steps, width))
    rows, table = x.reshape(-1, steps, width), table.reshape(1, steps, width)
    return emit_binary(builder, "ADD", rows, table, quant=op.quant).reshape(*x.shape)


def _in_bytes(builder: ProgramBuilder, weight: Affine) -> tuple[np.ndarray, QuantParams]:
    """A table's quantised values, in the 8-bit type that the target gathers."""
    values = np.asarray(weight.centered_values())
    values = values if weight.output_axis == 0 else values.T
    scale = float(np.asarray(weight.scale).item()) if weight.per_tensor else _ROW_STEP
    zero_point = 0 if weight.zero_point is None else int(np.asarray(weight.zero_point).item()) - 128
    dtype = "int8" if builder.target.runs("gather", "int8") else "uint8"
    zero_point += 128 * (dtype == "uint8")
    return (values + zero_point).astype(dtype), QuantParams(dtype, scale, zero_point)
