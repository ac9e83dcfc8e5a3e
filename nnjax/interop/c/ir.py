"""A generated C file as plain values: memory, constants, and functions that call kernels."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

# A `temporary` lives from the first step that mentions it to the last, and `state` between calls.
# An `argument` is the caller's. So is an `input`, but the arena has a place where it may lie.
Lifetime = Literal["temporary", "state", "argument", "input"]

# The errors that a public function returns, by the end of its macro's name. Codes count from 1.
ERRORS = {
    "bad_length": "The length is negative, or greater than MAX_LENGTH.",
    "bad_index": "An index, such as a token, lies outside its table.",
}
# Those of a model that learns. None changes what it has learnt.
LEARNING_ERRORS = ERRORS | {
    "not_reset": "Neither reset nor restore has been called on this arena.",
    "bad_label": "A label is out of range or not finite, or there is none.",
    "not_finite": "An input, a gradient or a new weight is NaN or an infinity.",
    "damaged": "The bytes are not those of a whole save.",
    "other_model": "The bytes are from another model, other parts, or a newer format.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """Bytes that are placed as one piece. The caller's are named after their parameter."""

    name: str
    nbytes: int
    lifetime: Lifetime = "temporary"


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array of `size` values, which starts `offset` bytes into some memory.

    Attributes:
        moves: In a loop, its variable and the number of values that each step moves the start by.
    """

    memory: Memory
    dtype: str
    size: int
    offset: int = 0
    moves: tuple[tuple[str, int], ...] = ()

    @classmethod
    def new(cls, name: str, dtype: str, size: int, lifetime: Lifetime = "temporary") -> Self:
        return cls(Memory(name, size * np.dtype(dtype).itemsize, lifetime), dtype, size)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def part(self, start: int, size: int) -> Self:
        return dataclasses.replace(self, size=size, offset=self.offset + start * self.itemsize)


@dataclasses.dataclass(frozen=True, eq=False)
class ConstantArray:
    """An array in flash, named after its layer and its role. Equal arrays are stored once.

    Attributes:
        alignment: In bytes, if it must be greater than its type's. Only GCC and Clang obey it.
    """

    role: str
    values: np.ndarray
    alignment: int = 1

    @property
    def dtype(self) -> str:
        return self.values.dtype.name

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def itemsize(self) -> int:
        return self.values.itemsize

    def part(self, start: int, size: int) -> "ConstantArray":
        return ConstantArray(self.role, self.values.ravel()[start : start + size])


Array = Buffer | ConstantArray


@dataclasses.dataclass(frozen=True, eq=False)
class Struct:
    """A constant of a kernel's struct type. A call gets its address.

    Attributes:
        fields: In any order: numbers, tuples for arrays, ConstantArrays, Structs, C text,
            or None for a null pointer.
    """

    type: str
    fields: Mapping[str, Any]
    role: str = "params"


@dataclasses.dataclass(frozen=True)
class Overlap:
    """Permission for a call's output to share bytes with an input that no later step needs.

    Attributes:
        before: The output starts at least this many bytes before the input. 0 includes in place.
        is_exact: Whether the two must start at the same byte if they share any.
    """

    output: Buffer
    input: Array
    before: int = 0
    is_exact: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """An expression or a statement, with `{}` for each argument. It may name any kernel.

    In the text, `$` stands for the prefix of the model's macros, as in `$_BAD_INDEX`.
    """

    template: str
    arguments: Sequence[Any] = ()
    layer: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A call of a kernel.

    Attributes:
        arguments: Numbers, arrays, Structs, Code, or None for a null pointer.
        error: The name of one of the errors above, returned if the kernel returns 0.
    """

    kernel: str
    arguments: Sequence[Any]
    overlaps: Sequence[Overlap] = ()
    multiply_adds: int = 0
    error: str | None = None
    layer: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class ForLoop:
    """A loop whose `variable` counts from 0 to `count`, or down if it is in `reverse`.

    Attributes:
        stop: An int32 array whose first value, if there is one, is used in place of `count`.
    """

    variable: str
    count: int
    body: Sequence["Step"]
    reverse: bool = False
    stop: Array | None = None
    layer: str = ""


Step = Call | Code | ForLoop


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A public function, `NAME_name(arena, ...)`, which returns 0 or an error unless it is `void`.

    Attributes:
        parameters: The declarations of those after the arena. `$` stands for the model's prefix.
    """

    name: str
    parameters: Sequence[str]
    steps: Sequence[Step]
    comment: str
    returns: Literal["int", "void"] = "int"


def buffers_in(step: Step) -> Iterator[Buffer]:
    """The buffers that a step mentions itself, and not in the body of a loop."""
    for argument in [step.stop] if isinstance(step, ForLoop) else step.arguments:
        if isinstance(argument, Buffer):
            yield argument
        elif isinstance(argument, Code):
            yield from buffers_in(argument)


def walk(steps: Iterable[Step], repeats: int = 1) -> Iterator[tuple[Step, int]]:
    """Each step, with those inside loops, and the most times that it runs."""
    for step in steps:
        yield step, repeats
        if isinstance(step, ForLoop):
            yield from walk(step.body, repeats * step.count)
