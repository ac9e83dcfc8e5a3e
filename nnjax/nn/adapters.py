"""Adapters that turn functions, Flax modules and other objects into layers."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax

from nnjax.errors import NnjaxError
from nnjax.nn.layer import Context, Layer, Params, State, cached_names, real_values_in, snake_case
from nnjax.ops.masks import (
    Masks,
    any_rearranged,
    covers,
    is_rearranged,
    leading_masks,
    zero_padding,
)
from nnjax.ops.packing import apply_packed
from nnjax.ops.step_mixing import Mixing, step_mixing

# Each turns a `Model`, or a module of another library, into a layer, and gives None for anything
# else. They are built from containers, which import this file, so they add themselves here.
LIBRARY_ADAPTERS: list[Callable[[Any], Layer | None]] = []


def as_layer(candidate: Any) -> Layer:
    """Wrap a function, a model, a Flax module or an object with `init` and `apply` as a `Layer`."""
    kind = type(candidate).__name__
    if isinstance(candidate, type):
        raise NnjaxError(f"{candidate.__name__} is a class. Call it to make a layer.")
    if isinstance(candidate, Layer):
        layer = candidate
    elif adapted := next(filter(None, (adapt(candidate) for adapt in LIBRARY_ADAPTERS)), None):
        layer = adapted
    elif hasattr(candidate, "init") and "ctx" in _parameters(getattr(candidate, "apply", None)):
        layer = _Foreign(candidate, name=getattr(candidate, "name", None))
    elif callable(candidate) and not _is_module(candidate):
        layer = _Function(candidate)
    else:
        raise NnjaxError(
            f"a {kind} is not a layer. "
            "Give an nnjax.nn.Layer, a Model, a Flax NNX module (nnx.bridge.ToNNX makes one from "
            "Linen's), or a function of arrays that has no weights of its own."
        )
    _require_plain_settings(layer, kind)
    return layer


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters) if callable(method) else []


def _is_module(candidate: Any) -> bool:
    """Whether a callable has weights, which would never train if it counted as a function."""
    return hasattr(candidate, "init") or any(
        hasattr(leaf, "shape") for leaf in jax.tree.leaves(candidate)
    )


def _require_plain_settings(layer: Layer, kind: str) -> None:
    """Raise unless hashable fields describe the layer, as compiled code and model files need."""
    advice = "Make its settings fields of a frozen dataclass, with tuples for lists and arrays."
    others = vars(layer).keys() - {field.name for field in dataclasses.fields(layer)}
    if "__dataclass_fields__" not in vars(type(layer)) and others - cached_names(layer):
        raise NnjaxError(f"{kind} has attributes that are not dataclass fields. {advice}")
    try:
        hash(layer)
    except TypeError as error:
        raise NnjaxError(f"{kind} cannot be hashed ({error}). {advice}") from None


@dataclasses.dataclass(frozen=True)
class _Function(Layer):
    """A plain function of arrays, as a layer."""

    function: Callable[..., Any]

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        output, mixing, mask = self.function(*inputs), self._mixing(inputs, ctx), ctx.mask
        if mask is not None and _rank(output) < _rank(inputs):
            raise _blind_to_padding("removes an axis")
        # After Flatten, padding is zeros that a function may count on, but a softmax weighs them.
        if mixing == "softmax" or (mixing == "all" and mask is not None):
            raise _blind_to_padding("combines all steps")
        if mixing == "positions" and mask is not None and _are_steps(mask, inputs, output):

            def on_packed(x: jax.Array, own: Any) -> jax.Array:
                return self.function(zero_padding(x, own))

            output = apply_packed(on_packed, inputs[0], mask, range(1, mask.ndim), _unchanged, mask)
        return output, state

    def _mixing(self, inputs: tuple[Any, ...], ctx: Context) -> Mixing:
        if not hasattr(inputs[0], "shape") or (real := real_values_in(inputs, ctx)[0]) is None:
            return "none"
        axes = [axis for axis in range(1, real.ndim) if real.shape[axis] > 1]
        return step_mixing(self.function, inputs, axes)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        shapes = {x.shape for x in jax.tree.leaves((inputs, output))}
        if any_rearranged(masks) and len(inputs) == len(shapes) == 1 and hasattr(output, "shape"):
            return jax.tree.leaves(masks, is_rearranged)[0]
        return self._output_masks(leading_masks(masks))

    def _default_name(self) -> str:
        return "function"

    def _without_activation(self) -> tuple[Layer, str | None]:
        known = {jax.nn.softmax: "softmax", jax.nn.sigmoid: "sigmoid"}.get(self.function)
        return (dataclasses.replace(self, function=_unchanged), known) if known else (self, None)


@dataclasses.dataclass(frozen=True)
class _Foreign(Layer):
    """An object with `init` and `apply` that does not inherit from `Layer`."""

    layer: Any

    def init(self, key: jax.Array, *inputs: Any) -> tuple[Params, State]:
        return self.layer.init(key, *inputs)

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        return self.layer.apply(params, state, *inputs, ctx=ctx)

    def _default_name(self) -> str:
        return snake_case(type(self.layer).__name__)


def _blind_to_padding(action: str) -> NnjaxError:
    return NnjaxError(
        f"this function {action}, but cannot see which steps are padding. Use a built-in layer, "
        "wrap the function in TimeDistributed, or write a Layer that reads ctx.mask."
    )


def _are_steps(mask: jax.Array, inputs: tuple[Any, ...], output: Any) -> bool:
    """Whether a function takes one sequence, and gives one with the same steps."""
    return len(inputs) == 1 and hasattr(output, "shape") and covers(mask, output)


def _rank(arrays: Any) -> int:
    return max(x.ndim for x in jax.tree.leaves(arrays))


def _unchanged(x: Any) -> Any:
    return x
