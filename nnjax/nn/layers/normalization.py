"""Batch and layer normalisation. Statistics are float32, and leave padding out."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax import host
from nnjax.errors import NnjaxError, any_batch, require_choice, require_fraction, require_number
from nnjax.formats.encoded import as_float32, is_encoded
from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import (
    Call,
    Context,
    Layer,
    OutputAndState,
    Params,
    State,
    exact_mask_in,
    key_for,
    real_values_in,
)
from nnjax.nn.layers.arguments import (
    compute_type,
    normalize_axes,
    require_one_axis,
    set_fields,
    validate_axes,
)
from nnjax.nn.layers.arithmetic import Add, Multiply, Subtract
from nnjax.nn.layers.elementwise import Activated, Activation, Constant
from nnjax.nn.layers.initializers import Initializer, initialize, require_initializer
from nnjax.nn.layers.pooling import Reduce
from nnjax.nn.traits import Traits
from nnjax.ops.activations import CLAMPS, ROW_ACTIVATIONS, activate
from nnjax.ops.masks import Masks, expand_mask, first_mask, is_rearranged
from nnjax.ops.normalization import NormOperands, NormSettings, normalize, normalize_by_batch
from nnjax.ops.sample_weights import masked_weights, weights_over
from nnjax.ops.windows import Sizes

_STATISTICS = ("mean", "variance")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Norm(Activated):
    epsilon: float = 1e-5
    scale_initializer: Initializer = "ones"
    bias_initializer: Initializer = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("epsilon", self.epsilon)
        require_initializer("scale_initializer", self.scale_initializer)
        require_initializer("bias_initializer", self.bias_initializer)

    def _initial(self, key: jax.Array, x: jax.Array, axes: Sizes) -> Params:
        shape = tuple(x.shape[axis] for axis in normalize_axes(x, axes))
        return {
            "scale": initialize(self.scale_initializer, key_for(key, "scale"), shape),
            "bias": initialize(self.bias_initializer, key_for(key, "bias"), shape),
        }

    def _operands(self, params: Params, x: jax.Array, axes: Sizes, ctx: Context) -> NormOperands:
        scale, bias = (_spanning(params[name], x, axes) for name in ("scale", "bias"))
        x = jnp.asarray(x)
        # The result has the type of x, and must not be rounded to any but the one to compute in.
        x = x if x.dtype == compute_type(x, ctx) else as_float32(x)
        return NormOperands(x, scale, bias, ctx.mask)

    def _settings(self, x: jax.Array, axes: Sizes) -> NormSettings:
        from_the_end = tuple(axis - x.ndim for axis in normalize_axes(x, axes))
        return NormSettings(from_the_end, float(self.epsilon), CLAMPS.get(self._activation))

    def _activated(self, y: jax.Array, x: jax.Array, ctx: Context) -> jax.Array:
        if self._activation not in CLAMPS:
            (real,) = real_values_in([x], ctx)
            y = activate(y, self._activation, real, ctx.target)
        return y.astype(compute_type(x, ctx))

    def _traits(self) -> Traits:
        return Traits(fuses_activation=True, keeps_positions=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(_Norm):
    """Normalise each channel over all other axes, and over time inside TimeDistributed.

    Outside training it uses the moving `mean` and biased `variance` of its state. Its weights are
    `scale` and `bias`. One value has no variance, so a training batch with fewer than two for a
    channel also uses the moving statistics, and leaves them as they are.

    Attributes:
        epsilon: Added to the variance.
        scale_initializer: An initialiser, as in `FullyConnected`.
        bias_initializer: The initialiser of the bias.
        axis: The channels.
        momentum: The fraction of the old moving value that a step keeps.
        statistics: What training uses: the `batch`'s, which also updates the moving ones, or the
            `moving` ones. `auto` takes the batch's, unless none of the layer's weights train.
    """

    axis: int = -1
    momentum: float = 0.9
    statistics: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_axis(self.axis)
        require_fraction("momentum", self.momentum)
        require_choice("statistics", self.statistics, ["auto", "batch", "moving"])

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        params = self._initial(key, x, self.axis)
        shape = params["scale"].shape
        return params, {"mean": host.full(shape, 0), "variance": host.full(shape, 1)}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        mean, variance = (as_float32(_spanning(state[name], x, self.axis)) for name in _STATISTICS)
        operands = self._operands(params, x, self.axis, ctx)._replace(mean=mean, variance=variance)
        settings = self._settings(x, self.axis)
        if not ctx.training or self.statistics == "moving":
            return self._activated(normalize(operands, settings), x, ctx), state
        if ctx._needs_batch_statistics:
            _require_several_values(x, self.axis, ctx)
        counted = _real(x, self.axis, ctx)
        if ctx.sample_weights is not None:
            counted = masked_weights(
                weights_over(ctx.sample_weights, x.shape[: self.axis]), counted
            )
        y, *moved = normalize_by_batch(operands, settings, self.momentum, counted, ctx.time_axes)
        named = zip(_STATISTICS, moved, strict=True)
        return self._activated(y, x, ctx), {k: new.astype(state[k].dtype) for k, new in named}

    def _for_training(self, weights: Collection[str]) -> Layer:
        is_frozen = self.statistics == "auto" and not weights
        return dataclasses.replace(self, statistics="moving") if is_frozen else self

    def _traits(self) -> Traits:
        mixes = self.statistics != "moving"
        own = super()._traits()._replace(uses_batch_statistics=mixes, mixes_examples=mixes)
        by_channel = self.activation not in ROW_ACTIVATIONS
        return own._replace(ends_linearly=True, acts_by_channel=by_channel)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNorm(_Norm):
    """Normalise each example or step by its own mean and variance.

    It computes `(x - mean) / sqrt(variance + epsilon) * scale + bias`. To be quantised or exported,
    it is expanded into simpler layers.

    Attributes:
        axes: One or several to normalise over. The weights `scale` and `bias` span them.
    """

    axes: Sizes = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, axes=validate_axes("axes", self.axes))

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        return self._initial(key, x, self.axes), {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        y = normalize(self._operands(params, x, self.axes, ctx), self._settings(x, self.axes))
        return self._activated(y, x, ctx), state

    def expand(self, x: Any) -> Layer:
        """The same function, in steps that stay accurate in int8.

        Squaring the centred input `c` would round the variance of small rows to zero. So each row
        is first multiplied by `g = 1 / (mean(|c|) + sqrt(epsilon))`, which brings all rows to a
        similar size. With `u = c * g`, the result is `u * rsqrt(mean(u ** 2) + epsilon * g ** 2)`
        for any positive `g`, so its rounding error cancels. `g` is applied as two square roots,
        since those vary less between rows.
        """
        axes = normalize_axes(x, self.axes)
        shape = tuple(x.shape[axis] if axis in axes else 1 for axis in range(axes[0], x.ndim))
        mean, epsilon = Reduce("mean", axes=axes, keep_axes=True), float(self.epsilon)
        return ExpandedLayerNorm(
            Node(mean, "input", name="mean"),
            Node(Subtract(), ("input", "mean"), name="centered"),
            Activation("abs", name="magnitudes"),
            Node(mean, name="mean_magnitude"),
            Constant(math.sqrt(epsilon), name="root_epsilon"),
            Node(Add(activation="rsqrt"), ("mean_magnitude", "root_epsilon"), name="root_factor"),
            Node(Multiply(), ("centered", "root_factor"), name="half_rescaled"),
            Node(Multiply(), ("half_rescaled", "root_factor"), name="rescaled"),
            Node(Multiply(), ("root_factor", "root_factor"), name="factor"),
            Node(Multiply(), ("factor", "factor"), name="squared_factor"),
            Constant(epsilon, name="epsilon"),
            Node(Multiply(), ("squared_factor", "epsilon"), name="rescaled_epsilon"),
            Node(Multiply(), ("rescaled", "rescaled"), name="squares"),
            Node(mean, name="variance"),
            Node(Add(activation="rsqrt"), ("variance", "rescaled_epsilon"), name="inverse_std"),
            Node(Multiply(), ("rescaled", "inverse_std"), name="normalized"),
            Constant(1, shape, trainable=True, name="scale"),
            Node(Multiply(), ("normalized", "scale"), name="scaled"),
            Constant(0, shape, trainable=True, name="bias"),
            Node(Add(activation=self.activation), ("scaled", "bias"), name="output"),
        )


class ExpandedLayerNorm(Graph):
    """The graph that `LayerNorm.expand` builds, which treats masks as `LayerNorm` does.

    Padding that a `Flatten`, `Reshape` or `Permute` has moved off the leading axes counts in the
    statistics, although a `Reduce` would leave it out. It remains masked in the output.
    """

    def _flow(self, inputs: Any, masks: Masks, call: Call) -> tuple[Any, Masks]:
        if not is_rearranged(mask := first_mask(masks)):
            return super()._flow(inputs, masks, call)

        def call_member(name: str, inputs: Any, masks: Masks) -> tuple[Any, Masks]:
            # The last member holds the activation, and a softmax leaves all padding out.
            return call(name, inputs, (mask, None) if name == "output" else masks)

        output, after = super()._flow(inputs, mask.leading, call_member)
        return output, mask if is_rearranged(after) else after


def _spanning(values: jax.Array, x: jax.Array, axes: Sizes) -> jax.Array:
    """Check that per-feature values span the `axes` of `x`, and give them as an array."""
    own = normalize_axes(x, axes)
    if values.shape != tuple(x.shape[axis] for axis in own):
        raise NnjaxError(
            f"the input has shape {any_batch(x.shape)}, but the weights were made for sizes "
            f"{list(values.shape)} along the axes {list(own)}. Reshape the input to match."
        )
    return as_float32(values) if is_encoded(values) else jnp.asarray(values)


def _real(x: jax.Array, channels: int, ctx: Context) -> jax.Array | None:
    """The values that count in the statistics. Steps flattened into channels count as zeros."""
    (real,) = real_values_in([x], ctx)
    mask = exact_mask_in(x, ctx) if real is not None and real.shape[channels] == 1 else ctx.mask
    if mask is None or ctx.rows is None:
        return ctx.rows if mask is None else mask
    return mask & expand_mask(ctx.rows, mask)


def _require_several_values(x: jax.Array, channels: int, ctx: Context) -> None:
    steps = math.prod(map(lax.axis_size, ctx.time_axes))
    if steps * x.size == x.shape[channels]:
        raise NnjaxError(
            "batch norm would see one row at a time, and one value has no variance. Give each "
            "batch or micro-batch two rows or more (batch_size, micro_batches); or use LayerNorm, "
            'or BatchNorm with statistics="moving".'
        )
