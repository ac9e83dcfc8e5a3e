"""Folding a per-channel scale and offset, such as a batch norm's, into the layer before it."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax import host, nn
from nnjax.formats.encoded import as_float32, format_of
from nnjax.formats.exact import multiply
from nnjax.graph.ir import FlatGraph, Op, Tensor, flatten, replace
from nnjax.nn.layer import Params, final_activation
from nnjax.nn.model import Model
from nnjax.nn.traversal import unwrapped_layers
from nnjax.patterns import KeyPath


class AffineStep(NamedTuple):
    """An op that computes `x * factor + offset`, from a scalar or per-channel `constant`."""

    op: Op
    constant: Op
    x: Tensor
    factor: np.ndarray | float
    offset: np.ndarray | float


def fold_batch_norm(
    model: Model, into: Collection[KeyPath] | None = None, alone: Collection[KeyPath] = ()
) -> Model:
    """Fold each batch norm into the dense layer or convolution before it, leaving an identity.

    A folded weight is float32, and its zeros stay.

    Args:
        into: The paths of the layers that may change. The default is all.
        alone: The paths of the batch norms that, if they cannot be folded, become other layers
            that have integer operators.
    """
    if not _has_layer(model, nn.BatchNorm):
        return model
    graph, changed = flatten(model), list[Op]()
    for op in graph:
        norm = op.layer
        if type(norm) is not nn.BatchNorm:
            continue
        can_fold = not graph.is_shared(op) and _is_on_channels(norm, op)
        linear = _linear_before(graph, op.inputs[0]) if can_fold else None
        if linear and (into is None or linear.path in into):
            changed += _fold(linear, op, *scale_and_offset(op), activation=norm.activation)
        elif op.owner in alone:
            layer, params = _without_statistics(norm, op, graph.is_shared(op))
            changed.append(op.but(layer=layer, params=params, state={}))
    return replace(model, changed)


def fold_constants(model: Model, into: Collection[KeyPath | None], alone: bool) -> Model:
    """Fold each run of arithmetic with per-channel constants, as `fold_batch_norm` folds a norm.

    On integers a `Constant` has one scale, which would lose its small channels. A weight has a
    scale for each channel. With `alone`, a factor that has no layer to fold into becomes a 1x1
    depthwise convolution.
    """
    if not _has_layer(model, nn.Constant):
        return model
    graph, changed = flatten(model), dict[KeyPath, Op]()
    for op in graph:
        steps = [] if op.path in changed else list(affine_steps(graph, op))
        if all(np.size(step.factor) == np.size(step.offset) == 1 for step in steps):
            continue
        x, activation = steps[0].x, final_activation(steps[-1].op.layer) or "none"
        ones = np.ones(x.shape[-1], np.float32)
        factor, offset = map(host.to_jax, compose_steps(steps, ones, 0 * ones))
        linear, rank = _linear_before(graph, x), op.step_inputs[0].ndim - 2
        if linear and linear.path in into:
            changed[linear.path], first = _fold(linear, op, factor, offset, activation=activation)
            layers, params = [first.layer], {}
        elif alone and rank <= 2 and any(np.size(step.factor) > 1 for step in steps):
            layer, own = _depthwise(max(rank, 1), factor, offset, activation)
            layers = [layer] if rank else [nn.Reshape((1, len(ones))), layer, nn.Flatten()]
            params = {layer.type_name: own}
        else:
            continue
        for step in steps:
            changed |= {new.path: new for new in _without_constant(step, layers, params)}
            layers, params = [nn.Activation("none")], {}
    return replace(model, changed.values())


def fold_destandardize(model: Model) -> Model:
    """Fold each `Destandardize` into the float32 layer before it, leaving an identity."""
    if not _has_layer(model, nn.Destandardize):
        return model
    graph, changed = flatten(model), list[Op]()
    for op in graph:
        if type(op.layer) is nn.Destandardize:
            # A positive scale commutes with ReLU, but an offset does not.
            linear = _linear_before(graph, op.inputs[0], () if op.layer.center else ("relu",))
            if linear and format_of(linear.params["weight"]) == "float32":
                changed += _fold(linear, op, op.state["scale"], op.state["mean"])
    return replace(model, changed)


def scale_and_offset(norm: Op) -> tuple[jax.Array, jax.Array]:
    """The per-channel factor and offset that a batch norm applies outside training."""
    assert isinstance(norm.layer, nn.BatchNorm)
    scale, bias = (as_float32(norm.params[name]) for name in ("scale", "bias"))
    statistics = norm.state["mean"], norm.state["variance"]
    return _normalization(scale, bias, *statistics, float(norm.layer.epsilon))


def affine_steps(graph: FlatGraph, op: Op | None) -> Iterator[AffineStep]:
    """The run of steps from `op` on. Each but the last has no activation, and one consumer."""
    while op and (step := _as_affine(graph, op)):
        yield step
        op = only_consumer(graph, op) if final_activation(op.layer) in (None, "none") else None


def compose_steps(steps: Sequence[AffineStep], weight: Any, bias: Any) -> tuple[Any, Any]:
    """The weight and bias with which `x * weight + bias` also does these steps."""
    for step in steps:
        weight, bias = weight * step.factor, bias * step.factor + step.offset
    return weight, bias


def only_consumer(graph: FlatGraph, op: Op) -> Op | None:
    """The op that takes this op's output, if that is its only use."""
    consumers = graph.consumers(op)
    return consumers[0] if len(consumers) == 1 else None


