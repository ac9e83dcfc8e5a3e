"""Accuracy on Fashion-MNIST against bytes, for every weight format: the table in formats.md.

It needs Debian's package dataset-fashion-mnist. Names of formats on the command line select rows.
"""

import argparse
import gzip
import math
from pathlib import Path

import jax
import numpy as np
import optax

import nnjax
from nnjax import nn
from nnjax.formats.encoded import is_encoded

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH, LOSS = 128, "cross_entropy"
# The sparse formats are left out: their size and accuracy are those of the pruning.
FORMATS = [
    *("float32", "float16", "bfloat16"),
    *("int8", "uint8", "hybrid_int8", "q8_0", "float8_e4m3fn", "float8_e5m2", "mxfp8"),
    *("int4", "q4_0", "mxfp4", "nf4"),
]


def read(part):
    """Standardised pixels, padded from 784 to 800 for GGML's blocks of 32, and their labels."""

    def array(name, header):
        return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)

    pixels = array(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784).astype(np.float32)
    labels = array(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int32)
    return np.pad((pixels - 73) / 90, [(0, 0), (0, 16)]), labels


def train(data, epochs, adam=optax.adam, **precision):
    network = nn.Sequential(
        nn.FullyConnected(256, activation="relu"),
        nn.FullyConnected(128, activation="relu"),
        nn.FullyConnected(10),
    )
    rate = optax.cosine_decay_schedule(1e-3, epochs * math.ceil(len(data[0]) / BATCH))
    model = nnjax.Model.create(network, data[0][:1])
    options = {"precision": precision, "epochs": epochs, "batch_size": BATCH, "progress": False}
    return nnjax.fit(model, data, loss=LOSS, optimizer=adam(rate), **options)


def bytes_per_parameter(model, *others):
    count = sum(math.prod(w.shape) for w in jax.tree.leaves(model.params, is_leaf=is_encoded))
    return sum(leaf.nbytes for leaf in jax.tree.leaves((model.params, others))) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    data, test = read("train"), read("t10k")

    def cells(model, *state):
        accuracy = nnjax.evaluate(model, test, loss=LOSS)["accuracy"]
        return f"{bytes_per_parameter(model, *state):.2f} | {accuracy:.2%}"

    reference = train(data, arguments.epochs)
    print(f"float32 with optax.adam: {cells(reference.model, reference.state.opt_state)}\n")
    print("| Format | Stored: bytes | Accuracy | Stochastic rounding: bytes | Accuracy |")
    print("|---|---|---|---|---|")
    for format in arguments.formats:
        precision = {"weights": format, "rounding": "stochastic"}
        run = train(data, arguments.epochs, nnjax.optim.adam_8bit, **precision)
        stored = cells(nnjax.quantize(reference.model, format))
        print(f"| `{format}` | {stored} | {cells(run.model, run.state.opt_state)} |", flush=True)


if __name__ == "__main__":
    main()
