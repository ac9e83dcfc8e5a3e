"""What exporting a streaming model adds: checks of its state, variables, and runs to verify on."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from nnjax.compress.calibration import Samples
from nnjax.errors import NnjaxError
from nnjax.graph.streaming.model import initial_state, streaming
from nnjax.interop.tflite.interface import interface_for, with_interface
from nnjax.interop.tflite.schema import Program, TfliteOperator, TfliteTensor
from nnjax.interop.tflite.variables import is_stored_alike, with_variables
from nnjax.nn.inputs import Example
from nnjax.nn.interface import Interface
from nnjax.nn.layers.elementwise import Activation
from nnjax.nn.model import Model
from nnjax.ops.masks import input_masks, zero_padding

_MOST_CALLS, _RANDOM_SEQUENCES = 4096, 8


def require_matching_state(step: Model, program: Program) -> None:
    """Raise unless a caller can copy each state output to its input as it is."""
    count = len(step.task.initial_state)
    for pair in zip(program.inputs[::-1][:count], program.outputs[::-1], strict=False):
        if not is_stored_alike(*(program.tensors[index] for index in pair)):
            raise NnjaxError(
                "the step's state would leave with another type or scale than it enters with. "
                "Quantise the model first, and then make it stream."
            )


def program_with_variables(
    model: Model, lower: Callable[[Model], Program]
) -> tuple[Model, Program]:
    """The step of a model from a file with variables, and a program that has them again."""
    step, state = streaming(model)
    task = dataclasses.replace(model.task, variables=(), initial_state=(), delays=())
    program = lower(dataclasses.replace(step, task=task))
    if not model.task.delays:
        program = _without_axis_of_calls(program)
    names = [*model.task.variables, *(f"state_{i}" for i in range(len(state)))][: len(state)]
    step = dataclasses.replace(step, task=dataclasses.replace(step.task, variables=tuple(names)))
    program = with_variables(program, names, [np.asarray(part) for part in state])
    return step, with_interface(program, model.interface) if model.interface else program


def _without_axis_of_calls(program: Program) -> Program:
    """The first output in the shape of one call, as the imported file gave it."""
    (index, *others), size = program.outputs, len(program.tensors)
    y = program.tensors[index]
    shape = y.shape[:1] + y.shape[2:]
    sizes = TfliteTensor(f"{y.name}/shape", (len(shape),), "int32", np.array(shape, np.int32))
    stacked = dataclasses.replace(y, name=f"{y.name}/stacked")
    tensors = *program.tensors[:index], stacked, *program.tensors[index + 1 :]
    return dataclasses.replace(
        program,
        tensors=(*tensors, sizes, dataclasses.replace(y, shape=shape)),
        operators=(*program.operators, TfliteOperator("RESHAPE", (index, size), (size + 1,))),
        outputs=(size + 1, *others),
    )


def sequences_from(step: Model, data: Any, random: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Whole sequences to verify on: some of `data`, or else the `random` inputs in a row."""
    count = len(step.example.arrays) - len(step.task.initial_state)
    hop = step.example.arrays[0].shape[1]
    if data is None:
        return [
            x.reshape(_RANDOM_SEQUENCES, -1, *x.shape[2:])
            if x.shape[1:2] == (hop,)
            else x[:_RANDOM_SEQUENCES]
            for x in random[:count]
        ]
    if not isinstance(data, Samples):
        given = data[:count] if type(data) is tuple else data
        data = Samples.of(given, None, _with_inputs_of(step, count), "verify")
    length = jax.tree.leaves(data.inputs)[0].shape[1]
    if length < hop:
        raise NnjaxError(f"verify: the sequences have {length} steps. Give at least {hop}.")
    most = math.ceil(_MOST_CALLS / (length // hop))
    rows = np.linspace(0, data.count - 1, min(data.count, most)).astype(int)
    inputs, mask = jax.tree.map(lambda x: np.asarray(x[rows]), (data.inputs, data.mask))
    return list(map(np.asarray, jax.tree.leaves(zero_padding(inputs, input_masks(inputs, mask)))))


def _with_inputs_of(step: Model, count: int) -> Model:
    """A stand-in to check data against. The step's own network cannot run without its state."""
    names = interface_for(step).input_keys()[:count]
    example, interface = Example.of(step.example.arrays[:count]), Interface(tuple(names), ())
    return Model(Activation("none"), {}, {}, example, interface=interface)


def consecutive_calls(
    step: Model, sequences: Sequence[np.ndarray], target: str
) -> tuple[np.ndarray, ...]:
    """The inputs of each call that streams these sequences, one sequence after another.

    A file with variables cannot start again, so it gets them all as one stream.
    """
    (batch, length, *_), hop = sequences[0].shape, step.example.arrays[0].shape[1]
    pieces = [
        [x[:, t : t + hop] if x.shape[1:2] == (length,) else x for x in sequences]
        for t in range(0, length - hop + 1, hop)
    ]
    if step.task.variables:
        pieces, batch = [[x[i : i + 1] for x in own] for i in range(batch) for own in pieces], 1
    state, calls = [np.repeat(np.asarray(part), batch, 0) for part in initial_state(step)], []
    for inputs in pieces:
        calls.append([*inputs, *state])
        state = jax.device_get(step(*inputs, *state, target=target))[len(step.task.delays) :]
    return tuple(np.concatenate(each) for each in zip(*calls, strict=True))
