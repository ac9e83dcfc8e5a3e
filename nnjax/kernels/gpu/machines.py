"""The hardware operations of a kernel, written for Hopper and for Pallas's interpret mode.

A kernel is `step(machine, *blocks, total) -> total`. Each block of threads runs it along the last
axis of a grid, and stores one total. Only register layouts, copies and tensor-core instructions
differ between the two machines.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from nnjax.formats.panels import PANEL

CHUNK = 32  # the inputs that go to the tensor cores at once: one block of GGML's
HEIGHT = 64  # the rows of their left side: a panel for each of four warps
CELL = 4  # bytes

Ref = Any
_MATRIX = plgpu.Layout.WGMMA
_SWIZZLED = (plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(2 * CHUNK))


class BlockOperand(NamedTuple):
    """An array, read in blocks. What a block holds beyond the array's edge is zero."""

    array: jax.Array
    block: tuple[int, ...]
    place: Callable[[Any, Any], tuple[Any, ...]]  # of the block, from the tile and the step
    is_multiplied: bool = False  # whether tensor cores read it


class Launch(NamedTuple):
    """A kernel's step and operands, and its grid of (splits, tiles, steps)."""

    step: Callable[..., jax.Array]
    operands: Sequence[BlockOperand]
    total: jax.ShapeDtypeStruct
    grid: tuple[int, int, int]
    stages: int
    scratch: tuple[int, int] | None = None

    @property
    def totals(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.grid[:2], *self.total.shape), self.total.dtype)

    def place(self, operand: BlockOperand, split: Any, tile: Any, step: Any) -> tuple[Any, ...]:
        return operand.place(tile, split * self.grid[2] + step)


def launch(plan: Launch) -> jax.Array:
    """Run a kernel, giving totals of shape (splits, tiles, *total.shape)."""
    with jax.enable_x64(False):
        return lax.platform_dependent(
            *[_at_least(o.array, o.block) for o in plan.operands],
            cuda=functools.partial(Hopper.run, plan),
            default=functools.partial(Interpreter.run, plan),
        )


class Interpreter:
    """The reference meaning of each of `Hopper`'s operations."""

    @classmethod
    def run(cls, plan: Launch, *arrays: jax.Array) -> jax.Array:
        def kernel(*refs: Ref) -> None:
            *blocks, total = refs
            so_far = jnp.where(pl.program_id(2) == 0, 0, total[...])
            total[...] = plan.step(cls(), *blocks, so_far)

        whole = [
            _at_least(a, [n + -n % size for n, size in zip(a.shape, o.block, strict=True)])
            for a, o in zip(arrays, plan.operands, strict=True)
        ]
        return pl.pallas_call(
            kernel,
            plan.totals,
            grid=plan.grid,
            in_specs=[
                pl.BlockSpec(o.block, functools.partial(plan.place, o)) for o in plan.operands
            ],
            out_specs=pl.BlockSpec((None, None, *plan.total.shape), lambda i, j, _: (i, j, 0, 0)),
            interpret=True,
        )(*whole)

    def pairs(self, cells: Ref, first: int, count: int) -> jax.Array:
        """Read `count` cells per unit of (panels, cells, bytes) as uint16 (units, 2 * count)."""
        part = cells[:, pl.ds(first, count)].reshape(-1, count, PANEL, 2, 2)
        return lax.bitcast_convert_type(part, jnp.uint16).swapaxes(1, 2).reshape(-1, 2 * count)

    def side_by_side(self, parts: Sequence[jax.Array]) -> jax.Array:
        return jnp.hstack(parts)

    def per_unit(self, scales: Ref, block: int, columns: int) -> jax.Array:
        """Read one block's scales from (panels, blocks, units) as float32 (units, columns)."""
        return scales[:, block].astype(jnp.float32).reshape(-1, 1).repeat(columns, 1)

    def per_row(self, scales: Ref, block: int, units: int) -> jax.Array:
        """Read one block's scales from (blocks, rows) as (units, rows)."""
        return scales[block][None].repeat(units, 0)

    def matmuls(self, chunks: Sequence[jax.Array], rows: Ref, apart: bool) -> list[jax.Array]:
        """Multiply each chunk by its part of the rows, and sum them unless kept `apart`."""
        terms = [_dot(chunk, rows[:, _chunk(i)].T) for i, chunk in enumerate(chunks)]
        return terms if apart else [functools.reduce(jnp.add, terms)]

    def transposed_matmul(self, layers: Sequence[Sequence[jax.Array]], rows: Ref) -> jax.Array:
        """Sum `layer.T @ rows.T`, where a layer is a list of chunks side by side."""
        terms = [_dot(jnp.hstack(chunks).T, rows[...].T) for chunks in layers]
        return functools.reduce(jnp.add, terms)


