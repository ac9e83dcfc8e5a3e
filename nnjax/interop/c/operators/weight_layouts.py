"""Laying out the weights of a dense layer or convolution for the kernels that multiply by them.

A matrix has a row for each unit. Its zeros are left out if that saves both flash and instructions,
in whichever way saves the most instructions. The kernels' comments describe each layout.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

BLOCK_UNITS = 16  # how many units `convolve_tile` multiplies at a time
_KERNEL_BYTES = 128  # a sparse layout must save at least this much, since it needs its own kernel


class WeightLayout(NamedTuple):
    """Weights as a kernel reads them.

    Attributes:
        multiply: The kernel.
        depth: The length of the patches that it reads, with any padding.
        instructions: An estimate for one tile on a Cortex-M4.
        arrange: The kernel that makes its tile from patches, unless it takes a patch as it is.
        selections: For each block of units, how many inputs it keeps, and then which.
        widest_selection: The greatest of those counts.
    """

    multiply: str
    values: np.ndarray
    depth: int
    instructions: float
    arrange: str | None = None
    indices: np.ndarray | None = None
    counts: np.ndarray | None = None
    selections: np.ndarray | None = None
    widest_selection: int = 0

    @property
    def nbytes(self) -> int:
        arrays = self.values, self.indices, self.counts, self.selections
        return sum(array.nbytes for array in arrays if array is not None)

    @property
    def tile_size(self) -> int:
        """The bytes of scratch memory that `arrange` fills, on the core that needs most."""
        depth = max(self.widest_selection or self.depth, 8)  # Helium reads 64 bytes at a time
        return {None: 0, "arrange_by_input": 4, "arrange_in_blocks": 8}[self.arrange] * depth


class _DenseKernel(NamedTuple):
    """A kernel that takes all weights: the multiple of its rows' length, and their packing."""

    multiply: str
    multiple: int
    pack: Callable[[np.ndarray], np.ndarray]
    per_weight: float
    arrange: str | None = None


class _SparseKernel(NamedTuple):
    """A kernel that takes `block` weights for each index, `group` blocks at a time."""

    multiply: str
    block: int
    group: int
    per_block: float
    arrange: str | None = None


def choose_layout(
    matrix: np.ndarray, groups: int, dtype: str, format: str, tiled: bool
) -> WeightLayout:
    """The layout of weights in a `format`, for inputs of `dtype`, one pixel or a tile at a time."""
    inputs = "tile" if tiled else dtype
    dense = _DENSE[inputs, format]
    blocks = [
        group[start : start + BLOCK_UNITS]
        for group in np.split(matrix, groups)
        for start in range(0, len(group), BLOCK_UNITS)
    ]
    whole = _whole(blocks, dense)
    if np.count_nonzero(matrix) > 0.9 * matrix.size:
        return whole
    rows = matrix.astype(np.float32) if dtype == "float32" else matrix
    pruned = [*_selected(blocks, dense), *(_indexed(rows, kernel) for kernel in _SPARSE[inputs])]
    smaller = [own for own in pruned if own.nbytes + _KERNEL_BYTES <= whole.nbytes]
    return min([whole, *smaller], key=lambda layout: layout.instructions)


def packed_rows(rows: np.ndarray) -> np.ndarray:
    """Pack int4 values two to a byte, the first in the low nibble. Each row starts a byte."""
    rows = _padded(rows, 1, 2)
    return _nibbles(rows[:, ::2], rows[:, 1::2])


def _whole(blocks: Sequence[np.ndarray], kernel: _DenseKernel) -> WeightLayout:
    blocks = [_padded(block, 1, kernel.multiple) for block in blocks]
    values = np.concatenate([block.ravel() for block in map(kernel.pack, blocks)])
    depth = blocks[0].shape[1]
    cost = sum(block.size * kernel.per_weight + 6 * len(block) for block in blocks)
    return WeightLayout(
        kernel.multiply, values, depth, cost + _ARRANGING[kernel.arrange] * depth, kernel.arrange
    )


def _selected(blocks: Sequence[np.ndarray], kernel: _DenseKernel) -> Iterator[WeightLayout]:
    """For each block of units, dense weights for only the inputs that any of them uses."""
    depth = blocks[0].shape[1]
    if depth >= 2**16 - 8:
        return
    selections, narrowed = [], []
    for block in blocks:
        kept = np.flatnonzero(block.any(0)) if block.any() else np.zeros(1, int)
        multiple = max(kernel.multiple, 4)
        narrowed.append(_padded(block[:, kept], 1, multiple))
        selections.append([narrowed[-1].shape[1], *_padded(kept, 0, multiple)])
    layout, counts = _whole(narrowed, kernel), [own[0] for own in selections]
    per_input = 14 + _ARRANGING[kernel.arrange] if kernel.arrange else 3.5
    yield layout._replace(
        depth=depth,
        instructions=layout.instructions + sum(per_input * (count + 10) for count in counts),
        selections=np.concatenate(selections).astype(np.uint16),
        widest_selection=max(counts),
    )


