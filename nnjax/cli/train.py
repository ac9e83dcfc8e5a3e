"""`nnjax train`."""

from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli.cluster import Coordinator, HostCount, HostIndex, joined
from nnjax.cli.options import AsJson, Budget, ConfigFile, Overrides, Weights, with_budget
from nnjax.cli.printing import print_result, stdout_kept_for_json


def command(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to write.")],
    overrides: Overrides = None,
    budget: Budget = None,
    weights: Weights = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the folder's newest checkpoint.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Discard the run that the folder holds, and replace any file at an .ini's "
            "save_path and save_best_path.",
        ),
    ] = False,
    coordinator: Coordinator = None,
    hosts: HostCount = None,
    host: HostIndex = None,
    as_json: AsJson = False,
) -> None:
    """Train the model of a config, and write it to a run folder."""
    from nnjax.config.reading import read_config
    from nnjax.config.run_folder import train_into
    from nnjax.data.hosts import Hosts
    from nnjax.files import MODEL_FILE

    with joined(coordinator, hosts, host), stdout_kept_for_json(as_json):
        with Hosts.all().together():
            settings = read_config(config, with_budget(overrides, budget), weights)
        run = train_into(out, config, settings, resume=resume, overwrite=overwrite)
    planned = {"peak_bytes": run.plan.peak_bytes} if run.plan else {}
    figures = run.history[-1]
    if run.best_epoch:  # the figures are those of the model that was written
        figures = run.history[run.best_epoch - 1] | {"last_epoch": len(run.history)}
    if not host:
        print_result({**figures, **planned, "model": str(out / MODEL_FILE)}, as_json)
