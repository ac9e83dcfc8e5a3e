"""FullyConnected as users call it: one function for every format, which checks its arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnjax.errors import NnjaxError, require_choice
from nnjax.formats.encoded import Encoded, Weight, is_concrete, is_float, uncarried
from nnjax.formats.ggml import Ggml
from nnjax.formats.hybrid import Hybrid
from nnjax.formats.runnable import runnable
from nnjax.formats.targets import find_target
from nnjax.kernels import xla
from nnjax.ops.activations import FUSED, Clamp, Smooth, activate
from nnjax.ops.adapted import adapted_product, is_adapted
from nnjax.ops.float_kernels import Settings, definition
from nnjax.ops.float_product import float_product
from nnjax.ops.integer.product import integer_product


def fully_connected(
    x: ArrayLike,
    weight: ArrayLike | Encoded,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    input_quant: tuple[ArrayLike, ArrayLike] | None = None,
    output_quant: tuple[ArrayLike, ArrayLike] | None = None,
    target: str | None = None,
) -> jax.Array:
    """Compute `activation(x @ weight + bias)`, taking (..., in) to (..., out).

    For a float input, sums, bias and activation are float32; the result is rounded once, to the
    type of `x`. The backward pass computes and keeps only what the requested gradients need. It is
    a `jax.custom_vjp`, so forward mode (`jax.jvp`) raises: use `plain_fully_connected` for that.

    With `input_quant` and `output_quant`, all arithmetic is on integers, and exact for `target`.

    Args:
        x: float32, float16 or bfloat16; or int8, uint8 or int16 codes. Of any rank.
        weight: (in, out): a float array, or a weight from `nnjax.encode`.
        bias: (out,), or None. With codes, int32 in steps of input scale times weight scale.
        activation: `none`, `relu`, `relu6`, `relu_n1_to_1`, or for floats `tanh` or `sigmoid`.
        input_quant: `(scale, zero_point)` of `x`, which stands for `scale * (x - zero_point)`.
        output_quant: Likewise for the result, which has the type of `x`.
        target: The runtime to round as: `tflm`, `litert`, `litert_arm`, `litert_reference`,
            `onert` or `onert_arm`. A format that it does not run is refused.

    >>> fully_connected(jnp.ones((8, 5, 3)), jnp.ones((3, 4)), activation="relu").shape
    (8, 5, 4)
    """
    if input_quant is None and output_quant is None:
        x, weight, bias = _checked_floats(x, weight, bias)
        return float_product(x, weight, bias, settings=_settings(weight, activation, target))
    x, weight, bias = _checked(x, weight, bias)
    _require_unit_columns(weight)
    return integer_product(
        x, weight, bias, _fused(activation), input_quant, output_quant, find_target(target)
    )


def plain_fully_connected(
    x: ArrayLike,
    weight: ArrayLike | Encoded,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    target: str | None = None,
) -> jax.Array:
    """`fully_connected` on floats, in plain XLA and JAX's own autodiff: forward mode works too."""
    x, weight, bias = _checked_floats(x, weight, bias)
    return definition(x, weight, bias, _settings(weight, activation, target))


def dense(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None = None,
    activation: str = "none",
    target: str | None = None,
) -> jax.Array:
    """`fully_connected` as layers use it: in the type of `x`, and with any activation."""
    if is_adapted(weight):
        product = functools.partial(dense, target=target)
        return adapted_product(product, product, x, weight, bias, activation)
    weight = runnable(weight, "fully_connected", find_target(target))
    # A float32 product reads narrower weights as they are.
    if not isinstance(weight, Encoded) and x.dtype != jnp.float32:
        weight = weight.astype(x.dtype)
    fused = activation if activation in FUSED else None
    y = fully_connected(x, weight, bias, activation=fused, target=target)
    return y if fused else activate(y, activation)


def is_constant_zero(bias: Any) -> bool:
    """A bias that is being trained is traced, so it never is."""
    return bias is not None and is_concrete(bias) and not np.asarray(bias).any()


def _fused(activation: str | None) -> Clamp | Smooth | None:
    require_choice("activation", "none" if activation is None else activation, ["none", *FUSED])
    return FUSED.get(activation or "none")


def _settings(weight: Weight, activation: str | None, target: str | None) -> Settings:
    runtime = find_target(target)
    runtime.require_float(uncarried(weight))
    with xla.precision_for(target):
        return Settings(_fused(activation), xla.default_precision(), runtime)


def _checked(x: Any, weight: Any, bias: Any) -> tuple[jax.Array, Weight, Any]:
    """A constant bias stays on the host, where it can still be read and can be int64."""
    x = jnp.asarray(x)
    weight = weight if isinstance(weight, Encoded) else jnp.asarray(weight)
    if bias is not None and not isinstance(bias, jax.Array):
        bias = np.asarray(bias) if is_concrete(bias) else jnp.asarray(bias)
    if not isinstance(weight, Encoded) and not is_float(weight):
        raise NnjaxError(
            f"the weight is {weight.dtype}. Convert it to a float type; or, if these are codes, "
            "give them their scale with nnjax.from_arrays."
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


def _checked_floats(x: Any, weight: Any, bias: Any) -> tuple[jax.Array, Weight, jax.Array | None]:
    x, weight, bias = _checked(x, weight, bias)
    for name, array in [("input", x), ("bias", bias)]:
        if array is not None and not is_float(array):
            raise NnjaxError(
                f"the {name} is {array.dtype}. Convert it to a float type first, or give "
                "input_quant and output_quant for integer arithmetic."
            )
    if isinstance(uncarried(weight), Hybrid | Ggml):
        _require_unit_columns(uncarried(weight))
    # Outside a trace, looking at the bias would cost more than adding it.
    if bias is None or (not is_concrete(x) and is_constant_zero(bias)):
        return x, weight, None
    return x, weight, jnp.asarray(bias)


def _require_unit_columns(weight: Any) -> None:
    if getattr(weight, "output_axis", 1) != 1:
        raise NnjaxError(
            f"this {weight.format} weight was encoded with output_axis=0, but a product's units "
            "are its columns. For a matrix that is (out, in), encode it with layout='out_in'."
        )
