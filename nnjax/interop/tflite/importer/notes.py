"""What nnjax's own files keep in their metadata: the task, and how to standardise each input."""

import dataclasses
import json
import math
from typing import Any, NamedTuple, Self

import numpy as np

from nnjax import nn
from nnjax.interop.tflite.importer.network import Network, Step
from nnjax.interop.tflite.importer.values import Value
from nnjax.interop.tflite.metadata import KEY
from nnjax.interop.tflite.program import Program
from nnjax.interop.tflite.reading import damaged
from nnjax.nn.layer import State
from nnjax.nn.model import Task


class Notes(NamedTuple):
    task: Task
    standardizing: dict[int, State]

    @classmethod
    def of(cls, program: Program) -> Self:
        try:
            content = json.loads(program.metadata.get(KEY, b"{}"))
            listed = enumerate(content.get("standardize", ()))
            return cls(_task(content.get("task", {})), {i: _state(own) for i, own in listed if own})
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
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
    """Fields that a later version adds are left out."""
    known = {field.name: field.default for field in dataclasses.fields(Task)}
    own: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items() if k in known}
    for name, value in own.items():
        if isinstance(known[name], tuple) and not isinstance(value, tuple):
            raise TypeError(f"{name} is not a list")
    hash(task := Task(**own))  # compiled code is looked up by it
    return task


def _state(constants: dict[str, Any]) -> State:
    with np.errstate(over="ignore"):
        mean, scale = both = np.array([constants["mean"], constants["scale"]], np.float32)
    if both.ndim != 2 or not (mean.size and np.isfinite(both).all() and scale.all()):
        raise ValueError("a mean or a scale is unusable")
    return {"mean": mean, "scale": scale, "fitted": np.True_}
