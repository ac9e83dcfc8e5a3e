"""A float convolution in one group: a pure forward and a hand-written backward.

Inside a loop, XLA's CPU backend runs the convolutions that autodiff writes some forty times slower
than a forward one. Both gradients here are forward convolutions or matrix products.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from nnjax.formats.encoded import widened
from nnjax.kernels import sliding, xla
from nnjax.kernels.cpu import sliding as cpu
from nnjax.ops.activations import Clamp
from nnjax.ops.rowwise import rowwise
from nnjax.ops.windows import Window, with_padding


@dataclasses.dataclass(frozen=True)
class Settings:
    window: Window
    clamp: Clamp | None = None
    precision: xla.Precision = dataclasses.field(default_factory=xla.default_precision)

    @property
    def example_axes(self) -> int:
        return len(self.window.size) + 1


def _padded(x: jax.Array, window: Window) -> jax.Array:
    """With all leading axes as one."""
    return with_padding(lax.collapse(x, 0, -len(window.size) - 1), window)


def _forward(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, settings: Settings, native: bool = False
) -> jax.Array:
    window, clamp = settings.window, settings.clamp
    operands = _padded(x, window), kernel, window.stride, window.dilation
    if native and cpu.takes(*operands[:2]):
        y = cpu.forward(*operands, bias, *(dataclasses.astuple(clamp) if clamp else ()))
    else:
        y = sliding.forward(*operands, settings.precision)
        y += lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
        y = clamp(y) if clamp else y
    return y.reshape(*x.shape[: -settings.example_axes], *y.shape[1:]).astype(x.dtype)


def _kernel_gradient(x: jax.Array, g: jax.Array, window: Window, native: bool = False) -> jax.Array:
    x = _padded(x, window)
    g = g.reshape(len(x), *g.shape[1 - x.ndim :])
    kernels = cpu if native and cpu.takes(x, g) else sliding
    return kernels.kernel_gradient(x, g, window.size, window.stride, window.dilation)


def _input_gradient(g: jax.Array, kernel: jax.Array, window: Window, shape: Any) -> jax.Array:
    """The convolution of `g`, spread out by the stride, with the flipped kernel."""
    rank = len(window.size)
    gaps = [(0, 0, step - 1) for step in window.stride]
    g = lax.pad(g, jnp.zeros((), g.dtype), [(0, 0, 0)] * (g.ndim - rank - 1) + [*gaps, (0, 0, 0)])
    axes = zip(
        window.spans, window.padding, shape[-rank - 1 : -1], g.shape[-rank - 1 : -1], strict=True
    )
    padding = tuple((span - 1 - before, n + before - m) for span, (before, _), n, m in axes)
    flipped = jnp.flip(kernel, range(rank)).swapaxes(-1, -2)
    settings = Settings(window._replace(stride=(1,) * rank, padding=padding))
    return sliding_product(g, flipped, jnp.zeros(shape[-1]), settings=settings)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """Whatever no requested gradient needs is None."""

    x: jax.Array | None
    kernel: jax.Array | None
    slope: jax.Array | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def _saving(x: Any, kernel: Any, bias: Any, settings: Settings) -> tuple[jax.Array, _Saved]:
    y = _value(x.value, kernel.value, bias.value, settings=settings)
    return y, _Saved(
        x.value if kernel.perturbed else None,
        kernel.value if x.perturbed else None,
        settings.clamp.residual(y) if settings.clamp else None,
        x.value.shape,
    )


def _backward(settings: Settings, saved: _Saved, g: Any) -> Any:
    """Kernel and bias are float32, or wider with the input."""
    if isinstance(g, SymbolicZero):
        return None, None, None
    if settings.clamp and saved.slope is not None:
        g = settings.clamp.backward(saved.slope, g)
    window = settings.window
    return (
        None if saved.kernel is None else _input_gradient(g, saved.kernel, window, saved.shape),
        None if saved.x is None else _gradient_value(saved.x, g, window=window),
        widened(g).sum(tuple(range(g.ndim - 1))),
    )


def _example_axes(settings: Settings) -> int:
    return settings.example_axes


_native = functools.partial(_forward, native=True)
_value = rowwise("convolution_value", _forward, on_cpu=_native, row_axes=_example_axes)
_gradient_value = rowwise(
    "convolution_kernel_gradient",
    _kernel_gradient,
    on_cpu=functools.partial(_kernel_gradient, native=True),
    row_axes=None,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _differentiable(x: Any, kernel: Any, bias: Any, settings: Settings) -> jax.Array:
    return _value(x, kernel, bias, settings=settings)


_differentiable.defvjp(_saving, _backward, symbolic_zeros=True)
sliding_product = rowwise(
    "convolution", _forward, _differentiable, on_cpu=_native, row_axes=_example_axes
)
