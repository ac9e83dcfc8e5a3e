"""Feeding many batches to the device at a time, all of one shape."""

import contextlib
import functools
import inspect
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np

from nnjax.data.blocks import Block, Indexed, Stacked, Steps, Unfilled
from nnjax.data.dataset import Batch, Dataset
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import bytes_of

_BLOCK_BYTES = 4 * 2**20
_STREAMED_STEPS = 64
# Up to this size a CPU step runs on one thread, and another core is free to gather its rows.
_SMALL_BATCH_BYTES = 2**15


class ArrayFeed:
    """A data set held in arrays, in a new order each epoch."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        shuffle_seed: int | None,
        may_fill: bool,
        drop_last: bool,
        streams: bool,
    ) -> None:
        self.first = dataset
        self.batch_size = min(batch_size, dataset.examples.size)
        whole, rest = divmod(dataset.examples.size, self.batch_size)
        self._short_rows, self._drops = (0, bool(rest)) if drop_last else (rest, False)
        self.steps_per_epoch = whole + bool(self._short_rows)
        self._shuffle_seed, self._may_fill = shuffle_seed, may_fill
        self._streams = streams
        self._on_host, self._capacity = self._layout(dataset.examples)

    def _layout(self, like: Batch) -> tuple[bool, int]:
        """Whether the host gathers such batches, and how many of them make a block."""
        size = _batch_bytes(like, self.batch_size)
        is_small = jax.default_backend() == "cpu" and size <= _SMALL_BATCH_BYTES
        blocks = math.ceil(self.steps_per_epoch * size / _BLOCK_BYTES)
        return (True, 1) if self._streams else (is_small, math.ceil(self.steps_per_epoch / blocks))

    def batch_like(self) -> Batch:
        """The shapes of a step's batch."""
        rows = np.zeros(1, bool) if self._may_fill and self._short_rows else None
        return _shapes(self.first.examples._replace(rows=rows), self.batch_size)

    def block_like(self, batch: Batch) -> Block:
        """The shapes of a block, if the examples were like those of `batch`."""
        batch = batch._replace(rows=None)
        on_host, capacity = self._layout(batch)
        steps = (capacity if on_host else self.steps_per_epoch, self.batch_size)
        rows = jax.ShapeDtypeStruct(steps, bool) if self._short_rows else None
        if on_host:
            return self._finished(Stacked(_shapes(batch, *steps)._replace(rows=rows)), 0)
        indices: Any = jax.ShapeDtypeStruct(steps, np.int32)
        return self._finished(Indexed(_shapes(batch, self.first.examples.size), indices, rows), 0)  # type: ignore[arg-type]

    @functools.cached_property
    def _examples(self) -> Batch:
        return jax.tree.map(np.asarray if self._on_host else _to_device, self.first.examples)

    def datasets(self) -> Iterator[Dataset]:
        yield self.first

    def epoch(self, number: int, skip: int = 0) -> Iterator[Steps]:
        indices, rows = self._order(number)
        if not self._on_host:
            yield Steps(self._placed(Indexed(self._examples, indices, rows), 0), skip, len(indices))
            return
        for start in range(skip, len(indices), self._capacity):
            steps = np.minimum(start + np.arange(self._capacity), len(indices) - 1)
            if self._streams:
                one = Indexed(self._examples, indices[steps], None if rows is None else rows[steps])
                yield Steps(self._finished(one, start), 0, 1)
                continue
            batches = jax.tree.map(
                functools.partial(np.take, indices=indices[steps], axis=0), self._examples
            )
            block = Stacked(batches._replace(rows=None if rows is None else rows[steps]))
            yield Steps(self._placed(block, start), 0, min(self._capacity, len(indices) - start))

    def _placed(self, block: Stacked | Indexed, first_step: int) -> Block:
        return jax.device_put(self._finished(block, first_step))

    def _finished(self, block: Stacked | Indexed, first_step: int) -> Block:
        if self._may_fill or not self._short_rows:
            return block
        return Unfilled(block, np.int32(self.steps_per_epoch - 1 - first_step), self._short_rows)

    def _order(self, epoch: int) -> tuple[Any, Any]:
        """The rows of each step and, if the last batch is short, which are real."""
        size, shape = self.first.examples.size, (self.steps_per_epoch, self.batch_size)
        order = np.arange(max(math.prod(shape), size), dtype=np.int32)
        real = order < size
        if self._shuffle_seed is not None:
            np.random.default_rng([self._shuffle_seed, 1 + epoch]).shuffle(order[:size])
        order[size:] = order[-self.batch_size]
        order = order[: math.prod(shape)]
        return order.reshape(shape), real.reshape(shape) if self._short_rows else None

    def signature(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        arrays = (
            np.ascontiguousarray(x).view(np.uint8) for x in jax.tree.leaves(self.first.examples)
        )
        checksums = [zlib.crc32(array.data) for array in arrays]
        return {
            "data": checksums,
            "batch_size": self.batch_size,
            "shuffle": self._shuffle_seed is not None,
        } | ({"drop_last": True} if self._drops else {})


class StreamFeed:
    """Any iterable of batches. Runs of batches with one shape are copied into blocks."""

    def __init__(
        self,
        batches: Iterable[Any],
        name: str,
        check: Callable[[Dataset], object],
        may_fill: bool,
        streams: bool,
    ) -> None:
        self._streams = streams
        self._name, self._check, self._may_fill = name, check, may_fill
        self.steps_per_epoch = (
            len(batches) if isinstance(batches, Sized) and _has_length(batches) else None
        )
        iterator = iter(batches)
        # A loader written in Python may reset itself and be its own iterator; a generator cannot.
        self.repeats = iterator is not batches or inspect.isfunction(type(batches).__iter__)
        rest = _continuing(iterator)
        head = list(itertools.islice(rest, 1))
        if not head:
            raise NnjaxError(f"{name}: there are no batches. Give at least one.")
        self.first = Dataset.of(head[0], f"{name}, batch 0")
        self._batches = batches
        self._begun: Iterable[Any] | None = itertools.chain(head, rest)

    def datasets(self, skip: int = 0) -> Iterator[Dataset]:
        batches, self._begun = self._begun or self._batches, None
        number = -1
        for number, batch in enumerate(batches):
            if number >= skip:
                yield Dataset.of(batch, f"{self._name}, batch {number}")
        if number < 0:
            raise NnjaxError(
                f"{self._name}: a second pass gave no batches. "
                "Give a list, or an iterable that starts again."
            )

    def epoch(self, number: int, skip: int = 0) -> Iterator[Steps]:
        filling = None
        for dataset in self.datasets(skip):
            self._check(dataset)
            if self._streams:
                yield Steps(
                    Stacked(jax.tree.map(lambda x: np.array(x)[None], dataset.examples)), 0, 1
                )
                continue
            if filling is None or not filling.takes(dataset.examples):
                if filling is not None:
                    yield filling.steps()
                rows = max(dataset.examples.size, self.first.examples.size * self._may_fill)
                filling = _Filling(dataset.examples, rows, self._may_fill)
            filling.add(dataset.examples)
        if filling is not None:
            yield filling.steps()

    def batch_like(self) -> Batch:
        rows = np.zeros(1, bool) if self._may_fill and not self._streams else None
        return _shapes(self.first.examples._replace(rows=rows), self.first.examples.size)

    def block_like(self, batch: Batch) -> Block:
        return Stacked(
            _shapes(batch, _streamed_steps(batch._replace(rows=None), batch.size), batch.size)
        )

    def signature(self) -> dict[str, Any]:
        return {}


Feed = ArrayFeed | StreamFeed


def feed_of(
    data: Any,
    name: str,
    batch_size: int,
    shuffle_seed: int | None,
    *,
    check: Callable[[Dataset], object],
    may_fill: bool,
    drop_last: bool = False,
    streams: bool = False,
) -> Feed:
    """A tuple is arrays; any other iterable gives batches.

    `check` raises for bad data, and runs now on all that is at hand. `may_fill` says whether a
    short batch may be filled up to the size of the others. A feed that `streams` gives one batch at
    a time, and leaves it on the host.
    """
    feed: Feed
    if isinstance(data, Dataset | tuple):
        dataset = data if isinstance(data, Dataset) else Dataset.of(data, name)
        feed = ArrayFeed(dataset, batch_size, shuffle_seed, may_fill, drop_last, streams)
    elif _gives_batches(data):
        feed = StreamFeed(data, name, check, may_fill, streams)
    else:
        raise NnjaxError(
            f"{name}: found {type(data).__name__}. "
            "Give a tuple (inputs, labels), or an iterable of such batches."
        )
    check(feed.first)
    return feed


def _shapes(batch: Batch, *leading: int) -> Batch:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[1:]), x.dtype), batch)


