"""Attention layers. They take (query, key, value), each (batch, time, features).

Without a value the key stands for it, and without a key the query does.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from nnjax import host
from nnjax.errors import (
    NnjaxError,
    any_batch,
    listing,
    require_choice,
    require_flag,
    require_integer,
    require_number,
)
from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import (
    ADDED_LATER,
    Context,
    Layer,
    OutputAndState,
    Params,
    State,
    WeightRole,
    key_for,
    mask_of_each,
    with_masks,
)
from nnjax.nn.layers.arguments import in_compute_type, require_axes, require_step_mask
from nnjax.nn.layers.dense import FullyConnected
from nnjax.nn.layers.elementwise import Dropout
from nnjax.nn.layers.initializers import Initializer
from nnjax.nn.traits import Traits
from nnjax.ops.attention import attend, visible_keys, weights_of_visible
from nnjax.ops.fused_attention import fused_attention
from nnjax.ops.masks import Masks, first_mask, mask_of, zero_padding

_PROJECTIONS = ("query", "key", "value", "output")
_MAX_WINDOW = 2**13


def _added_later(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={ADDED_LATER: True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    """Dot-product attention, `softmax(query @ key.T) @ value`, with no weights of its own.

    It takes (query, key, value). The key stands for a missing value, and the query for a missing
    key. A fourth input, (batch, heads, queries, keys) or with 1 for heads, is added to the scores.

    Attributes:
        scaled: Whether scores are divided by the square root of a head's width.
        causal: Whether a query sees only the keys up to its own step.
        window: With `causal`, how many keys a query sees: its own step's and those just before.
            Only attention with a window can be streamed.
        heads: The number of equal parts of the features that attend separately.
        dropout: The dropout rate of the attention weights.
        output: `values`; `weights` for the attention weights before dropout, shaped as the fourth
            input; or `mean_weights` for their mean over the heads.
    """

    scaled: bool = True
    causal: bool = False
    window: int | None = _added_later(None)
    heads: int = _added_later(1)
    dropout: float = _added_later(0.0)
    output: str = _added_later("values")

    def __post_init__(self) -> None:
        require_flag("scaled", self.scaled)
        require_flag("causal", self.causal)
        require_integer("heads", self.heads)
        require_number("dropout", self.dropout, below=1)
        require_choice("output", self.output, ["values", "weights", "mean_weights"])
        if self.window is not None:
            require_integer("window", self.window)
            if not self.causal or self.window > _MAX_WINDOW:
                raise NnjaxError(
                    f"window is {self.window}, and causal is {self.causal}. A window counts back "
                    f"from the query's own step: set causal, and give at most {_MAX_WINDOW}."
                )

    def apply(
        self,
        params: Params,
        state: State,
        query: jax.Array,
        key: jax.Array | None = None,
        value: jax.Array | None = None,
        scores: jax.Array | None = None,
        *,
        ctx: Context,
    ) -> OutputAndState:
        operands, masks = _operands(query, key, value, ctx, scores)
        q, k, v = in_heads(self, operands)
        if scores is None and self.output == "values" and not (self.window or self._drops(ctx)):
            scale = score_scale(self, k)
            y = fused_attention(
                q, k, v, scale=scale, causal=self.causal, target=ctx.target, **masks
            )
            return y.reshape(*q.shape[:2], -1), state
        weights = self._weights(q, k, scores, self._visible(q, k, **masks))
        return self._output_from(weights, v, ctx), state

    def output_mask(self, mask: jax.Array) -> Masks:
        return None if self.output == "weights" else mask

    def _weights(self, q: Any, k: Any, scores: Any, visible: Any) -> jax.Array:
        if scores is not None:
            _require_scores(scores, (len(q), self.heads, q.shape[1], k.shape[1]))
        return weights_of_visible(q, k, visible, score_scale(self, k), scores, may_see_none=True)

    def _output_from(self, weights: jax.Array, v: jax.Array, ctx: Context) -> jax.Array:
        if self.output != "values":
            return (weights if self.output == "weights" else weights.mean(1)).astype(v.dtype)
        kept, _ = Dropout(self.dropout).apply({}, {}, weights, ctx=ctx)
        y = attend(kept, v)
        return y.reshape(*y.shape[:2], -1)

    def _drops(self, ctx: Context) -> bool:
        return ctx.training and self.dropout > 0 and self.output == "values"

    def _visible(self, q: Any, k: Any, query_mask: Any, key_mask: Any) -> Any:
        """Which keys each query sees. A padded query has no weights."""
        visible = visible_keys(q, k, query_mask, key_mask, self.causal, self.window)
        if query_mask is None or self.output == "values":
            return visible
        return visible & query_mask[:, None, :, None]

    def _output_masks(self, masks: Masks) -> Masks:
        return super()._output_masks(first_mask(masks))

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        after = super()._masks_after(masks, inputs, output)
        each = mask_of_each(inputs, with_masks(Context(), masks))
        keys = each[min(1, len(inputs) - 1)]
        if self.output == "values" or keys is None:
            return after
        real = keys[:, None] if each[0] is None else keys[:, None] & each[0][:, :, None]
        real = real[:, None] if self.output == "weights" else real
        return mask_of(real, output.shape, leading=after)

    def _traits(self) -> Traits:
        return Traits(is_random=self.dropout > 0 and self.output == "values")


@dataclasses.dataclass(frozen=True)
class MultiHeadAttention(Layer):
    """Scaled dot-product attention in several heads, with input and output projections.

    A fourth input, (batch, heads, queries, keys) or with 1 for heads, is added to the scores.

    Attributes:
        heads: The number of heads.
        key_units: The width of one head's queries and keys. The default is the query's
            width divided by `heads`.
        value_units: The width of one head's values. The default is `key_units`.
        units: The width of the output. The default is the query's.
        causal: Whether a query sees only the keys up to its own step.
        window: With `causal`, how many keys a query sees: its own step's and those just before.
            Only attention with a window can be streamed.
        dropout: The dropout rate of the attention weights.
        use_bias: Whether the projections have biases.
        return_weights: `heads` adds a second output, the weights before dropout, shaped as the
            fourth input; `mean` averages them over the heads.
        weight_initializer: The initialiser of the projections, as in `FullyConnected`.
        bias_initializer: The initialiser of the biases.
    """

    heads: int
    _: dataclasses.KW_ONLY
    key_units: int | None = None
    value_units: int | None = None
    units: int | None = None
    causal: bool = False
    window: int | None = _added_later(None)
    dropout: float = 0.0
    use_bias: bool = True
    return_weights: str = "none"
    weight_initializer: Initializer = "xavier_uniform"
    bias_initializer: Initializer = "zeros"

    def __post_init__(self) -> None:
        for name in ("key_units", "value_units", "units"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        require_choice("return_weights", self.return_weights, ["none", "heads", "mean"])
        self._projection(1), self._attention()  # these check the settings that they are given

    def init(self, key: jax.Array, *inputs: jax.Array) -> tuple[Params, State]:
        query, keys, values = with_defaults(inputs)
        widths = self._widths(query)
        examples = query, keys, values, host.full((1, widths[2]), 0)
        return {
            name: self._projection(width).init(key_for(key, name), x)[0]
            for name, width, x in zip(_PROJECTIONS, widths, examples, strict=True)
        }, {}

    def apply(
        self,
        params: Params,
        state: State,
        query: jax.Array,
        key: jax.Array | None = None,
        value: jax.Array | None = None,
        scores: jax.Array | None = None,
        *,
        ctx: Context,
    ) -> tuple[Any, State]:
        def project(name: str, x: jax.Array) -> jax.Array:
            layer = self._projection(params[name]["weight"].shape[-1])
            return layer.apply(params[name], {}, x, ctx=ctx)[0]

        operands, masks = _operands(query, key, value, ctx, scores)
        projected = list(map(project, _PROJECTIONS, operands))
        if self.return_weights != "none":
            values, weights = self._values_and_weights(projected, scores, masks, ctx)
            y = project("output", values)
            return (y, weights.astype(y.dtype)), state
        inputs = [*projected, *([] if scores is None else [scores])]
        each = (masks["query_mask"], masks["key_mask"], masks["key_mask"], None)[: len(inputs)]
        inner = with_masks(ctx, each if jax.tree.leaves(each) else None)
        return project("output", self._attention().apply({}, {}, *inputs, ctx=inner)[0]), state

    def expand(self, query: Any, key: Any = None, value: Any = None, scores: Any = None) -> Layer:
        """Four dense layers around an `Attention`."""
        given = [x for x in (query, key, value, scores) if x is not None]
        names = [f"input_{i}" for i in range(len(given))]
        *projections, output = map(self._projection, self._widths(query))
        sources = zip(projections, with_defaults(names), _PROJECTIONS, strict=False)
        inputs = (*_PROJECTIONS[:3], *names[3:])
        nodes = [
            *(Node(layer, source, name=name) for layer, source, name in sources),
            Node(self._attention(), inputs, name="attention"),
            Node(output, name="output"),
        ]
        if self.return_weights == "none":
            return Graph(*nodes, input_names=names)
        weights = Node(self._attention(weights=True), inputs, name="weights")
        return Graph(*nodes, weights, input_names=names, outputs=("output", "weights"))

    def output_mask(self, mask: jax.Array) -> Masks:
        return {"none": mask, "mean": (mask, mask), "heads": (mask, None)}[self.return_weights]

    def weight_roles(self) -> Mapping[str, WeightRole]:
        roles = self._projection(1).weight_roles().items()
        return {f"{part}/{name}": role for part in _PROJECTIONS for name, role in roles}

    def _output_masks(self, masks: Masks) -> Masks:
        return super()._output_masks(first_mask(masks))

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        after = super()._masks_after(masks, inputs, output)
        if self.return_weights == "none":
            return after
        weights = self._attention(weights=True)._masks_after(masks, inputs, output[1])
        return after if weights is None else ((after or (None, None))[0], weights)

    def _values_and_weights(
        self, projected: Sequence[jax.Array], scores: Any, masks: Mapping[str, Any], ctx: Context
    ) -> tuple[jax.Array, jax.Array]:
        """Compute both from one softmax, so that their gradients are added in float32."""
        of_values, of_weights = self._attention(), self._attention(weights=True)
        q, k, v = in_heads(of_values, projected)
        weights = of_weights._weights(q, k, scores, of_weights._visible(q, k, **masks))
        return of_values._output_from(weights, v, ctx), of_weights._output_from(weights, v, ctx)

    def _widths(self, query: Any) -> tuple[int, ...]:
        """The widths of the projections."""
        require_axes(query, "time", "features")
        if self.key_units is None and query.shape[-1] % self.heads:
            raise NnjaxError(
                f"{self.heads} heads cannot share the query's {query.shape[-1]} features equally. "
                "Change heads, or give key_units."
            )
        key_units = self.key_units or query.shape[-1] // self.heads
        key_width = self.heads * key_units
        value_width = self.heads * (self.value_units or key_units)
        return key_width, key_width, value_width, self.units or query.shape[-1]

    def _attention(self, weights: bool = False) -> Attention:
        outputs = {"heads": "weights", "mean": "mean_weights"}
        return Attention(
            causal=self.causal,
            window=self.window,
            heads=self.heads,
            dropout=self.dropout,
            output=outputs[self.return_weights] if weights else "values",
        )

    def _projection(self, units: int) -> FullyConnected:
        return FullyConnected(
            units,
            use_bias=self.use_bias,
            weight_initializer=self.weight_initializer,
            bias_initializer=self.bias_initializer,
        )

    def _traits(self) -> Traits:
        return Traits(ends_linearly=True, is_random=self.dropout > 0)


def with_defaults(inputs: Sequence[Any]) -> list[Any]:
    """Query, key and value, or something of each, from those that a layer was given."""
    return [*inputs, inputs[-1], inputs[-1]][:3]


def in_heads(layer: Attention, operands: Sequence[Any]) -> list[Any]:
    """Query, key and value as (batch, time, heads, units)."""
    query, key, _ = operands
    if query.shape[-1] != key.shape[-1]:
        raise NnjaxError(
            f"query and key have shapes {any_batch(query.shape)} and {any_batch(key.shape)}. "
            "Give both the same width."
        )
    if uneven := [x.shape[-1] for x in operands if x.shape[-1] % layer.heads]:
        raise NnjaxError(
            f"{layer.heads} heads cannot share {uneven[0]} features equally. Change heads."
        )
    return [x.reshape(*x.shape[:2], layer.heads, -1) for x in operands]


def score_scale(layer: Attention, key: Any) -> float:
    return key.shape[-1] ** -0.5 if layer.scaled else 1.0


def step_masks(inputs: Sequence[Any], ctx: Context) -> dict[str, Any]:
    """The masks of the queries and of the keys."""
    queries, keys, values = with_defaults(mask_of_each(inputs, ctx))
    return {"query_mask": queries, "key_mask": values if keys is None else keys}


def _operands(
    query: jax.Array, key: Any, value: Any, ctx: Context, scores: Any = None
) -> tuple[list[jax.Array], dict[str, Any]]:
    """Query, key and value with their padding cleared, and the masks of queries and keys."""
    given = [x for x in (query, key, value, scores) if x is not None]
    pairs = with_defaults(list(zip(given, mask_of_each(given, ctx), strict=True)))
    for x, mask in pairs:
        require_axes(x, "time", "features")
        require_step_mask(mask)
    operands = [zero_padding(in_compute_type(x, ctx), mask) for x, mask in pairs]
    if operands[1].shape[1] != operands[2].shape[1]:
        raise NnjaxError(
            f"query, key and value have shapes {listing(any_batch(x.shape) for x in operands)}. "
            "Give key and value the same number of steps."
        )
    return operands, step_masks(given, ctx)


def _require_scores(scores: jax.Array, wanted: tuple[int, ...]) -> None:
    fits = scores.ndim == 4 and all(n in (1, w) for n, w in zip(scores.shape, wanted, strict=True))
    if not fits or scores.dtype == bool:
        raise NnjaxError(
            f"the fourth input is {scores.dtype} of shape {any_batch(scores.shape)}. It is added "
            f"to the scores, so give numbers of shape {any_batch(wanted)}."
        )
