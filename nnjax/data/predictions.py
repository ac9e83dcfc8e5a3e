"""A model's outputs as a .npy, .npz or .csv file."""

import dataclasses
import io
import warnings
from pathlib import Path

import jax
import numpy as np

from nnjax.data.predict import predict
from nnjax.data.rounding import require_digits
from nnjax.data.source import Source
from nnjax.data.spreadsheet import as_csv
from nnjax.data.table_source import TableSource
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.formats.targets import find_target
from nnjax.nn.model import Model, output_masks
from nnjax.nn.structure import rewritten
from nnjax.ops.masks import common_mask
from nnjax.receipts import holds_data, was_written_for, would_be_lost, write_with_receipt

_PURPOSE = "predictions"


def write_predictions(
    model: Model,
    source: Source,
    path: Path,
    target: str | None = None,
    overwrite: bool = False,
) -> int:
    """Run the model on every example, write the file, and give the number of examples."""
    with located(path):
        require_choice("kind of output file", path.suffix.lower(), [".npy", ".npz", ".csv"])
        if path.exists() and path.samefile(source.path):
            raise NnjaxError("this is the input file. Give the predictions a name of their own.")
    if not overwrite and holds_data(path) and not was_written_for(_PURPOSE, path):
        raise would_be_lost(path, _PURPOSE)
    find_target(target)
    with located(source.path):
        require_digits(model, source.blurs)
    if model.precision == "float16" and not target:
        source.require_within_float16(model)
    if path.suffix.lower() == ".csv":  # probabilities come from values, and never from codes
        network = rewritten(model.network, lambda _, layer: layer._for_loss())
        model = dataclasses.replace(model, network=network)
    with located(source.path):
        found = predict(model, source.inputs, mask=source.mask, target=target)
    outputs = [_by_row(output, source) for output in jax.tree.leaves(found)]
    is_by_row = isinstance(source, TableSource) and len(outputs[0]) == source.rows
    empty_rows = source.empty_rows() if isinstance(source, TableSource) and is_by_row else []
    if empty_rows and path.suffix.lower() != ".csv":
        warnings.warn(
            f"{source.path}: line {empty_rows[0].line} is empty, so the array has no entry for it. "
            "To have each prediction on the line of its row, write a .csv.",
            stacklevel=2,
        )
    content = io.BytesIO()
    if path.suffix.lower() == ".npz":
        np.savez(content, **{f"output_{i}": output for i, output in enumerate(outputs)})  # type: ignore[arg-type]
    elif len(outputs) > 1:
        raise NnjaxError(f"{path}: the model has {len(outputs)} outputs. Write them to an .npz.")
    elif path.suffix.lower() == ".npy":
        np.save(content, outputs[0])
    else:
        mask = output_masks(model.network, source.inputs, jax.tree.map(np.asarray, source.mask))
        content.write(as_csv(model, outputs[0], common_mask(mask), empty_rows).encode())
    write_with_receipt(path, content.getvalue(), _PURPOSE)
    return len(outputs[0])


def _by_row(output: np.ndarray, source: Source) -> np.ndarray:
    """Windows of a table are taken apart again."""
    if (
        isinstance(source, TableSource)
        and output.ndim > 2
        and output.shape[1] == source.task.window
    ):
        return output.reshape(-1, *output.shape[2:])[: source.rows]
    return output
