"""`nnjax inspect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnjax.cli.options import AsJson, Overrides, TrustCode, Weights
from nnjax.cli.printing import print_result, stdout_kept_for_json
from nnjax.errors import NnjaxError, located

if TYPE_CHECKING:
    from nnjax.nn.model import Model


def command(
    path: Annotated[
        Path,
        typer.Argument(metavar="MODEL_OR_CONFIG", help="A run folder, a model file or a config."),
    ],
    overrides: Overrides = None,
    weights: Weights = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Show a model's layers, shapes, formats and bytes."""
    from nnjax.nn.summary import summarize, summary_table

    with stdout_kept_for_json(as_json):
        summary = summarize(_model(path, overrides or [], weights, trust_code))
    if as_json:
        print_result(summary, as_json)
    else:
        print(summary_table(summary).as_text())


def _model(path: Path, overrides: Sequence[str], weights: Path | None, trust_code: bool) -> "Model":
    from nnjax.config.ini import changed_sections, is_ini, is_own_key
    from nnjax.config.opening import open_model
    from nnjax.config.reading import SUFFIXES, read_config
    from nnjax.config.run_folder import job_of
    from nnjax.interop.nntrainer.model import Ini

    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        if overrides:
            raise NnjaxError(f"{path}: --set changes a config, but this is a model. Leave it out.")
        return open_model(path, weights, trust_code=trust_code)
    if is_ini(path) and path.is_file() and not any(map(is_own_key, overrides)):
        with located(path):  # an .ini gives its own shapes, so it needs no data
            ini = Ini.of(changed_sections(path, overrides))
            return ini.model(ini.read_weights(weights) if weights else None)
    config = read_config(path, overrides, weights)
    with located(path):
        return job_of(config).stored_model()
