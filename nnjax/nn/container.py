"""What Sequential and Graph share: named members, and running them."""

import collections
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, listing, located
from nnjax.limits import require_count, require_modest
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
from nnjax.patterns import named_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Container(Layer, abstract=True):
    """Params and state are dicts by member name. A subclass defines `_chain` and `_flow`."""

    def init(self, key: jax.Array, *inputs: Any) -> tuple[Params, State]:
        members, made = self._chain(), {}

        def call(name: str, inputs: tuple[Any, ...], _: Masks) -> tuple[Any, Masks]:
            layer = members[name]
            require_inputs(layer, len(inputs))
            made[name] = layer.init(key_for(key, name), *inputs)
            apply = functools.partial(layer.apply, ctx=Context())
            shapes, _ = jax.eval_shape(apply, *made[name], *inputs)
            require_count(len(jax.tree.leaves(shapes)), "outputs")
            for y in jax.tree.leaves(shapes):
                require_modest("the output for one example", y.shape[1:])
            return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), shapes), None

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
        """How to run a member. Each call leaves its state in `next_state`."""
        members = self._chain()

        def call(name: str, inputs: tuple[Any, ...], masks: Masks) -> tuple[Any, Masks]:
            key = None if ctx.key is None else key_for(ctx.key, name)
            inner, owner = with_masks(dataclasses.replace(ctx, key=key), masks), self._owner(name)
            output, next_state[owner], masks = run_layer(
                members[name], params.get(owner, {}), next_state.get(owner, {}), inputs, inner
            )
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
        """A copy, because a user's subclass may have its own constructor and its own `apply`."""
        changed = copy.copy(self)
        for name in cached_names(self):
            vars(changed).pop(name, None)
        object.__setattr__(changed, "layers", tuple(layers))
        return changed

    def _for_inference(self, params: Params) -> Params:
        chain = self._chain().items()
        return {name: layer._for_inference(params.get(name, {})) for name, layer in chain}


def by_name(layers: Sequence[Layer], taken: Sequence[str] = ()) -> dict[str, Layer]:
    """A layer without a name gets its type, numbered where that repeats."""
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
    return output if type(output) is tuple else (output,)


def as_input_masks(masks: Masks) -> Masks:
    """A dict arrives as one input."""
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
