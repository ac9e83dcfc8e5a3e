"""Lowering activations, arithmetic, casts and normalisation."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.formats.encoded import as_float32
from nnjax.graph.backend import Shape, View
from nnjax.graph.ir import Op
from nnjax.graph.passes import scale_and_offset
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.operators import (
    InFile,
    binary_operator,
    emit_binary,
    emit_function,
    emit_own_activation,
)
from nnjax.interop.tflite.exporter.shaping import axis_of
from nnjax.nn.layers.standardize import reciprocal
from nnjax.nn.quantized.operators import pointwise
from nnjax.ops.activations import CLAMPS
from nnjax.ops.integer import formulas
from nnjax.ops.integer.formulas import InJax, QuantizedArray
from nnjax.ops.integer.tables import Pointwise
from nnjax.targets.quant_params import QuantParams

ARITHMETIC = (nn.Add, nn.Subtract, nn.Multiply, nn.Divide, nn.Maximum, nn.Minimum)

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# Formula 7.1.26 of Abramowitz and Stegun, for erfc within 1.5e-7. The highest power is first.
_ERFC_RATE = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def activation(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Lower an `Activation`. On integers, one of `none` only requantises."""
    name = activation_of(op)
    if name == "none" and op.quant != x.quant:
        builder.target.kernel("requantize", x.dtype, x.dtype)
        return builder.convert(x, op.quant)
    return emit_activation(builder, x, name, op.quant)


def arithmetic(builder: ProgramBuilder, op: Op, *inputs: View) -> View:
    name, (fused, unfused) = binary_operator(op.layer.type_name), split_fusable(op)
    if (name, unfused) == ("SUB", "square"):
        name, unfused = "SQUARED_DIFFERENCE", "none"

    def combine(a: View, b: View, fused: str = "none") -> View:
        a = _without_repeats(builder, a, b.shape)
        b = _without_repeats(builder, b, a.shape)
        return emit_binary(builder, name, a, b, fused, op.quant)

    y = combine(functools.reduce(combine, inputs[:-1]), inputs[-1], fused)
    return emit_activation(builder, y, unfused)


def prelu(builder: ProgramBuilder, op: Op, x: View, slope: View | None = None) -> View:
    assert isinstance(op.layer, nn.PReLU)
    if slope is None and not op.layer.trainable:
        if op.quant:
            return emit_function(builder, pointwise(op.layer), x, op.quant)
        return emit_own_activation(builder, pointwise(op.layer), x)
    if slope is None:
        slope = builder.constant("slope", as_float32(op.params["slope"]))
    elif slope.data is not None:
        slope = _without_repeats(builder, slope, x.shape)
    if op.quant:
        return formulas.prelu(InFile(builder), x, slope, op.quant)
    if builder.target.runs("prelu", x.dtype):
        return emit_binary(builder, "PRELU", x, slope)
    f = _FloatOps(builder)
    return f.ADD(f.RELU(x), f.MUL(f.MINIMUM(x, 0.0), slope))


