"""float32 training through `nnjax.fit`, beside hand-written JAX, Keras, Flax and PyTorch."""

import argparse
import functools
import importlib.metadata
import statistics
import time

import jax
import numpy as np

from benchmarks import trainers
from benchmarks.workloads import WORKLOADS


def seconds(function):
    time.sleep(0.2)  # lets the last framework's threads stop spinning
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def matrix_rate():
    """FLOP/s of the best large float32 product that XLA reaches here."""
    a = jax.device_put(np.random.default_rng(0).standard_normal((3072, 3072), np.float32))
    product = jax.jit(jax.numpy.matmul)
    return (
        2
        * len(a) ** 3
        / min(seconds(lambda: product(a, a).block_until_ready())[0] for _ in range(6))
    )


def best_keras(workload, make=trainers.keras_fit):
    choices = sorted({1, min(50, workload.steps_per_epoch), workload.steps_per_epoch})

    def steady(steps_per_execution):
        train = functools.partial(make(workload, steps_per_execution), 1)
        return min(seconds(train)[0] for _ in range(3))

    return make(workload, min(choices, key=steady))


PEERS = {
    "scan": trainers.jax_scan,
    # The same, with the one compiler option that `fit` sets.
    "scan512": functools.partial(
        trainers.jax_scan, compiler_options={"xla_cpu_prefer_vector_width": 512}
    ),
    "keras": best_keras,
    "flax": trainers.flax_nnx,
    "torch": trainers.torch_eager,
}


def compare(name, workload, makers, expected, rounds, rate):
    """Print a row for each trainer, of which nnjax is the first."""
    trains, compile_seconds = {}, {}
    for who, make in makers.items():
        train = trains[who] = make(workload)
        first, loss = seconds(functools.partial(train, 1, check=True))
        np.testing.assert_allclose(loss, expected, rtol=2e-3, err_msg=f"{who} against float64")
        compile_seconds[who] = max(first - seconds(functools.partial(train, 1))[0], 0)

    times = {who: [] for who in trains}
    for _ in range(rounds):
        for who, train in trains.items():
            times[who].append(
                seconds(functools.partial(train, workload.epochs))[0] / workload.steps
            )
    for who, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(own, times["nnjax"], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        step = statistics.median(own)
        print(
            f"| {name} | {who} | {step * 1e3:.3g} | {'' if who == 'nnjax' else ratio} "
            f"| {workload.flops / step / rate:.0%} | {compile_seconds[who]:.1f} |",
            flush=True,
        )


def print_header(rate):
    print(
        *(
            f"{name} {importlib.metadata.version(name)}"
            for name in ["jax", "keras", "flax", "torch"]
        ),
        sep=", ",
    )
    print(f"{jax.devices()[0].device_kind}, matrix rate {rate / 1e9:.0f} GFLOP/s\n")
    print(
        "| Workload | Trainer | ms a step | nnjax's speed over it | Share of matrix rate | "
        "Compile, s |"
    )
    print("|---|---|---|---|---|---|")


def main():
    on_cpu = [name for name in WORKLOADS if name != "big" or jax.default_backend() != "cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=on_cpu)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    rate = matrix_rate()
    print_header(rate)
    makers = {"nnjax": trainers.nnjax_fit} | {who: PEERS[who] for who in arguments.peers}
    for name in arguments.workloads:
        expected = trainers.torch_eager(WORKLOADS[name], "float64")(1)
        compare(name, WORKLOADS[name], makers, expected, arguments.rounds, rate)


if __name__ == "__main__":
    main()
