"""Importing WHILE as a `Scan`, if it is the loop of a recurrent layer.

Converters write such a loop in different ways, but each of its variables is one of these:

- A counter, or another integer that is known in advance.
- A weight, which is a constant that the body hands on unchanged.
- The sequence, also handed on, of which the body takes one step at a time.
- The outputs so far, into which the body puts one more step.
- A part of the state.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax.interop.tflite.exporter.audio import LOG_MEL
from nnjax.interop.tflite.importer.counters import Iteration, not_recurrent, producers_of
from nnjax.interop.tflite.importer.masking import masked, unmasked
from nnjax.interop.tflite.importer.network import ImportedNetwork, OperatorCall
from nnjax.interop.tflite.importer.operands import (
    Computed,
    Shape,
    Stored,
    quant_params_of,
    unsupported,
)
from nnjax.interop.tflite.reading import damaged
from nnjax.interop.tflite.schema import ABSENT, METADATA_KEY, Program, TfliteOperator, TfliteTensor
from nnjax.limits import MAX_LOOP_STEPS
from nnjax.nn.layers.requantize import Requantize
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import with_float_ends
from nnjax.nn.scan import Scan


class _Collected(NamedTuple):
    """The variable with the outputs so far, the operator that adds to it, and what that adds."""

    number: int
    update: TfliteOperator
    step: int


@dataclasses.dataclass(eq=False)
class _Loop:
    """A WHILE's subgraphs. `results` has its outputs by number, once it has been imported."""

    condition: Program
    body: Program
    shapes: list[Shape]
    collected: _Collected | None
    pruned: list[int]
    results: dict[int, Callable[[], Computed]] | None = None


def with_loops(program: Program, pruned: frozenset[int]) -> Program:
    """The program with each WHILE's subgraphs among its options, and no start for its outputs.

    `pruned` counts tensors on through all subgraphs.
    """
    uses = {"WHILE": 2, LOG_MEL: 2, "CALL_ONCE": 1}
    if len(program.subgraphs) > sum(uses.get(op.name, 0) for op in program.operators):
        raise unsupported(
            f"a file with {len(program.graphs)} subgraphs, some of which no loop of the first runs",
            "Convert the model with one signature, and without nested loops.",
        )
    firsts = np.cumsum([0, *(len(graph.tensors) for graph in program.graphs)]).tolist()

    def analysed(operator: TfliteOperator) -> TfliteOperator:
        numbers = [operator.options[f"{part}_subgraph_index"] for part in ("cond", "body")]
        if not all(0 < number < len(program.graphs) for number in numbers):
            raise damaged(f"a loop has the subgraphs {numbers}, of {len(program.graphs)}")
        condition, body = (program.graphs[number] for number in numbers)
        lists = operator.inputs, operator.outputs, condition.inputs, body.inputs, body.outputs
        if len(set(map(len, lists))) > 1 or len(condition.outputs) != 1 or ABSENT in lists[0]:
            raise damaged("a loop and its subgraphs differ in their variables")
        shapes = [program.tensors[index].shape for index in operator.inputs]
        sequences = _collected(body)
        collected = next(sequences, None)
        if next(sequences, None):
            raise not_recurrent("gives several sequences")
        own = [index - firsts[numbers[1]] for index in pruned]
        inputs = list(operator.inputs)
        if collected:
            inputs[collected.number] = ABSENT
        loop = _Loop(condition, body, shapes, collected, own)
        return dataclasses.replace(operator, inputs=tuple(inputs), options={"loop": loop})

    operators = (analysed(op) if op.name == "WHILE" else op for op in program.operators)
    return dataclasses.replace(program, operators=tuple(operators))


def loop(to_model: Callable[[Program], Model], call: OperatorCall) -> Computed | Stored:
    """One output of a WHILE. The first that is asked for adds the `Scan`."""
    own, part = call.options["loop"], call.options["part"]
    if _is_invariant(own.body, part):
        return call.operand(part)
    own.results = own.results or _add_scan(own, call, to_model)
    if part not in own.results:
        raise not_recurrent("gives its counter")
    return dataclasses.replace(own.results[part](), is_private=False)


