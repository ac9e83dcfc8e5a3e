"""Decoding each of many files once, into one file in the user's cache folder.

An entry holds one set of files. Its name is a hash of how they were decoded, and then one of each
file's path, size and times. A new entry copies what recent ones have of its files. It gets its name
only when it is whole, and stays readable while it is open, so runs need no locks.
"""

import contextlib
import errno
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nnjax.caches import cache_folder, delete_least_recent, make_private, most_recent_first
from nnjax.data import mapped
from nnjax.data.media.decoded import RECORD, Decoded, write_records, write_values
from nnjax.errors import NnjaxError, listing

MAX_BYTES = 10 * 2**30

_VERSION = 2  # raise it when any decoder's results change
_ABANDONED_SECONDS = 600
_MAX_REUSED_ENTRIES = 8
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


class CachedFiles:
    """Files as they are now, whose decoded values are taken from the cache if they are there."""

    def __init__(self, paths: Sequence[Path], names: Sequence[str]) -> None:
        """`names` are what messages call the files."""
        self._paths, self._names = paths, names
        self._keys, self._bytes = np.empty(len(paths), RECORD["key"]), 0
        for i, (path, name) in enumerate(zip(paths, names, strict=True)):
            try:
                own = path.stat()
            except OSError as error:
                raise NnjaxError(
                    f"{name} cannot be read ({error.strerror}). Restore it, or remove the link."
                ) from None
            # The time of the last change of status shows a copy that kept the old time.
            state = own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns
            self._keys[i] = _hash(repr((os.path.abspath(path), state)).encode())  # noqa: PTH100
            self._bytes += own.st_size

    def headers(self, decoder: Decoder, count: int) -> np.ndarray:
        """The `count` integers that `decoder` gives for each file, as a row for each integer."""
        found = self.decoded(decoder, 8 * count * len(self._paths))
        return found.read(0, count * len(self._paths)).reshape(-1, count).T

    def decoded(self, decoder: Decoder, size: int) -> Decoded:
        """Decode the files to about `size` bytes, unless that has been done."""
        method = _hash(repr((_VERSION, decoder.title, decoder.settings, sys.byteorder)).encode())
        folder, name = _private_folder(), f"{method.hex()}-{_hash(self._keys.data).hex()}.decoded"
        if folder:
            with contextlib.suppress(OSError), (folder / name).open("rb") as file:
                found, count = Decoded(file, decoder.dtype), len(self._keys)
                if len(found.keys) == count and all(map(found.is_intact, range(count))):
                    os.utime(file.fileno())
                    return found
        recent = most_recent_first(folder.glob(f"{method.hex()}-*.decoded")) if folder else []
        earlier = _EarlierValues([path for path, _ in recent], decoder.dtype, self._keys)
        failure = None
        for store in _stores(folder, name, size):
            try:
                with store() as file:
                    self._write(decoder, earlier, file)
                    return Decoded(file, decoder.dtype)
            except OSError as error:
                failure = error.strerror
        raise NnjaxError(
            f"there is nowhere to keep {size:,} bytes of decoded data ({failure}). Free some "
            "space, set NNJAX_CACHE to a folder on another disk, or choose a smaller shape."
        )

    def _write(self, decoder: Decoder, earlier: "_EarlierValues", file: IO[bytes]) -> None:
        """Decode every file. Damage is reported at the end, so that one run finds all of it."""

        def pieces_of(i: int) -> Iterable[np.ndarray]:
            return earlier.pieces(i) or decoder.decode(self._paths[i])

        records, errors = np.zeros(len(self._paths), RECORD), {}
        with (
            contextlib.closing(self._started(pieces_of)) as started,
            _progress(decoder.title, len(self._paths)) as advance,
        ):
            for i, pieces in enumerate(started):
                try:
                    records[i] = self._keys[i], *write_values(file, pieces(), decoder.dtype)
                except NnjaxError as error:
                    errors[self._names[i]] = str(error)
                advance()
        if errors:
            first, *others = errors
            more = f" Other files that cannot be read: {listing(others)}." if others else ""
            raise NnjaxError(f"{first}: {errors[first]}{more}")
        write_records(file, records)

    def _started(self, pieces_of: Callable[[int], Any]) -> Generator[Callable[[], Any], None, None]:
        """A function that gives each file's pieces. Large files are decoded ahead, in threads."""
        indices = range(len(self._paths))
        if self._bytes < _MIN_BYTES_FOR_THREADS * len(indices):
            yield from (functools.partial(pieces_of, i) for i in indices)
            return
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        try:
            for start in indices[::64]:
                yield from [pool.submit(pieces_of, i).result for i in indices[start : start + 64]]
        finally:
            pool.shutdown(cancel_futures=True)


class _EarlierValues:
    """What the first few of some entries have of the files with these keys."""

    def __init__(self, entries: Sequence[Path], dtype: type, keys: np.ndarray) -> None:
        self._entries: list[Decoded] = []
        self._places = np.full((2, len(keys)), -1)  # each file's entry, and its index there
        for path in entries[:_MAX_REUSED_ENTRIES]:
            with contextlib.suppress(OSError), path.open("rb") as file:
                entry, missing = Decoded(file, dtype), np.flatnonzero(self._places[0] < 0)
                _, own, theirs = np.intersect1d(keys[missing], entry.keys, return_indices=True)
                if len(own):
                    self._places[:, missing[own]] = np.broadcast_arrays(len(self._entries), theirs)
                    self._entries.append(entry)

    def pieces(self, index: int) -> Iterator[np.ndarray] | None:
        """One file's values, or None if they are missing or damaged."""
        entry, place = self._places[:, index].tolist()
        is_usable = entry >= 0 and self._entries[entry].is_intact(place)
        return self._entries[entry].pieces(place) if is_usable else None


def _hash(content: bytes | memoryview) -> bytes:
    return hashlib.blake2b(content, digest_size=RECORD["key"].itemsize).digest()


def _private_folder() -> Path | None:
    with contextlib.suppress(OSError):  # with a read-only home, every run decodes
        if folder := cache_folder("decoded"):
            make_private(folder)
            return folder
    return None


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
