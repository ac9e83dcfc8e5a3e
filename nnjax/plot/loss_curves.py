"""`plot.loss`: a run's loss curves, metrics and loss scale."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nnjax.errors import NnjaxError, require_choice
from nnjax.plot.canvas import BLUE, GREEN, ORANGE, RED, SKY, new_figure, tidy
from nnjax.train.fit import Run
from nnjax.train.metrics import History, added_metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_MARKED_EPOCHS = 40


def loss(run: Run | History, *, metrics: str | Sequence[str] | None = None) -> "Figure":
    """Plot the loss and metrics by step and, in mixed precision, the loss scale and skipped steps.

    Args:
        run: The result of `fit`. At most 1,024 evenly spaced steps are drawn, and a skipped step
            is marked at the next one that is drawn. A history alone, such as the rows of a
            `metrics.jsonl`, is drawn by epoch.
        metrics: The metrics that get a panel each, such as `accuracy` or `f1`. The default is
            those that the `metrics` of `fit` added to the history.
    """
    run = run if isinstance(run, Run) else Run(None, _rows(run))  # type: ignore[arg-type]
    if not run.history:
        raise NnjaxError("the run has no epoch to plot. Train for one or more.")
    is_scaled = "loss_scale" in run.history[-1]
    names = _metric_names(run.history, metrics)
    heights = [2.4, *[1.4] * len(names), *[1] * is_scaled]
    figure = new_figure(3.4 + 1.2 * sum(heights[1:]))
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    _draw_losses(panels[0], run)
    for axes, name in zip(panels[1:], names, strict=False):
        _draw_metric(axes, run, name)
    if is_scaled:
        _draw_scale(panels[-1], run)
    for axes in panels:
        tidy(axes, "y")
    panels[-1].set_xlabel("step")
    panels[-1].locator_params(axis="x", integer=True)
    figure.align_ylabels()
    return figure


def _rows(history: object) -> tuple[dict[str, float], ...]:
    if not isinstance(history, Sequence) or not all(
        isinstance(row, Mapping) and {"step", "loss"} <= row.keys() for row in history
    ):
        raise NnjaxError(
            f"found {type(history).__name__}. Give what fit returns, or its history: "
            "a dict with step and loss for each epoch, as json.loads makes of each line of a run "
            "folder's metrics.jsonl."
        )
    return tuple(map(dict, history))


def _draw_losses(axes: "Axes", run: Run) -> None:
    from matplotlib import ticker

    if run.samples:
        steps, losses = np.array(run.samples, float).T[:2]
        axes.plot(steps, losses, color=SKY, alpha=0.55, linewidth=0.7, label="batch")
    ends = np.array([row["step"] for row in run.history])
    # An epoch's loss is a mean over its steps, but validation comes after the last of them.
    middles = (ends + np.append(0, ends[:-1]) + 1) / 2
    style = {"marker": "o" * (len(ends) <= _MOST_MARKED_EPOCHS), "markersize": 3.5}
    for name, places, color, label in [
        ("loss", middles, BLUE, "epoch's mean"),
        ("val_loss", ends, ORANGE, "validation"),
    ]:
        if name in run.history[-1]:
            values = [row.get(name, np.nan) for row in run.history]
            axes.plot(places, values, color=color, label=label, **style)  # type: ignore[arg-type]
    drawn = np.concatenate([line.get_ydata() for line in axes.lines])
    if run.best_epoch:
        axes.axvline(ends[run.best_epoch - 1], color=ORANGE, linestyle=":", label="best epoch")
    # A batch may have a loss of exactly zero, and a user's own loss may be negative.
    means = [row["loss"] for row in run.history]
    if np.nanmin(drawn) >= 0 and 0 < 20 * min(means) < np.nanmax(drawn):
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        multiples = (1, 2, 5) if high < 300 * low else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=multiples))
        axes.minorticks_off()
    # A common factor or offset would be written where the legend stands.
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.7g}"))
    axes.set_ylabel("loss")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderaxespad=0)


def _metric_names(history: History, asked: str | Sequence[str] | None) -> list[str]:
    known = {name: value for row in history for name, value in row.items()}
    if asked is None:
        return added_metrics(known)
    names = [asked] if isinstance(asked, str) else asked
    for name in names:
        require_choice("metric", name, [*known, *added_metrics(known)])
    return list(dict.fromkeys(name.removeprefix("val_") for name in names))


def _draw_metric(axes: "Axes", run: Run, name: str) -> None:
    ends = [row["step"] for row in run.history]
    marker = "o" * (len(ends) <= _MOST_MARKED_EPOCHS)
    for key, color in [(name, BLUE), (f"val_{name}", ORANGE)]:
        if any(key in row for row in run.history):
            values = [row.get(key, np.nan) for row in run.history]
            axes.plot(ends, values, color=color, label=key, marker=marker, markersize=3.5)
    if run.best_epoch:
        axes.axvline(ends[run.best_epoch - 1], color=ORANGE, linestyle=":")
    axes.set_ylabel(name, parse_math=False)


def _draw_scale(axes: "Axes", run: Run) -> None:
    from matplotlib import ticker

    known = {row["step"]: (row["loss_scale"], row["skipped_steps"]) for row in run.history}
    known |= {step: (scale, skipped) for step, _, scale, skipped in run.samples}  # type: ignore[misc]
    steps, scales, skipped = np.array([(step, *known[step]) for step in sorted(known)]).T
    powers, marked = np.log2(scales), np.diff(skipped, prepend=0) > 0
    axes.plot(steps, powers, drawstyle="steps-post", color=GREEN, marker="o" * (len(steps) == 1))
    count = int(skipped[-1])
    label = f"{count:,} skipped step{'s' * (count != 1)}"
    axes.plot(steps[marked], powers[marked], "x", color=RED, markersize=5, label=label)
    axes.set_ylim(np.floor(powers.min()) - 0.7, np.ceil(powers.max()) + 0.7)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(lambda power, _: f"$2^{{{round(power)}}}$")
    axes.set_ylabel("loss scale")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)
