"""`nnjax new`: a starter project."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli.common import AsJson, print_result
from nnjax.errors import NnjaxError
from nnjax.filesystem import writing


def new_command(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The folder to write to. Existing files are never replaced."
        ),
    ],
    data: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="PATH",
            help="Write a config for this data: a file, a folder, a glob or a path template. "
            "Default: a small set of digits, which is written too.",
        ),
    ] = None,
    label: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column, array or field of the template to predict. Default: inferred.",
        ),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(
            min=1, max=2**31 - 1, help="The rows or samples in one example. Default: inferred."
        ),
    ] = None,
    horizon: Annotated[
        int | None,
        typer.Option(min=1, max=2**31 - 1, help="Forecast the label this many rows ahead."),
    ] = None,
    autoencoder: Annotated[
        bool,
        typer.Option("--autoencoder", help="Use no label, and learn to detect unusual data."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a starter config, for your own data or for an example, ready to train."""
    run = _unused(folder, "run")
    if data is None:
        if label or window or horizon or autoencoder:
            raise NnjaxError("these flags describe your own data. Name it with --from.")
        config, digits = folder / "digits.toml", folder / "digits.csv"
        starter = resources.files("nnjax.cli") / "starter"
        contents = {path: (starter / path.name).read_bytes() for path in (config, digits)}
        result = {"config": str(config), "data": str(digits), "next": _train_command(config, run)}
    else:
        _require_free(config := folder / "config.toml")
        from nnjax.starter.config import config_text, survey_data
        from nnjax.starter.survey import Request

        survey = survey_data(data, Request(label, window, horizon, autoencoder))
        contents = {config: config_text(survey, folder).encode()}
        source, file, c_file = map(
            _as_argument, (run, _unused(folder, "model", ".tflite"), _unused(folder, "model", ".c"))
        )
        flags = "--format", "int8", "--verify"
        result = {
            "config": str(config),
            "data": survey.description,
            "label": survey.goal.description,
            "next": _train_command(config, run),
            "then": shlex.join(["nnjax", "export", source, file, *flags]),
            "score": shlex.join(["nnjax", "eval", file, source]),
            "for_c": shlex.join(["nnjax", "export", source, c_file, *flags]),
        }
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    _create_all(contents)
    print_result(result, as_json)


def _train_command(config: Path, run: Path) -> str:
    return shlex.join(["nnjax", "train", _as_argument(config), "--out", _as_argument(run)])


def _require_free(path: Path) -> None:
    if os.path.lexists(path):
        raise NnjaxError(f"{path} exists already. Move it, or choose another folder.")


def _create_all(contents: Mapping[Path, bytes]) -> None:
    """Create every file, or none."""
    with contextlib.ExitStack() as undo:
        for path, content in contents.items():
            _require_free(path)
            with writing(path), path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(content)
        undo.pop_all()


def _unused(folder: Path, stem: str, suffix: str = "") -> Path:
    names = itertools.chain([stem + suffix], (f"{stem}_{i}{suffix}" for i in itertools.count(2)))
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def _as_argument(path: Path) -> str:
    """Write a path so that it cannot be mistaken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