def _gives_batches(data: Any) -> bool:
    holds_arrays = isinstance(data, list) and any(hasattr(item, "shape") for item in data[:1])
    is_array = hasattr(data, "shape") or isinstance(data, str | dict)
    return isinstance(data, Iterable) and not is_array and not holds_arrays


def _continuing(iterator: Iterator[Any]) -> Iterator[Any]:
    """A `for` loop would call `__iter__` again, and so reset a loader that is its own iterator."""
    with contextlib.suppress(StopIteration):
        while True:
            yield next(iterator)


def _has_length(batches: Sized) -> bool:
    """A loader over a stream defines `__len__` only to raise."""
    try:
        len(batches)
    except TypeError:
        return False
    return True


def _to_device(array: Any) -> jax.Array:
    """On the CPU JAX adopts a 64-byte-aligned buffer, which NumPy fills faster than it would."""
    if isinstance(array, np.ndarray) and jax.default_backend() == "cpu":
        buffer = np.empty(array.nbytes + 64, np.uint8)
        aligned = np.ndarray(array.shape, array.dtype, buffer.data, offset=-buffer.ctypes.data % 64)
        aligned[...] = array
        array = aligned
    return jax.device_put(array)


def _batch_bytes(like: Batch, batch_size: int) -> int:
    return max(sum(map(bytes_of, jax.tree.leaves(like))) * batch_size // like.size, 1)


def _streamed_steps(like: Batch, batch_size: int) -> int:
    return min(max(_BLOCK_BYTES // _batch_bytes(like, batch_size), 1), _STREAMED_STEPS)


class _Filling:
    """A block on the host. Batches are copied in at once, as an iterable may reuse its buffers."""

    def __init__(self, like: Batch, batch_size: int, may_fill: bool) -> None:
        capacity = _streamed_steps(like, batch_size)
        self._row_types = _row_types(like)
        self._batches = jax.tree.map(
            lambda x: np.zeros((capacity, batch_size, *x.shape[1:]), x.dtype), like
        )
        self._rows = np.zeros((capacity, batch_size), bool)
        self._may_fill, self._count = may_fill, 0

    def takes(self, batch: Batch) -> bool:
        capacity, batch_size = self._rows.shape
        fits = batch.size <= batch_size if self._may_fill else batch.size == batch_size
        return self._count < capacity and fits and _row_types(batch) == self._row_types

    def add(self, batch: Batch) -> None:
        for stack, array in zip(
            jax.tree.leaves(self._batches), jax.tree.leaves(batch), strict=True
        ):
            stack[self._count, : batch.size] = array
            stack[self._count, batch.size :] = stack[self._count, 0]
        self._rows[self._count, : batch.size] = True
        self._count += 1

    def steps(self) -> Steps:
        block = Stacked(self._batches._replace(rows=self._rows if self._may_fill else None))
        return Steps(jax.device_put(block), 0, self._count)


def _row_types(batch: Batch) -> tuple[Any, list[Any]]:
    arrays, structure = jax.tree.flatten(batch)
    return structure, [(x.shape[1:], x.dtype) for x in arrays]
