"""What `export(learn=...)` decides before it writes any C."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from nnjax.compress.learner import learner_of_parts, select_parts
from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import Weight
from nnjax.graph.ir import flatten
from nnjax.interop.c.learning import layers, saved
from nnjax.interop.c.learning.halves import Half, cut
from nnjax.interop.c.learning.losses import Label, labels_of, loss_for
from nnjax.interop.c.learning.optimizers import BoardOptimizer, OptimizerLike
from nnjax.interop.c.lowering import LOWERINGS
from nnjax.nn.model import Model
from nnjax.nn.traversal import unwrapped_layers
from nnjax.nn.weights import named_weights
from nnjax.train.options import Trainable
from nnjax.train.step.objective import Objective


@dataclasses.dataclass(frozen=True)
class Learning:
    """A model that learns on a board, and how.

    Attributes:
        model: The `learner`, before any step.
        options: The keywords with which `make_step` takes the same steps.
        originals: Each weight as it was before any became float32, by name.
        slots: Where each trained weight lies in the arena, and in the saved bytes.
        header: The words with which the saved bytes start.
        front: The frozen layers that come first, which are lowered as any model is.
        rest: The other layers.
        scored: The same, without the last activations that the losses apply themselves.
    """

    model: Model
    options: Mapping[str, Any]
    optimizer: BoardOptimizer
    labels: tuple[Label, ...]
    originals: Mapping[str, Weight]
    slots: Mapping[str, saved.WeightSlot]
    header: np.ndarray
    front: Half
    rest: Half
    scored: Half

    @classmethod
    def of(cls, model: Model, trainable: Trainable, optimizer: OptimizerLike, loss: Any) -> Self:
        """Plan for a model without LoRA, or raise if a board cannot train those parts."""
        if model.task.delays or model.task.variables:
            raise NnjaxError("a streaming model cannot learn. Export the model that it came from.")
        own = BoardOptimizer.of(optimizer)
        with located("learn"):
            parts = select_parts(model, trainable)
        learner = learner_of_parts(model, parts)
        if learner.example != model.example:
            warnings.warn(
                "the first layer learns, so the file takes real values, and not quantised ones. To "
                "keep integer inputs, build the network as an nn.Graph.",
                stacklevel=6,
            )
        front, rest = cut(learner, parts.names, LOWERINGS)
        rest = rest._replace(graph=layers.prepared(rest.graph, parts.names))

        loss = loss_for(learner, loss)
        known = learner.task.loss_weights
        weights = known if len(known) == np.size(loss) > 1 else None
        objective = Objective.of(learner, loss, weights)
        before, after = map(unwrapped_layers, (learner.network, objective.network))
        changed = {path for path in after if after[path] != before[path]}
        if frozen := changed - rest.graph.ops.keys():
            raise NnjaxError(
                f"no weight that learns leads to {flatten(learner).ops[min(frozen)].name}. Give "
                "its output the loss none."
            )
        ops = {
            p: op.but(layer=after[p]) if p in changed else op for p, op in rest.graph.ops.items()
        }
        slots = saved.slots_of(learner, parts)
        options = {"trainable": trainable, "loss": loss, "loss_weights": weights}
        return cls(
            model=learner,
            options=options | {"optimizer": own.transformation},
            optimizer=own,
            labels=labels_of(learner, objective),
            originals={name: weight.value for name, weight in named_weights(model).items()},
            slots=slots,
            header=saved.header_of(learner, slots, own.moments),
            front=front,
            rest=rest,
            scored=rest._replace(graph=dataclasses.replace(rest.graph, ops=ops)),
        )

    @property
    def values(self) -> int:
        """How many numbers train."""
        return sum(slot.size for slot in self.slots.values())

    @property
    def saved_bytes(self) -> int:
        return int(self.header[2])
