"""Layers: frozen settings with a pure `init` and `apply`."""

from typing import TYPE_CHECKING

from nnjax.errors import unknown
from nnjax.nn.arithmetic import Add, Divide, MatMul, Multiply, Subtract
from nnjax.nn.attention import Attention, MultiHeadAttention
from nnjax.nn.axes import Concatenate, Permute, Slice, Split
from nnjax.nn.convolution import Conv, ConvTranspose, DepthwiseConv
from nnjax.nn.dense import FullyConnected
from nnjax.nn.destandardize import Destandardize
from nnjax.nn.elementwise import Activation, Dropout, Power, StopGradient
from nnjax.nn.embedding import Embedding, PositionalEncoding
from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import Context, Layer, WeightRole
from nnjax.nn.low_rank import LowRank
from nnjax.nn.normalization import BatchNorm, LayerNorm
from nnjax.nn.pooling import AveragePool, MaxPool, MeanOverTime, Reduce, Upsample
from nnjax.nn.quantized import Quantized
from nnjax.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from nnjax.nn.reshaping import Flatten, Reshape
from nnjax.nn.sequential import Sequential
from nnjax.nn.standardize import Standardize
from nnjax.nn.time_distributed import TimeDistributed

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "Add",
    "Attention",
    "AveragePool",
    "BatchNorm",
    "Concatenate",
    "Context",
    "Conv",
    "ConvTranspose",
    "DepthwiseConv",
    "Destandardize",
    "Divide",
    "Dropout",
    "Embedding",
    "Flatten",
    "FullyConnected",
    "GRUCell",
    "Graph",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "LowRank",
    "MatMul",
    "MaxPool",
    "MeanOverTime",
    "MultiHeadAttention",
    "Multiply",
    "Node",
    "Permute",
    "PositionalEncoding",
    "Power",
    "Quantized",
    "RNNCell",
    "Reduce",
    "Reshape",
    "Sequential",
    "Slice",
    "Split",
    "Standardize",
    "StopGradient",
    "Subtract",
    "TimeDistributed",
    "Upsample",
    "WeightRole",
]

if not TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> None:
        raise AttributeError(f"nnjax.nn: {unknown('layer', name, __all__)}")
