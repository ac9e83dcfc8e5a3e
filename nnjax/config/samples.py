"""Inputs to calibrate and verify on: those of a file, or those that a run was trained on."""

import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax.compress.calibration import Samples
from nnjax.config.data_functions import from_function
from nnjax.config.job import training_selection
from nnjax.config.python import names_function
from nnjax.config.reading import run_config
from nnjax.config.sources import source_for
from nnjax.config.trust import require_trust
from nnjax.data.dataset import Dataset, as_batch
from nnjax.data.mapped import take
from nnjax.data.rounding import require_digits
from nnjax.data.source import Selection
from nnjax.data.splitting import training_rows
from nnjax.errors import NnjaxError, located
from nnjax.nn.model import Model

_MOST_EXAMPLES, _MOST_BATCHES = 4096, 32


def file_samples(model: Model, path: Path, selection: Selection) -> Samples:
    source = source_for(model, path, selection, model.task)
    with located(path):
        require_digits(model, source.blurs)
    return Samples.of(source.inputs, source.mask, model, str(path))


def training_samples(model: Model, folder: Path, *, trust_code: bool = False) -> Samples | None:
    """Without the rows that were held out. None, unless `folder` is a run's."""
    if (config := run_config(folder)) is None:
        return None
    train = config.data.train.path
    code = filter(names_function, [train])
    require_trust(folder, code, trust_code, "calibrating", "Or give a file with --calibration.")
    try:
        if names_function(train):
            data = from_function(train)
        else:
            own = file_samples(model, Path(train), training_selection(config.data))
            data = Dataset.of((own.inputs, np.zeros(_count(own)), own.mask), train)
    except NnjaxError as error:
        raise NnjaxError(
            f"the run's training data cannot be read to calibrate on. Pass --calibration. ({error})"
        ) from None
    if isinstance(data, Dataset):
        data = data.take(training_rows(data.examples, model.task.holdout))
    return at_most(samples_of(data, model), _MOST_EXAMPLES)


def samples_of(data: Any, model: Model) -> Samples:
    """The inputs of a data set, or those of an iterable's first batches."""
    data = data if isinstance(data, Dataset) else _first_batches(data, "training data")
    return Samples.of(data, None, model, data.name)


def at_most(samples: Samples, count: int) -> Samples:
    """A seeded random choice, since files are often sorted."""
    rows = np.sort(np.random.default_rng(0).permutation(_count(samples))[:count])
    return Samples(*take((samples.inputs, samples.mask), rows))


def _count(samples: Samples) -> int:
    return len(jax.tree.leaves(samples.inputs)[0])


def _first_batches(batches: Any, name: str) -> Dataset:
    """Those shaped like the first, since sequences may differ in length."""

    def shapes(batch: Any) -> list[tuple[int, ...]]:
        return [x.shape[1:] for x in jax.tree.leaves(batch)]

    taken = [as_batch(batch) for batch in itertools.islice(batches, _MOST_BATCHES)]
    alike = [batch for batch in taken if shapes(batch) == shapes(taken[0])]
    return Dataset.of(jax.tree.map(lambda *parts: np.concatenate(parts), *alike), name)
