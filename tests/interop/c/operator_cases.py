"""Random operators with weights or windows, their results by NumPy, and a program that runs them.

Every buffer is an array of its own, so that AddressSanitizer guards its ends. An output that may
overlap an input does so as far as it is allowed.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nnjax.interop.c import library, memory
from nnjax.interop.c.ir import Buffer, Call, Code, ConstantArray, Function, Memory
from nnjax.interop.c.operation import Operand, Operation, activation_range, quantize_multiplier
from nnjax.interop.c.operators import OPERATORS
from nnjax.interop.c.source import to_source
from nnjax.interop.tflite.schema import TfliteTensor

ACTIVATIONS = ["none", "none", "relu", "relu6"]


class Case(NamedTuple):
    call: Call
    inputs: dict  # the values of each buffer
    output: Buffer
    expected: np.ndarray
    description: str


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def activations(rng, shape, dtype, scale=None):
    """An operand in a buffer, and random values for it, which include the ends of its type."""
    buffer = Buffer.new("x", dtype, int(np.prod(shape)))
    if dtype == "float32":
        return Operand(TfliteTensor("x", shape), buffer), rng.normal(size=shape).astype(dtype)
    ends = np.iinfo(dtype)
    values = (rng.uniform(-1.1, 1.1, shape) * ends.max).clip(ends.min, ends.max).astype(dtype)
    zero_point = 0 if dtype == "int16" else pick(rng, -128, -128, rng.integers(-128, 128))
    scales = np.float32([scale or pick(rng, 4 / (ends.max + 1), rng.uniform(2, 9) / ends.max)])
    tensor = TfliteTensor("x", shape, dtype, None, scales, np.array([zero_point]))
    return Operand(tensor, buffer), values


def constant(shape, type, data, scales=None):
    return Operand(TfliteTensor("w", shape, type, data, scales), ConstantArray("w", data))


def times(x, real):
    """gemmlowp's multiplication: a doubling high multiply, and a shift with ties away from 0."""
    multiplier, shift = (part.astype(np.int64) for part in quantize_multiplier(real))
    high = ((x << np.maximum(shift, 0)).astype(np.int32) * multiplier + 2**30) >> 31
    right = np.maximum(-shift, 0)
    return np.sign(high) * ((np.abs(high) + (1 << right >> 1)) >> right)


def times_reduced(x, real):
    multiplier, shift = (part.astype(np.int64) for part in quantize_multiplier(real))
    reduced = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1)
    return (x * reduced + (1 << (14 - shift))) >> (15 - shift)


def clamped(steps, y, activation):
    return np.clip(steps + y.zero_point, *activation_range(activation, y)).astype(y.dtype)


def added(a, a_values, b, b_values, y, activation):
    if y.dtype == "float32":
        return clamped(a_values + b_values, y, activation)
    bits, common = 20 if y.dtype == "int8" else 15, 2 * max(a.scale, b.scale)
    terms = [
        times((values.astype(np.int64) - x.zero_point) << bits, x.scale / common)
        for x, values in [(a, a_values), (b, b_values)]
    ]
    return clamped(times(sum(terms), common / (y.scale * 2**bits)), y, activation)


