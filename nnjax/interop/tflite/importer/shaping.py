"""Importing the operators that rearrange, select or pad values, and arithmetic on shapes."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.tflite.importer import recurrent
from nnjax.interop.tflite.importer.network import OperatorCall, normalize_axis
from nnjax.interop.tflite.importer.operands import (
    Computed,
    Shape,
    Stored,
    malformed,
    quant_params_of,
    unsupported,
)
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.interop.tflite.weights import stored_values
from nnjax.limits import MAX_POSITIONS, require_max_size

Index = list[int | slice | None]


def reshape(call: OperatorCall) -> Computed:
    is_listed = call.has(1) and len(call.constant(1, "shape").shape) == 1
    sizes = call.integers(1, "shape") if is_listed else call.options["new_shape"]
    size, known = math.prod(call.input_shape), abs(math.prod(sizes)) or 1
    return _reshaped(call, tuple(size // known if n == -1 else n for n in sizes))


def squeeze(call: OperatorCall) -> Computed:
    shape = call.input_shape
    listed = {normalize_axis(axis, len(shape)) for axis in call.options["squeeze_dims"]}
    dropped = listed or {axis for axis, n in enumerate(shape) if n == 1}
    return _reshaped(call, tuple(n for axis, n in enumerate(shape) if axis not in dropped))


def expand_dims(call: OperatorCall) -> Computed:
    shape = call.input_shape
    axis = normalize_axis(call.integers(1, "axis", 1)[0], len(shape) + 1)
    return _reshaped(call, (*shape[:axis], 1, *shape[axis:]))


def transpose(call: OperatorCall) -> Computed:
    x = call.moved_input()
    order = [normalize_axis(axis, len(x.shape)) for axis in call.integers(1, "order", len(x.shape))]
    return call.network.permuted(x, order)


def pad(call: OperatorCall) -> Computed:
    """PAD or PADV2. It stays pending, so that a convolution or pool after it can do it itself."""
    x = call.moved_input()
    padding = _amounts(call, 1, len(x.shape))
    if not any(map(any, padding)):
        return x
    return dataclasses.replace(x, padding=padding, fill=_fill(call) if call.has(2) else 0.0)


def mirror_pad(call: OperatorCall) -> Computed:
    x, network = call.moved_input(), call.network
    edge = int(call.options["mode"] == "reflect")  # which is then not repeated
    for axis, (before, after) in enumerate(_amounts(call, 1, len(x.shape))):
        cells = range(x.shape[axis])
        if max(before, after) > len(cells) - edge:
            raise malformed(f"it mirrors more of axis {axis} than {list(x.shape)} has")
        if before or after:
            runs = cells[edge : edge + before][::-1], cells, cells[::-1][edge : edge + after]
            x = network.joined([network.sliced(x, axis, run) for run in runs if run], axis, x.quant)
    return x


def concatenate(call: OperatorCall) -> Computed:
    parts = call.inputs()
    if call.activation != "none":
        raise unsupported("a fused activation here", "Make it an operator of its own.")
    if call.output.type != "uint8":  # the only type that runtimes rescale
        for x in parts:
            call.require_same_quant(x)
    axis = normalize_axis(call.options["axis"], len(parts[0].shape))
    both = recurrent.bidirectional(call.network, parts, axis)
    return both or call.network.joined(parts, axis, call.result)


def pack(call: OperatorCall) -> Computed:
    parts = call.inputs()
    axis = normalize_axis(call.options["axis"], len(parts[0].shape) + 1)
    for x in parts:
        call.require_same_quant(x)
    parts = [x.reshaped((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return call.network.joined(parts, axis, call.result) if len(parts) > 1 else parts[0]


def unpack(call: OperatorCall) -> Computed:
    """One output of UNPACK. Its position is the option `part`, of a number of `parts`."""
    axis = normalize_axis(call.options["axis"], len(call.input_shape))
    if call.input_shape[axis] != call.options["parts"]:
        raise malformed(f"its outputs do not fit axis {axis} of {list(call.input_shape)}")
    return _sliced(call, [*[slice(None)] * axis, call.options["part"]])


def split(call: OperatorCall) -> Computed:
    """One output of SPLIT, as for `unpack`."""
    x, count = call.input(1), call.options["parts"]
    axis = normalize_axis(call.integers(0, "axis", 1)[0], len(x.shape))
    return _part(call, x, axis, [x.shape[axis] // count] * count)


def split_by_sizes(call: OperatorCall) -> Computed:
    """One output of SPLIT_V, as for `unpack`."""
    x, sizes = call.input(), call.constant(1, "sizes").integers().ravel().tolist()
    axis = normalize_axis(call.integers(2, "axis", 1)[0], len(x.shape))
    rest = x.shape[axis] - sum(sizes) - 1
    return _part(call, x, axis, [rest if n == -1 else n for n in sizes])


def tile(call: OperatorCall) -> Computed:
    x = call.moved_input()
    return _tiled(call, x, call.integers(1, "multiples", len(x.shape)))


def broadcast_to(call: OperatorCall) -> Computed:
    x, shape = call.moved_input(), call.integers(1, "shape")
    x = x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape)
    if len(shape) != len(x.shape) or any(
        n not in (1, m) for n, m in zip(x.shape, shape, strict=True)
    ):
        raise malformed(f"it broadcasts {list(x.shape)} to {shape}")
    return _tiled(call, x, [m // n for n, m in zip(x.shape, shape, strict=True)])


def depth_to_space(call: OperatorCall) -> Computed:
    return call.network.add(
        nn.DepthToSpace((call.options["block_size"],) * 2), [call.moved_input()]
    )


def space_to_depth(call: OperatorCall) -> Computed:
    x = _in_blocks(call.moved_input(), [call.options["block_size"]] * 2, rank=4)
    y = call.network.permuted(x, (0, 1, 3, 2, 4, 5))
    return y.reshaped((*y.shape[:3], math.prod(y.shape[3:])))


def space_to_batch(call: OperatorCall) -> Computed:
    """SPACE_TO_BATCH_ND, which converters put before a dilated convolution."""
    x, block = call.moved_input(), call.integers(1, "block")
    padding = ((0, 0), *_amounts(call, 2, len(block)), (0, 0))
    if len(padding) == len(x.shape) and any(map(any, padding)):
        x = call.network.padded(dataclasses.replace(x, padding=padding))
    x, rank = _in_blocks(x, block, len(padding)), len(block)
    y = call.network.permuted(x, [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)])
    return y.reshaped((math.prod(y.shape[: rank + 1]), *y.shape[rank + 1 :]))


def batch_to_space(call: OperatorCall) -> Computed:
    x, block = call.moved_input(), call.integers(1, "block")
    rank, cells = len(block), math.prod(block)
    if min(block, default=0) < 1 or len(x.shape) != rank + 2 or x.shape[0] % cells:
        raise malformed(f"a block of {block} does not fit {list(x.shape)}")
    pairs = (own for axis in range(rank) for own in (rank + 1 + axis, axis))
    blocks = x.reshaped((*block, x.shape[0] // cells, *x.shape[1:]))
    y = call.network.permuted(blocks, [rank, *pairs, 2 * rank + 1])
    lengths = (n * size for n, size in zip(x.shape[1:-1], block, strict=True))
    y = y.reshaped((y.shape[0], *lengths, y.shape[-1]))
    for axis, (before, after) in enumerate(_amounts(call, 2, rank), 1):
        y = call.network.sliced(y, axis, range(before, y.shape[axis] - after))
    return y


def fill(call: OperatorCall) -> Stored:
    value = call.constant(1, "value")
    if value.tensor.size != 1:
        raise malformed(f"its value has shape {list(value.shape)}")
    return _repeated(call, tuple(call.integers(0, "shape")), stored_values(value.tensor).item())


def zeros_like(call: OperatorCall) -> Stored:
    return _repeated(call, call.input_shape, 0)


def slice_by_size(call: OperatorCall) -> Computed:
    shape = call.input_shape
    begins, sizes = (call.integers(i, role, len(shape)) for i, role in [(1, "start"), (2, "size")])
    ends = [
        n if size == -1 else at + size for at, size, n in zip(begins, sizes, shape, strict=True)
    ]
    if not all(0 <= at < end <= n for at, end, n in zip(begins, ends, shape, strict=True)):
        raise malformed(f"it cuts from {begins} to {ends} out of {list(shape)}")
    return _sliced(call, list(map(slice, begins, ends)))


def strided_slice(call: OperatorCall) -> Computed:
    return _sliced(call, _strided_index(call, call.input_shape))


def shape_arithmetic(operator: str, call: OperatorCall) -> Stored:
    """Evaluate an operator on shapes, such as converters leave before a RESHAPE."""
    try:
        with np.errstate(all="raise"):
            values = np.asarray(SHAPE_OPERATORS[operator](call), np.int64)
    except NnjaxError:
        raise
    except (ArithmeticError, IndexError, ValueError) as error:
        raise malformed(f"its operands do not fit ({error})") from None
    return Stored(TfliteTensor("a computed shape", values.shape, "int64", values))


def _amounts(call: OperatorCall, index: int, rank: int) -> tuple[tuple[int, int], ...]:
    """A constant operand that gives the cells before and after each of `rank` axes."""
    amounts = call.integers(index, "padding", 2 * rank)
    if min(amounts, default=0) < 0:
        raise malformed(f"its padding is {amounts}")
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))


def _fill(call: OperatorCall) -> float:
    """The real value that a PADV2 pads with, or minus infinity if no value is less."""
    value = call.constant(2, "value")
    call.require_same_quant(value)
    if value.tensor.data is None or value.tensor.data.size != 1:
        raise malformed(f"its value has shape {list(value.shape)}")
    stored, quant = value.tensor.data.item(), value.quant
    is_least = stored == np.iinfo(quant.dtype).min != quant.zero_point if quant else stored < -1e38
    return -math.inf if is_least else value.real_values().item()


def _part(call: OperatorCall, x: Computed, axis: int, sizes: list[int]) -> Computed:
    call.require_same_quant(x)
    if len(sizes) != call.options["parts"] or min(sizes) < 0 or sum(sizes) != x.shape[axis]:
        raise malformed(f"its outputs do not fit axis {axis} of {list(x.shape)}")
    edges, part = [0, *itertools.accumulate(sizes)], call.options["part"]
    return call.network.sliced(x, axis, range(edges[part], edges[part + 1]))


def _tiled(call: OperatorCall, x: Computed, multiples: list[int]) -> Computed:
    """Repeat each axis as a whole, by upsampling a new axis before it."""
    for axis, count in enumerate(multiples):
        if count != 1:
            before, (length, *after) = x.shape[:axis], x.shape[axis:]
            cells = (*(before[:1] or (1,)), math.prod(before[1:]), 1, length * math.prod(after))
            y = call.network.add(nn.Upsample((1, count)), [x.reshaped(cells)], result=x.quant)
            x = y.reshaped((*before, length * count, *after))
    return x


def _in_blocks(x: Computed, block: list[int], rank: int) -> Computed:
    """`x` with each axis between batch and channels as two: the blocks, and the cells in one."""
    lengths = x.shape[1:-1]
    fits = len(x.shape) == rank and min(block, default=0) > 0
    if not fits or any(n % size for n, size in zip(lengths, block, strict=True)):
        raise malformed(f"a block of {block} does not fit {list(x.shape)}")
    pairs = (own for n, size in zip(lengths, block, strict=True) for own in (n // size, size))
    return x.reshaped((x.shape[0], *pairs, x.shape[-1]))


def _repeated(call: OperatorCall, shape: Shape, value: float) -> Stored:
    """The output as a constant that holds one value."""
    quant_params_of(call.output)  # for its refusals
    if min(shape, default=1) < 1:
        raise malformed(f"its output would have shape {list(shape)}")
    require_max_size("its output", shape, MAX_POSITIONS)
    data = np.full(shape, value).astype(call.output.type)
    return Stored(dataclasses.replace(call.output, shape=shape, data=data, sparsity=None))


def _strided_index(call: OperatorCall, shape: Shape) -> Index:
    """The NumPy index that selects what a STRIDED_SLICE does, with an entry for every axis."""
    options, begins = call.options, call.integers(1, "start")
    ends, strides = (call.integers(i, role, len(begins)) for i, role in [(2, "end"), (3, "step")])

    def is_set(mask: str, position: int) -> bool:
        return bool(options[f"{mask}_mask"] >> position & 1)

    named = [i for i in range(len(begins)) if not (is_set("ellipsis", i) or is_set("new_axis", i))]
    if len(named) > len(shape) or 0 in strides or options["ellipsis_mask"].bit_count() > 1:
        raise malformed(f"it cannot slice {list(shape)} from {begins} to {ends} by {strides}")
    index: Index = []
    others: Index = [slice(None)] * (len(shape) - len(named))
    for i, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        if is_set("ellipsis", i):
            index, others = index + others, []
        elif is_set("new_axis", i):
            index.append(None)
        elif is_set("shrink_axis", i):
            length = shape[len(index) - index.count(None)]
            index.append(normalize_axis(0 if is_set("begin", i) else begin, length))
        else:
            stop = None if is_set("end", i) else end + begin * options["offset"]
            index.append(slice(None if is_set("begin", i) else begin, stop, stride))
    return index + others


def _sliced(call: OperatorCall, index: Index) -> Computed:
    x = call.moved_input(reversed=True)
    index = index + [slice(None)] * (len(x.shape) - len(index) + index.count(None))
    entries = zip(x.shape, (at for at in index if at is not None), strict=True)
    kept = [range(n)[at] if isinstance(at, slice) else range(at, at + 1) for n, at in entries]
    if last := recurrent.last_step(call.network, x, kept):
        x = last
    else:
        x = dataclasses.replace(call, operands=[x]).input()  # does any pending reversal
        for axis, part in enumerate(kept):
            x = call.network.sliced(x, axis, part)
    sizes = iter(x.shape)
    each = [(at, 1 if at is None else next(sizes)) for at in index]
    return x.reshaped(tuple(n for at, n in each if not isinstance(at, int)))


def _reshaped(call: OperatorCall, shape: Shape) -> Computed:
    x = call.moved_input(padded=True)
    if math.prod(shape) != math.prod(x.padded_shape) or min(shape, default=1) < 1:
        raise malformed(f"it takes shape {list(x.padded_shape)} to {list(shape)}")
    if not x.padding:
        return x.reshaped(shape)
    # Keep the padding pending: a 1-D convolution gains its second axis only after its PAD.
    axes = [(n, pad) for n, pad in zip(x.shape, x.padding, strict=True) if n + sum(pad) > 1]
    if [n + sum(pad) for n, pad in axes] != [n for n in shape if n > 1]:
        return call.input().reshaped(shape)
    kept = iter(axes)
    sizes, padding = zip(*(next(kept) if n > 1 else (1, (0, 0)) for n in shape), strict=True)
    return dataclasses.replace(x, shape=sizes, padding=padding)


def _shape_operands(call: OperatorCall) -> list[np.ndarray]:
    indices = range(max(len(call.operands), 1))
    arrays = (np.array(call.integers(i, "operand"), np.int64) for i in indices)
    return [array.reshape(call.constant(i, "operand").shape) for i, array in enumerate(arrays)]


def _slice_of_shape(call: OperatorCall) -> np.ndarray:
    x = _shape_operands(call)[0]
    return x[tuple(_strided_index(call, x.shape))]


def _reduce_prod(call: OperatorCall) -> np.ndarray:
    x, axes = _shape_operands(call)
    return x.prod(tuple(axes.ravel().tolist()), keepdims=call.options["keep_dims"])


def _pair(function: Callable[..., np.ndarray]) -> Callable[[OperatorCall], np.ndarray]:
    return lambda call: function(_shape_operands(call)[0], _shape_operands(call)[1])


SHAPE_OPERATORS: dict[str, Callable[[OperatorCall], np.ndarray | tuple[int, ...]]] = {
    "SHAPE": lambda call: call.input_shape,
    "RANK": lambda call: np.array(len(call.input_shape)),
    "STRIDED_SLICE": _slice_of_shape,
    "REDUCE_PROD": _reduce_prod,
    "PACK": lambda call: np.stack(_shape_operands(call), call.options["axis"]),
    "CONCATENATION": lambda call: np.concatenate(_shape_operands(call), call.options["axis"]),
    "GATHER": lambda call: _pair(lambda x, at: x.take(at, call.options["axis"]))(call),
    "ADD": _pair(np.add),
    "SUB": _pair(np.subtract),
    "MUL": _pair(np.multiply),
    "FLOOR_DIV": _pair(np.floor_divide),
    "FLOOR_MOD": _pair(np.remainder),
    "MAXIMUM": _pair(np.maximum),
    "MINIMUM": _pair(np.minimum),
    "UNPACK": lambda call: _shape_operands(call)[0].take(
        call.options["part"], call.options["axis"]
    ),
    "RESHAPE": _pair(lambda x, shape: x.reshape(shape.ravel())),
    "EXPAND_DIMS": _pair(lambda x, axis: np.expand_dims(x, axis.item())),
}
