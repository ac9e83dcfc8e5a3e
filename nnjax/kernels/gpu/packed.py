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
    (count, width), units, depth = rows.shape, weight.form.units, tile.depth * 8 // weight.bits
    is_integer = rows.dtype == jnp.int8
    rows = _padded(rows.astype(jnp.float16) if is_integer else rows, _NARROWEST, depth)
    rows = _halves_apart(rows) if weight.bits == 4 else rows
    operands = [
        Operand(rows, (len(rows), depth), lambda tile, step: (0, step), is_multiplied=True),
        *_weight(weight, tile.units, tile.depth, lambda tile, step: (tile, step, 0)),
    ]
    if scales is not None:
        scales = _padded(scales, _NARROWEST, depth // BLOCK).T
        operands.append(Operand(scales, (depth // BLOCK, len(rows)), lambda tile, step: (step, 0)))
    step = functools.partial(_step if scales is None else _block_step, weight.bits)
    total = jax.ShapeDtypeStruct((tile.units, len(rows)), jnp.int32 if is_integer else jnp.float32)
    grid = _grid(-(-units // tile.units), -(-width // depth), tile.splits)
    totals = launch(step, operands, total, grid, tile.stages)
    return lax.collapse(totals.sum(0, total.dtype), 0, 2)[:units, :count].T


def times_turned_codes(rows: jax.Array, weight: Packed, tile: Tile) -> jax.Array:
    """bfloat16 (rows, out) times the transpose of what `times_codes` multiplies by."""
    (count, units), width = rows.shape, weight.form.width
    rows, depth = _padded(rows, _NARROWEST, tile.units), tile.depth * 8 // weight.bits
    operands = [
        Operand(rows, (len(rows), tile.units), lambda tile, step: (0, step), is_multiplied=True),
        *_weight(weight, tile.units, tile.depth, lambda tile, step: (step, tile, 0)),
    ]
    is_scaled = isinstance(weight, Ggml)
    step = functools.partial(_turned_block_step if is_scaled else _turned_step, weight.bits)
    total = jax.ShapeDtypeStruct((depth, len(rows)), jnp.float32)
    grid = _grid(-(-width // depth), -(-units // tile.units), tile.splits)
    scratch = (tile.units * (1 + is_scaled), depth)
    sums = lax.collapse(launch(step, operands, total, grid, tile.stages, scratch).sum(0), 0, 2).T
    return (_halves_together(sums) if weight.bits == 4 else sums)[:count, :width]


def _step(bits: int, machine: Machine, rows: Ref, cells: Ref, total: jax.Array) -> jax.Array:
    """One step's sum of integers stays below 2^24, so it is exact as a float."""
    terms = [(_as(rows.dtype, codes), i) for i, codes in enumerate(_codes(bits, machine, cells))]
    (sums,) = machine.products([terms], rows)
    return total + sums.astype(total.dtype)


def _block_step(
    bits: int, machine: Machine, rows: Ref, cells: Ref, scales: Ref, row_scales: Ref, total: Any
) -> jax.Array:
    terms, size = [(c, i) for i, c in enumerate(_codes(bits, machine, cells))], BLOCK // CHUNK
    blocks = [terms[i : i + size] for i in range(0, len(terms), size)]
    units, columns = total.shape
    for i, sums in enumerate(machine.products(blocks, rows)):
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
        values = codes.astype(jnp.float32) * machine.per_unit(scales, i * CHUNK // BLOCK, CHUNK)
        head = leading_bits(values)
        heads.append(head.astype(jnp.bfloat16))
        tails.append((values - head).astype(jnp.bfloat16))
    return total + machine.turned_product([heads, tails], rows)


def leading_bits(values: jax.Array) -> jax.Array:
    """The part of a float32 that is a bfloat16. XLA would drop a cast there and back."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    return lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)


def _codes(bits: int, machine: Machine, cells: Ref) -> list[jax.Array]:
    """Centred float16 codes, in chunks. Those of a chunk's low halves come before its high ones."""
    # Within 1024 to 2048 a float16 counts in ones, and within 64 to 128 its fifth bit does. So a
    # code becomes a float where it lies, two at a time, with one logical step and one subtraction.
    fields = [(0xFF, 0x6400, 1024)] if bits == 8 else [(0x0F, 0x6400, 1024), (0xF0, 0x5400, 64)]
    chunks = []
    for chunk in range(cells.shape[1] * CELL // CHUNK):
        packed = machine.bytes(cells, chunk).astype(jnp.uint16)
        for mask, exponent, base in fields:
            raised = lax.bitcast_convert_type(packed & mask | exponent, jnp.float16)
            chunks.append(raised - (base + 2 ** (bits - 1)))
    return chunks


def _as(dtype: Any, codes: jax.Array) -> jax.Array:
    return codes if codes.dtype == dtype else codes.astype(jnp.float32).astype(dtype)


def _halves_apart(rows: jax.Array) -> jax.Array:
    """Inputs in the order in which `_codes` gives 4-bit codes."""
    return rows.reshape(len(rows), -1, CHUNK // CELL, 2, CELL).swapaxes(2, 3).reshape(rows.shape)


def _halves_together(rows: jax.Array) -> jax.Array:
    return rows.reshape(len(rows), -1, 2, CHUNK // CELL, CELL).swapaxes(2, 3).reshape(rows.shape)


def _weight(weight: Packed, units: int, depth: int, place: Any) -> list[Operand]:
    """Its cells and any block scales, in blocks of `depth` bytes of so many units."""
    assert units % HEIGHT == depth % HEIGHT == 0
    bits, count, width, cells = weight.bits, weight.form.units, weight.form.width, weight.cells
    if count % PANEL or width * bits % 32:
        # The copy engine takes only even strides, so a ragged weight is first filled up.
        codes = _padded(panels.unpack_codes(cells, bits, count, width), PANEL, 32 // bits)
        cells = panels.pack_codes(codes, bits)
    cells = cells.reshape(-(-count // PANEL), -1, PANEL * CELL)
    operands = [Operand(cells, (units // PANEL, depth // CELL, PANEL * CELL), place)]
    if isinstance(weight, Ggml):
        scales = weight.scales.astype(jnp.float16)
        if count % PANEL:
            by_unit = panels.from_panels(scales, (count, width // BLOCK))
            scales = panels.to_panels(_padded(by_unit, PANEL, 1))
        block = (units // PANEL, depth * 8 // bits // BLOCK, PANEL)
        operands.append(Operand(scales.reshape(len(cells), -1, PANEL), block, place))
    return operands


def _grid(tiles: int, steps: int, most_splits: int) -> tuple[int, int, int]:
    splits = max(n for n in range(1, most_splits + 1) if steps % n == 0)
    return splits, tiles, steps // splits


def _padded(matrix: jax.Array, *multiples: int) -> jax.Array:
    return jnp.pad(matrix, [(0, -n % m) for n, m in zip(matrix.shape, multiples, strict=True)])
