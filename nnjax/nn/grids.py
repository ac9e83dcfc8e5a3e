"""Which tensors of a network's integer layers must have one grid, and giving it to them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnjax.nn.axes import Split
from nnjax.nn.elementwise import Activation, Dropout
from nnjax.nn.layer import Layer, State
from nnjax.nn.quantized import Quantized
from nnjax.nn.standardize import Standardize
from nnjax.nn.structure import Path, Place, placed, subtree, trace, undistributed
from nnjax.ops.ranges import Ends, grid_for, stretched


# Not a tuple, which a Graph would take for several outputs.
@dataclasses.dataclass(frozen=True)
class Tensor:
    """The path of its entry in the state, and the layer that it belongs to."""

    path: Path
    layer: Quantized

    @property
    def is_imposed(self) -> bool:
        return self.path[-1] == "activated" and self.layer._fixed_output is not None


class Group(NamedTuple):
    """Tensors on one grid, which must cover the ranges of its `sources`. The others receive it."""

    members: tuple[Tensor, ...]
    sources: tuple[Tensor, ...]


def keeps_grid(layer: Layer, inputs: int = 1) -> bool:
    """Whether, outside training, its output holds only values of its one input."""
    layer = undistributed(layer)
    is_identity = type(layer) is Activation and layer.activation == "none"
    return inputs == 1 and (layer._only_moves_values or is_identity or type(layer) is Dropout)


def passed_on(layer: Layer, value: Any) -> Any:
    """For `trace`, the output of a layer that `keeps_grid`: `value`, once for each that it has."""
    layer = undistributed(layer)
    if not isinstance(layer, Split):
        return value
    return (value,) * (layer.parts if isinstance(layer.parts, int) else len(layer.parts))


def groups_of(network: Layer, inputs: tuple[Any, ...]) -> list[Group]:
    leaders: dict[Path, Path] = {}
    tensors: dict[Path, Tensor] = {}
    sources: dict[Path, None] = {}

    def leader(path: Path) -> Path:
        while leaders.get(path, path) != path:
            path = leaders[path]
        return path

    def join(a: Path, b: Path) -> None:
        leaders[leader(a)] = leader(b)

    def visit(place: Place, layer: Layer, given: tuple[Any, ...], _: Any) -> Any:
        """A value is the Tensor that it was last on, or else a name for the floats."""
        layer = undistributed(layer)
        if not isinstance(layer, Quantized):
            floats = "/".join(("", *place.path))
            return passed_on(layer, given[0]) if keeps_grid(layer, len(given)) else floats
        own = [Tensor((*place.home, name), layer) for name in layer._tensors(len(given))]
        tensors.update({tensor.path: tensor for tensor in own})
        if isinstance(layer.layer, Standardize):
            given = ()
        shares = bool(given) and layer._form(len(given)).shares
        sources.update(dict.fromkeys(tensor.path for tensor in own[len(given) :] if not shares))
        for tensor, source in zip(own, given, strict=False):
            if not isinstance(source, Tensor):
                join(tensor.path, ("/floats", str(source), layer.dtype))
                sources[tensor.path] = None
            elif source.layer.dtype != layer.dtype or (
                shares and len(given) > 1 and imposed(source)
            ):
                sources[tensor.path] = None
            else:
                join(tensor.path, source.path)
            if shares:
                join(tensor.path, own[-1].path)
        return own[-1]

    def imposed(tensor: Tensor) -> bool:
        return any(t.is_imposed and leader(p) == leader(tensor.path) for p, t in tensors.items())

    trace(network, inputs, visit)
    members: dict[Path, list[Tensor]] = {}
    for path, tensor in tensors.items():
        members.setdefault(leader(path), []).append(tensor)
    return [
        Group(tuple(group), tuple(tensor for tensor in group if tensor.path in sources))
        for group in members.values()
    ]


def with_grids(state: State, groups: list[Group]) -> State:
    """The state with each group's grid made from the ranges of its sources."""
    for group in groups:
        imposed = [subtree(state, tensor.path) for tensor in group.members if tensor.is_imposed]
        dtype = group.members[0].layer.dtype
        grid = imposed[0] if imposed else grid_for(*_ends(state, group), dtype)
        for tensor in group.members:
            own = subtree(state, tensor.path) | {key: grid[key] for key in ("scale", "zero_point")}
            state = placed(state, tensor.path, own)
    return state


def widened_ranges(groups: list[Group], old: State, seen: State, widens: jax.Array) -> State:
    """The state `seen` in a training step, with ranges that cover its extremes if `widens`.

    Otherwise the ranges are the `old` ones, as those that must not move always are.
    """
    state = seen
    for group in groups:
        first = group.members[0]
        is_free = not any(tensor.is_imposed or _is_pinned(tensor) for tensor in group.members)
        if is_free:
            ends = _ends(old, group), _ends(seen, group)
            grid = stretched(subtree(old, first.path), *ends, first.layer.dtype)
        for tensor in group.members:
            own = subtree(old, tensor.path)
            if is_free:
                wider = subtree(seen, tensor.path) | grid
                own = jax.tree.map(functools.partial(jnp.where, widens), wider, own)
            state = placed(state, tensor.path, own)
    return state


def _ends(state: State, group: Group) -> Ends:
    ranges = [subtree(state, tensor.path) for tensor in group.sources]
    low = functools.reduce(jnp.minimum, (own["low"] for own in ranges))
    return low, functools.reduce(jnp.maximum, (own["high"] for own in ranges))


def _is_pinned(tensor: Tensor) -> bool:
    layer, name = tensor.layer, tensor.path[-1]
    is_first = name.startswith("input") or isinstance(layer.layer, Standardize)
    is_last = name == layer._tensors(1)[-1]
    return (
        layer.ranges == "fixed"
        or (layer.takes_codes and is_first)
        or (layer.gives_codes and is_last)
    )
