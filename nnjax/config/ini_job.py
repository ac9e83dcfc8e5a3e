"""Training the model of an NNTrainer .ini, and saving its weights as NNTrainer does."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any, Self

from nnjax import filesystem
from nnjax.config.ini import SAVE_KEYS
from nnjax.config.job import TrainingJob, build_training_job
from nnjax.config.schema import Config
from nnjax.data.dataset import Dataset
from nnjax.data.splitting import DATA_RULES
from nnjax.distributed.hosts import Hosts
from nnjax.errors import NnjaxError, located
from nnjax.interop.nntrainer.centroids import centroid_layers, with_centroids
from nnjax.interop.nntrainer.model import Ini, to_bin
from nnjax.interop.nntrainer.weights_file import Counters, resume_optimizer, snapshot
from nnjax.nn.model import Model
from nnjax.train.checkpoint.manager import saved_steps
from nnjax.train.fit import Run
from nnjax.train.loop.progress import Progress
from nnjax.train.metrics import History
from nnjax.train.step.step import TrainState

_PURPOSE = "the saved weights of an .ini"  # stored in receipts


@dataclasses.dataclass(frozen=True)
class IniJob(TrainingJob):
    """A job that trains an .ini's model, and also writes its save_path and save_best_path.

    Attributes:
        weights: The .bin that training starts from.
        start: The epochs and steps that this .bin has had, if `continue_train` is set.
        tagged: Whether the optimiser is the .ini's adam, whose moments a .bin can hold.
    """

    ini: Ini
    weights: Path | None
    start: Counters
    tagged: bool

    @classmethod
    def of(cls, config: Config, data_rules: int = DATA_RULES) -> Self:
        others = config.model.model_dump(exclude_none=True, exclude={"ini", "weights", "imports"})
        if others:
            raise NnjaxError(f"[model] has an .ini and {' and '.join(others)}. Give only one.")
        ini = Ini.of(config.model.ini or {})
        weights = Path(config.model.weights) if config.model.weights else None
        saved = ini.read_weights(weights) if weights else None
        model, start = ini.model(saved, config.seed), Counters(0, 0)
        defaults = ini.recipe.step_options(model)
        if saved and ini.recipe.continue_train and config.optimizer is None:
            start = saved.counters or start
            optimizer = defaults["optimizer"]
            defaults["optimizer"] = resume_optimizer(optimizer, saved, ini.blueprint.slots)
        if start.epoch >= config.train.epochs:
            raise NnjaxError(
                f"{weights} has had {start.epoch} epochs, and continue_train counts them. "
                f"Ask for more than {start.epoch}, or set continue_train = false."
            )
        job = build_training_job(config, data_rules, model)
        unset = {key: value for key, value in defaults.items() if getattr(job.options, key) is None}
        options = job.options.but(**unset, epochs=config.train.epochs - start.epoch)
        tagged = config.optimizer is None and ini.recipe.optimizer.kind == "adam"
        return cls(job.model, job.data, options, ini, weights, start, tagged)

    def stored_model(self) -> Model:
        return self.model if centroid_layers(self.model) else super().stored_model()

    def train(self, **more: Any) -> Run:
        last, best = self._saved_to("save_path"), self._saved_to("save_best_path")
        is_resumed = more["resume"] and saved_steps(more["checkpoints"])
        if is_resumed and self.ini.recipe.continue_train and self.weights in {last, best} - {None}:
            raise NnjaxError(
                f"the run has rewritten {self.weights}, from which it began. "
                "Pass --overwrite, and continue_train will start from that file."
            )
        if best and not self.options.validation:
            warnings.warn("[model]: ignoring save_best_path: no validation data.", stacklevel=2)
            best = None
        if centroid_layers(self.model):
            run = self._class_means()
            if Hosts.all().is_first:
                more["on_progress"](Progress(0, 0, 1, None, None, 0, run.history))
                for path in filter(None, (last, best)):
                    _write(path, to_bin(run.model))
            return run
        save = functools.partial(self._save, last, best) if last or best else None
        return super().train(**more, after_epoch=save)

    def _saved_to(self, key: str) -> Path | None:
        """The path under a key, if it is a .bin. Someone else's .ini must not replace any file."""
        path = getattr(self.ini.recipe, key)
        if path and not path.lower().endswith(".bin"):
            warnings.warn(f"[model]: ignoring {key}: it does not end in .bin.", stacklevel=2)
            return None
        return Path(path) if path else None

    def _save(
        self, last: Path | None, best: Path | None, state: TrainState, history: History
    ) -> None:
        validated = (row for row in history if "val_loss" in row)
        scores = [(row.get("val_accuracy", 0), -row["val_loss"]) for row in validated]
        improved = scores and all(scores[-1] > score for score in scores[:-1])
        counters = Counters(self.start.epoch + len(history), self.start.step + int(state.step))
        for path in filter(None, [last, best if improved else None]):
            saved = snapshot(state, self.ini.blueprint.slots, counters, tagged=self.tagged)
            _write(path, saved.to_bytes())

    def _class_means(self) -> Run:
        """Fit a centroid_knn model, which takes one pass over the data and no gradients."""
        if not isinstance(self.data, Dataset):
            raise NnjaxError("centroid_knn needs all of its examples at once. Give a data file.")
        data, validation = self.parts()
        model = with_centroids(self.model, data)
        row = {"epoch": 1, "step": 0, **self.metrics(model, data, "")}
        return Run(model, (row | (self.metrics(model, validation, "val_") if validation else {}),))


def rewritten_weights(config: Config) -> Path | None:
    """The .bin that a run starts from, if the run also saves over it."""
    section, weights = (config.model.ini or {}).get("model", {}), config.model.weights
    saved = [Path(section[key]).resolve() for key in SAVE_KEYS if section.get(key)]
    return Path(weights) if weights and Path(weights).resolve() in saved else None


def require_free_save_paths(config: Config, *, is_resuming: bool) -> None:
    """Raise if save_path or save_best_path would replace a file that nnjax did not write."""
    sections = config.model.ini or {}
    for key in SAVE_KEYS if config.data.validation or config.data.hold_out else ["save_path"]:
        path = Path(str(sections.get("model", {}).get(key, "")))
        is_taken = path.suffix.lower() == ".bin" and filesystem.holds_data(path)
        if not is_taken or filesystem.was_written_for(_PURPOSE, path):
            continue
        # A run that has finished an epoch has saved here, but its receipt may be missing.
        may_be_own = is_resuming and not filesystem.has_receipt(path)
        if may_be_own and _holds_a_snapshot(path, Ini.of(sections)):
            continue
        with located(f"[model] {key}"):
            raise filesystem.overwrite_error(path, _PURPOSE)


def _holds_a_snapshot(path: Path, ini: Ini) -> bool:
    try:
        return ini.read_weights(path).counters is not None
    except NnjaxError:
        return False


def _write(path: Path, content: bytes) -> None:
    """Write a .bin, or warn. The run folder gets the model anyway, so training goes on."""
    try:
        filesystem.write_with_receipt(path, content, _PURPOSE)
    except NnjaxError as error:
        warnings.warn(str(error), stacklevel=2)