def windows(x, size, options, fill):
    """The taps of every window, as (batch, row, column, tap row, tap column, channel)."""
    edges, steps = [], []
    for name, length, taps, (before, after) in zip(
        "hw", x.shape[1:3], size, options.get("edges", [(0, 0)] * 2), strict=True
    ):
        stride, dilation = options[f"stride_{name}"], options.get(f"dilation_{name}_factor", 1)
        span, length = (taps - 1) * dilation + 1, length + before + after
        same = max((-(-length // stride) - 1) * stride + span - length, 0)
        same *= options["padding"] == "same"
        edges.append((before + same // 2, after + same - same // 2))
        starts = np.arange(0, length + same - span + 1, stride)
        steps.append(starts[:, None] + dilation * np.arange(taps))
    x = np.pad(x, [(0, 0), *edges, (0, 0)], constant_values=fill)
    return x[:, steps[0][:, None, :, None], steps[1][None, :, None, :]]


def random_window(rng, channels, is_pool=False):
    size = pick(rng, (1, 1), (3, 3), (3, 3), (1, 5), tuple(rng.integers(1, 5, 2).tolist()))
    options = {"padding": pick(rng, "same", "valid")}
    shape = [pick(rng, 1, 1, 2)]
    for name, taps in zip("hw", size, strict=True):
        dilation = 1 if is_pool else pick(rng, 1, 1, 1, 2)
        options |= {f"stride_{name}": pick(rng, 1, 1, 2, 3), f"dilation_{name}_factor": dilation}
        least = (taps - 1) * dilation + 1 if options["padding"] == "valid" else 1
        shape.append(least + pick(rng, 0, 1, 4, 6))
    if not is_pool and rng.random() < 0.25:
        options["edges"] = rng.integers(0, 4, (2, 2)).tolist()
    return (*shape, channels), size, options


def random_weights(rng, shape, format, pruning):
    """Weights with their units first, as an array of the stored values."""
    most = {"int8": 128, "int4": 8}.get(format)
    values = rng.integers(-most, most, shape) if most else rng.normal(size=shape)
    values = values.reshape(shape[0], -1)
    if pruning:
        blocks = rng.random(values.shape) < pick(rng, 0.02, 0.12)
        units, inputs = np.indices(values.shape)
        values = values * blocks[units // pruning[0], inputs // pruning[1]]
    return values.reshape(shape).astype(np.int8 if most else jnp.dtype(format))


def layer_case(rng, name, dtype, format, pruning=None):
    """A FULLY_CONNECTED or one of the convolutions, perhaps with a fused table and ADD."""
    channels, groups = pick(rng, 1, 3, 4, 8, 13, 20), 1
    units = pick(rng, 16, 32, 37) if pruning else pick(rng, 1, 3, 4, 10, 16, 23)
    if name == "FULLY_CONNECTED":
        channels = pick(rng, 70, 300, 601) if pruning else pick(rng, channels, 64, 130)
        shape, size = (1, 1, pick(rng, 1, 1, 4, 7), channels), (1, 1)
        options = {"padding": "valid", "stride_h": 1, "stride_w": 1}
    else:
        channels += 40 * bool(pruning)
        if name == "DEPTHWISE_CONV_2D":
            channels = pick(rng, channels, 8, 38)
            groups, units = channels, channels * pick(rng, 1, 1, 1, 3)
        elif name == "CONV_2D":
            groups = pick(rng, 1, 1, 1, 2)
            channels, units = channels * groups, units * groups
        shape, size, options = random_window(rng, channels)
    x, inputs = activations(rng, shape, dtype)
    values = random_weights(rng, (units, *size, channels // groups), format, pruning)

    exact = np.float64 if dtype == "float32" else np.int64
    centered, kernel = inputs.astype(exact) - x.zero_point, values.astype(exact)
    if name == "TRANSPOSE_CONV":
        sums, whole, options = transposed(rng, centered, kernel, options)
    else:
        taps = windows(centered, size, options, 0)
        taps = taps.reshape(*taps.shape[:-1], groups, -1)
        by_group = kernel.reshape(groups, -1, *kernel.shape[1:])
        sums = np.einsum("nhwijgc,guijc->nhwgu", taps, by_group).reshape(*taps.shape[:3], units)

    scales = None
    if format in ("int8", "int4"):
        scales = np.float32(pick(rng, [2.0**-6], rng.uniform(0.005, 0.02, units)))
    spread = max(sums.std(), 1)
    biases = rng.normal(size=units) * spread
    biases = biases.astype({"int8": np.int32, "int16": np.int64}.get(dtype, dtype))
    activation = pick(rng, *ACTIVATIONS)
    if dtype == "float32":
        y, _ = activations(rng, sums.shape, dtype)
        expected = clamped(sums * (1 if scales is None else scales) + biases, y, activation)
    else:
        # A power of two makes many ties, and the least scales give multipliers above one.
        fitting = 2.0 ** np.round(np.log2(spread * x.scale * 2**-6 * 3 / np.iinfo(dtype).max))
        scale = pick(rng, *[fitting] * 4, fitting * 1.3, max(fitting / 40, x.scale / 200))
        y, _ = activations(rng, sums.shape, dtype, scale)
        if dtype == "int8" and len(scales) > 1 and rng.random() < 0.3:  # a unit that has died
            scales[0], biases[0] = scales[0] * 2**-16, pick(rng, 1, -1) * (2**31 - 2**25)
        rule = times if dtype == "int8" else times_reduced
        steps = rule(sums + biases, x.scale * scales.astype(np.float64) / y.scale)
        expected = clamped(steps, y, activation)

    stored = {"FULLY_CONNECTED": values[:, 0, 0], "DEPTHWISE_CONV_2D": values.swapaxes(0, 3)}
    stored = stored.get(name, values)
    data = stored
    if format == "int4":
        low, high = np.append(stored, np.zeros(stored.size % 2, np.int8)).reshape(-1, 2).T
        data = (low & 15 | high << 4).view(np.uint8)
    operands = [x, constant(stored.shape, format, data, scales), constant((units,), "", biases)]
    given = {x.buffer: inputs}
    if dtype == "int8" and expected.size % 3 == 0:
        table = np.random.default_rng(expected.size).permutation(256).astype(np.int8)
        options |= {"before_table": (y.tensor, activation), "table": table}
        expected, activation = table[expected.astype(int) + 128], "none"
    if name == "TRANSPOSE_CONV":
        operands = [constant((4,), "int32", np.int32(whole)), operands[1], x, operands[2]]
    elif name != "DEPTHWISE_CONV_2D" and rng.random() < 0.3:
        options["before_add"], activation = (y.tensor, activation), pick(rng, *ACTIVATIONS)
        other, others = activations(rng, y.shape, dtype, y.scale * pick(rng, 1, 0.3, 1.7))
        own, (y, _) = y, activations(rng, y.shape, dtype, y.scale * pick(rng, 2, 1.5))
        expected = added(own, expected, other, others, y, activation)
        operands.append(other)
        given[other.buffer] = others
    return case_of(name, operands, y, options, activation, given, expected)


def transposed(rng, x, kernel, options):
    """The sums of a transposed convolution, its whole shape, and options that may crop it."""
    (batch, *lengths, _), (units, *size, _) = x.shape, kernel.shape
    strides = np.array([options["stride_h"], options["stride_w"]])
    reach = (np.array(lengths) - 1) * strides + 1
    sums = np.zeros((batch, *(reach + size - 1), units), x.dtype)
    for i, j in np.ndindex(*size):
        place = sums[:, i : i + reach[0] : strides[0], j : j + reach[1] : strides[1]]
        place += x @ kernel[:, i, j].T
    starts = rng.integers(0, np.minimum(sums.shape[1:3], 4))
    kept = np.maximum(sums.shape[1:3] - starts - rng.integers(0, 3, 2), 1)
    cropped = sums[:, starts[0] :, starts[1] :][:, : kept[0], : kept[1]]
    return cropped, sums.shape, options | {"crop": (starts.tolist(), kept.tolist())}


def pool_case(rng, name, dtype):
    shape, size, options = random_window(rng, pick(rng, 1, 4, 7, 16), is_pool=True)
    x, inputs = activations(rng, shape, dtype)
    taps = windows(inputs.astype(np.float64), size, options, np.nan)
    result = (np.nanmax if name == "MAX_POOL_2D" else np.nanmean)(taps, (3, 4))
    result = result if dtype == "float32" else np.sign(result) * np.floor(np.abs(result) + 0.5)
    tensor = dataclasses.replace(x.tensor, shape=result.shape)
    y, activation = Operand(tensor, Buffer.new("y", dtype, result.size)), pick(rng, *ACTIVATIONS)
    expected = clamped(result - y.zero_point, y, activation)
    options |= {"filter_height": size[0], "filter_width": size[1]}
    return case_of(name, [x], y, options, activation, {x.buffer: inputs}, expected)


def add_case(rng):
    (a, first), (b, second), (y, _) = (activations(rng, (501,), "int8") for _ in range(3))
    activation, given = pick(rng, *ACTIVATIONS), {a.buffer: first, b.buffer: second}
    expected = added(a, first, b, second, y, activation)
    return case_of("RESIDUAL_ADD", [a, b], y, {}, activation, given, expected)


def case_of(name, operands, y, options, activation, given, expected):
    options = options | {"fused_activation_function": activation}
    (call,) = OPERATORS[name](Operation(name, tuple(operands), (y,), options))
    shapes = [(x.dtype, x.shape) for x in operands]
    return Case(call, given, y.buffer, expected, f"{name} {shapes} {options}")


def program_of(cases):
    """The files of a program that reads each case's inputs and writes its output."""
    steps = [step for number, case in enumerate(cases) for step in steps_of(case, number)]
    functions = [Function("run", [], steps, "")]
    include = '#include "board.h"\ntypedef int cases_arena_t;'
    source = to_source("cases", functions, memory.plan(functions), [], "", include).text
    return {"cases.c": source + "int main(void) { return cases_run(0); }\n"}


def steps_of(case, number):
    buffers = [own for own in case.call.arguments if isinstance(own, Buffer)]
    places = {own: (f"buffer_{number}_{at}", 0) for at, own in enumerate(buffers)}
    for overlap in case.call.overlaps[number % 2 :][:1]:
        places[overlap.input] = places[overlap.output][0], overlap.before // overlap.output.itemsize
    for name in dict.fromkeys(name for name, _ in places.values()):
        sharing = {own: start for own, (array, start) in places.items() if array == name}
        size = max(start + own.size for own, start in sharing.items())
        type = library.C_TYPES[next(iter(sharing)).dtype]
        yield Code(f"static {type} {name}[{size}] NNJAX_ALIGNED_TO(4);")

    def placed(own):
        if not isinstance(own, Buffer):
            return own
        name, start = places[own]
        return Buffer(Memory(name, 0, "argument"), own.dtype, own.size, start * own.itemsize)

    for own in case.inputs:
        yield Code(f"board_read({{}}, {own.nbytes});", [placed(own)])
    yield Call(case.call.kernel, list(map(placed, case.call.arguments)))
    yield Code(f"board_write({{}}, {case.output.nbytes});", [placed(case.output)])
