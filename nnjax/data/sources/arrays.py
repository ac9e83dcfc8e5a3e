"""Array files as data: .npz, .npy and IDX (the format of MNIST)."""

import abc
import contextlib
import dataclasses
import gzip
import math
import re
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nnjax.data import mapped
from nnjax.data.dataset import as_examples_mask
from nnjax.data.float_limits import find_lossy_features
from nnjax.data.mapped import as_examples
from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.source import LabelsAndClasses, Selection, Source
from nnjax.data.tables.categories import class_indices
from nnjax.errors import NnjaxError, listing, located, require_choice, require_file
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.task import Task
from nnjax.ops.losses import UNLABELLED
from nnjax.ops.masks import outside_padding

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class ArraySource(Source):
    """The base class of sources whose inputs, labels and lengths are separate arrays."""

    _names: tuple[str, ...] = ()  # of the input arrays, if they have names

    def __init__(self, files: FileSet, selection: Selection, remembered: Task | None) -> None:
        super().__init__(files, selection, remembered)
        if selection.drop or selection.window:
            raise NnjaxError(
                "drop and window apply to tables, but this file holds arrays. Remove them."
            )
        if selection.stride or selection.horizon:
            raise NnjaxError("stride and horizon need a window, which arrays lack. Remove them.")
        arrays = self._read_inputs()
        self.inputs = as_examples(arrays)
        if any(x.ndim == 0 or len(x) == 0 for x in self.inputs):
            raise NnjaxError(
                f"there are no examples (shape {listing(x.shape for x in self.inputs)}). "
                "Give at least one."
            )
        if lengths := self._lengths_name():
            self.mask = as_examples_mask(as_examples(self._read(lengths)), self.inputs)
        if selection.group:
            self.groups = self._read_groups(selection.group)
        self.lossy_features = find_lossy_features(arrays, mask=self.mask)
        lengths = lengths and Path(lengths).name
        self.task = Task(inputs=self._names, lengths=lengths, classes=self._remembered.classes)

    def read_labels(self, outputs: tuple[int, ...], loss: str | None) -> LabelsAndClasses:
        name, *others = names = self._selection.label or self._default_labels()
        if not self.labels_are_paths:
            self.task = dataclasses.replace(self.task, label=names)
        if others:
            return tuple(map(self._read, names)), ()
        labels, classes = self._read(name), self.task.classes
        is_text = labels.dtype.kind in "US"
        one_each = labels.shape[1:] != outputs[1:] or outputs[-1] == 1
        if not is_text and not (one_each and _are_numbers_but_not_indices(classes)):
            return labels, classes
        real = outside_padding(np.ones(labels.shape, bool), self.mask)
        if not is_text and "-1" not in classes:
            real &= labels != UNLABELLED

        def place(position: int) -> str:
            return f"{name}[{listing(np.argwhere(real)[position])}]"

        indices = np.full(labels.shape, UNLABELLED, np.int32)
        indices[real], classes = class_indices(_as_text(labels[real]), classes, outputs[-1], place)
        return indices, classes

    def label_texts(self) -> np.ndarray | None:
        try:
            name, *_ = self._selection.label or self._default_labels()
        except NnjaxError:
            return None
        labels = _as_text(self._read(name))
        if labels.size != len(self.inputs[0]):
            raise NnjaxError(f"{name} has shape {labels.shape}. Give one label for each example.")
        return labels.ravel()

    def read_weights(self, outputs: tuple[int, ...]) -> np.ndarray | None:
        name, usual = self._selection.weights, self._selection.training_weights
        name = name or (usual and self._counterpart(usual))
        return self._read(name) if name else None

    def _read_groups(self, name: str) -> np.ndarray:
        groups, count = np.asarray(self._read(name)), len(self.inputs[0])
        if groups.shape not in ((count,), (count, 1)):
            raise NnjaxError(
                f"the groups in {name} have shape {groups.shape}, but there are {count} examples. "
                "Give one for each."
            )
        return groups.ravel()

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

    def _counterpart(self, name: str) -> str | None:
        """The array that goes with these inputs as `name` went with the remembered ones, if any."""
        return None

    @abc.abstractmethod
    def _read_inputs(self) -> tuple[np.ndarray, ...]: ...

    @abc.abstractmethod
    def _read(self, name: str) -> np.ndarray:
        """Read the labels, lengths or weights that go by this name."""

    @abc.abstractmethod
    def _default_labels(self) -> tuple[str, ...]:
        """The names of the labels when the user gives none. It raises if there is no safe guess."""


