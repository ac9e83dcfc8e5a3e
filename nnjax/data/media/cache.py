"""Decoding each of many files once, into one file in the user's cache folder.

An entry holds the values of all the files end to end, then how many each has, then a CRC-32. Its
name is a hash of how they were decoded and of each file's path, size and times. It gets that name
only when it is whole, and stays readable while it is open, so runs need no locks.
"""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import shutil
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nnjax.caches import cache_folder, delete_least_recent, make_private
from nnjax.data import mapped
from nnjax.errors import NnjaxError, listing

MAX_BYTES = 10 * 2**30

_VERSION = 1  # raise it when any decoder's results change
_ABANDONED_SECONDS = 600
_MIN_BYTES_FOR_THREADS = 2**15  # below this, a file's time goes to Python
_MIN_FILES_TO_ANNOUNCE = 1000


class Decoder(NamedTuple):
    """How to turn one file into values.

    Attributes:
        title: What the progress bar says.
        settings: Everything besides the file that the values depend on.
        decode: Gives a file's values in one or more pieces, or raises `NnjaxError`.
    """

    title: str
    settings: tuple[object, ...]
    dtype: type
    decode: Callable[[Path], Iterable[np.ndarray]]


class Decoded:
    """The values of many files, which stay on disk until rows of them are read.

    Attributes:
        lengths: How many values each file has.
        starts: The position of each file's first value.
    """

    def __init__(self, file: IO[bytes], dtype: type, count: int) -> None:
        self._file, self._dtype = os.dup(file.fileno()), np.dtype(dtype)
        weakref.finalize(self, os.close, self._file)
        index = os.pread(self._file, 8 * count, os.fstat(self._file).st_size - 8 * count - 4)
        self.lengths = np.frombuffer(index, np.int64)
        self.starts = self.lengths.cumsum() - self.lengths

    def read(self, start: int, count: int) -> np.ndarray:
        size = self._dtype.itemsize
        return np.frombuffer(os.pread(self._file, count * size, start * size), self._dtype)

    def rows(
        self, shape: tuple[int, ...], starts: np.ndarray, lengths: np.ndarray | None = None
    ) -> Any:
        """An array with a row of `shape` from each start, which is `Mapped` if it is large.

        With `lengths`, a row takes only that many values, and is padded with zeros.
        """
        size = self._dtype.itemsize
        row_bytes = size * int(np.prod(shape))

        def read(rows: slice | np.ndarray) -> np.ndarray:
            offsets = size * starts[rows]
            counts = np.full(len(offsets), row_bytes) if lengths is None else size * lengths[rows]
            # On the CPU, JAX adopts a buffer that is aligned to 64 bytes without copying it.
            buffer = np.empty(len(offsets) * row_bytes + 64, np.uint8)
            buffer = buffer[-buffer.ctypes.data % 64 :]
            view, places = buffer.data, itertools.count(0, row_bytes)
            for at, count, offset in zip(places, counts.tolist(), offsets.tolist(), strict=False):
                if os.preadv(self._file, [view[at : at + count]], offset) != count:
                    raise NnjaxError("the cache of decoded files was cut short. Run this again.")
                if count < row_bytes:
                    buffer[at + count : at + row_bytes] = 0
            return np.ndarray((len(offsets), *shape), self._dtype, view)

        lazy = mapped.Mapped(read, (len(starts), *shape), self._dtype, row_bytes)
        return lazy if len(starts) * row_bytes > mapped.LOADED_BYTES else lazy[:]


