"""Low-precision training in JAX, for models that ship to devices."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nnjax import nn, optim, plot
    from nnjax.compress.merging import merge_lora
    from nnjax.compress.prune import prune, prune_gradually
    from nnjax.compress.quantize import quantize
    from nnjax.compress.report import report
    from nnjax.data.predict import predict
    from nnjax.errors import NnjaxError, NonFiniteError
    from nnjax.files import export, load
    from nnjax.formats.registry import encode, from_arrays, register_format
    from nnjax.interop.flax import from_flax, to_flax
    from nnjax.interop.onert_micro import read_training_config, write_training_config
    from nnjax.nn.model import Model
    from nnjax.ops.flatten import convert_flatten_order
    from nnjax.ops.fully_connected import fully_connected, plain_fully_connected
    from nnjax.ops.time_distributed import time_distributed
    from nnjax.train.evaluate import evaluate
    from nnjax.train.fit import fit
    from nnjax.train.plan import plan
    from nnjax.train.start import make_step

__all__ = [
    "Model",
    "NnjaxError",
    "NonFiniteError",
    "convert_flatten_order",
    "encode",
    "evaluate",
    "export",
    "fit",
    "from_arrays",
    "from_flax",
    "fully_connected",
    "load",
    "make_step",
    "merge_lora",
    "nn",
    "optim",
    "plain_fully_connected",
    "plan",
    "plot",
    "predict",
    "prune",
    "prune_gradually",
    "quantize",
    "read_training_config",
    "register_format",
    "report",
    "time_distributed",
    "to_flax",
    "write_training_config",
]

# Names resolve on first use, so that `nnjax --help` need not import JAX.
_HOMES = {
    "Model": "nn.model",
    "NnjaxError": "errors",
    "NonFiniteError": "errors",
    "convert_flatten_order": "ops.flatten",
    "encode": "formats.registry",
    "evaluate": "train.evaluate",
    "export": "files",
    "fit": "train.fit",
    "from_arrays": "formats.registry",
    "fully_connected": "ops.fully_connected",
    "load": "files",
    "make_step": "train.start",
    "plain_fully_connected": "ops.fully_connected",
    "merge_lora": "compress.merging",
    "plan": "train.plan",
    "predict": "data.predict",
    "prune": "compress.prune",
    "prune_gradually": "compress.prune",
    "quantize": "compress.quantize",
    "read_training_config": "interop.onert_micro",
    "write_training_config": "interop.onert_micro",
    "register_format": "formats.registry",
    "report": "compress.report",
    "time_distributed": "ops.time_distributed",
    "from_flax": "interop.flax",
    "to_flax": "interop.flax",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"nnjax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"nnjax.{name}")
    raise AttributeError(f"module 'nnjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
