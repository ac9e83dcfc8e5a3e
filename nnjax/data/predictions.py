"""Writing a model's outputs to a .npy, .npz or .csv file."""

import csv
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax.data.anomalies import anomaly_scores, are_anomalies
from nnjax.data.float_limits import require_float32_precision
from nnjax.data.predict import predict
from nnjax.data.sources.source import Source
from nnjax.data.tables.categories import MONTH
from nnjax.data.tables.table import EmptyRow
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.filesystem import holds_data, overwrite_error, was_written_for, write_with_receipt
from nnjax.nn.layer import final_activation
from nnjax.nn.model import Model, output_masks
from nnjax.nn.quantized.layer import with_float_outputs
from nnjax.ops.masks import common_mask, outside_padding
from nnjax.targets.runtimes import find_target

_PURPOSE = "predictions"
_PLURALS = {"anomaly": "anomalies", "ahead": "ahead"}
# What a spreadsheet would run as a formula, or turn into a number, a date or a time.
_REINTERPRETED = re.compile(
    rf"\s*[-=+@'\t\r\uff0b\uff0d\uff1d\uff20].*|(?=.*\d)([-\d\s.,:/%$()]+(e[+-]?\d+|[ap]m)?"
    rf"|[-\d ]*{MONTH}[-\d ]*)",
    re.IGNORECASE | re.DOTALL,
)
_SHOWN_AS_WRITTEN = re.compile(r"-?(0|[1-9]\d{0,10})(\.0|\.\d{0,3}[1-9])?")


def write_predictions(
    model: Model, source: Source, path: Path, target: str | None = None, overwrite: bool = False
) -> int:
    """Run the model on every example, write the file, and return the number of examples."""
    suffix = path.suffix.lower()
    with located(path):
        require_choice("kind of output file", suffix, [".npy", ".npz", ".csv"])
        if path.exists() and any(map(path.samefile, source.files.paths)):
            raise NnjaxError("this is the input file. Give the predictions a name of their own.")
    if not overwrite and holds_data(path) and not was_written_for(_PURPOSE, path):
        raise overwrite_error(path, _PURPOSE)
    find_target(target)
    if suffix == ".csv":  # probabilities are computed from dequantised outputs
        model = dataclasses.replace(model, network=with_float_outputs(model.network))
    is_detecting = bool(model.task.anomaly_quantile) and suffix != ".npy"
    with source.locating_errors():
        # `predict` cannot make this check, as it sees only the rounded values.
        require_float32_precision(model, source.lossy_features)
        verdicts = _verdicts(model, source, target) if is_detecting else {}
        if verdicts and suffix == ".csv":
            found = verdicts["score"]
        else:
            found = predict(model, source.inputs, mask=source.mask, target=target)
    outputs, (origins, *_) = zip(*map(source.placed, jax.tree.leaves(found)), strict=True)
    empty_rows = source.empty_rows(len(outputs[0]))
    if empty_rows and suffix != ".csv":
        warnings.warn(
            f"{source.path}: line {empty_rows[0].line} is empty, so the array has no entry for it. "
            "To have each prediction on the line of its row, write a .csv.",
            stacklevel=2,
        )
    content = io.BytesIO()
    if suffix == ".npz":
        named = {f"output_{i}": output for i, output in enumerate(outputs)}
        named |= {_PLURALS.get(name, f"{name}s"): own for name, own in (origins | verdicts).items()}
        np.savez(content, **named)
    elif len(outputs) > 1:
        raise NnjaxError(f"{path}: the model has {len(outputs)} outputs. Write them to an .npz.")
    elif suffix == ".npy":
        np.save(content, outputs[0])
    else:
        mask = _step_mask(model, source) if outputs[0].ndim > 2 else None
        text = _as_csv(model, outputs[0], mask, origins, empty_rows, verdicts)
        content.write(text.encode())
    write_with_receipt(path, content.getvalue(), _PURPOSE)
    return len(outputs[0])


def _verdicts(model: Model, source: Source, target: str | None) -> dict[str, np.ndarray]:
    """An autoencoder's `score` for each example, and 1 where that is an `anomaly`."""
    scores = anomaly_scores(model, source.inputs, source.mask, target)
    return {"score": scores, "anomaly": are_anomalies(model, scores).astype(np.uint8)}


def _step_mask(model: Model, source: Source) -> Any:
    mask = jax.tree.map(np.asarray, source.mask)
    return common_mask(output_masks(model.network, source.inputs, mask))


def _as_csv(
    model: Model,
    outputs: np.ndarray,
    mask: Any,
    origins: Mapping[str, np.ndarray],
    empty_rows: Sequence[EmptyRow],
    verdicts: Mapping[str, np.ndarray],
) -> str:
    """Format outputs, or an autoencoder's `verdicts` on them, as CSV.

    The input's `empty_rows` are kept, so that the two files line up.
    """
    is_one_row = outputs.ndim == 1 or (outputs.shape[1:-1] == (1, 1) and mask is None)
    outputs = outputs.reshape(len(outputs), -1) if is_one_row else outputs
    real = outside_padding(np.ones(outputs.shape[:-1], bool), mask)
    places: Any = np.argwhere(real).T if real.ndim > 1 else []
    place_names = [("example", "step")[i] if i < 2 else f"axis_{i}" for i in range(len(places))]
    names, columns = (
        zip(*verdicts.items(), strict=True) if verdicts else _columns(model, outputs[real])
    )
    if origins:
        examples = np.nonzero(real)[0]
        cells = {name: own[examples].tolist() for name, own in origins.items()}
        places = [*(map(_as_text, x) if n == "file" else x for n, x in cells.items()), *places[1:]]
        place_names = [*origins, *place_names[1:]]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, [*place_names, *names]))
    rows, written = zip(*places, *columns, strict=True), 0
    for empty in () if place_names else empty_rows:
        writer.writerows(itertools.islice(rows, empty.rows_above - written))
        # Readers such as pandas skip a blank line and keep empty cells, in both files alike.
        writer.writerow([""] * len(names) if empty.has_cells else [])
        written = empty.rows_above
    writer.writerows(rows)
    return text.getvalue()


def _columns(model: Model, outputs: np.ndarray) -> tuple[Sequence[str], Sequence[Any]]:
    """The names and values of the columns: a classifier's class and probabilities, or outputs."""
    task, width = model.task, outputs.shape[1]
    binary = task.loss == "binary_cross_entropy" or (bool(task.classes) and width == 1)
    if not (binary or task.classes or task.loss == "cross_entropy"):
        names = task.label if len(task.label) == width else [f"output_{i}" for i in range(width)]
        return names, list(outputs.T)
    if final_activation(model.network) != ("sigmoid" if binary else "softmax"):
        outputs = np.asarray(jax.nn.sigmoid(outputs) if binary else jax.nn.softmax(outputs))
    if binary and width > 1:
        labels = next(own for own in (task.label, task.classes, range(width)) if len(own) == width)
        return [f"p({label})" for label in labels], list(outputs.T)
    probabilities = np.concatenate([1 - outputs, outputs], axis=1) if binary else outputs
    classes = task.classes or tuple(map(str, range(probabilities.shape[1])))
    probabilities = probabilities[:, : len(classes)]
    predictions = np.array([_as_text(name) for name in classes])[probabilities.argmax(1)]
    return ["prediction", *(f"p({name})" for name in classes)], [predictions, *probabilities.T]


def _as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would not show as it is written."""
    is_at_risk = _REINTERPRETED.fullmatch(name) and not _SHOWN_AS_WRITTEN.fullmatch(name)
    return f"'{name}" if is_at_risk else name
