"""Keeping boards from loading what their tflite-micro would compute wrongly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.affine import Affine
from nnjax.formats.targets import TARGETS
from nnjax.interop.tflite.exporter.lowering.builder import Grid
from nnjax.interop.tflite.program import ABSENT, Operator, Program, Tensor

# tflite-micro has never had this operator, and LiteRT computes it once, from a shape.
_GUARD = "RANK"


def for_litert_alone(program: Program) -> Program:
    """`program` with an unused operator, for which tflite-micro refuses to load it.

    Some copies check neither a weight's type nor its sparsity, and would give wrong numbers.
    """
    if is_for_litert_alone(program):
        return program
    guard = Operator(_GUARD, program.inputs[:1], (len(program.tensors),))
    tensors = (*program.tensors, Tensor("not_for_tflite_micro", (), "int32"))
    return dataclasses.replace(program, tensors=tensors, operators=(guard, *program.operators))


def is_for_litert_alone(program: Program) -> bool:
    return any(operator.name == _GUARD for operator in program.operators)


def has_compressed_weights(program: Program) -> bool:
    """Whether a float operator has sparse or integer weights, which tflite-micro can misread."""
    floats = (op for op in program.operators if program.tensors[op.outputs[0]].type == "float32")
    given = (program.tensors[place] for op in floats for place in op.inputs if place != ABSENT)
    return any(t.data is not None and (t.sparsity or t.scales is not None) for t in given)


def is_misread(weight: Affine, x: Grid, result: Grid) -> bool:
    """Whether some board would give other outputs for a dense layer than the model does.

    Copies from before June 2024 use the first unit's scale for all units, and report no error.
    """
    return not weight.per_tensor or _depends_on_precision(weight, x, result)


def _depends_on_precision(weight: Affine, x: Grid, result: Grid) -> bool:
    """Whether an output changes if the input's and weight's scales are multiplied in float32.

    Builds from source do that. `nnjax.quantize` chooses scales whose product is exact, but an
    imported model has others.
    """
    scale = np.asarray(weight.scale).item()
    product, rounded = x.scale * scale, float(np.float32(x.scale * scale))
    if product == rounded:
        return False
    # Only a sum that lies next to the boundary between two outputs can cross it.
    ends = np.iinfo(result.dtype)
    boundaries = (np.arange(ends.min, ends.max) + 0.5 - result.zero_point) * result.scale / product
    sums = np.round(boundaries)[:, None] + np.arange(-2, 3)
    sums = sums.clip(-(2**31), 2**31 - 1).astype(np.int32)
    requantize = jax.jit(TARGETS["tflm"].rule(x.dtype, weight, has_bias=True).requantize)
    with jax.enable_x64():
        exact, narrow = (
            np.asarray(requantize(sums, *jnp.array([*scales, result.scale], jnp.float32)))
            for scales in [(x.scale, scale), (rounded, 1)]
        )
    return bool((exact != narrow).any())
