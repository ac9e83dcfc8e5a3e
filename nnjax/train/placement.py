"""Where a run's state lies: whole on each device, or with the optimiser's part divided."""

import dataclasses
from typing import Any, Self

import jax
from jax.sharding import NamedSharding

from nnjax.data.devices import Devices, DevicesLike
from nnjax.errors import require_flag
from nnjax.patterns import named_leaves


@dataclasses.dataclass(frozen=True)
class Placement:
    """Its methods take a `TrainState`, and on the default device alone give it back as it is."""

    devices: Devices = Devices()  # noqa: RUF009
    shards_optimizer: bool = False

    @classmethod
    def of(cls, devices: DevicesLike, shard_optimizer: bool) -> Self:
        require_flag("shard_optimizer", shard_optimizer)
        chosen = Devices.of(devices)
        return cls(chosen, shard_optimizer and chosen.count > 1)

    def put(self, state: Any) -> Any:
        """From the first host's memory."""
        return self._each(self.devices.put, state)

    def kept(self, state: Any) -> Any:
        """In compiled code. A state that leaves a program as it came in can be donated."""
        return self._each(jax.lax.with_sharding_constraint, state)

    def shapes(self, state: Any) -> Any:
        return self._each(lambda shape, sharding: shape.update(sharding=sharding), state)

    def _each(self, function: Any, state: Any) -> Any:
        if self.devices.mesh is None:
            return state
        shardings = jax.tree.map(lambda _: self.devices.sharding(), state)
        if self.shards_optimizer:
            shardings = shardings._replace(opt_state=jax.tree.map(self._divided, state.opt_state))
        return jax.tree.map(function, state, shardings)

    def _divided(self, array: Any) -> NamedSharding:
        """Along the first axis that the devices divide. With none, it stays whole."""
        axes = (i for i, size in enumerate(array.shape) if size and not size % self.devices.count)
        return self.devices.sharding(next(axes, None))


def layout_of(tree: Any) -> dict[str, str]:
    """The types and shapes of its arrays, to compare before any are exchanged or restored."""
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(tree).items()}
