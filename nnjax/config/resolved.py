"""A config as plain values: to store with a run, and to compare with another's."""

from collections.abc import Iterator, Mapping
from typing import Any

from nnjax.config.paths import without_folders
from nnjax.config.schema import Config
from nnjax.errors import NnjaxError, listing

_MAY_CHANGE = [
    *("train.epochs", "train.patience", "train.min_delta", "train.tensorboard"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.devices", "train.shard_optimizer"),
]


def resolved(config: Config) -> dict[str, Any]:
    return _without_nulls(config.model_dump())


def by_key(config: Config) -> dict[str, Any]:
    """Under the keys that `--set` takes, and with no path's folder."""
    return dict(_flat(_without_nulls(without_folders(config))))


def require_resumable(begun: Config, config: Config) -> None:
    # A model that freezes nothing trains the same with and without this. Checkpoints check others.
    then, now = ({"train.trainable": "all"} | by_key(one) for one in (begun, config))
    changes = [
        f"{key} was {then.get(key)!r} and is now {now.get(key)!r}"
        for key in then | now
        if then.get(key) != now.get(key) and key not in _MAY_CHANGE
    ]
    if changes:
        raise NnjaxError(
            f"cannot resume with a changed config: {listing(changes)}. "
            "Undo that, pass --overwrite to train afresh, or choose another --out."
        )


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = {str(position): item for position, item in enumerate(value)}
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _without_nulls(value: Any) -> Any:
    """YAML's null has no TOML spelling, and means what a missing key does."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
