"""The layers that only NNTrainer's models need."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import widened
from nnjax.interop.nntrainer.section import Section
from nnjax.nn.layer import Context, Layer, Params, State, WeightRole, key_for
from nnjax.ops.masks import spread

Output = tuple[jax.Array, State]


@dataclasses.dataclass(frozen=True)
class NntrainerIni(Layer):
    """Passes its input on. It holds the sections that its network was made from.

    A .bin or a .dat can only be read or written with them, so they travel in the model file.
    """

    sections: tuple[tuple[str, tuple[tuple[str, str], ...]], ...] = dataclasses.field(repr=False)

    _only_moves_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not (
            _are_pairs(self.sections, tuple) and all(_are_pairs(k, str) for _, k in self.sections)
        ):
            raise NnjaxError("sections must pair names with keys, and keys with text.")

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        return x, state

    def _frozen_siblings(self) -> list[str]:
        from nnjax.interop.nntrainer.translation import translated  # which makes this layer

        slots = translated({name: dict(keys) for name, keys in self.sections}, []).slots
        return [slot.path for slot in slots if not slot.trains]

    def _fixed_batch_size(self) -> int | None:
        sections = {name: dict(keys) for name, keys in self.sections}
        if not any(keys.get("normalization") == "true" for keys in sections.values()):
            return None
        return Section("model", sections.get("model", {}), []).integer("batch_size", 1)


@dataclasses.dataclass(frozen=True)
class NntrainerInput(Layer):
    """Scale the whole batch to lie from 0 to 1; centre each example and divide by norm / size."""

    normalization: bool
    standardization: bool

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        x = widened(x)
        if self.normalization:
            real = None if ctx.rows is None else spread(ctx.rows, x)
            x -= x.min(initial=jnp.inf, where=real)
            x /= _or_one(x.max(initial=0, where=real))
        if self.standardization:
            x -= x.mean(_within_example(x), keepdims=True)
            x /= _or_one(_norm(x, _within_example(x))) / math.prod(x.shape[1:])
        return x, state


@dataclasses.dataclass(frozen=True)
class NntrainerUnitNorm(Layer):
    """Divide each example by its norm plus `epsilon`."""

    epsilon: float

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        y = widened(x)
        return _rounded(y / _or_one(_norm(y, _within_example(y)) + self.epsilon), ctx), state


@dataclasses.dataclass(frozen=True)
class NntrainerFlip(Layer):
    """In training, reverse each of `axes` in a random half of the examples."""

    axes: tuple[int, ...]

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        for axis in self.axes if ctx.training else ():
            flips = jax.random.bernoulli(_key(ctx, str(axis)), shape=x.shape[:1])
            x = jnp.where(spread(flips, x), jnp.flip(x, axis), x)
        return x, state


@dataclasses.dataclass(frozen=True)
class NntrainerTranslate(Layer):
    """In training, shift each image by up to `fraction` of its sides, reflecting at the edges."""

    fraction: float

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        if not ctx.training:
            return x, state
        height, width = x.shape[1:3]

        def shifted(plane: jax.Array, by: jax.Array) -> jax.Array:
            rows, columns = jnp.indices((height, width), jnp.float32)
            places = [rows + by[0] * height, columns + by[1] * width]
            return map_coordinates(plane, places, order=1, mode="reflect")

        shifts = self.fraction * jax.random.uniform(_key(ctx, "shift"), (len(x), 2), minval=-1)
        y = jax.vmap(jax.vmap(shifted, (-1, None), -1))(widened(x), shifts)
        return _rounded(y, ctx), state


@dataclasses.dataclass(frozen=True)
class NntrainerCast(Layer):
    dtype: str

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        return x.astype(self.dtype), state


@dataclasses.dataclass(frozen=True)
class NntrainerWeight(Layer):
    """A free weight, given once for each example of its input."""

    shape: tuple[int, ...]

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        return {"weight": jnp.zeros(self.shape)}, {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        weight = _rounded(widened(params["weight"]), ctx)
        return jnp.broadcast_to(weight, (len(x), *self.shape)), state


@dataclasses.dataclass(frozen=True)
class NntrainerLora(Layer):
    """`x @ weight + bias + scale * x @ lora_a @ lora_b`."""

    units: int
    rank: int
    scale: float
    use_bias: bool

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        params, _ = nn.FullyConnected(self.units, use_bias=self.use_bias).init(key, x)
        up = jax.random.normal(key_for(key, "lora_b"), (self.rank, self.units)) / self.rank**0.5
        return params | {"lora_a": jnp.zeros((x.shape[-1], self.rank)), "lora_b": up}, {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        def product(own: Params, x: jax.Array) -> jax.Array:
            return nn.FullyConnected(own["weight"].shape[-1]).apply(own, {}, x, ctx=ctx)[0]

        change = product({"weight": params["lora_b"]}, product({"weight": params["lora_a"]}, x))
        return product(params, x) + self.scale * change, state

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return dict.fromkeys(("weight", "lora_a", "lora_b"), WeightRole("weight", output_axis=-1))


@dataclasses.dataclass(frozen=True)
class NntrainerZoneout(Layer):
    """An LSTM cell in which, in training, each unit may keep its last value.

    Attributes:
        rates: The chance of that, for the hidden state and for the cell state.
        masks: If given, the state holds masks of this (steps, batch, units), and nothing is drawn.
        step: Which of those steps this is.
    """

    cell: Layer
    rates: tuple[float, float]
    masks: tuple[int, int, int] | None = None
    step: int = 0

    def init(self, key: jax.Array, *inputs: jax.Array) -> tuple[Params, State]:
        names = ("hidden_mask", "cell_mask") if self.masks else ()
        return self.cell.init(key, *inputs)[0], {name: jnp.ones(self.masks) for name in names}

    def apply(
        self,
        params: Params,
        state: State,
        x: jax.Array,
        h: jax.Array,
        c: jax.Array,
        *,
        ctx: Context,
    ) -> tuple[tuple[jax.Array, ...], State]:
        def mixed(name: str, rate: float, old: jax.Array, new: jax.Array) -> jax.Array:
            if self.masks:
                moves = jnp.resize(state[name][self.step], new.shape) > 0
            else:
                moves = jax.random.bernoulli(_key(ctx, name), 1 - rate, new.shape)
            return jnp.where(moves, new, old.astype(new.dtype))

        outputs, _ = self.cell.apply(params, {}, x, h, c, ctx=ctx)
        if ctx.training:
            outputs = tuple(map(mixed, ("hidden_mask", "cell_mask"), self.rates, (h, c), outputs))
        return outputs, state

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return self.cell.weight_roles()


@dataclasses.dataclass(frozen=True)
class NntrainerCentroids(Layer):
    """Minus the distance to the mean of each class. No gradient moves the means."""

    classes: int

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        means = jnp.zeros((self.classes, x.shape[-1]))
        return {}, {"means": means, "counts": jnp.zeros(self.classes)}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> Output:
        differences = widened(x)[:, None] - widened(state["means"])[None]
        return -_norm(differences, (-1,))[..., 0], state


def _are_pairs(items: object, kind: type) -> bool:
    return isinstance(items, tuple) and all(
        isinstance(pair, tuple) and tuple(map(type, pair)) == (str, kind) for pair in items
    )


def _within_example(x: jax.Array) -> tuple[int, ...]:
    return tuple(range(1, x.ndim))


def _or_one(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 1, x)


def _norm(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The root is kept away from 0, where its slope is infinite."""
    squares = jnp.square(x).sum(axes, keepdims=True)
    return jnp.where(squares == 0, 0, jnp.sqrt(_or_one(squares)))


def _rounded(x: jax.Array, ctx: Context) -> jax.Array:
    return x.astype(ctx.precision or x.dtype)


def _key(ctx: Context, purpose: str) -> jax.Array:
    if ctx.key is None:
        raise NnjaxError(
            "this layer needs a key in training. Pass Context(key=..., training=True)."
        )
    return key_for(ctx.key, purpose)
