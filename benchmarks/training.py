"""Training through `nnjax.fit` in each precision, beside plain JAX, Keras, Flax and PyTorch."""

import argparse
import functools
import importlib.metadata
import math
import statistics
import time

import numpy as np
import optax

import nnjax
from benchmarks import limits, trainers
from benchmarks.workloads import LEARNING_RATE, WORKLOADS
from nnjax.kernels.cpu import library

# A slow peer stops at the first epoch past this, by when its start no longer counts.
ENOUGH_SECONDS = 4


def seconds(function):
    time.sleep(0.2)  # lets the last framework's threads stop spinning
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def best_keras(workload, make=trainers.keras_fit):
    choices = sorted({1, min(50, workload.steps_per_epoch), workload.steps_per_epoch})
    trains = [make(workload, steps_per_execution) for steps_per_execution in choices]
    return min(trains, key=lambda t: min(seconds(functools.partial(t, 1))[0] for _ in range(2)))


def keras_in(workload, precision):
    return best_keras(workload, functools.partial(trainers.keras_fit, precision=precision))


def scan(workload, precision):
    """With the one compiler option that `fit` sets."""
    return trainers.jax_scan(workload, {"xla_cpu_prefer_vector_width": 512})


# The peers have no fast float16 on a CPU.
TRAINERS = {
    "nnjax": (trainers.nnjax_fit, ["float32", "float16", "bfloat16"]),
    "scan": (scan, ["float32"]),
    "keras": (keras_in, ["float32", "bfloat16"]),
    "flax": (trainers.flax_nnx, ["float32", "bfloat16"]),
    "torch": (trainers.torch_eager, ["float32", "bfloat16"]),
}


def timed(workload, makers, expected, rounds):
    """For each (trainer, precision), the seconds of a step in each round, and of compiling."""
    runs, compile_seconds = {}, {}
    for who, make in makers.items():
        train = make(workload)
        first, loss = seconds(functools.partial(train, 1, check=True))
        tolerance = 2e-3 if who[1] == "float32" else 1e-2
        np.testing.assert_allclose(loss, expected, tolerance, err_msg=f"{who} against float64")
        epoch = seconds(functools.partial(train, 1))[0]
        compile_seconds[who] = max(first - epoch, 0)
        enough = math.inf if who[0] == "nnjax" else math.ceil(ENOUGH_SECONDS / epoch)
        runs[who] = train, min(workload.epochs, enough)
    times = {who: [] for who in runs}
    for _ in range(rounds):
        for who, (train, epochs) in runs.items():
            steps = epochs * workload.steps_per_epoch
            times[who].append(seconds(functools.partial(train, epochs))[0] / steps)
    return times, compile_seconds


def ratio(ours, theirs):
    ratios = np.divide(theirs, ours)
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def report(name, workload, times, compile_seconds):
    rates = {arithmetic: limits.peak_rate(arithmetic) for arithmetic in ("float32", "bfloat16")}
    print(f"\n{name}; peak GFLOP/s:", *(f"{a} {rate / 1e9:.0f}" for a, rate in rates.items()))
    print("| Trainer | ms a step | Share of the limit | nnjax's speed over it | Compile, s |")
    print("|---|---|---|---|---|")
    for (who, precision), own in times.items():
        step = statistics.median(own)
        share = workload.flops / step / rates.get(precision, rates["float32"])
        ours = times["nnjax", "float32" if who == "nnjax" else precision]
        print(
            f"| {who}, {precision} | {step * 1e3:.3g} | {share:.0%} | {ratio(ours, own)} "
            f"| {compile_seconds[who, precision]:.1f} |",
            flush=True,
        )


def report_best(times):
    best = {}
    for (who, precision), own in sorted(times.items(), key=lambda item: -np.median(item[1])):
        best[who] = precision, own
    precision, ours = best.pop("nnjax")
    for who, (theirs, own) in best.items():
        print(f"best of each: nnjax in {precision} over {who} in {theirs}: {ratio(ours, own)}")


def report_memory(workload):
    model, data = trainers.nnjax_model(workload), workload.data()
    settings = {"loss": "cross_entropy", "optimizer": optax.adam(LEARNING_RATE)}
    for precision in TRAINERS["nnjax"][1]:
        plan = nnjax.plan(
            model, data, **settings, precision=precision, batch_size=workload.batch[0]
        )
        saved, peak = plan.totals["activations"] / 2**20, plan.peak_bytes / 2**20
        print(f"MiB in {precision}: {saved:.3g} of saved activations, {peak:.3g} at the peak")


def print_versions():
    names = ["jax", "keras", "flax", "torch"]
    print(*(f"{n} {importlib.metadata.version(n)}" for n in names), library.describe(), sep=", ")


def main():
    on_cpu = [name for name in WORKLOADS if name != "big"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=on_cpu, default=on_cpu)
    parser.add_argument("--peers", nargs="*", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    print_versions()
    makers = {
        (who, precision): functools.partial(make, precision=precision)
        for who, (make, precisions) in TRAINERS.items()
        for precision in precisions
        if who in ("nnjax", *arguments.peers)
    }
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        expected = trainers.torch_eager(workload, "float64")(1)
        times, compile_seconds = timed(workload, makers, expected, arguments.rounds)
        report(name, workload, times, compile_seconds)
        report_best(times)
        report_memory(workload)


if __name__ == "__main__":
    main()
