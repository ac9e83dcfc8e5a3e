"""Affine quantisation of weights, `value = scale * (q - zero_point)`: int8, int4 and uint8.

hybrid_int8 stores the same int8 values, and also quantises its float input at run time.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnjax import host
from nnjax.errors import NnjaxError, require_choice, require_flag
from nnjax.formats import panels
from nnjax.formats.encoded import Weight, is_concrete, without_proxy
from nnjax.formats.exact import divide, round_away, round_stochastically
from nnjax.formats.prepared import (
    Dither,
    Form,
    Prepared,
    read_array,
    require_names,
    require_within,
    to_be_rounded,
)

# A sum of this many products of an 8-bit difference and an int8 value still fits in int32.
MAX_WIDTH = 65536

# For a unit of fewer bytes than this, storing its sum would cost over 2% more memory.
_MIN_BYTES_FOR_SUMS = 200


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Affine(Prepared):
    """Integer weights with a scale for each unit, or one for all. Only uint8 has zero points.

    Attributes:
        cells: The quantised values in panels. Signed ones are offset by 128 or 8, because
            processors multiply unsigned bytes by signed ones.
        scale: (units,) or (1,).
        zero_point: Shaped like `scale`, or None.
        sums: Each unit's sum of `q - zero_point`, which an input's zero point multiplies.
    """

    cells: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    sums: jax.Array | None

    names: ClassVar[tuple[str, ...]] = ("int8", "int4", "uint8")
    keywords: ClassVar[tuple[str, ...]] = ("scales",)
    takes_numpy = True

    @classmethod
    def encode(cls, form: Form, matrix: jax.Array, scales: str | None = None) -> Self:
        if scales is None:
            scales = "per_tensor" if form.name == "uint8" else "per_unit"
        require_choice("kind of scales", scales, ["per_unit", "per_tensor"])
        return cls(form, *_quantize(matrix, form.name, scales == "per_tensor"))

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        is_uint8, size = form.name == "uint8", math.prod(form.dims)
        require_names(arrays, "codes", "scale", *["zero_point"] * is_uint8)
        scale = read_array(arrays, "scale", jnp.float32, (form.units,), (1,), ())
        if is_concrete(scale) and not (np.asarray(scale) > 0).all():
            raise NnjaxError(f"scale holds {np.min(scale):g}. Every scale must be above 0.")
        zero_point = None
        if is_uint8:
            zero_point = read_array(arrays, "zero_point", jnp.int32, (scale.size,), ())
            if is_concrete(zero_point):
                require_within("zero_point", zero_point, 0, 255)
            q = read_array(arrays, "codes", jnp.uint8, form.dims)
        elif form.name == "int4":
            q = read_array(arrays, "codes", jnp.uint8, ((size + 1) // 2,))
        else:
            q = read_array(arrays, "codes", jnp.int8, form.dims)
        return cls(form, *_from_file(form, q, scale, zero_point))

    @property
    def bits(self) -> int:
        return _bits(self.format)

    @property
    def per_tensor(self) -> bool:
        return self.scale.shape[-1] == 1

    def unsigned_values(self) -> jax.Array:
        """Unpack the quantised values, with their offset, to uint8 (units, width)."""
        return panels.unpack_values(self.cells, self.bits, self.form.units, self.form.width)

    @host.numpy_if_small
    def centered_values(self) -> jax.Array:
        """Return `q - zero_point` as int32 (units, width)."""
        return _centered(self.unsigned_values(), self.zero_point, self.bits)

    def unit_sums(self) -> jax.Array:
        """Return each unit's sum of `q - zero_point`."""
        if self.sums is not None:
            return self.sums
        return self.centered_values().sum(1, dtype=jnp.int32)

    def matrix(self) -> jax.Array:
        return self.centered_values().astype(jnp.float32) * self.scale[:, None]

    def with_scale(self, scale: ArrayLike, values: jax.Array) -> Self:
        """Quantise again, with a larger scale, the `values` that this weight came from."""
        scale, matrix = host.to_jax(scale), self.form.to_matrix(values)
        return type(self)(self.form, *_rescaled(matrix, scale, self.zero_point, self.bits))

    def as_int8(self) -> Self:
        """Store an int4 weight in bytes, with the same values and scales."""
        return type(self)(self.form._replace(name="int8"), *_in_bytes(self))

    def with_matrix(self, matrix: jax.Array, dither: Dither = None) -> Self:
        """Encode other values. A per-tensor scale that is a `short_scale` stays one."""
        is_short = self.per_tensor and (short_scale(self.scale) == self.scale).all()
        cells, scale, zero_point, sums = _quantize(
            matrix, self.format, self.per_tensor, is_short, dither
        )
        return dataclasses.replace(self, cells=cells, scale=scale, zero_point=zero_point, sums=sums)

    def with_units(self, matrix: jax.Array, moving: jax.Array, dither: Dither = None) -> Self:
        """Encode other values in the `moving` units. A per-tensor scale stays, and clips them."""
        scale, zero_point = self.scale, self.zero_point
        if not self.per_tensor:
            _, *fresh, _ = _quantize(matrix, self.format, False, False, dither)
            choose = functools.partial(jnp.where, moving)
            scale, zero_point = jax.tree.map(choose, fresh, [scale, zero_point])
        unsigned = _unclipped(matrix, scale, zero_point, self.bits, dither)
        unsigned = jnp.clip(unsigned, int(zero_point is None), 2**self.bits - 1).astype(jnp.uint8)
        unsigned = jnp.where(moving[:, None], unsigned, self.unsigned_values())
        cells, _, _, sums = _prepare(unsigned, scale, zero_point, self.bits)
        return dataclasses.replace(self, cells=cells, scale=scale, zero_point=zero_point, sums=sums)

    def file_arrays(self) -> dict[str, jax.Array]:
        unsigned = self.form.from_matrix(self.unsigned_values())
        if self.zero_point is not None:
            return {"codes": unsigned, "scale": self.scale, "zero_point": self.zero_point}
        q = panels.pack_nibbles(unsigned ^ 8) if self.bits == 4 else (unsigned ^ 128).view(jnp.int8)
        return {"codes": q, "scale": self.scale}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Hybrid(Affine):
    """int8 weights whose float input is quantised at run time (dynamic-range quantisation).

    `asymmetric` gives each input row a zero point, which suits inputs of one sign.
    """

    asymmetric: bool = dataclasses.field(default=False, metadata={"static": True})

    names = ("hybrid_int8",)
    keywords = ("scales", "asymmetric")

    @classmethod
    def encode(
        cls, form: Form, matrix: jax.Array, scales: str | None = None, asymmetric: bool = False
    ) -> Self:
        return cls._configure(super().encode(form, matrix, scales), asymmetric)

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any], asymmetric: bool = False) -> Self:
        return cls._configure(super().from_arrays(form, arrays), asymmetric)

    @property
    def options(self) -> Mapping[str, Any]:
        return {**super().options, "asymmetric": self.asymmetric}

    @classmethod
    def _configure(cls, weight: Self, asymmetric: bool) -> Self:
        require_flag("asymmetric", asymmetric)
        if weight.form.width > MAX_WIDTH:
            raise NnjaxError(
                f"hybrid_int8 sums in int32, so it takes at most {MAX_WIDTH} inputs; the weight "
                f"has {weight.form.width}. Use q8_0 or int8."
            )
        return dataclasses.replace(weight, asymmetric=asymmetric)


