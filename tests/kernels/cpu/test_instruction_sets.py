"""Each instruction set against the XLA definition: here, under sanitizers, and on emulated Arm."""

import importlib
import platform
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax.kernels.cpu import library, row_panels
from tests.kernels.cpu import cases, driver, row_panel_cases
from tests.support import unavailable

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.xdist_group("kernel cases")]
SETS = {"x86_64": ["avx512_amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2"]}
SETS["aarch64"] = SETS["arm64"] = ["neon_bf16", "neon_dot", "neon"]
# Optimising would double the time to compile, which is far more than the time to run.
SANITIZED = ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
LAYER_CASES = [
    importlib.import_module(f"tests.kernels.cpu.layers.{path.stem}")
    for path in sorted(Path(__file__).with_name("layers").glob("*_cases.py"))
]


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            unavailable(f"{program} is not installed")


def check(name, transform=lambda function: function):
    """A set with bfloat16 differs from the next one only in the matmuls of many rows."""
    (row_panel_cases if name.endswith("bf16") else cases).check_all(transform)
    if name in ("avx512", "avx2", "neon"):  # the other sets have the same kernels, or none
        for layer_cases in LAYER_CASES:
            layer_cases.check_all(transform)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SETS.get(platform.machine(), []), "portable"])
def test_through_xla(name, monkeypatch):
    if name not in library.instruction_sets():
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setenv("NNJAX_KERNELS", name)
    check(name, lambda function: jax.jit(lambda *arguments: function(*arguments)))


@pytest.mark.parametrize("sizes", [(1061, 531, 35), (97, 1033, 545), (545, 33, 1091)])
def test_many_blocks_ignore_what_the_last_matmul_left_in_working_memory(sizes):
    poison = np.full((1100, 1100), np.nan, jnp.bfloat16)
    jax.block_until_ready(row_panels.weight_gradients(poison, poison, None, jnp.float32))
    row_panel_cases.check_matmuls(jax.jit, *sizes, "bfloat16", "bfloat16")


@pytest.mark.slow
def test_under_address_and_undefined_behaviour_sanitizers(cache, monkeypatch):
    require("g++")
    program = driver.build(["g++", *SANITIZED], cache)
    assert driver.instruction_sets([program]) == library.instruction_sets()
    for name in library.instruction_sets():
        with driver.serving([program, name], monkeypatch):
            check(name)


@pytest.mark.slow
def test_amx_with_imitated_instructions(cache, monkeypatch):
    require("g++")
    program = driver.build(["g++", *SANITIZED, "-Wno-psabi"], cache, driver.IMITATED_AMX)
    with driver.serving([program, "imitated_amx"], monkeypatch):
        # The last has several row groups, and a stretch that is only partly filled.
        for sizes in [*row_panel_cases.SIZES, (133, 547, 70)]:
            row_panel_cases.check_matmuls(lambda function: function, *sizes, "bfloat16", "bfloat16")
        row_panel_cases.check_what_is_not_finite(["bfloat16"])
        for case in cases.affine_cases():
            case.check(lambda function: function)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, NEON is tested directly")
def test_neon_under_qemu(cache, monkeypatch):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    program = driver.build(["aarch64-linux-gnu-g++", "-O3", "-static"], cache)
    # The oldest core has no dot product, so it also shows that none is used before the check.
    for core, best in [("cortex-a53", "neon"), ("cortex-a76", "neon_dot"), ("max", "neon_bf16")]:
        emulated = ["qemu-aarch64", "-cpu", core, program]
        assert driver.instruction_sets(emulated)[0] == best
        with driver.serving([*emulated, best], monkeypatch):
            check(best)
