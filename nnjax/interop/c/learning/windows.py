"""Dense layers, convolutions and pools on a `Tape`."""

import math
from typing import Any, NamedTuple

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.backend import Shape, View
from nnjax.graph.ir import Op
from nnjax.interop.c.ir import Array, Buffer, ConstantArray, Struct
from nnjax.interop.c.learning.frozen import frozen_units
from nnjax.interop.c.learning.tape import Product, Tape, as_integers
from nnjax.interop.tflite.exporter.lengths import without_repeats
from nnjax.ops.windows import Window, unpadded


class _Bank(NamedTuple):
    """Consecutive units of a layer, whose weights are all in flash or all in RAM."""

    params: Struct
    weights: Array
    format: str
    multiply_adds: int


def linear(tape: Tape, op: Op, x: View) -> View:
    """A dense layer or a convolution with its bias, but without its activation.

    Frozen integer weights are multiplied as they are, and their scales applied to the sums.
    """
    name, shape = op.weight_name(), op.outputs[0].shape
    kernel, units = op.params["weight"].shape, shape[-1]
    if type(op.layer) is nn.FullyConnected:
        shape, x = (*x.shape[:-1], units), x.reshape(-1, 1, x.shape[-1])
        window = _sliding_window(x.shape, unpadded(1))
    else:
        window = _window_of(op, x)
    values, scales = as_integers(tape.originals[name])
    learnt, stored = tape.learnt.get(name), tape.stored(x)
    trained = (learnt.units or range(units)) if learnt else range(0)
    scales[trained] = 1

    group_units = units * kernel[-2] // x.shape[-1]

    def bank(own: range, weights: Array, format: str, **sparse: np.ndarray | None) -> _Bank:
        fields = {
            "window": window,
            "row_starts": None,
            "indices": None,
            **{key: ConstantArray(key, at) for key, at in sparse.items() if at is not None},
            "units": units,
            "first": own.start,
            "count": len(own),
            "group_inputs": kernel[-2],
            "group_units": group_units,
            "zero_point": stored.zero_point,
            "scale": stored.scale,
        }
        indices = sparse.get("indices")
        products = math.prod(shape[:-1]) * (
            len(values) * len(own) if indices is None else len(indices)
        )
        return _Bank(Struct("filter_bank", fields), weights, format, products)

    def run(kernel: str, own: _Bank, a: Array, b: Array, result: View) -> None:
        arguments = own.params, tape.length_array, a, b, tape.buffer(result)
        tape.call(kernel, *arguments, multiply_adds=own.multiply_adds)

    def input_gradient(dy: View) -> View:
        dx = tape.zeros(x.shape)
        for own in banks:
            run(f"filter_input_gradient_{own.format}", own, tape.floats(dy), own.weights, dx)
        return dx

    def weight_gradient(dy: View) -> View:
        dw, own = tape.zeros(tape.weights[name].shape), banks[0]
        run(f"filter_weight_gradient_{stored.array.dtype}", own, tape.floats(dy), stored.array, dw)
        return dw

    banks = [bank(trained, learnt.buffer, "float32")] if learnt else []
    for others in filter(None, [range(trained.start), range(trained.stop, units)]):
        for part in frozen_units(values, others, is_grouped=group_units < units):
            weights = ConstantArray("weight", part.values)
            sparse = {"row_starts": part.row_starts, "indices": part.indices}
            banks.append(bank(part.units, weights, part.format, **sparse))
    y = tape.zeros(shape)
    for own in banks:
        run(f"filter_{stored.array.dtype}_with_{own.format}", own, stored.array, own.weights, y)
    tape.record(y, x, input_gradient)
    if learnt:
        tape.record(y, tape.weights[name], weight_gradient)
    scale = scales[0] if (scales == scales[0]).all() else scales
    bias = [Product(tape.weight(op, "bias"))] if "bias" in op.params else []
    return tape.sum(shape, Product(y, tape.embed(scale, role="scale")), *bias)


def max_pool(tape: Tape, op: Op, x: View) -> View:
    layer: Any = op.layer
    window, values, y = _window_of(op, x), tape.floats(x), tape.new_tensor(op.outputs[0].shape)
    dtype = np.min_scalar_type(math.prod(layer.window_for(x.shape).size) - 1).name
    winners = Buffer.new(tape.layer, dtype, y.size) if tape.learns(x) else None
    placing = window, tape.length_array
    tape.call(f"max_pool_with_winners_{dtype}", *placing, values, tape.buffer(y), winners)

    def pullback(dy: View) -> View:
        dx = tape.zeros(x.shape)
        tape.call(f"max_pool_gradient_{dtype}", *placing, tape.floats(dy), winners, tape.buffer(dx))
        return dx

    tape.record(y, x, pullback)
    return y


def average_pool(tape: Tape, op: Op, x: View) -> View:
    placing = _window_of(op, x), tape.length_array

    def means(source: View, shape: Shape, is_transposed: int) -> View:
        values, result = tape.floats(source), tape.zeros(shape)
        tape.call("add_window_means", *placing, values, tape.buffer(result), is_transposed)
        return result

    y = means(x, op.outputs[0].shape, 0)
    tape.record(y, x, lambda dy: means(dy, x.shape, 1))
    return y


def _window_of(op: Op, x: View) -> Struct:
    layer: Any = op.layer
    if x.ndim > 4:
        raise NnjaxError("only windows over one or two axes have a backward pass in C.")
    mask = op.masks[0]
    thresholds = None if mask is None or mask.leading is None else without_repeats(mask.leading)
    return _sliding_window(x.shape, layer.window_for(x.shape), layer.padding, thresholds)


def _sliding_window(
    shape: Shape, window: Window, padding: Any = "valid", thresholds: np.ndarray | None = None
) -> Struct:
    """The struct of a window over one axis or two, of which one may be time."""
    counts = window.positions(shape[1:-1])
    if thresholds is not None and max(thresholds.shape[1:-1]) != thresholds.size:
        raise NnjaxError("its input has padding along several axes. Keep time on one.")

    def axis(i: int) -> Struct:
        own = np.zeros(()) if thresholds is None else thresholds
        is_time = own.size > 1 and own.shape[i + 1] == own.size
        fields = {
            "thresholds": ConstantArray("thresholds", own.ravel()) if is_time else None,
            "size": shape[i + 1],
            "positions": counts[i],
            "cells": window.size[i],
            "stride": window.stride[i],
            "dilation": window.dilation[i],
            "padding": window.padding[i][0],
            "is_centered": int(padding == "same" or (padding == "causal" and i > 0)),
        }
        return Struct("sliding_axis", fields)

    columns = axis(len(counts) - 1)
    one_row = dict.fromkeys(columns.fields, 1) | {"thresholds": None, "padding": 0}
    rows = axis(0) if len(counts) > 1 else Struct("sliding_axis", one_row)
    fields = {"rows": rows, "columns": columns, "images": shape[0], "channels": shape[-1]}
    return Struct("sliding_window", fields, "window")
