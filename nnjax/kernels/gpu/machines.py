"""What a kernel asks of the hardware: once for Hopper, once for Pallas's interpret mode.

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

from nnjax.formats.panels import PANEL

CHUNK = 16  # the depth of one tensor-core instruction
HEIGHT = 64  # and the rows of its left side: a panel for each of four warps
CELL = 4  # bytes

Ref = Any
Terms = Sequence[tuple[jax.Array, int]]
_MATRIX = plgpu.Layout.WGMMA
_SWIZZLED = (plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(2 * CHUNK))


class Operand(NamedTuple):
    """An array, read in blocks. What a block holds beyond the array's edge is zero."""

    array: jax.Array
    block: tuple[int, ...]
    place: Callable[[Any, Any], tuple[Any, ...]]  # of the block, from the tile and the step
    is_multiplied: bool = False  # whether tensor cores read it


def launch(
    step: Callable[..., jax.Array],
    operands: Sequence[Operand],
    total: jax.ShapeDtypeStruct,
    grid: tuple[int, int, int],
    stages: int,
    scratch: tuple[int, int] | None = None,
) -> jax.Array:
    """The totals of a grid of (splits, tiles, steps), as (splits, tiles, *total.shape)."""
    plan = _Plan(step, [o._replace(array=None) for o in operands], total, grid, stages, scratch)
    with jax.enable_x64(False):
        return lax.platform_dependent(
            *[_at_least(o.array, o.block) for o in operands],
            cuda=functools.partial(Hopper.run, plan),
            default=functools.partial(Interpreter.run, plan),
        )


class _Plan(NamedTuple):
    step: Callable[..., jax.Array]
    operands: Sequence[Operand]
    total: jax.ShapeDtypeStruct
    grid: tuple[int, int, int]
    stages: int
    scratch: tuple[int, int] | None

    @property
    def totals(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.grid[:2], *self.total.shape), self.total.dtype)

    def place(self, operand: Operand, split: Any, tile: Any, step: Any) -> tuple[Any, ...]:
        return operand.place(tile, split * self.grid[2] + step)


class Interpreter:
    """Says what each of `Hopper`'s operations means."""

    @classmethod
    def run(cls, plan: _Plan, *arrays: jax.Array) -> jax.Array:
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

    def bytes(self, cells: Ref, chunk: int) -> jax.Array:
        """From (panels, cells, bytes), one chunk of each unit's bytes, as (units, CHUNK)."""
        count = CHUNK // CELL
        part = cells[:, pl.ds(chunk * count, count)].reshape(-1, count, PANEL, CELL)
        return part.swapaxes(1, 2).reshape(-1, CHUNK)

    def per_unit(self, scales: Ref, block: int, columns: int) -> jax.Array:
        """From (panels, blocks, units), one block's scales in float32, as (units, columns)."""
        return scales[:, block].astype(jnp.float32).reshape(-1, 1).repeat(columns, 1)

    def per_row(self, scales: Ref, block: int, units: int) -> jax.Array:
        """From (blocks, rows), one block's scales, as (units, rows)."""
        return scales[block][None].repeat(units, 0)

    def products(self, groups: Sequence[Terms], rows: Ref) -> list[jax.Array]:
        """For each group, the sum of its matrices, each times its own chunk of the rows."""
        return [
            functools.reduce(jnp.add, [_dot(a, rows[:, _chunk(i)].T) for a, i in terms])
            for terms in groups
        ]

    def turned_product(self, layers: Sequence[Sequence[jax.Array]], rows: Ref) -> jax.Array:
        """The sum of `layer.T @ rows.T`, where a layer is a list of chunks side by side."""
        terms = [_dot(jnp.hstack(chunks).T, rows[...].T) for chunks in layers]
        return functools.reduce(jnp.add, terms)


