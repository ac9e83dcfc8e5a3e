"""`nnjax compare`: runs side by side, with the settings that differ and their metrics."""

import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.cli import common
from nnjax.display import DisplayTable

if TYPE_CHECKING:
    from nnjax.config.comparison import RunResult

# The entries of a history that say nothing of how good a model is. Only `--json` has them.
_COUNTERS = ("step", "loss_scale", "unlabelled", "missing", "unseen")


def compare_command(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="RUNS...", help="Run folders, or the folders of sweeps."),
    ],
    sort: Annotated[
        str | None,
        typer.Option(metavar="METRIC", help="List the best run by this metric first."),
    ] = None,
    as_json: common.AsJson = False,
) -> None:
    """Show runs as a table of the settings that differ, and their metrics."""
    from nnjax.config.comparison import best_first, read_runs

    runs = read_runs(folders)
    print_comparison(best_first(runs, sort) if sort else runs, as_json)


def print_comparison(runs: Sequence["RunResult"], as_json: bool) -> None:
    from nnjax.config.comparison import differing_settings, share_validation

    pairs = list(zip(runs, differing_settings(runs), strict=True))
    is_fair = share_validation(runs)
    if as_json:
        listed = [
            {"run": str(r.folder), "finished": r.is_finished, "settings": own, "metrics": r.metrics}
            for r, own in pairs
        ]
        print(json.dumps({"runs": listed, "same_validation": is_fair}))
        return
    names = [str(run.folder) + " (unfinished)" * (not run.is_finished) for run in runs]
    columns = {"run": _without_shared_folder(names)}
    for key in pairs[0][1]:
        columns[key] = _without_shared_folder([_cell(own[key]) for _, own in pairs])
    words = len(columns)
    for name in dict.fromkeys(name for run in runs for name in run.metrics):
        if name.removeprefix("val_") not in _COUNTERS:
            columns.setdefault(name, [_metric(name, run.metrics) for run in runs])
    rows = [{name: cells[i] for name, cells in columns.items()} for i in range(len(runs))]
    notes = [] if is_fair else ["These runs were not all validated on the same examples."]
    if list(pairs[0][1]) == ["data.hold_out"] and all(run.is_finished for run in runs):
        notes = [f"Mean over the held-out groups: {_mean_validation(runs)}"]
    print(DisplayTable(rows, words, notes=notes, verbatim=True).as_text())


def _mean_validation(runs: Sequence["RunResult"]) -> str:
    shared = (name for name in runs[0].metrics if all(name in run.metrics for run in runs))
    names = [name for name in shared if "val_" in name and name[4:] not in _COUNTERS]
    means = {name: statistics.fmean(run.metrics[name] for run in runs) for name in names}
    return ", ".join(f"{name} {_metric(name, means)}" for name in means)


def _metric(name: str, metrics: Mapping[str, float]) -> str | None:
    return common.format_value(name, metrics[name]) if name in metrics else None


def _cell(value: Any) -> Any:
    """A setting as text. A list of layers gets one line for each."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [_cell(item) for item in value]
    if isinstance(value, dict):
        keys = (f"{key}={_text(own)}" for key, own in value.items() if key != "type")
        return " ".join([_text(value.get("type", "")), *keys]).strip()
    return None if value is None else _text(value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_shared_folder(cells: list[Any]) -> list[Any]:
    """Shorten the paths in a column, by the folder that they are all in."""
    folders = [cell.split("/")[:-1] for cell in cells if isinstance(cell, str)]
    levels = zip(*folders, strict=False)
    shared = list(itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    return [cell.split("/", len(shared))[-1] if isinstance(cell, str) else cell for cell in cells]
