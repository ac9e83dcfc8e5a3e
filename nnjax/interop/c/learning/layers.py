"""The table of the layers that a board can train, or pass gradients through."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.backend import Lowerings, View
from nnjax.graph.ir import FlatGraph, Op
from nnjax.interop.c.learning import elementwise, windows
from nnjax.interop.c.learning.elementwise import Thresholds, times, zero_padding
from nnjax.interop.c.learning.tape import Factor, Product, Tape, positions
from nnjax.nn.layer import Layer
from nnjax.nn.layers.arguments import normalize_axes
from nnjax.nn.layers.requantize import Requantize
from nnjax.ops.activations import CLAMPS


@dataclasses.dataclass(frozen=True)
class _Variable(Layer):
    """Stands for a `Constant` that trains, which any other back end would store in flash."""


@dataclasses.dataclass(frozen=True)
class _Barrier(Layer):
    """Stands for a `StopGradient`, which any other back end leaves out."""


def prepared(graph: FlatGraph, trained: frozenset[str]) -> FlatGraph:
    """The graph with only layers of the table. Raises if some have no backward pass."""

    def own(op: Op) -> Op:
        if type(op.layer) is nn.Constant and op.weight_name("value") in trained:
            return op.but(layer=_Variable())
        return op.but(layer=_Barrier()) if type(op.layer) is nn.StopGradient else op

    refused = [
        f"{op.name} ({type(op.layer).__name__})"
        for op in map(own, graph)
        if not (type(op.layer) in (*LOWERINGS, nn.Constant) or op.traits.is_identity)
    ]
    if refused:
        raise NnjaxError(
            "these layers train, or come after one that does, but have no backward pass in C:\n  "
            + "\n  ".join(refused)
            + "\nLet only the layers after them learn."
        )
    return dataclasses.replace(graph, ops={op.path: own(op) for op in graph})


def _activated(lowering: Callable[..., View]) -> Callable[..., View]:
    def lower(tape: Tape, op: Op, *inputs: View) -> View:
        name, mask = getattr(op.layer, "activation", None) or "none", op.output_mask
        return elementwise.activate(tape, lowering(tape, op, *inputs), name, mask and mask.real)

    return lower


def _add(tape: Tape, op: Op, *inputs: View) -> View:
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    signs = (1.0, -1.0) if type(op.layer) is nn.Subtract else itertools.repeat(1.0)
    return tape.sum(shape, *map(Product, inputs, signs))


def _multiply(tape: Tape, op: Op, *inputs: View) -> View:
    return functools.reduce(functools.partial(times, tape), inputs)


def _prelu(tape: Tape, op: Op, x: View, slope: View | None = None) -> View:
    layer: Any = op.layer
    slope = slope or (tape.weight(op, "slope") if layer.trainable else tape.embed(layer.slope))
    above = elementwise.clamp(tape, x, CLAMPS["relu"])
    below = tape.sum(x.shape, Product(x), Product(above, -1.0))
    return tape.sum(x.shape, Product(above), Product(below, slope))


def _standardize(tape: Tape, op: Op, x: View) -> View:
    mean, scale = (np.asarray(op.state[name]) for name in ("mean", "scale"))
    if type(op.layer) is nn.Destandardize:
        return tape.sum(x.shape, Product(x, tape.embed(scale)), Product(tape.embed(mean)))
    centered = tape.sum(x.shape, Product(x), Product(tape.embed(-mean)))
    return times(tape, centered, tape.embed(1 / scale))


def _batch_norm(tape: Tape, op: Op, x: View) -> View:
    layer: Any = op.layer
    axes = normalize_axes(x, layer.axis)
    mean, variance = (np.asarray(op.state[name], np.float32) for name in ("mean", "variance"))
    shift, factor = (
        _spanning(tape.embed(own), x, axes) for own in (-mean, (variance + layer.epsilon) ** -0.5)
    )
    centered = tape.sum(x.shape, Product(x), Product(shift))
    return _scaled_and_shifted(tape, op, times(tape, centered, factor), axes)


def _layer_norm(tape: Tape, op: Op, x: View) -> View:
    layer: Any = op.layer
    axes, thresholds = normalize_axes(x, layer.axes), _leading(op)
    mean = elementwise.mean(tape, x, axes, thresholds)
    x = tape.sum(x.shape, Product(x), Product(mean, -1.0))
    variance = elementwise.mean(tape, times(tape, x, x), axes, thresholds)
    variance = tape.sum(variance.shape, Product(variance), Product(tape.embed(layer.epsilon)))
    x = times(tape, x, elementwise.apply(tape, variance, "rsqrt"))
    return _scaled_and_shifted(tape, op, x, axes)


def _scaled_and_shifted(tape: Tape, op: Op, x: View, axes: tuple[int, ...]) -> View:
    scale, bias = (_spanning(tape.weight(op, name), x, axes) for name in ("scale", "bias"))
    return tape.sum(x.shape, Product(x, scale), Product(bias))


def _spanning(values: View, x: View, axes: tuple[int, ...]) -> View:
    return values.reshape(*(n if axis in axes else 1 for axis, n in enumerate(x.shape)))


def _reduce(tape: Tape, op: Op, x: View) -> View:
    layer = op.layer if isinstance(op.layer, nn.Reduce) else nn.Reduce("mean", axes=1)
    axes, thresholds = layer.reduced_axes(x), op.masks[0] and op.masks[0].real
    match layer.operation:
        case "mean":
            y = elementwise.mean(tape, x, axes, thresholds)
        case "sum":
            y = elementwise.total(
                tape, x, axes, 1.0 if thresholds is None else tape.real(thresholds)
            )
        case "max":
            y = elementwise.maximum(tape, x, axes, thresholds)
        case _:
            y = times(tape, elementwise.maximum(tape, times(tape, x, -1.0), axes, thresholds), -1.0)
    return y.reshape(*op.outputs[0].shape)


def _rearrange(tape: Tape, op: Op, x: View) -> View:
    """A `Reshape`, `Flatten` or `Permute`, which zero the padding that others would read."""
    if not (op.output_mask and op.output_mask.is_leading):
        x = zero_padding(tape, x, _leading(op))
    if isinstance(op.layer, nn.Permute):
        return _gather(tape, x, positions(x.shape).transpose(0, *op.layer.order))
    if isinstance(op.layer, nn.Flatten) and op.layer.order == "chw":
        x = _gather(tape, x, np.moveaxis(positions(x.shape), -1, 1))
    return x.reshape(*op.outputs[0].shape)


def _slice(tape: Tape, op: Op, x: View) -> View:
    layer: Any = op.layer
    (axis,) = normalize_axes(x, layer.axis)
    return _gather(tape, x, positions(x.shape)[(slice(None),) * axis + (layer.part,)])


def _split(tape: Tape, op: Op, x: View) -> list[View]:
    return [_gather(tape, x, part) for part in _parts(op, x, op.outputs)]


def _concatenate(tape: Tape, op: Op, *inputs: View) -> View:
    (y,) = op.outputs
    terms = (Product(x, at=at) for x, at in zip(inputs, _parts(op, y, inputs), strict=True))
    return tape.sum(y.shape, *terms)


def _pad(tape: Tape, op: Op, x: View) -> View:
    layer: Any = op.layer
    shape, widths = op.outputs[0].shape, layer.widths(x)
    inner = (slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True))
    x = zero_padding(tape, x, _leading(op))
    return tape.sum(shape, Product(x, at=positions(shape)[*inner]))


def _variable(tape: Tape, op: Op) -> View:
    return tape.sum(op.outputs[0].shape, Product(tape.weight(op, "value")))


def _gather(tape: Tape, x: View, at: np.ndarray) -> View:
    return tape.sum(at.shape, Product(Factor(x, at)))


def _parts(op: Op, whole: Any, parts: Any) -> list[np.ndarray]:
    """The positions of each part within a tensor, along the layer's axis."""
    layer: Any = op.layer
    (axis,) = normalize_axes(whole, layer.axis)
    return np.split(
        positions(whole.shape), np.cumsum([x.shape[axis] for x in parts[:-1]], dtype=int), axis
    )


