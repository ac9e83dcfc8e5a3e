"""Reading the data that [data] or a command names: a file, or the result of a Python function."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.compress.calibration import Samples
from nnjax.config.schema import Config, DataSection, FileSection
from nnjax.config.user_code import named_function, names_function, users_code
from nnjax.data.anomalies import DEFAULT_QUANTILE
from nnjax.data.dataset import Dataset, as_batch
from nnjax.data.mapped import take
from nnjax.data.sources.arrays import NpzSource, npz_names
from nnjax.data.sources.file_set import Files, FileSet
from nnjax.data.sources.registry import find_files, open_source, source_class
from nnjax.data.sources.sound import SoundSource
from nnjax.data.sources.source import RecordShapes, Selection, Source
from nnjax.data.sources.tabular import WorkbookSource
from nnjax.data.splitting import group_names
from nnjax.errors import NnjaxError, listing, located
from nnjax.interop.nntrainer.model import blueprint_of
from nnjax.interop.nntrainer.samples import IniSource, record_of
from nnjax.nn import Layer, Reshape
from nnjax.nn.model import Model
from nnjax.nn.task import Task
from nnjax.nn.traversal import leaf_layers
from nnjax.train.step.precision import Precision

_MAX_CALIBRATION_BATCHES = 32


def source_for(
    start: Layer | Model, spec: Files, selection: Selection, remembered: Task | None
) -> Source:
    """Open data files for a model, whose shapes some kinds of file need.

    Args:
        start: The model, or a network that has no weights yet.
        remembered: The task of the model, if it has been trained.
    """
    blueprint = blueprint_of(start) if isinstance(start, Model) else None
    files = find_files(spec)
    kind, shape = source_class(files), selection.shape
    if shape and not kind.is_resized and (isinstance(start, Model) or not kind.needs_shapes):
        raise NnjaxError(
            "data.shape is only for new layers that train on a .dat, and for tables, sound and "
            "pictures. Remove it."
        )
    if kind.needs_shapes:
        with located(files.name):
            record = record_of(blueprint) if blueprint else _record(start, shape)
        selection = dataclasses.replace(selection, shape=None, shapes=record)
        return open_source(files, selection, remembered)
    if kind.has_columns and not blueprint:
        probe = functools.partial(output_shape, start)
        selection = dataclasses.replace(selection, output_shape=probe)
    if kind.is_resized:
        selection = _for_network(start, selection, kind)
    source = open_source(files, selection, remembered)
    return IniSource(source, blueprint) if blueprint else source


def training_selection(data: DataSection, files: FileSet, **more: Any) -> Selection:
    """What [data] selects from the training files, with `more` fields of `Selection`."""
    train, has_columns = data.train, source_class(files).has_columns
    if data.columns and (data.inputs or train.inputs or not has_columns):
        raise NnjaxError(
            "data.columns picks the columns of a table, and data.inputs the arrays of an .npz. "
            "Give only the one that fits."
        )
    label = tuple(train.label or data.label or ())
    if not label and has_columns and (data.normal or not data.autoencoder):
        if "label" not in files.fields:
            raise NnjaxError(
                "data.label is missing. Set it to the name of the column to predict, or set "
                "autoencoder = true for a model that gives back its input."
            )
        label = ("label",)
    return Selection(
        inputs=tuple(train.inputs or data.inputs or data.columns or ()),
        label=label,
        lengths=train.lengths or data.lengths,
        drop=tuple(data.drop or ()),
        window=None if data.window == "recording" else data.window,
        whole_recordings=data.window == "recording",
        categories=tuple(data.categories or ()),
        weights=(data.weights if train.weights is None else train.weights) or None,
        group=data.group,
        stride=data.stride,
        horizon=data.horizon,
        shape=tuple(data.shape) if data.shape else None,
        sample_rate=data.sample_rate,
        header=data.header,
        sheet=train.sheet or data.sheet,
        anomaly_quantile=(data.anomaly_quantile or DEFAULT_QUANTILE) if data.autoencoder else None,
        normal=tuple(data.normal or ()),
        **more,
    )


def validation_data(config: Config, model: Model, loss: str | None, training: Any = None) -> Any:
    """Read the data that `data.validation` names. A fraction or None is returned as it is.

    Its files and its groups must not be among those of the `training` data.
    """
    file = config.data.validation
    if not isinstance(file, FileSection):
        return file
    if names_function(file.path):
        return from_function(file.path)
    files = find_files(file.path)
    if isinstance(training, Dataset) and file.path != config.data.train.path:
        _require_apart(training.paths, files)
    source = validation_source(config, model, files)
    if isinstance(training, Dataset) and file != config.data.train:
        _require_other_groups(config.data.group, training, source)
    require_in_range(source, model, config)
    return source.labelled(model, loss)[0]


def validation_source(config: Config, model: Model, files: FileSet) -> Source:
    """Open the files that `data.validation` names."""
    file, group = config.data.validation, config.data.group
    assert isinstance(file, FileSection)
    is_other_archive = source_class(files) is NpzSource and file.path != config.data.train.path
    has_group = group in (npz_names(files.paths[0]) if group and is_other_archive else files.fields)
    # In the training workbook, the training sheet is not the one to validate on.
    shares_sheet = source_class(files) is WorkbookSource and file.path != config.data.train.path
    selection = Selection(
        tuple(file.inputs or ()),
        tuple(file.label or ()),
        file.lengths,
        weights=file.weights or None,
        group=group if has_group else None,  # a table's column is remembered by the model
        header=config.data.header,
        sheet=file.sheet or (config.data.sheet if shares_sheet else None),
        normal=tuple(config.data.normal or ()),
        training_weights=config.data.weights if file.weights is None else None,
        is_scored=True,
    )
    source = source_for(model, files, selection, model.task)
    if file.path == config.data.train.path and source.task.inputs and not file.inputs:
        raise NnjaxError(
            "data.validation is the training file, so it would score the training arrays. "
            'Name the others: { path = "...", inputs = "x_test", label = "y_test" }.'
        )
    return source


def require_in_range(source: Source, model: Model, config: Config) -> None:
    """Check for float16 overflow before `fit` does, since a source can name line and column."""
    if Precision.of(config.train.precision, model).compute == "float16":
        source.require_within_float16(model)


def from_function(reference: str) -> Any:
    """Call the user's function, which returns a tuple of arrays or an iterable of batches."""
    function = named_function(reference)
    data = function()
    if isinstance(data, tuple):
        return Dataset.of(data, reference)
    return _RestartingBatches(reference, function) if isinstance(data, Iterator) else data


