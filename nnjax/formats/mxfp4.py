"""mxfp4: the microscaling format with E2M1 elements, 4.25 bits a weight."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.formats.microscaling import Microscaled
from nnjax.formats.minifloat import E2M1
from nnjax.formats.prepared import Dither, Form, read_array, require_names
from nnjax.formats.scaled import joined, pack

_BYTES = 17  # of a block
_NEGATIVE_ZERO = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Mxfp4(Microscaled):
    """A file holds GGML's blocks: a scale, then 16 bytes whose low bits are the first half."""

    names = ("mxfp4",)
    element = E2M1
    levels = E2M1.levels

    @classmethod
    def quantize(cls, blocks: jax.Array, dither: Dither) -> tuple[jax.Array, jax.Array]:
        indices, scales = super().quantize(blocks, dither)
        # GGML writes only the positive zero.
        return host.namespace(indices).where(indices == _NEGATIVE_ZERO, 0, indices), scales

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        require_names(arrays, "blocks")
        shape = form.units, cls.count_blocks(form.width) * _BYTES
        indices, scales = _split(read_array(arrays, "blocks", jnp.uint8, shape), form.width)
        cls.require_finite_scales(scales)
        return pack(cls, form, indices, scales)

    def file_arrays(self) -> dict[str, jax.Array]:
        indices, scales = self.unpack()
        indices = self.in_blocks(indices)
        parts = [scales[..., None], indices[..., :16] | (indices[..., 16:] << 4)]
        blocks = host.namespace(parts).concatenate(parts, axis=-1)
        return {"blocks": joined(blocks, scales.shape[1] * _BYTES)}


@host.numpy_if_small
def _split(blocks: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Split a file's blocks into (units, width) indices and (units, blocks) scales."""
    blocks = blocks.reshape(len(blocks), blocks.shape[1] // _BYTES, _BYTES)
    scales, pairs = blocks[..., 0], blocks[..., 1:]
    return joined(host.namespace(pairs).concatenate([pairs & 0xF, pairs >> 4], -1), width), scales
