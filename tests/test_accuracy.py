"""The shipped configs reach the figures that docs/benchmarks.md gives."""

import runpy
import statistics
from pathlib import Path

import numpy as np
import optax
import pytest

import nnjax
from benchmarks import formats
from nnjax.config.job import build_training_job
from nnjax.config.load import read_config
from nnjax.data.mapped import take
from nnjax.interop.tflite import interpreters
from nnjax.interop.tflite.exporter.files import export_for_runtime
from tests.interop.c.toolchains import needs
from tests.support import ROOT, fit, unavailable


@pytest.fixture
def fashion_mnist():
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        unavailable("Debian's package dataset-fashion-mnist is not installed")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(cli, run):
    def trained(config, *overrides):
        settings = [word for override in overrides for word in ("--set", override)]
        out = ("--out", run, "--overwrite", "--json")
        return cli("train", ROOT / "configs" / config, *out, *settings).json

    return trained


@pytest.fixture
def accuracy(train):
    return lambda *arguments: train(*arguments)["val_accuracy"]


def from_file(path):
    return f"data.train.path={path}", f"data.validation.path={path}"


def occupancy(reference):
    folder = reference / "data/occupancy"
    return f"data.train={folder}/datatraining.txt", f"data.validation={folder}/datatest.txt"


def parts_of(run):
    """Its training and validation data, each as inputs, labels and mask."""
    job = build_training_job(read_config(run / "config.toml"))
    parts = (take(part.examples, slice(None)) for part in job.parts())
    return [(part.inputs[0], part.labels, part.mask) for part in parts]


def on_device(model, data):
    """The accuracy of its file in tflite-micro."""
    if not interpreters.is_installed("tflm"):
        unavailable("tflite-micro is not installed")
    x, y, mask = data
    content = export_for_runtime(model, Path("model.tflite"), "tflm").content
    lengths = [mask.sum(1, np.int32)[:, None]] if model.task.lengths else []
    job = content, [np.float32(x[:, None]), *lengths]
    ((outputs,),) = interpreters.run_files("tflm", [job], 2**22)
    outputs = outputs[:, 0]
    chosen = outputs.argmax(-1) if outputs.shape[-1] > 1 else outputs[..., 0] > 0.5
    y = y.reshape(chosen.shape)
    return (chosen == y)[(y >= 0) & (True if mask is None or y.ndim == 1 else mask)].mean()


def streamed_on_device(model, training, x):
    """The outputs of its int8 step in tflite-micro, which is given its own state back."""
    if not interpreters.is_installed("tflm"):
        unavailable("tflite-micro is not installed")
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    rows = np.random.default_rng(0).permutation(len(training[0]))[:1024]
    small = nnjax.quantize(model, "int8", calibration=training[0][rows], target="tflm")
    step, initial = nnjax.streaming(small)
    content = export_for_runtime(step, Path("model.tflite")).content
    device, outputs = Interpreter.from_bytes(content, arena_size=2**20), []
    like, initial = step.example.arrays[0], [np.asarray(part) for part in initial]
    for sequence in np.asarray(x, device.get_input_details(0)["dtype"]):
        state = initial
        for piece in sequence.reshape(-1, *like.shape):
            for index, value in enumerate([piece, *state]):
                device.set_input(value, index)
            device.invoke()
            y, *state = (device.get_output(i).copy() for i in range(1 + len(state)))
            outputs.append(y)
    outputs = np.reshape(outputs, (*x.shape[:2], -1))
    np.testing.assert_array_equal(outputs[:64], small(x[:64]))
    return outputs


def require_within_a_point(model, training, validation):
    rows = np.random.default_rng(0).permutation(len(training[0]))[:1024]
    x, _, mask = (None if array is None else array[rows] for array in training)
    small = nnjax.quantize(model, "int8", calibration=x, mask=mask, target="tflm")
    full, small = nnjax.evaluate(model, validation)["accuracy"], on_device(small, validation)
    print(f"float {full:.4f}, int8 {small:.4f}")
    assert small >= full - 0.01


