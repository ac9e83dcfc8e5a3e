"""Arrays in files as inputs and labels."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from nnjax.data.array_files import archive_names, is_idx, read_array, read_from_archive
from nnjax.data.classes import class_indices
from nnjax.data.dataset import as_examples_mask
from nnjax.data.mapped import as_examples
from nnjax.data.rounding import blurs_in
from nnjax.data.source import Selection, Source
from nnjax.errors import NnjaxError, listing, located, require_file
from nnjax.nn.model import Task
from nnjax.ops.losses import UNLABELLED
from nnjax.ops.masks import covers, spread


class ArraySource(Source):
    """Named arrays of an .npz, or a .npy or IDX file with its labels and lengths in others."""

    def __init__(self, path: Path, selection: Selection, remembered: Task | None) -> None:
        if selection.drop or selection.window:
            raise NnjaxError(
                "drop and window apply to tables, but this file holds arrays. Remove them."
            )
        remembered = remembered or Task()
        self.path, self._selection, self._remembered = path, selection, remembered
        self._is_archive = path.suffix.lower() == ".npz"
        self._names = selection.inputs or remembered.inputs or ("x",) if self._is_archive else ()
        if self._is_archive and not selection.inputs and len(archive_names(path)) == 1:
            self._names = tuple(archive_names(path))
        arrays = tuple(map(self._read, self._names)) or (read_array(path),)
        self.inputs = as_examples(arrays)
        if any(x.ndim == 0 or len(x) == 0 for x in self.inputs):
            raise NnjaxError(
                f"there are no examples (shape {listing(x.shape for x in self.inputs)}). "
                "Give at least one."
            )
        lengths = self._lengths_name()
        if lengths:
            self.mask = as_examples_mask(as_examples(self._read(lengths)), self.inputs)
        self.blurs = blurs_in(arrays, mask=self.mask)
        self.task = Task(
            inputs=self._names, lengths=lengths and Path(lengths).name, classes=remembered.classes
        )

    def _read(self, name: str) -> np.ndarray:
        if self._is_archive:
            return read_from_archive(self.path, name)
        with located(name):
            require_file(Path(name), "Beside a .npy or IDX file, labels and lengths are files too.")
            return read_array(Path(name))

    def _lengths_name(self) -> str | None:
        if self._selection.lengths is not None or self._remembered.lengths is None:
            return self._selection.lengths or None
        name = self._counterpart(self._remembered.lengths)
        if name is None:
            raise NnjaxError(
                "the model was trained on padded sequences. Name their lengths with lengths or "
                '--lengths; give "" if these have no padding.'
            )
        return name

    def _label_names(self) -> tuple[str, ...]:
        if self._selection.label:
            return self._selection.label
        if is_idx(self.path) and "images" in self.path.name:
            name = self.path.name.replace("images", "labels").replace("idx3", "idx1")
            return (str(self.path.with_name(name)),)
        remembered = self._remembered.label if self._remembered.inputs else ()
        names = tuple(filter(None, map(self._counterpart, remembered or ["y"])))
        if len(names) < len(remembered or ["y"]):
            choices = (
                f"one of: {listing(archive_names(self.path))}" if self._is_archive else "their file"
            )
            raise NnjaxError(f"the labels are not named. Set label, or pass --label, to {choices}.")
        return names

    def _counterpart(self, name: str) -> str | None:
        """The array that goes with these inputs as `name` went with the remembered ones.

        For x_test after x_train, that is y_test and never y_train, which might fit by chance.
        """
        if not self._is_archive:
            return None
        available = archive_names(self.path)
        old, new = (self._remembered.inputs or self._names)[0], self._names[0]
        old_words, new_words = _words(old), _words(new)
        swaps = dict(zip(old_words, new_words, strict=False))
        swapped = [swaps.get(word, word) for word in _words(name)]
        renamed = "".join([*swapped, *new_words[len(old_words) :]])
        if old == new or (renamed != name and renamed in available):
            return renamed if renamed in available else None
        return name if name in available and old not in available else None

    def _labels(self, outputs: tuple[int, ...], loss: str | None) -> tuple[Any, tuple[str, ...]]:
        name, *others = names = self._label_names()
        if self._is_archive:
            self.task = dataclasses.replace(self.task, label=names)
        if others:
            return tuple(map(self._read, names)), ()
        labels, classes = self._read(name), self.task.classes
        is_text = labels.dtype.kind in "US"
        one_each = labels.shape[1:] != outputs[1:] or outputs[-1] == 1
        if not is_text and not (one_each and _are_other_numbers(classes)):
            return labels, classes
        real = np.ones(labels.shape, bool)
        if self.mask is not None and covers(self.mask, labels):
            real &= spread(np.asarray(self.mask), labels)
        if not is_text and "-1" not in classes:
            real &= labels != UNLABELLED

        def place(position: int) -> str:
            return f"{name}[{listing(np.argwhere(real)[position])}]"

        indices = np.full(labels.shape, UNLABELLED, np.int32)
        indices[real], classes = class_indices(_as_text(labels[real]), classes, outputs[-1], place)
        return indices, classes


def _are_other_numbers(classes: tuple[str, ...]) -> bool:
    """Beside classes such as "1" and "2", an integer label is one of those and not an index."""
    are_numbers = all(re.fullmatch(r"-?\d+", name) for name in classes)
    return are_numbers and classes != tuple(map(str, range(len(classes))))


def _as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", errors="backslashreplace")
    return np.strings.mod("%.15g", labels) if labels.dtype.kind == "f" else labels.astype(str)


def _words(name: str) -> list[str]:
    """A name's words and what stands between them: x_train gives x, _ and train."""
    return re.findall(r"[A-Z]?[a-z]+|\d+|.", name)
