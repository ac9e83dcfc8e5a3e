"""Importing activations, elementwise arithmetic, reductions and changes of type."""

import dataclasses
import math

import numpy as np

from nnjax import nn
from nnjax.interop.tflite.importer.network import ImportedNetwork, OperatorCall, normalize_axis
from nnjax.interop.tflite.importer.operands import Computed, Stored, malformed, unsupported
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.nn.layer import Layer, final_activation
from nnjax.ops.activations import CLAMPS, LEAKY_SLOPE

Binary = type[nn.Add | nn.Subtract | nn.Multiply | nn.Divide]

# The names that nnjax's exporter gives the constants of `Standardize` and `Destandardize`.
_STATISTICS = ("/mean", "/scale", "/negated_mean", "/reciprocal_scale")
# A constant with several values is a weight in these layers: what a batch norm left, or a bias.
_WEIGHT_NAMES: dict[Binary, str] = {nn.Multiply: "scale", nn.Add: "bias"}
# `Standardize` stores a scalar once for each feature, and a damaged file can claim any number.
_MAX_REPEATS = 2**22


def activation(name: str, call: OperatorCall) -> Computed:
    call.require_kernel(name)
    if call.options.get("fused_activation_function", "none") != "none":
        raise unsupported("a fused activation here", "Make it an operator of its own.")
    return _activated(call, call.input(), name)


def lookup_table(call: OperatorCall) -> Computed:
    """The operators that nnjax wrote for a function, which `tables.fuse_tables` has found."""
    name, parameter = call.options["function"]
    if name == "power":
        layer: Layer = nn.Power(parameter)
    else:
        layer = _leaky_relu(parameter) if name == "leaky_relu" else nn.Activation(name)
    return call.network.add(layer, [call.input()], result=call.result)


def relu_0_to_1(call: OperatorCall) -> Computed:
    y, one = activation("relu", call), np.array(1, "f4")
    return call.network.add_with_constant(nn.Minimum(), y, one, quant=y.quant, result=y.quant)


def ceil(call: OperatorCall) -> Computed:
    call.require_kernel("ceil")
    x = call.input()
    for name in ("negative", "floor", "negative"):
        x = call.network.add(nn.Activation(name), [x])
    return x


def gelu(call: OperatorCall) -> Computed:
    return activation("tanh_gelu" if call.options["approximate"] else "gelu", call)


def leaky_relu(call: OperatorCall) -> Computed:
    return call.network.add(_leaky_relu(call.options["alpha"]), [call.input()], result=call.result)


def prelu(call: OperatorCall) -> Computed:
    call.require_kernel("prelu")
    return _combine(nn.PReLU(trainable=False), call, trainable_as="slope")


def softmax(call: OperatorCall) -> Computed:
    x, beta = call.input(), call.options["beta"]
    if beta != 1:
        if x.quant or not 2**-64 < beta < 2**64:
            raise unsupported(f"a beta of {beta:g} here", "Fold it into the layer before.")
        x = call.network.add_with_constant(nn.Multiply(), x, np.array(beta, "f4"))
    return call.network.add(nn.Activation("softmax"), [x], result=call.result)


def binary(kind: Binary, call: OperatorCall) -> Computed:
    """ADD, SUB, MUL or DIV, of which either operand may be a constant."""
    quants = [call.operand(0).quant, call.operand(1).quant, call.result]
    are_shifts = all(q and q.dtype == "int16" and math.frexp(q.scale)[0] == 0.5 for q in quants)
    if are_shifts and call.options.get("pot_scale_int16"):
        raise unsupported("int16 sums that only shift", "Set pot_scale_int16 to false.")
    for index in (1, 0):
        if isinstance(constant := call.operand(index), Stored):
            return _with_constant(kind, call, call.input(1 - index), constant, is_first=index == 0)
    return _combine(kind(activation=call.activation), call)


def select(kind: type[nn.Maximum | nn.Minimum], call: OperatorCall) -> Computed:
    """MAXIMUM or MINIMUM. Runtimes compare the quantised values themselves."""
    for index in (0, 1):
        call.require_same_quant(call.operand(index))
    return _combine(kind(), call)


def squared_difference(call: OperatorCall) -> Computed:
    call.require_kernel("squared_difference")
    return _combine(nn.Subtract(activation="square"), call)


