"""Arrays in .npy, .npz and IDX files."""

import contextlib
import gzip
import math
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnjax.data import mapped
from nnjax.errors import NnjaxError, unknown
from nnjax.limits import require_plausible_unpacking

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    return (
        path.name.lower()
        .removesuffix(".gz")
        .endswith(("ubyte", ".idx", "idx1", "idx2", "idx3", "idx4"))
    )


def read_array(path: Path) -> np.ndarray:
    """The one array of a .npy or IDX file, which may be gzipped if IDX."""
    if is_idx(path) and path.suffix.lower() == ".gz":
        with _reading("IDX"), gzip.open(path) as packed:
            header = _idx_header(packed)
            require_plausible_unpacking(path, header.bytes)
            content = packed.read(header.bytes + 1)
            header.require_bytes(len(content))
            return np.frombuffer(content, header.dtype).reshape(header.shape)
    with _reading("IDX" if is_idx(path) else ".npy"), path.open("rb") as file:
        header = _idx_header(file) if is_idx(path) else _npy_header(file)
        header.require_bytes(path.stat().st_size - file.tell())
        return _valid(stored_array(path, *header, offset=file.tell()))


def stored_array(
    path: Path, dtype: np.dtype, shape: tuple[int, ...], order: Any = "C", offset: int = 0
) -> np.ndarray:
    """Mapped if it is large, and else read."""
    if math.prod(shape) * dtype.itemsize > mapped.LOADED_BYTES:
        return np.memmap(path, dtype, "r", offset, shape, order)
    return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape, order=order)


def archive_names(path: Path) -> list[str]:
    with _archive(path) as archive:
        return archive.files


def read_from_archive(path: Path, name: str) -> np.ndarray:
    with _archive(path) as archive:
        if name not in archive.files:
            raise unknown("array", name, archive.files)
        member = archive.zip.getinfo(name if name in archive.zip.namelist() else f"{name}.npy")
        require_plausible_unpacking(path, member.file_size)
        with archive.zip.open(member) as file:
            _npy_header(file).require_bytes(member.file_size - file.tell())
        return _valid(archive[name])


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[Any]:
    with _reading(".npz"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        yield archive


class _Header(NamedTuple):
    """It is compared with the file's size before anything is allocated."""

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


def _valid(array: np.ndarray) -> np.ndarray:
    """NumPy takes any 32 bits for a character, and Python then fails on them."""
    if array.dtype.kind == "U":
        characters = array.ravel("K").view(f"{array.dtype.byteorder}u4")
        if characters.max(initial=0) > sys.maxunicode:
            raise ValueError("its text is not Unicode")
    return array


def _npy_header(file: Any) -> _Header:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, by_columns, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    if not dtype.itemsize or min(shape, default=0) < 0:
        raise ValueError(f"its header says {dtype} of shape {shape}")
    return _Header(dtype, shape, "F" if by_columns else "C")


def _idx_header(file: Any) -> _Header:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError(f"it starts with {magic!r}")
    shape = np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3])
    return _Header(np.dtype(_IDX_TYPES[magic[2]]), tuple(shape.tolist()))


@contextlib.contextmanager
def _reading(kind: str) -> Iterator[None]:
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
