"""Writing and reading .gguf, against the `gguf` package's own reader, writer and quantisers."""

import dataclasses
import struct

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import nnjax
from nnjax import nn
from nnjax.formats.registry import in_storage
from nnjax.nn.task import Task
from tests.interop.damage import survey_damage
from tests.interop.tflite.random_networks import filled
from tests.support import assert_close, assert_identical, normal, weight_for

TYPES = {
    "float32": Type.F32,
    "float16": Type.F16,
    "bfloat16": Type.BF16,
    "q4_0": Type.Q4_0,
    "q8_0": Type.Q8_0,
    "mxfp4": Type.MXFP4,
}


def dense_model(format="float32"):
    network = nn.Sequential(nn.Standardize(), nn.FullyConnected(16, name="head"))
    weight = in_storage(jnp.asarray(weight_for(format, 32, 16)), format)
    params = {"head": {"weight": weight, "bias": normal(16)}}
    model = nnjax.Model.create(network, normal(1, 32))
    return dataclasses.replace(model, params=params, task=Task("mse", label=("y",)))


def written(model, folder):
    nnjax.export(model, folder / "model.gguf")
    return folder / "model.gguf"


def foreign(folder, tensors):
    writer = gguf.GGUFWriter(folder / "theirs.gguf", "mlp")
    writer.add_array("mlp.sizes", [32, 16])
    for name, (values, type) in tensors.items():
        writer.add_tensor(name, gguf.quantize(values, type), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "theirs.gguf"


@pytest.fixture
def saved(tmp_path):
    nnjax.export(dense_model(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("format", TYPES)
def test_a_weight_has_ggml_s_bytes(format, tmp_path):
    tensors = gguf.GGUFReader(written(dense_model(format), tmp_path)).tensors
    weight = next(tensor for tensor in tensors if tensor.name == "head.weight")
    assert (weight.tensor_type, weight.shape.tolist()) == (TYPES[format], [32, 16])
    rows = np.ascontiguousarray(weight_for(format, 32, 16).T)
    assert weight.data.tobytes() == gguf.quantize(rows, TYPES[format]).tobytes()


@pytest.mark.sweep
@pytest.mark.parametrize("format", [*TYPES, "int4", "uint8", "hybrid_int8", "sparse_1x4"])
def test_the_same_model_returns(format, tmp_path):
    model = dense_model(format)
    assert_identical(nnjax.load(written(model, tmp_path)), model)


def test_kernels_tables_and_state_return(tmp_path):
    layers = nn.Embedding(5, 8), nn.Conv(2, (1, 2, 2)), nn.Conv(3, (2, 1, 1)), nn.BatchNorm()
    model = filled(nn.Sequential(*layers), (2, 2, 2))
    conv = model.params["conv"] | {"weight": nnjax.encode(model.params["conv"]["weight"], "q8_0")}
    model = dataclasses.replace(model, params=model.params | {"conv": conv})
    path = written(model, tmp_path)
    assert_identical(nnjax.load(path), model)
    shapes = {tensor.name: tensor.shape.tolist() for tensor in gguf.GGUFReader(path).tensors}
    assert (shapes["embedding.weight"], shapes["conv_1.weight"]) == ([8, 5], [4, 3])


@pytest.mark.parametrize("type", [*TYPES.values(), Type.Q5_1], ids=lambda type: type.name)
def test_someone_else_s_weights_load_by_name(type, saved, tmp_path):
    rows, bias, x = normal(16, 32), normal(16, seed=1), normal(3, 32)
    path = foreign(tmp_path, {"head.weight": (rows, type), "head.bias": (bias, Type.F32)})
    model = nnjax.load(saved, weights=path)
    weight = model.params["head"]["weight"]
    format = next((name for name, own in TYPES.items() if own == type), "float32")
    assert getattr(weight, "format", None) == format or weight.dtype == format
    expected = x @ gguf.dequantize(gguf.quantize(rows, type), type).T + bias
    assert_close(model(x), expected, 1e-2 if format.startswith("q") else 1e-5)


def test_nnjax_s_own_file_serves_as_weights(saved, tmp_path):
    model = dense_model("int4")
    assert_identical(nnjax.load(saved, weights=written(model, tmp_path)), model)


def long_names(format):
    """Its weights' names end alike, and have 63 bytes, 64, and more in fewer characters."""
    names = "a" * 56, "b" + "a" * 56, "c" + "é" * 40, "d" + "é" * 40
    model = filled(nn.Sequential(*(nn.FullyConnected(32, name=name) for name in names)), (32,))
    return dataclasses.replace(model, params=nnjax.optim.store(model.params, format))


@pytest.mark.parametrize("format", ["float32", "q8_0", "int8"])
def test_every_name_is_short_enough_for_ggml(format, tmp_path):
    path = written(model := long_names(format), tmp_path)
    names = [tensor.name for tensor in gguf.GGUFReader(path).tensors]
    assert max(len(name.encode()) for name in names) == 63
    assert "a" * 56 + ".bias" in names
    assert_identical(nnjax.load(path), model)


def test_files_with_longer_names_load(tmp_path, monkeypatch):
    model, saved = long_names("q8_0"), tmp_path / "model.safetensors"
    nnjax.export(long_names("float32"), saved)
    with monkeypatch.context() as patch:
        patch.setattr("nnjax.interop.gguf._LONGEST_NAME", 1000)
        path = written(model, tmp_path)
    assert_identical(nnjax.load(path), model)
    assert_identical(nnjax.load(saved, weights=path), model)


def test_a_config_trains_from_such_weights(saved, tmp_path, cli):
    np.savez(tmp_path / "data.npz", x=normal(8, 32), y=normal(8, 16))
    (tmp_path / "run.toml").write_text(
        f'data.train = "data.npz"\nmodel.load = "{saved.name}"\n'
        'train = { loss = "mse", epochs = 1 }\n'
    )
    weights = written(dense_model("q8_0"), tmp_path)
    cli("train", tmp_path / "run.toml", "--weights", weights, "--out", tmp_path / "run")
    assert nnjax.load(tmp_path / "run").params["head"]["weight"].format == "q8_0"


def test_tensors_that_do_not_fit_are_listed_at_once(saved, tmp_path):
    tensors = {"head.weight": (normal(32, 16), Type.F32), "tail.bias": (normal(3), Type.F32)}
    with pytest.raises(nnjax.NnjaxError) as refusal:
        nnjax.load(saved, weights=foreign(tmp_path, tensors))
    assert (
        "head.bias is missing, head.weight has shape (32, 16), not (16, 32), "
        "tail.bias belongs to no layer"
    ) in str(refusal.value)


def test_someone_else_s_file_alone_says_how_to_use_it(tmp_path):
    with pytest.raises(nnjax.NnjaxError, match=r'no network.*weights="theirs.gguf"'):
        nnjax.load(foreign(tmp_path, {"bias": (normal(3), Type.F32)}))


def test_an_endless_list_is_refused(tmp_path):
    path = foreign(tmp_path, {"bias": (normal(3), Type.F32)})
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, content.index(b"mlp.sizes") + len("mlp.sizes") + 8, 2**60)
    path.write_bytes(content)
    with pytest.raises(nnjax.NnjaxError, match="lie beyond"):
        nnjax.load(path)


def test_every_cut_before_the_last_padding_is_noticed(tmp_path):
    path = written(dense_model("q4_0"), tmp_path)
    content = path.read_bytes()
    for size in range(0, len(content) - 32, 37):
        path.write_bytes(content[:size])
        with pytest.raises(nnjax.NnjaxError, match=r"model\.gguf: damaged, cut short"):
            nnjax.load(path)


@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.accuracy)])
def test_damage_gives_an_error_or_a_model(rounds, tmp_path):
    assert survey_damage(written(dense_model("q4_0"), tmp_path), rounds) > rounds / 3
