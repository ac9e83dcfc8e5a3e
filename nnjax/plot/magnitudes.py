"""How large gradients are, against what float16 can hold."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nnjax.errors import NnjaxError, require_integer, require_number
from nnjax.formats.encoded import is_float
from nnjax.nn.model import Model
from nnjax.patterns import named_leaves
from nnjax.plot.canvas import BLUE, GREY, RED, new_figure, set_names
from nnjax.train.evaluate import objective_for
from nnjax.train.examining import layer_gradients
from nnjax.train.objective import LossLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# As powers of two: up to the first, float16 rounds to zero; below the second it has fewer digits.
_ZERO, _NORMAL, _INFINITE = -25, -14, 16
_LEAST, _MOST = -60, 40
_COLORS = {"outputs": RED, "weights": BLUE}
_STYLES: dict[str, dict[str, Any]] = {
    "outputs": {"color": RED, "linewidth": 1.3},
    "weights": {"color": BLUE, "alpha": 0.5, "fill": True},
}


@dataclasses.dataclass(frozen=True)
class _Spread:
    """Of the values that are not zero: the share in each power of two, and the shares lost."""

    shares: np.ndarray
    vanishing: float
    overflowing: float

    @classmethod
    def of(cls, arrays: Sequence[Any], scale: float) -> Self | None:
        sizes = np.concatenate(
            [np.zeros(0, np.float32), *(np.ravel(a) for a in arrays)], dtype=np.float32
        )
        with np.errstate(over="ignore"):
            sizes = np.abs(sizes[sizes != 0]) * np.float32(scale)
            halves = sizes.astype(np.float16)
        if not sizes.size:
            return None
        sizes = np.clip(np.nan_to_num(sizes, nan=np.inf), 2.0**_LEAST, 2.0 ** (_MOST - 1))
        counts = np.bincount(np.frexp(sizes)[1] - 1 - _LEAST, minlength=_MOST - _LEAST)
        return cls(counts / sizes.size, np.mean(halves == 0), np.mean(~np.isfinite(halves)))


def gradients(
    source: Any,
    data: Any = None,
    *,
    loss: LossLike | None = None,
    batch_size: int = 32,
    loss_scale: float = 1.0,
) -> "Figure":
    """A histogram of each layer's gradient magnitudes, over the range of float16.

    Beside each stands the share that float16 would round to zero or to infinity. Gradients that
    are exactly zero, as behind a ReLU, are left out.

    Args:
        source: A `Model`, whose gradients are then taken in float32 for one batch of `data`, of
            each layer's weights and outputs. Or any pytree of unscaled gradients.
        data: For a model, as in `fit`.
        loss: As in `fit`. The default is the built-in loss that the model was trained with.
        batch_size: That of training. The loss is a mean, so a larger one makes gradients smaller.
        loss_scale: Draw the gradients as the backward pass would carry them at this scale.
    """
    require_number("loss_scale", loss_scale)
    if not loss_scale:
        raise NnjaxError("loss_scale is 0. Give a positive number, or 1 for no scaling.")
    require_integer("batch_size", batch_size)
    if data is None:
        leaves = named_leaves(source.params if isinstance(source, Model) else source).items()
        found = {
            name: {"weights": [g]} for name, g in leaves if hasattr(g, "dtype") and is_float(g)
        }
        if isinstance(source, Model) or not found:
            raise NnjaxError("give a model and its data, or else a pytree of gradients.")
    else:
        found = layer_gradients(objective_for(source, loss), source, data, batch_size)  # type: ignore[assignment]
    spreads = {
        name: {kind: s for kind, arrays in kinds.items() if (s := _Spread.of(arrays, loss_scale))}
        for name, kinds in found.items()
        if kinds["weights"]
    }
    if not any(spreads.values()):
        raise NnjaxError("every gradient is zero, so there is nothing to draw.")
    return _drawn(spreads, loss_scale)


def _drawn(spreads: dict[str, dict[str, _Spread]], scale: float) -> "Figure":
    figure = new_figure(1.7 + 0.4 * len(spreads))
    axes = figure.subplots()
    edges, legend = np.arange(_LEAST, _MOST + 1), {}
    for row, kinds in enumerate(spreads.values()):
        for line, (kind, spread) in enumerate(kinds.items()):
            tops = row + 0.45 - 0.85 * spread.shares / spread.shares.max()
            used = np.flatnonzero(spread.shares)
            bins = slice(used[0], used[-1] + 1)
            legend[f"of its {kind}"] = axes.stairs(
                tops[bins],
                edges[bins.start : bins.stop + 1],
                baseline=row + 0.45,
                **_STYLES[kind],
            )
            axes.annotate(
                _lost(spread),
                (1.01, row + 0.42 * (line - (len(kinds) - 1) / 2)),
                xycoords=axes.get_yaxis_transform(),
                color=_COLORS[kind],
                fontsize="small",
                va="center",
            )
        if not kinds:
            axes.annotate(
                "all zero", (0, row), color=GREY, fontsize="small", ha="center", va="center"
            )
        axes.axhline(row + 0.45, color=GREY, linewidth=0.4)
    every = [spread.shares for kinds in spreads.values() for spread in kinds.values()]
    used = edges[:-1][np.max(every, 0) > 0.002]
    _draw_range(axes, min(used.min() - 1, _ZERO - 9), max(used.max() + 2, _INFINITE + 7))
    set_names(axes.yaxis, range(len(spreads)), spreads)
    axes.set_ylim(len(spreads) - 0.55, -0.6)
    axes.set_xlabel(
        "magnitude of a layer's gradients" + f", times a loss scale of {scale:,.8g}" * (scale != 1)
    )
    if len(legend) > 1:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _lost(spread: _Spread) -> str:
    shares = {"vanish": spread.vanishing, "overflow": spread.overflowing}
    return ", ".join(
        f"{'<1%' if share < 0.01 else f'{share:.0%}'} {fate}"
        for fate, share in shares.items()
        if share
    )


def _draw_range(axes: "Axes", left: int, right: int) -> None:
    for start, stop, label, alpha in [
        (left, _ZERO, "zero", 0.25),
        (_ZERO, _NORMAL, "fewer digits", 0.09),
        (_NORMAL, _INFINITE, "float16's normal range", 0),
        (_INFINITE, right, "infinite", 0.25),
    ]:
        axes.axvspan(start, stop, color=GREY, alpha=alpha, linewidth=0, zorder=0)
        axes.annotate(
            label,
            ((start + stop) / 2, 1),
            xytext=(0, 4),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha="center",
        )
    powers = [p for p in (-55, -45, -35, _ZERO, _NORMAL, 0, _INFINITE, 30) if left <= p <= right]
    axes.set_xticks(powers, [f"$2^{{{power}}}$" for power in powers])
    axes.set_xlim(left, right)
    axes.spines[["top", "right", "left"]].set_visible(False)
