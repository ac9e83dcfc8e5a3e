"""The `Layer` base class, its `Context`, and the functions that run and query any layer."""

import copy
import dataclasses
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, listing
from nnjax.kernels.xla import precision_for
from nnjax.nn import threefry
from nnjax.nn.auxiliary import mean_by_example, with_auxiliary_loss
from nnjax.nn.traits import Traits
from nnjax.ops.masks import (
    Masks,
    any_rearranged,
    are_several,
    common_mask,
    covers,
    exact_masks,
    first_mask,
    joint_mask,
    leading_masks,
    real_values,
)
from nnjax.patterns import KeyPath

Params = dict[str, Any]
State = dict[str, Any]
OutputAndState = tuple[jax.Array, State]
# Runs a container's member: from its name, inputs and their masks to its output and its masks.
Call = Callable[[str, Any, Masks], tuple[Any, Masks]]

# Model files store these types under their bare names. Any other built-in type is stored as
# `nnjax.<name>`, so that a user's layer keeps its name when nnjax gains a layer with that name.
_RESERVED = {
    *("activation", "dropout", "flatten", "fully_connected", "mean_over_time", "reshape"),
    *("sequential", "standardize", "time_distributed"),
}
BUILT_IN = "nnjax."
# Marks a field that is saved only if it differs from its default. A layer then has the same
# settings as it had before the field existed, so that its checkpoints resume.
ADDED_LATER = "added_later"


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """The settings of one call of a layer: all that it may need besides weights and inputs.

    Attributes:
        key: For randomness in training.
        training: Whether this is a training step.
        mask: Booleans over the input's leading axes, such as (batch, time); true at real steps.
        input_masks: One mask or None for each input, where they differ. `mask` then joins them.
        rows: Booleans over the batch; false for rows that are only padding.
        sample_weights: If the data has weights, how many times each example or each step counts
            in statistics over the batch.
        precision: The float type to compute in. None keeps the input's.
        target: The runtime whose arithmetic to reproduce. None uses the fastest kernels.
        time_axes: The `vmap` axis name of each TimeDistributed around, for `jax.lax.psum`.
    """

    key: jax.Array | None = None
    training: bool = dataclasses.field(default=False, metadata={"static": True})
    mask: jax.Array | None = None
    input_masks: tuple[Any, ...] | None = None
    rows: jax.Array | None = None
    sample_weights: jax.Array | None = None
    precision: str | None = dataclasses.field(default=None, metadata={"static": True})
    target: str | None = dataclasses.field(default=None, metadata={"static": True})
    time_axes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    # Set while a run is checked: a batch norm that could never take statistics then raises.
    _needs_batch_statistics: bool = dataclasses.field(
        default=False, repr=False, metadata={"static": True}
    )
    # Set while only the outputs' shapes matter, so that integer arithmetic need not be traced.
    _only_shapes: bool = dataclasses.field(default=False, repr=False, metadata={"static": True})
    # `mask` paired with the full masks, if some are `Rearranged`. Stale once `mask` is replaced.
    _rearranged: tuple[Any, Masks] | None = dataclasses.field(default=None, repr=False)

    def add_loss(self, state: State, loss: jax.Array) -> State:
        """Add an auxiliary loss in training: `return y, ctx.add_loss(state, loss)`.

        Args:
            state: The layer's next state.
            loss: An array with the batch axis first. Each example's values are averaged over its
                real steps, and added to that example's loss. A scalar is added to every example's.
        """
        if not self.training:
            return state
        return with_auxiliary_loss(state, mean_by_example(jnp.asarray(loss), self.mask))


class WeightRole(NamedTuple):
    """A weight's role in its layer. Only a weight with an `output_axis` can be quantised."""

    role: Literal["weight", "bias"]
    output_axis: int | None = None


