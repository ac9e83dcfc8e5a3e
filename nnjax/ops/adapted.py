"""A product with an adapted weight, in which only the change has a product for its gradient."""

from collections.abc import Callable

import jax
from jax import lax

from nnjax.formats.adapted import LowRanked, Sliced
from nnjax.formats.encoded import Weight
from nnjax.ops.activations import FUSED, Clamp, activate, clamped

Product = Callable[[jax.Array, Weight, jax.Array | None], jax.Array]


def is_adapted(weight: Weight) -> bool:
    """Whether `adapted_product` takes it. Otherwise it is decoded, which saves nothing."""
    on_outputs = (
        isinstance(weight, Sliced) and weight.axis % len(weight.shape) == len(weight.shape) - 1
    )
    return on_outputs or isinstance(weight, LowRanked)


def adapted_product(
    product: Product,
    dense: Product,
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    activation: str,
) -> jax.Array:
    """`product(x, weight, bias)` is the layer's own, and `dense` that of one cell."""
    assert isinstance(weight, Sliced | LowRanked)
    z = product(x, weight.base, bias)
    if isinstance(weight, Sliced):
        # The value of this product goes unused, so it is never computed.
        z += weight.placed(product(lax.stop_gradient(x), weight.part, None), -1)
    elif weight.is_pruned:
        # With the pruned places cleared, the change is no longer of low rank.
        z += product(x, weight.change(), None)
    else:
        z += dense(product(x, weight.down, None), weight.up, None)
    clamp = FUSED.get(activation)
    return clamped(z, clamp) if isinstance(clamp, Clamp) else activate(z, activation)
