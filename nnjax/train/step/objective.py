"""The training objective: from a network, its losses and a batch to the step's metrics."""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from nnjax import nn
from nnjax.data.dataset import Batch, resized
from nnjax.errors import NnjaxError, located, require_choice, require_number
from nnjax.formats.encoded import is_concrete
from nnjax.nn.auxiliary import split_auxiliary_loss
from nnjax.nn.layer import Context, Layer, Params, State, final_activation, split_activation, traits
from nnjax.nn.model import Model, forward_with_masks, require_model
from nnjax.nn.quantized.layer import with_float_outputs
from nnjax.nn.traversal import Place, leaf_layers, propagate, unwrap_time
from nnjax.ops.losses import LOSSES, UNLABELLED, Loss, Scores, score_with
from nnjax.ops.masks import Masks, are_several, common_mask, covers, expand_mask, zero_padding
from nnjax.ops.sample_weights import masked_weights, weights_over
from nnjax.patterns import KeyPath, subtree
from nnjax.train.options import LossLike, OneLoss
from nnjax.train.step.means import Metrics, mean_scores, weights_by_class

# A logit whose probability is exactly 0, and whose loss is still finite.
_NEVER = -1e30
# Fewer labels than this could all be of class 1 by chance.
_LABELS_TO_TELL = 32