@pytest.mark.slow
def test_digits_in_float16_over_five_seeds(accuracy):
    half, full = (
        statistics.mean(
            accuracy("digits.toml", f"seed={seed}", f"train.precision={precision}")
            for seed in range(5)
        )
        for precision in ("float16", "float32")
    )
    assert half >= 0.96
    assert abs(half - full) <= 0.01


@pytest.mark.slow
def test_occupancy_with_a_label_for_each_step(accuracy, reference, cli, run):
    assert accuracy("occupancy.toml", *occupancy(reference)) >= 0.97
    second = cli("eval", run, reference / "data/occupancy/datatest2.txt", "--json")
    assert second.json["accuracy"] >= 0.97


@pytest.mark.slow
def test_penguins_with_their_text_and_gaps(accuracy, reference):
    assert accuracy("penguins.toml", f"data.train={reference}/data/penguins.csv") >= 0.97


@pytest.mark.slow
def test_japanese_vowels_in_float16_and_int8(accuracy, run):
    assert accuracy("vowels.yaml") >= 0.96
    require_within_a_point(nnjax.load(run), *parts_of(run))


@pytest.mark.accuracy
def test_japanese_vowels_with_an_lstm_in_int8(accuracy, run):
    assert accuracy("vowels_lstm.yaml") >= 0.95
    require_within_a_point(nnjax.load(run), *parts_of(run))


@pytest.mark.accuracy
@pytest.mark.parametrize("name", ["digits", "occupancy"])
def test_tables_in_int8(accuracy, reference, run, name):
    accuracy(f"{name}.toml", *(occupancy(reference) if name == "occupancy" else ()))
    require_within_a_point(nnjax.load(run), *parts_of(run))


@pytest.mark.accuracy
@pytest.mark.filterwarnings("ignore:.*missing values")
def test_penguins_in_int8_over_five_seeds(accuracy, reference, run):
    scores = []
    for seed in range(5):
        full = accuracy(
            "penguins.toml", f"data.train={reference}/data/penguins.csv", f"seed={seed}"
        )
        training, validation = parts_of(run)
        small = nnjax.quantize(nnjax.load(run), "int8", calibration=training[0], target="tflm")
        scores.append([full, on_device(small, validation)])
    full, small = np.mean(scores, 0)
    print(f"penguins: float {full:.4f}, int8 {small:.4f}")
    assert small >= full - 0.01 >= 0.97


@pytest.mark.accuracy
def test_fashion_mnist_in_float16_int8_and_int4(accuracy, fashion_mnist, run):
    full = accuracy("fashion_mnist.toml")
    assert full >= 0.885
    model, (training, test) = nnjax.load(run), parts_of(run)
    require_within_a_point(model, training, test)
    after = nnjax.quantize(model, "int4", calibration=training[0][:1024], target="tflm")
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-4, 2 * 469))
    aware = fit(after, training, optimizer=optimizer, batch_size=128, epochs=2).model
    after, aware = on_device(after, test), on_device(aware, test)
    print(f"int4: afterwards {after:.4f}, aware {aware:.4f}")
    assert aware >= max(full - 0.01, after)


@pytest.mark.accuracy
def test_fashion_mnist_without_master_weights(fashion_mnist):
    data, test = formats.read("train"), formats.read("t10k")
    full = formats.train(data, 3)
    small = formats.train(data, 3, nnjax.optim.adam_8bit, compute="bfloat16", rounding="stochastic")
    wanted, found = (
        nnjax.evaluate(run.model, test, loss="cross_entropy")["accuracy"] for run in (full, small)
    )
    assert found >= wanted - 0.005 >= 0.865
    assert formats.bytes_per_parameter(full.model, full.state.opt_state) >= 12
    assert formats.bytes_per_parameter(small.model, small.state.opt_state) <= 4.2


@pytest.mark.accuracy
def test_fashion_mnist_with_convolutions_in_float16_and_int8(accuracy, fashion_mnist, run):
    assert accuracy("fashion_mnist_conv.toml") >= 0.9
    require_within_a_point(nnjax.load(run), *parts_of(run))


