"""Giving `optax.contrib.reduce_on_plateau` each epoch's monitored metric, not each batch's loss.

One batch's loss is so noisy that any few steps look like a plateau, and the learning rate would
fall to nothing within an epoch. The schedule may lie anywhere inside the user's optimiser, with
its settings hidden in `update`, so it is steered through its state:

1. During an epoch it is paused: its `count` is so low that it never reaches `accumulation_size`.
2. After the epoch, a copy of the optimiser's state is updated with zero gradients and the epoch's
   loss. Only the schedule's part of the result is kept, and is paused again.

A schedule with an `accumulation_size` averages batches itself. It does not act on a single loss,
which is how it is recognised and left alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import ReduceLROnPlateauState as Schedule

from nnjax.formats.encoded import as_float32
from nnjax.nn.task import Task
from nnjax.optim.trees import all_true, find_states, map_states, map_weights
from nnjax.train.loop.runner import JitProgram
from nnjax.train.step.step import TrainState, TrainStep, with_task

_PAUSED = np.iinfo(np.int32).min
# Inside a wrapper such as `optax.MultiSteps`, only some updates reach the schedule.
_MAX_UPDATES = 4096


def has_plateau_schedule(state: TrainState) -> bool:
    return bool(find_states(state.opt_state, Schedule))


def step_plateau_schedules(step: TrainStep, state: TrainState, loss: float | None) -> TrainState:
    """Give the schedules an epoch's loss and pause them. With None, only pause them."""
    if not has_plateau_schedule(state):
        return state
    program, given = JitProgram(_step_and_pause, (1,)), (np.float32(loss or 0), loss is not None)
    return with_task(program(step, with_task(state, Task()), *given), state.model.task)


def _step_and_pause(
    step: TrainStep, state: TrainState, loss: jax.Array, has_loss: jax.Array
) -> TrainState:
    results = iter(_after_one_loss(step, step.for_training(state), loss))

    def paused(old: Schedule) -> Schedule:
        new = next(results)
        chosen = optax.tree.where(has_loss, new, old)._replace(count=_PAUSED)
        return optax.tree.where(_has_acted(new), chosen, old)

    opt_state = map_states(Schedule, paused, state.opt_state)
    return step.placement.constrain(state._replace(opt_state=opt_state))


def _after_one_loss(step: TrainStep, state: TrainState, loss: jax.Array) -> list[Schedule]:
    """Update the optimiser until every schedule has seen `loss`, and give their states."""
    weights, transformation = step.parts.of(state.model.params), step.transformation()
    zeros = map_weights(lambda weight: jnp.zeros_like(as_float32(weight)), weights)
    grads = jax.tree.map(lambda g: g[None], zeros) if step.optimizer.per_example else zeros
    extra = step.optimizer.keywords(
        value=loss, grad=grads, value_fn=lambda _: loss, obj_fn=lambda _: loss
    )
    # Only scalars go round the loop, so that XLA drops the work on weights and moments.
    leaves, structure = jax.tree.flatten(map_states(Schedule, _unpaused, state.opt_state))

    def scalars_of(opt_state: Any) -> dict[int, jax.Array]:
        return {i: x for i, x in enumerate(jax.tree.leaves(opt_state)) if not x.ndim}

    def opt_state_with(scalars: dict[int, jax.Array]) -> Any:
        return jax.tree.unflatten(structure, [scalars.get(i, x) for i, x in enumerate(leaves)])

    def is_waiting(loop: tuple[Any, Any]) -> jax.Array:
        updates, scalars = loop
        schedules = find_states(opt_state_with(scalars), Schedule)
        have_seen = all_true([(s.count > 0) | _has_acted(s) for s in schedules])
        return ~have_seen & (updates < _MAX_UPDATES)

    def update(loop: tuple[Any, Any]) -> tuple[Any, Any]:
        updates, scalars = loop
        _, opt_state = transformation.update(grads, opt_state_with(scalars), weights, **extra)
        return updates + 1, scalars_of(opt_state)

    _, scalars = jax.lax.while_loop(is_waiting, update, (0, scalars_of(leaves)))
    return find_states(opt_state_with(scalars), Schedule)


def _unpaused(schedule: Schedule) -> Schedule:
    """Restart the count. The average of 1 has no weight, and marks that it has not yet acted."""
    count, average = jnp.zeros_like(schedule.count), jnp.ones_like(schedule.avg_value)
    return schedule._replace(count=count, avg_value=average)


def _has_acted(schedule: Schedule) -> jax.Array:
    """Whether the schedule has judged a loss, after which Optax clears its count and average."""
    return (schedule.count == 0) & (schedule.avg_value == 0)