def scales_of(weight: Weight) -> str:
    """Return a weight's kind of scales, `per_unit` or `per_tensor`."""
    weight = without_proxy(weight)
    return "per_unit" if isinstance(weight, Affine) and not weight.per_tensor else "per_tensor"


@host.numpy_if_small
def short_scale(scale: ArrayLike) -> jax.Array:
    """Round `scale` up to 12 significant bits, so that the product of two is exact in float32.

    Some builds of a runtime multiply a dense layer's scales in float32, and others in float64.
    """
    bits = host.namespace(scale).asarray(scale, np.float32).view(np.int32)
    return ((bits + 0xFFF) & ~0xFFF).view(np.float32)


def _bits(name: str) -> int:
    return 4 if name == "int4" else 8


def _centered(unsigned: jax.Array, zero_point: jax.Array | None, bits: int) -> jax.Array:
    return unsigned.astype(jnp.int32) - _zero(zero_point, bits)


def _rounded(steps: jax.Array, dither: Dither) -> jax.Array:
    return round_away(steps) if dither is None else round_stochastically(steps, dither)


def _unclipped(
    matrix: jax.Array, scale: jax.Array, zero_point: Any, bits: int, dither: Dither = None
) -> jax.Array:
    steps = _rounded(divide(matrix, scale[:, None]), dither)
    return steps.astype(jnp.int32) + _zero(zero_point, bits)


