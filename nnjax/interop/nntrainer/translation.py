"""From the layer sections of an .ini to a Blueprint."""

import dataclasses
from collections.abc import Iterator

from nnjax import nn
from nnjax.errors import NnjaxError, listing, located, require_choice
from nnjax.interop.nntrainer.blueprint import Blueprint, Port
from nnjax.interop.nntrainer.builder import (
    SEQUENCE,
    STORED,
    VECTOR,
    Builder,
    H,
    Value,
    node_name,
)
from nnjax.interop.nntrainer.layers import NntrainerIni
from nnjax.interop.nntrainer.losses import LOSSES, SCORES
from nnjax.interop.nntrainer.section import Section, shown
from nnjax.interop.nntrainer.slots import Slot
from nnjax.interop.nntrainer.syntax import RESERVED, Sections, as_name
from nnjax.interop.nntrainer.topology import Link, consumers, execution_order, read_links
from nnjax.interop.nntrainer.types import translate, type_of
from nnjax.interop.nntrainer.types.elementwise import ACTIVATIONS, FLOAT_TYPES
from nnjax.interop.nntrainer.types.shaping import flattened
from nnjax.limits import require_count, require_modest

NETWORK_KEYS = ("batch_size", "loss", "input_layers", "label_layers", "model_tensor_type")


def translated(sections: Sections, notes: list[str]) -> Blueprint:
    """Of [model], this reads only the `NETWORK_KEYS`. Warnings are added to `notes`."""
    return _Translation(sections, notes).blueprint()


