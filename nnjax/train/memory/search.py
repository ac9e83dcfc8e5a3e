"""Searching for the fastest micro-batches and recomputation that fit a memory budget."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset, resized
from nnjax.data.feed import Feed
from nnjax.data.feed.arrays import ArrayFeed
from nnjax.data.feed.blocks import Block, bytes_per_row
from nnjax.data.mapped import any_mapped, on_host
from nnjax.distributed.devices import Devices
from nnjax.errors import NnjaxError, listing
from nnjax.jit_cache import jit_cache
from nnjax.nn.layer import Context, Layer, Params, State, layer_name, traits, with_masks
from nnjax.nn.model import Model
from nnjax.nn.remat import has_user_container, members_of, run_prefix, segmented
from nnjax.nn.traversal import leaf_layers, unwrap_time
from nnjax.ops.masks import are_several, input_masks, zero_padding
from nnjax.patterns import subtree
from nnjax.train.loop.nonfinite import nonfinite_error
from nnjax.train.loop.runner import DETERMINISTIC, JitProgram, Runner, data_key
from nnjax.train.make_step import StepSetup
from nnjax.train.memory.estimate import LayerMemory, count_operations, estimate_layers, format_bytes
from nnjax.train.memory.streaming import HostBatch, StreamingRunner, received, sent_like
from nnjax.train.options import Trainable
from nnjax.train.step.objective import Objective
from nnjax.train.step.step import TrainState

# Cached features may take this many bytes, or as many as the data already takes in memory.
_MAX_FEATURE_BYTES = 2**28
# What a micro-batch costs besides its rows, in operations: a dispatch, and a pass for each weight.
_DISPATCH, _FOR_A_WEIGHT = 2e7, 100


class Strategy(NamedTuple):
    """How a step is run.

    Attributes:
        rows: The size of a micro-batch.
        recomputes: Whether the backward pass recomputes activations, as with `jax.checkpoint`.
        cached_layers: How many frozen first members of the network run only once, their outputs
            being stored as features.
    """

    rows: int
    recomputes: bool = False
    cached_layers: int = 0


class _Prefix(NamedTuple):
    """The first `members` of a network."""

    network: Layer
    members: int
    precision: str


@dataclasses.dataclass(frozen=True)
class Planner:
    """Lists the strategies for running a step, and picks one.

    Attributes:
        is_per_item: Whether the loss lets a batch be split.
    """

    setup: StepSetup
    trainable: Trainable
    feed: Feed
    is_per_item: bool

    @functools.cached_property
    def batch(self) -> Batch:
        return self.feed.batch_like()

    @property
    def devices(self) -> Devices:
        return self.setup.step.placement.devices

    def without_budget(self) -> "PlannedStep":
        rows = math.ceil(self.batch.size / self.setup.step.micro_batches)
        self.setup.step.objective.require_batch_statistics(self.setup.model, self.batch, rows)
        return PlannedStep(self, Strategy(rows, cached_layers=self.cacheable_layers), None)

    def within(self, budget: int) -> "PlannedStep":
        """Pick the cheapest strategy that fits the budget.

        Only a strategy that might fit is compiled. Each miss corrects the next estimate.
        """
        strategies, correction = sorted(self.strategies(), key=self._cost), dict[Any, float]()
        for strategy in strategies:
            fixed, variable = self.least_bytes(strategy)
            if fixed + variable * correction.get(strategy[1:], 1) <= budget:
                if (planned := PlannedStep(self, strategy, budget)).peak_bytes <= budget:
                    return planned
                correction[strategy[1:]] = (planned.peak_bytes - fixed) / variable
        # The estimates ruled all out. Compile the likeliest to be smallest, to name what works.
        fewest = min(strategy.rows for strategy in strategies)
        whole = [s for s in strategies if s.rows == self.batch.size]
        small = [s for s in strategies if s.rows == fewest or (s in whole and s.recomputes)]
        small += [s for s in whole if sum(self.least_bytes(s)) < budget * 2]
        candidates = (PlannedStep(self, strategy, budget) for strategy in dict.fromkeys(small))
        least = min(candidates, key=lambda planned: planned.peak_bytes)
        if least.peak_bytes <= budget:
            return least
        raise NnjaxError(
            f"a step cannot run in {budget:,} bytes. The smallest budget that works is "
            f"{least.peak_bytes:,} bytes ({format_bytes(least.peak_bytes)}). For less, train a "
            'smaller part, store frozen weights in fewer bits, or let trainable="auto" choose.'
        )

    def strategies(self) -> Iterator[Strategy]:
        """List the strategies that the loss, the optimiser and the layers allow."""
        size, step = self.batch.size, self.setup.step
        is_whole = step.optimizer.takes_whole_batch
        if is_whole and step.micro_batches > 1:
            raise NnjaxError(
                "under a budget, an optimizer that runs the batch again, such as a line search, "
                "cannot take it in parts. "
                "Leave micro_batches out, and use a smaller batch_size."
            )
        splits = self.is_per_item and len(step.objective.terms) == 1 and not is_whole
        parts = [2**i for i in range(size.bit_length() + 1)] if splits else [1]
        parts = parts if step.micro_batches == 1 else [step.micro_batches]
        network = step.objective.network
        can_recompute = segmented(network, 0, _segment_length) != network
        counts = list(dict.fromkeys(math.ceil(size / count) for count in parts))
        try:
            step.objective.require_batch_statistics(self.setup.model, self.batch, counts[-1])
        except NnjaxError:
            if not (counts := counts[:-1]):
                raise
        for rows in counts:
            for recomputes in {False, can_recompute}:
                for cached in {0, self.cacheable_layers}:
                    yield Strategy(rows, recomputes, cached)

    def least_bytes(self, strategy: Strategy) -> tuple[int, int]:
        """A lower bound on a step's memory: its fixed part, and the part for its rows."""
        own = self.estimates
        fixed = sum(a.weights + a.masters + a.optimizer for a in own)
        fixed += sum(a.gradients for a in own) * (strategy.rows < self.batch.size)
        saved = 0 if strategy.recomputes else sum(a.saved for a in own) // 2
        data = bytes_per_row(self.batch_for(strategy))
        rows = self.devices.rows_per_device(strategy.rows)
        return fixed, rows * (data + max(saved, min(a.outputs for a in own)))

    def _cost(self, strategy: Strategy) -> tuple[bool, float]:
        """A sort key: strategies that leave the result unchanged first, and then the fastest."""
        parts = math.ceil(self.batch.size / strategy.rows)
        work = self.operations * (4 / 3 if strategy.recomputes else 1)
        work *= 0.5 if strategy.cached_layers else 1
        overhead = _DISPATCH + _FOR_A_WEIGHT * sum(a.weights for a in self.estimates) / 4
        return parts > 1 and bool(self.batch_dependent_layers), work + parts * overhead

    @functools.cached_property
    def estimates(self) -> list[LayerMemory]:
        return estimate_layers(self.setup, self.batch)

    @functools.cached_property
    def operations(self) -> int:
        return count_operations(self.setup.step.gradients, self.setup.shapes, self.batch)

    @functools.cached_property
    def batch_dependent_layers(self) -> list[str]:
        """The layers whose result depends on the rows that they see together, or may."""
        return [
            layer_name(layer, path)
            for path, layer in leaf_layers(self.setup.step.objective.network)
            if traits(layer).uses_batch_statistics
            or (not traits(layer).is_built_in and subtree(self.setup.model.state, path))
        ]

    @functools.cached_property
    def cacheable_layers(self) -> int:
        """How many first members are worth running only once for all examples."""
        step = self.setup.step
        first = _constant_prefix(step.objective.network, step.parts.names)
        if not first or not isinstance(self.feed, ArrayFeed):
            return 0
        (x,), _, mask, *_ = shapes = self.batch_for(Strategy(1, cached_layers=first))
        if not hasattr(x, "shape") or are_several(mask):
            return 0
        examples = self.feed.first.examples
        in_memory = 0 if any_mapped(examples) else bytes_per_row(self.batch)
        most = max(_MAX_FEATURE_BYTES / examples.size, in_memory)
        return first if bytes_per_row(shapes) <= most else 0

    def batch_for(self, strategy: Strategy) -> Batch:
        """The shapes of a batch, whose inputs are features if the strategy caches layers."""
        if not strategy.cached_layers:
            return self.batch
        prefix, model = self.prefix(strategy), self.setup.shapes.model
        features = _compiled_features(prefix, data_key(self.feed))
        x, mask = features.eval_shape(prefix, model.params, model.state, self.batch)
        return self.batch._replace(inputs=(x,), mask=mask)

    def prefix(self, strategy: Strategy) -> _Prefix:
        objective = self.setup.step.objective
        return _Prefix(objective.network, strategy.cached_layers, objective.precision)


