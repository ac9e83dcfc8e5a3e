"""Plots of a run, a model's gradients, a plan and a classifier. They need the `plot` extra.

Each gives a matplotlib `Figure`, which shows as the value of a notebook's cell and has `savefig`.
"""

from nnjax.plot.classes import confusion
from nnjax.plot.curves import loss
from nnjax.plot.layers import memory
from nnjax.plot.magnitudes import gradients

__all__ = ["confusion", "gradients", "loss", "memory"]
