"""For each operator of a `Program`, the function that gives its calls."""

from collections.abc import Callable, Iterable

from nnjax.interop.c.ir import Step
from nnjax.interop.c.operation import Operation
from nnjax.interop.c.operators import audio, conversions

OPERATORS: dict[str, Callable[[Operation], Iterable[Step]]] = {
    "QUANTIZE": conversions.quantize,
    "DEQUANTIZE": conversions.dequantize,
    "CAST": conversions.cast,
    "LOG_MEL": audio.log_mel,
}
