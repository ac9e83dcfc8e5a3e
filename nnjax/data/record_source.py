"""A .dat file: float32 records with no header, each an example's inputs and then its labels."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnjax.data.array_files import stored_array
from nnjax.data.mapped import as_examples
from nnjax.data.source import Selection, Source
from nnjax.errors import NnjaxError, listing
from nnjax.nn.model import Task

Shapes = tuple[tuple[int, ...], ...]


class Record(NamedTuple):
    """The shapes in one record. Only a model can say them.

    Attributes:
        labels: By the position of their output, in the order of the file.
    """

    inputs: Shapes
    labels: Mapping[int, tuple[int, ...]]


class RecordSource(Source):
    def __init__(
        self, path: Path, selection: Selection, remembered: Task | None, record: Record
    ) -> None:
        if selection != Selection():
            raise NnjaxError(
                "a .dat has no names to select by: each record holds the inputs, then the labels. "
                "Leave out inputs, label, lengths, drop and window."
            )
        shapes = [*record.inputs, *record.labels.values()]
        sizes, size = list(map(math.prod, shapes)), path.stat().st_size
        if not size or size % (4 * sum(sizes)):
            parts = listing(":".join(map(str, shape)) or 1 for shape in shapes)
            raise NnjaxError(
                f"it has {size} bytes, which is not one or more whole records of "
                f"{4 * sum(sizes)} bytes (float32 inputs and labels of {parts}). "
                "Check that it was written for this model, and is complete."
            )
        records = stored_array(path, np.dtype("<f4"), (size // (4 * sum(sizes)), sum(sizes)))
        columns = np.split(records, np.cumsum(sizes), 1)
        arrays = [part.reshape(-1, *shape) for part, shape in zip(columns, shapes, strict=False)]
        self.path, self.task = path, Task(classes=(remembered or Task()).classes)
        self.inputs = as_examples(tuple(arrays[: len(record.inputs)]))
        self._by_output = dict(zip(record.labels, arrays[len(record.inputs) :], strict=True))

    def _labels(self, outputs: tuple[int, ...], loss: str | None) -> tuple[Any, tuple[str, ...]]:
        labels = tuple(self._by_output[output] for output in sorted(self._by_output))
        return labels if len(labels) > 1 else labels[0], self.task.classes
