"""The base class of formats in which `value = levels[index] * scale`, with a scale for each block.

A block is a run of one unit's inputs. A unit's last block may be short, so any shape will do.
"""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import host
from nnjax.errors import NnjaxError
from nnjax.formats import panels
from nnjax.formats.encoded import is_concrete
from nnjax.formats.exact import multiply
from nnjax.formats.prepared import Dither, Form, Prepared, read_array, to_be_rounded


@dataclasses.dataclass(frozen=True, repr=False)
class Scaled(Prepared):
    """Indices into `levels`, and the scales of their blocks, both in panels."""

    cells: jax.Array
    scales: jax.Array

    levels: ClassVar[np.ndarray]  # 16 or 256 of them
    block: ClassVar[int | None]  # None makes all of a unit's inputs one block
    takes_numpy = True

    @classmethod
    @abc.abstractmethod
    def quantize(cls, blocks: jax.Array, dither: Dither) -> tuple[jax.Array, jax.Array]:
        """Turn (units, blocks, size) values into uint8 indices, and (units, blocks, 1) scales."""

    @classmethod
    def dequantize(cls, levels: jax.Array, scales: jax.Array) -> jax.Array:
        """Apply (units, blocks, 1) scales to the levels that were looked up."""
        return multiply(levels, scales.astype(np.float32))

    @classmethod
    def encode(cls, form: Form, matrix: jax.Array) -> Self:
        return _encode(cls, form, matrix, None)

    @classmethod
    def pack(cls, form: Form, indices: jax.Array, scales: jax.Array) -> Self:
        """Make a weight from (units, width) indices and (units, blocks) scales."""
        return cls(form, panels.pack_values(indices, cls._bits()), panels.to_panels(scales))

    def unpack(self) -> tuple[jax.Array, jax.Array]:
        """Return the arguments of `pack`."""
        units, width = self.form.units, self.form.width
        indices = panels.unpack_values(self.cells, self._bits(), units, width)
        return indices, panels.from_panels(self.scales, (units, self.count_blocks(width)))

    def matrix(self) -> jax.Array:
        indices, scales = self.unpack()
        levels = host.namespace(indices).take(self.levels, self.in_blocks(indices), mode="clip")
        return joined(self.dequantize(levels, scales[..., None]), self.form.width)

    def with_matrix(self, matrix: jax.Array, dither: Dither = None) -> Self:
        return _encode(type(self), self.form, matrix, dither)

    def with_units(self, matrix: jax.Array, moving: jax.Array, dither: Dither = None) -> Self:
        new, old = self.with_matrix(matrix, dither).unpack(), self.unpack()
        choose = functools.partial(jnp.where, moving[:, None])
        return self.pack(self.form, *jax.tree.map(choose, new, old))

    @classmethod
    def count_blocks(cls, width: int) -> int:
        return 1 if cls.block is None else -(-width // cls.block)

    @classmethod
    def in_blocks(cls, matrix: jax.Array) -> jax.Array:
        """Split (units, width) into (units, blocks, size), with zeros after the last input."""
        units, width = matrix.shape
        count, size = cls.count_blocks(width), cls.block or width
        padded = host.namespace(matrix).pad(matrix, [(0, 0), (0, count * size - width)])
        return padded.reshape(units, count, size)

    @classmethod
    def read_float8(cls, form: Form, arrays: Mapping[str, Any], dtype: Any) -> jax.Array:
        """Read a file's `codes`, float8 values or their bits, as (units, width) indices."""
        codes = arrays["codes"]
        if getattr(codes, "dtype", None) == jnp.dtype(dtype):
            codes = codes.view(np.uint8)
        codes = read_array({"codes": codes}, "codes", jnp.uint8, form.dims)
        if is_concrete(codes) and np.isnan(cls.levels)[np.asarray(codes)].any():
            raise NnjaxError("codes holds NaN or an infinity. Its values must be finite.")
        return form.to_matrix(codes)

    @classmethod
    def _bits(cls) -> int:
        return 4 if len(cls.levels) == 16 else 8


def joined(blocks: jax.Array, width: int) -> jax.Array:
    """Join (units, blocks, size) into (units, width)."""
    units, count, size = blocks.shape
    return blocks.reshape(units, count * size)[:, :width]


def largest_magnitudes(blocks: jax.Array) -> jax.Array:
    return abs(blocks).max(-1, initial=0.0, keepdims=True)


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=(0, 1))
def pack(kind: Any, form: Form, indices: jax.Array, scales: jax.Array) -> Any:
    """Compute `kind.pack(...)` outside `jit`, in NumPy or in one compiled program."""
    return kind.pack(form, indices, scales)


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=(0, 1))
def _encode(kind: Any, form: Form, matrix: jax.Array, dither: Dither) -> Any:
    # The multiplication makes NumPy take subnormal numbers as zero, as XLA does.
    blocks = kind.in_blocks(multiply(to_be_rounded(matrix), 1))
    indices, scales = kind.quantize(blocks, None if dither is None else kind.in_blocks(dither))
    return kind.pack(form, joined(indices, form.width), scales[..., 0])
