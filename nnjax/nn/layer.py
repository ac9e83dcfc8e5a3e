"""The contract that every layer keeps."""

import copy
import dataclasses
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax

from nnjax.errors import NnjaxError, listing
from nnjax.kernels.xla import precision_for
from nnjax.ops.masks import Masks, are_several, common_mask, covers, first_mask, leading_masks
from nnjax.ops.rearranged import any_rearranged, exact_masks, joint_mask, real_values

Params = dict[str, Any]
State = dict[str, Any]
# Runs a container's member: from its name, inputs and their masks to its output and its masks.
Call = Callable[[str, Any, Masks], tuple[Any, Masks]]

# Files know these by their bare names. Any other built-in type is `nnjax.<name>` there, so that a
# user's layer keeps its name when nnjax gains one like it.
_RESERVED = {
    *("activation", "dropout", "flatten", "fully_connected", "mean_over_time", "reshape"),
    *("sequential", "standardize", "time_distributed"),
}
BUILT_IN = "nnjax."


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """All that a layer may need besides its weights and inputs.

    Attributes:
        key: For randomness in training.
        training: Whether this is a training step.
        mask: Booleans over the input's leading axes, such as (batch, time); true at real steps.
        input_masks: One mask or None for each input, where they differ. `mask` then joins them.
        rows: Booleans over the batch; false for rows that are only padding or filler.
        precision: The float type to compute in. None keeps the input's.
        target: The device runtime whose numbers to give. None takes the fastest way.
        time_axes: The `vmap` axis name of each TimeDistributed around, for `jax.lax.psum`.
    """

    key: jax.Array | None = None
    training: bool = dataclasses.field(default=False, metadata={"static": True})
    mask: jax.Array | None = None
    input_masks: tuple[Any, ...] | None = None
    rows: jax.Array | None = None
    precision: str | None = dataclasses.field(default=None, metadata={"static": True})
    target: str | None = dataclasses.field(default=None, metadata={"static": True})
    time_axes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    # Set while a run is checked: a batch norm that could never take statistics then raises.
    _needs_batch_statistics: bool = dataclasses.field(
        default=False, repr=False, metadata={"static": True}
    )
    # `mask`, and the masks that it stands for if some are `Rearranged`. Replacing it voids them.
    _rearranged: tuple[Any, Masks] | None = dataclasses.field(default=None, repr=False)


class WeightRole(NamedTuple):
    """What a weight is for. Only one with an `output_axis` can be stored as integers."""

    role: Literal["weight", "bias"]
    output_axis: int | None = None


