"""Building a network op by op, as the importers do."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from nnjax import nn
from nnjax.graph.ir import Op, Tensor
from nnjax.nn.containers import without_empty
from nnjax.nn.inputs import Example
from nnjax.nn.layer import Context, Layer, Params, State, layer_name, renamed
from nnjax.nn.model import Model

Shape = tuple[int, ...]


class Builder:
    """Collects ops in running order, and wires them into an `nn.Sequential` or an `nn.Graph`.

    Attributes:
        inputs: The network's inputs by name.
        ops: The ops by name. Unlike in a `FlatGraph`, a `Constant` has its one input.

    >>> builder = Builder()
    >>> x = builder.add_input("input", (1, 3))
    >>> y = builder.add(nn.Activation("relu"), [x])
    >>> y = builder.add(nn.Add(), [x, builder.add(nn.Activation("tanh"), [y])])
    >>> list(builder.ops), builder.model([y])(jax.numpy.zeros((5, 3))).shape
    (['activation', 'activation_1', 'add'], (5, 3))
    """

    def __init__(self, separator: str = "_") -> None:
        """`separator` stands between a name that repeats and its number."""
        self.inputs: dict[str, Tensor] = {}
        self.ops: dict[str, Op] = {}
        self._separator = separator
        self._counts: collections.Counter[str] = collections.Counter()
        self._reserved: set[str] = set()
        self._references: dict[Tensor, str] = {}

    def add_input(self, name: str, shape: Shape, dtype: str = "float32") -> Tensor:
        """Add an input of the network. Like every shape here, its shape includes the batch."""
        x = self.inputs[name] = Tensor(shape, dtype, index=len(self.inputs))
        self._references[x] = name
        self._reserved.discard(name)
        return x

    def add(
        self,
        layer: Layer,
        inputs: Sequence[Tensor],
        params: Params | None = None,
        state: State | None = None,
        *,
        name: str | None = None,
        shape: Shape | None = None,
        time_axes: tuple[int, ...] = (),
        quantized: nn.Quantized | None = None,
    ) -> Tensor:
        """Add a float layer with one output, and give that output.

        Args:
            name: It is numbered if it is taken. The default is the layer's name, or else its type.
            shape: The output's. By default the layer is traced to find it, which needs its weights.
            time_axes: Wraps the layer in a `TimeDistributed` for each, from the outermost in.
            quantized: A wrapper to run the layer on integers, whose scales are in `state`.
        """
        name = name or layer.name or layer_name(layer)
        name = name if name in self._reserved else self.reserve(name)
        self._reserved.remove(name)
        op = Op((name,), layer, tuple(inputs), (), params or {}, state or {}, (name,), time_axes)
        y = Tensor(_output_shape(op) if shape is None else shape, source=op.path)
        self.ops[name], self._references[y] = op.but(outputs=(y,), quantized=quantized), name
        return y

    def add_several(
        self, layer: Layer, inputs: Sequence[Tensor], shapes: Sequence[Shape], **options: Any
    ) -> tuple[Tensor, ...]:
        """Add a layer that gives a tuple of outputs with these shapes. Options are `add`'s."""
        op = self._op_of(self.add(layer, inputs, shape=(), **options))
        outputs = tuple(Tensor(shape, source=op.path, index=i) for i, shape in enumerate(shapes))
        self._references |= {y: f"{op.name}/{y.index}" for y in outputs}
        self.ops[op.name] = op.but(outputs=outputs)
        return outputs

    def add_constant(
        self, value: Any, like: Tensor, *, trainable: bool = False, name: str | None = None
    ) -> Tensor:
        """Add an `nn.Constant` that holds `value`, with the batch size and the rank of `like`."""
        while value.shape[:1] == (1,):
            value = value[0, ...]
        layer = nn.Constant(shape=value.shape, trainable=trainable, name=name)
        shape = (like.shape[0], *[1] * (like.ndim - 1 - value.ndim), *value.shape)
        arrays = ({"value": value}, {}) if trainable else ({}, {"value": value})
        return self.add(layer, [like], *arrays, shape=shape)

    def reserve(self, name: str) -> str:
        """Find a free name, numbered if need be, and keep it for the `add` that asks for it."""
        stem = name
        while name in self.ops or name in self.inputs or name in self._reserved:
            self._counts[stem] += 1
            name = f"{stem}{self._separator}{self._counts[stem]}"
        self._reserved.add(name)
        return name

    def producer(self, tensor: Tensor) -> Op | None:
        """The op that gives a tensor, or None for an input."""
        return None if tensor.source is None else self._op_of(tensor)

    def update(
        self,
        output: Tensor,
        params: Params | None = None,
        state: State | None = None,
        *,
        shape: Shape | None = None,
        **settings: Any,
    ) -> Tensor:
        """Change the op that gives `output`: add or replace arrays, and set fields of its layer.

        If the output's shape changes, give the new `shape`, and use the returned tensor afterwards.
        """
        op = self._op_of(output)
        if shape is not None:
            output = dataclasses.replace(output, shape=shape)
            op, self._references[output] = op.but(outputs=(output,)), op.name
        self.ops[op.name] = op.but(
            layer=dataclasses.replace(op.layer, **settings),
            params=op.params | (params or {}),
            state=op.state | (state or {}),
        )
        return output

    def share(self, name: str, owner: str) -> None:
        """Let the op called `name` use the params and state of the op called `owner`."""
        self.ops[name] = self.ops[name].but(owner=(owner,))

    def remove_unused(self, outputs: Sequence[Tensor]) -> None:
        """Remove the ops that no output depends on."""
        needed = {y.source for y in outputs}
        for name, op in reversed(list(self.ops.items())):
            if op.path in needed:
                needed.update([op.owner, *(x.source for x in op.inputs)])
            else:
                del self.ops[name]

    def network(self, outputs: Sequence[Tensor], *, all_nodes: bool = False) -> Layer:
        """An `nn.Sequential` if each op takes the one before and shares nothing; else a graph.

        The graph has an `nn.Node` only where the wiring needs one, or with `all_nodes` everywhere.
        """
        layers: list[Layer] = []
        before = tuple(self.inputs)
        for name, op in self.ops.items():
            layer, inputs = renamed(_wrapped(op), name), self._named(op.inputs)
            is_plain = inputs == before and op.owner == op.path
            layers.append(layer if is_plain else nn.Node(layer, inputs, shares=_shared(op)))
            before = (name,)
        has_nodes = any(isinstance(layer, nn.Node) for layer in layers)
        if self._named(outputs) == before and not has_nodes:
            return nn.Sequential(*layers)
        if all_nodes:
            return self.graph(outputs)
        return nn.Graph(*layers, input_names=tuple(self.inputs), outputs=self._named(outputs))

    def graph(self, outputs: Sequence[Tensor]) -> nn.Graph:
        """An `nn.Graph` with an `nn.Node` for each op, even if the ops form a chain."""
        nodes = (
            nn.Node(
                _wrapped(op),
                self._named(op.inputs),
                name=None if op.layer.name == name else name,
                shares=_shared(op),
            )
            for name, op in self.ops.items()
        )
        return nn.Graph(*nodes, input_names=tuple(self.inputs), outputs=self._named(outputs))

    def arrays(self) -> tuple[Params, State]:
        """The network's params and state, as JAX arrays."""
        owners = {name: op for name, op in self.ops.items() if op.owner == op.path}
        params = without_empty({name: op.params for name, op in owners.items()})
        state = without_empty({name: op.state for name, op in owners.items()})
        return jax.device_put((params, state))

    def model(self, outputs: Sequence[Tensor], **fields: Any) -> Model:
        """A `Model` of `network` and `arrays`, with any further fields such as its `task`."""
        inputs = (jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in self.inputs.values())
        return Model(self.network(outputs), *self.arrays(), Example.of(tuple(inputs)), **fields)

    def _op_of(self, output: Tensor) -> Op:
        assert output.source, "no op gives an input"
        return self.ops[output.source[0]]

    def _named(self, tensors: Sequence[Tensor]) -> tuple[str, ...]:
        return tuple(self._references[x] for x in tensors)


def _wrapped(op: Op) -> Layer:
    layer = op.wrapped
    for axis in reversed(op.time_axes):
        layer = nn.TimeDistributed(layer, axis=axis)
    return layer


def _shared(op: Op) -> str | None:
    return None if op.owner == op.path else op.owner[0]


def _output_shape(op: Op) -> Shape:
    """Trace the float layer. Quantised inputs count as the floats that they stand for."""
    inputs = (jax.ShapeDtypeStruct(x.shape, "float32") for x in op.inputs)
    apply = functools.partial(_wrapped(op).apply, ctx=Context())
    return jax.eval_shape(apply, op.params, op.state, *inputs)[0].shape