def divide(call: OperatorCall) -> Computed:
    """DIV. On plain integers it drops the fraction, which is exact for a power of two."""
    if call.output.type not in ("int32", "int64"):
        return binary(nn.Divide, call)
    divisor = call.operand(1)
    if not isinstance(divisor, Stored) or (np.frexp(divisor.real_values())[0] != 0.5).any():
        raise unsupported("an integer DIV by anything but powers of two", "Use FLOOR_DIV.")
    y = _combine(nn.Divide(activation=call.activation), call)
    return call.network.add(nn.Cast(call.output.type), [y])


def floor_divide(call: OperatorCall) -> Computed:
    call.require_kernel("floor_divide")
    return _combine(nn.Divide(activation="floor"), call)


def floor_modulo(call: OperatorCall) -> Computed:
    """FLOOR_MOD, as `a - floor(a / b) * b`."""
    multiple = _combine(nn.Multiply(), _with_operands(call, floor_divide(call), call.operand(1)))
    return _combine(nn.Subtract(), _with_operands(call, call.operand(0), multiple))


def power(call: OperatorCall) -> Computed:
    """POW, to a constant exponent or of a constant base."""
    call.require_kernel("power")
    exponent = call.operand(1)
    if isinstance(exponent, Stored) and len(values := np.unique(exponent.floats())) == 1:
        return call.network.add(nn.Power(float(values[0])), [call.input()])
    base = call.operand(0)
    if not isinstance(base, Stored) or not (base.floats() > 0).all():
        raise unsupported(
            "a power whose exponent is not one constant, unless its base is a positive constant",
            "Write it with EXP and LOG.",
        )
    logarithm = Stored(TfliteTensor("", base.shape, data=np.asarray(np.log(base.floats()))))
    return _combine(nn.Multiply(activation="exp"), _with_operands(call, exponent, logarithm))


def add_n(call: OperatorCall) -> Computed:
    call.require_kernel("add_n")
    first, *others = call.inputs()
    return call.network.add(nn.Add(), [first, *others]) if others else first


def arg_max(smallest: bool, call: OperatorCall) -> Computed:
    x = call.network.dequantized(call.input())
    axis = normalize_axis(call.integers(1, "axis", 1)[0], len(x.shape))
    own = -1 if axis == len(x.shape) - 1 else max(axis, 1)
    layer = nn.ArgMax(axis=own, smallest=smallest, dtype=call.output.type)
    return call.network.add(layer, [x], whole=axis == 0)


def cast(call: OperatorCall) -> Computed | Stored:
    """CAST. Of a quantised tensor it takes the integers, and not the values that they stand for."""
    if call.result:
        raise unsupported("a cast to quantised values", "Use QUANTIZE.")
    if isinstance(constant := call.operand(0), Stored) and not constant.quant:
        values = constant.real_values().astype(call.output.type)
        return Stored(TfliteTensor(constant.tensor.name, values.shape, call.output.type, values))
    x, network = call.input(), call.network
    if quant := x.quant:
        x = dataclasses.replace(network.dequantized(x), quant=None)
        x = network.add_with_constant(nn.Divide(), x, np.array(quant.scale, "f4"))
        x = network.add_with_constant(
            nn.Add(activation="round"), x, np.array(quant.zero_point, "f4")
        )
    return network.add(nn.Cast(call.output.type), [x])


def reduce(operation: str, call: OperatorCall) -> Computed:
    x, keeps = call.input(), call.options["keep_dims"]
    axes = sorted({normalize_axis(axis, len(x.shape)) for axis in call.integers(1, "axes")})
    if not axes:
        call.require_same_quant(x)
        return x
    if operation in ("max", "min"):
        call.require_same_quant(x)
    whole = axes[0] == 0
    layer = nn.Reduce(operation, axes=tuple(axis + whole for axis in axes), keep_axes=keeps)
    return call.network.add(layer, [x], result=call.result, whole=whole)


def quantize(call: OperatorCall) -> Computed:
    """QUANTIZE. It needs a layer only to rescale, since a quantised layer rounds its own inputs."""
    x, result = call.input(), call.result
    if result is None:
        raise malformed(f"its output is {call.output.type}, with no scale")
    if not x.quant:
        return dataclasses.replace(x, quant=result, holds="unrounded")
    if x.quant.dtype == result.dtype:
        return call.network.add(nn.Activation("none"), [x], result=result)
    return call.network.requantized(
        call.network.dequantized(x) if x.holds == "unrounded" else x, result
    )


def dequantize(call: OperatorCall) -> Computed | Stored:
    if call.result is not None:
        raise malformed(f"its output is {call.output.type}")
    if isinstance(operand := call.operand(0), Stored):
        return Stored(operand.tensor, is_dequantized=True)
    return dataclasses.replace(call.network.dequantized(call.input()), quant=None)


