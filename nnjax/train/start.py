"""From a model and the settings of a run to its step and its first state."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnjax.errors import NnjaxError, listing, require_integer
from nnjax.nn.layer import Params, key_for
from nnjax.nn.model import Model, require_model
from nnjax.nn.pruned import with_only_pruned_zeros
from nnjax.nn.structure import single_layers, undistributed
from nnjax.nn.walk import named_weights
from nnjax.optim.masters import starting_from
from nnjax.optim.trees import map_weights
from nnjax.train.logits import require_logits
from nnjax.train.objective import LossLike, Objective, remembered
from nnjax.train.optimizer import Optimizer
from nnjax.train.placement import Placement
from nnjax.train.precision import Precision, PrecisionLike
from nnjax.train.rules import Rules, Strength
from nnjax.train.signed_labels import none_seen
from nnjax.train.staging import mixes_rows
from nnjax.train.standardizing import require_fitted
from nnjax.train.step import Step, TrainState
from nnjax.train.trainable import Trainable, select, with_frozen_layers


def make_step(
    model: Model,
    *,
    loss: LossLike,
    loss_weights: Sequence[float] | None = None,
    optimizer: optax.GradientTransformation,
    precision: PrecisionLike = None,
    trainable: Trainable | None = None,
    regularizer: Mapping[str, Strength] | None = None,
    weight_decay: Strength = None,
    bias_decay: Strength = None,
    clip_norm: Strength = None,
    micro_batches: int = 1,
    seed: int = 0,
) -> tuple[TrainState, Step]:
    """The step that `fit` runs, and its first state, for a loop of your own.

    `step(state, batch)` is pure: jit it, scan it, donate its state. A batch is (inputs, labels) or
    (inputs, labels, mask). It gives the next state and a dict of float32 scalars: `loss`, `count`
    and `unlabelled`; `correct` where there are classes; `penalty` with a regulariser; and in
    mixed precision `loss_scale` and `skipped`. The arguments are those of `fit`.

    >>> from nnjax import nn
    >>> x, y = jnp.ones((4, 3)), jnp.zeros((4, 1))
    >>> model = Model.create(nn.FullyConnected(1), x)
    >>> state, step = make_step(model, loss="mse", optimizer=optax.sgd(0.1))
    >>> state, metrics = jax.jit(step)(state, (x, y))
    >>> int(state.step), int(metrics["count"])
    (1, 4)
    """
    require_model(model)
    require_fitted(model)
    start = Start.of(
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
    require_logits(start.step.objective, start.model)
    state, seen = start.state(), none_seen(start.step.objective, start.model)
    return state._replace(opt_state=(*state.opt_state, seen)) if seen.ones else state, start.step


@dataclasses.dataclass(frozen=True)
class Start:
    """A run before its state is made.

    Attributes:
        model: With its weights in storage.
        unrounded: What trains, as it was given. The masters start there.
    """

    step: Step
    model: Model
    unrounded: Params
    seed: int

    @classmethod
    def of(
        cls,
        model: Model,
        *,
        loss: LossLike,
        optimizer: optax.GradientTransformation,
        loss_weights: Sequence[float] | None = None,
        precision: PrecisionLike = None,
        trainable: Trainable | None = None,
        micro_batches: int = 1,
        seed: int = 0,
        placement: Placement = Placement(),  # noqa: B008
        **strengths: Any,
    ) -> Self:
        require_integer("micro_batches", micro_batches)
        require_integer("seed", seed, least=0, most=2**32 - 1)
        types = Precision.of(precision, model)
        # Its weights may come sharded over a mesh of the caller's.
        model, parts = select(trainable, placement.devices.ordinary(model), seed)
        rules = Rules.of(named_weights(model), parts.names, **strengths)
        unrounded, model = parts.of(with_only_pruned_zeros(model)), types.applied_to(model, parts)
        computing = dataclasses.replace(model, precision=types.compute)
        objective = Objective.of(with_frozen_layers(computing, parts.names), loss, loss_weights)
        if micro_batches > 1 and len(objective.terms) > 1:
            raise NnjaxError(
                "micro_batches weighs each part by the items that one loss counts, but there are "
                f"{len(objective.terms)} losses. Use a smaller batch_size instead."
            )
        weighting = tuple(map(float, loss_weights or ()))
        # Compiled code would give back the holdout of whichever equal model it was traced for.
        task = dataclasses.replace(
            model.task, loss=remembered(loss), loss_weights=weighting, holdout=None
        )
        model = dataclasses.replace(model, task=task)
        scale = types.scale_for(parts.of(model.params))
        step = Step(
            objective,
            Optimizer.of(optimizer, map_weights(_float32_shape, unrounded)),
            rules,
            parts,
            scale,
            micro_batches,
            types.overflow == "retry",
            placement,
        )
        if step.optimizer.per_example:
            _require_separate_examples(step)
        return cls(step, model, unrounded, seed)

    def state(self) -> TrainState:
        model, unrounded = self.step.placement.devices.copied((self.model, self.unrounded))
        return _first_state(self.step, model, unrounded, np.uint32(self.seed))

    @functools.cached_property
    def shapes(self) -> TrainState:
        state = _first_state.eval_shape(self.step, self.model, self.unrounded, np.uint32(self.seed))
        return self.step.placement.shapes(state)


def _float32_shape(weight: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(weight.shape, jnp.float32)


def _require_separate_examples(step: Step) -> None:
    """Differential privacy holds only if no example can change another's gradient."""
    mixing = [
        "/".join(path) or layer._default_name()
        for path, layer in single_layers(step.objective.network)
        if mixes_rows(undistributed(layer))
    ]
    problem = None
    if mixing:
        problem = f"{listing(mixing)} take statistics from the whole batch. Freeze or replace them"
    elif step.rules.clip_norm:
        problem = "clip_norm takes one norm over all. Use only the optimizer's l2_norm_clip"
    elif step.micro_batches > 1:
        problem = "micro_batches would add them up. Use a smaller batch_size instead"
    if problem:
        raise NnjaxError(
            f"the optimizer needs a separate gradient for each example, but {problem}."
        )


@functools.partial(jax.jit, static_argnums=0)
def _first_state(step: Step, model: Model, unrounded: Params, seed: jax.Array) -> TrainState:
    opt_state = starting_from(unrounded, step.first_opt_state(model.params))
    key = key_for(jax.random.key(seed), "/training")
    # With buffers of its own, the state can be donated and the model passed in stays usable.
    state = jax.tree.map(jnp.copy, TrainState(model, opt_state, jnp.zeros((), jnp.int32), key))
    return step.placement.kept(state)
