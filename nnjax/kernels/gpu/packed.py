"""The kernels: a few rows times a weight's codes, read from their panels.

The weight is the tensor cores' left side, whose height is fixed, and the rows are the right side,
which can be as narrow as 8. All that they multiply is exact in 16 bits, and they sum in float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats import panels
from nnjax.formats.affine import Affine
from nnjax.formats.ggml import BLOCK, Ggml
from nnjax.formats.panels import PANEL
from nnjax.kernels.gpu.machines import CELL, CHUNK, HEIGHT, Machine, Operand, Ref, launch
from nnjax.kernels.gpu.tiles import Tile

Packed = Affine | Ggml
_NARROWEST = 8  # of a tensor core's right side
_STEP = 2.0**-9  # what one step of a code counts for inside a kernel


def times_codes(
    rows: jax.Array, weight: Packed, tile: Tile, scales: jax.Array | None = None
) -> jax.Array:
    """(rows, in) times the codes less their middle: (rows, out), in float32 or int32.

    Args:
        rows: int8, float16 or bfloat16.
        weight: Its scales count only if it has them for blocks.
        tile: How the work is cut up.
        scales: With such a weight, those of the rows' blocks: (rows, blocks).
    """
    (count, width), units, depth = rows.shape, weight.form.units, tile.depth
    is_integer = rows.dtype == jnp.int8
    rows = _padded(rows.astype(jnp.float16) if is_integer else rows, _NARROWEST, depth)
    rows = _in_kernel_order(rows, weight.bits)
    operands = [
        Operand(rows, (len(rows), depth), lambda tile, step: (0, step), is_multiplied=True),
        *_weight(weight, tile, lambda tile, step: (tile, step, 0)),
    ]
    if scales is not None:
        scales = _padded(scales, _NARROWEST, depth // BLOCK).T
        operands.append(Operand(scales, (depth // BLOCK, len(rows)), lambda tile, step: (step, 0)))
    step = functools.partial(_step if scales is None else _block_step, weight.bits)
    total = jax.ShapeDtypeStruct((tile.units, len(rows)), jnp.int32 if is_integer else jnp.float32)
    grid = _grid(-(-units // tile.units), -(-width // depth), tile.splits)
    totals = launch(step, operands, total, grid, tile.stages)
    sums = lax.collapse(totals.sum(0, total.dtype), 0, 2)[:units, :count].T
    return sums if is_integer else sums / _STEP


def times_turned_codes(rows: jax.Array, weight: Packed, tile: Tile) -> jax.Array:
    """bfloat16 (rows, out) times the transpose of what `times_codes` multiplies by."""
    (count, units), width = rows.shape, weight.form.width
    rows, depth = _padded(rows, _NARROWEST, tile.units), tile.depth
    operands = [
        Operand(rows, (len(rows), tile.units), lambda tile, step: (0, step), is_multiplied=True),
        *_weight(weight, tile, lambda tile, step: (step, tile, 0)),
    ]
    is_scaled = isinstance(weight, Ggml)
    step = functools.partial(_turned_block_step if is_scaled else _turned_step, weight.bits)
    total = jax.ShapeDtypeStruct((depth, len(rows)), jnp.float32)
    grid = _grid(-(-width // depth), -(-units // tile.units), tile.splits)
    scratch = (tile.units * (1 + is_scaled), depth)
    sums = lax.collapse(launch(step, operands, total, grid, tile.stages, scratch).sum(0), 0, 2).T
    return _in_own_order(sums, weight.bits)[:count, :width] / _STEP


def _step(bits: int, machine: Machine, rows: Ref, cells: Ref, total: jax.Array) -> jax.Array:
    """One step's sum of integers stays below 2^24, so it is exact as a float."""
    chunks = [_as(rows.dtype, codes) for codes in _codes(bits, machine, cells)]
    (sums,) = machine.products(chunks, rows, apart=False)
    return total + (sums if sums.dtype == total.dtype else (sums * (1 / _STEP)).astype(total.dtype))


def _block_step(
    bits: int, machine: Machine, rows: Ref, cells: Ref, scales: Ref, row_scales: Ref, total: Any
) -> jax.Array:
    units, columns = total.shape
    for i, sums in enumerate(machine.products(_codes(bits, machine, cells), rows, apart=True)):
        total += sums * machine.per_unit(scales, i, columns) * machine.per_row(row_scales, i, units)
    return total


def _turned_step(bits: int, machine: Machine, rows: Ref, cells: Ref, total: jax.Array) -> jax.Array:
    chunks = [_as(jnp.bfloat16, codes) for codes in _codes(bits, machine, cells)]
    return total + machine.turned_product([chunks], rows)


