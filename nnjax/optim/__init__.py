"""Mixed precision as Optax transformations, for any pytree of weights."""

from nnjax.optim.adam8bit import adam_8bit
from nnjax.optim.loss_scale import dynamic_loss_scale, fixed_loss_scale, scaled_value_and_grad
from nnjax.optim.masters import master_weights
from nnjax.optim.mixed import accumulate, mixed_precision
from nnjax.optim.skipping import raise_if_stuck, skip_nonfinite
from nnjax.optim.stochastic import stochastic_rounding
from nnjax.optim.storage import store

__all__ = [
    "accumulate",
    "adam_8bit",
    "dynamic_loss_scale",
    "fixed_loss_scale",
    "master_weights",
    "mixed_precision",
    "raise_if_stuck",
    "scaled_value_and_grad",
    "skip_nonfinite",
    "stochastic_rounding",
    "store",
]
