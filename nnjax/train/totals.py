"""Adding up the metrics of many steps on the host."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.data.blocks import Block, Unfilled
from nnjax.data.dataset import Batch
from nnjax.train.objective import Metrics

Carry = TypeVar("Carry")
Totals = dict[str, float]

MOST_STEPS = 4096
_COLUMNS = ("loss", "penalty", "count", "correct", "unlabelled", "loss_scale", "skipped")
# Marks a metric that a step lacks.
_ABSENT = np.finfo(np.float32).min
_COUNTS, _MEANS = ("count", "correct", "unlabelled"), ("loss", "penalty")
_OF_EACH_OUTPUT = ("loss", "count", "correct")


def _columns(outputs: int) -> list[str]:
    own = (f"output_{i}_{name}" for i in range(outputs) for name in _OF_EACH_OUTPUT)
    return [*_COLUMNS, *own]


def run_steps(
    step: Callable[[Carry, Batch], tuple[Carry, Metrics]],
    carry: Carry,
    block: Block,
    start: Any,
    stop: Any,
    outputs: int | None,
) -> tuple[Carry, jax.Array]:
    """Run up to `MOST_STEPS` steps of a block. Their number is traced, so one program serves all.

    The metrics come back as one table, because each array fetched costs as much as a small step.
    """

    def body(
        batch_at: Callable[[jax.Array], Batch], index: jax.Array, loop: tuple[Carry, jax.Array]
    ) -> tuple[Carry, jax.Array]:
        carry, metrics = step(loop[0], batch_at(index))
        row = as_row(metrics, outputs)
        return carry, lax.dynamic_update_index_in_dim(
            loop[1], row, index - start, 0, allow_negative_indices=False
        )

    table = jnp.zeros((min(block.capacity, MOST_STEPS), len(_columns(outputs or 0))), jnp.float32)
    if not isinstance(block, Unfilled):
        return lax.fori_loop(start, stop, functools.partial(body, block.batch), (carry, table))
    short = jnp.clip(block.short_step, start, stop)
    loop = lax.fori_loop(start, short, functools.partial(body, block.batch), (carry, table))
    return lax.fori_loop(short, stop, functools.partial(body, block.short_batch), loop)


def as_row(metrics: Metrics, outputs: int | None) -> jax.Array:
    columns = _columns(outputs or 0)
    return jnp.stack([jnp.asarray(metrics.get(name, _ABSENT), jnp.float32) for name in columns])


def fetch(table: jax.Array, steps: int) -> dict[str, np.ndarray]:
    """Wait for a table from `run_steps`, and give each metric's value at every step."""
    names = _columns((table.shape[1] - len(_COLUMNS)) // len(_OF_EACH_OUTPUT))
    columns = zip(names, np.asarray(table)[:steps].T.astype(np.float64), strict=True)
    return {name: column for name, column in columns if column[0] != _ABSENT}


def added(totals: Totals, metrics: Mapping[str, np.ndarray]) -> Totals:
    sums = {name: metrics[name] for name in metrics if name.endswith(_COUNTS)}
    sums |= {
        name: metrics[name] * metrics[_count_for(name)] for name in metrics if name.endswith(_MEANS)
    }
    # Adding in order makes the totals the same however the steps were grouped.
    return {
        name: float(np.append(totals.get(name, 0.0), values).cumsum()[-1])
        for name, values in sums.items()
    }


def report(totals: Totals) -> dict[str, float]:
    names = [name for name in totals if name.endswith((*_MEANS, "correct"))]
    figures = {
        name.replace("correct", "accuracy"): totals[name] / totals[_count_for(name)]
        for name in sorted(names, key=lambda name: (_count_for(name), not name.endswith("loss")))
        if totals[_count_for(name)]
    }
    return figures | {"count": int(totals["count"]), "unlabelled": int(totals["unlabelled"])}


def _count_for(name: str) -> str:
    output, underscore, _ = name.rpartition("_")
    return f"{output}{underscore}count"
