"""Collecting the tensors and operators of a `Program`."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import numpy as np

from nnjax.errors import NnjaxError, listing
from nnjax.graph.backend import Backend, Shape, View
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator, TfliteTensor, version_of
from nnjax.targets.quant_params import QuantParams

# The role in the name of a tensor that holds the values of a `Constant` layer.
CONSTANT_ROLE = "value"


class ProgramBuilder(Backend):
    """A program under construction. Identical operators and constants are emitted once.

    A tensor is named after the current layer and its role there, as in `conv/weight`.

    Attributes:
        kind: `tflite` or `circle`.
        warnings: For each warning, the layers that it is about.
        board_only: Layers written for boards in a form that LiteRT rounds differently.
        unbounded: The float tensors whose padding is filled with an end of float32's range.
        variables: Its inputs, if it builds the condition or the body of a loop.
    """

    def __init__(self, kind: str, *targets: str) -> None:
        super().__init__(*targets)
        self.kind, self.limits = kind, self.target.limits
        self.warnings: dict[str, list[str]] = collections.defaultdict(list)
        self.board_only: list[str] = []
        self.variables: list[View] | None = None
        self._subgraphs: list[Program] = []
        self._tensors: list[TfliteTensor] = []
        self._operators: list[TfliteOperator] = []
        self._emitted: dict[Hashable, int] = {}
        self.unbounded: set[int] = set()
        self._marked: set[int] = set()
        self._names: collections.Counter[str] = collections.Counter()

    def has_kernel(self, operator: str, dtype: str) -> bool:
        """Whether an operator can be emitted as it is, and needs no workaround of others."""
        return self.target.runs(operator, dtype)

    def warn(self, message: str) -> None:
        self.warnings[message].append(self.layer)

    def new_tensor(
        self,
        shape: Shape,
        quant: QuantParams | None = None,
        role: str = "",
        dtype: str = "float32",
        **fields: Any,
    ) -> View:
        index = self._add(_tensor(role, shape, quant, dtype, **fields))
        return View(index, shape, quant, real_dtype="float32" if quant else dtype)

    def mark(self, x: View, role: str) -> None:
        """Give a computed tensor a role, by which the importer knows it."""
        self._marked.add(x.tensor)
        tensor = self._tensors[x.tensor]
        self._tensors[x.tensor] = dataclasses.replace(tensor, name=self._unique_name(role))

    def store(self, tensor: TfliteTensor) -> int:
        """Add a constant tensor, whose name is its role in the layer, and return its index."""
        if tensor.data is not None and not np.isfinite(tensor.data).all():
            raise NnjaxError(f"its {tensor.name} holds NaN or an infinity. Train the model again.")
        arrays = jax.tree.leaves([tensor.data, tensor.scales, tensor.zero_points, tensor.sparsity])
        content = (np.asarray(array).tobytes() for array in arrays)
        # Layers often start with equal biases, which onert-micro must be able to train apart.
        owner = self.layer if (tensor.name, self.kind) == ("bias", "circle") else None
        key = owner, tensor.shape, tensor.type, tensor.quantized_axis, *content
        return self._once(key, lambda: self._add(tensor))

    def constant(self, role: str, values: Any, dtype: str = "float32") -> View:
        """Store an operand that is not quantised, such as a bias or a list of axes."""
        array = np.atleast_1d(np.asarray(values, dtype, order="C"))
        index = self.store(TfliteTensor(role, array.shape, dtype, array))
        return View(index, array.shape, real_dtype=dtype)

    def embed(self, data: np.ndarray, quant: QuantParams | None = None) -> View:
        index = self.store(_tensor(CONSTANT_ROLE, data.shape, quant, data=data))
        return View(index, data.shape, quant, data=data)

    def emit(
        self,
        name: str,
        inputs: Sequence[View | int],
        shape: Shape,
        quant: QuantParams | None = None,
        dtype: str = "float32",
        **options: Any,
    ) -> View:
        """Add an operator, and return its output, which has `dtype` unless it is quantised.

        An input is a view, or a tensor's index.
        """
        indices = tuple(self._in_its_shape(x) if isinstance(x, View) else x for x in inputs)
        like = View(ABSENT, shape, quant, real_dtype="float32" if quant else dtype)
        key = name, indices, shape, quant or dtype, *options.items()
        output = self._once(key, lambda: self._add_operator(name, indices, like, options))
        return dataclasses.replace(like, tensor=output)

    def cleared_variable(self, shape: Shape, quant: QuantParams) -> View:
        """A variable of two axes, which an operator sets to zero in every call."""
        zero = self.embed(np.full((1, 1), quant.zero_point, quant.dtype), quant)
        widths = self.constant("padding", [(0, n - 1) for n in shape], "int32")
        like = View(ABSENT, shape, quant)
        index = self._add_operator("PAD", [zero.tensor, widths.tensor], like, {})
        self._tensors[index] = dataclasses.replace(self._tensors[index], is_variable=True)
        return dataclasses.replace(like, tensor=index)

    def add_intermediates(self, quants: Sequence[QuantParams | None]) -> None:
        """Give the last operator empty tensors, which only state the scales that it uses inside."""
        indices = tuple(self.new_tensor((0,), quant, "intermediate").tensor for quant in quants)
        self._operators[-1] = dataclasses.replace(self._operators[-1], intermediates=indices)

    def subgraph(self, variables: Sequence[View]) -> tuple[Self, list[View]]:
        """A builder for the condition or the body of a loop, and its views of the variables."""
        inner = type(self)(self.kind, *map(str, self.targets))
        inner.layer, inner.warnings, inner.board_only = self.layer, self.warnings, self.board_only
        inner._subgraphs, inner._names = self._subgraphs, self._names  # noqa: SLF001
        inner.variables = [inner.new_tensor(x.shape, x.quant, "old", x.dtype) for x in variables]
        return inner, inner.variables

    def emit_while(
        self, variables: Sequence[View], *parts: tuple["ProgramBuilder", Sequence[View]]
    ) -> list[View]:
        """Add a loop from its condition and its body, each a `subgraph` with its outputs."""
        for inner, outputs in parts:
            self._subgraphs.append(inner.finish(inner.variables or [], outputs))
        count = len(self._subgraphs)
        options = {"cond_subgraph_index": count - 1, "body_subgraph_index": count}
        inputs = tuple(map(self._in_its_shape, variables))
        results = [self.new_tensor(x.shape, x.quant, dtype=x.dtype) for x in variables]
        operator = TfliteOperator("WHILE", inputs, tuple(y.tensor for y in results), options)
        self._operators.append(operator)
        return results

    def unary(self, name: str, x: View, quant: QuantParams | None = None, **options: Any) -> View:
        """Add an elementwise operator. It takes the tensor in whatever shape that has."""
        y = self.emit(name, [x.tensor], self.as_stored(x).shape, quant, **options)
        return y.reshape(*x.shape)

    def convert(self, x: View, quant: QuantParams | None) -> View:
        if quant and x.tensor in self.unbounded:  # tflite-micro would wrap around in int32
            for name, sign in [("MAXIMUM", -1), ("MINIMUM", 1)]:
                x = self.emit(name, [x, self.constant("end", sign * 2**17 * quant.scale)], x.shape)
        return self.unary("QUANTIZE" if quant else "DEQUANTIZE", x, quant)

    def cast(self, x: View, dtype: str) -> View:
        if x.dtype == dtype and not x.quant:
            return x
        if not {x.dtype, dtype} <= {"bool", *self.limits.cast_types}:
            raise NnjaxError(
                f"{self.target} cannot cast {x.dtype} to {dtype}. Use its types, "
                f"{listing(self.limits.cast_types)}; or the target litert."
            )
        if x.quant and self.limits.cast_drops_scale:  # so it gets a copy that nothing else reads
            x = self.emit(
                "RESHAPE", [x, self.constant("shape", x.shape, "int32")], x.shape, x.quant
            )
        return self.emit("CAST", [x], x.shape, dtype=dtype)

    def as_stored(self, x: View) -> View:
        """The view in the shape of its tensor."""
        return x.reshape(*self._tensors[x.tensor].shape)

    def finish(self, inputs: Sequence[View], outputs: Sequence[View]) -> Program:
        """The program, without the operators and tensors that no output needs."""
        starts, ends = [x.tensor for x in inputs], [self._in_its_shape(y) for y in outputs]
        # Each output must be computed into a tensor of its own: onert loses one that an operator
        # also reads, and one with a mark would lose that to the output's name.
        uses = collections.Counter(
            [*starts, *ends, *(index for operator in self._operators for index in operator.inputs)]
        )
        is_main = self.variables is None
        uses.update(self._marked if is_main else ())
        if not is_main:  # a loop hands its invariants on without a copy
            for start, end in zip(starts, ends, strict=False):
                uses[end] = 1 if start == end and ends.count(end) == 1 else uses[end]
        ends = [
            index if uses[index] == 1 and y.data is None else self._reshape(index, y)
            for index, y in zip(ends, outputs, strict=True)
        ]
        needed, operators = {*starts, *ends}, list[TfliteOperator]()
        for operator in reversed(self._operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs + operator.outputs + operator.intermediates)
                operators.insert(0, operator)
        kept = {old: new for new, old in enumerate(sorted(needed - {ABSENT}))}

        def renumbered(indices: Sequence[int]) -> tuple[int, ...]:
            return tuple(kept.get(index, ABSENT) for index in indices)

        return Program(
            tuple(self._tensors[index] for index in kept),
            tuple(
                dataclasses.replace(
                    op,
                    inputs=renumbered(op.inputs),
                    outputs=renumbered(op.outputs),
                    intermediates=renumbered(op.intermediates),
                )
                for op in operators
            ),
            renumbered(starts),
            renumbered(ends),
            subgraphs=tuple(self._subgraphs) if is_main else (),
        )

    def _in_its_shape(self, x: View) -> int:
        """The index of a tensor that has the view's shape. It adds a RESHAPE if one is needed."""
        tensor = self._tensors[x.tensor]
        if tensor.shape == x.shape:
            return x.tensor
        if x.data is not None:
            return self.embed(x.data, x.quant).tensor
        if tensor.data is not None:
            return self.constant("constant", tensor.data.reshape(x.shape), tensor.type).tensor
        return self._once((x.tensor, x.shape), lambda: self._reshape(x.tensor, x))

    def _reshape(self, index: int, like: View) -> int:
        inputs = index, self.constant("shape", like.shape, "int32").tensor
        return self._add_operator("RESHAPE", inputs, like, {})

    def _add_operator(self, name: str, inputs: Sequence[int], like: View, options: Any) -> int:
        output = self.new_tensor(like.shape, like.quant, dtype=like.dtype).tensor
        given = [None if index == ABSENT else self._tensors[index] for index in inputs]
        version = version_of(name, given, self._tensors[output], options)
        self._operators.append(TfliteOperator(name, tuple(inputs), (output,), options, version))
        return output

    def _add(self, tensor: TfliteTensor) -> int:
        self._tensors.append(dataclasses.replace(tensor, name=self._unique_name(tensor.name)))
        return len(self._tensors) - 1

    def _unique_name(self, role: str) -> str:
        name = "/".join(filter(None, [self.layer, role]))
        earlier = self._names[name]
        self._names[name] += 1
        return f"{name}:{earlier}" if earlier else name

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._emitted:
            self._emitted[key] = make()
        return self._emitted[key]


def _tensor(
    role: str, shape: Shape, quant: QuantParams | None, dtype: str = "float32", **fields: Any
) -> TfliteTensor:
    if quant is None:
        return TfliteTensor(role, shape, dtype, **fields)
    scales, zero_points = np.array([quant.scale], np.float32), np.array([quant.zero_point])
    return TfliteTensor(role, shape, quant.dtype, scales=scales, zero_points=zero_points, **fields)
