"""The devices that share each batch.

A step is written for the whole batch, and XLA divides it by rows. So batch statistics, dropout and
the check for overflow are the same on any number of devices.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnjax.data.hosts import Hosts, watching_hosts
from nnjax.errors import NnjaxError, listing, require_integer
from nnjax.formats.encoded import bytes_of

AXIS = "rows"
DevicesLike = int | Sequence[Any] | None


@dataclasses.dataclass(frozen=True)
class Devices:
    """Without a `mesh` it is JAX's default device alone, and arrays pass through as they are."""

    mesh: Mesh | None = None

    @classmethod
    def of(cls, devices: DevicesLike) -> Self:
        chosen = _chosen(devices)
        by_host = collections.Counter(device.process_index for device in chosen)
        is_local = set(by_host) == {jax.process_index()}
        if not is_local and (len(by_host) < jax.process_count() or len(set(by_host.values())) > 1):
            raise NnjaxError(
                f"devices: the hosts have {listing(by_host[i] for i in range(jax.process_count()))}"
                ". Use equally many on every host, or only those of this one."
            )
        if chosen == _defaults()[:1] and jax.process_count() == 1:
            return cls()
        return cls(Mesh(sorted(chosen, key=lambda device: device.process_index), (AXIS,)))

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def hosts(self) -> Hosts:
        is_alone = self.mesh is None or not self.mesh.is_multi_process
        return Hosts() if is_alone else Hosts.all()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around a run. A mesh that the caller has set would contradict this one."""
        with (
            watching_hosts(),
            contextlib.nullcontext() if self.mesh is None else jax.set_mesh(None),
        ):
            yield

    def sharding(self, axis: int | None = None) -> NamedSharding:
        """Divided along an axis, or whole on each device."""
        assert self.mesh is not None
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)
        return NamedSharding(self.mesh, spec)

    def rows_each(self, rows: int) -> int:
        return math.ceil(rows / self.count)

    def own_places(self, rows: int) -> np.ndarray:
        """The rows of a batch that this host supplies. The first stands in beyond the end."""
        places = np.arange(self.rows_each(rows) * self.count)
        return np.split(np.where(places < rows, places, 0), self.hosts.count)[self.hosts.index]

    def by_rows(self, tree: Any) -> Any:
        """In compiled code, where the devices need not divide the rows."""
        return tree if self.mesh is None else lax.with_sharding_constraint(tree, self.sharding(0))

    def whole(self, tree: Any) -> Any:
        """In compiled code: all of it on each device."""
        return tree if self.mesh is None else lax.with_sharding_constraint(tree, self.sharding())

    def copied(self, tree: Any) -> Any:
        """The first host's arrays, whole on each device."""
        if self.mesh is None:
            return tree
        return jax.tree.map(lambda x: self.put(x, self.sharding()), tree)

    def put(self, array: Any, sharding: NamedSharding) -> jax.Array:
        """The first host's array, as a global one."""
        if is_key(array):
            data = self.put(jax.random.key_data(array), self.sharding())
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        values = self.hosts.from_first(np.asarray(array))
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def fetched(self, tree: Any) -> Any:
        """NumPy arrays on every host. They are gathered one by one, to spare the devices."""

        def fetch(array: Any) -> Any:
            if is_key(array):
                data = fetch(jax.random.key_data(array))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
            is_here = not isinstance(array, jax.Array) or array.is_fully_addressable
            return np.array(array if is_here or array.is_fully_replicated else _whole(self, array))

        return tree if self.mesh is None else jax.tree.map(fetch, tree)

    def ordinary(self, tree: Any) -> Any:
        """With arrays that are tied to no device."""

        def untied(array: Any) -> Any:
            is_tied = getattr(array, "committed", False)
            return jax.device_put(self.fetched(array)) if is_tied else array

        return tree if self.mesh is None else jax.tree.map(untied, tree)


@functools.partial(jax.jit, static_argnums=0)
def _whole(devices: Devices, array: jax.Array) -> jax.Array:
    return devices.whole(array)


def size_of(tree: Any) -> int:
    """On one device, for shapes that say how they are sharded."""

    def of(x: Any) -> int:
        if isinstance(x, jax.ShapeDtypeStruct) and x.sharding is not None:
            return math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        return bytes_of(x)

    return sum(map(of, jax.tree.leaves(tree)))


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _chosen(devices: Any) -> list[Any]:
    if devices is None:
        return _defaults()
    if isinstance(devices, numbers.Real):
        require_integer("devices", devices)
        count, everywhere = int(float(devices)), jax.devices(_defaults()[0].platform)
        by_host = [
            [device for device in everywhere if device.process_index == host]
            for host in range(jax.process_count())
        ]
        if (fewest := min(map(len, by_host))) < count:
            raise NnjaxError(
                f"devices is {devices}, but JAX sees {fewest} on a host. Ask for fewer. To try "
                "several on a CPU, set the environment variable JAX_NUM_CPU_DEVICES."
            )
        return [device for own in by_host for device in own[:count]]
    listed = list(devices) if isinstance(devices, list | tuple | np.ndarray) else []
    are_devices = all(isinstance(device, jax.Device) for device in listed)
    if not (listed and are_devices and len(set(listed)) == len(listed)):
        raise NnjaxError(
            f"devices is {devices!r}. Give a number, or a list from jax.devices(), none twice."
        )
    return listed


def _defaults() -> list[Any]:
    """All, unless `jax.default_device` names one or a platform."""
    default = jax.config.values["jax_default_device"]
    return [default] if isinstance(default, jax.Device) else jax.devices(default)
