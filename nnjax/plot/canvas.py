"""What the plots share: their figure, their colours, and names as labels."""

import functools
import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nnjax.errors import require_extra
from nnjax.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe and Ito's, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
GREY = "#888888"
WIDTH = 8.0  # in inches

_LONGEST_LABEL = 40
_TALLEST = 120.0
_PIXELS_AN_INCH = 96


def new_figure(height: float, width: float = WIDTH) -> "Figure":
    """One that pyplot knows nothing of, so that it opens no window and is freed like any value."""
    require_extra("matplotlib", "plot", "plotting")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, min(height, _TALLEST)), layout="constrained")
    # Without this, a notebook shows a figure only once pyplot has drawn one.
    vars(figure)["_repr_png_"] = functools.partial(_as_png, figure)
    return figure


def tidy(axes: "Axes", grid: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color=GREY, alpha=0.2)
    axes.set_axisbelow(True)


def set_names(axis: "Axis", places: Iterable[float], names: Iterable[str], **style: Any) -> None:
    """Label ticks with users' names, in which dollar signs are no formula."""
    labels = [_shortened(printable(name)) for name in names]
    axis.set_ticks(list(places), labels, parse_math=False, usetex=False, **style)
    axis.set_tick_params(length=0)


def _shortened(name: str) -> str:
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def _as_png(figure: "Figure") -> tuple[bytes, dict[str, int]]:
    """With twice the pixels that it is shown in, for dense screens."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=2 * _PIXELS_AN_INCH)
    return image.getvalue(), {"width": round(figure.get_figwidth() * _PIXELS_AN_INCH)}
