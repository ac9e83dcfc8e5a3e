"""The header compiles without warnings, and holds what it says."""

import dataclasses
import re
import shutil
import subprocess

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.tflite import runtimes
from nnjax.interop.tflite.exporter import verifying
from nnjax.interop.tflite.reading import read_program
from nnjax.nn.model import Task
from tests.interop.random_networks import filled
from tests.runtimes.runners import require_runtime, run_files
from tests.support import normal, unavailable

CLASSES = ('say "hi"\\', "zèbre1\n", "??/ */ %s", "日本語", "")
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
COMPILERS = [["gcc", "-std=c99", "-xc"], ["g++", "-std=c++11", "-xc++"]]

PRINTER = r"""
#include <stdio.h>
#include <string.h>
#include "2 été.h"
#include "2 été.h"
#define N(name) model_2_t_##name
#define M(name) MODEL_2_T_##name

static void hex(const void *start, size_t size) {
  for (size_t i = 0; i < size; i++) printf("%02x", ((const unsigned char *)start)[i]);
  printf("\n");
}

#ifdef __cplusplus
struct Resolver {
  int count = 0;
  void AddConv2D() { count++; }
  void AddFullyConnected() { count++; }
  void AddReshape() { count++; }
};
#endif

int main(void) {
  const float scales[] = {M(INPUT_SCALE), M(OUTPUT_SCALE)};
  const N(input_t) zero_points[] = {M(INPUT_ZERO_POINT), M(OUTPUT_ZERO_POINT)};
  hex(N(model), M(MODEL_SIZE));
  hex(scales, sizeof scales);
  hex(zero_points, sizeof zero_points);
  hex(N(input_mean), M(INPUT_FEATURES) * sizeof(float));
  hex(N(input_std), M(INPUT_FEATURES) * sizeof(float));
  hex(N(input_shape), M(INPUT_RANK) * sizeof(int32_t));
  for (int i = 0; i < M(CLASS_COUNT); i++) hex(N(class_names)[i], strlen(N(class_names)[i]));
  for (int i = 0; i < M(OPERATOR_COUNT); i++) hex(N(operators)[i], strlen(N(operators)[i]));
#ifdef __cplusplus
  Resolver resolver;
  M(ADD_OPERATORS)(resolver);
  if (resolver.count != M(OPERATOR_COUNT)) return 1;
#endif
  return (int)((uintptr_t)N(model) % 16);
}
"""


def compiler_runs(compiler, *arguments):
    if not shutil.which(compiler[0]):
        unavailable(f"{compiler[0]} is not installed")
    subprocess.run([*compiler, *STRICT, *arguments], check=True)


def contents(path):
    """The model and the arena size."""
    text = path.read_text("ascii")
    content = bytes.fromhex("".join(re.findall(r"0x(\w\w),", text)))
    return content, int(re.search(r"ARENA_SIZE (\d+)", text)[1])


@pytest.fixture(scope="module")
def model():
    layers = nn.Standardize(), nn.Conv(4, 3, activation="relu"), nn.Flatten(), nn.FullyConnected(5)
    model = filled(nn.Sequential(*layers), (9, 3))
    extreme = model.state["standardize"] | {"mean": np.float32([1e-30, -3e10, 7])}
    model = dataclasses.replace(model, state={"standardize": extreme}, task=Task(classes=CLASSES))
    return nnjax.quantize(model, "int8", calibration=normal(16, 9, 3) + extreme["mean"])


@pytest.mark.slow
@pytest.mark.parametrize("compiler", COMPILERS, ids=lambda compiler: compiler[1])
def test_a_program_prints_what_the_model_holds(model, tmp_path, compiler):
    header, source, binary = (tmp_path / name for name in ("2 été.h", "print.c", "print"))
    nnjax.export(model, header, io="integer")
    nnjax.export(model, tmp_path / "m.tflite", target="tflm", io="integer")
    source.write_text(PRINTER, "utf-8")
    compiler_runs(compiler, "-fsyntax-only", header)
    compiler_runs(compiler, source, "-o", binary)
    lines = subprocess.run([binary], check=True, capture_output=True, text=True).stdout.splitlines()
    grids = model.state["conv"]["input_0"], model.state["fully_connected"]["result"]
    assert list(map(bytes.fromhex, lines)) == [
        (tmp_path / "m.tflite").read_bytes(),
        np.float32([grid["scale"] for grid in grids]).tobytes(),
        np.int8([grid["zero_point"] for grid in grids]).tobytes(),
        *(np.asarray(model.state["standardize"][name]).tobytes() for name in ("mean", "scale")),
        np.int32([1, 9, 3]).tobytes(),
        *(name.encode() for name in (*CLASSES, "CONV_2D", "FULLY_CONNECTED", "RESHAPE")),
    ]


def test_a_float_model_with_several_inputs_and_a_state_compiles(tmp_path):
    network = nn.Graph(nn.Node(nn.Add(), ["a", "b"]), nn.LSTM(4), input_names=["a", "b"])
    nnjax.export(filled(network, (5, 3), (5, 3)), tmp_path / "int.h")
    text = (tmp_path / "int.h").read_text()
    for line in ["float int_input_1_t;", "INT_HAS_STATE 1", ".AddUnidirectionalSequenceLSTM()"]:
        assert line in text
    for compiler in COMPILERS:
        compiler_runs(compiler, "-fsyntax-only", tmp_path / "int.h")


@pytest.mark.slow
def test_tflite_micro_runs_in_the_arena_measured_or_estimated(model, tmp_path, monkeypatch):
    require_runtime("tflm")
    nnjax.export(model, tmp_path / "measured.h")
    with monkeypatch.context() as patch:
        patch.setattr(runtimes, "is_installed", lambda _: False)
        nnjax.export(model, tmp_path / "estimated.h")
    assert "safe estimate" in (tmp_path / "estimated.h").read_text()
    (content, measured), (_, estimated) = (
        contents(tmp_path / f"{name}.h") for name in ("measured", "estimated")
    )
    assert measured < estimated
    assert not any(tensor.is_variable for tensor in read_program(content).tensors)
    inputs = verifying.random_inputs(model, 8)
    jobs = [verifying.one_by_one(content, inputs)]
    for arena in (measured, estimated):
        ((found,),) = run_files("tflm", jobs, arena)
        np.testing.assert_array_equal(found[:, 0], model(*inputs, target="tflm"))
    with pytest.raises(NnjaxError):
        run_files("tflm", jobs, measured // 2)
