"""How each kind of layer computes on codes. A layer without an entry has no integer form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from nnjax.formats.targets import Target, find_target
from nnjax.nn.arguments import axes_of
from nnjax.nn.arithmetic import Add, Multiply, Subtract
from nnjax.nn.axes import Concatenate
from nnjax.nn.convolution import Conv, DepthwiseConv
from nnjax.nn.dense import FullyConnected
from nnjax.nn.elementwise import Activation
from nnjax.nn.layer import Context, Layer, exact_mask_in
from nnjax.nn.pooling import AveragePool, MaxPool, MeanOverTime, Reduce
from nnjax.ops import integer, windows
from nnjax.ops.activations import LEAKY_SLOPE
from nnjax.ops.fully_connected import fully_connected
from nnjax.ops.integer.activations import ACTIVATIONS
from nnjax.ops.integer.grids import Quant


class Operands(NamedTuple):
    """What an operator takes. `activation` is one that it fuses, and `ctx` has the masks."""

    codes: Sequence[jax.Array]
    quants: Sequence[Quant]
    result: Quant
    target: Target
    activation: str = "none"
    weight: Any = None
    bias: jax.Array | None = None
    ctx: Context = Context()


class Form(NamedTuple):
    """An operator by its name in the targets' tables, and whether all its tensors share a grid."""

    operator: str
    compute: Callable[[Any, Operands], jax.Array]
    shares: bool = False


def _dense(_: FullyConnected, o: Operands) -> jax.Array:
    quants = {"input_quant": o.quants[0], "output_quant": o.result}
    return fully_connected(
        o.codes[0], o.weight, o.bias, activation=o.activation, target=o.target.name, **quants
    )


def _sliding(function: Callable[..., jax.Array], layer: Conv, o: Operands) -> jax.Array:
    (x,), (quant,) = o.codes, o.quants

    def slide(x: jax.Array, window: windows.Window, _: Any) -> jax.Array:
        return function(x, o.weight, o.bias, window, quant, o.result, o.target, o.activation)

    window, zero_point = layer._window(x.shape), quant[1]
    return windows.over_real_steps(slide, x, window, layer.padding, o.ctx.mask, zero_point)


def _pool(function: Callable[..., jax.Array], layer: MaxPool, o: Operands) -> jax.Array:
    def pool(x: jax.Array, window: windows.Window, mask: Any) -> jax.Array:
        return function(x, window, o.result, o.target, mask=mask)

    return layer._pooled(pool, o.codes[0], o.ctx.mask)


def _binary(function: Callable[..., jax.Array], _: Add, o: Operands) -> jax.Array:
    return function(*o.codes, *o.quants, o.result, o.target, o.activation)


def _concatenate(layer: Concatenate, o: Operands) -> jax.Array:
    (axis,) = axes_of(o.codes[0], layer.axis)
    return integer.concatenate(o.codes, o.quants, o.result, o.target, axis)


def _mean(layer: Reduce | MeanOverTime, o: Operands) -> jax.Array:
    layer = layer if isinstance(layer, Reduce) else Reduce("mean", axes=1)
    (x,), (quant,) = o.codes, o.quants
    mask = exact_mask_in(x, o.ctx)
    return integer.mean(x, layer._axes(x), quant, o.result, o.target, layer.keep_axes, mask)


def _requantize(_: Activation, o: Operands) -> jax.Array:
    (x,), type = o.codes, o.codes[0].dtype.name
    # An imported change of type ends in this step, which keeps the scale and needs no operator.
    target = o.target if o.target.runs("requantize", type, type) else find_target(None)
    return integer.requantize(x, o.quants[0], o.result, type, target)


_FORMS: dict[type[Layer], Form] = {
    FullyConnected: Form("fully_connected", _dense),
    Conv: Form("convolution", functools.partial(_sliding, integer.convolution)),
    DepthwiseConv: Form(
        "depthwise_convolution", functools.partial(_sliding, integer.depthwise_convolution)
    ),
    MaxPool: Form("max_pool", functools.partial(_pool, integer.max_pool), shares=True),
    AveragePool: Form("average_pool", functools.partial(_pool, integer.average_pool), shares=True),
    Add: Form("add", functools.partial(_binary, integer.add)),
    Subtract: Form("subtract", functools.partial(_binary, integer.subtract)),
    Multiply: Form("multiply", functools.partial(_binary, integer.multiply)),
    Concatenate: Form("concatenate", _concatenate, shares=True),
    Reduce: Form("mean", _mean),
    MeanOverTime: Form("mean", _mean),
    Activation: Form("requantize", _requantize),
}


def form_of(layer: Layer, inputs: int = 1) -> Form | None:
    """A subclass has none, since it may compute something else."""
    activation = getattr(layer, "activation", None) or "none"
    fits = (
        activation in (*ACTIVATIONS, "softmax", "none")
        and getattr(layer, "groups", 1) == 1
        and getattr(layer, "operation", "mean") == "mean"
        and (inputs <= 2 or isinstance(layer, Concatenate))
    )
    return _FORMS.get(type(layer)) if fits else None


def activate(
    x: jax.Array, activation: str, quant: Quant, result: Quant, target: Target, real: Any = None
) -> jax.Array:
    if activation == "softmax":
        return integer.softmax(x, quant, target, real=real)
    return integer.activate(x, activation, quant, result, target, LEAKY_SLOPE)
