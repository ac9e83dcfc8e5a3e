"""A network with its weights."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, listing, require_integer
from nnjax.formats.encoded import is_float, widened
from nnjax.formats.targets import find_target
from nnjax.nn.adapters import as_layer
from nnjax.nn.arrays import as_arrays
from nnjax.nn.holdout import Holdout
from nnjax.nn.layer import Context, Layer, Params, State, require_inputs, run_layer, with_masks
from nnjax.nn.quantized import Quantized
from nnjax.nn.structure import require_input_values, single_layers, undistributed
from nnjax.nn.weight_names import require_weight_names
from nnjax.ops.masks import Masks, as_input_mask, input_masks, zero_padding
from nnjax.ops.rearranged import exact_masks
from nnjax.tables import Table, Tabular


@dataclasses.dataclass(frozen=True)
class Task:
    """What a model remembers of its training, so that new data can be read the same way.

    Attributes:
        loss: The name of its loss, or one for each output.
        loss_weights: The weight of each of several losses.
        columns: The columns of a table that it takes, in order.
        inputs: The names of the arrays that it takes.
        label: The label's columns, or the name of its array.
        lengths: The name of the array of sequence lengths.
        classes: The class name of each output.
        window: How many rows of a table make one sequence.
        categories: For each column, the values of text that are features of their own; none for
            a column of numbers. Empty if all are numbers.
        fills: For each column, the number that stands in for a missing one.
        holdout: Which examples were held out for validation. Models that differ only in this are
            the same kind of pytree, and share compiled code.
    """

    loss: Any = None
    columns: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    lengths: str | None = None
    classes: tuple[str, ...] = ()
    window: int | None = None
    loss_weights: tuple[float, ...] = ()
    categories: tuple[tuple[str, ...], ...] = ()
    fills: tuple[float, ...] = ()
    holdout: Holdout | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if {len(self.categories), len(self.fills)} - {0, len(self.columns)}:
            raise NnjaxError("a task's categories and fills must have one entry for each column.")
        if not all(abs(fill) < 2.0**128 - 2.0**103 for fill in self.fills):
            raise NnjaxError("a task's fills must be finite in float32.")

    def features(self) -> list[tuple[int, str | None]]:
        """For each feature of a table's row, its column and the category that sets it to 1."""
        categories = self.categories or [()] * len(self.columns)
        return [(i, value) for i, own in enumerate(categories) for value in own or [None]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model(Tabular):
    """An immutable pytree of a network, its params and its state. Call it to get outputs.

    It prints as a table of its layers.

    Attributes:
        network: The layers.
        params: Nested dicts by layer name, each weight in its storage format.
        state: Likewise, for values that gradients do not train.
        example: Shape and type of each input, with a batch of one.
        precision: The float type that it computes in.
        task: The loss, columns and class names that it was trained with.
        pruned: The names of the weights whose zeros stay zero in training, in any format.
        export_target: The `target` of a `quantize` that changed only weights. It is the default
            for a .tflite or .circle.

    >>> from nnjax import nn
    >>> model = Model.create(nn.FullyConnected(3), jnp.zeros((1, 5)), seed=0)
    >>> model(jnp.zeros((8, 5))).shape
    (8, 3)
    """

    network: Layer = dataclasses.field(metadata={"static": True})
    params: Params
    state: State
    example: "Example" = dataclasses.field(metadata={"static": True})
    precision: str = dataclasses.field(default="float32", metadata={"static": True})
    task: Task = dataclasses.field(default=Task(), metadata={"static": True})
    pruned: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    export_target: str | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def create(cls, network: Layer, *inputs: Any, seed: int = 0) -> Self:
        """Initialise `network` for inputs shaped like these. Any batch size will do."""
        require_integer("seed", seed, least=0, most=2**32 - 1)
        network, example = as_layer(network), Example.of(as_arrays(inputs))
        require_inputs(network, len(inputs))
        params, state = network.init(jax.random.key(seed), *example.zeros())
        # Tracing once shows a layer that cannot take these inputs now, and not at the first step.
        jax.eval_shape(
            functools.partial(network.apply, ctx=Context()), params, state, *example.zeros()
        )
        return cls(network, params, state, example)

    def __call__(self, *inputs: Any, mask: Any = None, target: str | None = None) -> Any:
        """The float32 outputs, without dropout.

        Args:
            *inputs: Batch axis first.
            mask: (batch, time) booleans, or lengths.
            target: A device runtime to compute as: in float32, and with its rounding rules.
        """
        find_target(target)
        require_model(self)
        inputs = as_arrays(inputs)
        self.example.require_like(inputs)
        mask = None if mask is None else as_input_mask(mask, inputs)
        require_input_values(self.network, inputs, mask)
        ctx = Context(mask=mask, precision="float32" if target else self.precision, target=target)
        params = self.network._for_inference(self.params)
        return _predict(self.network, params, self.state, inputs, ctx)

    def _table(self) -> Table:
        from nnjax.nn.summary import summarize, summary_table  # which import this module

        try:
            return summary_table(summarize(self))
        except Exception:  # as a pytree it may hold any leaves, such as a mask or shardings
            return Table([], words=0, notes=[f"Model({self.network!r}), which cannot run as it is"])


@dataclasses.dataclass(frozen=True)
class Example:
    """The structure, shapes and types of a model's inputs, with a batch of one."""

    structure: Any
    arrays: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, inputs: tuple[Any, ...]) -> Self:
        arrays, structure = jax.tree.flatten(inputs)
        if not arrays or any(x.ndim == 0 for x in arrays):
            raise NnjaxError("a model needs an example of its inputs, batch axis first: x[:1].")
        shapes = (
            jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.result_type(x)) for x in arrays
        )
        return cls(structure, tuple(shapes))

    def zeros(self) -> tuple[Any, ...]:
        return self.structure.unflatten([jnp.zeros(x.shape, x.dtype) for x in self.arrays])

    def symbols(self) -> tuple[Any, ...]:
        """The inputs with each array's position in its place, for `trace`."""
        return self.structure.unflatten(range(len(self.arrays)))

    def require_like(self, inputs: tuple[Any, ...]) -> None:
        """Besides the batch, only one axis before the features may differ: time."""
        arrays, structure = jax.tree.flatten(inputs)

        def fits(found: tuple[int, ...], built: tuple[int, ...]) -> bool:
            if len(found) != len(built):
                return False
            differing = sum(a != b for a, b in zip(found[1:], built[1:], strict=True))
            return differing <= 1

        if structure != self.structure or not all(
            fits(x.shape, built.shape) for x, built in zip(arrays, self.arrays, strict=True)
        ):
            raise NnjaxError(
                f"the inputs have shape {listing(x.shape for x in arrays)}, but the model was "
                "built "
                f"for {listing(any_batch(x.shape) for x in self.arrays)}. Reshape them to match."
            )


