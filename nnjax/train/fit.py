"""Training a model: `fit` puts the data, the step, the checkpoints and the loop together."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnjax.data.feed import Feed
from nnjax.data.feed.iterables import IterableFeed
from nnjax.display import DisplayTable, Tabular
from nnjax.distributed.devices import DevicesLike
from nnjax.errors import NnjaxError, require_integer
from nnjax.nn.model import Model
from nnjax.nn.weights import mark_pruned
from nnjax.optim.pruning import gradually_pruned, pruning_end
from nnjax.train.checkpoint.manager import (
    CheckpointManager,
    Snapshot,
    host_copy,
    saved_data_rules,
    saved_layout,
)
from nnjax.train.checkpoint.migrations import legacy_model
from nnjax.train.checkpoint.provenance import Provenance
from nnjax.train.checkpoint.storage import lock_folder
from nnjax.train.datasets import PreparedData
from nnjax.train.evaluate import measure, score
from nnjax.train.loop.early_stopping import EarlyStopping
from nnjax.train.loop.loop import Loop
from nnjax.train.loop.plateau import has_plateau_schedule
from nnjax.train.loop.progress import Progress, is_interactive, print_status, progress_display
from nnjax.train.loop.tensorboard import TensorBoardLog
from nnjax.train.memory.plan import Plan, choose_strategy
from nnjax.train.metrics import History, RunRecord, StepSample, history_table, summarize
from nnjax.train.options import (
    ClassWeight,
    FitOptions,
    LossLike,
    MetricsLike,
    PrecisionLike,
    Strength,
    Trainable,
)
from nnjax.train.scoring.selection import MetricSet
from nnjax.train.standardize import unfitted_layers
from nnjax.train.step.objective import Objective
from nnjax.train.step.step import Placement, TrainState

# The options that decide when a run saves and stops.
_SCHEDULE = (
    *("epochs", "checkpoint_every", "resume"),
    *("monitor", "monitor_mode", "monitor_from", "patience", "min_delta", "keep_best"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Run(Tabular):
    """The result of `fit`: the trained model and its history. It prints as a table of epochs.

    Attributes:
        model: The trained model, each weight in its storage format.
        history: A dict for each epoch: `epoch`, `step`, `loss` and, where they apply, `accuracy`,
            `penalty`, `unlabelled`, `val_loss`, `val_accuracy`, `loss_scale` and `skipped_steps`;
            and each of `metrics`, also with `val_` before its name.
        plan: With a `budget`, how the steps were run and how much memory they took.
        best_epoch: With `keep_best`, the epoch that `model` is from, counted from 1.
        state: The training state after the last epoch, as `make_step` has it: `model`,
            `opt_state`, `step` and `key`.
    """

    model: Model
    history: tuple[dict[str, float], ...]
    plan: Plan | None = None
    best_epoch: int | None = None
    samples: tuple[StepSample, ...] = ()  # internal, for `plot.loss`
    state: TrainState | None = None

    def _table(self) -> DisplayTable:
        notes = self.plan.summary.splitlines() if self.plan else []
        return history_table(self.history, self.best_epoch, notes)


def fit(
    model: Model,
    data: Any,
    *,
    loss: LossLike,
    loss_weights: Sequence[float] | None = None,
    optimizer: optax.GradientTransformation,
    class_weight: ClassWeight = None,
    classes: Sequence[str] | None = None,
    metrics: MetricsLike = None,
    precision: PrecisionLike = None,
    epochs: int = 1,
    batch_size: int = 32,
    drop_last: bool = False,
    validation: Any = None,
    shuffle: bool = True,
    seed: int = 0,
    trainable: Trainable | None = None,
    regularizer: Mapping[str, Strength] | None = None,
    weight_decay: Strength = None,
    bias_decay: Strength = None,
    clip_norm: Strength = None,
    ema: float | None = None,
    micro_batches: int = 1,
    budget: int | str | None = None,
    devices: DevicesLike = None,
    shard_optimizer: bool = False,
    patience: int | None = None,
    min_delta: float = 0.0,
    keep_best: bool = False,
    monitor: str = "val_loss",
    monitor_mode: str | None = None,
    monitor_from: int = 0,
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 2,
    resume: bool = False,
    progress: bool | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_epoch: Callable[[TrainState, History], TrainState | str | None] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> Run:
    """Train a model, and return the trained copy with its history. `model` is not changed.

    Args:
        model: From `Model.create`, `load` or an earlier run.
        data: A tuple of arrays, (inputs, labels), (inputs, labels, mask) or (inputs, labels, mask,
            weights); or any iterable of such batches, which are taken as they come. A mask is
            booleans, lengths or None. Weights are by example or by step.
        loss: `mse`, `mae`, `cross_entropy`, `binary_cross_entropy`, or a function of (outputs,
            labels) that gives a value for each example or step. For several outputs, a list with
            one of these or None for each; the labels are then a tuple, one array for each loss.
        loss_weights: What to multiply each of several losses by, before they are added.
        optimizer: Any Optax transformation. It sees float32 master weights and unscaled gradients.
            If it keeps averaged or slow weights for evaluation, those are validated and returned.
        class_weight: Weights each item's training loss by its class: `balanced`, a list with a
            weight for each class, or a dict from class indices or names to weights.
        classes: The names of the classes, in the outputs' order. The model remembers them, and
            exported files hold them.
        metrics: More metrics to compute on all of the data after each epoch: a list of `accuracy`,
            `precision`, `recall`, `f1`, `auc`, `mae`, `rmse`, `r2` and functions of (outputs,
            labels), or a dict from names to those.
        precision: `float32`, `float16` or `bfloat16`; or a dict of `compute`, `weights` (a format,
            or formats by pattern), `loss_scale`, `overflow` and `rounding` (`stochastic` needs no
            master weights). The default keeps the model's own.
        epochs: Passes over the data. A resumed run counts those already done.
        batch_size: Examples in each step, if `data` is arrays. A short last batch is used too.
        drop_last: Leave the short last batch of arrays out of each epoch's training.
        validation: Validation data, or a fraction of the arrays to hold out: random rows in
            the classes' proportions, or the last windows of a recording. A model that has trained
            on these arrays keeps its split.
        shuffle: Whether arrays get a new order each epoch. If not, the last rows are held out,
            or the last of each class if they are sorted by class.
        seed: Seeds the shuffling, the validation split and dropout.
        trainable: `all`, `biases`, `none`, `first half`, `second half`, `units A:B` or `lora RANK`,
            or a dict from pattern to one of these; `last N` layers; or with a budget, `auto`.
            The default is all but what the model's .ini freezes, if it was loaded from one.
        regularizer: `{"l2": k}` adds k/2 times the weights' sum of squares to the loss. Here and
            in the next three, a number may also be a dict of numbers by pattern.
        weight_decay: Adds this times each weight to its gradient, after clipping.
        bias_decay: Adds this times each bias to its gradient, after clipping.
        clip_norm: A limit on the global norm of the gradients.
        ema: The decay of an exponential moving average of the weights, such as 0.99. The average
            is what is validated and returned.
        micro_batches: Accumulate each batch's gradient over this many parts, to save memory.
        budget: The most memory that a step may use on each accelerator, in bytes or as in `"2MiB"`.
            The fastest choice of micro-batches and recomputation that fits is taken, and the data
            is streamed from the host.
        devices: The JAX devices that share each batch: how many on each host, or a list. The
            default is all, or the one that `jax.default_device` names. With several hosts, every
            host must make this call.
        shard_optimizer: Shard master weights and optimiser state over the devices, to save memory.
        patience: Stop early, after this many epochs in a row without an improvement.
        min_delta: For `patience`, an improvement must be larger than this.
        keep_best: Return the model of the best epoch, not of the last.
        monitor: The metric in the history that `patience`, `keep_best` and an optimiser's
            `reduce_on_plateau` go by.
        monitor_mode: For a metric of your own: `max` if higher is better, or else `min`.
        monitor_from: Epochs that end before this step are not monitored. `patience` and `keep_best`
            also wait until `prune_gradually` has finished.
        checkpoints: A folder to save the whole training state in: periodically, at the end, and
            before Ctrl-C or SIGTERM stops the run.
        checkpoint_every: Steps between checkpoints. The default is once a minute.
        keep_checkpoints: How many of the newest checkpoints to keep.
        resume: Continue from the newest undamaged checkpoint, if any has been saved. `model`, the
            data and all settings that change the result must be those that the run began with.
        progress: Whether to show progress. By default it is shown in a terminal or notebook.
        on_progress: Called once all checks have passed, then about once a second and after
            each epoch, with `step`, `total_steps`, `loss`, `loss_scale`, `skipped_steps` and
            `history` as attributes. With several hosts, only the first calls it.
        on_epoch: Called after each epoch as `on_epoch(state, history)`. It returns None to go on,
            a changed state to go on from that, or `"stop"`.
        tensorboard: A folder to log the history and the batches' losses to, for TensorBoard.

    Raises:
        NnjaxError: For a bad setting or bad data.
        NonFiniteError: When overflow persists, naming the first tensor that is not finite.
    """
    return run_training(model, data, FitOptions.from_arguments(locals()))


def run_training(model: Model, data: Any, options: FitOptions) -> Run:
    """Do the work of `fit`. Nothing is written until the options and the data are checked."""
    epochs, folder = options.epochs, options.checkpoints
    require_integer("epochs", epochs, least=0)
    require_integer("keep_checkpoints", options.keep_checkpoints)
    stopping = EarlyStopping(options)
    if folder is None and (options.resume or options.checkpoint_every is not None):
        raise NnjaxError("resume and checkpoint_every need a folder. Give one as checkpoints=.")
    logs = options.tensorboard
    log = None if logs is None else TensorBoardLog(logs, options.resume)
    placement = Placement.of(options)
    hosts = placement.devices.hosts
    if options.resume and folder is not None:
        options = options.but(data_rules=saved_data_rules(Path(folder), hosts))
        if options.data_rules == 1:  # a run of the first release
            model = legacy_model(model, saved_layout(Path(folder), hosts), options)

    with placement.devices.in_use(), contextlib.ExitStack() as stack:
        prepared = PreparedData(model, data, options, placement)
        feed, validation = prepared.feed, prepared.validation_feed()
        metrics = prepared.metric_set(validation)
        surveys = bool(unfitted_layers(model)) + isinstance(options.class_weight, str)
        _require_passes(feed, "training data", epochs * (1 + bool(metrics)) + surveys)
        _require_passes(validation, "validation data", epochs)
        planned = choose_strategy(prepared.standardized_model(), prepared)
        setup, cut = planned.setup, planned.runner.for_scoring
        objective = dataclasses.replace(setup.step.objective, class_weights=None)
        validate = in_training = None
        if metrics:
            metrics = dataclasses.replace(metrics, objective=objective)
            in_training = functools.partial(measure, metrics, feed=feed.in_order(), cut=cut)
        if validation:
            validate = functools.partial(
                score, objective, feed=validation, metrics=metrics, cut=cut
            )

        if stopping.is_used:  # epochs that are not yet fully pruned would win
            first_step = max(options.monitor_from, pruning_end(setup.shapes.opt_state))
            options = options.but(monitor_from=first_step)
            stopping = EarlyStopping(options)
        provenance = Provenance(model, options, setup, feed, validation)
        if hosts.count > 1:  # each updates its own copy of the weights, which must stay equal
            schedule = [folder is None, *(getattr(options, name) for name in _SCHEDULE)]
            agreed = {"plan": planned.strategy, "epochs, stopping or checkpoints": schedule}
            calls = [list(metrics.entries) if metrics else [], options.on_epoch is None]
            hosts.require_same(
                provenance.shared_by_hosts() | agreed | {"metrics or on_epoch": calls}
            )
        start = Snapshot(setup.initial_state(), RunRecord(), None)
        if stopping.is_used or has_plateau_schedule(start.state):
            modes = _metric_modes(objective, metrics, start.state.model, feed)
            stopping = stopping.among(modes, validates=bool(validate))
        else:
            stopping.require_no_monitor()
        if options.keep_best:
            start = start._replace(best=host_copy(start.state.model))
        manager = None if folder is None else CheckpointManager(folder, provenance)

        plan = None if options.budget is None else Plan.of(planned)
        for caveat in planned.caveats:
            warnings.warn(caveat, stacklevel=3)
        if manager:
            hosts.on_first(stack.enter_context, lock_folder(manager.folder))
            start = _resume(manager, start, epochs) if options.resume else start
        callbacks = [options.on_progress] if options.on_progress else []
        if log:
            stack.callback(log.close)
        asked = options.progress
        is_shown = hosts.is_first and (is_interactive() if asked is None else asked)
        if is_shown:
            if plan:
                print_status(plan.summary)
            if start.record.step:  # a finished run's old result could pass for a new one
                print_status(f"resuming from step {start.record.step} of the run in {folder}")
            callbacks.append(stack.enter_context(progress_display()))

        def features_of(model: Model) -> Feed:
            return prepared.training_feed(planned.features(prepared.feed.first, model))

        feed_for = features_of if planned.strategy.cached_layers and epochs else None
        loop = Loop(
            planned.runner,
            *start,
            feed=feed_for(start.state.model) if feed_for else feed,
            options=options,
            stopping=stopping,
            validate=validate,
            measure=in_training,
            feed_for=feed_for,
            checkpoints=manager,
            callbacks=callbacks,
            log=log,
        )
        del start  # so that a better model frees the first one's memory
        loop.run()
        # A sharded optimiser may be too large for any one device, so it goes to the host.
        opt_state = placement.devices.to_numpy(loop.state.opt_state)
        state = placement.devices.uncommit(loop.state._replace(opt_state=opt_state))

    record = loop.record
    if is_shown and (done := len(record.history)) < epochs:
        why = "on_epoch asked to" if record.is_stopped else f"{options.monitor} no longer improves"
        print_status(f"stopped early after epoch {done}: {why}")

    def finished(own: Model) -> Model:
        own = mark_pruned(own, {*own.pruned, *gradually_pruned(opt_state)})
        holdout = prepared.holdout if epochs else model.task.holdout
        own = dataclasses.replace(own, task=dataclasses.replace(own.task, holdout=holdout))
        is_trained = epochs or model.task.loss
        return prepared.with_anomaly_threshold(own, validation) if is_trained else own

    state = state._replace(model=finished(state.model))
    trained = finished(jax.tree.map(jnp.asarray, loop.best)) if record.best_epoch else state.model
    return Run(trained, record.history, plan, record.best_epoch, record.samples, state)


def _metric_modes(
    objective: Objective, metrics: MetricSet | None, model: Model, feed: Feed
) -> dict[str, str | None]:
    """For each metric that can be monitored, whether its `min` or its `max` is best, if known."""
    sums, _ = jax.eval_shape(objective, model.params, model.state, feed.batch_like())
    names = [
        name for name in summarize(dict.fromkeys(sums, 1.0)) if name.endswith(("loss", "accuracy"))
    ]
    added = {name: metric.mode for name, (metric, _) in metrics.entries.items()} if metrics else {}
    return {name: "min" if name.endswith("loss") else "max" for name in names} | added


def _require_passes(feed: Feed | None, name: str, passes: int) -> None:
    if isinstance(feed, IterableFeed) and not feed.repeats and passes > 1:
        raise NnjaxError(
            f"{name}: an iterator runs out after one pass, and this run makes {passes}. "
            "Give a list, or an object whose __iter__ starts again."
        )


def _resume(manager: CheckpointManager, start: Snapshot, epochs: int) -> Snapshot:
    snapshot = manager.restore(start)
    begun = len(snapshot.record.history) + (snapshot.record.step_in_epoch > 0)
    if begun > epochs:
        raise NnjaxError(
            f"{manager.folder}: the run has reached epoch {begun}, but epochs is {epochs}. "
            f"Ask for {begun} or more."
        )
    return snapshot
