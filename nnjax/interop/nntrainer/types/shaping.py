"""Layers that rearrange, join, cut or reduce their inputs."""

import math

from nnjax import nn
from nnjax.errors import NnjaxError, listing
from nnjax.interop.nntrainer.builder import STORED, VECTOR, Builder, C, Value, W
from nnjax.interop.nntrainer.section import Section, Shape, shown
from nnjax.limits import MOST_PARTS


def reshaped(graph: Builder, x: Value, shape: Shape, part: str = "") -> Value:
    """The same values in row-major order, in another shape."""
    if shape == x.shape:
        return x
    if x.long_axes(x.layout) != x.long_axes():
        x = graph.arranged(x, tuple(sorted(x.layout)))
    layout = x._replace(shape=shape).long_axes() or VECTOR
    layer = nn.Reshape(tuple(shape[axis - 1] for axis in layout))
    return graph.add(layer, x, shape=shape, layout=layout, part=part)


def flattened(graph: Builder, x: Value, part: str = "") -> Value:
    return reshaped(graph, x, (1, 1, math.prod(x.shape)), part)


def flatten(graph: Builder, section: Section, x: Value) -> Value:
    start, end = section.axis("start_dimension", C), section.axis("end_dimension", W)
    if start > end:
        raise NnjaxError(f"start_dimension is {start} and end_dimension is {end}. Swap them.")
    merged = (*[1] * (end - start), math.prod(x.shape[start - 1 : end]))
    channels, height, width = (*x.shape[: start - 1], *merged, *x.shape[end:])
    return reshaped(graph, x, (channels, height, width))


def reshape(graph: Builder, section: Section, x: Value) -> Value:
    target, size = section.shape("target_shape", least=-1), math.prod(x.shape)
    if sorted(target) == [-1, 1, 1]:
        return flattened(graph, x)
    if min(target) < 1 or math.prod(target) != size:
        raise NnjaxError(
            f"cannot reshape {shown(x.shape)} to {shown(target)}. "
            f"Give sizes whose product is {size}, or a lone -1."
        )
    return reshaped(graph, x, target)


def permute(graph: Builder, section: Section, x: Value) -> Value:
    """Nothing moves: the array's axes only take other names."""
    direction = section.integers("direction", least=0)
    if sorted(direction) != list(STORED):
        raise NnjaxError(f"direction is {listing(direction)}. Give an ordering of 1,2,3.")
    channels, height, width = map(x.size, direction)
    layout = tuple(direction.index(axis) + 1 for axis in x.layout)
    return Value(x.source, (channels, height, width), layout)


def channel_shuffle(graph: Builder, section: Section, x: Value) -> Value:
    channels = x.size(C)
    fewest = next((n for n in range(2, math.isqrt(channels) + 1) if channels % n == 0), 1)
    groups = section.integer("split_number", fewest)
    if channels % groups:
        raise NnjaxError(f"split_number is {groups}. Give a divisor of the {channels} channels.")
    x = graph.ending_in(x, C)
    *others, _ = sizes = tuple(map(x.size, x.layout))
    rank = len(sizes)
    layer = nn.Sequential(
        nn.Reshape((*others, groups, channels // groups)),
        nn.Permute((*range(1, rank), rank + 1, rank)),
        nn.Reshape(sizes),
    )
    return graph.add(layer, x)


def concat(graph: Builder, section: Section, *inputs: Value) -> Value:
    axis = section.axis(default=W if inputs[0].size(C) > 1 else C)
    if len({x.resized(axis, 1) for x in inputs}) > 1:
        raise NnjaxError(
            f"the inputs have shapes {listing(shown(x.shape) for x in inputs)}, which cannot be "
            f"joined along axis {axis}. Set axis to the only one along which they differ."
        )
    if len(inputs) == 1:
        return inputs[0]
    first, *rest = graph.alike(inputs, axis)
    shape = first.resized(axis, sum(x.size(axis) for x in inputs))
    return graph.add(nn.Concatenate(axis=first.position(axis)), first, *rest, shape=shape)


def split(graph: Builder, section: Section, x: Value) -> list[Value]:
    axis = section.axis()
    parts = section.integer("split_number", x.size(axis))
    if x.size(axis) % parts or parts > MOST_PARTS:
        raise NnjaxError(
            f"cannot split axis {axis} of {shown(x.shape)} into {parts} equal parts. "
            f"Set split_number to a divisor of {x.size(axis)}, up to {MOST_PARTS}."
        )
    if parts == 1:
        return [x]
    name = graph.node(nn.Split(parts, axis=x.position(axis)), [x])
    shape = x.resized(axis, x.size(axis) // parts)
    return [Value(f"{name}/{index}", shape, x.layout) for index in range(parts)]


def slice_(graph: Builder, section: Section, x: Value) -> Value:
    axis, start, end = section.axis(), section.integer("start_index"), section.integer("end_index")
    if not start < end <= x.size(axis) + 1:
        raise NnjaxError(
            f"cannot take {start} up to {end} from axis {axis} of {shown(x.shape)}. "
            f"Count from 1, and give an end_index above start_index and up to {x.size(axis) + 1}."
        )
    x = graph.having(x, axis)
    layer = nn.Slice(start - 1, end - 1, axis=x.position(axis))
    return graph.add(layer, x, shape=x.resized(axis, end - start))


def reduce(operation: str, graph: Builder, section: Section, x: Value) -> Value:
    x = graph.having(x, axis := section.axis())
    layer = nn.Reduce(operation, axes=(x.position(axis),), keep_axes=True)
    return graph.add(layer, x, shape=x.resized(axis, 1))


def identity(graph: Builder, section: Section, *inputs: Value) -> list[Value]:
    return list(inputs)


def unchanged(graph: Builder, section: Section, x: Value) -> Value:
    return x
