"""Users' array-likes as arrays of the types that JAX computes in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError


def as_arrays(tree: Any) -> Any:
    """Lists and other array-likes become NumPy arrays. Tuples and dicts stay containers."""
    return jax.tree.map(as_array, tree, is_leaf=lambda node: isinstance(node, list))


def as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise NnjaxError(
            "a masked array would give the values under its mask. Replace them with .filled(VALUE)."
        )
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise NnjaxError("the rows differ in length. Pad them, and give their lengths.") from None
    if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
        raise NnjaxError(f"an array holds values of type {array.dtype}. Convert them to numbers.")
    dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    if dtype.itemsize >= 4:
        # JAX would wrap large integers around in silence.
        small = (
            dtype.kind != "f" and -(2**31) <= array.min(initial=0) <= array.max(initial=0) < 2**31
        )
        dtype = np.dtype(np.int32 if small else np.float32)
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)
