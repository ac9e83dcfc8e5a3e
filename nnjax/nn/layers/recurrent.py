"""RNN, LSTM and GRU: as cells, which take one step, and over (batch, time, features)."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.errors import (
    NnjaxError,
    any_batch,
    listing,
    require_flag,
    require_integer,
    require_number,
)
from nnjax.nn.layer import Context, Layer, Params, State, WeightRole, key_for, mask_of_each
from nnjax.nn.layers.arguments import (
    in_compute_type,
    require_axes,
    require_step_mask,
    set_activations,
)
from nnjax.nn.layers.elementwise import Dropout
from nnjax.nn.layers.initializers import Initializer, initialize, require_initializer
from nnjax.nn.layers.recurrent_networks import Step, all_steps, one_step
from nnjax.nn.traits import Traits
from nnjax.ops import cells
from nnjax.ops.cells import Weights, cell_step
from nnjax.ops.masks import Masks, first_mask
from nnjax.ops.recurrent import recurrence


@dataclasses.dataclass(frozen=True)
class _Recurrent(Layer):
    """The base of recurrent layers and cells, which makes their weights."""

    units: int
    _: dataclasses.KW_ONLY
    activation: str = "tanh"
    use_bias: bool = True
    use_recurrent_bias: bool = False
    weight_initializer: Initializer = "xavier_uniform"
    recurrent_initializer: Initializer = "orthogonal"
    bias_initializer: Initializer = "zeros"

    def __post_init__(self) -> None:
        require_integer("units", self.units)
        require_flag("use_bias", self.use_bias)
        require_flag("use_recurrent_bias", self.use_recurrent_bias)
        for name in ("weight_initializer", "recurrent_initializer", "bias_initializer"):
            require_initializer(name, getattr(self, name))
        set_activations(self, "activation", "gate_activation")
        self._cell()

    def init(self, key: jax.Array, x: jax.Array, *hidden: jax.Array) -> tuple[Params, State]:
        columns = self._cell().gates * self.units
        wanted = {
            "weight": (self.weight_initializer, (x.shape[-1], columns)),
            "recurrent_weight": (self.recurrent_initializer, (self.units, columns)),
            "bias": self.use_bias and (self.bias_initializer, (columns,)),
            "recurrent_bias": self.use_recurrent_bias and (self.bias_initializer, (columns,)),
        }
        params = {
            name: initialize(how[0], key_for(key, name), how[1])
            for name, how in wanted.items()
            if isinstance(how, tuple)
        }
        return self._adjusted(params), {}

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return {
            f"{direction}{kind}{role}": WeightRole(role, -1 if role == "weight" else None)
            for direction in ("", "reverse/")
            for kind in ("", "recurrent_")
            for role in ("weight", "bias")
        }

    def _cell(self) -> cells.Cell:
        return cells.Elman(self.activation or "none")

    def _adjusted(self, params: Params) -> Params:
        return params

    def _step(self) -> Step:
        return Step(self._cell(), self.units, self.use_bias, self.use_recurrent_bias)

    def _start(self, x: jax.Array, hidden: Sequence[jax.Array], sides: int = 1) -> cells.Hidden:
        """The given state, or zeros."""
        count, shape = self._cell().states, (len(x), sides * self.units)
        if hidden and [part.shape for part in hidden] != [shape] * count:
            raise NnjaxError(
                f"the inputs after the first have shapes "
                f"{listing(any_batch(part.shape) for part in hidden)}. Give no state, or "
                f"{' and '.join('hc'[:count])} of shape {any_batch(shape)}."
            )
        return tuple(hidden) or (jnp.zeros(shape, x.dtype),) * count


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Lstm(_Recurrent):
    gate_activation: str = "sigmoid"
    forget_bias: float = 1.0
    cell_clip: float | None = None

    def _cell(self) -> cells.Cell:
        require_number("forget_bias", self.forget_bias)
        if self.cell_clip is not None:
            require_number("cell_clip", self.cell_clip)
        gate = self.gate_activation or "none"
        clip = float(self.cell_clip or 0) or None
        return cells.Lstm(self.activation or "none", gate, clip)

    def _adjusted(self, params: Params) -> Params:
        if not self.use_bias:
            return params
        return params | {"bias": _with_forget_bias(params["bias"], float(self.forget_bias))}


@host.numpy_if_small
def _with_forget_bias(bias: jax.Array, forget_bias: float) -> jax.Array:
    xp = host.namespace(bias)
    input_gate, forget_gate, *others = xp.split(bias, 4)
    return xp.concatenate([input_gate, forget_gate + forget_bias, *others])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Gru(_Recurrent):
    gate_activation: str = "sigmoid"
    reset_after: bool = True

    def _cell(self) -> cells.Cell:
        require_flag("reset_after", self.reset_after)
        gate = self.gate_activation or "none"
        kind = cells.Gru if self.reset_after else cells.GruResetBefore
        return kind(self.activation or "none", gate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OneStep(_Recurrent):
    def apply(
        self, params: Params, state: State, x: jax.Array, *hidden: jax.Array, ctx: Context
    ) -> tuple[Any, State]:
        require_axes(x, "features")
        x = in_compute_type(x, ctx)
        new = cell_step(self._cell(), x, self._start(x, hidden), _weights(params), ctx.target)
        return new if len(new) > 1 else new[0], state

    def expand(self, x: Any, *hidden: Any) -> Layer:
        return one_step(self._step(), bool(hidden))

    def _expanded_weights(self) -> Mapping[str, tuple[str, slice]]:
        return self._step().weights()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AllSteps(_Recurrent):
    return_sequences: bool = False
    return_state: bool = False
    bidirectional: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("return_sequences", "return_state", "bidirectional"):
            require_flag(name, getattr(self, name))
        require_number("dropout", self.dropout, below=1)

    def init(self, key: jax.Array, x: jax.Array, *hidden: jax.Array) -> tuple[Params, State]:
        params, state = super().init(key, x)
        if self.bidirectional:
            params["reverse"], _ = super().init(key_for(key, "reverse"), x)
        return params, state

    def apply(
        self, params: Params, state: State, x: jax.Array, *hidden: jax.Array, ctx: Context
    ) -> tuple[Any, State]:
        require_axes(x, "time", "features")
        mask, sides = mask_of_each([x, *hidden], ctx)[0], 1 + self.bidirectional
        require_step_mask(mask)
        x = in_compute_type(x, ctx)
        start = self._start(x, hidden, sides)
        kept = None
        if ctx.training and self.dropout:
            ones = jnp.ones((*x.shape[:2], sides * self.units), x.dtype)
            kept, _ = Dropout(self.dropout).apply({}, {}, ones, ctx=ctx)

        def run(side: int) -> Any:
            own = jax.tree.map(lambda part: jnp.split(part, sides, -1)[side], (start, kept))
            weights = _weights(params["reverse"] if side else params)
            return recurrence(
                self._cell(),
                x,
                own[0],
                weights,
                mask=mask,
                kept=own[1],
                reverse=bool(side),
                sequences=self.return_sequences,
                target=ctx.target,
            )

        steps, last = jax.tree.map(
            lambda *halves: jnp.concatenate(halves, -1), *map(run, range(sides))
        )
        y = steps if self.return_sequences else last[0]
        return (y, *last) if self.return_state else y, state

    def expand(self, x: Any, *hidden: Any) -> Layer:
        return all_steps(
            self._step(),
            bool(hidden),
            return_sequences=self.return_sequences,
            return_state=self.return_state,
            bidirectional=self.bidirectional,
            dropout=self.dropout,
        )

    def _expanded_weights(self) -> Mapping[str, tuple[str, slice]]:
        return {
            f"{side}/step/{name}": (prefix + source, columns)
            for side, prefix in [("forward", ""), ("reverse", "reverse/")]
            for name, (source, columns) in self._step().weights().items()
        }

    def output_mask(self, mask: jax.Array) -> Masks:
        if not self.return_sequences:
            return None
        return (mask, *[None] * self._cell().states) if self.return_state else mask

    def _output_masks(self, masks: Masks) -> Masks:
        return super()._output_masks(first_mask(masks))

    def _traits(self) -> Traits:
        return Traits(casts_input=True, is_random=self.dropout > 0)


def _weights(params: Params) -> Weights:
    return Weights(**{name: params[name] for name in Weights._fields if name in params})


@dataclasses.dataclass(frozen=True)
class RNN(_AllSteps):
    """A simple recurrent layer: `h = activation(x @ weight + h @ recurrent_weight + bias)`.

    It takes (batch, time, features), and skips padded steps. An optional second input is the
    initial state, which is otherwise zero.

    Attributes:
        units: The width of h.
        activation: The activation of h, or of a gated layer's candidate.
        use_bias: Whether to add a bias.
        use_recurrent_bias: Whether the recurrent matmul has a bias of its own.
        weight_initializer: The initialiser of `weight`, as in `FullyConnected`.
        recurrent_initializer: The initialiser of `recurrent_weight`.
        bias_initializer: The initialiser of the biases.
        return_sequences: Whether to give h at every step, or only after the last real one.
        return_state: Whether the last state follows as further outputs.
        bidirectional: Adds a second set of weights, under `reverse`, that runs backwards. Outputs
            and states are then twice as wide, the forward half first.
        dropout: The dropout rate of each new h.
    """


@dataclasses.dataclass(frozen=True)
class LSTM(_Lstm, _AllSteps):
    """A long short-term memory layer. It is used like `RNN`, and its state is (h, c).

    The weights' columns are the input gate, forget gate, candidate and output gate.

    Attributes:
        gate_activation: The activation of the three gates.
        forget_bias: Added to the forget gate's initial bias.
        cell_clip: A limit on the magnitude of c.
    """


@dataclasses.dataclass(frozen=True)
class GRU(_Gru, _AllSteps):
    """A gated recurrent unit layer. It is used like `RNN`.

    The weights' columns are the update gate z, the reset gate and the candidate g, and
    `h = z * h + (1 - z) * g`.

    Attributes:
        gate_activation: The activation of the two gates.
        reset_after: Whether the reset gate multiplies the recurrent matmul, or h before it.
    """


@dataclasses.dataclass(frozen=True)
class RNNCell(_OneStep):
    """One step of `RNN`, with the same params, so that a trained one can stream: (x, h) to h."""


@dataclasses.dataclass(frozen=True)
class LSTMCell(_Lstm, _OneStep):
    """One step of `LSTM`, with the same params: from (x, h, c) to (h, c)."""


@dataclasses.dataclass(frozen=True)
class GRUCell(_Gru, _OneStep):
    """One step of `GRU`, with the same params: from (x, h) to h."""