class _Translation:
    """One pass over the layers, in execution order."""

    def __init__(self, sections: Sections, notes: list[str]) -> None:
        self.notes, self.model = notes, Section("model", sections.get("model", {}), notes)
        self.layers = {name: keys for name, keys in sections.items() if name not in RESERVED}
        if not self.layers:
            raise NnjaxError("there are no layers. Add a section with a `type` for each.")
        require_count(len(self.layers), "layers")
        self.kinds = {}
        for name, values in self.layers.items():
            with located(f"[{name}]"):
                self.kinds[name] = type_of(values)
        self.links = read_links(self.layers)
        self.order, self.consumers = execution_order(self.links), consumers(self.links)
        with located("[model]"):
            self.graph = Builder(self.model.integer("batch_size", 1))
            self.loss = self.model.choice("loss", ["mse", "cross", "none"], "none")
            self.storage, self.compute = _tensor_types(self.model)
        self.inputs: dict[str, Value] = {}
        self.values: dict[str, list[Value]] = {}
        self.losses: dict[str, str] = {}
        self.shares: dict[str, str] = {}

    def blueprint(self) -> Blueprint:
        self._add_inputs()
        for name in self.order:
            self.graph.section = name
            with Section(name, self.layers[name], self.notes).checked() as section:
                self.values[name] = self._add_layer(section)
        ends = [name for name in self.layers if not self.consumers[name]]
        outputs = [(name, value) for name in ends for value in self.values[name]]
        ports = tuple(Port(name, value.shape, self.losses.get(name)) for name, value in outputs)
        owners = {name: self._owner(name) for name in self.shares}
        shared = {node_name(name): node_name(owner) for name, owner in owners.items()}
        nodes = (
            nn.Node(layer, inputs, shares=shared.get(name))
            for name, (layer, inputs) in self.graph.nodes.items()
        )
        return Blueprint(
            nn.Graph(
                *nodes,
                input_names=tuple(map(_input_name, self.inputs)),
                outputs=tuple(value.source for _, value in outputs),
            ),
            tuple(Port(name, value.shape) for name, value in self.inputs.items()),
            ports,
            self._label_order(ports),
            tuple(self._stored_slots(owners)),
            self.compute,
            self.storage,
        )

    def _add_inputs(self) -> None:
        names = [n for n in self.order if not self.links[n] and self.kinds[n] != "weight"]
        if not names:
            raise NnjaxError("the model has no input. Give a layer an input_shape.")
        for name in self._ordered("input_layers", names):
            with located(f"[{name}]"):
                shape = Section(name, self.layers[name], []).shape("input_shape")
                require_modest("the input", shape)
            self.inputs[name] = Value(_input_name(name), shape, STORED)
        model = {key: self.model.text(key) for key in NETWORK_KEYS if key in self.model}
        sections = {"model": model, **self.layers}
        ini = NntrainerIni(tuple((name, tuple(keys.items())) for name, keys in sections.items()))
        self.graph.section = first = next(iter(self.inputs))
        self.inputs[first] = self.graph.add(ini, self.inputs[first], part="ini")

    def _add_layer(self, section: Section) -> list[Value]:
        name, kind, graph = section.name, self.kinds[section.name], self.graph
        section.accept("type", "input_layers", "engine")
        section.ignore("name", because="a layer is named by its section")
        section.ignore("loss_scale", because="only that of [model] counts")
        inputs, activation = (
            self._inputs_of(section),
            section.choice("activation", ACTIVATIONS, "none"),
        )
        distribute, flatten = section.flag("distribute"), section.flag("flatten")
        if distribute:
            section.ignore("flatten", "shared_from", because="the layer is distributed")
            outputs, flatten = [_distributed(kind, graph, section, inputs)], False
        else:
            outputs = translate(kind, graph, section, inputs)
        for y in outputs:
            require_modest("the output", y.shape)
        self._complete_slots(section)

        loss = self._loss_of(name, "none" if flatten else activation)
        if loss in ("cross_softmax", "cross_sigmoid") and kind not in LOSSES:
            activation = "none"  # it comes last of all, below, where the loss can leave it out
        if activation != "none":
            outputs[0] = graph.activated(outputs[0], activation)
        if flatten:
            outputs[0] = flattened(graph, outputs[0], part="flatten")
        if self.consumers[name]:
            return outputs
        if loss is None:
            return [graph.arranged(y, STORED) for y in outputs]
        self.losses[name], y = loss, graph.arranged(outputs[0], STORED)
        final = SCORES[loss].activation
        return [graph.add(nn.Activation(final), y, part=final) if final else y]

    def _inputs_of(self, section: Section) -> list[Value]:
        declared = section.shape("input_shape", None)
        if self.kinds[section.name] == "weight":
            if self.links[section.name]:
                raise NnjaxError("a weight has no input. Remove input_layers.")
            return [next(iter(self.inputs.values()))]  # for its batch size
        inputs = list(map(self._output, self.links[section.name])) or [self.inputs[section.name]]
        if declared and declared != inputs[0].shape:
            raise NnjaxError(
                f"input_shape is {shown(declared)}, but its input has shape "
                f"{shown(inputs[0].shape)}. Mend or remove input_shape."
            )
        return inputs

    def _output(self, link: Link) -> Value:
        outputs = self.values[link.layer]
        if self.kinds[link.layer] == "multiout":
            return outputs[0]
        if link.output >= len(outputs):
            raise NnjaxError(
                f"input_layers names {link.layer}({link.output}), but that layer has "
                f"{len(outputs)} outputs. Count them from 0."
            )
        return outputs[link.output]

    def _loss_of(self, name: str, activation: str) -> str | None:
        kind, following = self.kinds[name], self.consumers[name]
        if kind in LOSSES and following:
            raise NnjaxError(
                f"a loss must be a last layer, but it feeds [{following[0]}]. "
                "Give that layer other input_layers."
            )
        if following:
            return None
        if kind in SCORES:
            return kind
        if self.loss != "cross":
            return None if self.loss == "none" else self.loss
        if activation not in ("softmax", "sigmoid"):
            raise NnjaxError(
                "[model] has loss = cross, but this output ends in neither softmax nor sigmoid. "
                "Give it one of those as its activation, with no flatten after it."
            )
        return f"cross_{activation}"

    def _complete_slots(self, section: Section) -> None:
        """Add what the keys of every layer say about its weights."""
        name, distributed = section.name, section.flag("distribute")
        storage = self.storage if section.flag("packed", True) else self.compute
        for key in ("tensor_dtype", "weight_dtype")[self.kinds[name] != "weight" :]:
            storage = FLOAT_TYPES.get(section.choice(key, FLOAT_TYPES, None), storage)
        trainable, limit = section.flag("trainable", True), section.number("clip_grad_by_norm", 0.0)
        owner = as_name(section.text("shared_from", name))
        if owner != name and not distributed:
            require_choice("layer to share", owner, self.layers)
            self.shares[name] = owner

        def completed(slot: Slot) -> Slot:
            require_modest(slot.name, slot.shape)
            dtype = self.compute if slot.like_activations else storage
            return dataclasses.replace(
                slot,
                name=f"{name}:{slot.name}",
                path=f"{node_name(name)}/{slot.path}",
                dtype="float32" if distributed else dtype,
                trainable=trainable,
                clip_norm=limit,
            )

        self.graph.store(*map(completed, self.graph.slots.get(name, ())))

    def _owner(self, name: str) -> str:
        """The layer that holds the weights which this one uses."""
        chain = [name]
        with located(f"[{name}]"):
            while chain[-1] in self.shares:
                if self.shares[chain[-1]] in chain:
                    raise NnjaxError(
                        f"the weights of {listing(chain)} are shared in a circle. "
                        "Remove shared_from from one of them."
                    )
                chain.append(self.shares[chain[-1]])
            own, theirs = (
                [
                    f"{slot.name.partition(':')[2]} {shown(slot.shape)}"
                    for slot in self.graph.slots[n]
                ]
                for n in (name, chain[-1])
            )
            if own != theirs or not own:
                raise NnjaxError(
                    f"it needs the weights {listing(own)}, but [{chain[-1]}] has "
                    f"{listing(theirs)}. Share only between layers with weights of the same shapes."
                )
        return chain[-1]

    def _stored_slots(self, owners: dict[str, str]) -> Iterator[Slot]:
        """A shared weight lies at its last user or, if it has no gradient, at its first."""
        users: dict[str, list[str]] = {}
        for name in self.order:
            users.setdefault(owners.get(name, name), []).append(name)
        for name in self.order:
            owner = owners.get(name, name)
            for slot in self.graph.slots[owner]:
                if name == users[owner][-1 if slot.has_moments else 0]:
                    yield slot

    def _label_order(self, outputs: tuple[Port, ...]) -> tuple[int, ...]:
        """Where no output has a loss, a .dat holds a label for each."""
        names = [name for name in self.order if name in self.losses]
        # NNTrainer numbers the loss layers that it adds itself: mse0, mse1 and so on.
        added = [name for name in self.layers if name in names and self.kinds[name] not in SCORES]
        aliases = {f"{self.losses[name]}{number}": name for number, name in enumerate(added)}
        names = self._ordered("label_layers", names, aliases) or self.order
        return tuple(i for name in names for i, port in enumerate(outputs) if port.section == name)

    def _ordered(
        self, key: str, names: list[str], aliases: dict[str, str] | None = None
    ) -> list[str]:
        listed = [(aliases or {}).get(name, name) for name in self.model.items(key, names)]
        if sorted(listed) != sorted(names):
            raise NnjaxError(
                f"[model]: {key} is {listing(listed)}. List each of these once: {listing(names)}."
            )
        return listed


