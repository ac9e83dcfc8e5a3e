"""One operator with its operands, as the function that translates it sees them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.importer.network import Network
from nnjax.interop.tflite.importer.values import AGAIN, Constant, Grid, Shape, Value
from nnjax.interop.tflite.program import Tensor
from nnjax.ops.activations import CLAMPS

Operand = Value | Constant | None


@dataclasses.dataclass(frozen=True)
class Call:
    operands: Sequence[Operand]
    options: Mapping[str, Any]
    output: Tensor
    network: Network

    def has(self, place: int) -> bool:
        return place < len(self.operands) and self.operands[place] is not None

    def operand(self, place: int) -> Value | Constant:
        if (operand := self.operands[place] if self.has(place) else None) is None:
            raise NnjaxError(f"input {place} is missing. {AGAIN}")
        return operand

    def value(self, place: int = 0, *, padded: bool = False, backwards: bool = False) -> Value:
        """The flags say what the caller deals with itself."""
        operand = self.operand(place)
        if isinstance(operand, Constant):
            raise NnjaxError(
                f"input {place} is the constant {operand.tensor.name!r}, where nnjax takes only a "
                "computed tensor. Fold it away when converting the model."
            )
        if operand.is_backwards and not backwards:
            raise unsupported("reversed steps here", "It takes only a bidirectional LSTM's.")
        return operand if padded else self.network.padded(operand)

    def constant(self, place: int, role: str) -> Constant:
        operand = self.operand(place)
        if isinstance(operand, Value):
            raise NnjaxError(
                f"its {role} (input {place}) must be constant, but the file computes it or takes "
                "it as an input. Freeze it when converting the model."
            )
        return operand

    def integers(self, place: int, role: str, count: int | None = None) -> list[int]:
        """A short list, such as a shape or some axes."""
        values = self.constant(place, role).integers().ravel()
        if len(values) > 16 or count not in (None, len(values)):
            raise NnjaxError(f"its {role} has {len(values)} entries, which do not fit. {AGAIN}")
        return values.tolist()

    @property
    def shape(self) -> Shape:
        """That of the first input."""
        x = self.operand(0)
        return x.padded_shape if isinstance(x, Value) else x.tensor.shape

    @property
    def result(self) -> Grid | None:
        return Grid.of(self.output)

    @property
    def activation(self) -> str:
        fused = self.options["fused_activation_function"]
        if fused not in ("none", *CLAMPS):
            raise NnjaxError(
                f"it fuses the activation {fused}, which runtimes refuse or silently leave out. "
                "Make that an operator of its own."
            )
        return fused

    def require_same_grid(self, x: Value) -> None:
        if x.grid != self.result:
            raise NnjaxError(
                f"it takes {x.grid or 'float32'} to {self.result or 'float32'}, but cannot "
                "rescale. Convert the model again."
            )


def axis_within(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise NnjaxError(f"it names axis {axis} of a tensor with {rank}. {AGAIN}")
    return axis % rank


def unsupported(what: str, advice: str) -> NnjaxError:
    return NnjaxError(f"nnjax cannot import {what}. {advice}")
