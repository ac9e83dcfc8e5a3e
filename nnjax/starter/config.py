"""From a path to the text of a commented config."""

import math
import os
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from nnjax.data.sources.arrays import ArraySource
from nnjax.data.sources.pictures import PictureSource
from nnjax.data.sources.registry import find_files, open_source, source_class
from nnjax.data.sources.sound import SoundSource
from nnjax.data.sources.source import Selection, Source
from nnjax.errors import NnjaxError, located
from nnjax.starter.arrays import survey_arrays
from nnjax.starter.folders import Arrangement
from nnjax.starter.media import survey_pictures, survey_sound
from nnjax.starter.networks import layers_for
from nnjax.starter.survey import Request, Setting, Survey
from nnjax.starter.tables import survey_tables

# Training takes about this many steps, within the bounds on epochs.
_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 1500, 5, 200
_IMBALANCE = 5
_COMMENT_COLUMN, _WIDTH = 26, 100


def survey_data(path: Path, request: Request) -> Survey:
    """Look at a file, a folder, a glob or a path template."""
    if request.autoencoder and (request.label or request.horizon):
        raise NnjaxError("an autoencoder has no label. Leave out --label and --horizon, or it.")
    files = find_files(path)
    kind = source_class(files)
    if kind is Source:
        open_source(files, Selection())  # which lists the kinds that it reads
    # Training gives the warnings that matter.
    with located(path), warnings.catch_warnings(action="ignore"):
        if issubclass(kind, ArraySource):
            return survey_arrays(files, request)
        surveys: dict[type[Source], Any] = {
            SoundSource: survey_sound,
            PictureSource: survey_pictures,
        }
        if survey := survey_tables if kind.has_columns else surveys.get(kind):
            return survey(Arrangement.of(path, files), request)
        raise NnjaxError("such a file does not say what shape its examples have. Write its config.")


def config_text(survey: Survey, folder: Path) -> str:
    """The TOML of a config that is to be saved in `folder`."""
    data = list(survey.data)
    if not survey.goal.outputs:
        target = "the log-mel features" if survey.kind == "sound" else "the input"
        data.append(Setting("autoencoder", True, f"the layers learn to give back {target}"))
    data.append(Setting("standardize", True, "fitted on the training side, and part of the model"))
    introduction = (
        f"The data: {survey.description}.",
        f"The label: {survey.goal.description.rstrip('.')}.",
        "A relative path starts from this file's folder.",
        "Any key can also be changed for one run: nnjax train ... --set train.epochs=5",
    )
    wrapped = (textwrap.wrap(_printable(text), _WIDTH - 2) for text in introduction)
    layers = (
        _line(f"{_value(line.settings, folder)},", line.comment, line.is_set, "  ")
        for line in layers_for(survey)
    )
    optimizer = [
        Setting("type", "adam"),
        Setting("learning_rate", 3e-3),
        Setting("schedule", "cosine", "it falls to 0 over the run"),
    ]
    parts = (
        [f"# {line}" for lines in wrapped for line in lines],
        ["seed = 0"],
        _section("data", data, folder),
        ["[model]", "layers = [", *layers, "]"],
        _section("optimizer", optimizer, folder),
        _section("train", [*_training(survey), *survey.train], folder),
    )
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def _training(survey: Survey) -> Iterator[Setting]:
    goal, batch_size = survey.goal, 32 if survey.examples >= 256 else 8
    epochs = math.ceil(_STEPS * batch_size / max(survey.examples, 1))
    yield Setting("loss", goal.loss)
    yield Setting("epochs", min(max(epochs, _MIN_EPOCHS), _MAX_EPOCHS))
    yield Setting("batch_size", batch_size)
    if goal.outputs and not goal.has_classes:
        yield Setting("metrics", ["mae", "r2"])
    if goal.class_sizes and max(goal.class_sizes) > _IMBALANCE * min(
        filter(None, goal.class_sizes)
    ):
        yield Setting("metrics", ["f1"], "some classes are rare, so accuracy says little")
        yield Setting("class_weight", "balanced", "set this if they matter as much", is_set=False)


def _section(name: str, settings: Sequence[Setting], folder: Path) -> list[str]:
    lines = (
        _line(f"{key} = {_value(value, folder)}", comment, is_set)
        for key, value, comment, is_set in settings
    )
    return [f"[{name}]", *lines]


def _line(code: str, comment: str, is_set: bool, indent: str = "") -> str:
    code = indent + (code if is_set else f"# {code}")
    return f"{code:<{_COMMENT_COLUMN}}  # {_printable(comment)}" if comment else code


def _value(value: Any, folder: Path) -> str:
    """A value as TOML on one line."""
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_value(own, folder)}' for key, own in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value(own, folder) for own in value)}]"
    value = _path_from(folder, value) if isinstance(value, Path) else value
    return tomli_w.dumps({"": value}).partition(" = ")[2].removesuffix("\n")


def _path_from(folder: Path, path: Path) -> str:
    """A path for a config in `folder`: relative if it is near, so that both can move together."""
    real = Path(os.path.realpath(path.parent), path.name)
    relative = os.path.relpath(real, os.path.realpath(folder))
    text = str(real) if relative.startswith("../../../") else relative
    if os.fsencode(text).decode(errors="replace") != text:
        raise NnjaxError(f"{path}: a config is UTF-8, and this path is not. Rename it.")
    return f"./{text}" if text.startswith("~") else text


def _printable(text: str) -> str:
    """Escape line breaks and the like, which would end a comment."""
    return "".join(own if own.isprintable() else repr(own)[1:-1] for own in text)
