"""Choosing what trains: the parts whose gradients promise most for their bytes.

After the sparse update of Lin et al. (2022): every bias from some layer on, and whole weights or
runs of their units. Adam moves all values about equally far, so the loss falls with the sum of
their gradients' magnitudes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset
from nnjax.data.mapped import take
from nnjax.nn.model import Model
from nnjax.nn.walk import named_weights
from nnjax.optim.scaling import scaled_value_and_grad
from nnjax.patterns import matching, named_leaves
from nnjax.train.accounts import Account
from nnjax.train.budget import Choice, Planned, Planner
from nnjax.train.objective import Objective, minimized
from nnjax.train.programs import DETERMINISTIC
from nnjax.train.trainable import Trainable, with_defaults

_SCORED_EXAMPLES, _USUAL_ROWS, _TRIALS = 256, 8, 6
_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)


class _Option(NamedTuple):
    """One way to train a layer, with its `bytes` beyond those of passing gradients on."""

    kind: str
    gain: float
    bytes: float


def most_useful(
    model: Model, planner_for: Callable[[Trainable], Planner], data: Dataset, budget: int
) -> Trainable:
    unfrozen = with_defaults(None, model)
    everything = planner_for(unfrozen)
    size, parts = everything.batch.size, everything.start.step.micro_batches
    wanted = math.ceil(size / parts) if parts > 1 else _USUAL_ROWS
    counts = {choice.rows for choice in everything.choices()}
    rows = max((count for count in counts if count <= wanted), default=min(counts))

    def peak(trainable: Trainable) -> int:
        planner = planner_for(trainable)
        choices = {Choice(rows, first_members=first) for first in (0, planner.constant_members)}
        return min(Planned(planner, choice, budget).peak_bytes for choice in choices)

    if (most := peak(unfrozen)) <= budget:
        return unfrozen
    options = _options(everything, _magnitudes(everything, data), rows)
    passing = [rows * max(a.saved - a.inputs * bool(a.gradients), 0) for a in everything.accounts]
    # The accounts only rank the choices. Compiling says which of them fits.
    whole = sum(own[-1].bytes for own in options if own) + sum(passing)
    frozen = sum(account.weights for account in everything.accounts)

    def search(depths: Sequence[int]) -> dict[str, str] | None:
        low, high, best = (0.0, frozen), (whole, most), None
        for _ in range(_TRIALS):
            share = min(max((budget - low[1]) / max(high[1] - low[1], 1), 0.1), 0.9)
            allowance = low[0] + share * (high[0] - low[0])
            chosen = _best(everything.accounts, options, passing, allowance, depths)
            if (found := peak(chosen)) <= budget:
                low, best = (allowance, found), chosen
            else:
                high = allowance, found
        return best

    depths = [i for i, own in enumerate(options) if own]
    least = _best(everything.accounts, options, passing, 0, depths)
    # A deep backward pass has working memory that no account shows, and may never fit.
    while not (best := search(depths)) and len(depths) > 1 and peak(least) <= budget:
        depths = depths[len(depths) // 2 :]
    return best or least


def _magnitudes(planner: Planner, data: Dataset) -> dict[str, np.ndarray]:
    """Of the gradient over some of the examples, which takes the memory of a full backward pass."""
    objective = dataclasses.replace(planner.start.step.objective, precision="float32")
    examples, size = data.examples, planner.batch.size
    order = np.random.default_rng(0).permutation(examples.size)[: max(_SCORED_EXAMPLES, size)]
    order = np.pad(order, (0, -len(order) % size), mode="wrap")
    batches = (take(examples, rows) for rows in order.reshape(-1, size))
    each = (named_leaves(_gradient(objective, planner.start.model, batch)) for batch in batches)
    total = functools.reduce(lambda a, b: jax.tree.map(np.add, a, b), each)
    return {name: np.nan_to_num(np.abs(gradient)) for name, gradient in total.items()}


@functools.partial(jax.jit, static_argnums=0, compiler_options=DETERMINISTIC)
def _gradient(objective: Objective, model: Model, batch: Batch) -> Any:
    def loss(params: Any) -> jax.Array:
        return minimized(objective(params, model.state, batch)[0])

    return scaled_value_and_grad(loss, None)(model.params)[1]


def _options(
    planner: Planner, magnitudes: Mapping[str, np.ndarray], rows: int
) -> list[list[_Option]]:
    """For each layer, from the least to the most."""
    weights, found = named_weights(planner.start.model), list[list[_Option]]()
    for account in planner.accounts:
        own = {name: w for name, w in weights.items() if w.layer == account.layer}
        if planner.start.step.parts.names.isdisjoint(own):
            found.append([])
            continue
        held = account.masters + 2 * account.gradients + account.optimizer
        each = held / sum(magnitudes[name].size for name in own)

        def option(kind: str, arrays: Sequence[np.ndarray], input_bytes: int = 0) -> _Option:
            size = sum(array.size for array in arrays)
            return _Option(kind, sum(array.sum() for array in arrays), each * size + input_bytes)  # noqa: B023

        biases = [magnitudes[name] for name, w in own.items() if w.role == "bias"]
        products = [name for name, w in own.items() if w.output_axis is not None]
        listed = [option("biases" if biases else "none", biases)]
        if len(products) == 1:
            units = np.moveaxis(magnitudes[products[0]], own[products[0]].output_axis or 0, 0)
            sums = units.reshape(len(units), -1).sum(1)
            for count in sorted({int(share * len(units)) for share in _SHARES[:-1]} - {0}):
                start = int(np.convolve(sums, np.ones(count), "valid").argmax())
                part = [*biases, units[start : start + count]]
                listed.append(option(f"units {start}:{start + count}", part, rows * account.inputs))
        listed.append(option("all", [magnitudes[name] for name in own], rows * account.inputs))
        found.append(listed)
    return found


def _best(
    accounts: Sequence[Account],
    options: Sequence[Sequence[_Option]],
    passing: Sequence[int],
    allowance: float,
    depths: Sequence[int],
) -> dict[str, str]:
    """Each depth of the backward pass is filled greedily. The last layer's least always stays."""
    layers = [i for i, own in enumerate(options) if own]
    least = next(option for option in options[layers[-1]] if option.kind != "none")
    best = {layers[-1]: least}
    for depth in depths:
        chosen = {i: options[i][0] for i in layers if i >= depth}
        left = allowance - sum(passing[depth:]) - sum(option.bytes for option in chosen.values())
        while left >= 0 and (
            steps := [
                ((new.gain - old.gain) / (new.bytes - old.bytes), i, new)
                for i, old in chosen.items()
                for new in options[i]
                if 0 < new.bytes - old.bytes <= left
            ]
        ):
            _, i, new = max(steps)
            left, chosen[i] = left - new.bytes + chosen[i].bytes, new
        if left >= 0 and _gain(chosen) > _gain(best):
            best = chosen
    kinds = {accounts[i].layer or "*": best[i].kind if i in best else "none" for i in layers}
    # As a pattern, a layer's name also selects its namesakes inside containers.
    selected = {name for own in kinds if kinds[own] != "none" for name in matching(own, kinds)}
    return {layer: kind for layer, kind in kinds.items() if layer in selected}


def _gain(chosen: Mapping[int, _Option]) -> float:
    return sum(option.gain for option in chosen.values())
