"""Sparse tensors: the forms that FULLY_CONNECTED takes, and expanding any other."""

import math

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.program import Compressed, Sparsity, Tensor
from nnjax.interop.tflite.reading import damaged

# The size of a block along each axis that it declares. onert wants both axes of a 16x1 block, and
# LiteRT only the second of a 1x4 one.
_BLOCKS: dict[str, dict[int, int]] = {
    "sparse": {},
    "sparse_16x1": {0: 16, 1: 1},
    "sparse_1x4": {1: 4},
}
FORMATS = tuple(_BLOCKS)

# Unlike a dense tensor's, a sparse one's shape is not bounded by the size of the file.
_FREE_VALUES, _VALUES_PER_KEPT = 2**22, 1000


def declared(format: str, units: int, rows: Compressed) -> Sparsity:
    block = _BLOCKS[format]
    levels: tuple[int | Compressed, ...] = (units // block.get(0, 1), rows, *block.values())
    return Sparsity(tuple(range(len(levels))), tuple(block), levels)


def recognized(tensor: Tensor) -> tuple[str, Compressed] | None:
    """The format and the rows of a sparse matrix that nnjax can keep as it is."""
    order, block_axes, levels = _checked(tensor)
    sparse = [i for i, level in enumerate(levels) if isinstance(level, Compressed)]
    in_rows = len(tensor.shape) == 2 and sparse == [1] and order == tuple(sorted(order))
    if in_rows and tensor.type == "float32" and isinstance(rows := levels[1], Compressed):
        block = {axis: n for axis, n in zip(block_axes, levels[2:], strict=True) if n != 1}
        for format, known in _BLOCKS.items():
            if block == {axis: n for axis, n in known.items() if n != 1}:
                return format, rows
    return None


def expanded(tensor: Tensor) -> np.ndarray:
    """All values, in the tensor's shape."""
    order, block_axes, levels = sparsity = _checked(tensor)
    sizes = _sizes(tensor.shape, sparsity)
    places = np.zeros(1, np.int64)  # flat, within the levels so far
    for axis, level in zip(order, levels, strict=True):
        if isinstance(level, Compressed):
            counts: np.ndarray = np.diff(level.segments.astype(np.int64))
            fit = len(counts) == len(places) and counts.sum() == len(level.indices)
            within = (level.indices >= 0) & (level.indices < np.int64(sizes[axis]))
            if not (fit and level.segments[0] == 0 and (counts >= 0).all() and within.all()):
                raise damaged("the indices of a sparse axis do not fit its shape")
            places = np.repeat(places, counts) * sizes[axis] + level.indices
            if (np.diff(places) <= 0).any():
                raise damaged("the indices of a sparse axis are out of order")
        else:
            places = (places[:, None] * level + np.arange(level)).ravel()
    kept = np.empty(0, tensor.type) if tensor.data is None else tensor.data
    if len(kept) != len(places):
        raise damaged(f"{len(kept)} sparse values are stored for {len(places)} places")
    values = np.zeros(tensor.size, kept.dtype)
    values[places] = kept
    rank = len(tensor.shape)
    # Each axis within a block goes behind the axis that it subdivides.
    owners = [(axis, 0) if axis < rank else (block_axes[axis - rank], 1) for axis in order]
    nested = values.reshape([sizes[axis] for axis in order])
    return nested.transpose(sorted(range(len(order)), key=owners.__getitem__)).reshape(tensor.shape)


def _checked(tensor: Tensor) -> Sparsity:
    assert tensor.sparsity is not None
    order, block_axes, levels = tensor.sparsity
    rank = len(tensor.shape)
    is_nested = (
        sorted(order[:rank]) == list(range(rank))
        and list(order[rank:]) == list(range(rank, rank + len(block_axes)))
        and list(block_axes) == sorted(set(block_axes) & set(range(rank)))
        and all(isinstance(level, int) and level > 0 for level in levels[rank:])
    )
    sizes = _sizes(tensor.shape, tensor.sparsity) if is_nested else []
    if not (is_nested and 0 < math.prod(sizes) == tensor.size) or any(
        isinstance(level, int) and level != sizes[axis]
        for axis, level in zip(order, levels, strict=True)
    ):
        raise damaged(f"its sparse levels do not fit its shape, {list(tensor.shape)}")
    kept = 0 if tensor.data is None else tensor.data.size
    if tensor.size > max(_FREE_VALUES, _VALUES_PER_KEPT * kept):
        raise NnjaxError(
            f"it stores {kept} values for a shape of {list(tensor.shape)}. nnjax takes that for "
            f"damage, below one value in {_VALUES_PER_KEPT}. Copy or export the file again."
        )
    return tensor.sparsity


def _sizes(shape: tuple[int, ...], sparsity: Sparsity) -> list[int]:
    """The tensor's axes, counted in blocks, and then those within a block."""
    within = [level for level in sparsity.levels[len(shape) :] if isinstance(level, int)]
    block = dict(zip(sparsity.block_axes, within, strict=True))
    return [n // block.get(axis, 1) for axis, n in enumerate(shape)] + within
