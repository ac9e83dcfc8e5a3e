"""Validating the settings and inputs that several layers have in common."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, require_choice, require_integer
from nnjax.formats.encoded import is_float
from nnjax.limits import MAX_AXES
from nnjax.nn.layer import Context, Layer
from nnjax.ops.activations import resolve_activation
from nnjax.ops.windows import PADDINGS, per_axis


def set_fields(layer: Layer, **values: Any) -> None:
    """Set fields of a frozen layer in `__post_init__`, with lists as tuples to be hashable."""
    for name, value in values.items():
        object.__setattr__(layer, name, _plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return int(value) if isinstance(value, numbers.Integral) else value


def set_activations(layer: Layer, *fields: str) -> None:
    """Check the fields that hold activations, and replace each known function by its name."""
    for field in fields:
        if (given := getattr(layer, field, None)) is not None:
            set_fields(layer, **{field: resolve_activation(given, field)})


def validate_sizes(name: str, sizes: Any, rank: int | None = None, least: int = 1) -> Any:
    """Check and return a whole number, or one for each of `rank` axes."""
    if not isinstance(sizes, list | tuple):
        require_integer(name, sizes, least)
        return sizes
    if not sizes or (rank is not None and len(sizes) != rank):
        wanted = f"{rank} of them" if rank else "one for each axis"
        raise NnjaxError(f"{name} is {list(sizes)}. Give one number, or {wanted}.")
    for size in sizes:
        require_integer(f"each entry of {name}", size, least)
    return sizes


def validate_padding(padding: Any, rank: int) -> Any:
    if isinstance(padding, str):
        require_choice("padding", padding, PADDINGS)
    elif len(per_axis(padding, rank)) != rank:
        raise NnjaxError(
            f"padding is {list(padding)}, but the window has {rank} axes. Give one entry for "
            "each: a number, or [before, after]."
        )
    else:
        for entry in per_axis(padding, rank):
            validate_sizes("padding", entry, 2, least=0)
    return padding


def validate_axes(name: str, axes: Any) -> Any:
    """Check and return one axis or several. Axis 0, the batch, is not allowed."""
    listed = per_axis(axes, 1)
    for axis in listed:
        require_integer(name, axis, least=-MAX_AXES, most=MAX_AXES)
    if not listed or 0 in listed:
        raise NnjaxError(f"{name} is {axes!r}. Axis 0 is the batch: count from 1, or from -1 back.")
    return axes


def require_one_axis(axis: Any) -> None:
    require_integer("axis", axis, least=-MAX_AXES, most=MAX_AXES)
    validate_axes("axis", axis)


def normalize_axes(x: Any, axes: Any) -> tuple[int, ...]:
    """The given axes of `x` as positive numbers, in rising order."""
    listed = per_axis(axes, 1)
    found = sorted({axis % x.ndim for axis in listed if 0 < abs(axis) < x.ndim})
    if len(found) != len(listed):
        raise NnjaxError(
            f"cannot take the axes {list(listed)} of an input of shape {any_batch(x.shape)}. "
            f"Name each once, from 1 to {x.ndim - 1}."
        )
    return tuple(found)


def require_mask_can_follow(axes: Any, x: jax.Array, ctx: Context) -> None:
    """Refuse a masked axis that is counted from the end, since `output_mask` knows no rank."""
    for axis in per_axis(axes, 1):
        if ctx.mask is not None and axis < 0 and axis + x.ndim < ctx.mask.ndim:
            raise NnjaxError(
                f"axis {axis} of {any_batch(x.shape)} has padded steps. "
                f"Count it from the front, as {axis + x.ndim}, so that the mask can follow."
            )


def require_axes(x: jax.Array, *names: str) -> None:
    if x.ndim != len(names) + 1:
        raise NnjaxError(
            f"the input has shape {any_batch(x.shape)}, but this layer needs "
            f"(batch, {', '.join(names)}). Reshape it, or wrap the layer in TimeDistributed."
        )


def require_step_mask(mask: jax.Array | None) -> None:
    if mask is not None and mask.ndim != 2:
        raise NnjaxError(
            f"the mask has shape {any_batch(mask.shape)}, but this layer takes or leaves whole "
            "steps. Give booleans of shape (batch, time), or one length for each example."
        )


def compute_type(x: Any, ctx: Context) -> Any:
    """The float type to compute in: the context's, or else the input's."""
    return ctx.precision or (jax.dtypes.result_type(x) if is_float(x) else jnp.float32)


def in_compute_type(x: Any, ctx: Context) -> jax.Array:
    return jnp.asarray(x, compute_type(x, ctx))