# Equal layers share compiled code, so a subclass must not inherit an equality by name alone.
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """A frozen dataclass of settings, with two pure methods: `init` and `apply`.

    A subclass defines those two, or only `expand`, which builds it from other layers.

    Defining a subclass registers it: configs and model files know it by its name in snake case,
    and its fields are their keys.

    Attributes:
        name: Its key in the params. The default is its type, numbered where that repeats.
    """

    name: str | None = None

    type_name: ClassVar[str]
    types: ClassVar[dict[str, type["Layer"]]] = {}

    def __init_subclass__(cls, abstract: bool = False) -> None:
        cls.type_name = vars(cls).get("_type_name") or snake_case(cls.__name__)
        taken = cls.type_name in _RESERVED and not cls._is_built_in()
        if not (abstract or taken or cls.__name__.startswith("_")):
            Layer.types[cls._saved_name()] = cls
        # A required field named `expand` would otherwise get the method as its default.
        if "expand" in inspect.get_annotations(cls) and "expand" not in vars(cls):
            cls.expand = dataclasses.field()  # type: ignore[method-assign]

    def init(self, key: jax.Array, *inputs: Any, **_: Any) -> tuple[Params, State]:
        """Create the params and the state for inputs shaped like these."""
        return _expansion(self, inputs).init(key, *inputs) if is_composite(self) else ({}, {})

    # Typed loosely, because each subclass takes its own number of inputs.
    def apply(self, params: Params, state: State, *inputs: Any, **ctx: Any) -> tuple[Any, State]:
        """`apply(params, state, *inputs, ctx=Context())` gives the output and the next state."""
        if not is_composite(self):
            raise NotImplementedError(f"{type(self).__name__} must define apply(), or expand().")
        return _expansion(self, inputs).apply(params, state, *inputs, **ctx)

    def expand(self, *inputs: Any, **_: Any) -> "Layer | None":
        """Build an equivalent network of simpler layers, for inputs with this `shape` and `dtype`.

        A layer that defines only this method trains, quantises and exports as that network:
        `Model.create` puts the network in its place. A layer that also defines `init` and `apply`
        is expanded only for `quantize` with calibration and for `export`. Each of its weights then
        goes to the network's weight of the same name, or to the network's layer of that name.
        """
        return None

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

    def _traits(self) -> Traits:
        return Traits()

    def _output_masks(self, masks: Masks) -> Masks:
        """The output's leading masks, when each input may have its own mask."""
        mask = common_mask(masks)
        return None if mask is None else self.output_mask(mask)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        """The output's masks, using the arrays' shapes to follow masks on rearranged axes."""
        leading = self._output_masks(leading_masks(masks))
        if not (any_rearranged(masks) and traits(self).keeps_positions):
            return leading
        each = masks if type(masks) is tuple else (masks,) * len(inputs)
        if type(output) is not tuple:
            return joint_mask(output, inputs, each, leading)
        leading = leading if are_several(leading) else [leading] * len(output)
        parts = zip(output, leading, strict=True)
        return tuple(joint_mask(y, inputs, each, own) for y, own in parts)

    def _run(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        """Apply the layer, and also return the masks of its output."""
        if is_composite(self):
            return _expansion(self, inputs)._run(params, state, inputs, ctx)
        output, state = self.apply(params, state, *inputs, ctx=ctx)
        return output, state, masks_after(self, all_masks_in(ctx), inputs, output)

    def _expanded_weights(self) -> Mapping[str, tuple[str, slice]]:
        return {}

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

    def _for_training(self, weights: Collection[str]) -> "Layer":
        """The layer as it runs in training when these of its weights train, or none."""
        return self

    def _require_rewritable(self) -> None:
        """Raise if the layer must be converted before it is compressed or exported."""

    def _require_values(self, *inputs: Any, **_: Any) -> None:
        """Raise for invalid input values, such as indices, which compiled code cannot reject."""

    def _for_inference(self, params: Params) -> Params:
        """The params without those that cannot change the output."""
        return params

    def _without_activation(self) -> tuple["Layer", str | None]:
        """The layer without its final activation, and that activation's name."""
        return self, None

    def _without_activation_at(self, output: int) -> tuple["Layer", str | None]:
        """The layer without the final activation of one output, and that activation's name."""
        return self, None


def traits(layer: Layer) -> Traits:
    """A layer's traits. A user's subclass that computes in its own way inherits only some."""
    kind, own = type(layer), layer._traits()
    if kind._is_built_in():
        return own
    is_unchanged = all(f.__module__.startswith("nnjax.") for f in (kind.init, kind.apply))
    return (own if is_unchanged else own.inherited())._replace(is_built_in=False)


def layer_name(layer: Layer, path: KeyPath = ()) -> str:
    """A layer's name in tables and messages: its path, or its type if it is the whole network."""
    return "/".join(path) or layer._default_name()


def for_training(layer: Layer, weights: Collection[str]) -> Layer:
    """The layer as it runs in training when only these of its weights train."""
    return layer._for_training(weights)


def split_activation(layer: Layer, output: int | None = None) -> tuple[Layer, str | None]:
    """Remove the final activation of a layer, or of one of its outputs, and give its name."""
    return layer._without_activation() if output is None else layer._without_activation_at(output)


def final_activation(layer: Layer) -> str | None:
    """The name of the activation that a layer ends in, or None if it cannot have one."""
    return split_activation(layer)[1]


def defines_expand(layer: Layer) -> bool:
    """Whether a layer has an `expand` method that describes what its `apply` computes.

    A subclass that overrides `apply` does not inherit one, since it may compute something else.
    """
    owner = next(kind for kind in type(layer).__mro__ if vars(kind).keys() & {"apply", "expand"})
    return owner is not Layer and inspect.isfunction(vars(owner).get("expand"))


def is_composite(layer: Layer) -> bool:
    """Whether `expand` alone defines the layer."""
    return type(layer).apply is Layer.apply and defines_expand(layer)


def expansion_of(layer: Layer, inputs: tuple[Any, ...]) -> Layer | None:
    """The network that `layer.expand` builds for these inputs, under the layer's name."""
    if not defines_expand(layer):
        return None
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), inputs)
    try:
        network = layer.expand(*shapes)
    except Exception as error:
        # Beside an `apply`, it may be a user's helper method that only happens to have this name.
        if is_composite(layer) or isinstance(error, NnjaxError) or layer._is_built_in():
            raise
        return None
    return renamed(network, layer.name) if isinstance(network, Layer) else None


