"""A run's progress, and its display in a terminal, a notebook or a log file."""

import contextlib
import dataclasses
import html
import sys
import time
from collections.abc import Callable, Iterator

from nnjax.train.metrics import History, added_metrics, format_metric

_SECONDS_BETWEEN_DRAWINGS = 0.25
_LINE = (
    "display:flex;flex-wrap:wrap;align-items:center;gap:0 1em;"
    "font-size:90%;font-variant-numeric:tabular-nums"
)


@dataclasses.dataclass(frozen=True)
class Progress:
    """A run's progress so far, as `fit` passes it to `on_progress`.

    Attributes:
        step: Steps done, skipped ones included.
        total_steps: None while the length of an epoch is unknown.
        loss: The mean over this epoch so far; None before the first step.
        loss_scale: None in plain float32.
        history: One row for each finished epoch.
    """

    step: int
    total_steps: int | None
    epochs: int
    loss: float | None
    loss_scale: float | None
    skipped_steps: int
    history: History


ProgressCallback = Callable[[Progress], None]


def is_interactive() -> bool:
    """Whether stderr is a terminal or a notebook."""
    from rich.console import Console  # a run without progress needs only JAX and Optax

    return _in_notebook() or Console(stderr=True).is_terminal


def print_status(line: str) -> None:
    """Print a line of status, ignoring a closed pipe.

    Ctrl-C also ends the `tee` that a run writes to, and the run must still get to save.
    """
    with contextlib.suppress(OSError):
        # A notebook shows stderr in the colour of an error.
        print(line, file=sys.stdout if _in_notebook() else sys.stderr, flush=True)


def progress_display() -> contextlib.AbstractContextManager[ProgressCallback]:
    """Open a progress bar or, if stderr is a file, a display of one line for each epoch."""
    if _in_notebook():
        return contextlib.closing(_NotebookBar())
    return _terminal_bar() if is_interactive() else contextlib.nullcontext(_EpochLines())


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def _terminal_bar() -> Iterator[ProgressCallback]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.fields[metrics]}"),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=1 / _SECONDS_BETWEEN_DRAWINGS,
    ) as bar:
        task = bar.add_task("", metrics="", total=None)
        yield lambda now: bar.update(
            task,
            description=_epoch(now),
            completed=now.step,
            total=now.total_steps,
            metrics="  ".join([*_metric_texts(now), *_score_texts(now)]),
        )


class _NotebookBar:
    """A notebook output that is redrawn in place. It needs no widgets, so it survives saving."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._output = DisplayHandle()
        self._now: Progress | None = None
        self._began_at = self._drawn_at = time.monotonic()
        self._first_steps: tuple[int, float] | None = None  # so that the speed excludes compiling

    def __call__(self, now: Progress) -> None:
        before, self._now, clock = self._now, now, time.monotonic()
        if before is None:
            self._output.display(_drawn(now), raw=True)
            return
        if self._first_steps is None and now.step > before.step:
            self._first_steps = now.step, clock
        if clock - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS:
            self._drawn_at = clock
            self._output.update(_drawn(now, *self._time_left(now, clock)), raw=True)

    def close(self) -> None:
        if self._now:
            taken = _duration(time.monotonic() - self._began_at)
            self._output.update(_drawn(self._now, taken, is_over=True), raw=True)

    def _time_left(self, now: Progress, clock: float) -> Iterator[str]:
        step, since = self._first_steps or (now.step, clock)
        if now.total_steps and step < now.step < now.total_steps:
            seconds_a_step = (clock - since) / (now.step - step)
            yield f"{_duration((now.total_steps - now.step) * seconds_a_step)} left"


def _drawn(now: Progress, *times: str, is_over: bool = False) -> dict[str, str]:
    scores = _score_texts(now, "val_loss", "val_accuracy")
    metrics = [] if is_over and now.loss is None else _metric_texts(now)
    parts = [_epoch(now, is_over), *metrics, *scores, *times]
    total = now.total_steps or (is_over and max(now.step, 1))
    # Without a value, a browser shows an indeterminate bar.
    amount = f'value="{now.step}" max="{total}"' if total else ""
    spans = "".join(f"<span>{html.escape(part)}</span>" for part in parts)
    return {
        "text/plain": "  ".join(parts),
        "text/html": f'<div style="{_LINE}">'
        f'<progress {amount} style="width:8em"></progress>{spans}</div>',
    }


class _EpochLines:
    def __init__(self) -> None:
        self._shown: int | None = None

    def __call__(self, now: Progress) -> None:
        for row in now.history[len(now.history) if self._shown is None else self._shown :]:
            metrics = "  ".join(f"{name} {row[name]:.6g}" for name in row if name != "epoch")
            print_status(f"epoch {row['epoch']}/{now.epochs}  {metrics}")
        self._shown = len(now.history)


def _epoch(now: Progress, is_over: bool = False) -> str:
    ended_with_one = is_over and now.history and now.history[-1]["step"] == now.step
    return f"epoch {min(len(now.history) + (not ended_with_one), now.epochs)}/{now.epochs}"


def _metric_texts(now: Progress) -> list[str]:
    if now.loss is None:
        return ["compiling"]
    if now.loss_scale is None:
        return [f"loss {now.loss:.4g}"]
    return [f"loss {now.loss:.4g}", f"scale {now.loss_scale:.8g}", f"skipped {now.skipped_steps}"]


def _score_texts(now: Progress, *standard: str) -> list[str]:
    """The last epoch's `standard` metrics and those that were asked for, validated if possible."""
    last = now.history[-1] if now.history else {}
    asked = (f"val_{name}" if f"val_{name}" in last else name for name in added_metrics(last))
    names = (name for name in (*standard, *asked) if name in last)
    return [f"{name.replace('_', ' ')} {format_metric(name, last[name])}" for name in names]


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes:02}:{rest:02}"
