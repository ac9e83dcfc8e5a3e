"""How much working memory tflite-micro needs for a program."""

import re

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.program import Program
from nnjax.interop.tflite.runtimes import Job, run_files

_FIXED, _PER_TENSOR, _PER_OPERATOR, _PER_SCALE = 4096, 256, 512, 8


def arena_bound(program: Program) -> int:
    """Enough even if no two tensors share memory."""
    total = _FIXED + _PER_OPERATOR * len(program.operators)
    for tensor in program.tensors:
        total += _PER_TENSOR
        if tensor.data is None:
            total += tensor.size * np.dtype(tensor.type).itemsize
    for operator in program.operators:
        output = program.tensors[operator.outputs[0]]
        # Multipliers for each unit, and scratch: sums, an LSTM's gates, or int4 unpacked.
        total += _PER_SCALE * output.shape[-1]
        total += {"MEAN": 4, "UNIDIRECTIONAL_SEQUENCE_LSTM": 16}.get(operator.name, 0) * output.size
        weights = (program.tensors[place] for place in operator.inputs[1:2])
        total += sum(weight.size for weight in weights if weight.type == "int4")
    return _rounded(total)


def measured_arena(program: Program, content: bytes) -> int:
    """A size in which tflite-micro has run the file, close to the least."""
    tensors = (program.tensors[place] for place in program.inputs)
    jobs = [Job(content, [np.zeros((1, *tensor.shape), tensor.type) for tensor in tensors])]
    bound = arena_bound(program)
    used = re.search(r"allocation total (\d+) bytes", run_files("tflm", jobs, bound).log)
    size = _rounded(int(used[1]) + 256) if used else bound
    while size < bound:
        try:
            run_files("tflm", jobs, size)
            return size
        except NnjaxError:  # planning can take more than the plan does
            size = _rounded(size + size // 4)
    return bound


def _rounded(size: int) -> int:
    return size + -size % 16