class NpzSource(ArraySource):
    """An .npz file of named arrays. By default the inputs are `x` and the labels are `y`."""

    suffixes = (".npz",)

    def _read_inputs(self) -> tuple[np.ndarray, ...]:
        self._available = npz_names(self.path)
        only = tuple(self._available) if len(self._available) == 1 else ()
        self._names = self._selection.inputs or only or self._remembered.inputs or ("x",)
        return tuple(map(self._read, self._names))

    def _read(self, name: str) -> np.ndarray:
        require_choice("array", name, self._available)
        return read_npz_array(self.path, name)

    def _default_labels(self) -> tuple[str, ...]:
        wanted = (self._remembered.inputs and self._remembered.label) or ("y",)
        names = tuple(filter(None, map(self._counterpart, wanted)))
        if len(names) < len(wanted):
            raise _unnamed_labels(f"one of: {listing(self._available)}")
        return names

    def _counterpart(self, name: str) -> str | None:
        # For x_test after x_train, that is y_test and never y_train, which might fit by chance.
        old, new = (self._remembered.inputs or self._names)[0], self._names[0]
        old_words, new_words = _words(old), _words(new)
        swaps = dict(zip(old_words, new_words, strict=False))
        swapped = [swaps.get(word, word) for word in _words(name)]
        renamed = "".join([*swapped, *new_words[len(old_words) :]])
        if old == new or (renamed != name and renamed in self._available):
            return renamed if renamed in self._available else None
        return name if name in self._available and old not in self._available else None


class NpySource(ArraySource):
    """A .npy file of inputs, whose labels and lengths are in other files."""

    suffixes: ClassVar[tuple[str, ...]] = (".npy",)
    labels_are_paths = True

    def _read_inputs(self) -> tuple[np.ndarray, ...]:
        return (read_array(self.path),)

    def _read(self, name: str) -> np.ndarray:
        with located(name):
            require_file(Path(name), "Beside a .npy or IDX file, labels and lengths are files too.")
            return read_array(Path(name))

    def _default_labels(self) -> tuple[str, ...]:
        raise _unnamed_labels("their file")


class IdxSource(NpySource):
    """An IDX file, perhaps gzipped. The labels of `*images*` are in `*labels*` by default."""

    suffixes = (".idx", "-ubyte")

    @classmethod
    def reads(cls, path: Path) -> bool:
        return bool(re.search(r"(ubyte|\.idx|idx[1-4])(\.gz)?$", path.name.lower()))

    def _default_labels(self) -> tuple[str, ...]:
        if "images" not in self.path.name:
            return super()._default_labels()
        name = self.path.name.replace("images", "labels").replace("idx3", "idx1")
        return (str(self.path.with_name(name)),)


def npz_names(path: Path) -> list[str]:
    with _open_npz(path) as archive:
        return archive.files


def read_npz_array(path: Path, name: str) -> np.ndarray:
    with _open_npz(path) as archive:
        member = archive.zip.getinfo(name if name in archive.zip.namelist() else f"{name}.npy")
        require_plausible_unpacking(path, member.file_size)
        with archive.zip.open(member) as file:
            _npy_header(file).require_bytes(member.file_size - file.tell())
        return _require_unicode(archive[name])


