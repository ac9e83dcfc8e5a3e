"""One training step, as a pure function."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnjax import optim
from nnjax.data.dataset import Batch, as_batch
from nnjax.errors import NnjaxError, require_integer
from nnjax.nn.grids import after_training_step
from nnjax.nn.layer import Params, State, key_for
from nnjax.nn.model import Model, require_model
from nnjax.nn.walk import named_weights
from nnjax.optim.masters import starting_from
from nnjax.optim.scaling import SMALLEST_SCALE, LossScaleState
from nnjax.optim.skipping import SkipState
from nnjax.optim.trees import all_true, find_state, finite_leaves
from nnjax.train.identity import Optimizer
from nnjax.train.micro_batches import in_parts
from nnjax.train.objective import LossLike, Metrics, Objective, remembered
from nnjax.train.precision import Precision, PrecisionLike
from nnjax.train.rules import Rules, Strength
from nnjax.train.standardizing import require_fitted
from nnjax.train.trainable import Trainable, merged, only, trained_names, with_frozen_layers


class TrainState(NamedTuple):
    """All that a step reads and writes. `model` holds the weights in their storage format."""

    model: Model
    opt_state: optax.OptState
    step: jax.Array
    key: jax.Array


def make_step(
    model: Model,
    *,
    loss: LossLike,
    loss_weights: Sequence[float] | None = None,
    optimizer: optax.GradientTransformation,
    precision: PrecisionLike = None,
    trainable: Trainable = "all",
    regularizer: Mapping[str, Strength] | None = None,
    weight_decay: Strength = None,
    bias_decay: Strength = None,
    clip_norm: Strength = None,
    micro_batches: int = 1,
    seed: int = 0,
) -> tuple[TrainState, "Step"]:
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
    require_integer("micro_batches", micro_batches)
    require_integer("seed", seed, least=0, most=2**32 - 1)
    weights, types = named_weights(model), Precision.of(precision, model)
    trains = trained_names(trainable, weights)
    rules = Rules.of(
        weights,
        trains,
        regularizer=regularizer,
        weight_decay=weight_decay,
        bias_decay=bias_decay,
        clip_norm=clip_norm,
    )
    unrounded, model = only(trains, model.params), types.applied_to(model, trains)
    objective = Objective.of(with_frozen_layers(model, trains), loss, loss_weights)
    if micro_batches > 1 and len(objective.terms) > 1:
        raise NnjaxError(
            "micro_batches weighs each part by the items that one loss counts, but there are "
            f"{len(objective.terms)} losses. Use a smaller batch_size instead."
        )
    weighting = tuple(map(float, loss_weights or ()))
    task = dataclasses.replace(model.task, loss=remembered(loss), loss_weights=weighting)
    model = dataclasses.replace(model, task=task)
    trained = only(trains, model.params)
    step = Step(
        objective,
        Optimizer.of(optimizer),
        rules,
        trains,
        types.scale_for(trained),
        micro_batches,
        retries=types.overflow == "retry",
    )
    return _first_state(step, model, unrounded, np.uint32(seed)), step


@functools.partial(jax.jit, static_argnums=0)
def _first_state(step: "Step", model: Model, unrounded: Params, seed: jax.Array) -> TrainState:
    opt_state = step.transformation().init(only(step.trains, model.params))
    opt_state = starting_from(unrounded, opt_state)
    key = key_for(jax.random.key(seed), "/training")
    # With buffers of its own, the state can be donated and the model passed in stays usable.
    return jax.tree.map(jnp.copy, TrainState(model, opt_state, jnp.zeros((), jnp.int32), key))


@dataclasses.dataclass(frozen=True)
class Step:
    """The settings of a step. Equal settings share compiled code."""

    objective: Objective
    optimizer: Optimizer
    rules: Rules
    trains: frozenset[str]
    loss_scale: float | str | None
    micro_batches: int
    retries: bool = False

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        model, batch = state.model, as_batch(batch)
        trained = only(self.trains, model.params)
        if self.retries and self.loss_scale is not None:
            state, (grads, metrics, layer_state) = self._until_finite(state, batch)
        else:
            grads, metrics, layer_state = self.gradients(state, batch)

        def value_fn(masters: Params) -> jax.Array:
            return self._loss(state, masters, model.state, batch, self._key(state))[0]

        # Line searches and plateau schedules take these; other optimisers ignore them.
        extra = {"value": metrics["loss"], "grad": grads, "value_fn": value_fn}
        layer_state = after_training_step(model.network, model.example.symbols(), layer_state)
        updates, opt_state = self.transformation().update(grads, state.opt_state, trained, **extra)
        if (scaling := find_state(opt_state, LossScaleState)) is not None:
            metrics["loss_scale"] = scaling.loss_scale
        if (skipping := find_state(opt_state, SkipState)) is not None:
            skipped = skipping.skipped_in_a_row > 0
            metrics["skipped"] = skipped.astype(jnp.float32)
            layer_state = jax.tree.map(
                functools.partial(jnp.where, skipped), model.state, layer_state
            )
        params = merged(model.params, optax.apply_updates(trained, updates))
        model = dataclasses.replace(model, params=params, state=layer_state)
        return TrainState(model, opt_state, state.step + 1, state.key), metrics

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        inner = self.rules.before(self.optimizer.transformation)
        if self.loss_scale is None:
            return inner
        if isinstance(self.loss_scale, str):
            return optim.mixed_precision(inner)
        scale = optim.dynamic_loss_scale(self.loss_scale) if self.retries else self.loss_scale
        return optim.mixed_precision(inner, loss_scale=scale)

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Params, Metrics, State]:
        differentiate = optim.scaled_value_and_grad(
            functools.partial(self._loss, state), state.opt_state, has_aux=True
        )

        def of(layer_state: State, batch: Batch, key: jax.Array) -> tuple[Params, Metrics, State]:
            trained = only(self.trains, state.model.params)
            (_, (metrics, layer_state)), grads = differentiate(trained, layer_state, batch, key)
            return grads, metrics, layer_state

        whole = of if self.micro_batches == 1 else in_parts(of, self.micro_batches)
        return whole(state.model.state, batch, self._key(state))

    def _until_finite(self, state: TrainState, batch: Batch) -> tuple[TrainState, Any]:
        """`gradients` at the first scale that does not overflow, and the state with that scale."""

        def at(scale: jax.Array) -> TrainState:
            scaling = (state.opt_state[0]._replace(loss_scale=scale), *state.opt_state[1:])
            return state._replace(opt_state=scaling)

        def attempt(last: Any) -> Any:
            scale = last[0] / 2
            grads, metrics, _ = result = self.gradients(at(scale), batch)
            curable = jnp.isfinite(metrics["loss"]) & (scale > SMALLEST_SCALE)
            return scale, curable & ~all_true(finite_leaves(grads)), result

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(self.gradients, state, batch))
        first = 2 * state.opt_state[0].loss_scale, jnp.array(True), nothing
        scale, _, result = jax.lax.while_loop(lambda last: last[1], attempt, first)
        return at(scale), result

    def _key(self, state: TrainState) -> jax.Array:
        return jax.random.fold_in(state.key, state.step)

    def _loss(
        self, state: TrainState, trained: Params, layer_state: State, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, tuple[Metrics, State]]:
        metrics, layer_state = self.objective(
            merged(state.model.params, trained), layer_state, batch, key
        )
        if self.rules.l2 or self.rules.foreign:
            metrics["penalty"] = self.rules.penalty(trained)
            metrics["loss"] += metrics["penalty"]
        return metrics["loss"], (metrics, layer_state)
