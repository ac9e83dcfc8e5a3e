"""The table of the kinds of data file, and opening a file as its kind."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnjax.data.dataset import require_finite_inputs
from nnjax.data.sources.arrays import IdxSource, NpySource, NpzSource
from nnjax.data.sources.file_set import Files, FileSet, list_files, locations
from nnjax.data.sources.label_tables import with_table_fields
from nnjax.data.sources.media import MediaSource
from nnjax.data.sources.pictures import PictureSource
from nnjax.data.sources.records import RecordSource
from nnjax.data.sources.sound import SoundSource
from nnjax.data.sources.source import Selection, Source
from nnjax.data.sources.tabular import DelimitedSource, ParquetSource, WorkbookSource
from nnjax.errors import NnjaxError, listing, located
from nnjax.nn.task import Task

SOURCES: tuple[type[Source], ...] = (
    DelimitedSource,
    WorkbookSource,
    ParquetSource,
    NpzSource,
    NpySource,
    RecordSource,
    IdxSource,
    SoundSource,
    PictureSource,
)

_NOTES = re.compile(r"(?i)(read_?me|licen[cs]e|copying|notice|changelog|citation)([-_ ].*)?\.txt")


def kind_of(path: Path) -> type[Source]:
    """The class that reads such a file, judged by its name, or `Source` itself if none does."""
    return next((kind for kind in SOURCES if kind.reads(path)), Source)


def find_files(spec: Files) -> FileSet:
    """List the data files in a path, folder, glob, path template or list of these.

    Of several kinds of file, the commonest is taken. Sound and pictures also get the fields of any
    table that lists them.
    """
    if isinstance(spec, FileSet):
        return spec
    files = list_files(spec, _of_commonest_kind)
    has_media = len(files.paths) > 1 and issubclass(kind_of(files.paths[0]), MediaSource)
    return with_table_fields(files) if has_media else files


def source_class(spec: Files) -> type[Source]:
    """The class that reads these files, or `Source` itself if none does."""
    if isinstance(spec, FileSet):
        return kind_of(spec.paths[0])
    try:
        return source_class(find_files(spec))
    except NnjaxError:  # opening them will say what is wrong
        return kind_of(locations(spec)[0])


def open_source(spec: Files, selection: Selection, remembered: Task | None = None) -> Source:
    """Read the inputs in data files, as the model whose task is `remembered` expects them."""
    files = find_files(spec)
    kind = source_class(files)
    if len(files.paths) == 1:
        files = dataclasses.replace(files, name=files.paths[0])
    with located(files.name):
        if kind is Source:
            raise _unreadable(files.paths)
        if selection.categories and not kind.has_columns:
            raise NnjaxError("categories names columns, but this file is not a table. Remove it.")
        has_format = selection.header is not None or selection.sheet or selection.whole_recordings
        if has_format and not kind.has_columns:
            raise NnjaxError('header, sheet and window = "recording" apply to tables. Remove them.')
        if selection.sample_rate and kind is not SoundSource:
            raise NnjaxError("sample_rate is for sound files. Remove it.")
        if len(files.paths) > 1 and not kind.reads_many:
            raise NnjaxError(
                f"this names {len(files.paths):,} files ({listing(files.fields['file'], most=6)}), "
                "but one file of this kind holds a whole data set. Name one, or join them."
            )
        source = kind(files, selection, remembered)
        require_finite_inputs(source.inputs, source.mask)
    if files.passed_over:
        source.counts = {**source.counts, "passed_over": files.passed_over}
    return source


def _of_commonest_kind(names: Sequence[str]) -> set[str]:
    """Choose the files to read. Notes in .txt files give way to any other data."""
    by_kind = collections.defaultdict(set)
    for name in names:
        if (kind := kind_of(path := Path(name))) is not Source and not _NOTES.fullmatch(path.name):
            by_kind[kind, path.suffix.lower() in (".txt", ".log")].add(name)
    if not by_kind:
        raise _unreadable(map(Path, names))

    def rank(key: tuple[type[Source], bool]) -> tuple[int, bool]:
        kind, is_text = key
        # A table or a note beside each picture or clip only describes it, as may one more.
        return len(by_kind[key]) * (2 if is_text else 3 if kind.has_columns else 5), not is_text

    kind, is_text = max(by_kind, key=rank)
    _warn_of_unread_formats(kind, by_kind[kind, is_text], names)
    return by_kind[kind, is_text]


def _warn_of_unread_formats(kind: type[Source], chosen: set[str], names: Sequence[str]) -> None:
    """Point out files such as a phone's .heic, unless each has a converted copy beside it."""
    unread = [name for name in names if name.lower().endswith(kind.unread_suffixes)]
    stems = {name.rpartition(".")[0] for name in chosen} if unread else ()
    if lost := [name for name in unread if name.rpartition(".")[0] not in stems]:
        warnings.warn(
            f"{len(lost):,} of the files, such as {lost[0]}, are in a format that nnjax does not "
            f"read, and are passed over. Save them as one of: {listing(kind.suffixes)}.",
            stacklevel=2,
        )


def _unreadable(paths: Iterable[Path]) -> NnjaxError:
    found = sorted({path.suffix for path in paths} - {""})
    suffixes = listing(suffix for known in SOURCES for suffix in known.suffixes)
    return NnjaxError(
        f"cannot read data from {listing(found, most=8) if found else 'such'} files. "
        f"Save it as one of: {suffixes}."
    )
