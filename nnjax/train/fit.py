"""Training a model."""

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

from nnjax.data.devices import DevicesLike
from nnjax.data.feeds import Feed, StreamFeed
from nnjax.errors import NnjaxError, require_integer
from nnjax.nn.model import Model
from nnjax.nn.pruned import marked
from nnjax.optim.pruning import gradually_pruned, pruning_end
from nnjax.tables import Table, Tabular
from nnjax.train import totals
from nnjax.train.budget import Planned
from nnjax.train.checkpoints import (
    DATA_RULES,
    Checkpoints,
    Snapshot,
    began_as_released,
    host_copy,
    saved_layout,
)
from nnjax.train.evaluate import score
from nnjax.train.history import history_table
from nnjax.train.locking import exclusive
from nnjax.train.loop import Loop
from nnjax.train.monitor import Monitor
from nnjax.train.objective import LossLike, Objective
from nnjax.train.placement import Placement, layout_of
from nnjax.train.plan import Plan
from nnjax.train.precision import PrecisionLike
from nnjax.train.progress import Progress, is_watched, progress_display, tell
from nnjax.train.provenance import OPTIMIZER, Provenance, described
from nnjax.train.record import Record, Sample
from nnjax.train.rules import Strength
from nnjax.train.setting import Batching, Setting
from nnjax.train.standardizing import unfitted_layers
from nnjax.train.start import Start
from nnjax.train.tensorboard import TensorBoardLog
from nnjax.train.trainable import Trainable
from nnjax.train.weight_migrations import as_released

_MONITOR = "monitor and monitor_from"


@dataclasses.dataclass(frozen=True, repr=False)
class Run(Tabular):
    """What `fit` gives. It prints as a table of its epochs.

    Attributes:
        model: The trained model, each weight in its storage format.
        history: A dict for each epoch: `epoch`, `step`, `loss` and, where they apply, `accuracy`,
            `penalty`, `unlabelled`, `val_loss`, `val_accuracy`, `loss_scale` and `skipped_steps`.
        plan: Under a budget, what was chosen and what it takes.
        best_epoch: With `keep_best`, the epoch that `model` is from, counted from 1.
    """

    model: Model
    history: tuple[dict[str, float], ...]
    plan: Plan | None = None
    best_epoch: int | None = None
    _samples: tuple[Sample, ...] = ()

    def _table(self) -> Table:
        notes = self.plan.summary.splitlines() if self.plan else []
        return history_table(self.history, self.best_epoch, notes)


