"""The twins of Flax's recurrent layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnjax import nn
from nnjax.interop.flax.converter.activations import name_of
from nnjax.interop.flax.converter.marks import marked, refused, twin_step
from nnjax.interop.flax.converter.steps import Step
from nnjax.nn.flax_variables import is_plain
from nnjax.nn.layer import Params


def rnn(module: Any, y: Any, x: jax.Array, given: dict[str, Any]) -> Any:
    if reason := _obstacle(module, x, given):
        return refused(y, x, "RNN", reason)
    carry, steps = y if _setting(module, given, "return_carry") else (None, y)
    is_reversed = _setting(module, given, "reverse")
    # Flax keeps an LSTM's state as (c, h), and nnjax as (h, c).
    start = jax.tree.leaves(given.get("initial_carry"))[::-1]
    arguments = _params(module.cell), x[:, ::-1] if is_reversed else x, *start
    order = -1 if is_reversed and _setting(module, given, "keep_order") else 1
    rule = _rule(module.cell, return_sequences=True)
    steps = marked(steps[:, ::order], "RNN", rule, *arguments)[:, ::order]
    if carry is None:
        return steps
    *c, h = jax.tree.leaves(carry)
    h = marked(h, "RNN", _rule(module.cell), *arguments)
    return (refused(c[0], x, "RNN", "the last cell state c"), h) if c else h, steps


def bidirectional(module: Any, y: Any, x: jax.Array, given: dict[str, Any]) -> Any:
    """Where one layer cannot do it, the two directions have their own twins."""
    sides = module.forward_rnn, module.backward_rnn
    if (
        not all(is_plain(side, nnx.RNN) and not _obstacle(side, x, given) for side in sides)
        or module.merge_fn is not nnx.Bidirectional.merge_fn
        or module.time_major
        or given.get("initial_carry") is not None
        or not isinstance(y, jax.Array)
        or _settings(sides[0].cell) != _settings(sides[1].cell)
    ):
        return y
    params = _params(sides[0].cell) | {"reverse": _params(sides[1].cell)}
    rule = _rule(sides[0].cell, return_sequences=True, bidirectional=True)
    return marked(y, "Bidirectional", rule, params, x)


def _lstm(cell: Any) -> Params:
    def joined(side: str, name: str) -> jax.Array:
        gates = (getattr(cell, (side + gate).replace("if", "if_")) for gate in "ifgo")
        return jnp.concatenate([getattr(gate, name)[...] for gate in gates], -1)

    return _named(joined("i", "kernel"), joined("h", "kernel"), joined("h", "bias"))


def _optimized_lstm(cell: Any) -> Params:
    return _named(cell.dense_i.kernel[...], cell.dense_h.kernel[...], cell.dense_h.bias[...])


def _gru(cell: Any) -> Params:
    def reordered(weight: jax.Array) -> jax.Array:
        reset, update, candidate = jnp.split(weight, 3, -1)
        return jnp.concatenate([update, reset, candidate], -1)

    weights = cell.dense_i.kernel[...], cell.dense_h.kernel[...], cell.dense_i.bias[...]
    return _named(*map(reordered, weights))


def _simple(cell: Any) -> Params:
    recurrent = cell.dense_h.kernel[...] + cell.residual * jnp.eye(cell.hidden_features)
    return _named(cell.dense_i.kernel[...], recurrent, cell.dense_i.bias[...])


def _named(*weights: jax.Array) -> Params:
    return dict(zip(("weight", "recurrent_weight", "bias"), weights, strict=True))


_CELLS: dict[type, tuple[Any, Callable[[Any], Params]]] = {
    nnx.LSTMCell: (nn.LSTM, _lstm),
    nnx.OptimizedLSTMCell: (nn.LSTM, _optimized_lstm),
    nnx.GRUCell: (nn.GRU, _gru),
    nnx.SimpleCell: (nn.RNN, _simple),
}


def _twin(cell: Any) -> Any:
    return next((twin for kind, twin in _CELLS.items() if is_plain(cell, kind)), None)


def _params(cell: Any) -> Params:
    return _twin(cell)[1](cell)


def _settings(cell: Any) -> tuple[Any, ...]:
    return _twin(cell)[0], cell.hidden_features, cell.activation_fn, getattr(cell, "gate_fn", None)


def _rule(cell: Any, **options: bool) -> Callable[..., Step]:
    kind, units, activation, gate = _settings(cell)

    def rule(params: Params, *inputs: Any) -> Step:
        gates = {"gate_activation": name_of(gate)} if gate else {}
        layer = kind(units, activation=name_of(activation), **gates, **options)
        return twin_step(layer, params, {}, *inputs)

    return rule


def _obstacle(module: Any, x: jax.Array, given: dict[str, Any]) -> str | None:
    if _twin(module.cell) is None:
        return f"with a {type(module.cell).__name__}"
    if given.get("seq_lengths") is not None:
        return "with seq_lengths; give the converted model a mask instead"
    if module.cell.carry_init is not None:
        return "with a carry_init"
    if _setting(module, given, "time_major") or x.ndim != 3:
        return "unless its input is (batch, time, features)"
    return None


def _setting(module: Any, given: dict[str, Any], name: str) -> Any:
    return getattr(module, name) if given.get(name) is None else given[name]
