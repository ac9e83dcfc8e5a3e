"""The training loop: many steps in each dispatch, with the host one dispatch behind."""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn, Self

import jax
import numpy as np

from nnjax.data.feed import Feed
from nnjax.data.feed.blocks import Steps
from nnjax.errors import NnjaxError
from nnjax.nn.model import Model
from nnjax.train.checkpoint.manager import CheckpointManager, Snapshot, host_copy, saved_steps
from nnjax.train.checks import no_labels_error
from nnjax.train.loop.early_stopping import EarlyStopping, Wait
from nnjax.train.loop.nonfinite import OverflowMonitor, require_finite_weights
from nnjax.train.loop.on_epoch import EpochAnswer, call_on_epoch
from nnjax.train.loop.plateau import has_plateau_schedule, step_plateau_schedules
from nnjax.train.loop.progress import Progress, ProgressCallback, print_status
from nnjax.train.loop.runner import Runner
from nnjax.train.loop.tensorboard import TensorBoardLog
from nnjax.train.metrics import MAX_STEPS, RunRecord, fetch_metrics, metric_columns
from nnjax.train.options import FitOptions
from nnjax.train.step.step import TrainState

# Each dispatch allocates the step's temporaries again, so it lasts as long as reporting allows.
_WATCHED_SECONDS, _UNWATCHED_SECONDS = 1.0, 3.0

Scorer = Callable[[Model], Mapping[str, float]]


