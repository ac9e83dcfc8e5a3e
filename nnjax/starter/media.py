"""Surveys of sound and of pictures, from the headers of a sample of the files."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from nnjax.data.media.cache import CachedFiles, Decoder
from nnjax.data.sources.file_set import FileSet
from nnjax.data.sources.media import commonest
from nnjax.errors import require_choice
from nnjax.starter.folders import Arrangement, unlabelled_error
from nnjax.starter.survey import (
    Goal,
    Request,
    Setting,
    Survey,
    are_classes,
    refuse_flags,
    spread_out,
)

_SAMPLED_FILES = 1024
# These keep a model's input and its first activations within a microcontroller's RAM.
_MAX_SAMPLE_RATE, _MAX_CLIP_SECONDS, _MAX_SIDE, _MAX_AUTOENCODER_SIDE = 16000, 2.0, 64, 24
_MIN_CLIP_SAMPLES = 1024


def survey_sound(arrangement: Arrangement, request: Request) -> Survey:
    from nnjax.data.media import sound

    refuse_flags(request, ["horizon", "autoencoder"], "sound")
    arrangement = arrangement.with_template("speaker")
    files = arrangement.files
    rates, frames = _headers(files, sound.header_decoder(), 2, _SAMPLED_FILES)
    rate, seconds = min(commonest(rates.tolist()), _MAX_SAMPLE_RATE), frames / rates
    is_cut = bool(request.window) or np.quantile(seconds, 0.75) > 1.5 * _MAX_CLIP_SECONDS
    is_one_for_each_class = is_cut and arrangement.are_named_for_classes
    if not (_has_labels(arrangement, request) or is_one_for_each_class):
        raise unlabelled_error(files)
    arrangement, goal, labelling = _labelled(arrangement, request)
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
    arrangement = arrangement if request.autoencoder else arrangement.with_template("source")
    files, labelling = arrangement.files, list[Setting]()
    if request.autoencoder or not _has_labels(arrangement, request):
        advice = "To classify, put each class in a folder, or give --from a path template."
        goal = Goal.anomalies("" if request.autoencoder else advice)
    else:
        arrangement, goal, labelling = _labelled(arrangement, request)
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


def _has_labels(arrangement: Arrangement, request: Request) -> bool:
    if request.label and request.label != "label":
        fields = arrangement.files.fields.keys() - {"file"}
        require_choice("field of the path template", request.label, fields)
        return True
    return "label" in arrangement.files.fields and not arrangement.is_flat


def _labelled(
    arrangement: Arrangement, request: Request
) -> tuple[Arrangement, Goal, list[Setting]]:
    field, files = request.label or "label", arrangement.files
    texts, source = list(filter(None, files.fields[field])), arrangement.label_source(field)
    if not files.is_label_inferred and _are_quantities(texts):
        goal = Goal.quantity(source)
    else:
        sizes = collections.Counter(texts)
        goal = Goal.classes(source, list(sizes), list(sizes.values()))
        arrangement = arrangement.with_scorable_validation(field)
    named = [Setting("label", field)] * (field != "label")
    return arrangement, goal, [*named, *arrangement.group_suggestions(field)]


def _are_quantities(texts: Sequence[str]) -> bool:
    try:
        numbers = np.array([text.replace("_", " ") for text in texts], float)
    except ValueError:
        return False
    return bool(np.isfinite(numbers).all()) and not are_classes(numbers, is_expected=True)
