"""Arithmetic on shapes, which converters leave before a RESHAPE. It is done once, on import."""

from collections.abc import Callable

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.importer.call import Call
from nnjax.interop.tflite.importer.moves import strided_index
from nnjax.interop.tflite.importer.values import AGAIN, Constant


def computed(operator: str, call: Call) -> Constant:
    try:
        return Constant.of_integers(np.asarray(FORMULAS[operator](call), np.int64))
    except NnjaxError:
        raise
    except (IndexError, OverflowError, ValueError) as error:
        raise NnjaxError(f"its operands do not fit ({error}). {AGAIN}") from None


def _operands(call: Call) -> list[np.ndarray]:
    return [
        np.array(call.integers(place, "operand"), np.int64).reshape(
            call.constant(place, "operand").tensor.shape
        )
        for place in range(max(len(call.operands), 1))
    ]


def _slice(call: Call) -> np.ndarray:
    x = _operands(call)[0]
    return x[tuple(strided_index(call, x.shape))]


def _product(call: Call) -> np.ndarray:
    x, axes = _operands(call)
    return x.prod(tuple(axes.ravel().tolist()), keepdims=call.options["keep_dims"])


def _pair(function: Callable[..., np.ndarray]) -> Callable[[Call], np.ndarray]:
    return lambda call: function(_operands(call)[0], _operands(call)[1])


FORMULAS: dict[str, Callable[[Call], np.ndarray | tuple[int, ...]]] = {
    "SHAPE": lambda call: call.shape,
    "RANK": lambda call: np.array(len(call.shape)),
    "STRIDED_SLICE": _slice,
    "REDUCE_PROD": _product,
    "PACK": lambda call: np.stack(_operands(call), call.options["axis"]),
    "CONCATENATION": lambda call: np.concatenate(_operands(call), call.options["axis"]),
    "GATHER": lambda call: _pair(lambda x, at: x.take(at, call.options["axis"]))(call),
    "ADD": _pair(np.add),
    "SUB": _pair(np.subtract),
    "MUL": _pair(np.multiply),
}
