"""int8, int4 and uint8 weights: `value = scale * (code - zero_point)`."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from nnjax.errors import NnjaxError, require_choice
from nnjax.formats import panels
from nnjax.formats.encoded import Weight, is_concrete, uncarried
from nnjax.formats.exact import divide, round_away
from nnjax.formats.prepared import (
    Form,
    Prepared,
    checked_array,
    require_names,
    require_within,
    to_be_rounded,
)

# A sum of this many products of an 8-bit difference and a code still fits in int32.
WIDEST = 65536

# Below this many bytes a unit, keeping its sum would cost over 2% more memory.
_SUMS_KEPT_FROM = 200


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Affine(Prepared):
    """Codes with one scale for each unit, or one for all. Only uint8 has zero points.

    Attributes:
        cells: The codes in panels. Signed ones are raised by 128 or 8, since processors
            multiply unsigned bytes by signed ones.
        scale: (units,) or (1,).
        zero_point: Like `scale`, or None.
        sums: Each unit's sum of `code - zero_point`, which an input's zero point multiplies.
    """

    cells: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    sums: jax.Array | None

    names: ClassVar[tuple[str, ...]] = ("int8", "int4", "uint8")
    keywords: ClassVar[tuple[str, ...]] = ("scales",)

    @classmethod
    def encode(cls, form: Form, matrix: jax.Array, scales: str | None = None) -> Self:
        if scales is None:
            scales = "per_tensor" if form.name == "uint8" else "per_unit"
        require_choice("kind of scales", scales, ["per_unit", "per_tensor"])
        return cls(form, *_quantize(matrix, form.name, scales == "per_tensor"))

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        unsigned, size = form.name == "uint8", math.prod(form.dims)
        require_names(arrays, "codes", "scale", *["zero_point"] * unsigned)
        scale = checked_array(arrays, "scale", jnp.float32, (form.units,), (1,), ()).ravel()
        if is_concrete(scale) and not (np.asarray(scale) > 0).all():
            raise NnjaxError(f"scale holds {np.min(scale):g}. Every scale must be above 0.")
        zero_point = None
        if unsigned:
            zero_point = checked_array(arrays, "zero_point", jnp.int32, scale.shape, ())
            zero_point = jnp.broadcast_to(zero_point, scale.shape)
            if is_concrete(zero_point):
                require_within("zero_point", zero_point, 0, 255)
            raised = checked_array(arrays, "codes", jnp.uint8, form.dims)
        elif form.name == "int4":
            packed = checked_array(arrays, "codes", jnp.uint8, ((size + 1) // 2,))
            raised = panels.unpack_nibbles(packed, size).reshape(form.dims) ^ 8
        else:
            raised = checked_array(arrays, "codes", jnp.int8, form.dims).view(jnp.uint8) ^ 128
        return cls(form, *_prepare(form.to_matrix(raised), scale, zero_point, _bits(form.name)))

    @property
    def bits(self) -> int:
        return _bits(self.format)

    @property
    def per_tensor(self) -> bool:
        return self.scale.shape[-1] == 1

    def raised_codes(self) -> jax.Array:
        """(units, width), unsigned."""
        return panels.unpack_codes(self.cells, self.bits, self.form.units, self.form.width)

    def centred_codes(self) -> jax.Array:
        """(units, width), less the zero points, in int32."""
        return _centred(self.raised_codes(), self.zero_point, self.bits)

    def unit_sums(self) -> jax.Array:
        if self.sums is not None:
            return self.sums
        return self.centred_codes().sum(1, dtype=jnp.int32)

    def matrix(self) -> jax.Array:
        return self.centred_codes().astype(jnp.float32) * self.scale[:, None]

    def with_scale(self, scale: ArrayLike, values: jax.Array) -> Self:
        """The `values` that this weight was encoded from, rounded with a larger scale."""
        scale, matrix = jnp.asarray(scale), self.form.to_matrix(values)
        return type(self)(self.form, *_rescaled(matrix, scale, self.zero_point, self.bits))

    def as_int8(self) -> Self:
        """An int4 weight with the same values and scales, stored in bytes."""
        raised = (self.centred_codes() + _zero(None, 8)).astype(jnp.uint8)
        return type(self)(self.form._replace(name="int8"), *_prepare(raised, self.scale, None, 8))

    def _with_matrix(self, matrix: jax.Array) -> Self:
        """A shared scale that is a `short_scale` stays one."""
        is_short = self.per_tensor and (short_scale(self.scale) == self.scale).all()
        cells, scale, zero_point, sums = _quantize(matrix, self.format, self.per_tensor, is_short)
        return dataclasses.replace(self, cells=cells, scale=scale, zero_point=zero_point, sums=sums)

    def _with_units(self, matrix: jax.Array, moving: jax.Array) -> Self:
        """A scale that all units share stays, and clips."""
        scale, zero_point = self.scale, self.zero_point
        if not self.per_tensor:
            _, *fresh, _ = _quantize(matrix, self.format, False)
            scale, zero_point = jax.tree.map(
                functools.partial(jnp.where, moving), fresh, [scale, zero_point]
            )
        raised = round_away(divide(matrix, scale[:, None])).astype(jnp.int32) + _zero(
            zero_point, self.bits
        )
        raised = jnp.clip(raised, int(zero_point is None), 2**self.bits - 1).astype(jnp.uint8)
        raised = jnp.where(moving[:, None], raised, self.raised_codes())
        cells, _, _, sums = _prepare(raised, scale, zero_point, self.bits)
        return dataclasses.replace(self, cells=cells, scale=scale, zero_point=zero_point, sums=sums)

    def _arrays(self) -> dict[str, jax.Array]:
        raised = self.form.from_matrix(self.raised_codes())
        if self.zero_point is not None:
            return {"codes": raised, "scale": self.scale, "zero_point": self.zero_point}
        codes = panels.pack_nibbles(raised ^ 8) if self.bits == 4 else (raised ^ 128).view(jnp.int8)
        return {"codes": codes, "scale": self.scale}


def scales_of(weight: Weight) -> str:
    """The kind of its scales, as the targets' tables name it."""
    weight = uncarried(weight)
    return "per_unit" if isinstance(weight, Affine) and not weight.per_tensor else "per_tensor"


