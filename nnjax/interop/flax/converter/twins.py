"""Flax's layers that have a twin in nnjax, which no rule could tell from their operations.

A twin takes the module, what Flax computed, the first input and all arguments by name. It gives
what is to stand for that result in the trace.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.flax.converter import norms, recurrent
from nnjax.interop.flax.converter.marks import marked, refused, twin_step, with_twin
from nnjax.interop.flax.converter.steps import Step
from nnjax.interop.flax.converter.terms import Term, within_module
from nnjax.interop.flax.modules import Network
from nnjax.nn.flax_variables import intercept, is_plain, submodules


def mark_layers(module: nnx.Module) -> None:
    """Make a trace of this copy say which module did what, and which layers have twins."""
    for path, inner in submodules(module):
        # The bridge to Linen takes each of its attributes for a variable.
        if callable(inner) and not isinstance(inner, nnx.bridge.ToNNX):
            twin = next((twin for kind, twin in _TWINS.items() if is_plain(inner, kind)), None)
            intercept(inner, _answering(".".join(path), twin))


def _answering(path: str, twin: Callable[..., Any] | None) -> Callable[..., Any]:
    def around(module: Any, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with within_module(path):
            y = call(*arguments, **options)
            if twin is None:
                return y
            given = inspect.signature(call).bind(*arguments, **options).arguments
            return twin(module, y, *arguments[:1] or [next(iter(given.values()))], given)

    return around


def _dropout(module: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    if y is not x:
        return refused(y, x, "Dropout", "it also drops outside training")
    return with_twin(y, nn.Dropout(module.rate), {}, {}, x) if module.rate else y


def _embed(module: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    weight = module.embedding[...]
    return with_twin(y, nn.Embedding(*weight.shape), {"weight": weight}, {}, x)


def _attention(module: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    inputs = [x, *(given[name] for name in ("inputs_k", "inputs_v") if given.get(name) is not None)]
    unfit = {
        "normalize_qk": module.normalize_qk,
        "decode": module.decode if given.get("decode") is None else given["decode"],
        "an attention_fn of its own": module.attention_fn is not nnx.dot_product_attention,
        "several batch axes": x.ndim != 3,
    }
    if any(unfit.values()):
        return refused(y, inputs, "MultiHeadAttention", f"with {max(unfit, key=unfit.__getitem__)}")
    heads, units = module.query.kernel.shape[1:]

    def projection(own: Any, shape: tuple[int, int], repeats: int = 1) -> dict[str, jax.Array]:
        """Heads that share keys and values get a copy each."""
        params = {"weight": jnp.repeat(own.kernel[...], repeats, 1).reshape(shape)}
        return params | (
            {"bias": jnp.repeat(own.bias[...], repeats, 0).ravel()} if own.use_bias else {}
        )

    params = {"output": projection(module.out, (heads * units, -1))}
    for name in ("query", "key", "value"):
        own = getattr(module, name)
        params[name] = projection(own, (-1, heads * units), heads // own.kernel.shape[1])

    def rule(params: Any, mask: Any, *inputs: Any) -> Step:
        layer = nn.MultiHeadAttention(
            heads,
            key_units=units,
            units=module.out_features,
            causal=_is_causal(mask) or bool(given.get("is_causal")),
            dropout=module.dropout_rate,
            use_bias=module.use_bias,
        )
        return twin_step(layer, params, {}, *inputs)

    return marked(y, "MultiHeadAttention", rule, params, given.get("mask"), *inputs)


def _is_causal(mask: Any) -> bool:
    if mask is None:
        return False
    if isinstance(mask, Term) or not ((np.asarray(mask) != 0) == np.tri(*mask.shape[-2:])).all():
        raise NnjaxError("with a mask other than a causal one")
    return True


def _network(module: Network, y: Any, x: jax.Array, given: dict[str, Any]) -> Any:
    if given.get("mask") is not None or not isinstance(y, jax.Array):
        return refused(y, given["inputs"], "an nnjax network", "with a mask, or several outputs")
    return with_twin(y, module.network, *module.arrays(), *given["inputs"])


_TWINS: dict[type, Callable[..., Any]] = {
    nnx.Dropout: _dropout,
    nnx.Embed: _embed,
    nnx.MultiHeadAttention: _attention,
    nnx.BatchNorm: norms.batch_norm,
    nnx.LayerNorm: norms.layer_norm,
    nnx.RMSNorm: norms.rms_norm,
    nnx.InstanceNorm: norms.instance_norm,
    nnx.GroupNorm: norms.group_norm,
    nnx.RNN: recurrent.rnn,
    nnx.Bidirectional: recurrent.bidirectional,
    Network: _network,
}
