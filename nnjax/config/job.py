"""Turning a config into the model, the data and the options of one call of `fit`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import nnjax
from nnjax.config.data import (
    output_shape,
    require_in_range,
    source_for,
    training_function,
    training_selection,
    validation_data,
)
from nnjax.config.forecast import forecasting_changes, require_causal
from nnjax.config.optimizers import build_optimizer
from nnjax.config.schema import Config, ModelSection
from nnjax.config.user_code import named_function, names_function
from nnjax.data.anomalies import with_error_as_output
from nnjax.data.dataset import Dataset
from nnjax.data.feed.iterables import length_of
from nnjax.data.sources.registry import find_files
from nnjax.data.sources.source import Source
from nnjax.data.splitting import DATA_RULES, hold_out_groups
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.files import load, load_weights
from nnjax.interop.nntrainer.model import loss_of, with_loss_name
from nnjax.nn import Layer, LogMel, Sequential, Standardize
from nnjax.nn.adapters import as_layer
from nnjax.nn.model import Model
from nnjax.nn.serialization import from_settings, is_wired
from nnjax.nn.task import Holdout, Task
from nnjax.nn.traversal import leaf_layers, map_layers
from nnjax.ops.losses import LOSSES, Loss
from nnjax.train.datasets import resolve_holdout, split_data
from nnjax.train.evaluate import evaluate
from nnjax.train.fit import Run, run_training
from nnjax.train.memory.plan import Plan, make_plan
from nnjax.train.metrics import added_metrics
from nnjax.train.options import FitOptions


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    """The model, the data and the options that a config describes.

    Attributes:
        counts: The training file's `Source.counts`, which are added to each row of the history.
    """

    model: Model
    data: Any
    options: FitOptions
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict, kw_only=True)

    def stored_model(self) -> Model:
        """The model before its first step, with each weight in the format that training uses."""
        options = self.options.but(epochs=0, checkpoint_every=None, progress=False)
        return run_training(self.model, self.data, options).model

    def parts(self) -> tuple[Any, Any]:
        """The training and validation data, as `fit` splits them."""
        return split_data(self.data, self.model.task, self.options)[:2]

    def but(self, **options: Any) -> Self:
        """A copy with these options changed."""
        return dataclasses.replace(self, options=self.options.but(**options))

    def total_steps(self) -> int | None:
        """The number of steps in the whole run, or None if the data has no length."""
        options = self.options
        if not isinstance(self.data, Dataset):
            steps = length_of(self.data)
            return steps and steps * options.epochs
        rows = self.data.examples.size
        if self.data.examples.weights is not None:  # examples without weight are left out
            rows = self.parts()[0].examples.size
        elif isinstance(options.validation, Holdout):
            rows = len(options.validation.rows(rows)[0])
        steps = (math.floor if options.drop_last else math.ceil)(rows / options.batch_size)
        return max(steps, 1) * options.epochs

    def metrics(self, model: Model, data: Any, prefix: str) -> dict[str, float]:
        """Evaluate a model with this job's loss and metrics, for a row of the history."""
        shared = ("loss", "loss_weights", "metrics", "devices")
        scores = evaluate(model, data, **{name: getattr(self.options, name) for name in shared})
        known = {name: value for name, value in scores.items() if math.isfinite(value)}
        names = ("loss", "accuracy", *added_metrics(known))
        return {prefix + name: known[name] for name in names if name in known}

    def plan(self) -> Plan:
        return make_plan(self.model, self.data, self.options)

    def train(self, **more: Any) -> Run:
        """Train, with `more` options such as where to save checkpoints."""
        run = run_training(self.model, self.data, self.options.but(**more))
        model = with_loss_name(run.model, self.options.loss)
        history = tuple({**row, **self.counts} for row in run.history)
        return dataclasses.replace(run, model=model, history=history)