class LossTerm(NamedTuple):
    """A loss on one of several outputs or, if `output` is None, on all of them.

    Attributes:
        destandardized: If a `Destandardize` layer gives that output, where its state is.
    """

    loss: OneLoss
    output: int | None = None
    destandardized: KeyPath | None = None

    def score(self, outputs: Any, labels: Any) -> Scores:
        if callable(self.loss):
            return score_with(self.loss, outputs, labels)
        if not (hasattr(outputs, "shape") and hasattr(labels, "shape")):
            raise NnjaxError(
                f"{self.name} compares one output with one array of labels, but there are several. "
                "Give a list with a loss for each output, or a function loss(outputs, labels)."
            )
        with located(self.name):
            return self.built_in.score(outputs, labels)

    def without_padding(self, outputs: Any, labels: Any, masks: Masks) -> tuple[Any, Any, Any]:
        """Outputs and labels that are safe to score, and the mask of the items."""
        mask = common_mask(masks)
        # Clearing padding first keeps a NaN there out of the gradients, and not just the sum.
        alike = operator.eq(*map(jax.tree.structure, (outputs, labels)))
        labels = zero_padding(labels, masks if alike else mask)
        if not self.chooses_a_step(outputs, mask):
            return outputs, labels, mask
        items = mask.any(-1)
        outputs = jnp.where(mask | ~items[..., None], outputs, _NEVER)
        return outputs, zero_padding(labels, items), items

    def chooses_a_step(self, outputs: Any, mask: Any) -> bool:
        """Whether the classes of a softmax are steps, of which some are padding."""
        is_softmax = self.built_in is not None and self.built_in.activation == "softmax"
        return is_softmax and mask is not None and mask.ndim == getattr(outputs, "ndim", None)

    @property
    def built_in(self) -> Any:
        """The built-in `Loss`, or None for a user's function."""
        return None if callable(self.loss) else LOSSES.get(self.loss, self.loss)  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        name = self.loss if isinstance(self.loss, str) else "the loss"
        return name if self.output is None else f"{name} of output {self.output}"

    def metric(self, name: str) -> str:
        """The key of one of this term's own metrics."""
        return name if self.output is None else f"output_{self.output}_{name}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """A network with its losses. Objectives that differ only in their leaves share compiled code.

    Attributes:
        network: The model's network, without the final activations that the losses apply.
        weights: What each term is multiplied by, or None for 1.
        outputs: The length of the list of losses, or None if one loss scores all outputs.
        class_weights: For each term, None or a table as `weights_by_class` takes it.
    """

    network: Layer = dataclasses.field(metadata={"static": True})
    terms: tuple[LossTerm, ...] = dataclasses.field(metadata={"static": True})
    weights: tuple[float, ...] | None
    precision: str = dataclasses.field(metadata={"static": True})
    outputs: int | None = dataclasses.field(default=None, metadata={"static": True})
    target: str | None = dataclasses.field(default=None, metadata={"static": True})
    class_weights: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, model: Model, loss: LossLike, weights: Sequence[float] | None = None) -> Self:
        require_model(model)
        losses = loss if isinstance(loss, list | tuple) else [loss]
        outputs = len(losses) if len(losses) > 1 else None
        terms = _terms(losses, weights)
        own = None if weights is None else tuple(float(weights[t.output or 0]) for t in terms)
        return cls(model.network, terms, own, model.precision, outputs).for_network(model.network)

    def for_network(self, network: Layer) -> Self:
        """The same losses, on the outputs of a model's network."""
        network = with_float_outputs(network)
        network = functools.reduce(_giving_logits, self.terms, network)
        terms = tuple(_with_destandardized(network, term) for term in self.terms)
        return dataclasses.replace(self, network=network, terms=terms)

    @property
    def ignores_batch_padding(self) -> bool:
        """Whether padded rows cannot affect the result. A user's code may mix the rows."""
        layers = (unwrap_time(layer) for _, layer in leaf_layers(self.network))
        per_item = all(term.built_in and term.built_in.per_item for term in self.terms)
        return per_item and all(traits(layer).is_built_in for layer in layers)

    def __call__(
        self, params: Params, state: State, batch: Batch, key: jax.Array | None = None
    ) -> tuple[Metrics, State]:
        """Compute the mean `loss` over the `count` real, labelled items. A key means training."""
        outputs, state, masks = self.forward(params, state, batch, key)
        state, auxiliary = split_auxiliary_loss(state)
        return self.metrics(outputs, masks, batch, state, auxiliary), state

    def forward(
        self, params: Params, state: State, batch: Batch, key: jax.Array | None = None
    ) -> tuple[Any, State, Masks]:
        """Run the network on a batch, and give its outputs, next state and output masks."""
        rows, weights = batch.rows, zero_padding(batch.weights, batch.mask)
        if weights is not None:  # to a layer, an example without weight is batch padding
            rows = masked_weights(weights_over(weights, (batch.size,)), rows) > 0
        ctx = Context(
            key=key,
            training=key is not None,
            mask=batch.mask,
            rows=rows,
            sample_weights=weights,
            precision="float32" if self.target else self.precision,
            target=self.target,
        )
        return forward_with_masks(self.network, params, state, batch.inputs, ctx)

    def example_outputs(self, model: Model) -> Any:
        """Compute the outputs that the losses would score, for the model's example input."""
        ctx, inputs = Context(precision=self.precision), model.example.zeros()
        return forward_with_masks(self.network, model.params, model.state, inputs, ctx)[0]

    def require_batch_statistics(self, model: Model, batch: Batch, rows: int) -> None:
        """Raise if, given `rows` rows of `batch` at a time, a batch norm would see one value."""

        def run(model: Model, batch: Batch, key: jax.Array) -> Any:
            ctx = Context(key=key, training=True, mask=batch.mask, precision=self.precision)
            ctx = dataclasses.replace(ctx, _needs_batch_statistics=True)
            return forward_with_masks(self.network, model.params, model.state, batch.inputs, ctx)

        if rows == 1:
            jax.eval_shape(run, model, resized(batch, 1), jax.eval_shape(jax.random.key, 0))

    def metrics(
        self, outputs: Any, masks: Masks, batch: Batch, state: State, auxiliary: Any = None
    ) -> Metrics:
        """Score the outputs with every loss, and add the layers' `auxiliary` loss.

        With standardised labels, `loss` is in the labels' units and `objective` in standard ones.
        """
        compared = self.pair_with_labels(outputs, masks, batch.labels)
        tables = self.class_weights or (None,) * len(compared)
        parts = [
            _term_metrics(*part, batch, table, auxiliary)
            for part, table in zip(compared, tables, strict=True)
        ]
        # Accuracy and counts are those of the first output that has classes.
        lead = next((part for part in parts if "correct" in part), parts[0])
        weights = self.weights or (1.0,) * len(parts)
        losses = (weight * part["loss"] for weight, part in zip(weights, parts, strict=True))
        own = {
            term.metric(name): part[name]
            for term, part in zip(self.terms, parts, strict=True)
            for name in part.keys() - {"unlabelled", "penalty"}
            if term.output is not None
        }
        if any(term.destandardized is not None for term in self.terms):
            standard = (
                weight
                * _term_metrics(_in_standard_units(term, state), y, z, mask, batch, table)["loss"]
                for weight, (term, y, z, mask), table in zip(weights, compared, tables, strict=True)
            )
            own["objective"] = functools.reduce(jnp.add, standard)
        metrics = lead | own | {"loss": functools.reduce(jnp.add, losses)}
        if auxiliary is None:
            return metrics
        del metrics["penalty"]
        return with_penalty(metrics, jnp.stack([part["penalty"] for part in parts]).mean())

    def pair_with_labels(
        self, outputs: Any, masks: Masks, labels: Any
    ) -> list[tuple[LossTerm, Any, Any, Any]]:
        """Pair each loss term with its outputs, its labels and their mask."""
        if self.outputs is None:
            return [(self.terms[0], outputs, labels, masks)]
        labels = labels if type(labels) is tuple else (labels,)
        found = len(outputs) if type(outputs) is tuple else 1
        if found != self.outputs or len(labels) != len(self.terms):
            raise NnjaxError(
                f"the list of losses has {self.outputs} entries and scores {len(self.terms)} "
                f"outputs, but the network gives {found} and there are {len(labels)} arrays of "
                "labels. Give an entry for each output, and a tuple with labels for each loss."
            )
        return [
            (term, outputs[term.output], own, masks[term.output] if are_several(masks) else masks)
            for term, own in zip(self.terms, labels, strict=True)
        ]


