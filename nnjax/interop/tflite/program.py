"""What a .tflite or .circle file says, as plain values."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

ABSENT = -1  # in place of an optional input

# Types that hold several values in a few bytes: how many, and in how many.
PACKED = {"int4": (2, 1), "q4_0": (32, 18), "q8_0": (32, 34)}


class Compressed(NamedTuple):
    """A sparse axis: entry `i` of the level above owns `indices[segments[i]:segments[i + 1]]`."""

    segments: np.ndarray
    indices: np.ndarray


class Sparsity(NamedTuple):
    """How a tensor's stored values are nested.

    Attributes:
        order: The axis of each level. Those beyond the tensor's rank lie within a block.
        block_axes: For each of those, the tensor's axis that it subdivides.
        levels: A dense level's size, or a sparse one's indices.
    """

    order: tuple[int, ...]
    block_axes: tuple[int, ...]
    levels: tuple[int | Compressed, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A constant, if it has `data`. Otherwise it is an input, or computed.

    Attributes:
        type: NumPy's name for it, or one of `PACKED`.
        data: In the tensor's shape; flat if it is sparse, and flat bytes if it is packed.
        scales: One, or one for each position along `quantized_axis`.
        zero_points: Like `scales`. None stands for zeros.
        open_axes: Those whose size in `shape` is only a stand-in. onert runs no file with any.
    """

    name: str
    shape: tuple[int, ...]
    type: str = "float32"
    data: np.ndarray | None = None
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None
    quantized_axis: int = 0
    sparsity: Sparsity | None = None
    is_variable: bool = False
    open_axes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """One step. Inputs and outputs are positions among the program's tensors, or `ABSENT`.

    Attributes:
        name: As in the schema, such as `CONV_2D`.
        options: By the names in `schema.OPERATORS`. Choices are words, such as `relu` or `same`.
            Those left out have the schema's defaults.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    version: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A file's one subgraph, with its operators in the order in which they run."""

    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    metadata: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
