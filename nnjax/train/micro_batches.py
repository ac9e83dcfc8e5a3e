"""Taking a batch's gradient in parts, to hold fewer activations at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from nnjax.data.dataset import Batch
from nnjax.nn.layer import Params, State
from nnjax.train.objective import Metrics

_MEANS = ("loss", "objective", "penalty")


class Result(NamedTuple):
    """Of a backward pass, or summed over several."""

    grads: Params
    metrics: Metrics
    state: State


Gradients = Callable[[State, Batch, jax.Array], Result]


def in_parts(gradients: Gradients, parts: int) -> Gradients:
    def of_batch(state: State, batch: Batch, key: jax.Array) -> Result:
        size = math.ceil(batch.size / parts)

        def add(sums: Result, part: jax.Array) -> tuple[Result, None]:
            taken = rows_of(batch, part * size + jnp.arange(size))
            return added(
                sums, gradients(sums.state, taken, jax.random.fold_in(key, part)), taken
            ), None

        like = jax.eval_shape(gradients, state, rows_of(batch, jnp.arange(size)), key)
        return mean(
            lax.scan(add, nothing(like, state), jnp.arange(math.ceil(batch.size / size)))[0]
        )

    return of_batch


def rows_of(batch: Batch, indices: jax.Array) -> Batch:
    """Those beyond its end are filler."""

    def of(x: Any) -> jax.Array:
        sharding = jax.typeof(x).sharding
        if not any(sharding.spec):
            return jnp.take(x, indices, 0, mode="clip")
        # Under explicit axes a part lies as its batch does, if the devices divide it.
        rows, *others = sharding.spec
        devices = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(rows))
        spec = PartitionSpec(None if len(indices) % devices else rows, *others)
        return x.at[indices].get(mode="clip", out_sharding=sharding.update(spec=spec))

    real = jnp.ones(batch.size, bool) if batch.rows is None else batch.rows
    taken = jax.tree.map(of, batch._replace(rows=real))
    return taken._replace(rows=taken.rows & (indices < batch.size))


def nothing(like: Result, state: State) -> Result:
    return jax.tree.map(jnp.zeros_like, like)._replace(state=state)


def added(sums: Result, part: Result, batch: Batch) -> Result:
    """A part weighs as many items as it counts, so that the sum gives the whole batch's mean."""
    grads, metrics = jax.tree.map(jnp.add, sums[:2], _times(part.metrics["count"], part)[:2])
    state = jax.tree.map(lambda *both: jnp.where(batch.rows.any(), *both), part.state, sums.state)
    return Result(grads, metrics, state)


def mean(sums: Result) -> Result:
    return _times(1 / jnp.maximum(sums.metrics["count"], 1), sums)


def _times(factor: jax.Array, result: Result) -> Result:
    grads, metrics, state = result
    means = {name: value * factor for name, value in metrics.items() if name.endswith(_MEANS)}
    return Result(jax.tree.map(lambda g: g * factor, grads), metrics | means, state)
