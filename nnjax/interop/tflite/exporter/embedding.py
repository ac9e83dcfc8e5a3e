"""Lowering the embeddings of tokens and of positions."""

from typing import Any

import numpy as np

from nnjax.formats.affine import Affine
from nnjax.formats.encoded import as_float32, format_of, without_proxy
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.dense import warn_if_larger
from nnjax.interop.tflite.exporter.operators import InFile, emit_binary, emit_reduction
from nnjax.interop.tflite.exporter.shaping import emit_slice
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.nn.layers.streamed import Counter, Sinusoids
from nnjax.nn.quantized.attention import encodings, quantize_rows, stored_rows_quant
from nnjax.ops import attention
from nnjax.ops.integer import positions
from nnjax.targets.quant_params import QuantParams

# Up to this many positions, their encodings take less room than what would compute them.
_MAX_STORED_POSITIONS = 2 * positions.RADIX
# The scale of a table of int8 rows that each have a further factor.
_ROW_STEP = 2.0**-7


def embedding(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Lower an `Embedding` to GATHER. Integer rows are dequantised only once they are looked up."""
    weight: Any = without_proxy(op.params["weight"])
    format, indices = format_of(weight), builder.cast(x, "int32").reshape(1, -1)

    def gather(role: str, table: np.ndarray, quant: QuantParams | None = None) -> View:
        scaling: Any = quant and [np.array([quant.scale], "f4"), np.array([quant.zero_point])]
        tensor = TfliteTensor(role, table.shape, table.dtype.name, table, *scaling or ())
        shape = (*indices.shape, table.shape[1])
        return builder.emit("GATHER", [builder.store(tensor), indices], shape, quant, tensor.type)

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
    elif format in ("float16", "bfloat16") and builder.has_kernel("gather", format):
        table = np.asarray(as_float32(weight)).astype(format)
        y = builder.unary("DEQUANTIZE", gather("weight", table))
    elif format == "float16" and "float16" in builder.limits.decoded_at_load:
        halves = builder.constant("weight", weight, "float16")
        operands = [builder.emit("DEQUANTIZE", [halves], halves.shape), indices]
        y = builder.emit("GATHER", operands, (*indices.shape, halves.shape[1]))
    else:
        table = np.asarray(as_float32(weight))
        warn_if_larger(builder, weight, table.nbytes)
        y = gather("weight", table)
    return y.reshape(*op.outputs[0].shape)


def positional_encoding(builder: ProgramBuilder, op: Op, x: View) -> View:
    steps, width = x.shape[-2:]
    if steps > _MAX_STORED_POSITIONS:
        table = emit_slice(builder, _first_positions(builder, steps, width, x.dtype), 2, 0, steps)
    elif x.quant:
        values, quant = encodings(None, steps, width, x.dtype, builder.target)
        table = builder.embed(np.asarray(values), quant.concrete())
    else:
        table = builder.embed(attention.sinusoids(steps, width))
    rows, table = x.reshape(-1, steps, width), table.reshape(1, steps, width)
    return emit_binary(builder, "ADD", rows, table, quant=op.quant).reshape(*x.shape)


def counter(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, Counter)
    total = _with_integers(builder, "ADD", builder.cast(x, "int32"), op.layer.step)
    return _remainder(builder, total, positions.PERIOD)


def sinusoids(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Lower `Sinusoids`: look up each digit of each position, and combine them."""
    assert isinstance(op.layer, Sinusoids)
    steps, width, digits = op.layer.steps, op.layer.width, np.arange(positions.DIGITS)
    rows = builder.cast(x, "int32").reshape(-1, 1, 1)
    rows = _with_integers(builder, "ADD", rows, np.arange(steps)[:, None])
    rows = _with_integers(builder, "DIV", rows, positions.RADIX**digits)
    rows = _remainder(builder, rows, positions.DIGIT_VALUES)
    rows = _with_integers(builder, "ADD", rows, positions.RADIX * digits)
    if op.quant is None:
        table = builder.constant("angles", positions.digit_angles(width))
        angles = builder.emit("GATHER", [table, rows], (*rows.shape, width))
        return builder.unary("SIN", emit_reduction(builder, "sum", angles, [2])).reshape(
            -1, steps, width
        )
    ops, tables = InFile(builder), positions.digit_tables(width).reshape(-1, 2 * width)
    found = ops.gather(tables, positions.QUANTS["int16"], rows).reshape(
        -1, steps, len(digits) * 2 * width
    )
    parts = [
        emit_slice(builder, found, 2, at, at + width) for at in range(0, found.shape[2], width)
    ]
    y = positions.rotate(ops, list(zip(parts[::2], parts[1::2], strict=True)))
    return positions.narrowed(ops, y, op.quant.dtype)


def _first_positions(builder: ProgramBuilder, steps: int, width: int, dtype: str) -> View:
    """The encodings of at least `steps` positions from zero, as (1, 1, positions, width)."""
    counts, ops = positions.values_of_digits(steps), InFile(builder)

    def by_digit(table: np.ndarray, quant: QuantParams | None) -> list[View]:
        """The rows of the values that each digit takes. Those of higher digits lie along axis 1."""
        stored = (builder.embed(rows[None], quant) for rows in np.split(table, positions.DIGITS))
        first, *rest = (
            emit_slice(builder, x, 1, 0, n) for n, x in zip(counts, stored, strict=False)
        )
        return [first.reshape(1, 1, -1, width), *(x.reshape(1, -1, 1, width) for x in rest)]

    if dtype == "float32":
        angles, *higher = by_digit(positions.digit_angles(width), None)
        for digit in higher:
            angles = emit_binary(builder, "ADD", angles, digit).reshape(1, 1, -1, width)
        return builder.unary("SIN", angles)
    tables = positions.digit_tables(width).swapaxes(0, 1)
    sines, cosines = (by_digit(table, positions.QUANTS["int16"]) for table in tables)
    y = positions.rotate(ops, list(zip(sines, cosines, strict=True)), combines=True)
    return positions.narrowed(ops, y, dtype)


def _with_integers(builder: ProgramBuilder, name: str, x: View, values: Any) -> View:
    return emit_binary(builder, name, x, builder.constant("constant", values, "int32"))


def _remainder(builder: ProgramBuilder, x: View, divisor: Any) -> View:
    """The remainder of positive integers. tflite-micro's FLOOR_MOD takes only floats."""
    whole = _with_integers(builder, "MUL", _with_integers(builder, "DIV", x, divisor), divisor)
    return emit_binary(builder, "SUB", x, whole)


def _in_bytes(builder: ProgramBuilder, weight: Affine) -> tuple[np.ndarray, QuantParams]:
    """A table's quantised values, in the 8-bit type that the target gathers."""
    values = np.asarray(weight.centered_values())
    values = values if weight.output_axis == 0 else values.T
    scale = float(np.asarray(weight.scale).item()) if weight.per_tensor else _ROW_STEP
    zero_point = 0 if weight.zero_point is None else int(np.asarray(weight.zero_point).item()) - 128
    dtype = "int8" if builder.target.runs("gather", "int8") else "uint8"
    zero_point += 128 * (dtype == "uint8")
    return (values + zero_point).astype(dtype), QuantParams(dtype, scale, zero_point)
