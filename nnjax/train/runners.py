"""Running steps: many a dispatch, or a few rows at a time under a budget."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.data.blocks import Block, Stacked, Steps, Unfilled
from nnjax.data.dataset import Batch, Dataset
from nnjax.data.feeds import Feed
from nnjax.errors import NnjaxError, listing
from nnjax.formats.encoded import bytes_of
from nnjax.train import micro_batches, totals
from nnjax.train.micro_batches import Result
from nnjax.train.programs import Program, hashable
from nnjax.train.step import Step, TrainState


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs blocks of batches that are on the device."""

    step: Step

    def __call__(self, state: TrainState, steps: Steps) -> tuple[TrainState, Any]:
        """The next state, and a table of metrics."""
        return Program(_many_steps, (1,))(self.step, state, *steps)

    def peak_bytes(self, state: TrainState, batch: Batch, block: Block) -> int:
        """For shapes. The batches that wait in `block` do not count."""
        held = Program(_many_steps, (1,)).held_bytes(self.step, state, block, 0, 1)
        return max(held - size_of(block), size_of((state, batch)))

    def for_scoring(self, feed: Feed) -> Any:
        return feed


@dataclasses.dataclass(frozen=True)
class Streaming(Runner):
    """Takes one batch at a time from the host, and waits, so that no two lie on the device.

    Attributes:
        rows: How many rows go to the device at once.
        splits: Whether a batch takes several such micro-batches.
        row_bytes: The size of the rows that were planned for.
    """

    rows: int
    splits: bool
    row_bytes: int
    recomputes: bool

    @property
    def _whole(self) -> Program:
        return Program(_one_step, (1,), self.recomputes)

    @property
    def _part(self) -> Program:
        return Program(_one_part, (1, 2), self.recomputes)

    def __call__(self, state: TrainState, steps: Steps) -> tuple[TrainState, Any]:
        batch = _Waiting.of(steps.block)
        like = resized(batch.examples, batch.size)
        if bytes_a_row(like) > self.row_bytes or (batch.size > self.rows and not self.splits):
            shapes = listing(x.shape for x in jax.tree.leaves(like.inputs))
            raise NnjaxError(
                f"a batch has inputs of shape {shapes}, larger than the first, for which the "
                "budget was planned. Put the largest batch first."
            )
        if not self.splits:
            state, row = self._whole(self.step, state, batch.taken(slice(None)))
            return state, np.asarray(row)[None]
        sums = Program(_no_sums)((self.step, hashable(self._part_like(like))), state)
        for number, start in enumerate(range(0, batch.size, self.rows)):
            part = batch.filled(start + np.arange(self.rows))
            state, sums = self._part(self.step, state, sums, part, number)
            sums.metrics["count"].block_until_ready()
        state, row = Program(_last_part, (1,))(self.step, state, sums)
        return state, np.asarray(row)[None]

    def peak_bytes(self, state: TrainState, batch: Batch, block: Block) -> int:
        if not self.splits:
            return self._whole.held_bytes(self.step, state, batch)
        part = self._part_like(batch)
        sums = jax.eval_shape(functools.partial(_no_sums, (self.step, hashable(part))), state)
        return max(
            self._part.held_bytes(self.step, state, sums, part, 0),
            Program(_last_part, (1,)).held_bytes(self.step, state, sums),
        )

    def for_scoring(self, feed: Feed) -> Any:
        return _FewRows(feed, self.rows)

    def _part_like(self, batch: Batch) -> Batch:
        return resized(batch._replace(rows=np.zeros(1, bool)), self.rows)


class _Waiting(NamedTuple):
    """A batch on the host, as its places in `examples`. Rows are copied only as they are needed."""

    examples: Batch
    indices: np.ndarray
    real: np.ndarray | None

    @classmethod
    def of(cls, block: Any) -> "_Waiting":
        if isinstance(block, Unfilled):
            examples, indices, _ = cls.of(block.block)
            return cls(
                examples, indices[: block.short_rows if block.short_step == 0 else None], None
            )
        if isinstance(block, Stacked):
            batch = jax.tree.map(lambda x: x[0], block.batches)
            return cls(batch, np.arange(batch.size), None)
        return cls(block.examples, block.indices[0], None if block.rows is None else block.rows[0])

    @property
    def size(self) -> int:
        return len(self.indices)

    def taken(self, places: slice | np.ndarray) -> Batch:
        batch = jax.tree.map(lambda x: x[self.indices[places]], self.examples)
        return batch._replace(rows=None if self.real is None else self.real[places])

    def filled(self, places: np.ndarray) -> Batch:
        """Those beyond its end are filler."""
        batch, inside = self.taken(np.minimum(places, self.size - 1)), places < self.size
        return batch._replace(rows=inside if batch.rows is None else inside & batch.rows)


@dataclasses.dataclass(frozen=True)
class _FewRows:
    """A feed whose batches are cut up for scoring."""

    feed: Feed
    rows: int

    @property
    def first(self) -> Dataset:
        return self.feed.first

    def epoch(self, number: int) -> Iterator[Steps]:
        for block, *_ in self.feed.epoch(number):
            batch = _Waiting.of(block)
            for start in range(0, batch.size, self.rows):
                part = jax.tree.map(lambda x: x[None], batch.taken(slice(start, start + self.rows)))
                yield Steps(Stacked(part), 0, 1)


def resized(batch: Batch, rows: int) -> Batch:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)


def bytes_a_row(batch: Batch) -> int:
    return size_of(batch._replace(rows=None)) // batch.size


def size_of(tree: Any) -> int:
    return sum(map(bytes_of, jax.tree.leaves(tree)))


def _many_steps(step: Step, state: TrainState, block: Block, start: int, stop: int) -> Any:
    return totals.run_steps(step, state, block, start, stop, step.objective.outputs)


def _one_step(step: Step, state: TrainState, batch: Batch) -> Any:
    state, metrics = step(state, batch)
    return state, totals.as_row(metrics, step.objective.outputs)


def _no_sums(static: tuple[Step, Any], state: TrainState) -> Result:
    step, (structure, shapes) = static
    layer_state, part = state.model.state, structure.unflatten(shapes)
    like = jax.eval_shape(step.gradients_of_part, state, layer_state, part, state.key)
    return micro_batches.nothing(like, jax.tree.map(jax.numpy.copy, layer_state))


def _one_part(step: Step, state: TrainState, sums: Result, part: Batch, number: Any) -> Any:
    key = jax.random.fold_in(step.key(state), number)
    state, result = step.until_finite(
        state, lambda state: step.gradients_of_part(state, sums.state, part, key)
    )
    return state, micro_batches.added(sums, result, part)


def _last_part(step: Step, state: TrainState, sums: Result) -> Any:
    state, metrics = step.applied(state, micro_batches.mean(sums))
    return state, totals.as_row(metrics, step.objective.outputs)