def build_training_job(
    config: Config, data_rules: int = DATA_RULES, start: Layer | Model | None = None
) -> TrainingJob:
    """Read a config's data, and build its model and its options. Nothing is trained yet.

    Args:
        data_rules: As in `FitOptions`, for resuming a run of an earlier release.
        start: The network or model to train, in place of what [model] names.
    """
    start = _network_or_model(config.model, config.seed) if start is None else start
    task = start.task if isinstance(start, Model) else Task()
    task = dataclasses.replace(task, classes=tuple(config.train.classes or task.classes))
    loss = named_loss(config.train.loss or (loss_of(start) if isinstance(start, Model) else None))
    loss_name = loss if isinstance(loss, str) else None
    translated = {"training_config", "tensorboard", "loss", "metrics", "on_epoch"}
    options = FitOptions(
        **config.train.model_dump(exclude=translated),
        loss=loss,
        metrics=named_metrics(config.train.metrics or ()),
        on_epoch=named_function(config.train.on_epoch) if config.train.on_epoch else None,
        optimizer=None,
        validation=config.data.validation,
        shuffle=config.data.shuffle,
        seed=config.seed,
        data_rules=data_rules,
    )

    def divide(data: Any, new_task: Task) -> Holdout | None:
        new_task = dataclasses.replace(new_task, holdout=task.holdout)
        if config.data.hold_out:
            with located("data.hold_out"):
                return hold_out_groups(data, new_task, config.data.hold_out)
        seed = config.data.split_seed
        splitting = options if seed is None else options.but(seed=seed, shuffle=True)
        return resolve_holdout(data, new_task, splitting)

    path = config.data.train.path
    if names_function(path):
        data, inputs = training_function(config.data)
        model, counts, holdout = _create_model(start, inputs, config), {}, None
    else:
        files = find_files(path)
        selection = training_selection(
            config.data, files, divide=divide, is_resumed=data_rules < DATA_RULES
        )
        remembered = None if task == Task() else task
        source = source_for(start, files, selection, remembered)
        model = _model_for(start, source, config, loss_name)
        require_causal(model, source)
        data, new_task = source.labelled(model, loss_name)
        model = dataclasses.replace(model, task=new_task)
        counts, holdout = dict(source.counts), source.holdout
        require_in_range(source, model, config)

    validation = (
        holdout or divide(data, model.task) or validation_data(config, model, loss_name, data)
    )
    job = TrainingJob(model, data, options.but(validation=validation), counts=counts)
    trainable = _trainable(config)
    optimizer = config.optimizer and build_optimizer(config.optimizer, job.total_steps())
    return job.but(trainable=trainable, optimizer=optimizer)


def named_loss(name: str | Loss | list[Any] | tuple[Any, ...] | None) -> Any:
    """Resolve a loss's name or `file.py:function`, or a list of them, for `fit`."""
    if isinstance(name, list | tuple):
        losses = tuple(None if one in ("none", None) else named_loss(one) for one in name)
        return losses[0] if len(losses) == 1 else losses
    if isinstance(name, Loss):
        return name
    if name is None:
        raise NnjaxError(
            "no loss is named. "
            f"Set loss under [train], or pass --loss: {', '.join(LOSSES)} or file.py:function."
        )
    if names_function(name):
        return named_function(name)
    require_choice("loss", name, LOSSES)
    return name


def named_metrics(names: Sequence[str]) -> list[Any]:
    """Import each `file.py:function` among the names of metrics."""
    return [named_function(name) if names_function(name) else name for name in names]


def _network_or_model(settings: ModelSection, seed: int) -> Layer | Model:
    """What [model] names: a network without weights yet, or a model with them."""
    if settings.load is not None:
        base = load(settings.load, weights=settings.weights)
        with located("model"):
            base = base if settings.up_to is None else base.up_to(settings.up_to)
        return base if settings.layers is None else _with_new_layers(base, settings, seed)
    if settings.function is not None:
        built = named_function(settings.function)()
        with located(settings.function):
            start = built if isinstance(built, Model) else as_layer(built)
        return _with_weights(start, settings) if isinstance(start, Model) else start
    return _network(settings)


