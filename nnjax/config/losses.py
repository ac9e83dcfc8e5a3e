"""The loss that a config, a flag or a run folder names."""

from pathlib import Path
from typing import Any

from nnjax.config.python import named_function, names_function
from nnjax.config.reading import run_config
from nnjax.config.trust import require_trust
from nnjax.errors import NnjaxError, require_choice
from nnjax.interop.nntrainer.model import loss_of
from nnjax.nn.model import Model
from nnjax.ops.losses import LOSSES, Loss


def named_loss(name: str | Loss | list[Any] | tuple[Any, ...] | None) -> Any:
    """A loss as `fit` takes it, or one for each output."""
    if isinstance(name, list | tuple):
        losses = tuple(None if one in ("none", None) else named_loss(one) for one in name)
        return losses[0] if len(losses) == 1 else losses
    if isinstance(name, Loss):
        return name
    if name is None:
        raise NnjaxError(
            "no loss is named. "
            f"Set loss under [train], or pass --loss: {', '.join(LOSSES)} or file.py:function."
        )
    if names_function(name):
        return named_function(name)
    require_choice("loss", name, LOSSES)
    return name


def remembered_loss(path: Path, model: Model, *, trust_code: bool) -> Any:
    """A model file knows only built-in losses, so a user's own comes from the run's config."""
    config = run_config(path)
    code = list(filter(names_function, config.train.losses)) if config else []
    require_trust(path, code, trust_code, "computing the loss", "Or name another with --loss.")
    return config.train.loss if config and code else loss_of(model)
