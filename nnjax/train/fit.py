"""Training a model."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from nnjax.data.dataset import Dataset
from nnjax.data.feeds import Feed, StreamFeed, feed_of
from nnjax.errors import NnjaxError, require_flag, require_integer
from nnjax.nn.model import Model
from nnjax.train.checkpoints import Checkpoints, saved_steps
from nnjax.train.evaluate import score
from nnjax.train.labels import check_dataset
from nnjax.train.loop import Loop
from nnjax.train.objective import LossLike, Objective, per_item_needed
from nnjax.train.precision import PrecisionLike
from nnjax.train.progress import Progress, is_watched, progress_display
from nnjax.train.record import Record
from nnjax.train.rules import Strength
from nnjax.train.standardizing import standardized, unfitted_layers
from nnjax.train.step import TrainState, make_step
from nnjax.train.trainable import Trainable


@dataclasses.dataclass(frozen=True)
class Run:
    """What `fit` gives.

    Attributes:
        model: The trained model, each weight in its storage format.
        history: A dict for each epoch: `epoch`, `step`, `loss` and, where they apply, `accuracy`,
            `penalty`, `unlabelled`, `val_loss`, `val_accuracy`, `loss_scale` and `skipped_steps`.
    """

    model: Model
    history: tuple[dict[str, float], ...]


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
        trainable: `all`, `biases` or `last N` layers; or a dict from pattern to `all`, `biases`
            or `none`.
        regularizer: `{"l2": k}` adds k/2 times the weights' sum of squares to the loss. Here and
            in the next three, a number may also be a dict of numbers by pattern.
        weight_decay: Adds this times the weight to its gradient, after clipping.
        bias_decay: Likewise for biases.
        clip_norm: A limit on the global norm of the gradients.
        micro_batches: Take each batch in this many parts, to save memory.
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

    objective = Objective.of(model, loss, loss_weights)
    check = functools.partial(check_dataset, objective, model)
    feed_for = functools.partial(feed_of, check=check, may_fill=objective.ignores_filler)
    data, validation = held_out(data, validation, check, seed=seed, shuffle=shuffle)
    feed = feed_for(
        data, "training data", batch_size, seed if shuffle else None, drop_last=drop_last
    )
    if micro_batches != 1 and not check(feed.first):
        raise per_item_needed("micro-batches")
    unfitted = unfitted_layers(model)
    _require_passes(feed, "training data", epochs + len(unfitted))
    for path, index in unfitted.items():
        model = standardized(model, path, index, feed.datasets())

    state, step = make_step(
        model,
        loss=loss,
        loss_weights=loss_weights,
        optimizer=optimizer,
        precision=precision,
        trainable=trainable,
        regularizer=regularizer,
        weight_decay=weight_decay,
        bias_decay=bias_decay,
        clip_norm=clip_norm,
        micro_batches=micro_batches,
        seed=seed,
    )
    validate = None
    if validation is not None:
        scored = feed_for(validation, "validation data", batch_size, None)
        _require_passes(scored, "validation data", epochs)
        validate = functools.partial(score, step.objective, feed=scored)

    saved, record = None, Record()
    if checkpoints is not None:
        signature = feed.signature() | {
            "seed": seed,
            "precision": state.model.precision,
            "loss": ", ".join(name) if type(name := state.model.task.loss) is tuple else name,
        }
        saved = Checkpoints(checkpoints, checkpoint_every, signature)
        if resume and saved_steps(saved.folder):
            state, record = _resumed(saved, state, epochs)

    with contextlib.ExitStack() as stack:
        watchers = [on_progress] if on_progress else []
        if is_watched() if progress is None else progress:
            watchers.append(stack.enter_context(progress_display()))
        loop = Loop(step, state, record, feed, epochs, validate, saved, watchers, _after_epoch)
        loop.run()
    return Run(loop.state.model, loop.record.history)


def held_out(
    data: Any, validation: Any, check: Callable[[Dataset], bool], *, seed: int, shuffle: bool
) -> tuple[Any, Any]:
    if not isinstance(validation, numbers.Real):
        return data, validation
    if validation == 0:
        return data, None
    if not isinstance(data, Dataset | tuple):
        raise NnjaxError(
            "validation is a fraction, which needs arrays. With batches, give data of its own."
        )
    dataset = data if isinstance(data, Dataset) else Dataset.of(data, "training data")
    check(dataset)  # before the split, while rows have the numbers that the user knows
    return dataset.split(float(validation), seed=seed, shuffle=shuffle)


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
