"""Seeded calls of the integer operators, each with the file that holds the same call."""

import dataclasses
from collections.abc import Callable

import numpy as np

import nnjax
from nnjax.kernels.xla import add_bias
from nnjax.ops import integer, windows
from nnjax.ops.activations import activate
from nnjax.ops.integer.linear import hybrid_convolution
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import find_target
from tests.targets import operator_cases as files
from tests.targets.flatbuffer import Tensor, constant
from tests.targets.integer_cases import CLAMPS, stored

# How the output's scale relates to the input's. All but the first and last put results on halves.
KINDS = ["random", "ties", "near_ties", "same", "far"]

# Input shape, window, stride, dilation, padding and depth multiplier.
GEOMETRIES = [
    ((2, 9, 8, 11), (3, 2), (2, 1), (1, 1), "same", 1),
    ((1, 9, 10, 3), (2, 3), (1, 1), (3, 2), "same", 3),
    ((3, 6, 7, 16), (3, 3), (1, 1), (1, 1), "valid", 1),
    ((2, 6, 5, 21), (1, 1), (1, 1), (1, 1), "valid", 2),
    ((2, 6, 5, 9), (1, 1), (2, 2), (1, 1), "same", 1),
    ((1, 5, 4, 8), (5, 4), (1, 1), (1, 1), "valid", 1),
    ((2, 12, 1, 1), (5, 1), (3, 1), (1, 1), "same", 10),
]
BROADCASTS = [
    ((67, 1), (1, 131)),
    ((3, 50, 51),) * 2,
    ((2, 9, 9, 19), (19,)),
    ((1, 1), (40, 7)),
    ((40, 7), (1,)),
]
REDUCTIONS = [
    ((4, 6, 5, 40), (1, 2), True),
    ((9, 12, 70), (1,), False),
    ((9, 70, 6), (2,), False),
    ((4, 7, 7, 40), (1, 2), False),
    ((9, 1, 70), (1,), False),
    ((3, 5, 4, 30), (1,), True),
    ((300, 10), (-1,), True),
]


@dataclasses.dataclass(frozen=True)
class Call:
    """`function(x, *numbers, target)` is nnjax's side. Whatever may be traced is in `numbers`."""

    case: files.Case
    function: Callable
    numbers: tuple

    def __call__(self, target):
        return self.function(self.case.x, *self.numbers, find_target(target))


def draw(rng, key, kind, variant, scales="per_tensor", max_multiplier=np.inf):
    """`key` is a row of a target's table. Calls of one `variant` share shapes and settings."""
    draws = {
        "quantize": _quantize,
        "dequantize": _dequantize,
        "requantize": _requantize,
        "concatenate": _concatenate,
        "mean": _mean,
        "sum": _mean,
        "matmul": _matmul,
        "prelu": _prelu,
        "squared_difference": _squared_difference,
        "log": _rsqrt,
        **dict.fromkeys(["log_softmax", "l2_normalize"], _rows),
        **dict.fromkeys(["resize_linear", "resize_nearest"], _resize),
        "softmax": _softmax,
        "rsqrt": _rsqrt,
        **dict.fromkeys(["add", "subtract", "multiply"], _binary),
        **dict.fromkeys(["average_pool", "max_pool"], _pool),
    }
    if "hybrid_int8" in key:
        return _hybrid(rng, kind, variant, scales, *key)
    if "convolution" in key[0]:
        return _convolution(rng, kind, variant, scales, max_multiplier, *key)
    return draws.get(key[0], _activation)(rng, kind, variant, *key)


def codes(rng, type, shape, zero=0, reach=2**16):
    limits = np.iinfo(type)
    low, high = max(zero - reach, limits.min), min(zero + reach, limits.max)
    return rng.integers(low, high, shape, endpoint=True).astype(type)


def quant(rng, type, kind, scale=None):
    if scale is None:
        scale = 10 ** rng.uniform(-2.3, -0.7) / (256 if type == "int16" else 1)
        if kind == "ties":
            scale = 2 ** np.round(np.log2(scale))
        if kind == "near_ties":  # a clamp's bound of 1 or 6 falls on a half step
            bound = rng.choice([1, 6])
            scale = bound / (np.round(bound / scale) + 0.5)
    return np.float32(scale), np.int32(0 if type == "int16" else codes(rng, type, ()))


def _pick(choices, variant):
    return choices[variant % len(choices)]


