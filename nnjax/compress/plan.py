"""What a request for formats means for each layer: its weights' format, and its type of codes."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from nnjax import nn
from nnjax.compress.survey import Site
from nnjax.errors import NnjaxError, listing, located, require_choice
from nnjax.formats.encoded import FLOAT_TYPES
from nnjax.formats.registry import FORMATS
from nnjax.formats.targets import Target
from nnjax.nn.grids import keeps_grid
from nnjax.nn.integer_forms import form_of
from nnjax.nn.structure import Path
from nnjax.nn.walk import NamedWeight
from nnjax.patterns import assign, matching

Formats = str | Mapping[str, str]

# The activations that go with each format of weights. `int16` has int8 weights.
CODES = {"int8": "int8", "int4": "int8", "uint8": "uint8", "int16": "int16"}


class Choice(NamedTuple):
    """A weight's format, and whether a pattern singled it out, so that it must fit."""

    format: str
    is_named: bool


def choices_for(formats: Formats, weights: Mapping[str, NamedWeight]) -> dict[str, Choice]:
    """Formats other than the float ones pass over weights with no output axis, such as biases."""
    if not isinstance(formats, str | Mapping):
        formats = str(getattr(formats, "__name__", formats))
    table = {"*": formats} if isinstance(formats, str) else dict(formats)
    for format in table.values():
        require_choice("format", format, [*FORMATS, "int16"])
    with located("format"):
        chosen: dict[str, Choice] = assign(
            {p: Choice(f, p != "*") for p, f in table.items()}, weights
        )
    kept = {
        name: choice
        for name, choice in chosen.items()
        if choice.format in FLOAT_TYPES or weights[name].output_axis is not None
    }
    for pattern, format in table.items():
        if (
            pattern != "*"
            and format not in FLOAT_TYPES
            and not kept.keys() & matching(pattern, weights)
        ):
            raise NnjaxError(
                f"format: {pattern!r} selects no matrix or kernel, and only those can be {format}. "
                "Give it a float format, or leave it out."
            )
    return kept


def integer_types(
    sites: Mapping[Path, Site], formats: Mapping[Path, str], everywhere: str | None, target: Target
) -> dict[Path, str]:
    """The type of codes of each layer that is to compute on them.

    Args:
        formats: Of the layers that have weights to convert. The others follow their inputs.
        everywhere: The type for layers without weights whose inputs are floats, if there is one.
    """
    types: dict[Path, str] = {}
    flowing: dict[Path | None, str | None] = {}
    floats = []
    for path, site in sites.items():
        given = next(filter(None, map(flowing.get, site.sources)), None)
        if isinstance(site.layer, nn.Quantized):
            flowing[path] = site.layer.dtype
        elif keeps_grid(site.layer, len(site.sources)):
            flowing[path] = given
        elif not isinstance(site.layer, nn.Standardize | nn.Destandardize):
            has_weights = bool(site.layer.weight_roles())
            wanted = (
                CODES.get(formats.get(site.place.home, "")) if has_weights else given or everywhere
            )
            if wanted and _has_integer_form(site, wanted, target, needed=has_weights):
                types[path] = flowing[path] = wanted
            elif wanted:
                floats.append(site.name)
    if floats:
        where = f" on {target}" if target.name else ""
        warnings.warn(
            f"these layers have no integer form{where}, and compute in floats: {listing(floats)}.",
            stacklevel=3,
        )
    return types


def _has_integer_form(site: Site, dtype: str, target: Target, needed: bool) -> bool:
    """A product that the target lacks is refused later, with the formats that it has."""
    form = form_of(site.layer, len(site.sources))
    if form is None or (needed and len(site.shapes[0]) > 4 and form.operator != "fully_connected"):
        return False
    activation = nn.Quantized(site.layer)._unfused
    operators = [] if activation == "none" else [activation]
    if not needed and not isinstance(site.layer, nn.Activation):
        operators.append(form.operator)
    return all(target.runs(operator, dtype) for operator in operators)
