"""Batch and layer normalisation. Statistics are float32, and leave padding out."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.errors import NnjaxError, any_batch, require_choice, require_number, require_share
from nnjax.formats.encoded import widened
from nnjax.nn.arguments import axes_of, checked_axes, compute_type, require_one_axis, settle
from nnjax.nn.elementwise import Activated
from nnjax.nn.initializers import Initializer, initialize, require_initializer
from nnjax.nn.layer import Context, Layer, Params, State, exact_mask_in, key_for, real_values_in
from nnjax.ops.activations import activate
from nnjax.ops.masks import spread, zero_padding
from nnjax.ops.reductions import count_real, moments, normalize
from nnjax.ops.windows import Sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Norm(Activated):
    epsilon: float = 1e-5
    scale_initializer: Initializer = "ones"
    bias_initializer: Initializer = "zeros"

    _keeps_positions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("epsilon", self.epsilon)
        require_initializer("scale_initializer", self.scale_initializer)
        require_initializer("bias_initializer", self.bias_initializer)

    def _initial(self, key: jax.Array, x: jax.Array, axes: Sizes) -> Params:
        shape = tuple(x.shape[axis] for axis in axes_of(x, axes))
        return {
            "scale": initialize(self.scale_initializer, key_for(key, "scale"), shape),
            "bias": initialize(self.bias_initializer, key_for(key, "bias"), shape),
        }

    def _normalized(
        self, params: Params, x: jax.Array, statistics: Any, axes: Sizes, ctx: Context
    ) -> jax.Array:
        scale, bias = (_along(params[name], x, axes) for name in ("scale", "bias"))
        mean, variance = statistics
        # Padding may lie so far from the mean that it would overflow in half precision.
        y = zero_padding(normalize(x, mean, variance, scale, bias, float(self.epsilon)), ctx.mask)
        return activate(y, self._activation, *real_values_in([x], ctx)).astype(compute_type(x, ctx))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(_Norm):
    """Normalise each channel over all other axes, and over time inside TimeDistributed.

    Outside training it uses the moving `mean` and biased `variance` of its state. Its weights are
    `scale` and `bias`. One value has no variance, so a training batch with fewer than two for a
    channel also uses the moving statistics, and leaves them as they are.

    Attributes:
        epsilon: Added to the variance.
        scale_initializer: An initialiser, as in `FullyConnected`.
        bias_initializer: Likewise.
        axis: The channels.
        momentum: The share of the old moving value that a step keeps.
        statistics: What training uses: the `batch`'s, which also updates the moving ones, or the
            `moving` ones. `auto` takes the batch's, unless none of the layer's weights train.
    """

    axis: int = -1
    momentum: float = 0.9
    statistics: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_axis(self.axis)
        require_share("momentum", self.momentum)
        require_choice("statistics", self.statistics, ["auto", "batch", "moving"])

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        params = self._initial(key, x, self.axis)
        like = params["scale"]
        return params, {"mean": jnp.zeros_like(like), "variance": jnp.ones_like(like)}

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        moving = {name: _along(state[name], x, self.axis) for name in ("mean", "variance")}
        if not ctx.training or self.statistics == "moving":
            return self._normalized(params, x, moving.values(), self.axis, ctx), state
        others = tuple(axis for axis in range(x.ndim) if axis not in axes_of(x, self.axis))
        if ctx._needs_batch_statistics:
            _require_several_values(x, others, ctx)
        real = _real(x, self.axis, ctx)
        is_enough = count_real(x, others, real, ctx.time_axes) > 1
        statistics, moved = [], {}
        for name, value in zip(moving, moments(x, others, real, ctx.time_axes), strict=True):
            statistics.append(jnp.where(is_enough, value, moving[name]))
            old, new = state[name], lax.stop_gradient(value).ravel().astype(state[name].dtype)
            blended = self.momentum * old + (1 - self.momentum) * new
            moved[name] = jnp.where(is_enough.ravel(), blended, old)
        return self._normalized(params, x, statistics, self.axis, ctx), moved

    def _frozen(self) -> Layer:
        return dataclasses.replace(self, statistics="moving") if self.statistics == "auto" else self


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNorm(_Norm):
    """Normalise each example or step by its own mean and variance.

    Attributes:
        axes: One or several to normalise over. The weights `scale` and `bias` span them.
    """

    axes: Sizes = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, axes=checked_axes("axes", self.axes))

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        return self._initial(key, x, self.axes), {}

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        x = zero_padding(x, ctx.mask)
        statistics = moments(x, axes_of(x, self.axes), ctx.mask)
        return self._normalized(params, x, statistics, self.axes, ctx), state


def _along(values: jax.Array, x: jax.Array, axes: Sizes) -> jax.Array:
    """`values` with the rank of `x`, lying along its `axes`."""
    own = axes_of(x, axes)
    if values.shape != tuple(x.shape[axis] for axis in own):
        raise NnjaxError(
            f"the input has shape {any_batch(x.shape)}, but the weights were made for sizes "
            f"{list(values.shape)} along the axes {list(own)}. Reshape the input to match."
        )
    return widened(values).reshape([n if axis in own else 1 for axis, n in enumerate(x.shape)])


def _real(x: jax.Array, channels: int, ctx: Context) -> jax.Array | None:
    """The values that count in the statistics. Steps flattened into channels count as zeros."""
    (real,) = real_values_in([x], ctx)
    mask = exact_mask_in(x, ctx) if real is not None and real.shape[channels] == 1 else ctx.mask
    if mask is None or ctx.rows is None:
        return ctx.rows if mask is None else mask
    return mask & spread(ctx.rows, mask)


def _require_several_values(x: jax.Array, axes: tuple[int, ...], ctx: Context) -> None:
    steps = math.prod(map(lax.axis_size, ctx.time_axes))
    if steps * math.prod(x.shape[axis] for axis in axes) == 1:
        raise NnjaxError(
            "batch norm would see one row at a time, and one value has no variance. Give each "
            "batch or micro-batch two rows or more (batch_size, micro_batches); or use LayerNorm, "
            'or BatchNorm with statistics="moving".'
        )
