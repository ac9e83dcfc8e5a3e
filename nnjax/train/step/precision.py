"""The `precision` option: the types that a run computes in and stores its weights in."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax

from nnjax.errors import NnjaxError, located, require_choice
from nnjax.formats.encoded import FLOAT_TYPES, format_of, is_encoded, is_float
from nnjax.formats.registry import FORMATS, in_storage
from nnjax.formats.shuffled import Shuffled
from nnjax.formats.sparse import Sparse
from nnjax.nn.layer import traits
from nnjax.nn.model import Model
from nnjax.nn.traversal import leaf_layers
from nnjax.nn.weights import mark_pruned, named_weights, pruned_weights, require_zeros_kept
from nnjax.optim.loss_scale import require_loss_scale
from nnjax.optim.stochastic import can_round_stochastically
from nnjax.optim.storage import store_weight
from nnjax.patterns import assign, map_named, named_leaves
from nnjax.train.options import PrecisionLike
from nnjax.train.step.qat import has_quantized_layers
from nnjax.train.step.trainable import TrainableParts

_WITH_FLOAT32_RANGE = ("float32", "bfloat16", *Sparse.names, *Shuffled.names)


@dataclasses.dataclass(frozen=True)
class Precision:
    """The `precision` option, parsed and with its defaults filled in.

    Attributes:
        compute: The float type of activations and matrix multiplications.
        weights: Storage formats by pattern. Float weights that it does not name take the compute
            type if they train whole; all others keep their format. None leaves all as they are.
        loss_scale: "dynamic", a fixed number, or None for dynamic wherever float16 is in use.
        overflow: `skip` the step; or `retry` its batch at half the scale, which is then dynamic.
        rounding: To the `nearest` from float32 master weights; or `stochastic`, without them.
    """

    compute: str
    weights: str | Mapping[str, str] | None = None
    loss_scale: float | str | None = None
    overflow: str = "skip"
    rounding: str = "nearest"

    @classmethod
    def of(cls, setting: PrecisionLike, model: Model) -> Self:
        if setting is None:
            return cls(model.precision)
        with located("precision"):
            if not isinstance(setting, Mapping):
                setting = {"compute": setting}
            for key in setting:
                require_choice("key", key, [field.name for field in dataclasses.fields(cls)])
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
            rounding = setting.get("rounding", "nearest")
            require_choice("rounding", rounding, ["nearest", "stochastic"])
            return cls(compute, setting.get("weights", {}), loss_scale, overflow, rounding)

    def store_weights(self, model: Model, parts: TrainableParts) -> Model:
        """Put the model's weights in their storage formats.

        A frozen weight keeps its bits, unless it is a plain array that `weights` gives a format. So
        do the float weights of a model with quantised layers, which a target computes in float32.
        """
        if self.weights is None:
            return model
        weights, pruned = named_weights(model), pruned_weights(model)
        is_calibrated, stacked = has_quantized_layers(model), _stacked_axes(model)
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
                axes = stacked.get(name, 0)
                axis += axes * (axis >= 0 and format not in Sparse.names)  # past the layers' axes
                stored = store_weight(weight, format, axis, axes)
                if name in pruned and stored is not weight:
                    require_zeros_kept(weight, stored)
                return stored

        params = map_named(store, model.params, is_leaf=is_encoded)
        precision = "float32" if is_calibrated else self.compute
        return mark_pruned(dataclasses.replace(model, params=params, precision=precision), pruned)

    def loss_scale_for(self, trained: Any) -> float | str | None:
        """Choose a fixed loss scale or "dynamic"; or None if everything is float32."""
        formats = {self.compute, *map(format_of, jax.tree.leaves(trained, is_encoded))}
        if (given := self.loss_scale) is not None or formats == {"float32"}:
            if isinstance(given, str | None):
                return given
            require_loss_scale(float(given))
            return float(given)
        return "dynamic" if "float16" in formats else 1.0


def weights_needing_masters(model: Model, parts: TrainableParts) -> frozenset[str]:
    """Name the weights that keep a master weight even under stochastic rounding.

    Those in a user's format do. So do pruned ones that could round to zero, and so pass for pruned.
    """
    weights, pruned = named_leaves(model.params, is_encoded), pruned_weights(model)
    return frozenset(
        name
        for name in parts.names
        if not can_round_stochastically(weights[name])
        or (name in pruned and format_of(weights[name]) not in _WITH_FLOAT32_RANGE)
    )


def _stacked_axes(model: Model) -> dict[str, int]:
    return {
        "/".join((*path, name)): count
        for path, layer in leaf_layers(model.network)
        for name, count in traits(layer).stacked_axes.items()
    }


def _name(format: Any) -> str:
    """The name of a format, which may be given as a type such as `jnp.float16`."""
    return str(getattr(format, "__name__", format))
