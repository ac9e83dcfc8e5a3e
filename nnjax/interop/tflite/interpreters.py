"""Running files in the real runtimes, in a subprocess, so that a crash does not end this one."""

import importlib.util
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnjax.errors import NnjaxError, how_to_install
from nnjax.interop.tflite.schema import IDENTIFIERS

# The Python module of each runtime, by the extra of nnjax that installs it.
_MODULES = {"tflm": "tflite_micro", "litert": "ai_edge_litert", "onert": "onert"}
_RUNNER = Path(__file__).with_name("runner.py")


class UnfitProcessorError(NnjaxError):
    """The runtime was built for instructions that this processor lacks."""


class RuntimeJob(NamedTuple):
    """A file to run, and for each of its inputs the tensors of all runs, stacked."""

    content: bytes
    inputs: Sequence[np.ndarray]


def is_installed(target: str) -> bool:
    return _fits_processor(target) and bool(importlib.util.find_spec(_MODULES[_extra(target)]))


def require_installed(target: str) -> None:
    if not _fits_processor(target):
        raise UnfitProcessorError(
            f"verifying runs {target} itself, which needs a 64-bit Arm processor; this one is "
            f"{platform.machine()}. Verify on an Arm machine, or export without verifying."
        )
    if not is_installed(target):
        raise NnjaxError(
            f"verifying runs {target} itself, which is not installed. "
            + how_to_install(_extra(target))
        )


def run_files(
    target: str, jobs: Sequence[RuntimeJob], arena: int = 0, python: Sequence[str] = ()
) -> list[list[np.ndarray]]:
    """Run jobs and return their outputs. Nothing is reset between a job's runs.

    Args:
        arena: The size of tflite-micro's tensor arena, in bytes.
        python: The command that starts another Python to run them, such as one in an emulator.
    """
    if not python:
        require_installed(target)
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for index, (content, inputs) in enumerate(jobs):
            kind = "circle" if content[4:8] == IDENTIFIERS["circle"] else "tflite"
            paths.append(Path(folder, f"{index}.{kind}"))
            paths[-1].write_bytes(content)
            np.savez(f"{paths[-1]}.in.npz", *inputs)
        command = [*(python or [sys.executable]), "-P", _RUNNER, target, str(arena), *paths]
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)  # type: ignore[arg-type]
        results = [f"{path}.out.npz" for path in paths]
        if ended.returncode or not Path(results[-1]).exists():
            raise _failure(target, ended.returncode, ended.stdout.decode(errors="replace"))
        return [_arrays(result) for result in results]


def _extra(target: str) -> str:
    """The extra that installs a target's runtime: `litert` for `litert_arm`."""
    return target.partition("_")[0]


def _fits_processor(target: str) -> bool:
    return not target.endswith("_arm") or platform.machine().lower() in ("aarch64", "arm64")


def _arrays(path: str) -> list[np.ndarray]:
    with np.load(path) as archive:
        return list(archive.values())


def _failure(target: str, status: int, log: str) -> NnjaxError:
    if status == -signal.SIGILL:
        return UnfitProcessorError(
            f"not verified: {target} needs instructions that this processor lacks (for GGML "
            "weights, AVX-512 VNNI). Verify on another machine, or export without verifying."
        )
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    said = [line for line in log.splitlines() if line.strip() and not line.startswith((" ", "["))]
    return NnjaxError(
        f"not verified: {target} {how} on the file. Check that its version is the tested one, or "
        "try another format or target." + "".join(f"\n  {line}" for line in said[-4:])
    )