def _leading(op: Op) -> Thresholds:
    return op.masks[0].leading if op.masks and op.masks[0] else None


LOWERINGS: Lowerings = {
    **dict.fromkeys([nn.FullyConnected, nn.Conv, nn.DepthwiseConv], _activated(windows.linear)),
    nn.MaxPool: windows.max_pool,
    nn.AveragePool: windows.average_pool,
    **dict.fromkeys([nn.Reduce, nn.MeanOverTime], _reduce),
    nn.Activation: _activated(lambda tape, op, x: x),
    nn.PReLU: _prelu,
    **dict.fromkeys([nn.Add, nn.Subtract], _activated(_add)),
    nn.Multiply: _activated(_multiply),
    nn.BatchNorm: _activated(_batch_norm),
    nn.LayerNorm: _activated(_layer_norm),
    **dict.fromkeys([nn.Standardize, nn.Destandardize], _standardize),
    **dict.fromkeys([nn.Reshape, nn.Flatten, nn.Permute], _rearrange),
    nn.Slice: _slice,
    nn.Split: _split,
    nn.Concatenate: _concatenate,
    nn.Pad: _pad,
    Requantize: lambda tape, op, x: x,
    _Variable: _variable,
    _Barrier: lambda tape, op, x: tape.stop_gradient(x),
}