def training_function(section: DataSection) -> tuple[Any, tuple[Any, ...]]:
    """The data from the function in `data.train`, and its first inputs to initialise a model."""
    others = {"train", "validation", "split_seed", "standardize", "shuffle"}
    for key in section.model_dump(exclude=others, exclude_none=True):
        raise NnjaxError(
            f"data.{key} selects from a file, but data.train is a function. Remove the key."
        )
    data = from_function(str(section.train.path))
    if isinstance(data, Dataset):
        return data, jax.tree.map(lambda x: x[:1], data.examples.inputs)
    first = next(iter(data), None) if hasattr(data, "__iter__") else data
    with located(section.train.path):
        return data, as_batch(first).inputs


def samples_of(data: Any, model: Model) -> Samples:
    """Calibration inputs: those of a data set, or of the first batches of an iterable.

    Examples whose weight is 0 are left out, as they are in training.
    """
    data = data if isinstance(data, Dataset) else _first_batches(data, "training data")
    return Samples.of(data.without_weightless(), None, model, data.name)


def with_normal_examples(samples: Samples, model: Model, normal: Dataset) -> Samples:
    """Add the data of an autoencoder's threshold to its calibration inputs.

    A normal value beyond the calibrated range would be clipped, and score as an anomaly.
    """
    parts = [at_most(own, samples.count) for own in (samples, samples_of(normal, model))]
    (first,), (second,) = (own.inputs for own in parts)
    if first.shape[1:] != second.shape[1:]:
        return samples
    masks = [
        np.ones(own.inputs[0].shape[:2], bool) if own.mask is None else own.mask for own in parts
    ]
    is_padded = any(own.mask is not None for own in parts)
    return Samples((np.concatenate([first, second]),), np.concatenate(masks) if is_padded else None)


def at_most(samples: Samples, count: int) -> Samples:
    """Choose up to `count` samples. The choice is seeded and random, as files may be sorted."""
    size = len(jax.tree.leaves(samples.inputs)[0])
    rows = np.sort(np.random.default_rng(0).permutation(size)[:count])
    return Samples(*take((samples.inputs, samples.mask), rows))


@dataclasses.dataclass(frozen=True)
class _RestartingBatches:
    """Makes a one-shot iterator reusable, by calling its function again for each epoch."""

    reference: str
    function: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        batches = self.function()
        with users_code(self.reference):
            yield from batches


