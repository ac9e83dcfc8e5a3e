"""Rewriting a model in other formats."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.compress.boundary import with_integer_io
from nnjax.compress.calibration import METHODS, Ranges, Samples, calibrate
from nnjax.compress.folding import fold_batch_norm
from nnjax.compress.merging import merge_lora
from nnjax.compress.plan import CODES, Choice, Formats, choices_for, integer_types
from nnjax.compress.scales import default_scales, is_for_boards, needing_unit_scales
from nnjax.compress.survey import Change, Site, changed, current, survey
from nnjax.errors import NnjaxError, listing, located, require_choice
from nnjax.formats.affine import Affine, short_scale
from nnjax.formats.encoded import FLOAT_TYPES, Weight, is_encoded, is_float, widened
from nnjax.formats.registry import FORMATS, encode, in_storage
from nnjax.formats.targets import Target, find_target
from nnjax.nn.grids import groups_of, with_grids
from nnjax.nn.integer_forms import form_of
from nnjax.nn.layer import State
from nnjax.nn.model import Model
from nnjax.nn.pruned import marked, pruned_weights, require_zeros_kept
from nnjax.nn.quantized import CODE_TYPES, least_scale
from nnjax.nn.structure import Path, placed, subtree
from nnjax.nn.walk import named_weights
from nnjax.patterns import map_named
from nnjax.train.standardizing import require_fitted


def quantize(
    model: Model,
    format: Formats,
    *,
    calibration: Any = None,
    mask: Any = None,
    method: str = "min_max",
    scales: str | None = None,
    target: str | None = None,
    io: str = "float",
    ranges: str = "moving",
) -> Model:
    """A model with its weights in `format`, and its batch norms folded into them.

    With `calibration`, the integer formats also put activations on integers. `fit` on that model
    is quantisation-aware training. A layer that cannot take the format is named in a warning.

    Args:
        model: It stays as it is.
        format: One of `nnjax.encode`, or `int16` for int8 weights between 16-bit activations; or a
            dict from pattern to format.
        calibration: Typical inputs: an array, or a tuple with one for each input.
        mask: Their lengths or mask, if they are padded.
        method: How a range is chosen: `min_max`; `percentile`, which clips one value in 10,000 at
            either end; or `least_error`, the least squared error.
        scales: `per_unit` or `per_tensor`. The default is the finest that `target` runs, but for
            `tflm`, or no target, a calibrated dense layer gets the one scale that boards need,
            unless that would spoil the outputs for `calibration`.
        target: The runtime that it is for, and the default for `export`. Layers on integers then
            round as that does, in training too.
        io: `integer` makes it take and give quantised values, as a file exported from it then
            does. Data in floats, or in the integer type of `calibration`, still counts as raw.
        ranges: Whether further training keeps them `fixed`, or `moving`: widened to cover the
            values that it meets, and never narrowed.

    >>> x = jnp.linspace(-1, 1, 64).reshape(8, 8)
    >>> small = quantize(Model.create(nn.FullyConnected(2), x), "int8", calibration=x)
    >>> small.params["weight"].format, small(x, target="tflm").dtype.name
    ('int8', 'float32')
    """
    model = merge_lora(model)
    require_fitted(model)
    require_choice("method", method, METHODS)
    require_choice("io", io, ["float", "integer"])
    require_choice("ranges", ranges, ["moving", "fixed"])
    if scales is not None:
        require_choice("kind of scales", scales, ["per_unit", "per_tensor"])
    runtime, samples = find_target(target), None
    choices = choices_for(format, named_weights(model))
    if calibration is not None:
        samples = Samples.of(calibration, mask, model, "calibration")
    elif any(choice.format == "int16" for choice in choices.values()):
        raise NnjaxError(
            "int16 is a type of activations, whose ranges need data. Give calibration."
        )

    model = marked(model, pruned_weights(model))
    model = _taking_integers_like(model, samples) if samples else model
    sites = survey(model)
    _require_float_layers(sites, _by_layer(model, choices))
    everywhere = CODES.get(format) if samples and isinstance(format, str) else None
    model, choices = _folded(model, choices, everywhere and format)
    sites, formats = survey(model), _by_layer(model, choices)
    types = integer_types(sites, formats, everywhere, runtime) if samples else {}
    wrappers = {
        path: nn.Quantized(
            sites[path].layer,
            dtype=dtype,
            target=target,
            ranges=ranges,
            pruned="/".join((*sites[path].place.home, "weight")) in model.pruned,
        )
        for path, dtype in types.items()
    }
    kinds = dict.fromkeys(formats, scales)
    if samples and wrappers:
        if scales is None and is_for_boards(runtime):
            dense = {
                path: formats[path]
                for path in wrappers
                if type(sites[path].layer) is nn.FullyConnected and path in formats
            }
            spoilt = needing_unit_scales(model, dense, samples)
            kinds |= dict.fromkeys(spoilt, "per_unit")
            choices = _in_int8(choices, [sites[path] for path in spoilt if dense[path] == "int4"])
        model = _on_integers(model, sites, wrappers, samples, method)
    model = _stored(model, sites, choices, types, kinds, runtime)
    model = dataclasses.replace(model, export_target=None if wrappers else target)
    if wrappers or (isinstance(format, str) and format not in ("float16", "bfloat16")):
        # Devices compute the rest in float32.
        model = dataclasses.replace(model, precision="float32")
    return with_integer_io(model) if io == "integer" else model


def _taking_integers_like(model: Model, samples: Samples) -> Model:
    """The model with the integer types of its calibration data noted in its example.

    With integer inputs and outputs, data of those types must not pass for quantised values.
    """
    inputs, _, _ = next(samples.batches())
    arrays = tuple(
        like
        if is_float(x) or like.dtype.name in CODE_TYPES
        else like.update(dtype=jax.dtypes.result_type(x))
        for like, x in zip(model.example.arrays, jax.tree.leaves(inputs), strict=True)
    )
    return dataclasses.replace(model, example=dataclasses.replace(model.example, arrays=arrays))


def _by_layer(model: Model, choices: Mapping[str, Choice]) -> dict[Path, str]:
    """The format of each layer's products."""
    weights = named_weights(model)
    return {
        _path(weights[name].layer): choice.format
        for name, choice in choices.items()
        if weights[name].output_axis is not None
    }


