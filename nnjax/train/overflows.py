"""Deciding when infinities and NaN must stop a run."""

import warnings
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from nnjax.data.blocks import Block, Steps
from nnjax.errors import NonFiniteError
from nnjax.optim.scaling import SMALLEST_SCALE
from nnjax.optim.skipping import PATIENCE
from nnjax.train.diagnosis import ADVICE, first_nonfinite, nonfinite_weight
from nnjax.train.record import Record
from nnjax.train.runner import Runner
from nnjax.train.staging import takes_features
from nnjax.train.step import TrainState


def require_finite_weights(state: TrainState, record: Record) -> None:
    if weight := nonfinite_weight(state.model):
        raise NonFiniteError(
            f"training stopped: {weight} is not finite after step {record.step}. {ADVICE}"
        )


class Overflows:
    """It keeps the last batch that overflowed, and runs that again to name the tensor."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._last_bad: tuple[Block, int] | None = None
        self._in_forward_pass: str | None = None

    def after_steps(
        self, state: TrainState, record: Record, steps: Steps, metrics: Mapping[str, np.ndarray]
    ) -> None:
        """`record` already counts these steps."""
        losses = metrics["loss"]
        skipped = metrics.get("skipped", np.zeros(len(losses))) > 0
        for index in np.flatnonzero(~np.isfinite(losses))[:1]:
            self._last_bad = steps.block, steps.start + int(index)
            if not skipped[index]:
                step = record.step - len(losses) + 1 + index
                self._stop(state, f"the loss became {losses[index]} at step {step}")
            self._in_forward_pass = self._in_forward_pass or self._culprit(state)
        for index in np.flatnonzero(skipped)[-1:]:
            self._last_bad = steps.block, steps.start + int(index)
        if record.skipped_in_a_row >= PATIENCE:
            self.stop_skipping(state, record)

    def after_run(self, state: TrainState, record: Record) -> None:
        require_finite_weights(state, record)
        if record.skipped_in_a_row and record.loss_scale == SMALLEST_SCALE:
            self.stop_skipping(state, record)
        if self._in_forward_pass:
            warnings.warn(
                f"some batches were skipped because {self._in_forward_pass} is not finite. "
                f"{ADVICE}",
                stacklevel=4,
            )
        elif record.skipped_steps == record.step > 0:
            warnings.warn(
                f"all {record.step} steps overflowed and were skipped. "
                "Train longer, or set a smaller loss_scale.",
                stacklevel=4,
            )

    def stop_skipping(self, state: TrainState, record: Record) -> NoReturn:
        self._stop(
            state,
            f"{record.skipped_in_a_row} steps in a row overflowed, the last at a loss scale of "
            f"{record.loss_scale:g}",
        )

    def _stop(self, state: TrainState, event: str) -> NoReturn:
        raise NonFiniteError(
            f"training stopped: {event}, and {self._culprit(state)} is not finite. {ADVICE}"
        )

    def _culprit(self, state: TrainState) -> str:
        if self._last_bad is None:
            return "a gradient"
        runner = self._runner
        batch = runner.batch_at(*self._last_bad)
        grads, metrics = runner.gradients(state, batch)
        finite = grads if np.isfinite(metrics["loss"]) else None
        # Stored features are not the model's inputs, so its layers cannot be run on them.
        given = None if takes_features(runner.step.objective.network) else batch
        return first_nonfinite(runner.devices.ordinary(state.model), given, finite) or "the loss"
