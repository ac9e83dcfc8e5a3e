"""Moving buffers back up the arena, where a chain of overlaps would otherwise lengthen it.

Each output that overlaps its input starts a little lower, so a chain of such layers needs room for
all those steps. Copying an output upward now and then costs far less than computing it.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from nnjax.interop.c.ir import Buffer, Call, Function, Memory, Overlap, Step, buffers_in, walk
from nnjax.interop.c.memory import Arena, plan

_LEAST_SAVING = 0.05  # of the arena
_MOST_MOVES = 24  # each costs one more plan


def plan_with_moves(functions: list[Function]) -> tuple[list[Function], Arena]:
    """Plan the arena, and add to the functions the fewest moves that make it clearly smaller."""
    arena = plan(functions)
    goal = (1 - _LEAST_SAVING) * arena.size
    calls = (call for function in functions for call in _movable(function))
    moved = sorted(calls, key=_bytes_to_move, reverse=True)[:_MOST_MOVES]
    if arena.lower_bound > goal or not moved:
        return functions, arena
    best = _with_moves(functions, moved)
    if best[1].size > goal:
        return functions, arena
    for call in moved[::-1]:
        fewer = [other for other in moved if other is not call]
        if (trial := _with_moves(functions, fewer))[1].size <= best[1].size:
            best, moved = trial, fewer
    return best


def _movable(function: Function) -> Iterator[Step]:
    """The calls outside loops that have a drifting output, and are the first to mention it."""
    seen = set[Memory]()
    for step in function.steps:
        if (y := _drifting_output(step)) and y.memory not in seen:
            yield step
        seen.update(x.memory for inner, _ in walk([step]) for x in buffers_in(inner))


def _drifting_output(step: Step) -> Buffer | None:
    """The output of a call that may overlap an input only by starting before it."""
    for overlap in step.overlaps if isinstance(step, Call) else ():
        y = overlap.output
        is_whole = y.memory.lifetime == "temporary" and y.nbytes == y.memory.nbytes
        if overlap.before > 0 and is_whole and isinstance(overlap.input, Buffer):
            return y
    return None


def _bytes_to_move(step: Step) -> int:
    return y.nbytes if (y := _drifting_output(step)) else 0


def _with_moves(
    functions: Sequence[Function], calls: Collection[Step]
) -> tuple[list[Function], Arena]:
    def steps_of(function: Function) -> Iterator[Step]:
        for step in function.steps:
            yield from _computed_then_moved(step) if step in calls else [step]

    changed = [dataclasses.replace(own, steps=list(steps_of(own))) for own in functions]
    return changed, plan(changed)


def _computed_then_moved(call: Step) -> list[Step]:
    y = _drifting_output(call)
    assert y and isinstance(call, Call)
    first = Buffer.new(y.memory.name, y.dtype, y.size)
    arguments = [first if own == y else own for own in call.arguments]
    overlaps = [
        dataclasses.replace(own, output=first) if own.output == y else own for own in call.overlaps
    ]
    # All memory is padded to whole words.
    source, destination = (Buffer(own.memory, "int32", -(-y.nbytes // 4)) for own in (first, y))
    anywhere = Overlap(destination, source, before=-source.nbytes)
    move = Call("move_words", [source, destination, source.size], [anywhere], layer=call.layer)
    return [dataclasses.replace(call, arguments=arguments, overlaps=overlaps), move]
