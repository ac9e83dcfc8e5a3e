"""How files are arranged: which are for training and for validation, and what their names say."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.registry import find_files
from nnjax.data.sources.templates import Template
from nnjax.starter.columns import group_fields
from nnjax.starter.survey import Setting

_ROLES = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev", "test": "test(ing)?|t10k"}
_SEPARATORS = re.compile(r"([-_. ()]+)")
_DATE = re.compile(r"(?<!\d)((\d\d[-_.]){2})?(19|20)\d\d([-_. T]\d\d(?!\d))*")
# The forms of names whose fields differ in number, as in sea_lion_7 beside cat_12.
_LOOSE_FORMS = (
    *("{label}.*", "{label}_{take:d}", "{label}-{take:d}", "{label} ({take:d})"),
    *("{label} {take:d}", "{label}{take:d}", "{label}_*", "{label}-*"),
)
_TAKE = re.compile(r"(?P<label>[^\W\d_]+)(?P<mark>[-_ ]?)[1-9]\d?")
_CLASS_WORDS = ("class", "label", "gesture", "digit", "activity", "category", "type")
_CAMERA_WORDS = ("img", "image", "dsc", "dscn", "dscf", "pxl", "photo", "screenshot")
_VALIDATION_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The training files, and where they and any validation files are.

    Attributes:
        train: A file, a folder or a path template; or several.
        validation: The same for validation, or none if a fraction is to be held out.
        template: The path template, if it was inferred from the files' names.
    """

    train: tuple[Path, ...]
    validation: tuple[Path, ...]
    files: FileSet
    template: str | None = None

    @classmethod
    def of(cls, path: Path, files: FileSet) -> Self:
        """Divide the files at `path`, if its entries are named `train`, `test` and the like."""
        if not path.is_dir():
            return cls((path,), (), files)
        depth = len(path.parts)
        while len(tops := dict.fromkeys(own.parts[: depth + 1] for own in files.paths)) == 1:
            if len(files.paths[0].parts) == depth + 1:
                break
            depth += 1  # past a folder that only wraps the others
        entries = {Path(*top).name: Path(*top) for top in tops}
        train, validation = (tuple(map(entries.__getitem__, own)) for own in divide(list(entries)))
        if validation:
            return cls(train, validation, find_files(train))
        is_flat = all(len(own.parts) == depth + 1 for own in files.paths)
        if is_flat and depth > len(path.parts):  # the one folder is no class, since it has no peer
            return cls((files.paths[0].parent,), (), find_files(files.paths[0].parent))
        return cls((path,), (), files)

    @functools.cached_property
    def is_flat(self) -> bool:
        """Whether the training files share a folder, and no template or table labels them."""
        is_written = "label" in self.files.fields and not self.files.is_label_inferred
        is_written |= bool(self.files.table)
        folder = self.files.paths[0].parent
        return not is_written and all(path.parent == folder for path in self.files.paths)

    @property
    def are_named_for_classes(self) -> bool:
        """Whether the names of a flat folder's files differ by more than a number, unlike logs'."""
        stems = {re.sub(r"[\d\W_]", "", path.stem).lower() for path in self.files.paths}
        return len(self.files.paths) > 1 and (len(stems) > 1 or stems <= set(_CLASS_WORDS))

    def with_template(self, who: str) -> Self:
        """Read labels from the files' names, if they hold any. `who` names a field of people."""
        if not (self.is_flat and all(path.is_dir() for path in (*self.train, *self.validation))):
            return self
        validation = self.validation_files()
        names, others = (
            [p.name for p in own.paths] if own else [] for own in (self.files, validation)
        )
        template = infer_template([*names, *others], who)
        own = self if template else self.without_validation()
        if not (template := template or (infer_template(names, who) if others else None)):
            return self
        train, held = (tuple(p / template for p in paths) for paths in (own.train, own.validation))
        return type(self)(train, held, find_files(train), template)

    def with_takes(self) -> Self:
        """Read folders such as `walk_1`, `walk_2`, `run_3` and `run_4` as takes of two classes."""
        path, *others = self.train
        if others or self.validation or not self.files.is_label_inferred:
            return self
        root, suffix = self.files.paths[0].parent.parent, self.files.paths[0].suffix
        if any((own.parent.parent, own.suffix) != (root, suffix) for own in self.files.paths):
            return self
        folders = {own.parent.name for own in self.files.paths}
        takes = [own for own in map(_TAKE.fullmatch, folders) if own]
        sizes = collections.Counter(own["label"] for own in takes)
        marks = {own["mark"] for own in takes}
        if len(takes) < len(folders) or len(marks) > 1 or len(sizes) < 2 or 1 in sizes.values():
            return self
        name = f"*{suffix}" if path.is_dir() else path.name
        template = f"{{label}}{marks.pop()}{{take:d}}/{name}"
        files = find_files(root / template)
        is_same = set(files.paths) == set(self.files.paths)
        return type(self)((root / template,), (), files, template) if is_same else self

    def with_speakers(self) -> Self:
        """Read the speakers of class folders whose clips are named as in Speech Commands."""
        path, *others = self.train
        is_alike = all("_nohash_" in own.name for own in self.files.paths)
        if others or self.validation or self.is_flat or not (is_alike and path.is_dir()):
            return self
        folder = self.files.paths[0].parent.parent
        if any(own.parent.parent != folder for own in self.files.paths):
            return self
        train = folder / "{label}" / f"{{speaker}}_nohash_*{self.files.paths[0].suffix}"
        return type(self)((train,), (), find_files(train))

    def validation_files(self) -> FileSet | None:
        return find_files(self.validation) if self.validation else None

    def without_validation(self) -> Self:
        return dataclasses.replace(self, validation=())

    def with_scorable_validation(self, field: str) -> Self:
        """Leave out validation files whose paths do not give them the training files' classes."""
        if (files := self.validation_files()) is None:
            return self
        labels = set(files.fields.get(field, ())) - {""}
        is_scorable = labels and labels <= set(self.files.fields[field])
        return self if is_scorable else self.without_validation()

    def label_source(self, field: str) -> str:
        """Say where a label that is a field of the paths comes from."""
        if self.files.table and field in self.files.table_fields:
            return f"the column {field!r} of {self.files.table.name} (--label names another)"
        if self.template:
            example = "/".join(self.files.paths[0].parts[-1 - self.template.count("/") :])
            return (
                f"the field {{{field}}} of the path template {self.template!r}, inferred from "
                f"names such as {example!r} (for another reading, give --from a template)"
            )
        if field != "label" or not self.files.is_label_inferred:
            return f"the field {{{field}}} of the path template"
        return "each file's name" if self.is_flat else "each file's folder"

    def settings(self) -> Iterator[Setting]:
        train, validation = (
            own[0] if len(own) == 1 else own for own in (self.train, self.validation)
        )
        yield Setting("train", train)
        yield Setting("validation", validation) if validation else held_out_fraction()

    def group_suggestions(self, label: str) -> Iterator[Setting]:
        """Split by a field that is known to hold people, or offer to by one that repeats."""
        fields, listed = self.files.fields, self.files.table_fields
        repeating = [
            name
            for name, texts in fields.items()
            if name not in (label, "label", "file", "take") and not self.validation
            if 2 < len(set(texts)) <= len(texts) / 2
        ]
        labels = fields.get(label, fields["file"])
        for name in [] if self.template else group_fields(repeating):
            # Where each has classes of its own, none can be held out.
            pairs = set(zip(fields[name], labels, strict=True))
            if len(pairs) > len(set(labels)) or len(set(labels)) > len(labels) / 2:
                yield Setting("group", name, "each stays on one side of the split")
                return
        for name in [name for name in repeating if name not in listed][:1]:
            comment = f"set this to validate on a {name} that training has never seen"
            yield Setting("group", name, comment, is_set=False)