def _indexed(matrix: np.ndarray, kernel: _SparseKernel) -> WeightLayout:
    """The blocks that are not zero, with their places in the panels that each row is cut into."""
    matrix = _padded(matrix, 1, 4 if kernel.arrange else kernel.block)
    width = min(256 if kernel.block == 1 else 128, matrix.shape[1] // kernel.block)
    panels = _padded(matrix, 1, width * kernel.block).reshape(-1, width, kernel.block)
    panel, index = np.nonzero(panels.any(-1))
    kept = np.bincount(panel, minlength=len(panels))
    counts = -(-kept // kernel.group)
    # Zeros at index 0 fill each panel's last group.
    fillers = counts * kernel.group - kept
    places = np.arange(len(panel)) + (np.cumsum(fillers) - fillers)[panel]
    total = max(int(counts.sum()) * kernel.group, 1)
    values, indices = np.zeros((total, kernel.block), matrix.dtype), np.zeros(total, np.uint8)
    values[places], indices[places] = panels[panel, index], index
    depth = matrix.shape[1]
    cost = total * kernel.per_block + 10 * (len(matrix) + len(panels))
    cost += _ARRANGING[kernel.arrange] * depth
    return WeightLayout(
        kernel.multiply,
        values.ravel(),
        depth,
        cost,
        kernel.arrange,
        indices,
        counts.astype(np.uint8),
    )


def _padded(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    widths = [(0, -n % multiple * (own == axis)) for own, n in enumerate(array.shape)]
    return np.pad(array, widths)


def _nibbles(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low & 15 | high << 4).astype(np.int8)


def _pairs_in_nibbles(values: np.ndarray) -> np.ndarray:
    """Pack each eight int4 values into four bytes: the first four low, and the others high."""
    return _nibbles(*values.reshape(-1, 2, 4).swapaxes(0, 1))


def _interleaved(rows: np.ndarray, run: int = 4, multiple: int = 1) -> np.ndarray:
    """Interleave each four rows in runs. Any other rows follow whole, padded to a `multiple`."""
    fours, rest = np.split(rows, [len(rows) // 4 * 4])
    fours = fours.reshape(-1, 4, rows.shape[1] // run, run).swapaxes(1, 2)
    return np.append(fours, _padded(rest, 1, multiple))


# The instructions for each input of a tile, and below for each weight or block, on a Cortex-M4.
_ARRANGING = {None: 0, "arrange_in_blocks": 6, "arrange_by_input": 15}

_DENSE = {
    ("tile", "int8"): _DenseKernel("multiply_tile_by_int8", 4, np.ravel, 3.5, "arrange_in_blocks"),
    ("tile", "int4"): _DenseKernel(
        "multiply_tile_by_int4", 8, _pairs_in_nibbles, 3.9, "arrange_in_blocks"
    ),
    ("int8", "int8"): _DenseKernel("multiply_pixel_by_int8", 4, _interleaved, 1.4),
    ("int8", "int4"): _DenseKernel(
        "multiply_pixel_by_int4",
        4,
        lambda rows: _pairs_in_nibbles(_interleaved(_padded(rows, 0, 4))),
        1.8,
    ),
    ("int16", "int8"): _DenseKernel(
        "multiply_int16_by_int8", 4, lambda rows: rows.reshape(-1, 4)[:, [0, 2, 1, 3]], 2
    ),
    **{
        ("float32", format): _DenseKernel(
            f"multiply_floats_by_{format}", 1, functools.partial(_interleaved, run=1), cost
        )
        for format, cost in [("float32", 3), ("bfloat16", 5), ("float16", 5), ("int8", 5)]
    },
    ("float32", "int4"): _DenseKernel(
        "multiply_floats_by_int4",
        1,
        lambda rows: packed_rows(_interleaved(rows, run=1, multiple=2)[None]),
        5.5,
    ),
}

_SPARSE = {
    "tile": [
        _SparseKernel("multiply_tile_by_blocks", 4, 1, 19, "arrange_in_blocks"),
        _SparseKernel("multiply_tile_by_sparse", 1, 4, 9.5, "arrange_by_input"),
    ],
    "int8": [
        _SparseKernel("multiply_pixel_by_blocks", 4, 2, 9.5),
        _SparseKernel("multiply_pixel_by_sparse", 1, 4, 4.25),
    ],
    "int16": [_SparseKernel("multiply_int16_by_sparse", 1, 4, 5)],
    "float32": [_SparseKernel("multiply_float32_by_sparse", 1, 4, 5)],
}
