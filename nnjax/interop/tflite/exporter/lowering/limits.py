"""What each runtime needs of a file, beyond the formats and operators that its `Target` lists."""

from collections.abc import Mapping
from typing import NamedTuple

from nnjax.ops.activations import CLAMPS


class Limits(NamedTuple):
    """Weights are named by their format.

    Attributes:
        expands: Weights that DEQUANTIZE or DENSIFY turns into float32 as the file is loaded.
        keeps_axes: Whether FULLY_CONNECTED can give an output of its input's rank.
        one_row: Weights whose product is right for a single row only.
        arm_only: Weights that only its Arm builds take.
        most_blocks: How many kept blocks a sparse weight may have.
        unfused: For a weight, the steps that its product leaves out, or fails on.
        has_groups: Whether CONV_2D takes a kernel with fewer channels than its input.
        has_transposed: Whether it has TRANSPOSE_CONV.
        has_variables: Whether an LSTM's state is in variable tensors, or starts from constants.
        has_int4_gemv: Whether its kernel for int4 weights rounds a lone row differently from
            several. A second row is then added, and dropped afterwards.
        moves_int8: Whether SLICE and TRANSPOSE take int8. If not, they get the values as uint8.
        has_reverse: Whether every copy of it has REVERSE_V2.
        on_boards: Whether boards run old copies of it, or optimised kernels. Operators on integers
            are then written only in the forms that all of those compute correctly.
    """

    expands: tuple[str, ...] = ()
    keeps_axes: bool = True
    one_row: tuple[str, ...] = ()
    arm_only: tuple[str, ...] = ()
    most_blocks: int = 2**31 - 1
    unfused: Mapping[str, tuple[str, ...]] = {}
    has_groups: bool = True
    has_transposed: bool = True
    has_variables: bool = True
    has_int4_gemv: bool = False
    moves_int8: bool = True
    has_reverse: bool = True
    on_boards: bool = False


_LITERT = Limits(
    expands=("float16", "int8", "int4", "uint8", "sparse", "sparse_16x1", "sparse_1x4")
)

_ONERT = Limits(
    keeps_axes=False,
    one_row=("sparse_16x1", "shuffled_16x1"),
    most_blocks=2**16 - 1,
    unfused=dict.fromkeys(["hybrid_int8", "sparse_16x1", "shuffled_16x1"], ("relu_n1_to_1",))
    | dict.fromkeys(["q4_0", "q8_0"], ("bias", *CLAMPS)),
    has_groups=False,
    has_transposed=False,
    has_variables=False,  # it crashes on them
    moves_int8=False,
)

LIMITS = {
    "tflm": Limits(has_reverse=False, on_boards=True),
    "litert": _LITERT,
    "litert_arm": _LITERT._replace(has_int4_gemv=True),
    "litert_reference": _LITERT,
    "onert": _ONERT._replace(arm_only=("shuffled_16x1",)),
    "onert_arm": _ONERT,
}

# What every one of them takes.
MOST_AXES, MOST_REDUCED_AXES, MOST_JOINED = 4, 2, 10
