"""The optimisers that a board has, as calls of their kernels and as Optax transformations."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import optax

from nnjax.errors import NnjaxError, located, require_choice, require_number
from nnjax.interop.c.ir import Array, Buffer, Call, Struct

OptimizerLike = str | Mapping[str, Any] | None

# The settings of each type, with their defaults. The rates suit steps of one example.
_DEFAULTS: dict[str, dict[str, float]] = {
    "adam": {"learning_rate": 0.003, "b1": 0.9, "b2": 0.999, "eps": 1e-8},
    "sgd": {"learning_rate": 0.003, "momentum": 0.0},
}
_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True)
class BoardOptimizer:
    """`optax.adam` or `optax.sgd`, and its keywords."""

    type: str
    settings: Mapping[str, float]

    @classmethod
    def of(cls, given: OptimizerLike) -> Self:
        """Read a type's name, or a dict with the keys of a config's `[optimizer]`."""
        with located("optimizer"):
            if not isinstance(given, str | Mapping | None):
                raise NnjaxError(
                    'a board cannot run Python. Give "adam" or "sgd", or a dict such as '
                    '{"type": "sgd", "learning_rate": 0.01, "momentum": 0.9}.'
                )
            settings = {"type": given} if isinstance(given, str) else dict(given or {})
            kind = settings.pop("type", "adam")
            require_choice("optimiser for a board", kind, _DEFAULTS)
            for key, value in settings.items():
                require_choice(f"setting of {kind}", key, _DEFAULTS[kind])
                _require_usable(key, value)
        settings = {key: float(value) for key, value in settings.items()}
        # Momentum lengthens the steps, so it lowers the default rate by as much.
        rate = _DEFAULTS[kind]["learning_rate"] * (1 - settings.get("momentum", 0))
        return cls(kind, _DEFAULTS[kind] | {"learning_rate": float(f"{rate:g}")} | settings)

    @property
    def moments(self) -> int:
        """How many floats it keeps beside each value that trains."""
        return 2 if self.type == "adam" else int(self.settings["momentum"] > 0)

    @property
    def transformation(self) -> optax.GradientTransformation:
        return getattr(optax, self.type)(**self.settings)

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value:g}" for key, value in self.settings.items())
        return f"optax.{self.type}({settings})"

    def update(
        self,
        weights: Buffer,
        gradient: Array,
        distance: int,
        counters: Buffer,
        keeps_zeros: bool,
        commits: bool,
    ) -> Call:
        """A step on some weights, whose moments lie `distance` further on; or a trial of it."""
        own = self.settings
        b1, b2 = own.get("b1", own.get("momentum", 0)), own.get("b2", 0)
        fields = {
            "size": weights.size,
            "distance": distance if self.moments else 0,
            "keeps_zeros": int(keeps_zeros),
            "rate": own["learning_rate"],
            "b1": b1,
            "b2": b2,
            "one_minus_b1": 1 - b1,
            "one_minus_b2": 1 - b2,
            "eps": own.get("eps", 0),
        }
        arguments = Struct("weight_update", fields), gradient, weights, int(commits)
        steps = [counters] * (self.type == "adam")
        error = None if commits else "not_finite"
        return Call(f"{self.type}_update", [*arguments, *steps], error=error, layer="optimizer")


def _require_usable(key: str, value: Any) -> None:
    require_number(key, value)
    if key in ("learning_rate", "eps"):
        if not _FLOAT32.tiny <= value <= float(_FLOAT32.max):
            raise NnjaxError(f"{key} is {value:g}. Give a positive number that float32 holds.")
    elif np.float32(min(value, 1)) >= 1:
        raise NnjaxError(f"{key} is {value:g}. Give a number from 0 to below 1.")
