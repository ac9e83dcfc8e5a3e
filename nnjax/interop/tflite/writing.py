"""Serialising a `Program` to the bytes of a .tflite or .circle file."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tflite

from nnjax.interop.tflite import schema
from nnjax.interop.tflite.schema import Program, SparseAxis, Sparsity, TfliteOperator, TfliteTensor

_ALIGNMENT = 16  # runtimes read weights in place
# This string ends the file and needs no padding, so a reader notices even one missing byte.
_DESCRIPTION = "nnjax model"


def write_program(program: Program, kind: str = "tflite") -> bytes:
    """Serialise a program. `kind` is `tflite` or `circle`."""
    file = _FlatBuffer()
    description = file.string(_DESCRIPTION)
    stored = {tensor: _buffer_of(tensor) for graph in program.graphs for tensor in graph.tensors}
    # Buffer 0 is the empty one, which all computed tensors share.
    contents = [_DataBuffer(b""), *stored.values(), *map(_DataBuffer, program.metadata.values())]
    buffers = _numbered(contents)
    buffer_tables = file.tables(file.buffer(buffer.content) for buffer in buffers)
    codes = _numbered((op.name, op.version) for graph in program.graphs for op in graph.operators)
    graphs = [
        file.table(
            "SubGraph",
            tensors=file.tables(
                _tensor(file, tensor, tensor.name or f"t{index}", buffers[stored[tensor]])
                for index, tensor in enumerate(graph.tensors)
            ),
            operators=file.tables(
                _operator(file, op, codes[op.name, op.version]) for op in graph.operators
            ),
            inputs=file.vector(graph.inputs),
            outputs=file.vector(graph.outputs),
            name=file.string(f"subgraph_{number}" if number else "main"),
        )
        for number, graph in enumerate(program.graphs)
    ]
    metadata = [
        file.table("Metadata", name=file.string(name), buffer=buffers[_DataBuffer(content)])
        for name, content in program.metadata.items()
    ]
    root = file.table(
        "Model",
        version=3 if kind == "tflite" else 0,
        description=description,
        operator_codes=file.tables(_code(file, *code) for code in codes),
        subgraphs=file.tables(graphs),
        buffers=buffer_tables,
        signature_defs=program.signature and file.tables([_signature(file, program)]),
        metadata=file.tables(metadata) if metadata else None,
    )
    file.builder.Finish(root, schema.IDENTIFIERS[kind])
    return bytes(file.builder.Output())


class _DataBuffer(NamedTuple):
    """A constant's bytes. Equal buffers are written once, unless they have different owners."""

    content: bytes
    owner: TfliteTensor | None = None


def _buffer_of(tensor: TfliteTensor) -> _DataBuffer:
    """A tensor's buffer. Float32 ones are never shared, since onert-micro trains them in place."""
    if tensor.data is None:
        return _DataBuffer(b"")
    return _DataBuffer(tensor.data.tobytes(), tensor if tensor.type == "float32" else None)


