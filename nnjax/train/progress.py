"""Where a run stands, and the bar that shows it."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Progress:
    """What `fit` passes to `on_progress`.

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
    history: Sequence[Mapping[str, float]]


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook."""
    from rich.console import Console  # a run without progress needs only JAX and Optax

    stderr = Console(stderr=True)
    return stderr.is_terminal or stderr.is_jupyter


def tell(line: str) -> None:
    """Ctrl-C also ends the `tee` that a run writes to, and the run must still get to save."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """A bar on stderr or, where that is a file, a line for each epoch."""
    from rich import progress
    from rich.console import Console

    if not is_watched():
        yield _EpochLines()
        return
    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.fields[figures]}"),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", figures="", total=None)

        def update(now: Progress) -> None:
            epoch = f"epoch {min(len(now.history) + 1, now.epochs)}/{now.epochs}"
            bar.update(
                task,
                description=epoch,
                completed=now.step,
                total=now.total_steps,
                figures=_figures(now),
            )

        yield update


class _EpochLines:
    def __init__(self) -> None:
        self._shown: int | None = None

    def __call__(self, now: Progress) -> None:
        for row in now.history[len(now.history) if self._shown is None else self._shown :]:
            figures = "  ".join(
                f"{name} {value:.6g}" for name, value in row.items() if name != "epoch"
            )
            tell(f"epoch {row['epoch']}/{now.epochs}  {figures}")
        self._shown = len(now.history)


def _figures(now: Progress) -> str:
    if now.loss is None:
        return "compiling"
    if now.loss_scale is None:
        return f"loss {now.loss:.4g}"
    return f"loss {now.loss:.4g}  scale {now.loss_scale:.8g}  skipped {now.skipped_steps}"
