"""Users' weight formats: an encode and a decode function behind the built-in interface."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, listing
from nnjax.formats.encoded import FLOAT_TYPES
from nnjax.formats.prepared import Dither, Form, Prepared, read_array, require_names, to_be_rounded

Arrays = dict[str, jax.Array]

# The types that files can hold, and that an optimiser's update can set exactly.
_TYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", *FLOAT_TYPES)


@dataclasses.dataclass(frozen=True, eq=False)
class Codec:
    """A user's two functions. It is hashed by identity, since they need not be hashable."""

    name: str
    to_arrays: Callable[[jax.Array], Arrays]
    to_matrix: Callable[[Arrays, tuple[int, int]], jax.Array]


def make_format_class(functions: Codec) -> type["Custom"]:
    """Make a pytree class for a codec, so that registering a name again changes no weight."""

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, repr=False)
    class Registered(Custom):
        codec = functions
        __qualname__ = functions.name  # `jax.export` finds the class by this

    return Registered


@dataclasses.dataclass(frozen=True, repr=False)
class Custom(Prepared):
    """A weight in a user's format: the arrays that their `encode` gave, each flattened."""

    vectors: Arrays

    codec: ClassVar[Codec]
    takes_dither = False

    @classmethod
    def encode(cls, form: Form, matrix: jax.Array) -> Self:
        _layout(cls.codec, form.units, form.width)
        return cls._from_named(form, _encoded(cls.codec, matrix))

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        layout = _layout(cls.codec, form.units, form.width)
        require_names(arrays, *layout)
        checked = {name: read_array(arrays, name, a.dtype, a.shape) for name, a in layout.items()}
        return cls._from_named(form, checked)

    @classmethod
    def _from_named(cls, form: Form, arrays: Arrays) -> Self:
        return cls(form, {name: array.ravel() for name, array in arrays.items()})

    @property
    def limit(self) -> str:
        return "finite, and so must what its functions give: look for a division by a scale of 0"

    def matrix(self) -> jax.Array:
        shape = self.form.units, self.form.width
        return self.codec.to_matrix(self.file_arrays(), shape).astype(jnp.float32)

    def file_arrays(self) -> Arrays:
        layout = _layout(self.codec, self.form.units, self.form.width)
        return {
            name: self.vectors[name].reshape(like.shape).astype(like.dtype)
            for name, like in layout.items()
        }

    def with_units(self, matrix: jax.Array, moving: jax.Array, dither: Dither = None) -> Self:
        # At two sizes, since a table that all units share may have as many rows by chance.
        for units in (self.form.units, 2 * self.form.units):
            for name, like in _layout(self.codec, units, self.form.width).items():
                if like.shape[:1] != (units,):
                    raise NnjaxError(
                        f"the units of a {self.format} weight share its array {name!r}, so some "
                        "cannot train while the others stay. Train all of it, or use LoRA."
                    )
        new, old = _encoded(self.codec, matrix), self.file_arrays()
        mixed = {name: jax.vmap(jnp.where)(moving, new[name], old[name]) for name in old}
        return self._from_named(self.form, mixed)


@functools.partial(jax.jit, static_argnums=0)
def _encoded(codec: Codec, matrix: jax.Array) -> Arrays:
    return codec.to_arrays(to_be_rounded(matrix))


@functools.lru_cache(1024)
def _layout(codec: Codec, units: int, width: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Check a user's functions, and return the shapes and types of a weight's arrays."""
    shape = units, width
    values = jax.ShapeDtypeStruct(shape, jnp.float32)
    arrays = _eval_shape(f"the encode of {codec.name}", codec.to_arrays, values)
    if not _are_named_arrays(arrays):
        raise NnjaxError(
            f"the encode of {codec.name} gave {arrays}. It must give a dict of arrays, with names "
            "such as 'codes' and 'scales'."
        )
    for name, array in arrays.items():
        if array.dtype.name not in _TYPES:
            raise NnjaxError(
                f"the encode of {codec.name} gave {name} as {array.dtype}. Convert or view it as "
                f"one of: {listing(_TYPES)}."
            )
    matrix = _eval_shape(
        f"the decode of {codec.name}", lambda own: codec.to_matrix(own, shape), arrays
    )
    if getattr(matrix, "shape", None) != shape:
        raise NnjaxError(
            f"the decode of {codec.name} gave {matrix}. It must give one array with a row for each "
            f"unit, of shape {shape}."
        )
    return arrays


def _eval_shape(name: str, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return jax.eval_shape(function, argument)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise NnjaxError(
            f"{name} needs its arrays' values, but it runs under jit. Write it in jax.numpy, "
            "without NumPy, float() or an `if` on values."
        ) from error


def _are_named_arrays(arrays: Any) -> bool:
    return (
        isinstance(arrays, dict)
        and bool(arrays)
        and all(isinstance(name, str) and name.isidentifier() for name in arrays)
        and all(isinstance(array, jax.ShapeDtypeStruct) for array in arrays.values())
    )
