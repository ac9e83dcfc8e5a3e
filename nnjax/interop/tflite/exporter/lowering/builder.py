"""A program under construction, and the values that flow through it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.targets import find_target
from nnjax.interop.tflite.exporter.lowering.limits import LIMITS
from nnjax.interop.tflite.exporter.lowering.versions import version_of
from nnjax.interop.tflite.program import ABSENT, Operator, Program, Tensor
from nnjax.nn.layer import Params, State

Shape = tuple[int, ...]


class Grid(NamedTuple):
    dtype: str
    scale: float
    zero_point: int

    @classmethod
    def of(cls, dtype: str, state: State) -> Self:
        return cls(dtype, float(state["scale"]), int(state["zero_point"]))


@dataclasses.dataclass(frozen=True)
class Value:
    """An array of the model, and the tensor that holds its entries in the same order.

    Attributes:
        shape: The model's. The tensor is reshaped only when an operator needs that.
        grid: That of the tensor's codes, or None for floats.
        is_codes: Whether the model too has codes here, and not the floats that they stand for.
    """

    tensor: int
    shape: Shape
    grid: Grid | None = None
    is_codes: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return self.grid.dtype if self.grid else "float32"

    def reshape(self, *shape: int) -> Self:
        rest = self.size // abs(math.prod(shape))
        return dataclasses.replace(self, shape=tuple(rest if n == -1 else n for n in shape))


class Step(NamedTuple):
    """A layer to lower. With a `result` grid it is on integers, and so are its params."""

    layer: Any
    params: Params
    state: State
    result: Grid | None = None


class Builder:
    """Identical operators and constants are emitted once.

    Attributes:
        targets: The runtimes that must accept each integer operator: `target`, and those in `also`.
        layer: The current layer, after which tensors are named.
        notes: For each warning, the layers that it is about.
        board_only: Layers written for boards in a form that LiteRT rounds differently.
    """

    def __init__(self, target: str, kind: str, also: Sequence[str] = ()) -> None:
        self.target, self.limits, self.kind = find_target(target), LIMITS[target], kind
        self.targets = [self.target, *map(find_target, also)]
        self.layer = ""
        self.board_only: list[str] = []
        self.notes: dict[str, list[str]] = collections.defaultdict(list)
        self._tensors: list[Tensor] = []
        self._operators: list[Operator] = []
        self._made: dict[Hashable, int] = {}
        self._names: collections.Counter[str] = collections.Counter()

    def note(self, warning: str) -> None:
        self.notes[warning].append(self.layer)

    def value(self, shape: Shape, grid: Grid | None = None, role: str = "", **fields: Any) -> Value:
        if grid:
            fields["scales"] = np.array([grid.scale], np.float32)
            fields["zero_points"] = np.array([grid.zero_point])
        tensor = Tensor(role, shape, grid.dtype if grid else "float32", **fields)
        return Value(self._add(tensor), shape, grid)

    def stored(self, tensor: Tensor) -> int:
        """The place of a constant. Its name says its role in the layer."""
        if tensor.data is not None and not np.isfinite(tensor.data).all():
            raise NnjaxError(f"its {tensor.name} holds NaN or an infinity. Train the model again.")
        arrays = jax.tree.leaves([tensor.data, tensor.scales, tensor.zero_points, tensor.sparsity])
        content = (np.asarray(array).tobytes() for array in arrays)
        # Layers often start with equal biases, which onert-micro must be able to train apart.
        owner = self.layer if (tensor.name, self.kind) == ("bias", "circle") else None
        key = owner, tensor.shape, tensor.type, tensor.quantized_axis, *content
        return self._once(key, lambda: self._add(tensor))

    def constant(self, role: str, values: Any, dtype: str = "float32") -> Value:
        array = np.atleast_1d(np.asarray(values, dtype))
        return Value(self.stored(Tensor(role, array.shape, dtype, array)), array.shape)

    def emit(
        self,
        name: str,
        inputs: Sequence[Value | int],
        shape: Shape,
        grid: Grid | None = None,
        **options: Any,
    ) -> Value:
        """The output of an operator."""
        places = tuple(self.shaped(x) if isinstance(x, Value) else x for x in inputs)
        key = name, places, shape, grid, *options.items()
        output = self._once(key, lambda: self._operate(name, places, shape, grid, options))
        return Value(output, shape, grid)

    def each(self, name: str, x: Value, grid: Grid | None = None, **options: Any) -> Value:
        """An operator on each entry, to which the shape makes no difference."""
        y = self.emit(name, [x.tensor], self.as_stored(x).shape, grid, **options)
        return y.reshape(*x.shape)

    def as_stored(self, x: Value) -> Value:
        return x.reshape(*self._tensors[x.tensor].shape)

    def shaped(self, x: Value) -> int:
        """A tensor that has the shape of `x`."""
        tensor = self._tensors[x.tensor]
        if tensor.shape == x.shape:
            return x.tensor
        if tensor.data is not None:
            return self.constant("constant", tensor.data.reshape(x.shape), tensor.type).tensor
        return self._once((x.tensor, x.shape), lambda: self._copy(x))

    def floats(self, x: Value) -> Value:
        return self.each("DEQUANTIZE", x) if x.grid else x

    def program(
        self, inputs: Sequence[Value], outputs: Sequence[Value], metadata: Mapping[str, bytes]
    ) -> Program:
        """Without what no output needs."""
        starts, ends = [x.tensor for x in inputs], [self.shaped(y) for y in outputs]
        # Each output needs a tensor of its own: onert loses one that an operator also reads.
        uses = collections.Counter(
            [*starts, *ends, *(place for operator in self._operators for place in operator.inputs)]
        )
        ends = [
            place if uses[place] == 1 else self._copy(dataclasses.replace(y, tensor=place))
            for place, y in zip(ends, outputs, strict=True)
        ]
        needed, operators = {*starts, *ends}, list[Operator]()
        for operator in reversed(self._operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                operators.insert(0, operator)
        places = {old: new for new, old in enumerate(sorted(needed - {ABSENT}))}

        def moved(old: Sequence[int]) -> tuple[int, ...]:
            return tuple(places.get(place, ABSENT) for place in old)

        return Program(
            tuple(self._tensors[place] for place in places),
            tuple(
                dataclasses.replace(op, inputs=moved(op.inputs), outputs=moved(op.outputs))
                for op in operators
            ),
            moved(starts),
            moved(ends),
            metadata,
        )

    def _copy(self, x: Value) -> int:
        places = x.tensor, self.constant("shape", x.shape, "int32").tensor
        return self._operate("RESHAPE", places, x.shape, x.grid, {})

    def _operate(
        self, name: str, places: tuple[int, ...], shape: Shape, grid: Grid | None, options: Any
    ) -> int:
        output = self.value(shape, grid).tensor
        given = [None if place == ABSENT else self._tensors[place] for place in places]
        version = version_of(name, given, self._tensors[output], options)
        self._operators.append(Operator(name, places, (output,), options, version))
        return output

    def _add(self, tensor: Tensor) -> int:
        name = "/".join(filter(None, [self.layer, tensor.name]))
        earlier = self._names[name]
        self._names[name] += 1
        name = f"{name}:{earlier}" if earlier else name
        self._tensors.append(dataclasses.replace(tensor, name=name))
        return len(self._tensors) - 1

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
