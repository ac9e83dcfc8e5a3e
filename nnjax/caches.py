"""The user's cache folder, which `NNJAX_CACHE` moves or turns off."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path | None:
    """The folder of one of the caches, or None if they are off."""
    choice = os.environ.get("NNJAX_CACHE", "").strip()
    if choice.lower() in ("off", "0", "false", "no"):
        return None
    return Path(choice or platformdirs.user_cache_dir("nnjax"), name).absolute()


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter. Raise `OSError` if it is someone else's."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    folder.chmod(0o700)


def most_recent_first(paths: Iterable[Path]) -> list[tuple[Path, int]]:
    """Each file with its size in bytes, starting with the one that was used last."""
    entries = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # another run is trimming
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), path, status.st_size))
    return [(path, size) for _, path, size in sorted(entries, reverse=True)]


def delete_least_recent(paths: Iterable[Path], max_bytes: int) -> None:
    """Delete the files that were used longest ago, until the others fit in `max_bytes`."""
    for path, size in most_recent_first(paths):
        if (max_bytes := max_bytes - size) < 0:
            path.unlink(missing_ok=True)
