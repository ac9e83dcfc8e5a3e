"""`nnjax predict`."""

from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli.options import (
    AsJson,
    Inputs,
    Lengths,
    ModelPath,
    Overwrite,
    Target,
    TrustCode,
    Weights,
    selection,
    warn_if_untrained,
)
from nnjax.cli.printing import print_result, stdout_kept_for_json


def command(
    model_path: ModelPath,
    data: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, or an .npz, .npy, IDX or .dat file.")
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
    target: Target = None,
    weights: Weights = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Write a model's outputs for new data."""
    from nnjax.config.opening import open_model
    from nnjax.config.sources import source_for
    from nnjax.data.predictions import write_predictions

    with stdout_kept_for_json(as_json):
        model = open_model(model_path, weights, trust_code=trust_code)
        warn_if_untrained(model_path, weights)
        source = source_for(model, data, selection(inputs, None, lengths, data), model.task)
        rows = write_predictions(model, source, out, target, overwrite)
    print_result({"rows": rows, **source.counts, "out": str(out)}, as_json)
