"""Finding the files that a path, a folder, a glob, a path template or a list of these names."""

import collections
import dataclasses
import os
import re
import statistics
import sys
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from nnjax.data.sources.templates import Template, has_wildcards
from nnjax.errors import NnjaxError, listing, located
from nnjax.limits import MAX_DATA_FILES

_HIDDEN = re.compile(r"\.|~\$|(__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information)$")
_SPLIT = re.compile(r"(?i)(?:.*[-_ ])?(train|test|val|valid|dev|eval)(?:ing|ation)?(?:[-_ ]?set)?")
_NOISE_FOLDER, _MAX_NOISE_RATIO = "/_background_noise_/", 10
_CHECK_THE_PATH = "Check the path; one in a config starts from the config's folder."


@dataclasses.dataclass(frozen=True)
class _Paths(Sequence[Path]):
    """Paths that are kept as text, which takes a quarter of the memory."""

    texts: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: Any) -> Any:
        return _Paths(self.texts[index]) if isinstance(index, slice) else Path(self.texts[index])


@dataclasses.dataclass(frozen=True)
class FileSet:
    """Data files of one kind, in an order that is the same on every system.

    Attributes:
        name: What messages call the set.
        fields: One text for each path, by the name of the field: those of a template; `file`,
            the path from the folder that holds them all; and perhaps an inferred `label`. The
            text is empty for a file that lacks the field.
        passed_over: How many hidden files and folders, and other files, were left out.
        is_label_inferred: Whether `label` is the name of a class folder or of a file, and not a
            field that the user wrote.
        table: The table that lists the files, and gives them the `table_fields`.
    """

    name: Path
    paths: Sequence[Path]
    fields: Mapping[str, tuple[str, ...]]
    passed_over: int = 0
    is_label_inferred: bool = False
    table: Path | None = None
    table_fields: tuple[str, ...] = ()

    def only(self, kept: Sequence[int]) -> Self:
        """The files at these indices."""
        fields = {name: tuple(texts[i] for i in kept) for name, texts in self.fields.items()}
        paths = _Paths(tuple(str(self.paths[i]) for i in kept))
        return dataclasses.replace(self, paths=paths, fields=fields)


Locations = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Files = FileSet | Locations


class _Found(NamedTuple):
    """A file: the folder that was searched, the path from there, and its template's fields."""

    root: Path
    relative: str
    fields: Mapping[str, str]


def list_files(spec: Locations, choose: Callable[[Sequence[str]], set[str]]) -> FileSet:
    """List the files that `spec` names. A path that exists is taken literally.

    Args:
        choose: Picks the data from the paths that are found, each given from its searched folder.
    """
    places = locations(spec)
    name = Path(listing(places, most=6))
    if len(places) == 1 and os.path.isfile(name):  # noqa: PTH113 (pathlib raises for long names)
        return FileSet(name, (name,), {"file": (name.name,)})
    searches = list(map(_search, places))
    candidates = [file for found, _ in searches for file in found]
    with located(name):
        is_data = choose([file.relative for file in candidates])
    found = {f"{f.root}/{f.relative}": f for f in candidates if f.relative in is_data}
    for place, (own, _) in zip(places, searches, strict=True):
        if not any(file.relative in is_data for file in own):
            raise NnjaxError(
                f"{place}: this is another kind of data than {Path(next(iter(found)))}. "
                "List files of one kind."
            )
    noise = _long_noise(found)
    found = {path: file for path, file in found.items() if path not in noise} if noise else found
    others = len(noise) + sum(file.relative not in is_data for file in candidates)
    files = list(found.values())
    names = dict.fromkeys(name for file in files for name in file.fields)
    fields = {name: tuple(_as_text(f.fields.get(name, "")) for f in files) for name in names}
    inferred = {} if "label" in fields else _inferred_labels(files)
    fields = {"file": _file_names(files), **inferred, **fields}
    passed_over = others + sum(count for _, count in searches)
    return FileSet(name, _Paths(tuple(found)), fields, passed_over, bool(inferred))


def locations(spec: Locations) -> list[Path]:
    """The one or more paths, folders or patterns in `spec`."""
    places = [spec] if isinstance(spec, str | os.PathLike) else list(spec)
    if not places:
        raise NnjaxError("the list of files is empty. Name at least one.")
    return list(map(Path, places))


def require_present(spec: Locations) -> None:
    """Check, without reading any folder, that each path exists or could match as a pattern."""
    for place in locations(spec):
        with located(place):
            _root_and_template(place)


def _root_and_template(place: Path) -> tuple[Path, Template]:
    """Split a path into the part that exists, and the pattern for what lies below that."""
    root = next(path for path in (place, *place.parents) if os.path.exists(path))  # noqa: PTH110
    parts = place.parts[len(root.parts) :]
    if not has_wildcards("/".join(parts)) and not (root.is_dir() and not parts):
        if parts or not root.is_file():
            raise NnjaxError(f"no such file or folder. {_CHECK_THE_PATH}")
    elif parts and not (root.is_dir() and has_wildcards(parts[0])):
        raise NnjaxError(f"there is no folder {root / parts[0]}. {_CHECK_THE_PATH}")
    return root, Template(parts)


