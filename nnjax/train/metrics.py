"""A run's metrics: collected on the accelerator, summed on the host, and kept as a history."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.data.dataset import Batch
from nnjax.data.feed.blocks import Steps
from nnjax.display import DisplayTable
from nnjax.train.step.means import Metrics
from nnjax.train.step.objective import Objective

Totals = dict[str, float]
MAX_STEPS = 4096
History = Sequence[Mapping[str, float]]

_COLUMNS = ("loss", "penalty", "count", "correct", "unlabelled", "loss_scale", "skipped")
# Marks a metric that a step lacks.
_ABSENT = np.finfo(np.float32).min
_COUNTS, _MEANS = ("count", "correct", "unlabelled", "weight"), ("loss", "penalty")
_OF_EACH_OUTPUT = ("loss", "count", "correct")
_STANDARD = re.compile(
    r"epoch|step|penalty|count|unlabelled|loss_scale|skipped_steps|missing|unseen|stored_val_.*"
    r"|(output_\d+_)?(loss|accuracy)"
)
_MAX_SAMPLES = 1024
_MAX_ROWS = 12


class StepSample(NamedTuple):
    """The metrics of one step. `loss` is None if it is not finite, or if nothing was labelled."""

    step: int
    loss: float | None
    loss_scale: float | None
    skipped_steps: int


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """A run's position, history and running sums. A checkpoint stores it as JSON.

    Attributes:
        sums: The totals of the current epoch.
        samples: The metrics of single steps: of all at first, then of every second, every fourth
            and so on, so that there are at most 1,024.
        is_stopped: Whether `on_epoch` asked to stop after the last epoch.
    """

    step: int = 0
    step_in_epoch: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float | None = None
    sums: Totals = dataclasses.field(default_factory=dict)
    history: tuple[dict[str, float], ...] = ()
    best_epoch: int | None = None
    samples: tuple[StepSample, ...] = ()
    is_stopped: bool = False

    @property
    def best_row(self) -> dict[str, float] | None:
        return self.history[self.best_epoch - 1] if self.best_epoch else None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """Rebuild a record from JSON, which has lists for tuples."""
        samples = tuple(map(StepSample._make, fields.get("samples", ())))
        return cls(**{**fields, "history": tuple(fields["history"]), "samples": samples})

    @property
    def weight(self) -> float:
        """The total weight of the items that the current epoch has scored."""
        return self.sums.get(_divisor("loss", self.sums), 0.0)

    @property
    def loss(self) -> float | None:
        """The mean loss of the current epoch so far, or else that of the last one."""
        if weight := self.weight:
            return self.sums["loss"] / weight
        return self.history[-1]["loss"] if self.history else None

    def after_steps(self, metrics: Mapping[str, np.ndarray]) -> Self:
        steps = len(metrics["loss"])
        skipped = metrics.get("skipped", np.zeros(steps)) > 0
        last_applied = int(np.flatnonzero(~skipped).max(initial=-1 - self.skipped_in_a_row))
        is_finite = np.isfinite(metrics["loss"])
        return dataclasses.replace(
            self,
            step=self.step + steps,
            step_in_epoch=self.step_in_epoch + steps,
            skipped_steps=self.skipped_steps + int(skipped.sum()),
            skipped_in_a_row=steps - 1 - last_applied,
            loss_scale=float(metrics["loss_scale"][-1]) if "loss_scale" in metrics else None,
            sums=add_to_totals(self.sums, {name: x[is_finite] for name, x in metrics.items()}),
            samples=self._sampled(metrics, skipped),
        )

    def _sampled(
        self, metrics: Mapping[str, np.ndarray], skipped: np.ndarray
    ) -> tuple[StepSample, ...]:
        stride, kept = _stride(self.step + len(skipped)), self.samples
        if stride != _stride(self.step):
            kept = tuple(sample for sample in kept if sample.step % stride == 0)
        losses, scales = metrics["loss"], metrics.get("loss_scale")
        is_known = np.isfinite(losses) & (metrics[_divisor("loss", metrics)] > 0)
        so_far = skipped.cumsum()
        return kept + tuple(
            StepSample(
                self.step + 1 + i,
                float(losses[i]) if is_known[i] else None,
                None if scales is None else float(scales[i]),
                self.skipped_steps + int(so_far[i]),
            )
            for i in range(-(self.step + 1) % stride, len(skipped), stride)
        )

    def after_epoch(self, training: Mapping[str, float], validation: Mapping[str, float]) -> Self:
        row: dict[str, float] = {"epoch": len(self.history) + 1, "step": self.step}
        row |= _shown({**summarize(self.sums), **training})
        row |= {f"val_{name}": value for name, value in _shown(validation).items()}
        if self.loss_scale is not None:
            row |= {"loss_scale": self.loss_scale, "skipped_steps": self.skipped_steps}
        return dataclasses.replace(self, step_in_epoch=0, sums={}, history=(*self.history, row))


def metric_columns(objective: Objective) -> tuple[str, ...]:
    """The names of the columns of the table that `run_steps` gives."""
    weight = () if objective.class_weights is None else ("weight",)
    outputs = range(objective.outputs or 0)
    own = (f"output_{i}_{name}" for i in outputs for name in (*_OF_EACH_OUTPUT, *weight))
    return (*_COLUMNS, *weight, *own)


def run_steps(
    step: Callable[[Any, Batch], tuple[Any, Metrics]],
    carry: Any,
    steps: Steps,
    columns: Sequence[str],
) -> tuple[Any, jax.Array]:
    """Run up to `MAX_STEPS` steps of a block. Their number is traced, so one program serves all.

    The metrics come back as one table, because each array fetched costs as much as a small step.
    """

    def body(batch: Batch, index: jax.Array, loop: Any) -> Any:
        carry, metrics = step(loop[0], batch)
        row = as_row(metrics, columns)
        return carry, lax.dynamic_update_index_in_dim(
            loop[1], row, index - steps.start, 0, allow_negative_indices=False
        )

    table = jnp.zeros((min(steps.block.capacity, MAX_STEPS), len(columns)), jnp.float32)
    return steps.loop(body, (carry, table))


def as_row(metrics: Metrics, columns: Sequence[str]) -> jax.Array:
    """Stack one step's metrics as a row of the table that `run_steps` gives."""
    return jnp.stack([jnp.asarray(metrics.get(name, _ABSENT), jnp.float32) for name in columns])


