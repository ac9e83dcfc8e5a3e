"""A network with its weights."""

import dataclasses
import functools
from typing import Any, Self

import jax

from nnjax.display import DisplayTable, Tabular
from nnjax.errors import NnjaxError, listing, located, require_flag, unknown
from nnjax.formats.encoded import as_float32, is_encoded, is_float
from nnjax.jax_internals import is_in_forward_mode
from nnjax.jit_cache import jit_cache
from nnjax.nn.adapters import LIBRARY_ADAPTERS, as_layer
from nnjax.nn.auxiliary import split_auxiliary_loss
from nnjax.nn.cutting import cut, find_layer
from nnjax.nn.inputs import Example, as_arrays
from nnjax.nn.interface import Interface, by_position, given_input_names
from nnjax.nn.layer import Context, Layer, Params, State, require_inputs, run_layer, with_masks
from nnjax.nn.pretrained import (
    inherited_fields,
    pretrained_layer,
    unwrap_pretrained,
    without_labels,
)
from nnjax.nn.pytree import register_model
from nnjax.nn.quantized.layer import Quantized, with_float_outputs
from nnjax.nn.summary import layer_summaries, shapes_of, summary_table, task_summary
from nnjax.nn.task import Task
from nnjax.nn.traversal import expand_composites, require_input_values, unwrapped_layers
from nnjax.ops.forward_mode import with_forward_mode
from nnjax.ops.keys import as_key
from nnjax.ops.masks import Masks, as_input_mask, exact_masks, input_masks, zero_padding
from nnjax.patterns import named_leaves, subtree, with_subtree
from nnjax.targets.runtimes import find_target

