"""One training step as a pure function, with its micro-batches and the sharding of its state."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from nnjax import optim
from nnjax.data.dataset import Batch, as_batch
from nnjax.distributed.devices import Devices
from nnjax.errors import NnjaxError
from nnjax.nn.layer import Params, State, key_for
from nnjax.nn.model import Model, positional_batch
from nnjax.nn.task import Task
from nnjax.nn.weights import pruned_weights
from nnjax.optim.loss_scale import MIN_LOSS_SCALE, LossScaleState
from nnjax.optim.masters import apply_masters, masters_of, masters_without_updates, rounded_like
from nnjax.optim.pruning import keep_zeros
from nnjax.optim.skipping import SkipState
from nnjax.optim.stochastic import stochastic_rounding_except
from nnjax.optim.trees import Finiteness, find_state, map_weights
from nnjax.patterns import named_leaves
from nnjax.train.options import FitOptions
from nnjax.train.step.means import Metrics, divisor
from nnjax.train.step.objective import Objective, OnesSeen, training_loss, with_penalty
from nnjax.train.step.optimizer import TracedOptimizer, evaluation_weights, twice_differentiable
from nnjax.train.step.qat import ScaleTracker
from nnjax.train.step.regularization import Regularization
from nnjax.train.step.trainable import TrainableParts

_MEANS = ("loss", "objective", "penalty")


class TrainState(NamedTuple):
    """The state that a step reads and writes. `model` holds the weights as they are stored."""

    model: Model
    opt_state: optax.OptState
    step: jax.Array
    key: jax.Array


class TrainingWeights(NamedTuple):
    """The last entry of `opt_state` if gradients are taken at other weights than the model's.

    The model then holds the weights to evaluate, so whatever reads or saves it gets those.
    """

    training_weights: Params


class BackwardResult(NamedTuple):
    """The gradients, metrics and next layer state of a backward pass, or a sum of several."""

    grads: Params
    metrics: Metrics
    state: State

    def zeros(self, state: State) -> Self:
        """Zeros of this result's shapes, to add micro-batches to."""
        return jax.tree.map(jnp.zeros_like, self)._replace(state=state)

    def plus(self, part: Self, batch: Batch) -> "BackwardResult":
        """Add a micro-batch, times the weight of its items, so that `average` gives the mean."""
        weight = part.metrics.get("weight", part.metrics["count"])
        grads, metrics = jax.tree.map(jnp.add, self[:2], part.times(weight)[:2])
        state = jax.tree.map(lambda *xs: jnp.where(batch.rows.any(), *xs), part.state, self.state)
        return BackwardResult(grads, metrics, state)

    def average(self) -> "BackwardResult":
        """Divide accumulated gradients and losses by the weight of all items."""
        if "weight" in self.metrics:
            return self.times(1 / divisor(self.metrics["weight"]))
        return self.times(1 / jnp.maximum(self.metrics["count"], 1))

    def times(self, factor: jax.Array) -> "BackwardResult":
        grads, metrics, state = self
        means = {name: value * factor for name, value in metrics.items() if name.endswith(_MEANS)}
        return BackwardResult(jax.tree.map(lambda g: g * factor, grads), metrics | means, state)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The sharding of a `TrainState`: replicated on each device, or with its optimiser sharded.

    On the default device alone, the methods return the state as it is.
    """

    devices: Devices = Devices()  # noqa: RUF009
    shards_optimizer: bool = False

    @classmethod
    def of(cls, options: FitOptions) -> Self:
        devices = Devices.of(options.devices)
        return cls(devices, options.shard_optimizer and devices.count > 1)

    def put(self, state: Any) -> Any:
        """Copy a state from the first host's memory to the devices."""
        return self._each(self.devices.put, state)

    def constrain(self, state: Any) -> Any:
        """Pin a state's sharding in compiled code, so that its buffers can be donated."""
        return self._each(jax.lax.with_sharding_constraint, state)

    def shapes(self, state: Any) -> Any:
        """Add the shardings to a state's shapes."""
        return self._each(lambda shape, sharding: shape.update(sharding=sharding), state)

    def _each(self, function: Any, state: Any) -> Any:
        if self.devices.mesh is None:
            return state
        shardings = jax.tree.map(lambda _: self.devices.sharding(), state)
        if self.shards_optimizer:
            shardings = shardings._replace(opt_state=jax.tree.map(self._divided, state.opt_state))
        return jax.tree.map(function, state, shardings)

    def _divided(self, array: Any) -> NamedSharding:
        """Shard along the first axis that the device count divides, or else replicate."""
        axes = (i for i, size in enumerate(array.shape) if size and not size % self.devices.count)
        return self.devices.sharding(next(axes, None))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainStep:
    """A training step, called as `step(state, batch)`.

    It is a pytree whose leaves are the numeric settings, so that a program that takes it as an
    argument serves any values of them.

    Attributes:
        parts: The weights that train.
        scaling: Whether the loss scale is "fixed" or "dynamic", or None in plain float32.
        retries: Whether a batch that overflows is run again at half the loss scale.
        masters: With stochastic rounding, the few weights that still have a master weight. None
            if all low-precision weights have one.
    """

    objective: Objective
    optimizer: TracedOptimizer
    regularization: Regularization
    parts: TrainableParts = dataclasses.field(metadata={"static": True})
    scaling: str | None = dataclasses.field(metadata={"static": True})
    micro_batches: int = dataclasses.field(metadata={"static": True})
    retries: bool = dataclasses.field(metadata={"static": True})
    placement: Placement = dataclasses.field(metadata={"static": True})
    scales: ScaleTracker = dataclasses.field(metadata={"static": True})
    masters: frozenset[str] | None = dataclasses.field(metadata={"static": True})

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        if not isinstance(batch, Batch):  # from a user's own loop; `fit` has checked its batches
            batch = as_batch(positional_batch(state.model, batch))
            rows = math.ceil(batch.size / self.micro_batches)
            self.objective.require_batch_statistics(state.model, batch, rows)
            self.require_usable_weights(batch)
        if type(state.opt_state) is tuple and isinstance(seen := state.opt_state[-1], OnesSeen):
            state, metrics = self(state._replace(opt_state=state.opt_state[:-1]), batch)
            seen, metrics = seen.after(self.objective, batch, metrics)
            return state._replace(opt_state=(*state.opt_state, seen)), metrics
        state, result = self.retry_until_finite(state, lambda state: self.gradients(state, batch))
        return self.apply_gradients(state, result, **self._functions_of_masters(state, batch))

    def require_usable_weights(self, batch: Batch) -> None:
        """Raise if the optimiser treats each example alone, and so would ignore the weights."""
        is_weighted = batch.weights is not None or self.objective.class_weights is not None
        if is_weighted and self.optimizer.per_example:
            raise NnjaxError(
                "the optimizer needs a separate gradient for each example, but sample and class "
                "weights are relative to the whole batch. Leave them out."
            )

    def gradients(self, state: TrainState, batch: Batch) -> BackwardResult:
        """Differentiate the loss of a whole batch, in micro-batches if there are several."""
        if self.optimizer.per_example:
            return self._gradients_by_example(state, batch)
        of_part, key = functools.partial(self.gradients_of_part, state), self.key(state)
        if self.micro_batches == 1:
            return of_part(state.model.state, batch, key)
        size = math.ceil(batch.size / self.micro_batches)

        def add(sums: BackwardResult, number: jax.Array) -> tuple[BackwardResult, None]:
            part = _take_rows(batch, number * size + jnp.arange(size))
            return sums.plus(of_part(sums.state, part, jax.random.fold_in(key, number)), part), None

        like = jax.eval_shape(of_part, state.model.state, _take_rows(batch, jnp.arange(size)), key)
        numbers = jnp.arange(math.ceil(batch.size / size))
        return lax.scan(add, like.zeros(state.model.state), numbers)[0].average()

    def gradients_of_part(
        self, state: TrainState, layer_state: State, batch: Batch, key: jax.Array
    ) -> BackwardResult:
        """Differentiate the loss of one micro-batch."""
        batch = self.placement.devices.constrain_sharded(batch)
        return self._differentiated(state, layer_state, batch, key)

    def _differentiated(
        self, state: TrainState, layer_state: State, batch: Batch, key: jax.Array
    ) -> BackwardResult:
        params = self.for_training(state).model.params
        layer_state = self.scales.before_step(state.model, layer_state)
        loss = functools.partial(self._loss, params)
        differentiate = optim.scaled_value_and_grad(loss, state.opt_state, has_aux=True)
        (_, aux), grads = differentiate(self.parts.of(params), layer_state, batch, key)
        return BackwardResult(grads, *aux)

    def _gradients_by_example(self, state: TrainState, batch: Batch) -> BackwardResult:
        """Gradients with a leading axis of rows. Those of batch padding are zero."""

        def of_row(row: Batch, key: jax.Array) -> Params:
            alone = jax.tree.map(lambda x: x[None], row)
            grads = self._differentiated(state, state.model.state, alone, key).grads
            is_real = True if row.rows is None else row.rows
            return jax.tree.map(lambda g: jnp.where(is_real, g, 0), grads)

        batch, key = self.placement.devices.constrain_sharded(batch), self.key(state)
        grads = jax.vmap(of_row)(batch, jax.random.split(key, batch.size))
        return self._differentiated(state, state.model.state, batch, key)._replace(grads=grads)

    def retry_until_finite(
        self, state: TrainState, gradients: Callable[[TrainState], BackwardResult]
    ) -> tuple[TrainState, BackwardResult]:
        """Compute gradients; with `retries`, halve the loss scale until they are finite."""
        if not self.retries or self.scaling is None:
            return state, gradients(state)

        def at(scale: jax.Array) -> TrainState:
            return state._replace(opt_state=_with_loss_scale(state.opt_state, scale))

        def attempt(last: Any) -> Any:
            scale = last[0] / 2
            grads, metrics, _ = result = gradients(at(scale))
            curable = jnp.isfinite(metrics["loss"]) & (scale > MIN_LOSS_SCALE)
            return scale, curable & ~Finiteness.of(grads).all, result

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradients, state))
        first = 2 * state.opt_state[0].loss_scale, jnp.array(True), zeros
        scale, _, result = jax.lax.while_loop(lambda last: last[1], attempt, first)
        return at(scale), result

    def apply_gradients(
        self, state: TrainState, result: BackwardResult, **extra: Any
    ) -> tuple[TrainState, Metrics]:
        """Run the optimiser. Some optimisers read the loss, or call functions in `extra`."""
        state = self.for_training(state)
        model, (grads, metrics, layer_state) = state.model, result
        trained, value = self.parts.of(model.params), metrics.pop("objective", metrics["loss"])
        extra = self.optimizer.keywords(value=value, grad=grads, **extra)
        extra |= {"finiteness": Finiteness.of(grads)} if self.scaling else {}
        transformation = self.transformation(pruned_weights(model))
        updates, opt_state = transformation.update(grads, state.opt_state, trained, **extra)
        if (scaling := find_state(opt_state, LossScaleState)) is not None:
            metrics["loss_scale"] = scaling.loss_scale
        if (skipping := find_state(opt_state, SkipState)) is not None:
            skipped = skipping.skipped_in_a_row > 0
            metrics["skipped"] = skipped.astype(jnp.float32)
            layer_state = optax.tree.where(skipped, model.state, layer_state)
        if self.scaling:
            trained = apply_masters(trained, updates, opt_state)
        else:
            trained = optax.apply_updates(trained, updates)
        params = self.parts.write_back(model.params, trained)
        stepped = dataclasses.replace(model, params=params, state=layer_state)
        model = self.scales.after_step(model, stepped)
        state = self._for_evaluation(TrainState(model, opt_state, state.step + 1, state.key))
        return self.placement.constrain(state), metrics

    def initial_opt_state(
        self, params: Params, loss_scale: jax.Array, key: jax.Array
    ) -> optax.OptState:
        rounding_key = 0 if self.masters is None else key_for(key, "/rounding")
        opt_state = self.transformation(key=rounding_key).init(self.parts.of(params))
        if self.scaling:
            opt_state = _with_loss_scale(opt_state, loss_scale)
        return self._with_training_weights(opt_state, params)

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
        evaluated = dataclasses.replace(state.model, params=self.parts.write_back(params, rounded))
        model = self.scales.after_step(state.model, evaluated)
        opt_state = self._with_training_weights(state.opt_state, params)
        return state._replace(model=model, opt_state=opt_state)

    def _with_training_weights(self, opt_state: Any, params: Params) -> optax.OptState:
        if not self.optimizer.averages:
            return opt_state
        return (*opt_state, TrainingWeights(TrainableParts(self.parts.names).of(params)))

    def _functions_of_masters(self, state: TrainState, batch: Batch) -> dict[str, Any]:
        """The batch's loss and gradient, for optimisers that probe them at other weights."""
        model, parts = self.for_training(state).model, self.parts
        layer_state = self.scales.before_step(model, model.state)

        def loss(step: TrainStep, masters: Params) -> jax.Array:
            params = parts.write_back(model.params, masters) if parts.ranges else model.params
            params = jax.lax.stop_gradient(params)
            return step._loss(params, masters, layer_state, batch, self.key(state))[0]

        # These derivatives are taken inside the optimiser, where no loss scale protects them.
        objective = dataclasses.replace(self.objective, precision="float32")

        def in_float32(masters: Params) -> jax.Array:
            return loss(dataclasses.replace(self, objective=objective), masters)

        return {
            "value_fn": lambda masters: loss(self, masters),
            "obj_fn": twice_differentiable(in_float32),
            "grad_fn": lambda w, _: self.regularization.clip_and_decay(jax.grad(in_float32)(w), w),
        }

    def transformation(
        self, pruned: Collection[str] = (), key: jax.Array | int = 0
    ) -> optax.GradientTransformationExtraArgs:
        """Chain loss scaling, master weights, clipping and decay around the user's optimiser.

        The state is that of `optim.mixed_precision`, and the updates are for `apply_masters`.
        Only `init` reads `key`, for stochastic rounding.
        """
        inner = keep_zeros(self.regularization.before(self.optimizer.transformation), pruned)
        if self.scaling is None:
            return inner
        inner = masters_without_updates(inner)
        if self.masters is not None:
            inner = stochastic_rounding_except(self.masters, inner, key)
        # The scale itself is part of the state, where `initial_opt_state` puts it.
        scale = optim.fixed_loss_scale(1) if self.scaling == "fixed" else optim.dynamic_loss_scale()
        return optax.chain(scale, optim.skip_nonfinite(inner))

    def key(self, state: TrainState) -> jax.Array:
        """The random key of the state's next step."""
        return jax.random.fold_in(state.key, state.step)

    def _loss(
        self, params: Params, trained: Params, layer_state: State, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, tuple[Metrics, State]]:
        params = self.parts.insert(params, trained)
        metrics, layer_state = self.objective(params, layer_state, batch, key)
        if self.regularization.l2 or self.regularization.foreign:
            metrics = with_penalty(metrics, self.regularization.penalty(trained))
        return training_loss(metrics), (metrics, layer_state)


