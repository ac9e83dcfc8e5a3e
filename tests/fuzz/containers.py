"""Reaching the JSON that nnjax keeps within each kind of model file."""

import dataclasses
import json
import struct

from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program

_GGUF_KEY, _GGUF_ALIGNMENT = b"nnjax.model", 32
_LENGTH = struct.Struct("<Q")


def with_description(path, change):
    """The bytes of the file, with `change` applied to that text."""
    content = path.read_bytes()
    if path.suffix == ".safetensors":
        return with_header(content, lambda header: _in_header(header, change))
    if path.suffix == ".gguf":
        return _in_gguf(content, change)
    program = read_program(content)
    text = change(program.metadata.get("nnjax", b"{}").decode())
    program = dataclasses.replace(program, metadata={**program.metadata, "nnjax": text.encode()})
    return write_program(program, path.suffix[1:])


def with_header(content, change):
    """A .safetensors file, with `change` applied to its table of tensors."""
    end = _LENGTH.size + _LENGTH.unpack_from(content)[0]
    header = json.dumps(change(json.loads(content[_LENGTH.size : end]))).encode()
    return _LENGTH.pack(len(header)) + header + content[end:]


def _in_header(header, change):
    return header | {"__metadata__": {"nnjax": change(header["__metadata__"]["nnjax"])}}


def _in_gguf(content, change):
    at = content.index(_GGUF_KEY) + len(_GGUF_KEY) + 4  # past the value's type
    start, (length,) = at + _LENGTH.size, _LENGTH.unpack_from(content, at)
    text = change(content[start : start + length].decode()).encode()
    text += b" " * ((length - len(text)) % _GGUF_ALIGNMENT)  # so the tensors stay aligned
    return content[:at] + _LENGTH.pack(len(text)) + text + content[start + length :]
