"""1,000 inputs of MLPerf Tiny's keyword model: nnjax under `tflm`, beside tflite-micro itself.

The model is `reference/tflite/kws_ref_model.tflite` in the folder that NNJAX_REFERENCE names.
"""

import os
import statistics
import time
from pathlib import Path

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

from nnjax import load

INPUTS, ROUNDS = 1000, 5
REFERENCE = Path(os.environ.get("NNJAX_REFERENCE", Path(__file__).parents[2] / "shared"))
FILE = REFERENCE / "reference" / "tflite" / "kws_ref_model.tflite"


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def tflite_micro(x):
    interpreter = Interpreter.from_file(str(FILE))

    def one(example):
        interpreter.set_input(example[None], 0)
        interpreter.invoke()
        return interpreter.get_output(0).copy()

    return lambda: np.concatenate([one(example) for example in x])


def simulation(x):
    model = load(FILE)
    return lambda: np.asarray(model(x, target="tflm"))


def main():
    x = np.random.default_rng(0).integers(-128, 128, (INPUTS, 49, 10, 1), np.int8)
    print("| Runs it | Loading, s | First run, s | Later runs, s |\n|---|---|---|---|")
    outputs = []
    for name, opened in [("tflite-micro", tflite_micro), ("nnjax", simulation)]:
        loading, run = timed(lambda opened=opened: opened(x))
        first, y = timed(run)
        later = statistics.median(timed(run)[0] for _ in range(ROUNDS))
        print(f"| {name} | {loading:.2f} | {first:.2f} | {later:.2f} |")
        outputs.append(y)
    print(f"Mismatches: {np.count_nonzero(outputs[0] != outputs[1])} of {outputs[0].size}")


if __name__ == "__main__":
    main()
