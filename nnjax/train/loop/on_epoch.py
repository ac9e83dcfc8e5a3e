"""Calling the user's `on_epoch`, and making a state that it changes safe to train on."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.distributed.devices import is_key
from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import as_float32, is_encoded, is_float
from nnjax.nn.model import Model
from nnjax.optim.masters import MasterState
from nnjax.optim.trees import find_states, map_states, map_weights
from nnjax.patterns import map_named, named_leaves
from nnjax.train.metrics import History
from nnjax.train.step.optimizer import SECOND_WEIGHTS
from nnjax.train.step.step import TrainingWeights, TrainState, TrainStep


class EpochAnswer(NamedTuple):
    """What `on_epoch` asked for: to stop, or to go on from another `state`, or neither."""

    stops: bool = False
    state: TrainState | None = None


def call_on_epoch(
    on_epoch: Callable[..., Any], step: TrainStep, state: TrainState, history: History
) -> EpochAnswer:
    """Call `on_epoch` with a copy of the state, which outlives the next step's donation.

    Every host calls it, so that it may use all the devices. The first host's answer counts.
    """
    devices = step.placement.devices
    old = devices.to_numpy(state)
    given = _copy(old)
    with devices.hosts.sharing_errors():
        answer = on_epoch(given, tuple(map(dict, history)))
        stops = isinstance(answer, str) and answer == "stop"
        with located("on_epoch"):
            # Without an answer, it may have edited a dict in place, as with `inject_hyperparams`.
            new = old if stops else _like(old, given if answer is None else answer)
    stops, changes = devices.hosts.all_gather([stops, _differs(old, new)])[0]
    if not changes:
        return EpochAnswer(stops)
    return EpochAnswer(state=step.placement.put(_copy(_with_copies_following(step, old, new))))


def _copy(state: TrainState) -> TrainState:
    return jax.device_put(jax.device_put(state), may_alias=False)  # the first may adopt memory


def _like(old: TrainState, new: Any) -> TrainState:
    """Check a state from the user, and cast its floats to the types that the step takes."""
    if not isinstance(new, TrainState):
        raise NnjaxError(
            f"it returned {type(new).__name__}. Return None to go on, a state to go on from "
            'that, as from state._replace(model=...), or "stop".'
        )
    if isinstance(new.model, Model):  # it may come from the model that the run was given
        model = dataclasses.replace(new.model, task=old.model.task, precision=old.model.precision)
        new = new._replace(model=model)
    if len({jax.tree.structure(own) for own in (old, new)}) > 1:
        raise NnjaxError(
            "the state that it returned has other layers, names or weight formats than the one "
            "that it got. Change only the values of arrays."
        )
    if _differs(old.key, new.key):
        raise NnjaxError("it changed state.key, which a resumed run takes from the seed. Leave it.")

    def cast(name: str, was: Any, value: Any) -> Any:
        value = jnp.asarray(value)
        if value.shape != was.shape or (is_float(value) and not is_float(was)):
            raise NnjaxError(
                f"{name} was {was.dtype}{list(was.shape)}, and is now "
                f"{value.dtype}{list(value.shape)}. Keep its shape and its type."
            )
        return value if is_key(was) else value.astype(was.dtype)

    return map_named(cast, old, new)


def _with_copies_following(step: TrainStep, old: TrainState, new: TrainState) -> TrainState:
    """Write each changed weight to its master and its averages, which would undo the change."""
    before, stored = (named_leaves(own.model.params, is_encoded) for own in (old, new))
    changed = {name for name in step.parts.names if _differs(before[name], stored[name])}
    floats = named_leaves(map_weights(as_float32, step.parts.of(new.model.params)))
    copies = {MasterState: "masters", TrainingWeights: "training_weights", **SECOND_WEIGHTS}
    opt_state = new.opt_state
    for kind, field in copies.items():
        values, earlier = (
            stored if kind is TrainingWeights else floats,
            find_states(old.opt_state, kind),
        )
        follow = functools.partial(_following, field, values, changed, iter(earlier))
        opt_state = map_states(kind, follow, opt_state)
    return new._replace(opt_state=opt_state)


def _following(
    field: str, values: Mapping[str, Any], changed: Collection[str], earlier: Any, state: Any
) -> Any:
    """Replace the changed weights in a state's field, except where the user has done so."""

    def follow(name: str, copy: Any, was: Any) -> Any:
        if name not in changed or _differs(was, copy):
            return copy
        return values[name] if is_encoded(copy) else values[name].astype(copy.dtype)

    trees = (getattr(own, field) for own in (state, next(earlier)))
    return state._replace(**{field: map_named(follow, *trees, is_leaf=is_encoded)})


def _differs(old: Any, new: Any) -> bool:
    def bits(x: Any) -> bytes:
        return np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes()

    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return any(a is not b and bits(a) != bits(b) for a, b in pairs)
