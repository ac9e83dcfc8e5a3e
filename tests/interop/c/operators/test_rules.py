"""Each integer kernel gives what the target's rules give, at scales that models seldom have."""

import io

import jax.numpy as jnp
import numpy as np
import pytest

from nnjax.graph.backend import View
from nnjax.interop.c import boards, memory
from nnjax.interop.c.ir import Buffer, Function
from nnjax.interop.c.library import C_TYPES
from nnjax.interop.c.lowering import CBuilder
from nnjax.interop.c.schedule import schedule
from nnjax.interop.c.source import member_name, to_source
from nnjax.interop.tflite.exporter import shaping
from nnjax.interop.tflite.exporter.operators import InFile, emit_binary, emit_reduction
from nnjax.ops import integer
from nnjax.ops.integer import formulas, pooling
from nnjax.ops.integer.formulas import InJax, QuantizedArray
from nnjax.ops.integer.tables import Pointwise
from nnjax.targets.arithmetic.resizing import COORDINATES
from nnjax.targets.operators import FIXED_OUTPUTS
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import find_target
from tests.interop.c.toolchains import needs

pytestmark = needs("host")
TFLM = find_target("tflm")


class Checks:
    """One program with many inputs and outputs, and what each output should be."""

    def __init__(self):
        self.builder, self.rng = CBuilder(), np.random.default_rng(0)
        self.inputs, self.outputs = [], []

    def given(self, values, quant=None):
        view = self.builder.new_tensor(values.shape, quant, dtype=values.dtype.name)
        self.inputs.append((view, values))
        return view

    def operand(self, shape, quant):
        """Values of every magnitude, with both ends of the type, as a view and as an array."""
        ends = np.iinfo(quant.dtype)
        values = self.rng.integers(ends.min, ends.max, shape, quant.dtype, endpoint=True)
        values >>= self.rng.integers(0, ends.bits - 1, (*shape[:-1], 1), quant.dtype)
        values.flat[:3] = ends.min, ends.max, quant.zero_point
        return self.given(values, quant), QuantizedArray(jnp.asarray(values), quant)

    def quant(self, dtype, exponent):
        zero_point = int(self.rng.integers(-128, 128)) if dtype == "int8" else 0
        scale = 2.0**exponent * self.rng.uniform(1, 2) / (256 if dtype == "int16" else 1)
        return QuantParams(dtype, float(np.float32(scale)), zero_point)

    def expect(self, name, view: View, values):
        self.outputs.append((name, view, np.asarray(values)))

    def formula(self, name, function, *operands):
        views, arrays = zip(*operands, strict=True)
        expected = function(InJax(TFLM), *arrays).values
        self.expect(name, function(InFile(self.builder), *views), expected)

    def mismatches(self):
        views = [view for view, _ in self.inputs], [view for _, view, _ in self.outputs]
        inputs, outputs = (
            [Buffer.new(f"{kind}_{i}", x.dtype, x.size, "argument") for i, x in enumerate(own)]
            for kind, own in zip("xy", views, strict=True)
        )
        steps, _ = schedule(self.builder.finish(*views), inputs, outputs)
        functions = [Function("run", [], steps, "")]
        arena = memory.plan(functions)
        members = {member_name(own): C_TYPES[own] for own in {"int32", *arena.dtypes}}
        header = [
            '#include "board.h"\ntypedef union {',
            *(f"{c} {name}[{arena.size} / sizeof({c})];" for name, c in members.items()),
            "} m_arena_t;\nstatic m_arena_t the_arena;",
            *(f"static {C_TYPES[x.dtype]} {x.memory.name}[{x.size}];" for x in inputs + outputs),
        ]
        main = [
            to_source("m", functions, arena, [], "", "\n".join(header)).text,
            "int main(void) {",
            *(f"board_read({x.memory.name}, {x.nbytes});" for x in inputs),
            "if (m_run(&the_arena)) return 1;",
            *(f"board_write({y.memory.name}, {y.nbytes});" for y in outputs),
            "return 0;\n}\n",
        ]
        data = b"".join(values.tobytes() for _, values in self.inputs)
        flags = [*boards.WARNINGS, *boards.SANITIZERS, "-O0"]
        found = io.BytesIO(boards.run({"main.c": "\n".join(main)}, "host", data, flags).output)
        return [name for name, _, y in self.outputs if found.read(y.nbytes) != y.tobytes()]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_activations(dtype):
    checks, shape = Checks(), (64, 13)
    functions = [Pointwise(name) for name in ("softmax", "log_softmax", "l2_normalize", "tanh")]
    if dtype == "int16":
        functions += map(Pointwise, ("sigmoid", "relu", "relu6", "abs", "rsqrt", "elu"))
        functions += Pointwise("leaky_relu", 0.3), Pointwise("leaky_relu", -1.7)
    for exponent in (-9, -4, -1, 3):
        x = checks.operand(shape, checks.quant(dtype, exponent))
        for f in functions:
            y = checks.quant(dtype, -exponent / 2 if f.name == "rsqrt" else exponent - 1)
            y = QuantParams(dtype, *own) if (own := FIXED_OUTPUTS.get(f.name, {}).get(dtype)) else y
            y = x[0].quant if f.name == "relu6" else y
            apply = lambda ops, x, f=f, y=y: formulas.activate(ops, f, x, y)  # noqa: E731
            checks.formula((f, exponent), apply, x)
    y = QuantParams(dtype, *FIXED_OUTPUTS["softmax"][dtype])
    wide = checks.operand((6, 600), checks.quant(dtype, -2))
    checks.formula("wide", lambda ops, x: ops.activate(Pointwise("softmax"), x, y), wide)
    assert checks.mismatches() == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_arithmetic_and_reductions(dtype):
    checks = Checks()
    names = ["add", "subtract", "multiply", *["prelu", "squared_difference"] * (dtype == "int8")]
    for exponents in [(-3, -3, -2), (-8, 1, 2), (0, -5, -4)]:
        qa, qb, qy = (checks.quant(dtype, exponent) for exponent in exponents)
        a, b = checks.operand((2, 3, 1, 5, 6), qa), checks.operand((1, 3, 4, 1, 6), qb)
        for name in names:
            fused = "relu6" if name == "subtract" else "none"
            apply = lambda ops, a, b, n=name, y=qy, f=fused: ops.binary(n, a, b, y, f)  # noqa: E731
            checks.formula((name, exponents), apply, a, b)
        checks.formula(("matmul", exponents), lambda o, a, b, y=qy: o.matmul(a, b, y, True), a, b)
        other = checks.quant("int8" if dtype == "int16" else "int16", exponents[2])
        checks.formula(("requantize", exponents), lambda ops, a, y=other: ops.requantize(a, y), a)
        for name in ("mean", "sum"):
            expected = pooling.accumulate(name, a[1].values, [1, 4], qa, qy, TFLM)
            checks.expect(name, emit_reduction(checks.builder, name, a[0], [1, 4], qy), expected)
    image = checks.operand((2, 3, 4, 2), qa)
    for method in ("nearest", "linear"):
        for own in COORDINATES:
            apply = lambda ops, x, m=method, c=own: formulas.resize(ops, x, (7, 3), m, c)  # noqa: E731
            checks.formula((method, own), apply, image)
    assert checks.mismatches() == []


