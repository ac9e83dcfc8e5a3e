"""The back end for the layers that learn: it emits float32 calls, and records their gradients.

Each rule for a gradient is written beside the forward call that it belongs to, and runs only if its
input depends on a trained weight. A value is saved by being mentioned in such a rule, since the
arena's planner keeps a buffer until its last use.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from nnjax.formats.affine import Affine
from nnjax.formats.encoded import Weight, as_float32
from nnjax.graph.backend import Backend, Shape, View
from nnjax.graph.ir import Op
from nnjax.interop.c.ir import Array, Buffer, Call, ConstantArray, Overlap, Step, Struct
from nnjax.interop.tflite.exporter.lengths import without_repeats
from nnjax.targets.quant_params import QuantParams

# From the gradient of a call's output to its contribution to that of one input.
Pullback = Callable[[View], View]


class TensorData(NamedTuple):
    """The array of a tensor, whose real values are `(value - zero_point) * scale`."""

    array: Array
    zero_point: float = 0.0
    scale: float = 1.0


class Factor(NamedTuple):
    """Values of a tensor, chosen by a strided view of its `positions`."""

    tensor: View
    at: np.ndarray

    @classmethod
    def of(cls, x: "View | Self") -> "Factor":
        return Factor(x, positions(x.shape)) if isinstance(x, View) else x


class Product(NamedTuple):
    """A term `a * b` of a sum, for the positions `at` or else for all. The three broadcast."""

    a: View | Factor
    b: View | Factor | float = 1.0
    at: np.ndarray | None = None


class LearntWeight(NamedTuple):
    """The values of a weight that lie in RAM: all, or those of the `units` along its last axis."""

    buffer: Buffer
    shape: Shape
    units: range | None


class Tape(Backend):
    """The calls of a forward pass and, if it `trains`, the rules of its backward pass.

    Attributes:
        weights: The tensor of each trained weight, by name.
        originals: The weights as they were before any became float32, by name.
        length_array: Where the length of the sequence lies, if the model takes one.
    """

    def __init__(
        self,
        inputs: Sequence[TensorData],
        length: Array | None,
        learnt: Mapping[str, LearntWeight],
        originals: Mapping[str, Weight],
        trains: bool,
    ) -> None:
        super().__init__("tflm")
        self.steps: list[Step] = []
        self.learnt, self.originals, self.length_array = learnt, originals, length
        self._inputs, self._stored = list(inputs), list[TensorData]()
        self._rules: list[tuple[View, View, str, Pullback]] = []
        self.weights = {
            name: self.view(TensorData(w.buffer), w.shape) for name, w in learnt.items()
        }
        self._learning = {w.tensor for w in self.weights.values() if trains}

    def new_tensor(
        self, shape: Shape, quant: QuantParams | None = None, role: str = "", dtype: str = "float32"
    ) -> View:
        if role == "input":
            return self.view(self._inputs.pop(0), shape)
        return self.view(TensorData(Buffer.new(self.layer, dtype, math.prod(shape))), shape)

    def embed(self, data: Any, quant: QuantParams | None = None, role: str = "value") -> View:
        values = np.ascontiguousarray(data, np.float32).reshape(np.shape(data))
        return self.view(TensorData(ConstantArray(role, values)), values.shape)

    def convert(self, x: View, quant: QuantParams | None) -> View:
        return x  # only the frozen layers quantise, and the kernels read their results as they are

    def cast(self, x: View, dtype: str) -> View:
        return x

    def view(self, stored: TensorData, shape: Shape) -> View:
        self._stored.append(stored)
        return View(len(self._stored) - 1, shape)

    def stored(self, x: View) -> TensorData:
        return self._stored[x.tensor]

    def buffer(self, x: View) -> Buffer:
        array = self.stored(x).array
        assert isinstance(array, Buffer)
        return array

    def floats(self, x: View) -> Array:
        """The real values of a tensor in float32."""
        is_float = self.stored(x).array.dtype == "float32"
        return self.stored(x if is_float else self.sum(x.shape, Product(x))).array

    def weight(self, op: Op, name: str) -> View:
        """A weight that trains whole or not at all, in float32."""
        trained = self.weights.get(op.weight_name(name))
        return trained or self.embed(as_float32(op.params[name]), role=name)

    def call(self, kernel: str, *arguments: Any, **fields: Any) -> None:
        self.steps.append(Call(kernel, arguments, layer=self.layer, **fields))

    def zeros(self, shape: Shape) -> View:
        y = self.new_tensor(shape)
        self.call("clear_floats", self.buffer(y), y.size)
        return y

    def real(self, thresholds: np.ndarray) -> View:
        """1 where a value is real and 0 in the padding, with size 1 along axes that are alike."""
        own = np.ascontiguousarray(without_repeats(thresholds), np.int32)
        y = self.new_tensor(own.shape)
        arguments = ConstantArray("thresholds", own), y.size, self.length_array, self.buffer(y)
        self.call("flag_real_values", *arguments)
        return y

    def learns(self, x: View) -> bool:
        """Whether the backward pass computes this tensor's gradient."""
        return x.tensor in self._learning

    def record(self, y: View, x: View, pullback: Pullback) -> None:
        """Note how the gradient of `y` reaches `x`. The rules of one call run last to first."""
        if self.learns(x):
            self._learning.add(y.tensor)
            self._rules.append((y, x, self.layer, pullback))

    def stop_gradient(self, x: View) -> View:
        return self.view(self.stored(x), x.shape)

    def backward(self, seeds: Sequence[tuple[View, View]]) -> dict[str, View]:
        """Emit the backward pass from (output, gradient) pairs, and give the weights' gradients."""
        gradients: dict[int, View] = {}

        def add(x: View, gradient: View) -> None:
            gradient = gradient.reshape(x.size)
            if earlier := gradients.get(x.tensor):
                gradient = self.sum((x.size,), Product(gradient), Product(earlier))
            gradients[x.tensor] = gradient

        self._learning = set()  # nothing differentiates the backward pass
        for y, gradient in seeds:
            add(y, gradient)
        for y, x, layer, pullback in reversed(self._rules):
            if y.tensor in gradients:
                self.layer = layer
                add(x, pullback(gradients[y.tensor].reshape(*y.shape)))
        weights = self.weights.items()
        return {name: gradients.get(w.tensor) or self.zeros(w.shape) for name, w in weights}

    def sum(self, shape: Shape, *terms: Product, into: Buffer | None = None) -> View:
        """A sum of products. Where several values of a term go to one position, they add up."""
        y = self.view(TensorData(into), shape) if into else self.new_tensor(shape)
        for number, term in enumerate(terms):
            b = self.embed(term.b) if isinstance(term.b, float | int) else term.b
            a, b = Factor.of(term.a), Factor.of(b)
            at, *sources = np.broadcast_arrays(
                positions(shape) if term.at is None else term.at, a.at, b.at
            )
            a, b = (own._replace(at=at) for own, at in zip((a, b), sources, strict=True))
            self._multiply(Factor(y, at), a, b, is_first=number == 0)
            for own, other in ((a, b), (b, a)):
                self.record(y, own.tensor, self._pullback(at, own, other))
        return y

    def _pullback(self, at: np.ndarray, own: Factor, other: Factor) -> Pullback:
        """The rule for one factor of a product, which is a product too."""

        def pullback(dy: View) -> View:
            factor = self.stored(other.tensor).array
            is_one = isinstance(factor, ConstantArray) and (factor.values == 1).all()
            if is_one and _is_whole(own) and _is_whole(Factor(dy, at)):
                return dy
            return self.sum(own.tensor.shape, Product(Factor(dy, at), other, own.at))

        return pullback

    def _multiply(self, y: Factor, a: Factor, b: Factor, is_first: bool) -> None:
        assigns = is_first and y.at.size == y.tensor.size and _strides(y.at).all()
        output, first, second = self.buffer(y.tensor), self.stored(a.tensor), self.stored(b.tensor)
        if is_first and not assigns:
            self.call("clear_floats", output, output.size)
        axes = _merged_axes(y.at, a.at, b.at)
        fields = {
            "axes": ConstantArray("axes", axes),
            "rank": len(axes),
            "rows": math.prod(axes[:-1, 0].tolist()),
            "accumulates": int(not assigns),
            **{f"{n}_start": int(x.at.flat[0]) for n, x in zip("yab", (y, a, b), strict=True)},
            "a_zero_point": first.zero_point,
            "b_zero_point": second.zero_point,
            "scale": first.scale * second.scale,
        }
        in_place = [self.stored(x.tensor).array for x in (a, b) if _is_whole(x) and _is_whole(y)]
        self.call(
            f"strided_product_of_{first.array.dtype}_and_{second.array.dtype}",
            *(Struct("strided_product", fields), first.array, second.array, output),
            overlaps=[overlap for x in in_place if assigns for overlap in exactly_over(output, x)],
        )


