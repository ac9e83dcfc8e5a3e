"""What an integer operator is given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from nnjax.nn.layer import Context
from nnjax.ops.integer.formulas import QuantizedArray
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target


class Operands(NamedTuple):
    """The arguments of an integer operator. `activation` is fused, and `ctx` has the masks."""

    inputs: Sequence[jax.Array]
    quants: Sequence[QuantParams]
    result: QuantParams
    target: Target
    activation: str = "none"
    weight: Any = None
    bias: jax.Array | None = None
    ctx: Context = Context()
    params: Any = None

    @property
    def arrays(self) -> list[QuantizedArray]:
        return list(map(QuantizedArray, self.inputs, self.quants))