@pytest.mark.accuracy
def test_hapt_in_float16_and_int8(accuracy, reference, run):
    assert accuracy("hapt.toml", *from_file(reference / "data/hapt.npz")) >= 0.88
    require_within_a_point(nnjax.load(run), *parts_of(run))


@pytest.mark.accuracy
def test_hapt_with_a_gru_streamed_in_int8(accuracy, reference, run):
    full = accuracy("hapt_gru.toml", *from_file(reference / "data/hapt.npz"))
    training, (x, y, _) = parts_of(run)
    small = (streamed_on_device(nnjax.load(run), training, x).argmax(-1) == y)[y >= 0].mean()
    print(f"float {full:.4f}, streamed in int8 {small:.4f}")
    assert small >= full - 0.01 >= 0.84


@pytest.mark.accuracy
def test_spoken_digits_from_their_recordings_in_float16_and_int8(accuracy, reference, run):
    clips = reference / "data/recordings/fsdd/{label}_{speaker}_{take}.wav"
    assert accuracy("spoken_digits.toml", f"data.train={clips}") >= 0.96
    require_within_a_point(nnjax.load(run), *parts_of(run))


@pytest.mark.accuracy
def test_spoken_digits_with_a_transformer_in_int8(accuracy, reference, run):
    data = from_file(reference / "data/fsdd_logmel.npz")
    assert accuracy("spoken_digits_transformer.toml", *data) >= 0.97
    require_within_a_point(nnjax.load(run), *parts_of(run))


@pytest.mark.accuracy
def test_tiny_shakespeare_in_float16_and_streamed_in_int8(train, reference, run, tmp_path):
    write_windows = runpy.run_path(str(ROOT / "configs/characters.py"))["write_windows"]
    write_windows(reference / "data/tinyshakespeare.txt", tmp_path / "text.npz")
    full = train("shakespeare.toml", *from_file(tmp_path / "text.npz"))["val_loss"]
    assert full <= 1.7
    training, (x, y, _) = parts_of(run)
    logits = streamed_on_device(nnjax.load(run), training, x)
    small = optax.softmax_cross_entropy_with_integer_labels(logits, np.asarray(y)).mean()
    print(f"float {full:.4f}, streamed in int8 {small:.4f}")
    assert small <= full + 0.05


@pytest.mark.accuracy
@needs("cortex-m4")
def test_a_cortex_m4_learns_a_new_speaker_from_raw_audio(reference):
    example = runpy.run_path(str(ROOT / "examples/new_speaker.py"))
    clips = example["read_clips"](reference / "data/recordings/fsdd")
    result = example["personalise"](clips, "george", epochs=8, last_take=9)
    assert result["after"] >= result["before"] + 0.15
    assert result["in_python"] == result["after"]
    assert result["ram"] <= 64 * 1024
    assert result["flash"] <= 128 * 1024


@pytest.mark.accuracy
def test_personalising_to_a_new_speaker(reference):
    example = runpy.run_path(str(ROOT / "examples/personalise.py"))
    model, few, rest = example["without"]("lucas", reference / "data/fsdd_logmel.npz")
    size, head = example["personalise"](model, few, rest, "last 1")
    assert example["accuracy"](model, rest) < 0.8 < head
    assert example["personalise"](model, few, rest, "auto", budget=2 * size)[1] > head - 0.01


def test_sensor_logs_train_as_they_are(train, accuracy, reference):
    path = reference / "data/occupancy/datatest.txt"
    co2 = np.loadtxt(path, delimiter=",", skiprows=1, usecols=5)
    last_value = np.square(co2[39:] - co2[29:-10]).mean()
    assert train("occupancy_forecast.toml", *occupancy(reference))["val_loss"] < 0.6 * last_value
    assert accuracy("gestures.toml", f"data.train={reference}/data/recordings/gestures") == 1
    assert accuracy("gunpoint.toml", f"data.train={reference}/data/ucr/GunPoint_TRAIN.tsv") >= 0.8
