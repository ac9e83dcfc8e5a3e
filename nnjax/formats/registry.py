"""The weight formats by name, and the public functions that make a weight in one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnjax import host
from nnjax.errors import NnjaxError, listing, located, require_choice, require_integer
from nnjax.formats.affine import Affine, Hybrid
from nnjax.formats.custom import Arrays, Codec, make_format_class
from nnjax.formats.encoded import (
    FLOAT_TYPES,
    Dense,
    Encoded,
    Weight,
    decoded,
    format_of,
    is_encoded,
    is_finite,
    require_representable,
)
from nnjax.formats.float8_e4m3fn import Float8E4M3
from nnjax.formats.float8_e5m2 import Float8E5M2
from nnjax.formats.ggml import Ggml
from nnjax.formats.mxfp4 import Mxfp4
from nnjax.formats.mxfp8 import Mxfp8
from nnjax.formats.nf4 import Nf4
from nnjax.formats.prepared import Form, read_array, require_names
from nnjax.formats.shuffled import Shuffled
from nnjax.formats.sparse import Sparse

_PREPARED = Affine, Hybrid, Ggml, Float8E4M3, Float8E5M2, Mxfp8, Mxfp4, Nf4, Sparse, Shuffled
FORMATS: dict[str, Any] = dict.fromkeys(FLOAT_TYPES, Dense) | {
    name: kind for kind in _PREPARED for name in kind.names
}
_BUILT_IN = frozenset([*FORMATS, "int16"])  # `quantize` takes int16 as a format


def encode(
    weight: ArrayLike | Encoded,
    format: str,
    *,
    output_axis: int = -1,
    layout: str = "in_out",
    **options: Any,
) -> Encoded:
    """Put a weight in a storage format, prepared once for the kernels.

    Args:
        weight: A float array, or a weight in another format.
        format: `float32`, `float16`, `bfloat16`, `int8`, `int4`, `uint8`, `hybrid_int8`, `q4_0`,
            `q8_0`, `float8_e4m3fn`, `float8_e5m2`, `mxfp8`, `mxfp4`, `nf4`, `sparse`,
            `sparse_16x1`, `sparse_1x4` or `shuffled_16x1`; or a name given to `register_format`.
        output_axis: The axis of the output units. The result keeps the weight's shape.
        layout: `out_in` for a matrix given as (out, in). The result is (in, out) all the same.
        **options: `scales`, `per_unit` or `per_tensor`, for int8, int4, uint8 and hybrid_int8;
            only uint8 defaults to the second. `asymmetric`, for hybrid_int8.

    Returns:
        A pytree with `decode()`, `shape` and `nbytes`, which `nnjax.fully_connected` accepts.

    >>> small = encode(jnp.ones((64, 10)), "int4")
    >>> small.shape, small.nbytes
    ((64, 10), 360)
    """
    kind = _format_class(format, options)
    if isinstance(weight, Mapping):
        raise NnjaxError("the weight is a table. Give one array; nnjax.optim.store takes a pytree.")
    values = weight.decode() if isinstance(weight, Encoded) else host.to_jax(weight)
    if jnp.iscomplexobj(values):
        raise NnjaxError(f"the weight is {values.dtype}. Formats hold real numbers.")
    transposed = _is_transposed(layout, values.shape, output_axis)
    if kind is Dense:
        encoded = Dense(host.to_jax(values, format))
    else:
        form = _form(format, values.shape, 0 if transposed else output_axis)
        encoded = kind.encode(form, form.to_matrix(host.to_jax(values, jnp.float32)), **options)
    return require_representable(values, _transpose(encoded) if transposed else encoded)


def from_arrays(
    format: str,
    shape: Sequence[int],
    arrays: Mapping[str, Any],
    *,
    output_axis: int = -1,
    layout: str = "in_out",
    **options: Any,
) -> Encoded:
    """Make a weight from the quantised values, scales or indices of a file, changing none.

    Args:
        format: As for `encode`.
        shape: That of the weight, in `layout`.
        arrays: By name, as `weight.to_arrays()` gives them.
        output_axis: As for `encode`.
        layout: As for `encode`.
        **options: `asymmetric`, for hybrid_int8.

    >>> from_arrays("int8", (1, 2), {"codes": [[3, -4]], "scale": 0.5}).decode().tolist()
    [[1.5, -2.0]]
    """
    kind, shape = _format_class(format, options, implied="scales"), tuple(shape)
    for size in shape:
        require_integer("each size in shape", size, least=0)
    transposed = _is_transposed(layout, shape, output_axis)
    # Under jit, constant arrays are checked and prepared once, as the function is traced.
    with located(f"{format} weight of shape {shape}"), jax.ensure_compile_time_eval():
        if kind is Dense:
            require_names(arrays, "values")
            encoded = Dense(read_array(arrays, "values", format, shape))
        else:
            form = _form(format, shape, 0 if transposed else output_axis)
            encoded = kind.from_arrays(form, arrays, **options)
        if not is_finite(encoded):
            raise NnjaxError("its values or scales hold NaN or an infinity. They must be finite.")
    return _transpose(encoded) if transposed else encoded


def register_format(
    name: str,
    encode: Callable[[jax.Array], Arrays],
    decode: Callable[[Arrays, tuple[int, int]], jax.Array],
) -> None:
    """Add a weight format of your own. Its name then serves wherever a format is named.

    Args:
        name: Letters, digits and underscores. Files hold the name, not the functions. Registering
            it again replaces the functions for weights that are made from then on.
        encode: A pure function from a float32 matrix, (units, inputs), to a dict of arrays.
        decode: A pure function from those arrays and the matrix's shape to its values.
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise NnjaxError(
            f"a format cannot be named {name!r}. Use a letter, then letters, digits or underscores."
        )
    if name in _BUILT_IN:
        raise NnjaxError(f"{name} is a built-in format. Give yours another name.")
    for role, function in [("encode", encode), ("decode", decode)]:
        if not callable(function):
            raise NnjaxError(f"the {role} of {name} is {function!r}. Give a function.")
    FORMATS[name] = make_format_class(Codec(name, encode, decode))


