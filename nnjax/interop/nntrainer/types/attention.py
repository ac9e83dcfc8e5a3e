"""Attention, and the positions that go with it."""

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer.builder import SEQUENCE, STORED, Builder, H, Value, W
from nnjax.interop.nntrainer.section import Section, shown
from nnjax.interop.nntrainer.slots import Rules, Slot


def attention(
    graph: Builder, section: Section, query: Value, value: Value, key: Value | None = None
) -> Value:
    layer = nn.Attention(
        scaled=section.flag("scaled_dot_product"), causal=section.flag("causal_mask")
    )
    inputs = [graph.arranged(x, SEQUENCE) for x in (query, key or value, value)]
    return graph.add(layer, *inputs, shape=query.resized(W, value.size(W)))


def multi_head_attention(
    graph: Builder,
    section: Section,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
) -> list[Value]:
    heads, rules = section.integer("num_heads", 1), Rules.of(section)
    if "projected_key_dim" not in section and query.size(W) % heads:
        raise NnjaxError(
            f"{heads} heads do not divide the query's width of {query.size(W)}. "
            "Change num_heads, or set projected_key_dim."
        )
    key_units = section.integer("projected_key_dim", query.size(W) // heads)
    value_units = section.integer("projected_value_dim", key_units)
    units = section.integer("output_shape", query.size(W))
    section.ignore(
        "bias_initializer", "bias_decay", because="these biases follow the weights' keys"
    )
    projections = [
        ("query_fc", "query", query.size(W), heads * key_units),
        ("key_fc", "key", key.size(W), heads * key_units),
        ("value_fc", "value", value.size(W), heads * value_units),
        ("fc", "output", heads * value_units, units),
    ]
    graph.store(
        *(
            Slot(f"{name}_{part}", f"{path}/{part}", sizes, rules.weight)
            for name, path, rows, columns in projections
            for part, sizes in [("weight", (rows, columns)), ("bias", (columns,))]
            if rules.bias or part == "weight"
        )
    )

    scores = (heads, query.size(H), key.size(H))
    inputs = [graph.arranged(x, SEQUENCE) for x in (query, key, value)]
    if mask and mask.shape != scores:
        raise NnjaxError(
            f"the mask has shape {shown(mask.shape)}. Give heads:queries:keys, {shown(scores)}."
        )
    returns = section.choice("return_attention_weight", ["none", "before", "after"], "none")
    averaged = section.flag("average_attention_weight", True)
    layer = nn.MultiHeadAttention(
        heads,
        key_units=key_units,
        value_units=value_units,
        units=units,
        dropout=section.number("dropout_rate", 0.0, most=1),
        use_bias=bool(rules.bias),
        return_weights="none" if returns == "none" else "mean" if averaged else "heads",
    )
    name = graph.node(layer, [*inputs, graph.arranged(mask, STORED)] if mask else inputs)
    if returns == "none":
        return [Value(name, query.resized(W, units), SEQUENCE)]
    weights = ((1, *scores[1:]), SEQUENCE) if averaged else (scores, STORED)
    return [Value(f"{name}/0", query.resized(W, units), SEQUENCE), Value(f"{name}/1", *weights)]


def positional_encoding(graph: Builder, section: Section, x: Value) -> Value:
    if (most := section.integer("max_timestep")) < x.size(H):
        raise NnjaxError(f"max_timestep is {most}, but the input has {x.size(H)} steps. Raise it.")
    return graph.add(nn.PositionalEncoding(), graph.arranged(x, SEQUENCE))
