"""Parsing a file's bytes into a `Program`. Nothing in them is trusted, and no weight is copied."""

import dataclasses
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
import tflite

from nnjax.errors import NnjaxError, located
from nnjax.interop.tflite import schema
from nnjax.interop.tflite.schema import (
    ABSENT,
    PACKED,
    Program,
    SparseAxis,
    Sparsity,
    TfliteOperator,
    TfliteTensor,
)
from nnjax.limits import MAX_ENTRIES, MAX_VALUES, require_count
from nnjax.nn.interface import Signature

T = TypeVar("T")

_NUMBERS = ("float32", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64")
_INDEX_VECTORS = {
    getattr(tflite.SparseIndexVector, kind): getattr(tflite, kind)
    for kind in ("Int32Vector", "Uint16Vector", "Uint8Vector")
}
_MAX_AXES = 8
_LONGEST_NAME, _KEPT_NAME_BYTES = 2**16, 2**10  # any number of tensors may point to one name


def read_program(content: bytes) -> Program:
    """Parse a .tflite or .circle file. An operator that the schema lacks has only its name."""
    if content[4:8] not in schema.IDENTIFIERS.values():
        raise NnjaxError(
            f"not a .tflite or .circle file: bytes 4 to 7 are {content[4:8]!r}, where those have "
            "TFL3 or CIR0. Copy or export it again."
        )
    try:
        return _program(tflite.Model.GetRootAs(_BoundedBytes(content)), content)
    except NnjaxError:
        raise
    except (struct.error, IndexError, OverflowError, TypeError, ValueError):
        raise damaged(f"an offset or a length points beyond its {len(content)} bytes") from None


def damaged(finding: str) -> NnjaxError:
    """The error for a file that contradicts itself."""
    return NnjaxError(f"the file is damaged or cut short: {finding}. Copy or export it again.")


class _BoundedBytes(bytes):
    """Bytes whose slices raise at the end, where the generated classes would cut a string short."""

    def __getitem__(self, part: Any) -> Any:
        if isinstance(part, slice) and part.stop >= min(len(self), part.start + _LONGEST_NAME):
            raise IndexError(part)
        return super().__getitem__(part)


def _program(model: Any, content: bytes) -> Program:
    model.Description()  # often the last bytes of the file, so it raises if that was cut short
    graphs = _tables(model, "Subgraphs")
    require_count(
        sum(g.TensorsLength() + g.OperatorsLength() for g in graphs[1:]), "entries", MAX_ENTRIES
    )
    buffers = [_buffer(buffer, content) for buffer in _tables(model, "Buffers")]
    codes = [(_operator_name(code), code.Version()) for code in _tables(model, "OperatorCodes")]
    subgraphs = [_subgraph(graph, buffers, codes) for graph in graphs]
    metadata = {
        _text(entry.Name()): _entry("buffer", buffers, entry.Buffer())
        for entry in _tables(model, "Metadata")
    }
    if sum(map(len, metadata.values())) > len(content):
        raise damaged("its metadata is longer than itself")
    main = _entry("subgraph", subgraphs, 0)
    signatures = (own for own in _tables(model, "SignatureDefs") if own.SubgraphIndex() == 0)
    return dataclasses.replace(
        main,
        signature=next((_signature(own, main) for own in signatures), None),
        metadata={name: bytes(entry) for name, entry in metadata.items()},
        subgraphs=tuple(subgraphs[1:]),
    )


def _signature(table: Any, graph: Program) -> Signature:
    def named(field: str, tensors: Sequence[int]) -> tuple[tuple[str, int], ...]:
        entries = ((_text(own.Name()), own.TensorIndex()) for own in _tables(table, field))
        return tuple((name, tensors.index(at)) for name, at in entries if at in tensors)

    sides = named("Inputs", graph.inputs), named("Outputs", graph.outputs)
    return Signature(_text(table.SignatureKey()), *sides)


def _subgraph(
    graph: Any, buffers: Sequence[np.ndarray], codes: Sequence[tuple[str, int]]
) -> Program:
    tensors = tuple(_tensor(tensor, buffers) for tensor in _tables(graph, "Tensors"))
    operators = tuple(_operator(op, codes, tensors) for op in _tables(graph, "Operators"))
    inputs, outputs = (_tensor_indices(graph, field, tensors) for field in ("Inputs", "Outputs"))
    return Program(tensors, operators, inputs, outputs)


def _buffer(buffer: Any, content: bytes) -> np.ndarray:
    if buffer.Offset() > 1:  # large models keep their data behind the flatbuffer
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return _vector(buffer, "Data")


def _tensor(table: Any, buffers: Sequence[np.ndarray]) -> TfliteTensor:
    name = _text(table.Name())
    with located(f"tensor {name[:80]!r}"):
        shape = _integers(table, "Shape", _MAX_AXES)
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_VALUES:
            raise damaged(f"it has shape {list(shape)}")
        type = _name_of(schema.TYPES, table.Type()) or f"type {table.Type()}"
        sparsity = table.Sparsity() and _sparsity(table.Sparsity())
        stored = _entry("buffer", buffers, table.Buffer())
        data = _data(stored, shape, type, sparsity is not None) if stored.size else None
        quantization = _quantization(table.Quantization(), shape)
        signature = _integers(table, "ShapeSignature", _MAX_AXES)
        open_axes = tuple(axis for axis, size in enumerate(signature) if size < 0)
        return TfliteTensor(
            name, shape, type, data, *quantization, sparsity, table.IsVariable(), open_axes
        )


def _data(stored: np.ndarray, shape: tuple[int, ...], type: str, is_sparse: bool) -> np.ndarray:
    if type not in (*_NUMBERS, *PACKED):
        return stored
    values, size = PACKED.get(type) or (1, jnp.dtype(type).itemsize)
    needed = -(-math.prod(shape) // values) * size
    if stored.size % size if is_sparse else stored.size != needed:
        raise damaged(f"{type} of shape {list(shape)} takes {needed} bytes, not {stored.size}")
    if type in PACKED:
        return stored
    return stored.view(jnp.dtype(type)).reshape(-1 if is_sparse else shape)


def _quantization(table: Any, shape: tuple[int, ...]) -> tuple[Any, Any, int]:
    if table and table.DetailsType():
        raise NnjaxError(
            "it is quantised in blocks, or by a custom scheme. Convert the model with one scale "
            "for each tensor or channel."
        )
    if not table or not table.ScaleLength():
        return None, None, 0
    scales, zero_points = _vector(table, "Scale"), _vector(table, "ZeroPoint")
    # Old converters gave a depthwise bias the axis of its weight, and LiteRT now refuses that.
    axis = table.QuantizedDimension() if len(shape) > 1 and len(scales) > 1 else 0
    fits = len(scales) == 1 or (0 <= axis < len(shape) and len(scales) == shape[axis])
    if not fits or len(zero_points) not in (0, 1, len(scales)):
        raise damaged(
            f"{len(scales)} scales and {len(zero_points)} zero points do not fit axis {axis} of "
            f"shape {list(shape)}"
        )
    return scales, np.broadcast_to(zero_points if len(zero_points) else 0, scales.shape), axis


def _sparsity(table: Any) -> Sparsity:
    def indices(level: Any, field: str) -> np.ndarray:
        kind = _INDEX_VECTORS.get(getattr(level, f"{field}Type")())
        if kind is None or (union := getattr(level, field)()) is None:
            raise damaged("a sparse axis has no indices")
        return _vector(_read_union(kind, union), "Values")

    order, block_axes = (_integers(table, f, _MAX_AXES) for f in ("TraversalOrder", "BlockMap"))
    if table.DimMetadataLength() != len(order):
        raise damaged(f"{table.DimMetadataLength()} sparse levels describe {len(order)} axes")
    levels = tuple(
        level.DenseSize()
        if level.Format() == tflite.DimensionType.DENSE
        else SparseAxis(indices(level, "ArraySegments"), indices(level, "ArrayIndices"))
        for level in _tables(table, "DimMetadata")
    )
    return Sparsity(order, block_axes, levels)


def _operator_name(code: Any) -> str:
    old = code.DeprecatedBuiltinCode()
    number = old if old < 0 else max(old, code.BuiltinCode())  # Circle's own are negative
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"{_text(code.CustomCode())[:80]} (custom)"
    return _name_of(schema.OPERATOR_CODES, number) or f"operator {number}"


def _operator(
    table: Any, codes: Sequence[tuple[str, int]], tensors: Sequence[TfliteTensor]
) -> TfliteOperator:
    name, version = _entry("operator code", codes, table.OpcodeIndex())
    with located(name):
        inputs = _tensor_indices(table, "Inputs", tensors, optional=True)
        outputs = _tensor_indices(table, "Outputs", tensors)
        inner = _tensor_indices(table, "Intermediates", tensors)
        return TfliteOperator(name, inputs, outputs, _options(table, name), version, inner)


def _options(operator: Any, name: str) -> dict[str, Any]:
    kind, fields = schema.OPERATORS.get(name, schema.OptionsTable())
    if kind is None:
        return {}
    union = operator.BuiltinOptions()
    if union is None or operator.BuiltinOptionsType() != getattr(tflite.BuiltinOptions, kind):
        table = getattr(tflite, kind).GetRootAs(_EMPTY_TABLE)
    else:
        table = _read_union(getattr(tflite, kind), union)
    return {field: _field(table, field) for field in fields}


# A root offset, a list of no fields, and a table that points back to it: all defaults.
_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)


def _field(table: Any, field: str) -> Any:
    if field in schema.VECTORS:
        return _integers(table, schema.accessor(field), _MAX_AXES)
    value = getattr(table, schema.accessor(field))()
    if field in schema.TEXTS:
        return _text(value)
    if field in schema.CHOICES:
        return _name_of(schema.CHOICES[field], value) or f"choice {value}"
    return value


def _tensor_indices(
    table: Any, field: str, tensors: Sequence[TfliteTensor], optional: bool = False
) -> tuple[int, ...]:
    indices = _integers(table, field, most=4096)
    for index in indices:
        if not (optional and index == ABSENT):
            _entry("tensor", tensors, index)
    return indices


def _entry(kind: str, entries: Sequence[T], index: int) -> T:
    if not 0 <= index < len(entries):
        raise damaged(f"it refers to {kind} {index}, but holds {len(entries)}")
    return entries[index]


def _tables(table: Any, field: str) -> list[Any]:
    entry, count = getattr(table, field), getattr(table, f"{field}Length")()
    if count:
        entry(count - 1)  # a damaged count fails here, and not after a walk through the file
    require_count(count, field.lower(), MAX_ENTRIES)
    return [entry(i) for i in range(count)]


def _vector(table: Any, field: str) -> np.ndarray:
    is_empty = not getattr(table, f"{field}Length")()
    return np.empty(0, np.uint8) if is_empty else getattr(table, f"{field}AsNumpy")()


def _integers(table: Any, field: str, most: int) -> tuple[int, ...]:
    values = _vector(table, field)
    if len(values) > most:
        raise damaged(f"a list of at most {most} numbers has {len(values)}")
    return tuple(values.tolist())


def _read_union(kind: Any, union: Any) -> Any:
    table = kind()
    table.Init(union.Bytes, union.Pos)
    return table


def _text(raw: bytes | None) -> str:
    return (raw or b"")[:_KEPT_NAME_BYTES].decode(errors="replace")


def _name_of(codes: Mapping[str, int], code: int) -> str | None:
    return next((word for word, known in codes.items() if known == code), None)
