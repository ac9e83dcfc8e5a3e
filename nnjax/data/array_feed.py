"""Feeding a data set that is held in arrays, in memory or in files."""

import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nnjax.data.blocks import (
    BLOCK_BYTES,
    Block,
    Indexed,
    Spread,
    Stacked,
    Steps,
    Unfilled,
    bytes_a_row,
)
from nnjax.data.dataset import Batch, Dataset, resized, row_numbers
from nnjax.data.devices import Devices
from nnjax.data.mapped import any_mapped, on_host, pieces, take

# Up to this size a CPU step runs on one thread, and another core is free to gather its rows.
_SMALL_BATCH_BYTES = 2**15


class ArrayFeed:
    """A data set held in arrays, in a new order each epoch.

    Every host has all of it, and gathers only the rows that its own devices take.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        shuffle_seed: int | None,
        may_fill: bool,
        drop_last: bool,
        streams: bool,
        devices: Devices,
    ) -> None:
        self.first, self.devices = dataset, devices
        self.batch_size = min(batch_size, dataset.examples.size)
        whole, rest = divmod(dataset.examples.size, self.batch_size)
        self._short_rows, self._drops = (0, bool(rest)) if drop_last else (rest, False)
        self.steps_per_epoch = whole + bool(self._short_rows)
        self._shuffle_seed, self._may_fill = shuffle_seed, may_fill
        self._streams = streams
        self._on_host, self._capacity = self._layout(dataset.examples)

    def _layout(self, like: Batch) -> tuple[bool, int]:
        """Whether the host gathers such batches, and how many of them make a block."""
        size = bytes_a_row(like) * self.devices.rows_each(self.batch_size)
        is_small = jax.default_backend() == "cpu" and size <= _SMALL_BATCH_BYTES
        on_host = is_small or any_mapped(self.first.examples) or self.devices.mesh is not None
        blocks = math.ceil(self.steps_per_epoch * size / BLOCK_BYTES)
        return (True, 1) if self._streams else (on_host, math.ceil(self.steps_per_epoch / blocks))

    def batch_like(self) -> Batch:
        """The shapes of a step's batch."""
        rows = np.zeros(1, bool) if self._may_fill and self._short_rows else None
        return resized(self.first.examples._replace(rows=rows), self.batch_size)

    def block_like(self, batch: Batch) -> Block:
        """The shapes of a block, if the examples were like those of `batch`."""
        batch = batch._replace(rows=None)
        on_host, capacity = self._layout(batch)
        steps = (capacity if on_host else self.steps_per_epoch, self.batch_size)
        rows = jax.ShapeDtypeStruct(steps, bool) if self._short_rows else None
        if self.devices.mesh is not None:
            batch = resized(batch._replace(rows=rows and np.zeros(1, bool)), self.batch_size)
            return self._finished(Spread.like(batch, capacity, self.devices), 0)
        if on_host:
            return self._finished(Stacked(resized(batch, *steps)._replace(rows=rows)), 0)
        indices: Any = jax.ShapeDtypeStruct(steps, np.int32)
        return self._finished(Indexed(resized(batch, self.first.examples.size), indices, rows), 0)  # type: ignore[arg-type]

    @functools.cached_property
    def _examples(self) -> Batch:
        examples = self.first.examples
        return on_host(examples) if self._on_host else jax.tree.map(_to_device, examples)

    def datasets(self) -> Iterator[Dataset]:
        yield self.first

    def epoch(self, number: int, skip: int = 0) -> Iterator[Steps]:
        indices = self._order(number)
        if not self._on_host:
            block = Indexed(self._examples, indices, self._real(np.arange(len(indices))))
            yield Steps(jax.device_put(self._finished(block, 0)), skip, len(indices))
            return
        for start in range(skip, len(indices), self._capacity):
            steps = np.minimum(start + np.arange(self._capacity), len(indices) - 1)
            count = min(self._capacity, len(indices) - start)
            yield Steps(self._gathered(indices[steps], self._real(steps), start), 0, count)

    def _gathered(self, indices: Any, real: Any, first_step: int) -> Block:
        if self._streams:
            return self._finished(Indexed(self._examples, indices, real), first_step)
        if self.devices.mesh is None:
            block = Stacked(take(self._examples, indices)._replace(rows=real))
            return jax.device_put(self._finished(block, first_step))
        own = self.devices.own_places(self.batch_size)
        batches = take(self._examples, indices[:, own])
        batches = batches._replace(rows=None if real is None else real[:, own])
        return self._finished(Spread.of(batches, self.devices, self.batch_size), first_step)

    def _finished(self, block: Stacked | Indexed | Spread, first_step: int) -> Block:
        if self._may_fill or not self._short_rows:
            return block
        return Unfilled(block, np.int32(self.steps_per_epoch - 1 - first_step), self._short_rows)

    def _order(self, epoch: int) -> Any:
        """The rows of each step."""
        size, shape = self.first.examples.size, (self.steps_per_epoch, self.batch_size)
        order = row_numbers(max(math.prod(shape), size))
        if self._shuffle_seed is not None:
            np.random.default_rng([self._shuffle_seed, 1 + epoch]).shuffle(order[:size])
        order[size:] = order[-self.batch_size]
        return order[: math.prod(shape)].reshape(shape)

    def _real(self, steps: np.ndarray) -> Any:
        """If the last batch is short, which rows of these steps are real."""
        left = self.first.examples.size - steps[:, None] * self.batch_size
        return np.arange(self.batch_size) < left if self._short_rows else None

    @functools.cached_property
    def _checksums(self) -> list[int]:
        return [_checksum(array) for array in jax.tree.leaves(self.first.examples)]

    def signature(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        return {
            "data": self._checksums,
            "batch_size": self.batch_size,
            "shuffle": self._shuffle_seed is not None,
        } | ({"drop_last": True} if self._drops else {})


def _checksum(array: Any) -> int:
    checksum = 0
    for _, piece in pieces(array):
        checksum = zlib.crc32(np.ascontiguousarray(piece).view(np.uint8).data, checksum)
    return checksum


def _to_device(array: Any) -> jax.Array:
    """On the CPU JAX adopts a 64-byte-aligned buffer, which NumPy fills faster than it would."""
    if isinstance(array, np.ndarray) and jax.default_backend() == "cpu":
        buffer = np.empty(array.nbytes + 64, np.uint8)
        aligned = np.ndarray(array.shape, array.dtype, buffer.data, offset=-buffer.ctypes.data % 64)
        aligned[...] = array
        array = aligned
    return jax.device_put(array)
