"""A data file as a model's inputs and labels.

Labels are read last, because what they mean depends on the model: class names or numbers, one for
each step or for each sequence.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import field
from pathlib import Path

import jax
import numpy as np

from nnjax.data.dataset import Dataset
from nnjax.data.rounding import Blur
from nnjax.errors import located
from nnjax.nn.holdout import Holdout
from nnjax.nn.model import Model, Task


@dataclasses.dataclass(frozen=True)
class Selection:
    """What a user says to take from a file. The rest comes from what a model remembers.

    Attributes:
        inputs: Columns of a table, or arrays of an .npz.
        label: Likewise; beside a .npy or IDX file, the path of another.
        lengths: An array, or a path, as for the label. Empty text means that there are none.
        drop: Columns to leave out.
        window: How many rows of a table make one sequence.
        categories: Columns to take as categories, whatever they hold.
        divide: If the file is to be trained on, says which examples are held out, if any. A
            table's categories and fill values come from the others.
        is_scored: Whether labels will be read, even though none are named here.
        is_resumed: Whether a run has already begun to train on the file, and may finish.
    """

    inputs: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    lengths: str | None = None
    drop: tuple[str, ...] = ()
    window: int | None = None
    categories: tuple[str, ...] = ()
    # These say what the file is for, and select nothing.
    divide: Callable[[Dataset, Task], Holdout | None] | None = field(default=None, compare=False)
    is_scored: bool = field(default=False, compare=False)
    is_resumed: bool = field(default=False, compare=False)


class Source(abc.ABC):
    """An opened file.

    Attributes:
        task: The names that were used, and what was fitted to a table.
        counts: How many values were `missing` or `unseen`, and how many rows were left out as
            `unlabelled`, where any were.
        blurs: The features whose differences were blurred when they became float32.
        holdout: How the examples were divided, if that had to be settled to read them.
    """

    path: Path
    inputs: tuple[np.ndarray, ...]
    mask: np.ndarray | None = None
    task: Task
    counts: Mapping[str, int] = {}
    blurs: tuple[Blur, ...] = ()
    holdout: Holdout | None = None

    def require_within_float16(self, model: Model) -> None:  # noqa: B027
        """Name a value that would overflow, if the file can. An activation might hide it later."""

    def labelled(self, model: Model, loss: str | None) -> tuple[Dataset, Task]:
        """The examples for `model`, and the task with its classes. `loss` is None for a user's."""
        with located(self.path):
            outputs = jax.eval_shape(model, *(x[:1] for x in self.inputs))
            labels, classes = self._labels(jax.tree.leaves(outputs)[0].shape, loss)
        data = (self.inputs, labels) if self.mask is None else (self.inputs, labels, self.mask)
        dataset = Dataset.of(data, str(self.path))
        dataset = dataclasses.replace(dataset, blurs=self.blurs + dataset.blurs)
        return dataset, dataclasses.replace(self.task, classes=classes)

    @abc.abstractmethod
    def _labels(
        self, outputs: tuple[int, ...], loss: str | None
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        """The labels, and the class names if they are text."""
