import csv
import errno
import io
import os
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps

import nnjax
from nnjax import NnjaxError
from nnjax.config.load import read_config
from nnjax.data import mapped
from nnjax.data.media import cache, pictures
from nnjax.data.sources.registry import find_files, open_source
from nnjax.data.sources.source import RecordShapes, Selection
from nnjax.nn.task import Task

RANDOM = np.random.default_rng(0).integers(0, 256, (12, 6, 4, 3), np.uint8)


@pytest.fixture(autouse=True)
def _own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNJAX_CACHE", str(tmp_path / "cache"))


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


@pytest.mark.parametrize("loaded_bytes", [0, 2**20])
def test_clips_are_padded_and_windows_are_cut(monkeypatch, loaded_bytes):
    monkeypatch.setattr(mapped, "LOADED_BYTES", loaded_bytes)
    ramp = np.arange(1, 11, dtype=np.int16)
    record("d/a.wav", ramp[:5])
    record("d/b.wav", ramp)
    clips, windows = read(), read(window=4, stride=3, group="file")
    assert isinstance(clips.inputs[0], mapped.Mapped) == (not loaded_bytes)
    assert (clips.inputs[0][np.array([1, 0])] * 32768).tolist() == [
        [*ramp],
        [*ramp[:5], 0, 0, 0, 0, 0],
    ]
    assert np.sum(clips.mask[:], 1).tolist() == [5, 10]
    assert (windows.inputs[0][:] * 32768).tolist() == [[*ramp[i : i + 4]] for i in (0, 0, 3, 6)]
    assert np.array(windows.spans).tolist() == [[0, 1, 1, 1], [0, 0, 3, 6], [4, 4, 7, 10]]
    assert windows.groups.tolist() == ["a.wav", "b.wav", "b.wav", "b.wav"]
    with pytest.raises(NnjaxError, match=r"a.wav has 5 samples .* shorter than the window of 6"):
        read(window=6)


def test_a_very_long_clip_is_refused_or_keeps_its_loudest_stretch():
    record("d/short.wav", tone(440, 600))
    record("d/long.wav", np.pad(tone(440, 400), (7000, 2000)))
    with pytest.raises(NnjaxError, match=r"long.wav has 9,400 samples.*shape = \[600\]"):
        read()
    with pytest.warns(UserWarning, match="1 of 2 clips are longer"):
        source = read(shape=(600,))
    assert abs(np.flatnonzero(source.inputs[0][0]).mean() - 300) < 4
    assert (source.counts, source.mask) == ({"cropped": 1}, None)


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


def test_a_model_decides_the_shape_of_pictures():
    draw("p.png", RANDOM[0])

    def for_model(*shape):
        return read("p.png", shapes=RecordShapes((shape,), {})).inputs[0][0]

    np.testing.assert_array_equal(for_model(3, 6, 4 + 1)[:, :, 0], RANDOM[0, :, 0].T)
    assert np.abs(for_model(6, 4) - RANDOM[0] @ [0.299, 0.587, 0.114]).max() < 0.51
    with pytest.raises(NnjaxError, match=r"takes \(batch, 24\), which is no shape for pictures"):
        for_model(24)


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


def test_labels_are_classes_or_numbers():
    for name in ("d/10/a.png", "d/9/a.png", "d/cover.png", "v/10/a.png", "new/11/a.png"):
        draw(name, RANDOM[0])
    with pytest.warns(UserWarning, match="1 of 3 files have no label.*cover.png"):
        source = read(is_scored=True)
    labels, classes = source.read_labels((1, 2), "cross_entropy")
    assert (labels.tolist(), classes) == ([0, 1], ("9", "10"))
    assert source.read_labels((1, 1), "mse")[0].tolist() == [[9], [10]]
    task = Task(classes=classes)
    for spec in ("v", "v/10", "v/10/a.png"):
        assert read(spec, task).read_labels((1, 2), "cross_entropy")[0].tolist() == [1]
    assert read("v", Task()).read_labels((1, 11), "cross_entropy")[0].tolist() == [10]
    with pytest.raises(NnjaxError, match=r"label of 11/a.png is '11', which is not a class"):
        read("new", task).read_labels((1, 2), "cross_entropy")
    draw("v/10/b.png", RANDOM[0])
    with pytest.raises(NnjaxError, match=r"nothing says which label a\.png has"):
        read("v/10").read_labels((1, 2), "cross_entropy")


@pytest.fixture
def decoded(monkeypatch):
    """The paths that have been decoded, in a folder of two pictures."""
    draw("d/0.bmp", RANDOM[0])
    draw("d/1.bmp", RANDOM[1])
    paths, decode = [], pictures._pixels
    monkeypatch.setattr(pictures, "_pixels", lambda p, **own: paths.append(p) or decode(p, **own))
    return paths