def _turned_block_step(
    bits: int, machine: Machine, rows: Ref, cells: Ref, scales: Ref, total: jax.Array
) -> jax.Array:
    """Scales vary along this sum, so they go into the codes. That takes two bfloat16s."""
    heads, tails = [], []
    for i, codes in enumerate(_codes(bits, machine, cells)):
        values = codes.astype(jnp.float32) * machine.per_unit(scales, i, CHUNK)
        head = leading_bits(values)
        heads.append(head.astype(jnp.bfloat16))
        tails.append((values - head).astype(jnp.bfloat16))
    return total + machine.turned_product([heads, tails], rows)


def leading_bits(values: jax.Array) -> jax.Array:
    """The part of a float32 that is a bfloat16. XLA would drop a cast there and back."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    return lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)


def _codes(bits: int, machine: Machine, cells: Ref) -> list[jax.Array]:
    """Centred codes, as float16 multiples of `_STEP`, in chunks."""
    count, chunks = CHUNK * bits // 8 // CELL, []
    for first in range(0, cells.shape[1], count):
        pairs = machine.pairs(cells, first, count)
        bytes = [pairs, lax.shift_right_logical(pairs, jnp.uint16(8))]
        parts = [_code(byte, bits, shift) for byte in bytes for shift in range(0, 8, bits)]
        chunks.append(machine.side_by_side(parts))
    return chunks


def _code(packed: jax.Array, bits: int, shift: int) -> jax.Array:
    """A field of bits, masked where it lies, is a subnormal float16 in steps of 2^-24.

    So two codes cost one mask and one multiply-add, with no shift or conversion.
    """
    raised = lax.bitcast_convert_type(packed & ((2**bits - 1) << shift), jnp.float16)
    return raised * (_STEP * 2 ** (24 - shift)) - _STEP * 2 ** (bits - 1)


def _as(dtype: Any, codes: jax.Array) -> jax.Array:
    return codes if codes.dtype == dtype else codes.astype(jnp.float32).astype(dtype)


def _in_kernel_order(rows: jax.Array, bits: int) -> jax.Array:
    """A chunk goes by cell, field, pair and byte. `_codes` goes by byte, field, cell and pair."""
    chunks = rows.reshape(-1, CHUNK * bits // 8 // CELL, 8 // bits, 2, 2)
    return chunks.transpose(0, 4, 2, 1, 3).reshape(rows.shape)


def _in_own_order(rows: jax.Array, bits: int) -> jax.Array:
    chunks = rows.reshape(-1, 2, 8 // bits, CHUNK * bits // 8 // CELL, 2)
    return chunks.transpose(0, 3, 2, 4, 1).reshape(rows.shape)


def _weight(weight: Packed, tile: Tile, place: Any) -> list[Operand]:
    """Its cells, and any scales of blocks."""
    # With less depth, a block of scales would not fill the 128 bytes that copies are aligned to.
    assert tile.units % HEIGHT == tile.depth % (4 * BLOCK) == 0
    bits, count, width, cells = weight.bits, weight.form.units, weight.form.width, weight.cells
    if count % PANEL or width * bits % 32:
        # The copy engine takes only even strides, so a ragged weight is first filled up.
        codes = _padded(panels.unpack_codes(cells, bits, count, width), PANEL, 32 // bits)
        cells = panels.pack_codes(codes, bits)
    cells = cells.reshape(-(-count // PANEL), -1, PANEL * CELL)
    block = (tile.units // PANEL, tile.depth * bits // 32, PANEL * CELL)
    operands = [Operand(cells, block, place)]
    if isinstance(weight, Ggml):
        scales = weight.scales.astype(jnp.float16)
        if count % PANEL:
            by_unit = panels.from_panels(scales, (count, width // BLOCK))
            scales = panels.to_panels(_padded(by_unit, PANEL, 1))
        block = (tile.units // PANEL, tile.depth // BLOCK, PANEL)
        operands.append(Operand(scales.reshape(len(cells), -1, PANEL), block, place))
    return operands


def _grid(tiles: int, steps: int, most_splits: int) -> tuple[int, int, int]:
    splits = max(n for n in range(1, most_splits + 1) if steps % n == 0)
    return splits, tiles, steps // splits


def _padded(matrix: jax.Array, *multiples: int) -> jax.Array:
    return jnp.pad(matrix, [(0, -n % m) for n, m in zip(matrix.shape, multiples, strict=True)])
