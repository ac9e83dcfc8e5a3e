"""One file that holds the decoded values of many: writing it, checking it and reading rows of it.

It holds all the values end to end, then a `RECORD` for each file, then the number of files.
"""

import mmap
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from nnjax.data import mapped
from nnjax.errors import NnjaxError

# A hash that identifies the file as it was, its number of values, and their CRC-32.
RECORD = np.dtype([("key", "S16"), ("length", "<i8"), ("checksum", "<u4")])
_COUNT_BYTES = 8
_MAP_BYTES = 2**22
_BYTES_FOR_A_READ = 2**14  # mapping this much takes about as long as one system call to read


def write_values(file: IO[bytes], pieces: Iterable[np.ndarray], dtype: type) -> tuple[int, int]:
    """Append one file's values, and return their number and their checksum."""
    length = checksum = 0
    for piece in pieces:
        values: np.ndarray = np.ascontiguousarray(piece, dtype).ravel()
        file.write(values.data)
        length, checksum = length + len(values), zlib.crc32(values.data, checksum)
    return length, checksum


def write_records(file: IO[bytes], records: np.ndarray) -> None:
    file.write(records.tobytes())
    file.write(len(records).to_bytes(_COUNT_BYTES))
    file.flush()


class Decoded:
    """The values of many files, which stay on disk until rows of them are read.

    Attributes:
        keys: The hash that identifies each file.
        lengths: How many values each file has.
        starts: The position of each file's first value.
    """

    def __init__(self, file: IO[bytes], dtype: type) -> None:
        """Read the records. Raise `OSError` if they do not agree with the size of `file`."""
        self._file, self._dtype = os.dup(file.fileno()), np.dtype(dtype)
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - _COUNT_BYTES
        size = RECORD.itemsize * int.from_bytes(os.pread(self._file, _COUNT_BYTES, max(end, 0)))
        content = os.pread(self._file, size, end - size) if size <= end else b""
        records = np.frombuffer(content, RECORD)
        self.keys, self._checksums = records["key"], records["checksum"]
        self.lengths = records["length"].clip(0)
        self.starts = self.lengths.cumsum() - self.lengths
        if int(self.lengths.sum()) * self._dtype.itemsize != end - size:
            raise OSError("the decoded data is damaged")

    def read(self, start: int, count: int) -> np.ndarray:
        size = self._dtype.itemsize
        return np.frombuffer(os.pread(self._file, count * size, start * size), self._dtype)

    def pieces(self, index: int) -> Iterator[np.ndarray]:
        """One file's values, a chunk at a time."""
        start, length = int(self.starts[index]), int(self.lengths[index])
        most = mapped.CHUNK_BYTES // self._dtype.itemsize
        return (self.read(start + at, min(most, length - at)) for at in range(0, length, most))

    def is_intact(self, index: int) -> bool:
        """Whether one file's values are those that were written."""
        checksum = 0
        for piece in self.pieces(index):
            checksum = zlib.crc32(piece.data, checksum)
        return checksum == self._checksums[index]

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
            found = np.ndarray(
                (len(offsets), row_bytes), np.uint8, buffer, -buffer.ctypes.data % 64
            )
            if len(offsets) and (offsets + counts).max() > os.fstat(self._file).st_size:
                raise NnjaxError("the cache of decoded files was cut short. Run this again.")
            is_dense = len(offsets) > 1 and np.ptp(offsets) < _BYTES_FOR_A_READ * len(offsets)
            if is_dense and lengths is None and row_bytes < _BYTES_FOR_A_READ:
                self._copy_from_maps(found, offsets)
            else:
                self._read_each(found, offsets, counts)
            return found.view(self._dtype).reshape(len(offsets), *shape)

        lazy = mapped.Mapped(read, (len(starts), *shape), self._dtype, row_bytes)
        return lazy if len(starts) * row_bytes > mapped.LOADED_BYTES else lazy[:]

    def _read_each(self, rows: np.ndarray, offsets: np.ndarray, counts: np.ndarray) -> None:
        for row, offset, count in zip(rows, offsets.tolist(), counts.tolist(), strict=True):
            os.preadv(self._file, [row[:count].data], offset)
            if count < len(row):
                row[count:] = 0

    def _copy_from_maps(self, rows: np.ndarray, offsets: np.ndarray) -> None:
        """Map the file a part at a time, since pages that are read through a map stay resident."""
        parts, width = offsets // _MAP_BYTES, rows.shape[1]
        for part in np.unique(parts).tolist():
            own, start = np.flatnonzero(parts == part), part * _MAP_BYTES
            places = offsets[own] - start
            size = int(places.max()) + width
            with mmap.mmap(self._file, size, access=mmap.ACCESS_READ, offset=start) as pages:
                rows[own] = np.ndarray((size - width + 1, width), np.uint8, pages, 0, (1, 1))[
                    places
                ]
