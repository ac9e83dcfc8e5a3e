"""One layer of any kind: through TimeDistributed and Quantized, to the function that lowers it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer import layers as nntrainer
from nnjax.interop.tflite.exporter.lowering import (
    elementwise,
    products,
    recurrent,
    shaping,
    windows,
)
from nnjax.interop.tflite.exporter.lowering.builder import Builder, Grid, Step, Value
from nnjax.nn.grids import keeps_grid
from nnjax.nn.integer_forms import Operands, activate
from nnjax.nn.layer import Layer
from nnjax.nn.structure import undistributed
from nnjax.ops.integer.grids import Quant

_IDLE = (
    *(nntrainer.NntrainerIni, nntrainer.NntrainerFlip, nntrainer.NntrainerTranslate),
    *(nn.Dropout, nn.StopGradient),
)

# A subclass has no entry, since it may compute something else.
_LOWERINGS: dict[type[Layer], Callable[..., Any]] = {
    nn.FullyConnected: products.fully_connected,
    nn.Conv: windows.convolution,
    nn.DepthwiseConv: windows.convolution,
    nn.ConvTranspose: windows.transposed_convolution,
    nn.LSTM: recurrent.lstm,
    nn.Activation: elementwise.activation,
    nn.Reduce: elementwise.mean,
    nn.MeanOverTime: elementwise.mean,
    nn.Standardize: elementwise.standardize,
    nn.Destandardize: elementwise.destandardize,
    nn.BatchNorm: elementwise.batch_norm,
    nn.Concatenate: shaping.concatenate,
    nn.Reshape: shaping.reshape,
    nn.Flatten: shaping.flatten,
    nn.Permute: shaping.permute,
    nn.Slice: shaping.slice_,
    nn.Split: shaping.split,
    **dict.fromkeys(windows.POOLS, windows.pool),
    **dict.fromkeys(elementwise.ARITHMETIC, elementwise.arithmetic),
    **dict.fromkeys(_IDLE, shaping.unchanged),
}
_ON_LAST_AXIS = (
    nn.FullyConnected,
    nn.Activation,
    nn.Standardize,
    nn.Destandardize,
    *elementwise.ARITHMETIC,
    *_IDLE,
)


def lowered(builder: Builder, step: Step, *inputs: Any) -> Any:
    """The layer's output: a Value, or a tuple of them."""
    layer = step.layer
    if type(layer) is nn.TimeDistributed:
        return _distributed(builder, step, *inputs)
    if type(layer) is nn.Quantized:
        return _on_integers(builder, step, *inputs)
    if type(layer) not in _LOWERINGS:
        raise NnjaxError(
            f"no operator stands for a layer of type {layer._default_name()}. Replace it, or run "
            "it outside the model."
        )
    if passes_on(layer, len(inputs)):
        (x,) = inputs
        y = _LOWERINGS[type(layer)](builder, step._replace(result=x.grid), x)
        return jax.tree.map(lambda y: dataclasses.replace(y, is_codes=x.is_codes), y)
    return _LOWERINGS[type(layer)](builder, step, *(values_of(builder, x) for x in inputs))


def passes_on(layer: Layer, inputs: int) -> bool:
    return keeps_grid(layer, inputs) or type(undistributed(layer)) in _IDLE


def first_grid(layer: nn.Quantized, state: Any, position: int) -> Grid:
    """The grid on which a layer takes codes for one of its inputs."""
    name = "result" if type(layer.layer) is nn.Standardize else f"input_{position}"
    return Grid.of(layer.dtype, state[name])


def values_of(builder: Builder, x: Value) -> Value:
    if x.is_codes:
        raise NnjaxError(
            "it gets codes, and would take them for values. Let the layer before it give floats."
        )
    if x.grid:
        builder.target.kernel("dequantize", x.dtype)
    return builder.floats(x)


