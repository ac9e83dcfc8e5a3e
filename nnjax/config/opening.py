"""Opening the MODEL of a command. Only a run folder's config can name Python code."""

from pathlib import Path
from typing import Any

from nnjax.config.python import named_function, names_function
from nnjax.config.reading import run_config
from nnjax.files import load
from nnjax.interop.nntrainer.model import loss_of
from nnjax.nn.model import Model
from nnjax.nn.settings import UnknownLayerError


def open_model(path: Path, weights: Path | None = None) -> Model:
    """A user's code is imported only if the model holds a layer that nnjax lacks."""
    try:
        return load(path, weights=weights)
    except UnknownLayerError:
        config = run_config(path)
        if config is None or config.model.function is None:
            raise
    named_function(config.model.function)  # importing it registers the user's layers
    return load(path, weights=weights)


def remembered_loss(path: Path, model: Model) -> Any:
    """A model file knows only built-in losses, so a user's own comes from the run's config."""
    config = run_config(path)
    has_code = config is not None and any(map(names_function, config.train.losses))
    return config.train.loss if config and has_code else loss_of(model)
