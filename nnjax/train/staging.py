"""Running a container in stages: to recompute each in the backward pass, or to skip the first."""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import jax

from nnjax import nn
from nnjax.nn.container import Container, without_empty
from nnjax.nn.layer import Context, Layer, Params, State, all_masks_in, renamed
from nnjax.nn.structure import single_layers, undistributed
from nnjax.ops.masks import Masks

Done = dict[str, tuple[Any, Masks]]


@dataclasses.dataclass(frozen=True)
class _Staged(Layer):
    """A container from its member `first` on. If that is not 0, its input is the output before.

    Attributes:
        stage: How many members are recomputed together. None keeps what each saves.
    """

    container: Container
    first: int = 0
    stage: int | None = None

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        return self._run(params, state, inputs, ctx)[:2]

    def _run(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        names, masks = list(self.container._chain()), all_masks_in(ctx)
        done: Done = {names[self.first - 1]: (inputs[0], masks)} if self.first else {}
        given = (None, None) if self.first else (inputs, masks)
        length = self.stage or len(names)
        for start in range(self.first, len(names), length):
            members = names[start : start + length]
            stage = functools.partial(
                _run, self.container, members, done, given, params, state, ctx
            )
            # The last stage's backward pass follows at once, so it has nothing to gain.
            outputs, state = (jax.checkpoint(stage) if start + length < len(names) else stage)()
            done = done | outputs
        output, masks = self.container._flow(
            given[0], given[1], lambda name, *_: done.get(name, (None, None))
        )
        return output, state, masks

    def output_mask(self, mask: jax.Array) -> Masks:
        return self.container.output_mask(mask)

    def _output_masks(self, masks: Masks) -> Masks:
        return self.container._output_masks(masks)


def _run(
    container: Container,
    members: Collection[str],
    done: Done,
    given: tuple[Any, Masks],
    params: Params,
    state: State,
    ctx: Context,
) -> tuple[Done, State]:
    """The outputs of these members, from those that are `done`, and the next state."""
    outputs, state = {}, dict(state)
    run = container._calling(params, state, ctx)

    def call(name: str, inputs: Any, masks: Masks) -> tuple[Any, Masks]:
        if name not in members:
            return done.get(name, (None, None))
        outputs[name] = run(name, inputs, masks)
        return outputs[name]

    container._flow(*given, call)
    return outputs, without_empty(state)


def staged(network: Layer, first: int, recomputes: bool) -> Layer:
    """Stages are as long as there are of them, which keeps the least."""
    if isinstance(network, nn.TimeDistributed):
        return dataclasses.replace(network, layer=staged(network.layer, 0, recomputes))
    if not _is_plain(network) or not (first or recomputes):
        return network
    members = network._chain()
    inner = {name: renamed(staged(layer, 0, recomputes), name) for name, layer in members.items()}
    stage = math.isqrt(len(members) - first - 1) + 1 if recomputes else None
    container: Any = network._with_members(inner)
    return _Staged(
        container, first, min(stage, max(len(members) - first - 1, 1)) if stage else None
    )


def _is_plain(layer: Layer) -> bool:
    """A user's subclass of a container may do more than run its members."""
    return isinstance(layer, Container) and layer._is_built_in()


def takes_features(network: Layer) -> bool:
    return isinstance(network, _Staged) and network.first > 0


def features(
    network: Any, first: int, params: Params, state: State, inputs: Any, ctx: Context
) -> tuple[Any, Masks]:
    """The output of a container's `first` members, and its mask."""
    names = list(network._chain())[:first]
    return _run(network, names, {}, (inputs, all_masks_in(ctx)), params, state, ctx)[0][names[-1]]


def constant_members(network: Layer, learning: Collection[str]) -> int:
    """How many of its first members give the same at every step, and pass on only one output.

    Args:
        learning: The names of the weights that train.
    """
    if not _is_plain(network):
        return 0
    members, position, last_use = network._chain(), dict[str, int](), dict[int, float]()
    trained = {name.partition("/")[0] for name in learning}

    def call(name: str, inputs: Any, _: Any) -> tuple[Any, None]:
        position[name] = len(position) + 1
        for source in jax.tree.leaves(inputs) or [0]:
            last_use[source] = position[name]
        return position[name], None

    count = len(getattr(network, "input_names", "x"))
    outputs, _ = network._flow((0,) * count, None, call)
    last_use |= dict.fromkeys(jax.tree.leaves(outputs), math.inf)
    best, has_weights = 0, False
    for name, layer in list(members.items())[:-1]:
        layers = [undistributed(layer) for _, layer in single_layers(layer)]
        if (
            network._owner(name) in trained
            or any(map(varies, layers))
            or _has_users_container(layer)
        ):
            break
        has_weights |= any(layer.weight_roles() for layer in layers)
        if has_weights and all(last_use.get(i, 0) <= position[name] for i in range(position[name])):
            best = position[name]
    return best


def _has_users_container(layer: Layer) -> bool:
    members = undistributed(layer)._chain().values()
    return bool(members) and (
        not _is_plain(undistributed(layer)) or any(map(_has_users_container, members))
    )


def varies(layer: Layer) -> bool:
    """Whether in training an example's output depends on more than it and the weights."""
    layer = layer.layer if isinstance(layer, nn.LowRank) else layer
    # A user's function or object comes in an adapter, which lives beside nnjax's own layers.
    is_known = layer._is_built_in() and type(layer).__module__.startswith("nnjax.nn.")
    return is_random(layer) or mixes_rows(layer) or not is_known


def is_random(layer: Layer) -> bool:
    layer = layer.layer if isinstance(layer, nn.LowRank) else layer
    return bool(layer.rate if isinstance(layer, nn.Dropout) else getattr(layer, "dropout", 0))


def mixes_rows(layer: Layer) -> bool:
    """Whether one row can change what the layer gives for another, in this step or a later one."""
    if isinstance(layer, nn.Quantized):
        return layer.ranges == "moving"
    return uses_batch_statistics(layer)


def uses_batch_statistics(layer: Layer) -> bool:
    return isinstance(layer, nn.BatchNorm) and layer.statistics != "moving"
