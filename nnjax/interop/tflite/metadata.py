"""What nnjax keeps in a file besides its operators: JSON, in the metadata entry `nnjax`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjax.nn.model import Task
from nnjax.nn.stored_task import task_fields

KEY = "nnjax"


def to_metadata(
    task: Task,
    standardizing: Sequence[Mapping[str, np.ndarray] | None],
    value_types: Sequence[str | None],
    pruned: Sequence[int],
) -> dict[str, bytes]:
    """The metadata entries of a file. There are none if there is nothing to say.

    Args:
        task: What the model remembers of its training.
        standardizing: For each input, the `mean` and `scale` that the caller must apply.
        value_types: For each input, the integer type of the data that the caller quantises.
        pruned: The indices of the dense tensors that hold pruned weights.
    """
    content: dict[str, Any] = {}
    if own := {field: value for field, value in task_fields(task).items() if value}:
        content["task"] = own
    if any(standardizing):
        content["standardize"] = [
            {name: _shortest(values) for name, values in constants.items()} if constants else None
            for constants in standardizing
        ]
    if any(value_types):
        content["value_types"] = list(value_types)
    if pruned:
        content["pruned"] = list(pruned)
    return {KEY: json.dumps(content, separators=(",", ":")).encode()} if content else {}


def _shortest(values: np.ndarray) -> list[float]:
    """With no more digits than it takes to tell each float32."""
    return [float(str(value)) for value in values.astype(np.float32).ravel()]
