"""Attention on quantised values, as a formula. Between its inputs and output it uses int16.

A runtime's integer SOFTMAX cannot leave a key out: even the lowest logit gets some weight, and in
int8 the weights of a long sequence round to zero. So the softmax is built from an exponential and
sums. A hidden key's weight is then exactly zero, and a query's output depends only on the keys that
it sees, whatever their order. That makes padded, whole and streamed sequences agree bit for bit.
"""

from collections.abc import Callable

import numpy as np

from nnjax.formats.exact import divide, multiply
from nnjax.ops.integer import formulas
from nnjax.ops.integer.formulas import Operand, Operators
from nnjax.ops.integer.tables import Pointwise
from nnjax.ops.integer.validation import validate_quant
from nnjax.targets.quant_params import QuantParams

_MOST = 2**15 - 1
# The exponential of anything this far below a row's maximum rounds to zero.
_REACH = 16
_DISTANCES, _FRACTIONS = QuantParams("int16", 2**-11, 0), QuantParams("int16", 2**-15, 0)
_FACTORS = QuantParams("int16", 2**-14, 0)
_BYTE_DISTANCES, _BYTE_POWERS = QuantParams("int8", 1 / 40, 127), QuantParams("int8", 1 / 255, -128)
# The largest sum that each pass can divide by. Each corrects what the one before left.
_TOTALS = (256, 16, 16)


def widen(ops: Operators, x: Operand) -> Operand:
    """The same real values in int16."""
    return x if x.dtype == "int16" else ops.requantize(x, _finer(x.quant))


def attention_weights(
    ops: Operators,
    query: Operand,
    key: Operand,
    *,
    scale: float,
    bias: Operand | None,
    hide: Callable[[Operand], Operand] | None,
    most_keys: int,
) -> Operand:
    """The int16 softmax of the scores of (batch, heads, steps, units) queries and keys.

    Args:
        hide: Sets the scores of the keys that a query does not see to the least int16.
        most_keys: How many keys a query sees at most.
    """
    # An 8-bit exponential gives the weights' square roots, so that small weights are not lost.
    is_8_bit = query.dtype != "int16"
    factor = 0.5 if is_8_bit else 1.0
    # No score can exceed this. The step that it gives is below the error of 8-bit inputs.
    bound = multiply(_largest(query), _largest(key))
    bound = multiply(bound, np.float32(query.shape[-1] * scale * factor))
    if bias is not None:
        bound = bound + multiply(_largest(bias), np.float32(factor))
    quant = QuantParams("int16", divide(bound + np.float32(_REACH), _MOST), 0)

    query = _times(ops, widen(ops, query), scale * factor)
    scores = ops.matmul(query, widen(ops, key), quant, transposes=True)
    if bias is not None:
        scores = ops.binary("add", scores, _times(ops, widen(ops, bias), factor), quant)
    scores = scores if hide is None else hide(scores)
    peaks = ops.row_maxima(scores)
    if hide is not None:  # a query that sees no key gets no weights
        least: Operand = -divide(bound, quant.scale)
        floor = ops.constant(least.astype(np.int16).reshape(1, 1, 1, 1) - 1, quant)
        peaks = ops.binary("maximum", peaks, floor, quant)
    distances = ops.binary("subtract", scores, peaks, _DISTANCES)

    if is_8_bit:
        distances = ops.requantize(distances, _BYTE_DISTANCES)
        roots = widen(ops, formulas.activate(ops, Pointwise("exp"), distances, _BYTE_POWERS))
        weights = ops.binary("multiply", roots, roots, _FRACTIONS)
    else:
        weights = formulas.activate(ops, Pointwise("exp"), distances, _FRACTIONS)
    return _normalized(ops, weights, most_keys)


def softmax_of_real(
    ops: Operators, x: Operand, peaks: Operand, hide: Callable[[Operand], Operand]
) -> Operand:
    """The softmax of int16 rows with these maxima, where `hide` gives the padding no weight."""
    distances = hide(ops.binary("subtract", x, peaks, _DISTANCES))
    weights = formulas.activate(ops, Pointwise("exp"), distances, _FRACTIONS)
    return _normalized(ops, weights, x.shape[-1])


def _normalized(ops: Operators, weights: Operand, most_keys: int) -> Operand:
    for most in _TOTALS[: 2 + (most_keys > _TOTALS[0] * _TOTALS[1])]:
        totals = ops.row_sums(weights, QuantParams("int16", most * 2**-15, 0))
        root = ops.activate(Pointwise("rsqrt"), totals, _FACTORS)
        reciprocal = ops.binary("multiply", root, root, _FACTORS)
        weights = ops.binary("multiply", weights, reciprocal, _FRACTIONS)
    return weights


def attend(ops: Operators, weights: Operand, value: Operand, output: QuantParams) -> Operand:
    """Sum the values by their int16 weights."""
    if output.dtype == "int16":
        return ops.matmul(weights, value, output)
    return ops.requantize(ops.matmul(weights, widen(ops, value), _finer(output)), output)


def as_output(ops: Operators, weights: Operand, output: QuantParams, averages: bool) -> Operand:
    """The weights themselves as a layer's output, or their mean over the heads."""
    if averages:
        batch, heads, *rest = weights.shape
        share = ops.constant(np.ones((1, 1, heads)), _int16(np.float32(1 / heads)))
        mean = ops.matmul(share, weights.reshape(batch, heads, -1), weights.quant)
        weights = mean.reshape(batch, *rest)
    return ops.requantize(weights, output)


def _finer(quant: QuantParams) -> QuantParams:
    """The int16 parameters that hold every value of an 8-bit tensor exactly."""
    return QuantParams("int16", divide(validate_quant("quant", quant).scale, 128), 0)


def _times(ops: Operators, x: Operand, factor: float) -> Operand:
    """Multiply by a constant. The integers stay as they are, and only their scale changes."""
    if factor == 1:
        return x
    step = np.float32(factor)
    constant = ops.constant(np.full((1,) * len(x.shape), 2**14), _int16(step * np.float32(2**-14)))
    scale = multiply(validate_quant("quant", x.quant).scale, step)
    return ops.binary("multiply", x, constant, _int16(scale))


def _int16(scale: np.floating | Operand) -> QuantParams:
    return QuantParams("int16", scale, 0)


def _largest(x: Operand) -> Operand:
    """The greatest magnitude among the real values that a tensor can hold."""
    quant, ends = validate_quant("quant", x.quant), np.iinfo(x.dtype)
    middle = (ends.min + ends.max) / 2
    steps = abs(quant.zero_point.astype(np.float32) - np.float32(middle))
    return multiply(steps + np.float32(ends.max - middle), quant.scale)
