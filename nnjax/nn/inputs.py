"""A model's inputs: converting array-likes, and checking them against the model's example."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import host
from nnjax.errors import NnjaxError, any_batch, listing


def as_arrays(tree: Any) -> Any:
    """Convert lists and other array-likes to NumPy arrays. Tuples and dicts stay containers."""
    return jax.tree.map(as_array, tree, is_leaf=lambda node: isinstance(node, list))


def as_array(leaf: Any) -> Any:
    """Convert an array-like to a NumPy array of at most 32 bits. A JAX array is left as it is."""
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
        # JAX would silently wrap large integers around.
        small = (
            dtype.kind != "f" and -(2**31) <= array.min(initial=0) <= array.max(initial=0) < 2**31
        )
        dtype = np.dtype(np.int32 if small else np.float32)
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


@dataclasses.dataclass(frozen=True)
class Example:
    """The structure, shapes and types of a model's inputs, with a batch of one."""

    structure: Any
    arrays: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, inputs: tuple[Any, ...]) -> Self:
        arrays, structure = jax.tree.flatten(inputs)
        if not arrays or any(x.ndim == 0 for x in arrays):
            raise NnjaxError("a model needs an example of its inputs, batch axis first: x[:1].")
        shapes = (
            jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.result_type(x)) for x in arrays
        )
        return cls(structure, tuple(shapes))

    def zeros(self) -> tuple[Any, ...]:
        return self.structure.unflatten([host.full(x.shape, 0, x.dtype) for x in self.arrays])

    def symbols(self) -> tuple[Any, ...]:
        """The inputs with each array's position in its place, for `propagate`."""
        return self.structure.unflatten(range(len(self.arrays)))

    def require_like(self, inputs: tuple[Any, ...]) -> None:
        """Raise unless the inputs match this example, apart from the batch and one other axis."""
        arrays, structure = jax.tree.flatten(inputs)

        def fits(found: Any, built: Any) -> bool:
            differing = sum(a != b for a, b in zip(found.shape[1:], built.shape[1:], strict=False))
            return len(found.shape) == len(built.shape) and differing <= 1

        if structure != self.structure or not all(map(fits, arrays, self.arrays)):
            shapes = (any_batch(x.shape) for x in self.arrays)
            raise NnjaxError(
                f"the inputs have shape {listing(x.shape for x in arrays)}, but the model was "
                f"built for {listing(shapes)}. Reshape them to match."
            )

    def as_step(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inputs of a streaming model, with a state of one example repeated for the batch."""
        if any(x.shape[1:] != own.shape[1:] for x, own in zip(inputs, self.arrays, strict=True)):
            raise NnjaxError(
                f"the inputs have shape {listing(x.shape for x in inputs)}, but each call takes "
                f"{listing(any_batch(x.shape) for x in self.arrays)}. For more time steps in a "
                "call, give nnjax.streaming a longer hop."
            )
        batch = len(inputs[0])
        return tuple(x.repeat(batch, 0) if len(x) == 1 < batch else x for x in inputs)
