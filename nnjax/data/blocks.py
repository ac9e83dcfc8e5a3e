"""Many batches of one shape on the device, for compiled code to step through.

A short batch is filled with copies of its first row, so that the filler overflows only if the
batch does.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from nnjax.data.dataset import Batch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """Ready batches, along a leading axis of steps."""

    batches: Batch

    @property
    def capacity(self) -> int:
        return self.batches.size

    def batch(self, step: jax.Array | int) -> Batch:
        return jax.tree.map(lambda x: _at(x, step), self.batches)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indexed:
    """A whole data set, and for each step the rows to take and which of them are real."""

    examples: Batch
    indices: jax.Array
    rows: jax.Array | None

    @property
    def capacity(self) -> int:
        return self.indices.shape[0]

    def batch(self, step: jax.Array | int) -> Batch:
        indices = _at(self.indices, step)
        batch = jax.tree.map(lambda x: jnp.take(x, indices, axis=0, mode="clip"), self.examples)
        return batch._replace(rows=None if self.rows is None else _at(self.rows, step))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unfilled:
    """A block for code that must never see filler. Steps from `short_step` on are cut short."""

    block: Stacked | Indexed
    short_step: ArrayLike
    short_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        return self.block.capacity

    def batch(self, step: jax.Array | int) -> Batch:
        return self.block.batch(step)._replace(rows=None)

    def short_batch(self, step: jax.Array | int) -> Batch:
        return jax.tree.map(lambda x: x[: self.short_rows], self.batch(step))


Block = Stacked | Indexed | Unfilled


class Steps(NamedTuple):
    """A block, and which of its steps to run."""

    block: Block
    start: int
    stop: int


def _at(array: jax.Array, step: jax.Array | int) -> jax.Array:
    return lax.dynamic_index_in_dim(array, step, keepdims=False, allow_negative_indices=False)
