"""How time and memory grow with ten times the files, and how fast a folder trains beside arrays.

Each size is measured in a process of its own, with an empty cache. Name cases to run only those.
"""

import argparse
import ctypes
import dataclasses
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CLASSES, ROUNDS, DISTINCT_FILES = 10, 7, 200
MAX_TIME_RATIO, MAX_ADDED_MIB, MIN_SPEED = 11, 32, 0.9

DENSE = """
  { type = "flatten" },
  { type = "fully_connected", units = 256, activation = "relu" },
  { type = "fully_connected", units = 128, activation = "relu" },
"""
CONVOLUTIONS = """
  { type = "conv", filters = 16, kernel_size = [3, 3], stride = 2, activation = "relu" },
  { type = "conv", filters = 32, kernel_size = [3, 3], stride = 2, activation = "relu" },
  { type = "flatten" },
"""
LOG_MEL = """
  { type = "log_mel" },
  { type = "conv", filters = 32, kernel_size = 5, activation = "relu" },
  { type = "mean_over_time" },
"""
KEYWORDS = """
  { type = "log_mel" },
  { type = "conv", filters = 32, kernel_size = 5, activation = "relu" },
  { type = "conv", filters = 32, kernel_size = 5, dilation = 2, activation = "relu" },
  { type = "conv", filters = 32, kernel_size = 5, dilation = 4, activation = "relu" },
  { type = "mean_over_time" },
"""
CONFIG = """
[data]
train = "files"
standardize = true
[model]
layers = [{layers} {{ type = "fully_connected", units = {classes} }}]
[train]
loss = "cross_entropy"
batch_size = {batch}
"""


def pictures(*shape):
    def write(path, random):
        from PIL import Image

        pixels = random.integers(0, 256, shape, np.uint8)
        Image.fromarray(pixels).save(path := path.with_suffix(".png"), compress_level=1)
        return path

    return write


def clip(path, random):
    """One second, which has to be resampled."""
    import soundfile

    soundfile.write(path := path.with_suffix(".wav"), random.uniform(-0.5, 0.5, 22050), 22050)
    return path


# Each with its smaller number of files, its layers and its batch size.
CASES = {
    "icons": (pictures(28, 28), 5000, DENSE, 128),
    "pictures": (pictures(96, 96, 3), 1250, CONVOLUTIONS, 32),
    "sound": (clip, 600, LOG_MEL, 32),
    "keywords": (clip, 600, KEYWORDS, 32),
}


def now():
    """The wall time, and the CPU time of all threads, which a busy machine changes less."""
    return np.array([time.monotonic(), time.process_time()])


def seconds_an_epoch(job):
    """The times of a run's second epoch."""
    ends = {}
    job.train(epochs=2, on_progress=lambda done: ends.setdefault(len(done.history), now()))
    return ends[2] - ends[1]


def with_peak_mib(function, *arguments):
    """A call's result, and the process's peak resident size during that call alone.

    What was freed earlier is first given back. The compiler's threads leave tens of MiB, which vary
    from run to run, and which would hide as much growth.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    result = function(*arguments)
    return result, int(
        re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    ) / 1024


def measure(config_path, rounds):
    import jax

    from nnjax.config.load import read_config
    from nnjax.config.run_folder import build_job
    from nnjax.data.sources.registry import open_source
    from nnjax.data.sources.source import Selection

    config, cache = read_config(config_path), os.environ["NNJAX_CACHE"]
    open_source(next(config_path.parent.glob("files/*/*")), Selection())  # imports the decoder

    def seconds_to_read():
        start = now()
        build_job(config)
        return now() - start

    readings = []
    for attempt in range(1 if rounds else 3):  # a short time varies more
        os.environ["NNJAX_CACHE"] = f"{cache}/{rounds}-{attempt}"
        readings.append(with_peak_mib(seconds_to_read))
    (again, _), job = seconds_to_read(), build_job(config)
    job.train(epochs=1)  # compiles
    epoch, training_mib = with_peak_mib(seconds_an_epoch, job)
    loaded = dataclasses.replace(job.data, examples=jax.tree.map(np.asarray, job.data.examples))
    arrays = dataclasses.replace(job, data=loaded)
    speeds = [(seconds_an_epoch(arrays) / seconds_an_epoch(job)).tolist() for _ in range(rounds)]
    return {
        "first": (np.median([seconds for seconds, _ in readings], axis=0) + epoch).tolist(),
        "again": again,
        "mib": [readings[0][1], training_mib],
        "speeds": speeds,
    }


def run_case(name, fraction):
    write, count, layers, batch = CASES[name]
    count, random, written, results = round(count * fraction), np.random.default_rng(0), [], []
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text(CONFIG.format(layers=layers, classes=CLASSES, batch=batch))
        for added, rounds in ((range(count), 0), (range(count, 10 * count), ROUNDS)):
            for i in added:
                path = Path(folder, "files", str(i % CLASSES), str(i))
                path.parent.mkdir(parents=True, exist_ok=True)
                if i < DISTINCT_FILES:
                    written.append(write(path, random))
                else:  # a link is decoded like any file, and is far quicker to make and to delete
                    original = written[i % DISTINCT_FILES]
                    path.with_suffix(original.suffix).hardlink_to(original)
            command = [sys.executable, "-m", "benchmarks.folders", "--one", config, str(rounds)]
            env = os.environ | {"NNJAX_CACHE": f"{folder}/cache"}
            done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=env)
            results.append(json.loads(done.stdout))
    small, large = results
    ratio, cpu_ratio = np.divide(large["first"], small["first"])
    speeds, cpu_speeds = zip(*large["speeds"], strict=True)
    reading, training = (
        f"{a:.0f} and {b:.0f}" for a, b in zip(small["mib"], large["mib"], strict=True)
    )
    print(
        f"{name}, {count:,} and {10 * count:,} files: read and one epoch in "
        f"{small['first'][0]:.2f} and {large['first'][0]:.2f} s ({ratio:.1f} times, or "
        f"{cpu_ratio:.1f} by CPU time); {reading} MiB to read, {training} MiB to train; "
        f"read again in {large['again']:.2f} s; later epochs at "
        f"{statistics.median(speeds):.2f} ({min(speeds):.2f}-{max(speeds):.2f}) of arrays' speed, "
        f"or {statistics.median(cpu_speeds):.2f} by CPU time",
        flush=True,
    )
    is_flat = np.subtract(large["mib"], small["mib"]).max() <= MAX_ADDED_MIB
    return ratio <= MAX_TIME_RATIO and is_flat and statistics.median(speeds) >= MIN_SPEED


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--fraction", type=float, default=1, help="of the usual number of files")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(Path(options.one[0]), int(options.one[1]))))
    else:
        held = [run_case(name, options.fraction) for name in options.cases or CASES]
        sys.exit(0 if all(held) else "a folder was too slow, or took too much memory")
