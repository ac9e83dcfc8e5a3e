"""`nnjax inspect` and `nnjax plan`: describing a model or its training without running it."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.cli import common, conversion, learning
from nnjax.display import printable
from nnjax.errors import NnjaxError, located

if TYPE_CHECKING:
    from nnjax.compress.calibration import Samples
    from nnjax.nn.model import Model

_CALIBRATION_EXAMPLES = 128  # sizes hardly depend on the ranges


def inspect_command(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL_OR_CONFIG", help="A run folder, a model file or a config file."
        ),
    ],
    board: Annotated[
        str | None,
        typer.Option(
            help="Show the RAM, flash, multiply-adds and instructions of the model as plain C, by "
            f"layer: on {common.BOARD_NAMES}."
        ),
    ] = None,
    ram: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="With --board, fail if the model needs more RAM, such as 64KB. A KB is "
            "1,024 bytes.",
        ),
    ] = None,
    flash: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="With --board, fail if the model needs more flash."),
    ] = None,
    formats: conversion.Formats = None,
    scales: conversion.Scales = None,
    io: conversion.Io = None,
    streaming: conversion.Streaming = False,
    hop: conversion.Hop = None,
    learn: learning.Learn = None,
    optimizer: learning.Optimizer = None,
    momentum: learning.Momentum = None,
    loss: learning.Loss = None,
    overrides: common.Overrides = None,
    weights: common.Weights = None,
    trust_code: common.TrustCode = False,
    as_json: common.AsJson = False,
) -> None:
    """Show a model's layers, shapes, weight formats and sizes, or whether it fits a board."""
    table = conversion.parse_formats(formats, scales, streaming, hop)
    limits = _parse_size("--ram", ram), _parse_size("--flash", flash)
    lessons = learning.options(learn, optimizer, None, momentum, loss)
    if board is None and (ram or flash):
        raise NnjaxError("--ram and --flash need a board. Add one, such as --board cortex-m4.")
    if board is None and lessons:
        raise NnjaxError("--learn needs a board. Add one, such as --board cortex-m4.")
    if board is not None:
        from nnjax.interop.c.boards import microcontroller_named

        microcontroller_named(board)
    with common.stdout_kept_for_json(as_json):
        model, samples = _load_model(path, overrides or [], weights, trust_code, board is not None)
        if conversion.is_needed(model, table, scales):
            data = _calibration(model, samples) if conversion.calibrated_formats(table) else None
            model = conversion.quantized(model, table, data, scales=scales, target=board and "tflm")
        if streaming:
            from nnjax.graph.streaming.model import streaming as to_step

            model = to_step(model, hop=hop)[0]
        with located(path):
            result, text = (
                _on_board(model, io, board, *limits, **lessons) if board else _summary(model, io)
            )
    print(json.dumps(result) if as_json else text)
    for excess in result.get("excesses", ()):
        print(f"error: {printable(excess)}", file=sys.stderr)
    if result.get("excesses"):
        raise typer.Exit(1)


def plan_command(
    config: common.ConfigFile,
    overrides: common.Overrides = None,
    budget: common.Budget = None,
    weights: common.Weights = None,
    as_json: common.AsJson = False,
) -> None:
    """Estimate training's memory, without running a step."""
    from nnjax.config.load import read_config

    with common.stdout_kept_for_json(as_json):
        settings = read_config(config, common.with_budget(overrides, budget), weights)
        from nnjax.config.run_folder import build_job

        with located(config):
            plan = build_job(settings).plan()
    totals = {f"{part}_bytes": size for part, size in plan.totals.items()}
    print(json.dumps(dataclasses.asdict(plan) | totals) if as_json else plan)


def _summary(model: "Model", io: str | None) -> tuple[dict[str, Any], str]:
    from nnjax.nn.model import summarize
    from nnjax.nn.summary import summary_table

    if io is not None:
        from nnjax.interop.tflite.exporter.files import with_io

        model = with_io(model, io)
    summary = summarize(model)
    return summary, summary_table(summary).as_text()


def _on_board(
    model: "Model", io: str | None, board: str, ram: int | None, flash: int | None, **lessons: Any
) -> tuple[dict[str, Any], str]:
    from nnjax.interop.c.export import to_c
    from nnjax.interop.c.footprint import footprint

    found = footprint(to_c(model, "model", io=io, **lessons), board)
    if ram is None and flash is None:
        return found.as_json(), str(found)
    excesses = list(found.excesses(ram, flash))
    verdict = "It does not fit." if excesses else "It fits."
    return found.as_json() | {"fits": not excesses, "excesses": excesses}, f"{found}\n{verdict}"


def _parse_size(flag: str, text: str | None) -> int | None:
    """Read a size as microcontrollers' data sheets give it, in powers of 1,024."""
    if text is None:
        return None
    size = re.fullmatch(
        r"(\d{1,12}(?:\.\d+)?) *(?:([km])i?)?b?", text.lower().replace("_", "").strip()
    )
    if size is None:
        raise NnjaxError(f"{flag} must be a size, such as 20000, 64KB or 1MB; got {text!r}.")
    return int(float(size[1]) * {None: 1, "k": 2**10, "m": 2**20}[size[2]])


def _calibration(model: "Model", samples: Callable[[], "Samples | None"]) -> "Samples":
    """Some of the training inputs, or random ones for a model that has no data."""
    from nnjax.compress.calibration import Samples
    from nnjax.config.data import at_most
    from nnjax.interop.tflite.exporter.verification import random_inputs

    if found := samples():
        return at_most(found, _CALIBRATION_EXAMPLES)
    whole = dataclasses.replace(model, task=dataclasses.replace(model.task, lengths=None))
    return Samples(model.example.structure.unflatten(random_inputs(whole, _CALIBRATION_EXAMPLES)))


def _load_model(
    path: Path, overrides: Sequence[str], weights: Path | None, trust_code: bool, for_board: bool
) -> tuple["Model", Callable[[], "Samples | None"]]:
    """Load a model, or build the one that a config would train, in its final formats.

    The function that comes with it reads its training inputs, if it has any.
    """
    from nnjax.config.ini import changed_sections, is_ini, is_own_key
    from nnjax.config.load import SUFFIXES, read_config

    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        from nnjax.config.saved_run import open_model, readable_training_samples

        if overrides:
            raise NnjaxError(f"{path}: --set changes a config, but this is a model. Leave it out.")
        model = open_model(path, weights, trust_code=trust_code)
        return model, lambda: readable_training_samples(model, path, trust_code=trust_code)
    if is_ini(path) and path.is_file() and not any(map(is_own_key, overrides)):
        from nnjax.interop.nntrainer.model import Ini

        with located(path):  # an .ini gives its own shapes, so it needs no data
            ini = Ini.of(changed_sections(path, overrides))
            model = ini.model(ini.read_weights(weights) if weights else None)
        return _as_if_trained(model) if for_board and not weights else model, lambda: None
    config = read_config(path, overrides, weights)
    from nnjax.config.compression import with_model
    from nnjax.config.data import samples_of
    from nnjax.config.run_folder import build_job

    with located(path):
        job = build_job(config)
        model = (with_model(job, _as_if_trained(job.model)) if for_board else job).stored_model()
    return model, lambda: samples_of(job.parts()[0], model)


def _as_if_trained(model: "Model") -> "Model":
    from nnjax.interop.c.footprint import as_if_trained

    return as_if_trained(model)
