"""A training state to and from a .bin, with Adam's moments and the counters."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from nnjax.interop.nntrainer.model import stored_weights
from nnjax.interop.nntrainer.slots import Slot
from nnjax.interop.nntrainer.weights_file import Counters, WeightsFile
from nnjax.optim.trees import find_state
from nnjax.patterns import map_named, named_leaves
from nnjax.train.step import TrainState


def snapshot(
    state: TrainState, slots: Sequence[Slot], counters: Counters, *, tagged: bool
) -> WeightsFile:
    weights = stored_weights(state.model, slots, training=True)
    adam = find_state(state.opt_state, optax.ScaleByAdamState)
    if adam is None or not tagged:
        return WeightsFile(weights, counters=counters)
    mu, nu = named_leaves(adam.mu), named_leaves(adam.nu)

    def stored(moments: dict[str, Any], slot: Slot) -> np.ndarray:
        # A file has no place for the moments of only some units.
        is_whole = slot.path in moments and moments[slot.path].size == slot.size
        own = moments[slot.path] if is_whole else np.zeros(slot.size)
        return slot.to_stored(np.asarray(own, "<f4"))

    moments = {s.name: (stored(mu, s), stored(nu, s)) for s in slots if s.has_moments}
    return WeightsFile(weights, tagged, moments, counters)


def continuing(
    optimizer: optax.GradientTransformation, saved: WeightsFile, slots: Sequence[Slot]
) -> optax.GradientTransformation:
    """The optimiser, starting from a file's step count and moments."""
    by_path = {slot.path: slot for slot in slots if slot.name in saved.moments}

    def moments(zeros: Any, which: int) -> Any:
        def filled(path: str, zero: Any) -> Any:
            slot = by_path.get(path)
            if not slot or slot.size != zero.size:
                return zero
            return slot.to_native(saved.moments[slot.name][which], zero.shape)

        return map_named(filled, zeros)

    def init(params: Any) -> optax.OptState:
        state = optimizer.init(params)
        if (adam := find_state(state, optax.ScaleByAdamState)) is not None:
            state = optax.tree.set(state, mu=moments(adam.mu, 0), nu=moments(adam.nu, 1))
        if saved.counters and optax.tree.get_all_with_path(state, "count"):
            state = optax.tree.set(state, count=jnp.uint32(saved.counters.step).astype(jnp.int32))
        return state

    return optax.GradientTransformation(init, optimizer.update)
