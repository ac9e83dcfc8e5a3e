"""Opening the MODEL of a command. Only a run folder's config can name Python code."""

from collections.abc import Collection
from pathlib import Path

from nnjax.config.python import import_all, named_function
from nnjax.config.reading import run_config
from nnjax.errors import UnregisteredError
from nnjax.files import load
from nnjax.formats.registry import FORMATS
from nnjax.nn.model import Model


def open_model(path: Path, weights: Path | None = None, formats: Collection[str] = ()) -> Model:
    """A user's code is imported only for a layer or format that nnjax lacks.

    Args:
        formats: Those that the model is about to be put in.
    """
    if set(formats) - {*FORMATS, "int16"}:
        _import_code_of(path)
    try:
        return load(path, weights=weights)
    except UnregisteredError:
        _import_code_of(path)
    return load(path, weights=weights)


def _import_code_of(folder: Path) -> None:
    if config := run_config(folder):
        import_all(config.model.imports or ())
        if config.model.function:
            named_function(config.model.function)
