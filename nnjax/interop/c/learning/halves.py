"""Cutting a model in two: its frozen front, and the layers from the first trained one on."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from nnjax import nn
from nnjax.compress.learner import learning_ops
from nnjax.graph.backend import simplify
from nnjax.graph.ir import FlatGraph, Tensor, flatten
from nnjax.graph.masks import LengthMask, LengthMasks, length_masks
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model


class Half(NamedTuple):
    """Some ops of a model and, if they see any padding, their masks."""

    graph: FlatGraph
    masks: LengthMasks | None


def cut(model: Model, trained: Collection[str], primitives: Collection[type[Layer]]) -> list[Half]:
    """The frozen front, simplified to `primitives`, and the rest, which takes its outputs."""
    behind = learning_ops(flatten(model), trained)
    model = simplify(model, primitives, untouched=behind)
    graph = flatten(model)
    constants = {op.path for op in graph if type(op.layer) is nn.Constant} - behind
    read = [*(x for op in graph if op.path in behind for x in op.inputs), *graph.outputs]
    own = behind | constants.intersection(x.source for x in read)
    features = {x: None for x in read if x.source not in own}
    inputs = {x: Tensor(x.shape, index=i) for i, x in enumerate(features)}

    def renamed(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(inputs.get(x, x) for x in tensors)

    frozen = {op.path: op for op in graph if op.path not in behind}
    others = {op.path: op.but(inputs=renamed(op.inputs)) for op in graph if op.path in own}
    front = dataclasses.replace(graph, ops=frozen, outputs=tuple(features))
    rest = FlatGraph(others, tuple(inputs.values()), renamed(graph.outputs))
    if not model.task.lengths:
        return [Half(front, None), Half(rest, None)]

    masks = length_masks(model)
    between = tuple(
        masks.inputs[x.index] if x.source is None else masks.ops[x.source][1][x.index]
        for x in features
    )
    # The rest multiplies padding by 0, so floats must be finite there. Integers always are.
    zeroed = tuple(_if_float(x, mask) for x, mask in zip(features, between, strict=True))
    front_masks = LengthMasks(masks.inputs, zeroed, {path: masks.ops[path] for path in frozen})
    rest_masks = LengthMasks(between, masks.outputs, {path: masks.ops[path] for path in others})
    return [Half(front, front_masks), Half(rest, rest_masks if any(between) else None)]


def _if_float(x: Tensor, mask: LengthMask | None) -> LengthMask | None:
    return mask if mask and mask.is_leading and not x.quant else None
