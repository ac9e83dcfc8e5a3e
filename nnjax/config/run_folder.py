"""A run's folder: its resolved config, metrics, checkpoints and model."""

import contextlib
import json
from pathlib import Path

import tomli_w

from nnjax.atomic import append_atomically, write_atomically
from nnjax.config.compression import Compressing
from nnjax.config.ini_job import IniJob, require_free_save_paths, rewritten_weights
from nnjax.config.job import Job, build_job
from nnjax.config.python import import_all
from nnjax.config.reading import CONFIG_FILE, run_config
from nnjax.config.resolved import by_key, require_resumable, resolved
from nnjax.config.schema import Config
from nnjax.data.hosts import Hosts
from nnjax.errors import NnjaxError, listing, located
from nnjax.files import MODEL_FILE, export
from nnjax.nn.model_file import describe
from nnjax.receipts import holds_data
from nnjax.train.checkpoints import (
    began_as_released,
    discard_checkpoints,
    require_own_checkpoints,
    saved_config,
    saved_steps,
)
from nnjax.train.fit import Run
from nnjax.train.locking import exclusive
from nnjax.train.progress import Progress
from nnjax.train.tensorboard import discard_logs

METRICS_FILE, CHECKPOINTS, LOGS = "metrics.jsonl", "checkpoints", "tensorboard"

_FIRST_WEIGHTS = f"{CHECKPOINTS}/start.bin"  # of an .ini's run that saves over them


def job_of(config: Config, as_released: bool = False) -> Job | Compressing:
    import_all(config.model.imports or ())
    job = (build_job if config.model.ini is None else IniJob.of)(config, as_released)
    return Compressing(job, config) if config.prune or config.quantize else job


def train_into(
    folder: Path, config_path: Path, config: Config, *, resume: bool, overwrite: bool
) -> Run:
    """Train, writing to `folder` only once config and data have passed every check.

    Of several hosts, the first writes.
    """
    if resume and overwrite:
        raise NnjaxError("--resume keeps the run and --overwrite discards it. Pass only one.")
    hosts = Hosts.all()
    hosts.require_same(by_key(config) | {"--resume": resume})
    with contextlib.ExitStack() as stack:

        def take_folder() -> None:
            if folder.exists() and not folder.is_dir():
                raise NnjaxError(f"{folder}: this is a file. Give --out a folder.")
            stack.enter_context(exclusive(folder))
            require_own_checkpoints(folder / CHECKPOINTS)
            with located(folder):
                _require_free(folder, config_path, config, resume=resume, overwrite=overwrite)
            if not overwrite:
                with located(config_path):
                    is_resuming = resume and holds_data(folder / METRICS_FILE)
                    require_free_save_paths(config, is_resuming=is_resuming)

        hosts.on_first(take_folder)
        as_released = resume and began_as_released(folder / CHECKPOINTS, hosts)
        with hosts.together(), located(config_path):
            job = job_of(_as_begun(folder, config) if resume else config, as_released)
            describe(job.model)  # a network that cannot be saved is refused before it trains
        writer = _Writer(folder, config, resume)
        run = job.train(
            checkpoints=folder / CHECKPOINTS,
            resume=resume,
            progress=True,
            on_progress=writer,
            tensorboard=folder / LOGS if config.train.tensorboard else None,
            _config=resolved(config),
        )
        hosts.on_first(export, run.model, folder / MODEL_FILE)
    return run


def _as_begun(folder: Path, config: Config) -> Config:
    if not (rewritten_weights(config) and (folder / _FIRST_WEIGHTS).is_file()):
        return config
    model = config.model.model_copy(update={"weights": str(folder / _FIRST_WEIGHTS)})
    return config.model_copy(update={"model": model})


def _require_free(
    folder: Path, config_path: Path, config: Config, *, resume: bool, overwrite: bool
) -> None:
    taken = [name for name in (CONFIG_FILE, METRICS_FILE, MODEL_FILE) if (folder / name).exists()]
    taken += [CHECKPOINTS] if saved_steps(folder / CHECKPOINTS) else []
    if taken and not (resume or overwrite):
        raise NnjaxError(
            f"it already holds {listing(taken)}. Pass --resume to go on with that run or "
            "--overwrite to discard it, or choose another --out."
        )
    if (
        CONFIG_FILE in taken
        and config_path.samefile(folder / CONFIG_FILE)
        and METRICS_FILE not in taken
    ):
        raise NnjaxError(f"the run would replace your own {CONFIG_FILE}. Choose another --out.")
    loaded = Path(config.model.load or config_path).resolve()
    if folder.resolve() in (loaded, loaded.parent) and config.model.load and MODEL_FILE in taken:
        raise NnjaxError(
            "the run would replace the model that it starts from. Choose another --out."
        )
    if resume and taken:
        # People edit or lose the folder's own file, so the checkpoints keep a copy.
        begun = run_config(folder, saved_config(folder / CHECKPOINTS))
        if begun is None or (MODEL_FILE in taken and CHECKPOINTS not in taken):
            raise NnjaxError(
                f"it holds {listing(taken)}, but no run to resume. "
                "Pass --overwrite to train afresh, or choose another --out."
            )
        require_resumable(begun, config)


class _Writer:
    """Sets the folder up when the run starts, then adds a line of metrics for each epoch."""

    def __init__(self, folder: Path, config: Config, resume: bool) -> None:
        self._folder, self._config, self._resume = folder, config, resume
        self._rows: int | None = None

    def __call__(self, progress: Progress) -> None:
        lines = "".join(json.dumps(row) + "\n" for row in progress.history[self._rows or 0 :])
        if self._rows is None:
            self._set_up()
            # A resumed run repeats the epochs after its checkpoint, so their lines go.
            write_atomically(self._folder / METRICS_FILE, lines.encode())
        elif lines:
            append_atomically(self._folder / METRICS_FILE, lines.encode())
        self._rows = len(progress.history)

    def _set_up(self) -> None:
        """In this order, a kill at any point leaves the old run or the new one able to resume."""
        folder, first_weights = self._folder, self._folder / _FIRST_WEIGHTS
        if not self._resume:
            (folder / MODEL_FILE).unlink(missing_ok=True)
            discard_checkpoints(folder / CHECKPOINTS)
            discard_logs(folder / LOGS)
            first_weights.unlink(missing_ok=True)
        write_atomically(folder / CONFIG_FILE, tomli_w.dumps(resolved(self._config)).encode())
        if (weights := rewritten_weights(self._config)) and not first_weights.exists():
            write_atomically(first_weights, weights.read_bytes())
