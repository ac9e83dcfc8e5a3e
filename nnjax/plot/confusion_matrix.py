"""`plot.confusion`: a classifier's confusion matrix."""

from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.nn.model import Model, require_model
from nnjax.plot.canvas import new_figure, set_names
from nnjax.train.evaluate import confusion_matrix, scoring_objective
from nnjax.train.options import LossLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_WITH_COUNTS, _MOST_NAMES = 20, 40


def confusion(
    model: Model,
    data: Any,
    *,
    classes: Sequence[str] | None = None,
    loss: LossLike | None = None,
    target: str | None = None,
) -> "Figure":
    """Plot a confusion matrix: a row for each label, shaded by the fraction of each prediction.

    It counts what the accuracy of `evaluate` does: examples or steps, but not padded or unlabelled
    ones. Up to 20 classes, each cell also shows its count.

    Args:
        model: A classifier. Of several outputs, the first that has classes is drawn.
        data: As in `fit`.
        classes: The classes' names. The default is those that the model remembers, or numbers.
        loss: Determines how outputs are read as classes. The default is the loss that the model
            was trained with, or else `cross_entropy`.
        target: A device runtime to compute as.
    """
    require_model(model)
    if isinstance(classes, Mapping | Set):
        raise NnjaxError(
            f"classes is a {type(classes).__name__}. Give a list of names, in the outputs' order."
        )
    objective = scoring_objective(model, loss or model.task.loss or "cross_entropy", target=target)
    counts = confusion_matrix(objective, model, data)
    size = len(counts)
    if classes is None:
        remembered = model.task.classes
        classes = remembered if len(remembered) == size else list(map(str, range(size)))
    if len(classes) != size:
        raise NnjaxError(f"classes has {len(classes)} names, but the model has {size} classes.")

    every = -(-size // _MOST_NAMES)
    names = [str(name) for name in classes][::every]
    longest = min(max(map(len, names)), 40)
    side = float(np.clip(0.42 * size, 2.4, 7.5))
    figure = new_figure(side + 1 + 0.06 * longest, side + 1.7 + 0.08 * longest)
    axes = figure.subplots()
    fractions = counts / np.where(counts.any(1), counts.sum(1), 1)[:, None]
    image = axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", aspect="auto"
    )
    for label, found in np.argwhere(counts) if size <= _MOST_WITH_COUNTS else ():
        color = "white" if fractions[label, found] > 0.55 else "black"
        count = _written(counts[label, found])
        fontsize = min(10, 110 * side / size / len(count))
        axes.text(found, label, count, color=color, fontsize=fontsize, ha="center", va="center")
    is_crowded = 0.09 * longest > side / len(names)
    slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    set_names(axes.xaxis, range(0, size, every), names, **slanted)
    set_names(axes.yaxis, range(0, size, every), names)
    axes.set(xlabel="predicted", ylabel="label")
    axes.spines[:].set_visible(False)
    total = counts.sum()
    axes.set_title(f"{counts.trace() / total:.1%} of {_written(total)} are right", loc="left")
    scale = axes.inset_axes((1.04, 0, 0.035, 1))
    figure.colorbar(image, scale, format="{x:.0%}", label="fraction of the label")
    scale.spines[:].set_visible(False)
    return figure


def _written(count: float) -> str:
    """Format a count, which sample weights may make a fraction."""
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
