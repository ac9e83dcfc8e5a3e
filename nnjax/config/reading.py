"""Reading a .toml, .yaml or .ini config."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnjax.config.ini import ini_settings, is_ini, is_own_key, with_ini_defaults
from nnjax.config.overrides import apply_override
from nnjax.config.paths import with_absolute_paths
from nnjax.config.schema import Config, validated
from nnjax.config.syntax import InvalidSyntaxError, parse_toml, parse_yaml
from nnjax.data.text import read_text
from nnjax.errors import NnjaxError, located, require_choice, require_file
from nnjax.limits import require_config_size, require_shallow

CONFIG_FILE = "config.toml"  # in a run folder
SUFFIXES = (".toml", ".yaml", ".yml", ".ini")


def read_config(path: Path, overrides: Sequence[str] = (), weights: Path | None = None) -> Config:
    """The checked config, with every path in it made absolute."""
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
                "it names no training data. Add a [train_set] section, "
                "or pass --set train_set.path=FILE.dat."
            )
        return _checked(settings, path.absolute().parent)


def run_config(folder: Path, settings: dict[str, Any] | None = None) -> Config | None:
    """That of a run folder, if it is one. `settings` stand in for its file."""
    if not settings and not (folder / CONFIG_FILE).is_file():
        return None
    try:
        return _checked(settings, folder) if settings else read_config(folder / CONFIG_FILE)
    except NnjaxError as error:
        raise NnjaxError(f"{error} If a newer nnjax wrote this run, upgrade.") from None


def _checked(settings: dict[str, Any], folder: Path) -> Config:
    return with_absolute_paths(validated(with_ini_defaults(settings, folder)), folder)


def _parse(path: Path) -> dict[str, Any]:
    require_config_size(path.stat().st_size)
    text, suffix = read_text(path), path.suffix.lower()
    try:
        settings = parse_toml(text) if suffix == ".toml" else parse_yaml(text)
    except InvalidSyntaxError as error:
        raise NnjaxError(f"not valid {suffix[1:].upper()}: {error}. {_advice(text)}") from None
    if not isinstance(settings, dict):
        raise NnjaxError("it holds no keys. A config needs at least [data] and [model].")
    return settings


def _advice(text: str) -> str:
    """Text from a web page or a word processor holds marks that only look like the plain ones."""
    found = re.search(r"(?m)^[^#\n]*?(```|[\xa0\u2018\u2019\u201c\u201d])", text)
    if not found:
        return "Mend that place."
    line, mark = text.count("\n", 0, found.end()) + 1, found[1]
    if mark == "```":
        return f"Remove the ``` of line {line}."
    return f"Line {line} has a {unicodedata.name(mark).lower()}. Type the plain one in its place."
