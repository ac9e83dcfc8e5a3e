"""Other people's models, against every runtime that runs them: as they are, and exported again."""

import dataclasses
import functools
import struct
import zlib

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from tests.interop.tflite.programs import assert_matches, before_and_after, in_runtime
from tests.support import assert_identical

TFLM, LITERT, REFERENCE, ONERT = "tflm", "litert", "litert_reference", "onert"
EXACT, FLOAT, HYBRID = 0, 2e-5, 1e-2  # shares of the largest output
CANCELLING = 5e-4  # on noise, this model's sums cancel, and runtimes differ among themselves

# The tolerance, and the runtimes that run the file. The quick test takes the first.
MODELS = {
    "ad01_fp32": (CANCELLING, ONERT, TFLM, LITERT, REFERENCE),
    "ad01_int8": (EXACT, REFERENCE, TFLM, LITERT),
    "model_ToyCar_quant": (HYBRID, ONERT, LITERT, REFERENCE),
    "kws_ref_model": (EXACT, TFLM, LITERT, REFERENCE),
    "kws_ref_model_float32": (HYBRID, LITERT, REFERENCE),
    "pretrainedResnet": (FLOAT, LITERT, TFLM, REFERENCE, ONERT),
    "pretrainedResnet_quant": (EXACT, LITERT, TFLM, REFERENCE),
    "hello_world_float": (FLOAT, TFLM, LITERT, REFERENCE, ONERT),
    "hello_world_int8": (EXACT, LITERT, TFLM, REFERENCE),
    "micro_speech_quantized": (EXACT, TFLM, LITERT, REFERENCE),
    "trained_lstm": (FLOAT, TFLM, LITERT, REFERENCE),
    "trained_lstm_int8": (EXACT, TFLM, LITERT, REFERENCE),
    "person_detect": (EXACT, LITERT, TFLM, REFERENCE, ONERT),
}
# The same for the models in `public/`, which may have several inputs and outputs.
PUBLIC = {
    "split_concat": (EXACT, LITERT, REFERENCE, ONERT),
    "dtln_1": (FLOAT, TFLM, LITERT, REFERENCE, ONERT),
    "dtln_quant_2": (HYBRID, LITERT, REFERENCE),
    "tinyengine_lenet": (FLOAT, TFLM, LITERT, REFERENCE),
    "tinyengine_detection": (EXACT, TFLM, LITERT, REFERENCE),
    "keras_lstm_mnist_ptq": (EXACT, LITERT, TFLM, REFERENCE),
    "face_detection_front": (FLOAT, LITERT, REFERENCE),
    "face_landmark": (FLOAT, TFLM, LITERT, REFERENCE),
    "mobilenet_v1_0.25_128_quant": (EXACT, LITERT, REFERENCE, ONERT),
    "deeplabv3_mnv2_dm05_pascal_quant": (EXACT, LITERT, REFERENCE),
}
SMALL = list(PUBLIC)[:4]
REFUSED = {
    "audio_preprocessor_int8": ["SignalWindow", "SignalRfft", "SignalPCAN"],
}

load = functools.cache(nnjax.load)


@pytest.fixture
def folder(reference):
    return reference / "reference" / "tflite"


def bitmap(path):
    """8-bit grey, with the bottom row first. The model reads its bytes as int8."""
    content = path.read_bytes()
    (start,) = struct.unpack_from("<I", content, 10)
    return np.frombuffer(content, np.int8, 96 * 96, start).reshape(96, 96, 1)[::-1]


