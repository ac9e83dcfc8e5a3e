"""The three products of a dense layer, in plain XLA. Each returns its sums: float32, or int32.

Outputs name their sharding because, under explicit mesh axes, JAX refuses to guess where a sum
over a sharded axis should land.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from nnjax.formats.encoded import Encoded, Weight, decoded, is_float

Precision = str | None  # as in jax.default_matmul_precision


def default_precision() -> Precision:
    """JAX's setting now. A primitive's products are traced later, when its block has ended."""
    return jax.config.values["jax_default_matmul_precision"]


def precision_for(target: str | None) -> contextlib.AbstractContextManager[None]:
    """A block whose products use all of float32 if a target is named, and never a GPU's TF32."""
    return jax.default_matmul_precision("highest") if target else contextlib.nullcontext()


def forward(x: jax.Array, weight: Weight, precision: Precision) -> jax.Array:
    """`x @ weight`: (..., in) and (in, out) give (..., out)."""
    matrix = decoded(weight)
    rows, units = jax.typeof(x).sharding, jax.typeof(matrix).sharding
    leading, last = tuple(rows.spec)[:-1], units.spec[-1]
    taken = set(jax.tree.leaves(leading))
    spec = PartitionSpec(*leading, None if taken & set(jax.tree.leaves(last)) else last)
    mesh = units.mesh if rows.mesh.empty else rows.mesh
    return _contract(x, matrix, (x.ndim - 1,), (0,), NamedSharding(mesh, spec), precision)


def input_gradient(
    g: jax.Array, weight: Weight, sharding: NamedSharding, precision: Precision
) -> jax.Array:
    """`g @ weight.T`: (..., out) and (in, out) give (..., in)."""
    if isinstance(weight, Encoded):
        # Otherwise XLA would decode once, and hold the copy from the forward pass until now.
        g, weight = lax.optimization_barrier((g, weight))
    return _contract(g, decoded(weight), (g.ndim - 1,), (1,), sharding, precision)


def weight_gradient(
    x: jax.Array, g: jax.Array, sharding: NamedSharding, precision: Precision
) -> jax.Array:
    """`x.T @ g` over all leading axes at once: (..., in) and (..., out) give (in, out)."""
    meshes = jax.typeof(x).sharding.mesh, jax.typeof(g).sharding.mesh, sharding.mesh
    if not any(jax.typeof(x).sharding.spec[1:-1]) and not any(mesh.auto_axes for mesh in meshes):
        # XLA's CPU backend contracts one axis up to 1.4 times faster than several. But to join
        # axes it would gather any that is sharded, but the first.
        rows = math.prod(x.shape[:-1])
        x, g = x.reshape(rows, x.shape[-1]), g.reshape(rows, g.shape[-1])
    if x.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        # jaxlib 0.10 has no kernel for this product in bfloat16, and under vmap fails to widen it.
        x = x.astype(jnp.float32)
    leading = tuple(range(x.ndim - 1))
    return _contract(x, g, leading, leading, sharding, precision)


def _contract(
    a: jax.Array,
    b: jax.Array,
    a_axes: tuple[int, ...],
    b_axes: tuple[int, ...],
    sharding: NamedSharding,
    precision: Precision,
) -> jax.Array:
    sums = jnp.dtype(jnp.float64 if jnp.float64 in (a.dtype, b.dtype) else jnp.float32)
    sums = sums if is_float(a) else jnp.dtype(jnp.int32)
    if a.dtype != b.dtype:
        a, b = a.astype(sums), b.astype(sums)
    return lax.dot_general(
        a,
        b,
        ((a_axes, b_axes), ((), ())),
        precision=precision,
        preferred_element_type=sums,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def placed(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Reshard where shardings are part of the type; elsewhere the compiler decides."""
    return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes else array