def training_loss(metrics: Metrics) -> jax.Array:
    """The value whose gradient training follows."""
    return metrics.get("objective", metrics["loss"])


def with_penalty(metrics: Metrics, penalty: jax.Array) -> Metrics:
    """Add a term to the loss, and to the part of it that is reported as `penalty`."""
    names = [name for name in ("loss", "objective", "penalty") if name in metrics]
    return metrics | {"penalty": penalty} | {name: metrics[name] + penalty for name in names}


def loss_names(loss: LossLike) -> Any:
    """The names by which a model's task remembers its losses, or None if any is a function."""
    if not isinstance(loss, list | tuple):
        return loss if isinstance(loss, str) else None
    if not all(isinstance(one, str | None) for one in loss):
        return None
    return tuple(one or "none" for one in loss) if len(loss) > 1 else loss[0]


def per_item_loss_error(what: str) -> NnjaxError:
    return NnjaxError(
        f"the loss gives one number for the whole batch, which cannot account for {what}. "
        "Return one value for each example or step, and nnjax takes the mean."
    )


class OnesSeen(NamedTuple):
    """The last entry of `opt_state` in a user's own loop, if an output has two classes.

    It detects two classes that are labelled -1 and +1. Since -1 means unlabelled, only +1 would be
    scored, and a constant would be 100% right. One batch may look like that by chance, so this
    counts across batches.

    Attributes:
        ones: For each such output, how many labels have been 1; or -1, once any label has been 0.
    """

    ones: dict[str, jax.Array]

    def after(self, objective: Objective, batch: Batch, metrics: Metrics) -> tuple[Self, Metrics]:
        """Count a batch's labels, and raise if the classes are evidently -1 and +1.

        Compiled code cannot raise, so there `correct` becomes NaN instead.
        """
        ones, metrics = dict(self.ones), dict(metrics)
        is_several = objective.outputs is not None and type(batch.labels) is tuple
        each = zip(objective.terms, batch.labels if is_several else [batch.labels], strict=True)
        scored = [(term, own) for term, own in each if term.metric("correct") in metrics]
        for term, own in scored:
            if term.name not in ones:
                continue
            labels, count = jax.tree.leaves(own)[0], metrics[term.metric("count")]
            is_other = (labels != 1) & (labels != UNLABELLED)
            if batch.mask is not None and covers(batch.mask, labels):
                is_other &= expand_mask(batch.mask, labels)
            total = jnp.minimum(ones[term.name] + count.astype(jnp.int32), _LABELS_TO_TELL)
            ones[term.name] = jnp.where(is_other.any() | (ones[term.name] < 0), -1, total)
            is_signed = (ones[term.name] == _LABELS_TO_TELL) & (labels == UNLABELLED).any()
            if is_concrete(is_signed) and is_signed:
                raise signed_labels_error(term)
            for name in {term.metric("correct"), *["correct"] * (term is scored[0][0])}:
                metrics[name] = jnp.where(is_signed, jnp.nan, metrics[name])
        return self._replace(ones=ones), metrics


def initial_ones_seen(objective: Objective, model: Model) -> OnesSeen:
    """Start a count for each output that has two classes."""

    def has_two_classes(term: LossTerm) -> bool:
        if term.loss != "cross_entropy" and not callable(term.loss):
            return term.loss == "binary_cross_entropy"
        outputs = jax.eval_shape(objective.example_outputs, model)
        if type(outputs) is tuple and term.output is not None:
            outputs = dict(enumerate(outputs)).get(term.output)
        return getattr(outputs, "shape", ())[1:][-1:] == (2,)

    return OnesSeen({term.name: jnp.int32(0) for term in objective.terms if has_two_classes(term)})


def signed_labels_error(term: LossTerm) -> NnjaxError:
    return NnjaxError(
        f"every label is -1 or +1, but {term.name} takes -1 for unlabelled, so only one class "
        "would be scored. For two classes, give 0 and 1, as labels > 0. If -1 does mean "
        "unlabelled, add examples of class 0, or leave those with -1 out."
    )


