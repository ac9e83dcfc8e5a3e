"""The base class of formats that store a weight unit by unit, in the order that kernels read."""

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

from nnjax import host
from nnjax.errors import NnjaxError, listing
from nnjax.formats.encoded import Encoded, ProxiedWeight, Weight, is_concrete, is_encoded, is_float

# For stochastic rounding, a uniform number in [0, 1) for each value. None rounds to the nearest.
Dither = jax.Array | None


class Form(NamedTuple):
    """A format's name, and how a weight of shape `dims` is seen as a (units, width) matrix.

    `units` is the number of outputs, and `width` the number of inputs that each one sums.
    """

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

    @host.numpy_if_small
    def to_matrix(self, values: jax.Array) -> jax.Array:
        xp, sharding = host.namespace(values), jax.typeof(values).sharding
        if any(sharding.spec):  # panels and bytes cross shards
            values = jax.sharding.reshard(values, sharding.update(spec=PartitionSpec()))
        return xp.moveaxis(values, self.output_axis, 0).reshape(self.units, self.width)

    @host.numpy_if_small
    def from_matrix(self, matrix: jax.Array) -> jax.Array:
        xp = host.namespace(matrix)
        return xp.moveaxis(matrix.reshape(self.units, *self._others), 0, self.output_axis)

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
    """A weight whose leaves are vectors. Leading axes, from `vmap`, hold a stack of weights."""

    form: Form = dataclasses.field(metadata={"static": True})

    names: ClassVar[tuple[str, ...]]
    keywords: ClassVar[tuple[str, ...]] = ()  # the options that its two class methods take
    takes_numpy: ClassVar[bool] = False  # whether `matrix` and `file_arrays` work on NumPy leaves
    takes_dither: ClassVar[bool] = True  # whether it rounds stochastically, or does not round

    @classmethod
    @abc.abstractmethod
    def encode(cls, form: Form, matrix: jax.Array) -> Self:
        """Encode float32 values of shape (units, width)."""

    @classmethod
    @abc.abstractmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        """Check a file's arrays, and make a weight from them."""

    @abc.abstractmethod
    def matrix(self) -> jax.Array:
        """Decode one weight to float32 (units, width)."""

    @abc.abstractmethod
    def file_arrays(self) -> dict[str, jax.Array]:
        """Return the arrays of one weight, as a file holds them."""

    def with_matrix(self, matrix: jax.Array, dither: Dither = None) -> Self:
        """Encode other values of shape (units, width), with this weight's options."""
        return self.encode(self.form, matrix)

    def with_units(self, matrix: jax.Array, moving: jax.Array, dither: Dither = None) -> Self:
        """Encode `matrix` in the `moving` units. The others keep their values and their bits."""
        return self.with_matrix(matrix, dither)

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
        return self._read(_decode)

    def refilled(self, values: jax.Array, dither: Dither = None) -> Self:
        return self._each(_refilled, jnp.asarray(values, jnp.float32), dither)

    def to_arrays(self) -> dict[str, jax.Array]:
        return self._read(_to_arrays)

    @property
    def T(self) -> Weight:
        if self.ndim != 2 or self._stack:
            return super().T
        form = self.form._replace(dims=self.form.dims[::-1], output_axis=1 - self.output_axis)
        return dataclasses.replace(self, form=form)

    def gathered(self) -> Self:
        """Gather each vector under explicit mesh axes, since panels and bytes cross shards."""
        return jax.tree.map(gather_last_axis, self)

    def __repr__(self) -> str:
        return f"<{self.format} weight of shape {self.form.dims}>"

    @property
    def _stack(self) -> tuple[int, ...]:
        return jax.tree.leaves(self)[0].shape[:-1]

    def _read(self, function: Callable[[Any], Any]) -> Any:
        """Compute `function(self)` as JAX arrays, in NumPy if the weight is small."""
        is_small = not self._stack and math.prod(self.shape) <= host.MAX_SIZE
        if not (self.takes_numpy and is_small):
            return self._each(function)
        return jax.tree.map(host.to_jax, host.numpy_if_small(function)(self))

    def _each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return functools.reduce(lambda f, _: jax.vmap(f), self._stack, function)(self, *arguments)


def gather_last_axis(array: jax.Array) -> jax.Array:
    """Replicate an array along its last axis, if an explicit mesh axis shards that."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec[-1:]):
        return array
    spec = PartitionSpec(*sharding.spec[:-1], None)
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def to_be_rounded(values: jax.Array) -> jax.Array:
    """Return `values`, and refuse a gradient: it would reach only the scales."""
    return values if is_concrete(values) else _without_gradient(values)


@jax.custom_jvp
def _without_gradient(values: jax.Array) -> jax.Array:
    return values


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise NnjaxError(
        "quantising a weight has no gradient. To train it, keep it encoded: use "
        "nnjax.optim.store, mixed_precision and scaled_value_and_grad. To hold it fixed, encode "
        "jax.lax.stop_gradient(weight)."
    )


def require_unstacked(weight: Any) -> None:
    """Raise if an encoded weight is a stack of several, which no file can hold."""
    if isinstance(weight, Prepared) and weight.shape != weight.form.dims:
        raise NnjaxError(
            f"it is a stack of {weight.format} weights of shape {weight.form.dims}, but a file "
            "holds one weight. Use nnjax.quantize, or pass stacked=0 to nnjax.optim.store."
        )


def require_names(arrays: Mapping[str, Any], *names: str) -> None:
    if set(arrays) != set(names):
        raise NnjaxError(f"found the arrays {listing(arrays)}. Give exactly: {listing(names)}.")


def read_array(
    arrays: Mapping[str, Any], name: str, dtype: Any, *shapes: tuple[int, ...]
) -> jax.Array:
    """Take one of a file's arrays, check it against any `shapes`, and convert it without loss."""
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
    return host.to_jax(array, dtype)


def require_within(name: str, array: Any, low: int, high: int) -> None:
    values = np.asarray(array)
    outside = values[(values < low) | (values > high)]
    if outside.size:
        raise NnjaxError(f"{name} holds {outside[0]}. It must lie within {low} and {high}.")


def as_matrix(weight: Any) -> Any:
    """Reshape a convolution kernel to the (size * in, out) matrix that multiplies its patches."""
    shape = (math.prod(weight.shape[:-1]), weight.shape[-1])
    if isinstance(weight, ProxiedWeight):
        return ProxiedWeight(as_matrix(weight.weight), weight.proxy.reshape(shape))
    if isinstance(weight, Prepared) and weight.output_axis == len(weight.shape) - 1:
        return dataclasses.replace(weight, form=weight.form._replace(dims=shape, output_axis=1))
    return (weight.decode() if is_encoded(weight) else weight).reshape(shape)


@jax.jit
def _decode(weight: Prepared) -> jax.Array:
    return weight.form.from_matrix(weight.gathered().matrix())


@jax.jit
def _refilled(weight: Prepared, values: jax.Array, dither: Dither) -> Prepared:
    refilled = weight.gathered().with_matrix(*jax.tree.map(weight.form.to_matrix, (values, dither)))
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, weight)
    is_sharded = any(any(sharding.spec) for sharding in jax.tree.leaves(shardings))
    return jax.sharding.reshard(refilled, shardings) if is_sharded else refilled


@jax.jit
def _to_arrays(weight: Prepared) -> dict[str, jax.Array]:
    return weight.gathered().file_arrays()
