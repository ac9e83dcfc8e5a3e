"""The training loop: many steps a dispatch, with the host one dispatch behind the device."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from nnjax.data.blocks import Steps
from nnjax.data.feeds import Feed
from nnjax.errors import NnjaxError
from nnjax.nn.model import Model
from nnjax.train import plateau, totals
from nnjax.train.checkpoints import Checkpoints, Snapshot, host_copy, saved_steps
from nnjax.train.interruption import Interruption
from nnjax.train.labels import nothing_labelled
from nnjax.train.monitor import Monitor, Wait
from nnjax.train.overflows import Overflows, require_finite_weights
from nnjax.train.progress import Progress, tell
from nnjax.train.record import Record
from nnjax.train.runner import Runner
from nnjax.train.step import TrainState

# Each dispatch allocates the step's temporaries anew, so it is as long as progress allows.
_WATCHED_SECONDS, _UNWATCHED_SECONDS = 1.0, 3.0


@dataclasses.dataclass
class Loop:
    """One call of `fit`. Results do not depend on how the steps fall into dispatches.

    Several hosts see the same metrics, and so decide alike. What a clock or a signal decides, they
    settle in `_confer`.
    """

    runner: Runner
    state: TrainState
    record: Record
    best: Model | None
    feed: Feed
    epochs: int
    validate: Callable[[Model], Mapping[str, float]] | None
    monitor: Monitor
    checkpoints: Checkpoints | None
    watchers: Sequence[Callable[[Progress], None]]
    after_epoch: Callable[[TrainState, Sequence[Mapping[str, float]]], None] | None = None

    def __post_init__(self) -> None:
        self._backlog: collections.deque[Callable[[], None]] = collections.deque()
        self._dispatched = self.record.step
        self._pace = 1
        self._caught_up_at: float | None = None
        self._overflows = Overflows(self.runner)
        self._wait = functools.reduce(self.monitor.waited, self.record.history, Wait())
        self._interruption = Interruption()
        self._devices, self._hosts = self.runner.devices, self.runner.devices.hosts
        self._signal, self._is_time_to_save = 0, False

    def run(self) -> None:
        self._hosts.on_first(self._begin)
        with self._interruption if self.checkpoints else contextlib.nullcontext():
            self._train()
            self._confer()
            self._overflows.after_run(self.state, self.record)
            self._save()

    def _begin(self) -> None:
        self._tell_watchers()
        # Only now, so that a caller can clear the folder once it knows that the run will start.
        if self.checkpoints and self.record.step == 0 and saved_steps(self.checkpoints.folder):
            raise NnjaxError(
                f"{self.checkpoints.folder}: it holds another run's checkpoints. "
                "Pass resume=True to go on with that run, or choose another folder."
            )

    def _train(self) -> None:
        skip = self.record.step_in_epoch
        self.state = plateau.paused(self.runner.step, self.state)
        reads_epochs = self.monitor.is_used or plateau.has_plateau_schedule(self.state)
        for epoch in range(len(self.record.history), self.epochs):
            if not skip and self.monitor.gives_up(self._wait):
                break
            for steps in self._dispatches(epoch, skip):
                self._dispatch(steps)
                self._stop_if_asked()
                if self._is_time_to_save or (
                    self.checkpoints and self.checkpoints.is_due(self._dispatched)
                ):
                    self._save()
            skip = 0
            if self.validate or self.after_epoch or reads_epochs:
                self._catch_up()
                self._close_epoch()
            else:
                self._backlog.append(self._close_epoch)
        self._catch_up()

    def _dispatches(self, epoch: int, skip: int) -> Iterator[Steps]:
        # The signal may also reach the data's source, which then fails or ends too soon.
        try:
            for block, start, last in self.feed.epoch(epoch, skip):
                while start < last:
                    # Here, as it waits for the devices, which should work while a block is read.
                    self._confer()
                    due = self.checkpoints and self.checkpoints.steps_until_due(self._dispatched)
                    stop = min(last, start + self._pace, start + (due or self._pace))
                    yield Steps(block, start, stop)
                    start = stop
        except Exception:
            if self._hosts.count == 1:  # the others may be gone
                self._stop_if_asked()
            raise
        self._confer()
        self._stop_if_asked()

    def _confer(self) -> None:
        if self._hosts.count > 1:
            self._hosts.on_first(self._tell_watchers)
        is_time = bool(self.checkpoints and self.checkpoints.is_due_by_the_clock())
        own = self._pace, self._interruption.number, is_time
        paces, signals, times = zip(*self._hosts.gathered(own), strict=True)
        self._pace, self._signal, self._is_time_to_save = min(paces), max(signals), times[0]

    def _dispatch(self, steps: Steps) -> None:
        self.state, table = self.runner(self.state, steps)
        began, done = time.monotonic(), self.record.step
        self._dispatched += steps.stop - steps.start
        self._backlog.append(functools.partial(self._account, steps, table))
        # The first dispatch is waited for, to learn the pace. Later ones run while the host works.
        self._catch_up(leaving=0 if self._caught_up_at is None else 1)
        now = time.monotonic()
        if self.record.step > done:
            rate = (self.record.step - done) / max(now - (self._caught_up_at or began), 1e-6)
            seconds = _WATCHED_SECONDS if self.watchers else _UNWATCHED_SECONDS
            self._pace = int(np.clip(rate * seconds, 1, totals.MOST_STEPS))
        self._caught_up_at = now

    def _catch_up(self, leaving: int = 0) -> None:
        while len(self._backlog) > leaving:
            self._backlog.popleft()()

    def _account(self, steps: Steps, table: jax.Array) -> None:
        metrics = totals.fetch(table, steps.stop - steps.start)
        self.record = self.record.after_steps(metrics)
        self._overflows.after_steps(self.state, self.record, steps, metrics)
        self._announce()

    def _close_epoch(self) -> None:
        if not self.record.sums["count"]:
            if self.record.skipped_in_a_row:
                self._overflows.stop_skipping(self.state, self.record)
            raise nothing_labelled(self.feed.first.name)
        self.record = self.record.after_epoch(
            self.validate(self.state.model) if self.validate else {}
        )
        row = self.record.history[-1]
        self._wait = self.monitor.waited(self._wait, row)
        loss = row.get("val_loss", row["loss"])
        self.state = plateau.after_epoch(self.runner.step, self.state, loss)
        if self.monitor.is_best(row, self.record.best_row):
            require_finite_weights(self.state, self.record)
            self.best = host_copy(self.state.model)
            self.record = dataclasses.replace(self.record, best_epoch=len(self.record.history))
        if self.after_epoch:
            require_finite_weights(self.state, self.record)
            state = self._devices.fetched(self.state)
            self._hosts.on_first(self.after_epoch, state, self.record.history)
        self._announce()

    def _announce(self) -> None:
        """Several hosts leave it to `_confer`, where all learn of it if a watcher fails."""
        if self._hosts.count == 1:
            self._tell_watchers()

    def _tell_watchers(self) -> None:
        record = self.record
        per_epoch = self.feed.steps_per_epoch or (
            int(record.history[0]["step"]) if record.history else None
        )
        total = per_epoch and per_epoch * self.epochs
        for watcher in self.watchers:
            watcher(
                Progress(
                    record.step,
                    total,
                    self.epochs,
                    record.loss,
                    record.loss_scale,
                    record.skipped_steps,
                    record.history,
                    record.samples,
                )
            )

    def _save(self) -> None:
        if self.checkpoints:
            self._catch_up()
            require_finite_weights(self.state, self.record)
            self.checkpoints.save(Snapshot(self.state, self.record, self.best))

    def _stop_if_asked(self) -> None:
        if self._hosts.count == 1:
            self._confer()
        if self.checkpoints and self._signal:
            self._save()
            if self._hosts.is_first:
                tell(f"stopped at step {self.record.step}; resume from {self.checkpoints.folder}")
            self._interruption.number = self._signal
            self._interruption.deliver()
