"""From a `Program` to steps: a place for each tensor, and calls for each operator."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.c.ir import Array, Buffer, ConstantArray, ForLoop, Step
from nnjax.interop.c.operation import Operand, Operation
from nnjax.interop.c.operators import OPERATORS
from nnjax.interop.c.operators.shaping import contiguous_start, copy, fill
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator, TfliteTensor


def schedule(
    program: Program, inputs: Sequence[Array], outputs: Sequence[Buffer | None]
) -> tuple[list[Step], list[Array]]:
    """The steps of a program whose inputs lie in `inputs`, and where its outputs then lie.

    An output goes to its buffer in `outputs`, which may be that of an input, as for state. If
    that is None, it stays wherever it is computed.
    """
    return _Scheduler(program, program.subgraphs, 0).run(inputs, outputs)


class _Scheduler:
    """Schedules one graph. A reshape or a contiguous slice is a view of its input's memory."""

    def __init__(self, graph: Program, subgraphs: Sequence[Program], depth: int) -> None:
        self.graph, self.subgraphs, self.depth = graph, subgraphs, depth
        self.places: dict[int, Array] = {}
        self.views: dict[int, tuple[int, int]] = {}  # the tensor that holds it, and its start there
        self.written: dict[int, int] = {}  # the position of the operator that writes a tensor
        self.last_read: dict[int, int] = collections.defaultdict(lambda: -1)
        self.last_check = -1  # state must stay as it is until no operator can fail
        for position, operator in enumerate(graph.operators):
            if operator.name == "GATHER" and graph.tensors[operator.inputs[1]].data is None:
                self.last_check = position
            if (start := contiguous_start(graph, operator)) is not None:
                base, offset = self.base(operator.inputs[0])
                self.views[operator.outputs[0]] = base, offset + start
            else:
                self.written |= dict.fromkeys(operator.outputs, position)
                self.last_read |= {self.base(index)[0]: position for index in operator.inputs}

    def base(self, index: int) -> tuple[int, int]:
        return self.views.get(index, (index, 0))

    def place(self, index: int) -> Array:
        tensor = self.graph.tensors[index]
        if index in self.views:
            base, start = self.views[index]
            return self.place(base).part(start, tensor.size)
        if index not in self.places:
            self.places[index] = _new_place(tensor)
        return self.places[index]

    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Buffer | None]
    ) -> tuple[list[Step], list[Array]]:
        self.places |= zip(self.graph.inputs, inputs, strict=True)
        copies = self._route_outputs(outputs)
        operators = self.graph.operators
        layer = operators[0].options["layer"] if operators else "output"
        steps = _in_layer(copies[-1], layer)
        for position, operator in enumerate(operators):
            if position == self.written.get(operator.outputs[0]):
                layer = operator.options["layer"]
                steps += _in_layer(list(self._steps_of(operator)), layer)
            steps += _in_layer(copies[position], layer)
        pairs = zip(outputs, self.graph.outputs, strict=True)
        return steps, [given or self.place(index) for given, index in pairs]

    def _route_outputs(self, outputs: Sequence[Buffer | None]) -> Mapping[int, list[Step]]:
        """Let operators write outputs where they belong, or else list copies to make after them."""
        graph, copies, late = self.graph, collections.defaultdict[int, list[Step]](list), []
        replaced = {
            self.places[index]: index for index in graph.inputs if self.places[index] in outputs
        }
        for index, destination in zip(graph.outputs, outputs, strict=True):
            if destination is None:
                continue
            base, _ = self.base(index)
            free = -1  # after which operator the destination may be written
            if destination in replaced:
                free = max(self.last_read[replaced[destination]], self.last_check)
            written = self.written.get(base, -1)
            is_whole = graph.tensors[base].size == destination.size
            if is_whole and base not in self.places and written > free:
                self.places[base] = destination
            else:
                late.append((index, destination, max(written, free)))
        rescues: list[Step] = []
        for index, destination, position in late:
            source = self.place(index)
            if source == destination:
                continue
            if self.base(index)[0] in replaced.values():  # another output may overwrite it first
                kept = Buffer.new("old_state", source.dtype, source.size)
                rescues.append(copy(source, kept))
                source = kept
            copies[position].append(copy(source, destination))
        copies[-1][:0] = rescues
        return copies

    def _steps_of(self, operator: TfliteOperator) -> Iterator[Step]:
        def operand(index: int) -> Operand:
            return Operand(self.graph.tensors[index], self.place(index))

        inputs = tuple(None if index == ABSENT else operand(index) for index in operator.inputs)
        op = Operation(
            operator.name, inputs, tuple(map(operand, operator.outputs)), operator.options
        )
        if op.name == "SCAN":
            yield from self._scan(op)
        elif op.name in OPERATORS:
            yield from OPERATORS[op.name](op)
        else:
            raise NnjaxError(f"{op.options['layer']}: there is no C kernel for {op.name}.")

    def _scan(self, op: Operation) -> Iterator[Step]:
        """A loop over the first axis of x. Its outputs are the state, and then any sequence."""
        (x, length, *start), body = op.inputs, self.subgraphs[op.options["body"] - 1]
        states, sequences = [y.buffer for y in op.outputs[: len(start)]], op.outputs[len(start) :]
        variable, count = "t" + str(self.depth or ""), x.shape[0]

        def at_step(buffer: Buffer) -> Buffer:
            size = buffer.size // count
            return dataclasses.replace(buffer, size=size, moves=(*buffer.moves, (variable, size)))

        whole = x.array
        if not isinstance(whole, Buffer):
            whole = Buffer.new("sequence", x.dtype, x.size)
            yield copy(x.array, whole)
        yield from map(copy, (part.array for part in start), states)
        if length:
            yield from (fill(y.buffer, y.zero_point) for y in sequences)
        inner = _Scheduler(body, self.subgraphs, self.depth + 1)
        outputs = [*states, *(at_step(y.buffer) for y in sequences)]
        steps, _ = inner.run([at_step(whole), *states], outputs)
        yield ForLoop(variable, count, steps, op.options["reverse"], length and length.array)


def _new_place(tensor: TfliteTensor) -> Array:
    role = tensor.name.rpartition("/")[2].partition(":")[0]
    if tensor.data is None:
        return Buffer.new(tensor.name, tensor.type, tensor.size)
    return ConstantArray(role, np.asarray(tensor.data))


def _in_layer(steps: Sequence[Step], layer: str) -> list[Step]:
    return [step if step.layer else dataclasses.replace(step, layer=layer) for step in steps]
