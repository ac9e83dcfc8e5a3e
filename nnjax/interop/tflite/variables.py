"""State in a file's variables, and the same state as further inputs and outputs."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.reading import damaged
from nnjax.interop.tflite.schema import Program, TfliteOperator, TfliteTensor

OPERATORS = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")


class Variable(NamedTuple):
    """A variable's name, and a tensor whose data is its value before the first call."""

    name: str
    initial: TfliteTensor


def without_variables(program: Program) -> tuple[Program, list[Variable]]:
    """The program with an input and an output for each variable that calls pass on."""
    if not any(operator.name in OPERATORS for operator in program.operators):
        return program, []
    tensors, initial = list(program.tensors), _initial_values(program)
    names, operators = _handles(program), list[TfliteOperator]()
    first: dict[str, int] = {}
    current: dict[str, int] = {}
    aliases: dict[int, int] = {}
    for operator in program.operators:
        inputs = tuple(aliases.get(index, index) for index in operator.inputs)
        if operator.name not in OPERATORS:
            operators.append(dataclasses.replace(operator, inputs=inputs))
        elif operator.name == "ASSIGN_VARIABLE":
            current[_name(operator, names)] = inputs[1]
        elif operator.name == "READ_VARIABLE":
            name, (read,) = _name(operator, names), operator.outputs
            if name not in current:
                first[name] = current[name] = read
            aliases[read] = current[name]

    variables = []
    for name, read in list(first.items()):
        like, start = tensors[read], initial.get(name)
        if (
            start is None
            or start.data is None
            or (start.shape, start.type) != (like.shape, like.type)
        ):
            raise NnjaxError(
                f"the variable {name!r} is read, but does not start as a constant of its shape and "
                "type. Convert the model with an initial value for it."
            )
        if current[name] == read:  # nothing changes it
            tensors[read] = dataclasses.replace(like, data=start.data)
            del first[name]
        elif not is_stored_alike(tensors[current[name]], like):
            raise damaged(f"the variable {name!r} is written with another shape, type or scale")
        else:
            variables.append(Variable(name, dataclasses.replace(like, data=start.data)))
    outputs = (
        *(aliases.get(index, index) for index in program.outputs),
        *(current[name] for name in first),
    )
    plain = dataclasses.replace(
        program,
        tensors=tuple(tensors),
        operators=tuple(operators),
        inputs=(*program.inputs, *first.values()),
        outputs=outputs,
    )
    return _without_subgraphs(plain, _initializers(program)), variables


def with_variables(
    program: Program, names: Sequence[str], initial: Sequence[np.ndarray]
) -> Program:
    """The program with its last inputs and outputs in variables, which start as `initial`."""
    count, size = len(names), len(program.tensors)
    states = list(zip(program.inputs[-count:], program.outputs[-count:], strict=True))
    handles = [TfliteTensor(name, (), "resource") for name in names]

    def handle(number: int, at: int) -> TfliteOperator:
        options = {"container": "", "shared_name": names[number]}
        return TfliteOperator("VAR_HANDLE", (), (at,), options)

    values = [
        dataclasses.replace(program.tensors[old], name=f"{name}/initial", data=np.asarray(value))
        for name, (old, _), value in zip(names, states, initial, strict=True)
    ]
    assignments = (TfliteOperator("ASSIGN_VARIABLE", (i, count + i), ()) for i in range(count))
    start = Program(
        (*handles, *values), (*(handle(i, i) for i in range(count)), *assignments), (), ()
    )
    operators = (
        TfliteOperator("CALL_ONCE", (), (), {"init_subgraph_index": len(program.graphs)}),
        *(handle(i, size + i) for i in range(count)),
        *(
            TfliteOperator("READ_VARIABLE", (size + i,), (old,))
            for i, (old, _) in enumerate(states)
        ),
        *program.operators,
        *(
            TfliteOperator("ASSIGN_VARIABLE", (size + i, new), ())
            for i, (_, new) in enumerate(states)
        ),
    )
    return dataclasses.replace(
        program,
        tensors=(*program.tensors, *handles),
        operators=operators,
        inputs=program.inputs[:-count],
        outputs=program.outputs[:-count],
        subgraphs=(*program.subgraphs, start),
        signature=None,
    )


def _initializers(program: Program) -> list[int]:
    """The numbers of the subgraphs that CALL_ONCE runs."""
    calls = (operator for operator in program.operators if operator.name == "CALL_ONCE")
    numbers = [call.options["init_subgraph_index"] for call in calls]
    if not all(0 < number < len(program.graphs) for number in numbers):
        raise damaged(f"CALL_ONCE runs a subgraph that is not among its {len(program.graphs)}")
    return numbers


def _without_subgraphs(program: Program, numbers: Sequence[int]) -> Program:
    """The program without some subgraphs, and with its loops' numbers adjusted to that."""

    def renumbered(operator: TfliteOperator) -> TfliteOperator:
        if operator.name != "WHILE":
            return operator
        options = {
            k: n - sum(gone < n for gone in set(numbers)) for k, n in operator.options.items()
        }
        return dataclasses.replace(operator, options=options)

    kept = (graph for number, graph in enumerate(program.subgraphs, 1) if number not in numbers)
    operators = tuple(map(renumbered, program.operators))
    return dataclasses.replace(program, operators=operators, subgraphs=tuple(kept))


def _initial_values(program: Program) -> dict[str, TfliteTensor]:
    """What the subgraphs of CALL_ONCE assign to each variable."""
    values = {}
    for index in _initializers(program):
        graph = program.graphs[index]
        names = _handles(graph)
        for operator in graph.operators:
            if operator.name == "ASSIGN_VARIABLE":
                values[_name(operator, names)] = graph.tensors[operator.inputs[1]]
    return values


def _handles(graph: Program) -> dict[int, str]:
    """The name of the variable that each handle stands for."""
    return {
        index: "/".join(filter(None, [op.options["container"], op.options["shared_name"]]))
        for op in graph.operators
        for index in op.outputs
        if op.name == "VAR_HANDLE"
    }


def _name(operator: TfliteOperator, names: dict[int, str]) -> str:
    counts = (1, 1) if operator.name == "READ_VARIABLE" else (2, 0)
    is_whole = (len(operator.inputs), len(operator.outputs)) == counts and min(operator.inputs) >= 0
    if not is_whole or operator.inputs[0] not in names:
        raise damaged(f"{operator.name} does not name a variable and its value")
    return names[operator.inputs[0]]


def is_stored_alike(a: TfliteTensor, b: TfliteTensor) -> bool:
    fields = ("shape", "type", "scales", "zero_points")
    return all(np.array_equal(getattr(a, field), getattr(b, field)) for field in fields)
