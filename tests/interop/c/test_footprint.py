"""What `inspect --board` says, against firmware that is linked in another way."""

import dataclasses
import re
import subprocess

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.c.boards import BOARDS
from nnjax.interop.c.export import to_c
from nnjax.interop.c.footprint import as_if_trained, footprint
from nnjax.interop.c.verification import verify
from tests.interop.c.toolchains import needs
from tests.interop.tflite.random_networks import filled
from tests.support import normal

NETWORK = nn.Sequential(
    nn.Conv(8, (3, 3), activation="relu", name="first"),
    nn.DepthwiseConv((3, 3), padding="same", name="depthwise"),
    nn.Conv(8, (1, 1), name="pointwise"),
    nn.Flatten(),
    nn.FullyConnected(8, activation="softmax", name="head"),
)
MAIN = """
#include "m.h"
m_arena_t arena;
m_input_t *volatile input;
m_output_t *volatile output;
int main(void) { return CALL; }
"""


@pytest.fixture(scope="module")
def small():
    return nnjax.quantize(filled(NETWORK, (8, 8, 2)), "int8", calibration=normal(8, 8, 8, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("board", "is_quantized"),
    [
        pytest.param("cortex-m4", True, marks=needs("cortex-m4")),
        pytest.param("cortex-m0", False, marks=needs("cortex-m0")),
    ],
)
def test_the_sizes_are_those_of_a_firmware(board, is_quantized, small, tmp_path):
    """The firmware has a `main` of its own, and the linker's default script."""
    model = small if is_quantized else filled(NETWORK, (8, 8, 2))
    nnjax.export(model, tmp_path / "m.c")
    (tmp_path / "main.c").write_text(MAIN)

    def output_of(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    def flash(call, *sources):
        flags = "-O2", "-ffunction-sections", "-Wl,--gc-sections", "-nostartfiles", "-emain", "-lm"
        output_of(*BOARDS[board].compiler.command, f"-DCALL={call}", "main.c", *sources, *flags)
        return sum(map(int, re.findall(r"\d+", output_of("arm-none-eabi-size", "a.out"))[:2]))

    empty, whole = flash("0"), flash("m_run(&arena, input, output)", "m.c")
    (arena,) = re.findall(r"(\w+) B arena\n", output_of("arm-none-eabi-nm", "-S", "a.out"))
    generated = to_c(model, "m")
    found = footprint(generated, board)
    assert found.arena == int(arena, 16)
    assert found.flash == pytest.approx(whole - empty, rel=0.05)

    work = {row["layer"]: row["multiply_adds"] for row in found.layers if row["multiply_adds"]}
    assert work == {"first": 288 * 18, "depthwise": 288 * 9, "pointwise": 288 * 8, "head": 288 * 8}
    assert all(row["instructions"] > row["multiply_adds"] for row in found.layers)
    measured = verify(generated, board, normal(2, 8, 8, 2)).measured
    assert found.total("instructions") == pytest.approx(measured.instructions, rel=0.02)

    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("PATH", "")
        estimated = footprint(generated, board)
    assert (estimated.arena, estimated.is_linked) == (found.arena, False)
    assert 0.5 < estimated.code / found.code < 2


def test_an_untrained_model_does_not_look_smaller():
    def constant_bytes(model):
        return sum(layer.constant_bytes for layer in to_c(model, "m").layers)

    layers = [nn.FullyConnected(32, weight_initializer="zeros"), nn.BatchNorm(), nn.LayerNorm()] * 2
    network = nn.Sequential(*map(dataclasses.replace, layers))
    new = nnjax.Model.create(network, np.zeros((1, 32), np.float32))
    trained = constant_bytes(filled(network, (32,)))
    assert constant_bytes(new) < constant_bytes(as_if_trained(new)) == trained
