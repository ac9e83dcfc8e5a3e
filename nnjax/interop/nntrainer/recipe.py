"""What an .ini says about training, as arguments of `fit`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import is_encoded, widened
from nnjax.interop.nntrainer.blueprint import Blueprint
from nnjax.interop.nntrainer.optimizers import Optimizer
from nnjax.interop.nntrainer.section import Section
from nnjax.interop.nntrainer.slots import Slot
from nnjax.interop.nntrainer.syntax import Sections
from nnjax.interop.nntrainer.translation import NETWORK_KEYS
from nnjax.nn.layer import Params
from nnjax.nn.model import Model
from nnjax.nn.walk import named_weights
from nnjax.optim.scaling import LARGEST_SCALE
from nnjax.patterns import named_leaves
from nnjax.train.rules import Penalty

_LEAST_LIMIT = 1e-6
_NO_LIMIT = 1e30
# Whatever these keys say, the model is this.
_DISCARDED = {"type": "neuralnetwork", "tensor_type": "nchw", "tensor_format": "nchw"}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The training keys of [model], and the optimiser.

    Attributes:
        slots: The params, each with the decay and the clipping limit that are in effect.
    """

    optimizer: Optimizer
    slots: tuple[Slot, ...]
    compute: str
    epochs: int
    batch_size: int
    loss_scale: float
    continue_train: bool
    save_path: str | None
    save_best_path: str | None

    @classmethod
    def of(cls, sections: Sections, blueprint: Blueprint, notes: list[str]) -> Self:
        model = Section("model", sections.get("model", {}), notes)
        optimizer = Optimizer.of(sections, model)
        with model.checked():
            model.accept(*NETWORK_KEYS, "memory_optimization", "fsu", "fsu_path", "fsu_lookahead")
            for key, usual in _DISCARDED.items():
                if model.text(key, usual).lower() != usual:
                    model.ignore(key, because="NNTrainer does too")
            loss_scale = model.rounded("loss_scale", 1.0)
            if not loss_scale:
                raise NnjaxError("loss_scale is 0. Give a positive number, such as 1024.")
            return cls(
                optimizer,
                _in_effect(blueprint, optimizer, model),
                blueprint.compute,
                model.integer("epochs", 1),
                model.integer("batch_size", 1),
                min(loss_scale, LARGEST_SCALE),
                model.flag("continue_train"),
                model.text("save_path", None),
                model.text("save_best_path", None),
            )

    def step_options(self, model: Model) -> dict[str, Any]:
        """The arguments of `make_step`, but for the loss."""
        weights = named_weights(model)

        def table(value: Callable[[Slot], Any], role: str | None = None) -> Any:
            slots = (s for s in self.slots if role in (None, weights[s.path].role))
            values = {slot.path: value(slot) for slot in slots}
            distinct = set(values.values())
            return values if len(distinct) > 1 else next(iter(distinct), None)

        # The gradient of l2norm is that of decay, and like decay it is added after clipping.
        def decay(slot: Slot) -> float:
            return slot.rule.decay + slot.rule.l2norm

        norms = tuple((s.path, s.rule.l2norm) for s in self.slots if s.trains and s.rule.l2norm)
        formats = table(lambda slot: slot.stored_type().name)
        precision = {"compute": self.compute, "weights": formats}
        if "float16" in (self.compute, *(slot.stored_type().name for slot in self.slots)):
            precision |= {"loss_scale": self.loss_scale, "overflow": "retry"}
        return {
            "optimizer": self.optimizer.transformation(),
            "precision": precision,
            "trainable": table(lambda slot: "all" if slot.trains else "none") or "all",
            "regularizer": Penalty(_reported_norms, norms) if norms else None,
            "weight_decay": table(decay, "weight"),
            "bias_decay": table(decay, "bias"),
            "clip_norm": table(lambda slot: slot.clip_norm),
        }


def _reported_norms(params: Params, *strengths: tuple[str, float]) -> jax.Array:
    """What l2norm adds to the reported loss: half the norm, not squared, and with no gradient."""
    weights = named_leaves(params, is_encoded)
    terms = [
        strength / 2 * jnp.linalg.norm(jax.lax.stop_gradient(widened(weights[path])).ravel())
        for path, strength in strengths
    ]
    return jnp.stack(terms).sum()


def _in_effect(blueprint: Blueprint, optimizer: Optimizer, model: Section) -> tuple[Slot, ...]:
    slots = [slot for slot in blueprint.slots if not slot.is_state]
    shared_limit = model.rounded("clip_grad_by_norm", 0.0)

    def limit(slot: Slot) -> float:
        value = shared_limit if "clip_grad_by_norm" in model else slot.clip_norm
        return value if value > _LEAST_LIMIT else 0.0

    # Under FP16 weights, the norm also counts the gradients that it does not limit.
    counts_all = blueprint.storage == "float16" and any(map(limit, slots))

    def resolved(slot: Slot) -> Slot:
        section = slot.name.partition(":")[0]
        if slot.clip_norm and "clip_grad_by_norm" in model:
            model.notes.append(f"[{section}]: ignoring clip_grad_by_norm: [model] replaces it.")
        rule = slot.rule
        if rule.decay and optimizer.kind == "adamw" and not limit(slot) and slot.dtype == "float32":
            model.notes.append(
                f"[{section}]: ignoring weight_decay and bias_decay: adamw has its own."
            )
            rule = rule._replace(decay=0.0)
        return dataclasses.replace(slot, rule=rule, clip_norm=limit(slot) or _NO_LIMIT * counts_all)

    return tuple(map(resolved, slots))
