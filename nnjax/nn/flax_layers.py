"""What changes in Flax's own layers while nnjax runs them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from nnjax.errors import NnjaxError
from nnjax.nn.arguments import compute_type
from nnjax.nn.flax_variables import intercept, is_plain
from nnjax.nn.layer import Context, Layer, Params, State
from nnjax.nn.normalization import BatchNorm
from nnjax.ops.convolution import convolution
from nnjax.ops.masks import covers
from nnjax.ops.windows import unpadded


def adapt(module: Any, ctx: Context, is_frozen: bool) -> None:
    """Change one module of a copy, in place."""
    if is_plain(module, nnx.BatchNorm):
        intercept(module, functools.partial(_batch_norm, ctx, is_frozen))
    elif _takes_dtype(module):
        module.dtype = ctx.precision and jnp.dtype(ctx.precision)
    is_convolution = isinstance(module, nnx.Conv)
    if ctx.training and is_convolution and module.conv_general_dilated is lax.conv_general_dilated:
        module.conv_general_dilated = _convolution


def batch_norm_twin(norm: Any) -> tuple[Layer, Params, State]:
    """nnjax's layer for one of Flax's."""
    state = {"mean": norm.mean[...], "variance": norm.var[...]}
    params = {
        "scale": jnp.ones_like(state["mean"]) if norm.scale is None else norm.scale[...],
        "bias": jnp.zeros_like(state["mean"]) if norm.bias is None else norm.bias[...],
    }
    (axis,) = jax.tree.leaves(norm.axis)
    return BatchNorm(axis=axis, momentum=norm.momentum, epsilon=norm.epsilon), params, state


def _batch_norm(
    ctx: Context,
    is_frozen: bool,
    norm: Any,
    flax_call: Callable[..., jax.Array],
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Flax's would count batch padding, see one step or one row at a time, and give float32."""
    asked = norm.use_running_average if use_running_average is None else use_running_average
    is_ordinary = ctx.rows is None and not ctx.time_axes and x.size > norm.num_features
    if asked or is_frozen or is_ordinary:
        y = flax_call(x, asked or is_frozen, mask=mask)
    elif ctx.rows is not None and not covers(ctx.rows, x):
        raise NnjaxError(
            f"a BatchNorm gets an input of shape {x.shape} for {len(ctx.rows)} examples, and so "
            "cannot leave padding out. Keep the batch as its first axis."
        )
    else:
        layer, params, state = batch_norm_twin(norm)
        real = None if mask is None else jnp.broadcast_to(mask, x.shape)
        y, state = layer.apply(params, state, x, ctx=dataclasses.replace(ctx, mask=real))
        norm.mean[...], norm.var[...] = state["mean"], state["variance"]
    return y.astype(norm.dtype or compute_type(x, ctx))


def _takes_dtype(module: Any) -> bool:
    """A batch norm would round its statistics to it."""
    is_flaxs = any(
        base.__module__.startswith("flax.") and "__call__" in vars(base)
        for base in type(module).__mro__
    )
    is_open = getattr(module, "dtype", False) is None
    return is_flaxs and is_open and not isinstance(module, nnx.BatchNorm)


def _convolution(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
    """Inside a loop, XLA's CPU backend is many times slower at the gradients of its own."""
    window = unpadded(kernel.shape[:-2], strides, options["rhs_dilation"])
    pairs = padding
    if isinstance(padding, str):
        pairs = lax.padtype_to_pads(x.shape[1:-1], window.spans, strides, padding)
    is_special = any(options.get(name) for name in ("precision", "preferred_element_type"))
    if is_special or max(options["lhs_dilation"]) > 1 or np.min(pairs) < 0 or jnp.iscomplexobj(x):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    return convolution(x, kernel, None, window._replace(padding=tuple(map(tuple, pairs))))
