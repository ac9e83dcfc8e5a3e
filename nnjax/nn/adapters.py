"""Functions and other people's objects as layers."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from nnjax.errors import NnjaxError
from nnjax.nn.layer import Context, Layer, Params, State, cached_names, snake_case


def as_layer(candidate: Any) -> Layer:
    kind = type(candidate).__name__
    if isinstance(candidate, type):
        raise NnjaxError(f"{candidate.__name__} is a class. Call it to make a layer.")
    if isinstance(candidate, Layer):
        layer = candidate
    elif _is_flax_module(candidate):
        from nnjax.nn.flax_module import flax_layer

        layer = flax_layer(candidate)
    elif hasattr(candidate, "init") and "ctx" in _parameters(getattr(candidate, "apply", None)):
        layer = _Foreign(candidate, name=getattr(candidate, "name", None))
    elif callable(candidate) and not _is_module(candidate):
        layer = _Function(candidate)
    else:
        raise NnjaxError(
            f"a {kind} is not a layer. "
            "Give an nnjax.nn.Layer, a Flax NNX module (nnx.bridge.ToNNX makes one from Linen's), "
            "or a function of arrays that has no weights of its own."
        )
    _require_plain_settings(layer, kind)
    return layer


def _is_flax_module(candidate: Any) -> bool:
    """Whoever has one has imported Flax, and nobody else need wait for that."""
    return "flax.nnx" in sys.modules and isinstance(candidate, sys.modules["flax.nnx"].Module)


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters) if callable(method) else []


def _is_module(candidate: Any) -> bool:
    """Another library's layer is callable too, but as a function its weights would never train."""
    return hasattr(candidate, "init") or any(
        hasattr(leaf, "shape") for leaf in jax.tree.leaves(candidate)
    )


def _require_plain_settings(layer: Layer, kind: str) -> None:
    """Compiled code and model files know a layer by its fields alone."""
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
        output = self.function(*inputs)
        if ctx.mask is not None and _rank(output) < _rank(inputs):
            raise NnjaxError(
                "this function removes an axis, but cannot see which steps are padding. "
                "Wrap it in TimeDistributed, or write a Layer that reads ctx.mask."
            )
        return output, state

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


def _rank(arrays: Any) -> int:
    return max(x.ndim for x in jax.tree.leaves(arrays))


def _unchanged(x: Any) -> Any:
    return x
