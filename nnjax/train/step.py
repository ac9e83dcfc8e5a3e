"""One training step, as a pure function."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnjax import optim
from nnjax.data.dataset import Batch, as_batch
from nnjax.nn.layer import Params, State
from nnjax.nn.model import Model
from nnjax.nn.pruned import pruned_weights
from nnjax.optim.masters import masters_of, rounded_like
from nnjax.optim.pruning import keep_zeros
from nnjax.optim.scaling import SMALLEST_SCALE, LossScaleState
from nnjax.optim.skipping import SkipState
from nnjax.optim.trees import all_true, find_state, finite_leaves, map_weights
from nnjax.train.integer_layers import with_room_for_dropout, with_scales_following
from nnjax.train.micro_batches import Result, in_parts
from nnjax.train.objective import Metrics, Objective, minimized
from nnjax.train.optimizer import Optimizer, evaluation_weights, twice_differentiable
from nnjax.train.parts import Parts
from nnjax.train.placement import Placement
from nnjax.train.rules import Rules
from nnjax.train.signed_labels import OnesSeen, watched


class TrainState(NamedTuple):
    """All that a step reads and writes. `model` holds the weights in their storage format."""

    model: Model
    opt_state: optax.OptState
    step: jax.Array
    key: jax.Array


class TrainingWeights(NamedTuple):
    """The last entry of `opt_state` if gradients are taken at other weights than the model's.

    The model then holds the weights to evaluate, so whatever reads or saves it gets those.
    """

    training_weights: Params


@dataclasses.dataclass(frozen=True)
class Step:
    """The settings of a step. Equal settings share compiled code."""

    objective: Objective
    optimizer: Optimizer
    rules: Rules
    parts: Parts
    loss_scale: float | str | None
    micro_batches: int
    retries: bool = False
    placement: Placement = Placement()  # noqa: RUF009

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        if not isinstance(batch, Batch):  # a user's own, where `fit` has checked its batches
            batch = as_batch(batch)
            rows = math.ceil(batch.size / self.micro_batches)
            self.objective.require_batch_statistics(state.model, batch, rows)
        if type(state.opt_state) is tuple and isinstance(seen := state.opt_state[-1], OnesSeen):
            state, metrics = self(state._replace(opt_state=state.opt_state[:-1]), batch)
            seen, metrics = watched(self.objective, seen, batch, metrics)
            return state._replace(opt_state=(*state.opt_state, seen)), metrics
        state, result = self.until_finite(state, lambda state: self.gradients(state, batch))
        return self.applied(state, result, **self._functions_of_masters(state, batch))

    def gradients(self, state: TrainState, batch: Batch) -> Result:
        if self.optimizer.per_example:
            return self._gradients_by_example(state, batch)
        of = functools.partial(self.gradients_of_part, state)
        whole = of if self.micro_batches == 1 else in_parts(of, self.micro_batches)
        return whole(state.model.state, batch, self.key(state))

    def gradients_of_part(
        self, state: TrainState, layer_state: State, batch: Batch, key: jax.Array
    ) -> Result:
        return self._differentiated(state, layer_state, self.placement.devices.by_rows(batch), key)

    def _differentiated(
        self, state: TrainState, layer_state: State, batch: Batch, key: jax.Array
    ) -> Result:
        params = self.for_training(state).model.params
        layer_state = with_room_for_dropout(state.model, layer_state)
        differentiate = optim.scaled_value_and_grad(
            functools.partial(self._loss, params), state.opt_state, has_aux=True
        )
        (_, aux), grads = differentiate(self.parts.of(params), layer_state, batch, key)
        return Result(grads, *aux)

    def _gradients_by_example(self, state: TrainState, batch: Batch) -> Result:
        """Gradients with a leading axis of rows. Those of batch padding are zero."""

        def of_row(row: Batch, key: jax.Array) -> Params:
            alone = jax.tree.map(lambda x: x[None], row)
            grads = self._differentiated(state, state.model.state, alone, key).grads
            is_real = True if row.rows is None else row.rows
            return jax.tree.map(lambda g: jnp.where(is_real, g, 0), grads)

        batch, key = self.placement.devices.by_rows(batch), self.key(state)
        grads = jax.vmap(of_row)(batch, jax.random.split(key, batch.size))
        return self._differentiated(state, state.model.state, batch, key)._replace(grads=grads)

    def until_finite(
        self, state: TrainState, gradients: Callable[[TrainState], Result]
    ) -> tuple[TrainState, Result]:
        """With `retries`, take the first loss scale that does not overflow, and keep it."""
        if not self.retries or self.loss_scale is None:
            return state, gradients(state)

        def at(scale: jax.Array) -> TrainState:
            scaling = (state.opt_state[0]._replace(loss_scale=scale), *state.opt_state[1:])
            return state._replace(opt_state=scaling)

        def attempt(last: Any) -> Any:
            scale = last[0] / 2
            grads, metrics, _ = result = gradients(at(scale))
            curable = jnp.isfinite(metrics["loss"]) & (scale > SMALLEST_SCALE)
            return scale, curable & ~all_true(finite_leaves(grads)), result

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradients, state))
        first = 2 * state.opt_state[0].loss_scale, jnp.array(True), nothing
        scale, _, result = jax.lax.while_loop(lambda last: last[1], attempt, first)
        return at(scale), result

    def applied(
        self, state: TrainState, result: Result, **extra: Any
    ) -> tuple[TrainState, Metrics]:
        """The optimiser's step. Some optimisers read the loss, or call functions in `extra`."""
        state = self.for_training(state)
        model, (grads, metrics, layer_state) = state.model, result
        trained, extra = (
            self.parts.of(model.params),
            extra | {"value": metrics.pop("objective", metrics["loss"]), "grad": grads},
        )
        extra = {name: extra[name] for name in self.optimizer.extra_args if name in extra}
        transformation = self.transformation(pruned_weights(model))
        updates, opt_state = transformation.update(grads, state.opt_state, trained, **extra)
        if (scaling := find_state(opt_state, LossScaleState)) is not None:
            metrics["loss_scale"] = scaling.loss_scale
        if (skipping := find_state(opt_state, SkipState)) is not None:
            skipped = skipping.skipped_in_a_row > 0
            metrics["skipped"] = skipped.astype(jnp.float32)
            layer_state = jax.tree.map(
                functools.partial(jnp.where, skipped), model.state, layer_state
            )
        params = self.parts.stored(model.params, optax.apply_updates(trained, updates))
        stepped = dataclasses.replace(model, params=params, state=layer_state)
        model = with_scales_following(model, stepped)
        state = self._for_evaluation(TrainState(model, opt_state, state.step + 1, state.key))
        return self.placement.kept(state), metrics

    def first_opt_state(self, params: Params) -> optax.OptState:
        return self._with_training_weights(
            self.transformation().init(self.parts.of(params)), params
        )

    def for_training(self, state: TrainState) -> TrainState:
        """The state whose model holds the weights at which gradients are taken."""
        if not self.optimizer.averages:
            return state
        *opt_state, (weights,) = state.opt_state
        params = map_weights(lambda w, own: w if own is None else own, state.model.params, weights)
        model = dataclasses.replace(state.model, params=params)
        return state._replace(model=model, opt_state=tuple(opt_state))

    def _for_evaluation(self, state: TrainState) -> TrainState:
        """The inverse of `for_training`."""
        if not self.optimizer.averages:
            return state
        params = state.model.params
        trained = self.parts.of(params)
        masters = masters_of(trained, state.opt_state)
        rounded = rounded_like(trained, masters, evaluation_weights(state.opt_state, masters))
        evaluated = dataclasses.replace(state.model, params=self.parts.stored(params, rounded))
        return state._replace(
            model=with_scales_following(state.model, evaluated),
            opt_state=self._with_training_weights(state.opt_state, params),
        )

    def _with_training_weights(self, opt_state: Any, params: Params) -> optax.OptState:
        if not self.optimizer.averages:
            return opt_state
        return (*opt_state, TrainingWeights(Parts(self.parts.names).of(params)))

    def _functions_of_masters(self, state: TrainState, batch: Batch) -> dict[str, Any]:
        """The batch's loss and gradient, for optimisers that probe them at other weights."""
        model = self.for_training(state).model
        layer_state = with_room_for_dropout(model, model.state)

        def loss(step: Step, masters: Params) -> jax.Array:
            params = self.parts.stored(model.params, masters) if self.parts.ranges else model.params
            params = jax.lax.stop_gradient(params)
            return step._loss(params, masters, layer_state, batch, self.key(state))[0]

        # These derivatives are taken inside the optimiser, where no loss scale protects them.
        objective = dataclasses.replace(self.objective, precision="float32")

        def in_float32(masters: Params) -> jax.Array:
            return loss(dataclasses.replace(self, objective=objective), masters)

        return {
            "value_fn": lambda masters: loss(self, masters),
            "obj_fn": twice_differentiable(in_float32),
            "grad_fn": lambda masters, _: self.rules.applied(
                jax.grad(in_float32)(masters), masters
            ),
        }

    def transformation(self, pruned: Collection[str] = ()) -> optax.GradientTransformationExtraArgs:
        inner = keep_zeros(self.rules.before(self.optimizer.transformation), pruned)
        if self.loss_scale is None:
            return inner
        if isinstance(self.loss_scale, str):
            return optim.mixed_precision(inner)
        scale = optim.dynamic_loss_scale(self.loss_scale) if self.retries else self.loss_scale
        return optim.mixed_precision(inner, loss_scale=scale)

    def key(self, state: TrainState) -> jax.Array:
        return jax.random.fold_in(state.key, state.step)

    def _loss(
        self, params: Params, trained: Params, layer_state: State, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, tuple[Metrics, State]]:
        metrics, layer_state = self.objective(
            self.parts.within(params, trained), layer_state, batch, key
        )
        if self.rules.l2 or self.rules.foreign:
            metrics["penalty"] = self.rules.penalty(trained)
            for name in metrics.keys() & {"loss", "objective"}:
                metrics[name] += metrics["penalty"]
        return minimized(metrics), (metrics, layer_state)
