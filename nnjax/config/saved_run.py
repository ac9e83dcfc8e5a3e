"""Using a saved model or a finished run: loading it, and finding its loss and its training data.

A model file never names Python code, but a run folder's config can. That code is imported only if
it is needed, and only with `--trust-code`.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nnjax.compress.calibration import Samples
from nnjax.config.data import (
    at_most,
    from_function,
    samples_of,
    source_for,
    training_selection,
    validation_data,
    validation_source,
)
from nnjax.config.load import run_config
from nnjax.config.schema import Config, FileSection
from nnjax.config.user_code import import_all, named_function, names_function
from nnjax.data.dataset import Batch, Dataset
from nnjax.data.float_limits import require_float32_precision
from nnjax.data.sources.file_set import Files
from nnjax.data.sources.registry import find_files
from nnjax.data.sources.source import Selection, Source
from nnjax.data.splitting import held_out_rows, training_rows
from nnjax.errors import NnjaxError, UnregisteredError, listing, located
from nnjax.files import load
from nnjax.filesystem import CONFIG_FILE
from nnjax.formats.registry import FORMATS
from nnjax.interop.nntrainer.model import loss_of
from nnjax.nn.model import Model

_MAX_CALIBRATION_EXAMPLES = 4096


def open_model(
    path: Path, weights: Path | None, *, trust_code: bool, formats: Collection[str] = ()
) -> Model:
    """Load a model, importing its run's code only if a layer or a format is not built in.

    Args:
        formats: The formats that the model is about to be quantised to.
    """
    if lacking := sorted(set(formats) - {*FORMATS, "int16"}):
        _import_code_of(path, trust_code, f"looking for the format {listing(lacking)}")
    try:
        return load(path, weights=weights)
    except UnregisteredError:
        _import_code_of(path, trust_code, "loading a layer or format that nnjax lacks")
    return load(path, weights=weights)


def remembered_loss(path: Path, model: Model, *, trust_code: bool) -> Any:
    """The loss that a model was trained with. A custom loss comes from the run's config."""
    config = run_config(path)
    code = list(filter(names_function, config.train.losses)) if config else []
    _require_trust(path, code, trust_code, "computing the loss", "Or name another with --loss.")
    return config.train.loss if config and code else loss_of(model)


def training_samples(model: Model, folder: Path, *, trust_code: bool = False) -> Samples | None:
    """Calibration inputs from a run's training split, or None if `folder` is not a run."""
    if (config := run_config(folder)) is None:
        return None
    code = filter(names_function, [config.data.train.path])
    _require_trust(folder, code, trust_code, "calibrating", "Or give a file with --calibration.")
    try:
        data = _training_data(model, config)
    except NnjaxError as error:
        raise NnjaxError(
            f"the run's training data cannot be read to calibrate on. Pass --calibration. ({error})"
        ) from None
    if isinstance(data, Dataset):
        data = data.take(training_rows(data.examples, model.task.holdout))
    return at_most(samples_of(data, model), _MAX_CALIBRATION_EXAMPLES)


def readable_training_samples(model: Model, folder: Path, *, trust_code: bool) -> Samples | None:
    """`training_samples`, or None if they cannot be read: for uses where random inputs also do."""
    try:
        return training_samples(model, folder, trust_code=trust_code)
    except NnjaxError:
        return None


def threshold_data(model: Model, folder: Path) -> Dataset | None:
    """The data that a run's autoencoder got its threshold from, if files still hold that."""
    config = run_config(folder) if model.task.anomaly_threshold else None
    if config is None or names_function(config.data.train.path):
        return None
    with contextlib.suppress(NnjaxError), warnings.catch_warnings(action="ignore"):
        if isinstance(file := config.data.validation, FileSection):
            return None if names_function(file.path) else validation_data(config, model, "mse")
        data = _training_data(model, config)
        holdout, size = model.task.holdout, data.examples.size
        if holdout and holdout.size == size and len(held := holdout.rows(size)[1]):
            return data.take(held)
    return None


def validation_examples(
    model: Model, folder: Path, config: Config, trust_code: bool
) -> tuple[Source, np.ndarray | None]:
    """A run's validation data as `model` reads it, and its rows if they are only some of those."""
    data = config.data
    is_apart = isinstance(data.validation, FileSection)
    file = data.validation if isinstance(data.validation, FileSection) else data.train
    if names_function(file.path) or not (data.validation or data.hold_out):
        raise NnjaxError(f"{folder}: this run validated on no files. Name the data to score.")
    files = find_files(file.path)
    if is_apart:
        return validation_source(config, model, files), None
    selection = dataclasses.replace(training_selection(data, files, is_scored=True), shape=None)
    source = source_for(model, files, selection, model.task)
    holdout = open_model(folder, None, trust_code=trust_code).task.holdout
    rows = held_out_rows(Batch(source.inputs, ()), holdout)
    if rows is None or not len(rows):
        raise NnjaxError(
            f"{folder}: the run held out other examples than this model reads from {files.name}. "
            "Restore the data as it was, or name the data to score."
        )
    return source, rows


def file_samples(model: Model, files: Files, selection: Selection) -> Samples:
    """The inputs in data files, to calibrate or verify on."""
    source = _checked_source(model, files, selection)
    return Samples.of(source.inputs, source.mask, model, str(source.path))


def _training_data(model: Model, config: Config) -> Any:
    if names_function(train := config.data.train.path):
        return from_function(train)
    files = find_files(train)
    selection = training_selection(config.data, files, is_scored=True)
    return _weighted_inputs(model, files, dataclasses.replace(selection, shape=None))


def _weighted_inputs(model: Model, files: Files, selection: Selection) -> Dataset:
    """The inputs and sample weights in data files, with zeros in place of their labels."""
    source = _checked_source(model, files, selection)
    with located(source.path):
        weights = source.weights(source.output_shape(model))
    no_labels = np.zeros(len(source.inputs[0]) if weights is None else np.shape(weights))
    data = Dataset.of((source.inputs, no_labels, source.mask, weights), str(source.path))
    return dataclasses.replace(data, groups=source.groups, spans=source.spans)


def _checked_source(model: Model, files: Files, selection: Selection) -> Source:
    source = source_for(model, files, selection, model.task)
    with located(source.path):
        require_float32_precision(model, source.lossy_features)
    return source


def _import_code_of(folder: Path, trust_code: bool, needed_for: str) -> None:
    if config := run_config(folder):
        imports, function = config.model.imports or (), config.model.function
        _require_trust(folder, filter(None, [*imports, function]), trust_code, needed_for)
        import_all(imports)
        if function:
            named_function(function)


def _require_trust(
    folder: Path, code: Iterable[str], trust_code: bool, needed_for: str, instead: str = ""
) -> None:
    """Raise unless `--trust-code` was passed, since a run folder may come from anyone.

    Args:
        code: The files, modules or functions that are about to be imported.
        instead: A sentence that says how to do without them.
    """
    if (named := list(dict.fromkeys(code))) and not trust_code:
        raise NnjaxError(
            f"{folder / CONFIG_FILE}: {needed_for} would run the Python code in {listing(named)}. "
            f"Pass --trust-code if you trust that code. {instead}".rstrip()
        )
