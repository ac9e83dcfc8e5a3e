"""Lowering matrix multiplications of two inputs, and attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.lengths import fill_padding
from nnjax.interop.tflite.exporter.operators import (
    InFile,
    InFloats,
    emit_binary,
    emit_matmul,
    emit_own_activation,
    emit_reduction,
)
from nnjax.interop.tflite.exporter.shaping import emit_slice, emit_transpose
from nnjax.nn.layers.attention import in_heads, score_scale, with_defaults
from nnjax.nn.layers.streamed import CachedAttention
from nnjax.ops.integer import attention as formula
from nnjax.ops.integer.tables import Pointwise
from nnjax.targets.quant_params import QuantParams

_POSITIONS, _SIGNS = QuantParams("int16", 1.0, 0), QuantParams("int16", 2.0**-10, 0)
_MAX_POSITION = 2**14 - 1  # twice that must fit int16
_MAX_STORED = 32
_HIGHEST_SCORE = 1e30


def matmul(builder: ProgramBuilder, op: Op, a: View, b: View) -> View:
    a, b = (
        fill_padding(builder, x, mask and mask.real)
        for x, mask in zip((a, b), op.masks, strict=True)
    )
    return emit_matmul(builder, a, b, op.quant)


def attention(builder: ProgramBuilder, op: Op, *inputs: View) -> View:
    layer = op.layer
    assert isinstance(layer, nn.Attention)
    operands, masks = with_defaults(inputs), with_defaults(op.masks)
    thresholds = [mask and mask.leading for mask in masks]
    if op.quant is None:  # a weight of zero would not hide a NaN
        operands = list(map(functools.partial(fill_padding, builder), operands, thresholds))
    q, k, v = (emit_transpose(builder, x, (0, 2, 1, 3)) for x in in_heads(layer, operands))
    bias = inputs[3] if len(inputs) > 3 else None
    flags, bias = (bias, None) if isinstance(layer, CachedAttention) else (None, bias)
    keys = _VisibleKeys(builder, op, q.shape[2], k.shape[2], thresholds, flags)
    if op.quant:
        ops = InFile(builder)
        weights = formula.attention_weights(
            ops,
            q,
            k,
            scale=score_scale(layer, k),
            bias=bias,
            hide=keys.hide if keys.are_some_hidden else None,
            most_keys=layer.window or k.shape[2],
        )
        if layer.output != "values":
            return formula.as_output(ops, weights, op.quant, layer.output == "mean_weights")
        y = formula.attend(ops, weights, v, op.quant)
    else:
        weights = _float_weights(builder, layer, q, k, bias, keys)
        if layer.output == "mean_weights":
            return emit_reduction(builder, "mean", weights, [1]).reshape(*op.outputs[0].shape)
        if layer.output == "weights":
            return weights
        y = emit_matmul(builder, weights, v)
    return emit_transpose(builder, y, (0, 2, 1, 3)).reshape(*op.outputs[0].shape)


class _VisibleKeys:
    """Which keys each query sees. The file computes that from positions, and stores no mask.

    With the `flags` of a `CachedAttention`, the queries are those of the last keys' steps.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        op: Op,
        queries: int,
        keys: int,
        thresholds: Sequence[np.ndarray | None],
        flags: View | None,
    ) -> None:
        assert isinstance(op.layer, nn.Attention)
        self._builder, self._layer, self._queries, self._keys = builder, op.layer, queries, keys
        self._ops: Any = InFile(builder) if op.quant else InFloats(builder)
        self._flags, self._first_query = flags, keys - queries if flags else 0
        of_queries, of_keys, of_values = thresholds
        of_keys = of_values if of_keys is None else of_keys
        # The thresholds of the scores that padding hides.
        self._padding = [] if of_keys is None else [of_keys.swapaxes(1, 2)[:, None]]
        if of_queries is not None and op.layer.output != "values":
            self._padding.append(of_queries[:, None])
        self.are_some_hidden = op.layer.causal or bool(self._padding)
        is_beyond_window = queries >= keys + (op.layer.window or math.inf)
        self.may_all_be_hidden = bool(flags or self._padding) or is_beyond_window

    def hide(self, scores: View) -> View:
        """Lower the scores of hidden keys as far as they go."""
        if self._layer.causal:
            # The product saturates at either end of the scores' range.
            quant = scores.quant and QuantParams("int16", 64 * scores.quant.scale, 0)
            reach = np.full((1, 1, 1, 1), 2**15 - 1 if quant else _HIGHEST_SCORE)
            reach = self._ops.constant(reach, quant)
            limits = self._ops.binary("multiply", self._signs, reach, scores.quant)
            scores = self._ops.binary("minimum", scores, limits, scores.quant)
        for thresholds in self._padding:
            scores = fill_padding(self._builder, scores, thresholds, -math.inf)
        return scores

    def clear(self, weights: View) -> View:
        """Zero the float weights of hidden keys, which a query that sees none would spread over."""
        if self._layer.causal:
            weights = emit_binary(self._builder, "MUL", weights, self._signs, "relu")
        return functools.reduce(
            functools.partial(fill_padding, self._builder), self._padding, weights
        )

    @functools.cached_property
    def _signs(self) -> View:
        """1 where a key lies in a query's past or present, within its window, and otherwise -1."""
        window, ops = self._layer.window, self._ops
        # Queries stand at odd numbers and keys at even ones, so that no difference is zero.
        keys = self._even_numbers(self._keys).reshape(1, 1, 1, -1)
        queries = self._even_numbers(self._queries).reshape(1, 1, -1, 1)

        def shifted(by: int) -> View:
            offset = self._numbers([[by + 2 * self._first_query]])
            return ops.binary("add", queries, offset, _POSITIONS)

        signs = ops.binary("subtract", shifted(1), keys, _SIGNS, "relu_n1_to_1")
        if window is not None and window < self._first_query + self._queries:
            recent = ops.binary("subtract", keys, shifted(1 - 2 * window), _SIGNS, "relu_n1_to_1")
            signs = ops.binary("minimum", signs, recent, _SIGNS)
        return signs if self._flags is None else ops.binary("minimum", signs, self._real, _SIGNS)

    @property
    def _real(self) -> View:
        """1 for the cached keys that belong to the sequence, and -1 for the others."""
        assert self._flags is not None
        ops, flags = self._ops, self._flags.reshape(self._flags.shape[0], 1, 1, -1)
        if flags.quant:
            flags = formula.widen(ops, flags)
            return ops.binary("subtract", flags, self._numbers([[1]]), _SIGNS, "relu_n1_to_1")
        above = ops.binary("subtract", flags, self._numbers([[1]]), None)
        return ops.binary(
            "multiply", above, self._numbers([[_HIGHEST_SCORE]]), None, "relu_n1_to_1"
        )

    def _even_numbers(self, count: int) -> View:
        """0, 2, 4 and so on. Many of them are the sums of two short lists."""
        if count <= _MAX_STORED:
            return self._numbers([2 * np.arange(count)])
        width = max(_MAX_STORED, math.isqrt(count))
        if isinstance(self._ops, InFile) and count + width > _MAX_POSITION:
            raise NnjaxError(
                f"causal attention on integers takes up to {_MAX_POSITION - width} steps, and it "
                f"has {count}. Give it a window, and stream it."
            )
        coarse, fine = np.arange(0, count, width)[:, None], np.arange(width)[None]
        sums = self._ops.binary("add", *map(self._numbers, (2 * coarse, 2 * fine)), _POSITIONS)
        return emit_slice(self._builder, sums.reshape(1, -1), 1, 0, count)

    def _numbers(self, matrix: Any) -> View:
        return self._ops.constant(np.asarray(matrix)[None, None], _POSITIONS)


def _float_weights(
    builder: ProgramBuilder,
    layer: nn.Attention,
    query: View,
    key: View,
    bias: View | None,
    keys: _VisibleKeys,
) -> View:
    if (scale := score_scale(layer, key)) != 1:
        query = emit_binary(builder, "MUL", query, builder.constant("factor", scale))
    scores = emit_matmul(builder, query, key, transposes=True)
    scores = scores if bias is None else emit_binary(builder, "ADD", scores, bias)
    weights = emit_own_activation(builder, Pointwise("softmax"), keys.hide(scores))
    return keys.clear(weights) if keys.may_all_be_hidden else weights
