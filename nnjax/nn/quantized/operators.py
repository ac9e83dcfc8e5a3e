"""The integer operator of each type of layer. A layer without one cannot be `Quantized`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnjax.formats.encoded import is_float
from nnjax.kernels.quantized import KernelQuant
from nnjax.nn.layer import Layer, exact_mask_in
from nnjax.nn.layers.arguments import normalize_axes
from nnjax.nn.layers.arithmetic import Add, MatMul, Maximum, Minimum, Multiply, PReLU, Subtract
from nnjax.nn.layers.attention import Attention
from nnjax.nn.layers.convolution import Conv, Convolve, ConvTranspose, DepthwiseConv
from nnjax.nn.layers.dense import FullyConnected
from nnjax.nn.layers.elementwise import Activation, Power
from nnjax.nn.layers.embedding import Embedding, PositionalEncoding
from nnjax.nn.layers.fused_lstm import FusedLSTM
from nnjax.nn.layers.pooling import AveragePool, MaxPool, MeanOverTime, Reduce
from nnjax.nn.layers.requantize import Requantize
from nnjax.nn.layers.resizing import Resize, Upsample
from nnjax.nn.layers.shaping import Concatenate, Pad
from nnjax.nn.layers.streamed import CachedAttention, Sinusoids
from nnjax.nn.quantized import attention
from nnjax.nn.quantized.lstm import fused_lstm
from nnjax.nn.quantized.operands import Operands
from nnjax.ops import integer, packing, windows
from nnjax.ops.activations import ROW_ACTIVATIONS
from nnjax.ops.fully_connected import fully_connected
from nnjax.ops.integer import formulas, rows
from nnjax.ops.integer.formulas import InJax, QuantizedArray
from nnjax.ops.integer.linear import convolution_sums, matmul_sums
from nnjax.ops.integer.tables import Pointwise
from nnjax.ops.integer.validation import validate_quant
from nnjax.ops.masks import expand_mask
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target, find_target


class IntegerOperator(NamedTuple):
    """The integer form of a layer.

    Attributes:
        name: Its name in the targets' tables, or in `ops/integer/formulas.py`.
        compute: From the layer and its operands to the quantised output.
        shares: Whether its tensors share one scale.
        sums: For a layer with a weight: from the layer, its input, the weight, the `KernelQuant`
            and the mask to the sums of products that are then requantised.
        most_inputs: A layer with more inputs must first be expanded.
    """

    name: str
    compute: Callable[[Any, Operands], jax.Array]
    shares: bool = False
    sums: Callable[..., jax.Array] | None = None
    most_inputs: float = math.inf


def _dense(_: FullyConnected, o: Operands) -> jax.Array:
    (x,), (quant,) = o.inputs, o.quants
    pairs = {
        "input_quant": (quant.scale, quant.zero_point),
        "output_quant": (o.result.scale, o.result.zero_point),
    }
    return fully_connected(
        x, o.weight, o.bias, activation=o.activation, target=o.target.name, **pairs
    )


def _sliding(function: Callable[..., jax.Array], layer: Conv, o: Operands) -> jax.Array:
    (x,), (quant,) = o.inputs, o.quants

    def convolve(x: jax.Array, window: windows.Window) -> jax.Array:
        return function(x, o.weight, o.bias, window, quant, o.result, o.target, o.activation)

    return _slide(layer, convolve, x, o.ctx.mask, quant.zero_point)


def _slide(layer: Any, convolve: Convolve, x: jax.Array, mask: Any, zero: Any) -> jax.Array:
    def transposed(x: jax.Array, window: windows.Window) -> jax.Array:
        # An encoded kernel cannot be flipped, but the input and the output can.
        x, plain = windows.spread_out(x, window, zero)
        axes = range(1, x.ndim - 1)
        return jnp.flip(convolve(jnp.flip(x, axes), plain), axes)

    own = transposed if isinstance(layer, ConvTranspose) else convolve
    return layer._over_real_steps(own, x, layer.window_for(x.shape), mask, zero)


def _dense_sums(_: FullyConnected, x: jax.Array, weight: Any, quant: Any, mask: Any) -> jax.Array:
    return matmul_sums(x, weight, quant)


def _sliding_sums(layer: Conv, x: jax.Array, weight: Any, quant: Any, mask: Any) -> jax.Array:
    def convolve(x: jax.Array, window: windows.Window) -> jax.Array:
        return convolution_sums(x, weight, quant, window, isinstance(layer, DepthwiseConv))

    return _slide(layer, convolve, x, mask, 0 if is_float(x) else KernelQuant(*quant).input_zero)


def _pool(function: Callable[..., jax.Array], layer: MaxPool, o: Operands) -> jax.Array:
    def pool(x: jax.Array, window: windows.Window, mask: Any) -> jax.Array:
        return function(x, window, o.result, o.target, mask=mask)

    return layer._pooled(pool, o.inputs[0], o.ctx.mask)


def _binary(function: Callable[..., jax.Array], _: Add, o: Operands) -> jax.Array:
    return function(*o.inputs, *o.quants, o.result, o.target, o.activation)


def _squared_difference(_: Subtract, o: Operands) -> jax.Array:
    a, b = o.arrays
    return InJax(o.target).binary("squared_difference", a, b, o.result).values


def _select(layer: Maximum | Minimum, o: Operands) -> jax.Array:
    select = functools.partial(InJax(o.target).binary, layer.type_name, quant=o.result)
    return functools.reduce(select, o.arrays).values


def _prelu(layer: PReLU, o: Operands) -> jax.Array:
    x, slope = o.arrays
    return formulas.prelu(InJax(o.target), x, slope, o.result).values


def _pointwise(layer: PReLU | Power, o: Operands) -> jax.Array:
    return formulas.activate(InJax(o.target), pointwise(layer), o.arrays[0], o.result).values


def _resize(layer: Resize | Upsample, o: Operands) -> jax.Array:
    formulas.require_available(f"resize_{layer.method}", o.result.dtype, o.target)

    def stretch(x: jax.Array, mask: Any) -> jax.Array:
        # Padding repeats the last real step, as a kernel does beyond the edge of its input.
        for axis in range(1, 0 if mask is None else min(mask.ndim, x.ndim - 1)):
            steps = jnp.expand_dims(packing.positions(mask, axis), tuple(range(1, axis)))
            x = jnp.take_along_axis(x, expand_mask(steps, x), axis, mode="clip")
        settings = layer.sizes_for(x.shape), layer.method, layer.coordinates
        return formulas.resize(InJax(o.target), QuantizedArray(x, o.result), *settings).values

    return layer._over_real_steps(stretch, o.inputs[0], o.ctx.mask)


def _concatenate(layer: Concatenate, o: Operands) -> jax.Array:
    (axis,) = normalize_axes(o.inputs[0], layer.axis)
    return integer.concatenate(o.inputs, o.quants, o.result, o.target, axis)


def _pad(layer: Pad, o: Operands) -> jax.Array:
    return layer.padded(o.inputs[0], o.ctx.mask, fill=o.result.zero_point)


def _accumulate(function: Callable[..., Any], layer: Layer, o: Operands) -> jax.Array:
    layer = layer if isinstance(layer, Reduce) else Reduce("mean", axes=1)
    (x,), (quant,) = o.inputs, o.quants
    mask = exact_mask_in(x, o.ctx)
    return function(x, layer.reduced_axes(x), quant, o.result, o.target, layer.keep_axes, mask)


def _extreme(layer: Reduce, o: Operands) -> jax.Array:
    formulas.require_available(f"reduce_{layer.operation}", o.result.dtype, o.target)
    (x,), quant = o.inputs, validate_quant("quant", o.result)
    mask = exact_mask_in(x, o.ctx)
    return integer.extreme(layer.operation, x, layer.reduced_axes(x), quant, layer.keep_axes, mask)


def _requantize(_: Activation, o: Operands) -> jax.Array:
    (x,), type = o.inputs, o.inputs[0].dtype.name
    # An imported change of type ends in this step, which keeps the scale and needs no operator.
    target = o.target if o.target.runs("requantize", type, type) else find_target(None)
    return integer.requantize(x, o.quants[0], o.result, target)


def _pair(name: str) -> IntegerOperator:
    return IntegerOperator(name, functools.partial(_binary, getattr(integer, name)), most_inputs=2)


_CONVOLUTION = IntegerOperator(
    "convolution", functools.partial(_sliding, integer.convolution), sums=_sliding_sums
)
_MEAN = IntegerOperator("mean", functools.partial(_accumulate, integer.mean))
# By the type of layer, and its `_variant` if it has one.
_OPERATORS: dict[Any, IntegerOperator] = {
    FullyConnected: IntegerOperator("fully_connected", _dense, sums=_dense_sums),
    Conv: _CONVOLUTION,
    ConvTranspose: _CONVOLUTION,  # each runtime rounds the two alike
    DepthwiseConv: IntegerOperator(
        "depthwise_convolution",
        functools.partial(_sliding, integer.depthwise_convolution),
        sums=_sliding_sums,
    ),
    MaxPool: IntegerOperator("max_pool", functools.partial(_pool, integer.max_pool), shares=True),
    AveragePool: IntegerOperator(
        "average_pool", functools.partial(_pool, integer.average_pool), shares=True
    ),
    Add: _pair("add"),
    Subtract: _pair("subtract"),
    (Subtract, "square"): IntegerOperator("squared_difference", _squared_difference),
    Multiply: _pair("multiply"),
    Maximum: IntegerOperator("maximum", _select, shares=True),
    Minimum: IntegerOperator("minimum", _select, shares=True),
    (PReLU, "given"): IntegerOperator("prelu", _prelu),
    (PReLU, "fixed"): IntegerOperator("leaky_relu", _pointwise),
    Power: IntegerOperator("power", _pointwise),
    Concatenate: IntegerOperator("concatenate", _concatenate, shares=True),
    # Like a concatenation of one input, it copies integers. Any change comes as they arrive.
    Requantize: IntegerOperator("concatenate", lambda _, o: o.inputs[0], shares=True),
    Pad: IntegerOperator("pad", _pad, shares=True),
    MeanOverTime: _MEAN,
    (Reduce, "mean"): _MEAN,
    (Reduce, "sum"): IntegerOperator("sum", functools.partial(_accumulate, integer.total)),
    (Reduce, "max"): IntegerOperator("reduce_max", _extreme, shares=True),
    (Reduce, "min"): IntegerOperator("reduce_min", _extreme, shares=True),
    **{
        (kind, method): IntegerOperator(f"resize_{method}", _resize, shares=True)
        for kind in (Resize, Upsample)
        for method in ("nearest", "linear")
    },
    MatMul: IntegerOperator("matmul", attention.matmul),
    **dict.fromkeys(
        [Attention, CachedAttention], IntegerOperator("attention", attention.attention)
    ),
    Sinusoids: IntegerOperator("positional_encoding", attention.sinusoids),
    Embedding: IntegerOperator("gather", attention.embedding),
    PositionalEncoding: IntegerOperator("positional_encoding", attention.positional_encoding),
    FusedLSTM: IntegerOperator("lstm", fused_lstm),
    Activation: IntegerOperator("requantize", _requantize),
}


def integer_operator(layer: Layer, inputs: int | None = None) -> IntegerOperator | None:
    """A layer's integer operator, if any. A subclass has none: it may compute something else.

    With `inputs` of None, it is an operator that the layer has for some number of inputs.
    """
    operator = _OPERATORS.get((type(layer), _variant(layer, inputs)), _OPERATORS.get(type(layer)))
    return operator if operator and (inputs or 1) <= operator.most_inputs else None


def pointwise(layer: PReLU | Power) -> Pointwise:
    """The function of a layer that has one input, and a parameter."""
    if isinstance(layer, Power):
        return Pointwise("power", float(layer.exponent))
    return Pointwise("leaky_relu", float(layer.slope))


def activate(
    x: jax.Array,
    name: str,
    quant: QuantParams,
    result: QuantParams,
    target: Target,
    real: Any = None,
) -> jax.Array:
    """Apply an activation to quantised values. `real` is false for the padding within rows."""
    ops, operand = InJax(target), QuantizedArray(x, quant)
    if name not in ROW_ACTIVATIONS or real is None or real.shape[-1] == 1:
        return formulas.activate(ops, Pointwise(name), operand, result).values

    def fill(x: QuantizedArray, value: float) -> QuantizedArray:
        stored = x.quant.zero_point if value == 0 else jnp.iinfo(x.dtype).min
        return x._replace(values=jnp.where(real, x.values, jnp.asarray(stored, x.dtype)))

    return rows.activate_real(ops, Pointwise(name), operand, result, fill).values


def _variant(layer: Layer, inputs: int | None) -> str | None:
    match layer:
        case Reduce():
            return layer.operation
        case Resize() | Upsample():
            return layer.method
        case Subtract():
            return layer.activation
        case PReLU() if inputs == 1:
            return None if layer.trainable else "fixed"
        case PReLU():
            return "given"
    return None