def test_files_are_decoded_again_only_if_they_or_the_cache_change(decoded):
    read(), read(shape=(6, 4, 3))
    assert len(decoded) == 2
    assert {path.stat().st_mode & 0o77 for path in Path("cache").rglob("*")} == {0}
    before = Path("d/1.bmp").stat()
    draw("d/1.bmp", RANDOM[2])
    os.utime("d/1.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(read().inputs[0], RANDOM[[0, 2]])
    for entry in Path("cache").rglob("*.decoded"):
        entry.write_bytes(b"\xff" + entry.read_bytes()[1:])
    np.testing.assert_array_equal(read().inputs[0], RANDOM[[0, 2]])
    assert len(decoded) == 6


def test_the_cache_is_bounded_and_a_run_outlives_its_entry(decoded, monkeypatch):
    monkeypatch.setattr(mapped, "LOADED_BYTES", 0)
    monkeypatch.setattr(cache, "MAX_BYTES", 400)
    (first,) = read().inputs
    Path("cache/decoded/killed.partial").touch()
    os.utime("cache/decoded/killed.partial", (0, 0))
    for side in (7, 8, 100):
        read(shape=(side, side))
    assert not Path("cache/decoded/killed.partial").exists()
    assert sum(path.stat().st_size for path in Path("cache/decoded").iterdir()) <= 400 + 20
    np.testing.assert_array_equal(first[:], RANDOM[:2])


def test_a_full_disk_or_no_cache_only_costs_time(decoded, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "mkstemp", full)
    np.testing.assert_array_equal(read().inputs[0], RANDOM[:2])
    monkeypatch.setenv("NNJAX_CACHE", "off")
    np.testing.assert_array_equal(read().inputs[0], RANDOM[:2])
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    monkeypatch.setattr(mapped, "LOADED_BYTES", 0)
    with pytest.raises(NnjaxError, match=r"nowhere to keep .*No space left"):
        read()


def test_threads_keep_the_order_of_the_files(monkeypatch):
    monkeypatch.setattr(cache, "_MIN_BYTES_FOR_THREADS", 0)
    for i in range(70):
        draw(f"d/{i}.png", RANDOM[i % 12])
    np.testing.assert_array_equal(read().inputs[0], RANDOM[np.arange(70) % 12])


CONFIG = """
[data]
train = "d"
standardize = true
[model]
layers = [{ type = "flatten" }, { type = "fully_connected", units = 2 }]
[train]
loss = "cross_entropy"
epochs = 2
"""


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


@pytest.mark.slow
def test_a_folder_of_pictures_trains_exactly_as_the_idx_files_do(cli):
    pixels, labels = RANDOM[..., :1], np.arange(12, dtype=np.uint8) // 6
    for i in range(12):
        draw(f"d/{labels[i]}/{i}.png", pixels[i, ..., 0])
    for kind, array in {"images": pixels, "labels": labels}.items():
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        Path(f"{kind}-ubyte").write_bytes(header + array.tobytes())
    Path("c.toml").write_text(CONFIG)
    cli("train", "c.toml", "--out", "idx", "--set", "data.train=images-ubyte")
    cli("train", "c.toml", "--out", "png", "--set", 'data.train=["d/0", "d/1"]')
    np.testing.assert_array_equal(*(nnjax.load(run)(pixels) for run in ("idx", "png")))
    assert (
        cli("eval", "idx", "d", "--json").json == cli("eval", "idx", "images-ubyte", "--json").json
    )

    draw("new/=1+1.jpg", RANDOM[0].repeat(2, 0))
    cli("predict", "png", "new", "d/1/7.png", "--out", "y.csv")
    assert [row["file"] for row in rows_of("y.csv")] == ["new/=1+1.jpg", "d/1/7.png"]
    cli("predict", "png", "new", "--out", "y.csv")
    assert rows_of("y.csv")[0]["file"] == "'=1+1.jpg"
    cli("predict", "png", "d", "--out", "y.npz")
    assert np.load("y.npz")["files"][-1] == "1/11.png"


def test_patterns_and_lists_start_from_the_config_that_gives_them(cli):
    for name in ("p [1]/a/1.png", "p [1]/b/1.png", "p [1]/b/2.png"):
        draw(name, RANDOM[0])
    Path("p [1]/base.toml").write_text(CONFIG.replace('"d"', '["a", "b"]'))
    Path("c.toml").write_text('extends = "p [1]/base.toml"\n[data.train]\nlabel = "label"')
    for config, overrides in {
        "c.toml": [],
        "p [1]/base.toml": ["data.train.label=label"],
        "./p [1]/base.toml": ["data.train={label}/*.png"],
    }.items():
        files = find_files(read_config(Path(config), overrides).data.train.path)
        assert files.fields["label"] == ("a", "b", "b")
    refusal = cli("inspect", "c.toml", "--set", "data.validation=*/*/2.png", status=2).err
    assert "includes 1 of the files of data.validation" in refusal


@pytest.mark.slow
def test_a_model_remembers_how_its_sound_was_read(cli):
    for label, hertz in {"high": 2000, "low": 500}.items():
        record(f"d/{label}.wav", tone(hertz, 400))
    record("new.flac", tone(500, 160, 16000), 16000)
    Path("c.toml").write_text(CONFIG.replace("standardize = true", "window = 32\nstride = 16"))
    train = "train", "c.toml", "--out", "run", "--set", "optimizer.learning_rate=0.3"
    cli(*train)
    cli(*train, "--resume", "--set", "train.epochs=9")
    cli("export", "run", "m.tflite", "--format", "int8")
    cli("predict", "m.tflite", "new.flac", "--out", "y.csv")
    found = [[*row.values()][:4] for row in rows_of("y.csv")]
    assert found == [["new.flac", str(i), str(i + 32), "low"] for i in (0, 16, 32, 48)]
