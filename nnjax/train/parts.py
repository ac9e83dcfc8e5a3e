"""Taking what trains out of the params, and putting it back.

What does not train is absent from the tree that is differentiated and optimised, so it has no
product, gradient, master or slot.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import lax

from nnjax.formats.adapted import Sliced, Units
from nnjax.formats.encoded import decoded, is_encoded
from nnjax.formats.prepared import Prepared
from nnjax.nn.layer import Params
from nnjax.patterns import map_named


class UnitRange(NamedTuple):
    start: int
    stop: int
    axis: int


@dataclasses.dataclass(frozen=True)
class Parts:
    """The names of the weights that train, and the units of those that train only some."""

    names: frozenset[str]
    ranges: tuple[tuple[str, UnitRange], ...] = ()

    def of(self, params: Params) -> Params:
        """The params with None for a frozen weight, and only the units that train."""
        ranges = dict(self.ranges)

        def part(name: str, weight: Any) -> Any:
            if name not in ranges:
                return weight if name in self.names else None
            start, stop, axis = ranges[name]
            if isinstance(weight, Prepared) and not weight._stack and weight.output_axis == axis:
                return Units(weight, start, stop)
            return lax.slice_in_dim(decoded(weight), start, stop, axis=axis)

        return map_named(part, params, is_leaf=is_encoded)

    def within(self, params: Params, parts: Params) -> Params:
        """The params as a function of `parts`, whose values they already hold."""
        ranges = dict(self.ranges)

        def joined(name: str, whole: Any, part: Any) -> Any:
            if name not in ranges:
                return whole if part is None else part
            return Sliced(whole, decoded(part), ranges[name].start, ranges[name].axis)

        return map_named(joined, params, parts, is_leaf=is_encoded)

    def stored(self, params: Params, parts: Params) -> Params:
        """The params with new values for their parts."""
        ranges = dict(self.ranges)

        def replaced(name: str, whole: Any, part: Any) -> Any:
            if name not in ranges:
                return whole if part is None else part
            if isinstance(part, Units):
                return part.whole
            start, _, axis = ranges[name]
            values = decoded(whole)
            values = lax.dynamic_update_slice_in_dim(values, part.astype(values.dtype), start, axis)
            return whole.refilled(values) if is_encoded(whole) else values

        return map_named(replaced, params, parts, is_leaf=is_encoded)
