"""Opening the MODEL of a command. Only a run folder's config can name Python code."""

from collections.abc import Collection
from pathlib import Path

from nnjax.config.python import import_all, named_function
from nnjax.config.reading import run_config
from nnjax.config.trust import require_trust
from nnjax.errors import UnregisteredError, listing
from nnjax.files import load
from nnjax.formats.registry import FORMATS
from nnjax.nn.model import Model


def open_model(
    path: Path, weights: Path | None, *, trust_code: bool, formats: Collection[str] = ()
) -> Model:
    """Load a model, importing its run folder's code only for a layer or format that nnjax lacks.

    Args:
        formats: Those that the model is about to be put in.
    """
    if lacking := sorted(set(formats) - {*FORMATS, "int16"}):
        _import_code_of(path, trust_code, f"looking for the format {listing(lacking)}")
    try:
        return load(path, weights=weights)
    except UnregisteredError:
        _import_code_of(path, trust_code, "loading a layer or format that nnjax lacks")
    return load(path, weights=weights)


def _import_code_of(folder: Path, trust_code: bool, needed_for: str) -> None:
    if config := run_config(folder):
        imports, function = config.model.imports or (), config.model.function
        require_trust(folder, filter(None, [*imports, function]), trust_code, needed_for)
        import_all(imports)
        if function:
            named_function(function)
