"""Reading and writing .gguf files: weights in GGML's layout, with the network in the metadata.

A tensor has its weight's name with dots for slashes, and its units on its first axis.
"""

import dataclasses
import hashlib
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from nnjax.errors import NnjaxError, listing, located, require_file
from nnjax.formats.encoded import FLOAT_TYPES, Weight, format_of, is_encoded, is_finite, is_float
from nnjax.formats.ggml import BLOCK, Ggml
from nnjax.formats.mxfp4 import Mxfp4
from nnjax.formats.registry import from_arrays
from nnjax.nn.model import Model, require_model
from nnjax.nn.serialization import describe, fill_template, reporting_damage, template_of
from nnjax.nn.weights import mark_pruned, named_weights, pruned_weights
from nnjax.patterns import map_named, named_leaves

_KEY = "nnjax.model"
_MAX_AXES = 4
_LONGEST_NAME = 63  # in bytes: ggml refuses a file with a longer one
_PLAIN = (Type.F32, Type.F16, Type.F64, Type.I8, Type.I16, Type.I32, Type.I64)
_IN_BLOCKS = (*Ggml.names, *Mxfp4.names)  # the formats that are also GGML types
_AGAIN = "Copy or export it again."


def to_gguf(model: Model) -> bytes:
    """Serialise a model. A weight that fits no GGML type gets a tensor for each of its arrays."""
    require_model(model)
    description, axes = describe(model), _unit_axes(model)
    tensors: dict[str, tuple[np.ndarray, Type | None]] = {}
    for name, value in _named_arrays(model).items():
        if isinstance(value, Ggml | Mxfp4) and value.form.width % BLOCK == 0:
            tensors[name] = np.asarray(value.to_arrays()["blocks"]), Type[value.format.upper()]
        elif is_encoded(value) and value.format not in FLOAT_TYPES:
            tensors |= {f"{name}/{k}": (np.asarray(v), None) for k, v in value.to_arrays().items()}
        else:
            values = np.asarray(value.values if is_encoded(value) else value)
            tensors[name] = np.moveaxis(values, axes[name], 0) if name in axes else values, None
    if len(set(map(_tensor_name, tensors))) < len(tensors):
        raise NnjaxError("two names differ only by . and /, and would be one. Rename a layer.")
    # GGML has neither booleans nor unsigned integers, and no tensor without an axis.
    description["arrays"] = {
        name: {"dtype": array.dtype.name, "shape": array.shape}
        for name, (array, type) in tensors.items()
        if type is None
    }
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "model.gguf"), "nnjax")
        writer.add_string(_KEY, json.dumps(description, separators=(",", ":")))
        if any(type for _, type in tensors.values()):
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, (array, type) in tensors.items():
            data, type = (array, type) if type else _as_ggml_array(array)
            writer.add_tensor(_tensor_name(name), data, raw_dtype=type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def read_gguf(path: Path) -> Model:
    """Load a model from a .gguf file that nnjax wrote."""
    file = _CheckedReader.open(path)
    if _KEY not in file.fields:
        raise NnjaxError(
            f"it holds weights ({len(file.tensors)} tensors), but no network that nnjax "
            "knows. Build a model with the same names, and give this file as its weights: "
            f'nnjax.load(model_file, weights="{path.name}").'
        )
    return _stored_model(file)


def with_gguf_weights(model: Model, path: Path) -> Model:
    """Load a file's tensors into a model by name, in the file's formats. It may lack the state."""
    file, wanted, axes = _CheckedReader.open(path), _named_arrays(model), _unit_axes(model)
    source = _stored_model(file) if _KEY in file.fields else None
    own = None if source is None else _named_arrays(source)
    given = {_tensor_name(k): v for k, v in own.items()} if own is not None else _by_name(file)
    known, found, problems = set(map(_tensor_name, wanted)), {}, []
    for name, old in wanted.items():
        new = given.get(_tensor_name(name))
        shapes = [old.shape] if own is not None else _accepted_shapes(old.shape, axes.get(name))
        if new is None:
            problems += [f"{_tensor_name(name)} is missing"] * (not name.startswith("state/"))
        elif (shape := new.shape if own is not None else _shape_of(new)) not in shapes:
            problems.append(f"{_tensor_name(name)} has shape {shape}, not {shapes[0]}")
        else:
            found[name] = new
    problems += [f"{name} belongs to no layer" for name in given if name not in known]
    if problems:
        raise NnjaxError(
            f"its tensors do not fit the model: {listing(problems)}. Name the layers as the file "
            "does, and give them its sizes."
        )

    def new_value(name: str, old: Any) -> Any:
        if name not in found or own is not None:
            return found.get(name, old)
        with located(_tensor_name(name)):
            return _convert_tensor(found[name], old, axes.get(name))

    params = map_named(new_value, model.params, is_leaf=is_encoded)
    state = map_named(lambda name, old: new_value(f"state/{name}", old), model.state)
    pruned = set(map(_tensor_name, () if source is None else pruned_weights(source)))
    names = (name for name in wanted if _tensor_name(name) in pruned)
    return mark_pruned(dataclasses.replace(model, params=params, state=state), names)


class _CheckedReader(gguf.GGUFReader):
    """A reader that checks bounds. With a damaged count, gguf's own reads past the end."""

    @classmethod
    def open(cls, path: Path) -> gguf.GGUFReader:
        require_file(path, "Check the path.")
        with reporting_damage("damaged, cut short or not a .gguf file"), np.errstate(over="ignore"):
            file = cls(path)
        if sum(int(tensor.n_bytes) for tensor in file.tensors) > len(file.data):
            raise NnjaxError(f"damaged: its tensors overlap. {_AGAIN}")
        if file.byte_order != "I":
            raise NnjaxError("it is big-endian. Convert it with gguf-convert-endian.")
        return file

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(offset, int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            self._require(orig_offs, int(self._get(orig_offs + 4, np.uint64)[0]))
        return super()._get_field_parts(orig_offs, raw_type)

    def _require(self, offset: int, size: int) -> None:
        if int(offset) + size > len(self.data):
            raise ValueError(f"{size} bytes at {offset} lie beyond its {len(self.data)}")


def _stored_model(file: gguf.GGUFReader) -> Model:
    with reporting_damage("its description of the network is damaged"):
        description = json.loads(file.fields[_KEY].contents())
        template, stored = template_of(description), _by_name(file)
        axes, encoded, arrays = _unit_axes(template), description["encoded"], {}
        for name, like in description["arrays"].items():
            array = _copy_bytes(stored.pop(_tensor_name(name))).view(jnp.dtype(like["dtype"]))
            array = array.reshape(like["shape"])
            array = np.moveaxis(array, 0, axes[name]) if name in axes else array
            arrays[f"{name}/values" if name in encoded else name] = jax.device_put(array)
        for name, options in encoded.items():
            if options["format"] in _IN_BLOCKS and f"{name}/blocks" not in arrays:
                arrays[f"{name}/blocks"] = np.array(stored.pop(_tensor_name(name)).data)
        tensors = {k if k.startswith("state/") else f"params/{k}": v for k, v in arrays.items()}
        return fill_template(template, tensors | stored, encoded)


def _convert_tensor(tensor: gguf.ReaderTensor, old: Weight, axis: int | None) -> Weight:
    """Convert a tensor that another program wrote into a replacement for the weight `old`."""
    type, shapes = tensor.tensor_type, _accepted_shapes(old.shape, axis)
    if type.name.lower() in _IN_BLOCKS and axis is not None:
        blocks = np.array(tensor.data).reshape(shapes[0][0], -1)
        return from_arrays(type.name.lower(), old.shape, {"blocks": blocks}, output_axis=axis)
    if type in _PLAIN:
        values = np.array(tensor.data)
    elif type == Type.BF16:
        values = _copy_bytes(tensor).view(jnp.bfloat16)
    else:
        try:
            with np.errstate(all="ignore"):
                values = gguf.dequantize(tensor.data, type)
        except NotImplementedError:
            raise NnjaxError(f"it is {type.name}. Convert it to F16, Q8_0 or Q4_0.") from None
    if is_float(values) != (is_encoded(old) or is_float(old)):
        raise NnjaxError(f"it is {type.name}, where the model has {format_of(old)}. Convert it.")
    values = values.reshape(shapes[0])
    new = jax.device_put(values if axis is None else np.moveaxis(values, 0, axis))
    if not is_finite(new):
        raise NnjaxError(f"it holds NaN or an infinity. {_AGAIN}")
    return new if axis is not None or is_encoded(old) else new.astype(jnp.asarray(old).dtype)


def _named_arrays(model: Model) -> dict[str, Any]:
    return named_leaves(model.params, is_encoded) | named_leaves({"state": model.state})


def _unit_axes(model: Model) -> dict[str, int]:
    weights = named_weights(model).items()
    return {name: w.output_axis for name, w in weights if w.output_axis is not None}


def _accepted_shapes(shape: tuple[int, ...], axis: int | None) -> list[tuple[int, ...]]:
    """The shapes that a weight's tensor may have: with the units first, or that as a matrix."""
    if axis is None:
        return [shape, shape or (1,)]
    others = tuple(n for i, n in enumerate(shape) if i != axis % len(shape))
    return [(shape[axis], *others), (shape[axis], math.prod(others))]


def _as_ggml_array(array: np.ndarray) -> tuple[np.ndarray, Type | None]:
    array = np.ascontiguousarray(array)
    array = array.reshape(len(array), -1) if array.ndim > _MAX_AXES else array
    if array.dtype == jnp.bfloat16:
        return array.view(np.uint8), Type.BF16
    return array if is_float(array) else array.view(f"i{array.itemsize}"), None


def _by_name(file: gguf.GGUFReader) -> dict[str, Any]:
    return {_shorten(tensor.name): tensor for tensor in file.tensors}


def _shape_of(tensor: gguf.ReaderTensor) -> tuple[int, ...]:
    """A tensor's shape in NumPy's order. The file lists the fastest axis first."""
    return tuple(reversed(tensor.shape.tolist()))


def _copy_bytes(tensor: gguf.ReaderTensor) -> np.ndarray:
    """A copy of a tensor's bytes, which outlives the memory-mapped file."""
    return np.array(tensor.data).ravel().view(np.uint8)


def _tensor_name(name: str) -> str:
    return _shorten(name.replace("/", "."))


def _shorten(name: str) -> str:
    """A name that ggml accepts. A long one keeps its end, after a hash of the whole."""
    encoded = name.encode()
    if len(encoded) <= _LONGEST_NAME:
        return name
    start = hashlib.sha256(encoded).hexdigest()[:12] + "~"
    return start + encoded[len(start) - _LONGEST_NAME :].decode(errors="ignore")
