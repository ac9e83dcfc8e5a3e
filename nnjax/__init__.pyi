# The public names. Type checkers, the manual and `lazy_loader`, at run time, all read this list.
from . import nn as nn
from . import optim as optim
from . import plot as plot
from .compress.learner import learner as learner
from .compress.lora import merge_lora as merge_lora
from .compress.prune import prune as prune
from .compress.prune import prune_gradually as prune_gradually
from .compress.quantize import quantize as quantize
from .compress.report import report as report
from .data.predict import predict as predict
from .errors import NnjaxError as NnjaxError
from .errors import NonFiniteError as NonFiniteError
from .files import export as export
from .files import load as load
from .files import load_weights as load_weights
from .formats.registry import encode as encode
from .formats.registry import from_arrays as from_arrays
from .formats.registry import register_format as register_format
from .graph.streaming.model import streaming as streaming
from .interop.flax import from_flax as from_flax
from .interop.flax import to_flax as to_flax
from .interop.onert_micro import read_training_config as read_training_config
from .interop.onert_micro import write_training_config as write_training_config
from .nn.model import Model as Model
from .ops.flatten import convert_flatten_order as convert_flatten_order
from .ops.fully_connected import fully_connected as fully_connected
from .ops.fully_connected import plain_fully_connected as plain_fully_connected
from .ops.time_distributed import time_distributed as time_distributed
from .train.evaluate import evaluate as evaluate
from .train.fit import fit as fit
from .train.make_step import make_step as make_step
from .train.memory.plan import plan as plan

__version__: str
