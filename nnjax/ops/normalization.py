"""Batch and layer normalisation: `clamp((x - mean) / sqrt(variance + epsilon) * scale + bias)`.

The arithmetic is float32, and the result is rounded once to the type of `x`.

Where a native kernel fits, a norm is one primitive and its gradients are another. The forward pass
then saves only `x` and the statistics. Every other derivative is that of `_definition`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.encoded import as_float32
from nnjax.kernels.cpu import ffi
from nnjax.kernels.cpu import normalization as cpu
from nnjax.ops.activations import Clamp, clamp_bounds
from nnjax.ops.masks import covers, zero_padding
from nnjax.ops.reductions import count_real, moments
from nnjax.ops.rowwise import is_unpartitioned, rowwise, tangent_primitive

Results = tuple[jax.Array, ...]
_DIFFERENTIATED = ("x", "scale", "bias")


class NormOperands(NamedTuple):
    """The arrays of a norm. The weights and the float32 statistics span the settings' `axes`.

    Attributes:
        mask: Booleans over leading axes. The output is zero outside them.
        mean: A batch norm's moving mean. Without one, `x` is normalised over `axes`.
        counted: The part of `mask` that counts in a batch's statistics, or its weights as floats.
        steps: By name, the index along each `vmap` axis that those statistics also span. Only that
            `vmap` maps it, which is how the batching rule recognises the axis.
        clamped: In the backward pass, where the output was clamped, if `x` is not saved.
    """

    x: Any
    scale: jax.Array
    bias: jax.Array
    mask: Any = None
    mean: Any = None
    variance: Any = None
    counted: Any = None
    steps: dict[str, jax.Array] | None = None
    clamped: Any = None


@dataclasses.dataclass(frozen=True)
class NormSettings:
    """The static arguments of a norm.

    Attributes:
        axes: Those that the weights span, counted from the end, in rising order.
        momentum: Of the moving statistics, if the batch's own are used.
        flags_clamped: Whether a second result tells where the output was clamped.
        saves_input: Whether a backward pass needs `x`, so that the output must not overwrite it.
        knows_batch: Whether the given statistics are those that the forward pass used.
    """

    axes: tuple[int, ...]
    epsilon: float
    clamp: Clamp | None = None
    momentum: float | None = None
    flags_clamped: bool = False
    saves_input: bool = False
    knows_batch: bool = False

    @property
    def uses_batch(self) -> bool:
        return self.momentum is not None


def normalize(operands: NormOperands, settings: NormSettings) -> jax.Array:
    """Normalise by the given statistics, or without any by those over the settings' `axes`."""
    return _run(operands, settings)[0]


def normalize_by_batch(
    operands: NormOperands,
    settings: NormSettings,
    momentum: float,
    counted: jax.Array | None = None,
    mapped_axes: Sequence[str] = (),
) -> Results:
    """Normalise by the statistics of the `counted` values, and also return the next moving ones.

    The statistics span all other axes than the settings', and the named `vmap` axes. With fewer
    than two values, the moving statistics are used and stay as they are.
    """
    steps = {name: lax.axis_index(name) for name in mapped_axes}
    operands = operands._replace(counted=counted, steps=steps)
    y, _, _, *moved = _run(operands, dataclasses.replace(settings, momentum=float(momentum)))
    return y, *lax.stop_gradient(moved)


def _run(operands: NormOperands, settings: NormSettings) -> Results:
    is_native = _fits_kernels(operands, settings)
    return (_forward if is_native else _definition)(operands, settings=settings)


def _definition(operands: NormOperands, settings: NormSettings) -> Results:
    """Give the output; and for a batch, the mean and variance used and the next moving ones."""
    x, mask = operands.x, operands.mask
    others: Results = ()
    axes = tuple(axis + x.ndim for axis in settings.axes)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    if operands.mean is None:
        x = zero_padding(x, mask)
        mean, variance = moments(x, axes, mask)
    else:
        others = _batch_statistics(operands, settings) if settings.uses_batch else ()
        mean, variance = (s.reshape(shape) for s in others[:2] or _statistics(operands))
    scale, bias = (as_float32(w).reshape(shape) for w in (operands.scale, operands.bias))
    factor = lax.rsqrt(variance + settings.epsilon) * scale
    # Padding may lie so far from the mean that it would overflow in half precision.
    z = zero_padding((as_float32(x) - mean) * factor + bias, mask)
    if settings.clamp and settings.flags_clamped:
        others = (settings.clamp.is_flat_at(z),)
    return (settings.clamp(z) if settings.clamp else z).astype(x.dtype), *others