def short_scale(scale: ArrayLike) -> jax.Array:
    """`scale` rounded up to 12 significant bits, so that float32 holds the product of two exactly.

    Some builds of a runtime multiply a dense layer's scales in float32, and others in float64.
    """
    bits = lax.bitcast_convert_type(jnp.asarray(scale, jnp.float32), jnp.int32)
    return lax.bitcast_convert_type((bits + 0xFFF) & ~0xFFF, jnp.float32)


def _bits(name: str) -> int:
    return 4 if name == "int4" else 8


def _centred(raised: jax.Array, zero_point: jax.Array | None, bits: int) -> jax.Array:
    return raised.astype(jnp.int32) - _zero(zero_point, bits)


def _zero(zero_point: jax.Array | None, bits: int) -> Any:
    return 2 ** (bits - 1) if zero_point is None else zero_point[:, None]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(
    matrix: jax.Array, name: str, per_tensor: bool, is_short: ArrayLike = False
) -> tuple[Any, ...]:
    """Ranges include zero, and halves round away from it, as in the TFLite converter."""
    matrix = to_be_rounded(matrix)
    axis, bits = None if per_tensor else 1, _bits(name)
    low = matrix.min(axis, initial=0.0, keepdims=True)
    high = matrix.max(axis, initial=0.0, keepdims=True)
    tiny, middle = jnp.finfo(jnp.float32).tiny, 2 ** (bits - 1)
    if name == "uint8":
        scale = jnp.maximum(divide(high - low, 255), tiny)
        zero, least = round_away(divide(-low, scale)), 0
        zero_point = zero.ravel().astype(jnp.int32)
    else:
        scale = jnp.maximum(divide(jnp.maximum(high, -low), middle - 1), tiny)
        scale = jnp.where(is_short, short_scale(scale), scale)
        zero, least, zero_point = jnp.float32(middle), 1, None
    raised = jnp.clip(round_away(divide(matrix, scale)) + zero, least, 2**bits - 1)
    return _prepare(raised.astype(jnp.uint8), scale.ravel(), zero_point, bits)


@functools.partial(jax.jit, static_argnums=3)
def _rescaled(
    matrix: jax.Array, scale: jax.Array, zero_point: jax.Array | None, bits: int
) -> tuple[Any, ...]:
    raised = round_away(divide(matrix, scale[:, None])).astype(jnp.int32) + _zero(zero_point, bits)
    return _prepare(jnp.clip(raised, 0, 2**bits - 1).astype(jnp.uint8), scale, zero_point, bits)


@functools.partial(jax.jit, static_argnums=3)
def _prepare(
    raised: jax.Array, scale: jax.Array, zero_point: jax.Array | None, bits: int
) -> tuple[Any, ...]:
    keeps_sums = _SUMS_KEPT_FROM * 8 // bits <= raised.shape[1] <= WIDEST
    sums = _centred(raised, zero_point, bits).sum(1, dtype=jnp.int32) if keeps_sums else None
    return panels.pack_codes(raised, bits), scale, zero_point, sums
