"""GGML's Q4_0 and Q8_0: blocks of 32 inputs of one unit, each with a float16 scale."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats import panels
from nnjax.formats.exact import divide, multiply, round_away, round_even
from nnjax.formats.hybrid import SMALLEST_RANGE
from nnjax.formats.prepared import Form, Prepared, checked_array, require_names, to_be_rounded

BLOCK = 32
_BITS = {"q4_0": 4, "q8_0": 8}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Ggml(Prepared):
    """Codes, raised by 8 or 128, and scales, both in panels."""

    cells: jax.Array
    scales: jax.Array

    names = tuple(_BITS)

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
        blocks = checked_array(arrays, "blocks", jnp.uint8, (form.units, count * size))
        return cls(form, *_from_blocks(blocks.reshape(form.units, count, size), bits))

    @property
    def bits(self) -> int:
        return _BITS[self.format]

    @property
    def limit(self) -> str:
        largest = 65504 * (8 if self.bits == 4 else 127)
        return f"finite, and at most {largest} in {self.format}, whose scales are float16"

    def matrix(self) -> jax.Array:
        raised, scales = self._by_block()
        codes = raised.astype(jnp.float32) - 2 ** (self.bits - 1)
        values = codes * scales.astype(jnp.float32)[..., None]
        return values.reshape(self.form.units, self.form.width)

    def _with_units(self, matrix: jax.Array, moving: jax.Array) -> Self:
        new, old = (weight._arrays()["blocks"] for weight in (self._with_matrix(matrix), self))
        return self.from_arrays(self.form, {"blocks": jnp.where(moving[:, None], new, old)})

    def _arrays(self) -> dict[str, jax.Array]:
        raised, scales = self._by_block()
        payload = raised[..., :16] | (raised[..., 16:] << 4) if self.bits == 4 else raised ^ 128
        blocks = jnp.concatenate([lax.bitcast_convert_type(scales, jnp.uint8), payload], axis=-1)
        return {"blocks": lax.collapse(blocks, 1)}

    def _by_block(self) -> tuple[jax.Array, jax.Array]:
        units, width = self.form.units, self.form.width
        raised = panels.unpack_codes(self.cells, self.bits, units, width)
        scales = panels.from_panels(self.scales, (units, width // BLOCK))
        return _in_blocks(raised), scales


def round_input(x: jax.Array, half_scales: bool) -> jax.Array:
    """The values that `x` has as Q8_0 blocks, which is how GGML multiplies it."""
    codes, scales = quantize_input(x, half_scales)
    return (codes * scales).reshape(x.shape)


def quantize_input(x: jax.Array, half_scales: bool) -> tuple[jax.Array, jax.Array]:
    """The codes of `x`, (..., blocks, 32), and their scales, (..., blocks, 1), both as floats.

    Scales have float16's digits. Only with `half_scales` do they have its narrow range too.
    """
    sharding = jax.typeof(x).sharding
    if sharding.spec[-1]:  # a block may cross shards
        whole_rows = jax.sharding.PartitionSpec(*tuple(sharding.spec)[:-1], None)
        x = jax.sharding.reshard(x, sharding.update(spec=whole_rows))
    blocks = _in_blocks(x)
    largest = jnp.abs(blocks).max(-1, keepdims=True)
    factor = jnp.where(largest < SMALLEST_RANGE, 0, divide(127, largest))
    scale = divide(largest, 127)
    if half_scales:
        scale = lax.optimization_barrier(scale.astype(jnp.float16)).astype(jnp.float32)
    else:
        scale = lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=10)
    return round_even(multiply(blocks, factor)), scale


def _in_blocks(array: jax.Array) -> jax.Array:
    return array.reshape(*array.shape[:-1], array.shape[-1] // BLOCK, BLOCK)


@functools.partial(jax.jit, static_argnums=1)
def _quantize(matrix: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Codes come from the scale before it is rounded to float16."""
    blocks = _in_blocks(to_be_rounded(matrix))
    if bits == 4:
        first_largest = jnp.abs(blocks).argmax(-1, keepdims=True)
        scale = jnp.take_along_axis(blocks, first_largest, -1) * -0.125
    else:
        scale = divide(jnp.abs(blocks).max(-1, keepdims=True), 127)
    scaled = multiply(blocks, jnp.where(scale == 0, 0, divide(1, scale)))
    raised = jnp.minimum(jnp.trunc(scaled + 8.5), 15) if bits == 4 else round_away(scaled) + 128
    return _prepare(raised.astype(jnp.uint8), scale[..., 0].astype(jnp.float16), bits)


@functools.partial(jax.jit, static_argnums=1)
def _from_blocks(blocks: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    scales, payload = lax.bitcast_convert_type(blocks[..., :2], jnp.float16), blocks[..., 2:]
    raised = jnp.concatenate([payload & 0xF, payload >> 4], -1) if bits == 4 else payload ^ 128
    return _prepare(raised, scales, bits)


def _prepare(raised: jax.Array, scales: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    return panels.pack_codes(lax.collapse(raised, 1), bits), panels.to_panels(scales)
