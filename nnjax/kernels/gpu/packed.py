"""The Pallas kernels: a few rows times a quantised weight, read from its panels.

The weight is the tensor cores' left side, whose height is fixed, and the rows are the right side,
which can be as narrow as 8. All that they multiply is exact in 16 bits, and they sum in float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats import panels
from nnjax.formats.affine import Affine
from nnjax.formats.ggml import BLOCK, Ggml
from nnjax.formats.panels import PANEL
from nnjax.kernels.gpu.machines import (
    CELL,
    CHUNK,
    HEIGHT,
    BlockOperand,
    Launch,
    Machine,
    Ref,
    launch,
)
from nnjax.kernels.gpu.tiles import Tile

Packed = Affine | Ggml
_NARROWEST = 8  # of a tensor core's right side
_STEP = 2.0**-9  # what a quantised value of 1 counts for inside a kernel


def quantized_matmul(
    rows: jax.Array, weight: Packed, tile: Tile, scales: jax.Array | None = None
) -> jax.Array:
    """Multiply (rows, in) by `q - 2 ** (bits - 1)`, giving (rows, out) in float32 or int32.

    Args:
        rows: int8, float16 or bfloat16.
        weight: A GGML weight's scales are applied; an affine weight's are left to the caller.
        tile: How the work is cut up.
        scales: With a GGML weight, the scales of the rows' blocks: (rows, blocks).
    """
    (count, width), units, depth = rows.shape, weight.form.units, tile.depth
    is_integer = rows.dtype == jnp.int8
    rows = _padded(rows.astype(jnp.float16) if is_integer else rows, _NARROWEST, depth)
    rows = _in_kernel_order(rows, weight.bits)
    operands = [
        BlockOperand(rows, (len(rows), depth), lambda tile, step: (0, step), is_multiplied=True),
        *_weight(weight, tile, lambda tile, step: (tile, step, 0)),
    ]
    if scales is not None:
        scales = _padded(scales, _NARROWEST, depth // BLOCK).T
        operands.append(
            BlockOperand(scales, (depth // BLOCK, len(rows)), lambda tile, step: (step, 0))
        )
    step = functools.partial(_step if scales is None else _block_step, weight.bits)
    total = jax.ShapeDtypeStruct((tile.units, len(rows)), jnp.int32 if is_integer else jnp.float32)
    grid = _grid(-(-units // tile.units), -(-width // depth), tile.splits)
    totals = launch(Launch(step, operands, total, grid, tile.stages))
    sums = lax.collapse(totals.sum(0, total.dtype), 0, 2)[:units, :count].T
    return sums if is_integer else sums / _STEP


def transposed_matmul(rows: jax.Array, weight: Packed, tile: Tile) -> jax.Array:
    """Multiply bfloat16 (rows, out) by the transpose of `quantized_matmul`'s matrix."""
    (count, units), width = rows.shape, weight.form.width
    rows, depth = _padded(rows, _NARROWEST, tile.units), tile.depth
    operands = [
        BlockOperand(
            rows, (len(rows), tile.units), lambda tile, step: (0, step), is_multiplied=True
        ),
        *_weight(weight, tile, lambda tile, step: (step, tile, 0)),
    ]
    is_scaled = isinstance(weight, Ggml)
    step = functools.partial(_transposed_block_step if is_scaled else _transposed_step, weight.bits)
    total = jax.ShapeDtypeStruct((depth, len(rows)), jnp.float32)
    grid = _grid(-(-width // depth), -(-units // tile.units), tile.splits)
    scratch = (tile.units * (1 + is_scaled), depth)
    totals = launch(Launch(step, operands, total, grid, tile.stages, scratch))
    sums = lax.collapse(totals.sum(0), 0, 2).T
    return _in_input_order(sums, weight.bits)[:count, :width] / _STEP


def in_pieces(matmul: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """Split float32 rows into three bfloat16 rows each, and add up their results."""
    first = _leading_bits(rows)
    rest = jnp.where(jnp.isinf(rows), 0, rows - first)
    second = _leading_bits(rest)
    pieces = jnp.concatenate([first, second, rest - second]).astype(jnp.bfloat16)
    return matmul(pieces).reshape(3, len(rows), -1).sum(0)


def _step(bits: int, machine: Machine, rows: Ref, cells: Ref, total: jax.Array) -> jax.Array:
    """Accumulate one step, whose sum of integers stays below 2^24 and so is exact as a float."""
    chunks = [_as(rows.dtype, q) for q in _unpack(bits, machine, cells)]
    (sums,) = machine.matmuls(chunks, rows, apart=False)
    return total + (sums if sums.dtype == total.dtype else (sums * (1 / _STEP)).astype(total.dtype))


def _block_step(
    bits: int, machine: Machine, rows: Ref, cells: Ref, scales: Ref, row_scales: Ref, total: Any
) -> jax.Array:
    units, columns = total.shape
    for i, sums in enumerate(machine.matmuls(_unpack(bits, machine, cells), rows, apart=True)):
        total += sums * machine.per_unit(scales, i, columns) * machine.per_row(row_scales, i, units)
    return total


def _transposed_step(
    bits: int, machine: Machine, rows: Ref, cells: Ref, total: jax.Array
) -> jax.Array:
    chunks = [_as(jnp.bfloat16, q) for q in _unpack(bits, machine, cells)]
    return total + machine.transposed_matmul([chunks], rows)


def _transposed_block_step(
    bits: int, machine: Machine, rows: Ref, cells: Ref, scales: Ref, total: jax.Array
) -> jax.Array:
    """Accumulate one step with block scales, folded into the weights as two bfloat16s each."""
    heads, tails = [], []
    for i, q in enumerate(_unpack(bits, machine, cells)):
        values = q.astype(jnp.float32) * machine.per_unit(scales, i, CHUNK)
        head = _leading_bits(values)
        heads.append(head.astype(jnp.bfloat16))
        tails.append((values - head).astype(jnp.bfloat16))
    return total + machine.transposed_matmul([heads, tails], rows)


def _leading_bits(values: jax.Array) -> jax.Array:
    """Truncate a float32 to bfloat16's precision. XLA would drop a cast there and back."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    return lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)


def _unpack(bits: int, machine: Machine, cells: Ref) -> list[jax.Array]:
    """Unpack cells into chunks of centred values, as float16 multiples of `_STEP`."""
    count, chunks = CHUNK * bits // 8 // CELL, []
    for first in range(0, cells.shape[1], count):
        pairs = machine.pairs(cells, first, count)
        bytes = [pairs, lax.shift_right_logical(pairs, jnp.uint16(8))]
        parts = [_unpack_field(byte, bits, shift) for byte in bytes for shift in range(0, 8, bits)]
        chunks.append(machine.side_by_side(parts))
    return chunks


def _unpack_field(packed: jax.Array, bits: int, shift: int) -> jax.Array:
    """Read a bit field, masked where it lies, as a subnormal float16 in units of 2^-24.

    Two values then cost one mask and one multiply-add, with no shift or conversion.
    """
    unsigned = lax.bitcast_convert_type(packed & ((2**bits - 1) << shift), jnp.float16)
    return unsigned * (_STEP * 2 ** (24 - shift)) - _STEP * 2 ** (bits - 1)


def _as(dtype: Any, q: jax.Array) -> jax.Array:
    return q if q.dtype == dtype else q.astype(jnp.float32).astype(dtype)


def _in_kernel_order(rows: jax.Array, bits: int) -> jax.Array:
    """Reorder each chunk from (cell, field, pair, byte) to (byte, field, cell, pair)."""
    chunks = rows.reshape(-1, CHUNK * bits // 8 // CELL, 8 // bits, 2, 2)
    return chunks.transpose(0, 4, 2, 1, 3).reshape(rows.shape)


def _in_input_order(rows: jax.Array, bits: int) -> jax.Array:
    """Undo `_in_kernel_order`."""
    chunks = rows.reshape(-1, 2, 8 // bits, CHUNK * bits // 8 // CELL, 2)
    return chunks.transpose(0, 3, 2, 4, 1).reshape(rows.shape)


def _weight(weight: Packed, tile: Tile, place: Any) -> list[BlockOperand]:
    """Make the operands for a weight's cells, and for the scales of its blocks if it has any."""
    # With less depth, a block of scales would not fill the 128 bytes that copies are aligned to.
    assert tile.units % HEIGHT == tile.depth % (4 * BLOCK) == 0
    bits, count, width, cells = weight.bits, weight.form.units, weight.form.width, weight.cells
    if count % PANEL or width * bits % 32:
        # The copy engine takes only even strides, so a ragged weight is first padded.
        q = _padded(panels.unpack_values(cells, bits, count, width), PANEL, 32 // bits)
        cells = panels.pack_values(q, bits)
    cells = cells.reshape(-(-count // PANEL), -1, PANEL * CELL)
    block = (tile.units // PANEL, tile.depth * bits // 32, PANEL * CELL)
    operands = [BlockOperand(cells, block, place)]
    if isinstance(weight, Ggml):
        scales = weight.scales.astype(jnp.float16)
        if count % PANEL:
            by_unit = panels.from_panels(scales, (count, width // BLOCK))
            scales = panels.to_panels(_padded(by_unit, PANEL, 1))
        block = (tile.units // PANEL, tile.depth // BLOCK, PANEL)
        operands.append(BlockOperand(scales.reshape(len(cells), -1, PANEL), block, place))
    return operands


def _grid(tiles: int, steps: int, max_splits: int) -> tuple[int, int, int]:
    splits = max(n for n in range(1, max_splits + 1) if steps % n == 0)
    return splits, tiles, steps // splits


def _padded(matrix: jax.Array, *multiples: int) -> jax.Array:
    return jnp.pad(matrix, [(0, -n % m) for n, m in zip(matrix.shape, multiples, strict=True)])
