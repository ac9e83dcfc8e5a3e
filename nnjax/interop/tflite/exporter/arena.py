"""Estimating the tensor arena that tflite-micro needs for a program, with each kernel library.

One end of the arena holds persistent data: a record of each tensor and operator. The other end
holds the activations and the kernels' scratch buffers, which share memory by a greedy plan. Records
have their sizes on a 64-bit host, which also covers a 32-bit board.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nnjax.interop.tflite import variables
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator, TfliteTensor
from nnjax.targets.boards import KERNEL_LIBRARIES, KernelCall, ScratchSizes, round_up

_ALIGNMENT = 16
# The bytes of each kind of persistent record.
_INTERPRETER, _SUBGRAPH, _TENSOR, _IO_TENSOR, _OPERATOR = 768, 64, 24, 160, 256
# Records that are larger than most: with a lookup table of int8 values, or with four gates.
_EXTRA = dict.fromkeys(["ELU", "HARD_SWISH", "LOGISTIC", "QUANTIZE"], 256)
_EXTRA["UNIDIRECTIONAL_SEQUENCE_LSTM"] = 768
_VARIABLE = 6 * _OPERATOR  # its five operators, its handles and its own record
_INT16_SOFTMAX_TABLES = 2 * 1040
# During allocation, the other end holds a record of each operand, and then of each buffer.
_PREPARING, _OPERAND, _PLANNED = 256, 128, 80


class _Allocation(NamedTuple):
    """Memory that is in use from one operator to another, both included."""

    size: int
    first: int
    last: int


def arena_bound(program: Program) -> int:
    """The bytes of arena that are enough with any of the kernels."""
    return max(arena_sizes(program).values())


def arena_sizes(program: Program) -> dict[str, int]:
    """The bytes of arena that are enough with each library of kernels, by its name."""
    if any(operator.name in variables.OPERATORS for operator in program.operators):
        # Each variable is stored apart from the tensors that are read from it and written to it.
        plain, stored = variables.without_variables(program)
        extra = sum(_bytes_of(initial) + _VARIABLE for _, initial in stored) + _VARIABLE
        return {name: size + extra for name, size in arena_sizes(plain).items()}
    persistent = _INTERPRETER + _IO_TENSOR * len(program.inputs + program.outputs)
    persistent += _SUBGRAPH * len(program.subgraphs) + sum(map(_persistent_bytes, program.graphs))
    persistent = round_up(persistent, _ALIGNMENT)
    sizes = {
        name: persistent + _shared_bytes(program, own) for name, own in KERNEL_LIBRARIES.items()
    }
    sizes["cmsis_nn"] += sum(map(_helium_sums_bytes, program.graphs))
    return sizes


def _persistent_bytes(program: Program) -> int:
    return (
        _TENSOR * len(program.tensors)
        + sum(_bytes_of(tensor) for tensor in program.tensors if tensor.is_variable)
        + sum(_record_bytes(program, operator) for operator in program.operators)
    )


def _record_bytes(program: Program, operator: TfliteOperator) -> int:
    y, size = program.tensors[operator.outputs[0]], _OPERATOR + _EXTRA.get(operator.name, 0)
    match operator.name, y.type:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV", _:  # multipliers and shifts
            return size + 2 * _int32_for_each_unit(y)
        case "FULLY_CONNECTED", "int8" | "int16":
            weight = program.tensors[operator.inputs[1]]
            has_multipliers = _scale_count(weight) > 1 or len(y.shape) > 2
            return size + 2 * has_multipliers * _int32_for_each_unit(y)
        case "SOFTMAX", "int16":
            return size + _INT16_SOFTMAX_TABLES
    return size


def _helium_sums_bytes(program: Program) -> int:
    """The bytes in which Helium's int8 FULLY_CONNECTED keeps the sum of each unit's weights."""
    dense = (op for op in program.operators if op.name == "FULLY_CONNECTED")
    outputs = (program.tensors[operator.outputs[0]] for operator in dense)
    return sum(_int32_for_each_unit(y) for y in outputs if y.type == "int8")


def _int32_for_each_unit(y: TfliteTensor) -> int:
    return round_up(4 * y.shape[-1], _ALIGNMENT)


def _shared_bytes(program: Program, scratch: ScratchSizes) -> int:
    steps, activations = _schedule(program)
    requests = [
        (size, step)
        for step, (graph, operator) in enumerate(steps)
        for size in scratch(_kernel_call(graph, operator))
        if size
    ]
    # Another release of the kernels may ask for less scratch memory. Its buffers are then planned
    # in another order, which can leave larger gaps.
    plans = (
        _planned_bytes(
            activations + [_Allocation(size * eighths // 8, step, step) for size, step in requests]
        )
        for eighths in range(9 if requests else 1)
    )
    planning = _PLANNED * (sum(len(graph.tensors) for graph in program.graphs) + len(requests))
    preparing = (_operand_bytes(*step) for step in steps)
    return round_up(max(*plans, _PREPARING + planning + max(preparing, default=0)), _ALIGNMENT)


def _kernel_call(program: Program, operator: TfliteOperator) -> KernelCall:
    x, *weights = (program.tensors[index] for index in operator.inputs[:2])
    x = program.tensors[operator.inputs[2]] if operator.name == "TRANSPOSE_CONV" else x
    y, options = program.tensors[operator.outputs[0]], operator.options
    shape, type = (weights[0].shape, weights[0].type) if weights else ((), None)
    stride = tuple(options.get(f"stride_{axis}", 1) for axis in "hw")
    dilation = tuple(options.get(f"dilation_{axis}_factor", 1) for axis in "hw")
    return KernelCall(operator.name, y.type, x.shape, y.shape, shape, type, stride, dilation)


def _operand_bytes(program: Program, operator: TfliteOperator) -> int:
    """The bytes of the operands' temporary records, with an int32 zero point for each scale."""
    indices = (index for index in operator.inputs + operator.outputs if index != ABSENT)
    return sum(_OPERAND + 4 * _scale_count(program.tensors[index]) for index in indices)


