"""Running the integer arithmetic of a loop, to learn which step it reads and writes each time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.importer.operands import Shape, Stored, unsupported
from nnjax.interop.tflite.schema import Program, TfliteOperator

_LONGEST = 16  # these are scalars, indices and shapes


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: function(*operands)


def _fill(_: Any, shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    return np.full(np.minimum(shape, _LONGEST + 1)[:1], value)


# Each takes the options and the operands. All values are flat.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "ADD": _elementwise(np.add),
    "SUB": _elementwise(np.subtract),
    "MUL": _elementwise(np.multiply),
    "MAXIMUM": _elementwise(np.maximum),
    "MINIMUM": _elementwise(np.minimum),
    "LESS": _elementwise(np.less),
    "LESS_EQUAL": _elementwise(np.less_equal),
    "GREATER": _elementwise(np.greater),
    "GREATER_EQUAL": _elementwise(np.greater_equal),
    "NOT_EQUAL": _elementwise(np.not_equal),
    "LOGICAL_AND": _elementwise(np.logical_and),
    "FILL": _fill,
    **dict.fromkeys(["CONCATENATION", "PACK"], lambda _, *parts: np.concatenate(parts)),
    **dict.fromkeys(["RESHAPE", "SQUEEZE", "EXPAND_DIMS", "CAST"], lambda _, x, *__: x),
}


@functools.lru_cache(maxsize=4)
def producers_of(graph: Program) -> Mapping[int, TfliteOperator]:
    return {index: operator for operator in graph.operators for index in operator.outputs}


def not_recurrent(finding: str) -> NnjaxError:
    return unsupported(
        f"a loop that {finding}", "It takes those of recurrent layers. Convert the model unrolled."
    )


class Iteration:
    """The values in a loop's condition or body that follow from its counters."""

    def __init__(
        self, graph: Program, counters: Mapping[int, np.ndarray], shapes: Sequence[Shape]
    ) -> None:
        self._graph, self._shapes = graph, dict(zip(graph.inputs, shapes, strict=True))
        self._known = {graph.inputs[number]: value for number, value in counters.items()}

    def __getitem__(self, index: int) -> np.ndarray:
        if index not in self._known:
            try:
                self._known[index] = np.ravel(self._compute(index))
            except (TypeError, ValueError, RecursionError) as error:
                if isinstance(error, NnjaxError):
                    raise
                raise not_recurrent("has indices that do not fit together") from None
        if not 0 < self._known[index].size <= _LONGEST:
            raise not_recurrent("computes with lists of indices")
        return self._known[index]

    def _compute(self, index: int) -> Any:
        tensor, operator = self._graph.tensors[index], producers_of(self._graph).get(index)
        if tensor.data is not None:
            return Stored(tensor).integers()
        if operator and operator.name in ("SHAPE", "RANK"):
            (x,) = operator.inputs
            shape = self._shapes.get(x, self._graph.tensors[x].shape)
            return shape if operator.name == "SHAPE" else len(shape)
        if operator is None or operator.name not in _OPERATORS:
            raise not_recurrent("ends, or picks a step, by other means than a counter")
        return _OPERATORS[operator.name](operator.options, *(self[at] for at in operator.inputs))
