"""Matmuls for the native kernels, each with what the XLA definition gives."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax.formats import registry
from nnjax.formats.prepared import Form
from nnjax.kernels import quantized
from nnjax.kernels.cpu import matmul as cpu
from nnjax.targets.requantize import FLOAT32
from nnjax.targets.runtimes import find_target
from tests.kernels.cpu import row_panel_cases
from tests.support import SCALED_FORMATS, normal, weight_for

# Rows, inputs and units: less than a cell; ragged panels, wide and slim; several blocks of depth
# and of rows.
SIZES = [(7, 3, 1), (35, 45, 147), (35, 102, 67), (9, 1101, 1100), (600, 4203, 17)]
# These share two readers, and the code that finds their scales.
FEWER_SIZES = {
    "float8_e4m3fn": SIZES[1:2],
    "float8_e5m2": SIZES[:1],
    "mxfp8": SIZES[2:3],
    "mxfp4": SIZES[:4],
    "nf4": SIZES[:4],
}
FORMATS = {
    **{name: {} for name in registry.FORMATS},
    "uint8 per unit": {"scales": "per_unit"},
    "hybrid_int8 asymmetric": {"asymmetric": True, "scales": "per_tensor"},
}


@dataclasses.dataclass
class Case:
    name: str
    native: Callable
    x: np.ndarray
    expected: np.ndarray
    tolerance: float

    def check(self, transform):
        """Few rows take other code than many, so the first rows are also run alone."""
        counts = [*range(1, 9), 13, 35] if len(self.x) == 35 else [1, len(self.x)]
        each = transform(lambda inputs: [self.native(x) for x in inputs])
        for rows, y in zip(counts, each([self.x[:rows] for rows in counts]), strict=True):
            found, expected = np.asarray(y), self.expected[:rows]
            finite = np.isfinite(expected)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert (np.isfinite(found) == finite).all(), f"{self.name}, {rows} rows"
            found, expected = (np.where(finite, a, 0).astype(float) for a in (found, expected))
            limit = self.tolerance * np.abs(expected).max(1, keepdims=True)
            assert (np.abs(found - expected) <= limit).all(), f"{self.name}, {rows} rows"


def float_rows(rows, width, finite):
    x = normal(rows, width)
    x[1] = 0
    x[2] *= 1e30
    x[3] = np.abs(x[3]) * 1e-6
    x[4] = np.arange(width) % 254 - 126.5
    x[4, ::32] = 127  # makes the scale 1, and the other values ties
    if not finite:
        x[5, -1], x[6, 0] = np.nan, -np.inf
    return x


def float_cases(name, weight, rows):
    inputs, units = weight.shape
    # A sparse kernel never reads an input that only zeros multiply, and XLA does.
    x, bias = float_rows(rows, inputs, finite="sparse" in name), normal(units)
    variants = [(None, bias, None, (None, None))]
    if rows == 35:
        variants.append(("onert" if name.startswith("q") else None, None, "relu", (0.0, None)))
    for target, bias, activation, bounds in variants:
        plain = functools.partial(nnjax.plain_fully_connected, activation=activation, target=target)
        native = functools.partial(
            cpu.forward, weight=weight, bias=bias, target=find_target(target)
        )
        native = functools.partial(native, low=bounds[0], high=bounds[1])
        expected = np.asarray(jax.jit(plain)(x, weight, bias))
        yield Case(
            f"{name} {weight.shape} {target}", native, x, expected, 0 if "hybrid" in name else 2e-5
        )

    g = float_rows(rows, units, finite=True)
    expected = (g.astype(float) @ np.asarray(weight.decode(), float).T).astype(np.float32)
    native = functools.partial(cpu.input_gradient, weight=weight)
    yield Case(f"{name} {weight.shape} transposed", native, g, expected, 2e-5)


def integer_cases(name, weight, rows):
    dtype = np.dtype("uint8" if weight.format == "uint8" else "int8")
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    rng = np.random.default_rng(rows)
    x = rng.integers(least, most + 1, (rows, weight.shape[0])).astype(dtype)
    x[1], x[2] = least, most
    sums = np.asarray(jax.jit(quantized.sums)(x.view(np.int8), weight))
    native = functools.partial(cpu.sums, weight=weight)
    yield Case(f"{name} {weight.shape} sums", native, x.view(np.int8), sums, 0)

    bias = jnp.asarray(rng.integers(-999, 999, weight.shape[1]), jnp.int32)
    quant = jnp.float32([0.5, least + 77, len(x[0]) ** 0.5, least + 101, least + 3, most - 9])
    settings = {"weight": weight, "bias": bias, "quant": quant}
    expected = jax.jit(functools.partial(quantized.integer, rule=FLOAT32))(x, **settings)
    native = functools.partial(cpu.integer, rule=FLOAT32, **settings)
    yield Case(f"{name} {weight.shape} integer", native, x, np.asarray(expected), 0)


def saturating_case():
    """The largest quantised values on both sides, over the widest sum that is allowed."""
    codes = np.tile(np.int8([127, -128]), (65536, 1))
    weight = nnjax.from_arrays("int8", codes.shape, {"codes": codes, "scale": 1.0})
    x = codes.T.copy()
    expected = (x.astype(np.int64) @ codes).astype(np.int32)
    return Case("saturating", functools.partial(cpu.sums, weight=weight), x, expected, 0)


def largest_blocks_case():
    """The largest products in each half of a block, which some sets sum in 16 bits."""
    signs = np.float32([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [-1, -1, 1, 1]])
    x = np.tile(signs, 8)
    values = np.where(x.T > 0, 7.0, -8.0)
    weight = nnjax.encode(np.hstack([values, -values]), "q4_0")
    native = functools.partial(cpu.forward, weight=weight, bias=None, target=find_target(None))
    return Case(
        "largest blocks", native, x, np.asarray(nnjax.plain_fully_connected(x, weight)), 1e-6
    )


def every_float16_case():
    values = np.arange(2**16).astype(np.uint16).view(np.float16)[None]
    native = functools.partial(cpu.forward, weight=jnp.asarray(values), bias=None, target=None)
    return Case("every float16", native, np.ones((1, 1), np.float32), values.astype(np.float32), 0)


def every_level_cases():
    """Each finite bit pattern, and for the microscaling formats each scale, read exactly.

    Smaller scales give subnormal values, which only XLA's threads flush to zero.
    """
    for format in SCALED_FORMATS:
        kind = registry.FORMATS[format]
        indices = np.flatnonzero(np.isfinite(kind.levels)).astype(np.uint8)
        scales = np.float32([1, 0.3])
        if format.startswith("mx"):
            scales = np.arange(10, 255 - kind.element.max_exponent, dtype=np.uint8)
        indices, scales = (a.reshape(-1, 1) for a in np.meshgrid(indices, scales))
        weight = kind.pack(Form(format, (1, len(indices)), 1), indices, scales)
        native = functools.partial(cpu.forward, weight=weight, bias=None, target=None)
        yield Case(format, native, np.ones((1, 1), np.float32), np.asarray(weight.decode()), 0)


@functools.cache
def all_cases():
    cases = [*affine_cases(), largest_blocks_case(), every_float16_case(), *every_level_cases()]
    for name, options in FORMATS.items():
        for rows, inputs, units in FEWER_SIZES.get(name, SIZES):
            format = name.split()[0]
            weight = nnjax.encode(weight_for(format, inputs, units), format, **options)
            cases += float_cases(name, weight, rows)
            if format in ("int8", "int4", "uint8"):
                cases += integer_cases(name, weight, rows)
    return cases


def affine_cases():
    """What AMX computes in integers: a depth of no whole tile, of whole ones, and of two passes."""
    yield saturating_case()
    for format, rows, inputs, units in [
        ("int8", 35, 45, 147),
        ("uint8", 307, 128, 64),
        ("int8", 49, 1091, 33),
        ("int4", 17, 1029, 47),
    ]:
        weight = nnjax.encode(weight_for(format, inputs, units), format)
        yield from integer_cases(format, weight, rows)
    weight = nnjax.encode(weight_for("hybrid_int8", 202, 67), "hybrid_int8", asymmetric=True)
    yield next(float_cases("hybrid_int8", weight, 40))


def check_all(transform=lambda function: function):
    for case in all_cases():
        case.check(transform)
    check_damaged_sparse_weights()
    row_panel_cases.check_all(transform)


def check_damaged_sparse_weights():
    weight = nnjax.encode(weight_for("sparse", 40, 40), "sparse")
    for damage in [
        {"indices": weight.indices + 30},
        {"segments": weight.segments[::-1]},
        {"segments": weight.segments + 1},
        {"segments": weight.segments - 1},
        {"values": weight.values[1:]},
    ]:
        damaged = dataclasses.replace(weight, **damage)
        for x in (normal(1, 40), normal(20, 40)):
            with pytest.raises(Exception, match=r"out of range|does not fit"):
                cpu.forward(x, damaged, None, None).block_until_ready()
            with pytest.raises(Exception, match=r"out of range|does not fit"):
                cpu.input_gradient(x, damaged).block_until_ready()
