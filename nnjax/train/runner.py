"""Running steps, many a dispatch."""

import dataclasses
from typing import Any

from nnjax.data.blocks import Block, Steps, batch_at
from nnjax.data.dataset import Batch, resized
from nnjax.data.devices import Devices, size_of
from nnjax.data.feeds import Feed
from nnjax.train import totals
from nnjax.train.programs import Program
from nnjax.train.step import Step, TrainState


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs blocks of batches that are on the device."""

    step: Step

    @property
    def devices(self) -> Devices:
        return self.step.placement.devices

    def __call__(self, state: TrainState, steps: Steps) -> tuple[TrainState, Any]:
        """The next state, and a table of metrics."""
        return Program(_many_steps, (1,))(self.step, state, *steps)

    def peak_bytes(self, state: TrainState, batch: Batch, block: Block) -> int:
        """For shapes. The batches that wait in `block` do not count."""
        held = Program(_many_steps, (1,)).held_bytes(self.step, state, block, 0, 1)
        own = resized(batch, self.devices.rows_each(batch.size))
        return max(held - size_of(block), size_of((state, own)))

    def batch_at(self, block: Block, step: int) -> Batch:
        return batch_at(block, step, self.devices)

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Any, Any]:
        """Those of one batch, and its metrics, as ordinary arrays."""
        if self.devices.mesh is None:
            return self.step.gradients(state, batch)[:2]
        found = Program(_gradients)(self.step, state, self.devices.copied(batch))
        return self.devices.ordinary(found)

    def for_scoring(self, feed: Feed) -> Any:
        return feed


def _many_steps(step: Step, state: TrainState, block: Block, start: int, stop: int) -> Any:
    state, table = totals.run_steps(step, state, block, start, stop, step.objective.outputs)
    return step.placement.kept(state), step.placement.devices.whole(table)


def _gradients(step: Step, state: TrainState, batch: Batch) -> Any:
    return step.gradients(state, batch)[:2]
