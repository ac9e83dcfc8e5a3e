"""Training into a run folder, which holds the resolved config, metrics, checkpoints and model."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path

import tomli_w

from nnjax.config.compression import CompressedJob
from nnjax.config.ini_job import IniJob, require_free_save_paths, rewritten_weights
from nnjax.config.job import TrainingJob, build_training_job
from nnjax.config.load import by_key, require_resumable, resolved, run_config
from nnjax.config.schema import Config
from nnjax.config.user_code import import_all
from nnjax.data.splitting import DATA_RULES
from nnjax.distributed.hosts import Hosts
from nnjax.errors import NnjaxError, listing, located, require_extra
from nnjax.files import export
from nnjax.filesystem import (
    CONFIG_FILE,
    METRICS_FILE,
    MODEL_FILE,
    append_atomically,
    holds_data,
    write_atomically,
)
from nnjax.nn.serialization import describe
from nnjax.train.checkpoint import manager
from nnjax.train.checkpoint.storage import lock_folder
from nnjax.train.fit import Run
from nnjax.train.loop.progress import Progress
from nnjax.train.loop.tensorboard import discard_logs
from nnjax.train.metrics import History

CHECKPOINTS, LOGS = "checkpoints", "tensorboard"

_INITIAL_WEIGHTS = f"{CHECKPOINTS}/start.bin"  # a copy, if an .ini saves over them


def build_job(config: Config, data_rules: int = DATA_RULES) -> TrainingJob | CompressedJob:
    """Import the user's code, then build the job that a config describes."""
    import_all(config.model.imports or ())
    job = (build_training_job if config.model.ini is None else IniJob.of)(config, data_rules)
    return CompressedJob(job, config) if config.prune or config.quantize else job


def train_into(
    folder: Path, config_path: Path, config: Config, *, resume: bool, overwrite: bool
) -> Run:
    """Train, writing to `folder` only after the config and the data have passed every check.

    With several hosts, only the first writes.
    """
    with _opened(folder, config_path, config, resume=resume, overwrite=overwrite) as job:
        writer = _RunWriter(folder, config, resume)
        run = job.train(
            checkpoints=folder / CHECKPOINTS,
            resume=resume,
            progress=True,
            on_progress=writer,
            tensorboard=folder / LOGS if config.train.tensorboard else None,
            config=resolved(config),
        )
        Hosts.all().on_first(writer.finish, run)
    return run


def check_run(
    folder: Path, config_path: Path, config: Config, *, resume: bool, overwrite: bool
) -> None:
    """Make the checks of `train_into`, without training or writing anything."""
    with (
        warnings.catch_warnings(action="ignore"),  # training will give them
        _opened(folder, config_path, config, resume=resume, overwrite=overwrite) as job,
    ):
        if config.train.tensorboard:
            require_extra("tensorboardX", "tensorboard", "train.tensorboard")
        job.stored_model()


@contextlib.contextmanager
def _opened(
    folder: Path, config_path: Path, config: Config, *, resume: bool, overwrite: bool
) -> Iterator[TrainingJob | CompressedJob]:
    """Lock the folder, check that the run may use it, and build the run's job."""
    if resume and overwrite:
        raise NnjaxError("--resume keeps the run and --overwrite discards it. Pass only one.")
    hosts = Hosts.all()
    hosts.require_same(by_key(config) | {"--resume": resume})
    with contextlib.ExitStack() as stack:

        def take_folder() -> None:
            if folder.exists() and not folder.is_dir():
                raise NnjaxError(f"{folder}: this is a file. Give --out a folder.")
            stack.enter_context(lock_folder(folder))
            manager.require_own_checkpoints(folder / CHECKPOINTS)
            with located(folder):
                _require_free(folder, config_path, config, resume=resume, overwrite=overwrite)
            if not overwrite:
                with located(config_path):
                    is_resuming = resume and holds_data(folder / METRICS_FILE)
                    require_free_save_paths(config, is_resuming=is_resuming)

        hosts.on_first(take_folder)
        rules = manager.saved_data_rules(folder / CHECKPOINTS, hosts) if resume else DATA_RULES
        with hosts.sharing_errors(), located(config_path):
            job = build_job(_with_initial_weights(folder, config) if resume else config, rules)
            describe(job.model)  # a network that cannot be saved is refused before it trains
        yield job


