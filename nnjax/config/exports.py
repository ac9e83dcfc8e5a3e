"""Which files `nnjax export` may replace."""

import mmap
from pathlib import Path

from nnjax.config.reading import CONFIG_FILE
from nnjax.files import EXPORT, MODEL_FILE
from nnjax.receipts import holds_data, was_written_for, would_be_lost

# A header says this in its first line. The other kinds, but for a .bin, have metadata named nnjax.
_MARKS = {".h": b"written by nnjax. */"} | dict.fromkeys(
    [".tflite", ".circle", ".gguf", ".safetensors"], b"nnjax"
)


def require_replaceable(path: Path) -> None:
    """Refuse to export over a file, unless it is an earlier export."""
    if holds_data(path) and not _is_export(path):
        raise would_be_lost(path, EXPORT)


def _is_export(path: Path) -> bool:
    if path.name == MODEL_FILE and path.with_name(CONFIG_FILE).exists():
        return False
    if path.suffix.lower() not in _MARKS:
        return was_written_for(EXPORT, path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_MARKS[path.suffix.lower()]) >= 0
