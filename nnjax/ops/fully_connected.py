"""FullyConnected: a pure forward function with a hand-written backward pass (`jax.custom_vjp`).

The public functions come first, then the custom VJP, then the checks of their arguments.
`matmul.py` chooses a kernel for each matmul, and `integer/linear.py` has the all-integer form.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from nnjax.errors import NnjaxError, require_choice
from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import Encoded, Weight, decoded, is_concrete, is_float, without_proxy
from nnjax.formats.ggml import Ggml
from nnjax.kernels import xla
from nnjax.kernels.cpu.row_panels import has_many_rows
from nnjax.ops import matmul
from nnjax.ops.activations import FUSED, Activation, Clamp, activate, resolve_activation
from nnjax.ops.integer.linear import integer_fully_connected
from nnjax.ops.matmul import MatmulSettings
from nnjax.ops.rowwise import rowwise
from nnjax.targets.runtimes import find_target


def fully_connected(
    x: ArrayLike,
    weight: ArrayLike | Encoded,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    input_quant: tuple[ArrayLike, ArrayLike] | None = None,
    output_quant: tuple[ArrayLike, ArrayLike] | None = None,
    target: str | None = None,
) -> jax.Array:
    """Compute `activation(x @ weight + bias)`, taking (..., in) to (..., out).

    For a float input, accumulation, bias and activation are float32, and the result is rounded once
    to the type of `x`. The backward pass computes and saves only what the requested gradients need.
    It is a `jax.custom_vjp`, so `jax.jvp` raises: use `plain_fully_connected` for forward mode.

    With `input_quant` and `output_quant`, all arithmetic is on integers, and exact for `target`.

    Args:
        x: float32, float16 or bfloat16; or quantised int8, uint8 or int16. Of any rank.
        weight: (in, out): a float array, or a weight from `nnjax.encode`.
        bias: (out,), or None. For integers, int32 with the input's scale times the weight's.
        activation: A name or function that `nn.Activation` takes. The ReLUs, tanh and sigmoid are
            fused, and any other follows the rounding. For integers, only the ReLUs.
        input_quant: `(scale, zero_point)` of `x`, which stands for `scale * (x - zero_point)`.
        output_quant: `(scale, zero_point)` of the result, which has the type of `x`.
        target: The runtime to round as: `tflm`, `litert`, `litert_arm`, `litert_reference`,
            `onert` or `onert_arm`. A format that it does not run is refused.

    >>> fully_connected(jnp.ones((8, 5, 3)), jnp.ones((3, 4)), activation="relu").shape
    (8, 5, 4)
    """
    activation = resolve_activation(activation)
    if input_quant is None and output_quant is None:
        x, weight, bias = _validate_floats(x, weight, bias)
        settings = _settings(weight, activation, target)
        y = _float_fully_connected(x, weight, bias, settings=settings)
        return y if settings.activation else activate(y, activation, target=target)
    x, weight, bias = _validate(x, weight, bias)
    _require_unit_columns(weight)
    require_choice("activation on integers", activation, ["none", *FUSED])
    fused, runtime = FUSED.get(activation), find_target(target)
    return integer_fully_connected(x, weight, bias, fused, input_quant, output_quant, runtime)


def plain_fully_connected(
    x: ArrayLike,
    weight: ArrayLike | Encoded,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    target: str | None = None,
) -> jax.Array:
    """Compute `fully_connected` on floats in plain XLA, where forward-mode autodiff works too."""
    x, weight, bias = _validate_floats(x, weight, bias)
    activation = resolve_activation(activation)
    settings = _settings(weight, activation, target)
    y = matmul.definition(x, weight, bias, settings)
    return y if settings.activation else activate(y, activation, target=target)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    """What the forward pass saves. Whatever no requested gradient needs is None."""

    x: jax.Array | None
    weight: Weight | None
    slope: jax.Array | None
    # The type of each gradient that is asked for, else None. The weight has one for each leaf.
    dx: Any = dataclasses.field(metadata={"static": True})
    dweight: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    dbias: Any = dataclasses.field(metadata={"static": True})


def _forward(
    x: Any, weight: Any, bias: Any, settings: MatmulSettings
) -> tuple[jax.Array, _Residuals]:
    """Compute the output, and save only what the requested gradients need."""

    def wanted(primal: Any) -> Any:
        return jax.typeof(primal.value) if primal is not None and primal.perturbed else None

    dx, dweight, dbias = wanted(x), tuple(map(wanted, jax.tree.leaves(weight))), wanted(bias)
    x, weight, bias = custom_vjp_primal_tree_values((x, weight, bias))
    if isinstance(settings.activation, Clamp) and _uses_row_panels(x):
        y, slope = matmul.value_and_mask(x, weight, bias, settings=settings)
    else:
        y = matmul.value(x, weight, bias, settings=settings)
        slope = settings.activation.residual(y) if settings.activation else None
    return y, _Residuals(
        x=x if any(dweight) else None,
        weight=weight if dx or (any(dweight) and isinstance(weight, Encoded)) else None,
        slope=slope,
        dx=dx,
        dweight=dweight,
        dbias=dbias,
    )


def _backward(settings: MatmulSettings, saved: _Residuals, g: Any) -> tuple[Any, Any, Any]:
    """Compute `g @ weight.T`, `x.T @ g` and `g.sum()`, each only if it is requested."""
    dx = dweight = dbias = mask = None
    if isinstance(g, SymbolicZero):
        return dx, dweight, dbias
    if isinstance(settings.activation, Clamp) and _uses_row_panels(g):
        mask = saved.slope
    elif settings.activation and saved.slope is not None:
        g = settings.activation.backward(saved.slope, g)
    if saved.dx and saved.weight is not None:
        if jax.typeof(g).sharding.mesh.explicit_axes:
            dx = xla.input_gradient(g, saved.weight, saved.dx.sharding, settings.precision)
        else:
            dx = matmul.input_gradient(g, saved.weight, mask, settings.precision)
        dx = dx.astype(saved.dx.dtype)
    sums = None
    if saved.x is not None:
        dweight, sums = _weight_gradients(saved.x, g, mask, saved, settings.precision)
    if saved.dbias:
        sums = matmul.bias_gradient(g, mask) if sums is None else sums
        dbias = xla.placed(sums.astype(saved.dbias.dtype), saved.dbias.sharding)
    return dx, dweight, dbias


def _weight_gradients(
    x: jax.Array, g: jax.Array, mask: jax.Array | None, saved: _Residuals, precision: xla.Precision
) -> tuple[Any, jax.Array | None]:
    """Return the weight's gradient, and the bias's too if the same kernel gives it."""
    wanted, to_leaves = saved.dweight[0], lambda gradient: (gradient,)
    if isinstance(saved.weight, Encoded):
        # A format's own `decode` says how the gradient of its values reaches its leaves.
        values, to_leaves = jax.vjp(decoded, saved.weight)
        wanted = jax.typeof(values)
    if _uses_row_panels(g):
        gradient, sums = matmul.weight_gradients(
            x, g, mask, dtype=wanted.dtype, precision=precision
        )
        return to_leaves(gradient)[0], sums
    gradient = xla.weight_gradient(x, g, wanted.sharding, precision)
    return to_leaves(gradient.astype(wanted.dtype))[0], None


def _uses_row_panels(rows: jax.Array) -> bool:
    """Tell whether to use the fused kernels: not for few rows, nor for explicit shardings."""
    return has_many_rows(rows) and not jax.typeof(rows).sharding.mesh.explicit_axes


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _with_custom_vjp(x: Any, weight: Any, bias: Any, settings: MatmulSettings) -> jax.Array:
    return matmul.value(x, weight, bias, settings=settings)


_with_custom_vjp.defvjp(_forward, _backward, symbolic_zeros=True)

# Behind a primitive, `vmap` gives the backward pass all time steps in one matmul.
_float_fully_connected = rowwise(
    "fully_connected",
    matmul.definition,
    _with_custom_vjp,
    on_cpu=matmul.value_on_cpu,
    on_gpu=matmul.value_on_gpu,
)


def is_constant_zero(bias: Any) -> bool:
    """Tell whether a bias is a constant of zeros. One that is being trained never is."""
    return bias is not None and is_concrete(bias) and not np.asarray(bias).any()


def _settings(weight: Weight, activation: str, target: str | None) -> MatmulSettings:
    runtime = find_target(target)
    runtime.require_float(without_proxy(weight))
    with xla.precision_for(target):
        return MatmulSettings(FUSED.get(activation), xla.default_precision(), runtime)


def _validate(x: Any, weight: Any, bias: Any) -> tuple[jax.Array, Weight, Any]:
    """Check types and shapes. A constant bias stays on the host, where it can be int64."""
    x = jnp.asarray(x)
    weight = weight if isinstance(weight, Encoded) else jnp.asarray(weight)
    if bias is not None and not isinstance(bias, jax.Array):
        bias = np.asarray(bias) if is_concrete(bias) else jnp.asarray(bias)
    if not isinstance(weight, Encoded) and not is_float(weight):
        raise NnjaxError(
            f"the weight is {weight.dtype}. Convert it to a float type; or, if it is quantised, "
            "give it its scale with nnjax.from_arrays."
        )
    if len(weight.shape) != 2:
        raise NnjaxError(f"the weight has shape {weight.shape}. It must be a matrix, (in, out).")
    n_in, n_out = weight.shape
    if x.shape[-1:] != (n_in,):
        raise NnjaxError(
            f"the input has shape {x.shape}, but the weight has shape {weight.shape}. "
            f"The weight is (in, out), so the input's last axis must be {n_in}."
        )
    if bias is not None and bias.shape != (n_out,):
        raise NnjaxError(
            f"the bias has shape {bias.shape}, but the weight has shape {weight.shape}. "
            f"Give one value for each output: ({n_out},)."
        )
    return x, weight, bias


def _validate_floats(x: Any, weight: Any, bias: Any) -> tuple[jax.Array, Weight, jax.Array | None]:
    x, weight, bias = _validate(x, weight, bias)
    for name, array in [("input", x), ("bias", bias)]:
        if array is not None and not is_float(array):
            raise NnjaxError(
                f"the {name} is {array.dtype}. Convert it to a float type first, or give "
                "input_quant and output_quant for integer arithmetic."
            )
    if isinstance(without_proxy(weight), Hybrid | Ggml):
        _require_unit_columns(without_proxy(weight))
    # Outside a trace, looking at the bias would cost more than adding it.
    if bias is None or (not is_concrete(x) and is_constant_zero(bias)):
        return x, weight, None
    return x, weight, jnp.asarray(bias)


def _require_unit_columns(weight: Any) -> None:
    if getattr(weight, "output_axis", 1) != 1:
        raise NnjaxError(
            f"this {weight.format} weight was encoded with output_axis=0, but a matmul's units "
            "are its columns. For a matrix that is (out, in), encode it with layout='out_in'."
        )
