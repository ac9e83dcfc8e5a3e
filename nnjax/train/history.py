"""A run's history as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnjax.tables import Table

History = Sequence[Mapping[str, float]]

_MOST_ROWS = 12


def history_table(history: History, best_epoch: int | None, notes: Sequence[str]) -> Table:
    """Of a long history: the first, best and last epochs, and evenly spaced ones between."""
    epochs = len(history)
    rounds = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    stride = next(stride for stride in rounds if epochs <= stride * _MOST_ROWS)
    rows = [
        {name: as_figure(name, value) for name, value in row.items()}
        for epoch, row in enumerate(history, 1)
        if epoch % stride == 0 or epoch in (1, best_epoch, epochs)
    ]
    own = [
        "no epoch was run" * (not history),
        f"{len(rows)} of the {epochs:,} epochs in history" * (len(rows) < epochs),
        f"the model is that of epoch {best_epoch}, the best" * bool(best_epoch),
    ]
    return Table(rows, words=0, notes=[*filter(None, own), *notes])


def as_figure(name: str, value: Any) -> str:
    if name.endswith("accuracy"):
        return f"{value:.2%}"
    if isinstance(value, int):
        return f"{value:,}"
    if name == "loss_scale":
        return f"{value:,.8g}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 else f"{value:.2e}"
