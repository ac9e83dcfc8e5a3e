"""Finding the lookup tables in a file that nnjax wrote, to import each as the function it holds.

A table is several operators. The name of its output says which function it computes, and that is
believed only if exporting that function gives the very same operators and constants.
"""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.operators import InFile
from nnjax.interop.tflite.importer.operands import quant_params_of
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator
from nnjax.ops.activations import ACTIVATIONS, ROW_ACTIVATIONS
from nnjax.ops.integer import formulas
from nnjax.ops.integer.tables import Pointwise

LOOKUP_TABLE = "lookup table"  # in place of an operator's name

_ROLE = re.compile(r"(?:^|/)table\((\w+)(?:, (-?[\d.]+(?:e[-+]\d+)?))?\)(?::\d+)?$")
Producers = Mapping[int, TfliteOperator]


def fuse_tables(program: Program) -> Program:
    """The program with each table's last operator replaced by one that reads the table's input."""
    producers = _producers(program)
    operators = tuple(_as_table(program, producers, op) or op for op in program.operators)
    return dataclasses.replace(program, operators=operators)


def _as_table(
    program: Program, producers: Producers, last: TfliteOperator
) -> TfliteOperator | None:
    if len(last.outputs) != 1 or not (found := _ROLE.search(program.tensors[last.outputs[0]].name)):
        return None
    try:
        function = Pointwise(found[1], float(found[2])) if found[2] else Pointwise(found[1])
        # An 8-bit table is GATHER, ADD unless it is unsigned, and CAST; an int16 one ADD, MUL, SUB.
        first = last
        for _ in range(1 + (program.tensors[last.outputs[0]].type != "uint8")):
            first = producers[next(at for at in reversed(first.inputs) if at in producers)]
        start, (end,) = first.inputs[0], last.outputs
    except (StopIteration, IndexError, ValueError):
        return None
    is_known = function.name in (*ACTIVATIONS, "power") and function.name not in ROW_ACTIVATIONS
    if is_known and math.isfinite(function.parameter) and start != ABSENT:
        targets = ("tflm", "litert") if program.tensors[end].type == "int16" else ("litert",)
        if any(_is_table(program, producers, start, end, function, own) for own in targets):
            return TfliteOperator(LOOKUP_TABLE, (start,), (end,), {"function": function})
    return None


def _is_table(
    program: Program, producers: Producers, start: int, end: int, function: Pointwise, target: str
) -> bool:
    """Whether the operators from tensor `start` to `end` are a target's table for `function`."""
    builder = ProgramBuilder("tflite", target)
    try:
        quant, output = (quant_params_of(program.tensors[at]) for at in (start, end))
        if not quant or not output or quant.dtype != output.dtype:
            return False
        x = builder.new_tensor(program.tensors[end].shape, quant)
        own = builder.finish([x], [formulas.by_table(InFile(builder), function, x, output)])
    except NnjaxError:
        return False
    own_producers = _producers(own)

    def is_same(index: int, own_index: int) -> bool:
        if own_index == own.inputs[0] or index == ABSENT:
            return index == start
        a, b = program.tensors[index], own.tensors[own_index]
        fields = ("type", "shape", "data", "scales", "zero_points")
        if not all(np.array_equal(getattr(a, field), getattr(b, field)) for field in fields):
            return False
        if own_index not in own_producers or index not in producers:
            return b.data is not None
        op, wanted = producers[index], own_producers[own_index]
        has_options = all(op.options.get(name) == value for name, value in wanted.options.items())
        is_alike = has_options and (op.name, len(op.inputs)) == (wanted.name, len(wanted.inputs))
        return is_alike and all(map(is_same, op.inputs, wanted.inputs))

    return is_same(end, own.outputs[0])


def _producers(program: Program) -> Producers:
    return {index: operator for operator in program.operators for index in operator.outputs}
