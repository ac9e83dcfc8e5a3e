"""Dense layers, and plain, transposed and depthwise convolutions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnjax.interop.c.ir import Buffer, Call, ConstantArray, Overlap, Struct
from nnjax.interop.c.operation import Operand, Operation
from nnjax.interop.c.operators.finishing import LayerWeights, finishing
from nnjax.interop.c.operators.residual import residual_add
from nnjax.interop.c.operators.weight_layouts import choose_layout
from nnjax.interop.c.operators.windows import Axis, Geometry

_TILE_PIXELS = 4
_FREE_SCRATCH = 2048  # a tile may always take this many bytes, and else as many as x and y do


class _Convolution(NamedTuple):
    """A `convolution_t`, and what a call of it needs."""

    struct: Struct
    scratch: Buffer
    tile_pixels: int


def fully_connected(op: Operation) -> Iterator[Call]:
    x, weight, bias = op.inputs[:3]
    rows = x.size // weight.shape[1]
    geometry = Geometry(1, Axis(1, 1), Axis(rows, rows), weight.shape[1])
    yield _convolve(op, geometry, LayerWeights.of(weight, bias), groups=1)


def convolution(op: Operation) -> Iterator[Call]:
    _, weight, bias = op.inputs[:3]
    geometry = Geometry.of(op, weight.shape[1:3])
    yield _convolve(
        op, geometry, LayerWeights.of(weight, bias), geometry.channels // weight.shape[3]
    )


def depthwise_convolution(op: Operation) -> Iterator[Call]:
    (x, weight, bias), y = op.inputs, op.output
    geometry, weights = (
        Geometry.of(op, weight.shape[1:3]),
        LayerWeights.of(weight, bias, units_axis=3),
    )
    if geometry.channels == 1:
        yield _convolve(op, geometry, weights, groups=1)
        return
    # These weights are few and each is used once a pixel, so they are not packed.
    values = weights.matrix.T.astype(np.float32 if x.dtype == "float32" else np.int8)
    fields = {
        "window": geometry.struct(),
        "whole_columns": geometry.columns.whole_windows,
        "multiplier": len(weights.values) // geometry.channels,
        "zero_point": x.zero_point,
        "weights": ConstantArray("weight", values.ravel(), alignment=4),
        **finishing(op, x, weights, input_offset=-x.zero_point),
    }
    offsets = Buffer.new("taps", "int32", 2 * geometry.taps)
    arguments = [Struct("depthwise_t", fields), x.array, y.array, offsets]
    kernel = f"convolve_depthwise_{x.dtype}"
    yield Call(kernel, arguments, [geometry.overlap(x, y)], y.size * geometry.taps)


def transposed_convolution(op: Operation) -> Iterator[Call]:
    """Compute each block of stride by stride output pixels as the units of a plain convolution."""
    (shape, weight, x, bias, *_), y = (*op.inputs, None), op.output
    weights, (units, *size, channels) = LayerWeights.of(weight, bias), weight.shape
    strides = op.options["stride_h"], op.options["stride_w"]
    starts, lengths = op.options.get("crop", ((0, 0), shape.data[1:3].tolist()))

    def axis(input: int, taps: int, stride: int, start: int, length: int) -> Axis:
        size, skipped = -(-taps // stride), start // stride
        blocks = -(-(start + length) // stride) - skipped
        return Axis(input, blocks, size, padding=size - 1 - skipped)

    rows, columns = map(axis, x.shape[1:3], size, strides, starts, lengths)
    geometry = Geometry(x.shape[0], rows, columns, channels)
    # Output `stride * block + phase` takes tap `stride * back + phase` of input `block - back`.
    values = np.pad(
        weights.values, [(0, 0), *((0, -n % s) for n, s in zip(size, strides, strict=True)), (0, 0)]
    )
    values = values.reshape(units, rows.size, strides[0], columns.size, strides[1], channels)
    values = values[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    phases, scales = strides[0] * strides[1], weights.scales
    weights = weights._replace(
        values=values.reshape(phases * units, -1),
        scales=scales if scales is None or len(scales) == 1 else np.tile(scales, phases),
        biases=np.tile(weights.biases, phases),
    )
    layer = _layer(op, x, geometry, weights, groups=1)
    scatter = {
        "block_rows": strides[0],
        "block_columns": strides[1],
        "top": starts[0] % strides[0],
        "left": starts[1] % strides[1],
        "rows": lengths[0],
        "columns": lengths[1],
        "units": units,
    }
    tile = Buffer.new("tile", y.dtype, layer.tile_pixels * phases * units)
    arguments = [layer.struct, x.array, y.array, layer.scratch]
    arguments += [Struct("block_scatter_t", scatter, "scatter"), tile]
    multiply_adds = x.size // channels * weight.size
    yield Call(f"convolve_transposed_{x.dtype}", arguments, multiply_adds=multiply_adds)


def _convolve(op: Operation, geometry: Geometry, weights: LayerWeights, groups: int) -> Call:
    x, y = op.inputs[0], op.output
    layer = _layer(op, x, geometry, weights, groups)
    kernel, arguments = "convolve", [layer.struct, x.array, y.array, layer.scratch]
    overlaps = [geometry.overlap(x, y, layer.tile_pixels)]
    if "before_add" in op.options:
        own, residual = Operand(op.options["before_add"][0], y.array), op.inputs[3]
        tile = Buffer.new("tile", y.dtype, layer.tile_pixels * len(weights.values))
        kernel = "convolve_and_add"
        arguments += [residual_add(own, residual, y, op.bounds), residual.array, tile]
        overlaps.append(Overlap(y.buffer, residual.array))
    return Call(f"{kernel}_{x.dtype}", arguments, overlaps, geometry.pixels * weights.values.size)


def _layer(
    op: Operation, x: Operand, geometry: Geometry, weights: LayerWeights, groups: int
) -> _Convolution:
    matrix = weights.matrix
    units, depth = matrix.shape
    is_affordable = 9 * depth <= max(_FREE_SCRATCH, x.size + op.output.size)
    tiled = x.dtype == "int8" and geometry.pixels >= _TILE_PIXELS - 1 and is_affordable
    tile_pixels = _TILE_PIXELS if tiled else 1
    layout = choose_layout(matrix, groups, x.dtype, weights.format, tiled)

    # The scratch memory holds the tile, then the gathered patches, then a selection from one.
    is_unpadded = groups == 1 and layout.depth == depth
    patch_size = 0 if is_unpadded and geometry.has_contiguous_patches else layout.depth
    patch_step = patch_size if layout.widest_selection else 0
    selection_start = layout.tile_size + patch_size + (tile_pixels - 1) * patch_step
    scratch = Buffer.new("scratch", x.dtype, max(selection_start + layout.widest_selection, 1))

    def stored(role: str, values: np.ndarray | None) -> ConstantArray | None:
        return None if values is None else ConstantArray(role, values)

    cursor = {
        "values": ConstantArray("weight", layout.values, alignment=4),
        "indices": stored("indices", layout.indices),
        "counts": stored("counts", layout.counts),
        "depth": layout.depth,
    }
    fields = {
        "window": geometry.struct(),
        "groups": groups,
        "group_channels": geometry.channels // groups,
        "group_units": units // groups,
        "zero_point": x.zero_point,
        "is_pointwise": int(is_unpadded and geometry.is_pointwise),
        "tile_pixels": tile_pixels,
        "patch_start": layout.tile_size,
        "patch_step": patch_step,
        "selection_start": selection_start,
        "selections": stored("selections", layout.selections),
        "weights": Struct("weight_cursor_t", cursor),
        "arrange": layout.arrange,
        "multiply": layout.multiply,
        **finishing(op, x, weights, 128 if tiled else 0, tile_pixels),
    }
    return _Convolution(Struct("convolution_t", fields), scratch, tile_pixels)
