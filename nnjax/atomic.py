"""Writing so that a failure, or a kill at any moment, leaves what was there as it was."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from nnjax.errors import NnjaxError


def write_atomically(path: Path, content: bytes) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _partial(path) as partial:
            partial.write_bytes(content)
            _flush(partial)
            partial.replace(path)
        _flush(path.parent)


def append_atomically(path: Path, content: bytes) -> None:
    """Add all of `content`, or none of it."""
    with writing(path):
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            os.truncate(path, size)
            raise


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A place to make a folder at. Once that is whole and on the disk, it becomes `path`."""
    with writing(path), _partial(path) as partial:
        partial.mkdir()
        made = partial / "new"  # whatever a library puts beside this goes with `partial`
        yield made
        for part in [*made.rglob("*"), made]:
            _flush(part)
        made.rename(path)
        _flush(path.parent)


def remove_atomically(folder: Path) -> None:
    with writing(folder), _partial(folder) as partial:
        folder.rename(partial)


def remove_leftovers(folder: Path) -> None:
    """Clear away what a killed writer began in a folder that nobody else is writing to."""
    for path in folder.glob(".nnjax-partial-*"):
        _remove(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NnjaxError(
            f"{path}: cannot write: {error.strerror or error}. Mend that, or choose another path."
        ) from None


@contextlib.contextmanager
def _partial(path: Path) -> Iterator[Path]:
    partial = path.parent / f".nnjax-partial-{secrets.token_hex(8)}"
    try:
        yield partial
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    """Else a power cut could keep a new name and lose the bytes behind it."""
    if os.name != "posix":
        return
    # Some network and container mounts cannot flush a folder, and a drop box cannot be opened.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
