"""`Sequential`, and the `Container` base class that it shares with `Graph`."""

import collections
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.errors import NnjaxError, listing, located
from nnjax.limits import require_count, require_max_size
from nnjax.nn.adapters import as_layer
from nnjax.nn.auxiliary import split_auxiliary_loss, with_auxiliary_loss
from nnjax.nn.layer import (
    Call,
    Context,
    Layer,
    Params,
    State,
    all_masks_in,
    cached_names,
    key_for,
    require_inputs,
    run_layer,
    with_masks,
)
from nnjax.ops.masks import Masks
from nnjax.ops.packing import align_steps
from nnjax.patterns import named_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Container(Layer, abstract=True):
    """A layer made of named layers. Its params and state are dicts by member name.

    A subclass defines `_chain`, its members, and `_flow`, its wiring.
    """

    def _set_members(self, layers: Sequence[Any], **fields: Any) -> None:
        """Set the fields of a new container."""
        if not layers:
            raise NnjaxError("there are no layers. Give at least one.")
        vars(self).update(layers=tuple(map(as_layer, layers)), **fields)
        self._chain()  # refuses bad names or wiring now, where the traceback shows the caller

    def init(self, key: jax.Array, *inputs: Any) -> tuple[Params, State]:
        members, made = self._chain(), {}

        def call(name: str, inputs: tuple[Any, ...], _: Masks) -> tuple[Any, Masks]:
            layer = members[name]
            require_inputs(layer, len(inputs))
            made[name] = layer.init(key_for(key, name), *inputs)
            apply = functools.partial(layer.apply, ctx=Context(_only_shapes=True))
            shapes, _ = jax.eval_shape(apply, *made[name], *inputs)
            require_count(len(jax.tree.leaves(shapes)), "outputs")
            for y in jax.tree.leaves(shapes):
                require_max_size("the output for one example", y.shape[1:])
            return jax.tree.map(lambda y: host.full(y.shape, 0, y.dtype), shapes), None

        self._flow(inputs, None, call)
        for name in members:
            with located(name):
                _require_shareable(made[name], made[self._owner(name)], self._owner(name))
        owners = [name for name in members if self._owner(name) == name]
        params, state = ({name: made[name][part] for name in owners} for part in (0, 1))
        return without_empty(params), without_empty(state)

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        return self._run_members(params, state, inputs, ctx)[:2]

    def _run(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        has_own_apply = type(self).apply is not Container.apply
        return (super()._run if has_own_apply else self._run_members)(params, state, inputs, ctx)

    def _run_members(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        next_state = dict(state)
        call = self._calling(params, next_state, ctx)
        output, masks = self._flow(inputs, all_masks_in(ctx), call)
        return output, without_empty(next_state), masks

    def _calling(self, params: Params, next_state: State, ctx: Context) -> Call:
        """A function that runs a member, and stores its new state in `next_state`."""
        members = self._chain()

        def call(name: str, inputs: tuple[Any, ...], masks: Masks) -> tuple[Any, Masks]:
            key = None if ctx.key is None else key_for(ctx.key, name)
            inner, owner = with_masks(dataclasses.replace(ctx, key=key), masks), self._owner(name)
            output, state, masks = run_layer(
                members[name], params.get(owner, {}), next_state.get(owner, {}), inputs, inner
            )
            # The container holds the loss, since a layer that shares this state would replace it.
            next_state[owner], loss = split_auxiliary_loss(state)
            next_state.update(with_auxiliary_loss(next_state, loss))
            return output, masks

        return call

    def output_mask(self, mask: jax.Array) -> Masks:
        return self._output_masks(mask)

    def _output_masks(self, masks: Masks) -> Masks:
        members = self._chain()
        return self._flow(
            None, masks, lambda name, _, masks: (None, members[name]._output_masks(masks))
        )[1]

    def _with_layers(self, layers: Iterable[Layer]) -> Self:
        """A copy with other layers. It keeps a user's subclass, whatever its constructor takes."""
        changed = copy.copy(self)
        for name in cached_names(self):
            vars(changed).pop(name, None)
        object.__setattr__(changed, "layers", tuple(layers))
        return changed

    def _for_inference(self, params: Params) -> Params:
        chain = self._chain().items()
        return {name: layer._for_inference(params.get(name, {})) for name, layer in chain}


def by_name(layers: Sequence[Layer], taken: Sequence[str] = ()) -> dict[str, Layer]:
    """The layers by name. One without a name gets its type, numbered where that repeats."""
    given = [*taken, *(name for layer in layers if (name := layer._given_name()) is not None)]
    _require_good_names(given)
    named: dict[str, Layer] = {}
    numbers: dict[str, Any] = collections.defaultdict(itertools.count)
    for layer in layers:
        name = layer._given_name()
        if name is None:
            stem = layer._default_name()
            candidates = (f"{stem}_{n}" if n else stem for n in numbers[stem])
            name = next(free for free in candidates if free not in given and free not in named)
        named[name] = layer
    return named


def as_inputs(output: Any) -> tuple[Any, ...]:
    """An output as the next layer's inputs. A tuple arrives as several."""
    return output if type(output) is tuple else (output,)


def as_input_masks(masks: Masks) -> Masks:
    """An output's masks as those of the next layer's inputs. A dict arrives as one input."""
    return (masks,) if isinstance(masks, dict) else masks


def without_empty(trees: dict[str, Any]) -> dict[str, Any]:
    return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}


def _require_shareable(own: Any, shared: Any, owner: str) -> None:
    def shapes(params_and_state: Any) -> list[str]:
        leaves = named_leaves(params_and_state).items()
        return [f"{name.partition('/')[2]} {jnp.shape(leaf)}" for name, leaf in leaves]

    if shapes(own) != shapes(shared):
        raise NnjaxError(
            f"it needs the weights {listing(shapes(own))}, but {owner} has "
            f"{listing(shapes(shared))}. Give both the same sizes and inputs, or share none."
        )


def _require_good_names(names: list[str]) -> None:
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[^/*?\[\]]+", name):
            raise NnjaxError(f"a layer is named {name!r}. A name is text, without / * ? [ or ].")
    for name, times in collections.Counter(names).items():
        if times > 1:
            raise NnjaxError(f"{times} layers are named {name!r}. Give each a name of its own.")


@dataclasses.dataclass(frozen=True, init=False)
class Sequential(Container):
    """Feed each layer's output to the next. A tuple arrives as several inputs.

    Params and state are dicts by layer name.

    Attributes:
        layers: In order. A plain function of arrays counts as one, but cannot be saved.
    """

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Any, name: str | None = None) -> None:
        self._set_members(layers, name=name)

    def _chain(self) -> Mapping[str, Layer]:
        return by_name(self.layers)

    def _flow(self, inputs: Any, masks: Masks, call: Call) -> tuple[Any, Masks]:
        for name in self._chain():
            with located(name):
                output, masks = call(name, *align_steps(inputs, as_input_masks(masks)))
            inputs = as_inputs(output)
        return output, masks

    def _with_members(self, members: Mapping[str, Layer]) -> Layer:
        return self._with_layers(members.values())

    def _without_activation(self) -> tuple[Layer, str | None]:
        layers = list(self.layers)
        computing = [i for i, layer in enumerate(layers) if not layer._traits().is_reshape]
        if not computing:
            return self, None
        layers[computing[-1]], activation = layers[computing[-1]]._without_activation()
        # Rearranging leaves a sigmoid's meaning alone, but may move a softmax off its axis.
        if activation in ("softmax", "arg_max") and computing[-1] < len(layers) - 1:
            return self, None
        return self._with_layers(layers), activation

    def _without_activation_at(self, output: int) -> tuple[Layer, str | None]:
        last, activation = self.layers[-1]._without_activation_at(output)
        return self._with_layers([*self.layers[:-1], last]), activation
