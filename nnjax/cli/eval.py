"""`nnjax eval`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli.cluster import Coordinator, HostCount, HostIndex, joined
from nnjax.cli.options import (
    AsJson,
    Inputs,
    Lengths,
    ModelPath,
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
        Path, typer.Argument(metavar="DATA", help="A table, or an .npz, .npy, IDX or .dat file.")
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
    target: Target = None,
    weights: Weights = None,
    coordinator: Coordinator = None,
    hosts: HostCount = None,
    host: HostIndex = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss and accuracy on labelled data."""
    from nnjax.config.losses import named_loss, remembered_loss
    from nnjax.config.opening import open_model
    from nnjax.config.sources import source_for
    from nnjax.data.hosts import Hosts
    from nnjax.train.evaluate import evaluate

    with joined(coordinator, hosts, host), stdout_kept_for_json(as_json):
        with Hosts.all().together():
            model = open_model(model_path, weights, trust_code=trust_code)
            warn_if_untrained(model_path, weights)
            chosen = named_loss(
                loss.split(",")
                if loss
                else remembered_loss(model_path, model, trust_code=trust_code)
            )
            scored = dataclasses.replace(selection(inputs, label, lengths, data), is_scored=True)
            source = source_for(model, data, scored, model.task)
            if model.precision == "float16" and not target:
                source.require_within_float16(model)
            dataset, _ = source.labelled(model, chosen if isinstance(chosen, str) else None)
        result = evaluate(model, dataset, loss=chosen, target=target)
    arrays = {"inputs": ",".join(source.task.inputs)} if source.task.inputs else {}
    if not host:
        print_result({**result, **source.counts, **arrays}, as_json)
