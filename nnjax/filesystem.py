"""Reading and writing files without losing anything.

Writes are atomic: a failure, or a kill at any moment, leaves what was there before.

Receipts tell the files that nnjax wrote from users' own, so that a command replaces only the
former. A .csv, .npy or .bin has no room to say who wrote it. So a hidden receipt beside it, such as
`.model.bin.nnjax`, lists the purpose and the SHA-256 of each content that nnjax put there.
"""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from nnjax.errors import NnjaxError

# The files of a run folder.
CONFIG_FILE, METRICS_FILE, MODEL_FILE = "config.toml", "metrics.jsonl", "model.safetensors"


def is_run_folder(folder: Path) -> bool:
    # pathlib would raise for a pattern that is too long to be a name.
    return all(os.path.isfile(folder / name) for name in (CONFIG_FILE, METRICS_FILE))  # noqa: PTH113


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NnjaxError(
            f"line {line} is not UTF-8 text. Save the file with the UTF-8 encoding."
        ) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file, and any missing folders above it, through a temporary file and a rename."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Write files that belong together. None is replaced until all of them are on disk."""
    with contextlib.ExitStack() as stack:
        partials = {}
        for path, content in contents.items():
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.is_dir():
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
                partials[path] = partial = stack.enter_context(_partial(path))
                partial.write_bytes(content)
                _flush(partial)
        for path, partial in partials.items():
            with writing(path):
                partial.replace(path)
                _flush(path.parent)


def append_atomically(path: Path, content: bytes) -> None:
    """Append all of `content` to a file, or none of it."""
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
    """Yield a temporary path to make a folder at, and rename it to `path` once it is on disk."""
    with writing(path), _partial(path) as partial:
        partial.mkdir()
        made = partial / "new"  # whatever a library puts beside this goes with `partial`
        yield made
        for part in [*made.rglob("*"), made]:
            _flush(part)
        made.rename(path)
        _flush(path.parent)


def remove_atomically(folder: Path) -> None:
    """Remove a folder so that no reader ever sees a part of it."""
    with writing(folder), _partial(folder) as partial:
        folder.rename(partial)


def remove_leftovers(folder: Path) -> None:
    """Remove the temporary files of killed writers. Nobody else may be writing to `folder`."""
    for path in folder.glob(".nnjax-partial-*"):
        _remove(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` raised inside into an `NnjaxError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise NnjaxError(
            f"{path}: cannot write: {error.strerror or error}. Fix that, or choose another path."
        ) from None


def write_with_receipt(path: Path, content: bytes, purpose: str) -> None:
    """Write a file that a later command may replace for the same purpose."""
    # The receipt comes first, so that it covers the file wherever a kill falls.
    add = append_atomically if path.exists() and has_receipt(path) else write_atomically
    add(_receipt(path), _receipt_line(purpose, hashlib.sha256(content).hexdigest()))
    write_atomically(path, content)


def has_receipt(path: Path) -> bool:
    return _receipt(path).is_file()


def was_written_for(purpose: str, path: Path) -> bool:
    """Whether nnjax wrote this file for this purpose, and nobody has changed it since."""
    if not has_receipt(path):
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return _receipt_line(purpose, digest) in _receipt(path).read_bytes().splitlines(keepends=True)


def holds_data(path: Path) -> bool:
    """Whether replacing a file would lose anything. An empty one, as `mktemp` makes, would not."""
    return path.is_file() and path.stat().st_size > 0


def overwrite_error(path: Path, purpose: str) -> NnjaxError:
    """The error for an output path that holds a file which nnjax must not replace."""
    return NnjaxError(
        f"{path} exists, and is not what nnjax wrote there as {purpose}. "
        "Move it, choose another path, or pass --overwrite to replace it."
    )


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.nnjax")


def _receipt_line(purpose: str, digest: str) -> bytes:
    return f"{digest} {purpose}\n".encode()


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
    """Sync a file or folder to disk, so that a power cut cannot keep a name and lose its bytes."""
    if os.name != "posix":
        return
    # Some network and container mounts cannot flush a folder, nor open a write-only one.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
