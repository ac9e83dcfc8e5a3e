"""Operators that work value by value or along an axis, and changes of type."""

import dataclasses
import itertools
import math

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.tflite.importer.call import Call, axis_within, unsupported
from nnjax.interop.tflite.importer.values import AGAIN, Constant, Grid, Shape, Value
from nnjax.nn.dense import Product
from nnjax.ops.activations import CLAMPS, LEAKY_SLOPE

Binary = type[nn.Add | nn.Subtract | nn.Multiply | nn.Divide]

# x * scale + bias, once its mean is 0 and its variance 1.
_AFFINE = nn.BatchNorm(epsilon=0.0, statistics="moving")
_MOST_REPEATED = 2**22


def activation(name: str, call: Call) -> Value:
    return _activated(call, call.value(), name)


def magnitude(call: Call) -> Value:
    """nnjax has no such layer, but the two rectified signs add up to it."""
    x, add = _floats(call), call.network.add
    signs = x, add(nn.Activation("negative"), [x])
    return add(nn.Add(), [add(nn.Activation("relu"), [signed]) for signed in signs])


def logarithm(call: Call) -> Value:
    """Only that of a logistic, which is -softplus(-x)."""
    x, add = _floats(call), call.network.add
    if call.network.private_layer(x) != nn.Activation("sigmoid"):
        raise unsupported("a LOG that follows no LOGISTIC", "Take it outside the model.")
    call.network.change(x.source, activation="negative")
    return add(nn.Activation("negative"), [add(nn.Activation("softplus"), [x])])


def gelu(call: Call) -> Value:
    return activation("tanh_gelu" if call.options["approximate"] else "gelu", call)


def leaky_relu(call: Call) -> Value:
    """nnjax's has one slope. With another it is relu(x) - relu(-slope * x)."""
    x, slope, add = call.value(), call.options["alpha"], call.network.add
    if slope == np.float32(LEAKY_SLOPE):
        return _activated(call, x, "leaky_relu")
    if x.grid or not 2**-64 < slope < 2**64:
        raise unsupported(f"a slope of {slope:g} here", f"Use {LEAKY_SLOPE}, or stay in floats.")
    parts = [add(nn.Activation("relu"), [part]) for part in (x, _scaled(call, x, -slope))]
    return add(nn.Subtract(), parts, result=call.result)


def softmax(call: Call) -> Value:
    x, beta = call.value(), call.options["beta"]
    if beta != 1:
        if x.grid or not 2**-64 < beta < 2**64:
            raise unsupported(f"a beta of {beta:g} here", "Fold it into the layer before.")
        x = _scaled(call, x, beta)
    return call.network.add(nn.Activation("softmax"), [x], result=call.result)


def reduce(operation: str, call: Call) -> Value:
    x, keeps = call.value(), call.options["keep_dims"]
    axes = sorted({axis_within(axis, len(x.shape)) for axis in call.integers(1, "axes")})
    if not axes:
        call.require_same_grid(x)
        return x
    whole = axes[0] == 0
    layer = nn.Reduce(operation, axes=tuple(axis + whole for axis in axes), keep_axes=keeps)
    return call.network.add(layer, [x], result=call.result, whole=whole)


def quantize(call: Call) -> Value:
    x, result = call.value(), call.result
    if result is None:
        raise NnjaxError(f"its output is float32. {AGAIN}")
    if x.grid is None:
        return dataclasses.replace(x, grid=result, form="unrounded")
    if x.grid.dtype == result.dtype:
        return call.network.add(nn.Activation("none"), [x], result=result)
    if _values_of(x.grid) != _values_of(result):
        raise unsupported(f"a step from {x.grid} to {result}", "Convert with one type of codes.")
    return dataclasses.replace(call.network.settled(x), grid=result, form="unrounded")


def dequantize(call: Call) -> Value | Constant:
    if call.result is not None:
        raise NnjaxError(f"its output is {call.output.type}. {AGAIN}")
    if isinstance(operand := call.operand(0), Constant):
        return Constant(operand.tensor, is_widened=True)
    return dataclasses.replace(call.network.settled(call.value()), grid=None)


def densify(call: Call) -> Constant:
    """The weight stays sparse. nnjax widens it for a target that lacks its format."""
    return call.constant(0, "weight")


def binary(kind: Binary, call: Call) -> Value:
    for place in (1, 0):
        if isinstance(constant := call.operand(place), Constant):
            y = _with_constant(kind, call, call.value(1 - place), constant, is_first=place == 0)
            return y if call.activation == "none" else _activated(call, y, call.activation)
    a, b, result = call.value(0), call.value(1), call.result
    grids = [grid for grid in (a.grid, b.grid, result) if grid and grid.dtype == "int16"]
    are_shifts = len(grids) == 3 and all(math.frexp(grid.scale)[0] == 0.5 for grid in grids)
    if are_shifts and call.options.get("pot_scale_int16"):
        raise unsupported("int16 sums that only shift", "Set pot_scale_int16 to false.")
    rank = max(len(a.shape), len(b.shape))
    operands = [x.reshaped((1,) * (rank - len(x.shape)) + x.shape) for x in (a, b)]
    return call.network.add(kind(activation=call.activation), operands, result=result)


