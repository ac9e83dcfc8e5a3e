"""Surveys of sound and of pictures, from the headers of a sample of the files."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from nnjax.data.media.cache import CachedFiles, Decoder
from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.media import commonest, require_field
from nnjax.errors import NnjaxError, listing
from nnjax.starter.columns import label_names
from nnjax.starter.folders import Arrangement
from nnjax.starter.survey import (
    Goal,
    Request,
    Setting,
    Survey,
    are_classes,
    normal_setting,
    refuse_flags,
    spread_out,
)

_SAMPLED_FILES = 1024
# These keep a model's input and its first activations within a microcontroller's RAM.
_MAX_SAMPLE_RATE, _MAX_CLIP_SECONDS, _MAX_SIDE, _MAX_AUTOENCODER_SIDE = 16000, 2.0, 64, 24
_MIN_CLIP_SAMPLES = 1024


def survey_sound(arrangement: Arrangement, request: Request) -> Survey:
    from nnjax.data.media import sound

    refuse_flags(request, ["horizon"], "sound")
    rates, frames = _headers(arrangement.files, sound.header_decoder(), 2, _SAMPLED_FILES)
    rate, seconds = min(commonest(rates.tolist()), _MAX_SAMPLE_RATE), frames / rates
    is_cut = bool(request.window) or np.quantile(seconds, 0.75) > 1.5 * _MAX_CLIP_SECONDS
    is_one_for_each_class = is_cut and arrangement.is_flat and arrangement.are_named_for_classes
    arrangement, goal, labelling = _labelling(
        arrangement, request, "speaker", is_one_for_each_class
    )
    files = arrangement.files
    if is_cut:  # every recording must hold a window
        rates, frames = _headers(files, sound.header_decoder(), 2, len(files.paths))
        lengths = frames * rate // rates
        size = request.window or int(max(min(rate, lengths.min()), _MIN_CLIP_SAMPLES))
        examples = int((np.maximum(lengths - size, 0) // max(size // 2, 1) + 1).sum())
        cutting = [
            Setting("window", size, f"cut the recordings into {size / rate:.3g} s"),
            Setting("stride", max(size // 2, 1), "the samples from one window to the next"),
        ]
    else:
        tenths = math.ceil(round(10 * min(np.quantile(seconds, 0.98), _MAX_CLIP_SECONDS), 3))
        size, examples = max(tenths * rate // 10, _MIN_CLIP_SAMPLES), len(files.paths)
        comment = f"{size / rate:.3g} s: pad a shorter clip, and keep the loudest of a longer one"
        cutting = [Setting("shape", [size], comment)]
    description = (
        f"{len(files.paths):,} {'recordings' if is_cut else 'clips'} of about "
        f"{np.median(seconds):.2g} s, read at {rate:,} Hz"
    )
    data = (*arrangement.settings(), *labelling, *cutting)
    return Survey(description, data, goal, "sound", (size,), examples, sample_rate=rate)


def survey_pictures(arrangement: Arrangement, request: Request) -> Survey:
    from nnjax.data.media import pictures

    refuse_flags(request, ["window", "horizon"], "pictures")
    arrangement, goal, labelling = _labelling(arrangement, request, "source")
    files = arrangement.files
    heights, widths, channels = _headers(files, pictures.header_decoder(), 3, _SAMPLED_FILES)
    size = np.median([heights, widths], axis=1)
    scale = min((_MAX_SIDE if goal.outputs else _MAX_AUTOENCODER_SIDE) / size.max(), 1)
    shape = (*(max(round(side * scale), 1) for side in size), commonest(channels.tolist()))
    description = (
        f"{len(files.paths):,} {'grey' if shape[2] == 1 else 'colour'} pictures of about "
        f"{size[0]:.0f} by {size[1]:.0f} pixels"
    )
    resizing = Setting("shape", shape, "the height, width and channels that they are resized to")
    data = (*arrangement.settings(), *labelling, resizing)
    return Survey(description, data, goal, "pictures", shape, len(files.paths))


def _headers(files: FileSet, decoder: Decoder, count: int, most: int) -> np.ndarray:
    some = files.only(spread_out(len(files.paths), most))
    return CachedFiles(some.paths, some.fields["file"]).headers(decoder, count)


def _labelling(
    arrangement: Arrangement, request: Request, who: str, are_files_classes: bool = False
) -> tuple[Arrangement, Goal, list[Setting]]:
    """What to predict, and the keys that say so. `who` is as in `Arrangement.with_template`."""
    named = arrangement.with_template(who).with_speakers()
    by_name = "label" if are_files_classes and "label" in named.files.fields else None
    field = _label_field(named, request) or by_name
    key = [Setting("label", field)] * (field != "label")
    texts = list(filter(None, named.files.fields[field])) if field else []
    normal = normal_setting(texts)
    has_normal = normal and normal[0].is_set
    if field is None or request.autoencoder or (has_normal and len(set(texts)) == 1):
        settings = [*key, *normal] if normal and (has_normal or not named.template) else []
        advice = "To classify, put each class in a folder, or give --from a path template."
        goal = Goal.anomalies("" if request.autoencoder else advice)
        # Test files have anomalies, which would raise the threshold.
        return (named if has_normal else arrangement).without_validation(), goal, settings
    source = named.label_source(field)
    is_folder = field == "label" and named.files.is_label_inferred
    if not is_folder and _are_quantities(texts):
        goal = Goal.quantity(source)
        held_out = named.validation_files()
        named = named if held_out and field in held_out.fields else named.without_validation()
    else:
        sizes = collections.Counter(texts)
        goal = Goal.classes(source, list(sizes), list(sizes.values()))
        named = named.with_scorable_validation(field)
    return named, goal, [*key, *named.group_suggestions(field)]


def _label_field(arrangement: Arrangement, request: Request) -> str | None:
    """The field of a path template, or the column of a table, that labels the files."""
    files = arrangement.files
    if request.label and request.label != "label":
        require_field(request.label, files)
        return request.label
    has_folders = len({path.parent for path in files.paths}) > 1
    if files.table and "label" not in files.table_fields:
        columns = files.table_fields
        named = label_names(columns, sure_only=False) or (columns if len(columns) == 1 else ())
        if named:  # the classes' names are better than their numbers
            words = [name for name in named if not any(map(str.isdecimal, files.fields[name]))]
            return (words or named)[0]
        if not (has_folders or request.autoencoder):
            raise NnjaxError(
                f"nothing says which column of {files.table} is the label. Pass --label with one "
                f"of: {listing(columns)}."
            )
        return "label" if has_folders and "label" in files.fields else None
    labels = set(files.fields.get("label", ()))
    is_all_normal = len(labels) == 1 and normal_setting(labels)
    return "label" if labels and (is_all_normal or not arrangement.is_flat) else None


def _are_quantities(texts: Sequence[str]) -> bool:
    try:
        numbers = np.array([text.replace("_", " ") for text in texts], float)
    except ValueError:
        return False
    return bool(np.isfinite(numbers).all()) and not are_classes(numbers, is_expected=True)
