"""Operators that move values without changing one."""

import dataclasses
import math

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.tflite.importer import recurrent
from nnjax.interop.tflite.importer.call import Call, axis_within, unsupported
from nnjax.interop.tflite.importer.values import AGAIN, Shape, Value

Index = list[int | slice]


def reshape(call: Call) -> Value:
    is_listed = call.has(1) and len(call.constant(1, "shape").tensor.shape) == 1
    sizes = call.integers(1, "shape") if is_listed else call.options["new_shape"]
    size, known = math.prod(call.shape), abs(math.prod(sizes)) or 1
    return _reshaped(call, tuple(size // known if n == -1 else n for n in sizes))


def squeeze(call: Call) -> Value:
    shape = call.shape
    listed = {axis_within(axis, len(shape)) for axis in call.options["squeeze_dims"]}
    dropped = listed or {axis for axis, n in enumerate(shape) if n == 1}
    return _reshaped(call, tuple(n for axis, n in enumerate(shape) if axis not in dropped))


def expand_dims(call: Call) -> Value:
    shape = call.shape
    axis = axis_within(call.integers(1, "axis", 1)[0], len(shape) + 1)
    return _reshaped(call, (*shape[:axis], 1, *shape[axis:]))


def transpose(call: Call) -> Value:
    x = call.value()
    call.require_same_grid(x)
    order = [axis_within(axis, len(x.shape)) for axis in call.integers(1, "order", len(x.shape))]
    if order == list(range(len(order))):
        return x
    whole = order[0] != 0
    layer = nn.Permute(tuple(axis + 1 for axis in order) if whole else tuple(order[1:]))
    return call.network.add(layer, [x], whole=whole)


def concatenate(call: Call) -> Value:
    parts = [call.value(place) for place in range(max(len(call.operands), 1))]
    if call.activation != "none":
        raise unsupported("a fused activation here", "Make it an operator of its own.")
    if call.output.type != "uint8":  # the only type that runtimes rescale
        for x in parts:
            call.require_same_grid(x)
    axis = axis_within(call.options["axis"], len(parts[0].shape))
    if len({(len(x.shape), x.shape[: min(axis, 1)]) for x in parts}) > 1:
        raise NnjaxError(f"its inputs differ in shape. {AGAIN}")
    if both := recurrent.paired(call.network, parts, axis):
        return both
    layer = nn.Concatenate(axis=max(axis, 1))
    return call.network.add(layer, parts, result=call.result, whole=axis == 0)


def slice_by_size(call: Call) -> Value:
    shape = call.shape
    begins, sizes = (call.integers(i, role, len(shape)) for i, role in [(1, "start"), (2, "size")])
    ends = [
        n if size == -1 else at + size for at, size, n in zip(begins, sizes, shape, strict=True)
    ]
    if not all(0 <= at < end <= n for at, end, n in zip(begins, ends, shape, strict=True)):
        raise NnjaxError(f"it cuts from {begins} to {ends} out of {list(shape)}. {AGAIN}")
    return _sliced(call, list(map(slice, begins, ends)))


def strided_slice(call: Call) -> Value:
    return _sliced(call, strided_index(call, call.shape))


def strided_index(call: Call, shape: Shape) -> Index:
    """What NumPy would index with."""
    options, begins = call.options, call.integers(1, "start")
    ends, strides = (call.integers(i, role, len(begins)) for i, role in [(2, "end"), (3, "step")])
    if options["ellipsis_mask"] or options["new_axis_mask"] or options["offset"]:
        raise unsupported("a slice with an ellipsis, new axes or offsets", "Name every axis.")
    if len(begins) > len(shape) or set(strides) - {1}:
        raise unsupported(f"a slice with the steps {strides}", "Take every entry of each range.")

    def entry(axis: int) -> int | slice:
        begin = 0 if options["begin_mask"] >> axis & 1 else begins[axis]
        if options["shrink_axis_mask"] >> axis & 1:
            return axis_within(begin, shape[axis])
        return slice(begin, None if options["end_mask"] >> axis & 1 else ends[axis])

    return [entry(axis) for axis in range(len(begins))]


def _sliced(call: Call, index: Index) -> Value:
    x = call.value(backwards=True)
    call.require_same_grid(x)
    entries = zip(x.shape, index + [slice(None)] * (len(x.shape) - len(index)), strict=True)
    kept = [range(n)[at] if isinstance(at, slice) else range(at, at + 1) for n, at in entries]
    if last := recurrent.last_step(call.network, x, kept):
        x = last
    else:
        x = dataclasses.replace(call, operands=[x]).value()
        for axis, part in enumerate(kept):
            if len(part) != x.shape[axis]:
                layer = nn.Slice(part.start, part.stop, axis=max(axis, 1))
                x = call.network.add(layer, [x], whole=axis == 0)
    dropped = {axis for axis, entry in enumerate(index) if isinstance(entry, int)}
    return x.reshaped(tuple(n for axis, n in enumerate(x.shape) if axis not in dropped))


def _reshaped(call: Call, shape: Shape) -> Value:
    x = call.value(padded=True)
    call.require_same_grid(x)
    if math.prod(shape) != math.prod(x.padded_shape) or min(shape, default=1) < 1:
        raise NnjaxError(f"it takes shape {list(x.padded_shape)} to {list(shape)}. {AGAIN}")
    if not x.padding:
        return x.reshaped(shape)
    # A convolution over one axis gains its second only after PAD.
    axes = [(n, pad) for n, pad in zip(x.shape, x.padding, strict=True) if n + sum(pad) > 1]
    if [n + sum(pad) for n, pad in axes] != [n for n in shape if n > 1]:
        return call.value().reshaped(shape)
    kept = iter(axes)
    sizes, padding = zip(*(next(kept) if n > 1 else (1, (0, 0)) for n in shape), strict=True)
    return dataclasses.replace(x, shape=sizes, padding=padding)
