"""What a run will need, before it starts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import optax

from nnjax.data.blocks import bytes_a_row
from nnjax.data.devices import DevicesLike, size_of
from nnjax.errors import require_choice
from nnjax.nn.model import Model
from nnjax.nn.structure import single_layers, undistributed
from nnjax.tables import Table, Tabular, printable
from nnjax.train.budget import Planned
from nnjax.train.objective import LossLike
from nnjax.train.operations import operations
from nnjax.train.placement import Placement
from nnjax.train.setting import Batching, Setting
from nnjax.train.sizes import as_size
from nnjax.train.staging import is_random
from nnjax.train.trainable import Trainable

_PARTS = ("weights", "masters", "gradients", "optimizer", "activations")
_OF_A_STEP = (
    *("precision", "trainable", "micro_batches"),
    *("regularizer", "weight_decay", "bias_decay", "clip_norm"),
)
_NOT_OF_A_STEP = (
    *("epochs", "patience", "min_delta", "keep_best", "monitor", "monitor_from"),
    *("checkpoints", "checkpoint_every", "keep_checkpoints", "resume"),
    *("progress", "on_progress", "tensorboard"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Tabular):
    """What `plan` gives. It prints as a table. On several devices, bytes are those of each one.

    Attributes:
        peak_bytes: All that one step holds on the device, its rows of data included, as XLA
            compiles it. Buffers are reused within a step, so this is not the sum of the parts.
        budget: In bytes, if one was given.
        layers: For each `layer`, the bytes of its `weights` (with its state), `masters`,
            `gradients`, `optimizer` slots, and the `activations` that it saves from a micro-batch.
        data_bytes: Those of the rows on the device at one time.
        held_data_bytes: Those of the data that waits on the device besides. Under a budget, 0.
        operations: The multiplications and additions of a step's products.
        micro_batches: How many parts a batch is taken in.
        recomputes: Whether the backward pass computes activations again, and keeps few.
        computed_once: The frozen layers that run once for the whole run.
        trainable: As given, or as `auto` chose it.
        notes: Where the result differs from that of an unplanned run.
        devices: How many share a batch.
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
    def of(cls, planned: Planned) -> Self:
        planner, step = planned.planner, planned.runner.step
        rows, whole = map(planner.devices.rows_each, (planned.choice.rows, planned.batch.size))
        network = planned.start.step.objective.network
        layers = (
            {"layer": a.layer or network._default_name()}
            | dict(zip(_PARTS, (*a[1:5], rows * a.saved), strict=True))
            for a in planner.accounts
        )
        notes = planned.caveats
        splits = planned.budget and planned.micro_batches > planned.start.step.micro_batches
        if splits and any(is_random(undistributed(layer)) for _, layer in single_layers(network)):
            notes.append("dropout draws other masks for micro-batches than for a whole batch.")
        row_bytes = bytes_a_row(planned.batch)
        return cls(
            planned.peak_bytes,
            planned.budget,
            tuple(layers),
            row_bytes * (rows if planned.budget else whole),
            0 if planned.budget else size_of(planned.block),
            operations(step.gradients, planned.start.shapes, planned.batch),
            planned.micro_batches,
            planned.choice.recomputes,
            tuple(network._chain())[: planned.first_members],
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
        """The peak and what was chosen, in words."""
        how = [
            f"on each of {self.devices} devices" * (self.devices > 1),
            f"in {self.micro_batches} micro-batches" * (self.micro_batches > 1),
            "with recomputation" * self.recomputes,
            f"with the layers up to {self.computed_once[-1]} run once"
            if self.computed_once
            else "",
        ]
        of = f" of {as_size(self.budget)}" if self.budget else ""
        first = ", ".join(filter(None, [f"a step holds {as_size(self.peak_bytes)}{of}", *how]))
        kinds = self.trainable.items() if isinstance(self.trainable, Mapping) else ()
        trains = ", ".join(f"{layer} = {kind}" for layer, kind in kinds) or self.trainable
        return "\n".join(map(printable, [first, f"what trains: {trains}", *self.notes]))

    def _table(self) -> Table:
        held = f", and {self.held_data_bytes:,} for the whole run" * bool(self.held_data_bytes)
        data = f"data: {self.data_bytes:,} bytes a step{held}"
        notes = [data, f"operations: {self.operations:,}", *self.summary.splitlines()]
        return Table(self.layers, words=1, total={"layer": "all", **self.totals}, notes=notes)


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
    """What `fit` would hold and do in a step, given the same arguments. No step is run.

    >>> import numpy as np
    >>> from nnjax import nn
    >>> x = np.zeros((64, 100))
    >>> model = Model.create(nn.FullyConnected(100), x)
    >>> plan(model, (x, x), loss="mse", optimizer=optax.sgd(0.1), trainable="biases").totals
    {'weights': 40400, 'masters': 0, 'gradients': 400, 'optimizer': 0, 'activations': 0}
    """
    for key in options:
        require_choice("argument", key, (*_OF_A_STEP, *_NOT_OF_A_STEP))
    batching = Batching(batch_size, drop_last, shuffle, seed)
    placement = Placement.of(devices, shard_optimizer)
    with placement.devices.in_use():
        setting = Setting(model, data, validation, loss, loss_weights, batching, budget, placement)
        # Only this choice depends on values.
        model = setting.standardized() if options.get("trainable") == "auto" else setting.model
        options = {key: value for key, value in options.items() if key not in _NOT_OF_A_STEP}
        return Plan.of(setting.planned(model, optimizer=optimizer, **options))
