"""Generated C on emulated microcontrollers, beside tflite-micro with CMSIS-NN.

The models are in `reference/tflite` of the folder that NNJAX_REFERENCE names. Every output is
compared with the model's.
"""

import argparse
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import nnjax
from benchmarks.export import REFERENCE
from nnjax import nn
from nnjax.interop.c import boards
from nnjax.interop.c.export import to_c
from nnjax.interop.c.harness import call_models, harness_files, model_files
from nnjax.interop.c.verification import calls_for, expected_for, require_correct


class Cost(NamedTuple):
    """Instructions on each board, and bytes on the Cortex-M4."""

    instructions: dict[str, float]
    code: int
    constants: int
    ram: int


# tflite-micro 90b983c2 with CMSIS-NN 4ab83cc3, built by GCC 12.2 and run in the same emulator.
# Its constants are the model's file, and its RAM is the arena, its statics and the stack.
PEER = {
    "kws_ref_model": Cost({"cortex-m4": 7.42e6, "cortex-m55": 1.81e6}, 53_692, 53_936, 25_228),
    "pretrainedResnet_quant": Cost(
        {"cortex-m4": 28.62e6, "cortex-m55": 4.91e6}, 51_496, 98_496, 57_404
    ),
    "ad01_int8": Cost({"cortex-m4": 0.573e6, "cortex-m55": 0.150e6}, 27_380, 276_976, 3_852),
    "person_detect": Cost({"cortex-m4": 22.21e6, "cortex-m55": 6.51e6}, 43_948, 300_568, 84_716),
}
PRUNINGS = [
    *(("weights", fraction) for fraction in (0.5, 0.75, 0.9)),
    *((blocks, fraction) for blocks in ("1x4", "16x1") for fraction in (0.5, 0.75)),
]


def measure(model: nnjax.Model, board_names: Sequence[str], flags: Sequence[str]) -> Cost:
    """Run a model on each board. RAM is the arena with the input, the stack and the output."""
    generated = to_c(model, "model")
    job = calls_for(generated).first(2)
    expected, largest = expected_for(job), {}
    for board in dict.fromkeys(["cortex-m4", *board_names]):
        with boards.built(harness_files([generated]), board, flags) as firmware:
            (results,) = call_models(firmware, [job])
        require_correct(job, results, expected, board)
        largest[board] = boards.Measurement(*map(max, zip(*results.measurements, strict=True)))
    sizes = boards.linked_sizes(model_files(generated), "cortex-m4", ["model_run"], flags)
    outputs = sum(y[0].nbytes for y in expected)
    ram = generated.arena_bytes + largest["cortex-m4"].stack_bytes + outputs + sizes.ram
    instructions = {board: float(own.instructions) for board, own in largest.items()}
    return Cost(instructions, sizes.code, sizes.constants, ram)


def row(name: str, cost: Cost, other: Cost) -> str:
    """A line of a table, with each figure's ratio to the other's, where that has one."""
    pairs = [(count, other.instructions.get(board)) for board, count in cost.instructions.items()]
    pairs += zip(cost[1:], other[1:], strict=True)
    cells = [f"{own:,.0f}" + (f" ({own / base:.2f})" if base else "") for own, base in pairs]
    return f"| {name} | {' | '.join(cells)} |"


def heading(title: str, board_names: Sequence[str]) -> str:
    columns = [*dict.fromkeys(["cortex-m4", *board_names]), "Code", "Constants", "RAM"]
    return f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"


def compare_with_peer(folder: pathlib.Path, board_names: Sequence[str], flags: list[str]) -> None:
    print(heading("Model", board_names))
    for name, peer in PEER.items():
        model = nnjax.load(folder / f"{name}.tflite")
        print(row(f"`{name}`", measure(model, board_names, flags), peer), flush=True)


def compare_pruned(board_names: Sequence[str], flags: list[str]) -> None:
    """Prune random int8 networks, whose costs depend only on where their zeros are."""
    networks = {
        "dense": ((256,), [nn.FullyConnected(n, activation="relu") for n in (256, 128, 64)]),
        "convolutions": ((16, 16, 16), [nn.Conv(n, (3, 3), activation="relu") for n in (32, 64)]),
    }
    print(heading("Network, pruning", board_names))
    for name, (shape, layers) in networks.items():
        x = np.random.default_rng(0).normal(size=(8, *shape)).astype(np.float32)
        model, whole = nnjax.Model.create(nn.Sequential(*layers), x), None
        for structure, fraction in [("none", 0), *PRUNINGS]:
            pruned = nnjax.prune(model, fraction, structure=structure) if fraction else model
            integer = nnjax.quantize(pruned, "int8", calibration=x, target="tflm", io="integer")
            cost = measure(integer, board_names, flags)
            whole = whole or cost
            pruning = f"{fraction:.0%} of `{structure}`" if fraction else "whole"
            print(row(f"{name}, {pruning}", cost, whole), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boards", nargs="*", default=["cortex-m55", "cortex-m0", "riscv32"])
    parser.add_argument("--optimize", default="2", help="the compiler's level, as in 2 or s")
    arguments = parser.parse_args()
    flags = [f"-O{arguments.optimize}"]
    compare_with_peer(REFERENCE / "reference" / "tflite", arguments.boards, flags)
    compare_pruned(arguments.boards, flags)


if __name__ == "__main__":
    main()
