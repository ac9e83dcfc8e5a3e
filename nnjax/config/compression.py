"""Applying [prune] and [quantize] to a job's model before, during or after training."""

import dataclasses
import warnings
from typing import Any

import optax

from nnjax.compress.prune import prune, prune_gradually
from nnjax.compress.quantize import quantize
from nnjax.config.data import at_most, samples_of, with_normal_examples
from nnjax.config.job import TrainingJob
from nnjax.config.schema import PRUNING_FRACTION, Config, PruneSection, QuantizeSection
from nnjax.data.anomalies import awaiting_threshold, with_fitted_threshold
from nnjax.data.dataset import Dataset
from nnjax.errors import NnjaxError, located
from nnjax.nn.model import Model
from nnjax.train.fit import Run
from nnjax.train.memory.plan import Plan


@dataclasses.dataclass(frozen=True)
class CompressedJob:
    """A wrapper around a job that prunes and quantises its model as the config says."""

    job: TrainingJob
    config: Config

    @property
    def model(self) -> Model:
        return self.job.model

    def stored_model(self) -> Model:
        return self._after(self._prepared().stored_model())

    def parts(self) -> tuple[Any, Any]:
        return self.job.parts()

    def plan(self) -> Plan:
        return self._prepared().plan()

    def train(self, **more: Any) -> Run:
        job = self._prepared()
        with warnings.catch_warnings(action="ignore"):
            self._after(job.stored_model(), examples=1)  # report mistakes before training
        run = job.train(**more)
        model, (_, validation) = self._after(run.model), self.job.parts()
        if model is run.model or validation is None:
            return dataclasses.replace(run, model=model)
        if model.task.anomaly_quantile and isinstance(validation, Dataset):
            model = with_fitted_threshold(model, [validation])
        stored = job.metrics(model, validation, "stored_val_")
        kept = run.best_epoch or len(run.history)
        history = tuple(row | stored if row["epoch"] == kept else row for row in run.history)
        return dataclasses.replace(run, model=model, history=history)

    def _prepared(self) -> TrainingJob:
        """The job with any compression applied that comes before or during training."""
        job, pruning, quantizing = self.job, self.config.prune, self.config.quantize
        model = job.model
        if pruning and pruning.when == "before":
            model = _pruned(model, pruning)
        elif pruning and quantizing and quantizing.when == "before":
            raise NnjaxError('a quantised model cannot be pruned. Set prune.when = "before" too.')
        elif pruning and pruning.when == "during":
            job = job.but(optimizer=self._pruning_optimizer(pruning))
        if quantizing and quantizing.when == "before":
            # Calibration needs fitted Standardize layers, but the weights in their present formats.
            unchanged = job.but(precision=None, trainable="all", budget=None)
            standardized = dataclasses.replace(unchanged, model=model).stored_model()
            model = self._quantized(standardized, quantizing)
        return dataclasses.replace(job, model=model)

    def _after(self, model: Model, examples: int | None = None) -> Model:
        """Apply any compression that comes after training, calibrating on `examples` if given."""
        pruning, quantizing = self.config.prune, self.config.quantize
        if pruning and pruning.when != "before":
            model = _pruned(model, pruning)
        if quantizing and quantizing.when == "after":
            model = self._quantized(model, quantizing, examples)
        return model

    def _pruning_optimizer(self, settings: PruneSection) -> optax.GradientTransformation:
        """The job's optimiser, wrapped so that it prunes gradually."""
        # These include any epochs that an .ini's continue_train counts as done.
        steps = self.job.but(epochs=self.config.train.epochs).total_steps()
        end = settings.end or (steps and max(round(PRUNING_FRACTION * steps), 1))
        with located("prune"), warnings.catch_warnings(action="ignore"):  # `prune` warns later
            if end is None or (steps and end > steps):
                known = f"the run has {steps}" if steps else "the data does not say how many it has"
                raise NnjaxError(f"`end` must be one of the run's steps, and {known}. Set it.")
            options = settings.model_dump(exclude={"when", "end"})
            return prune_gradually(self.job.options.optimizer, self.model, end=end, **options)

    def _quantized(
        self, model: Model, settings: QuantizeSection, examples: int | None = None
    ) -> Model:
        count = settings.calibration and (examples or settings.calibration)
        training, validation = self.job.parts()
        samples = at_most(samples_of(training, model), count) if count else None
        if samples and model.task.anomaly_quantile and isinstance(validation, Dataset):
            samples = with_normal_examples(samples, model, validation)
        options = settings.model_dump(exclude={"when", "calibration"})
        with located("quantize"):
            return quantize(awaiting_threshold(model), calibration=samples, **options)


def with_model(job: TrainingJob | CompressedJob, model: Model) -> TrainingJob | CompressedJob:
    """The same job, starting from another model."""
    if isinstance(job, CompressedJob):
        return dataclasses.replace(job, job=dataclasses.replace(job.job, model=model))
    return dataclasses.replace(job, model=model)


def _pruned(model: Model, settings: PruneSection) -> Model:
    with located("prune"):
        return prune(awaiting_threshold(model), settings.sparsity, structure=settings.structure)
