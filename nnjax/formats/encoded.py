"""The interface of every weight format, and helpers that take an array or an encoded weight."""

import abc
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnjax import host
from nnjax.errors import NnjaxError
from nnjax.formats.exporting import register_for_export

FLOAT_TYPES = {name: jnp.dtype(name) for name in ("float32", "float16", "bfloat16")}


class Encoded(abc.ABC):
    """A weight in a storage format: a pytree of arrays that stands for one float array.

    `x @ weight` and `weight @ x` run `nnjax.fully_connected` on the stored values. Indexing gives
    float32 values, except that one layer of a stack of weights stays encoded.
    """

    __array_ufunc__ = None  # so that NumPy leaves `array @ weight` to this class

    def __init_subclass__(cls) -> None:
        register_for_export(cls)

    @property
    @abc.abstractmethod
    def format(self) -> str:
        """The name that `nnjax.encode` knows it by."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it stands for."""

    @abc.abstractmethod
    def decode(self) -> jax.Array:
        """Return the values in float32."""

    @abc.abstractmethod
    def refilled(self, values: jax.Array) -> Self:
        """Encode other values as `encode_like` does, but without checking that they are finite."""

    @abc.abstractmethod
    def to_arrays(self) -> dict[str, jax.Array]:
        """Return the arrays that a file holds. `nnjax.from_arrays` is the inverse."""

    @property
    def options(self) -> Mapping[str, Any]:
        """The keywords that `nnjax.from_arrays` needs to make this weight again."""
        return {"output_axis": -1}

    @property
    def nbytes(self) -> int:
        """The size of its arrays in bytes."""
        return sum(bytes_of(leaf) for leaf in jax.tree.leaves(self))

    @property
    def limit(self) -> str:
        """The values that the format can hold, worded for an error message."""
        return "finite, and so must their range be"

    def encode_like(self, values: ArrayLike) -> Self:
        """Encode other values of this weight's shape in its format."""
        values = host.to_jax(values)
        if values.shape != self.shape:
            raise NnjaxError(
                f"the values have shape {values.shape}. They must have the weight's, {self.shape}, "
                "which is (in, out) whichever layout it was given in."
            )
        return require_representable(values, self.refilled(values))

    @property
    def ndim(self) -> int:
        """The number of axes of the array that it stands for."""
        return len(self.shape)

    @property
    def T(self) -> "Weight":
        """The transposed weight. A matrix stays encoded, and shares its arrays with this one."""
        return self.decode().T

    def __getitem__(self, index: Any) -> "Weight":
        is_one = not isinstance(index, slice | tuple | bool | None) and np.ndim(index) == 0
        if self._stack and is_one and index is not Ellipsis:
            return jax.tree.map(lambda leaf: leaf[index], self)
        return self.decode()[index]

    def __iter__(self) -> Iterator["Weight"]:
        return (self[i] for i in range(self.shape[0])) if self._stack else iter(self.decode())

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        from nnjax.ops.dense import matmul_operator  # which itself needs this class

        return matmul_operator(x, self)

    def __matmul__(self, x: "ArrayLike | Encoded") -> jax.Array:
        values = jnp.asarray(x.decode() if isinstance(x, Encoded) else x)
        if self.ndim != 2:
            return self.decode() @ values
        return values @ self.T if values.ndim < 2 else (values.mT @ self.T).mT

    @property
    def _stack(self) -> tuple[int, ...]:
        """The leading axes, of the weight and of each of its arrays, that count layers."""
        return ()


Weight = jax.Array | Encoded
E = TypeVar("E", bound=Encoded)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense(Encoded):
    """A float32, float16 or bfloat16 array behind the interface of an encoded weight."""

    values: jax.Array

    @property
    def format(self) -> str:
        return self.values.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def limit(self) -> str:
        return f"finite, and at most {float(jnp.finfo(self.values.dtype).max):g} in {self.format}"

    def decode(self) -> jax.Array:
        return host.to_jax(self.values, jnp.float32)

    def refilled(self, values: jax.Array) -> Self:
        return type(self)(values.astype(self.values.dtype))

    def to_arrays(self) -> dict[str, jax.Array]:
        return {"values": self.values}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProxiedWeight(Encoded):
    """An encoded weight with a straight-through gradient proxy.

    Integers cannot be differentiated, so `proxy`, an array of float zeros, receives the gradient.
    """

    weight: Encoded
    proxy: jax.Array

    @property
    def format(self) -> str:
        return self.weight.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def decode(self) -> jax.Array:
        return self.weight.decode() + self.proxy

    @property
    def T(self) -> Weight:
        weight = self.weight.T
        return ProxiedWeight(weight, self.proxy.T) if isinstance(weight, Encoded) else super().T

    @property
    def _stack(self) -> tuple[int, ...]:
        return self.weight._stack  # noqa: SLF001

    def refilled(self, values: jax.Array) -> Self:
        return dataclasses.replace(self, weight=self.weight.refilled(values))

    def to_arrays(self) -> dict[str, jax.Array]:
        return self.weight.to_arrays()


def require_representable(values: jax.Array, encoded: E) -> E:
    """Return `encoded`, or raise if its format could not hold `values`."""
    if not is_finite(values, encoded):
        raise NnjaxError(
            f"{encoded.format} cannot hold a weight of magnitude {np.abs(values).max().item():g}. "
            f"Weights must be {encoded.limit}."
        )
    return encoded


def is_concrete(*trees: Any) -> bool:
    """Tell whether no leaf is traced, so that values can be checked now."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_finite(*trees: Any) -> bool:
    """Tell whether all leaves are finite, leaving out those that are traced."""
    known = [leaf for leaf in jax.tree.leaves(trees) if is_concrete(leaf)]
    with jax.ensure_compile_time_eval():
        return all(_all_finite(leaf) for leaf in known if leaf.dtype.kind not in "iu")


@host.numpy_if_small
def _all_finite(values: jax.Array) -> jax.Array:
    return host.namespace(values).isfinite(values).all()


def without_proxy(weight: Weight) -> Weight:
    """Strip a weight's gradient proxy, if it has one."""
    return weight.weight if isinstance(weight, ProxiedWeight) else weight


def is_encoded(node: Any) -> bool:
    return isinstance(node, Encoded)


def is_float(array: Any) -> bool:
    return jnp.issubdtype(jax.dtypes.result_type(array), jnp.floating)


def decoded(weight: Weight) -> jax.Array:
    """Return an encoded weight's values, or an array as it is."""
    return weight.decode() if isinstance(weight, Encoded) else weight


def as_float32(weight: Weight) -> jax.Array:
    """Return a weight's or array's values in float32. float64 and complex numbers stay."""
    values = host.to_jax(decoded(weight))
    is_wider = values.dtype.name in ("float64", "complex64", "complex128")
    return values if is_wider else host.to_jax(values, jnp.float32)


def format_of(weight: Weight) -> str:
    return weight.format if isinstance(weight, Encoded) else weight.dtype.name


def bytes_of(weight: Weight) -> int:
    if isinstance(weight, Encoded):
        return weight.nbytes
    return math.prod(weight.shape) * weight.dtype.itemsize