def _input_name(section: str) -> str:
    return f"{node_name(section)}+input"


def _tensor_types(model: Section) -> tuple[str, str]:
    types = as_name(model.text("model_tensor_type", "fp32-fp32")).split("-")
    if len(types) != 2 or not set(types) <= set(FLOAT_TYPES):
        raise NnjaxError(
            f"model_tensor_type is {model.text('model_tensor_type')!r}. nnjax reads no quantised "
            "types of NNTrainer's: give FP32-FP32, FP16-FP16, FP16-FP32 or FP32-FP16."
        )
    return FLOAT_TYPES[types[0]], FLOAT_TYPES[types[1]]


def _distributed(kind: str, graph: Builder, section: Section, inputs: list[Value]) -> Value:
    if len(inputs) != 1 or kind == "weight":
        raise NnjaxError(f"distribute takes one input, of shape 1:T:F, which {kind} here lacks.")
    x = graph.arranged(inputs[0], SEQUENCE)
    with graph.distributing():
        y, *others = translate(kind, graph, section, [Value(x.source, x.resized(H, 1), VECTOR)])
        if others or y.size(H) > 1:
            raise NnjaxError(
                f"one step gives {1 + len(others)} outputs of shape {shown(y.shape)}. "
                "distribute needs one, with a height of 1. Remove the key."
            )
        y = graph.arranged(y, tuple(axis for axis in y.layout if axis != H) or VECTOR)
    return Value(y.source, y.resized(H, x.size(H)), (H, *y.layout))
