"""Blocks: many batches of one shape on the device, for compiled code to step through.

A short batch is padded with copies of its first row, so that the padding overflows only if the
batch does.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from nnjax.data.dataset import Batch, Dataset, resized
from nnjax.distributed.devices import Devices, bytes_per_device

BLOCK_BYTES = 4 * 2**20


class FeedOptions(NamedTuple):
    """How a feed checks its data and makes blocks of it.

    Attributes:
        name: What messages call the data.
        check: Raises for bad data. It runs at once on arrays, and on each batch of an iterable.
        check_pass: Wraps one pass over the data, and may raise at its end.
        batch_size: The number of rows in each batch of arrays.
        shuffle_seed: Seeds the order of each epoch over arrays. None keeps their order.
        drop_last: Whether to leave out a short last batch of arrays.
        may_pad: Whether a short batch may be padded to the size of the others.
        streams: Whether to give one batch at a time and leave it on the host, to save memory.
        arrange: Puts the inputs of a user's tuple in the model's order.
    """

    name: str
    check: Callable[[Dataset], object]
    check_pass: Callable[[Iterable[Dataset]], Iterator[Dataset]] = iter
    batch_size: int = 1
    shuffle_seed: int | None = None
    drop_last: bool = False
    may_pad: bool = False
    streams: bool = False
    devices: Devices = Devices()
    arrange: Callable[[Any], Any] = lambda batch: batch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indexed:
    """A whole data set, with the `indices` of each step's rows and which `rows` are not padding."""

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
class Stacked:
    """Batches stacked along a leading axis of steps. On a mesh, their rows are sharded.

    Attributes:
        batches: On a mesh, each batch is made of `parts` parts of `rows` rows. Each part is padded
            until the devices divide it, and steps never see that padding.
    """

    batches: Batch
    devices: Devices = dataclasses.field(default=Devices(), metadata={"static": True})
    rows: int | None = dataclasses.field(default=None, metadata={"static": True})
    parts: int = dataclasses.field(default=1, metadata={"static": True})

    @classmethod
    def of(cls, own: Batch, devices: Devices, rows: int) -> Self:
        """Make a block from the rows of each step that `Devices.local_rows` gives this host."""
        if devices.mesh is None:
            return cls(jax.device_put(own))
        return cls(jax.make_array_from_process_local_data(devices.sharding(1), own), devices, rows)

    @classmethod
    def of_local_batches(cls, own: Batch, devices: Devices) -> Self:
        """Make a block whose every batch joins one of this host's to one of each other host's."""
        rows, hosts = jax.tree.leaves(own)[0].shape[1], devices.hosts.count
        if missing := -rows % (devices.count // hosts):
            places = np.pad(np.arange(rows), (0, missing))
            own = jax.tree.map(lambda x: x.take(places, axis=1), own)
        return dataclasses.replace(cls.of(own, devices, rows), parts=hosts)

    @classmethod
    def like(cls, batch: Batch, steps: int, devices: Devices) -> Self:
        """A block of shapes and shardings, for compiling."""
        shapes = resized(batch, steps, devices.rows_per_device(batch.size) * devices.count)
        if devices.mesh is None:
            return cls(shapes)
        placed = jax.tree.map(lambda x: x.update(sharding=devices.sharding(1)), shapes)
        return cls(placed, devices, batch.size)

    @property
    def capacity(self) -> int:
        return self.batches.size

    def batch(self, step: jax.Array | int) -> Batch:
        def of(stack: jax.Array) -> jax.Array:
            x = _at(stack, step)
            if (rows := self.rows) is None or self.parts == 1:
                return x[:rows]
            parts = x.reshape(self.parts, len(x) // self.parts, *x.shape[1:])
            return parts[:, :rows].reshape(self.parts * rows, *x.shape[1:])

        return self.devices.constrain_sharded(jax.tree.map(of, self.batches))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unpadded:
    """A block for code that must never see padding. Steps from `short_step` on are cut short."""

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


Block = Stacked | Indexed | Unpadded


class Steps(NamedTuple):
    """A block, and the range of its steps to run."""

    block: Block
    start: int
    stop: int

    def loop(self, body: Callable[[Batch, jax.Array, Any], Any], carry: Any) -> Any:
        """Compute `carry = body(batch, step, carry)` for each step, in compiled code."""
        block, start, stop = self

        def run(batch_of: Callable[[jax.Array], Batch], step: jax.Array, carry: Any) -> Any:
            return body(batch_of(step), step, carry)

        if not isinstance(block, Unpadded):
            return lax.fori_loop(start, stop, functools.partial(run, block.batch), carry)
        short = jnp.clip(block.short_step, start, stop)
        carry = lax.fori_loop(start, short, functools.partial(run, block.batch), carry)
        return lax.fori_loop(short, stop, functools.partial(run, block.short_batch), carry)


def batch_at(block: Block, step: int, devices: Devices) -> Batch:
    """The batch of one step, as uncommitted arrays that are not sharded."""
    return block.batch(step) if devices.mesh is None else devices.uncommit(_batch_at(block, step))


@jax.jit
def _batch_at(block: Block, step: int) -> Batch:
    return block.batch(step)


def bytes_per_row(batch: Batch) -> int:
    return max(bytes_per_device(resized(batch._replace(rows=None), 1)), 1)


def _at(array: jax.Array, step: jax.Array | int) -> jax.Array:
    return lax.dynamic_index_in_dim(array, step, keepdims=False, allow_negative_indices=False)
