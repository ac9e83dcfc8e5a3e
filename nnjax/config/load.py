"""Loading a .toml, .yaml or .ini config, and turning one back into plain values."""

import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnjax.config.checks import require_valid
from nnjax.config.extends import ConfigFiles
from nnjax.config.ini import ini_settings, is_ini, is_own_key, with_ini_defaults
from nnjax.config.parse import PARSED_SUFFIXES, apply_override, key_of, parse_file
from nnjax.config.schema import Config, FileSection, validate_config
from nnjax.config.user_code import names_function
from nnjax.data.sources.file_set import locations, require_present
from nnjax.errors import (
    NnjaxError,
    listing,
    located,
    require_choice,
    require_file,
)
from nnjax.filesystem import CONFIG_FILE
from nnjax.limits import require_shallow

SUFFIXES = (*PARSED_SUFFIXES, ".ini")

_MAX_NAME_BYTES = 255  # on the usual file systems
_MAY_CHANGE_ON_RESUME = [
    *("train.epochs", "train.patience", "train.min_delta", "train.tensorboard", "train.metrics"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.devices", "train.shard_optimizer"),
]


def read_config(path: Path, overrides: Sequence[str] = (), weights: Path | None = None) -> Config:
    """Read and validate a config, merged with those that it extends, with every path absolute.

    Unknown names and missing data files are reported before JAX is imported.

    Args:
        overrides: The values of `--set`, each as `section.key=value`.
        weights: The value of `--weights`, which replaces `model.weights`.
    """
    with located(path):
        require_file(path, "Give the path of a .toml, .yaml or .ini config.")
        require_choice("kind of config", path.suffix.lower(), SUFFIXES)
        if is_ini(path):
            own = ini_settings(path, [one for one in overrides if not is_own_key(one)])
            overrides = list(filter(is_own_key, overrides))
        else:
            own = _overridden(parse_file(path), [o for o in overrides if key_of(o) == "extends"])
            overrides = [one for one in overrides if key_of(one) != "extends"]
        files = ConfigFiles.of(path, own)
    with located(f"{path} (which extends {listing(files.bases)})" if files.bases else path):
        settings = _overridden(files.merged(), overrides)
        # A path in an override starts from the config's own folder.
        files = ConfigFiles((*files.files, *((path, _overridden({}, [one])) for one in overrides)))
        if weights and isinstance(settings.get("model"), dict):
            settings["model"] = {**settings["model"], "weights": str(weights.absolute())}
        if is_ini(path) and "train" not in settings["data"]:
            raise NnjaxError(
                "the file names no training data. Add a [train_set] section, "
                "or pass --set train_set.path=FILE.dat."
            )

        def absolute(key: str, named: str) -> str:
            return _absolute(files.folder_of(key, named), named)

        config = validate_config(with_ini_defaults(settings, absolute))
        require_valid(config)
        for part in ("train", "validation"):
            file = getattr(config.data, part)
            if isinstance(file, FileSection) and not names_function(file.path):
                named = [file.path] if isinstance(file.path, str) else file.path
                require_present([absolute(f"data.{part}.path", one) for one in named])
        bases = [str(base.absolute()) for base in files.bases if base != path]
        return _with_absolute_paths(config, absolute).model_copy(update={"extends": bases or None})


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
            return _validate_settings(parse_file(path), folder.absolute())
    except NnjaxError as error:
        raise NnjaxError(f"{error} If a newer nnjax wrote this run, upgrade.") from None


def resolved(config: Config) -> dict[str, Any]:
    """The config as plain values with all defaults filled in, as a run folder stores it."""
    return _without_nulls(config.model_dump())


def by_key(config: Config) -> dict[str, Any]:
    """The config as one flat dict with the keys of `--set`, for comparing two runs.

    Paths are reduced to file names, so that a project can move.
    """
    return dict(flatten(_without_nulls(_map_paths(config, lambda _, path: Path(path).name))))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested settings, with the dotted key that `--set` takes for it."""
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = {str(position): item for position, item in enumerate(value)}
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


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
    def absolute(_: str, path: str) -> str:
        return _absolute(folder, path)

    return _with_absolute_paths(validate_config(with_ini_defaults(settings, absolute)), absolute)


def _overridden(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        with located(f"--set {override}"):
            apply_override(override, settings)
            require_shallow(settings)
    return settings


def _absolute(folder: Path, path: str) -> str:
    # A symbolic link keeps its own name, because the suffix selects the reader.
    named = folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for ~unknown)
    if "\0" in path or max(map(len, map(os.fsencode, named.parts))) > _MAX_NAME_BYTES:
        raise NnjaxError(f"no file can be named {path!r}. Check that path.")
    return str(Path(os.path.realpath(named.parent), named.name))


def _with_absolute_paths(config: Config, absolute: Callable[[str, str], str]) -> Config:
    settings = _map_paths(config, absolute)
    if config.model.ini is not None:  # None selects the .ini's own optimiser
        settings.setdefault("optimizer", None)
    return validate_config(settings)


def _map_paths(config: Config, change: Callable[[str, str], str]) -> dict[str, Any]:
    """The config as plain values, with every path replaced by `change(dotted_key, path)`."""
    from nnjax.data.sources.registry import kind_of  # which imports JAX

    def in_module(key: str, module: str) -> str:
        return change(key, module) if module.endswith(".py") else module

    def in_function(key: str, value: str) -> str:
        module, _, name = value.rpartition(":")
        return f"{in_module(key, module)}:{name}" if names_function(value) else value

    def in_file_or_function(key: str, value: str) -> str:
        return in_function(key, value) if names_function(value) else change(key, value)

    def update(place: str, function: Callable[[str, str], str], *keys: str) -> None:
        section = functools.reduce(operator.getitem, place.split("."), settings)
        for key in filter(section.get, keys):
            value, one = section[key], functools.partial(function, f"{place}.{key}")
            section[key] = list(map(one, value)) if type(value) is list else one(value)

    settings = config.model_dump(exclude_none=True)
    for part, shared in [("train", ["data"]), ("validation", [])]:
        if isinstance(file := settings["data"].get(part), dict):
            # For a file that holds one array, labels and lengths are files too.
            are_paths = kind_of(locations(file["path"])[0]).labels_are_paths
            for place in [f"data.{part}", *shared] if are_paths else []:
                update(place, change, "label", "lengths", "weights", "group")
            update(f"data.{part}", in_file_or_function, "path")
    update("model", in_file_or_function, "load", "function", "weights")
    update("model", in_module, "imports")
    update("train", change, "training_config")
    update("train", in_function, "loss", "metrics", "on_epoch")
    return settings


def _without_nulls(value: Any) -> Any:
    """Drop None values, which TOML cannot hold and which mean the same as a missing key."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
