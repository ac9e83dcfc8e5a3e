"""A model as a Flax NNX module."""

from typing import Any

import jax
from flax import nnx

from nnjax.compress.merging import merge_lora
from nnjax.errors import NnjaxError, require_choice
from nnjax.formats.encoded import FLOAT_TYPES, decoded, format_of, is_encoded, widened
from nnjax.nn.flax_module import _FlaxModule
from nnjax.nn.flax_variables import like
from nnjax.nn.layer import Context, Params, State
from nnjax.nn.model import Model, forward, require_model
from nnjax.nn.structure import single_layers, subtree, undistributed
from nnjax.ops.masks import as_input_mask
from nnjax.train.staging import varies
from nnjax.train.standardizing import require_fitted


class Network(nnx.Module):
    """An nnjax network inside Flax. `train()` and `eval()` set its mode.

    Attributes:
        params: By layer name. A float weight is an `nnx.Param` in float32, and a compressed one a
            plain `nnx.Variable`, which does not train.
        state: Likewise, each array an `nnx.BatchStat`.
    """

    def __init__(self, model: Model, rngs: nnx.Rngs) -> None:
        self.network, self.precision = nnx.static(model.network), model.precision
        self.params = nnx.data(jax.tree.map(_variable, model.params, is_leaf=is_encoded))
        self.state = nnx.data(jax.tree.map(nnx.BatchStat, model.state))
        may_draw = any(varies(undistributed(layer)) for _, layer in single_layers(model.network))
        self.rngs = rngs.dropout.fork() if may_draw else None
        self.deterministic = self.use_running_average = False

    def __call__(self, *inputs: Any, mask: Any = None) -> Any:
        """`mask` is (batch, time) booleans, or lengths."""
        training = not (self.deterministic or self.use_running_average)
        ctx = Context(
            key=self.rngs() if training and self.rngs else None,
            training=training,
            mask=None if mask is None else as_input_mask(mask, inputs),
            precision=self.precision,
        )
        output, state = forward(self.network, *self.arrays(), inputs, ctx)
        if training:
            jax.tree.map(
                lambda old, new: old.set_value(new), self.state, state, is_leaf=_is_variable
            )
        return output

    def arrays(self) -> tuple[Params, State]:
        return jax.tree.map(
            lambda v: v.get_value(), (self.params, self.state), is_leaf=_is_variable
        )

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """For `nnx.view`. Either flag turns off both dropout and batch statistics."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average


def module_of(model: Model, name: str | None, rngs: nnx.Rngs | None) -> nnx.Module:
    require_model(model)
    require_fitted(model)
    if not isinstance(rngs, nnx.Rngs | None):
        raise NnjaxError(f"rngs is {rngs!r}. Give an nnx.Rngs, such as nnx.Rngs(0).")
    if rngs is not None and not hasattr(rngs, "dropout"):
        raise NnjaxError("rngs has no stream for dropout. Give nnx.Rngs(0) or nnx.Rngs(dropout=0).")
    merged = merge_lora(model)
    if name is None and not isinstance(merged.network, _FlaxModule):
        return Network(model, nnx.Rngs(0) if rngs is None else rngs)
    modules = {
        "/".join(path) or layer._default_name(): (path, layer.blueprint)
        for path, wrapped in single_layers(merged.network)
        if isinstance(layer := undistributed(wrapped), _FlaxModule)
    }
    name = merged.network._default_name() if name is None else name
    require_choice("Flax module", name, modules)
    path, blueprint = modules[name]
    params = jax.tree.map(decoded, subtree(merged.params, path), is_leaf=is_encoded)
    key = None if rngs is None else rngs.dropout()
    return blueprint.built(like(params, blueprint.params()), subtree(merged.state, path), key)


def _variable(weight: Any) -> nnx.Variable:
    return nnx.Param(widened(weight)) if format_of(weight) in FLOAT_TYPES else nnx.Variable(weight)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
