"""Taking a file's names, signature and metadata from it, and giving them to a new one."""

import dataclasses
import io
import zipfile
import zlib

from nnjax.interop.tflite.reading import damaged
from nnjax.interop.tflite.schema import METADATA_KEY, Program
from nnjax.nn.interface import (
    Entries,
    Interface,
    Signature,
    distinct,
    given_input_names,
    given_output_names,
    leaf_names,
)
from nnjax.nn.model import Model
from nnjax.nn.traversal import layer_shapes, propagate

LENGTHS = "lengths"  # the name of the input
_SIGNATURE_KEY = "serving_default"
# These entries list the tensors or operators of their own file, and would mislead a runtime.
_BY_INDEX = ("OfflineMemoryAllocation", "COMPRESSION_METADATA", "ONE_op_table", "ONE_source_table")
_MOST_UNZIPPED = 100  # times the size of the file


def interface_in(program: Program, count: int, attachments: Entries) -> Interface:
    """The interface of a program, without the length input that may follow `count` others."""
    inputs, outputs = (
        tuple(program.tensors[at].name for at in side) for side in (program.inputs, program.outputs)
    )
    kept = (
        entry for entry in program.metadata.items() if entry[0] not in (METADATA_KEY, *_BY_INDEX)
    )
    if signature := program.signature:
        signature = signature._replace(inputs=tuple(e for e in signature.inputs if e[1] < count))
    return Interface(inputs[:count], outputs, signature, tuple(kept), attachments)


def interface_for(model: Model) -> Interface:
    """That of the file that a model came from, if it still fits; or else one from its layers."""
    shapes = layer_shapes(model.network, model.params, model.state, model.example, model.precision)
    starts = model.example.symbols()
    ends = propagate(model.network, starts, lambda place, *_: shapes[place.path][1])
    inputs = leaf_names(starts, given_input_names(model.network), "input")
    ends = ends if type(ends) is tuple else (ends,)
    outputs = leaf_names(ends, given_output_names(model.network), "output")
    own, lengths = model.interface, [LENGTHS] * bool(model.task.lengths)
    if own is None or (len(own.inputs), len(own.outputs)) != (len(inputs), len(outputs)):
        own = Interface(inputs, outputs)
    inputs = distinct([*own.inputs, *lengths])
    key, named, named_outputs = own.signature or (_SIGNATURE_KEY, (), ())
    if not own.signature:
        named, named_outputs = (
            tuple((name, at) for at, name in enumerate(distinct(side)))
            for side in (own.inputs, own.outputs)
        )
    if lengths:
        named += ((distinct([*dict(named), LENGTHS])[-1], len(own.inputs)),)
    return dataclasses.replace(own, inputs=inputs, signature=Signature(key, named, named_outputs))


def with_interface(program: Program, interface: Interface) -> Program:
    ends = zip(program.inputs + program.outputs, interface.inputs + interface.outputs, strict=True)
    names = dict(ends)
    taken = set(names.values())
    tensors = (
        dataclasses.replace(t, name=names.get(at, f"{t.name}:0" if t.name in taken else t.name))
        for at, t in enumerate(program.tensors)
    )
    metadata = dict(interface.metadata) | dict(program.metadata)
    return dataclasses.replace(
        program, tensors=tuple(tensors), signature=interface.signature, metadata=metadata
    )


def attachments_in(content: bytes) -> Entries:
    """The files of the zip archive with which LiteRT's metadata tools end a model."""
    if content[-22:-18] != b"PK\5\6":
        return ()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(own.file_size for own in archive.infolist()) > _MOST_UNZIPPED * len(content):
                raise damaged("its attached files are far larger than itself")
            return tuple((name, archive.read(name)) for name in dict.fromkeys(archive.namelist()))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise damaged(f"its attached files cannot be read ({error})") from None


def with_attachments(content: bytes, attachments: Entries) -> bytes:
    if not attachments:
        return content
    with zipfile.ZipFile(file := io.BytesIO(content), "a") as archive:
        for name, data in attachments:
            archive.writestr(zipfile.ZipInfo(name), data)
    return file.getvalue()
