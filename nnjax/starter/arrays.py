"""Surveys of arrays: those of an .npz, or .npy and IDX files."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnjax.data.sources.arrays import IdxSource, npz_names, read_array, read_npz_array
from nnjax.data.sources.file_set import FileSet
from nnjax.errors import NnjaxError, listing, located, require_choice
from nnjax.starter.columns import PEOPLE
from nnjax.starter.folders import divide, held_out_fraction
from nnjax.starter.survey import (
    Goal,
    InputKind,
    Request,
    Setting,
    Survey,
    are_classes,
    refuse_flags,
    row_layout,
)

_LABEL = re.compile(r"(?i)(?<![a-z])(y|labels?|targets?|class(es)?|outputs?)(?![a-z])")
_LENGTHS = re.compile(r"(?i)(?<![a-z])(len|lengths?)(?![a-z])")
_PEOPLE = re.compile(rf"(?i){PEOPLE}s?(?![a-z])")
_CHANNELS = (1, 3, 4)


def survey_arrays(files: FileSet, request: Request) -> Survey:
    refuse_flags(request, ["window", "horizon"], "arrays")
    archive = files.paths[0] if files.paths[0].suffix.lower() == ".npz" else None
    if archive and len(files.paths) > 1:
        raise NnjaxError("an .npz holds a whole data set, and there are several. Name one.")
    paths = {} if archive else _array_files(files, request)
    names = npz_names(archive) if archive else list(paths)

    @functools.cache
    def read(name: str) -> np.ndarray:
        with located(name):
            return read_npz_array(archive, name) if archive else read_array(paths[name])

    def section(roles: dict[str, str]) -> dict[str, Any]:
        if archive:
            return {"path": archive, **roles}
        return {"path" if key == "inputs" else key: paths[name] for key, name in roles.items()}

    train, held_out = divide(names)
    label = request.label and (request.label if archive else Path(request.label).name)
    roles = _roles(train or names, read, label, request.autoencoder)
    pairs = {key: divide([name, *held_out])[1] for key, name in roles.items()}
    data = [Setting("train", section(roles)), held_out_fraction()]
    # An autoencoder's test data has anomalies, which would raise its threshold.
    is_divided = all(pairs.values()) and "label" in roles
    if is_divided:
        data[1] = Setting("validation", section({key: own[0] for key, own in pairs.items()}))
    x, classes = read(roles["inputs"]), list[Setting]()
    for name in names if archive and not is_divided else ():
        is_group = _PEOPLE.match(name) and name not in roles.values()
        if is_group and read(name).shape == (len(x),) and len(np.unique(read(name))) > 2:
            data.append(Setting("group", name, "each stays on one side of the split"))
            break
    if "label" in roles:
        y = read(roles["label"])
        goal = _goal(f"the array {roles['label']!r}", y, x)
        if goal.has_classes and y.dtype.kind in "if" and set(np.unique(y)) == {-1, 1}:
            classes = [Setting("classes", ["-1", "1"], "otherwise -1 would mean unlabelled")]
    else:
        goal = Goal.anomalies("" if request.autoencoder else "To predict an array, pass --label.")
    kind, shape, first_layers = _layout(x, goal, "lengths" in roles)
    description = f"{len(x):,} examples of shape {x.shape[1:]}, in {roles['inputs']!r}"
    survey = Survey(description, tuple(data), goal, kind, shape, len(x))
    return dataclasses.replace(survey, first_layers=first_layers, train=tuple(classes))


def _array_files(files: FileSet, request: Request) -> dict[str, Path]:
    """The files by name, with the labels that `--label` names or that go with an IDX file."""
    paths, first = list(files.paths), files.paths[0]
    if request.label and request.label not in {path.name for path in paths}:
        paths.append(Path(request.label))
    elif len(paths) == 1 and IdxSource.reads(first):
        labels = first.with_name(first.name.replace("images", "labels").replace("idx3", "idx1"))
        paths += [labels] * labels.is_file()
    return {path.name: path for path in paths}


def _roles(
    names: Sequence[str], read: Callable[[str], np.ndarray], label: str | None, is_unlabelled: bool
) -> dict[str, str]:
    """The names of the `inputs`, and of the `label` and the `lengths` if there are any."""
    if label:
        require_choice("array", label, names)
    numeric = [n for n in names if n != label and read(n).dtype.kind in "biuf" and read(n).ndim]
    if not any(read(name).size for name in numeric):
        raise NnjaxError(f"no array holds examples. There are: {listing(names)}.")
    inputs = max(numeric, key=lambda name: (not _LABEL.search(name), read(name).size))
    others = [n for n in names if n != inputs and read(n).shape[:1] == read(inputs).shape[:1]]
    lengths = [name for name in others if _LENGTHS.search(name) and name != label]
    others = [name for name in others if name not in lengths]
    labels = [label] if label else list(filter(_LABEL.search, others))
    labels = labels or [name for name in others if not _PEOPLE.match(name)]
    if len(labels) > 1 and not is_unlabelled:
        raise NnjaxError(
            f"nothing says which array is the label. Pass --label with one of: {listing(labels)}."
        )
    found = {"inputs": [inputs], "label": [] if is_unlabelled else labels, "lengths": lengths}
    return {key: own[0] for key, own in found.items() if own}


def _goal(source: str, y: np.ndarray, x: np.ndarray) -> Goal:
    is_per_step = x.ndim == 3 and y.ndim > 1 and y.shape[1] == x.shape[1] > 1
    width = y.shape[-1] if y.ndim > 1 + is_per_step else 1
    if y.ndim > 2 + is_per_step or len(y) != len(x) or y.dtype.kind not in "biufUS":
        raise NnjaxError(
            f"{source} is {y.dtype} of shape {y.shape}, which is no label for each example or step "
            f"of the inputs {x.shape}. Pass another as --label, or write the config yourself."
        )
    if y.dtype.kind in "US":
        names, sizes = np.unique(y, return_counts=True)
        goal = Goal.classes(source, list(map(str, names.tolist())), sizes.tolist())
    elif width > 1 and np.isin(y, (0, 1)).all():
        goal = Goal.classes(
            source, list(map(str, range(width))), y.reshape(-1, width).sum(0).tolist()
        )
        if (y.sum(-1) != 1).any():
            goal = Goal(f"{source}, with {width} flags", "binary_cross_entropy", width)
    elif width == 1 and set(np.unique(y)) == {-1, 1}:
        goal = Goal.classes(source, ["-1", "1"], np.bincount(y.ravel() > 0).tolist())
    elif (
        width == 1
        and y.min() >= -1
        and are_classes(y[y >= 0].astype(float), True)
        and y.max() < 4096
    ):
        sizes = np.bincount(y[y >= 0].astype(int))
        goal = Goal.classes(source, list(map(str, range(len(sizes)))), sizes.tolist())
    else:
        goal = Goal.quantity(source, width)
    return dataclasses.replace(goal, is_per_step=is_per_step)


def _layout(
    x: np.ndarray, goal: Goal, has_lengths: bool
) -> tuple[InputKind, tuple[int, ...], tuple[dict[str, Any], ...]]:
    """The kind of input, its shape, and any layer that must first bring it to that shape."""
    shape = x.shape[1:]

    def reshaped(kind: InputKind, to: tuple[int, ...]) -> Any:
        return kind, to, ({"type": "reshape", "shape": to},) * (to != shape)

    def channels_last(kind: InputKind) -> Any:
        order = [*range(2, x.ndim), 1]
        return kind, (*shape[1:], shape[0]), ({"type": "permute", "order": order},)

    if has_lengths and goal.outputs:
        return reshaped("windows", shape if len(shape) == 2 else (shape[0], x[0, 0].size))
    if len(shape) not in (1, 2, 3) or not goal.outputs:
        return reshaped("features", shape or (1,))
    if len(shape) == 1:
        return reshaped(*row_layout(x))
    if len(shape) == 3:
        is_planar = shape[0] in _CHANNELS and shape[2] not in _CHANNELS
        return channels_last("pictures") if is_planar else reshaped("pictures", shape)
    if not goal.is_per_step and (x.dtype == np.uint8 or shape[0] == shape[1]) and min(shape) >= 8:
        return reshaped("pictures", (*shape, 1))
    if not goal.is_per_step and shape[0] <= 16 and shape[1] >= 8 * shape[0]:
        return channels_last("series")
    return reshaped("series", shape)
