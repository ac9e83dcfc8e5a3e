"""The base class of sound and pictures, whose labels are in the names of their files."""

import abc
import collections
import contextlib
import math
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from nnjax.data.media.cache import CachedFiles
from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.source import LabelsAndClasses, Selection, Source, is_classification
from nnjax.data.tables.categories import class_indices
from nnjax.errors import NnjaxError, any_batch, listing, require_choice
from nnjax.nn.task import Task

T = TypeVar("T")


class MediaSource(Source):
    """Files that are decoded one by one. A kind defines `noun`, `options` and `_read`.

    Attributes:
        noun: What messages call the data.
        options: The fields of `Selection` that apply, besides the label, weights, group and shape.
    """

    reads_many = is_resized = True
    noun: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()

    file_of: np.ndarray

    def __init__(self, files: FileSet, selection: Selection, remembered: Task | None) -> None:
        super().__init__(files, selection, remembered)
        for key in ("inputs", "lengths", "drop", "window", "stride", "horizon"):
            if getattr(selection, key) and key not in self.options:
                raise NnjaxError(f"{key} does not apply to {self.noun}. Remove it.")
        known = self._remembered
        is_known = known.label and all(name in files.fields for name in known.label)
        label = selection.label or (known.label if is_known else ("label",))
        self.task = Task(label=label, classes=known.classes)
        for name in filter(None, (*selection.label, selection.group, selection.weights)):
            if name != "label":
                require_field(name, files)
        if not self.anomaly_quantile and (
            selection.label or selection.is_scored or selection.divide
        ):
            self._drop_unlabelled()
            self._texts(label[0])  # so that a lack of labels shows before anything is decoded
        self.file_of = np.arange(len(self.files.paths))
        self.inputs = (self._read(CachedFiles(self.files.paths, self.files.fields["file"])),)
        if selection.group:
            self.groups = np.array(self._texts(selection.group))[self.file_of]

    def read_labels(self, outputs: tuple[int, ...], loss: str | None) -> LabelsAndClasses:
        names, width = self.task.label, outputs[-1] if len(outputs) > 1 else 1
        if math.prod(outputs[1:-1]) > 1:
            raise NnjaxError(
                f"each example has one label, but the model's output has shape {any_batch(outputs)}"
                ". Put a pooling layer over the whole example, or flatten, before the last layer."
            )
        is_classes = is_classification(names, width, loss)
        shape = (len(self.file_of), *outputs[1:-1])
        if is_classes and not self._has_numbered_classes:
            files, texts = self.files.fields["file"], np.array(self._texts(names[0]))
            labels, classes = class_indices(
                texts, self.task.classes, width, lambda i: f"the {names[0]} of {files[i]}"
            )
            return labels[self.file_of].reshape(shape), classes
        numbers = np.stack([self._numbers(name) for name in names], -1)
        if is_classes and (numbers == numbers.round()).all() and np.abs(numbers).max() < 2**31:
            return numbers.astype(np.int32).reshape(shape), ()
        return numbers.reshape(*shape, -1), ()

    def label_texts(self) -> np.ndarray | None:
        texts = self.files.fields.get(self.task.label[0] if self.task.label else "label")
        return None if texts is None else np.array(texts)[self.file_of]

    def read_weights(self, outputs: tuple[int, ...]) -> np.ndarray | None:
        name = self._selection.weights or self._selection.training_weights
        return self._numbers(name) if name and name in self.files.fields else None

    @abc.abstractmethod
    def _read(self, files: CachedFiles) -> Any:
        """Return the inputs. If a file gives several examples, set `file_of` too."""

    def _model_shape(self) -> tuple[int, ...] | None:
        """The shape of one input of the model, if it has been built."""
        if self._selection.shapes is None:
            return None
        shape, *others = shapes = self._selection.shapes.inputs
        if others:
            raise self._unfit(shapes)
        if (asked := self._selection.shape) and asked != shape[: len(asked)]:
            raise NnjaxError(
                f"data.shape is {list(asked)}, but the model was built for {list(shape)}. "
                "Remove the key."
            )
        return shape

    def _unfit(self, shapes: Sequence[tuple[int, ...]]) -> NnjaxError:
        return NnjaxError(
            f"the model takes {listing(any_batch((1, *shape)) for shape in shapes)}, which is no "
            f"shape for {self.noun}. Give it the kind of data that it was built for."
        )

    def _count(self, kind: str, count: int) -> None:
        self.counts = {**self.counts, kind: count}

    def _drop_unlabelled(self) -> None:
        fields = [self.files.fields.get(name) for name in self.task.label]
        is_labelled = np.all([[text != "" for text in own] for own in fields if own], axis=0)
        if is_labelled.all() or not is_labelled.any():
            return
        self._count("unlabelled", int((~is_labelled).sum()))
        table = self.files.table
        advice = f"List it in {table.name}." if table else "Move it into a class's folder."
        warnings.warn(
            f"{self.path}: {self.counts['unlabelled']:,} of {len(is_labelled):,} files have no "
            f"label, and are neither trained on nor scored. The first is "
            f"{self.files.fields['file'][is_labelled.argmin()]}. {advice}",
            stacklevel=2,
        )
        self.files = self.files.only(np.flatnonzero(is_labelled).tolist())

    def _texts(self, name: str) -> Sequence[str]:
        """Each file's value of a field."""
        files, texts = self.files, self.files.fields.get(name, ())
        if name != "label" or (texts and not files.is_label_inferred):
            return texts
        if len({own.rpartition("/")[0] for own in files.fields["file"]}) == 1:
            folder = unicodedata.normalize("NFC", files.paths[0].absolute().parent.name)
            if folder in self.task.classes:
                return [folder] * len(files.paths)
            # One file for each class is a way to keep long recordings, and not single examples.
            window = self._selection.window or self._remembered.window
            are_files_classes = window or set(texts) <= {*self.task.classes}
            is_one_class = len(set(texts)) == 1  # which can be scored, but not trained on
            if self._is_new if is_one_class else not are_files_classes:
                texts = ()
        if not texts:
            suffix = files.paths[0].suffix
            if files.table:
                raise NnjaxError(
                    f"nothing says which column of {files.table} is the label. Set label to one "
                    f"of: {listing(files.table_fields)}."
                )
            raise NnjaxError(
                f"nothing says which label {files.fields['file'][0]} has. Name a folder that holds "
                "one folder for each class, or write a path template, such as "
                f'"{{label}}_*{suffix}" or "train/{{label}}/*{suffix}".'
            )
        return texts

    def _numbers(self, name: str) -> np.ndarray:
        """Each example's value of a field of numbers."""
        numbers = np.full(len(self.files.paths), np.nan, np.float32)
        for i, text in enumerate(self._texts(name)):
            with contextlib.suppress(ValueError), np.errstate(over="ignore"):
                numbers[i] = float(text.replace("_", " "))  # Python would read 1_2 as 12
            if not np.isfinite(numbers[i]):
                raise NnjaxError(
                    f"the {name} of {self.files.fields['file'][i]} is {text!r}, but a number is "
                    "needed. Rename it or, for named classes, train with cross_entropy."
                )
        return numbers[self.file_of]


def require_field(name: str, files: FileSet) -> None:
    noun = f"column of {files.table.name}" if files.table else "field of the path template"
    require_choice(noun, name, files.fields)


def commonest(values: Iterable[T]) -> T:
    """The value that occurs most often, and of those that tie the largest."""
    return max((count, value) for value, count in collections.Counter(values).items())[1]