def _scale_count(tensor: TfliteTensor) -> int:
    return 0 if tensor.scales is None else len(tensor.scales)


def _schedule(program: Program) -> tuple[list[tuple[Program, TfliteOperator]], list[_Allocation]]:
    """The operators in order, with a loop's condition and body after it, and the activations."""
    steps: list[tuple[Program, TfliteOperator]] = []
    first: dict[tuple[int, int], int] = {}
    last: dict[tuple[int, int], int] = {}

    def note(times: dict[tuple[int, int], int], graph: int, tensors: Iterable[int]) -> None:
        times.update({(graph, index): len(steps) - 1 for index in tensors})

    def walk(number: int) -> None:
        graph = program.graphs[number]
        note(first, number, graph.inputs)
        note(last, number, graph.inputs)
        for operator in graph.operators:
            steps.append((graph, operator))
            note(first, number, operator.outputs)
            if operator.name == "WHILE":
                walk(operator.options["cond_subgraph_index"])
                walk(operator.options["body_subgraph_index"])
            note(last, number, operator.inputs + operator.outputs)
        note(last, number, graph.outputs)

    walk(0)
    sizes = {key: _bytes_of(program.graphs[key[0]].tensors[key[1]]) for key in sorted(first)}
    return steps, [_Allocation(size, first[key], last[key]) for key, size in sizes.items()]


def _planned_bytes(buffers: Iterable[_Allocation]) -> int:
    """The size of tflite-micro's plan: each buffer, largest first, takes the first gap it fits."""
    aligned = [buffer._replace(size=round_up(buffer.size, _ALIGNMENT)) for buffer in buffers]
    placed: list[tuple[int, _Allocation]] = []
    # Of two with the same size, it places the later one first.
    for buffer in sorted(aligned, key=lambda buffer: buffer.size)[::-1]:
        alive = (
            (start, start + other.size)
            for start, other in placed
            if other.first <= buffer.last and buffer.first <= other.last
        )
        offset = 0
        for start, stop in sorted(alive):
            if start - offset >= buffer.size:
                break
            offset = max(offset, stop)
        placed.append((offset, buffer))
    return max(offset + buffer.size for offset, buffer in placed)


def _bytes_of(tensor: TfliteTensor) -> int:
    return round_up(tensor.size * np.dtype(tensor.type).itemsize, _ALIGNMENT)