def power(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Lower a `Power` without POW, which tflite-micro lacks."""
    assert isinstance(op.layer, nn.Power)
    if x.quant and op.quant:
        function = pointwise(op.layer)
        if x.data is None or not formulas.uses_table(function, x.dtype, builder.target):
            return emit_function(builder, function, x, op.quant)
        # The reciprocal of a constant divisor is a constant too.
        once = x.data[tuple(slice(None if stride else 1) for stride in x.data.strides)]
        operand = QuantizedArray(jnp.asarray(once), x.quant)
        y = formulas.activate(InJax(builder.target), function, operand, op.quant)
        return builder.embed(np.broadcast_to(np.asarray(y.values), x.shape), op.quant)
    if op.layer.exponent == 0:
        return builder.embed(np.broadcast_to(np.float32(1), x.shape))
    return _power(_FloatOps(builder), builder.as_stored(x), op.layer.exponent).reshape(*x.shape)


def cast(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, nn.Cast)
    if x.quant and not x.stays_quantized:
        builder.target.kernel("dequantize", x.dtype)
        x = builder.convert(x, None)
    return builder.cast(x, op.layer.dtype)


def standardize(builder: ProgramBuilder, op: Op, x: View) -> View:
    mean, scale = (builder.constant(name, op.state[name]) for name in ("mean", "scale"))
    return emit_binary(builder, "DIV", emit_binary(builder, "SUB", x, mean), scale)


def destandardize(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Lower a `Destandardize` to DIV and SUB, which are exact, and which `Standardize` uses too."""
    divisor = builder.constant("reciprocal_scale", reciprocal(op.state["scale"]))
    offset = builder.constant("negated_mean", -op.state["mean"])
    return emit_binary(builder, "SUB", emit_binary(builder, "DIV", x, divisor), offset)


def batch_norm(builder: ProgramBuilder, op: Op, x: View) -> View:
    along = (-1, *[1] * (x.ndim - 1 - axis_of(op, x)))
    factor, offset = (np.reshape(part, along) for part in scale_and_offset(op))
    fused, unfused = split_fusable(op)
    y = emit_binary(builder, "MUL", x, builder.constant("factor", factor))
    y = emit_binary(builder, "ADD", y, builder.constant("offset", offset), fused)
    return emit_activation(builder, y, unfused)


def activation_of(op: Op) -> str:
    return getattr(op.layer, "activation", None) or "none"


def split_fusable(op: Op, unfusable: tuple[str, ...] = ()) -> tuple[str, str]:
    """The activation that is fused into a layer's operator, and the one that must follow it."""
    name = activation_of(op)
    return (name, "none") if name in CLAMPS and name not in unfusable else ("none", name)


def emit_activation(
    builder: ProgramBuilder, x: View, name: str, quant: QuantParams | None = None
) -> View:
    """Emit an activation: its own operator if the target has one, or else a formula."""
    if name == "none":
        return x
    if quant:
        return emit_function(builder, Pointwise(name), x, quant)
    if name in _FORMULAS and not builder.has_kernel(name, x.dtype):
        return _FORMULAS[name](_FloatOps(builder), builder.as_stored(x)).reshape(*x.shape)
    return emit_own_activation(builder, Pointwise(name), x)


def _without_repeats(builder: ProgramBuilder, x: View, other: Shape) -> View:
    """Shrink a constant along the axes on which broadcasting to `other` repeats it anyway."""
    if x.data is None:
        return x
    axes = zip(x.data.strides, x.shape, other, strict=True)
    once = tuple(slice(1 if stride == 0 and m == n else None) for stride, m, n in axes)
    return builder.embed(x.data[once], x.quant)


class _FloatOps:
    """Shorthand for formulas: `f.MUL(x, 2)` emits that operator on floats."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Callable[..., View]:
        def emit(*operands: Any, fused: str = "none") -> View:
            if len(operands) == 1:
                return self._builder.unary(name, operands[0])
            a, b = (
                x if isinstance(x, View) else self._builder.constant("constant", x)
                for x in operands
            )
            return emit_binary(self._builder, name, a, b, fused)

        return emit


def _power(f: _FloatOps, x: View, exponent: float) -> View:
    """Whole and half exponents take roots and repeated squaring. Others take EXP and LOG."""
    if exponent in (1, 0.5, -0.5):
        return x if exponent == 1 else f.SQRT(x) if exponent > 0 else f.RSQRT(x)
    if exponent % 0.5:
        return f.EXP(f.MUL(f.LOG(x), exponent))
    if exponent < 0:
        return f.DIV(1.0, _power(f, x, -exponent))
    if odd := exponent % 1 or exponent % 2:
        return f.MUL(_power(f, x, exponent - odd), _power(f, x, odd))
    return _power(f, f.MUL(x, x), exponent / 2)


def _softplus(f: _FloatOps, x: View) -> View:
    """`relu(x) - log(sigmoid(|x|))`. That sigmoid lies from 1/2 to 1, so nothing overflows."""
    return f.SUB(f.RELU(x), f.LOG(f.LOGISTIC(f.ABS(x))))


def _tanh_gelu(f: _FloatOps, x: View) -> View:
    """GELU's tanh approximation, with `(1 + tanh(u)) / 2` written as `sigmoid(2u)`."""
    slope = 2 * (2 / np.pi) ** 0.5
    return f.MUL(x, f.LOGISTIC(f.MUL(x, f.ADD(f.MUL(f.MUL(x, x), 0.044715 * slope), slope))))


def _gelu(f: _FloatOps, x: View) -> View:
    """`relu(x) - |x| * erfc(|x| / sqrt(2)) / 2`, where erfc is a polynomial times a Gaussian."""
    size = f.ABS(x)
    t = f.DIV(1.0, f.ADD(f.MUL(size, _ERFC_RATE * 0.5**0.5), 1.0))
    first, *others = (coefficient / 2 for coefficient in _ERFC_POLYNOMIAL)
    polynomial = functools.reduce(lambda y, c: f.MUL(f.ADD(y, c), t), others, f.MUL(t, first))
    gaussian = f.EXP(f.MUL(f.MUL(x, x), -0.5))
    return f.SUB(f.RELU(x), f.MUL(f.MUL(size, polynomial), gaussian))


def _hard_sigmoid(f: _FloatOps, x: View) -> View:
    return f.MUL(f.ADD(x, 3.0, fused="relu6"), 1 / 6)


def _selu(f: _FloatOps, x: View) -> View:
    below, above = _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE * (1 - _SELU_ALPHA)
    return f.ADD(f.MUL(f.ELU(x), below), f.MUL(f.RELU(x), above))


# Float activations that a target may lack, from operators that all targets have.
_FORMULAS: dict[str, Callable[[_FloatOps, View], View]] = {
    "relu_n1_to_1": lambda f, x: f.ADD(x, 0.0, fused="relu_n1_to_1"),
    "swish": lambda f, x: f.MUL(x, f.LOGISTIC(x)),
    "sigmoid_gelu": lambda f, x: f.MUL(x, f.LOGISTIC(f.MUL(x, 1.702))),
    "gelu": _gelu,
    "tanh_gelu": _tanh_gelu,
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda f, x: f.MUL(x, _hard_sigmoid(f, x)),
    "selu": _selu,
    "softplus": _softplus,
    "mish": lambda f, x: f.MUL(x, f.TANH(_softplus(f, x))),
    "tan": lambda f, x: f.DIV(f.SIN(x), f.COS(x)),
    "square": lambda f, x: f.MUL(x, x),
}
