"""`nnjax plan`."""

import dataclasses

from nnjax.cli.options import AsJson, Budget, ConfigFile, Overrides, Weights, with_budget
from nnjax.cli.printing import print_result, stdout_kept_for_json
from nnjax.errors import located


def command(
    config: ConfigFile,
    overrides: Overrides = None,
    budget: Budget = None,
    weights: Weights = None,
    as_json: AsJson = False,
) -> None:
    """Show the memory that training will take, before any step is run."""
    from nnjax.config.reading import read_config
    from nnjax.config.run_folder import job_of

    with stdout_kept_for_json(as_json):
        settings = read_config(config, with_budget(overrides, budget), weights)
        with located(config):
            plan = job_of(settings).plan()
    if as_json:
        totals = {f"{part}_bytes": size for part, size in plan.totals.items()}
        print_result(dataclasses.asdict(plan) | totals, as_json)
    else:
        print(plan)
