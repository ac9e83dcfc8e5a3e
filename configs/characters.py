"""Cut a text into windows for a character model: python characters.py TEXT OUT.npz."""

import sys
from pathlib import Path

import numpy as np

CONTEXT, TRAINING_SHARE = 64, 0.9


def windows(codes):
    """Each character, and the one after it."""
    size = (len(codes) - 1) // CONTEXT * CONTEXT
    return codes[:size].reshape(-1, CONTEXT), codes[1 : size + 1].reshape(-1, CONTEXT)


def write_windows(text, out):
    characters, codes = np.unique(list(Path(text).read_text("utf-8")), return_inverse=True)
    training, test = np.split(codes.astype(np.int32), [int(TRAINING_SHARE * len(codes))])
    (x_train, y_train), (x_test, y_test) = windows(training), windows(test)
    np.savez(out, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, text=characters)


if __name__ == "__main__":
    write_windows(*sys.argv[1:])
