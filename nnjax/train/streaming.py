"""Running steps under a budget, a few rows at a time."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.data.blocks import Block, Spread, Stacked, Steps, Unfilled, bytes_a_row
from nnjax.data.dataset import Batch, Dataset, resized
from nnjax.data.devices import Devices
from nnjax.data.feeds import Feed
from nnjax.errors import NnjaxError, listing
from nnjax.train import micro_batches, totals
from nnjax.train.micro_batches import Result
from nnjax.train.programs import Program, hashable
from nnjax.train.runner import Runner
from nnjax.train.step import Step, TrainState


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
        batch = Waiting.of(steps.block)
        like = resized(batch.examples, batch.size)
        if bytes_a_row(like) > self.row_bytes or (batch.size > self.rows and not self.splits):
            shapes = listing(x.shape for x in jax.tree.leaves(like.inputs))
            raise NnjaxError(
                f"a batch has inputs of shape {shapes}, larger than the first, for which the "
                "budget was planned. Put the largest batch first."
            )
        if not self.splits:
            state, row = self._whole(
                self.step, state, batch.sent(np.arange(batch.size), self.devices)
            )
            return state, np.asarray(row)[None]
        sums = Program(_no_sums)((self.step, hashable(self._part_like(like))), state)
        for number, start in enumerate(range(0, batch.size, self.rows)):
            part = batch.sent(start + np.arange(self.rows), self.devices, fills=True)
            state, sums = self._part(self.step, state, sums, part, number)
            sums.metrics["count"].block_until_ready()
        state, row = Program(_last_part, (1,))(self.step, state, sums)
        return state, np.asarray(row)[None]

    def peak_bytes(self, state: TrainState, batch: Batch, block: Block) -> int:
        if not self.splits:
            return self._whole.held_bytes(self.step, state, sent_like(batch, self.devices))
        part = self._part_like(batch)
        sums = jax.eval_shape(functools.partial(_no_sums, (self.step, hashable(part))), state)
        if self.devices.mesh is not None:
            sums = jax.tree.map(lambda x: x.update(sharding=self.devices.sharding()), sums)
        return max(
            self._part.held_bytes(self.step, state, sums, sent_like(part, self.devices), 0),
            Program(_last_part, (1,)).held_bytes(self.step, state, sums),
        )

    def batch_at(self, block: Block, step: int) -> Batch:
        return Waiting.of(block).taken(slice(None))

    def for_scoring(self, feed: Feed) -> Any:
        return _FewRows(feed, self.rows)

    def _part_like(self, batch: Batch) -> Batch:
        return resized(batch._replace(rows=np.zeros(1, bool)), self.rows)


class Waiting(NamedTuple):
    """A batch on the host, as its places in `examples`. Rows are copied only as they are needed."""

    examples: Batch
    indices: np.ndarray
    real: np.ndarray | None

    @classmethod
    def of(cls, block: Any) -> "Waiting":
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

    def sent(self, places: np.ndarray, devices: Devices, *, fills: bool = False) -> Batch | Spread:
        """As a program takes them, for `received`. A host reads only its own devices' rows."""
        take = self.filled if fills else self.taken
        if devices.mesh is None:
            return take(places)
        own = take(places[devices.own_places(len(places))])
        return Spread.of(jax.tree.map(lambda x: x[None], own), devices, len(places))


def sent_like(batch: Batch, devices: Devices) -> Batch | Spread:
    return batch if devices.mesh is None else Spread.like(batch, 1, devices)


def received(sent: Batch | Spread) -> Batch:
    return sent.batch(0) if isinstance(sent, Spread) else sent


@dataclasses.dataclass(frozen=True)
class _FewRows:
    """A feed whose batches are cut up for scoring."""

    feed: Feed
    rows: int

    @property
    def first(self) -> Dataset:
        return self.feed.first

    @property
    def devices(self) -> Devices:
        return self.feed.devices

    def epoch(self, number: int) -> Iterator[Steps]:
        for block, *_ in self.feed.epoch(number):
            batch = Waiting.of(block)
            for start in range(0, batch.size, self.rows):
                part = batch.sent(np.arange(batch.size)[start : start + self.rows], self.devices)
                if isinstance(part, Spread):
                    yield Steps(part, 0, 1)
                else:
                    yield Steps(Stacked(jax.tree.map(lambda x: x[None], part)), 0, 1)


def _one_step(step: Step, state: TrainState, batch: Batch | Spread) -> Any:
    return _with_row(step, *step(state, received(batch)))


def _no_sums(static: tuple[Step, Any], state: TrainState) -> Result:
    step, (structure, shapes) = static
    layer_state, part = state.model.state, structure.unflatten(shapes)
    like = jax.eval_shape(step.gradients_of_part, state, layer_state, part, state.key)
    sums = micro_batches.nothing(like, jax.tree.map(jax.numpy.copy, layer_state))
    return step.placement.devices.whole(sums)


def _one_part(step: Step, state: TrainState, sums: Result, sent: Any, number: Any) -> Any:
    part, key = received(sent), jax.random.fold_in(step.key(state), number)
    state, result = step.until_finite(
        state, lambda state: step.gradients_of_part(state, sums.state, part, key)
    )
    sums = micro_batches.added(sums, result, part)
    return step.placement.kept(state), step.placement.devices.whole(sums)


def _last_part(step: Step, state: TrainState, sums: Result) -> Any:
    return _with_row(step, *step.applied(state, micro_batches.mean(sums)))


def _with_row(step: Step, state: TrainState, metrics: Any) -> Any:
    return state, step.placement.devices.whole(totals.as_row(metrics, step.objective.outputs))
