"""Running steps under a memory budget, sending a few rows at a time from the host."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.data.dataset import Batch, resized
from nnjax.data.feed.blocks import Block, Stacked, Steps, Unpadded, bytes_per_row
from nnjax.distributed.devices import Devices
from nnjax.errors import NnjaxError, listing
from nnjax.train.loop.runner import JitProgram, Runner
from nnjax.train.metrics import as_row, metric_columns
from nnjax.train.step.step import BackwardResult, TrainState, TrainStep


@dataclasses.dataclass(frozen=True)
class StreamingRunner(Runner):
    """Sends one micro-batch at a time and waits for it, so that no two are in memory.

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
    def _whole(self) -> JitProgram:
        return JitProgram(_one_step, (1,), self.recomputes, self.data)

    @property
    def _part(self) -> JitProgram:
        return JitProgram(_one_part, (1, 2), self.recomputes, self.data)

    def _run(self, state: TrainState, steps: Steps) -> tuple[TrainState, Any]:
        batch = HostBatch.of(steps.block)
        like = resized(batch.examples, batch.size)
        if bytes_per_row(like) > self.row_bytes or (batch.size > self.rows and not self.splits):
            shapes = listing(x.shape for x in jax.tree.leaves(like.inputs))
            raise NnjaxError(
                f"a batch has inputs of shape {shapes}, larger than the first, for which the "
                "budget was planned. Put the largest batch first."
            )
        if not self.splits:
            whole = batch.sent(np.arange(batch.size), self.devices)
            state, row = self._whole(self.step, state, whole)
            return state, np.asarray(row)[None]
        sums: Any = None
        for number, start in enumerate(range(0, batch.size, self.rows)):
            part = batch.sent(start + np.arange(self.rows), self.devices, pads=True)
            sums = sums or JitProgram(_no_sums, data=self.data)(self.step, state, part)
            state, sums = self._part(self.step, state, sums, part, number)
            sums.metrics["count"].block_until_ready()
        state, row = JitProgram(_last_part, (1,))(self.step, state, sums)
        return state, np.asarray(row)[None]

    def peak_bytes(self, state: TrainState, batch: Batch, block: Block) -> int:
        if not self.splits:
            return self._whole.memory_bytes(self.step, state, sent_like(batch, self.devices))
        part = sent_like(resized(batch._replace(rows=np.zeros(1, bool)), self.rows), self.devices)
        no_sums = JitProgram(_no_sums, data=self.data).jitted(self.step)
        sums = no_sums.eval_shape(self.step, state, part)
        if self.devices.mesh is not None:
            sums = jax.tree.map(lambda x: x.update(sharding=self.devices.sharding()), sums)
        return max(
            self._part.memory_bytes(self.step, state, sums, part, 0),
            JitProgram(_last_part, (1,)).memory_bytes(self.step, state, sums),
        )

    def batch_at(self, block: Block, step: int) -> Batch:
        batch = HostBatch.of(block)
        return batch.take(np.arange(batch.size))

    def for_scoring(self, epoch: Iterator[Steps]) -> Iterator[Steps]:
        for block, *_ in epoch:
            batch = HostBatch.of(block)
            for start in range(0, batch.size, self.rows):
                part = batch.sent(np.arange(batch.size)[start : start + self.rows], self.devices)
                if isinstance(part, Batch):
                    part = Stacked(jax.tree.map(lambda x: x[None], part))
                yield Steps(part, 0, 1)


class HostBatch(NamedTuple):
    """A batch on the host, as indices into `examples`. Rows are copied only as they are needed."""

    examples: Batch
    indices: np.ndarray
    real: np.ndarray | None

    @classmethod
    def of(cls, block: Any) -> "HostBatch":
        if isinstance(block, Unpadded):
            examples, indices, _ = cls.of(block.block)
            rows = block.short_rows if block.short_step == 0 else None
            return cls(examples, indices[:rows], None)
        if isinstance(block, Stacked):
            batch = jax.tree.map(lambda x: x[0], block.batches)
            return cls(batch, np.arange(batch.size), None)
        return cls(block.examples, block.indices[0], None if block.rows is None else block.rows[0])

    @property
    def size(self) -> int:
        return len(self.indices)

    def take(self, places: np.ndarray, *, pads: bool = False) -> Batch:
        """Copy these rows. With `pads`, those beyond the batch's end are batch padding."""
        inside, places = places < self.size, np.minimum(places, self.size - 1)
        rows = None if self.real is None else self.real[places]
        if pads:
            rows = inside if rows is None else inside & rows
        return jax.tree.map(lambda x: x[self.indices[places]], self.examples)._replace(rows=rows)

    def sent(self, places: np.ndarray, devices: Devices, *, pads: bool = False) -> Batch | Stacked:
        """Pack rows for a compiled program. Each host reads only the rows of its own devices."""
        if devices.mesh is None:
            return self.take(places, pads=pads)
        own = self.take(places[devices.local_rows(len(places))], pads=pads)
        return Stacked.of(jax.tree.map(lambda x: x[None], own), devices, len(places))


def sent_like(batch: Batch, devices: Devices) -> Batch | Stacked:
    """The shapes of what `HostBatch.sent` gives for a batch of these shapes."""
    return batch if devices.mesh is None else Stacked.like(batch, 1, devices)


def received(sent: Batch | Stacked) -> Batch:
    """Unpack, in compiled code, what `HostBatch.sent` gave."""
    return sent.batch(0) if isinstance(sent, Stacked) else sent


def _one_step(step: TrainStep, state: TrainState, batch: Batch | Stacked) -> Any:
    return _with_row(step, *step(state, received(batch)))


def _no_sums(step: TrainStep, state: TrainState, sent: Any) -> BackwardResult:
    layer_state, part = state.model.state, received(sent)
    like = jax.eval_shape(step.gradients_of_part, state, layer_state, part, state.key)
    sums = like.zeros(jax.tree.map(jax.numpy.copy, layer_state))
    return step.placement.devices.constrain_replicated(sums)


def _one_part(
    step: TrainStep, state: TrainState, sums: BackwardResult, sent: Any, number: Any
) -> Any:
    part, key = received(sent), jax.random.fold_in(step.key(state), number)
    state, result = step.retry_until_finite(
        state, lambda state: step.gradients_of_part(state, sums.state, part, key)
    )
    sums = sums.plus(result, part)
    return step.placement.constrain(state), step.placement.devices.constrain_replicated(sums)


def _last_part(step: TrainStep, state: TrainState, sums: BackwardResult) -> Any:
    return _with_row(step, *step.apply_gradients(state, sums.average()))


def _with_row(step: TrainStep, state: TrainState, metrics: Any) -> Any:
    row = as_row(metrics, metric_columns(step.objective))
    return state, step.placement.devices.constrain_replicated(row)
