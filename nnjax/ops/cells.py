"""The recurrent cells: from a step's two products and the old state to the new one, in float32."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from nnjax.ops.activations import activate

Hidden = tuple[jax.Array, ...]  # h, and for an LSTM c
Product = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    activation: str

    gates: ClassVar[int]
    states: ClassVar[int] = 1

    @property
    def products(self) -> int:
        """How often a step takes the recurrent product. The first is always that of h."""
        return 1

    @abc.abstractmethod
    def __call__(self, x: jax.Array, state: Hidden, recurrent: Product) -> Hidden:
        """`x` is the input's product, and `recurrent(h)` gives the state's, each with its bias."""


@dataclasses.dataclass(frozen=True)
class Elman(Cell):
    gates: ClassVar[int] = 1

    def __call__(self, x: jax.Array, state: Hidden, recurrent: Product) -> Hidden:
        return (activate(x + recurrent(state[0]), self.activation),)


@dataclasses.dataclass(frozen=True)
class Lstm(Cell):
    """Its columns are input gate, forget gate, candidate and output gate."""

    gate_activation: str
    cell_clip: float | None = None

    gates: ClassVar[int] = 4
    states: ClassVar[int] = 2

    def __call__(self, x: jax.Array, state: Hidden, recurrent: Product) -> Hidden:
        h, c = state
        i, f, g, o = jnp.split(x + recurrent(h), 4, -1)
        i, f, o = (activate(gate, self.gate_activation) for gate in (i, f, o))
        c = f * c + i * activate(g, self.activation)
        c = c if self.cell_clip is None else jnp.clip(c, -self.cell_clip, self.cell_clip)
        return o * activate(c, self.activation), c


@dataclasses.dataclass(frozen=True)
class Gru(Cell):
    """Its columns are update gate, reset gate and candidate."""

    gate_activation: str
    reset_after: bool = True

    gates: ClassVar[int] = 3

    @property
    def products(self) -> int:
        return 1 if self.reset_after else 2

    def __call__(self, x: jax.Array, state: Hidden, recurrent: Product) -> Hidden:
        (h,) = state
        (x_z, x_r, x_g), (h_z, h_r, h_g) = jnp.split(x, 3, -1), jnp.split(recurrent(h), 3, -1)
        z, r = activate(x_z + h_z, self.gate_activation), activate(x_r + h_r, self.gate_activation)
        reset = r * h_g if self.reset_after else jnp.split(recurrent(r * h), 3, -1)[2]
        return (z * h + (1 - z) * activate(x_g + reset, self.activation),)
