import unicodedata
from pathlib import Path

import pytest

from nnjax import NnjaxError
from nnjax.data.sources import file_set
from nnjax.data.sources.registry import find_files, open_source
from nnjax.data.sources.source import Selection


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def touch(names):
        for path in map(Path, names.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    return touch


@pytest.mark.parametrize(
    ("names", "spec", "labels"),
    [
        ("d/b/1.png d/a/x/2.JPG d/a/1.bmp", "d", ("a", "a", "b")),
        ("d/zip/a/1.wav d/zip/b/1.flac", "d", ("a", "b")),
        ("d/a/1.wav d/a/2.wav", "d", ("a", "a")),
        ("d/a/1.png d/b/1.png d/cover.png", "d", ("a", "b", "")),
        ("d/flex.csv d/punch.tsv d/README.txt d/notes.txt", "d", ("flex", "punch")),
        ("d/a/1.png d/b/1.png d/b/2.bmp", "d/*/*.png", ("a", "b")),
        ("d/a/1.png d/b/1.png d/c/1.png", ["d/c", "d/a"], ("c", "a")),
        ("p/a/1.png q/b/1.png", ["p", "q", "p"], ("a", "b")),
        ("no.csv yes.csv", ["yes.csv", "no.csv"], ("yes", "no")),
        ("d/train/a/1.png d/test/a/1.png", "d", None),
        ("d/seg_train/a/1.png d/seg_test/a/1.png d/seg_pred/1.png", "d", None),
        ("d/goods_train/1.png d/night_train/1.png", "d", ("goods_train", "night_train")),
        ("d/train/a/1.png d/test/b/1.png", "d/{split}/{label}", ("b", "a")),
        ("d/x/y/a/1.PNG d/b/1.jpg d/b/1.bmp", "d/**/{label}/*.{png,jpg}", ("b", "a")),
        ("d/cat_7.png d/sea_lion_7.png", "d/{label}_{take}.png", ("cat", "sea_lion")),
        ("d/a1.wav d/b2.wav d/c3.wav", "d/{label}[!3].wav", ("a", "b")),
        ("[2]{x}/a/1.png", "[2]{x}/{label}/?.png", ("a",)),
        ("d/a/a1.png d/a/b1.png", "d/{label}/{label}*", ("a",)),
    ],
)
def test_labels_come_from_templates_folders_or_names(make, names, spec, labels):
    make(names)
    assert find_files(spec).fields.get("label") == labels


def test_other_files_are_passed_over_and_counted(make):
    make("d/a/10.wav d/a/9.WAV d/a/._9.wav d/__MACOSX/a/9.wav d/.git/x.wav d/a/9.txt d/x.mp3")
    make("d/out.wav d/.out.wav.nnjax d/a/10.mp3")
    with pytest.warns(UserWarning, match=r"1 of the files, such as x\.mp3, are in a format"):
        files = find_files("d")
    assert (files.fields["file"], files.passed_over) == (("a/9.WAV", "a/10.wav"), 8)


def test_long_background_noise_is_no_class(make):
    for name, size in {
        "yes/1": 3,
        "_background_noise_/short": 4,
        "_background_noise_/long": 180,
    }.items():
        make(f"d/{name}.wav")
        Path(f"d/{name}.wav").write_bytes(bytes(size))
    files = find_files("d")
    assert (files.fields["file"], files.passed_over) == (
        ("_background_noise_/short.wav", "yes/1.wav"),
        1,
    )
    assert len(find_files("d/_background_noise_").paths) == 2


def test_order_and_labels_do_not_depend_on_the_normal_form(make):
    for form in ("NFC", "NFD"):
        make(unicodedata.normalize(form, f"{form}/été/1.png {form}/f/1.png"))
        assert find_files(form).fields["label"] == ("f", "été")
        assert find_files(f"{form}/ét{{label}}/*").fields["label"] == ("é",)


def test_links_are_followed_once(make):
    make("d/a/1.png d/b/1.png elsewhere/1.png stray.png")
    for link, target in {"d/a/up": "../..", "d/a/b": "../b", "d/c": "../elsewhere"}.items():
        Path(link).symlink_to(target)
    Path("d/a/self").symlink_to("self")
    assert find_files("d").fields["file"] == ("a/1.png", "b/1.png", "c/1.png")


def test_a_name_that_can_be_read_in_two_ways_is_shown(make):
    make("d/a_b_c.wav")
    with pytest.warns(UserWarning, match="a_b_c.wav is read as label = 'a', rest = 'b_c'"):
        find_files("d/{label}_{rest}.wav")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("d/{label}-{n}.wav", r"no file matches. d holds: a_1.wav"),
        ("e/{label}.wav", "there is no folder e"),
        ("d/{}.wav", "is not a field"),
        ("hidden", "only hidden ones"),
        ("music", r"cannot read data from \.mp3"),
        (["d", "arrays/1.npy"], "another kind of data"),
        ("arrays", r"2 files \(1.npy, 2.npy\)"),
    ],
)
def test_bad_locations_are_refused(make, spec, message):
    make("d/a_1.wav hidden/.x music/a.mp3 arrays/1.npy arrays/2.npy")
    with pytest.raises(NnjaxError, match=message):
        open_source(spec, Selection())


def test_too_many_files_are_refused(make, monkeypatch):
    make("d/1.png d/2.png d/3.png")
    monkeypatch.setattr(file_set, "MAX_DATA_FILES", 2)
    with pytest.raises(NnjaxError, match="limit of 2 files"):
        find_files("d")
