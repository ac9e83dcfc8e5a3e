"""`nnjax eval`."""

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
        Path, typer.Argument(metavar="DATA", help="A table, or an .npz, .npy or IDX file.")
    ],
    inputs: Inputs = None,
    label: Annotated[
        str | None, typer.Option(help="The label's column, array or file. Default: as in training.")
    ] = None,
    lengths: Lengths = None,
    loss: Annotated[
        str | None,
        typer.Option(
            help="A loss's name or file.py:function; for several outputs, one for each, separated "
            "by commas. Default: as in training."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss and accuracy on labelled data."""
    from nnjax.config.job import named_loss
    from nnjax.config.run_folder import open_run
    from nnjax.data.readers import open_source
    from nnjax.train.evaluate import evaluate

    with stdout_kept_for_json(as_json):
        model, remembered_loss = open_run(model_path)
        chosen = named_loss(loss.split(",") if loss else remembered_loss)
        source = open_source(data, selection(inputs, label, lengths, data), model.task)
        dataset, _ = source.labelled(model, chosen if isinstance(chosen, str) else None)
        result = evaluate(model, dataset, loss=chosen)
    arrays = {"inputs": ",".join(source.task.inputs)} if source.task.inputs else {}
    print_result({**result, **arrays}, as_json)
