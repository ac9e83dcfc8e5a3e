"""The integer operators of `MatMul`, the attention layers and the embeddings."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.encoded import Weight, as_float32, is_encoded
from nnjax.nn.layer import real_values_in
from nnjax.nn.layers.arithmetic import MatMul
from nnjax.nn.layers.attention import Attention, in_heads, score_scale, step_masks, with_defaults
from nnjax.nn.layers.elementwise import Dropout
from nnjax.nn.layers.embedding import Embedding, PositionalEncoding, at_real_steps
from nnjax.nn.layers.streamed import CachedAttention, Sinusoids
from nnjax.nn.quantized.operands import Operands
from nnjax.ops import integer
from nnjax.ops.attention import embed
from nnjax.ops.integer import attention as formula
from nnjax.ops.integer import positions
from nnjax.ops.integer.formulas import InJax, QuantizedArray, require_available
from nnjax.ops.masks import zero_padding
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target, find_target


def matmul(_: MatMul, o: Operands) -> jax.Array:
    a, b = (
        x if real is None else jnp.where(real, x, jnp.asarray(quant.zero_point, x.dtype))
        for x, quant, real in zip(o.inputs, o.quants, real_values_in(o.inputs, o.ctx), strict=True)
    )
    return integer.batch_matmul(a, b, o.quants[0], o.quants[1], o.result, o.target)


def attention(layer: Attention, o: Operands) -> jax.Array:
    require_available("attention", o.result.dtype, o.target)
    ops, masks = InJax(o.target), step_masks(o.inputs, o.ctx)
    q, k, v = in_heads(layer, with_defaults(o.arrays))
    bias = o.arrays[3] if len(o.inputs) > 3 else None
    if isinstance(layer, CachedAttention):
        visible, bias = layer.visible_in_cache(q, o.inputs[3] > 0), None
    else:
        visible = layer._visible(q.values, k.values, **masks)
    q, k, v = (x._replace(values=x.values.swapaxes(1, 2)) for x in (q, k, v))

    def hide(scores: QuantizedArray) -> QuantizedArray:
        return scores._replace(values=jnp.where(visible, scores.values, jnp.int16(-(2**15))))

    weights = formula.attention_weights(
        ops,
        q,
        k,
        scale=score_scale(layer, k),
        bias=bias,
        hide=hide,
        most_keys=layer.window or k.shape[2],
    )
    if layer.output != "values":
        return formula.as_output(ops, weights, o.result, layer.output == "mean_weights").values
    if layer._drops(o.ctx):  # the same weights as in the float layer, which gives the gradients
        kept, _ = Dropout(layer.dropout).apply({}, {}, jnp.ones(weights.shape), ctx=o.ctx)
        quant = dataclasses.replace(weights.quant, scale=weights.quant.scale / (1 - layer.dropout))
        weights = QuantizedArray(jnp.where(kept > 0, weights.values, jnp.int16(0)), quant)
    y = formula.attend(ops, weights, v, o.result).values.swapaxes(1, 2)
    return y.reshape(*y.shape[:2], -1)


def embedding(_: Embedding, o: Operands) -> jax.Array:
    quant = stored_rows_quant(o.weight, o.result)
    rows = quantize_rows(embed(zero_padding(o.inputs[0], o.ctx.mask), o.weight), quant)
    return rows if quant.dtype == o.result.dtype else rows.astype(jnp.int16) << jnp.int16(8)


def stored_rows_quant(weight: Weight, result: QuantParams) -> QuantParams:
    """How a file stores an embedding's rows: as its output, but encoded ones in bytes."""
    in_bytes = result.dtype == "int16" and is_encoded(weight)
    return QuantParams("int8", 256 * result.scale, 0) if in_bytes else result


def quantize_rows(rows: Weight, quant: QuantParams) -> jax.Array:
    """No runtime rounds these, so they are the same for all targets."""
    return integer.quantize(as_float32(rows), quant, find_target(None))


def positional_encoding(_: PositionalEncoding, o: Operands) -> jax.Array:
    require_available("positional_encoding", o.result.dtype, o.target)
    (x,) = o.arrays
    table = encodings(None, x.shape[-2], x.shape[-1], x.dtype, o.target)
    added = table._replace(values=at_real_steps(table.values[0], x.values, o.ctx.mask))
    return InJax(o.target).binary("add", x, added, o.result).values


def sinusoids(layer: Sinusoids, o: Operands) -> jax.Array:
    return encodings(o.inputs[0], layer.steps, layer.width, o.result.dtype, o.target).values


def encodings(start: Any, steps: int, width: int, dtype: str, target: Target) -> Any:
    """The quantised encodings of the positions from `start`, (batch, 1), or from zero if None."""
    ops, quant = InJax(target), positions.QUANTS["int16"]
    rows = positions.table_rows(np.zeros((1, 1)) if start is None else start, steps)
    if start is None:
        rows = rows[..., : sum(n > 1 for n in positions.values_of_digits(steps)) or 1]
    tables = jnp.take(positions.digit_tables(width), rows, axis=0)
    digits = [
        [QuantizedArray(part, quant) for part in jnp.unstack(digit, axis=2)]
        for digit in jnp.unstack(tables, axis=2)
    ]
    return positions.narrowed(ops, positions.rotate(ops, digits), dtype)
