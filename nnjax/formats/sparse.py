"""Sparse weights: the blocks that hold a non-zero, in compressed sparse rows of units."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import host
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import is_concrete
from nnjax.formats.prepared import Dither, Form, Prepared, read_array, require_names, require_within

# The shape of a block: (units, inputs).
_BLOCKS = {"sparse": (1, 1), "sparse_16x1": (16, 1), "sparse_1x4": (1, 4)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Sparse(Prepared):
    """A weight with a fixed sparsity pattern: `encode_like` drops values outside it.

    Attributes:
        values: The kept blocks, one after another.
        indices: Each one's column, counted in blocks. uint16 where that holds them.
        segments: Row `i` of blocks owns those from `segments[i]` up to `segments[i + 1]`.
    """

    values: jax.Array
    indices: jax.Array
    segments: jax.Array

    names = tuple(_BLOCKS)
    takes_numpy = True

    @classmethod
    def encode(cls, form: Form, matrix: jax.Array) -> Self:
        form.require_multiples(*_BLOCKS[form.name])
        _require_concrete(form, matrix)
        blocks = _in_blocks(np.asarray(matrix), form)
        kept = blocks.any(axis=(2, 3))
        segments = np.concatenate([[0], kept.sum(1).cumsum()])
        arrays = {"values": blocks[kept].ravel(), "indices": kept.nonzero()[1]}
        return cls.from_arrays(form, arrays | {"segments": segments})

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        form.require_multiples(*_BLOCKS[form.name])
        require_names(arrays, "values", "indices", "segments")
        _require_concrete(form, arrays["indices"], arrays["segments"])
        (rows, columns), count = _block_counts(form), np.size(arrays["indices"])
        size = count * math.prod(_BLOCKS[form.name])
        values = read_array(arrays, "values", jnp.float32, (size,))
        with jax.ensure_compile_time_eval():
            indices = read_array(arrays, "indices", jnp.int32, (count,))
            segments = read_array(arrays, "segments", jnp.int32, (rows + 1,))
            _require_in_order(np.asarray(indices), np.asarray(segments), columns)
            index_type = jnp.uint16 if columns <= 2**16 else jnp.int32
            return cls(form, values, host.to_jax(indices, index_type), segments)

    def matrix(self) -> jax.Array:
        xp, block = host.namespace(self), _BLOCKS[self.format]
        kept = self.values.astype(jnp.float32).reshape(len(self.indices), *block)
        blocks = xp.zeros((*_block_counts(self.form), *block), jnp.float32)
        if xp is np:
            blocks[np.repeat(np.arange(len(blocks)), np.diff(self.segments)), self.indices] = kept
        else:
            blocks = blocks.at[self._block_positions()].set(kept)
        return blocks.swapaxes(1, 2).reshape(self.form.units, self.form.width)

    def with_matrix(self, matrix: jax.Array, dither: Dither = None) -> Self:
        kept = _in_blocks(matrix, self.form)[self._block_positions()]
        return dataclasses.replace(self, values=kept.ravel())

    def file_arrays(self) -> dict[str, jax.Array]:
        return {"values": self.values, "indices": self.indices, "segments": self.segments}

    def _block_positions(self) -> tuple[jax.Array, jax.Array]:
        starts = jnp.zeros(len(self.indices) + 1, jnp.int32).at[self.segments[1:]].add(1)
        return starts.cumsum()[:-1], self.indices.astype(jnp.int32)


def _block_counts(form: Form) -> tuple[int, int]:
    height, width = _BLOCKS[form.name]
    return form.units // height, form.width // width


def _in_blocks(matrix: Any, form: Form) -> Any:
    (rows, columns), (height, width) = _block_counts(form), _BLOCKS[form.name]
    return matrix.reshape(rows, height, columns, width).swapaxes(1, 2)


def _require_concrete(form: Form, *arrays: Any) -> None:
    if not is_concrete(arrays):
        raise NnjaxError(
            f"the size of a {form.name} weight depends on its values, so it cannot be made under "
            "jit, grad or vmap. Encode it outside; inside, weight.encode_like(values) works."
        )


def _require_in_order(indices: np.ndarray, segments: np.ndarray, columns: int) -> None:
    counts = segments[1:].astype(np.int64) - segments[:-1]
    if segments[0] != 0 or segments[-1] != len(indices) or (counts < 0).any():
        raise NnjaxError(
            f"segments is {np.array2string(segments, threshold=12)}. It must rise from 0 to the "
            f"number of indices, {len(indices)}, and never fall."
        )
    require_within("indices", indices, 0, columns - 1)
    rows = np.repeat(np.arange(len(counts)), counts)
    (wrong,) = np.nonzero((np.diff(indices) <= 0) & (np.diff(rows) == 0))
    if wrong.size:
        at = wrong[0]
        raise NnjaxError(
            f"indices[{at + 1}] is {indices[at + 1]}, after {indices[at]} in row {rows[at]}. "
            "Within a row, sort the indices and give each once."
        )