def expanded_weights(layer: Layer) -> Mapping[str, tuple[str, slice]]:
    """For each weight that a layer's expansion renames: its name before, and which columns."""
    return layer._expanded_weights()


def _expansion(layer: Layer, inputs: tuple[Any, ...]) -> Layer:
    require_inputs(layer, len(inputs))
    rule = (
        f"{type(layer).__name__}.expand must return a layer, such as an nn.Sequential or an "
        "nn.Graph. It gets only the shapes of its inputs, so it cannot call a layer or compute "
        "with them; to compute, define apply"
    )
    try:
        network = expansion_of(layer, inputs)
    except TypeError as error:
        raise NnjaxError(f"{rule}. It raised: {error}") from error
    if network is None:
        raise NnjaxError(f"{rule}.")
    return network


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
    """The context for a layer whose inputs have these masks."""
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
    """The masks over the inputs' leading axes: one for all inputs, or one for each."""
    return ctx.mask if ctx.mask is None or ctx.input_masks is None else ctx.input_masks


def all_masks_in(ctx: Context) -> Masks:
    """The inputs' masks, including those whose axes a reshape or permutation has moved."""
    is_current = ctx._rearranged is not None and ctx._rearranged[0] is ctx.mask
    return ctx._rearranged[1] if ctx._rearranged and is_current else masks_in(ctx)


def exact_mask_in(x: jax.Array, ctx: Context) -> jax.Array | None:
    """The mask of a layer's only input, over all of its axes if it has been rearranged."""
    mask = first_mask(all_masks_in(ctx))
    return exact_masks(mask) if any_rearranged(mask) and mask.shape == x.shape[1:] else ctx.mask


def real_values_in(inputs: Sequence[jax.Array], ctx: Context) -> list[jax.Array | None]:
    """Booleans for each input, which broadcast to it and are false at its padding; or None."""
    masks = all_masks_in(ctx)
    is_each = type(masks) is tuple and len(masks) == len(inputs)
    return list(map(real_values, inputs, masks if is_each else [masks] * len(inputs)))


def mask_of_each(inputs: Sequence[jax.Array], ctx: Context) -> tuple[jax.Array | None, ...]:
    """The mask over each input's leading axes, or None for an input without padding."""
    masks = masks_in(ctx)
    if are_several(masks) and len(masks) == len(inputs):
        return masks
    return tuple(ctx.mask if ctx.mask is not None and covers(ctx.mask, x) else None for x in inputs)


def renamed(layer: Layer, name: str | None) -> Layer:
    """A copy of a layer with another name. This works whatever its constructor takes."""
    layer = copy.copy(layer)
    object.__setattr__(layer, "name", name)
    return layer


def cached_names(layer: Layer) -> set[str]:
    """The names of a layer's cached properties."""
    members = inspect.getmembers_static(type(layer))
    return {name for name, member in members if isinstance(member, functools.cached_property)}


def require_inputs(layer: Layer, count: int) -> None:
    """Raise unless the layer can be called with this many inputs."""
    if is_composite(layer):
        signature, arguments, keywords = inspect.signature(layer.expand), [None] * count, {}
        if not signature.parameters:
            raise NnjaxError(
                f"{type(layer).__name__}.expand takes no input. Give it an argument for each, as "
                "in expand(self, x)."
            )
    else:  # params and state come first
        signature, arguments = inspect.signature(layer.apply), [None] * (2 + count)
        keywords = {"ctx": Context()}
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        try:
            signature.bind_partial(*arguments, **keywords)
            advice = "Give it more: in a Graph, list them as its inputs"
        except TypeError:
            advice = (
                "Give a model only its inputs, and no labels. Of a layer's several outputs, a "
                "Graph can pick one, as name/0"
            )
        raise NnjaxError(
            f"{layer._default_name()} cannot take {count} inputs ({error}). {advice}."
        ) from None


def key_for(key: jax.Array, name: str) -> jax.Array:
    """Derive a key from a name, so that adding a layer does not change the others' weights."""
    return threefry.fold_in(key, zlib.crc32(name.encode()))


@dataclasses.dataclass(frozen=True)
class Wrapper(Layer, abstract=True):
    """A layer that wraps another, and takes its name, masks and weight roles from it."""

    layer: Layer

    def output_mask(self, mask: jax.Array) -> Masks:
        return self.layer.output_mask(mask)

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return self.layer.weight_roles()

    def _traits(self) -> Traits:
        return traits(self.layer).inherited()

    def _output_masks(self, masks: Masks) -> Masks:
        return self.layer._output_masks(masks)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        return self.layer._masks_after(masks, inputs, output)

    def _default_name(self) -> str:
        return self.layer._default_name()

    def _given_name(self) -> str | None:
        return self.layer._given_name() if self.name is None else self.name

    def _without_activation(self) -> tuple[Layer, str | None]:
        layer, activation = self.layer._without_activation()
        return dataclasses.replace(self, layer=layer), activation
