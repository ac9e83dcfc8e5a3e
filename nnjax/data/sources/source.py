"""`Source`, the base class of each kind of data file, and the `Selection` that says what to read.

Labels are read last, because what they mean depends on the model: class names or numbers, one for
each step or one for each sequence.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from nnjax.data.anomalies import reconstruction_labels
from nnjax.data.dataset import Dataset, Spans
from nnjax.data.float_limits import LossyFeature
from nnjax.data.sources.file_set import FileSet
from nnjax.data.tables.categories import is_among
from nnjax.data.tables.table import EmptyRow
from nnjax.errors import NnjaxError, listing, located
from nnjax.nn.model import Model
from nnjax.nn.task import Holdout, Task

Shape = tuple[int, ...]
LabelsAndClasses = tuple[Any, tuple[str, ...]]


class RecordShapes(NamedTuple):
    """The shapes of one example, for a file that does not store them.

    Attributes:
        labels: The shape of each output's labels by the output's position, in the file's order.
    """

    inputs: tuple[tuple[int, ...], ...]
    labels: Mapping[int, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Selection:
    """What to read from a data file. The model's `Task` supplies whatever is not named here.

    Attributes:
        inputs: The names of a table's columns, or of the arrays of an .npz.
        label: The names of the label's columns or arrays; or paths, if `labels_are_paths`.
        lengths: The name or path of the array of sequence lengths. "" means that there are none.
        drop: Columns to leave out.
        window: How many rows of a table make one sequence.
        categories: Columns to treat as categorical, whatever they hold.
        weights: The name or path of the sample weights.
        group: The column, field or array whose value keeps examples on one side of a split.
        stride: How many rows or samples lie between the starts of two windows.
        horizon: How many rows ahead a forecast looks.
        shape: The shape of one input, for a source that `is_resized`.
        sample_rate: The rate to resample sound to, in hertz.
        whole_recordings: Whether each recording in a table is one example.
        header: Whether a row of a table names its columns. None leaves that to be detected.
        sheet: The sheet of a workbook.
        anomaly_quantile: As in `Task`. With one, the labels are the inputs.
        normal: For an autoencoder, the labels of the only examples that have any weight.
        training_weights: For validation data that names none, the name of the training data's
            weights. They are read if this file has their counterpart.
        divide: For a file to train on, chooses the examples to hold out, if any. A table's
            categories and fill values are fitted to the others.
        is_scored: Whether labels will be read, even though none are named here.
        is_resumed: Whether a run began to train on the file under earlier rules, and may finish.
        shapes: The model's shapes, for a source that `needs_shapes` or `is_resized`.
        output_shape: The shape of the model's first output for a batch of one input of some shape,
            or None if it takes no such input.
    """

    inputs: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    lengths: str | None = None
    drop: tuple[str, ...] = ()
    window: int | None = None
    categories: tuple[str, ...] = ()
    weights: str | None = None
    group: str | None = None
    stride: int | None = None
    horizon: int | None = None
    shape: tuple[int, ...] | None = None
    sample_rate: int | None = None
    whole_recordings: bool = False
    header: bool | None = None
    sheet: str | None = None
    anomaly_quantile: float | None = None
    normal: tuple[str, ...] = ()
    # The caller sets these, and no file has to honour them.
    training_weights: str | None = field(default=None, compare=False)
    divide: Callable[[Dataset, Task], Holdout | None] | None = field(default=None, compare=False)
    is_scored: bool = field(default=False, compare=False)
    is_resumed: bool = field(default=False, compare=False)
    shapes: RecordShapes | None = field(default=None, compare=False)
    output_shape: Callable[[Shape], Shape | None] = field(default=lambda _: None, compare=False)


def is_classification(names: Sequence[str], width: int, loss: str | None) -> bool:
    """Whether the labels with these names are classes, for a model with `width` outputs."""
    return len(names) == 1 and loss not in ("mse", "mae") and (loss is not None or width > 1)


class Source(abc.ABC):
    """One or more data files, opened as a model's inputs and labels.

    A kind of data is one subclass, listed in `SOURCES`. Its constructor sets `inputs` and `task`,
    and it defines `read_labels`. Other code learns about the kind from the class attributes.

    Attributes:
        suffixes: The endings of the names of such files, in lower case.
        unread_suffixes: Those of the same kind of data, in formats that it does not read.
        has_columns: Whether the file is a table, whose inputs and labels are named columns.
        labels_are_paths: Whether labels and lengths are in other files, and named by path.
        needs_shapes: Whether the file can be read only with `Selection.shapes`.
        reads_many: Whether several files make one data set.
        is_resized: Whether the inputs are brought to `Selection.shape`.
        path: What messages call the files.
        groups: Each example's value of `Selection.group`.
        spans: Where each example lies, if they are windows of recordings.
        file_of: Each example's index in `files.paths`, if predictions should name their files.
        task: The names that were used, and what was fitted to a table.
        counts: How many values were `missing` or `unseen`, and how many rows were left out as
            `unlabelled`. Counts of zero are omitted.
        baselines: For a forecast, the scores of repeating the last value. `read_labels` sets them.
        lossy_features: The features that lost precision when they were rounded to float32.
        holdout: The validation split, if it had to be chosen in order to read the file.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    unread_suffixes: ClassVar[tuple[str, ...]] = ()
    has_columns: ClassVar[bool] = False
    labels_are_paths: ClassVar[bool] = False
    needs_shapes: ClassVar[bool] = False
    reads_many: ClassVar[bool] = False
    is_resized: ClassVar[bool] = False

    inputs: tuple[np.ndarray, ...]
    mask: np.ndarray | None = None
    task: Task
    counts: Mapping[str, int] = {}
    baselines: Mapping[str, float] = {}
    lossy_features: tuple[LossyFeature, ...] = ()
    holdout: Holdout | None = None
    groups: np.ndarray | None = None
    spans: Spans | None = None
    file_of: np.ndarray | None = None

    def __init__(self, files: FileSet, selection: Selection, remembered: Task | None) -> None:
        """`remembered` is the task of the trained model that will take the data, if any."""
        self.files, self.path = files, files.name
        self._selection, self._remembered = selection, remembered or Task()
        # A new head, which is about to train, has yet to get its classes.
        is_untrained = not (self._remembered.loss or self._remembered.label)
        self._is_new = remembered is None or bool(selection.divide and is_untrained)
        # A model that was trained without class names knows its classes by their numbers.
        self._has_numbered_classes = not (self._is_new or self._remembered.classes)

    @property
    def anomaly_quantile(self) -> float | None:
        """As in `Task`, so None unless the model is an autoencoder."""
        return self._selection.anomaly_quantile or self._remembered.anomaly_quantile

    @classmethod
    def reads(cls, path: Path) -> bool:
        """Whether a file is of this kind, judged by its name alone."""
        return path.suffix.lower() in cls.suffixes

    def labelled(self, model: Model, loss: str | None) -> tuple[Dataset, Task]:
        """Read the labels for `model`, and return the examples and the task with its classes."""
        with located(self.path):
            shape = self.output_shape(model)
            if self.anomaly_quantile:
                labels, classes = self._reconstruction(model, shape, loss), tuple[str, ...]()
            else:
                labels, classes = self.read_labels(shape, loss)
            weights = self.weights(shape)
        dataset = Dataset.of((self.inputs, labels, self.mask, weights), str(self.path))
        lossy = self.lossy_features + dataset.lossy_features
        dataset = self._located(dataclasses.replace(dataset, lossy_features=lossy))
        return dataset, dataclasses.replace(self.task, classes=classes)

    def weights(self, outputs: Shape) -> np.ndarray | None:
        """The sample weights, which are 0 for the examples that an autoencoder must not learn."""
        weights = self.read_weights(outputs)
        if not (normal := self._selection.normal):
            return weights
        texts = self.label_texts()
        if texts is None and self._selection.is_scored and not self._selection.label:
            return weights  # a validation file of only normal examples needs no labels
        if texts is None or not (is_normal := is_among(texts, normal)).any():
            found = listing(map(repr, sorted(set(() if texts is None else texts.tolist()))))
            raise NnjaxError(
                f"normal names {listing(map(repr, normal))}, but the labels are: {found}. "
                "Name some of those, and set label if it is not set."
            )
        return is_normal.astype(np.float32) if weights is None else (is_normal * weights.T).T

    def label_texts(self) -> np.ndarray | None:
        """For an autoencoder, each example's label as text, if the data has any."""
        return None

    def _located(self, dataset: Dataset) -> Dataset:
        """Add where each example comes from, which a split must know."""
        places: dict[str, Any] = {
            "groups": self.groups,
            "spans": self.spans,
            "file_of": self.file_of,
        }
        return dataclasses.replace(dataset, paths=self.files.paths, **places)

    def _reconstruction(self, model: Model, outputs: Shape, loss: str | None) -> Any:
        """Note in `task` that the model is an autoencoder, and return its inputs as labels."""
        if loss == "cross_entropy":
            raise NnjaxError(f"an autoencoder gives no classes. Use the loss mse, and not {loss}.")
        normal = self._selection.normal or self._remembered.normal
        self.task = dataclasses.replace(
            self.task,
            label=self._selection.label or self._remembered.label if normal else (),
            anomaly_quantile=self.anomaly_quantile,
            normal=normal,
        )
        return reconstruction_labels(model, self.inputs, self.mask, outputs)

    def output_shape(self, model: Model) -> tuple[int, ...]:
        """The shape of the model's first output, for a batch of one example."""
        # Given the model itself, JAX would format its whole summary to name the function.
        outputs = jax.eval_shape(model.__call__, *(x[:1] for x in self.inputs))
        return jax.tree.leaves(outputs)[0].shape

    @abc.abstractmethod
    def read_labels(self, outputs: tuple[int, ...], loss: str | None) -> LabelsAndClasses:
        """Return the labels, and the class names if the labels are text.

        Args:
            outputs: The shape of the model's first output.
            loss: The name of a built-in loss, or None for a user's own.
        """

    def read_weights(self, outputs: tuple[int, ...]) -> np.ndarray | None:
        """Return the sample weights, if any are selected. `outputs` is as in `read_labels`."""
        return None

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Make errors about `inputs` name the file, and the place in it if it has a better one."""
        with located(self.path):
            yield

    def require_within_float16(self, model: Model) -> None:  # noqa: B027
        """Make the float16 check of `fit` early, if the file can name a value better than it."""

    def placed(self, outputs: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Arrange a model's outputs for `inputs` as predictions, and say what each is for.

        Returns:
            The predictions, and columns such as each one's `file` and its `start` and `stop` there.
        """
        if self.file_of is None:
            return outputs, {}
        spans = {"start": self.spans.start, "stop": self.spans.stop} if self.spans else {}
        return outputs, {"file": np.array(self.files.fields["file"])[self.file_of], **spans}

    def empty_rows(self, count: int) -> list[EmptyRow]:
        """The empty rows to put between `count` predictions, so that they line up with the file."""
        return []
