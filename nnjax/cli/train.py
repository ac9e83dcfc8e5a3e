"""`nnjax train`: from a config to a run folder, or to one for each run of a sweep."""

from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli import common
from nnjax.cli.cluster import Coordinator, HostCount, HostIndex, joined, sharing_errors
from nnjax.cli.compare import print_comparison
from nnjax.filesystem import MODEL_FILE


def train_command(
    config: common.ConfigFile,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The run folder, for the model, metrics and checkpoints."),
    ],
    overrides: common.Overrides = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option(
            "--sweep",
            metavar="KEY=[A,B]",
            help="Train once for each value of a key, into run folders inside --out. Repeat it to "
            "train every combination.",
        ),
    ] = None,
    budget: common.Budget = None,
    weights: common.Weights = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume from the newest checkpoint in the run folder.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Discard any run in the folder, and replace any files at an .ini's save_path "
            "and save_best_path.",
        ),
    ] = False,
    coordinator: Coordinator = None,
    hosts: HostCount = None,
    host: HostIndex = None,
    as_json: common.AsJson = False,
) -> None:
    """Train a config's model, and save it in a run folder."""
    from nnjax.config.grid import read_grid
    from nnjax.config.load import read_config

    overrides = common.with_budget(overrides, budget)
    if sweeps:
        with joined(coordinator, hosts, host), common.stdout_kept_for_json(as_json):
            with sharing_errors(coordinator):
                grid = read_grid(config, sweeps, overrides, weights)
            from nnjax.config.comparison import read_runs
            from nnjax.config.sweep import train_sweep

            folders = train_sweep(out, config, grid, resume=resume, overwrite=overwrite)
        if not host:
            print_comparison(read_runs(folders), as_json)
        return
    with joined(coordinator, hosts, host), common.stdout_kept_for_json(as_json):
        with sharing_errors(coordinator):
            settings = read_config(config, overrides, weights)
        from nnjax.config.run_folder import train_into

        run = train_into(out, config, settings, resume=resume, overwrite=overwrite)
    planned: dict[str, float] = {"peak_bytes": run.plan.peak_bytes} if run.plan else {}
    if threshold := run.model.task.anomaly_threshold:
        planned = {**planned, "anomaly_threshold": threshold}
    metrics = run.history[-1]
    if run.best_epoch:  # report the metrics of the model that was saved
        metrics = run.history[run.best_epoch - 1] | {"last_epoch": len(run.history)}
    if not host:
        common.print_result({**metrics, **planned, "model": str(out / MODEL_FILE)}, as_json)