# How many networks keep their compiled code: enough for an ensemble that is called in turn.
_NETWORKS_KEPT = 64


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model(Tabular):
    """An immutable pytree of a network, its params and its state. Call it to get outputs.

    It prints as a table of its layers. As a layer of a new network, it brings its weights along.

    Attributes:
        network: The layers.
        params: Nested dicts by layer name, each weight in its storage format.
        state: Nested dicts of the values that gradients do not train, such as moving averages.
        example: Shape and type of each input, with a batch of one.
        precision: The float type that it computes in.
        task: The loss, columns and class names that it was trained with.
        pruned: The names of the weights whose zeros stay zero in training, in any format.
        export_target: The `target` of a `quantize` that changed only weights. It is the default
            for a .tflite or .circle. An imported model has the one that its file records.
        interface: If it was imported, its file's names, signature and metadata.

    >>> import jax.numpy as jnp
    >>> from nnjax import nn
    >>> model = Model.create(nn.FullyConnected(3), jnp.zeros((1, 5)), seed=0)
    >>> model(jnp.zeros((8, 5))).shape
    (8, 3)
    """

    network: Layer
    params: Params
    state: State
    example: Example
    precision: str = "float32"
    task: Task = dataclasses.field(default=Task())
    pruned: tuple[str, ...] = ()
    export_target: str | None = None
    interface: Interface | None = None

    @classmethod
    def create(cls, network: Any, *inputs: Any, seed: int | jax.Array = 0) -> Self:
        """Initialise `network` for inputs shaped like these. Any batch size will do.

        Args:
            network: The layers. Any `Model` among them keeps its weights.
            *inputs: Batch axis first.
            seed: A whole number, or a JAX random key. Either may be traced, as under `jax.vmap`.
        """
        key = as_key(seed, "seed")
        network = as_layer(network)
        inputs = by_position(inputs, given_input_names(network))
        example = Example.of(as_arrays(inputs))
        require_inputs(network, len(inputs))
        params, state = network.init(key, *example.zeros())
        # Tracing once shows a layer that cannot take these inputs now, and not at the first step.
        apply = functools.partial(network.apply, ctx=Context())
        jax.eval_shape(apply, params, state, *example.zeros())
        network, models = unwrap_pretrained(expand_composites(network, params, state, example))
        # A model that reads the inputs knows which columns they are, and how those are encoded.
        leading = next(iter(unwrapped_layers(network)))
        tasks = (
            without_labels(own.task)
            for path, own in models.items()
            if leading[: len(path)] == path and own.example.structure == example.structure
        )
        task = next(tasks, Task())
        return cls(network, params, state, example, task=task, **inherited_fields(models))

    def up_to(self, layer: str) -> Self:
        """The first part of the model, with its weights, which gives the output of `layer`.

        Args:
            layer: The name of a layer or of a nested network, such as `encoder/pool`. The end of
                the name is enough if it is unique.

        >>> import jax.numpy as jnp
        >>> from nnjax import nn
        >>> net = nn.Sequential(nn.FullyConnected(8, name="hidden"), nn.FullyConnected(3))
        >>> x = jnp.zeros((1, 5))
        >>> Model.create(net, x).up_to("hidden")(x).shape
        (1, 8)
        """
        require_model(self)
        with located("up_to"):
            network, moves = cut(self.network, find_layer(self.network, layer))
        params, state, pruned = Params(), State(), []
        for new, old in moves.items():
            params = with_subtree(params, new, subtree(self.params, old))
            state = with_subtree(state, new, subtree(self.state, old))
            names = named_leaves(subtree(self.params, old), is_encoded)
            pruned += ["/".join((*new, n)) for n in names if "/".join((*old, n)) in self.pruned]
        return dataclasses.replace(
            self,
            network=with_float_outputs(network),
            params=params,
            state=state,
            task=without_labels(self.task),
            pruned=tuple(sorted(pruned)),
            interface=None,
        )

    def __call__(
        self,
        *inputs: Any,
        mask: Any = None,
        target: str | None = None,
        training: bool = False,
        key: jax.Array | None = None,
        return_state: bool = False,
        forward_mode: bool = False,
    ) -> Any:
        """The float32 outputs.

        Args:
            *inputs: Batch axis first.
            mask: (batch, time) booleans, or lengths.
            target: A runtime whose arithmetic to reproduce: float32, and its rounding rules.
            training: Whether to apply dropout, and to normalise by the batch's statistics.
            key: The random key, which dropout needs in training.
            return_state: Return `(outputs, state)`, with the next `state` after training.
            forward_mode: Allow `jax.jvp` and `jax.jacfwd` when `jit`, `vmap` or `scan` stands
                between them and this call. Without one between, they work as they are.
        """
        require_flag("training", training)
        find_target(target)
        require_model(self)
        has_one_more = len(inputs) == len(self.example.arrays) + 1
        if self.interface and self.task.lengths and has_one_more and mask is None:
            inputs, mask = inputs[:-1], as_arrays(inputs[-1]).reshape(-1)  # as its file takes them
        inputs = as_arrays(positional_inputs(self, inputs))
        self.example.require_like(inputs)
        if self.task.delays:
            inputs = self.example.as_step(inputs)
        mask = None if mask is None else as_input_mask(mask, inputs)
        require_input_values(self.network, inputs, mask)
        ctx = Context(mask=mask, precision="float32" if target else self.precision, target=target)
        if training or key is not None:
            key = None if key is None else as_key(key, "key")
            ctx = dataclasses.replace(ctx, training=training, key=key)
        params = self.params if training else self.network._for_inference(self.params)
        run = functools.partial(_predict(self.network), self.network, return_state)
        needs_jvp = forward_mode or is_in_forward_mode((params, inputs))
        return (with_forward_mode(run) if needs_jvp else run)(params, self.state, inputs, ctx)

    def _table(self) -> DisplayTable:
        try:
            return summary_table(summarize(self))
        except Exception:  # as a pytree it may hold any leaves, such as a mask or shardings
            note = f"Model({self.network!r}), which cannot run as it is"
            return DisplayTable([], words=0, notes=[note])


def _as_layer(candidate: Any) -> Layer | None:
    if not isinstance(candidate, Model):
        return None
    require_model(candidate)
    return pretrained_layer(candidate)


register_model(Model)
LIBRARY_ADAPTERS.insert(0, _as_layer)