class CachedFiles:
    """Files as they are now, whose decoded values are taken from the cache if they are there."""

    def __init__(self, paths: Sequence[Path], names: Sequence[str]) -> None:
        """`names` are what messages call the files."""
        self._paths, self._names = paths, names
        self._state, self._bytes = hashlib.sha256(), 0
        for path, name in zip(paths, names, strict=True):
            try:
                own = path.stat()
            except OSError as error:
                raise NnjaxError(
                    f"{name} cannot be read ({error.strerror}). Restore it, or remove the link."
                ) from None
            # The time of the last change of status shows a copy that kept the old time.
            state = own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns
            self._state.update(repr((os.path.abspath(path), state)).encode())  # noqa: PTH100
            self._bytes += own.st_size

    def headers(self, decoder: Decoder, count: int) -> np.ndarray:
        """The `count` integers that `decoder` gives for each file, as a row for each integer."""
        found = self.decoded(decoder, 8 * count * len(self._paths))
        return found.read(0, count * len(self._paths)).reshape(-1, count).T

    def decoded(self, decoder: Decoder, size: int) -> Decoded:
        """Decode the files to about `size` bytes, unless that has been done."""
        key = self._state.copy()
        key.update(repr((_VERSION, decoder.title, decoder.settings, sys.byteorder)).encode())
        folder, name = _private_folder(), f"{key.hexdigest()}.decoded"
        if folder:
            with contextlib.suppress(OSError), (folder / name).open("rb") as file:
                if _is_intact(file):
                    os.utime(file.fileno())
                    return Decoded(file, decoder.dtype, len(self._paths))
        failure = None
        for store in _stores(folder, name, size):
            try:
                with store() as file:
                    self._write(decoder, file)
                    return Decoded(file, decoder.dtype, len(self._paths))
            except OSError as error:
                failure = error.strerror
        raise NnjaxError(
            f"there is nowhere to keep {size:,} bytes of decoded data ({failure}). Free some "
            "space, set NNJAX_CACHE to a folder on another disk, or choose a smaller shape."
        )

    def _write(self, decoder: Decoder, file: IO[bytes]) -> None:
        """Decode every file. Damage is reported at the end, so that one run finds all of it."""
        lengths, checksum, errors = np.zeros(len(self._paths), np.int64), 0, {}
        with (
            contextlib.closing(self._started(decoder)) as started,
            _progress(decoder.title, len(self._paths)) as advance,
        ):
            for i, pieces in enumerate(started):
                try:
                    for piece in pieces():
                        values: np.ndarray = np.ascontiguousarray(piece, decoder.dtype).ravel()
                        file.write(values.data)
                        checksum = zlib.crc32(values.data, checksum)
                        lengths[i] += len(values)
                except NnjaxError as error:
                    errors[self._names[i]] = str(error)
                advance()
        if errors:
            first, *others = errors
            more = f" Other files that cannot be read: {listing(others)}." if others else ""
            raise NnjaxError(f"{first}: {errors[first]}{more}")
        file.write(lengths.data)
        file.write(zlib.crc32(lengths.data, checksum).to_bytes(4))
        file.flush()

    def _started(self, decoder: Decoder) -> Generator[Callable[[], Any], None, None]:
        """A function that gives each file's pieces. Large files are decoded ahead, in threads."""
        if self._bytes < _MIN_BYTES_FOR_THREADS * len(self._paths):
            yield from (functools.partial(decoder.decode, path) for path in self._paths)
            return
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        try:
            for start in range(0, len(self._paths), 64):
                some = self._paths[start : start + 64]
                yield from [pool.submit(decoder.decode, path).result for path in some]
        finally:
            pool.shutdown(cancel_futures=True)


def _private_folder() -> Path | None:
    with contextlib.suppress(OSError):  # with a read-only home, every run decodes
        if folder := cache_folder("decoded"):
            make_private(folder)
            return folder
    return None


def _is_intact(file: IO[bytes]) -> bool:
    checksum, left = 0, os.fstat(file.fileno()).st_size - 4
    while left > 0 and (chunk := file.read(min(left, mapped.CHUNK_BYTES))):
        checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
    return file.tell() > 0 and file.read() == checksum.to_bytes(4)


def _stores(folder: Path | None, name: str, size: int) -> Iterator[Callable[[], Any]]:
    """The places to try, best first. What cannot be an entry lasts only for this run."""
    if folder and size <= MAX_BYTES:
        yield lambda: _entry(folder / name, size)
    elif folder:
        yield lambda: _unnamed(folder, size)
    yield lambda: _unnamed(Path(tempfile.gettempdir()), size)
    if size <= mapped.LOADED_BYTES and hasattr(os, "memfd_create"):
        yield lambda: os.fdopen(os.memfd_create("nnjax"), "w+b")


@contextlib.contextmanager
def _entry(path: Path, size: int) -> Iterator[IO[bytes]]:
    folder = path.parent
    for partial in folder.glob("*.partial"):
        with contextlib.suppress(FileNotFoundError):
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()
    delete_least_recent(folder.glob("*.decoded"), MAX_BYTES - size)
    _require_room(folder, size)
    descriptor, name = tempfile.mkstemp(".partial", dir=folder)
    try:
        with os.fdopen(descriptor, "w+b") as file:
            yield file
        with contextlib.suppress(FileNotFoundError):  # the user has emptied the cache
            Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def _unnamed(folder: Path, size: int) -> IO[bytes]:
    _require_room(folder, size)
    return tempfile.TemporaryFile(dir=folder)


def _require_room(folder: Path, size: int) -> None:
    if shutil.disk_usage(folder).free < 1.1 * size:  # the run has files of its own to write
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def _progress(title: str, count: int) -> Iterator[Callable[[], None]]:
    """Show a bar in a terminal, and in a log one line if the wait may be long."""
    from rich import console, progress

    stderr = console.Console(stderr=True)
    if not stderr.is_terminal:
        if count >= _MIN_FILES_TO_ANNOUNCE:
            with contextlib.suppress(OSError):
                print(f"{title}: {count:,} files", file=sys.stderr, flush=True)
        yield lambda: None
        return
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    with progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task(title, total=count))
