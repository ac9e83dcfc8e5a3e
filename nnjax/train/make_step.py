"""Building a training step and its initial state from a model and the options of a run."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnjax.errors import NnjaxError, listing
from nnjax.jit_cache import jit_cache
from nnjax.nn.layer import Params, key_for, layer_name, traits
from nnjax.nn.model import Model, require_model
from nnjax.nn.task import Task, without_threshold
from nnjax.nn.traversal import leaf_layers
from nnjax.nn.weights import named_weights, with_only_pruned_zeros
from nnjax.optim.loss_scale import INITIAL_LOSS_SCALE
from nnjax.optim.masters import MasterState, masters_of, with_masters
from nnjax.optim.trees import find_state, map_states, map_weights
from nnjax.train.checks import require_logits
from nnjax.train.options import FitOptions, LossLike, PrecisionLike, Strength, Trainable
from nnjax.train.standardize import require_fitted
from nnjax.train.step.filling import run_without_compiling
from nnjax.train.step.objective import Objective, initial_ones_seen, loss_names
from nnjax.train.step.optimizer import TracedOptimizer
from nnjax.train.step.precision import Precision, weights_needing_masters
from nnjax.train.step.qat import ScaleTracker
from nnjax.train.step.regularization import Regularization
from nnjax.train.step.step import Placement, TrainState, TrainStep, with_task
from nnjax.train.step.trainable import select_trainable, with_frozen_layers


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
    ema: float | None = None,
    micro_batches: int = 1,
    seed: int = 0,
) -> tuple[TrainState, TrainStep]:
    """Build the step that `fit` runs, and its initial state, for a training loop of your own.

    `step(state, batch)` is pure: jit it, scan it, donate its state. A batch is (inputs, labels),
    perhaps with a mask and then weights. It gives the next state and a dict of float32 scalars:
    `loss`, `count` and `unlabelled`; `correct` where there are classes; `penalty` with a
    regulariser or an auxiliary loss; and in mixed precision `loss_scale` and `skipped`. The
    arguments are those of `fit`.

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
    # The caller may shard or map the step in any way, so the optimiser is traced along with it.
    setup = StepSetup.of(model, FitOptions.from_arguments(locals()), Placement(), hoists=False)
    require_logits(setup.step.objective, setup.model)
    state, seen = setup.initial_state(), initial_ones_seen(setup.step.objective, setup.model)
    return state._replace(opt_state=(*state.opt_state, seen)) if seen.ones else state, setup.step


