"""Telling the files that nnjax wrote from users' own, so that a command replaces only the former.

A .csv, .npy or .bin has no room to say who wrote it. So a hidden receipt beside it, such as
`.model.bin.nnjax`, lists the purpose and the SHA-256 of each content that nnjax put there.
"""

import hashlib
from pathlib import Path

from nnjax.atomic import append_atomically, write_atomically
from nnjax.errors import NnjaxError


def write_with_receipt(path: Path, content: bytes, purpose: str) -> None:
    """Write a file that a later command may replace for the same purpose."""
    # The receipt comes first, so that it covers the file wherever a kill falls.
    add = append_atomically if path.exists() and has_receipt(path) else write_atomically
    add(_receipt(path), _line(purpose, hashlib.sha256(content).hexdigest()))
    write_atomically(path, content)


def has_receipt(path: Path) -> bool:
    return _receipt(path).is_file()


def was_written_for(purpose: str, path: Path) -> bool:
    """Whether nnjax wrote this file for this purpose, and nobody has changed it since."""
    if not has_receipt(path):
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return _line(purpose, digest) in _receipt(path).read_bytes().splitlines(keepends=True)


def holds_data(path: Path) -> bool:
    """Whether replacing it would lose anything. An empty file, as `mktemp` makes, would not."""
    return path.is_file() and path.stat().st_size > 0


def would_be_lost(path: Path, purpose: str) -> NnjaxError:
    return NnjaxError(
        f"{path} exists, and is not what nnjax wrote there as {purpose}. "
        "Move it, choose another path, or pass --overwrite to replace it."
    )


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.nnjax")


def _line(purpose: str, digest: str) -> bytes:
    return f"{digest} {purpose}\n".encode()
