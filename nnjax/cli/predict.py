"""`nnjax predict`."""

from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli.options import (
    AsJson,
    Inputs,
    Lengths,
    ModelPath,
    print_result,
    selection,
    stdout_kept_for_json,
)


def command(
    model_path: ModelPath,
    data: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, or an .npz, .npy or IDX file.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="A .npy for the output, an .npz for several, or a .csv for classes.",
        ),
    ],
    inputs: Inputs = None,
    lengths: Lengths = None,
    as_json: AsJson = False,
) -> None:
    """Write a model's outputs for new data."""
    from nnjax.config.run_folder import open_run
    from nnjax.data.predictions import write_predictions
    from nnjax.data.readers import open_source

    with stdout_kept_for_json(as_json):
        model, _ = open_run(model_path)
        source = open_source(data, selection(inputs, None, lengths, data), model.task)
        rows = write_predictions(model, source, out)
    print_result({"rows": rows, "out": str(out)}, as_json)
