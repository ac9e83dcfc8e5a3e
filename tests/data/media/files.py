"""Writing and reading small files of sound and pictures."""

from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from nnjax.data.sources.registry import open_source
from nnjax.data.sources.source import Selection

RANDOM = np.random.default_rng(0).integers(0, 256, (12, 6, 4, 3), np.uint8)


def made(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def record(name, samples, rate=8000, subtype=None):
    soundfile.write(made(name), samples, rate, subtype)


def draw(name, pixels, **options):
    Image.fromarray(pixels).save(made(name), **options)


def tone(hertz, count, rate=8000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(count) / rate)


def read(spec="d", task=None, **selection):
    return open_source(spec, Selection(**selection), task)