def _zero(zero_point: jax.Array | None, bits: int) -> Any:
    """Return the stored value that stands for 0."""
    return 2 ** (bits - 1) if zero_point is None else zero_point[:, None]


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(
    matrix: jax.Array,
    name: str,
    per_tensor: bool,
    is_short: ArrayLike = False,
    dither: Dither = None,
) -> tuple[Any, ...]:
    """Quantise as the TFLite converter does: ranges include zero, and ties round away from it."""
    xp, matrix = host.namespace(matrix), to_be_rounded(matrix)
    axis, bits = None if per_tensor else 1, _bits(name)
    low = matrix.min(axis, initial=0.0, keepdims=True)
    high = matrix.max(axis, initial=0.0, keepdims=True)
    tiny, middle = jnp.finfo(jnp.float32).tiny, 2 ** (bits - 1)
    if name == "uint8":
        scale = xp.maximum(divide(high - low, 255), tiny)
        zero, least = round_away(divide(-low, scale)), 0
        if dither is not None:  # a rounded zero point clips one end, which would bias it
            zero = xp.clip(zero, xp.where(low < 0, 1.0, 0.0), xp.where(high > 0, 254.0, 255.0))
            ends = high / xp.maximum(255 - zero, 1), -low / xp.maximum(zero, 1)
            scale = xp.maximum(xp.maximum(*ends), tiny)
        zero_point = zero.ravel().astype(jnp.int32)
    else:
        scale = xp.maximum(divide(xp.maximum(high, -low), middle - 1), tiny)
        scale = xp.where(is_short, short_scale(scale), scale)
        zero, least, zero_point = xp.float32(middle), 1, None
    unsigned = xp.clip(_rounded(divide(matrix, scale), dither) + zero, least, 2**bits - 1)
    return _prepare(unsigned.astype(jnp.uint8), scale.ravel(), zero_point, bits)


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=3)
def _rescaled(
    matrix: jax.Array, scale: jax.Array, zero_point: jax.Array | None, bits: int
) -> tuple[Any, ...]:
    unsigned = _unclipped(matrix, scale, zero_point, bits)
    return _prepare(unsigned.clip(0, 2**bits - 1).astype(jnp.uint8), scale, zero_point, bits)


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=0)
def _from_file(form: Form, q: jax.Array, scale: jax.Array, zero_point: Any) -> tuple[Any, ...]:
    scale = scale.ravel()
    if zero_point is not None:
        unsigned, zero_point = q, host.namespace(q).broadcast_to(zero_point, scale.shape)
    elif form.name == "int4":
        unsigned = panels.unpack_nibbles(q, math.prod(form.dims)).reshape(form.dims) ^ 8
    else:
        unsigned = q.view(jnp.uint8) ^ 128
    return _prepare(form.to_matrix(unsigned), scale, zero_point, _bits(form.name))


@host.numpy_if_small
@jax.jit
def _in_bytes(weight: Affine) -> tuple[Any, ...]:
    unsigned = (weight.centered_values() + _zero(None, 8)).astype(jnp.uint8)
    return _prepare(unsigned, weight.scale, None, 8)


def _prepare(
    unsigned: jax.Array, scale: jax.Array, zero_point: jax.Array | None, bits: int
) -> tuple[Any, ...]:
    keeps_sums = _MIN_BYTES_FOR_SUMS * 8 // bits <= unsigned.shape[1] <= MAX_WIDTH
    sums = _centered(unsigned, zero_point, bits).sum(1, dtype=jnp.int32) if keeps_sums else None
    return panels.pack_values(unsigned, bits), scale, zero_point, sums