def _batch_statistics(operands: NormOperands, settings: NormSettings) -> Results:
    x, momentum, used, moved = operands.x, settings.momentum or 0, [], []
    axes = tuple(axis for axis in range(x.ndim) if axis - x.ndim not in settings.axes)
    over = axes, operands.counted, tuple(operands.steps or ())
    real = None if operands.counted is None else operands.counted.astype(bool)
    is_enough = count_real(x, axes, real, over[2]).ravel() > 1
    known = _statistics(operands) if settings.knows_batch else (None, None)
    for old, own in zip(_statistics(operands), moments(x, *over, known), strict=True):
        new = own.ravel().astype(jnp.promote_types(own.dtype, old.dtype))
        used.append(jnp.where(is_enough, new, old))
        moved.append(jnp.where(is_enough, momentum * old + (1 - momentum) * new, old))
    return *used, *moved


def _statistics(operands: NormOperands) -> Results:
    return operands.mean, operands.variance


def _fits_kernels(operands: NormOperands, settings: NormSettings) -> bool:
    x, rank = operands.x, len(settings.axes)
    masks = jax.tree.leaves((operands.mask, operands.counted))
    per_feature = jax.tree.leaves((operands.scale, operands.bias, _statistics(operands)))
    return (
        settings.axes[0] == -rank
        and all(m.dtype == bool and m.ndim <= x.ndim - rank and covers(m, x) for m in masks)
        and (operands.mean is not None or operands.scale.size <= cpu.MAX_ROW)
        and is_unpartitioned(x)
        and ffi.layer_kernels_take(x, *per_feature)
    )


def _kernel_settings(settings: NormSettings) -> dict[str, Any]:
    return {"epsilon": settings.epsilon, **clamp_bounds(settings.clamp)}


def _forward_on_cpu(operands: NormOperands, settings: NormSettings) -> Results:
    x, scale, bias, mask, mean, variance, counted, *_ = operands
    options = _kernel_settings(settings)
    if not ffi.layer_kernels_take(x):
        return _definition(operands, settings)
    if mean is None:
        return (cpu.layer_norm(x, (scale, bias), mask, **options),)
    options |= {"momentum": settings.momentum, "flags_clamped": settings.flags_clamped}
    options["in_place"] = not settings.saves_input
    return cpu.batch_norm(x, (scale, bias), (mean, variance), mask, counted, **options)


def _forward_types(types: Any, settings: NormSettings) -> Any:
    y = types.x.update(weak_type=False)
    flags = [y.update(dtype=jnp.dtype(bool))] * settings.flags_clamped
    return y, *flags, *([types.mean.update(weak_type=False)] * 4 if settings.uses_batch else [])


def _forward_mapped(arguments: Any, mapped: Any, settings: NormSettings) -> Any:
    """Make the mapped axis one more leading axis, unless each entry has statistics of its own."""
    (operands,), (axes,) = arguments, mapped
    name = next((name for name, axis in (axes.steps or {}).items() if axis is not None), None)
    has_own_weights = jax.tree.leaves((axes.scale, axes.bias, _statistics(axes)))
    if has_own_weights or (settings.uses_batch and name is None):
        definition = functools.partial(_definition, settings=settings)
        results = jax.vmap(definition, mapped, axis_name=name)(operands)
        return results, [0] * len(results)
    # Where the axis can stay in its place, x is not copied.
    masks = (operands.mask, axes.mask), (operands.counted, axes.counted)
    leading = [mask.ndim - (own is not None) for mask, own in masks if mask is not None]
    fits = axes.x is not None and axes.x <= min([operands.x.ndim + settings.axes[0] - 1, *leading])
    axis = axes.x if fits else 0
    by_row = jax.vmap(lambda own: (own.x, own.mask, own.counted), mapped, axis)
    x, mask, counted = by_row(operands)
    steps = {key: index for key, index in (operands.steps or {}).items() if key != name}
    merged = operands._replace(x=x, mask=mask, counted=counted, steps=steps)
    results = _forward(merged, settings=settings)
    return results, [axis, *[None if settings.uses_batch else axis] * (len(results) - 1)]


