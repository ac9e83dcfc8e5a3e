"""The values of a config that are paths."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnjax.config.python import names_function
from nnjax.config.schema import Config, validated
from nnjax.data.readers import holds_one_array
from nnjax.errors import NnjaxError

_LONGEST_NAME = 255  # in bytes, on the usual file systems


def with_absolute_paths(config: Config, folder: Path) -> Config:
    def absolute(path: str) -> str:
        # A link keeps its own name, whose suffix says what it holds.
        named = folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for ~unknown)
        if "\0" in path or max(map(len, map(os.fsencode, named.parts))) > _LONGEST_NAME:
            raise NnjaxError(f"no file can be named {path!r}. Check that path.")
        return str(Path(os.path.realpath(named.parent), named.name))

    settings = _with_paths(config, absolute)
    if config.model.ini is not None:  # there, None leaves a setting to the .ini
        settings.setdefault("optimizer", None)
    return validated(settings)


def without_folders(config: Config) -> dict[str, Any]:
    """The settings with bare file names, for comparing runs whose folder has moved."""
    return _with_paths(config, lambda path: Path(path).name)


def _with_paths(config: Config, change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: str) -> str:
        if not names_function(value):
            return change(value)
        where, _, name = value.rpartition(":")
        return f"{change(where)}:{name}" if where.endswith(".py") else value

    settings = config.model_dump(exclude_none=True)
    data, model, train = settings["data"], settings["model"], settings["train"]
    for file, shared in [(data["train"], [data]), (data.get("validation"), [])]:
        if isinstance(file, dict):
            # Beside a file of one array, labels and lengths are files too.
            for section in [file, *shared] if holds_one_array(Path(file["path"])) else []:
                section |= (
                    {"label": list(map(change, section["label"]))} if "label" in section else {}
                )
                section |= {"lengths": change(section["lengths"])} if section.get("lengths") else {}
            file["path"] = changed(file["path"])
    model |= {key: changed(model[key]) for key in ("load", "function", "weights") if key in model}
    if "imports" in model:
        model["imports"] = [change(m) if m.endswith(".py") else m for m in model["imports"]]
    train |= {key: change(train[key]) for key in ["training_config"] if key in train}
    if "loss" in train:
        losses = [changed(name) if names_function(name) else name for name in config.train.losses]
        train["loss"] = losses if isinstance(train["loss"], list) else losses[0]
    return settings
