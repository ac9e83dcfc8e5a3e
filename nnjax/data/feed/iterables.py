"""The feed for any iterable of batches, such as a list, a generator or a data loader."""

import contextlib
import inspect
import itertools
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset, resized, sample_weights_error
from nnjax.data.feed.blocks import BLOCK_BYTES, Block, FeedOptions, Stacked, Steps, bytes_per_row
from nnjax.data.mapped import take
from nnjax.distributed.devices import Devices
from nnjax.errors import NnjaxError, listing, located

_MAX_BLOCK_STEPS = 64
# Progress, checkpoints and signals all wait while a block fills.
_FILLING_SECONDS = 1.0


class IterableFeed:
    """A feed of any iterable's batches.

    Consecutive batches of one shape are copied into a block. Each host has an iterable of its own,
    and a step takes one batch from each.
    """

    def __init__(self, batches: Iterable[Any], options: FeedOptions) -> None:
        self.devices, self._options, self._name = options.devices, options, options.name
        hosts = self.devices.hosts
        if options.streams and hosts.count > 1:
            raise NnjaxError(
                f"{self._name}: on several hosts, a budget needs arrays. Give those, memory-mapped "
                "if they are large; or use micro_batches in place of the budget."
            )
        with hosts.sharing_errors():
            self._begin(batches)
            options.check(self.first)
        like = self.first.examples
        own = length_of(batches), like.size, _block_steps(like, like.size)
        lengths, sizes, steps = zip(*hosts.all_gather(own), strict=True)
        self.steps_per_epoch: int | None = None if None in lengths else max(lengths)
        self._rows, self._steps_at_once = max(sizes), min(steps)

    def _begin(self, batches: Iterable[Any]) -> None:
        iterator = iter(batches)
        # A loader written in Python may reset itself and be its own iterator; a generator cannot.
        self.repeats = iterator is not batches or inspect.isfunction(type(batches).__iter__)
        rest = _without_reset(iterator)
        head = list(itertools.islice(rest, 1))
        if not head:
            raise NnjaxError(f"{self._name}: there are no batches. Give at least one.")
        self.first = Dataset.of(
            self._options.arrange(head[0]), f"{self._name}, batch 0", is_whole=False
        )
        self._batches = batches
        self._begun: Iterable[Any] | None = itertools.chain(head, rest)

    def datasets(self) -> Iterator[Dataset]:
        """Yield the batches of one pass over the iterable."""
        batches, self._begun = self._begun or self._batches, None
        number, rows, doubtful, error = -1, 0, 0, None
        for number, batch in enumerate(batches):
            dataset = Dataset.of(
                self._options.arrange(batch), f"{self._name}, batch {number}", is_whole=False
            )
            rows += dataset.examples.size
            if own := sample_weights_error(batch, dataset.examples):
                doubtful, error = doubtful + dataset.examples.size, own
            yield dataset
        # A loader that sorts by length gives a few batches whose lengths look like weights.
        if error and 2 * doubtful > rows:
            with located(self._name):
                raise error
        if number < 0:
            raise NnjaxError(
                f"{self._name}: a second pass gave no batches. "
                "Give a list, or an iterable that starts again."
            )

    def in_order(self) -> "IterableFeed":
        """This feed, which neither shuffles nor drops a batch."""
        return self

    @property
    def is_list(self) -> bool:
        return type(self._batches) in (list, tuple)

    def first_of_new_pass(self) -> Dataset:
        """Start the iterable again, and return its first batch."""
        self._begun = None
        return next(self.datasets())

    def epoch(self, number: int, skip: int = 0) -> Iterator[Steps]:
        """Yield the blocks of one pass, without its first `skip` steps."""
        buffer, is_alone = None, self.devices.hosts.count == 1
        for batch, rows in itertools.islice(self._with_padded_sizes(), skip, None):
            if self._options.streams:
                yield Steps(Stacked(jax.tree.map(lambda x: np.array(x)[None], batch)), 0, 1)
                continue
            if buffer is None or not buffer.accepts(batch, rows):
                if buffer is not None:
                    yield buffer.steps(self.devices)
                buffer = _BlockBuffer(batch, rows, self._options.may_pad)
            buffer.add(batch)
            if buffer.is_full or (is_alone and buffer.is_overdue):  # hosts' clocks would disagree
                yield buffer.steps(self.devices)
                buffer = None
        if buffer is not None:
            yield buffer.steps(self.devices)

    def _with_padded_sizes(self) -> Iterator[tuple[Batch, int]]:
        """Yield each batch with the size to pad it to, which is the largest of the pass so far.

        Padding changes how sums round, so its amount must not depend on where a run resumed.
        """
        rows, batches = self._rows, self._checked_batches()
        for batch in batches if self.devices.hosts.count == 1 else self._synchronized(batches):
            rows = max(batch.size, rows * self._options.may_pad)
            yield batch, rows

    def _checked_batches(self) -> Iterator[Batch]:
        for dataset in self._options.check_pass(self.datasets()):
            self._options.check(dataset)
            yield dataset.examples

    def _synchronized(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pad this host's batches, in number and in size, to match the host that has the most."""
        hosts, last = self.devices.hosts, self.first.examples
        while True:
            with hosts.sharing_errors():
                taken = itertools.islice(batches, self._steps_at_once)
                own = [jax.tree.map(np.array, batch) for batch in taken]
            last = own[-1] if own else last
            # A host that has run out repeats its last batch, with no real rows.
            offered = [*own, *[last] * (self._steps_at_once - len(own))]
            forms = [(b.size * (i < len(own)), _type_checksum(b)) for i, b in enumerate(offered)]
            by_step = zip(*hosts.all_gather(forms), strict=True)
            for batch, step in zip(offered, by_step, strict=True):
                sizes, kinds = zip(*step, strict=True)
                if not any(sizes):
                    return
                self._require_alike(sizes, kinds)
                places = np.arange(max(sizes))
                real = places < sizes[hosts.index]
                yield take(batch, places * real)._replace(rows=real)

    def _require_alike(self, sizes: tuple[int, ...], forms: tuple[int, ...]) -> None:
        if len(set(forms)) > 1:
            raise NnjaxError(
                f"{self._name}: the hosts' batches of one step differ in shape or type. "
                "Pad sequences to the same length on all hosts."
            )
        if len(set(sizes)) > 1 and not self._options.may_pad:
            raise NnjaxError(
                f"{self._name}: the hosts' batches of one step have {listing(sizes)} rows. With a "
                "layer or loss of your own, give all hosts equally many batches, of equal sizes."
            )

    def batch_like(self) -> Batch:
        """The shapes of a step's batch."""
        rows = np.zeros(1, bool) if self._options.may_pad and not self._options.streams else None
        size = self._rows * self.devices.hosts.count
        return resized(self.first.examples._replace(rows=rows), size)

    def block_like(self, batch: Batch) -> Block:
        """The shapes of a block of batches like `batch`."""
        return Stacked.like(batch, _block_steps(batch, self._rows), self.devices)

    def signature(self) -> dict[str, Any]:
        return {}


def length_of(batches: Any) -> int | None:
    """The number of batches, or None if unknown. Some loaders define `__len__` only to raise."""
    try:
        return len(batches)
    except TypeError:
        return None


def _without_reset(iterator: Iterator[Any]) -> Iterator[Any]:
    """Go on with an iterator without calling `__iter__`, which resets some data loaders."""
    with contextlib.suppress(StopIteration):
        while True:
            yield next(iterator)


def _block_steps(like: Batch, batch_size: int) -> int:
    return min(max(BLOCK_BYTES // (bytes_per_row(like) * batch_size), 1), _MAX_BLOCK_STEPS)


class _BlockBuffer:
    """A block being filled on the host. It copies each batch, as a loader may reuse its arrays."""

    def __init__(self, like: Batch, batch_size: int, may_pad: bool) -> None:
        capacity = _block_steps(like, batch_size)
        self._row_types = _row_types(like)
        self._batches = jax.tree.map(
            lambda x: np.zeros((capacity, batch_size, *x.shape[1:]), x.dtype),
            like._replace(rows=None),
        )
        self._rows = np.zeros((capacity, batch_size), bool)
        self._may_pad, self._count, self._begun_at = may_pad, 0, time.monotonic()

    @property
    def is_full(self) -> bool:
        return self._count == len(self._rows)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._begun_at > _FILLING_SECONDS

    def accepts(self, batch: Batch, rows: int) -> bool:
        return rows == self._rows.shape[1] and _row_types(batch) == self._row_types

    def add(self, batch: Batch) -> None:
        arrays = jax.tree.leaves(batch._replace(rows=None))
        for stack, array in zip(jax.tree.leaves(self._batches), arrays, strict=True):
            stack[self._count, : batch.size] = array
            stack[self._count, batch.size :] = stack[self._count, 0]
        self._rows[self._count, : batch.size] = True if batch.rows is None else batch.rows
        self._count += 1

    def steps(self, devices: Devices) -> Steps:
        batches = self._batches._replace(rows=self._rows if self._may_pad else None)
        return Steps(Stacked.of_local_batches(batches, devices), 0, self._count)


def _type_checksum(batch: Batch) -> int:
    return zlib.crc32(str(_row_types(batch)).encode())


def _row_types(batch: Batch) -> tuple[Any, list[Any]]:
    arrays, structure = jax.tree.flatten(batch)
    return structure, [(x.shape[1:], x.dtype) for x in arrays]
