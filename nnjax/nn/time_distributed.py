"""The TimeDistributed layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.errors import NnjaxError, any_batch, listing, require_flag, require_integer
from nnjax.formats.encoded import is_float
from nnjax.nn.adapters import as_layer
from nnjax.nn.auxiliary import mean_by_example, split_auxiliary_loss, with_auxiliary_loss
from nnjax.nn.layer import Call, Context, Layer, Params, State, WeightRole, require_inputs, traits
from nnjax.nn.traits import Traits
from nnjax.ops.masks import Masks, expand_mask, map_masks, zero_padding
from nnjax.ops.sample_weights import weights_over
from nnjax.ops.time_distributed import fill_padding, find_time, mask_for, restore_time


@dataclasses.dataclass(frozen=True)
class TimeDistributed(Layer):
    """Run a layer on every time step with one set of weights: `vmap` over time.

    Its params are the inner layer's, and so is its name unless it has its own. Padded steps give
    zeros. State is updated once, to its mean over the real steps.

    Attributes:
        layer: A layer, a network or a function, which sees (batch, ...) without the time axis.
        axis: The time axis, counted from the batch axis.
        shared_randomness: Give all steps the same key, and so the same dropout mask.
    """

    layer: Layer
    _: dataclasses.KW_ONLY
    axis: int = 1
    shared_randomness: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", as_layer(self.layer))
        require_integer("axis", self.axis, least=0)
        require_flag("shared_randomness", self.shared_randomness)

    def init(self, key: jax.Array, *inputs: Any) -> tuple[Params, State]:
        self._count_steps(inputs)
        require_inputs(self.layer, len(inputs))
        return self.layer.init(key, *jax.tree.map(lambda x: _first_step(x, self.axis), inputs))

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        steps = self._count_steps(inputs)
        mask = None if ctx.mask is None else mask_for(inputs, ctx.mask, self.axis)
        time = f"time_{len(ctx.time_axes)}"
        to_split = None if self.shared_randomness else ctx.key
        keys = None if to_split is None else jax.random.split(to_split, steps)
        weights, weights_axis = ctx.sample_weights, None
        if weights is not None:
            weights = weights_over(weights, jax.tree.leaves(inputs)[0].shape)
            weights_axis = self.axis if weights.ndim > self.axis else None

        def step(inputs: Any, mask: Any, key: jax.Array | None, weights: Any) -> tuple[Any, State]:
            inner = dataclasses.replace(
                _within_step(ctx, mask),
                key=ctx.key if key is None else key,
                input_masks=None,
                sample_weights=weights,
                time_axes=(*ctx.time_axes, time),
            )
            outputs, new = self.layer.apply(params, state, *inputs, ctx=inner)
            return outputs, _changes(state, new)

        inputs = inputs if mask is None else fill_padding(inputs, mask)
        all_steps = jax.vmap(step, (self.axis, self.axis, 0, weights_axis), axis_name=time)
        outputs, states = all_steps(inputs, mask, keys, weights)
        outputs, (states, losses) = restore_time(outputs, self.axis), split_auxiliary_loss(states)
        loss = None if losses is None else _mean_loss(losses, mask, self.axis)
        if mask is None:
            return outputs, with_auxiliary_loss(_mean_state(state, states, jnp.ones(steps)), loss)
        self._require_time_in_place(mask, outputs)
        real_rows = jnp.moveaxis(mask, self.axis, 0).reshape(steps, -1).sum(1, dtype=jnp.float32)
        outputs = zero_padding(outputs, self.output_mask(mask))
        return outputs, with_auxiliary_loss(_mean_state(state, states, real_rows), loss)

    def output_mask(self, mask: jax.Array) -> Masks:
        if mask.ndim <= max(self.axis, 2):
            return mask
        steps = mask.any(tuple(axis for axis in range(1, mask.ndim) if axis != max(self.axis, 1)))
        inner = restore_time(jax.vmap(self.layer.output_mask, self.axis)(mask), self.axis)
        return map_masks(lambda own: steps if own is None else own, inner)

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return self.layer.weight_roles()

    def _given_name(self) -> str | None:
        return self.layer._given_name() if self.name is None else self.name

    def _chain(self) -> Mapping[str, Layer]:
        inner = self.layer._chain()
        return {name: dataclasses.replace(self, layer=layer) for name, layer in inner.items()}

    def _flow(self, inputs: Any, masks: Masks, call: Call) -> tuple[Any, Masks]:
        return self.layer._flow(inputs, masks, call)

    def _owner(self, member: str) -> str:
        return self.layer._owner(member)

    def _for_inference(self, params: Params) -> Params:
        return self.layer._for_inference(params)

    def _without_activation(self) -> tuple[Layer, str | None]:
        layer, activation = self.layer._without_activation()
        return dataclasses.replace(self, layer=layer), activation

    def _without_activation_at(self, output: int) -> tuple[Layer, str | None]:
        layer, activation = self.layer._without_activation_at(output)
        return dataclasses.replace(self, layer=layer), activation

    def _require_time_in_place(self, mask: jax.Array, outputs: Any) -> None:
        uses_up = self.axis > 1 and jax.vmap(self.layer.output_mask, self.axis)(mask) is None
        if uses_up and any(y.ndim > 2 for y in jax.tree.leaves(outputs)):
            raise NnjaxError(
                f"the layer removes a masked axis before axis {self.axis}, so that the mask no "
                "longer leads the output. Permute the input, and distribute over axis 1."
            )

    def _count_steps(self, inputs: Any) -> int:
        arrays = jax.tree.leaves(inputs)
        # Integers of shape (batch, time) are indices. Floats like that lack an axis.
        if all(x.ndim < 3 and is_float(x) for x in arrays):
            shapes = listing(any_batch(x.shape) for x in arrays)
            raise NnjaxError(
                f"TimeDistributed needs (batch, time, features), got {shapes}. "
                "Reshape the input, or without a time axis use the inner layer directly."
            )
        return find_time(inputs, self.axis)[1]

    def _traits(self) -> Traits:
        return traits(self.layer)._replace(keeps_positions=False, is_reshape=False)


@host.numpy_if_small
def _first_step(x: jax.Array, axis: int) -> jax.Array:
    return x.take(0, axis)


def _within_step(ctx: Context, mask: jax.Array | None) -> Context:
    """The context of one time step, where a (batch, time) mask becomes a mask of rows."""
    if mask is None or mask.ndim > 1:
        return dataclasses.replace(ctx, mask=mask)
    return dataclasses.replace(ctx, mask=None, rows=mask if ctx.rows is None else mask & ctx.rows)


def _mean_loss(losses: jax.Array, mask: jax.Array | None, axis: int) -> jax.Array:
    """Average auxiliary losses of shape (time,) or (time, batch) over each example's real steps."""
    if mask is None:
        return losses.mean(0)
    real = jnp.moveaxis(mask, axis, 1)
    return mean_by_example(
        jnp.broadcast_to(expand_mask(jnp.atleast_2d(losses.T), real), real.shape), real
    )


def _changes(old: State, new: State) -> State:
    """`new`, with None for each array that is still `old`'s, so that no time goes to its mean."""
    before = dict(jax.tree.leaves_with_path(old))
    return jax.tree.map_with_path(lambda path, x: None if x is before.get(path) else x, new)


def _mean_state(old: State, changes: State, real_rows: jax.Array) -> State:
    """Average the steps' `_changes` to the state, each weighted by its number of real rows."""
    before = dict(jax.tree.leaves_with_path(old))

    def mean(path: Any, per_step: jax.Array | None) -> Any:
        if per_step is None:
            return before.get(path)
        first = per_step[jnp.argmax(real_rows > 0)]
        if not is_float(first):
            return first
        # Averaging differences leaves a value on which all steps agree exactly as it is.
        differences = zero_padding(per_step - first[None], real_rows > 0).astype(jnp.float32)
        fraction = expand_mask(real_rows / jnp.maximum(real_rows.sum(), 1), differences)
        return first + (differences * fraction).sum(0).astype(first.dtype)

    return jax.tree.map_with_path(mean, changes, is_leaf=lambda node: node is None)