def test_moving_values_and_quantising():
    checks = Checks()
    builder, values = checks.builder, np.arange(720, dtype=np.float32).reshape(2, 3, 4, 5, 2, 3)
    x, order, widths = checks.given(values), (5, 0, 3, 1, 4, 2), [(0, 1), (2, 0)] * 3
    for name, y in [("computed", x), ("stored", builder.embed(values))]:
        checks.expect(name, shaping.emit_transpose(builder, y, order), values.transpose(order))
        checks.expect(name, shaping.emit_slice(builder, y, 3, 4, -1, -2), values[:, :, :, ::-2])
        checks.expect(name, shaping.emit_slice(builder, y, 0, 1, 2), values[1:])
    checks.expect("pad", shaping.emit_pad(builder, x, widths), np.pad(values, widths))
    for axis in (0, 4):
        y = shaping.emit_concatenation(builder, [x, emit_binary(builder, "ADD", x, x)], axis, None)
        checks.expect("concatenate", y, np.concatenate([values, 2 * values], axis))

    ties = np.arange(-300, 300, dtype=np.float32) * np.float32(0.05)
    floats = np.concatenate([ties, np.nextafter(ties, 0), np.float32([np.inf, -np.inf, 1e30])])
    for quant in QuantParams("int8", float(np.float32(0.1)), -3), QuantParams("int16", 2.0**-12, 0):
        expected = integer.quantize(floats, quant, TFLM)
        checks.expect(quant, builder.convert(checks.given(floats), quant), expected)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    checks.expect("float16", builder.convert(checks.given(halves), None), halves.astype("f4"))
    assert checks.mismatches() == []
