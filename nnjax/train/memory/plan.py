"""`plan`: the memory and the work that a run will need, found before it starts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import optax

from nnjax.data.feed.blocks import bytes_per_row
from nnjax.display import DisplayTable, Tabular, printable
from nnjax.distributed.devices import DevicesLike, bytes_per_device
from nnjax.nn.layer import layer_name, traits
from nnjax.nn.model import Model
from nnjax.nn.remat import members_of
from nnjax.nn.traversal import leaf_layers
from nnjax.train.datasets import PreparedData
from nnjax.train.make_step import StepSetup
from nnjax.train.memory.auto_trainable import choose_trainable
from nnjax.train.memory.estimate import count_operations, format_bytes
from nnjax.train.memory.search import PlannedStep, Planner
from nnjax.train.options import FitOptions, LossLike, Trainable
from nnjax.train.step.objective import per_item_loss_error
from nnjax.train.step.step import Placement
from nnjax.train.step.trainable import with_defaults

_PARTS = ("weights", "masters", "gradients", "optimizer", "activations")


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Tabular):
    """The result of `plan`, which prints as a table. With several devices, bytes are per device.

    Attributes:
        peak_bytes: All that one step holds on the device, its rows of data included, as XLA
            compiles it. Buffers are reused within a step, so this is not the sum of the parts.
        budget: The budget in bytes, if one was given.
        layers: For each `layer`, the bytes of its `weights` (with its state), `masters`,
            `gradients`, `optimizer` slots, and the `activations` that it saves from a micro-batch.
        data_bytes: The size of the rows that are on the device at one time.
        held_data_bytes: The size of the other data that waits on the device. Under a budget, 0.
        operations: The multiplications and additions in a step's matmuls and convolutions.
        micro_batches: How many parts a batch is taken in.
        recomputes: Whether the backward pass computes activations again, and keeps few.
        computed_once: The frozen layers that run once for the whole run.
        trainable: The `trainable` option as given, or what `auto` chose.
        notes: Warnings of how the result will differ from that of a run without a budget.
        devices: The number of devices that share a batch.
    """

    peak_bytes: int
    budget: int | None
    layers: tuple[dict[str, Any], ...]
    data_bytes: int
    held_data_bytes: int
    operations: int
    micro_batches: int
    recomputes: bool
    computed_once: tuple[str, ...]
    trainable: Trainable
    notes: tuple[str, ...]
    devices: int = 1

    @classmethod
    def of(cls, planned: PlannedStep) -> Self:
        planner, step = planned.planner, planned.runner.step
        rows = planner.devices.rows_per_device(planned.strategy.rows)
        network = planned.setup.step.objective.network
        layers = (
            {"layer": a.layer or layer_name(network)}
            | dict(zip(_PARTS, (*a[1:5], rows * a.saved), strict=True))
            for a in planner.estimates
        )
        notes = planned.caveats
        splits = planned.budget and planned.micro_batches > planned.setup.step.micro_batches
        if splits and any(traits(layer).is_random for _, layer in leaf_layers(network)):
            notes.append("dropout draws other masks for micro-batches than for a whole batch.")
        sent = rows if planned.budget else planner.devices.rows_per_device(planned.batch.size)
        return cls(
            planned.peak_bytes,
            planned.budget,
            tuple(layers),
            bytes_per_row(planned.batch) * sent,
            0 if planned.budget else bytes_per_device(planned.block),
            count_operations(step.gradients, planned.setup.shapes, planned.batch),
            planned.micro_batches,
            planned.strategy.recomputes,
            tuple(member.name for member in members_of(network)[: planned.strategy.cached_layers]),
            planner.trainable,
            tuple(notes),
            planner.devices.count,
        )

    @property
    def totals(self) -> dict[str, int]:
        """The bytes in `layers`, summed for each kind."""
        return {part: sum(layer[part] for layer in self.layers) for part in _PARTS}

    @property
    def summary(self) -> str:
        """The peak memory and the chosen strategy, in words."""
        how = [
            f"on each of {self.devices} devices" * (self.devices > 1),
            f"in {self.micro_batches} micro-batches" * (self.micro_batches > 1),
            "with recomputation" * self.recomputes,
            *(f"with the layers up to {last} run once" for last in self.computed_once[-1:]),
        ]
        of = f" of {format_bytes(self.budget)}" if self.budget else ""
        first = ", ".join(filter(None, [f"a step holds {format_bytes(self.peak_bytes)}{of}", *how]))
        kinds = self.trainable.items() if isinstance(self.trainable, Mapping) else ()
        trains = ", ".join(f"{layer} = {kind}" for layer, kind in kinds) or self.trainable
        return "\n".join(map(printable, [first, f"what trains: {trains}", *self.notes]))

    def _table(self) -> DisplayTable:
        held = f", and {self.held_data_bytes:,} for the whole run" * bool(self.held_data_bytes)
        data = f"data: {self.data_bytes:,} bytes a step{held}"
        notes = [data, f"operations: {self.operations:,}", *self.summary.splitlines()]
        total = {"layer": "all", **self.totals}
        return DisplayTable(self.layers, words=1, total=total, notes=notes)


def plan(
    model: Model,
    data: Any,
    *,
    loss: LossLike,
    optimizer: optax.GradientTransformation,
    loss_weights: Sequence[float] | None = None,
    batch_size: int = 32,
    drop_last: bool = False,
    validation: Any = None,
    shuffle: bool = True,
    seed: int = 0,
    budget: int | str | None = None,
    devices: DevicesLike = None,
    shard_optimizer: bool = False,
    **options: Any,
) -> Plan:
    """Report the memory and work of a `fit` step with the same arguments, without running one.

    >>> import numpy as np
    >>> from nnjax import nn
    >>> x = np.zeros((64, 100))
    >>> model = Model.create(nn.FullyConnected(100), x)
    >>> plan(model, (x, x), loss="mse", optimizer=optax.sgd(0.1), trainable="biases").totals
    {'weights': 40400, 'masters': 0, 'gradients': 400, 'optimizer': 0, 'activations': 0}
    """
    return make_plan(model, data, FitOptions.from_arguments(locals(), **options))


def make_plan(model: Model, data: Any, options: FitOptions) -> Plan:
    """Do the work of `plan`."""
    placement = Placement.of(options)
    with placement.devices.in_use():
        prepared = PreparedData(model, data, options, placement)
        # Only "auto" reads the weights and state, and so needs them fitted.
        model = prepared.standardized_model() if options.trainable == "auto" else prepared.model
        return Plan.of(choose_strategy(model, prepared))


def choose_strategy(model: Model, data: PreparedData) -> PlannedStep:
    """Decide what trains and how a step runs, within the budget if there is one."""
    options, budget = data.options, data.options.budget_bytes
    if options.micro_batches != 1 and not data.has_loss_per_item:
        raise per_item_loss_error("micro-batches")

    def planner_for(trainable: Trainable) -> Planner:
        own = options.but(trainable=trainable)
        setup = StepSetup.of(model, own, data.placement, data.class_weights)
        setup.step.require_usable_weights(data.feed.first.examples)
        return Planner(setup, trainable, data.feed, bool(budget and data.has_loss_per_item))

    trainable = with_defaults(options.trainable, model)
    if budget is not None and trainable == "auto":
        trainable = choose_trainable(model, planner_for, data.feed.first, budget)
    planner = planner_for(trainable)
    planned = planner.without_budget() if budget is None else planner.within(budget)
    data.require_in_range(planned.setup.model)
    return planned