def _path(layer: str) -> Path:
    return tuple(filter(None, layer.split("/")))


def _require_float_layers(sites: Mapping[Path, Site], formats: Mapping[Path, str]) -> None:
    done = [sites[path].name for path in formats if isinstance(sites[path].layer, nn.Quantized)]
    if done:
        raise NnjaxError(
            f"these layers already compute on integers: {listing(done)}. Quantise the float model "
            "that they came from, or select the others by pattern."
        )


def _folded(
    model: Model, choices: Mapping[str, Choice], everywhere: Any
) -> tuple[Model, dict[str, Choice]]:
    """Folding gives some layers a bias, and takes the weights of others away."""
    model = fold_batch_norm(model, _by_layer(model, choices), alone=bool(everywhere))
    weights = named_weights(model)
    kept = {name: choice for name, choice in choices.items() if name in weights}
    return model, (choices_for(everywhere, weights) if everywhere else {}) | kept


def _in_int8(choices: dict[str, Choice], sites: Sequence[Site]) -> dict[str, Choice]:
    """For int4 dense layers that need a scale for each unit, which tflite-micro lacks in int4."""
    if sites:
        warnings.warn(
            f"{listing(site.name for site in sites)}: the units differ too much in size to share "
            "the one scale that tflite-micro has for int4, so these weights are int8. To keep "
            "them in int4, name the target litert, or accept the error with scales='per_tensor'.",
            stacklevel=3,
        )
    names = ("/".join((*site.place.home, "weight")) for site in sites)
    return choices | {name: choices[name]._replace(format="int8") for name in names}