@dataclasses.dataclass
class Loop:
    """The epochs of one run. Results do not depend on how steps are grouped into dispatches.

    All hosts see the same metrics, and so decide alike. Whatever depends on a clock or a signal is
    settled in `_agree_among_hosts`.

    Attributes:
        measure: Computes the `metrics` option on the training data.
        feed_for: If the feed holds the outputs of frozen layers, makes it for another model.
    """

    runner: Runner
    state: TrainState
    record: RunRecord
    best: Model | None
    feed: Feed
    options: FitOptions
    stopping: EarlyStopping
    validate: Scorer | None
    measure: Scorer | None
    feed_for: Callable[[Model], Feed] | None
    checkpoints: CheckpointManager | None
    callbacks: Sequence[ProgressCallback]
    log: TensorBoardLog | None

    def __post_init__(self) -> None:
        self._backlog: collections.deque[Callable[[], None]] = collections.deque()
        self._dispatched = self.record.step
        self._steps_per_dispatch = 1
        self._caught_up_at: float | None = None
        self._overflows = OverflowMonitor(self.runner)
        self._columns = metric_columns(self.runner.step.objective)
        self._wait = functools.reduce(self.stopping.waited, self.record.history, Wait())
        self._interruption = Interruption()
        self._hosts = self.runner.devices.hosts
        self._signal, self._is_time_to_save = 0, False

    def run(self) -> None:
        self._hosts.on_first(self._begin)
        with self._interruption if self.checkpoints else contextlib.nullcontext():
            self._train()
            self._agree_among_hosts()
            self._overflows.after_run(self.state, self.record)
            self._save()

    def _begin(self) -> None:
        self._call_back()
        # Only now, so that a caller can clear the folder once it knows that the run will start.
        if self.checkpoints and self.record.step == 0 and saved_steps(self.checkpoints.folder):
            raise NnjaxError(
                f"{self.checkpoints.folder}: it holds another run's checkpoints. "
                "Pass resume=True to go on with that run, or choose another folder."
            )

    def _train(self) -> None:
        skip, every = self.record.step_in_epoch, self.options.checkpoint_every
        self.state = step_plateau_schedules(self.runner.step, self.state, None)
        calls = self.validate or self.measure or self.options.after_epoch or self.options.on_epoch
        reads_epochs = calls or self.stopping.is_used or has_plateau_schedule(self.state)
        if self.record.is_stopped:  # its answer changed nothing, so it can be asked again
            self._call_on_epoch()
        for epoch in range(len(self.record.history), self.options.epochs):
            if not skip and (self.record.is_stopped or self.stopping.gives_up(self._wait)):
                break
            for steps in self._dispatches(epoch, skip):
                self._dispatch(steps)
                self._stop_if_asked()
                if self._is_time_to_save or (every and self._dispatched % every == 0):
                    self._save()
            skip = 0
            if reads_epochs:
                self._catch_up()
                self._close_epoch()
            else:
                self._backlog.append(self._close_epoch)
        self._catch_up()

    def _dispatches(self, epoch: int, skip: int) -> Iterator[Steps]:
        every = self.options.checkpoint_every
        # The signal may also reach the data's source, which then fails or ends too soon.
        try:
            for block, start, last in self.feed.epoch(epoch, skip):
                while start < last:
                    # This waits for the devices, so it comes after the next block has been read.
                    self._agree_among_hosts()
                    until_due = every - self._dispatched % every if every else MAX_STEPS
                    stop = min(last, start + min(self._steps_per_dispatch, until_due))
                    yield Steps(block, start, stop)
                    start = stop
        except Exception:
            if self._hosts.count == 1:  # the others may be gone
                self._stop_if_asked()
            raise
        self._agree_among_hosts()
        self._stop_if_asked()

    def _agree_among_hosts(self) -> None:
        if self._hosts.count > 1:
            self._hosts.on_first(self._call_back)
        is_time = bool(self.checkpoints and self.checkpoints.is_due())
        own = self._steps_per_dispatch, self._interruption.number, is_time
        lengths, signals, times = zip(*self._hosts.all_gather(own), strict=True)
        self._steps_per_dispatch = min(lengths)
        self._signal, self._is_time_to_save = max(signals), times[0]

    def _dispatch(self, steps: Steps) -> None:
        self.state, table = self.runner(self.state, steps)
        began, done = time.monotonic(), self.record.step
        self._dispatched += steps.stop - steps.start
        self._backlog.append(functools.partial(self._record_steps, steps, table))
        # The first dispatch is waited for, to learn the pace. Later ones run while the host works.
        self._catch_up(leaving=0 if self._caught_up_at is None else 1)
        now = time.monotonic()
        if self.record.step > done:
            rate = (self.record.step - done) / max(now - (self._caught_up_at or began), 1e-6)
            seconds = _WATCHED_SECONDS if self.callbacks or self.log else _UNWATCHED_SECONDS
            self._steps_per_dispatch = int(np.clip(rate * seconds, 1, MAX_STEPS))
        self._caught_up_at = now

    def _catch_up(self, leaving: int = 0) -> None:
        """Process the results of earlier dispatches, except the newest `leaving` of them."""
        while len(self._backlog) > leaving:
            self._backlog.popleft()()

    def _record_steps(self, steps: Steps, table: jax.Array) -> None:
        metrics = fetch_metrics(table, steps.stop - steps.start, self._columns)
        self.record = self.record.after_steps(metrics)
        self._overflows.after_steps(self.state, self.record, steps, metrics)
        self._report_progress()

    def _close_epoch(self) -> None:
        if not self.record.weight:
            if self.record.skipped_in_a_row:
                self._overflows.stop_skipping(self.state, self.record)
            raise no_labels_error(self.feed.first.name)
        validation = self._scores(self.validate, "validation") if self.validate else {}
        training = self._scores(self.measure, "training") if self.measure else {}
        self.record = self.record.after_epoch(training, validation)
        row = self.record.history[-1]
        self._wait = self.stopping.waited(self._wait, row)
        loss = self.stopping.as_loss(row)
        self.state = step_plateau_schedules(self.runner.step, self.state, loss)
        if self.stopping.is_best(row, self.record.best_row):
            require_finite_weights(self.state, self.record)
            self.best = host_copy(self.state.model)
            self.record = dataclasses.replace(self.record, best_epoch=len(self.record.history))
        if self.options.after_epoch:
            require_finite_weights(self.state, self.record)
            state = self.runner.devices.to_numpy(self.state)
            self._hosts.on_first(self.options.after_epoch, state, self.record.history)
        if self.options.on_epoch:
            self._call_on_epoch()
        self._report_progress()

    def _scores(self, scorer: Scorer, data: str) -> dict[str, float]:
        scores = dict(scorer(self.state.model))
        for name in [name for name, value in scores.items() if not math.isfinite(value)]:
            del scores[name]
            warnings.warn(
                f"{name} is not defined on the {data} data, so the history lacks it. "
                "AUC, for one, needs items of two classes.",
                stacklevel=2,
            )
        return scores

    def _call_on_epoch(self) -> None:
        answer = EpochAnswer()
        if on_epoch := self.options.on_epoch:
            require_finite_weights(self.state, self.record)
            answer = call_on_epoch(on_epoch, self.runner.step, self.state, self.record.history)
        self.record = dataclasses.replace(self.record, is_stopped=answer.stops)
        if answer.state is not None:
            self.state = answer.state
            self.feed = self.feed_for(self.state.model) if self.feed_for else self.feed

    def _report_progress(self) -> None:
        """Call the callbacks, unless there are several hosts.

        Several hosts call them in `_agree_among_hosts`, so that all learn if a callback fails.
        """
        if self._hosts.count == 1 and (self.callbacks or self.log):
            self._call_back()

    def _call_back(self) -> None:
        record, epochs, history = self.record, self.options.epochs, self.record.history
        per_epoch = self.feed.steps_per_epoch or (int(history[0]["step"]) if history else None)
        total = per_epoch and per_epoch * epochs
        progress = Progress(
            record.step,
            total,
            epochs,
            record.loss,
            record.loss_scale,
            record.skipped_steps,
            history,
        )
        for callback in self.callbacks:
            callback(progress)
        if self.log:  # last, since a callback may clear the folder of an old run
            self.log.write(record)

    def _save(self) -> None:
        if self.checkpoints:
            self._catch_up()
            require_finite_weights(self.state, self.record)
            self.checkpoints.save(Snapshot(self.state, self.record, self.best))

    def _stop_if_asked(self) -> None:
        if self._hosts.count == 1:
            self._agree_among_hosts()
        if self.checkpoints and self._signal:
            self._save()
            if self._hosts.is_first:
                folder = self.checkpoints.folder
                print_status(f"stopped at step {self.record.step}; resume from {folder}")
            self._interruption.number = self._signal
            self._interruption.deliver()


class Interruption:
    """A context that holds Ctrl-C and SIGTERM back until `deliver`, or until it ends.

    Python gives signals to the main thread alone, so in any other this does nothing.

    Attributes:
        number: The signal that is held back, or 0.
    """

    def __init__(self) -> None:
        self.number = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler from outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if self.number and failure is None:
            self.deliver()

    def deliver(self) -> NoReturn:
        """Call the program's own handler, if it has one, and stop."""
        self._restore()
        if callable(handler := self._handlers.get(self.number)):
            handler(self.number, None)
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.number:
            self.number = number
            # `print` cannot be entered again, and the signal may have come in the middle of one.
            with contextlib.suppress(OSError):
                os.write(2, b"\nsaving, then stopping; Ctrl-C now stops at once\n")
        elif number == signal.SIGINT:  # launchers repeat SIGTERM without meaning more by it
            raise KeyboardInterrupt

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
