"""Kill `nnjax train` at random moments, resume it, and compare its files with an unbroken run's.

python -m tests.kills [--kills 50] [--seed 0] [--signal KILL] [--runs float16 ini ...]
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from nnjax.cli import main as command
from tests.support import blobs

CONFIG = """
[data]
train = "data.npz"
validation = { path = "data.npz", inputs = "x", label = "doubtful" }
[model]
layers = [
  { type = "fully_connected", units = 8, activation = "relu" },
  { type = "dropout", rate = 0.2 },
  { type = "fully_connected", units = 3 },
]
[optimizer]
learning_rate = 0.02
schedule = { type = "cosine", warmup_steps = 3 }
[train]
loss = "cross_entropy"
epochs = 6
batch_size = 8
"""
INI = """
[model]
loss = cross
epochs = 7
batch_size = 8
continue_train = true
save_path = last.bin
save_best_path = best.bin
[optimizer]
type = adam
learning_rate = 0.02
decay_rate = 0.5
decay_steps = 20
[train_set]
type = file
path = data.dat
[valid_set]
type = file
path = data.dat
[in]
type = input
input_shape = 4
[head]
type = fully_connected
unit = 3
activation = softmax
"""
# An epoch has five or six steps, so most checkpoints fall inside one.
EVERY = "train.checkpoint_every=8"
RUNS = {
    "float16": ["c.toml", "train.precision=float16"],
    "early": [
        *("c.toml", "train.epochs=40", "train.patience=3", "train.keep_best=true"),
        "train.keep_checkpoints=1",
    ],
    "pruning": ["c.toml", "prune.sparsity=0.5"],
    "quantising": ["c.toml", "quantize.format=int8", "quantize.when=before"],
    "ini": ["model.ini", "model.weights=last.bin"],
}
MOMENTS = ("in a save", "among the steps", "at any time")

# Each run is a new process, which finds its imports done.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["tests.support", "nnjax.cli", "nnjax.config.run_folder", "orbax.checkpoint"]
)


class Project:
    """A config and its data in a folder, and the files that an unbroken run leaves there."""

    def __init__(self, home, name):
        self._home, self._arguments = home, RUNS[name]
        self._folder, self._clean = home / name, home / f"{name}, clean"
        self._run = self._folder / "run"
        self._write_inputs()
        if name == "ini":
            self._finish(self._start("model.ini", "model.epochs=1"))
            shutil.rmtree(self._run)
        shutil.copytree(self._folder, self._clean)
        began = time.monotonic()
        self._finish(self._start(*self._arguments))
        self._seconds, self._expected = time.monotonic() - began, self._files()
        self.history = self._metrics()

    def kill_and_resume(self, moment, number, rng):
        """What the signal left behind, and the names of the files that differ in the end."""
        while not self._killed(moment, number, rng):
            self._seconds *= 0.7
        rows = self._metrics()
        assert rows == self.history[: len(rows)]
        left = sorted(path.name for path in self._run.glob("checkpoints/*"))
        self._finish(self._start(*self._arguments))
        assert not list(self._run.rglob(".nnjax-partial-*"))
        found = self._files()
        names = found | self._expected
        return left, [name for name in names if found.get(name) != self._expected.get(name)]

    def _killed(self, moment, number, rng):
        """False if the run was over too soon."""
        shutil.rmtree(self._folder)
        shutil.copytree(self._clean, self._folder)
        process = self._start(*self._arguments)
        if moment == "at any time":
            process.join(rng.uniform(0, self._seconds))
        else:
            epochs = rng.randrange(1, len(self.history))
            _wait(process, lambda: len(self._metrics()) >= epochs)
            if moment == "in a save":
                _wait(process, lambda: any(self._run.glob("checkpoints/.nnjax-partial-*")))
            process.join(rng.uniform(0, 0.05))
        if process.is_alive():
            os.kill(process.pid, number)
        process.join()
        assert process.exitcode in (0, -number, 128 + number), self._log()
        return process.exitcode != 0

    def _start(self, config, *changes):
        arguments = ["train", config, "--out", "run", "--resume"]
        arguments += [f"--set={change}" for change in (EVERY, *changes)]
        process = _PROCESSES.Process(target=_train, args=(self._folder, arguments), daemon=True)
        process.start()
        return process

    def _finish(self, process):
        process.join()
        assert process.exitcode == 0, self._log()

    def _log(self):
        return (self._home / "log").read_text()

    def _metrics(self):
        path = self._run / "metrics.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def _files(self):
        paths = [*self._folder.glob("*.bin"), *self._run.glob("*.*")]
        return {path.name: path.read_bytes() for path in paths}

    def _write_inputs(self):
        x, y = blobs(43)
        doubtful = np.where(np.arange(len(y)) % 3, y, 1)  # so that an early epoch is the best
        self._folder.mkdir()
        np.savez(self._folder / "data.npz", x=4 * x, y=y, doubtful=doubtful)
        np.hstack([x, np.eye(3, dtype=np.float32)[y]]).tofile(self._folder / "data.dat")
        (self._folder / "c.toml").write_text(CONFIG)
        (self._folder / "model.ini").write_text(INI)


def _train(folder, arguments):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    jax.config.update("jax_compilation_cache_dir", str(folder.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with (folder.parent / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    command(arguments)


def _wait(process, is_time):
    while process.is_alive() and not is_time():
        time.sleep(0.002)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--signal", choices=["KILL", "TERM", "INT"], default="KILL")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    rng, number = random.Random(options.seed), signal.Signals[f"SIG{options.signal}"]
    failed = half_written = 0
    with tempfile.TemporaryDirectory() as home:
        projects = {name: Project(Path(home), name) for name in options.runs}
        for kill in range(options.kills):
            name, moment = options.runs[kill % len(projects)], rng.choice(MOMENTS)
            left, different = projects[name].kill_and_resume(moment, number, rng)
            failed += bool(different)
            half_written += any("partial" in one for one in left)
            print(f"{name}, {moment}: left {left}; differs in {different or 'nothing'}", flush=True)
    print(
        f"{options.kills} kills, {half_written} left a save half done, {failed} ended differently"
    )
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