def _require_apart(training: Sequence[Path], validation: FileSet) -> None:
    """Refuse validation files that a folder or a pattern has also taken for training."""
    real_folder = functools.cache(os.path.realpath)

    def place(path: Path) -> str:
        return f"{real_folder(path.parent)}/{path.name}"

    taken = set(map(place, training)) if len(training) > 1 else ()
    if shared := [path for path in validation.paths if place(path) in taken]:
        raise NnjaxError(
            f"data.train includes {len(shared):,} of the files of data.validation, such as "
            f"{shared[0]}, so the score would be too good. Name files that are apart, or set "
            "validation to a fraction."
        )


def _require_other_groups(name: str | None, training: Dataset, validation: Source) -> None:
    """Refuse validation files with a group that also trains."""
    if name == "file" or training.groups is None or validation.groups is None:
        return
    trained = set(group_names(training.groups))
    if not (shared := [own for own in group_names(validation.groups) if own in trained]):
        return
    otherwise = f"remove data.group{', and drop that column' * validation.has_columns}"
    if validation.has_columns and validation.task.window:  # the group also ends recordings
        otherwise = "give them numbers or names of their own"
    raise NnjaxError(
        f"data.train and data.validation both have the {name} {listing(map(repr, shared), 5)}, so "
        f"the score may be too good. Keep each {name} on one side, or set validation to a "
        f"fraction. If you mean to validate on these, {otherwise}."
    )


def _for_network(start: Layer | Model, selection: Selection, kind: type[Source]) -> Selection:
    """Add what a model decides about its sound or pictures: their shape and their rate."""
    if isinstance(start, Model):
        shapes = RecordShapes(tuple(x.shape[1:] for x in start.example.arrays), {})
        selection = dataclasses.replace(selection, shapes=shapes)
    layers = leaf_layers(start.network if isinstance(start, Model) else start)
    rate = next(filter(None, (getattr(layer, "sample_rate", None) for _, layer in layers)), None)
    if rate is None or kind is not SoundSource:
        return selection
    if selection.sample_rate not in (None, rate):
        raise NnjaxError(
            f"data.sample_rate is {selection.sample_rate}, but the model's log_mel layer takes "
            f"{rate}. Set the rate in that layer alone."
        )
    return dataclasses.replace(selection, sample_rate=rate)


def output_shape(start: Layer | Model, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of the first output for one input of this shape, or None if that does not fit."""

    def called(x: jax.Array) -> Any:
        return (start if isinstance(start, Model) else Model.create(start, x))(x)

    try:
        outputs = jax.eval_shape(called, jax.ShapeDtypeStruct((1, *shape), np.float32))
    except (NnjaxError, IndexError, TypeError, ValueError):  # the last are from a user's layer
        return None
    return jax.tree.leaves(outputs)[0].shape


def _record(start: Layer | Model, shape: Sequence[int] | None) -> RecordShapes:
    """The shapes of one example's inputs and labels, found by tracing the model."""

    def called() -> tuple[tuple[jax.Array, ...], jax.Array]:
        if isinstance(start, Model):
            return start.example.zeros(), start(*start.example.zeros())
        x = jnp.zeros((1, *(shape or _flat_input(start))))
        return (x,), Model.create(start, x)(x)

    inputs, outputs = ([x.shape[1:] for x in jax.tree.leaves(t)] for t in jax.eval_shape(called))
    return RecordShapes(tuple(inputs), dict(enumerate(outputs)))


def _flat_input(network: Layer) -> tuple[int]:
    """The input size that a network's first `Reshape` implies."""
    _, first = next(leaf_layers(network))
    if not isinstance(first, Reshape) or -1 in first.shape:
        raise NnjaxError(
            "a .dat does not say where one example ends. "
            "Set data.shape to the shape of one input, such as [28, 28, 1]."
        )
    return (math.prod(first.shape),)


def _first_batches(batches: Any, name: str) -> Dataset:
    """Join the first batches, skipping any whose sequence length differs from the first's."""

    def shapes(batch: Any) -> list[tuple[int, ...]]:
        return [x.shape[1:] for x in jax.tree.leaves(batch)]

    taken = [as_batch(batch) for batch in itertools.islice(batches, _MAX_CALIBRATION_BATCHES)]
    alike = [batch for batch in taken if shapes(batch) == shapes(taken[0])]
    return Dataset.of(jax.tree.map(lambda *parts: np.concatenate(parts), *alike), name)