def digit(path):
    """A .png of 28 by 28 grey bytes, each row filtered against its neighbours."""
    content = path.read_bytes()
    assert content[24:26] == b"\x08\x00"
    rows = zlib.decompressobj().decompress(content[content.index(b"IDAT") + 4 :])
    image = np.zeros((29, 29), int)
    for y, (kind, *row) in enumerate(np.frombuffer(rows, np.uint8).reshape(28, 29).tolist(), 1):
        for x, difference in enumerate(row, 1):
            left, up, corner = near = image[y, x - 1], image[y - 1, x], image[y - 1, x - 1]
            nearest = near[np.abs(left + up - corner - np.array(near)).argmin()]
            image[y, x] = (difference + [0, left, up, (left + up) // 2, nearest][kind]) % 256
    return np.float32(image[1:, 1:] / 255)


def samples(name, folder):
    inputs = folder / "inputs"
    if name.startswith(("ad01", "model_ToyCar")):
        frames = np.fromfile(inputs / "normal_id_01_00000000_hist_librosa.bin", np.float32)
        x = np.lib.stride_tricks.sliding_window_view(frames, 640)[::128]
        codes = np.clip(np.round(x / 0.391015) + 89, -128, 127).astype(np.int8)
        return codes if name == "ad01_int8" else x
    if name.startswith("kws"):
        codes = np.load(inputs / "kws_features_int8.npy")
        return codes if name == "kws_ref_model" else (np.float32(codes) - 83) * np.float32(0.584703)
    if name.startswith("micro_speech"):
        return np.load(inputs / "micro_speech_features_int8.npy")
    if name == "person_detect":
        return np.stack([bitmap(inputs / f"{image}.bmp") for image in ("person", "no_person")])
    if name == "trained_lstm":
        return np.stack([digit(inputs / f"sample{i}.png") for i in range(10)])
    return None


def inputs_for(name, folder, count):
    """The samples, and noise over the range of real inputs."""
    (like,), own = load(folder / f"{name}.tflite").example.arrays, samples(name, folder)
    low, high = (-128, 128) if like.dtype == np.int8 else (0, 255 if "Resnet" in name else 6.3)
    if own is not None and like.dtype != np.int8:
        low, high = own.min(), own.max()
    noise = np.random.default_rng(0).uniform(low, high, (count, *like.shape[1:]))
    noise = (np.floor(noise) if like.dtype == np.int8 else noise).astype(like.dtype)
    return noise if own is None else np.concatenate([own[:count], noise])


def repaired(content):
    """LiteRT refuses the axis that person_detect's biases declare, and onert an open batch size."""
    program = read_program(content)
    tensors = tuple(dataclasses.replace(tensor, open_axes=()) for tensor in program.tensors)
    return write_program(dataclasses.replace(program, tensors=tensors))


def check(name, target, count, folder, tmp_path):
    file, again = folder / f"{name}.tflite", tmp_path / "again.tflite"
    model, x, tolerance = load(file), inputs_for(name, folder, count), MODELS[name][0]
    nnjax.export(model, again, target=target)
    files = [file.read_bytes(), again.read_bytes()]
    if target == ONERT or (name == "person_detect" and target != TFLM):
        files[0] = repaired(files[0])
    found = model(x, target=target)
    for (expected,) in before_and_after(target, *files, [x]):
        assert_matches(found, expected, tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in MODELS if name != "person_detect"])  # slow
def test_a_model_matches_a_runtime_before_and_after_exporting_again(name, folder, tmp_path):
    check(name, MODELS[name][1], 12, folder, tmp_path)


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("name", "target"), [(name, target) for name, row in MODELS.items() for target in row[1:]]
)
def test_a_model_matches_every_runtime_on_a_thousand_inputs(name, target, folder, tmp_path):
    check(name, target, 1000, folder, tmp_path)


def smooth_noise(like, count):
    """Noise. A picture also gets patches of colour, to which a model gives several answers."""
    rng, shape = np.random.default_rng(0), like.shape[1:]
    x = rng.uniform(-1, 1, (count, *shape))
    if len(shape) == 3:
        coarse = rng.uniform(-1, 1, (count, 8, 8, shape[2]))
        rows, columns = (np.arange(n) * 8 // n for n in shape[:2])
        x = 0.8 * coarse[:, rows][:, :, columns] + 0.2 * x
    return (x * 127.5 + 128 if like.dtype == np.uint8 else x).astype(like.dtype)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(
            name,
            target,
            marks=pytest.mark.slow if name in SMALL and not i else pytest.mark.accuracy,
        )
        for name, (_, *targets) in PUBLIC.items()
        for i, target in enumerate(targets)
    ],
)
def test_a_public_model_matches_before_and_after_exporting_again(name, target, folder, tmp_path):
    file, again = folder / "public" / f"{name}.tflite", tmp_path / "again.tflite"
    model = load(file)
    x = [smooth_noise(like, 1 if "deeplab" in name else 3) for like in model.example.arrays]
    nnjax.export(model, again, target=target)
    files = (
        repaired(file.read_bytes()) if target == ONERT else file.read_bytes(),
        again.read_bytes(),
    )
    found = jax.tree.leaves(model(*x, target=target))
    before, after = before_and_after(target, *files, x)
    for y, expected, repeated in zip(found, before, after, strict=True):
        assert_matches(repeated, expected, PUBLIC[name][0])
        assert_matches(np.asarray(y).astype(expected.dtype), expected, PUBLIC[name][0])


