"""Runs whose state is laid out differently today. The release of version 2 saved their fixtures.

python -m tests.train.old_runs FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import optax

from nnjax.patterns import named_leaves
from tests.support import fit

RUNS = {
    "frozen": {"precision": "float16", "trainable": {"head": "first half"}},
    "schedule_free": {"optimizer": optax.contrib.schedule_free_sgd(0.5), "trainable": "last 1"},
}

if __name__ == "__main__":
    for name, options in RUNS.items():
        folder = Path(sys.argv[1]) / name
        fit(**options, checkpoints=folder)
        np.savez(f"{folder}.npz", **named_leaves(fit(**options, epochs=2).model.params))