def forward(
    network: Layer, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
) -> tuple[Any, State]:
    """Run a whole network: padding is cleared on the way in, and floats leave as float32."""
    return forward_with_masks(network, params, state, inputs, ctx)[:2]


def forward_with_masks(
    network: Layer, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
) -> tuple[Any, State, Masks]:
    """`forward`, and the masks of the outputs."""
    if not ctx.target and not ctx.training and len(own := targets_of(network)) == 1:
        ctx = dataclasses.replace(ctx, target=own[0])
    masks = input_masks(inputs, ctx.mask)
    outputs, state, masks = run_layer(
        network, params, state, zero_padding(inputs, masks), with_masks(ctx, masks)
    )
    outputs = jax.tree.map(lambda y: widened(y) if is_float(y) else y, outputs)
    masks = exact_masks(masks)
    return zero_padding(outputs, masks), state, masks


def targets_of(network: Layer) -> list[str]:
    """The runtimes that its integer layers were quantised for."""
    layers = (undistributed(layer) for _, layer in single_layers(network))
    return sorted({each.target for each in layers if isinstance(each, Quantized) and each.target})


def output_masks(network: Layer, inputs: tuple[Any, ...], mask: Any) -> Masks:
    """The masks of the outputs, as NumPy arrays. Only the shapes of `inputs` matter."""
    if mask is None:
        return None
    return jax.device_get(_output_masks(network, Example.of(inputs), mask))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _output_masks(network: Layer, example: Example, mask: jax.Array) -> Masks:
    """The masks depend on no weight and no input, so the compiler drops all the rest."""
    params, state = network.init(jax.random.key(0), *example.zeros())
    inputs = jax.tree.map(lambda x: x.repeat(len(mask), 0), example.zeros())
    return forward_with_masks(network, params, state, inputs, Context(mask=mask))[2]


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise NnjaxError(
            f"expected a Model, found {type(model).__name__}. "
            "Make one with nnjax.Model.create(network, x[:1]), or take run.model."
        )
    require_weight_names(model.network, model.example, model.params, model.state)


@functools.partial(jax.jit, static_argnums=0)
def _predict(network: Layer, params: Params, state: State, inputs: Any, ctx: Context) -> Any:
    return forward(network, params, state, inputs, ctx)[0]