def fetch_metrics(table: jax.Array, steps: int, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Wait for a table from `run_steps`, and give each metric's value at every step."""
    named = zip(columns, np.asarray(table)[:steps].T.astype(np.float64), strict=True)
    return {name: column for name, column in named if column[0] != _ABSENT}


def add_to_totals(totals: Totals, metrics: Mapping[str, np.ndarray]) -> Totals:
    """Add the metrics of some steps to the totals, each mean times the weight of its items."""
    sums = {name: metrics[name] for name in metrics if name.endswith(_COUNTS)}
    means = (name for name in metrics if name.endswith(_MEANS))
    sums |= {name: metrics[name] * metrics[_divisor(name, metrics)] for name in means}
    # Adding in order makes the totals the same however the steps were grouped.
    return {
        name: float(np.append(totals.get(name, 0.0), values).cumsum()[-1])
        for name, values in sums.items()
    }


def summarize(totals: Totals) -> dict[str, float]:
    """Turn totals into mean losses, accuracies and counts."""
    names = [name for name in totals if name.endswith((*_MEANS, "correct"))]
    metrics = {
        name.replace("correct", "accuracy"): totals[name] / totals[_divisor(name, totals)]
        for name in sorted(names, key=lambda name: (_divisor(name, ()), not name.endswith("loss")))
        if totals[_divisor(name, totals)]
    }
    return metrics | {name: as_count(totals[name]) for name in ("count", "unlabelled")}


def as_count(weight: float) -> float:
    """A sum of sample weights, as an integer if it is whole."""
    return int(weight) if float(weight).is_integer() else float(weight)


def added_metrics(row: Mapping[str, float]) -> list[str]:
    """The names, without `val_`, of the metrics in a row that the option `metrics` added."""
    names = dict.fromkeys(name.removeprefix("val_") for name in row)
    return [name for name in names if not _STANDARD.fullmatch(name)]


def is_reserved(name: str) -> bool:
    """Whether a history may use this name for something other than a user's metric."""
    return bool(_STANDARD.fullmatch(name)) or name.startswith("val_")


def history_table(history: History, best_epoch: int | None, notes: Sequence[str]) -> DisplayTable:
    """Tabulate a history. A long one shows its first, best, last and evenly spaced epochs."""
    epochs = len(history)
    rounds = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    stride = next(stride for stride in rounds if epochs <= stride * _MAX_ROWS)
    rows = [
        {name: format_metric(name, value) for name, value in row.items()}
        for epoch, row in enumerate(history, 1)
        if epoch % stride == 0 or epoch in (1, best_epoch, epochs)
    ]
    own = [
        "no epoch was run" * (not history),
        f"{len(rows)} of the {epochs:,} epochs in history" * (len(rows) < epochs),
        f"the model is that of epoch {best_epoch}, the best" * bool(best_epoch),
    ]
    return DisplayTable(rows, words=0, notes=[*filter(None, own), *notes])


def format_metric(name: str, value: Any) -> str:
    """Format a value of the history for display."""
    if name.endswith("accuracy"):
        return f"{value:.2%}"
    if isinstance(value, int):
        return f"{value:,}"
    if name == "loss_scale":
        return f"{value:,.8g}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 else f"{value:.2e}"


def _divisor(name: str, known: Collection[str]) -> str:
    """The sum that a metric is a mean over. Class weights count only in a loss."""
    output, underscore, _ = name.rpartition("_")
    weight = f"{output}{underscore}weight"
    return weight if weight in known and name.endswith(_MEANS) else f"{output}{underscore}count"


def _stride(steps: int) -> int:
    """The least power of two that leaves few enough samples."""
    return 1 << (steps // (_MAX_SAMPLES + 1)).bit_length()


def _shown(metrics: Mapping[str, float]) -> dict[str, float]:
    return {
        name: value
        for name, value in metrics.items()
        if name != "count" and (value or name != "unlabelled")
    }
