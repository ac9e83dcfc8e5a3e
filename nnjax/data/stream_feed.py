"""Feeding the batches of any iterable."""

import contextlib
import inspect
import itertools
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from nnjax.data.blocks import BLOCK_BYTES, Block, Spread, Stacked, Steps, bytes_a_row
from nnjax.data.dataset import Batch, Dataset, like_weights, resized
from nnjax.data.devices import Devices
from nnjax.data.mapped import take
from nnjax.errors import NnjaxError, listing, located

_STREAMED_STEPS = 64
# Progress, checkpoints and signals all wait while a block fills.
_FILLING_SECONDS = 1.0

PassCheck = Callable[[Iterable[Dataset]], Iterator[Dataset]]


class StreamFeed:
    """Any iterable of batches. Runs of batches with one shape are copied into blocks.

    Each host has an iterable of its own, and a step takes one batch from each.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        name: str,
        check: Callable[[Dataset], object],
        check_pass: PassCheck,
        may_fill: bool,
        streams: bool,
        devices: Devices,
    ) -> None:
        self._streams, self.devices, self._check_pass = streams, devices, check_pass
        self._name, self._check, self._may_fill = name, check, may_fill
        if streams and devices.hosts.count > 1:
            raise NnjaxError(
                f"{name}: on several hosts, a budget needs arrays. Give those, memory-mapped if "
                "they are large; or use micro_batches in place of the budget."
            )
        with devices.hosts.together():
            self._begin(batches)
            check(self.first)
        like = self.first.examples
        own = length_of(batches), like.size, _streamed_steps(like, like.size)
        lengths, sizes, steps = zip(*devices.hosts.gathered(own), strict=True)
        self.steps_per_epoch: int | None = None if None in lengths else max(lengths)
        self._rows, self._steps_at_once = max(sizes), min(steps)

    def _begin(self, batches: Iterable[Any]) -> None:
        iterator = iter(batches)
        # A loader written in Python may reset itself and be its own iterator; a generator cannot.
        self.repeats = iterator is not batches or inspect.isfunction(type(batches).__iter__)
        rest = _continuing(iterator)
        head = list(itertools.islice(rest, 1))
        if not head:
            raise NnjaxError(f"{self._name}: there are no batches. Give at least one.")
        self.first = Dataset.of(head[0], f"{self._name}, batch 0", is_whole=False)
        self._batches = batches
        self._begun: Iterable[Any] | None = itertools.chain(head, rest)

    def datasets(self) -> Iterator[Dataset]:
        batches, self._begun = self._begun or self._batches, None
        number, rows, doubtful, refusal = -1, 0, 0, None
        for number, batch in enumerate(batches):
            dataset = Dataset.of(batch, f"{self._name}, batch {number}", is_whole=False)
            rows += dataset.examples.size
            if own := like_weights(batch, dataset.examples):
                doubtful, refusal = doubtful + dataset.examples.size, own
            yield dataset
        # A loader that sorts by length gives a few such batches.
        if refusal and 2 * doubtful > rows:
            with located(self._name):
                raise refusal
        if number < 0:
            raise NnjaxError(
                f"{self._name}: a second pass gave no batches. "
                "Give a list, or an iterable that starts again."
            )

    @property
    def is_list(self) -> bool:
        return type(self._batches) in (list, tuple)

    def first_of_new_pass(self) -> Dataset:
        self._begun = None
        return next(self.datasets())

    def epoch(self, number: int, skip: int = 0) -> Iterator[Steps]:
        filling, is_alone = None, self.devices.hosts.count == 1
        for batch, rows in itertools.islice(self._with_rows(), skip, None):
            if self._streams:
                yield Steps(Stacked(jax.tree.map(lambda x: np.array(x)[None], batch)), 0, 1)
                continue
            if filling is None or not filling.takes(batch, rows):
                if filling is not None:
                    yield filling.steps(self.devices)
                filling = _Filling(batch, rows, self._may_fill)
            filling.add(batch)
            if filling.is_full or (is_alone and filling.is_old):  # hosts' clocks would disagree
                yield filling.steps(self.devices)
                filling = None
        if filling is not None:
            yield filling.steps(self.devices)

    def _with_rows(self) -> Iterator[tuple[Batch, int]]:
        """Each batch, and the size to fill it up to: the largest of the pass so far.

        Filler changes how sums round, so its amount must not depend on where a run resumed.
        """
        rows, batches = self._rows, self._checked()
        for batch in batches if self.devices.hosts.count == 1 else self._in_step(batches):
            rows = max(batch.size, rows * self._may_fill)
            yield batch, rows

    def _checked(self) -> Iterator[Batch]:
        for dataset in self._check_pass(self.datasets()):
            self._check(dataset)
            yield dataset.examples

    def _in_step(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """As many as any host has, each as large as any host's. Filler makes up what is missing."""
        hosts, last = self.devices.hosts, self.first.examples
        while True:
            with hosts.together():
                taken = itertools.islice(batches, self._steps_at_once)
                own = [jax.tree.map(np.array, batch) for batch in taken]
            last = own[-1] if own else last
            standing = [*own, *[last] * (self._steps_at_once - len(own))]
            forms = [(b.size * (i < len(own)), _form(b)) for i, b in enumerate(standing)]
            for batch, step in zip(standing, zip(*hosts.gathered(forms), strict=True), strict=True):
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
        if len(set(sizes)) > 1 and not self._may_fill:
            raise NnjaxError(
                f"{self._name}: the hosts' batches of one step have {listing(sizes)} rows. With a "
                "layer or loss of your own, give all hosts equally many batches, of equal sizes."
            )

    def batch_like(self) -> Batch:
        rows = np.zeros(1, bool) if self._may_fill and not self._streams else None
        size = self._rows * self.devices.hosts.count
        return resized(self.first.examples._replace(rows=rows), size)

    def block_like(self, batch: Batch) -> Block:
        steps = _streamed_steps(batch, self._rows)
        if self.devices.mesh is None:
            return Stacked(resized(batch, steps, batch.size))
        return Spread.like(batch, steps, self.devices)

    def signature(self) -> dict[str, Any]:
        return {}


