"""Loading a .toml, .yaml or .ini config, and turning one back into plain values."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnjax.config.checks import require_valid
from nnjax.config.ini import ini_settings, is_ini, is_own_key, with_ini_defaults
from nnjax.config.parse import InvalidSyntaxError, apply_override, parse_toml, parse_yaml
from nnjax.config.schema import Config, FileSection, validate_config
from nnjax.config.user_code import names_function
from nnjax.errors import (
    NnjaxError,
    listing,
    located,
    require_choice,
    require_data_file,
    require_file,
)
from nnjax.filesystem import read_text
from nnjax.limits import require_config_size, require_shallow

CONFIG_FILE = "config.toml"  # in a run folder
SUFFIXES = (".toml", ".yaml", ".yml", ".ini")

_MAX_NAME_BYTES = 255  # on the usual file systems
_MAY_CHANGE_ON_RESUME = [
    *("train.epochs", "train.patience", "train.min_delta", "train.tensorboard", "train.metrics"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.devices", "train.shard_optimizer"),
]


def read_config(path: Path, overrides: Sequence[str] = (), weights: Path | None = None) -> Config:
    """Read and validate a config, with every path in it made absolute.

    Unknown names and missing data files are reported before JAX is imported.

    Args:
        overrides: The values of `--set`, each as `section.key=value`.
        weights: The value of `--weights`, which replaces `model.weights`.
    """
    with located(path):
        require_file(path, "Give the path of a .toml, .yaml or .ini config.")
        require_choice("kind of config", path.suffix.lower(), SUFFIXES)
        if is_ini(path):
            settings = ini_settings(path, [one for one in overrides if not is_own_key(one)])
            overrides = list(filter(is_own_key, overrides))
        else:
            settings = _parse(path)
        for override in overrides:
            with located(f"--set {override}"):
                apply_override(override, settings)
                require_shallow(settings)
        if weights and isinstance(settings.get("model"), dict):
            settings["model"]["weights"] = str(weights.absolute())
        if is_ini(path) and "train" not in settings["data"]:
            raise NnjaxError(
                "the file names no training data. Add a [train_set] section, "
                "or pass --set train_set.path=FILE.dat."
            )
        folder = path.absolute().parent
        config = validate_config(with_ini_defaults(settings, folder))
        require_valid(config)
        for file in (config.data.train, config.data.validation):
            if isinstance(file, FileSection) and not names_function(file.path):
                require_data_file(Path(_absolute(folder, file.path)))
        return _with_absolute_paths(config, folder)


def run_config(folder: Path, settings: dict[str, Any] | None = None) -> Config | None:
    """Read the config of a run folder, or return None if `folder` is not one.

    Args:
        settings: A stored copy of the config, to use instead of the folder's file.
    """
    try:
        if settings:
            return _validate_settings(settings, folder)
        if not (path := folder / CONFIG_FILE).is_file():
            return None
        with located(path):
            return _validate_settings(_parse(path), folder.absolute())
    except NnjaxError as error:
        raise NnjaxError(f"{error} If a newer nnjax wrote this run, upgrade.") from None


def resolved(config: Config) -> dict[str, Any]:
    """The config as plain values with all defaults filled in, as a run folder stores it."""
    return _without_nulls(config.model_dump())


def by_key(config: Config) -> dict[str, Any]:
    """The config as one flat dict with the keys of `--set`, for comparing two runs.

    Paths are reduced to file names, so that a project can move.
    """
    return dict(_flat(_without_nulls(_map_paths(config, lambda path: Path(path).name))))


def require_resumable(original: Config, config: Config) -> None:
    """Raise if `config` differs from the run's original one in a way that changes results."""
    # `trainable = "all"` is the default, unless the model freezes weights; checkpoints check that.
    then, now = ({"train.trainable": "all"} | by_key(one) for one in (original, config))
    changes = [
        f"{key} was {then.get(key)!r} and is now {now.get(key)!r}"
        for key in then | now
        if then.get(key) != now.get(key) and key not in _MAY_CHANGE_ON_RESUME
    ]
    if changes:
        raise NnjaxError(
            f"cannot resume with a changed config: {listing(changes)}. "
            "Undo that, pass --overwrite to train afresh, or choose another --out."
        )


