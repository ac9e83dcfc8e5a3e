"""Training a model."""

import contextlib
import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from nnjax.data.feeds import Feed, StreamFeed
from nnjax.errors import NnjaxError, require_flag, require_integer
from nnjax.nn.model import Model
from nnjax.train.checkpoints import Checkpoints, saved_steps
from nnjax.train.evaluate import score
from nnjax.train.loop import Loop
from nnjax.train.objective import LossLike
from nnjax.train.plan import Plan
from nnjax.train.precision import PrecisionLike
from nnjax.train.progress import Progress, is_watched, progress_display
from nnjax.train.record import Record
from nnjax.train.rules import Strength
from nnjax.train.setting import Setting
from nnjax.train.sizes import in_bytes
from nnjax.train.standardizing import standardized, unfitted_layers
from nnjax.train.step import TrainState
from nnjax.train.trainable import Trainable


@dataclasses.dataclass(frozen=True)
class Run:
    """What `fit` gives.

    Attributes:
        model: The trained model, each weight in its storage format.
        history: A dict for each epoch: `epoch`, `step`, `loss` and, where they apply, `accuracy`,
            `penalty`, `unlabelled`, `val_loss`, `val_accuracy`, `loss_scale` and `skipped_steps`.
        plan: Under a budget, what was chosen and what it takes.
    """

    model: Model
    history: tuple[dict[str, float], ...]
    plan: Plan | None = None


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
    trainable: Trainable = "all",
    regularizer: Mapping[str, Strength] | None = None,
    weight_decay: Strength = None,
    bias_decay: Strength = None,
    clip_norm: Strength = None,
    micro_batches: int = 1,
    budget: int | str | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    progress: bool | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    _after_epoch: Callable[..., None] | None = None,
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
        optimizer: Any Optax transformation. It sees float32 masters and unscaled gradients.
        precision: `float32`, `float16` or `bfloat16`; or a dict of `compute`, `weights` (a format,
            or formats by pattern), `loss_scale` and `overflow`. The default keeps the model's own.
        epochs: Passes over the data. A resumed run counts those already done.
        batch_size: For arrays. A short last batch counts too.
        drop_last: Leave a short last batch of arrays out of each epoch's training instead.
        validation: A fraction of the arrays to hold out, or data of its own.
        shuffle: Whether arrays get a new order each epoch. If not, the last rows are held out.
        seed: For the order, the held-out part and dropout.
        trainable: `all`, `biases`, `none`, `first half`, `second half`, `units A:B` or `lora RANK`,
            or a dict from pattern to one of these; `last N` layers; or with a budget, `auto`.
        regularizer: `{"l2": k}` adds k/2 times the weights' sum of squares to the loss. Here and
            in the next three, a number may also be a dict of numbers by pattern.
        weight_decay: Adds this times the weight to its gradient, after clipping.
        bias_decay: Likewise for biases.
        clip_norm: A limit on the global norm of the gradients.
        micro_batches: Take each batch in this many parts, to save memory.
        budget: The most that a step may hold on the device, in bytes or as in `"2MiB"`. The fastest
            choice of micro-batches and recomputation that fits is taken, and the data streams in.
        checkpoints: A folder to save the whole state in, along the way and at the end.
        checkpoint_every: Steps between checkpoints. The default is once a minute.
        resume: Go on from the newest checkpoint, if there is one.
        progress: Show progress on stderr. The default does in a terminal or notebook.
        on_progress: Called once all checks have passed, then about once a second and after
            each epoch, with `step`, `total_steps`, `loss`, `loss_scale`, `skipped_steps` and
            `history` as attributes.

    Raises:
        NnjaxError: For a bad setting or bad data.
        NonFiniteError: When overflow persists, naming the first tensor that is not finite.
    """
    require_integer("epochs", epochs, least=0)
    require_integer("batch_size", batch_size)
    require_flag("drop_last", drop_last)
    require_integer("seed", seed, least=0, most=2**32 - 1)
    if checkpoints is None and (resume or checkpoint_every is not None):
        raise NnjaxError("resume and checkpoint_every need a folder. Give one as checkpoints=.")

    budget = None if budget is None else in_bytes(budget)
    setting = Setting.of(
        model, data, validation, loss, loss_weights, batch_size, drop_last, shuffle, seed, budget
    )
    feed, unfitted = setting.feed, unfitted_layers(model)
    _require_passes(feed, "training data", epochs + len(unfitted))
    for path, index in unfitted.items():
        model = standardized(model, path, index, feed.datasets())
    planned = setting.planned(
        model,
        optimizer=optimizer,
        precision=precision,
        trainable=trainable,
        regularizer=regularizer,
        weight_decay=weight_decay,
        bias_decay=bias_decay,
        clip_norm=clip_norm,
        micro_batches=micro_batches,
    )
    state, objective = planned.start.state(), planned.start.step.objective
    validate = None
    if setting.validation is not None:
        scored = setting.feed_for(setting.validation, "validation data", batch_size, None)
        _require_passes(scored, "validation data", epochs)
        validate = functools.partial(score, objective, feed=planned.runner.for_scoring(scored))

    saved, record = None, Record()
    if checkpoints is not None:
        signature = feed.signature() | {
            "seed": seed,
            "precision": state.model.precision,
            "loss": ", ".join(name) if type(name := state.model.task.loss) is tuple else name,
        }
        # Two ranges of one length have slots of one shape, which would restore without a word.
        ranges = planned.start.step.parts.ranges
        signature |= {f"the units of {name} that train": units for name, units in ranges}
        saved = Checkpoints(checkpoints, checkpoint_every, signature)
        if resume and saved_steps(saved.folder):
            state, record = _resumed(saved, state, epochs)

    plan = None if budget is None else Plan.of(planned)
    for caveat in planned.caveats:
        warnings.warn(caveat, stacklevel=2)
    with contextlib.ExitStack() as stack:
        watchers = [on_progress] if on_progress else []
        if is_watched() if progress is None else progress:
            if plan:
                print(plan.summary, file=sys.stderr)
            watchers.append(stack.enter_context(progress_display()))
        if planned.first_members and epochs:
            feed = setting.feed_of(planned.features(feed.first, state.model))
        loop = Loop(
            planned.runner, state, record, feed, epochs, validate, saved, watchers, _after_epoch
        )
        loop.run()
    return Run(loop.state.model, loop.record.history, plan)


def _require_passes(feed: Feed, name: str, passes: int) -> None:
    if isinstance(feed, StreamFeed) and not feed.repeats and passes > 1:
        raise NnjaxError(
            f"{name}: an iterator runs out after one pass, and this run makes {passes}. "
            "Give a list, or an object whose __iter__ starts again."
        )


def _resumed(checkpoints: Checkpoints, like: TrainState, epochs: int) -> tuple[TrainState, Record]:
    state, position = checkpoints.restore(like)
    record = dataclasses.replace(Record(**position), history=tuple(position["history"]))
    begun = len(record.history) + (record.step_in_epoch > 0)
    if begun > epochs:
        raise NnjaxError(
            f"{checkpoints.folder}: the run has reached epoch {begun}, but epochs is {epochs}. "
            f"Ask for {begun} or more."
        )
    return state, record
