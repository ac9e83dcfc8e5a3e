"""Many batches of one shape on the device, for compiled code to step through.

A short batch is filled with copies of its first row, so that the filler overflows only if the
batch does.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from nnjax.data.dataset import Batch, resized
from nnjax.data.devices import Devices, size_of

BLOCK_BYTES = 4 * 2**20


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
class Spread:
    """Ready batches whose rows lie across devices.

    Attributes:
        batches: A batch is `parts` runs of `rows` rows, each padded until the devices divide it.
            Steps never see that padding.
    """

    batches: Batch
    devices: Devices = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    parts: int = dataclasses.field(default=1, metadata={"static": True})

    @classmethod
    def of(cls, own: Batch, devices: Devices, rows: int) -> Self:
        """From the rows of each step that are at this host's `own_places`."""
        return cls(jax.make_array_from_process_local_data(devices.sharding(1), own), devices, rows)

    @classmethod
    def of_shares(cls, own: Batch, devices: Devices) -> Self:
        """From batches of this host's own, which are joined to the other hosts'."""
        rows, hosts = jax.tree.leaves(own)[0].shape[1], devices.hosts.count
        if missing := -rows % (devices.count // hosts):
            places = np.pad(np.arange(rows), (0, missing))
            own = jax.tree.map(lambda x: x.take(places, axis=1), own)
        return dataclasses.replace(cls.of(own, devices, rows), parts=hosts)

    @classmethod
    def like(cls, batch: Batch, steps: int, devices: Devices) -> Self:
        shapes = resized(batch, steps, devices.rows_each(batch.size) * devices.count)
        placed = jax.tree.map(lambda x: x.update(sharding=devices.sharding(1)), shapes)
        return cls(placed, devices, batch.size)

    @property
    def capacity(self) -> int:
        return self.batches.size

    def batch(self, step: jax.Array | int) -> Batch:
        def unpadded(x: jax.Array) -> jax.Array:
            runs = x.reshape(self.parts, len(x) // self.parts, *x.shape[1:])
            return runs[:, : self.rows].reshape(self.parts * self.rows, *x.shape[1:])

        def of(x: jax.Array) -> jax.Array:
            return _at(x, step)[: self.rows] if self.parts == 1 else unpadded(_at(x, step))

        return self.devices.by_rows(jax.tree.map(of, self.batches))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unfilled:
    """A block for code that must never see filler. Steps from `short_step` on are cut short."""

    block: Stacked | Indexed | Spread
    short_step: ArrayLike
    short_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        return self.block.capacity

    def batch(self, step: jax.Array | int) -> Batch:
        return self.block.batch(step)._replace(rows=None)

    def short_batch(self, step: jax.Array | int) -> Batch:
        return jax.tree.map(lambda x: x[: self.short_rows], self.batch(step))


Block = Stacked | Indexed | Spread | Unfilled


class Steps(NamedTuple):
    """A block, and which of its steps to run."""

    block: Block
    start: int
    stop: int


def batch_at(block: Block, step: int, devices: Devices) -> Batch:
    """One batch, whole, as ordinary arrays."""
    return block.batch(step) if devices.mesh is None else devices.ordinary(_batch_at(block, step))


@jax.jit
def _batch_at(block: Block, step: int) -> Batch:
    return block.batch(step)


def bytes_a_row(batch: Batch) -> int:
    return max(size_of(resized(batch._replace(rows=None), 1)), 1)


def _at(array: jax.Array, step: jax.Array | int) -> jax.Array:
    return lax.dynamic_index_in_dim(array, step, keepdims=False, allow_negative_indices=False)
