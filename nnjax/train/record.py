"""The host's account of a run: its place, its sums, its history and samples of its steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from nnjax.train import totals

_MOST_SAMPLES = 1024


class Sample(NamedTuple):
    """One step. Its loss is None if that is not finite, or if the batch had no label."""

    step: int
    loss: float | None
    loss_scale: float | None
    skipped_steps: int


@dataclasses.dataclass(frozen=True)
class Record:
    """JSON values only, since a checkpoint holds it.

    Attributes:
        sums: Those of the epoch under way.
        samples: Every step at first; then every second, every fourth and so on, so as to stay few.
    """

    step: int = 0
    step_in_epoch: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float | None = None
    sums: totals.Totals = dataclasses.field(default_factory=dict)
    history: tuple[dict[str, float], ...] = ()
    best_epoch: int | None = None
    samples: tuple[Sample, ...] = ()

    @property
    def best_row(self) -> dict[str, float] | None:
        return self.history[self.best_epoch - 1] if self.best_epoch else None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """From JSON, which has lists for tuples."""
        samples = tuple(map(Sample._make, fields.get("samples", ())))
        return cls(**{**fields, "history": tuple(fields["history"]), "samples": samples})

    @property
    def loss(self) -> float | None:
        if self.sums.get("count"):
            return self.sums["loss"] / self.sums["count"]
        return self.history[-1]["loss"] if self.history else None

    def after_steps(self, metrics: Mapping[str, np.ndarray]) -> Self:
        steps = len(metrics["loss"])
        skipped = metrics.get("skipped", np.zeros(steps)) > 0
        applied = np.flatnonzero(~skipped)
        finite = np.isfinite(metrics["loss"])
        return dataclasses.replace(
            self,
            step=self.step + steps,
            step_in_epoch=self.step_in_epoch + steps,
            skipped_steps=self.skipped_steps + int(skipped.sum()),
            skipped_in_a_row=steps - 1 - int(applied[-1])
            if applied.size
            else self.skipped_in_a_row + steps,
            loss_scale=float(metrics["loss_scale"][-1]) if "loss_scale" in metrics else None,
            sums=totals.added(
                self.sums, {name: values[finite] for name, values in metrics.items()}
            ),
            samples=self._sampled(metrics, skipped),
        )

    def _sampled(
        self, metrics: Mapping[str, np.ndarray], skipped: np.ndarray
    ) -> tuple[Sample, ...]:
        stride, kept = _stride(self.step + len(skipped)), self.samples
        if stride != _stride(self.step):
            kept = tuple(sample for sample in kept if sample.step % stride == 0)
        losses, scales = metrics["loss"], metrics.get("loss_scale")
        is_known, so_far = np.isfinite(losses) & (metrics["count"] > 0), skipped.cumsum()
        return kept + tuple(
            Sample(
                self.step + 1 + i,
                float(losses[i]) if is_known[i] else None,
                None if scales is None else float(scales[i]),
                self.skipped_steps + int(so_far[i]),
            )
            for i in range(-(self.step + 1) % stride, len(skipped), stride)
        )

    def after_epoch(self, validation: Mapping[str, float]) -> Self:
        row = {"epoch": len(self.history) + 1, "step": self.step} | _shown(totals.report(self.sums))
        row |= {f"val_{name}": value for name, value in _shown(validation).items()}
        if self.loss_scale is not None:
            row |= {"loss_scale": self.loss_scale, "skipped_steps": self.skipped_steps}
        return dataclasses.replace(self, step_in_epoch=0, sums={}, history=(*self.history, row))


def _stride(steps: int) -> int:
    """The least power of two that leaves few enough samples."""
    return 1 << (steps // (_MOST_SAMPLES + 1)).bit_length()


def _shown(figures: Mapping[str, float]) -> dict[str, float]:
    return {
        name: value
        for name, value in figures.items()
        if name != "count" and (value or name != "unlabelled")
    }
