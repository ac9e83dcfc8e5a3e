"""Choosing how a step runs: the fastest micro-batches and recomputation that fit a budget."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.data.blocks import Block, bytes_a_row
from nnjax.data.dataset import Batch, Dataset, resized
from nnjax.data.devices import Devices
from nnjax.data.feeds import ArrayFeed, Feed
from nnjax.data.mapped import any_mapped, on_host
from nnjax.errors import NnjaxError, NonFiniteError, listing
from nnjax.nn.layer import Context, with_masks
from nnjax.nn.model import Model
from nnjax.nn.structure import single_layers, subtree, undistributed
from nnjax.ops.masks import are_several, input_masks, zero_padding
from nnjax.train import staging
from nnjax.train.accounts import Account, accounts
from nnjax.train.diagnosis import ADVICE, first_nonfinite
from nnjax.train.objective import Objective
from nnjax.train.operations import operations
from nnjax.train.programs import DETERMINISTIC, Program
from nnjax.train.runner import Runner
from nnjax.train.sizes import as_size
from nnjax.train.start import Start
from nnjax.train.step import TrainState
from nnjax.train.streaming import Streaming, Waiting, received, sent_like
from nnjax.train.trainable import Trainable

# Features are stored for a whole run if they take no more than this, or than data in memory.
_MOST_FEATURE_BYTES = 2**28
# What a micro-batch costs besides its rows, in operations: a dispatch, and a pass for each weight.
_DISPATCH, _FOR_A_WEIGHT = 2e7, 100


class Choice(NamedTuple):
    """How many `first_members` of the network run only once, and how the rest take a batch."""

    rows: int
    recomputes: bool = False
    first_members: int = 0


@dataclasses.dataclass(frozen=True)
class Planner:
    """A run's step, and what each way of running it takes.

    Attributes:
        is_per_item: Whether the loss lets a batch be split.
    """

    start: Start
    trainable: Trainable
    feed: Feed
    is_per_item: bool

    @functools.cached_property
    def batch(self) -> Batch:
        return self.feed.batch_like()

    @property
    def devices(self) -> Devices:
        return self.start.step.placement.devices

    def as_it_is(self) -> "Planned":
        rows = math.ceil(self.batch.size / self.start.step.micro_batches)
        self.start.step.objective.require_batch_statistics(self.start.model, self.batch, rows)
        return Planned(self, Choice(rows, first_members=self.constant_members), None)

    def within(self, budget: int) -> "Planned":
        """Only a choice that might fit is compiled, and each miss sharpens that guess."""
        choices, surprise = sorted(self.choices(), key=self._cost), dict[Any, float]()
        for choice in choices:
            fixed, variable = self.least_bytes(choice)
            if fixed + variable * surprise.get(choice[1:], 1) <= budget:
                if (planned := Planned(self, choice, budget)).peak_bytes <= budget:
                    return planned
                surprise[choice[1:]] = (planned.peak_bytes - fixed) / variable
        fewest = min(choice.rows for choice in choices)
        ends = [
            c for c in choices if c.rows == fewest or (c.rows == self.batch.size and c.recomputes)
        ]
        ends += [
            c
            for c in choices
            if c.rows == self.batch.size and sum(self.least_bytes(c)) < budget * 2
        ]
        least = min(
            (Planned(self, c, budget) for c in dict.fromkeys(ends)), key=lambda p: p.peak_bytes
        )
        if least.peak_bytes <= budget:
            return least
        raise NnjaxError(
            f"a step cannot run in {budget:,} bytes. The smallest budget that works is "
            f"{least.peak_bytes:,} bytes ({as_size(least.peak_bytes)}). For less, train a smaller "
            'part, store frozen weights in fewer bits, or let trainable="auto" choose.'
        )

    def choices(self) -> Iterator[Choice]:
        size, step = self.batch.size, self.start.step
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
        has_stages = staging.staged(step.objective.network, 0, True) != step.objective.network
        counts = list(dict.fromkeys(math.ceil(size / count) for count in parts))
        try:
            step.objective.require_batch_statistics(self.start.model, self.batch, counts[-1])
        except NnjaxError:
            if not (counts := counts[:-1]):
                raise
        for rows in counts:
            for recomputes in {False, has_stages}:
                for first in {0, self.constant_members}:
                    yield Choice(rows, recomputes, first)

    def least_bytes(self, choice: Choice) -> tuple[int, int]:
        """No more than a step holds on a device: apart from its rows, and for them."""
        own = self.accounts
        fixed = sum(a.weights + a.masters + a.optimizer for a in own)
        fixed += sum(a.gradients for a in own) * (choice.rows < self.batch.size)
        saved = 0 if choice.recomputes else sum(a.saved for a in own) // 2
        data = bytes_a_row(self.batch_for(choice))
        rows = self.devices.rows_each(choice.rows)
        return fixed, rows * (data + max(saved, min(a.outputs for a in own)))

    def _cost(self, choice: Choice) -> tuple[bool, float]:
        """Choices that give the unplanned run's result come first."""
        parts, weights = (
            math.ceil(self.batch.size / choice.rows),
            sum(a.weights for a in self.accounts),
        )
        work = (
            self.operations
            * (4 / 3 if choice.recomputes else 1)
            * (0.5 if choice.first_members else 1)
        )
        return parts > 1 and bool(self.mixing_rows), work + parts * (
            _DISPATCH + _FOR_A_WEIGHT * weights / 4
        )

    @functools.cached_property
    def accounts(self) -> list[Account]:
        return accounts(self.start, self.batch)

    @functools.cached_property
    def operations(self) -> int:
        return operations(self.start.step.gradients, self.start.shapes, self.batch)

    @functools.cached_property
    def mixing_rows(self) -> list[str]:
        """The layers whose result depends on the rows that they see together, or may."""
        return [
            "/".join(path) or layer._default_name()
            for path, layer in single_layers(self.start.step.objective.network)
            if staging.uses_batch_statistics(undistributed(layer))
            or (not undistributed(layer)._is_built_in() and subtree(self.start.model.state, path))
        ]

    @functools.cached_property
    def constant_members(self) -> int:
        """How many first members are worth running once for all examples."""
        step = self.start.step
        first = staging.constant_members(step.objective.network, step.parts.names)
        if not first or not isinstance(self.feed, ArrayFeed):
            return 0
        (x,), _, mask, _ = shapes = self.batch_for(Choice(1, first_members=first))
        if not hasattr(x, "shape") or are_several(mask):
            return 0
        examples = self.feed.first.examples
        in_memory = 0 if any_mapped(examples) else bytes_a_row(self.batch)
        most = max(_MOST_FEATURE_BYTES / examples.size, in_memory)
        return first if bytes_a_row(shapes) <= most else 0

    def batch_for(self, choice: Choice) -> Batch:
        if not choice.first_members:
            return self.batch
        static = self.start.step.objective, choice.first_members
        x, mask = _compiled_features.eval_shape(static, self.start.shapes.model, self.batch)
        return self.batch._replace(inputs=(x,), mask=mask)


