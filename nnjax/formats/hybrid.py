"""Hybrid int8: int8 weights under a float input, each row of which is quantised at run time."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, require_flag
from nnjax.formats.affine import WIDEST, Affine
from nnjax.formats.exact import divide, multiply, round_away, round_even
from nnjax.formats.prepared import Form

# A row or block whose range is smaller counts as zeros: its scale would not be a normal float.
SMALLEST_RANGE = 2.0**-116


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Hybrid(Affine):
    """`asymmetric` gives each input row a zero point, which suits inputs of one sign."""

    asymmetric: bool = dataclasses.field(default=False, metadata={"static": True})

    names = ("hybrid_int8",)
    keywords = ("scales", "asymmetric")

    @classmethod
    def encode(
        cls, form: Form, matrix: jax.Array, scales: str | None = None, asymmetric: bool = False
    ) -> Self:
        return super().encode(form, matrix, scales)._configured(asymmetric)

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any], asymmetric: bool = False) -> Self:
        return super().from_arrays(form, arrays)._configured(asymmetric)

    @property
    def options(self) -> Mapping[str, Any]:
        return {**super().options, "asymmetric": self.asymmetric}

    def _configured(self, asymmetric: bool) -> Self:
        require_flag("asymmetric", asymmetric)
        if self.form.width > WIDEST:
            raise NnjaxError(
                f"hybrid_int8 sums in int32, so it takes at most {WIDEST} inputs; the weight has "
                f"{self.form.width}. Use q8_0 or int8."
            )
        return dataclasses.replace(self, asymmetric=asymmetric)


class Rows(NamedTuple):
    """`x = scale * (codes - zero_point)`. A row that is not finite has a scale of NaN."""

    codes: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None


Rounding = Callable[[jax.Array], jax.Array]
RowQuantizer = Callable[[jax.Array], Rows]


def symmetric(x: jax.Array, rounding: Rounding = round_even) -> Rows:
    largest = jnp.abs(x).max(-1, keepdims=True, initial=0.0)
    factor = jnp.where(largest < SMALLEST_RANGE, 0, divide(127, largest))
    return _rows(x, rounding(multiply(x, factor)), divide(largest, 127), None)


def symmetric_onert(x: jax.Array) -> Rows:
    return symmetric(x, round_away)


def symmetric_litert(x: jax.Array) -> Rows:
    return symmetric(x, _round_as_litert)


def asymmetric(x: jax.Array, rounding: Rounding = round_even) -> Rows:
    """As XNNPACK does it."""
    low, high = _range(x)
    factor = jnp.where(high - low < SMALLEST_RANGE, 1, divide(255, high - low))
    low, high = multiply(low, factor), multiply(high, factor)
    zero = jnp.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    zero = round_even(jnp.clip(zero, -128, 127))
    return _rows(x, rounding(multiply(x, factor)) + zero, divide(1, factor), zero)


def asymmetric_kleidi(x: jax.Array) -> Rows:
    """As KleidiAI does it, which XNNPACK calls on Arm."""
    return asymmetric(x, round_away)


def asymmetric_litert(x: jax.Array) -> Rows:
    low, high = _range(x)
    span = jnp.where(high - low < SMALLEST_RANGE, 255, high - low)
    with jax.enable_x64():
        step = divide(span.astype(jnp.float64), 255)
        low, high = divide(low.astype(step.dtype), step), divide(high.astype(step.dtype), step)
        zero = jnp.where(128 - low < 127 + high, -128 - low, 127 - high)
        zero = round_away(jnp.clip(zero, -128, 127)).astype(jnp.float32)
        scale = step.astype(jnp.float32)
    return _rows(x, _round_as_litert(multiply(x, divide(1, scale))) + zero, scale, zero)


def _range(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x.min(-1, keepdims=True, initial=0.0), x.max(-1, keepdims=True, initial=0.0)


def _round_as_litert(values: jax.Array) -> jax.Array:
    """Its vector loop adds a half and truncates; the scalar loop after it rounds properly."""
    width = values.shape[-1]
    in_vectors = jax.lax.broadcast_to_rank(jnp.arange(width) < width - width % 8, values.ndim)
    return jnp.where(in_vectors, jnp.trunc(values + jnp.copysign(0.5, values)), round_away(values))


def _rows(x: jax.Array, codes: jax.Array, scale: jax.Array, zero: jax.Array | None) -> Rows:
    # A maximum taken in vectors can miss a NaN.
    scale = jnp.where(jnp.isfinite(x).all(-1, keepdims=True), scale, jnp.nan)
    codes = jnp.clip(codes, -128, 127).astype(jnp.int8)
    return Rows(codes, scale, None if zero is None else zero.astype(jnp.int32))