def _clamp(variant):
    return _pick(CLAMPS, variant + variant // 4)


def _related(rng, type, kind, given):
    if kind == "same":
        return given
    if kind == "random":
        gain = 2 ** rng.uniform(-2, 1)
    elif kind == "far":
        gain = 2.0 ** rng.choice([-17, -16, -11, -10, -9, -8, 6, 7, 8, 9]) * rng.choice([1, 1.3])
    else:
        gain = rng.choice([0.5, 0.25, 0.75, 1.5] if kind == "ties" else [1 / 6, 0.1, 0.3, 5 / 6])
    return quant(rng, type, kind, given[0] / gain)


def _every_value(rng, type):
    if type == "int16":
        return np.concatenate([codes(rng, type, (1, 4000)), codes(rng, type, (1, 111), 0, 50)], 1)
    return rng.permutation(np.arange(543)).astype(type)[None]


def _typed(type, *pairs):
    return tuple(QuantParams(type, *pair) for pair in pairs)


def _quantize(rng, kind, variant, operator, type):
    pair = quant(rng, type, kind)
    halves = codes(rng, type, (1, 2015)) - float(pair[1]) + 0.5
    x = np.float32(halves * pair[0] * (1.1 if kind == "far" else 1))
    x = np.nextafter(x, x + rng.integers(-1, 2, x.shape).astype(np.float32))
    case = files.unary(operator, x, (None, 0), pair, type)
    return Call(case, integer.quantize, _typed(type, pair))


def _dequantize(rng, kind, variant, operator, type):
    pair = quant(rng, type, kind)
    case = files.unary(operator, _every_value(rng, type), pair, (None, 0), "float32")
    return Call(case, integer.dequantize, _typed(type, pair))


def _requantize(rng, kind, variant, operator, type, result):
    first = quant(rng, type, kind)
    widening = 256.0 ** (np.dtype(result).itemsize - np.dtype(type).itemsize)
    second = quant(
        rng, result, kind, _related(rng, type, kind, first)[0] / widening ** (variant % 2)
    )
    case = files.unary(operator, _every_value(rng, type), first, second, result)
    return Call(case, integer.requantize, (*_typed(type, first), *_typed(result, second)))


def _activation(rng, kind, variant, operator, type):
    first, settings = quant(rng, type, kind), {}
    second = find_target(None).fixed_output(operator, type) or _related(rng, type, kind, first)
    if operator == "hard_swish" and second[0] < first[0] / 100:  # which runtimes refuse
        second = quant(rng, type, kind, first[0] / 100)
    if kind == "far" and operator in ("sigmoid", "tanh"):
        first = quant(rng, type, kind, first[0] * 10 ** rng.uniform(-2, 1.5))
    if kind == "same" and operator in ("sigmoid", "tanh") and type == "int16":
        first = quant(rng, type, kind, rng.choice([1, 2]) * rng.uniform(0.999, 1.001) / 2**12)
    alpha = [0.2, 0.5, -0.75, 0.01][variant % 4]
    if operator == "leaky_relu":
        settings = {"alpha": alpha}
    elif "gelu" in operator:
        settings = {"approximate": operator == "tanh_gelu"}
    name = operator.removeprefix("tanh_")
    x = _every_value(rng, type)
    x = x[:, :512] if operator == "hard_swish" else x  # whole vectors, as exported files have
    case = files.unary(name, x, first, second, **settings)
    return Call(
        case,
        lambda x, a, b, t: integer.activate(x, operator, a, b, t, alpha),
        _typed(type, first, second),
    )


def _rsqrt(rng, kind, variant, operator, type):
    """Every value that is not negative. The runtimes fail on the others."""
    limits, scale = np.iinfo(type), quant(rng, type, kind)[0]
    if kind == "far":
        scale *= 10 ** rng.uniform(-4, 3)
    zero = 0 if type == "int16" else rng.choice([-128, -128, -128, -77])
    x = np.arange(0 if type == "int16" else -128, limits.max + 1).clip(zero).astype(type)[None]
    unsaturated_from = scale * 10 ** rng.uniform(0, 4 if type == "int16" else 1.5)
    first = quant(rng, type, kind, scale)[0], np.int32(zero)
    largest = unsaturated_from**-0.5 / (limits.max - zero)
    second = np.float32(2 ** np.round(np.log2(largest)) if kind == "ties" else largest), first[1]
    if operator == "log":
        second = quant(rng, type, kind, np.abs(np.log(first[0] * np.float32([1, 255]))).max() / 100)
    case = files.unary(operator, x, first, second)
    return Call(
        case, lambda x, *rest: integer.activate(x, operator, *rest), _typed(type, first, second)
    )


def _softmax(rng, kind, variant, operator, type):
    beta, shape = [(1.0, (400, 12)), (0.7, (9, 30, 3)), (2.5, (20, 301)), (1.0, (900, 2))][
        variant % 4
    ]
    pair = quant(rng, type, kind, 10 ** rng.uniform(-4, 1.5) if kind == "far" else None)
    x = codes(rng, type, shape, 20, 3 if kind == "same" else 2**16)
    case = files.unary(operator, x, pair, find_target(None).fixed_output(operator, type), beta=beta)
    return Call(
        case, lambda x, pair, target: integer.softmax(x, pair, target, beta), _typed(type, pair)
    )


def _rows(rng, kind, variant, operator, type):
    pair = quant(rng, type, kind, 10 ** rng.uniform(-3, 0) if kind == "far" else None)
    x = codes(rng, type, _pick([(400, 12), (20, 301)], variant), 20, 3 if kind == "same" else 2**16)
    fixed = find_target(None).fixed_output(operator, type)
    return Call(
        files.unary(operator, x, pair, fixed),
        lambda x, *rest: integer.activate(x, operator, *rest),
        _typed(type, pair, fixed),
    )


def _resize(rng, kind, variant, operator, type):
    coordinates, method = _pick(["half_pixel", "asymmetric"], variant), operator.partition("_")[2]
    x, size = codes(rng, type, (2, 7, 12, 19)), (10, 9)
    return Call(
        files.resizing(operator, x, quant(rng, type, kind), size, coordinates),
        lambda x, target: integer.resize(x, size, method, coordinates, target),
        (),
    )


def _matmul(rng, kind, variant, operator, type):
    first, output = quant(rng, type, kind), quant(rng, type, kind)
    reach, multiplier = 4, output[0] / _related(rng, type, kind, output)[0]
    if kind == "random":
        reach, multiplier = 2**16, rng.uniform(0.05, 0.2) / np.iinfo(type).max
    second = quant(rng, type, kind, multiplier * output[0] / first[0])
    a = codes(rng, type, (2, 20, 13), int(first[1]), reach)
    b = codes(rng, type, (2, 13, 17), int(second[1]), reach)
    case = files.matmul(a, b, first, second, output)
    return Call(case, integer.batch_matmul, (b, *_typed(type, first, second, output)))


def _prelu(rng, kind, variant, operator, type):
    x, slope = codes(rng, type, (2, 9, 9, 19)), codes(rng, type, (1, 1, 19))
    first, second = quant(rng, type, kind), quant(rng, type, kind, 2**-8)
    quants = first, second, _related(rng, type, kind, first)
    return Call(
        files.binary(operator, x, slope, *quants), integer.prelu, (slope, *_typed(type, *quants))
    )


def _squared_difference(rng, kind, variant, operator, type):
    a, b = codes(rng, type, (67, 1)), codes(rng, type, (1, 131))
    first = quant(rng, type, kind)
    second = _related(rng, type, "random" if kind == "far" else kind, first)
    quants = first, second, quant(rng, type, kind, max(first[0], second[0]) ** 2 * 128)
    case = files.binary(operator, a, b, *quants)
    return Call(case, integer.squared_difference, (b, *_typed(type, *quants)))


def _binary(rng, kind, variant, operator, type):
    a, b = (codes(rng, type, shape) for shape in _pick(BROADCASTS, variant))
    output, clamp = quant(rng, type, kind), _clamp(variant)
    first = _related(rng, type, kind, output)
    second = _related(rng, type, "random" if kind == "far" else kind, output)
    if operator == "multiply":
        second = quant(rng, type, kind, 1 / np.abs(np.iinfo(type).min or 128) * 2)
        if kind != "random":
            b = codes(rng, type, b.shape, int(second[1]), 16 if type != "int16" else 4096)

    def function(a, b, *rest):
        return getattr(integer, operator)(a, b, *rest, clamp)

    case = files.binary(operator, a, b, first, second, output, clamp)
    return Call(case, function, (b, *_typed(type, first, second, output)))


def _concatenate(rng, kind, variant, operator, type):
    axis, output = 1 + variant % 2, quant(rng, type, kind)
    parts = [codes(rng, type, np.roll([n, 17], axis - 1).tolist())[None] for n in (20, 1, 33)]
    pairs = [_related(rng, type, kind, output), output, _related(rng, type, kind, output)]

    def function(x, others, *rest):
        return integer.concatenate([x, *others], *rest, axis)

    return Call(
        files.concatenation(parts, pairs, output, axis),
        function,
        (parts[1:], _typed(type, *pairs), *_typed(type, output)),
    )


def _mean(rng, kind, variant, operator, type):
    shape, axes, keepdims = _pick(REDUCTIONS, variant)
    first = quant(rng, type, kind)
    second = _related(rng, type, kind, first)
    x = codes(rng, type, shape, int(first[1]), 2**16 if kind == "random" else 60)
    case = files.reduction(operator, x, first, second, axes, keepdims)
    function = integer.mean if operator == "mean" else integer.total
    return Call(
        case, lambda x, *rest: function(x, axes, *rest, keepdims), _typed(type, first, second)
    )


def _pool(rng, kind, variant, operator, type):
    shape, size, stride, _, padding, _ = _pick(GEOMETRIES, variant)
    window, clamp = windows.resolve(shape, size, stride, 1, padding), _clamp(variant)
    pair = quant(rng, type, kind)

    def function(x, *rest):
        return getattr(integer, operator)(x, window, *rest, clamp)

    case = files.pooling(operator, codes(rng, type, shape), pair, window, clamp)
    return Call(case, function, _typed(type, pair))


def _weight(rng, operator, variant, format, reach):
    """Quantised values as a file has them, the axis of their units, and the zero point."""
    (*_, channels), size, *_, multiplier = _pick(GEOMETRIES, variant)
    zero = int(rng.integers(256)) if format == "uint8" else 0
    reach = min(reach, {"int4": 7, "uint8": 255}.get(format, 127))
    axis = 0 if operator == "convolution" else 3
    shape = (1, *size, channels * multiplier) if axis else (19, *size, channels)
    return codes(rng, "uint8" if format == "uint8" else "int8", shape, zero, reach), axis, zero


def _encoded(values, axis, zero, format, scale):
    """For a file, and for nnjax."""
    type, ours = format.removeprefix("hybrid_"), values.transpose(1, 2, 3 - axis, axis)
    arrays = {"codes": stored(ours, type), "scale": scale}
    if format == "uint8":
        arrays["zero_point"] = np.full(len(scale), zero)
    # Converters and nnjax give one scale the axis 0. With another, XNNPACK declines uint8.
    scale_axis = axis if len(scale) > 1 else 0
    tensor = Tensor(values.shape, type, stored(values, type), scale, zero, scale_axis=scale_axis)
    return tensor, nnjax.from_arrays(format, ours.shape, arrays)


def _convolution(rng, kind, variant, scales, max_multiplier, operator, type, format):
    shape, *geometry, _ = _pick(GEOMETRIES, variant)
    window, clamp = windows.resolve(shape, *geometry), _clamp(variant)
    reach = 2**16 if kind == "random" else 4
    values, axis, zero = _weight(rng, operator, variant, format, reach)
    first, second, units = quant(rng, type, kind), quant(rng, type, kind), values.shape[axis]
    x = codes(rng, type, shape, int(first[1]), reach)
    spread = np.ptp(x.astype(int)) * np.ptp(values.astype(int)) * (values.size / units) ** 0.5
    count = units if scales == "per_unit" else 1
    if kind == "random":
        multipliers = rng.uniform(1, 4, count) * np.iinfo(type).max / spread
    else:
        multipliers = [second[0] / _related(rng, type, kind, second)[0] for _ in range(count)]
    multipliers = np.where(
        np.float64(multipliers) < max_multiplier, multipliers, max_multiplier / 4
    )
    scale = np.float32(multipliers * np.float64(second[0]) / first[0])
    tensor, weight = _encoded(values, axis, zero, format, scale)
    bias = rng.integers(-spread / 9, spread / 9, units, np.int64 if type == "int16" else np.int32)

    def function(x, weight, bias, *rest):
        return getattr(integer, operator)(x, weight, bias, window, *rest, clamp)

    offsets = constant(bias, scale=scale * first[0])
    case = files.convolution(operator, x, tensor, offsets, first, second, window, clamp)
    return Call(case, function, (weight, bias, *_typed(type, first, second)))


def _hybrid(rng, kind, variant, scales, operator, type, format):
    shape, *geometry, _ = _pick(GEOMETRIES, variant)
    window, clamp = windows.resolve(shape, *geometry), _clamp(variant)
    values, axis, zero = _weight(rng, operator, variant, format, 127)
    count = values.shape[axis] if scales == "per_unit" else 1
    scale = np.float32(rng.uniform(1, 1 if kind == "same" else 3, count) / 1000)
    tensor, weight = _encoded(values, axis, zero, format, scale)
    x = rng.standard_normal(shape, np.float32) + (kind == "far")
    if kind == "ties":
        x = np.float32(rng.integers(-254, 255, shape) / 128)
    x[1:2] *= kind != "near_ties"
    bias = rng.standard_normal(values.shape[axis], np.float32)

    def function(x, weight, bias, target):
        y = add_bias(hybrid_convolution(x, weight, window, target, bool(axis)), bias)
        return activate(y, clamp or "none")

    case = files.convolution(
        operator, x, tensor, constant(bias), (None, 0), (None, 0), window, clamp
    )
    return Call(case, function, (weight, bias))