@pytest.mark.slow
def test_person_detect_exported_again_runs_in_litert(folder, tmp_path):
    nnjax.export(load(folder / "person_detect.tflite"), tmp_path / "again.tflite")
    job = (tmp_path / "again.tflite").read_bytes(), [samples("person_detect", folder)]
    assert in_runtime(REFERENCE, job)[0][0].tolist() == [[-113, 113], [57, -57]]


def test_no_published_model_is_left_out(folder):
    assert {path.stem for path in folder.glob("*.tflite")} == {*MODELS, *REFUSED}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_all_that_is_in_the_way(name, folder):
    with pytest.raises(nnjax.NnjaxError) as refusal:
        nnjax.load(folder / f"{name}.tflite")
    assert [word for word in [name, *REFUSED[name]] if word not in str(refusal.value)] == []


def test_the_lstm_starts_from_zero_for_each_example(folder):
    model, x = load(folder / "trained_lstm.tflite"), samples("trained_lstm", folder)
    assert model.network.layers[0].cell_clip == 10
    assert model(x).argmax(1).tolist() == list(range(10))


def test_a_chain_is_sequential_and_branches_are_a_graph(folder, cli):
    assert type(load(folder / "pretrainedResnet_quant.tflite").network) is nn.Graph
    assert type(load(folder / "kws_ref_model.tflite").network) is nn.Sequential
    layers = cli("inspect", folder / "micro_speech_quantized.tflite", "--json").json["layers"]
    assert [(layer["name"], [w["format"] for w in layer["weights"]]) for layer in layers] == [
        ("reshape", []),
        ("depthwise_conv", ["int8", "float32"]),
        ("flatten", []),
        ("fully_connected", ["int8", "float32"]),
        ("softmax", []),
    ]


def test_an_integer_model_quantises_floats_and_survives_saving(folder, tmp_path):
    model, name = load(folder / "micro_speech_quantized.tflite"), "micro_speech_quantized"
    codes, program = samples(name, folder), read_program((folder / f"{name}.tflite").read_bytes())
    floats = (np.float32(codes) + 128) * program.tensors[program.inputs[0]].scales[0]
    nnjax.export(model, tmp_path / "model.safetensors")
    saved = nnjax.load(tmp_path / "model.safetensors")
    assert_identical((saved.params, saved.state), (model.params, model.state))
    assert saved(floats, target=TFLM).tolist() == [
        [-42, -68, -68, -78],
        [120, -125, -126, -125],
        [-128, -128, 127, -128],
        [-128, -114, -128, 114],
    ]


@pytest.mark.accuracy
def test_a_classifier_fine_tunes_on_codes_from_a_config(folder, tmp_path, cli):
    x, y = samples("micro_speech_quantized", folder), np.array([1, 0, 3, 2])
    np.savez(tmp_path / "clips.npz", x=x, y=y)
    (tmp_path / "tune.toml").write_text(
        f'data.train = "clips.npz"\nmodel.load = "{folder}/micro_speech_quantized.tflite"\n'
        'train = { loss = "cross_entropy", epochs = 40, batch_size = 4 }\n'
    )
    cli("train", tmp_path / "tune.toml", "--out", tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "tuned.tflite", "--target", TFLM, "--verify")
    report = cli("eval", tmp_path / "tuned.tflite", tmp_path / "clips.npz", "--json").json
    assert report["accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hello_world_float", "hello_world_int8"])
def test_fine_tuning_learns_and_exports_again(name, folder, tmp_path):
    model, x = load(folder / f"{name}.tflite"), np.linspace(0, 6.2, 64, dtype=np.float32)[:, None]
    data = x, -np.sin(x) / 2
    run = nnjax.fit(model, data, loss="mse", optimizer=optax.adam(1e-2), epochs=150, batch_size=32)
    assert run.history[-1]["loss"] < 0.02 < 0.5 < run.history[0]["loss"]
    assert run.model.params["fully_connected"]["weight"].nbytes == (
        model.params["fully_connected"]["weight"].nbytes
    )
    nnjax.export(run.model, tmp_path / "tuned.tflite", target=TFLM)
    x = inputs_for(name, folder, 100)
    [[expected]] = in_runtime(TFLM, ((tmp_path / "tuned.tflite").read_bytes(), [x]))
    assert_matches(run.model(x, target=TFLM), expected, MODELS[name][0])
