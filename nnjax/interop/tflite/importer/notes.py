"""What nnjax's own files keep in their metadata: the task, the raw inputs and what is pruned."""

import dataclasses
import json
import math
from typing import Any, NamedTuple, Self

import numpy as np

from nnjax import nn
from nnjax.errors import NewerVersionError, require_version
from nnjax.interop.tflite.importer.network import Network, Step
from nnjax.interop.tflite.importer.values import Value
from nnjax.interop.tflite.metadata import KEY
from nnjax.interop.tflite.program import Program
from nnjax.interop.tflite.reading import damaged
from nnjax.nn.layer import State
from nnjax.nn.model import Task
from nnjax.nn.quantized import VALUE_TYPES
from nnjax.nn.stored_task import FIELDS, task_from

_VERSION = 1  # which a file need not spend bytes on saying


class Notes(NamedTuple):
    task: Task
    standardizing: dict[int, State]
    value_types: list[str | None]
    pruned: frozenset[int]

    @classmethod
    def of(cls, program: Program) -> Self:
        try:
            content = json.loads(program.metadata.get(KEY, b"{}"))
            require_version(content.get("version", 1), _VERSION)
            listed = enumerate(content.get("standardize", ()))
            return cls(
                _task(content.get("task", {})),
                {i: _state(own) for i, own in listed if own},
                _value_types(content.get("value_types"), len(program.inputs)),
                frozenset(map(int, content.get("pruned", ()))),
            )
        except NewerVersionError:
            raise
        except (
            AttributeError,
            KeyError,
            OverflowError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise damaged(f"its metadata {KEY!r} cannot be read ({error})") from None

    def standardized(self, number: int, x: Value, network: Network) -> Value:
        """Codes pass as they are, and floats are standardised before they are quantised."""
        if number not in self.standardizing or (grid := x.grid) is None:
            return x
        state, size = self.standardizing[number], math.prod(x.given)
        features = len(state["mean"])
        if size % features:
            raise damaged(f"it standardises {features} features of an input with {size}")
        if x.given[-1] != features:
            x = network.with_examples(x, (size // features, features))
        layer = nn.Quantized(nn.Standardize(), dtype=grid.dtype, ranges="fixed", takes_codes=True)
        name = network.append(Step(layer, (x.source,), {}, state | {"result": grid.state()}))
        return dataclasses.replace(x, source=name, form="values")


def _task(fields: dict[str, Any]) -> Task:
    """A later release may add fields that are safe to leave out. Others raise the version."""
    return task_from({name: value for name, value in fields.items() if name in FIELDS})


def _value_types(listed: Any, inputs: int) -> list[str | None]:
    if listed is not None and (len(listed) != inputs or not set(listed) <= {None, *VALUE_TYPES}):
        raise ValueError("the value types do not fit the inputs")
    return list(listed or ())


def _state(constants: dict[str, Any]) -> State:
    with np.errstate(over="ignore"):
        mean, scale = both = np.array([constants["mean"], constants["scale"]], np.float32)
    if both.ndim != 2 or not (mean.size and np.isfinite(both).all() and scale.all()):
        raise ValueError("a mean or a scale is unusable")
    return {"mean": mean, "scale": scale, "fitted": np.True_}
