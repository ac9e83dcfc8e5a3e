"""Sliding windows: their padding, and the pools."""

import dataclasses
from typing import Any

from nnjax import nn
from nnjax.errors import NnjaxError, require_choice
from nnjax.interop.tflite.importer.call import Call, unsupported
from nnjax.interop.tflite.importer.values import AGAIN, Shape, Value
from nnjax.nn.arguments import checked_sizes
from nnjax.ops import windows

# The shapes in a file do not bound a window with `same` padding, so a damaged one could be vast.
_MOST_PADDING = 256


def pad(call: Call) -> Value:
    """The convolution that follows does the padding."""
    x = call.value()
    call.require_same_grid(x)
    amounts = call.integers(1, "padding", 2 * len(x.shape))
    if min(amounts, default=0) < 0:
        raise NnjaxError(f"its padding is {amounts}. {AGAIN}")
    padding = tuple(zip(amounts[::2], amounts[1::2], strict=True))
    return dataclasses.replace(x, padding=padding) if any(amounts) else x


def pool(kind: type[nn.MaxPool | nn.AveragePool], call: Call) -> Value:
    x = require_image(call.value())
    call.require_same_grid(x)
    size = call.options["filter_height"], call.options["filter_width"]
    y = call.network.add(kind(size, **sliding(call, x, size)), [x], result=x.grid)
    if call.activation == "none":
        return y
    return call.network.add(nn.Activation(call.activation), [y], result=x.grid)


def require_image(x: Value) -> Value:
    if len(x.shape) != 4:
        raise NnjaxError(f"its input has shape {list(x.shape)}, and not four axes. {AGAIN}")
    return x


def sliding(call: Call, x: Value, size: Shape) -> dict[str, Any]:
    """A layer's stride and padding, with that of a PAD before it."""
    options, kind = call.options, call.options["padding"]
    require_choice("padding", kind, ["same", "valid"])
    stride = checked_sizes("stride", (options["stride_h"], options["stride_w"]))
    dilation = options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)
    size, dilation = checked_sizes("size", size), checked_sizes("dilation", dilation)
    own = windows.resolve(x.padded_shape, size, stride, dilation, kind).padding
    if any(max(pair) > max(n, _MOST_PADDING) for pair, n in zip(own, x.shape[1:3], strict=True)):
        raise NnjaxError(f"its window is far larger than its input, {list(x.shape)}. {AGAIN}")
    if not x.padding:
        return {"stride": stride, "padding": kind}
    if any(x.padding[0] + x.padding[3]):
        raise unsupported("a PAD of the batch or the channels", "Pad only height and width.")
    pairs = zip(own, x.padding[1:3], strict=True)
    return {"stride": stride, "padding": tuple((a + c, b + d) for (a, b), (c, d) in pairs)}