def held_out_fraction() -> Setting:
    return Setting("validation", _VALIDATION_FRACTION, "the fraction to hold out, or other data")


def divide(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names for training and for validation, such as `x_train` and `x_test`; or else none.

    Only names that are alike but for that word pair up, so a class `train` beside `oval` does not.
    """
    stems: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        for role, words in _ROLES.items():
            stem, count = re.subn(rf"({words})(?![a-z])\d*", "", name.lower(), count=1)
            if count:
                stems[role][name] = stem
    for role in ("validation", "test"):
        if shared := set(stems["train"].values()) & set(stems[role].values()):
            train, held = (
                [n for n, own in stems[r].items() if own in shared] for r in ("train", role)
            )
            return train, held
    return [], []


def infer_template(names: Sequence[str], who: str) -> str | None:
    """A path template that reads a label from every one of these file names, if there is one."""
    stems, suffixes = zip(*(name.rsplit(".", 1) for name in names), strict=True)
    kinds = sorted(set(map(str.lower, suffixes)))
    suffix = kinds[0] if len(kinds) == 1 else f"{{{','.join(kinds)}}}"
    for form in filter(None, (_form_with_fields(stems, who), *_LOOSE_FORMS)):
        template = Template((f"{form}.{suffix}",))
        if not template.match(names[:1])[0]:
            continue
        matches, _ = template.match(names)
        labels = [fields["label"] for fields in matches.values()]
        cuts_a_number = form == "{label}{take:d}" and any(own[-1].isdecimal() for own in labels)
        if len(matches) == len(set(names)) and _are_labels(labels) and not cuts_a_number:
            return template.parts[0]
    return None


def _form_with_fields(stems: Sequence[str], who: str) -> str | None:
    """A form with a field for each part, if all names have the same parts."""
    parts = [_SEPARATORS.split(stem) for stem in stems]
    if len({tuple(own[1::2]) for own in parts}) > 1:
        return None
    columns = list(zip(*parts, strict=True))
    # A date's month and day repeat too.
    dated = {i for own in _DATE.finditer(stems[0]) for i in _parts_within(parts[0], *own.span())}
    candidates = (i for i, own in enumerate(columns) if i not in dated and _are_labels(own))
    if (label := next(candidates, None)) is None:
        return None
    pieces = []
    for i, own in enumerate(columns):
        name = "take" if all(map(str.isdecimal, own)) else who
        if i % 2 or not any(own):  # a separator, or nothing beside one
            pieces.append(own[0])
        elif i == label:
            pieces.append("{label}")
        else:
            is_telling = len(set(own)) > 1 and all(own) and f"{{{name}}}" not in pieces
            pieces.append(f"{{{name}}}" if is_telling else "*")
    return "".join(pieces)


def _parts_within(parts: Sequence[str], start: int, stop: int) -> Iterator[int]:
    ends = itertools.accumulate(map(len, parts))
    return (i for i, end in enumerate(ends) if start < end <= stop)


def _are_labels(texts: Sequence[str]) -> bool:
    """Whether the texts repeat as classes do, and are no dates, serial numbers or ids like s01."""
    distinct = set(texts)
    if "" in distinct or not 2 <= len(distinct) <= len(texts) / 2:
        return False
    if any(re.search(r"\d{4}", text) for text in distinct):
        return False
    stem, *others = {re.sub(r"[\d\W_]", "", text).lower() for text in distinct}
    if {stem, *others} <= set(_CAMERA_WORDS):
        return False
    return bool(others) or stem in _CLASS_WORDS or all(map(str.isdecimal, distinct))