def _with_initial_weights(folder: Path, config: Config) -> Config:
    """Point the config at the saved copy of its initial .bin, if the run has overwritten that."""
    if not (rewritten_weights(config) and (folder / _INITIAL_WEIGHTS).is_file()):
        return config
    model = config.model.model_copy(update={"weights": str(folder / _INITIAL_WEIGHTS)})
    return config.model_copy(update={"model": model})


def _require_free(
    folder: Path, config_path: Path, config: Config, *, resume: bool, overwrite: bool
) -> None:
    """Raise if training here would lose a file, or if the run here cannot be resumed."""
    taken = [name for name in (CONFIG_FILE, METRICS_FILE, MODEL_FILE) if (folder / name).exists()]
    taken += [CHECKPOINTS] if manager.saved_steps(folder / CHECKPOINTS) else []
    if taken and not (resume or overwrite):
        raise NnjaxError(
            f"this folder already holds {listing(taken)}. Pass --resume to continue that run "
            "or --overwrite to discard it, or choose another --out."
        )
    configs = [config_path, *(config.extends or ())]
    holds_the_config = CONFIG_FILE in taken and any(map((folder / CONFIG_FILE).samefile, configs))
    if holds_the_config and METRICS_FILE not in taken:
        raise NnjaxError(f"the run would replace your own {CONFIG_FILE}. Choose another --out.")
    loaded = Path(config.model.load or config_path).resolve()
    if folder.resolve() in (loaded, loaded.parent) and config.model.load and MODEL_FILE in taken:
        raise NnjaxError(
            "the run would replace the model that it starts from. Choose another --out."
        )
    if resume and taken:
        # People edit or lose the folder's own file, so the checkpoints keep a copy.
        original = run_config(folder, manager.saved_config(folder / CHECKPOINTS))
        if original is None or (MODEL_FILE in taken and CHECKPOINTS not in taken):
            raise NnjaxError(
                f"this folder holds {listing(taken)}, but no run to resume. "
                "Pass --overwrite to train afresh, or choose another --out."
            )
        require_resumable(original, config)


def _as_lines(history: History) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in history).encode()


class _RunWriter:
    """Sets up the folder when the run starts, then appends a line of metrics for each epoch."""

    def __init__(self, folder: Path, config: Config, resume: bool) -> None:
        self._folder, self._config, self._resume = folder, config, resume
        self._rows: int | None = None

    def __call__(self, progress: Progress) -> None:
        lines = _as_lines(progress.history[self._rows or 0 :])
        if self._rows is None:
            self._set_up()
            # A resumed run repeats the epochs after its checkpoint, so drop their lines.
            write_atomically(self._folder / METRICS_FILE, lines)
        elif lines:
            append_atomically(self._folder / METRICS_FILE, lines)
        self._rows = len(progress.history)

    def finish(self, run: Run) -> None:
        """Save the model, and the history with any metrics of the model once it is compressed."""
        write_atomically(self._folder / METRICS_FILE, _as_lines(run.history))
        export(run.model, self._folder / MODEL_FILE)

    def _set_up(self) -> None:
        """Discard any old run, in an order that leaves one of the two resumable after a kill."""
        folder, initial_weights = self._folder, self._folder / _INITIAL_WEIGHTS
        if not self._resume:
            (folder / MODEL_FILE).unlink(missing_ok=True)
            manager.discard_checkpoints(folder / CHECKPOINTS)
            discard_logs(folder / LOGS)
            initial_weights.unlink(missing_ok=True)
        write_atomically(folder / CONFIG_FILE, tomli_w.dumps(resolved(self._config)).encode())
        if (weights := rewritten_weights(self._config)) and not initial_weights.exists():
            write_atomically(initial_weights, weights.read_bytes())
