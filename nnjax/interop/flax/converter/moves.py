"""Operations that move values without changing one. Axis 0 is the batch, and must stay so."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.flax.converter.steps import Step
from nnjax.interop.flax.converter.terms import Term


def require_within_example(is_so: bool) -> None:
    if not is_so:
        raise NnjaxError("it moves or mixes the batch axis")


def only_source(term: Term) -> Term:
    """The first operand, where all others must be constants."""
    if term.sources != [term.operands[0]] or not isinstance(term.operands[0], Term):
        raise NnjaxError("its weights or positions depend on the input")
    return term.operands[0]


def reshaped(x: Any, old: Sequence[int], new: Sequence[int]) -> Any:
    require_within_example(tuple(old[:1]) == tuple(new[:1]))
    if tuple(old) == tuple(new):
        return x
    return Step(nn.Flatten() if len(new) == 2 else nn.Reshape(tuple(new[1:])), [x])


def permuted(x: Any, order: Sequence[int]) -> Any:
    require_within_example(order[0] == 0)
    return x if list(order) == sorted(order) else Step(nn.Permute(tuple(order[1:])), [x])


def unchanged(term: Term) -> Term:
    return term.operands[0]


def cast(term: Term) -> Term:
    """Layers take integers as they are, and compute in the model's precision."""
    (x,) = term.operands
    kinds = np.dtype(x.dtype).kind + np.dtype(term.dtype).kind
    if term.dtype != np.float32 and not (term.dtype == np.int32 and kinds in ("ii", "ui")):
        raise NnjaxError(f"it rounds to {term.dtype}; leave that to fit's precision")
    return x


def reshape(term: Term) -> Any:
    (x,) = term.operands
    order = term.settings.get("dimensions") if term.operation == "reshape" else None
    return reshaped(permuted(x, order) if order else x, x.shape, term.shape)


def transpose(term: Term) -> Any:
    return permuted(term.operands[0], term.settings["permutation"])


def broadcast(term: Term) -> Any:
    x, axes = only_source(term), tuple(term.settings["broadcast_dimensions"])
    require_within_example(axes[:1] == (0,))
    shape = [x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(term.ndim)]
    factors = [new // old for old, new in zip(shape, term.shape, strict=True)]
    y = reshaped(x, x.shape, shape)
    if math.prod(factors) == 1:
        return y
    if factors[-1] > 1:
        raise NnjaxError("no layer repeats the last axis")
    return Step(nn.Upsample(tuple(factors[1:-1])), [y])


def concatenate(term: Term) -> Step:
    axis = term.settings["dimension" if term.operation == "concatenate" else "axis"]
    require_within_example(axis > 0)
    if len(term.sources) < len(term.operands):
        raise NnjaxError("one of its parts is a constant")
    parts = [
        reshaped(x, x.shape, (*x.shape[:axis], 1, *x.shape[axis:])) if x.ndim < term.ndim else x
        for x in term.operands
    ]
    return Step(nn.Concatenate(axis=axis), parts)
