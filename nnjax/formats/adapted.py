"""Weights of which only a part trains: a range of units, or a low-rank (LoRA) update."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.encoded import Encoded, Weight, as_float32, format_of
from nnjax.formats.prepared import Dither, Prepared

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Adapted(Encoded):
    """A frozen weight in any format with a trainable part, put together for one call."""

    base: Any

    @property
    def format(self) -> str:
        return format_of(self.base)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def refilled(self, values: jax.Array) -> Self:
        raise NotImplementedError("the base and the trainable part are stored separately")

    def to_arrays(self) -> dict[str, jax.Array]:
        raise NotImplementedError("the base and the trainable part are stored separately")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sliced(Adapted):
    """A weight whose units from `start` on pass their gradient to `part`, a copy of them."""

    part: jax.Array
    start: int = dataclasses.field(metadata=_STATIC)
    axis: int = dataclasses.field(metadata=_STATIC)

    def decode(self) -> jax.Array:
        return as_float32(self.base) + self.placed(as_float32(self.part), self.axis)

    def placed(self, own: jax.Array, axis: int) -> jax.Array:
        """Return zeros for all units, with the derivatives of `own` at the trainable ones."""
        edges = [(0, 0)] * own.ndim
        edges[axis] = self.start, self.shape[self.axis] - self.start - own.shape[axis]
        return _zeros_with_tangent(jnp.pad(own, edges))


@jax.custom_jvp
def _zeros_with_tangent(values: jax.Array) -> jax.Array:
    return jnp.zeros_like(values)


_zeros_with_tangent.defjvp(lambda primals, tangents: (_zeros_with_tangent(*primals), tangents[0]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRanked(Adapted):
    """A weight `base + down @ up`, for (..., in, rank) and (rank, out). Pruned zeros stay."""

    down: jax.Array
    up: jax.Array
    is_pruned: bool = dataclasses.field(default=False, metadata=_STATIC)

    def decode(self) -> jax.Array:
        return as_float32(self.base) + self.change()

    def change(self) -> jax.Array:
        """Return the low-rank update that is added to the base."""
        # Not in TF32: an exported file stores this, and must equal the model that it came from.
        change = jnp.matmul(as_float32(self.down), as_float32(self.up), precision="highest")
        return jnp.where(as_float32(self.base) == 0, 0, change) if self.is_pruned else change


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Units(Encoded):
    """A range of an encoded weight's units, for an optimiser. The others keep their bits."""

    whole: Prepared
    start: int = dataclasses.field(metadata=_STATIC)
    stop: int = dataclasses.field(metadata=_STATIC)

    @property
    def format(self) -> str:
        return self.whole.format

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axis = self.whole.shape, self.whole.output_axis
        return (*shape[:axis], self.stop - self.start, *shape[axis + 1 :])

    def decode(self) -> jax.Array:
        whole = self.whole
        return lax.slice_in_dim(whole.decode(), self.start, self.stop, 1, whole.output_axis)

    def refilled(self, values: jax.Array, dither: Dither = None) -> Self:
        whole, axis = self.whole, self.whole.output_axis

        def in_whole(own: jax.Array) -> jax.Array:
            joined = lax.dynamic_update_slice_in_dim(whole.decode(), own, self.start, axis)
            return whole.form.to_matrix(joined)

        units = jnp.arange(whole.form.units)
        moving = (units >= self.start) & (units < self.stop)
        refilled = whole.with_units(in_whole(values), moving, jax.tree.map(in_whole, dither))
        return dataclasses.replace(self, whole=refilled)

    def to_arrays(self) -> dict[str, jax.Array]:
        return self.whole.to_arrays()


def base_of(weight: Weight) -> Weight:
    """Return the whole weight behind a `Sliced` one, and any other weight as it is."""
    return weight.base if isinstance(weight, Sliced) else weight
