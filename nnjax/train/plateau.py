"""Giving `optax.contrib.reduce_on_plateau` the loss of each epoch, and not that of each batch.

One batch's loss is so noisy that any few steps look like a plateau, and the rate would fall to
nothing within an epoch. So the schedule is paused during an epoch and called once at its end.
A schedule with an `accumulation_size` averages batches itself, and is left to do so.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from optax.contrib import ReduceLROnPlateauState

from nnjax.formats.encoded import widened
from nnjax.optim.trees import all_true, find_states, map_states, map_weights
from nnjax.train.programs import Program
from nnjax.train.step import Step, TrainState

# The schedule acts when its count of values reaches `accumulation_size`. From here, it never does.
_PAUSED = np.iinfo(np.int32).min
# Inside a wrapper such as `optax.MultiSteps`, only some updates reach the schedule.
_MOST_UPDATES = 4096


def has_plateau_schedule(state: TrainState) -> bool:
    return bool(find_states(state.opt_state, ReduceLROnPlateauState))


def paused(step: Step, state: TrainState) -> TrainState:
    """The state to begin or resume a run with."""
    return Program(_paused, (1,))(step, state) if has_plateau_schedule(state) else state


def after_epoch(step: Step, state: TrainState, loss: float) -> TrainState:
    """The state once its plateau schedules have seen an epoch's loss."""
    if not has_plateau_schedule(state):
        return state
    return Program(_after_epoch, (1,))(step, state, np.float32(loss))


def _paused(step: Step, state: TrainState) -> TrainState:
    return _changed(step, state, jnp.zeros(()), lambda old, _: old)


def _after_epoch(step: Step, state: TrainState, loss: jax.Array) -> TrainState:
    return _changed(step, state, loss, lambda _, new: new)


def _changed(
    step: Step, state: TrainState, loss: jax.Array, choose: Callable[[Any, Any], Any]
) -> TrainState:
    """Each schedule that acts on a single loss becomes `choose(before, after)`, and is paused."""
    called = iter(_called_once(step, step.for_training(state), loss))

    def change(old: ReduceLROnPlateauState) -> ReduceLROnPlateauState:
        new = next(called)
        chosen = choose(old, new)._replace(count=_PAUSED)
        return jax.tree.map(lambda a, b: jnp.where(_has_acted(new), a, b), chosen, old)

    return step.placement.kept(
        state._replace(opt_state=map_states(ReduceLROnPlateauState, change, state.opt_state))
    )


def _called_once(step: Step, state: TrainState, loss: jax.Array) -> list[ReduceLROnPlateauState]:
    """The schedules' states after one value. Their settings are hidden inside `update`."""
    weights = step.parts.of(state.model.params)
    armed = map_states(
        ReduceLROnPlateauState,
        lambda s: s._replace(count=jnp.zeros_like(s.count), avg_value=jnp.ones_like(s.avg_value)),
        state.opt_state,
    )

    # Only scalars go round the loop, so that XLA drops the work on weights and moments.
    def scalars_of(opt_state: Any) -> list[jax.Array]:
        return [x for x in jax.tree.leaves(opt_state) if not x.ndim]

    def with_scalars(scalars: list[jax.Array]) -> Any:
        remaining = iter(scalars)
        return jax.tree.map(lambda x: x if x.ndim else next(remaining), armed)

    def schedules(scalars: list[jax.Array]) -> list[ReduceLROnPlateauState]:
        return find_states(with_scalars(scalars), ReduceLROnPlateauState)

    def waits(loop: tuple[Any, list[jax.Array]]) -> jax.Array:
        reached = [(s.count > 0) | _has_acted(s) for s in schedules(loop[1])]
        return ~all_true(reached) & (loop[0] < _MOST_UPDATES)

    def update(loop: tuple[Any, list[jax.Array]]) -> tuple[Any, list[jax.Array]]:
        zeros = map_weights(lambda weight: jnp.zeros_like(widened(weight)), weights)
        grads = jax.tree.map(lambda g: g[None], zeros) if step.optimizer.per_example else zeros
        extra = {"value": loss, "grad": grads, "value_fn": lambda _: loss, "obj_fn": lambda _: loss}
        given = {name: extra[name] for name in step.optimizer.extra_args}
        _, opt_state = step.transformation().update(grads, with_scalars(loop[1]), weights, **given)
        return loop[0] + 1, scalars_of(opt_state)

    return schedules(jax.lax.while_loop(waits, update, (0, scalars_of(armed)))[1])


def _has_acted(schedule: ReduceLROnPlateauState) -> jax.Array:
    return (schedule.count == 0) & (schedule.avg_value == 0)
