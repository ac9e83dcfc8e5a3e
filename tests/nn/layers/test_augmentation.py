"""Augmentation changes each example in training, and nothing anywhere else."""

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from tests.support import assert_close, assert_identical, fit, normal, quick_jit

ALL = (
    *(nn.RandomShift(0.3), nn.RandomCrop(0.5), nn.RandomFlip(), nn.RandomGain()),
    *(nn.RandomNoise(2.0), nn.TimeMask(0.4), nn.FrequencyMask(0.5, count=2)),
)


def augmented(layers, x, mask=None):
    key = jax.random.key(0, impl="unsafe_rbg")  # which compiles faster than the default
    ctx = nn.Context(key=key, training=True, mask=mask)
    run = quick_jit(lambda x, ctx: [layer.apply({}, {}, x, ctx=ctx)[0] for layer in layers])
    return jax.device_get(run(x, ctx))


def test_each_example_gets_its_own_draw_from_the_stated_range():
    steps = np.arange(10, dtype=np.float32)
    x = np.tile(steps[:, None] + np.float32([100, 200, 300, 450]), (400, 1, 1))
    shifted, cropped, flipped, louder, noisy, timed, banded = augmented(ALL, x)
    shifts = {tuple(np.clip(steps - by, 0, 9) + 100) for by in range(-3, 4)}
    assert set(map(tuple, shifted[..., 0])) == shifts
    assert set(map(tuple, flipped[..., 0] - 100)) == {tuple(steps), tuple(steps[::-1])}
    slopes = np.diff(cropped[..., 0])
    assert np.ptp(slopes, axis=1).max() < 1e-4
    assert_close(np.array([slopes.min(), slopes.max()]), np.array([0.5, 1]), 0.01)
    decibels = 20 * np.log10(louder / x).reshape(400, -1)
    assert np.ptp(decibels, axis=1).max() < 1e-4
    assert_close(np.array([decibels.min(), decibels.max()]), np.array([-6, 6]), 0.02)
    assert (noisy - x).std(0).mean() == pytest.approx(2, rel=0.03)
    assert_close(timed, np.where(timed != x, x.mean(1, keepdims=True), x))
    spans = {tuple(np.flatnonzero(row)) for row in (timed != x).all(2)}
    assert spans == {tuple(range(at, at + n)) for n in range(5) for at in range(11 - n)}
    assert_close(banded, np.where(banded != x, x.mean(2, keepdims=True), x))
    assert set((banded != x).all(1).sum(1)) == {0, 1, 2, 3, 4}


def test_a_padded_sequence_is_changed_as_it_would_be_alone():
    x, layers = normal(8, 6, 4), [layer for layer in ALL if type(layer) is not nn.RandomNoise]
    places = np.sort(np.argsort(normal(8, 10), 1)[:, :6], 1)
    real = (places[:, :, None] == np.arange(10)).any(1)
    padded = np.full((8, 10, 4), np.nan, np.float32)
    padded[real] = x.reshape(-1, 4)
    for found, alone in zip(augmented(layers, padded, real), augmented(layers, x), strict=True):
        assert_close(found[real].reshape(x.shape), alone)
        assert np.isnan(found[~real]).all()


def test_pixels_keep_their_type_and_saturate():
    x = np.random.default_rng(0).integers(256, size=(8, 6, 5, 3), dtype=np.uint8)
    changed = augmented(ALL, x)
    for found, exact in zip(changed, augmented(ALL, np.float32(x)), strict=True):
        assert found.dtype == np.uint8
        assert np.abs(found - np.clip(exact, 0, 255)).max() <= 0.501
    flipped = changed[ALL.index(nn.RandomFlip())]
    assert ((flipped == x).all((1, 2, 3)) ^ (flipped == x[:, :, ::-1]).all((1, 2, 3))).all()


def test_each_frame_has_its_own_draw_unless_they_share_one():
    x = np.ones((3, 5, 2), np.float32)
    layers = [nn.TimeDistributed(nn.RandomGain(), shared_randomness=is_) for is_ in (False, True)]
    assert [len(np.unique(y)) for y in augmented(layers, x)] == [15, 3]


def sequence_model(x, *augmentations):
    layers = nn.Standardize(), *augmentations, nn.Conv(3, 2, padding="causal"), nn.MeanOverTime()
    return nnjax.Model.create(nn.Sequential(*augmentations[:1], *layers), x)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "uint8"])
def test_statistics_calibration_files_and_streams_are_those_without_it(format, tmp_path):
    x, y = (
        np.random.default_rng(0).integers(256, size=(16, 6, 4), dtype=np.uint8),
        np.arange(16) % 3,
    )
    results = []
    for layers in ((), ALL):
        model = fit(sequence_model(x, *layers), (x, y), epochs=0).model
        small = nnjax.quantize(model, format, calibration=x, target="litert", io="integer")
        nnjax.export(small, tmp_path / "model.tflite", target="litert")
        step, _ = nnjax.streaming(small)
        content = (tmp_path / "model.tflite").read_bytes()
        results.append((model.state, small.state, np.frombuffer(content, np.uint8), step.network))
    assert_identical(results[0][:3], results[1][:3])
    assert results[0][3] == results[1][3]


@pytest.mark.slow
def test_each_step_draws_anew_and_a_resumed_run_repeats_the_draws(tmp_path):
    x, y = normal(16, 6, 4), np.arange(16) % 3
    model = sequence_model(x, nn.RandomShift(0.5), nn.RandomGain())
    options = {"data": (x, y), "validation": (x, y), "micro_batches": 2, "precision": "float16"}
    unbroken = fit(model, epochs=2, **options)
    fit(model, epochs=1, checkpoints=tmp_path, **options)
    resumed = fit(model, epochs=2, checkpoints=tmp_path, resume=True, **options)
    assert_identical(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history
    still = fit(model, epochs=2, optimizer=optax.sgd(0.0), shuffle=False, **options).history
    assert still[0]["val_loss"] == still[1]["val_loss"]
    assert still[0]["loss"] != still[1]["loss"]


def test_moving_steps_away_from_their_labels_is_refused():
    x, y = normal(8, 6, 4), np.zeros((8, 6), np.int32)
    model = nnjax.Model.create(nn.Sequential(nn.RandomShift(), nn.FullyConnected(2)), x)
    with pytest.raises(nnjax.NnjaxError, match=r"random_shift.*label for each position"):
        fit(model, (x, y))
    within_steps = nn.Sequential(nn.TimeDistributed(nn.RandomShift()), nn.FullyConnected(2))
    fit(nnjax.Model.create(within_steps, x), (x, y), epochs=0)


def test_bad_settings_are_refused():
    for make, message in [
        (lambda: nn.RandomShift(3), "from 0 to 1"),
        (lambda: nn.RandomCrop(1), "below 1"),
        (lambda: nn.RandomFlip(axes=0), "the batch"),
        (lambda: nn.RandomNoise(-1), "0 or more"),
        (lambda: nn.TimeMask(count=0), "1 or more"),
        (lambda: nnjax.Model.create(nn.FrequencyMask(), normal(1, 9)), "after LogMel"),
        (lambda: nnjax.Model.create(nn.RandomShift(axes=2), normal(1, 9)), "from 1 to 1"),
    ]:
        with pytest.raises(nnjax.NnjaxError, match=message):
            make()
