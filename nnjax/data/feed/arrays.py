"""The feed for a data set that is held in arrays, in memory or memory-mapped."""

import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset, resized
from nnjax.data.feed.blocks import (
    BLOCK_BYTES,
    Block,
    FeedOptions,
    Indexed,
    Stacked,
    Steps,
    Unpadded,
    bytes_per_row,
)
from nnjax.data.mapped import any_mapped, iter_chunks, on_host, take
from nnjax.nn.task import row_numbers

# Up to this size a CPU step runs on one thread, and another core is free to gather its rows.
_SMALL_BATCH_BYTES = 2**15
# Each block costs the host milliseconds, so large batches from a file come in larger blocks.
_FILE_BLOCK_STEPS, _MAX_FILE_BLOCK_BYTES = 16, 4 * BLOCK_BYTES


class ArrayFeed:
    """A feed of arrays, in a new order each epoch.

    Every host has all the arrays, and gathers only the rows that its own devices take.
    """

    def __init__(self, dataset: Dataset, options: FeedOptions) -> None:
        self.first, self.devices, self._options = dataset, options.devices, options
        self.batch_size = min(options.batch_size, dataset.examples.size)
        whole, rest = divmod(dataset.examples.size, self.batch_size)
        self._short_rows, self._drops = (0, bool(rest)) if options.drop_last else (rest, False)
        self.steps_per_epoch = whole + bool(self._short_rows)
        self._on_host, self._capacity = self._layout(dataset.examples)

    def _layout(self, like: Batch) -> tuple[bool, int]:
        """Whether batches like this are gathered on the host, and how many make a block."""
        size = bytes_per_row(like) * self.devices.rows_per_device(self.batch_size)
        is_small = jax.default_backend() == "cpu" and size <= _SMALL_BATCH_BYTES
        is_in_file = any_mapped(self.first.examples)
        on_host = is_small or is_in_file or self.devices.mesh is not None
        wanted = min(_FILE_BLOCK_STEPS * size, _MAX_FILE_BLOCK_BYTES) if is_in_file else 0
        blocks = math.ceil(self.steps_per_epoch * size / max(wanted, BLOCK_BYTES))
        capacity = math.ceil(self.steps_per_epoch / blocks)
        return (True, 1) if self._options.streams else (on_host, capacity)

    def batch_like(self) -> Batch:
        """The shapes of a step's batch."""
        rows = np.zeros(1, bool) if self._options.may_pad and self._short_rows else None
        return resized(self.first.examples._replace(rows=rows), self.batch_size)

    def block_like(self, batch: Batch) -> Block:
        """The shapes of a block, if the examples were like those of `batch`."""
        batch = batch._replace(rows=None)
        on_host, capacity = self._layout(batch)
        if on_host:
            batch = batch._replace(rows=np.zeros(1, bool) if self._short_rows else None)
            block = Stacked.like(resized(batch, self.batch_size), capacity, self.devices)
            return self._unpadded_if_needed(block, 0)
        indices: Any = jax.ShapeDtypeStruct((self.steps_per_epoch, self.batch_size), np.int32)
        rows = indices.update(dtype=bool) if self._short_rows else None
        examples = resized(batch, self.first.examples.size)
        return self._unpadded_if_needed(Indexed(examples, indices, rows), 0)

    @functools.cached_property
    def _examples(self) -> Batch:
        examples = self.first.examples
        return on_host(examples) if self._on_host else jax.tree.map(_to_device, examples)

    def in_order(self) -> "ArrayFeed":
        """A feed of all the examples, unshuffled, that shares this one's copy of them."""
        feed = ArrayFeed(self.first, self._options._replace(shuffle_seed=None, drop_last=False))
        vars(feed)["_examples"] = self._examples
        return feed

    def datasets(self) -> Iterator[Dataset]:
        yield self.first

    def epoch(self, number: int, skip: int = 0) -> Iterator[Steps]:
        """Yield the blocks of one epoch, without its first `skip` steps."""
        indices = self._order(number)
        if not self._on_host:
            block = Indexed(self._examples, indices, self._real_rows(np.arange(len(indices))))
            yield Steps(jax.device_put(self._unpadded_if_needed(block, 0)), skip, len(indices))
            return
        for start in range(skip, len(indices), self._capacity):
            steps = np.minimum(start + np.arange(self._capacity), len(indices) - 1)
            count = min(self._capacity, len(indices) - start)
            gathered = self._gather_block(indices[steps], self._real_rows(steps))
            yield Steps(self._unpadded_if_needed(gathered, start), 0, count)

    def _gather_block(self, indices: Any, real: Any) -> Stacked | Indexed:
        if self._options.streams:
            return Indexed(self._examples, indices, real)
        own = self.devices.local_rows(self.batch_size)
        batches = take(self._examples, indices[:, own])
        batches = batches._replace(rows=None if real is None else real[:, own])
        return Stacked.of(batches, self.devices, self.batch_size)

    def _unpadded_if_needed(self, block: Stacked | Indexed, first_step: int) -> Block:
        if self._options.may_pad or not self._short_rows:
            return block
        return Unpadded(block, np.int32(self.steps_per_epoch - 1 - first_step), self._short_rows)

    def _order(self, epoch: int) -> Any:
        """The indices of each step's rows, of shape (steps, batch size)."""
        size, shape = self.first.examples.size, (self.steps_per_epoch, self.batch_size)
        order = row_numbers(max(math.prod(shape), size))
        if self._options.shuffle_seed is not None:
            np.random.default_rng([self._options.shuffle_seed, 1 + epoch]).shuffle(order[:size])
        order[size:] = order[-self.batch_size]
        return order[: math.prod(shape)].reshape(shape)

    def _real_rows(self, steps: np.ndarray) -> Any:
        """Which rows of these steps are not padding, or None if no batch is short."""
        left = self.first.examples.size - steps[:, None] * self.batch_size
        return np.arange(self.batch_size) < left if self._short_rows else None

    @functools.cached_property
    def _checksums(self) -> list[int]:
        return [_checksum(array) for array in jax.tree.leaves(self.first.examples)]

    def signature(self) -> dict[str, Any]:
        """The checksums and settings that must stay the same for a run to resume."""
        return {
            "data": self._checksums,
            "batch_size": self.batch_size,
            "shuffle": self._options.shuffle_seed is not None,
        } | ({"drop_last": True} if self._drops else {})


def _checksum(array: Any) -> int:
    checksum = 0
    for _, chunk in iter_chunks(array):
        checksum = zlib.crc32(np.ascontiguousarray(chunk).view(np.uint8).data, checksum)
    return checksum


def _to_device(array: Any) -> jax.Array:
    """Copy an array to the device.

    On the CPU, JAX adopts a buffer that is aligned to 64 bytes, and NumPy fills one faster.
    """
    if isinstance(array, np.ndarray) and jax.default_backend() == "cpu":
        buffer = np.empty(array.nbytes + 64, np.uint8)
        aligned = np.ndarray(array.shape, array.dtype, buffer.data, offset=-buffer.ctypes.data % 64)
        aligned[...] = array
        array = aligned
    return jax.device_put(array)
