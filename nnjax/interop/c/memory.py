"""Planning the arena: an offset for all memory, such that none is overwritten while it is needed.

Two pieces that are alive together forbid a range of distances between their offsets. An `Overlap`
narrows that range. Pieces are put at the lowest offset that is free, in several orders, and each
order is improved by moving to its front the piece that ends highest.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nnjax.interop.c.ir import (
    Buffer,
    Call,
    ForLoop,
    Function,
    Memory,
    Overlap,
    Step,
    buffers_in,
    walk,
)

_WORD = 4  # every piece starts at a multiple of this, so that kernels can read words
_EFFORT = 400_000  # how many conflicts the search may look at after its first orders

# For each piece, the others that are alive with it, each with an open range in which
# `offset - other's offset` must not lie.
_Conflicts = Mapping[Memory, list[tuple[Memory, int, int]]]


@dataclasses.dataclass(frozen=True)
class Arena:
    """Where everything lies. State comes first, in the order in which the functions mention it.

    Attributes:
        size: In bytes, as `sizeof` gives it.
        dtypes: The types of the values that it holds.
        alive: For each step, the bytes that are in use during it.
        lower_bound: No plan can be smaller than this.
    """

    size: int
    offsets: Mapping[Memory, int]
    dtypes: tuple[str, ...]
    alive: Mapping[Step, int]
    lower_bound: int

    def start(self, buffer: Buffer) -> int:
        return self.offsets[buffer.memory] + buffer.offset


def plan(functions: Sequence[Function]) -> Arena:
    """Place the memory of all functions. Memory that several mention has one place in all."""
    buffers = [
        buffer
        for function in functions
        for step, _ in walk(function.steps)
        for buffer in buffers_in(step)
        if buffer.memory.lifetime != "argument"
    ]
    alignment = max([_WORD, *(buffer.itemsize for buffer in buffers)])
    sizes = {x.memory: _round_up(x.memory.nbytes, alignment) for x in buffers}
    offsets, base = dict[Memory, int](), 0
    for memory in [memory for memory in sizes if memory.lifetime == "state"]:
        offsets[memory], base = base, base + sizes.pop(memory)

    timelines = [_Timeline.of(function.steps) for function in functions]
    conflicts: _Conflicts = {memory: [] for memory in sizes}
    for timeline in timelines:
        for a, b, low, high in timeline.conflicts():
            conflicts[a].append((b, low, high))
            conflicts[b].append((a, -high, -low))
    bound = max((need for own in timelines for need in own.least_bytes()), default=0)
    bound = _round_up(bound, alignment)
    placed = _search(sizes, conflicts, alignment, bound)
    offsets |= {memory: base + offset for memory, offset in placed.items()}

    alive = {
        step: base + _covered([(offsets[memory], memory.nbytes) for memory in memories])
        for timeline in timelines
        for step, memories in zip(timeline.steps, timeline.alive, strict=True)
        if step
    }
    size = max(base + _height(placed, sizes), alignment)
    return Arena(size, offsets, tuple(sorted({x.dtype for x in buffers})), alive, base + bound)


class _Timeline(NamedTuple):
    """A function's steps in order, with None for its start and for the end of each loop.

    Attributes:
        alive: The memory that is alive at each step.
        spans: The first and last step of each memory.
    """

    steps: list[Step | None]
    alive: list[list[Memory]]
    spans: dict[Memory, tuple[int, int]]

    @classmethod
    def of(cls, body: Sequence[Step]) -> "_Timeline":
        steps: list[Step | None] = [None]
        spans, loops = dict[Memory, tuple[int, int]](), list[tuple[int, int]]()

        def mention(step: Step) -> None:
            for memory in (buffer.memory for buffer in buffers_in(step)):
                if memory.lifetime in ("temporary", "input"):
                    now = len(steps) - 1
                    first = 0 if memory.lifetime == "input" else spans.get(memory, (now,))[0]
                    spans[memory] = first, now

        def visit(step: Step) -> None:
            steps.append(step)
            mention(step)
            if isinstance(step, ForLoop):
                start = len(steps) - 1
                for inner in step.body:
                    visit(inner)
                steps.append(None)
                mention(step)
                loops.append((start, len(steps) - 1))

        for step in body:
            visit(step)
        # What enters or leaves a loop must last through all of it.
        for start, end in loops:
            for memory, (first, last) in spans.items():
                if (start < first < end) != (start < last < end):
                    spans[memory] = min(first, start), max(last, end)
        alive: list[list[Memory]] = [[] for _ in steps]
        for memory, (first, last) in spans.items():
            for own in alive[first : last + 1]:
                own.append(memory)
        return cls(steps, alive, spans)

    def conflicts(self) -> Iterator[tuple[Memory, Memory, int, int]]:
        """Each pair that is alive together, and a range of distances that it forbids."""
        for now, memories in enumerate(self.alive):
            narrowed = self._narrowed(now)
            old = [memory for memory in memories if self.spans[memory][0] < now]
            for a in (memory for memory in memories if self.spans[memory][0] == now):
                for b in old:
                    for low, high in narrowed.get((a, b), [(-a.nbytes, b.nbytes)]):
                        yield a, b, low, high
                old.append(a)

    def least_bytes(self) -> Iterator[int]:
        """For each step, the bytes that it needs if each output overlaps an input all it may."""
        for now, memories in enumerate(self.alive):
            savings = collections.defaultdict[Memory, int](int)
            for (a, b), ranges in self._narrowed(now).items():
                distances = [end for own in ranges for end in own]
                if any(low < high for low, high in ranges):
                    extent = min(max(d + a.nbytes, b.nbytes) - min(d, 0) for d in distances)
                else:
                    extent = max(a.nbytes, b.nbytes)
                savings[a] = min(savings[a] + max(a.nbytes + b.nbytes - extent, 0), a.nbytes)
            yield sum(memory.nbytes for memory in memories) - sum(savings.values())

    def _narrowed(self, now: int) -> dict[tuple[Memory, Memory], list[tuple[int, int]]]:
        """The forbidden distances from input to output, for each overlap that a call can use."""
        call, ranges = self.steps[now], dict[tuple[Memory, Memory], list[tuple[int, int]]]()
        if not isinstance(call, Call):
            return ranges
        for overlap in call.overlaps:
            y, x = overlap.output, overlap.input
            if not isinstance(x, Buffer) or x.moves or y.moves:
                continue
            if x.memory not in self.spans or y.memory not in self.spans:
                continue
            is_handover = self.spans[x.memory][1] == now == self.spans[y.memory][0]
            # C lets only bytes alias values of another type.
            may_alias = x.dtype == y.dtype or 1 in (x.itemsize, y.itemsize)
            uses = [own for own in buffers_in(call) if own.memory in (x.memory, y.memory)]
            permits = [own for own in call.overlaps if (own.output, own.input) == (y, x)]
            # An input that is passed twice needs a permission for each use.
            if is_handover and may_alias and len(uses) <= 1 + len(permits):
                shift = x.offset - y.offset
                ranges.setdefault((y.memory, x.memory), []).extend(
                    (low + shift, high + shift) for low, high in _forbidden(overlap)
                )
        return ranges


def _forbidden(overlap: Overlap) -> list[tuple[int, int]]:
    below, above = -overlap.output.nbytes, overlap.input.size * overlap.input.itemsize
    if overlap.is_exact:
        return [(below, 0), (0, above)]
    return [(max(-overlap.before, below), above)]


def _search(
    sizes: Mapping[Memory, int], conflicts: _Conflicts, alignment: int, bound: int
) -> dict[Memory, int]:
    """The lowest placement that is found with a fixed effort, or the first that meets the bound."""
    forwards, backwards = list(sizes), list(sizes)[::-1]
    orders = [sorted(own, key=lambda memory: -sizes[memory]) for own in (backwards, forwards)]
    orders += [backwards, forwards]
    cost = len(sizes) + sum(map(len, conflicts.values()))
    best: dict[Memory, int] = {}
    for attempt in range(len(orders) + min(_EFFORT // (cost + 1), 8 * len(sizes))):
        order = orders[attempt % len(orders)]
        offsets = _lowest_fit(order, conflicts, alignment)
        if not best or _height(offsets, sizes) < _height(best, sizes):
            best = offsets
        if _height(best, sizes) <= bound:
            break
        highest = max(reversed(order), key=lambda memory: offsets[memory] + sizes[memory])
        order.remove(highest)
        order.insert(0, highest)
    return best


def _lowest_fit(
    order: Sequence[Memory], conflicts: _Conflicts, alignment: int
) -> dict[Memory, int]:
    offsets: dict[Memory, int] = {}
    for memory in order:
        offset = 0
        for low, high in sorted(
            (offsets[other] + low, offsets[other] + high)
            for other, low, high in conflicts[memory]
            if other in offsets
        ):
            if low < offset < high:
                offset = _round_up(high, alignment)
        offsets[memory] = offset
    return offsets


def _height(offsets: Mapping[Memory, int], sizes: Mapping[Memory, int]) -> int:
    return max((offset + sizes[memory] for memory, offset in offsets.items()), default=0)


def _covered(pieces: Sequence[tuple[int, int]]) -> int:
    """The number of bytes in the union of some (offset, size) pairs."""
    total = end = 0
    for offset, size in sorted(pieces):
        total += max(offset + size - max(offset, end), 0)
        end = max(end, offset + size)
    return total


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