class _FlatBuffer:
    """A flatbuffer under construction. Equal tables, vectors and strings are written once."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self._offsets: dict[Hashable, int] = {}

    def table(self, kind: str, /, **fields: Any) -> int:
        """Write a table of the schema, without the fields that are None."""

        def write() -> int:
            getattr(tflite, f"{kind}Start")(self.builder)
            for field, value in fields.items():
                if value is not None:
                    getattr(tflite, f"{kind}Add{schema.accessor(field)}")(self.builder, value)
            return getattr(tflite, f"{kind}End")(self.builder)

        return self._once((kind, *fields.items()), write)

    def tables(self, tables: Iterable[int]) -> int:
        offsets = list(tables)
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def vector(self, values: Any, dtype: str = "int32") -> int:
        array = np.asarray(values, dtype).ravel()
        return self._once((dtype, array.tobytes()), lambda: self.builder.CreateNumpyVector(array))

    def string(self, text: str) -> int:
        return self._once(text, lambda: self.builder.CreateString(text))

    def buffer(self, content: bytes) -> int:
        if not content:
            return self.table("Buffer")
        self.builder.Prep(_ALIGNMENT, len(content))
        return self.table("Buffer", data=self.builder.CreateByteVector(content))

    def _once(self, key: Hashable, write: Callable[[], int]) -> int:
        if key not in self._offsets:
            self._offsets[key] = write()
        return self._offsets[key]


def _numbered(items: Iterable[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _signature(file: _FlatBuffer, program: Program) -> int:
    assert program.signature is not None
    key, *sides = program.signature
    inputs, outputs = (
        file.tables(
            file.table("TensorMap", name=file.string(name), tensor_index=tensors[position])
            for name, position in side
        )
        for side, tensors in zip(sides, (program.inputs, program.outputs), strict=True)
    )
    return file.table(
        "SignatureDef", inputs=inputs, outputs=outputs, signature_key=file.string(key)
    )


def _tensor(file: _FlatBuffer, tensor: TfliteTensor, name: str, buffer: int) -> int:
    signature = [-1 if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
    return file.table(
        "Tensor",
        name=file.string(name),
        shape=file.vector(tensor.shape),
        shape_signature=file.vector(signature) if tensor.open_axes else None,
        buffer=buffer,
        quantization=None if tensor.scales is None else _quantization(file, tensor),
        sparsity=tensor.sparsity and _sparsity(file, tensor.sparsity),
        type=schema.TYPES[tensor.type],
        is_variable=tensor.is_variable,
    )


def _quantization(file: _FlatBuffer, tensor: TfliteTensor) -> int:
    zero_points = 0 if tensor.zero_points is None else tensor.zero_points
    scales, zero_points = np.broadcast_arrays(np.asarray(tensor.scales), zero_points)
    return file.table(
        "QuantizationParameters",
        scale=file.vector(scales, "float32"),
        zero_point=file.vector(zero_points, "int64"),
        quantized_dimension=tensor.quantized_axis,
    )


def _sparsity(file: _FlatBuffer, sparsity: Sparsity) -> int:
    def level(entry: int | SparseAxis) -> int:
        if not isinstance(entry, SparseAxis):
            return file.table("DimensionMetadata", dense_size=entry)
        # onert reads only 16-bit vectors, which cannot count the blocks of a large weight.
        dtype = "uint16" if max(part.max(initial=0) for part in entry) < 2**16 else "int32"
        kind = f"{dtype.title()}Vector"
        segments, indices = (file.table(kind, values=file.vector(part, dtype)) for part in entry)
        return file.table(
            "DimensionMetadata",
            array_segments=segments,
            array_indices=indices,
            array_segments_type=getattr(tflite.SparseIndexVector, kind),
            array_indices_type=getattr(tflite.SparseIndexVector, kind),
            format=tflite.DimensionType.SPARSE_CSR,
        )

    return file.table(
        "SparsityParameters",
        traversal_order=file.vector(sparsity.order),
        block_map=file.vector(sparsity.block_axes) if sparsity.block_axes else None,
        dim_metadata=file.tables(map(level, sparsity.levels)),
    )


def _code(file: _FlatBuffer, name: str, version: int) -> int:
    code = schema.OPERATOR_CODES[name]
    # onert reads only the old one-byte field.
    return file.table(
        "OperatorCode", builtin_code=code, version=version, deprecated_builtin_code=min(code, 127)
    )


def _operator(file: _FlatBuffer, operator: TfliteOperator, code: int) -> int:
    kind = schema.OPERATORS[operator.name].table
    return file.table(
        "Operator",
        opcode_index=code,
        inputs=file.vector(operator.inputs),
        outputs=file.vector(operator.outputs),
        intermediates=file.vector(operator.intermediates) if operator.intermediates else None,
        # onert crashes without the table, even if it is empty.
        builtin_options=kind and _options(file, kind, operator.options),
        builtin_options_type=kind and getattr(tflite.BuiltinOptions, kind),
    )


def _options(file: _FlatBuffer, kind: str, options: Mapping[str, Any]) -> int:
    def stored(field: str, value: Any) -> Any:
        if field in schema.VECTORS:
            return file.vector(value) if len(value) else None
        if field in schema.TEXTS:
            return file.string(value)
        return schema.CHOICES[field][value] if field in schema.CHOICES else value

    return file.table(kind, **{field: stored(field, value) for field, value in options.items()})
