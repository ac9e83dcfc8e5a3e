"""Facts about a layer, on which training, compression and export base their decisions."""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class Traits(NamedTuple):
    """The facts about a layer that other code needs. `traits(layer)` gives them.

    Attributes:
        is_built_in: nnjax defines its class, so that these traits are complete.
        is_identity: Outside training, its output is its input.
        is_constant: Its output depends on the shape of its input, and not on the values.
        is_reshape: It is a `Reshape` or `Flatten`: it gives all its input's values in a new shape.
        is_linear: It multiplies by a `weight` whose last axis is the output's, and adds a `bias`.
        ends_linearly: Before its activation, its output can take any value.
        fuses_activation: Its `activation` field names a last step, after an operation of its own.
        moves_values: It only rearranges or selects values, whatever their type.
        keeps_range: It selects or pools values, so that logits or probabilities remain so.
        keeps_positions: Values keep their places along every axis whose size stays the same.
        acts_by_channel: Each output channel depends on one input channel.
        acts_on_last_axis: It treats all axes but the last alike, so time may stay among them.
        casts_input: It first casts its input to the compute type, where that can overflow.
        stays_float32: It computes in float32 at any precision, and is not quantised.
        converts_type: It takes values of any type, gives its `dtype`, and is not quantised.
        takes_indices: Its inputs are indices, which are never quantised, even if it is.
        takes_sound: Its input is sound, as floats or int16 PCM, which is never quantised further.
        is_random: It draws random numbers in training.
        uses_batch_statistics: In training, it normalises by the statistics of the batch.
        mixes_examples: One example can change its output for another, in this step or a later one.
        stacked_axes: For each weight that holds a stack of layers, how many axes count them.
        frozen_siblings: The weights in its container that train only if `trainable` names them.
        fixed_batch_size: The batch size that defines its outputs, if they depend on the batch.
    """

    is_built_in: bool = True
    is_identity: bool = False
    is_constant: bool = False
    is_reshape: bool = False
    is_linear: bool = False
    ends_linearly: bool = False
    fuses_activation: bool = False
    moves_values: bool = False
    keeps_range: bool = False
    keeps_positions: bool = False
    acts_by_channel: bool = False
    acts_on_last_axis: bool = False
    casts_input: bool = False
    stays_float32: bool = False
    converts_type: bool = False
    takes_indices: bool = False
    takes_sound: bool = False
    is_random: bool = False
    uses_batch_statistics: bool = False
    mixes_examples: bool = False
    stacked_axes: Mapping[str, int] = {}
    frozen_siblings: Collection[str] = ()
    fixed_batch_size: int | None = None

    @property
    def is_deterministic(self) -> bool:
        """Whether an example's output in training depends only on that example and the weights."""
        return self.is_built_in and not (self.is_random or self.mixes_examples)

    def inherited(self) -> "Traits":
        """The traits to assume of a layer that wraps this one, or overrides what it computes."""
        return Traits(
            is_built_in=self.is_built_in,
            keeps_positions=self.keeps_positions,
            casts_input=self.casts_input,
            is_random=self.is_random,
            uses_batch_statistics=self.uses_batch_statistics,
            mixes_examples=self.mixes_examples,
            stacked_axes=self.stacked_axes,
        )


IDENTITY = Traits(
    is_identity=True,
    keeps_range=True,
    keeps_positions=True,
    acts_by_channel=True,
    acts_on_last_axis=True,
)
