"""A config as a call of `fit`."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nnjax
from nnjax.config.data_functions import first_inputs, from_function, require_no_selection
from nnjax.config.data_section import Data, File
from nnjax.config.losses import named_loss
from nnjax.config.network import model_for, network_or_model
from nnjax.config.optimizers import build_optimizer
from nnjax.config.python import names_function
from nnjax.config.schema import Config
from nnjax.config.sources import source_for
from nnjax.data.dataset import Dataset
from nnjax.data.readers import is_table
from nnjax.data.source import Selection, Source
from nnjax.data.stream_feed import length_of
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer.model import loss_of, remembering
from nnjax.nn import Layer
from nnjax.nn.holdout import Holdout
from nnjax.nn.model import Model, Task
from nnjax.train.fit import Run, fit
from nnjax.train.plan import Plan, plan
from nnjax.train.precision import Precision
from nnjax.train.setting import Batching, divided, holdout_for


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of the `fit` call that a config stands for.

    Attributes:
        counts: Those of the training file, as in `Source`. They join the run's history.
    """

    model: Model
    data: Any
    options: dict[str, Any]
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict, kw_only=True)

    def stored_model(self) -> Model:
        """The model before its first step, each weight in the format that training gives it."""
        options: dict[str, Any] = {**self.options, "epochs": 0, "checkpoint_every": None}
        return fit(self.model, self.data, **options, progress=False).model

    def parts(self) -> tuple[Any, Any]:
        """The training and validation data, as `fit` divides them."""
        return divided(self.data, self.options["validation"])

    def plan(self) -> Plan:
        return plan(self.model, self.data, **self.options)

    def train(self, **more: Any) -> Run:
        run = fit(self.model, self.data, **self.options, **more)
        model = remembering(run.model, self.options["loss"])
        history = tuple({**row, **self.counts} for row in run.history)
        return dataclasses.replace(run, model=model, history=history)


def build_job(config: Config, as_released: bool = False) -> Job:
    return job_from(network_or_model(config.model), config, as_released)


def job_from(start: Layer | Model, config: Config, as_released: bool = False) -> Job:
    """`as_released` is for resuming a run that `began_as_released`."""
    earlier = start.task.holdout if isinstance(start, Model) else None
    batching = Batching(
        config.train.batch_size, False, config.data.shuffle, config.seed, is_plain=as_released
    )

    def divide(data: Any, task: Task) -> Holdout | None:
        task = dataclasses.replace(task, holdout=earlier)
        return holdout_for(data, config.data.validation, task, batching)

    remembered = start.task if isinstance(start, Model) and start.task != Task() else None
    loss = named_loss(config.train.loss or (loss_of(start) if isinstance(start, Model) else None))
    loss_name = loss if isinstance(loss, str) else None
    train = config.data.train
    if names_function(train.path):
        require_no_selection(config.data)
        data, counts, holdout = from_function(train.path), {}, None
        model = model_for(start, first_inputs(data, train.path), config)
    else:
        selection = dataclasses.replace(
            training_selection(config.data), divide=divide, is_resumed=as_released
        )
        source = source_for(start, Path(train.path), selection, remembered, config.data.shape)
        model = model_for(start, tuple(x[:1] for x in source.inputs), config)
        data, task = source.labelled(model, loss_name)
        model, counts = dataclasses.replace(model, task=task), dict(source.counts)
        holdout = source.holdout
        _require_range(source, model, config)

    validation = holdout or divide(data, model.task) or _validation(config, model, loss_name)
    steps = total_steps(config, data, validation)
    options = config.train.model_dump(exclude={"training_config", "tensorboard"}) | {
        "trainable": _trainable(config),
        "loss": loss,
        "optimizer": config.optimizer and build_optimizer(config.optimizer, steps),
        "validation": validation,
        "shuffle": config.data.shuffle,
        "seed": config.seed,
    }
    if as_released:
        options["_as_released"] = True
    return Job(model, data, options, counts=counts)


def _require_range(source: Source, model: Model, config: Config) -> None:
    """`fit` makes this check too, but only the file can name the line and the column."""
    if Precision.of(config.train.precision, model).compute == "float16":
        source.require_within_float16(model)


def _trainable(config: Config) -> Any:
    path, model_file = config.train.training_config, config.model.load or ""
    if path is None:
        return config.train.trainable
    is_for_a_device = model_file.lower().endswith((".circle", ".tflite"))
    if config.train.trainable not in (None, "all") or not is_for_a_device:
        raise NnjaxError(
            "train.training_config says what trains in a .circle or .tflite. "
            "Name that file as model.load, and leave train.trainable out."
        )
    return nnjax.read_training_config(path, model_file)


def _validation(config: Config, model: Model, loss: str | None) -> Any:
    file = config.data.validation
    if not isinstance(file, File):
        return file
    if names_function(file.path):
        return from_function(file.path)
    selection = Selection(
        tuple(file.inputs or ()), tuple(file.label or ()), file.lengths, is_scored=True
    )
    source = source_for(model, Path(file.path), selection, model.task)
    if file.path == config.data.train.path and source.task.inputs and not file.inputs:
        raise NnjaxError(
            "data.validation is the training file, so it would score the training arrays. "
            'Name the others: { path = "...", inputs = "x_test", label = "y_test" }.'
        )
    _require_range(source, model, config)
    return source.labelled(model, loss)[0]


def training_selection(data: Data) -> Selection:
    train = data.train
    if data.columns and (data.inputs or train.inputs or not is_table(Path(train.path))):
        raise NnjaxError(
            "data.columns picks the columns of a table, and data.inputs the arrays of an .npz. "
            "Give only the one that fits."
        )
    label = tuple(train.label or data.label or ())
    if not label and is_table(Path(train.path)):
        raise NnjaxError("data.label is missing. Set it to the name of the column to predict.")
    inputs = tuple(train.inputs or data.inputs or data.columns or ())
    drop, categories = tuple(data.drop or ()), tuple(data.categories or ())
    return Selection(inputs, label, train.lengths or data.lengths, drop, data.window, categories)


def total_steps(config: Config, data: Any, validation: Any) -> int | None:
    if not isinstance(data, Dataset):
        steps = length_of(data)
        return steps and steps * config.train.epochs
    size = data.examples.size
    rows = len(validation.rows(size)[0]) if isinstance(validation, Holdout) else size
    steps = (math.floor if config.train.drop_last else math.ceil)(rows / config.train.batch_size)
    return max(steps, 1) * config.train.epochs
