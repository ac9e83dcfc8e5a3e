"""The header compiles without warnings, and holds what it says."""

import dataclasses
import re
import shutil
import subprocess

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.nn.task import Task
from tests.interop.tflite.random_networks import filled
from tests.support import ROOT, normal, unavailable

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

# tflite-micro's headers are in no package. This has their interface, and insists on the order of
# the calls. Its model copies the first ten inputs to the outputs.
INTERPRETER = r"""
#pragma once
#include <cassert>
#include <cstdio>
#define MicroPrintf std::printf
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteTensor { union { void *data; } data; };
namespace tflite {
struct Model;
inline void InitializeTarget() {}
inline const Model *GetModel(const void *file) { return static_cast<const Model *>(file); }
template <unsigned Count> struct MicroMutableOpResolver {
  unsigned added = 0;
  void AddFullyConnected() { added++; }
};
class MicroInterpreter {
  float *values;
  TfLiteTensor x{}, y{};
 public:
  template <unsigned Count>
  MicroInterpreter(const Model *, const MicroMutableOpResolver<Count> &ops, uint8_t *arena, size_t)
      : values(reinterpret_cast<float *>(arena)) { assert(ops.added == Count); }
  TfLiteStatus AllocateTensors() { x.data.data = values; return kTfLiteOk; }
  TfLiteStatus Reset() { return kTfLiteOk; }
  TfLiteStatus Invoke() { y = *input(0); return kTfLiteOk; }
  TfLiteTensor *input(size_t) { assert(x.data.data); return &x; }
  TfLiteTensor *output(size_t) { assert(y.data.data); return &y; }
};
}
"""


def compiler_runs(compiler, *arguments):
    if not shutil.which(compiler[0]):
        unavailable(f"{compiler[0]} is not installed")
    subprocess.run([*compiler, *STRICT, *arguments], check=True)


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
    quants = model.state["conv"]["input_0"], model.state["fully_connected"]["result"]
    assert list(map(bytes.fromhex, lines)) == [
        (tmp_path / "m.tflite").read_bytes(),
        np.float32([quant["scale"] for quant in quants]).tobytes(),
        np.int8([quant["zero_point"] for quant in quants]).tobytes(),
        *(np.asarray(model.state["standardize"][name]).tobytes() for name in ("mean", "scale")),
        np.int32([1, 9, 3]).tobytes(),
        *(name.encode() for name in (*CLASSES, "CONV_2D", "FULLY_CONNECTED", "RESHAPE")),
    ]


def test_a_float_model_with_several_inputs_and_a_loop_compiles(tmp_path):
    network = nn.Graph(nn.Node(nn.Add(), ["a", "b"]), nn.LSTM(4), input_names=["a", "b"])
    nnjax.export(filled(network, (5, 3), (5, 3)), tmp_path / "int.h")
    text = (tmp_path / "int.h").read_text()
    for line in ["float int_input_1_t;", "INT_HAS_STATE 0", ".AddWhile()", ".AddLogistic()"]:
        assert line in text
    for compiler in COMPILERS:
        compiler_runs(compiler, "-fsyntax-only", tmp_path / "int.h")


@pytest.mark.parametrize("size", ["1234", "M_ARENA_FOR_CMSIS_NN"])
def test_firmware_can_choose_the_arena_size(tmp_path, size):
    nnjax.export(filled(nn.FullyConnected(2), (3,)), tmp_path / "m.h")
    (source := tmp_path / "main.c").write_text(
        f'#define M_ARENA_SIZE {size}\n#include "m.h"\n'
        f"char arena[M_ARENA_SIZE == {size} ? M_ARENA_SIZE : -1];\n"
    )
    compiler_runs(COMPILERS[0], "-fsyntax-only", source)


def test_the_firmware_in_the_manual_is_a_whole_program(tmp_path):
    manual = (ROOT / "docs/export.md").read_text("utf-8")
    (program,) = re.findall(r"(?s)```cpp\n(.*?)```", manual)
    nnjax.export(filled(nn.FullyConnected(10), (64,)), tmp_path / "digits.h")
    (tmp_path / "interpreter.h").write_text(INTERPRETER)
    for name in re.findall(r'#include "(tensorflow/.+)"', program):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('#include "interpreter.h"\n')
    (tmp_path / "main.cc").write_text(program)
    compiler_runs(COMPILERS[1], f"-I{tmp_path}", tmp_path / "main.cc", "-o", tmp_path / "main")
    assert subprocess.check_output([tmp_path / "main"]) == b"class 3"