def in_storage(weight: Weight, format: str, output_axis: int = -1) -> Weight:
    """Convert a weight as params hold it: a plain array for a float format, else encoded."""
    if format_of(weight) == format:
        return weight
    encoded = encode(decoded(weight), format, output_axis=output_axis)
    return encoded.values if isinstance(encoded, Dense) else encoded


def in_file_form(tree: Any) -> Any:
    """Replace each encoded weight of a pytree by the arrays that a file holds."""
    return jax.tree.map(lambda w: w.to_arrays() if is_encoded(w) else w, tree, is_leaf=is_encoded)


def _format_class(format: str, options: Mapping[str, Any], implied: str = "") -> Any:
    require_choice("format", format, FORMATS)
    known = [name for name in getattr(FORMATS[format], "keywords", ()) if name != implied]
    for name in options:
        if name not in known:
            raise NnjaxError(f"{format} has no option {name!r}. It takes: {listing(known)}.")
    return FORMATS[format]


def _form(format: str, shape: tuple[int, ...], output_axis: int) -> Form:
    if not -len(shape) <= output_axis < len(shape):
        raise NnjaxError(
            f"a weight of shape {shape} has no axis {output_axis} for the units of "
            f"{format}. Give the axis of its output units, or use a float format."
        )
    return Form(format, tuple(map(int, shape)), output_axis % len(shape))


def _is_transposed(layout: str, shape: tuple[int, ...], output_axis: int) -> bool:
    require_choice("layout", layout, ["in_out", "out_in"])
    if layout == "out_in" and (len(shape) != 2 or output_axis != -1):
        raise NnjaxError(
            f"layout='out_in' is for a matrix and sets the output axis itself; got shape {shape} "
            f"and output_axis={output_axis}. Give only one of the two."
        )
    return layout == "out_in"


def _transpose(weight: Any) -> Encoded:
    if isinstance(weight, Dense):
        return Dense(weight.values.T)
    # A prepared weight is stored unit by unit in either layout, so only its form changes.
    return dataclasses.replace(weight, form=Form(weight.format, weight.form.dims[::-1], 1))
