"""Running a container in segments: to recompute each in the backward pass, or to skip the first.

These are the mechanics. `train/memory/search.py` decides when to use them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax

from nnjax.nn.containers import Container, without_empty
from nnjax.nn.layer import Context, Layer, Params, State, all_masks_in, renamed, traits
from nnjax.nn.scan import Scan
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.nn.traversal import unwrap_time
from nnjax.ops.masks import Masks

_Outputs = dict[str, tuple[Any, Masks]]


class Member(NamedTuple):
    """A layer directly inside a container.

    Attributes:
        owner: The name under which its params are stored.
        is_cut: Whether later members and the container's outputs need nothing from before it.
    """

    name: str
    layer: Layer
    owner: str
    is_cut: bool


def members_of(network: Layer) -> list[Member]:
    """The members of a built-in container, in running order. Any other layer has none."""
    if not _can_be_segmented(network):
        return []
    # A value is the position of the member that gave it, from 1. The inputs have position 0.
    position, last_use = dict[str, int](), dict[int, float]()

    def call(name: str, inputs: Any, _: Any) -> tuple[Any, None]:
        position[name] = len(position) + 1
        last_use.update(dict.fromkeys(jax.tree.leaves(inputs) or [0], position[name]))
        return position[name], None

    outputs, _ = network._flow((0,) * len(getattr(network, "input_names", "x")), None, call)
    last_use |= dict.fromkeys(jax.tree.leaves(outputs), math.inf)
    is_cut = {
        name: all(last_use.get(i, 0) <= at for i in range(at)) for name, at in position.items()
    }
    chain = network._chain().items()
    return [Member(name, layer, network._owner(name), is_cut[name]) for name, layer in chain]


def has_user_container(layer: Layer) -> bool:
    """Whether the layer is or holds a user's container, which may do more than run its members."""
    layer = unwrap_time(layer)
    members = layer._chain().values()
    is_users = bool(members) and not _is_built_in_container(layer)
    return is_users or any(map(has_user_container, members))


def segmented(network: Layer, skipped: int, segment_length: Callable[[int], int] | None) -> Layer:
    """The network with `jax.checkpoint` around segments of each of its built-in containers.

    Args:
        network: The network. The result takes the same params and state.
        skipped: How many of its first members to leave out. The result then takes as its input
            what `run_prefix` gives.
        segment_length: Gives the number of members in each segment, from the number in the
            container. With None, nothing is recomputed.
    """
    if isinstance(network, TimeDistributed):
        return dataclasses.replace(network, layer=segmented(network.layer, 0, segment_length))
    if not _can_be_segmented(network) or not (skipped or segment_length):
        return network
    members = network._chain().items()
    inner = {name: renamed(segmented(layer, 0, segment_length), name) for name, layer in members}
    container: Any = network._with_members(inner)
    length = segment_length(len(inner) - skipped) if segment_length else None
    return _Segmented(container, skipped, length)


def skips_prefix(network: Layer) -> bool:
    """Whether `segmented` has left the network's first members out."""
    return isinstance(network, _Segmented) and network.skipped > 0


def run_prefix(
    network: Any, count: int, params: Params, state: State, inputs: Any, ctx: Context
) -> tuple[Any, Masks]:
    """Run a container's first `count` members, and give the last one's output and its masks."""
    names = list(network._chain())[:count]
    outputs, _ = _run_segment(network, names, {}, (inputs, all_masks_in(ctx)), params, state, ctx)
    return outputs[names[-1]]


@dataclasses.dataclass(frozen=True)
class _Segmented(Layer):
    """A container without its first `skipped` members, run `length` members at a time."""

    container: Container
    skipped: int
    length: int | None

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        return self._run(params, state, inputs, ctx)[:2]

    def _run(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        names, masks = list(self.container._chain()), all_masks_in(ctx)
        done: _Outputs = {names[self.skipped - 1]: (inputs[0], masks)} if self.skipped else {}
        given: tuple[Any, Masks] = (None, None) if self.skipped else (inputs, masks)
        length = self.length or len(names)
        for start in range(self.skipped, len(names), length):
            members = names[start : start + length]
            run = functools.partial(
                _run_segment, self.container, members, done, given, params, state, ctx
            )
            # The last segment's backward pass follows at once, so it has nothing to gain.
            outputs, state = (jax.checkpoint(run) if start + length < len(names) else run)()
            done = done | outputs
        output, masks = self.container._flow(*given, lambda name, *_: done.get(name, (None, None)))
        return output, state, masks

    def output_mask(self, mask: jax.Array) -> Masks:
        return self.container.output_mask(mask)

    def _output_masks(self, masks: Masks) -> Masks:
        return self.container._output_masks(masks)


def _run_segment(
    container: Container,
    members: Collection[str],
    done: _Outputs,
    given: tuple[Any, Masks],
    params: Params,
    state: State,
    ctx: Context,
) -> tuple[_Outputs, State]:
    """The outputs of these members, given those that are `done`, and the next state."""
    outputs, state = {}, dict(state)
    run = container._calling(params, state, ctx)

    def call(name: str, inputs: Any, masks: Masks) -> tuple[Any, Masks]:
        if name not in members:
            return done.get(name, (None, None))
        outputs[name] = run(name, inputs, masks)
        return outputs[name]

    container._flow(*given, call)
    return outputs, without_empty(state)


def _can_be_segmented(layer: Layer) -> bool:
    return _is_built_in_container(layer) and not isinstance(layer, Scan)


def _is_built_in_container(layer: Layer) -> bool:
    return isinstance(layer, Container) and traits(layer).is_built_in
