"""Convolutions, pools and padding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.flax.converter.moves import only_source, permuted, require_within_example
from nnjax.interop.flax.converter.steps import Step
from nnjax.interop.flax.converter.terms import Term, is_made_by
from nnjax.ops.convolution import cropping
from nnjax.ops.windows import PADDINGS, Window, resolve, unpadded


def convolution(term: Term) -> Any:
    x, settings = only_source(term), term.settings
    (batch, channel, *space), (filters, inputs, *cells), result = settings["dimension_numbers"]
    require_within_example(settings["batch_group_count"] == 1)
    order, groups = (batch, *space, channel), settings["feature_group_count"]
    kernel = np.asarray(term.operands[1]).transpose(*cells, inputs, filters)
    padding, spacing = np.array(settings["padding"]), tuple(settings["lhs_dilation"])
    window = unpadded(kernel.shape[:-2], settings["window_strides"], settings["rhs_dilation"])
    if max(spacing) > 1:
        if groups > 1 or max(window.stride) > 1:
            raise NnjaxError("a transposed convolution has no groups, and one stride")
        step = _transposed(permuted(x, order), kernel, window._replace(stride=spacing), padding)
    else:
        if is_made_by(x, "pad") and (edges := _zero_edges(x, order)) is not None:
            x, padding = x.operands[0], padding + edges
        shape = [x.shape[axis] for axis in order]
        step = _sliding(permuted(x, order), shape, kernel, _padded(window, padding), groups)
    return permuted(step, np.argsort([result[0], *result[2:], result[1]]).tolist())


def max_pool(term: Term) -> Step:
    return _pool(nn.MaxPool, term)


def min_pool(term: Term) -> Step:
    pool = _pool(nn.MaxPool, term)
    pool.inputs = [Step(nn.Activation("negative"), pool.inputs)]
    return Step(nn.Activation("negative"), [pool])


def average_pool(sums: Term, divisor: np.ndarray) -> Step | None:
    """None unless each sum is divided by the number of its cells that are not padding."""
    window, counts = _pool_window(sums), []
    axes = zip(sums.operands[0].shape[1:-1], sums.shape[1:-1], *window, strict=True)
    for length, positions, size, stride, _, (before, _) in axes:
        starts = np.arange(positions) * stride - before
        counts.append(np.minimum(starts + size, length) - np.maximum(starts, 0))
    cells = functools.reduce(np.multiply.outer, counts)[..., None]
    return _pool(nn.AveragePool, sums) if (divisor == cells).all() else None


def window_sum(term: Term) -> Step:
    return _sums(term.operands[0], _pool_window(term))


def pad(term: Term) -> Step:
    edges = _zero_edges(term, range(term.ndim))
    if edges is None:
        raise NnjaxError("only zeros can be added, between the batch axis and the last")
    return _sums(term.operands[0], _padded(unpadded((1,) * len(edges)), edges))


def _sums(x: Term, window: Window) -> Step:
    ones = np.ones((*window.size, 1, x.shape[-1]), np.float32)
    return _sliding(x, x.shape, ones, window, groups=x.shape[-1])


def _sliding(x: Any, shape: Sequence[int], kernel: np.ndarray, window: Window, groups: int) -> Step:
    settings = _settings(window, functools.partial(resolve, shape, *window[:3]))
    layer: nn.Layer
    if groups == shape[-1] > 1:
        layer = nn.DepthwiseConv(multiplier=kernel.shape[-1] // groups, **settings)
    else:
        layer = nn.Conv(kernel.shape[-1], groups=groups, **settings)
    return Step(layer, [x], {"weight": kernel})


def _transposed(x: Any, kernel: np.ndarray, window: Window, padding: np.ndarray) -> Step:
    """JAX pads the spaced-out input and slides over it. nnjax adds kernels up and cuts the ends."""
    cuts, dilation = np.array(window.spans)[:, None] - 1 - padding, np.c_[list(window.dilation)]
    # An output that reaches beyond the kernels takes cells of zeros in them.
    extra = np.maximum(-(cuts // dilation), 0)
    kernel = np.pad(np.flip(kernel, tuple(range(len(cuts)))), [*extra, (0, 0), (0, 0)])
    window = _padded(window._replace(size=kernel.shape[:-2]), cuts + extra * dilation)
    layer = nn.ConvTranspose(
        kernel.shape[-1], **_settings(window, functools.partial(cropping, window))
    )
    return Step(layer, [x], {"weight": kernel})


def _pool(kind: Callable[..., nn.Layer], term: Term) -> Step:
    (x,), window = term.operands, _pool_window(term)
    padding = _named_padding(window, functools.partial(resolve, x.shape, *window[:3]))
    return Step(kind(window.size, stride=window.stride, padding=padding), [x])


def _pool_window(term: Term) -> Window:
    size, stride, padding = (
        term.settings[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    if term.ndim < 3 or any((size[i], stride[i], *padding[i]) != (1, 1, 0, 0) for i in (0, -1)):
        raise NnjaxError("a window may only span the axes between the batch and the last")
    if max(*term.settings["base_dilation"], *term.settings["window_dilation"]) > 1:
        raise NnjaxError("a pool has no dilation")
    return _padded(unpadded(size[1:-1], stride[1:-1]), padding[1:-1])


def _zero_edges(padded: Term, order: Sequence[int]) -> np.ndarray | None:
    """How many cells a `pad` adds at the ends of each spatial axis, if that is all it does."""
    fill, widths = padded.operands[1], np.array(padded.settings["padding_config"])[list(order)]
    is_plain = not (widths[[0, -1]].any() or widths[:, 2].any() or (widths < 0).any())
    return widths[1:-1, :2] if is_plain and not isinstance(fill, Term) and fill == 0 else None


def _padded(window: Window, padding: Any) -> Window:
    return window._replace(padding=tuple((int(before), int(after)) for before, after in padding))


def _settings(window: Window, window_for: Callable[[str], Window]) -> dict[str, Any]:
    return {
        "kernel_size": window.size,
        "stride": window.stride,
        "dilation": window.dilation,
        "padding": _named_padding(window, window_for),
        "use_bias": False,
    }


def _named_padding(window: Window, window_for: Callable[[str], Window]) -> Any:
    """A name where one fits, since that also holds for inputs of other sizes."""
    if not np.any(window.padding):
        return "valid"
    names = (name for name in PADDINGS if name != "valid")
    return next((n for n in names if window_for(n).padding == window.padding), window.padding)
