"""The network under construction: layers are added as operators are read, in the file's terms."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError, listing
from nnjax.formats.registry import from_arrays
from nnjax.interop.tflite.importer.values import AGAIN, Grid, Shape, Value
from nnjax.nn.layer import Context, Layer, Params, State, renamed
from nnjax.nn.structure import undistributed


class Step(NamedTuple):
    layer: Layer
    inputs: tuple[str, ...]
    params: Params
    state: State


class Network:
    """The file's first axis may be its `batch`, that times a number of steps, or anything else.

    The second makes a layer TimeDistributed. The third needs a batch of one: each of the model's
    examples is then a whole tensor of the file.
    """

    def __init__(self, batch: int, inputs: Sequence[str]) -> None:
        self.batch, self.inputs = batch, tuple(inputs)
        self.steps: dict[str, Step] = {}
        self.unpaired: set[str] = set()  # backward LSTMs that await their forward halves
        self._counts: collections.Counter[str] = collections.Counter()
        self._reshapes: dict[tuple[str, Shape], str] = {}

    def add(
        self,
        layer: Layer,
        operands: Sequence[Value],
        params: Params | None = None,
        state: State | None = None,
        *,
        result: Grid | None = None,
        whole: bool = False,
    ) -> Value:
        """Add a float layer, which runs on integers if there is a `result`.

        With `whole`, the layer sees the file's first axis as its axis 1.
        """
        params, state = params or {}, state or {}
        shapes = [x.shape for x in operands]
        whole = whole or len({shape[:1] for shape in shapes}) > 1 or len(shapes[0]) < 2
        operands = [self.with_examples(x, self.example_shape(x.shape, whole)) for x in operands]
        is_folded = not whole and shapes[0][0] != self.batch
        seen = [x.given[is_folded:] for x in operands]
        made = _output_shape(layer, params, state, seen)
        if layer._only_moves_values and result is None:
            kept = operands[0]
        else:
            layer, state = _on_integers(layer, state, operands, result)
            kept = Value("", (), (), result)
        layer = nn.TimeDistributed(layer) if is_folded else layer
        name = self.append(Step(layer, tuple(x.source for x in operands), params, state))
        given = (*operands[0].given[:is_folded], *made)
        shape = made if whole else (shapes[0][0], *made)
        return Value(name, given, shape, kept.grid, kept.form, is_private=kept.is_private)

    def append(self, step: Step) -> str:
        """Its name, which is its kind unless it has one, and numbered where that repeats."""
        layer = undistributed(step.layer)
        layer = layer.layer if isinstance(layer, nn.Quantized) else layer
        kind = layer.activation if isinstance(layer, nn.Activation) else layer.type_name
        name = stem = layer.name or ("requantize" if kind == "none" else kind)
        while name in self.steps or name in self.inputs:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self.steps[name] = step
        return name

    def example_shape(self, shape: Shape, whole: bool = False) -> Shape:
        if self.batch == 1 and (whole or not shape):
            return shape
        if whole or not shape or shape[0] % self.batch:
            raise NnjaxError(
                f"a tensor of shape {list(shape)} mixes the {self.batch} examples of the file's "
                "batch, and a model keeps them apart. Convert it with a batch of one."
            )
        return shape[1:] if shape[0] == self.batch else (shape[0] // self.batch, *shape[1:])

    def with_examples(self, x: Value, shape: Shape) -> Value:
        """`x` from a source that gives each example this shape."""
        if x.given == shape:
            return x
        if (x.source, shape) not in self._reshapes:
            layer = nn.Flatten() if len(shape) == 1 else nn.Reshape(shape)
            self._reshapes[x.source, shape] = self.append(Step(layer, (x.source,), {}, {}))
        return dataclasses.replace(x, source=self._reshapes[x.source, shape], given=shape)

    def padded(self, x: Value) -> Value:
        """nnjax pads only in a convolution. Where none follows, one multiplies by 1."""
        if not x.padding:
            return x
        if len(x.shape) not in (3, 4) or any(x.padding[0] + x.padding[-1]) or x.shape[-1] > 2**16:
            raise NnjaxError(
                f"nnjax cannot import a PAD of {list(x.shape)} by {list(x.padding)}. Pad only the "
                "one or two axes between batch and channels."
            )
        size = (1,) * (len(x.shape) - 2)
        layer = nn.DepthwiseConv(size, padding=x.padding[1:-1], use_bias=False, name="pad")
        weight: Any = np.ones((*size, 1, x.shape[-1]), np.float32)
        if x.grid:
            format = "uint8" if x.grid.dtype == "uint8" else "int8"
            grid = {"scale": 1.0} | ({"zero_point": 0} if format == "uint8" else {})
            weight = from_arrays(format, weight.shape, {"codes": weight.astype(format), **grid})
        return self.add(layer, [x], {"weight": weight}, result=x.grid)

    def settled(self, x: Value) -> Value:
        """`x` as the floats that its codes stand for."""
        return x if x.form == "values" else self._requantized(x)

    def output(self, x: Value) -> str:
        """The name of a layer that gives `x` in the file's shape and type."""
        maker = x.source
        while maker in self.steps and undistributed(self.steps[maker].layer)._only_moves_values:
            maker = self.steps[maker].inputs[0]
        lacks_codes = x.grid is not None and x.form != "codes"
        can_give_codes = x.form == "values" and x.is_private and self._computes(maker)
        if x.source not in self.steps or (lacks_codes and not can_give_codes):
            x = self._requantized(x)
            maker, lacks_codes = x.source, x.grid is not None
        if lacks_codes:
            self.change(maker, gives_codes=True)
        return self.with_examples(x, self.example_shape(x.shape)).source

    def private_layer(self, x: Value) -> Layer | None:
        """The float layer that gives `x` in its present shape, if nothing else takes that."""
        step = self.steps.get(x.source)
        if step is None or not x.is_private or x.grid or x.given[-1:] != x.shape[-1:]:
            return None
        return undistributed(step.layer)

    def change(
        self, name: str, params: Params | None = None, state: State | None = None, **settings: Any
    ) -> None:
        def changed(layer: Layer) -> Layer:
            if isinstance(layer, nn.TimeDistributed):
                return dataclasses.replace(layer, layer=changed(layer.layer))
            return dataclasses.replace(layer, **settings)

        old = self.steps[name]
        self.steps[name] = Step(
            changed(old.layer), old.inputs, old.params | (params or {}), old.state | (state or {})
        )

    def wired(self, outputs: Sequence[str]) -> Layer:
        """A Sequential if each layer takes the one before, and else a Graph."""
        if self.unpaired:
            raise NnjaxError(
                "nnjax cannot import an LSTM that only runs backwards. Join its output to that of "
                "a forward one of the same size, as a bidirectional layer does."
            )
        layers: list[Layer] = []
        before = self.inputs
        for name, step in self.steps.items():
            layer = renamed(step.layer, name)
            layers.append(layer if step.inputs == before else nn.Node(layer, step.inputs))
            before = (name,)
        if tuple(outputs) == before and not any(isinstance(layer, nn.Node) for layer in layers):
            return nn.Sequential(*layers)
        return nn.Graph(*layers, input_names=self.inputs, outputs=outputs)

    def _computes(self, name: str) -> bool:
        layer = undistributed(self.steps[name].layer) if name in self.steps else None
        return isinstance(layer, nn.Quantized) and not isinstance(layer.layer, nn.Standardize)

    def _requantized(self, x: Value) -> Value:
        """From a grid to itself, which changes no code."""
        as_given = x.reshaped((self.batch, *x.given))
        return self.add(nn.Activation("none"), [as_given], result=x.grid).reshaped(x.shape)


