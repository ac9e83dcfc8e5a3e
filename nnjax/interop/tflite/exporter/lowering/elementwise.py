"""Activations, arithmetic, means and norms."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.compress.folding import affine
from nnjax.errors import NnjaxError
from nnjax.interop.tflite.exporter.lowering.builder import Builder, Grid, Step, Value
from nnjax.interop.tflite.exporter.lowering.limits import MOST_AXES, MOST_REDUCED_AXES
from nnjax.interop.tflite.exporter.lowering.shaping import merged, require_few_axes
from nnjax.nn.arguments import axes_of
from nnjax.nn.destandardize import reciprocal
from nnjax.ops.activations import CLAMPS, LEAKY_SLOPE

ARITHMETIC = {nn.Add: "ADD", nn.Subtract: "SUB", nn.Multiply: "MUL", nn.Divide: "DIV"}

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name.upper(), {}) for name in [*CLAMPS, "tanh", "elu"]},
    "sigmoid": ("LOGISTIC", {}),
    "softmax": ("SOFTMAX", {"beta": 1.0}),
    "leaky_relu": ("LEAKY_RELU", {"alpha": LEAKY_SLOPE}),
    "gelu": ("GELU", {}),
    "tanh_gelu": ("GELU", {"approximate": True}),
}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def activation(builder: Builder, step: Step, x: Value) -> Value:
    """On integers, one of `none` moves codes to another grid."""
    if step.result and step.result != x.grid:
        builder.target.kernel("requantize", x.dtype, x.dtype)
        return builder.each("QUANTIZE", x, step.result)
    return activated(builder, x, step.layer.activation)


def arithmetic(builder: Builder, step: Step, *inputs: Value) -> Value:
    combine = functools.partial(combined, builder, ARITHMETIC[type(step.layer)])
    fused, rest = fusing(step.layer)
    y = combine(functools.reduce(combine, inputs[:-1]), inputs[-1], fused, step.result)
    return activated(builder, y, rest)


def mean(builder: Builder, step: Step, x: Value) -> Value:
    layer = step.layer if isinstance(step.layer, nn.Reduce) else nn.Reduce("mean", axes=1)
    if layer.operation != "mean":
        raise NnjaxError(f"of the reductions, only mean is exported; this is {layer.operation}.")
    axes, view = layer._axes(x), x
    reduced = [axis in axes for axis in range(x.ndim)]
    shape = _reduced(x.shape, reduced, layer.keep_axes)
    if x.ndim > MOST_AXES or len(axes) > MOST_REDUCED_AXES:
        view = x.reshape(*merged(x.shape, reduced))
        require_few_axes(view.shape, x)
        reduced = [axis % 2 == 1 for axis in range(view.ndim)]
    inputs = [view, builder.constant("axes", np.flatnonzero(reduced), "int32")]
    # Of four axes, onert drops only height and width together.
    keeps = layer.keep_axes or (view.ndim == 4 and reduced != [False, True, True, False])
    own = _reduced(view.shape, reduced, keeps)
    return builder.emit("MEAN", inputs, own, step.result, keep_dims=keeps).reshape(*shape)


def standardize(builder: Builder, step: Step, x: Value) -> Value:
    mean, scale = (builder.constant(name, step.state[name]) for name in ("mean", "scale"))
    return combined(builder, "DIV", combined(builder, "SUB", x, mean), scale)


def destandardize(builder: Builder, step: Step, x: Value) -> Value:
    """With the operators of `standardize`, which are exact, and which firmware has already."""
    divisor = builder.constant("reciprocal_scale", reciprocal(step.state["scale"]))
    offset = builder.constant("negated_mean", -step.state["mean"])
    return combined(builder, "SUB", combined(builder, "DIV", x, divisor), offset)


def batch_norm(builder: Builder, step: Step, x: Value) -> Value:
    (axis,) = axes_of(x, step.layer.axis)  # type: ignore[arg-type]
    along = (-1, *[1] * (x.ndim - 1 - axis))
    factor, offset = (np.reshape(part, along) for part in affine(*step[:3]))
    fused, rest = fusing(step.layer)
    y = combined(builder, "MUL", x, builder.constant("factor", factor))
    return activated(
        builder, combined(builder, "ADD", y, builder.constant("offset", offset), fused), rest
    )


def fusing(layer: Any, unfused: tuple[str, ...] = ()) -> tuple[str, str]:
    """The activation that a layer's operator takes on, and the one that must follow it."""
    name = layer.activation or "none"
    return (name, "none") if name in CLAMPS and name not in unfused else ("none", name)