@dataclasses.dataclass(frozen=True)
class PlannedStep:
    """A step with its strategy, from which its runner and its peak memory follow."""

    planner: Planner
    strategy: Strategy
    budget: int | None

    @property
    def setup(self) -> StepSetup:
        return self.planner.setup

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.planner.batch.size / self.strategy.rows)

    @functools.cached_property
    def batch(self) -> Batch:
        return self.planner.batch_for(self.strategy)

    @functools.cached_property
    def block(self) -> Block:
        return self.planner.feed.block_like(self.batch)

    @functools.cached_property
    def runner(self) -> Runner:
        step, (rows, recomputes, cached) = self.setup.step, self.strategy
        network = segmented(step.objective.network, cached, _segment_length if recomputes else None)
        objective = dataclasses.replace(step.objective, network=network)
        step = dataclasses.replace(step, objective=objective)
        data = data_key(self.planner.feed)
        if self.budget is None:
            return Runner(step, data)
        step = dataclasses.replace(step, micro_batches=1)
        splits, row_bytes = self.micro_batches > 1, bytes_per_row(self.batch)
        return StreamingRunner(step, data, rows, splits, row_bytes, recomputes)

    @functools.cached_property
    def peak_bytes(self) -> int:
        state = self.setup.shapes
        peak = self.runner.peak_bytes(state, self.batch, self.block)
        if not self.strategy.cached_layers or self.budget is None:
            return peak
        # Computing the features, and validation, still run the whole network.
        rows = sent_like(resized(self.planner.batch, self.strategy.rows), self.planner.devices)
        return max(peak, JitProgram(_scored).memory_bytes(self.setup.step.objective, state, rows))

    @property
    def caveats(self) -> list[str]:
        """Warnings about how the strategy changes the result."""
        is_split = self.budget is not None and self.micro_batches != self.setup.step.micro_batches
        if not is_split or not (names := self.planner.batch_dependent_layers):
            return []
        return [
            f"to fit the budget, {listing(names)} take their statistics from {self.strategy.rows} "
            f"rows at a time, and not {self.planner.batch.size}, so the result differs."
        ]

    def features(self, dataset: Dataset, model: Model) -> Dataset:
        """Replace the data set's inputs by the output of the cached layers."""
        examples, devices = on_host(dataset.examples), self.planner.devices
        places = np.arange(self.strategy.rows)
        prefix, pieces = self.planner.prefix(self.strategy), []
        features = _compiled_features(prefix, data_key(self.planner.feed))
        for start in range(0, examples.size, len(places)):
            batch = HostBatch(examples, np.minimum(start + places, examples.size - 1), None)
            found = features(prefix, model.params, model.state, batch.sent(places, devices))
            pieces.append(jax.device_get(devices.to_numpy(found)))
            if not np.isfinite(pieces[-1][0]).all():
                model = devices.uncommit(model)
                raise nonfinite_error(dataset.name, model, batch.take(places), "an output")
        x, mask = jax.tree.map(lambda *parts: np.concatenate(parts)[: examples.size], *pieces)
        return Dataset(examples._replace(inputs=(x,), mask=mask), dataset.name)


