"""Names, signatures and metadata, in new files and in files that are exported again."""

import dataclasses
import io
import zipfile

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.interface import Signature

A, B = np.random.default_rng(0).standard_normal((2, 8, 1), np.float32)
NAMED = {"a": A, "b": B}  # sorted, they are not in the graph's order
TRAINING = {"loss": "mse", "optimizer": optax.sgd(0.1)}


@pytest.fixture(scope="module")
def model():
    layers = nn.Subtract(name="gap"), nn.FullyConnected(1, name="score")
    return nnjax.Model.create(nn.Graph(*layers, input_names=["b", "a"], outputs="score"), NAMED)


@pytest.mark.slow
def test_a_graph_takes_a_dict_wherever_it_takes_inputs(model):
    expected = model(B, A)
    np.testing.assert_array_equal(model(NAMED), expected)
    np.testing.assert_array_equal(nnjax.predict(model, NAMED), expected)
    for data in [(NAMED, expected), [(NAMED, expected)]]:
        assert nnjax.evaluate(model, data, loss="mse")["loss"] < 1e-10
    run = nnjax.fit(model, (NAMED, expected), validation=(NAMED, expected), **TRAINING)
    assert run.history[0]["loss"] + run.history[0]["val_loss"] < 1e-10
    state, step = nnjax.make_step(model, **TRAINING)
    assert jax.jit(step)(state, (NAMED, expected))[1]["loss"] < 1e-10
    with pytest.raises(nnjax.NnjaxError, match="named a, c, but the model's are b, a"):
        model({"a": A, "c": B})


@pytest.mark.slow
def test_litert_runs_a_file_by_its_names(model, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    small = nnjax.quantize(model, "int8", calibration=NAMED, target="litert")
    nnjax.export(small, tmp_path / "m.tflite", verify=NAMED)
    file = litert.Interpreter(str(tmp_path / "m.tflite"))
    assert [own["name"] for own in file.get_input_details()] == ["b", "a"]
    found = file.get_signature_runner("serving_default")(a=A[:1], b=B[:1])
    np.testing.assert_array_equal(found["score"], small(B[:1], A[:1]))
    assert nnjax.load(tmp_path / "m.tflite").export_target == "litert"


@pytest.mark.slow
def test_exporting_again_keeps_what_other_tools_wrote(model, tmp_path):
    nnjax.export(model, path := tmp_path / "m.tflite")
    signature = Signature("rank", (("left", 1), ("right", 0)), (("y", 0),))
    metadata = {"TFLITE_METADATA": b"\0\xff", "OfflineMemoryAllocation": bytes(12)}
    program = read_program(path.read_bytes())
    path.write_bytes(
        write_program(dataclasses.replace(program, signature=signature, metadata=metadata))
    )
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")

    imported = nnjax.load(path)
    np.testing.assert_allclose(imported({"left": A, "right": B}), model(NAMED), rtol=1e-6)
    nnjax.export(nnjax.fit(imported, ((B, A), A), **TRAINING).model, tmp_path / "m.safetensors")
    nnjax.export(nnjax.load(tmp_path / "m.safetensors"), path)
    again = read_program(path.read_bytes())
    assert again.signature == signature
    assert [again.tensors[at].name for at in again.inputs + again.outputs] == ["b", "a", "score"]
    assert again.metadata.keys() - {"nnjax"} == {"TFLITE_METADATA"}
    assert again.metadata["TFLITE_METADATA"] == b"\0\xff"
    assert zipfile.ZipFile(io.BytesIO(path.read_bytes())).read("labels.txt") == b"cat\ndog"