def _distributed(builder: Builder, step: Step, *inputs: Value) -> Any:
    """Time becomes part of the batch."""
    axis, inner = step.layer.axis, step._replace(layer=step.layer.layer)
    if _is_rowwise(step.layer, min(x.ndim for x in inputs)):
        return lowered(builder, inner._replace(layer=undistributed(inner.layer)), *inputs)
    moved = [_with_axis(builder, x, axis, 1) if axis > 1 else x for x in inputs]
    leading = moved[0].shape[:2]
    outputs = lowered(builder, inner, *(x.reshape(-1, *x.shape[2:]) for x in moved))

    def unfolded(y: Value) -> Value:
        y = y.reshape(*leading, *y.shape[1:])
        return _with_axis(builder, y, 1, min(axis, y.ndim - 1)) if axis > 1 else y

    return jax.tree.map(unfolded, outputs)


def _with_axis(builder: Builder, x: Value, source: int, destination: int) -> Value:
    y = shaping.moved_axis(builder, x, source, destination)
    return dataclasses.replace(y, is_codes=x.is_codes)


def _is_rowwise(layer: Layer, rank: int) -> bool:
    """Whether it treats all axes but the last alike, so that time can stay where it is."""
    if type(layer) is nn.TimeDistributed:
        return layer.axis < rank - 1 and _is_rowwise(layer.layer, rank - 1)
    return type(layer.layer if type(layer) is nn.Quantized else layer) in _ON_LAST_AXIS


def _on_integers(builder: Builder, step: Step, *inputs: Value) -> Value:
    layer, state = step.layer, step.state
    grids = {name: Grid.of(layer.dtype, state[name]) for name in layer._tensors(len(inputs))}
    standardizes = type(layer.layer) is nn.Standardize
    if standardizes and not (layer.takes_codes and inputs[0].is_codes):
        inputs = (lowered(builder, step._replace(layer=layer.layer), *inputs),)
    codes = [_on_grid(builder, layer, *pair) for pair in zip(inputs, grids.values(), strict=False)]
    y = codes[0]
    if "result" in grids and not standardizes:
        y = _operated(builder, step._replace(result=grids["result"]), codes)
    if "activated" in grids:
        y = _activated(builder, y, layer._unfused, grids["activated"])
    return dataclasses.replace(y, is_codes=layer.gives_codes)


def _on_grid(builder: Builder, layer: nn.Quantized, x: Value, grid: Grid) -> Value:
    if x.grid == grid and (layer.takes_codes or not x.is_codes):
        return x
    if not builder.target.runs("quantize", grid.dtype):
        raise NnjaxError(
            f"{builder.target} cannot turn floats into {grid.dtype} codes. Quantise the model for "
            'this target, to a type that it has; or, at the input, use io="integer".'
        )
    return builder.each("QUANTIZE", values_of(builder, x), grid)


def _operated(builder: Builder, step: Step, codes: Sequence[Value]) -> Value:
    layer, params, state, result = step
    core = layer.layer if layer._unfused == "none" else layer.layer._without_activation()[0]
    weight, bias = layer._integer_weights(params, state)
    fused, quants = getattr(core, "activation", None) or "none", [_quant(x.grid) for x in codes]
    operands = Operands((), quants, _quant(result), builder.target, fused, weight, bias)
    compute = layer._form(len(codes)).compute
    _check(builder, lambda t, *x: compute(core, operands._replace(codes=x, target=t)), *codes)
    if weight is not None:
        products.require_no_overflow(weight, bias, codes[0].grid, result)
    own = Step(core, {"weight": weight, "bias": bias}, {}, result)
    return _LOWERINGS[type(core)](builder, own, *codes)


def _activated(builder: Builder, x: Value, name: str, grid: Grid) -> Value:
    if builder.target.shares_quant(name, x.dtype) and x.grid != grid:
        # Such a relu6 cannot change the grid, so a relu does that first.
        x = _activated(builder, x, "relu", grid)
    quants = _quant(x.grid), _quant(grid)
    _check(builder, lambda target, codes: activate(codes, name, *quants, target), x)
    return elementwise.activated(builder, x, name, grid)


def _check(builder: Builder, compute: Callable[..., Any], *codes: Value) -> None:
    """The model's own operator refuses the types and scales that a target cannot take."""
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in codes]
    for target in builder.targets:
        jax.eval_shape(functools.partial(compute, target), *inputs)


def _quant(grid: Any) -> Quant:
    return grid.scale, grid.zero_point