def _continuing(iterator: Iterator[Any]) -> Iterator[Any]:
    """A `for` loop would call `__iter__` again, and so reset a loader that is its own iterator."""
    with contextlib.suppress(StopIteration):
        while True:
            yield next(iterator)


def length_of(batches: Any) -> int | None:
    """A loader over a stream defines `__len__` only to raise."""
    try:
        return len(batches)
    except TypeError:
        return None


def _streamed_steps(like: Batch, batch_size: int) -> int:
    return min(max(BLOCK_BYTES // (bytes_a_row(like) * batch_size), 1), _STREAMED_STEPS)


class _Filling:
    """A block on the host. Batches are copied in at once, as an iterable may reuse its buffers."""

    def __init__(self, like: Batch, batch_size: int, may_fill: bool) -> None:
        capacity = _streamed_steps(like, batch_size)
        self._row_types = _row_types(like)
        self._batches = jax.tree.map(
            lambda x: np.zeros((capacity, batch_size, *x.shape[1:]), x.dtype),
            like._replace(rows=None),
        )
        self._rows = np.zeros((capacity, batch_size), bool)
        self._may_fill, self._count, self._begun_at = may_fill, 0, time.monotonic()

    @property
    def is_full(self) -> bool:
        return self._count == len(self._rows)

    @property
    def is_old(self) -> bool:
        return time.monotonic() - self._begun_at > _FILLING_SECONDS

    def takes(self, batch: Batch, rows: int) -> bool:
        return rows == self._rows.shape[1] and _row_types(batch) == self._row_types

    def add(self, batch: Batch) -> None:
        for stack, array in zip(
            jax.tree.leaves(self._batches), jax.tree.leaves(batch._replace(rows=None)), strict=True
        ):
            stack[self._count, : batch.size] = array
            stack[self._count, batch.size :] = stack[self._count, 0]
        self._rows[self._count, : batch.size] = True if batch.rows is None else batch.rows
        self._count += 1

    def steps(self, devices: Devices) -> Steps:
        batches = self._batches._replace(rows=self._rows if self._may_fill else None)
        if devices.mesh is None:
            return Steps(jax.device_put(Stacked(batches)), 0, self._count)
        return Steps(Spread.of_shares(batches, devices), 0, self._count)


def _form(batch: Batch) -> int:
    return zlib.crc32(str(_row_types(batch)).encode())


def _row_types(batch: Batch) -> tuple[Any, list[Any]]:
    arrays, structure = jax.tree.flatten(batch)
    return structure, [(x.shape[1:], x.dtype) for x in arrays]
