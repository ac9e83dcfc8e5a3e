"""Loading and exporting. The suffix picks the kind of file."""

import os
from collections.abc import Callable
from pathlib import Path

from nnjax.atomic import write_atomically
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.interop.nntrainer.model import read_ini, to_bin
from nnjax.nn.model import Model
from nnjax.nn.model_file import read_safetensors, to_safetensors

MODEL_FILE = "model.safetensors"

_READERS: dict[str, Callable[[Path], Model]] = {".safetensors": read_safetensors, ".ini": read_ini}
_WRITERS = {".safetensors": to_safetensors, ".bin": to_bin}


def load(path: str | os.PathLike[str], *, weights: str | os.PathLike[str] | None = None) -> Model:
    """Read a model from a .safetensors file, a run folder or NNTrainer's .ini. No code is run.

    Args:
        path: The file or folder.
        weights: The .bin of an .ini. Without one, its initialisers give the weights.
    """
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    with located(file):
        if not file.is_file():
            raise NnjaxError("no such file. Give a model file, or the folder of a finished run.")
        if file.suffix.lower() == ".bin":
            raise NnjaxError("a .bin holds only weights. Give its .ini, with this as the weights.")
        require_choice("kind of model file", file.suffix.lower(), _READERS)
        if weights is not None:
            if file.suffix.lower() != ".ini":
                raise NnjaxError("it holds its own weights. Give a .bin only beside an .ini.")
            return read_ini(file, Path(weights))
        return _READERS[file.suffix.lower()](file)


def export(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model to a .safetensors file; or to a .bin, the weights of one made from an .ini."""
    file = Path(path)
    with located(file):
        require_choice("kind of model file", file.suffix.lower(), _WRITERS)
        content = _WRITERS[file.suffix.lower()](model)
    write_atomically(file, content)