def _output_shape(layer: Layer, params: Params, state: State, shapes: Sequence[Shape]) -> Shape:
    inputs = (jax.ShapeDtypeStruct((1, *shape), np.float32) for shape in shapes)
    output, _ = jax.eval_shape(
        functools.partial(layer.apply, ctx=Context()), params, state, *inputs
    )
    if math.prod(output.shape) >= 2**31:
        raise NnjaxError(f"its output would have shape {list(output.shape)}. {AGAIN}")
    return output.shape[1:]


def _on_integers(
    layer: Layer, state: State, operands: Sequence[Value], result: Grid | None
) -> tuple[Layer, State]:
    grids = [*(x.grid for x in operands), result]
    types = [grid.dtype if grid else "float32" for grid in grids]
    if len(set(types)) > 1:
        raise NnjaxError(
            f"it takes {listing(types[:-1])} to {types[-1]}, and nnjax's layers keep one type. "
            "Convert the model with one type of activations."
        )
    if result is None:
        return layer, state
    takes_codes = any(x.form == "codes" for x in operands)
    layer = nn.Quantized(layer, dtype=result.dtype, ranges="fixed", takes_codes=takes_codes)
    if (fixed := layer._fixed_output) and fixed != result[1:]:
        raise NnjaxError(
            f"its output is {result}, but runtimes give it the scale {fixed[0]} and the zero point "
            f"{fixed[1]}. Convert the model again."
        )
    named = zip(layer._tensors(len(operands)), grids, strict=False)
    return layer, state | {name: grid.state() for name, grid in named if grid}
