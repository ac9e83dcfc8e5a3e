"""What the formats share that store a weight unit by unit, in the order that kernels read."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from nnjax.errors import NnjaxError, listing
from nnjax.formats.encoded import Encoded, is_concrete, is_float


class Form(NamedTuple):
    """A format's name, and how a weight of shape `dims` is seen as a (units, width) matrix."""

    name: str
    dims: tuple[int, ...]
    output_axis: int

    @property
    def units(self) -> int:
        return self.dims[self.output_axis]

    @property
    def width(self) -> int:
        return math.prod(self._others)

    @property
    def _others(self) -> tuple[int, ...]:
        return self.dims[: self.output_axis] + self.dims[self.output_axis + 1 :]

    def to_matrix(self, values: jax.Array) -> jax.Array:
        sharding = jax.typeof(values).sharding
        if any(sharding.spec):  # panels and bytes cross shards
            values = jax.sharding.reshard(values, sharding.update(spec=PartitionSpec()))
        return jnp.moveaxis(values, self.output_axis, 0).reshape(self.units, self.width)

    def from_matrix(self, matrix: jax.Array) -> jax.Array:
        return jnp.moveaxis(matrix.reshape(self.units, *self._others), 0, self.output_axis)

    def require_multiples(self, units: int = 1, width: int = 1) -> None:
        for what, found, step in [("outputs", self.units, units), ("inputs", self.width, width)]:
            if found % step:
                raise NnjaxError(
                    f"{self.name} needs a multiple of {step} {what}, but the weight of shape "
                    f"{self.dims} has {found}. Pad it to {found + -found % step}, or use a format "
                    "that takes any size, such as int8 or sparse."
                )


@dataclasses.dataclass(frozen=True)
class Prepared(Encoded):
    """Its leaves are vectors. Leading axes that `vmap` or stacking added hold one weight each."""

    form: Form = dataclasses.field(metadata={"static": True})

    names: ClassVar[tuple[str, ...]]
    keywords: ClassVar[tuple[str, ...]] = ()  # the options that its two class methods take

    @classmethod
    @abc.abstractmethod
    def encode(cls, form: Form, matrix: jax.Array) -> Self:
        """From float32 values, (units, width)."""

    @classmethod
    @abc.abstractmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        """From a file's arrays, which it checks."""

    @abc.abstractmethod
    def matrix(self) -> jax.Array:
        """The values as (units, width), in float32."""

    @abc.abstractmethod
    def _arrays(self) -> dict[str, jax.Array]: ...

    def _with_matrix(self, matrix: jax.Array) -> Self:
        return self.encode(self.form, matrix)

    def _with_units(self, matrix: jax.Array, moving: jax.Array) -> Self:
        """`matrix` in the units that are `moving`. It holds the others' values, whose bits stay."""
        return self._with_matrix(matrix)

    @property
    def format(self) -> str:
        return self.form.name

    @property
    def output_axis(self) -> int:
        return self.form.output_axis

    @property
    def options(self) -> Mapping[str, Any]:
        return {"output_axis": self.output_axis}

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._stack, *self.form.dims)

    def decode(self) -> jax.Array:
        return self._each(_decode)

    def refilled(self, values: jax.Array) -> Self:
        return self._each(_refilled, jnp.asarray(values, jnp.float32))

    def to_arrays(self) -> dict[str, jax.Array]:
        return self._each(_to_arrays)

    def gathered(self) -> Self:
        """Under explicit mesh axes, with each vector whole, since panels and bytes cross shards."""

        def whole(leaf: jax.Array) -> jax.Array:
            sharding = jax.typeof(leaf).sharding
            if not any(sharding.spec[-1:]):
                return leaf
            spec = PartitionSpec(*sharding.spec[:-1], None)
            return jax.sharding.reshard(leaf, sharding.update(spec=spec))

        return jax.tree.map(whole, self)

    def __repr__(self) -> str:
        return f"<{self.format} weight of shape {self.form.dims}>"

    @property
    def _stack(self) -> tuple[int, ...]:
        return jax.tree.leaves(self)[0].shape[:-1]

    def _each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return functools.reduce(lambda f, _: jax.vmap(f), self._stack, function)(self, *arguments)


@jax.jit
def _decode(weight: Prepared) -> jax.Array:
    return weight.form.from_matrix(weight.gathered().matrix())


@jax.jit
def _refilled(weight: Prepared, values: jax.Array) -> Prepared:
    refilled = weight.gathered()._with_matrix(weight.form.to_matrix(values))
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, weight)
    is_sharded = any(any(sharding.spec) for sharding in jax.tree.leaves(shardings))
    return jax.sharding.reshard(refilled, shardings) if is_sharded else refilled


@jax.jit
def _to_arrays(weight: Prepared) -> dict[str, jax.Array]:
    return weight.gathered()._arrays()


@jax.custom_jvp
def to_be_rounded(values: jax.Array) -> jax.Array:
    """Refuses gradients, which would pass through the scales alone and mean nothing."""
    return values


@to_be_rounded.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise NnjaxError(
        "rounding a weight to codes has no gradient. To train it, keep it encoded: use "
        "nnjax.optim.store, mixed_precision and scaled_value_and_grad. To hold it fixed, encode "
        "jax.lax.stop_gradient(weight)."
    )


def require_unstacked(weight: Any) -> None:
    if isinstance(weight, Prepared) and weight.shape != weight.form.dims:
        raise NnjaxError(
            f"it is a stack of {weight.format} weights of shape {weight.form.dims}, but a file "
            "holds one weight. Use nnjax.quantize, or pass stacked=0 to nnjax.optim.store."
        )


def require_names(arrays: Mapping[str, Any], *names: str) -> None:
    if set(arrays) != set(names):
        raise NnjaxError(f"found the arrays {listing(arrays)}. Give exactly: {listing(names)}.")


def checked_array(
    arrays: Mapping[str, Any], name: str, dtype: Any, *shapes: tuple[int, ...]
) -> jax.Array:
    """One of a file's arrays, of one of the shapes if any are given, converted without loss."""
    array, dtype = arrays[name], jnp.dtype(dtype)
    if not hasattr(array, "dtype"):
        array = np.asarray(array, float if jnp.issubdtype(dtype, jnp.floating) else None)
    if shapes and array.shape not in shapes:
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise NnjaxError(f"{name} has shape {array.shape}. It must be {wanted}.")
    if array.dtype != dtype and array.size:
        if dtype.kind == "b" or is_float(array) != jnp.issubdtype(dtype, jnp.floating):
            raise NnjaxError(f"{name} is {array.dtype}. It must be {dtype}.")
        if not is_float(array) and is_concrete(array):
            require_within(name, array, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return jnp.asarray(array, dtype)


def require_within(name: str, array: Any, low: int, high: int) -> None:
    values = np.asarray(array)
    outside = values[(values < low) | (values > high)]
    if outside.size:
        raise NnjaxError(f"{name} holds {outside[0]}. It must lie within {low} and {high}.")
