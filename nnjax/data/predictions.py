"""A model's outputs as a .npy, .npz or .csv file."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax.atomic import write_atomically
from nnjax.data.categories import MONTH
from nnjax.data.source import Source
from nnjax.data.table_source import TableSource
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.formats.targets import find_target
from nnjax.nn.model import Model, output_masks
from nnjax.nn.structure import rewritten
from nnjax.ops.masks import common_mask, covers

_BATCH_SIZE = 256

# What a spreadsheet would run as a formula, or turn into a number, a date or a time.
_REINTERPRETED = re.compile(
    rf"\s*[-=+@'\t\r\uff0b\uff0d\uff1d\uff20].*|(?=.*\d)([-\d\s.,:/%$()]+(e[+-]?\d+|[ap]m)?"
    rf"|[-\d ]*{MONTH}[-\d ]*)",
    re.IGNORECASE | re.DOTALL,
)
_SHOWN_AS_WRITTEN = re.compile(r"-?(0|[1-9]\d{0,10})(\.0|\.\d{0,3}[1-9])?")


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
        content.write(_as_csv(model, outputs[0], common_mask(mask)).encode())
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


def _as_csv(model: Model, outputs: np.ndarray, mask: Any) -> str:
    is_one_row = outputs.ndim == 1 or (outputs.shape[1:-1] == (1, 1) and mask is None)
    outputs = outputs.reshape(len(outputs), -1) if is_one_row else outputs
    real = np.ones(outputs.shape[:-1], bool)
    if mask is not None and covers(mask, real):
        real &= np.asarray(mask).reshape(mask.shape + (1,) * (real.ndim - mask.ndim))
    places: Any = np.argwhere(real).T if real.ndim > 1 else []
    place_names = ["example", "step", *(f"axis_{axis}" for axis in range(2, real.ndim))][
        : len(places)
    ]
    names, columns = _columns(model, outputs[real])
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, [*place_names, *names]))
    writer.writerows(zip(*places, *columns, strict=True))
    return text.getvalue()


def _columns(model: Model, outputs: np.ndarray) -> tuple[Sequence[str], Sequence[Any]]:
    """For a classifier, the likeliest class and each one's probability; else the outputs."""
    task, width = model.task, outputs.shape[1]
    binary = task.loss == "binary_cross_entropy" or (bool(task.classes) and width == 1)
    if not (binary or task.classes or task.loss == "cross_entropy"):
        names = task.label if len(task.label) == width else [f"output_{i}" for i in range(width)]
        return names, list(outputs.T)
    if model.network._without_activation()[1] != ("sigmoid" if binary else "softmax"):
        outputs = np.asarray(jax.nn.sigmoid(outputs) if binary else jax.nn.softmax(outputs))
    if binary and width > 1:
        return [
            f"p({name})" for name in (task.label if len(task.label) == width else range(width))
        ], list(outputs.T)
    probabilities = np.concatenate([1 - outputs, outputs], axis=1) if binary else outputs
    classes = task.classes or tuple(map(str, range(probabilities.shape[1])))
    probabilities = probabilities[:, : len(classes)]
    predictions = np.array([_as_text(name) for name in classes])[probabilities.argmax(1)]
    return ["prediction", *(f"p({name})" for name in classes)], [predictions, *probabilities.T]


def _as_text(name: str) -> str:
    """A leading apostrophe keeps a name text in a spreadsheet."""
    is_at_risk = _REINTERPRETED.fullmatch(name) and not _SHOWN_AS_WRITTEN.fullmatch(name)
    return f"'{name}" if is_at_risk else name
