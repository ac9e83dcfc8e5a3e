"""`LogMel` against a published recipe and float64, and in training."""

import wave

import jax
import numpy as np
import pytest

import nnjax
from nnjax import Model, NnjaxError, nn
from nnjax.config.job import _with_standardize
from nnjax.nn.traversal import unwrapped_layers
from tests.support import fit, normal, quick_jit


def sound(clips, samples):
    """PCM of noise and a tone, from near silence to clipping."""
    levels = np.geomspace(3, 30000, clips * samples).reshape(clips, samples)
    x = levels * (0.3 * normal(clips, samples) + np.sin(np.arange(samples)))
    return x.clip(-32768, 32767).astype(np.int16)


def in_float64(layer, x):
    frames = np.lib.stride_tricks.sliding_window_view(np.float64(x), layer.window, 1)
    size = 2 ** int(np.ceil(np.log2(layer.window)))
    power = abs(np.fft.rfft(frames[:, :: layer.hop] * np.hanning(layer.window + 1)[:-1], size)) ** 2
    ends = 2595 * np.log10(1 + np.array([layer.min_frequency, layer.max_frequency]) / 700)
    edges = 700 * (10 ** (np.linspace(*ends, layer.bands + 2) / 2595) - 1)
    hertz = np.fft.rfftfreq(size, 1 / layer.sample_rate)
    bands = [np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(layer.bands)]
    return np.log(power @ np.transpose(bands) + layer.floor)


def features(layer, x, **settings):
    return quick_jit(lambda x: layer.apply({}, {}, x, ctx=nn.Context(**settings))[0])(x)


def test_the_defaults_at_8_khz_give_the_reference_features(reference):
    known, clips = np.load(reference / "data/fsdd_logmel.npz"), np.zeros((6, 8000), np.int16)
    names = [
        f"{d}_{s}_{t}"
        for d, s, t in zip(*(known[f"{k}_test"] for k in ("y", "speaker", "take")), strict=True)
    ]
    rows, lengths = [], []
    for clip, path in zip(clips, sorted((reference / "data/fsdd_wav").iterdir()), strict=True):
        with wave.open(str(path)) as file:
            lengths.append(file.getnframes())
            clip[: lengths[-1]] = np.frombuffer(file.readframes(-1), "<i2")
        rows.append(names.index(path.stem))
    found = Model.create(nn.LogMel(8000), clips)(clips, mask=np.array(lengths))
    is_real = np.arange(61) < known["length_test"][rows, None]
    expected = known["x_test"][rows, :61] * is_real[..., None]
    np.testing.assert_allclose(found, expected, rtol=2**-11, atol=1e-4)  # they are float16


@pytest.mark.parametrize("target", [None, "tflm"])
@pytest.mark.parametrize(
    "layer",
    [
        nn.LogMel(window=400, hop=160, bands=40),
        nn.LogMel(
            1000, window=16, hop=21, bands=3, min_frequency=0, max_frequency=400, floor=1e-12
        ),
    ],
    ids=["speech", "odd"],
)
def test_both_forms_match_float64_at_any_loudness(layer, target):
    x = np.concatenate(
        [sound(4, 900) / np.float32(32768), np.zeros((1, 900)), 1e9 * normal(1, 900)]
    )
    found = features(layer, np.float32(x[..., None]), target=target, precision="float16")
    np.testing.assert_allclose(found, in_float64(layer, x), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("rate", "window"), [(50, 128), (1000, 128), (8000, 256), (16000, 512), (44100, 1411)]
)
def test_the_defaults_follow_the_rate(rate, window):
    layer = nn.LogMel(rate)
    assert (layer.window, layer.hop, layer.max_frequency) == (window, window // 2, rate / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample_rate": 0}, "sample_rate must be a whole number"),
        ({"window": 0.025}, "window must be a whole number"),
        ({"window": 2**17}, "window must be at most"),
        ({"hop": 0}, "hop must be a whole number"),
        ({"max_frequency": 8001}, "half of sample_rate: 8000"),
        ({"min_frequency": 300, "max_frequency": 300}, "from 300 to 300 Hz"),
        ({"floor": 0}, "floor is 0"),
        ({"bands": 128, "window": 256}, r"\d+ of the 128 mel bands would be empty.* 62.5 Hz"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(NnjaxError, match=message):
        nn.LogMel(**settings)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((1, 600, 2)), "one channel"),
        (np.zeros((1, 511)), "less than one window of 512"),
        (np.zeros((1, 600), np.int32), "int32, whose full scale"),
    ],
)
def test_bad_inputs_are_explained(x, message):
    with pytest.raises(NnjaxError, match=message):
        Model.create(nn.LogMel(), x)


@pytest.mark.slow
def test_training_standardises_the_real_frames_and_survives_short_clips():
    layer, x = nn.LogMel(1000, window=16, bands=3), sound(6, 64)
    lengths = np.array([64, 15, 40, 16, 0, 57])
    layers = nn.RandomGain(), layer, nn.MeanOverTime(), nn.FullyConnected(2)
    model = Model.create(_with_standardize(nn.Sequential(*layers)), x)
    trained = fit(model, (x, np.arange(6) % 2, lengths), epochs=1, precision="float16").model
    real = in_float64(layer, x / 32768)[16 + 8 * np.arange(7) <= lengths[:, None]]
    state = trained.state["standardize"]
    np.testing.assert_allclose([state["mean"], state["scale"]], [real.mean(0), real.std(0)], 1e-5)
    assert all(np.isfinite(weight).all() for weight in jax.tree.leaves(trained.params))
    assert np.isfinite(trained(x, mask=lengths)).all()


def test_standardising_finds_log_mel_in_a_graph():
    network = _with_standardize(nn.Graph(nn.LogMel(name="mel"), nn.Node(nn.Add(), ["mel", "mel"])))
    kinds = [type(layer) for layer in unwrapped_layers(network).values()]
    assert kinds == [nn.LogMel, nn.Standardize, nn.Add]


def test_features_that_weights_change_cannot_be_standardised():
    x = normal(2, 600, 1)
    model = Model.create(nn.Sequential(nn.Conv(1, 2), nn.LogMel(), nn.Standardize()), x)
    with pytest.raises(NnjaxError, match="other layers come before it"):
        nnjax.quantize(model, "int8")