@dataclasses.dataclass(frozen=True)
class Planned:
    """One way to run a step."""

    planner: Planner
    choice: Choice
    budget: int | None

    @property
    def start(self) -> Start:
        return self.planner.start

    @property
    def first_members(self) -> int:
        return self.choice.first_members

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.planner.batch.size / self.choice.rows)

    @functools.cached_property
    def batch(self) -> Batch:
        return self.planner.batch_for(self.choice)

    @functools.cached_property
    def block(self) -> Block:
        return self.planner.feed.block_like(self.batch)

    @functools.cached_property
    def runner(self) -> Runner:
        step = self.start.step
        network = staging.staged(step.objective.network, self.first_members, self.choice.recomputes)
        step = dataclasses.replace(
            step, objective=dataclasses.replace(step.objective, network=network)
        )
        if self.budget is None:
            return Runner(step)
        step = dataclasses.replace(step, micro_batches=1)
        rows, recomputes, _ = self.choice
        return Streaming(step, rows, self.micro_batches > 1, bytes_a_row(self.batch), recomputes)

    @functools.cached_property
    def peak_bytes(self) -> int:
        state = self.start.shapes
        peak = self.runner.peak_bytes(state, self.batch, self.block)
        if self.first_members and self.budget is not None:
            # The features and the validation still take the whole network.
            rows = sent_like(resized(self.planner.batch, self.choice.rows), self.planner.devices)
            peak = max(peak, Program(_scored).held_bytes(self.start.step.objective, state, rows))
        return peak

    @property
    def caveats(self) -> list[str]:
        if self.micro_batches == self.start.step.micro_batches or self.budget is None:
            return []
        return [
            f"to fit the budget, {listing(names)} take their statistics from {self.choice.rows} "
            f"rows at a time, and not {self.planner.batch.size}, so the result differs."
            for names in [self.planner.mixing_rows]
            if names
        ]

    def features(self, dataset: Dataset, model: Model) -> Dataset:
        """The data set with the output of the first members in place of its inputs."""
        examples, rows, devices = on_host(dataset.examples), self.choice.rows, self.planner.devices
        static, pieces = (self.start.step.objective, self.first_members), []
        for start in range(0, examples.size, rows):
            waiting = Waiting(
                examples, np.minimum(start + np.arange(rows), examples.size - 1), None
            )
            found = _compiled_features(static, model, waiting.sent(np.arange(rows), devices))
            pieces.append(jax.device_get(devices.fetched(found)))
            if not np.isfinite(pieces[-1][0]).all():
                culprit = first_nonfinite(devices.ordinary(model), waiting.taken(slice(None)))
                raise NonFiniteError(f"{dataset.name}: {culprit} is not finite. {ADVICE}")
        x, mask = jax.tree.map(lambda *parts: np.concatenate(parts)[: examples.size], *pieces)
        return Dataset(examples._replace(inputs=(x,), mask=mask), dataset.name)


@functools.partial(jax.jit, static_argnums=0, compiler_options=DETERMINISTIC)
def _compiled_features(static: tuple[Objective, int], model: Model, sent: Any) -> Any:
    batch = received(sent)
    (objective, first), masks = static, input_masks(batch.inputs, batch.mask)
    ctx = with_masks(Context(precision=objective.precision), masks)
    inputs = zero_padding(batch.inputs, masks)
    x, masks = staging.features(objective.network, first, model.params, model.state, inputs, ctx)
    return zero_padding(x, masks), masks


def _scored(objective: Objective, state: TrainState, sent: Any) -> Any:
    return objective(state.model.params, state.model.state, received(sent))[0]
