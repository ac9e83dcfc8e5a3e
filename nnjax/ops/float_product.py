"""FullyConnected on floats: a pure forward and a hand-written backward."""

import dataclasses
import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from nnjax.formats.encoded import Encoded, Weight, decoded
from nnjax.kernels import xla
from nnjax.kernels.cpu.bands import has_rows
from nnjax.ops import float_kernels as kernels
from nnjax.ops.activations import Clamp
from nnjax.ops.float_kernels import Settings
from nnjax.ops.rowwise import rowwise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass keeps. Whatever no requested gradient needs is None."""

    x: jax.Array | None
    weight: Weight | None
    slope: jax.Array | None
    # The type of each gradient that is asked for, else None. The weight has one for each leaf.
    dx: Any = dataclasses.field(metadata={"static": True})
    dweight: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    dbias: Any = dataclasses.field(metadata={"static": True})


def _forward(x: Any, weight: Any, bias: Any, settings: Settings) -> tuple[jax.Array, _Saved]:
    def wanted(primal: Any) -> Any:
        return jax.typeof(primal.value) if primal is not None and primal.perturbed else None

    dx, dweight, dbias = wanted(x), tuple(map(wanted, jax.tree.leaves(weight))), wanted(bias)
    x, weight, bias = custom_vjp_primal_tree_values((x, weight, bias))
    if isinstance(settings.activation, Clamp) and _fuses(x):
        y, slope = kernels.value_and_mask(x, weight, bias, settings=settings)
    else:
        y = kernels.value(x, weight, bias, settings=settings)
        slope = settings.activation.residual(y) if settings.activation else None
    return y, _Saved(
        x=x if any(dweight) else None,
        weight=weight if dx or (any(dweight) and isinstance(weight, Encoded)) else None,
        slope=slope,
        dx=dx,
        dweight=dweight,
        dbias=dbias,
    )


def _fuses(rows: jax.Array) -> bool:
    """Few rows gain nothing by it, and explicit shardings have to be named to each product."""
    return has_rows(rows) and not jax.typeof(rows).sharding.mesh.explicit_axes


def _backward(settings: Settings, saved: _Saved, g: Any) -> tuple[Any, Any, Any]:
    dx = dweight = dbias = mask = None
    if isinstance(g, SymbolicZero):
        return dx, dweight, dbias
    if isinstance(settings.activation, Clamp) and _fuses(g):
        mask = saved.slope
    elif settings.activation and saved.slope is not None:
        g = settings.activation.backward(saved.slope, g)
    if saved.dx and saved.weight is not None:
        if jax.typeof(g).sharding.mesh.explicit_axes:
            dx = xla.input_gradient(g, saved.weight, saved.dx.sharding, settings.precision)
        else:
            dx = kernels.input_gradient(g, saved.weight, mask, settings.precision)
        dx = dx.astype(saved.dx.dtype)
    sums = None
    if saved.x is not None:
        dweight, sums = _weight_gradients(saved.x, g, mask, saved, settings.precision)
    if saved.dbias:
        sums = kernels.bias_gradient(g, mask) if sums is None else sums
        dbias = xla.placed(sums.astype(saved.dbias.dtype), saved.dbias.sharding)
    return dx, dweight, dbias


def _weight_gradients(
    x: jax.Array, g: jax.Array, mask: jax.Array | None, saved: _Saved, precision: xla.Precision
) -> tuple[Any, jax.Array | None]:
    """The weight's, and the bias's sums where they come with it."""
    wanted, to_leaves = saved.dweight[0], lambda gradient: (gradient,)
    if isinstance(saved.weight, Encoded):
        # A format's own `decode` says how the gradient of its values reaches its leaves.
        values, to_leaves = jax.vjp(decoded, saved.weight)
        wanted = jax.typeof(values)
    if _fuses(g):
        gradient, sums = kernels.weight_gradients(
            x, g, mask, dtype=wanted.dtype, precision=precision
        )
        return to_leaves(gradient)[0], sums
    gradient = xla.weight_gradient(x, g, wanted.sharding, precision)
    return to_leaves(gradient.astype(wanted.dtype))[0], None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _differentiable(x: Any, weight: Any, bias: Any, settings: Settings) -> jax.Array:
    return kernels.value(x, weight, bias, settings=settings)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
float_product = rowwise(
    "fully_connected",
    kernels.definition,
    _differentiable,
    on_cpu=kernels.value_on_cpu,
    on_gpu=kernels.value_on_gpu,
)
