"""Weights of which little trains: a range of units, or a product of two thin matrices on top."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.encoded import Encoded, Weight, format_of, widened
from nnjax.formats.prepared import Prepared

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Adapted(Encoded):
    """A weight in any format, and a change to it. It is put together for one call."""

    base: Any

    @property
    def format(self) -> str:
        return format_of(self.base)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def refilled(self, values: jax.Array) -> Self:
        raise NotImplementedError("its parts are stored apart")

    def to_arrays(self) -> dict[str, jax.Array]:
        raise NotImplementedError("its parts are stored apart")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sliced(Adapted):
    """`base`, whose units from `start` on pass their gradient to `part`, which equals them."""

    part: jax.Array
    start: int = dataclasses.field(metadata=_STATIC)
    axis: int = dataclasses.field(metadata=_STATIC)

    def decode(self) -> jax.Array:
        return widened(self.base) + self.placed(widened(self.part), self.axis)

    def placed(self, own: jax.Array, axis: int) -> jax.Array:
        """Zeros for all units, with the derivatives of `own` at those of the part."""
        edges = [(0, 0)] * own.ndim
        edges[axis] = self.start, self.shape[self.axis] - self.start - own.shape[axis]
        return _zeros_moving_as(jnp.pad(own, edges))


@jax.custom_jvp
def _zeros_moving_as(values: jax.Array) -> jax.Array:
    return jnp.zeros_like(values)


_zeros_moving_as.defjvp(lambda primals, tangents: (_zeros_moving_as(*primals), tangents[0]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRanked(Adapted):
    """`base + down @ up`, for (..., in, rank) and (rank, out). A pruned base keeps its zeros."""

    down: jax.Array
    up: jax.Array
    is_pruned: bool = dataclasses.field(default=False, metadata=_STATIC)

    def decode(self) -> jax.Array:
        return widened(self.base) + self.change()

    def change(self) -> jax.Array:
        """What is added to the base."""
        # Not in TF32: an exported file stores this, and must equal the model that it came from.
        change = jnp.matmul(widened(self.down), widened(self.up), precision="highest")
        return jnp.where(widened(self.base) == 0, 0, change) if self.is_pruned else change


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Units(Encoded):
    """Some units of an encoded weight, as an optimiser sees them. The others keep their bits."""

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
        return lax.slice_in_dim(
            self.whole.decode(), self.start, self.stop, 1, self.whole.output_axis
        )

    def refilled(self, values: jax.Array) -> Self:
        whole = self.whole
        values = lax.dynamic_update_slice_in_dim(
            whole.decode(), values, self.start, whole.output_axis
        )
        units = jnp.arange(whole.form.units)
        moving = (units >= self.start) & (units < self.stop)
        return dataclasses.replace(
            self, whole=whole._with_units(whole.form.to_matrix(values), moving)
        )

    def to_arrays(self) -> dict[str, jax.Array]:
        return self.whole.to_arrays()


def base_of(weight: Weight) -> Weight:
    return weight.base if isinstance(weight, Sliced) else weight