def densify(call: OperatorCall) -> Stored:
    """DENSIFY. The weight stays sparse, and is made dense only for a target that needs it so."""
    return call.constant(0, "weight")


def _activated(call: OperatorCall, x: Computed, name: str) -> Computed:
    """A ReLU in floats is fused into a layer with weights or a constant. Others are layers."""
    op = call.network.private_op(x)
    if op and name in CLAMPS and not call.result and final_activation(op.layer) == "none":
        sources = filter(None, map(call.network.builder.producer, op.inputs))
        if op.traits.is_linear or any(source.traits.is_constant for source in sources):
            call.network.builder.update(x.tensor, activation=name)
            return x
    return call.network.add(nn.Activation(name), [x], result=call.result)


def _leaky_relu(slope: float) -> Layer:
    is_own = np.float32(slope) == np.float32(LEAKY_SLOPE)
    return nn.Activation("leaky_relu") if is_own else nn.PReLU(slope, trainable=False)


def _with_operands(call: OperatorCall, *operands: Computed | Stored) -> OperatorCall:
    return dataclasses.replace(call, operands=operands)


def _combine(layer: Layer, call: OperatorCall, trainable_as: str | None = None) -> Computed:
    """Add a layer with two inputs that broadcast as in NumPy. Either may be a constant."""
    for index in (1, 0):
        if isinstance(constant := call.operand(index), Stored):
            x, values = call.input(1 - index), constant.real_values()
            return call.network.add_with_constant(
                layer,
                _with_rank(x, values.ndim),
                values,
                quant=constant.quant,
                result=call.result,
                constant_first=index == 0,
                trainable_as=trainable_as,
            )
    a, b = call.input(0), call.input(1)
    operands = [_with_rank(a, len(b.shape)), _with_rank(b, len(a.shape))]
    return call.network.add(layer, operands, result=call.result)


def _with_rank(x: Computed, rank: int) -> Computed:
    return x.reshaped((1,) * (rank - len(x.shape)) + x.shape)


def _with_constant(
    kind: Binary, call: OperatorCall, x: Computed, constant: Stored, is_first: bool
) -> Computed:
    network, values = call.network, constant.real_values()
    x, counts = _with_rank(x, values.ndim), call.output.type in ("int32", "int64")
    is_float = not (x.quant or constant.quant or call.result or counts)
    is_vector = x.shape[-1:] == (values.size,) and values.shape[-1:] in ((), x.shape[-1:])
    is_scalar = values.size == 1 and bool(x.shape) and x.shape[-1] <= _MAX_REPEATS
    is_statistic = constant.tensor.name.endswith(_STATISTICS) or _is_input(network, x)
    standardizes = kind in (nn.Subtract, nn.Divide) and is_statistic and not is_first
    op = network.private_op(x)
    lacks_bias = op and op.traits.is_linear and "bias" not in op.params
    takes_bias = op and lacks_bias and final_activation(op.layer) == "none"
    if is_float and is_vector and kind is nn.Add and takes_bias:
        network.builder.update(x.tensor, {"bias": values.ravel()}, use_bias=True)
    elif is_float and standardizes and (is_vector or is_scalar):
        vector = np.broadcast_to(values.ravel(), x.shape[-1:])
        x = _standardized(network, x, "mean" if kind is nn.Subtract else "scale", vector)
    else:
        name = _WEIGHT_NAMES.get(kind) if values.size > 1 and not counts else None
        operands = (constant, x) if is_first else (x, constant)
        return _combine(kind(activation=call.activation), _with_operands(call, *operands), name)
    return x if call.activation == "none" else _activated(call, x, call.activation)


def _is_input(network: ImportedNetwork, x: Computed) -> bool:
    """Whether `x` is an input of the model that is at most rearranged and standardised."""
    op = network.builder.producer(x.tensor)
    while op and (op.traits.moves_values or type(op.wrapped) is nn.Standardize):
        op = network.builder.producer(op.inputs[0])
    return op is None


def _standardized(network: ImportedNetwork, x: Computed, name: str, vector: np.ndarray) -> Computed:
    """Subtract a `mean` or divide by a `scale`. A SUB and the DIV after it become one layer."""
    op = network.private_op(x)
    only_centres = op and type(op.layer) is nn.Standardize and (op.state["scale"] == 1).all()
    if name == "scale" and only_centres:
        network.builder.update(x.tensor, state={"scale": vector})
        return x
    zeros = np.zeros(vector.shape, np.float32)
    state = {"mean": zeros, "scale": zeros + 1, "fitted": np.True_, name: vector}
    return network.add(nn.Standardize(), [x], state=state)
