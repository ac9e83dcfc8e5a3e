"""Reading an NNTrainer .ini, given as the config itself or as its `model.load`.

Either way, the .ini's sections are copied under `model.ini`, so that a run folder is
self-contained.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nnjax.errors import NnjaxError, located, require_file
from nnjax.interop.nntrainer.data_paths import data_paths
from nnjax.interop.nntrainer.section import IniSection, deferred_warnings
from nnjax.interop.nntrainer.syntax import DATA_SECTIONS, Sections, as_name, read_sections

SAVE_KEYS = ("save_path", "save_best_path")


def is_ini(path: Any) -> bool:
    return isinstance(path, str | Path) and Path(path).suffix.lower() == ".ini"


def is_own_key(override: str) -> bool:
    """Whether a `--set` override names a key of nnjax's config, rather than one of an .ini."""
    key = override.partition("=")[0].strip()
    sections = ("data.", "train.", "prune.", "quantize.")
    return key in ("seed", "model.weights") or key.startswith(sections)


def changed_sections(path: Path, overrides: Sequence[str]) -> Sections:
    """Read the sections of an .ini, with `--set` overrides applied."""
    changes = []
    for override in overrides:
        target, equals, value = override.partition("=")
        section, dot, key = as_name(target).rpartition(".")
        if not (equals and dot and key):
            raise NnjaxError(
                f"--set {override}: write it as section.key=value, such as model.epochs=10."
            )
        changes.append((section, key, value))
    return read_sections(path, changes)


def ini_settings(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """The settings of the config that trains an .ini as NNTrainer would."""
    sections = changed_sections(path, overrides)
    with deferred_warnings() as notes:
        data = {part: str(file) for part, file in data_paths(sections, notes).items()}
    ini = _embedded(sections)
    for key in sorted(sections.get("model", {}).keys() & SAVE_KEYS):
        ini["model"][key] = str(path.parent.resolve() / sections["model"][key])
    return {"data": data, "model": {"ini": ini}, "train": {"drop_last": True}}


def with_ini_defaults(
    settings: dict[str, Any], absolute: Callable[[str, str], str]
) -> dict[str, Any]:
    """If the model is an .ini, embed it, and take epochs and batch size from it by default.

    Args:
        absolute: Gives the absolute path for a dotted key and the path under it.
    """
    model, train = settings.get("model"), settings.get("train", {})
    if not (isinstance(model, dict) and isinstance(train, dict)):
        return settings
    if is_ini(model.get("load")) and "ini" not in model:
        path = Path(absolute("model.load", model["load"]))
        with located(path):
            require_file(path, "Its path is relative to the config's folder.")
            model = {**model, "load": None, "ini": _embedded(read_sections(path))}
    if not (isinstance(ini := model.get("ini"), dict) and isinstance(ini.get("model", {}), dict)):
        return settings
    keys = {key: str(value) for key, value in ini.get("model", {}).items()}
    with located("[model]"), deferred_warnings() as notes:
        section = IniSection("model", keys, notes)
        counts = {key: section.integer(key, 1) for key in ("epochs", "batch_size")}
    # The epochs move to train.epochs, which a resumed run may change.
    own = {key: value for key, value in ini.get("model", {}).items() if key != "epochs"}
    model = {**model, "ini": {**ini, "model": own}}
    train = {**counts, **train}
    return {"optimizer": None, **settings, "model": model, "train": train}


def _embedded(sections: Sections) -> dict[str, Any]:
    """Drop the data and save paths, which apply only if the .ini itself is the config."""
    kept = {name: dict(keys) for name, keys in sections.items() if name not in DATA_SECTIONS}
    for key in SAVE_KEYS:
        kept.get("model", {}).pop(key, None)
    return kept