def _network(settings: ModelSection, *first: Layer) -> Layer:
    """The network of `layers`, after any that come `first`."""
    wiring = settings.model_dump(include={"input_names", "outputs"}, exclude_none=True)
    with located("model"):
        is_graph = wiring or any(map(is_wired, settings.layers or ()))
        kind = "nnjax.graph" if is_graph else "sequential"
        return from_settings({"type": kind, "layers": settings.layers, **wiring}, first=first)


def _with_new_layers(base: Model, settings: ModelSection, seed: int) -> Model:
    network = _network(settings, as_layer(base))
    with located("model"):
        return Model.create(network, *base.example.zeros(), seed=seed)


def _with_weights(model: Model, settings: ModelSection) -> Model:
    return model if settings.weights is None else load_weights(model, settings.weights)


def _model_for(start: Layer | Model, source: Source, config: Config, loss: str | None) -> Model:
    """Create the model that takes a source's examples."""
    inputs, task = tuple(x[:1] for x in source.inputs), source.task
    if (
        config.data.standardize
        and task.horizon
        and loss in ("mse", "mae")
        and isinstance(start, Layer)
    ):
        outputs = output_shape(start, inputs[0].shape[1:])
        start = forecasting_changes(start, source, outputs) or start
    if config.data.autoencoder and isinstance(start, Layer):
        start = with_error_as_output(start)
    try:
        return _create_model(start, inputs, config)
    except NnjaxError as error:
        if task.columns and inputs[0].ndim == 2 and output_shape(start, (256, inputs[0].shape[1])):
            raise NnjaxError(
                f"{error} To make sequences of the table's rows, set window under [data]; if each "
                f"row is itself a series, set shape = [{inputs[0].shape[1]}, 1] there."
            ) from None
        raise


def _create_model(start: Layer | Model, inputs: tuple[Any, ...], config: Config) -> Model:
    """Initialise a new network, with a `Standardize` layer if asked. A model stays as it is."""
    network = start.network if isinstance(start, Model) else start
    standardizes = any(isinstance(layer, Standardize) for _, layer in leaf_layers(network))
    if config.data.standardize and not standardizes:
        if isinstance(start, Model):
            raise NnjaxError(
                "data.standardize is true, but this model's weights were made for inputs that are "
                "not standardised. Remove it."
            )
        if len(inputs) > 1:
            raise NnjaxError(
                f"data.standardize takes one input, but there are {len(inputs)}. "
                "Remove it, and give each input that needs one a standardize layer of its own."
            )
        network = _with_standardize(network)
    if isinstance(start, Model):
        return start
    with located("model"):
        model = Model.create(network, *inputs, seed=config.seed)
    return _with_weights(model, config.model)


def _with_standardize(network: Layer) -> Layer:
    """The network with a `Standardize` after each `LogMel`, or else with one in front."""

    def extended(layer: Layer) -> list[Layer]:
        return [layer, Standardize()] if isinstance(layer, LogMel) else [layer]

    def nested(_: Any, layer: Layer) -> Layer:
        return Sequential(*extended(layer)) if isinstance(layer, LogMel) else layer

    layers = network.layers if isinstance(network, Sequential) else [network]
    if any(isinstance(layer, LogMel) for layer in layers):
        return Sequential(*(own for layer in layers for own in extended(layer)))
    changed = map_layers(network, nested)
    return Sequential(Standardize(), *layers) if changed == network else changed


def _trainable(config: Config) -> Any:
    """The `trainable` option, given directly or read from onert-micro's training config."""
    path, model_file = config.train.training_config, config.model.load or ""
    if path is None:
        return config.train.trainable
    is_for_a_device = model_file.lower().endswith((".circle", ".tflite"))
    if config.train.trainable not in (None, "all") or not is_for_a_device:
        raise NnjaxError(
            "train.training_config applies only to a .circle or .tflite model. "
            "Name that file as model.load, and leave train.trainable out."
        )
    if config.model.up_to or config.model.layers:
        raise NnjaxError(
            "train.training_config numbers the layers of the whole file. With model.up_to or "
            "model.layers, use train.trainable."
        )
    return nnjax.read_training_config(path, model_file)