def _activated(call: Call, x: Value, name: str) -> Value:
    before = call.network.private_layer(x)
    is_open = isinstance(before, Product | nn.BatchNorm) and before.activation == "none"
    if is_open and name in CLAMPS and not call.result:
        call.network.change(x.source, activation=name)
        return x
    return call.network.add(nn.Activation(name), [x], result=call.result)


def _floats(call: Call) -> Value:
    if (x := call.value()).grid or call.result:
        raise unsupported("it on integers", "Leave it in floats.")
    return x


def _values_of(grid: Grid) -> tuple[float, int, int]:
    """int8 and uint8 grids can stand for the very same values."""
    ends = np.iinfo(grid.dtype)
    return grid.scale, ends.min - grid.zero_point, ends.max - grid.zero_point


def _with_constant(kind: Binary, call: Call, x: Value, constant: Constant, is_first: bool) -> Value:
    if x.grid or call.result:
        raise unsupported("a constant operand on integers", "Fold it into a layer's weights.")
    values, shape = _over_features(constant.floats(), x, call.network.batch)
    features, before = x.reshaped(shape), call.network.private_layer(x.reshaped(shape))
    joint = np.broadcast_shapes(x.shape, (1,) * len(constant.tensor.shape))
    if kind is nn.Divide and is_first:
        raise unsupported("a constant divided by a tensor", "Do that outside the model.")
    if kind is nn.Divide and _only_centres(call, before, x):
        call.network.change(x.source, state={"scale": values})
    elif kind is nn.Divide:
        x = _standardized(call, features, scale=values)
    elif kind is nn.Subtract and is_first:
        x = _affine(call, features, -np.ones_like(values), values)
    elif kind is nn.Subtract:
        x = _standardized(call, features, mean=values)
    elif kind is nn.Multiply:
        x = _affine(call, features, values, np.zeros_like(values))
    elif isinstance(before, Product) and not before.use_bias and before.activation == "none":
        call.network.change(x.source, {"bias": values}, use_bias=True)
    elif before == _AFFINE and not call.network.steps[x.source].params["bias"].any():
        call.network.change(x.source, {"bias": values})
    else:
        x = _affine(call, features, np.ones_like(values), values)
    return x.reshaped(joint)


def _over_features(values: np.ndarray, x: Value, batch: int) -> tuple[np.ndarray, Shape]:
    """The constant as a vector, and a shape for `x` whose last axis joins all that it varies on."""
    shape: Shape = x.shape or (1,)
    spanned = max(len(list(itertools.dropwhile(lambda n: n == 1, values.shape))), 1)
    values = values.reshape(values.shape[-spanned:] or (1,))
    leading, trailing = shape[:-spanned], shape[-spanned:]
    fits = len(trailing) == spanned and (bool(leading) or batch == 1)
    own: Shape = values.shape
    fits = fits and all(n in (1, m) for n, m in zip(own, trailing, strict=True))
    if not fits or math.prod(trailing) > max(values.size, _MOST_REPEATED):
        raise unsupported(
            f"a constant of shape {list(values.shape)} with a tensor of shape {list(x.shape)}",
            "Give it one value, or one for each feature.",
        )
    return np.broadcast_to(values, trailing).flatten(), (*leading, math.prod(trailing))


def _only_centres(call: Call, layer: nn.Layer | None, x: Value) -> bool:
    is_standardize = isinstance(layer, nn.Standardize)
    return is_standardize and (call.network.steps[x.source].state["scale"] == 1).all()


def _scaled(call: Call, x: Value, factor: float) -> Value:
    """By a factor that training leaves alone."""
    divisors, shape = _over_features(np.array(1 / factor, np.float32), x, call.network.batch)
    return _standardized(call, x.reshaped(shape), scale=divisors).reshaped(x.shape)


def _standardized(call: Call, x: Value, **constants: np.ndarray) -> Value:
    zeros = np.zeros(x.shape[-1:], np.float32)
    state = {"mean": zeros, "scale": zeros + 1, "fitted": np.True_} | constants
    return call.network.add(nn.Standardize(), [x], state=state)


def _affine(call: Call, x: Value, scale: np.ndarray, bias: np.ndarray) -> Value:
    state = {"mean": np.zeros_like(scale), "variance": np.ones_like(scale)}
    return call.network.add(_AFFINE, [x], {"scale": scale, "bias": bias}, state)