def _terms(losses: Sequence[Any], weights: Any) -> tuple[LossTerm, ...]:
    weights = [1.0] * len(losses) if weights is None else weights
    if not isinstance(weights, list | tuple) or len(weights) != len(losses):
        raise NnjaxError(
            f"loss_weights is {weights!r}. Give a list with a number for each of the "
            f"{len(losses)} losses."
        )
    terms = []
    for output, (loss, weight) in enumerate(zip(losses, weights, strict=True)):
        require_number("each of loss_weights", weight)
        if len(losses) > 1 and loss in (None, "none"):
            continue
        if not callable(loss) and not isinstance(loss, Loss):
            require_choice("loss", loss, LOSSES)
        hashable: Any = loss if isinstance(loss, Hashable) else functools.partial(loss)
        terms.append(LossTerm(hashable, output if len(losses) > 1 else None))
    if not terms:
        raise NnjaxError("no output has a loss. Name one for at least one of them.")
    return tuple(terms)


def _giving_logits(network: Layer, term: LossTerm) -> Layer:
    """Remove the final softmax or sigmoid that the term's loss applies itself, or an `ArgMax`."""
    applied = term.built_in and term.built_in.activation
    if applied is None:
        return network
    stripped, final = split_activation(network, term.output)
    network = (
        stripped if final == applied or (final, applied) == ("arg_max", "softmax") else network
    )
    left = propagate(network, None, _final_activation)
    left = dict(enumerate(left)).get(term.output or 0) if type(left) is tuple else left
    if left in ("softmax", "sigmoid") and isinstance(term.loss, str):
        raise NnjaxError(
            f"{term.name} takes logits, or a {applied} that is the last step, but the network ends "
            f"in probabilities from {left}. Remove that activation, or end in {applied}."
        )
    return network


def _with_destandardized(network: Layer, term: LossTerm) -> LossTerm:
    """Record in the term which `Destandardize` layer gives its output, if one does."""

    def visit(place: Place, layer: Layer, *_: Any) -> Any:
        # As text, since a tuple would be taken for several outputs.
        return "/".join(place.owner) if isinstance(unwrap_time(layer), nn.Destandardize) else None

    last = propagate(network, None, visit)
    if type(last) is tuple and term.output is not None:
        last = dict(enumerate(last)).get(term.output)
    if not isinstance(last, str) or (term.built_in and term.built_in.activation):
        return term
    return term._replace(destandardized=tuple(filter(None, last.split("/"))))


def _in_standard_units(term: LossTerm, state: State) -> LossTerm:
    """The term divided by its loss for an error of one standard deviation."""
    if term.destandardized is None:
        return term
    mean, scale = (subtree(state, term.destandardized)[name] for name in ("mean", "scale"))

    def score(outputs: jax.Array, labels: Any) -> Scores:
        centre, step = (jnp.broadcast_to(own, outputs.shape) for own in (mean, scale))

        def at_centre(x: jax.Array) -> jax.Array:
            if x.size == centre.size:
                return centre.reshape(x.shape)
            return jnp.full(x.shape, mean.mean())

        typical = jax.tree.map(at_centre, labels)
        unit = sum(term.score(centre + error, typical).loss for error in (step, -step)) / 2
        unit = jnp.where(jnp.isfinite(unit) & (unit > 0), unit, 1)
        scores = term.score(outputs, labels)
        return scores._replace(loss=scores.loss / unit)

    return term._replace(loss=Loss(score))


def _final_activation(_: Any, layer: Layer, inputs: Any, masks: Any) -> Any:
    """Propagate the name of the last activation that a value has passed through."""
    if traits(layer).keeps_range:
        activation, layer = inputs and inputs[0], unwrap_time(layer)
        if activation and isinstance(layer, nn.Split):
            parts = layer.parts
            return (activation,) * (parts if isinstance(parts, int) else len(parts))
        return activation
    return final_activation(layer)


def _term_metrics(
    term: LossTerm,
    outputs: Any,
    labels: Any,
    masks: Any,
    batch: Batch,
    class_weights: Any,
    auxiliary: jax.Array | None = None,
) -> Metrics:
    outputs, labels, mask = term.without_padding(outputs, labels, masks)
    scores = term.score(outputs, labels)
    by_class = None if class_weights is None else weights_by_class(class_weights, outputs, labels)
    if scores.loss.ndim:
        return mean_scores(scores, mask, batch, by_class, auxiliary)
    # A loss that gives one number for the whole batch cannot leave anything out.
    for what, given in [
        ("padded steps", mask),
        ("micro-batches", batch.rows),
        ("sample weights", batch.weights),
        ("class weights", by_class),
    ]:
        if given is not None:
            raise per_item_loss_error(what)
    shape = (batch.size,) if scores.correct is None else scores.correct.shape
    counts = mean_scores(Scores(jnp.zeros(shape), scores.correct), None, batch, None, auxiliary)
    return counts | {"loss": scores.loss}