def positional_inputs(model: Model, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A model's inputs in order, if they were given as one dict by name."""
    if len(inputs) != 1 or not isinstance(inputs[0], dict):
        return inputs
    choices = [given_input_names(model.network)]
    if model.interface:
        choices = [model.interface.input_keys(), model.interface.inputs, *choices]
    count = len(model.example.symbols())
    choices = [names for names in choices if len(names) == count] or [()]
    names = next((own for own in choices if inputs[0].keys() == set(own)), choices[0])
    return by_position(inputs, names, model.example)


def positional_batch(model: Model, batch: Any) -> Any:
    """A user's (inputs, labels, ...), with its inputs in order if they are a dict by name."""
    if type(batch) not in (tuple, list) or not batch or not isinstance(batch[0], dict):
        return batch
    return positional_inputs(model, (batch[0],)), *batch[1:]


def summarize(model: Model) -> dict[str, Any]:
    """A model's inputs, layers and sizes, as JSON values."""
    parts = model.network, model.params, model.state, model.example, model.precision
    layers, task = list(layer_summaries(*parts)), model.task
    return {
        "inputs": shapes_of(model.example.arrays),
        "precision": model.precision,
        "loss": task.loss,
        "classes": list(task.classes),
        "layers": layers,
        "parameters": sum(layer["parameters"] for layer in layers),
        "bytes": sum(layer["bytes"] for layer in layers),
    } | task_summary(task)


def forward(
    network: Layer, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
) -> tuple[Any, State]:
    """Run a whole network: padding is cleared on the way in, and floats leave as float32."""
    return forward_with_masks(network, params, state, inputs, ctx)[:2]


def forward_with_masks(
    network: Layer, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
) -> tuple[Any, State, Masks]:
    """Run a whole network as `forward` does, and also return the outputs' masks."""
    if not ctx.target and not ctx.training and len(own := targets_of(network)) == 1:
        ctx = dataclasses.replace(ctx, target=own[0])
    masks = input_masks(inputs, ctx.mask)
    outputs, state, masks = run_layer(
        network, params, state, zero_padding(inputs, masks), with_masks(ctx, masks)
    )
    outputs = jax.tree.map(lambda y: as_float32(y) if is_float(y) else y, outputs)
    masks = exact_masks(masks)
    return zero_padding(outputs, masks), state, masks


def targets_of(network: Layer) -> list[str]:
    """The targets that a network's quantised layers were made for."""
    layers = unwrapped_layers(network).values()
    return sorted({each.target for each in layers if isinstance(each, Quantized) and each.target})


def output_masks(network: Layer, inputs: tuple[Any, ...], mask: Any) -> Masks:
    """The masks of the outputs, as NumPy arrays. Only the shapes of `inputs` matter."""
    if mask is None:
        return None
    return jax.device_get(_output_masks(network)(network, Example.of(inputs), mask))


@jit_cache(_NETWORKS_KEPT, static_argnums=(0, 1))
def _output_masks(network: Layer, example: Example, mask: jax.Array) -> Masks:
    """Compute the outputs' masks. They depend on no weight or input, so XLA drops all else."""
    params, state = network.init(jax.random.key(0), *example.zeros())
    inputs = jax.tree.map(lambda x: x.repeat(len(mask), 0), example.zeros())
    return forward_with_masks(network, params, state, inputs, Context(mask=mask))[2]


def require_model(model: Any) -> None:
    """Raise unless this is a `Model` whose params and state have the names its layers use."""
    if not isinstance(model, Model):
        raise NnjaxError(
            f"expected a Model, found {type(model).__name__}. "
            "Make one with nnjax.Model.create(network, x[:1]), or take run.model."
        )
    # A misnamed or missing weight would be ignored, or taken for zeros.
    if (expected := _initial_shapes(model.network, model.example)) is not None:
        _require_names("params", model.params, expected[0])
        _require_names("state", model.state, expected[1])


@jit_cache(_NETWORKS_KEPT, static_argnums=(0, 1))
def _predict(
    network: Layer, return_state: bool, params: Params, state: State, inputs: Any, ctx: Context
) -> Any:
    outputs, state = forward(network, params, state, inputs, ctx)
    return (outputs, split_auxiliary_loss(state)[0]) if return_state else outputs


@functools.lru_cache(_NETWORKS_KEPT)
def _initial_shapes(network: Layer, example: Any) -> tuple[Params, State] | None:
    try:
        return jax.eval_shape(lambda: network.init(jax.random.key(0), *example.zeros()))
    except jax.errors.JAXTypeError:  # a user's `init` that needs concrete values
        return None


def _require_names(path: str, found: Any, expected: Any) -> None:
    if not isinstance(expected, dict):
        return
    if not isinstance(found, dict):
        raise NnjaxError(
            f"{path} is a {type(found).__name__}. Give a dict with the keys {listing(expected)}."
        )
    for name, value in found.items():
        if name not in expected and jax.tree.leaves(value):
            with located(path):
                raise unknown("name", name, map(str, expected))
    for name, wanted in expected.items():
        if name in found:
            _require_names(f"{path}/{name}", found[name], wanted)
        elif jax.tree.leaves(wanted):
            raise NnjaxError(
                f"{path} lacks {name!r}. Keep the entries that you do not replace, as in "
                "old | {name: value}."
            )