@dataclasses.dataclass(frozen=True)
class Hopper:
    """One warpgroup, which the copy engine feeds through shared memory."""

    scratch: Sequence[Ref]

    @classmethod
    def run(cls, plan: Launch, *arrays: jax.Array) -> jax.Array:
        def kernel(*refs: Ref) -> None:
            sources, (totals, *scratch) = refs[: len(arrays)], refs[len(arrays) :]
            split, tile = lax.axis_index("split"), lax.axis_index("tile")

            def step(_: Any, *blocks_and_total: Any) -> jax.Array:
                total = plan.step(cls(scratch), *blocks_and_total)
                plgpu.commit_smem()  # or the next copy into these blocks could overtake the reads
                return total

            specs = [
                plgpu.BlockSpec(
                    o.block,
                    functools.partial(plan.place, o, split, tile),
                    transforms=_SWIZZLED if o.is_multiplied else (),
                )
                for o in plan.operands
            ]
            totals[split, tile] = plgpu.emit_pipeline(
                step,
                grid=plan.grid[2:],
                in_specs=specs,
                max_concurrent_steps=plan.stages,
                init_carry=plgpu.layout_cast(jnp.zeros_like(plan.total), _MATRIX),
            )(*sources)

        layers = (
            [plgpu.SMEM(plan.scratch, jnp.bfloat16, transforms=_SWIZZLED)] if plan.scratch else []
        )
        return plgpu.kernel(
            kernel,
            out_type=plan.totals,
            scratch_types=layers,
            grid=plan.grid[:2],
            grid_names=("split", "tile"),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(*arrays)

    def pairs(self, cells: Ref, first: int, count: int) -> jax.Array:
        panels, depth, _ = cells.shape

        @_to_registers((panels * PANEL, 2 * count), jnp.uint16, plgpu.RefType())
        def read(cells: Any) -> Any:
            # Panels are a matrix in tiles of 16 units by one cell, so each lane reads whole cells.
            pair, space = ir.IntegerType.get_signless(16), cells.type.memory_space
            kind = ir.MemRefType.get((panels, depth, PANEL, 2), pair, memory_space=space)
            tiles = mosaic.utils.ptr_as_memref(mosaic.utils.memref_ptr(cells), kind)
            tiles = mosaic.memref_slice(tiles, (slice(None), mosaic.ds(first, count)))
            return _untiled(tiles, mosaic.WGMMA_LAYOUT, is_signed=False)

        return read(cells)

    def side_by_side(self, parts: Sequence[jax.Array]) -> jax.Array:
        (units, width), dtype = parts[0].shape, parts[0].dtype
        shape = (units, width * len(parts))

        @_to_registers(shape, dtype, *[_MATRIX] * len(parts))
        def join(*parts: Any) -> Any:
            zero = mosaic.c(0, parts[0].mlir_dtype)
            whole = mosaic.FragmentedArray.splat(zero, shape, mosaic.WGMMA_LAYOUT)
            for i, part in enumerate(parts):
                whole[:, i * width : (i + 1) * width] = part
            return whole

        return join(*parts)

    def per_unit(self, scales: Ref, block: int, columns: int) -> jax.Array:
        shape = (scales.shape[0] * PANEL, columns)

        @_to_registers(shape, jnp.float32, plgpu.RefType())
        def read(scales: Any) -> Any:
            tiles = mosaic.memref_slice(scales, (slice(None), block))
            column = _untiled(tiles, mosaic.WGMMA_LAYOUT.reduce((1,)))
            wide = column.astype(ir.F32Type.get())
            return wide.broadcast_in_dim(shape, (0,), mosaic.WGMMA_LAYOUT)

        return read(scales)

    def per_row(self, scales: Ref, block: int, units: int) -> jax.Array:
        shape = (units, scales.shape[1])

        @_to_registers(shape, scales.dtype, plgpu.RefType())
        def read(scales: Any) -> Any:
            tiles = mosaic.memref_slice(scales, mosaic.ds(block, 1))
            row = _untiled(tiles, mosaic.WGMMA_LAYOUT.reduce((0,)))
            return row.broadcast_in_dim(shape, (1,), mosaic.WGMMA_LAYOUT)

        return read(scales)

    def matmuls(self, chunks: Sequence[jax.Array], rows: Ref, apart: bool) -> list[jax.Array]:
        def multiply(*sums: Ref) -> list[jax.Array]:
            for i, chunk in enumerate(chunks):
                plgpu.wgmma(sums[i if apart else 0], chunk, rows.at[:, _chunk(i)].transpose((1, 0)))
            return [total[...] for total in sums]  # waits only once all have been started

        sums = plgpu.ACC((len(chunks[0]), rows.shape[0]), jnp.float32)
        return pl.run_scoped(multiply, *[sums] * (len(chunks) if apart else 1))

    def transposed_matmul(self, layers: Sequence[Sequence[jax.Array]], rows: Ref) -> jax.Array:
        # Tensor cores transpose a matrix only as they read it from shared memory.
        (scratch,), units = self.scratch, rows.shape[1]
        places = [scratch.at[pl.ds(i * units, units)] for i in range(len(layers))]
        for place, chunks in zip(places, layers, strict=True):
            for i, chunk in enumerate(chunks):
                place[:, _chunk(i)] = chunk
        plgpu.commit_smem()

        def multiply(total: Ref) -> jax.Array:
            for place in places:
                plgpu.wgmma(total, place.transpose((1, 0)), rows.transpose((1, 0)))
            return total[...]

        return pl.run_scoped(multiply, plgpu.ACC((scratch.shape[1], rows.shape[0]), jnp.float32))


Machine = Hopper | Interpreter


def _to_registers(shape: tuple[int, int], dtype: Any, *arguments: Any) -> Callable[..., Any]:
    """Make a decorator that runs a function in Mosaic, since Pallas cannot load panels."""
    result = plgpu.ShapeDtypeStruct(shape, dtype, _MATRIX)
    inline = plgpu.inline_mgpu(arg_types=arguments, return_type=result)
    return lambda function: inline(lambda _, *values: function(*values))


def _untiled(tiles: Any, layout: Any, is_signed: bool | None = None) -> Any:
    no_swizzle, rank = 16, len(layout.base_tile_shape)
    return mosaic.FragmentedArray.load_tiled(
        tiles, no_swizzle, is_signed=is_signed, layout=layout, optimized=False, tiling_rank=rank
    )


def _chunk(index: int) -> Any:
    return pl.ds(index * CHUNK, CHUNK)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return a.astype(jnp.float32) @ b.astype(jnp.float32)


def _at_least(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    return jnp.pad(array, [(0, max(b - a, 0)) for a, b in zip(array.shape, shape, strict=True)])
