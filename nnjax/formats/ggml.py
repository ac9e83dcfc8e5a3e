"""GGML's Q4_0 and Q8_0: blocks of 32 inputs of one unit, each with a float16 scale."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.formats import panels
from nnjax.formats.exact import divide, multiply, round_away, round_stochastically
from nnjax.formats.minifloat import Minifloat
from nnjax.formats.prepared import Dither, Form, Prepared, read_array, require_names, to_be_rounded

BLOCK = 32
_BITS = {"q4_0": 4, "q8_0": 8}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Ggml(Prepared):
    """Quantised values, offset by 8 or 128, and the scales of their blocks, both in panels."""

    cells: jax.Array
    scales: jax.Array

    names = tuple(_BITS)
    takes_numpy = True

    @classmethod
    def encode(cls, form: Form, matrix: jax.Array) -> Self:
        form.require_multiples(width=BLOCK)
        return cls(form, *_quantize(matrix, _BITS[form.name]))

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        form.require_multiples(width=BLOCK)
        require_names(arrays, "blocks")
        bits, count = _BITS[form.name], form.width // BLOCK
        size = 2 + BLOCK * bits // 8
        blocks = read_array(arrays, "blocks", jnp.uint8, (form.units, count * size))
        return cls(form, *_from_blocks(blocks, count, bits))

    @property
    def bits(self) -> int:
        return _BITS[self.format]

    @property
    def limit(self) -> str:
        largest = 65504 * (8 if self.bits == 4 else 127)
        return f"finite, and at most {largest} in {self.format}, whose scales are float16"

    def matrix(self) -> jax.Array:
        unsigned, scales = self._by_block()
        q = unsigned.astype(jnp.float32) - 2 ** (self.bits - 1)
        values = q * scales.astype(jnp.float32)[..., None]
        return values.reshape(self.form.units, self.form.width)

    def with_matrix(self, matrix: jax.Array, dither: Dither = None) -> Self:
        if dither is None:
            return self.encode(self.form, matrix)
        return type(self)(self.form, *_quantize_stochastically(matrix, dither, self.bits))

    def with_units(self, matrix: jax.Array, moving: jax.Array, dither: Dither = None) -> Self:
        new, old = (w.file_arrays()["blocks"] for w in (self.with_matrix(matrix, dither), self))
        return self.from_arrays(self.form, {"blocks": jnp.where(moving[:, None], new, old)})

    def file_arrays(self) -> dict[str, jax.Array]:
        unsigned, scales = self._by_block()
        payload = (
            unsigned[..., :16] | (unsigned[..., 16:] << 4) if self.bits == 4 else unsigned ^ 128
        )
        parts = [scales[..., None].view(jnp.uint8), payload]
        return {"blocks": _joined(host.namespace(parts).concatenate(parts, axis=-1))}

    def _by_block(self) -> tuple[jax.Array, jax.Array]:
        units, width = self.form.units, self.form.width
        unsigned = panels.unpack_values(self.cells, self.bits, units, width)
        scales = panels.from_panels(self.scales, (units, width // BLOCK))
        return in_blocks(unsigned), scales


def in_blocks(array: jax.Array) -> jax.Array:
    """Split the last axis into blocks of 32."""
    return array.reshape(*array.shape[:-1], array.shape[-1] // BLOCK, BLOCK)


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=1)
def _quantize(matrix: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Quantise as GGML does, which uses each scale before rounding it to float16."""
    xp, blocks = host.namespace(matrix), in_blocks(to_be_rounded(matrix))
    if bits == 4:
        first_largest = xp.abs(blocks).argmax(-1, keepdims=True)
        scale = multiply(xp.take_along_axis(blocks, first_largest, -1), -0.125)
    else:
        scale = divide(xp.abs(blocks).max(-1, keepdims=True), 127)
    scaled = multiply(blocks, xp.where(scale == 0, 0, divide(1, scale)))
    unsigned = xp.minimum(xp.trunc(scaled + 8.5), 15) if bits == 4 else round_away(scaled) + 128
    return _prepare(unsigned.astype(jnp.uint8), scale[..., 0].astype(jnp.float16), bits)


def _quantize_stochastically(
    matrix: jax.Array, dither: jax.Array, bits: int
) -> tuple[jax.Array, jax.Array]:
    """Round without bias: with each scale as it is stored, and large enough that nothing clips."""
    blocks, middle = in_blocks(to_be_rounded(matrix)), 2 ** (bits - 1)
    above, below = blocks.max(-1, keepdims=True), -blocks.min(-1, keepdims=True)
    if bits == 4:  # the values run from -8 to 7, and a negative scale mirrors them
        upright, mirrored = jnp.maximum(above / 7, below / 8), jnp.maximum(above / 8, below / 7)
        scale = jnp.where(upright < mirrored, upright, -mirrored)
    else:
        scale = jnp.maximum(above, below) / 127
    scale = Minifloat.of(jnp.float16).round(scale, jnp.zeros_like(scale))  # away from zero
    q = round_stochastically(divide(blocks, jnp.where(scale == 0, 1, scale)), in_blocks(dither))
    unsigned = jnp.clip(q + middle, int(bits == 8), 2 * middle - 1).astype(jnp.uint8)
    return _prepare(unsigned, scale[..., 0].astype(jnp.float16), bits)


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_blocks(blocks: jax.Array, count: int, bits: int) -> tuple[jax.Array, jax.Array]:
    xp, blocks = host.namespace(blocks), blocks.reshape(len(blocks), count, 2 + BLOCK * bits // 8)
    scales, payload = blocks[..., :2].copy().view(jnp.float16)[..., 0], blocks[..., 2:]
    unsigned = xp.concatenate([payload & 0xF, payload >> 4], -1) if bits == 4 else payload ^ 128
    return _prepare(unsigned, scales, bits)


def _prepare(unsigned: jax.Array, scales: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    return panels.pack_values(_joined(unsigned), bits), panels.to_panels(scales)


def _joined(blocks: jax.Array) -> jax.Array:
    units, count, size = blocks.shape
    return blocks.reshape(units, count * size)
