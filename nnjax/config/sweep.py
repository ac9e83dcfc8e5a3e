"""Training a grid of configs in one process, each into its own run folder."""

import gc
import warnings
from collections.abc import Mapping
from pathlib import Path

from nnjax.config.load import flatten, resolved, run_config
from nnjax.config.run_folder import check_run, train_into
from nnjax.config.schema import Config
from nnjax.distributed.hosts import Hosts
from nnjax.errors import NnjaxError, NonFiniteError, located
from nnjax.filesystem import CONFIG_FILE, METRICS_FILE, MODEL_FILE
from nnjax.train.loop.progress import print_status


def train_sweep(
    folder: Path, config_path: Path, configs: Mapping[str, Config], *, resume: bool, overwrite: bool
) -> list[Path]:
    """Check every run, then train each in turn, and return their folders.

    A run that diverges is left unfinished, with a warning, and the others go on.
    """
    hosts, flags = Hosts.all(), {"resume": resume, "overwrite": overwrite}
    hosts.require_same({"--sweep": list(configs), "--resume": resume, "--overwrite": overwrite})
    waiting = dict(configs)
    if resume and not overwrite:
        finished = hosts.on_first(lambda: [n for n in configs if _is_done(folder / n, configs[n])])
        for name in hosts.all_gather(finished)[0]:
            del waiting[name]
    for name, config in waiting.items():
        with located(f"run {name}"):
            check_run(folder / name, config_path, config, **flags)
    diverged = 0
    for number, (name, config) in enumerate(configs.items(), 1):
        if hosts.is_first:
            done = " has finished already" * (name not in waiting)
            print_status(f"run {number} of {len(configs)}{done}: {name}")
        if name not in waiting:
            continue
        try:
            with located(f"run {name}"):
                train_into(folder / name, config_path, config, **flags)
        except NonFiniteError as error:
            if (diverged := diverged + 1) == len(configs):
                raise NnjaxError(f"every run of the sweep diverged. The last: {error}") from None
            warnings.warn(str(error), stacklevel=2)
        gc.collect()  # a run's data and state are in reference cycles
    return [folder / name for name in configs]


def _is_done(folder: Path, config: Config) -> bool:
    """Whether this config's run has finished, and none of its inputs has been written since.

    In any other case, resuming the run finds out whether it still is the same one.
    """
    if not all((folder / name).is_file() for name in (CONFIG_FILE, METRICS_FILE, MODEL_FILE)):
        return False
    settings, saved = resolved(config), run_config(folder)
    inputs = [Path(path) for key, path in flatten(settings) if key.endswith((".path", ".load"))]
    written = [file.stat().st_mtime for file in [folder / METRICS_FILE, *inputs] if file.exists()]
    is_newest = (folder / MODEL_FILE).stat().st_mtime >= max(written)
    return is_newest and saved is not None and resolved(saved) == settings
