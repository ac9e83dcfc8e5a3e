"""Which files `nnjax export` may replace."""

import mmap
from pathlib import Path
from typing import Any

from nnjax.config.reading import CONFIG_FILE
from nnjax.errors import located
from nnjax.files import MODEL_FILE, export
from nnjax.interop.nntrainer.model import to_bin
from nnjax.nn.model import Model
from nnjax.receipts import holds_data, was_written_for, would_be_lost, write_with_receipt

_PURPOSE = "an export"
# A header says this in its first line. The other kinds, but for a .bin, have metadata named nnjax.
_MARKS = {".h": b"written by nnjax. */"} | dict.fromkeys(
    [".tflite", ".circle", ".gguf", ".safetensors"], b"nnjax"
)


def require_replaceable(path: Path) -> None:
    """Refuse to export over a file, unless it is an earlier export."""
    if holds_data(path) and not _is_export(path):
        raise would_be_lost(path, _PURPOSE)


def write_weights(model: Model, path: Path, verify: Any) -> None:
    """Export to a kind of file that no device runs."""
    if path.suffix.lower() == ".bin" and not verify:
        with located(path):
            content = to_bin(model)
        write_with_receipt(path, content, _PURPOSE)
    else:
        export(model, path, verify=verify)


def _is_export(path: Path) -> bool:
    if path.name == MODEL_FILE and path.with_name(CONFIG_FILE).exists():
        return False
    if path.suffix.lower() not in _MARKS:
        return was_written_for(_PURPOSE, path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_MARKS[path.suffix.lower()]) >= 0
