"""Building the step of a streaming model: its values, its state, and operations along time."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax import host, nn
from nnjax.errors import NnjaxError
from nnjax.graph.builder import Builder, Shape
from nnjax.graph.ir import FlatGraph, Op, Tensor
from nnjax.nn.layer import Layer, renamed
from nnjax.nn.layers.masking import Where
from nnjax.nn.quantized.ranges import range_state
from nnjax.patterns import KeyPath
from nnjax.targets.quant_params import QuantParams


class Overhang(NamedTuple):
    """Padding in time that a step cannot produce, so that the next layer must use it up."""

    layer: str = ""
    before: int = 0
    after: int = 0


@dataclasses.dataclass(frozen=True)
class Chunk:
    """What one step holds of a tensor of the model.

    Attributes:
        tensor: The step's tensor.
        axis: The time axis, along which the chunks of all steps join to give the model's tensor.
            None for a value that every step holds whole.
        quant: The quantisation parameters that represent its values exactly, if any do.
        delay: How many positions along `axis` are warm-up, before the first of the sequence.
        summary: For a value that covers the sequence so far, the layer that took time away.
    """

    tensor: Tensor
    axis: int | None = None
    quant: QuantParams | None = None
    delay: int = 0
    summary: str | None = None
    overhang: Overhang = Overhang()  # noqa: RUF009 - it is immutable

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def time(self) -> int:
        assert self.axis is not None
        return self.axis

    @property
    def length(self) -> int:
        """The number of positions in time that each step gives."""
        return self.shape[self.time]

    def resized(self, length: int) -> Shape:
        return resized(self.shape, self.time, length)

    def but(self, **fields: Any) -> "Chunk":
        return dataclasses.replace(self, **fields)


class HopTooShortError(Exception):
    """The step must be built again, with a hop that is `factor` times as long."""

    def __init__(self, factor: int) -> None:
        self.factor = factor


class StepBuilder:
    """The step under construction. Layers that it adds run on integers if their inputs do.

    Attributes:
        has_lengths: Whether the model was trained with sequence lengths.
        layer: The name of the model's layer that is being rewritten.
        initial: For each state input, the value that fills it at the start, as it is stored.
        updates: For each state input, the output that is its next value.
    """

    def __init__(self, graph: FlatGraph, has_lengths: bool) -> None:
        self.has_lengths = has_lengths
        self.builder, self.layer, self._graph = Builder(), "", graph
        self.initial: dict[Tensor, float] = {}
        self.updates: dict[Tensor, Tensor] = {}
        self._inputs: dict[Tensor, Tensor] = {}
        self._owners: dict[KeyPath, str] = {}

    def run(
        self, op: Op, inputs: Sequence[Chunk], shapes: Sequence[Shape], layer: Layer | None = None
    ) -> list[Chunk]:
        """Add an op of the model with its weights, and optionally with other settings.

        The outputs have the timing of the first input.
        """
        tensors, own = [x.tensor for x in inputs], renamed(layer or op.layer, None)
        options: dict[str, Any] = {
            "name": (name := self.builder.reserve(op.name.replace("/", "."))),
            "params": op.params,
            "state": op.state,
            "time_axes": op.time_axes,
            "quantized": op.quantized and dataclasses.replace(op.quantized, name=None),
        }
        if len(shapes) > 1 or isinstance(own, nn.Split):
            outputs = self.builder.add_several(own, tensors, shapes, **options)
        else:
            outputs = (self.builder.add(own, tensors, shape=shapes[0], **options),)
        self.builder.share(name, self._owners.setdefault(op.owner, name))
        quants = [inputs[0].quant if op.keeps_values else y.quant for y in op.outputs]
        return [
            inputs[0].but(tensor=y, quant=dict(enumerate(quants)).get(y.index), overhang=Overhang())
            for y in outputs
        ]

    def add(self, layer: Layer, inputs: Sequence[Chunk], shape: Shape, **flags: Any) -> Chunk:
        """Add a layer without weights. Its output has the first input's timing and scale."""
        x, name = inputs[0], flags.pop("name", f"{self.layer}.{layer.type_name}".replace("/", "."))
        wrapper, state = None, {}
        if x.quant and (len(inputs) > 1 or isinstance(layer, nn.Activation | nn.Reduce)):
            wrapper = nn.Quantized(layer, dtype=x.quant.dtype, ranges="fixed", **flags)
            quants = [*(each.quant or x.quant for each in inputs), x.quant]
            names = wrapper.tensor_names(len(inputs))
            state = dict(zip(names, map(range_state, quants), strict=True))
        tensors = [each.tensor for each in inputs]
        y = self.builder.add(layer, tensors, {}, state, name=name, shape=shape, quantized=wrapper)
        return x.but(tensor=y)

    def constant(self, value: float, shape: Shape, like: Chunk) -> Chunk:
        """An array that is filled with one value, and has as many axes as `like`."""
        layer, name = nn.Constant(0, shape[1:]), f"{self.layer}.constant".replace("/", ".")
        state = {"value": host.full(shape[1:], value)}
        y = self.builder.add(layer, [like.tensor], {}, state, name=name, shape=shape)
        return like.but(tensor=y)

    def as_read_by(self, op: Op, x: Chunk, position: int = 0) -> Chunk:
        """An input of an op, already quantised as that op would, so that state holds integers."""
        wrapper = op.quantized
        if wrapper is None or (x.quant and not wrapper.takes_codes):
            return x
        x = x.but(quant=wrapper.quant(op.state, wrapper.arrival(position)).concrete())
        raw = wrapper.raw_dtype(position)
        flags = {"takes_codes": wrapper.takes_codes, "value_types": (raw,) if raw else ()}
        return self.add(nn.Activation("none"), [x], x.shape, **flags)

    def quantized_early(self, op: Op, x: Chunk) -> Chunk:
        """The input of an op that only moves values, quantised as all its readers would do."""
        readers, origin = list(self._graph.readers(op)), self._graph.origin(op.inputs[0])
        wrappers = [r.quantized for r in readers if r and not isinstance(r.layer, nn.Standardize)]
        is_alike = len(wrappers) == len(readers) and len({w and w.dtype for w in wrappers}) == 1
        if not is_alike or readers[0] is None:
            return x
        position = [self._graph.origin(given) for given in readers[0].inputs].index(origin)
        return self.as_read_by(readers[0], x, position)

    def state(
        self, shape: Shape, quant: QuantParams | None, fill: float = 0, dtype: str = "float32"
    ) -> Chunk:
        """A new input that starts filled with a real value. Give its next value to `update`."""
        name = self.builder.reserve(f"state_{len(self.initial)}")
        given = self.builder.add_input(name, shape, quant.dtype if quant else dtype)
        x, fill = Chunk(given, quant=quant), within_range(fill, quant)
        self.initial[given] = round(fill / quant.scale) + quant.zero_point if quant else fill
        if quant:
            x = self.add(nn.Activation("none"), [x], shape, name=f"read_{name}", takes_codes=True)
        elif dtype != "float32":  # a file takes integers only if a Cast reads them
            x = self.add(nn.Cast(dtype), [x], shape, name=f"read_{name}")
        self._inputs[x.tensor] = given
        return x

    def update(self, state: Chunk, value: Chunk) -> None:
        """Make `value` the output that the caller passes back as `state`."""
        given = self._inputs[state.tensor]
        name = f"next_state_{list(self.initial).index(given)}"
        is_plain = state.quant is None and given.dtype != "float32"
        layer = nn.Cast(given.dtype) if is_plain else nn.Activation("none")
        value = value.but(quant=state.quant)
        self.updates[given] = self.add(
            layer, [value], state.shape, name=name, gives_codes=True
        ).tensor

    def require_multiple(self, x: Chunk, positions: int) -> None:
        """Ask for a hop with which each chunk of `x` holds a multiple of this many positions."""
        if x.length % positions:
            raise HopTooShortError(positions // math.gcd(positions, x.length))

    def cut(self, x: Chunk, start: int, stop: int) -> Chunk:
        """The positions of a chunk from `start` up to `stop`."""
        if (start, stop) == (0, x.length):
            return x
        return self.add(nn.Slice(start, stop, axis=x.time), [x], x.resized(stop - start))

    def joined(self, first: Chunk, second: Chunk) -> Chunk:
        """Two chunks, one after the other in time."""
        shape = first.resized(first.length + second.length)
        return self.add(nn.Concatenate(axis=first.time), [first, second], shape)

    def with_history(self, x: Chunk, positions: int, fill: float = 0) -> Chunk:
        """A chunk after the `positions` before it. Before the first step, they hold `fill`."""
        if positions <= 0:
            return self.cut(x, -positions, x.length)
        history = self.state(x.resized(positions), x.quant, fill)
        both = self.joined(x.but(tensor=history.tensor), x)
        self.update(history, self.cut(both, x.length, both.length))
        return both

    def delayed(self, x: Chunk, positions: int, fill: float = 0) -> Chunk:
        y = self.cut(self.with_history(x, positions, fill), 0, x.length)
        return y.but(delay=x.delay + positions)

    def latest(self, x: Chunk, positions: int) -> Chunk:
        """A sliding window of the last positions, as a value that covers the sequence so far."""
        y = self.with_history(x, positions - x.length)
        return Chunk(y.tensor, quant=x.quant, summary=self.layer)

    def switch(self, x: Chunk, positions: int, before: float, after: float) -> Chunk:
        """A signal that broadcasts to `x`: `before` for the first positions, and then `after`."""
        shape = resized((1,) * len(x.shape), x.time, x.length)
        signal = self.constant(within_range(after, x.quant), shape, x)
        return self.delayed(signal, positions, before)

    def overwritten(self, x: Chunk, positions: int, fill: float = 0) -> Chunk:
        """The stream with its first positions replaced by 0, -inf or inf, or the nearest value."""
        if not positions:
            return x
        if x.quant is None:
            return self.spliced(self.constant(within_range(fill, None), x.shape, x), x, positions)
        if fill:
            layer = nn.Minimum() if fill < 0 else nn.Maximum()
            return self.add(layer, [x, self.switch(x, positions, fill, -fill)], x.shape)
        # With a scale that is a power of two, every runtime multiplies by 1 exactly.
        unit = QuantParams(x.quant.dtype, 2.0**-6, 0)
        return self.add(
            nn.Multiply(), [x, self.switch(x.but(quant=unit), positions, 0, 1)], x.shape
        )

    def spliced(self, first: Chunk, then: Chunk, positions: int) -> Chunk:
        """A stream that is `first` for some positions, and `then` afterwards."""
        if then.quant is None:  # a selection, since warm-up may have given infinities or NaN
            is_over = self.switch(then, positions, 0, 1)
            return self.add(Where(), [is_over, then, first], then.shape).but(delay=then.delay)
        is_open = self.switch(then, positions, math.inf, -math.inf)
        first = self.add(nn.Minimum(), [first.but(quant=then.quant), is_open], then.shape)
        return self.add(
            nn.Maximum(), [self.overwritten(then, positions, -math.inf), first], then.shape
        )


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def within_range(value: float, quant: QuantParams | None) -> float:
    """A real value, clipped to those that float32 or a quantised type can hold."""
    if quant is None:
        return float(np.clip(value, np.finfo(np.float32).min, np.finfo(np.float32).max))
    ends = range_state(quant)
    return float(np.clip(value, ends["low"], ends["high"]))


def looks_ahead(reason: str, advice: str) -> NnjaxError:
    return NnjaxError(f"it cannot stream, because it looks ahead: {reason}. {advice}.")
