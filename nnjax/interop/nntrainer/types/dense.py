"""Fully connected layers, embeddings, norms, and others that store values."""

import math

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer.builder import SEQUENCE, STORED, VECTOR, Builder, C, Value, W
from nnjax.interop.nntrainer.layers import NntrainerCentroids, NntrainerLora, NntrainerWeight
from nnjax.interop.nntrainer.section import Section, require_axis
from nnjax.interop.nntrainer.slots import INITIALIZERS, Rule, Rules, Slot
from nnjax.interop.nntrainer.types.shaping import flattened


def fully_connected(graph: Builder, section: Section, x: Value) -> Value:
    units, rules, width = section.integer("unit"), Rules.of(section), x.size(W)
    rank = section.integer("lora_rank", 0)
    slots = [
        Slot("weight", "weight", (width, units), rules.weight, learns=not rank),
        rules.bias
        and Slot("bias", "bias", (units,), rules.bias, learns=not rank, like_activations=True),
    ]
    layer: nn.Layer = nn.FullyConnected(units, use_bias=bool(rules.bias))
    if rank:
        scale = section.integer("lora_alpha", rank) / rank
        layer = NntrainerLora(units, rank, scale, bool(rules.bias))
        slots += [
            Slot("loraA", "lora_a", (width, rank), rules.weight._replace(initializer="zeros")),
            Slot(
                "loraB", "lora_b", (rank, units), rules.weight._replace(initializer="lecun_normal")
            ),
        ]
    else:
        section.ignore("lora_alpha", because="there is no lora_rank")
    graph.store(*slots)
    return graph.add(layer, graph.ending_in(x, W), shape=x.resized(W, units))


def embedding(graph: Builder, section: Section, x: Value) -> Value:
    vocabulary, units = section.integer("in_dim"), section.integer("out_dim")
    graph.store(Slot("Embedding", "weight", (vocabulary, units), Rules.of(section).weight))
    layer, shape = nn.Embedding(vocabulary, units), (1, x.size(W), units)
    return graph.add(layer, graph.arranged(x, VECTOR), shape=shape, layout=SEQUENCE)


def batch_normalization(graph: Builder, section: Section, x: Value) -> Value:
    axis = section.axis(default=C if x.size(C) > 1 else W)
    sizes = tuple(x.size(a) if a == axis else 1 for a in STORED)

    def statistic(name: str, start: str) -> Slot:
        rule = Rule(section.choice(f"moving_{name}_initializer", INITIALIZERS, start))
        return Slot(f"moving_{name}", name, sizes, rule, is_state=True, wide_in_training=True)

    moving = statistic("mean", "zeros"), statistic("variance", "ones")
    graph.store(*moving, *_scale_and_shift(section, sizes, wide_in_training=True))
    x = graph.having(x, axis)
    layer = nn.BatchNorm(
        axis=x.position(axis),
        momentum=section.number("momentum", 0.99, most=1),
        epsilon=section.number("epsilon", 1e-3),
        statistics="batch",
    )
    return graph.add(layer, x)


def layer_normalization(graph: Builder, section: Section, x: Value) -> Value:
    axes = sorted({require_axis("axis", axis) for axis in section.integers("axis", least=0)})
    sizes = tuple(x.size(axis) if axis in axes else 1 for axis in STORED)
    graph.store(*_scale_and_shift(section, sizes, wide_in_training=False))
    # With the axes in their stored order, gamma and beta need no transposing.
    if [axis for axis in x.layout if axis in axes] != axes:
        x = graph.arranged(x, (*(axis for axis in x.layout if axis not in axes), *axes))
    epsilon = section.number("epsilon", 1e-3)
    return graph.add(nn.LayerNorm(axes=tuple(map(x.position, axes)), epsilon=epsilon), x)


def weight(graph: Builder, section: Section, any_input: Value) -> Value:
    shape, name = section.shape("dim"), section.text("weight_name", "weight")
    graph.store(Slot(name, "weight", shape, Rules.of(section).weight))
    return graph.add(NntrainerWeight(shape), any_input, shape=shape, layout=STORED)


def centroid_knn(graph: Builder, section: Section, x: Value) -> Value:
    classes, features = section.integer("num_class"), math.prod(x.shape)
    if section.flag("distribute"):
        raise NnjaxError("centroid_knn takes one label an example. Remove distribute.")
    graph.store(
        Slot("map", "means", (classes, features), Rule(), is_state=True),
        Slot("num_samples", "counts", (classes,), Rule(), is_state=True),
    )
    x = graph.arranged(flattened(graph, x, part="flatten"), VECTOR)
    return graph.add(NntrainerCentroids(classes), x, shape=(1, 1, classes))


def _scale_and_shift(
    section: Section, sizes: tuple[int, ...], *, wide_in_training: bool
) -> list[Slot]:
    def slot(name: str, path: str, start: str, decay: str) -> Slot:
        initializer = section.choice(f"{name}_initializer", INITIALIZERS, start)
        rule = Rule(initializer, section.number(decay, 0.0))
        return Slot(name, path, sizes, rule, wide_in_training=wide_in_training)

    return [
        slot("gamma", "scale", "ones", "weight_decay"),
        slot("beta", "bias", "zeros", "bias_decay"),
    ]