def _as_affine(graph: FlatGraph, op: Op) -> AffineStep | None:
    constants = [c for c in map(graph.producer, op.inputs) if c and type(c.layer) is nn.Constant]
    if len(constants) != 1 or len(op.inputs) != 2 or op.quantized or not op.traits.is_built_in:
        return None
    (constant,), is_first = constants, op.inputs[0].source == constants[0].path
    x = op.inputs[is_first]
    is_private = only_consumer(graph, constant) and not any(map(graph.is_shared, (op, constant)))
    is_on_channels = _keeps_channels_last(op) and _keeps_channels_last(constant)
    if not (is_private and is_on_channels) or x.shape != op.outputs[0].shape:
        return None
    if (value := np.asarray(as_float32((constant.params | constant.state)["value"]))).ndim > 1:
        return None
    match op.layer:
        case nn.Add():
            return AffineStep(op, constant, x, 1, value)
        case nn.Subtract():
            return AffineStep(op, constant, x, *((-1, value) if is_first else (1, -value)))
        # A weight that a fixed zero had been folded into could train away from zero.
        case nn.Multiply() if constant.params or value.all():
            return AffineStep(op, constant, x, value, 0)
        case nn.Divide() if value.all() and not is_first:
            return AffineStep(op, constant, x, 1 / value, 0)
    return None


def _without_constant(step: AffineStep, layers: Sequence[nn.Layer], params: Params) -> list[Op]:
    """A step's op as `layers`, which take only `x`. The wiring stays, with an unused zero."""
    names = ["x" if tensor is step.x else "unused" for tensor in step.op.inputs]
    graph = nn.Graph(nn.Node(layers[0], "x"), *layers[1:], input_names=names)
    zero = step.constant.but(layer=nn.Constant(), params={}, state={"value": host.full((), 0)})
    return [step.op.but(layer=graph, params=params), zero]


def _without_statistics(norm: nn.BatchNorm, op: Op, is_shared: bool) -> tuple[nn.Layer, Params]:
    """A batch norm as a 1x1 depthwise convolution, or else as arithmetic with two constants."""
    (factor, offset), rank = scale_and_offset(op), op.step_inputs[0].ndim
    shape = (len(factor), *[1] * (rank - 1 - norm.axis % rank))
    if len(shape) > 1 or is_shared:  # the layers that share it may differ in rank
        arrays = {"scale": factor, "bias": offset}
        return nn.Graph(
            nn.Constant(1, shape, trainable=True, name="scale"),
            nn.Node(nn.Multiply(), ("input", "scale"), name="scaled"),
            nn.Constant(0, shape, trainable=True, name="bias"),
            nn.Node(nn.Add(activation=norm.activation), ("scaled", "bias"), name="output"),
        ), {name: {"value": host.to_jax(np.reshape(x, shape))} for name, x in arrays.items()}
    if rank > 2:
        return _depthwise(rank - 2, factor, offset, norm.activation)
    # A loss finds a last softmax only if no reshape follows it.
    last = [nn.Activation("softmax")] * (norm.activation == "softmax")
    layer, params = _depthwise(1, factor, offset, "none" if last else norm.activation)
    layers = nn.Reshape((1, *shape)), layer, nn.Flatten(), *last
    return nn.Sequential(*layers), {layer.type_name: params}


def _depthwise(rank: int, factor: Any, offset: Any, activation: str) -> tuple[nn.Layer, Params]:
    params = {"weight": _as_kernel(factor, rank), "bias": offset}
    return nn.DepthwiseConv((1,) * rank, activation=activation), params


@host.numpy_if_small
def _as_kernel(factor: jax.Array, rank: int) -> jax.Array:
    return factor.reshape(*[1] * (rank + 1), -1)


@host.numpy_if_small
def _normalization(scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    factor = scale / host.namespace(variance).sqrt(variance + epsilon)
    return factor, bias - multiply(mean, factor)


@host.numpy_if_small
def _scaled_and_shifted(weight: jax.Array, bias: jax.Array, factor: Any, offset: Any) -> Params:
    by_unit = factor.reshape(*[1] * (weight.ndim - 1), -1)
    return {"weight": multiply(weight, by_unit), "bias": multiply(bias, factor) + offset}


def _has_layer(model: Model, kind: type[nn.Layer]) -> bool:
    return kind in map(type, unwrapped_layers(model.network).values())


def _is_on_channels(norm: nn.BatchNorm, op: Op) -> bool:
    rank = op.step_inputs[0].ndim
    return norm.axis % rank == rank - 1 and _keeps_channels_last(op)


def _keeps_channels_last(op: Op) -> bool:
    rank = op.outputs[0].ndim
    return all(axis < rank - depth - 1 for depth, axis in enumerate(op.time_axes))


def _linear_before(graph: FlatGraph, x: Tensor, commuting: Collection[str] = ()) -> Op | None:
    """The dense layer or convolution that gives `x` to one op only, if it has no activation."""
    before = graph.producer(x)
    if before is None or not (before.traits.is_linear and before.traits.is_built_in):
        return None
    is_private = only_consumer(graph, before) and not graph.is_shared(before)
    commutes = final_activation(before.layer) in (None, "none", *commuting)
    return before if is_private and commutes and _keeps_channels_last(before) else None


def _fold(linear: Op, op: Op, factor: jax.Array, offset: jax.Array, **settings: Any) -> list[Op]:
    weight = as_float32(linear.params["weight"])
    bias = as_float32(linear.params.get("bias", np.zeros(weight.shape[-1], np.float32)))
    params = _scaled_and_shifted(weight, bias, factor, offset)
    settings["use_bias"] = True
    layer = dataclasses.replace(linear.layer, **settings)
    identity = op.but(layer=nn.Activation("none"), params={}, state={})
    return [linear.but(layer=layer, params=params), identity]