@dataclasses.dataclass(frozen=True)
class StepSetup:
    """A run's step and starting model. The optimiser's state is not allocated until asked for.

    Attributes:
        model: The model, with its weights in their storage formats.
        unrounded: The weights that train, before that rounding. The master weights start from them.
        loss_scale: The number that the scale starts at, "dynamic", or None in plain float32.
    """

    step: TrainStep
    model: Model
    unrounded: Params
    seed: int
    loss_scale: float | str | None

    @classmethod
    def of(
        cls,
        model: Model,
        options: FitOptions,
        placement: Placement,
        class_weights: tuple[Any, ...] | None = None,
        *,
        hoists: bool = True,
    ) -> Self:
        """Build the step. With `hoists`, the optimiser's settings are among its leaves."""
        loss, loss_weights, seed = options.loss, options.loss_weights, options.seed
        types = Precision.of(options.precision, model)
        # The model's weights may be sharded over the caller's own mesh.
        model, parts = select_trainable(options.trainable, placement.devices.uncommit(model), seed)
        regularization = Regularization.of(named_weights(model), parts.names, options)
        unrounded = parts.of(with_only_pruned_zeros(model))
        model = types.store_weights(model, parts)
        computing = dataclasses.replace(model, precision=types.compute)
        objective = Objective.of(with_frozen_layers(computing, parts.names), loss, loss_weights)
        if options.micro_batches > 1 and len(objective.terms) > 1:
            raise NnjaxError(
                "micro_batches weighs each part by the items that one loss counts, but there are "
                f"{len(objective.terms)} losses. Use a smaller batch_size instead."
            )
        weighting = tuple(map(float, loss_weights or ()))
        # A compiled step would give back the holdout of whichever equal model it was traced for.
        task = dataclasses.replace(
            model.task, loss=loss_names(loss), loss_weights=weighting, holdout=None
        )
        model = dataclasses.replace(model, task=without_threshold(task))  # steps would outdate it
        scale, retries = types.loss_scale_for(parts.of(model.params)), types.overflow == "retry"
        is_fixed = isinstance(scale, float) and not retries
        masters = map_weights(lambda w: jax.ShapeDtypeStruct(w.shape, jnp.float32), unrounded)
        hoists = hoists and _are_plain(unrounded)
        optimizer = TracedOptimizer.of(options.optimizer, masters, hoists=hoists, ema=options.ema)
        is_stochastic = types.rounding == "stochastic" or optimizer.asks_for_stochastic_rounding
        step = TrainStep(
            dataclasses.replace(objective, class_weights=class_weights),
            optimizer,
            regularization,
            parts,
            None if scale is None else "fixed" if is_fixed else "dynamic",
            options.micro_batches,
            retries,
            placement,
            ScaleTracker.of(model),
            weights_needing_masters(model, parts) if is_stochastic and scale else None,
        )
        if step.optimizer.per_example:
            _require_separate_examples(step)
        return cls(step, model, unrounded, int(seed), scale)

    def initial_state(self) -> TrainState:
        initializer = _initial_state(jax.tree.structure(self.step))
        arrays = self.step.placement.devices.replicate(self._arrays())
        state = run_without_compiling(initializer, self.step, *arrays)
        return with_task(state, self.model.task)

    @functools.cached_property
    def shapes(self) -> TrainState:
        """The shapes, types and shardings of the initial state, as compiled code takes it."""
        initializer = _initial_state(jax.tree.structure(self.step))
        return self.step.placement.shapes(initializer.eval_shape(self.step, *self._arrays()))

    def _arrays(self) -> tuple[Model, Params, jax.Array, np.float32]:
        """What the initial state is made from."""
        model = dataclasses.replace(self.model, task=Task())
        scale = self.loss_scale if isinstance(self.loss_scale, float) else INITIAL_LOSS_SCALE
        key = key_for(jax.random.key(self.seed), "/training")
        return model, self.unrounded, key, np.float32(scale)


def _are_plain(weights: Params) -> bool:
    """Whether the step will see the master weights as float32 that is on no mesh of the user's."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(weights)]
    return all(own.dtype.itemsize <= 4 and own.sharding.mesh.empty for own in types)


def _require_separate_examples(step: TrainStep) -> None:
    """Differential privacy holds only if no example can change another's gradient."""
    mixing = [
        layer_name(layer, path)
        for path, layer in leaf_layers(step.objective.network)
        if traits(layer).mixes_examples
    ]
    problem = None
    if mixing:
        problem = f"{listing(mixing)} take statistics from the whole batch. Freeze or replace them"
    elif step.regularization.clip_norm:
        problem = "clip_norm takes one norm over all. Use only the optimizer's l2_norm_clip"
    elif step.micro_batches > 1:
        problem = "micro_batches would add them up. Use a smaller batch_size instead"
    if problem:
        raise NnjaxError(
            f"the optimizer needs a separate gradient for each example, but {problem}."
        )


@jit_cache()
def _initial_state(
    step: TrainStep, model: Model, unrounded: Params, key: jax.Array, loss_scale: jax.Array
) -> TrainState:
    opt_state = with_masters(unrounded, step.initial_opt_state(model.params, loss_scale, key))
    opt_state = _started_from_masters(step, model.params, opt_state)
    # With buffers of its own, the state can be donated and the model passed in stays usable.
    model, opt_state = jax.tree.map(jnp.copy, (model, opt_state))
    return step.placement.constrain(TrainState(model, opt_state, jnp.zeros((), jnp.int32), key))


def _started_from_masters(step: TrainStep, params: Params, opt_state: Any) -> optax.OptState:
    """Start the optimiser from the master weights, and not from the rounded ones.

    Some keep the weights that they start from. Prodigy would take the rounding error for a step
    that it had made, and never raise its learning rate.
    """
    masters = masters_of(step.parts.of(params), opt_state)
    if (fresh := find_state(step.transformation().init(masters), MasterState)) is None:
        return opt_state
    return map_states(MasterState, lambda own: own._replace(inner=fresh.inner), opt_state)
