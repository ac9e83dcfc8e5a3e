"""The `precision` setting: the types that a run computes in and stores."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax

from nnjax.errors import NnjaxError, located, require_choice
from nnjax.formats.encoded import FLOAT_TYPES, format_of, is_encoded, is_float
from nnjax.formats.registry import FORMATS, in_storage
from nnjax.formats.sparse import Sparse
from nnjax.nn.model import Model
from nnjax.nn.pruned import marked, pruned_weights, require_zeros_kept
from nnjax.nn.structure import single_layers, undistributed
from nnjax.nn.walk import named_weights
from nnjax.optim.storage import stack_in_storage
from nnjax.patterns import assign, map_named
from nnjax.train.integer_layers import has_integer_layers
from nnjax.train.parts import Parts

PrecisionLike = str | Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Precision:
    """The setting, with its defaults filled in.

    Attributes:
        compute: The float type of activations and products.
        weights: Storage formats by pattern. Float weights that it does not name take the compute
            type if they train whole; all others keep their format. None leaves all as they are.
        loss_scale: "dynamic", a fixed number, or None for dynamic wherever float16 is in use.
        overflow: `skip` the step; or `retry` its batch at half the scale, which is then dynamic.
    """

    compute: str
    weights: str | Mapping[str, str] | None = None
    loss_scale: float | str | None = None
    overflow: str = "skip"

    @classmethod
    def of(cls, setting: PrecisionLike, model: Model) -> Self:
        if setting is None:
            return cls(model.precision)
        with located("precision"):
            if not isinstance(setting, Mapping):
                setting = {"compute": setting}
            for key in setting:
                require_choice("key", key, ["compute", "weights", "loss_scale", "overflow"])
            compute = _name(setting.get("compute", model.precision))
            if compute in set(FORMATS) - set(FLOAT_TYPES):
                raise NnjaxError(
                    f"{compute} can store weights but not compute. "
                    f'Write {{ compute = "float16", weights = "{compute}" }}.'
                )
            require_choice("float type", compute, FLOAT_TYPES)
            loss_scale = setting.get("loss_scale")
            if isinstance(loss_scale, Sequence | Mapping) and loss_scale != "dynamic":
                raise NnjaxError(f'loss_scale is {loss_scale!r}. Give a number, or "dynamic".')
            overflow = setting.get("overflow", "skip")
            require_choice("overflow", overflow, ["skip", "retry"])
            return cls(compute, setting.get("weights", {}), loss_scale, overflow)

    def applied_to(self, model: Model, parts: Parts) -> Model:
        """The model with its weights in storage.

        What is frozen keeps its bits, unless it is a plain array that `weights` gives a format.
        So do the floats of a model with integer layers, which a device computes in float32.
        """
        if self.weights is None:
            return model
        weights, pruned = named_weights(model), pruned_weights(model)
        is_calibrated, stacked = has_integer_layers(model), _stacked_axes(model)
        with located("precision.weights"):
            formats = assign(self.weights, weights)
            for format in formats.values():
                require_choice("format", _name(format), FORMATS)

        def store(name: str, weight: Any) -> Any:
            if is_encoded(weight):
                stays = name not in formats and weight.format not in FLOAT_TYPES
                if stays or name not in parts.names:
                    return weight
            elif not is_float(weight):
                return weight
            format, axis = _name(formats.get(name, self.compute)), weights[name].output_axis
            is_asked_for = name in formats and (axis is not None or format in FLOAT_TYPES)
            is_partly_frozen = name in dict(parts.ranges) and format != "float32"
            if not is_asked_for and (name not in parts.names or is_partly_frozen or is_calibrated):
                return weight
            with located(name):
                if axis is None:
                    return in_storage(weight, format if format in FLOAT_TYPES else self.compute)
                is_whole = format in (*FLOAT_TYPES, *Sparse.names, format_of(weight))
                if name in stacked and not is_whole:
                    axis += stacked[name] * (axis >= 0)
                    stored = stack_in_storage(weight, format, axis, stacked[name])
                else:
                    stored = in_storage(weight, format, axis)
                if name in pruned and stored is not weight:
                    require_zeros_kept(weight, stored)
                return stored

        params = map_named(store, model.params, is_leaf=is_encoded)
        precision = "float32" if is_calibrated else self.compute
        return marked(dataclasses.replace(model, params=params, precision=precision), pruned)

    def scale_for(self, trained: Any) -> float | str | None:
        """A fixed scale or `dynamic`; None where all is float32 and needs no mixed precision."""
        formats = {self.compute, *map(format_of, jax.tree.leaves(trained, is_encoded))}
        if self.loss_scale is not None or formats == {"float32"}:
            return (
                self.loss_scale
                if isinstance(self.loss_scale, str | None)
                else float(self.loss_scale)
            )
        return "dynamic" if "float16" in formats else 1.0


def _stacked_axes(model: Model) -> dict[str, int]:
    return {
        "/".join((*path, name)): count
        for path, layer in single_layers(model.network)
        for name, count in undistributed(layer)._stacked_axes().items()
    }


def _name(format: Any) -> str:
    """`jnp.float16` and its kin stand for their names."""
    return str(getattr(format, "__name__", format))
