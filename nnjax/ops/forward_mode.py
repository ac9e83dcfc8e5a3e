"""Forward-mode differentiation of functions that define only a backward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from nnjax.formats.encoded import is_float


def with_forward_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a function a JVP, even if it holds a `jax.custom_vjp`.

    The backward pass is linear in the output's gradient, so its own transpose is the JVP. Both
    modes then agree, even where a gradient passes straight through a rounding.
    """

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(primals)
        moving = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, SymbolicZero) and is_float(leaves[i])
        }

        def of_moving(own: dict[int, Any]) -> Any:
            chosen = [own.get(i, leaf) for i, leaf in enumerate(leaves)]
            return function(*jax.tree.unflatten(tree, chosen))

        outputs, backward = jax.vjp(of_moving, {i: leaves[i] for i in moving})
        _, forward = jax.vjp(backward, jax.tree.map(_zero_gradient, outputs))
        return outputs, forward((moving,))[0]

    differentiable = jax.custom_jvp(lambda *arguments: function(*arguments))
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable


def _zero_gradient(y: jax.Array) -> Any:
    return jnp.zeros_like(y) if is_float(y) else np.zeros(y.shape, jax.dtypes.float0)