def fit(
    model: Model,
    data: Any,
    *,
    loss: LossLike,
    loss_weights: Sequence[float] | None = None,
    optimizer: optax.GradientTransformation,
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
    micro_batches: int = 1,
    budget: int | str | None = None,
    devices: DevicesLike = None,
    shard_optimizer: bool = False,
    patience: int | None = None,
    min_delta: float = 0.0,
    keep_best: bool = False,
    monitor: str = "val_loss",
    monitor_from: int = 0,
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 2,
    resume: bool = False,
    progress: bool | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    _after_epoch: Callable[..., None] | None = None,
    _config: Mapping[str, Any] | None = None,
    _as_released: bool = False,
) -> Run:
    """Train a model. The one passed in stays as it is.

    Args:
        model: From `Model.create`, `load` or an earlier run.
        data: A tuple of arrays, (inputs, labels) or (inputs, labels, mask); or any iterable of
            such batches, which are taken as they come. A mask is booleans or lengths.
        loss: `mse`, `mae`, `cross_entropy`, `binary_cross_entropy`, or a function of (outputs,
            labels) that gives a value for each example or step. For several outputs, a list with
            one of these or None for each; the labels are then a tuple, one array for each loss.
        loss_weights: What to multiply each of several losses by, before they are added.
        optimizer: Any Optax transformation. It sees float32 masters and unscaled gradients. If it
            keeps averaged or slow weights for evaluation, those are validated and returned.
        precision: `float32`, `float16` or `bfloat16`; or a dict of `compute`, `weights` (a format,
            or formats by pattern), `loss_scale` and `overflow`. The default keeps the model's own.
        epochs: Passes over the data. A resumed run counts those already done.
        batch_size: For arrays. A short last batch counts too.
        drop_last: Leave a short last batch of arrays out of each epoch's training instead.
        validation: Data of its own, or a fraction of the arrays to hold out: a random one, or of
            a recording's windows the last. A model that has trained on them keeps its split.
        shuffle: Whether arrays get a new order each epoch. If not, the last rows are held out,
            or the last of each class if they are sorted by class.
        seed: For the order, the held-out part and dropout.
        trainable: `all`, `biases`, `none`, `first half`, `second half`, `units A:B` or `lora RANK`,
            or a dict from pattern to one of these; `last N` layers; or with a budget, `auto`.
            The default is all but what the model's .ini freezes, if it was loaded from one.
        regularizer: `{"l2": k}` adds k/2 times the weights' sum of squares to the loss. Here and
            in the next three, a number may also be a dict of numbers by pattern.
        weight_decay: Adds this times the weight to its gradient, after clipping.
        bias_decay: Likewise for biases.
        clip_norm: A limit on the global norm of the gradients.
        micro_batches: Take each batch in this many parts, to save memory.
        budget: The most that a step may hold on a device, in bytes or as in `"2MiB"`. The fastest
            choice of micro-batches and recomputation that fits is taken, and the data streams in.
        devices: Those that share each batch: how many on each host, or a list. The default is all,
            or the one that `jax.default_device` names. With several hosts, all make this call.
        shard_optimizer: Divide masters and optimiser state among the devices, to save memory.
        patience: Stop early, after this many epochs in a row without an improvement.
        min_delta: For `patience`, an improvement must be larger than this.
        keep_best: Give the model of the best epoch, not of the last.
        monitor: The loss or accuracy in the history that `patience` and `keep_best` go by.
        monitor_from: They leave out the epochs that end before this step, or before
            `prune_gradually` has finished.
        checkpoints: A folder to save the whole state in: along the way, at the end, and before
            Ctrl-C or SIGTERM stops the run.
        checkpoint_every: Steps between checkpoints. The default is once a minute.
        keep_checkpoints: How many of the newest to keep.
        resume: Go on from the newest checkpoint that is whole, if any has been saved. `model`, the
            data and all settings that change the result must be those that the run began with.
        progress: Whether to show progress. The default does in a terminal or notebook.
        on_progress: Called once all checks have passed, then about once a second and after
            each epoch, with `step`, `total_steps`, `loss`, `loss_scale`, `skipped_steps` and
            `history` as attributes. Of several hosts, only the first calls it.
        tensorboard: A folder to log the history and the batches' losses to, for TensorBoard.

    Raises:
        NnjaxError: For a bad setting or bad data.
        NonFiniteError: When overflow persists, naming the first tensor that is not finite.
    """
    require_integer("epochs", epochs, least=0)
    require_integer("keep_checkpoints", keep_checkpoints)
    judge = Monitor(monitor, monitor_from, patience, min_delta, keep_best)
    if checkpoints is None and (resume or checkpoint_every is not None):
        raise NnjaxError("resume and checkpoint_every need a folder. Give one as checkpoints=.")
    log = None if tensorboard is None else TensorBoardLog(tensorboard, resume)

    placement = Placement.of(devices, shard_optimizer)
    hosts = placement.devices.hosts
    if resume and checkpoints is not None:
        _as_released = began_as_released(Path(checkpoints), hosts)
        if _as_released:
            model = as_released(model, saved_layout(Path(checkpoints), hosts), trainable, seed)
    batching = Batching(batch_size, drop_last, shuffle, seed, is_plain=_as_released)
    with placement.devices.in_use(), contextlib.ExitStack() as stack:
        setting = Setting(model, data, validation, loss, loss_weights, batching, budget, placement)
        feed = setting.feed
        _require_passes(feed, "training data", epochs + bool(unfitted_layers(model)))
        planned = setting.planned(
            setting.standardized(),
            optimizer=optimizer,
            precision=precision,
            trainable=trainable,
            regularizer=regularizer,
            weight_decay=weight_decay,
            bias_decay=bias_decay,
            clip_norm=clip_norm,
            micro_batches=micro_batches,
        )
        objective, validate = planned.start.step.objective, None
        if scored := setting.validation_feed():
            _require_passes(scored, "validation data", epochs)
            validate = functools.partial(score, objective, feed=planned.runner.for_scoring(scored))

        if judge.is_used:  # epochs that are not yet fully pruned would win
            first_step = max(monitor_from, pruning_end(planned.start.shapes.opt_state))
            judge = dataclasses.replace(judge, from_step=first_step)
        # The command compares configs, and lets more epochs stretch a schedule or a pruning.
        unchecked = (OPTIMIZER, _MONITOR) if _config else ()
        settings = _settings(planned, judge)
        provenance = Provenance(model, planned.start, feed, scored, settings, unchecked)
        if hosts.count > 1:
            schedule = epochs, judge, checkpoints is None, checkpoint_every, resume
            _require_hosts_agree(planned, provenance, schedule)
        state = planned.start.state()
        if judge.is_used:
            judge.require_among(_figures(objective, state.model, feed), validates=bool(validate))

        saved = None
        start = Snapshot(state, Record(), host_copy(state.model) if keep_best else None)
        if checkpoints is not None:
            signature = feed.signature() | _signature(planned.start)
            if keep_best:
                signature |= {"keep_best": monitor, "validation": scored and scored.signature()}
            signature |= {} if _as_released else DATA_RULES
            saved = Checkpoints(
                checkpoints,
                checkpoint_every,
                keep_checkpoints,
                signature,
                provenance,
                placement,
                _config,
            )

        plan = None if budget is None else Plan.of(planned)
        for caveat in planned.caveats:
            warnings.warn(caveat, stacklevel=2)
        is_shown = hosts.is_first and (is_watched() if progress is None else progress)
        if saved:
            hosts.on_first(stack.enter_context, exclusive(saved.folder))
            start = _resumed(saved, start, epochs) if resume else start
            state = start.state
        watchers = [on_progress] if on_progress else []
        if log:
            watchers.append(stack.enter_context(contextlib.closing(log)))
        if is_shown:
            if plan:
                tell(plan.summary)
            if start.record.step:  # a finished run's old result could pass for a new one
                tell(f"resuming from step {start.record.step} of the run in {checkpoints}")
            watchers.append(stack.enter_context(progress_display()))
        if planned.first_members and epochs:
            feed = setting.training_feed(planned.features(feed.first, state.model))
        loop = Loop(
            planned.runner, *start, feed, epochs, validate, judge, saved, watchers, _after_epoch
        )
        del start  # so that a better model frees the first one's memory
        loop.run()
    record = loop.record
    if is_shown and len(record.history) < epochs:
        tell(f"stopped early after epoch {len(record.history)}: {monitor} no longer improves")
    last = placement.devices.ordinary(loop.state.model)
    trained = jax.tree.map(jnp.asarray, loop.best) if record.best_epoch else last
    trained = marked(trained, {*trained.pruned, *gradually_pruned(loop.state.opt_state)})
    holdout = setting.holdout if epochs else model.task.holdout
    trained = dataclasses.replace(trained, task=dataclasses.replace(trained.task, holdout=holdout))
    return Run(trained, record.history, plan, record.best_epoch, record.samples)