@jit_cache(static_argnums=0, compiler_options=DETERMINISTIC)
def _compiled_features(prefix: _Prefix, params: Params, state: State, sent: Any) -> Any:
    batch = received(sent)
    masks = input_masks(batch.inputs, batch.mask)
    ctx = with_masks(Context(precision=prefix.precision), masks)
    inputs = zero_padding(batch.inputs, masks)
    x, masks = run_prefix(prefix.network, prefix.members, params, state, inputs, ctx)
    return zero_padding(x, masks), masks


def _scored(objective: Objective, state: TrainState, sent: Any) -> Any:
    return objective(state.model.params, state.model.state, received(sent))[0]


def _segment_length(layers: int) -> int:
    """Checkpoint every sqrt(n) layers, which minimises saved activations, and at least once."""
    return min(math.isqrt(layers - 1) + 1, max(layers - 1, 1))


def _constant_prefix(network: Layer, trains: Collection[str]) -> int:
    """Count the first members that are frozen and deterministic, and pass on only one output."""
    trained = {name.partition("/")[0] for name in trains}
    best, has_weights = 0, False
    for count, member in enumerate(members_of(network)[:-1], 1):
        layers = [unwrap_time(layer) for _, layer in leaf_layers(member.layer)]
        is_deterministic = all(traits(layer).is_deterministic for layer in layers)
        if member.owner in trained or not is_deterministic or has_user_container(member.layer):
            break
        has_weights |= any(layer.weight_roles() for layer in layers)
        if has_weights and member.is_cut:
            best = count
    return best