# Equal layers share compiled code, so a subclass must not inherit an equality by name alone.
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """A frozen dataclass of settings, with two pure methods: `init` and `apply`.

    Defining a subclass registers it: configs and model files know it by its name in snake case,
    and its fields are their keys.

    Attributes:
        name: Its key in the params. The default is its type, numbered where that repeats.
    """

    name: str | None = None

    type_name: ClassVar[str]
    types: ClassVar[dict[str, type["Layer"]]] = {}
    _only_moves_values: ClassVar[bool] = False
    # Whether values keep their places along every axis whose size stays the same.
    _keeps_positions: ClassVar[bool] = False

    def __init_subclass__(cls, abstract: bool = False) -> None:
        cls.type_name = snake_case(cls.__name__)
        taken = cls.type_name in _RESERVED and not cls._is_built_in()
        if not (abstract or taken or cls.__name__.startswith("_")):
            Layer.types[cls._saved_name()] = cls

    def init(self, key: jax.Array, *inputs: Any, **_: Any) -> tuple[Params, State]:
        """Params and state for inputs shaped like these. The default has neither."""
        return {}, {}

    # Typed loosely, because each subclass takes its own number of inputs.
    def apply(self, params: Params, state: State, *inputs: Any, **ctx: Any) -> tuple[Any, State]:
        """`apply(params, state, *inputs, ctx=Context())` gives the output and the next state."""
        raise NotImplementedError(f"{type(self).__name__} must define apply().")

    def output_mask(self, mask: jax.Array) -> Masks:
        """The mask of the output, given that of the input. None if no padding is left.

        Several outputs may each have their own, in a tuple or dict like theirs.
        """
        return mask

    def weight_roles(self) -> Mapping[str, WeightRole]:
        """Roles by weight name. Without one, `bias` is a bias and any other a float weight."""
        return {}

    @classmethod
    def _is_built_in(cls) -> bool:
        return cls.__module__.startswith("nnjax.") and not cls.__name__.startswith("_")

    @classmethod
    def _saved_name(cls) -> str:
        is_bare = cls.type_name in _RESERVED or not cls._is_built_in()
        return cls.type_name if is_bare else BUILT_IN + cls.type_name

    def _output_masks(self, masks: Masks) -> Masks:
        """`output_mask`, for inputs that may differ in their masks."""
        mask = common_mask(masks)
        return None if mask is None else self.output_mask(mask)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        """`_output_masks` with the arrays at hand, so that it can follow a rearranged mask."""
        leading = self._output_masks(leading_masks(masks))
        if not (self._keeps_positions and any_rearranged(masks)):
            return leading
        each = masks if type(masks) is tuple else (masks,) * len(inputs)
        if type(output) is not tuple:
            return joint_mask(output, inputs, each, leading)
        parts = zip(
            output, leading if are_several(leading) else [leading] * len(output), strict=True
        )
        return tuple(joint_mask(y, inputs, each, own) for y, own in parts)

    def _run(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        """`apply`, and the masks of its output."""
        output, state = self.apply(params, state, *inputs, ctx=ctx)
        masks = all_masks_in(ctx)
        return output, state, masks_after(self, masks, inputs, output)

    def _default_name(self) -> str:
        return self.type_name

    def _given_name(self) -> str | None:
        return self.name

    def _chain(self) -> Mapping[str, "Layer"]:
        """A container's members by name, in the order in which they run. Others have none."""
        return {}

    def _flow(self, inputs: Any, masks: Masks, call: Call) -> tuple[Any, Masks]:
        """Pass a container's inputs through its members, each by `call`."""
        raise NotImplementedError

    def _owner(self, member: str) -> str:
        """The name under which a member's params and state are kept."""
        return member

    def _with_members(self, members: Mapping[str, "Layer"]) -> "Layer":
        raise NotImplementedError

    def _frozen(self) -> "Layer":
        """The layer as it runs in training when none of its weights train."""
        return self

    def _stacked_axes(self) -> Mapping[str, int]:
        """For each weight that holds a stack of layers, how many leading axes count them."""
        return {}

    def _frozen_siblings(self) -> Collection[str]:
        """The weights in its container that train only if `trainable` asks for them."""
        return ()

    def _training(self, weights: Collection[str]) -> "Layer":
        """The layer as it runs in training when these of its weights train."""
        return self

    def _require_rewritable(self) -> None:
        """Raise if it must be converted before it is compressed or exported."""

    def _for_loss(self) -> "Layer":
        """The layer with outputs that a loss can differentiate."""
        return self

    def _require_values(self, *inputs: Any, **_: Any) -> None:
        """Raise for inputs that compiled code could not refuse."""

    def _fixed_batch_size(self) -> int | None:
        """The batch size that defines its outputs, if an example's depends on its batch."""
        return None

    def _for_inference(self, params: Params) -> Params:
        """The params without those that cannot change the output."""
        return params

    def _without_activation(self) -> tuple["Layer", str | None]:
        """The layer without its final activation, and that activation's name."""
        return self, None

    def _without_activation_at(self, output: int) -> tuple["Layer", str | None]:
        """Likewise for one of several outputs."""
        return self, None


def run_layer(
    layer: Layer, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
) -> tuple[Any, State, Masks]:
    """A layer's output, its next state, and the masks of the output."""
    with precision_for(ctx.target):
        output, state, masks = layer._run(params, state, inputs, ctx)
    arrays = jax.tree.leaves(output)
    for mask in jax.tree.leaves(leading_masks(masks)):
        if not any(covers(mask, y) for y in arrays):
            raise NnjaxError(
                f"the output has shape {listing(y.shape for y in arrays)}, which a mask of shape "
                f"{mask.shape} no longer fits. "
                "A layer that changes the time axis must define output_mask."
            )
    return output, state, masks


def masks_after(layer: Layer, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
    """The masks of a layer's output. Without any padding, the arrays need not be known."""
    return layer._masks_after(masks, inputs, output) if jax.tree.leaves(masks) else None


def with_masks(ctx: Context, masks: Masks) -> Context:
    leading = leading_masks(masks)
    mask = common_mask(leading)
    differ = are_several(leading) and any(own is not leading[0] for own in leading)
    return dataclasses.replace(
        ctx,
        mask=mask,
        input_masks=leading if differ else None,
        _rearranged=(mask, masks) if any_rearranged(masks) else None,
    )


def masks_in(ctx: Context) -> Masks:
    return ctx.mask if ctx.mask is None or ctx.input_masks is None else ctx.input_masks


def all_masks_in(ctx: Context) -> Masks:
    """`masks_in`, with the rearranged ones."""
    is_current = ctx._rearranged is not None and ctx._rearranged[0] is ctx.mask
    return ctx._rearranged[1] if ctx._rearranged and is_current else masks_in(ctx)


def exact_mask_in(x: jax.Array, ctx: Context) -> jax.Array | None:
    """The mask of a layer's only input, over all of its axes if it has been rearranged."""
    mask = first_mask(all_masks_in(ctx))
    return exact_masks(mask) if any_rearranged(mask) and mask.shape == x.shape[1:] else ctx.mask


def real_values_in(inputs: Sequence[jax.Array], ctx: Context) -> list[jax.Array | None]:
    """For each input, booleans that broadcast to it and are false at its padding; or None."""
    masks = all_masks_in(ctx)
    is_each = type(masks) is tuple and len(masks) == len(inputs)
    return list(map(real_values, inputs, masks if is_each else [masks] * len(inputs)))


def mask_of_each(inputs: Sequence[jax.Array], ctx: Context) -> tuple[jax.Array | None, ...]:
    masks = masks_in(ctx)
    if are_several(masks) and len(masks) == len(inputs):
        return masks
    return tuple(ctx.mask if ctx.mask is not None and covers(ctx.mask, x) else None for x in inputs)


def renamed(layer: Layer, name: str | None) -> Layer:
    """`dataclasses.replace` would not do for a layer with a constructor of its own."""
    layer = copy.copy(layer)
    object.__setattr__(layer, "name", name)
    return layer


def cached_names(layer: Layer) -> set[str]:
    """The attributes that only keep what follows from its fields."""
    members = inspect.getmembers_static(type(layer))
    return {name for name, member in members if isinstance(member, functools.cached_property)}


def require_inputs(layer: Layer, count: int) -> None:
    try:
        inspect.signature(layer.apply).bind({}, {}, *[None] * count, ctx=None)
    except TypeError as error:
        advice = (
            "Give it more: in a Graph, list them as its inputs"
            if "missing" in str(error)
            else "Give a model only its inputs, and no labels. Of a layer's several outputs, a "
            "Graph can pick one, as name/0"
        )
        raise NnjaxError(
            f"{layer._default_name()} cannot take {count} inputs ({error}). {advice}."
        ) from None


def key_for(key: jax.Array, name: str) -> jax.Array:
    """A key that depends on the name alone, so that adding a layer leaves the others' weights."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))
