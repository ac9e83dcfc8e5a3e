"""Layers: frozen settings with a pure `init` and `apply`."""

from typing import TYPE_CHECKING

from nnjax.errors import unknown
from nnjax.nn import flax as _flax  # noqa: F401 - lets containers take Flax modules
from nnjax.nn.containers import Sequential
from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import Context, Layer, WeightRole
from nnjax.nn.layers import running as _running  # noqa: F401 - so that streaming models load
from nnjax.nn.layers.arithmetic import (
    Add,
    Divide,
    MatMul,
    Maximum,
    Minimum,
    Multiply,
    PReLU,
    Subtract,
)
from nnjax.nn.layers.attention import Attention, MultiHeadAttention
from nnjax.nn.layers.audio import LogMel
from nnjax.nn.layers.augmentation import (
    FrequencyMask,
    RandomCrop,
    RandomFlip,
    RandomGain,
    RandomNoise,
    RandomShift,
    TimeMask,
)
from nnjax.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv
from nnjax.nn.layers.dense import FullyConnected
from nnjax.nn.layers.elementwise import Activation, Cast, Constant, Dropout, Power, StopGradient
from nnjax.nn.layers.embedding import Embedding, PositionalEncoding
from nnjax.nn.layers.low_rank import LowRank
from nnjax.nn.layers.normalization import BatchNorm, LayerNorm
from nnjax.nn.layers.pooling import ArgMax, AveragePool, MaxPool, MeanOverTime, Reduce
from nnjax.nn.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from nnjax.nn.layers.resizing import DepthToSpace, Resize, Upsample
from nnjax.nn.layers.shaping import Concatenate, Flatten, Pad, Permute, Reshape, Slice, Split
from nnjax.nn.layers.standardize import Destandardize, Standardize
from nnjax.nn.quantized.layer import Quantized
from nnjax.nn.time_distributed import TimeDistributed

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "Add",
    "ArgMax",
    "Attention",
    "AveragePool",
    "BatchNorm",
    "Cast",
    "Concatenate",
    "Constant",
    "Context",
    "Conv",
    "ConvTranspose",
    "DepthToSpace",
    "DepthwiseConv",
    "Destandardize",
    "Divide",
    "Dropout",
    "Embedding",
    "Flatten",
    "FrequencyMask",
    "FullyConnected",
    "GRUCell",
    "Graph",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "LogMel",
    "LowRank",
    "MatMul",
    "MaxPool",
    "Maximum",
    "MeanOverTime",
    "Minimum",
    "MultiHeadAttention",
    "Multiply",
    "Node",
    "PReLU",
    "Pad",
    "Permute",
    "PositionalEncoding",
    "Power",
    "Quantized",
    "RNNCell",
    "RandomCrop",
    "RandomFlip",
    "RandomGain",
    "RandomNoise",
    "RandomShift",
    "Reduce",
    "Reshape",
    "Resize",
    "Sequential",
    "Slice",
    "Split",
    "Standardize",
    "StopGradient",
    "Subtract",
    "TimeDistributed",
    "TimeMask",
    "Upsample",
    "WeightRole",
]

if not TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> None:
        raise AttributeError(f"nnjax.nn: {unknown('layer', name, __all__)}")
