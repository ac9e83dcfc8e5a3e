"""A model's outputs as a .npy, .npz or .csv file."""

import dataclasses
import io
from pathlib import Path

import jax
import numpy as np

from nnjax.atomic import write_atomically
from nnjax.data.source import Source
from nnjax.data.spreadsheet import as_csv
from nnjax.data.table_source import TableSource
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.formats.targets import find_target
from nnjax.nn.model import Model, output_masks
from nnjax.nn.structure import rewritten
from nnjax.ops.masks import common_mask

_BATCH_SIZE = 256


def write_predictions(
    model: Model,
    source: Source,
    path: Path,
    batch_size: int | None = None,
    target: str | None = None,
) -> int:
    """Run the model on every example, write the file, and give the number of examples."""
    with located(path):
        require_choice("kind of output file", path.suffix.lower(), [".npy", ".npz", ".csv"])
        if path.exists() and path.samefile(source.path):
            raise NnjaxError("this is the input file. Give the predictions a name of their own.")
    find_target(target)
    if isinstance(source, TableSource):
        source.warn_of_empty_rows()
    if model.precision == "float16" and not target:
        source.require_within_float16(model)
    if path.suffix.lower() == ".csv":  # probabilities come from values, and never from codes
        network = rewritten(model.network, lambda _, layer: layer._for_loss())
        model = dataclasses.replace(model, network=network)
    with located(source.path):
        outputs = _outputs(model, source, batch_size or _BATCH_SIZE, target)
    content = io.BytesIO()
    if path.suffix.lower() == ".npz":
        np.savez(content, **{f"output_{i}": output for i, output in enumerate(outputs)})  # type: ignore[arg-type]
    elif len(outputs) > 1:
        raise NnjaxError(f"{path}: the model has {len(outputs)} outputs. Write them to an .npz.")
    elif path.suffix.lower() == ".npy":
        np.save(content, outputs[0])
    else:
        mask = output_masks(model.network, source.inputs, jax.tree.map(np.asarray, source.mask))
        content.write(as_csv(model, outputs[0], common_mask(mask)).encode())
    write_atomically(path, content.getvalue())
    return len(outputs[0])


def _outputs(model: Model, source: Source, batch_size: int, target: str | None) -> list[np.ndarray]:
    def of_batch(start: int) -> list[np.ndarray]:
        inputs, mask = jax.tree.map(
            lambda x: x[start : start + batch_size], (source.inputs, source.mask)
        )
        return jax.device_get(jax.tree.leaves(model(*inputs, mask=mask, target=target)))

    batches = map(of_batch, range(0, len(source.inputs[0]), batch_size))
    return [_by_row(np.concatenate(parts), model, source) for parts in zip(*batches, strict=True)]


def _by_row(output: np.ndarray, model: Model, source: Source) -> np.ndarray:
    """Windows of a table are taken apart again."""
    for row in np.flatnonzero(~np.isfinite(output.reshape(len(output), -1)).all(1))[:1]:
        raise NnjaxError(
            f"example {row} gives outputs that are not finite in {model.precision}. "
            "Check it for values far outside those seen in training."
        )
    if (
        isinstance(source, TableSource)
        and output.ndim > 2
        and output.shape[1] == source.task.window
    ):
        return output.reshape(-1, *output.shape[2:])[: source.rows]
    return output
