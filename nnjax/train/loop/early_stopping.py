"""Early stopping, and choosing the best epoch, by one metric of the history."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from nnjax.errors import (
    NnjaxError,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    unknown,
)
from nnjax.train.options import FitOptions

Row = Mapping[str, float]


class Wait(NamedTuple):
    """The cost at the last improvement, and the epochs since then."""

    cost: float = math.inf
    epochs: int = 0


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Decides which epoch is best and when to stop.

    It reads only the history, so a resumed run reaches the same decisions.

    Attributes:
        is_bounded: Whether the metric is at best 1, as every built-in one that rises is.
    """

    options: FitOptions
    is_bounded: bool = False

    def __post_init__(self) -> None:
        options = self.options
        require_integer("monitor_from", options.monitor_from, least=0)
        require_number("min_delta", options.min_delta)
        require_flag("keep_best", options.keep_best)
        if options.patience is not None:
            require_integer("patience", options.patience)
        elif options.min_delta:
            raise NnjaxError("min_delta is for stopping early. Set patience too, or remove it.")
        if options.monitor_mode is not None:
            require_choice("monitor_mode", options.monitor_mode, ["min", "max"])

    @property
    def is_used(self) -> bool:
        return self.options.keep_best or self.options.patience is not None

    def among(self, modes: Mapping[str, str | None], *, validates: bool) -> Self:
        """Check that the run reports the monitored metric, and find which way it improves.

        Args:
            modes: For each metric, whether its `min` or `max` is best; None for a user's own.
        """
        name, asked = self.options.monitor, self.options.monitor_mode
        if not validates and name == "val_loss" and not self.is_used:
            name = "loss"  # the default for a plateau schedule
        if not validates and str(name).startswith("val_"):
            raise NnjaxError(
                f"the run is to monitor {name}, but nothing is validated. "
                f'Give validation data, or set monitor to "{name.removeprefix("val_")}".'
            )
        known = {**modes, **{f"val_{own}": mode for own, mode in modes.items() if validates}}
        if not isinstance(name, str) or name not in known:
            raise NnjaxError(f"{unknown('monitor', name, known)} List any other in metrics.")
        if not (mode := known[name] or asked):
            raise NnjaxError(
                f"{name} is your own metric, so which way it improves is unknown. Set monitor_mode "
                'to "max" if higher is better, or else to "min".'
            )
        if asked not in (None, mode):
            raise NnjaxError(f"{name} is best at its {mode}. Leave monitor_mode out.")
        options = self.options.but(monitor=name, monitor_mode=mode)
        return dataclasses.replace(self, options=options, is_bounded=known[name] == "max")

    def require_no_monitor(self) -> None:
        """Raise if a metric is chosen, in a run where nothing goes by it."""
        options = self.options
        if options.monitor != "val_loss" or options.monitor_mode or options.monitor_from:
            raise NnjaxError(
                "monitor, monitor_mode and monitor_from need patience or keep_best, or an "
                "optimizer with reduce_on_plateau. Set one."
            )

    def as_loss(self, row: Row) -> float | None:
        """The metric as `reduce_on_plateau` needs it, or None for an ignored epoch.

        Lower must be better. It must also be positive, or Optax's relative tolerance would take
        no change for an improvement.
        """
        if (cost := self._cost(row)) == math.inf:
            return None
        if self.options.monitor_mode != "max":
            return cost
        return 1 + cost if self.is_bounded or cost > 0 else 1 / (1 - cost)

    def is_best(self, row: Row, best: Row | None) -> bool:
        """Whether this epoch is to be kept. Of equal epochs, the first stays the best."""
        return self.options.keep_best and self._cost(row) < self._cost(best)

    def waited(self, wait: Wait, row: Row) -> Wait:
        """Count one more epoch without an improvement, or start again after one."""
        if self._cost(row) < wait.cost - self.options.min_delta:
            return Wait(self._cost(row))
        return wait if wait.cost == math.inf else Wait(wait.cost, wait.epochs + 1)

    def gives_up(self, wait: Wait) -> bool:
        return self.options.patience is not None and wait.epochs >= self.options.patience

    def _cost(self, row: Row | None) -> float:
        """The metric, signed so that lower is better; infinite for an ignored epoch."""
        metric = self.options.monitor
        if not row or row["step"] < self.options.monitor_from or metric not in row:
            return math.inf
        return -row[metric] if self.options.monitor_mode == "max" else row[metric]
