import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps

from nnjax import NnjaxError
from tests.data.media.files import RANDOM, draw, read, record, tone

pytestmark = pytest.mark.usefixtures("own_folder_and_cache")


def test_sound_of_any_rate_depth_and_channels_becomes_the_same_samples():
    forms = [(44100, "PCM_24", "flac"), (48000, "FLOAT", "WAV"), (11025, "PCM_16", "wav")]
    for rate, subtype, suffix in forms:
        # The second tone would alias, and the channels' mean is the first.
        mixed = tone(440, rate, rate) + 0.2 * tone(5000, rate, rate)
        record(f"d/{rate}.{suffix}", np.outer(mixed, [1.5, 0.5]), rate, subtype)
    record("d/bytes.wav", tone(440, 8000), subtype="PCM_U8")
    source = read(sample_rate=8000)
    errors = np.abs(source.inputs[0] - tone(440, 8000))[:, 200:-200].max(1)
    assert (errors < [1e-4, 1e-4, 1e-4, 2**-7]).all()
    assert source.mask is None


def test_pictures_of_every_mode_give_their_colours():
    grey, colour = np.full((6, 4), 100, np.uint8), np.full((6, 4, 3), (255, 0, 102), np.uint8)
    draw("d/0.png", colour)
    Image.fromarray(colour).quantize(2).save("d/1.png")
    Image.fromarray(colour).convert("CMYK").save("d/2.jpg", quality=100)
    draw("d/3.bmp", colour.repeat(3, 0))
    draw("d/4.png", grey)
    draw("d/5.png", grey.astype(np.uint16) * 257)
    draw("d/6.png", grey > 0)
    draw("d/7.png", np.zeros((6, 4, 4), np.uint8))
    draw("d/8.png", np.full((6, 4, 2), (0, 155), np.uint8))
    (found,) = read().inputs
    expected = np.array([*[colour[0, 0]] * 4, *[[own] * 3 for own in (100, 100, 255, 255, 100)]])
    assert (found.shape, found.dtype) == ((9, 6, 4, 3), np.uint8)
    assert np.abs(found - expected[:, None, None]).max() <= 1


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_pictures_are_turned_as_their_exif_data_says(suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        draw(name := f"{orientation}.{suffix}", RANDOM[0], exif=exif)
        with Image.open(name) as stored:
            expected = np.asarray(ImageOps.exif_transpose(stored))
        np.testing.assert_array_equal(read(name, shape=expected.shape).inputs[0][0], expected)


def claiming_size(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]


def not_finite(_):
    soundfile.write(file := io.BytesIO(), np.full(8000, np.nan), 8000, "FLOAT", format="WAV")
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        *[(own, lambda _: b"", "is empty") for own in ("wav", "png")],
        *[(own, lambda _: b"<html>" * 9, "cannot read it") for own in ("wav", "jpg")],
        *[
            (own, lambda content: content[: len(content) * 3 // 4], "cannot read it")
            for own in ("wav", "flac", "png", "jpg", "bmp")
        ],
        ("wav", lambda content: content[:40] + bytes(4), "no samples"),
        ("wav", not_finite, "a sample of size nan"),
        ("png", lambda content: claiming_size(content, 12_000), "12,000 by 12,000 pixels"),
        ("png", lambda content: claiming_size(content, 60_000), "The limit is"),
    ],
)
def test_every_damaged_file_is_named(suffix, damage, message):
    for name in "abc":
        path = Path(f"d/{name}.{suffix}")
        if suffix in ("wav", "flac"):
            record(path, np.tile(RANDOM.ravel() / 256, 9))
        else:
            draw(path, RANDOM.reshape(18, 16, 3))
        path.write_bytes(path.read_bytes() if name == "a" else damage(path.read_bytes()))
    with pytest.raises(NnjaxError, match=rf"d: b.{suffix}: .*{message}.* c.{suffix}"):
        read()
    assert not list(Path("cache").rglob("*.partial"))


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    record("a.wav", tone(440, 100))
    content = Path("a.wav").read_bytes()
    Path("a.wav").write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert read("a.wav").inputs[0].shape == (1, 100)


def test_a_flac_that_was_written_to_a_pipe_is_whole():
    record("a.flac", np.tile(RANDOM.ravel() / 256, 12))
    content = bytearray(Path("a.flac").read_bytes())
    content[22:26] = bytes(4)  # the number of samples
    Path("b.flac").write_bytes(content)
    for rate in (8000, 16000):
        whole, piped = read(["a.flac", "b.flac"], sample_rate=rate).inputs[0]
        np.testing.assert_array_equal(piped, whole)
    Path("b.flac").write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(NnjaxError, match="cannot read it as sound"):
        read("b.flac")