def _validate_settings(settings: dict[str, Any], folder: Path) -> Config:
    return _with_absolute_paths(validate_config(with_ini_defaults(settings, folder)), folder)


def _parse(path: Path) -> dict[str, Any]:
    require_config_size(path.stat().st_size)
    text, suffix = read_text(path), path.suffix.lower()
    try:
        settings = parse_toml(text) if suffix == ".toml" else parse_yaml(text)
    except InvalidSyntaxError as error:
        raise NnjaxError(f"not valid {suffix[1:].upper()}: {error}. {_advice(text)}") from None
    if not isinstance(settings, dict):
        raise NnjaxError("the file holds no keys. A config needs at least [data] and [model].")
    return settings


def _advice(text: str) -> str:
    """Point out curly quotes and the like, which come with text pasted from a web page."""
    found = re.search(r"(?m)^[^#\n]*?(```|[\xa0\u2018\u2019\u201c\u201d])", text)
    if not found:
        return "Fix the syntax there."
    line, mark = text.count("\n", 0, found.end()) + 1, found[1]
    if mark == "```":
        return f"Remove the ``` of line {line}."
    name = unicodedata.name(mark).lower()
    return f"Line {line} has a {name}. Replace it with the ASCII character."


def _absolute(folder: Path, path: str) -> str:
    # A symbolic link keeps its own name, because the suffix selects the reader.
    named = folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for ~unknown)
    if "\0" in path or max(map(len, map(os.fsencode, named.parts))) > _MAX_NAME_BYTES:
        raise NnjaxError(f"no file can be named {path!r}. Check that path.")
    return str(Path(os.path.realpath(named.parent), named.name))


def _with_absolute_paths(config: Config, folder: Path) -> Config:
    settings = _map_paths(config, functools.partial(_absolute, folder))
    if config.model.ini is not None:  # None selects the .ini's own optimiser
        settings.setdefault("optimizer", None)
    return validate_config(settings)


def _map_paths(config: Config, change: Callable[[str], str]) -> dict[str, Any]:
    """The config as plain values, with `change` applied to every path in it."""
    from nnjax.data.sources.registry import source_class  # which imports JAX

    def in_module(module: str) -> str:
        return change(module) if module.endswith(".py") else module

    def in_function(value: str) -> str:
        module, _, name = value.rpartition(":")
        return f"{in_module(module)}:{name}" if names_function(value) else value

    def in_file_or_function(value: str) -> str:
        return in_function(value) if names_function(value) else change(value)

    def update(section: dict[str, Any], function: Callable[[str], str], *keys: str) -> None:
        for key in filter(section.__contains__, keys):
            value = section[key]
            section[key] = list(map(function, value)) if type(value) is list else function(value)

    settings = config.model_dump(exclude_none=True)
    data, model, train = settings["data"], settings["model"], settings["train"]
    for file, shared in [(data["train"], [data]), (data.get("validation"), [])]:
        if isinstance(file, dict):
            # For a file that holds one array, labels and lengths are files too.
            are_paths = source_class(Path(file["path"])).labels_are_paths
            for section in [file, *shared] if are_paths else []:
                update(section, lambda path: path and change(path), "label", "lengths", "weights")
            update(file, in_file_or_function, "path")
    update(model, in_file_or_function, "load", "function", "weights")
    update(model, in_module, "imports")
    update(train, change, "training_config")
    update(train, in_function, "loss", "metrics", "on_epoch")
    return settings


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = {str(position): item for position, item in enumerate(value)}
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _without_nulls(value: Any) -> Any:
    """Drop None values, which TOML cannot hold and which mean the same as a missing key."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