def positions(shape: Shape) -> np.ndarray:
    """The index of each value of a tensor. NumPy's views of it describe strided access."""
    return np.arange(math.prod(shape)).reshape(shape)


def exactly_over(y: Buffer, x: Array) -> list[Overlap]:
    """Permission for an elementwise call to work in place."""
    return [Overlap(y, x, is_exact=True)] if x.dtype == y.dtype else []


def as_integers(weight: Weight) -> tuple[np.ndarray, np.ndarray]:
    """A weight as (inputs, units), in integers if it has any, and the scale of each unit."""
    units = weight.shape[-1] if weight.shape else 1
    if not (isinstance(weight, Affine) and weight.output_axis == len(weight.shape) - 1):
        return np.asarray(as_float32(weight)).reshape(-1, units), np.ones(units, np.float32)
    values = np.asarray(weight.centered_values()).T
    dtype = "int8" if weight.zero_point is None else "int16"
    return values.astype(dtype), np.broadcast_to(np.asarray(weight.scale), units).copy()


def _strides(at: np.ndarray) -> np.ndarray:
    """The strides of the axes that have several positions."""
    return np.array([s // at.itemsize for n, s in zip(at.shape, at.strides, strict=True) if n > 1])


def _is_whole(x: Factor) -> bool:
    """Whether it is all of its tensor's values, in order."""
    return x.at.size == x.tensor.size and np.array_equal(x.at.ravel(), np.arange(x.at.size))


def _merged_axes(*views: np.ndarray) -> np.ndarray:
    """A row of size and strides for each axis, with those merged that all views cross evenly."""
    axes: list[list[int]] = []
    sizes = [n for n in views[0].shape if n > 1]
    for size, *strides in zip(sizes, *map(_strides, views), strict=True):
        if axes and axes[-1][1:] == [size * stride for stride in strides]:
            size *= axes.pop()[0]
        axes.append([size, *strides])
    return np.array(axes or [[1, 0, 0, 0]], np.int32)
