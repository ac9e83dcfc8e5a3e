"""Converting the weights of any pytree to storage formats."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError, located, require_choice, require_integer
from nnjax.formats.affine import Affine
from nnjax.formats.encoded import (
    FLOAT_TYPES,
    Weight,
    decoded,
    format_of,
    is_concrete,
    is_encoded,
    is_float,
    require_representable,
)
from nnjax.formats.registry import FORMATS, encode, in_storage
from nnjax.formats.sparse import Sparse
from nnjax.optim.trees import arrays_of
from nnjax.patterns import PyTree, assign, map_named, named_leaves

Shape = tuple[int, ...]

# A layer this much smaller than another would lose four bits by sharing its scales.
_MAX_MAGNITUDE_RATIO = 16


def store(
    params: PyTree,
    storage: str | Mapping[str, str],
    *,
    output_axis: int = -1,
    stacked: int | Mapping[str, int] | None = None,
) -> PyTree:
    """Put weights in a storage format, ready for `mixed_precision`.

    Args:
        params: Any pytree, such as an Equinox module.
        storage: A format of `nnjax.encode`, or a table from name pattern to one. Float formats
            give plain arrays. The others pass over vectors and scalars, such as biases.
        output_axis: The axis of the output units, along which integer weights keep their scales.
        stacked: How many leading axes count layers, as for `jax.lax.scan`, or a table from name
            pattern to that. Each layer is encoded alone. By default, a weight is stacked as the
            bias beside it is; without a bias, one of three axes is a stack of matrices.

    >>> params = {"body": jnp.ones((4, 4)), "head": jnp.ones((4, 2))}
    >>> stored = store(params, {"*": "int4", "head": "float16"})
    >>> stored["body"].format, stored["head"].dtype.name
    ('int4', 'float16')
    """
    leaves = named_leaves(arrays_of(params), is_encoded)
    shapes = {name: _shape(w) for name, w in leaves.items() if is_encoded(w) or is_float(w)}
    formats = assign(storage, leaves)
    given = {} if stacked is None else assign(stacked, leaves)
    stacked_axes = likely_stacked_axes(shapes, output_axis) | given

    def convert(name: str, weight: Any) -> Any:
        if name not in formats or name not in shapes:
            return weight
        weight = weight if is_encoded(weight) else jnp.asarray(weight)
        format, axes = formats[name], stacked_axes[name]
        with located(name):
            require_choice("format", format, FORMATS)
            require_integer("stacked", axes, least=0)
            if format not in FLOAT_TYPES and len(weight.shape) - axes < 2:
                return weight
            stored = store_weight(weight, format, output_axis, axes, splits_sparse=name in given)
            if isinstance(stored, Affine) and not (stored is weight or axes or name in given):
                _require_even_first_axis(decoded(weight), stored.output_axis)
            return stored

    return map_named(convert, params, is_leaf=is_encoded)


def likely_stacked_axes(shapes: Mapping[str, Shape], output_axis: int) -> dict[str, int]:
    """Guess how many leading axes of each array count layers, from its shape and its bias."""

    def of_weight(name: str, shape: Shape) -> int:
        if len(shape) < 3 or not -len(shape) < output_axis < len(shape) or output_axis == 0:
            return 0
        parent, axis = name.rpartition("/")[0], output_axis % len(shape)
        siblings = {own for other, own in shapes.items() if other.rpartition("/")[0] == parent}
        counts = range(min(len(shape) - 2, axis) + 1)
        fitting = (count for count in counts if (*shape[:count], shape[axis]) in siblings)
        return max(fitting, default=int(len(shape) == 3))

    axes = {name: of_weight(name, shape) for name, shape in shapes.items()}
    # Stacked layers also have their biases and their norms' scales stacked.
    vectors = {
        (*shapes[name][:count], size): count
        for name, count in axes.items()
        for size in shapes[name][count:]
        if count
    }
    return {name: vectors.get(shape, axes[name]) for name, shape in shapes.items()}


def store_weight(
    weight: Weight, format: str, output_axis: int, axes: int, *, splits_sparse: bool = False
) -> Weight:
    """Put one weight in a format, layer by layer if its first `axes` axes count layers.

    A sparse format has no scales for layers to share, so it splits only with `splits_sparse`.
    """
    if format in FLOAT_TYPES or format_of(weight) == format:
        return in_storage(weight, format)
    if not axes or (format in Sparse.names and not splits_sparse):
        return in_storage(weight, format, output_axis)
    values = decoded(weight)
    with located(f"as layers of shape {values.shape[axes:]}, with stacked={axes}"):
        if not axes <= (output_axis + values.ndim * (output_axis < 0)) < values.ndim:
            raise NnjaxError(f"output_axis={output_axis} is not one of a layer's axes. Give one.")
        axis = output_axis % values.ndim - axes
        each = functools.partial(encode, format=format, output_axis=axis)
        for _ in range(axes):
            each = jax.vmap(each)
        return require_representable(values, each(values))


def _shape(weight: Any) -> Shape:
    return weight.shape if is_encoded(weight) else jnp.shape(weight)


def _require_even_first_axis(values: jax.Array, output_axis: int) -> None:
    """Raise if a supposed kernel looks like stacked layers, which must not share scales."""
    if values.ndim < 3 or output_axis == 0 or not is_concrete(values) or not values.size:
        return
    largest = np.abs(np.asarray(values, np.float32)).reshape(len(values), -1).max(1)
    least = largest.min(where=largest > 0, initial=np.inf)
    if largest.max() > _MAX_MAGNITUDE_RATIO * least:
        raise NnjaxError(
            f"along the first axis of its shape {values.shape}, magnitudes range from {least:.2g} "
            f"to {largest.max():.2g}, and would share their scales. Pass stacked=1 if that axis "
            "counts layers, or stacked=0 if this is one kernel."
        )