def combined(
    builder: Builder, name: str, a: Value, b: Value, fused: str = "none", grid: Grid | None = None
) -> Value:
    """`a` and `b` broadcast."""
    views, shape = [a, b], np.broadcast_shapes(a.shape, b.shape)
    if len(shape) > MOST_AXES:
        shapes = [(1,) * (len(shape) - x.ndim) + x.shape for x in views]
        kinds = [np.sign(m - n) for m, n in zip(*shapes, strict=True)]
        views = [x.reshape(*merged(own, kinds)) for x, own in zip(views, shapes, strict=True)]
        require_few_axes(views[0].shape, a)
    options: dict[str, Any] = {"fused_activation_function": fused}
    if a.dtype == "int16" and name != "MUL":
        options["pot_scale_int16"] = False  # or scales that are powers of two take other rules
    own = np.broadcast_shapes(*(x.shape for x in views))
    return builder.emit(name, views, own, grid, **options).reshape(*shape)


def activated(builder: Builder, x: Value, name: str, grid: Grid | None = None) -> Value:
    if name == "none":
        return x
    if name in _IN_STEPS and not builder.target.runs(name, x.dtype):
        return _IN_STEPS[name](_Floats(builder), builder.as_stored(x)).reshape(*x.shape)
    kernel = builder.target.kernel(name, x.dtype)
    if x.grid and x.shape[-1] > kernel.longest_row:
        return builder.each("QUANTIZE", activated(builder, builder.floats(x), name), grid)
    if x.grid and x.grid.scale < kernel.input_scales[0]:
        # Logits so close together give equal probabilities at either scale.
        x = builder.each("QUANTIZE", x, x.grid._replace(scale=kernel.input_scales[0]))
    operator, options = _ACTIVATIONS[name]
    if name == "softmax" and builder.as_stored(x).shape[-1] != x.shape[-1]:
        return builder.emit(operator, [x], x.shape, grid, **options)
    return builder.each(operator, x, grid, **options)


def _reduced(shape: tuple[int, ...], reduced: list[bool], keeps: bool) -> tuple[int, ...]:
    sizes = zip(shape, reduced, strict=True)
    return tuple(1 if goes else n for n, goes in sizes if keeps or not goes)


class _Floats:
    """`f.MUL(x, 2)` emits that operator."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Callable[..., Value]:
        def emit(x: Value, other: Value | float | None = None, fused: str = "none") -> Value:
            if other is None:
                return self._builder.each(name, x)
            if not isinstance(other, Value):
                other = self._builder.constant("constant", other)
            return combined(self._builder, name, x, other, fused)

        return emit


def _softplus(f: _Floats, x: Value) -> Value:
    """The logistic of a magnitude lies from 1/2 to 1, so nothing overflows."""
    return f.SUB(f.RELU(x), f.LOG(f.LOGISTIC(f.ABS(x))))


def _tanh_gelu(f: _Floats, x: Value) -> Value:
    """(1 + tanh(u)) / 2 is the logistic of 2u."""
    slope = 2 * (2 / np.pi) ** 0.5
    return f.MUL(x, f.LOGISTIC(f.MUL(x, f.ADD(f.MUL(f.MUL(x, x), 0.044715 * slope), slope))))


def _selu(f: _Floats, x: Value) -> Value:
    below, above = _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE * (1 - _SELU_ALPHA)
    return f.ADD(f.MUL(f.ELU(x), below), f.MUL(f.RELU(x), above))


# In floats, for a target that has no operator of that name.
_IN_STEPS: dict[str, Callable[[_Floats, Value], Value]] = {
    "relu_n1_to_1": lambda f, x: f.ADD(x, 0.0, "relu_n1_to_1"),
    "swish": lambda f, x: f.MUL(x, f.LOGISTIC(x)),
    "sigmoid_gelu": lambda f, x: f.MUL(x, f.LOGISTIC(f.MUL(x, 1.702))),
    "tanh_gelu": _tanh_gelu,
    "selu": _selu,
    "softplus": _softplus,
    "mish": lambda f, x: f.MUL(x, f.TANH(_softplus(f, x))),
    "sin": lambda f, x: f.SIN(x),
    "cos": lambda f, x: f.COS(x),
    "tan": lambda f, x: f.DIV(f.SIN(x), f.COS(x)),
    "sqrt": lambda f, x: f.SQRT(x),
    "negative": lambda f, x: f.NEG(x),
}