def _on_integers(
    model: Model,
    sites: Mapping[Path, Site],
    wrappers: Mapping[Path, nn.Quantized],
    samples: Samples,
    method: str,
) -> Model:
    (ranges, extremes), changes = calibrate(model, wrappers, samples, method), {}
    for path, wrapper in wrappers.items():
        site = sites[path]
        _, params, state = current(model, site)
        state = state | wrapper._first_state(params, len(site.sources))
        if wrapper.pruned:
            state["kept"] = jnp.packbits(widened(params["weight"]) != 0)
        changes[site.place] = Change(
            wrapper, jax.tree.map(widened, params, is_leaf=is_encoded), state
        )
    model = changed(model, changes)
    homes = {place.home for place in changes}
    groups = groups_of(model.network, model.example.symbols())
    fresh = [group for group in groups if any(t.path[:-1] in homes for t in group.members)]
    state = _with_ends(with_grids(_with_ends(model.state, ranges), fresh), extremes)
    return dataclasses.replace(model, state=state)


def _with_ends(state: State, ranges: Ranges) -> State:
    for path, ends in ranges.items():
        low, high = jnp.array(ends, jnp.float32)
        state = placed(state, path, subtree(state, path) | {"low": low, "high": high})
    return state


def _stored(
    model: Model,
    sites: Mapping[Path, Site],
    choices: Mapping[str, Choice],
    types: Mapping[Path, str],
    scales: Mapping[Path, str | None],
    target: Target,
) -> Model:
    weights, unfit = named_weights(model), {}

    def store(name: str, weight: Weight) -> Weight:
        if name not in choices:
            return weight
        site, format = sites[_path(weights[name].layer)], choices[name].format
        if format in FLOAT_TYPES:
            with located(name):
                return in_storage(weight, format)
        dtype, kind = types.get(site.place.path), scales[site.place.path]
        try:
            with located(name):
                options = _options(site, format.replace("int16", "int8"), dtype, kind, target)
                encoded: Any = encode(weight, output_axis=weights[name].output_axis or 0, **options)
                if name in model.pruned:
                    require_zeros_kept(weight, encoded)
        except NnjaxError as error:
            if choices[name].is_named or dtype:
                raise
            unfit[name] = error
            return weight
        if not dtype:
            return encoded
        if format == "int4" and target.name is None and type(site.layer) is nn.DepthwiseConv:
            # Boards need these in int8, which LiteRT rounds differently from int4.
            encoded = encoded.as_int8()
        return _fitting_bias(encoded, weight, model, site)

    params = map_named(store, model.params, is_leaf=is_encoded)
    if unfit and len(unfit) == sum(choice.format not in FLOAT_TYPES for choice in choices.values()):
        raise next(iter(unfit.values()))
    for error in unfit.values():
        warnings.warn(f"{error} For now it keeps its format.", stacklevel=3)
    return dataclasses.replace(model, params=params)


def _options(
    site: Site, format: str, dtype: str | None, scales: str | None, target: Target
) -> dict[str, Any]:
    """The arguments of `encode`, for a weight that the target runs."""
    has_scales = "scales" in FORMATS[format].keywords
    form = form_of(site.layer._without_activation()[0])
    operation = form.operator if form else "fully_connected", dtype or "float32", format
    if scales is None:
        scales = default_scales(operation, target)
    # With a float input, any other format can be widened for a target that lacks it.
    if target.name and (dtype or format in ("hybrid_int8", "q4_0", "q8_0")):
        target.kernel(*operation, scales if has_scales else "per_tensor")
    return {"format": format} | ({"scales": scales} if has_scales else {})


def _fitting_bias(encoded: Affine, weight: Weight, model: Model, site: Site) -> Affine:
    """`encoded`, with scales at which the bias fits int32 even if a unit's weights are tiny.

    A scale that all units share also becomes a `short_scale`.
    """
    _, params, state = current(model, site)
    least = least_scale(encoded, params.get("bias", jnp.zeros(1)), state["input_0"]["scale"])
    scale = np.maximum(least, encoded.scale, dtype=np.float32)
    if encoded.per_tensor and encoded.zero_point is None:
        scale = np.asarray(short_scale(scale))
    return encoded if (scale == encoded.scale).all() else encoded.with_scale(scale, widened(weight))