def _add_scan(
    loop: _Loop, call: OperatorCall, to_model: Callable[[Program], Model]
) -> dict[int, Callable[[], Computed]]:
    body, network = loop.body, call.network
    stored = {i: x for i, x in enumerate(call.operands) if isinstance(x, Stored)}
    counters = {i: x.integers().ravel() for i, x in stored.items() if _is_counter(x)}
    sequence, read = _sequence(body, call)
    iterations = list(_iterations(loop, counters, max(loop.shapes[sequence][:2], default=0)))
    axis, times = _read_steps(read, iterations, loop.shapes[sequence])
    x = _time_second(network, network.dequantized(call.input(sequence)), axis)
    if (thresholds := call.options.get("thresholds")) is not None:
        x = masked(network, x, thresholds)
    batch = x.shape[0]
    weights = {i: w for i, w in stored.items() if _is_invariant(body, i)}
    others = {sequence, *counters, *weights}
    states = [i for i in range(len(body.inputs)) if call.has(i) and i not in others]
    sizes = [math.prod(loop.shapes[i]) for i in states]
    if not states or any(size % batch or not size for size in sizes):
        raise not_recurrent("has no state for each example")

    step = to_model(_step_program(loop, read, axis, x.shape, states, weights))
    scan = Scan(
        with_float_ends(step.network), tuple(n // batch for n in sizes), reverse=times[0] > 0
    )
    inputs = [_ready_to_quantize(network, x)]
    if not all(i in stored and not stored[i].real_values().any() for i in states):
        inputs += [
            network.dequantized(call.input(i)).reshaped(_rows(loop, i, batch)) for i in states
        ]
    inputs = [network.materialized(own) for own in inputs]
    leading = (1, batch // network.batch)[: 1 + (batch != network.batch)]
    y = body.tensors[loop.collected.step if loop.collected else body.outputs[states[0]]]
    width = y.size // batch if loop.collected else scan.units[0]
    shapes = [(len(times), width), *((units,) for units in scan.units)]
    ys, *last = network.builder.add_several(
        scan,
        [own.tensor for own in inputs],
        [(*leading, *shape) for shape in shapes],
        params={"step": step.params},
        state={"step": step.state},
        time_axes=(1,) * (len(leading) - 1),
    )
    network.pruned += ["/".join((*(ys.source or ()), "step", name)) for name in step.pruned]

    def state(number: int, tensor: Any) -> Callable[[], Computed]:
        quant = quant_params_of(body.tensors[body.outputs[number]])
        return lambda: Computed(tensor, loop.shapes[number], quant)

    results = {number: state(number, tensor) for number, tensor in zip(states, last, strict=True)}
    if collected := loop.collected:
        outputs = Computed(ys, (batch, len(times), width), quant_params_of(y), is_private=False)

        def sequence_of_outputs() -> Computed:
            ready = _ready_to_quantize(network, outputs)
            ready = ready if thresholds is None else unmasked(network, ready)
            return _as_collected(network, ready, loop, iterations, times)

        results[collected.number] = sequence_of_outputs
    return results


def _ready_to_quantize(network: ImportedNetwork, x: Computed) -> Computed:
    """Mark floats, so that `quantize` converts them outside the loop, and to the model's type."""
    return x if x.quant else network.add(Requantize(), [x])


def _is_counter(x: Stored) -> bool:
    return x.tensor.type in ("int32", "int64") and x.tensor.scales is None


def _rows(loop: _Loop, number: int, batch: int) -> Shape:
    return batch, math.prod(loop.shapes[number]) // batch


def _before_reshapes(graph: Program, index: int) -> int:
    for _ in graph.operators:
        if (operator := producers_of(graph).get(index)) is None or operator.name != "RESHAPE":
            break
        index = operator.inputs[0]
    return index


def _is_invariant(body: Program, number: int) -> bool:
    return _before_reshapes(body, body.outputs[number]) == body.inputs[number]


def _collected(body: Program) -> Iterator[_Collected]:
    producers = producers_of(body)
    for number, (old, new) in enumerate(zip(body.inputs, body.outputs, strict=True)):
        if (update := producers.get(_before_reshapes(body, new))) is None:
            continue
        if update.name == "DYNAMIC_UPDATE_SLICE" and update.inputs[:1] == (old,):
            if len(update.inputs) == 3:
                yield _Collected(number, update, update.inputs[1])
        elif update.name == "CONCATENATION":
            slices = (op for op in body.operators if op.name == "SLICE" and op.inputs[:1] == (old,))
            kept = {index for op in slices if len(op.inputs) == 3 for index in op.outputs}
            added = [index for index in update.inputs if index not in kept]
            if len(added) == 1 < len(update.inputs):
                yield _Collected(number, update, added[0])


def _sequence(body: Program, call: OperatorCall) -> tuple[int, TfliteOperator]:
    """The number of the variable that is the sequence, and the operator that takes a step of it."""
    found = [
        (number, op)
        for number, x in enumerate(call.operands)
        if isinstance(x, Computed) and _is_invariant(body, number)
        for op in body.operators
        if len(op.inputs) == {"GATHER": 2, "SLICE": 3}.get(op.name) and len(op.outputs) == 1
        if op.inputs[0] == body.inputs[number] and body.tensors[op.inputs[1]].data is None
    ]
    if len(found) != 1:
        raise not_recurrent(f"reads {len(found)} sequences step by step")
    return found[0]


def _iterations(loop: _Loop, counters: dict[int, np.ndarray], most: int) -> Iterator[Iteration]:
    """The turns of the loop, up to one more than `most`."""
    for turn in range(most + 1):
        if not Iteration(loop.condition, counters, loop.shapes)[loop.condition.outputs[0]].all():
            return
        if turn == MAX_LOOP_STEPS:
            raise not_recurrent(f"has more than {MAX_LOOP_STEPS:,} steps")
        yield (now := Iteration(loop.body, counters, loop.shapes))
        counters = {
            number: value if _is_invariant(loop.body, number) else now[loop.body.outputs[number]]
            for number, value in counters.items()
        }


def _part(operator: TfliteOperator, now: Iteration, shape: Shape, axis: int) -> range | None:
    """What a SLICE or GATHER takes along an axis. None unless it takes all of the others."""
    if operator.name == "GATHER":
        at = now[operator.inputs[1]].tolist()
        is_plain = len(at) == 1 and not operator.options["batch_dims"]
        is_on_axis = operator.options["axis"] in (axis, axis - len(shape))
        return range(at[0], at[0] + 1) if is_plain and is_on_axis else None
    begin, size = (now[index].tolist() for index in operator.inputs[1:])
    if not len(begin) == len(size) == len(shape) > axis:
        return None
    parts = [range(b, n if s < 0 else b + s) for b, s, n in zip(begin, size, shape, strict=True)]
    is_whole = all(parts[i] == range(n) for i, n in enumerate(shape) if i != axis)
    return parts[axis] if is_whole else None


def _read_steps(
    read: TfliteOperator, iterations: Sequence[Iteration], shape: Shape
) -> tuple[int, range]:
    """The sequence's time axis, and the order of its steps."""
    for axis in (1, 0) if len(shape) > 1 and iterations else ():
        parts = [_part(read, now, shape, axis) for now in iterations]
        for times in (range(shape[axis]), range(shape[axis])[::-1]):
            if len(times) == len(parts) and parts == [range(t, t + 1) for t in times]:
                return axis, times
    raise not_recurrent("does not take each step once, and in order")


def _time_second(network: ImportedNetwork, x: Computed, axis: int) -> Computed:
    """`x` as (batch, time, features), from time on axis 0 or 1; or back again."""
    x = x.reshaped((*x.shape[:2], math.prod(x.shape[2:])))
    if axis == 1 or 1 in x.shape[:2]:
        return x.reshaped((x.shape[1 - axis], x.shape[axis], x.shape[2]))
    return network.permuted(x, [1, 0, 2])


def _as_collected(
    network: ImportedNetwork,
    ys: Computed,
    loop: _Loop,
    iterations: Sequence[Iteration],
    times: range,
) -> Computed:
    """All steps' outputs, in the order and the shape in which the loop leaves them."""
    assert loop.collected
    shape = loop.shapes[loop.collected.number]
    for axis in (1, 0) if len(shape) > 1 else ():
        places = [_place(loop, now, axis, turn) for turn, now in enumerate(iterations)]
        if shape[axis] == 1 and set(places) == {0}:  # each step replaces the one before
            part = range(times[-1], times[-1] + 1)
        elif shape[axis] == len(times) and places in (list(times), list(times)[::-1]):
            part = range(len(times))[:: 1 if places == list(times) else -1]
        else:
            continue
        if len(part) * ys.shape[0] * ys.shape[2] == math.prod(shape):
            return _time_second(network, network.sliced(ys, 1, part), axis).reshaped(shape)
    raise not_recurrent("does not give each step once, and in order")


def _place(loop: _Loop, now: Iteration, axis: int, turn: int) -> int | None:
    """Where along an axis the output of one turn ends up."""
    assert loop.collected
    number, update, step = loop.collected
    shape = loop.shapes[number]
    if update.name == "DYNAMIC_UPDATE_SLICE":
        begin = now[update.inputs[2]].tolist()
        is_on_axis = len(begin) == len(shape) and not any(begin[:axis] + begin[axis + 1 :])
        return begin[axis] if is_on_axis and loop.body.tensors[step].shape[axis] == 1 else None
    if update.options["axis"] not in (axis, axis - len(shape)):
        return None
    producers, length = producers_of(loop.body), shape[axis]
    parts = [at if at == step else _part(producers[at], now, shape, axis) for at in update.inputs]
    if parts == [range(1, length), step]:
        return turn
    if parts == [step, range(length - 1)]:
        return length - 1 - turn
    if isinstance(parts[0], range) and parts[1:] == [step, range(len(parts[0]) + 1, length)]:
        return len(parts[0]) if parts[0] == range(len(parts[0])) else None
    return None


def _step_program(
    loop: _Loop,
    read: TfliteOperator,
    axis: int,
    shape: Shape,
    states: Sequence[int],
    weights: dict[int, Stored],
) -> Program:
    """The body as a program of its own: from (x, *state) to (y, *state), each of two axes."""
    body, batch = loop.body, shape[0]
    tensors, operators = list(body.tensors), list[TfliteOperator]()

    def add(tensor: TfliteTensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    def reshape(source: int, result: int) -> None:
        sizes = np.array(tensors[result].shape, np.int32)
        sizes_index = add(TfliteTensor("shape", sizes.shape, "int32", sizes))
        operators.append(TfliteOperator("RESHAPE", (source, sizes_index), (result,)))

    def as_rows(index: int, width: int) -> int:
        return add(dataclasses.replace(tensors[index], shape=(batch, width), open_axes=()))

    for number, weight in weights.items():
        if weight.is_dequantized:
            dequantize = TfliteOperator("DEQUANTIZE", (add(weight.tensor),), (body.inputs[number],))
            operators.append(dequantize)
        else:
            tensors[body.inputs[number]] = weight.tensor
    widths = [_rows(loop, number, batch)[1] for number in states]
    for number in states:  # a converter may leave a variable's shape open
        at = body.inputs[number]
        tensors[at] = dataclasses.replace(tensors[at], shape=loop.shapes[number], open_axes=())
    starts = [read.outputs[0], *(body.inputs[number] for number in states)]
    inputs = list(map(as_rows, starts, [shape[2], *widths]))
    for pair in zip(inputs, starts, strict=True):
        reshape(*pair)
    operators += [operator for operator in body.operators if operator is not read]
    ends = [body.outputs[number] for number in states]
    y = loop.collected.step if loop.collected else ends[0]
    outputs = list(
        map(
            as_rows,
            [y, *ends],
            [tensors[y].size // batch if loop.collected else widths[0], *widths],
        )
    )
    for pair in zip([y, *ends], outputs, strict=True):
        reshape(*pair)

    needed, live = set(outputs), list[TfliteOperator]()
    for operator in reversed(operators):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
            live.insert(0, operator)
    metadata = {METADATA_KEY: json.dumps({"pruned": loop.pruned}).encode()}
    return Program(tuple(tensors), tuple(live), tuple(inputs), tuple(outputs), metadata)
