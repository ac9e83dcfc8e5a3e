"""Recurrent layers and their cells."""

import dataclasses
from typing import Any

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer.builder import SEQUENCE, VECTOR, Builder, H, Value, W
from nnjax.interop.nntrainer.layers import NntrainerZoneout
from nnjax.interop.nntrainer.section import Section, shown
from nnjax.interop.nntrainer.slots import Rule, Rules, Slot
from nnjax.interop.nntrainer.types.elementwise import ACTIVATIONS

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def sequence(kind: str, graph: Builder, section: Section, x: Value) -> Value:
    x, steps = graph.arranged(x, SEQUENCE), x.size(H)
    settings, slots = _settings(kind, section, x)
    all_steps = section.flag("return_sequences")
    both_ways = kind == "lstm" and section.flag("bidirectional")
    if kind == "lstm":
        section.integer("max_timestep", None)
    backward = (
        dataclasses.replace(slot, name=f"reverse_{slot.name}", path=f"reverse/{slot.path}")
        for slot in slots * both_ways
    )
    graph.store(*slots, *backward)
    layer = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}[kind](
        return_sequences=all_steps or both_ways,
        bidirectional=both_ways,
        dropout=section.number("dropout_rate", 0.0, most=1),
        **settings,
    )
    width = settings["units"] * (1 + both_ways)
    if not (all_steps or both_ways):
        return graph.add(layer, x, shape=(1, 1, width), layout=VECTOR)
    y = graph.add(layer, x, shape=(1, steps, width))
    if all_steps:
        return y
    # NNTrainer reads both directions at the last position, where the backward one has only begun.
    return graph.add(nn.Slice(steps - 1, steps, axis=1), y, shape=(1, 1, width), part="last")


def cell(kind: str, graph: Builder, section: Section, x: Value, h: Value) -> Value:
    settings, slots = _settings(kind, section, x)
    graph.store(*slots)
    layer = {"rnn": nn.RNNCell, "gru": nn.GRUCell}[kind](**settings)
    y = graph.add(layer, *_cell_inputs(graph, settings["units"], x, h), shape=h.shape)
    return _dropped(graph, section, y)


def lstmcell(graph: Builder, section: Section, x: Value, h: Value, c: Value) -> list[Value]:
    settings, slots = _settings("lstm", section, x)
    graph.store(*slots)
    name = graph.node(nn.LSTMCell(**settings), _cell_inputs(graph, settings["units"], x, h, c))
    return _two_states(graph, section, name, h)


def zoneout_lstmcell(graph: Builder, section: Section, x: Value, h: Value, c: Value) -> list[Value]:
    settings, slots = _settings("lstm", section, x)
    steps, step = section.integer("max_timestep", 1), section.integer("timestep", 0, least=0)
    masks = (steps, graph.batch_size, settings["units"]) if section.flag("test") else None
    if masks and step >= steps:
        raise NnjaxError(f"timestep is {step}. Give one below max_timestep, which is {steps}.")
    for state in ("hidden", "cell") if masks else ():
        name, sizes = f"{state}_state_zoneout_mask", (steps * graph.batch_size, 1, 1, h.size(W))
        slots.append(Slot(name, f"{state}_mask", sizes, Rule("ones"), is_state=True))
    graph.store(*slots)
    rates = (
        section.number("hidden_state_zoneout_rate", 0.0, most=1),
        section.number("cell_state_zoneout_rate", 0.0, most=1),
    )
    layer = NntrainerZoneout(nn.LSTMCell(**settings), rates, masks, step)
    name = graph.node(layer, _cell_inputs(graph, settings["units"], x, h, c))
    return _two_states(graph, section, name, h)


def _settings(kind: str, section: Section, x: Value) -> tuple[dict[str, Any], list[Slot]]:
    units, rules = section.integer("unit"), Rules.of(section)
    columns, one_bias = _GATES[kind] * units, section.flag("integrate_bias")
    settings = {
        "units": units,
        "activation": section.choice("hidden_state_activation", ACTIVATIONS, "tanh"),
        "use_bias": bool(rules.bias),
        "use_recurrent_bias": bool(rules.bias) and not one_bias,
    }
    if kind != "rnn":
        settings["gate_activation"] = section.choice("recurrent_activation", ACTIVATIONS, "sigmoid")
    if kind == "gru":
        settings["reset_after"] = section.flag("reset_after", True)
    if kind == "lstm":
        settings["forget_bias"] = 0.0
    slots = [
        Slot("weight_ih", "weight", (x.size(W), columns), rules.weight),
        Slot("weight_hh", "recurrent_weight", (units, columns), rules.weight),
    ]
    biases = {"bias_h": "bias"} if one_bias else {"bias_ih": "bias", "bias_hh": "recurrent_bias"}
    if rules.bias:
        slots += [Slot(name, path, (columns,), rules.bias) for name, path in biases.items()]
    return settings, slots


def _cell_inputs(graph: Builder, units: int, x: Value, *states: Value) -> list[Value]:
    for state in states:
        if state.shape != (1, 1, units):
            raise NnjaxError(
                f"a state has shape {shown(state.shape)}, but unit is {units}. "
                f"Give the input first, then states of shape 1:1:{units}."
            )
    return [graph.arranged(value, VECTOR) for value in (x, *states)]


def _two_states(graph: Builder, section: Section, name: str, like: Value) -> list[Value]:
    h, c = (Value(f"{name}/{index}", like.shape, VECTOR) for index in range(2))
    return [_dropped(graph, section, h), c]


def _dropped(graph: Builder, section: Section, h: Value) -> Value:
    rate = section.number("dropout_rate", 0.0, most=1)
    return graph.add(nn.Dropout(rate), h, part="dropout") if rate else h
