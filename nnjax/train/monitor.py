"""Judging epochs by one of their figures: which is the best, and when to give up."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nnjax.errors import NnjaxError, require_choice, require_flag, require_integer, require_number

Row = Mapping[str, float]


class Wait(NamedTuple):
    """The cost at the last improvement, and the epochs since then."""

    cost: float = math.inf
    epochs: int = 0


@dataclasses.dataclass(frozen=True)
class Monitor:
    """Its verdicts follow from the history alone, so a resumed run reaches the same ones."""

    figure: str
    from_step: int
    patience: int | None
    min_delta: float
    keeps_best: bool

    def __post_init__(self) -> None:
        require_integer("monitor_from", self.from_step, least=0)
        require_number("min_delta", self.min_delta)
        require_flag("keep_best", self.keeps_best)
        if self.patience is not None:
            require_integer("patience", self.patience)
        elif self.min_delta:
            raise NnjaxError("min_delta is for stopping early. Set patience too, or remove it.")
        if not self.is_used and (self.figure != "val_loss" or self.from_step):
            raise NnjaxError("monitor and monitor_from need patience or keep_best. Set one.")

    @property
    def is_used(self) -> bool:
        return self.keeps_best or self.patience is not None

    def require_among(self, figures: Collection[str], *, validates: bool) -> None:
        known = [name for name in figures if name.endswith(("loss", "accuracy"))]
        if not validates and str(self.figure).startswith("val_"):
            raise NnjaxError(
                f"patience and keep_best go by {self.figure}, but nothing is validated. "
                'Give validation data, or set monitor to "loss".'
            )
        require_choice("monitor", self.figure, known + [f"val_{n}" for n in known if validates])

    def is_best(self, row: Row, best: Row | None) -> bool:
        """Of equal epochs, the first stays the best."""
        return self.keeps_best and self._cost(row) < (self._cost(best) if best else math.inf)

    def waited(self, wait: Wait, row: Row) -> Wait:
        if self._cost(row) < wait.cost - self.min_delta:
            return Wait(self._cost(row))
        return wait if wait.cost == math.inf else Wait(wait.cost, wait.epochs + 1)

    def gives_up(self, wait: Wait) -> bool:
        return self.patience is not None and wait.epochs >= self.patience

    def _cost(self, row: Row) -> float:
        """Lower is better, and an epoch that does not count is the worst."""
        if row["step"] < self.from_step or self.figure not in row:
            return math.inf
        return -row[self.figure] if self.figure.endswith("accuracy") else row[self.figure]
