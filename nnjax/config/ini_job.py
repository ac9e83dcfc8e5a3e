"""Training a model that an .ini describes."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from nnjax.config.ini import SAVE_KEYS
from nnjax.config.job import Job, job_from
from nnjax.config.schema import Config
from nnjax.data.dataset import Dataset
from nnjax.data.hosts import Hosts
from nnjax.errors import NnjaxError, located
from nnjax.interop.nntrainer.centroids import centroid_layers, with_centroids
from nnjax.interop.nntrainer.model import Ini, to_bin
from nnjax.interop.nntrainer.snapshots import continuing, snapshot
from nnjax.interop.nntrainer.weights_file import Counters
from nnjax.nn.model import Model
from nnjax.receipts import (
    has_receipt,
    holds_data,
    was_written_for,
    would_be_lost,
    write_with_receipt,
)
from nnjax.train.checkpoints import saved_steps
from nnjax.train.evaluate import evaluate
from nnjax.train.fit import Run
from nnjax.train.progress import Progress
from nnjax.train.step import TrainState

History = Sequence[Mapping[str, float]]

_PURPOSE = "the saved weights of an .ini"


@dataclasses.dataclass(frozen=True)
class IniJob(Job):
    """A job that also writes the .ini's save_path and save_best_path.

    Attributes:
        weights: The .bin that it starts from.
        start: The epochs and steps behind that file, if it continues them.
        tagged: Whether the optimiser is the .ini's adam, whose moments a .bin can hold.
    """

    ini: Ini
    weights: Path | None
    start: Counters
    tagged: bool

    @classmethod
    def of(cls, config: Config, as_released: bool = False) -> Self:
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
            defaults["optimizer"] = continuing(defaults["optimizer"], saved, ini.blueprint.slots)
        if start.epoch >= config.train.epochs:
            raise NnjaxError(
                f"{weights} has had {start.epoch} epochs, and continue_train counts them. "
                f"Ask for more than {start.epoch}, or set continue_train = false."
            )
        job = job_from(model, config, as_released)
        given = {key: value for key, value in job.options.items() if value is not None}
        options = job.options | defaults | given | {"epochs": config.train.epochs - start.epoch}
        tagged = config.optimizer is None and ini.recipe.optimizer.kind == "adam"
        return cls(job.model, job.data, options, ini, weights, start, tagged)

    def stored_model(self) -> Model:
        return self.model if centroid_layers(self.model) else super().stored_model()

    def train(self, **more: Any) -> Run:
        last, best = self._saved_to("save_path"), self._saved_to("save_best_path")
        if (
            more["resume"]
            and saved_steps(more["checkpoints"])
            and self.ini.recipe.continue_train
            and self.weights in {last, best} - {None}
        ):
            raise NnjaxError(
                f"the run has rewritten {self.weights}, from which it began. "
                "Pass --overwrite, and continue_train goes on from that file."
            )
        if best and not self.options["validation"]:
            warnings.warn("[model]: ignoring save_best_path: nothing is validated.", stacklevel=2)
            best = None
        if centroid_layers(self.model):
            run = self._class_means()
            if Hosts.all().is_first:
                more["on_progress"](Progress(0, 0, 1, None, None, 0, run.history))
                for path in filter(None, (last, best)):
                    _write(path, to_bin(run.model))
            return run
        save = functools.partial(self._save, last, best) if last or best else None
        return super().train(**more, _after_epoch=save)

    def _saved_to(self, key: str) -> Path | None:
        """Only a .bin is written, so that someone else's .ini cannot replace any file it likes."""
        path = getattr(self.ini.recipe, key)
        if path and not path.lower().endswith(".bin"):
            warnings.warn(f"[model]: ignoring {key}: it does not end in .bin.", stacklevel=2)
            return None
        return Path(path) if path else None

    def _save(
        self, last: Path | None, best: Path | None, state: TrainState, history: History
    ) -> None:
        scores = [
            (row.get("val_accuracy", 0), -row["val_loss"]) for row in history if "val_loss" in row
        ]
        improved = scores and all(scores[-1] > score for score in scores[:-1])
        counters = Counters(self.start.epoch + len(history), self.start.step + int(state.step))
        for path in filter(None, [last, best if improved else None]):
            saved = snapshot(state, self.ini.blueprint.slots, counters, tagged=self.tagged)
            _write(path, saved.to_bytes())

    def _class_means(self) -> Run:
        """One pass is all that centroid_knn needs, and no gradient gets past it."""
        if not isinstance(self.data, Dataset):
            raise NnjaxError("centroid_knn needs all of its examples at once. Give a data file.")
        (data, validation), options = self.parts(), self.options
        model, row = with_centroids(self.model, data), dict[str, float](epoch=1, step=0)
        for prefix, part in [("", data), ("val_", validation)]:
            scores = (
                evaluate(model, part, loss=options["loss"], devices=options["devices"])
                if part
                else {}
            )
            row |= {prefix + key: scores[key] for key in ("loss", "accuracy") if key in scores}
        return Run(model, (row,))


def rewritten_weights(config: Config) -> Path | None:
    """The .bin that a run starts from, if the run also saves to it."""
    section, weights = (config.model.ini or {}).get("model", {}), config.model.weights
    saved = [Path(section[key]).resolve() for key in SAVE_KEYS if section.get(key)]
    return Path(weights) if weights and Path(weights).resolve() in saved else None


def require_free_save_paths(config: Config, *, is_resuming: bool) -> None:
    """Refuse a run whose save_path or save_best_path would replace a file of the user's."""
    sections = config.model.ini or {}
    for key in SAVE_KEYS if config.data.validation else ["save_path"]:
        path = Path(str(sections.get("model", {}).get(key, "")))
        if path.suffix.lower() != ".bin" or not holds_data(path) or was_written_for(_PURPOSE, path):
            continue
        # A run that has ended an epoch has saved here, but a receipt may not have come with it.
        if is_resuming and not has_receipt(path) and _holds_a_snapshot(path, Ini.of(sections)):
            continue
        with located(f"[model] {key}"):
            raise would_be_lost(path, _PURPOSE)


def _holds_a_snapshot(path: Path, ini: Ini) -> bool:
    try:
        return ini.read_weights(path).counters is not None
    except NnjaxError:
        return False


def _write(path: Path, content: bytes) -> None:
    """The run folder gets the model either way, so a read-only folder need not stop the run."""
    try:
        write_with_receipt(path, content, _PURPOSE)
    except NnjaxError as error:
        warnings.warn(str(error), stacklevel=2)
