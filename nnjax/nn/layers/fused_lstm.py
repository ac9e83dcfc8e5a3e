"""`FusedLSTM`, which stands for the integer LSTM operator of an imported file."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.errors import NnjaxError, require_integer
from nnjax.formats.encoded import as_float32
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State, WeightRole
from nnjax.nn.layers.recurrent import LSTM

GATES = ("input", "forget", "candidate", "output")
CELL_EXPONENTS = range(-15, -8)
_ROLES = ("weight", "recurrent_weight", "bias")


@dataclasses.dataclass(frozen=True)
class FusedLSTM(Layer):
    """An LSTM that gives all steps, and has weights of its own for each gate.

    `nnjax.load` makes one, quantised, of TFLite's integer LSTM, which has a scale for each gate.

    Attributes:
        units: The width of h.
        cell_clip: A limit on the magnitude of c.
        cell_exponent: On integers, the scale of c is 2 to this power.
    """

    units: int
    _: dataclasses.KW_ONLY
    cell_clip: float | None = None
    cell_exponent: int = -12

    def __post_init__(self) -> None:
        require_integer("cell_exponent", self.cell_exponent, least=CELL_EXPONENTS[0])
        if self.cell_exponent not in CELL_EXPONENTS:
            raise NnjaxError(f"cell_exponent is {self.cell_exponent}. Give one from -15 to -9.")
        self._plain(self.cell_clip)

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        joined, _ = self._plain(self.cell_clip).init(key, x)
        parts = {role: host.namespace(array).split(array, 4, -1) for role, array in joined.items()}
        return {gate: {r: parts[r][i] for r in _ROLES} for i, gate in enumerate(GATES)}, {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        joined = {
            role: jnp.concatenate([as_float32(params[gate][role]) for gate in GATES], -1)
            for role in _ROLES
        }
        largest = 2.0 ** (15 + self.cell_exponent)  # where int16 saturates
        return self._plain(min(self.cell_clip or largest, largest)).apply(joined, state, x, ctx=ctx)

    def weight_roles(self) -> Mapping[str, WeightRole]:
        roles = dict.fromkeys(_ROLES, WeightRole("weight", -1)) | {"bias": WeightRole("bias")}
        return {f"{gate}/{name}": role for gate in GATES for name, role in roles.items()}

    def _plain(self, cell_clip: float | None) -> LSTM:
        return LSTM(self.units, return_sequences=True, cell_clip=cell_clip)