def _search(place: Path) -> tuple[list[_Found], int]:
    """The files at one place, in order, and how many others were seen there."""
    with located(place):
        root, template = _root_and_template(place)
        if root.is_file():
            return [_Found(root.parent, root.name, {})], 0
        entries = list(_walk(root, template))
        paths = sorted(filter(None, entries), key=_natural_order)
        matches, ambiguous = template.match(paths)
        if not matches and not template.parts:
            raise NnjaxError("this folder holds no files, or only hidden ones. Check the path.")
        if not matches:
            held = paths or sorted(os.listdir(root))  # noqa: PTH208
            raise NnjaxError(
                f"no file matches. {root} holds: {listing(held, most=8)}. "
                "Write the pattern as those are named."
            )
    for path in ambiguous[:1]:
        reading = listing(f"{name} = {text!r}" for name, text in matches[path].items())
        warnings.warn(
            f"{place}: {len(ambiguous):,} names match in more than one way. {path} is read as "
            f"{reading}. If that is wrong, spell out more of the name; {{take:d}} matches only "
            "digits.",
            stacklevel=2,
        )
    return [_Found(root, *match) for match in matches.items()], len(entries) - len(matches)


def _walk(root: Path, template: Template) -> Iterator[str | None]:
    """The path from `root` of each file below it, and None for each thing that is passed over.

    Links to folders are followed last, and only to folders that are new, so they cannot loop.
    """
    real = root.resolve()
    visited, count = set(real.parents), 0
    waiting: collections.deque[tuple[str, ...]] = collections.deque([()])
    while waiting:
        names = waiting.popleft()
        if (folder := real.joinpath(*names).resolve()) in visited:
            continue
        visited.add(folder)
        entries = _entries(root.joinpath(*names))
        receipts = {entry.name for entry in entries if entry.name.endswith(".nnjax")}
        for entry in entries:
            if (count := count + 1) > MAX_DATA_FILES:
                raise NnjaxError(
                    f"it holds more than the limit of {MAX_DATA_FILES:,} files. Name a part of it."
                )
            path, is_link = (*names, entry.name), entry.is_symlink()
            if _HIDDEN.match(entry.name) or f".{entry.name}.nnjax" in receipts:
                yield None  # a file with a receipt holds nnjax's own predictions
            elif not (os.path.isdir(entry) if is_link else entry.is_dir()):  # noqa: PTH112
                # A broken link is kept, so that reading it names it.
                yield "/".join(path) if is_link or entry.is_file() else None
            elif template.may_enter(path):
                (waiting.append if is_link else waiting.appendleft)(path)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise NnjaxError(
            f"cannot list {folder} ({error.strerror}). Check who may read it."
        ) from None


def _natural_order(path: str) -> str:
    """A key that sorts folder by folder, with 2 before 10, whatever the locale."""
    text = unicodedata.normalize("NFC", path).replace("/", "\0")
    return re.sub("0*([0-9]+)", lambda n: f"0{chr(len(n[1]))}{n[1]}", text) + f"\0{text}"


def _long_noise(files: Mapping[str, _Found]) -> set[str]:
    """The recordings that Speech Commands keeps beside its classes, which are no examples.

    Clips in a folder of that name are, if they are about as large as the others.
    """
    noise = {path for path, file in files.items() if _NOISE_FOLDER in f"/{file.relative}"}
    if not 0 < len(noise) < len(files):
        return set()
    clips = [path for path in files if path not in noise]
    try:
        usual = statistics.median(map(os.path.getsize, clips[:: 1 + len(clips) // 100]))
        return {p for p in noise if Path(p).stat().st_size > _MAX_NOISE_RATIO * usual}
    except OSError:  # reading the file will name it
        return set()


def _inferred_labels(files: Sequence[_Found]) -> dict[str, tuple[str, ...]]:
    """The field `label`: each file's class folder or, if all share one folder, its own name."""
    by_root = collections.defaultdict(set)
    for file in files:
        by_root[file.root].add(tuple(file.relative.split("/")[:-1]))
    depths = {root: _wrapping_depth(folders) for root, folders in by_root.items()}

    def label(file: _Found) -> str:
        if by_root[file.root] == {()}:
            return file.root.absolute().name if len(by_root) > 1 else Path(file.relative).stem
        first, *rest = file.relative.split("/")[depths[file.root] :]
        return first if rest else ""

    labels = tuple(_as_text(label(file)) for file in files)
    return {} if _are_splits(set(labels) - {""}) else {"label": labels}


def _are_splits(names: Collection[str]) -> bool:
    """Whether these name the parts of a data set. `train` is a class unless `test` is there too."""
    are_training = [own[1].lower() == "train" for own in map(_SPLIT.fullmatch, names) if own]
    if any(are_training) and len(names) > 1:
        return not all(are_training)
    return len(are_training) == len(names)


def _wrapping_depth(folders: Collection[Sequence[str]]) -> int:
    """How many folders, such as an archive leaves, wrap all the class folders."""
    shared = len(Path(os.path.commonpath(list(map("/".join, folders)))).parts)
    return max(0, min(shared, max(map(len, folders)) - 1))


def _file_names(files: Sequence[_Found]) -> tuple[str, ...]:
    """Each file's path from the folder that holds all the searched ones."""
    roots = {file.root for file in files}
    shared = os.path.commonpath(list(map(os.path.abspath, roots)))
    prefixes = {root: f"{os.path.relpath(root, shared)}/".removeprefix("./") for root in roots}
    return tuple(_printable(prefixes[file.root] + file.relative) for file in files)


def _as_text(name: str) -> str:
    return sys.intern(unicodedata.normalize("NFC", _printable(name)))  # many files share a label


def _printable(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