def read_array(path: Path) -> np.ndarray:
    """Read the array in a .npy file, or in an IDX file, which may be gzipped."""
    is_idx = IdxSource.reads(path)
    if is_idx and path.suffix.lower() == ".gz":
        with _reading("IDX"), gzip.open(path) as packed:
            header = _idx_header(packed)
            require_plausible_unpacking(path, header.bytes)
            content = packed.read(header.bytes + 1)
            header.require_bytes(len(content))
            return np.frombuffer(content, header.dtype).reshape(header.shape)
    with _reading("IDX" if is_idx else ".npy"), path.open("rb") as file:
        header = _idx_header(file) if is_idx else _npy_header(file)
        header.require_bytes(path.stat().st_size - file.tell())
        return _require_unicode(load_or_map(path, *header, offset=file.tell()))


def load_or_map(
    path: Path, dtype: np.dtype, shape: tuple[int, ...], order: Any = "C", offset: int = 0
) -> np.ndarray:
    """Load the raw array at `offset` in a file, or memory-map it if it is large."""
    if math.prod(shape) * dtype.itemsize > mapped.LOADED_BYTES:
        return np.memmap(path, dtype, "r", offset, shape, order)
    return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape, order=order)


def _unnamed_labels(choices: str) -> NnjaxError:
    return NnjaxError(f"the labels are not named. Set label, or pass --label, to {choices}.")


def _are_numbers_but_not_indices(classes: tuple[str, ...]) -> bool:
    """Whether classes are named like "1" and "2", so that an integer label is a name."""
    are_numbers = all(re.fullmatch(r"-?\d+", name) for name in classes)
    return are_numbers and classes != tuple(map(str, range(len(classes))))


def _as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", errors="backslashreplace")
    return np.strings.mod("%.15g", labels) if labels.dtype.kind == "f" else labels.astype(str)


def _words(name: str) -> list[str]:
    """Split a name into words and separators: x_train gives x, _ and train."""
    return re.findall(r"[A-Z]?[a-z]+|\d+|.", name)


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[Any]:
    with _reading(".npz"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        yield archive


class _ArrayHeader(NamedTuple):
    """What a file says of its array, to compare with its size before anything is allocated."""

    dtype: np.dtype
    shape: tuple[int, ...]
    order: str = "C"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def require_bytes(self, found: int) -> None:
        if 0 in self.shape[1:]:  # its other sizes would then be bounded by nothing
            raise ValueError(f"with shape {self.shape}, each example is empty")
        if found != self.bytes:
            raise ValueError(f"shape {self.shape} needs {self.bytes} bytes, and it has {found}")


def _require_unicode(array: np.ndarray) -> np.ndarray:
    """Return `array` if any text in it is valid. NumPy takes any 32 bits for a character."""
    if array.dtype.kind == "U":
        characters = array.ravel("K").view(f"{array.dtype.byteorder}u4")
        if characters.max(initial=0) > sys.maxunicode:
            raise ValueError("its text is not Unicode")
    return array


def _npy_header(file: Any) -> _ArrayHeader:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    if not dtype.itemsize or min(shape, default=0) < 0:
        raise ValueError(f"its header says {dtype} of shape {shape}")
    return _ArrayHeader(dtype, shape, "F" if is_fortran_order else "C")


def _idx_header(file: Any) -> _ArrayHeader:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError(f"it starts with {magic!r}")
    shape = np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3])
    return _ArrayHeader(np.dtype(_IDX_TYPES[magic[2]]), tuple(shape.tolist()))


@contextlib.contextmanager
def _reading(kind: str) -> Iterator[None]:
    """Turn the many exceptions that a damaged file can cause into one `NnjaxError`."""
    damage = (EOFError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError)
    try:
        yield
    except NnjaxError:
        raise
    except (*damage, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise NnjaxError(
            f"cannot read it as {kind} ({error}). "
            "Save it again, as plain arrays of numbers or text."
        ) from None
