"""Merging a config with those that it `extends`, and remembering which file gave each value."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from nnjax.config.checks import OPTIMIZER_KEYS, SCHEDULE_KEYS
from nnjax.config.parse import PARSED_SUFFIXES, SHORT_FOR, is_short_form, parse_file
from nnjax.config.schema import is_turned_off
from nnjax.errors import NnjaxError, located, require_file
from nnjax.limits import MAX_CONFIG_FILES

_KEYS_BY_TYPE = {"optimizer": OPTIMIZER_KEYS, "schedule": SCHEDULE_KEYS}


@dataclasses.dataclass(frozen=True)
class ConfigFiles:
    """The settings of a config and of all that it extends. A later file overrides earlier ones."""

    files: tuple[tuple[Path, Mapping[str, Any]], ...]

    @classmethod
    def of(cls, path: Path, settings: Mapping[str, Any]) -> Self:
        """Read the files that `settings`, from `path`, extend. Each counts once, at first sight."""
        files: dict[Path, tuple[Path, Mapping[str, Any]]] = {}

        def add(chain: Sequence[Path], settings: Mapping[str, Any]) -> None:
            for base in _bases(chain[-1], settings.get("extends")):
                if len(chain) + len(files) >= MAX_CONFIG_FILES:
                    raise NnjaxError(
                        f"extends reaches more than the limit of {MAX_CONFIG_FILES} files. "
                        "Join some of them."
                    )
                with located(f"extends {base}"):
                    _require_config(base)
                    if base.resolve() in files:
                        continue
                    inherited = parse_file(base)
                if any(map(base.samefile, chain)):
                    cycle = " extends ".join(map(str, [*chain, base]))
                    raise NnjaxError(f"extends has a cycle: {cycle}. Remove one of these.")
                add([*chain, base], inherited)
            own = {key: value for key, value in settings.items() if key != "extends"}
            files[chain[-1].resolve()] = chain[-1], own

        add([path], settings)
        return cls(tuple(files.values()))

    @property
    def bases(self) -> list[Path]:
        return [path for path, _ in self.files[:-1]]

    def merged(self) -> dict[str, Any]:
        settings = dict(self.files[0][1])
        for _, own in self.files[1:]:
            settings = _merge(settings, own)
        return settings

    def folder_of(self, key: str, path: str) -> Path:
        """The folder of the file that gave `path` under a dotted key."""
        wanted = key.split(".")
        for file, settings in reversed(self.files):
            for keys, text in _texts(settings):
                # Either may be the longer: a plain value can be short for a table.
                if keys[: len(wanted)] == wanted[: len(keys)] and text.startswith(path):
                    return file.absolute().parent
        return self.files[-1][0].absolute().parent


def _bases(path: Path, extends: Any) -> list[Path]:
    names = [] if extends is None else extends if isinstance(extends, list) else [extends]
    if not all(isinstance(name, str) and name for name in names):
        raise NnjaxError(
            f"extends is {extends!r} in {path}. Give the path of a config, or a list of paths."
        )
    return [path.parent / os.path.expanduser(name) for name in names]  # noqa: PTH111 (as in load.py)


def _require_config(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a name that is too long)
        raise NnjaxError("this is a folder. Name a config in it, such as a run's config.toml.")
    require_file(path, "Its path is relative to the folder of the config that names it.")
    if path.suffix.lower() not in PARSED_SUFFIXES:
        raise NnjaxError("only a .toml or .yaml can be extended. Name an .ini as model.load.")


def _merge(base: Mapping[str, Any], own: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Merge tables key by key. Null removes a key, as does false if the key is not a flag."""
    merged = dict(base)
    for key, value in own.items():
        inherited = merged.get(key)
        if isinstance(value, dict) and is_short_form(key, inherited):
            inherited = {SHORT_FOR[key]: inherited}
        replaces_no_flag = value is False and not isinstance(inherited, bool | None)
        if isinstance(value, dict) and isinstance(inherited, dict):
            merged[key] = _merge(_still_applying(key, inherited, value), value, *keys, key)
        elif value is None or replaces_no_flag or is_turned_off([*keys, key], value):
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


def _still_applying(section: str, base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Leave out the keys that belong to a model, an optimiser or a schedule that `own` replaces."""
    if section == "model":
        sources = ("load", "function", "ini")
        is_new = any(own.get(key) and not base.get(key) for key in sources)
        # Layers go on top of a loaded model, but replace one from a function or an .ini.
        if is_new or (own.get("layers") and (base.get("function") or base.get("ini"))):
            return {key: value for key, value in base.items() if key == "imports"}
    by_type = _KEYS_BY_TYPE.get(section, {})
    if isinstance(kind := own.get("type"), str) and kind in by_type:
        foreign = {key for keys in by_type.values() for key in keys} - {*by_type[kind]}
        if (kind == "prodigy") != (base.get("type") == "prodigy"):  # its rate is only a factor
            foreign.add("learning_rate")
        return {key: value for key, value in base.items() if key not in foreign}
    return base


def _texts(value: Any, keys: Sequence[str] = ()) -> Iterator[tuple[list[str], str]]:
    """Each string in nested settings, with the keys that lead to it."""
    if isinstance(value, str):
        yield list(keys), value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(item, [*keys, key])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, keys)
