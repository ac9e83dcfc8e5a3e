"""Activations, arithmetic, and the layers that prepare inputs."""

from nnjax import nn
from nnjax.errors import NnjaxError, listing
from nnjax.interop.nntrainer import layers
from nnjax.interop.nntrainer.builder import IMAGE, SEQUENCE, STORED, Builder, C, H, Value, W
from nnjax.interop.nntrainer.section import Section, shown

ACTIVATIONS = (
    *("tanh", "sigmoid", "relu", "softmax", "leaky_relu", "swish", "gelu", "tanh_gelu"),
    *("sigmoid_gelu", "softplus", "elu", "selu", "mish", "none"),
)
FLOAT_TYPES = {"fp32": "float32", "fp16": "float16"}

_FLIPS = {"horizontal_and_vertical": (H, W), "horizontal": (W,), "vertical": (H,)}


def model_input(graph: Builder, section: Section, x: Value) -> Value:
    scaling = section.flag("normalization"), section.flag("standardization")
    return graph.add(layers.NntrainerInput(*scaling), x) if any(scaling) else x


def activation(graph: Builder, section: Section, x: Value) -> Value:
    """Any layer may have an activation. This one has nothing else."""
    section.choice("activation", ACTIVATIONS)
    return x


def function(name: str, graph: Builder, section: Section, x: Value) -> Value:
    section.accept("inplace", "inplace_direction")
    return graph.add(nn.Activation(name), x)


def power(graph: Builder, section: Section, x: Value) -> Value:
    section.accept("inplace", "inplace_direction")
    return graph.add(nn.Power(section.number("exponent", 1.0, least=-float("inf"))), x)


def dropout(graph: Builder, section: Section, *inputs: Value) -> list[Value]:
    layer = nn.Dropout(section.number("dropout_rate", 0.0, most=1))
    return [graph.add(layer, x) for x in inputs]


def addition(graph: Builder, section: Section, *inputs: Value) -> Value:
    return _combined(nn.Add(), graph, *inputs) if len(inputs) > 1 else inputs[0]


def arithmetic(layer: nn.Layer, graph: Builder, section: Section, a: Value, b: Value) -> Value:
    section.accept("inplace", "inplace_direction")
    return _combined(layer, graph, a, b)


def matmul(graph: Builder, section: Section, a: Value, b: Value) -> Value:
    if a.size(W) != b.size(H) or a.size(C) != b.size(C):
        raise NnjaxError(
            f"cannot multiply {shown(a.shape)} by {shown(b.shape)}. Give C:H:N and C:N:W."
        )
    inputs = (graph.arranged(x, STORED if a.size(C) > 1 else SEQUENCE) for x in (a, b))
    return graph.add(nn.MatMul(), *inputs, shape=a.resized(W, b.size(W)))


def cast(graph: Builder, section: Section, x: Value) -> Value:
    dtype = FLOAT_TYPES[section.choice("tensor_dtype", FLOAT_TYPES)]
    return graph.add(layers.NntrainerCast(dtype), x)


def preprocess_l2norm(graph: Builder, section: Section, x: Value) -> Value:
    return graph.add(layers.NntrainerUnitNorm(section.number("epsilon", 1e-3)), x)


def preprocess_flip(graph: Builder, section: Section, x: Value) -> Value:
    axes = _FLIPS[section.choice("flip_direction", _FLIPS, "horizontal_and_vertical")]
    return graph.add(layers.NntrainerFlip(tuple(map(x.position, x.long_axes(axes)))), x)


def preprocess_translate(graph: Builder, section: Section, x: Value) -> Value:
    fraction = abs(section.number("random_translate", 0.0, least=-float("inf")))
    return graph.add(layers.NntrainerTranslate(fraction), graph.arranged(x, IMAGE))


def _combined(layer: nn.Layer, graph: Builder, *inputs: Value) -> Value:
    channels, height, width = (max(x.size(axis) for x in inputs) for axis in STORED)
    shape = (channels, height, width)
    if any(x.size(axis) != shape[axis - 1] for x in inputs for axis in x.long_axes()):
        raise NnjaxError(
            f"the inputs have shapes {listing(shown(x.shape) for x in inputs)}. "
            "Along each axis, give them one size, or 1."
        )
    return graph.add(layer, *graph.alike(inputs), shape=shape)