def with_task(state: TrainState, task: Task) -> TrainState:
    """Replace the model's task. No step reads it, but `jit` would compile again for a new one."""
    return state._replace(model=dataclasses.replace(state.model, task=task))


def array_layout(tree: Any) -> dict[str, str]:
    """The type and shape of each array, to compare before any is exchanged or restored."""
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(tree).items()}


def _with_loss_scale(opt_state: Any, scale: jax.Array) -> optax.OptState:
    return (opt_state[0]._replace(loss_scale=scale), *opt_state[1:])


def _take_rows(batch: Batch, indices: jax.Array) -> Batch:
    """Gather rows of a batch. Indices beyond its end give batch padding."""

    def of(x: Any) -> jax.Array:
        sharding = jax.typeof(x).sharding
        if not any(sharding.spec):
            return jnp.take(x, indices, 0, mode="clip")
        # Under explicit axes a part lies as its batch does, if the devices divide it.
        rows, *others = sharding.spec
        devices = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(rows))
        spec = PartitionSpec(None if len(indices) % devices else rows, *others)
        return x.at[indices].get(mode="clip", out_sharding=sharding.update(spec=spec))

    real = jnp.ones(batch.size, bool) if batch.rows is None else batch.rows
    taken = jax.tree.map(of, batch._replace(rows=real))
    return taken._replace(rows=taken.rows & (indices < batch.size))
