"""The command's compilation cache: JAX's own, in a private folder that is kept within a size."""

import contextlib
import glob
import hashlib
import os
import platform
import re
from pathlib import Path

from nnjax.caches import cache_folder, delete_least_recent, make_private

MAX_BYTES = 256 * 2**20

_ENTRIES = "*-cache"  # as JAX names its files
_JAX_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_WARNING = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(.*?)'")
_PROCESSOR = re.compile(r"(?m)^(?:model name|flags|Features|CPU implementer|CPU part)\s*:.*")


def turn_on() -> None:
    """Point JAX at the cache, before it is imported. A cache of the user's own is left alone."""
    if (folder := _folder()) is None or _JAX_FOLDER in os.environ:
        return
    root = folder.parent
    with contextlib.suppress(OSError):  # with a read-only home, every run compiles
        make_private(root)  # the entries are machine code, which nobody else may plant
        folder.mkdir(exist_ok=True)
        trim(root)
        os.environ[_JAX_FOLDER] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        # On some Intel processors, XLA logs a false error about their features for each entry.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def trim(root: Path, max_bytes: int = MAX_BYTES) -> None:
    """Delete the entries that were used longest ago, until the others fit in `max_bytes`.

    JAX's own limit takes a lock, reads the whole folder for each write, and stops working once a
    run is killed during one.
    """
    delete_least_recent(root.glob(f"*/{_ENTRIES}"), max_bytes)


def handles(warning: str) -> bool:
    """If a warning is about a cache entry, delete that entry, and return True.

    A kill or a full disk can leave an entry incomplete. JAX then compiles the program itself, but
    never replaces the file. Its warning names only the function, so all of those entries go.
    """
    if not (found := _WARNING.match(warning)):
        return False
    if (folder := _folder()) is None or os.environ.get(_JAX_FOLDER) != str(folder):
        return False
    with contextlib.suppress(OSError):
        for path in folder.glob(glob.escape(found[1]) + f"-{_ENTRIES}"):
            path.unlink(missing_ok=True)
    return True


def _folder() -> Path | None:
    root = cache_folder("compiled")
    return root and root / _processor()


def _processor() -> str:
    """Name this kind of processor, since machines may share a home. JAX's keys cover versions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = _PROCESSOR.findall(cpuinfo.read_text()) if cpuinfo.exists() else []
    description = "\n".join(sorted(set(lines))) or platform.node()
    return f"{platform.machine()}-{hashlib.sha256(description.encode()).hexdigest()[:16]}"