def _forward_jvp(primals: Any, all_tangents: Any, settings: NormSettings) -> Any:
    """Give the output's tangent as a primitive whose transpose is the backward kernel."""
    (operands,), (tangents,) = primals, all_tangents
    tangents = {key: getattr(tangents, key) for key in (*_DIFFERENTIATED, "mean", "variance")}
    tangents = {key: t for key, t in tangents.items() if t is not None}
    # Autodiff follows the named axes that are still mapped, and saves less for a bias alone.
    is_unusual = operands.steps or settings.flags_clamped or tangents.keys() - _DIFFERENTIATED
    if is_unusual or tangents.keys() == {"bias"}:
        return _jvp_by_autodiff(operands, tangents, settings)
    if operands.mean is not None and not settings.uses_batch and "scale" not in tangents:
        return _jvp_without_input(operands, tangents, settings)
    y, *statistics = _forward(operands, settings=dataclasses.replace(settings, saves_input=True))
    if statistics:
        operands = operands._replace(mean=statistics[0], variance=statistics[1])
        settings = dataclasses.replace(settings, knows_batch=True)
    return (y, *statistics), (
        _tangent(operands, tangents, settings=settings),
        *[None] * len(statistics),
    )


def _jvp_by_autodiff(operands: NormOperands, tangents: Any, settings: NormSettings) -> Any:
    def of_varied(varied: dict[str, Any]) -> Results:
        return _definition(operands._replace(**varied), settings)

    return jax.jvp(of_varied, ({name: getattr(operands, name) for name in tangents},), (tangents,))


def _jvp_without_input(operands: NormOperands, tangents: Any, settings: NormSettings) -> Any:
    """With fixed statistics and scale, derivatives depend on `x` only through the clamp."""
    flagging = dataclasses.replace(settings, flags_clamped=settings.clamp is not None)
    y, *flags = _forward(operands, settings=flagging)
    saved = operands._replace(x=None, clamped=flags[0] if flags else None)
    linear = dataclasses.replace(settings, clamp=None)
    return (y,), (_tangent(saved, tangents, settings=linear),)


def _output_near(saved: NormOperands, names: Any, like: Any, settings: NormSettings) -> Any:
    """Return a function of the named operands with the output's derivatives, and their values."""
    saved = saved._replace(x=jnp.zeros_like(like)) if saved.x is None else saved

    def output(varied: dict[str, Any]) -> jax.Array:
        y = _definition(saved._replace(**varied), settings)[0]
        return y if saved.clamped is None else jnp.where(saved.clamped, 0, y)

    return output, {name: getattr(saved, name) for name in names}


def _tangent_definition(saved: NormOperands, tangents: Any, settings: NormSettings) -> jax.Array:
    output, values = _output_near(saved, tangents, tangents.get("x"), settings)
    return jax.jvp(output, (values,), (tangents,))[1]


def _tangent_type(saved: Any, tangents: Any, settings: NormSettings) -> Any:
    return tangents.get("x", saved.x).update(weak_type=False)


def _tangent_transposed(g: jax.Array, saved: NormOperands, tangents: Any, settings: Any) -> Any:
    wanted = tuple(name for name in _DIFFERENTIATED if name in tangents)
    return dict(zip(wanted, _backward(g, saved, wanted=wanted, settings=settings), strict=True))


def _backward_definition(g: jax.Array, saved: NormOperands, wanted: Any, settings: Any) -> Results:
    """Differentiate the definition. A batch's saved statistics are not computed again."""
    (gradients,) = jax.vjp(*_output_near(saved, wanted, g, settings))[1](g)
    return tuple(gradients[name] for name in wanted)


def _backward_on_cpu(g: jax.Array, saved: NormOperands, wanted: Any, settings: Any) -> Results:
    x, scale, bias, mask, mean, variance, counted, _, clamped = saved
    options = _kernel_settings(settings) | {"wanted": wanted}
    if not ffi.layer_kernels_take(g):
        return _backward_definition(g, saved, wanted, settings)
    if mean is None:
        found = cpu.layer_norm_gradients(g, x, (scale, bias), mask, **options)
    else:
        arrays = g, x, (scale, bias), (mean, variance), mask, counted, clamped
        found = cpu.batch_norm_gradients(*arrays, batch_statistics=settings.uses_batch, **options)
    return tuple(jax.tree.leaves(found))


def _backward_types(g: Any, saved: Any, wanted: Any, settings: Any) -> Any:
    return [getattr(saved._replace(x=g), name).update(weak_type=False) for name in wanted]


_forward = rowwise(
    "normalization",
    _definition,
    on_cpu=_forward_on_cpu,
    several_results=True,
    result_types=_forward_types,
    vmap_rule=_forward_mapped,
    jvp_rule=_forward_jvp,
)
_tangent = tangent_primitive(
    "normalization_tangent",
    _tangent_definition,
    result_types=_tangent_type,
    transposed=_tangent_transposed,
)
_backward = rowwise(
    "normalization_gradients",
    _backward_definition,
    on_cpu=_backward_on_cpu,
    row_axes=None,
    several_results=True,
    result_types=_backward_types,
)
