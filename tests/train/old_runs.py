"""Runs whose state is laid out differently today. The release of version 2 saved their fixtures.

python -m tests.train.old_runs FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import optax

import nnjax
from nnjax.patterns import named_leaves
from tests.support import blobs, fit, two_layers

RUNS = {
    "frozen": {"precision": "float16", "trainable": {"head": "first half"}},
    "schedule_free": {"optimizer": optax.contrib.schedule_free_sgd(0.5), "trainable": "last 1"},
}
# Each with the function that makes its starting model.
COMPRESSED_RUNS = {
    "calibrated": (
        lambda: nnjax.quantize(
            nnjax.prune(two_layers(), 0.5), "int8", calibration=blobs()[0], scales="per_unit"
        ),
        {"precision": "float16"},
    ),
    "pruned_lora": (lambda: nnjax.prune(two_layers(), 0.5), {"trainable": {"head": "lora 1"}}),
}

if __name__ == "__main__":
    for name, options in RUNS.items():
        folder = Path(sys.argv[1]) / name
        fit(**options, checkpoints=folder)
        np.savez(f"{folder}.npz", **named_leaves(fit(**options, epochs=2).model.params))
    for name, (start, options) in COMPRESSED_RUNS.items():
        folder = Path(sys.argv[1]) / name
        first = fit(start(), **options, checkpoints=folder).model
        second = fit(start(), **options, epochs=2).model
        np.savez(f"{folder}.npz", first=first(blobs()[0]), second=second(blobs()[0]))
