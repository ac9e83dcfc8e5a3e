"""The structs with which integer kernels change scales."""

from nnjax.interop.c.ir import Struct
from nnjax.interop.c.operation import Operand, activation_range, quantize_multiplier


def scaling(real: float, role: str = "scaling") -> Struct:
    multiplier, shift = quantize_multiplier(real)
    return fixed_scaling(int(multiplier), int(shift), role)


def fixed_scaling(multiplier: int, shift: int, role: str = "scaling") -> Struct:
    return Struct("scaling_t", {"multiplier": multiplier, "shift": shift}, role)


def output_stage(by: float | Struct, y: Operand, activation: str = "none") -> Struct:
    """What multiplies a result, adds the zero point of `y`, and clamps it."""
    low, high = activation_range(activation, y) if y.is_quantized else (0, 0)
    own = by if isinstance(by, Struct) else scaling(by)
    fields = {"scaling": own, "zero_point": y.zero_point, "low": low, "high": high}
    return Struct("output_stage_t", fields, "stage")