@dataclasses.dataclass(frozen=True)
class Hopper:
    """One warpgroup, which the copy engine feeds through shared memory."""

    scratch: Sequence[Ref]

    @classmethod
    def run(cls, plan: _Plan, *arrays: jax.Array) -> jax.Array:
        def kernel(*refs: Ref) -> None:
            sources, (totals, *scratch) = refs[: len(arrays)], refs[len(arrays) :]
            split, tile = lax.axis_index("split"), lax.axis_index("tile")
            specs = [
                plgpu.BlockSpec(
                    o.block,
                    functools.partial(plan.place, o, split, tile),
                    transforms=_SWIZZLED if o.is_multiplied else (),
                )
                for o in plan.operands
            ]
            totals[split, tile] = plgpu.emit_pipeline(
                lambda _, *blocks_and_total: plan.step(cls(scratch), *blocks_and_total),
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

    def bytes(self, cells: Ref, chunk: int) -> jax.Array:
        panels, count = cells.shape[0], CHUNK // CELL

        @_to_registers((panels * PANEL, CHUNK), cells.dtype)
        def read(cells: Any) -> Any:
            # Panels are a matrix in tiles of 16 units by one cell, so no value changes lanes.
            tiles = mosaic.memref_unfold(cells, 2, (PANEL, CELL))
            tiles = mosaic.memref_slice(tiles, (slice(None), mosaic.ds(chunk * count, count)))
            return _untiled(tiles, mosaic.WGMMA_LAYOUT, is_signed=False)

        return read(cells)

    def per_unit(self, scales: Ref, block: int, columns: int) -> jax.Array:
        shape = (scales.shape[0] * PANEL, columns)

        @_to_registers(shape, jnp.float32)
        def read(scales: Any) -> Any:
            tiles = mosaic.memref_slice(scales, (slice(None), block))
            column = _untiled(tiles, mosaic.WGMMA_LAYOUT.reduce((1,)))
            wide = column.astype(mosaic.utils.dtype_to_ir_type(jnp.float32))
            return wide.broadcast_in_dim(shape, (0,), mosaic.WGMMA_LAYOUT)

        return read(scales)

    def per_row(self, scales: Ref, block: int, units: int) -> jax.Array:
        shape = (units, scales.shape[1])

        @_to_registers(shape, scales.dtype)
        def read(scales: Any) -> Any:
            tiles = mosaic.memref_slice(scales, mosaic.ds(block, 1))
            row = _untiled(tiles, mosaic.WGMMA_LAYOUT.reduce((0,)))
            return row.broadcast_in_dim(shape, (1,), mosaic.WGMMA_LAYOUT)

        return read(scales)

    def products(self, groups: Sequence[Terms], rows: Ref) -> list[jax.Array]:
        def multiply(*sums: Ref) -> list[jax.Array]:
            for total, terms in zip(sums, groups, strict=True):
                for matrix, i in terms:
                    plgpu.wgmma(total, matrix, rows.at[:, _chunk(i)].transpose((1, 0)))
            return [total[...] for total in sums]  # waits only once all have been started

        sums = plgpu.ACC((len(groups[0][0][0]), rows.shape[0]), jnp.float32)
        return pl.run_scoped(multiply, *[sums] * len(groups))

    def turned_product(self, layers: Sequence[Sequence[jax.Array]], rows: Ref) -> jax.Array:
        # Tensor cores turn a matrix only as they read it from shared memory.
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


def _to_registers(shape: tuple[int, int], dtype: Any) -> Callable[[Callable[..., Any]], Any]:
    """Runs `read(ref)` one level below Pallas, which has no load for the order of panels."""
    result = plgpu.ShapeDtypeStruct(shape, dtype, _MATRIX)
    inline = plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    return lambda read: inline(lambda _, ref: read(ref))


def _untiled(tiles: Any, layout: Any, is_signed: bool | None = None) -> Any:
    no_swizzle, rank = 16, len(layout.base_tile_shape)
    return mosaic.FragmentedArray.load_tiled(
        tiles, no_swizzle, is_signed=is_signed, layout=layout, optimized=False, tiling_rank=rank
    )


def _chunk(index: int) -> pl.Slice:
    return pl.ds(index * CHUNK, CHUNK)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return a.astype(jnp.float32) @ b.astype(jnp.float32)


def _at_least(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    return jnp.pad(array, [(0, max(b - a, 0)) for a, b in zip(array.shape, shape, strict=True)])
