"""Check the GPU kernels, tune their tiles, and time them and float16 training beside peers.

It needs only JAX, Optax and PyTorch, and prints its report as Markdown.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import time

from benchmarks.workloads import WORKLOADS

# The most seconds that each may take. What one leaves over goes to the next.
PARTS = {"checks": 90, "training": 260, "products": 220}


def shape(text):
    inputs, units = map(int, text.split("x"))
    return inputs, units


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--shapes", nargs="+", type=shape, default=[(8192, 8192)], help="INxOUT")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes, on the CPU too; stores no tiles"
    )
    return parser.parse_args()


def run_part(name, arguments, deadline):
    import jax
    import torch

    from benchmarks.gpu.timing import report

    if not arguments.rehearse and not (
        jax.default_backend() == "gpu" and torch.cuda.is_available()
    ):
        sys.exit("JAX and PyTorch must both see a GPU. Install their CUDA builds, or --rehearse.")
    card, versions = (
        jax.devices()[0].device_kind,
        f"jax {jax.__version__}, torch {torch.__version__}",
    )
    note = "; a rehearsal, whose figures mean nothing" * arguments.rehearse
    report(f"\n## {name.capitalize()}\n\n{card}, {versions}{note}\n")
    sys.exit(not importlib.import_module(f"benchmarks.gpu.{name}").run(arguments, deadline))


def main():
    arguments, start, failed = parse_arguments(), time.time(), []
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    os.environ.pop("NNJAX_KERNELS", None)
    parts = [name for name in PARTS if name in arguments.parts]
    for i, name in enumerate(parts):
        deadline = start + sum(PARTS.values()) - sum(PARTS[later] for later in parts[i + 1 :])
        # A faulty kernel can hang or spoil its whole process, so each part has its own.
        part = multiprocessing.get_context("spawn").Process(
            target=importlib.import_module("benchmarks.gpu.__main__").run_part,
            args=(name, arguments, deadline),
        )
        part.start()
        part.join(deadline - time.time())
        if part.is_alive():
            print(f"\nOut of time. With `--parts {name}` it has all of the time.")
            part.kill()
        failed += [name] * (part.exitcode != 0)
    print(f"\n{time.time() - start:.0f} s. Failed: {', '.join(failed) or 'nothing'}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
