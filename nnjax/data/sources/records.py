"""NNTrainer's .dat files: float32 records with no header, each an example's inputs and labels."""

import math

import numpy as np

from nnjax.data.mapped import as_examples
from nnjax.data.sources.arrays import load_or_map
from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.source import LabelsAndClasses, Selection, Source
from nnjax.errors import NnjaxError, listing
from nnjax.nn.task import Task


class RecordSource(Source):
    """A .dat file, cut into examples by the model's shapes."""

    suffixes, needs_shapes = (".dat",), True

    def __init__(self, files: FileSet, selection: Selection, remembered: Task | None) -> None:
        super().__init__(files, selection, remembered)
        record = selection.shapes
        assert record is not None
        if selection != Selection():
            raise NnjaxError(
                "a .dat has no names to select by: each record holds the inputs, then the labels. "
                "Leave out inputs, label, lengths, weights, group, drop and window."
            )
        shapes = [*record.inputs, *record.labels.values()]
        sizes, size = list(map(math.prod, shapes)), self.path.stat().st_size
        if not size or size % (4 * sum(sizes)):
            parts = listing(":".join(map(str, shape)) or 1 for shape in shapes)
            raise NnjaxError(
                f"it has {size} bytes, which is not one or more whole records of "
                f"{4 * sum(sizes)} bytes (float32 inputs and labels of {parts}). "
                "Check that it was written for this model, and is complete."
            )
        records = load_or_map(self.path, np.dtype("<f4"), (size // (4 * sum(sizes)), sum(sizes)))
        columns = np.split(records, np.cumsum(sizes), 1)
        arrays = [part.reshape(-1, *shape) for part, shape in zip(columns, shapes, strict=False)]
        self.task = Task(classes=self._remembered.classes)
        self.inputs = as_examples(tuple(arrays[: len(record.inputs)]))
        self._by_output = dict(zip(record.labels, arrays[len(record.inputs) :], strict=True))

    def read_labels(self, outputs: tuple[int, ...], loss: str | None) -> LabelsAndClasses:
        labels = tuple(self._by_output[output] for output in sorted(self._by_output))
        return labels if len(labels) > 1 else labels[0], self.task.classes
