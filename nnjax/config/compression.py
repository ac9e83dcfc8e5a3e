"""The [prune] and [quantize] sections: rewrites of a job's model before, in or after training."""

import dataclasses
import warnings
from typing import Any

from nnjax.compress.calibration import Samples
from nnjax.compress.prune import prune, prune_gradually
from nnjax.compress.quantize import quantize
from nnjax.config.job import Job, total_steps
from nnjax.config.samples import at_most, samples_of
from nnjax.config.schema import Config, Prune, Quantize
from nnjax.errors import NnjaxError, located
from nnjax.nn.model import Model
from nnjax.train.evaluate import evaluate
from nnjax.train.fit import Run, fit
from nnjax.train.plan import Plan

# What is left of a run lets the weights settle after the last of them have gone.
_SHARE_SPENT_PRUNING = 0.75


@dataclasses.dataclass(frozen=True)
class Compressing:
    """A job whose model is pruned and quantised as its config says."""

    job: Job
    config: Config

    @property
    def model(self) -> Model:
        return self.job.model

    def stored_model(self) -> Model:
        return self._after(self._prepared().stored_model())

    def plan(self) -> Plan:
        return self._prepared().plan()

    def train(self, **more: Any) -> Run:
        job = self._prepared()
        with warnings.catch_warnings(action="ignore"):
            self._after(job.stored_model(), examples=1)  # a mistake shows now, and not at the end
        run = job.train(**more)
        model, validation = self._after(run.model), self.job.parts()[1]
        if model is run.model or validation is None:
            return dataclasses.replace(run, model=model)
        options = {key: job.options[key] for key in ("loss", "loss_weights", "devices")}
        scores = evaluate(model, validation, **options)
        stored = {f"stored_val_{key}": scores[key] for key in ("loss", "accuracy") if key in scores}
        kept = run.best_epoch or len(run.history)
        history = tuple(row | stored if row["epoch"] == kept else row for row in run.history)
        return dataclasses.replace(run, model=model, history=history)

    def _prepared(self) -> Job:
        job, pruning, quantizing = self.job, self.config.prune, self.config.quantize
        model = job.model
        if pruning and pruning.when == "before":
            model = _pruned(model, pruning)
        elif pruning and quantizing and quantizing.when == "before":
            raise NnjaxError('a quantised model cannot be pruned. Set prune.when = "before" too.')
        elif pruning and pruning.when == "during":
            job = dataclasses.replace(job, options=job.options | self._gradually(pruning))
        if quantizing and quantizing.when == "before":
            unchanged: dict[str, Any] = {"epochs": 0, "checkpoint_every": None, "precision": None}
            unchanged |= {"trainable": "all", "budget": None}
            standardized = fit(model, job.data, **job.options | unchanged, progress=False).model
            model = self._quantized(standardized, quantizing)
        return dataclasses.replace(job, model=model)

    def _after(self, model: Model, examples: int | None = None) -> Model:
        pruning, quantizing = self.config.prune, self.config.quantize
        if pruning and pruning.when != "before":
            model = _pruned(model, pruning)
        if quantizing and quantizing.when == "after":
            model = self._quantized(model, quantizing, examples)
        return model

    def _gradually(self, settings: Prune) -> dict[str, Any]:
        """The options of `fit` that change."""
        steps = total_steps(self.config, self.job.data, self.job.options["validation"])
        end = settings.end or (steps and max(round(_SHARE_SPENT_PRUNING * steps), 1))
        with located("prune"), warnings.catch_warnings(action="ignore"):  # `prune` warns later
            if end is None or (steps and end > steps):
                known = f"the run has {steps}" if steps else "the data does not say how many it has"
                raise NnjaxError(f"`end` must be one of the run's steps, and {known}. Set it.")
            optimizer = prune_gradually(
                self.job.options["optimizer"],
                self.model,
                settings.sparsity,
                structure=settings.structure,
                begin=settings.begin,
                end=end,
            )
        return {"optimizer": optimizer}

    def _quantized(self, model: Model, settings: Quantize, examples: int | None = None) -> Model:
        samples: Samples | None = None
        if settings.calibration:
            samples = at_most(
                samples_of(self.job.parts()[0], model), examples or settings.calibration
            )
        options = settings.model_dump(exclude={"when", "calibration"})
        with located("quantize"):
            return quantize(model, calibration=samples, **options)


def _pruned(model: Model, settings: Prune) -> Model:
    with located("prune"):
        return prune(model, settings.sparsity, structure=settings.structure)