def _figures(objective: Objective, model: Model, feed: Feed) -> list[str]:
    """The names of what an epoch will report."""
    metrics = jax.eval_shape(
        lambda m, b: objective(m.params, m.state, b)[0], model, feed.batch_like()
    )
    return list(totals.report(dict.fromkeys(metrics, 1.0)))


def _signature(start: Start) -> dict[str, Any]:
    """What a resumed run must share, and the shapes of its state would not show."""
    loss = start.model.task.loss
    return {
        "seed": start.seed,
        "precision": start.step.objective.precision,
        "loss": ", ".join(loss) if isinstance(loss, tuple) else loss,
        "loss_weights": start.model.task.loss_weights or None,
    } | {f"the units of {name} that train": units for name, units in start.step.parts.ranges}


def _settings(planned: Planned, judge: Monitor) -> dict[str, Any]:
    """The others that change a run's result, which a resume compares only if they were saved."""
    step = planned.start.step
    return {
        "decay or clipping": [step.rules.l2, step.rules.decay, step.rules.clip_norm],
        "trainable": sorted(step.parts.names),
        "loss_scale or overflow": [step.loss_scale, step.retries],
        "micro_batches or budget": [step.micro_batches, planned.budget],
        _MONITOR: [judge.figure, judge.from_step] if judge.keeps_best else None,
    }


def _require_hosts_agree(planned: Planned, provenance: Provenance, schedule: Any) -> None:
    """Each host steps its own copy of the weights, so they would drift apart without a word."""
    start, feed, scored = planned.start, provenance.feed, provenance.validation
    own = {
        "validation": scored and scored.signature(),
        "model or optimizer": layout_of(start.shapes),
        "the layers or the loss": [described(start.model), provenance.user_code],
        OPTIMIZER: start.step.optimizer.fingerprint.digest,
        **provenance.settings,
        "plan": planned.choice,
        "epochs, stopping or checkpoints": schedule,
    }
    feed.devices.hosts.require_same(feed.signature() | _signature(start) | own)


def _require_passes(feed: Feed, name: str, passes: int) -> None:
    if isinstance(feed, StreamFeed) and not feed.repeats and passes > 1:
        raise NnjaxError(
            f"{name}: an iterator runs out after one pass, and this run makes {passes}. "
            "Give a list, or an object whose __iter__ starts again."
        )


def _resumed(checkpoints: Checkpoints, start: Snapshot, epochs: int) -> Snapshot:
    snapshot = checkpoints.restore(start)
    record = snapshot.record
    begun = len(record.history) + (record.step_in_epoch > 0)
    if begun > epochs:
        raise NnjaxError(
            f"{checkpoints.folder}: the run has reached epoch {begun}, but epochs is {epochs}. "
            f"Ask for {begun} or more."
        )
    return snapshot
