"""Files that take sound give the model's numbers bit for bit, and load again."""

import dataclasses
import functools
import re

import numpy as np
import pytest

import nnjax
from nnjax import Model, NnjaxError, nn
from nnjax.graph.masks import length_masks
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.exporter.audio import LOG_MEL, fuse_log_mel
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from nnjax.nn.task import Task
from nnjax.nn.traversal import unwrapped_layers
from tests.graph.streaming.test_model import causal, run_steps
from tests.nn.layers.test_audio import sound
from tests.support import assert_identical
from tests.targets.runners import require_runtime, run_files

pytestmark = pytest.mark.slow

LAYER = nn.LogMel(1000, window=24, hop=10, bands=4)
PCM = sound(5, 90)
FLOATS, LENGTHS = PCM / np.float32(32768), np.array([90, 23, 24, 0, 57], np.int32)


@functools.cache
def classifier():
    """An int8 model of clips with lengths."""
    layers = nn.RandomGain(), LAYER, nn.Standardize(), causal(3, 2), nn.MeanOverTime()
    model = Model.create(nn.Sequential(*layers), FLOATS)
    fitted = {"mean": np.float32([-5, -4, -3, -6]), "scale": np.float32([3, 5, 7, 6])}
    state = model.state | {"standardize": fitted | {"fitted": np.True_}}
    model = dataclasses.replace(model, state=state, task=Task(lengths="lengths"))
    return nnjax.quantize(model, "int8", calibration=FLOATS, target="tflm")


@pytest.fixture(scope="module")
def small():
    return classifier()


def test_every_runtime_computes_the_same_features():
    x = sound(8, 700) / np.float32(32768)
    model = Model.create(nn.LogMel(8000, window=200, hop=80), x)
    expected, program = model(x, target="tflm"), to_program(model, None)
    assert verification.tolerance_of(program) == 0
    content = write_program(program)
    assert len(content) < 32_000
    for target in ("tflm", "litert", "onert"):
        require_runtime(target)
        ((found,),) = run_files(target, [verification.one_by_one(content, [x])], 2**17)
        assert_identical(found[:, 0], expected)


def test_an_integer_file_takes_pcm_and_loads_again(small, tmp_path):
    require_runtime("tflm")
    nnjax.export(small, tmp_path / "m.tflite", io="integer", verify=(FLOATS, LENGTHS))
    loaded = nnjax.load(tmp_path / "m.tflite")
    assert LAYER in (
        dataclasses.replace(x, name=None) for x in unwrapped_layers(loaded.network).values()
    )
    quant = small.state["mean_over_time"]["result"]
    expected = np.round(small(FLOATS, mask=LENGTHS) / quant["scale"]) + quant["zero_point"]
    np.testing.assert_array_equal(loaded(PCM, mask=LENGTHS), expected)
    nnjax.export(loaded, tmp_path / "m.h")
    header = (tmp_path / "m.h").read_text()
    assert "typedef int16_t m_input_t;" in header
    assert "#define M_INPUT_SAMPLE_RATE 1000" in header


def test_the_padding_of_float_sound_may_hold_nan(tmp_path):
    require_runtime("tflm")
    model = Model.create(nn.Sequential(LAYER, nn.Conv(2, 3, padding="same")), FLOATS[..., None])
    model = dataclasses.replace(model, task=Task(lengths="lengths"))
    nnjax.export(model, tmp_path / "m.tflite", target="tflm", verify=True)


def test_a_stream_of_pcm_gives_the_outputs_of_the_whole_clip(small, tmp_path):
    require_runtime("tflm")
    step, state = nnjax.streaming(small)
    (means,) = run_steps(step, state, FLOATS)
    np.testing.assert_array_equal(means[-1], small(FLOATS, mask=np.full(5, 90)))
    nnjax.export(step, tmp_path / "step.tflite", io="integer", verify=PCM)
    program = read_program((tmp_path / "step.tflite").read_bytes())
    assert program.tensors[program.inputs[0]].type == "int16"


@pytest.mark.parametrize(("x", "io"), [(FLOATS, "integer"), (FLOATS[..., None], "float")])
def test_a_stream_that_is_loaded_still_takes_sound(x, io, tmp_path):
    model = Model.create(nn.Sequential(LAYER, nn.FullyConnected(2)), x)
    step, _ = nnjax.streaming(nnjax.quantize(model, "int8", calibration=x, target="tflm"))
    nnjax.export(step, tmp_path / "step.tflite", io=io)
    nnjax.export(nnjax.load(tmp_path / "step.tflite"), tmp_path / "m.h")
    header = (tmp_path / "m.h").read_text()
    assert re.search(r"#define M_INPUT\w*_SAMPLE_RATE 1000", header)
    assert ("16-bit PCM" in header) == (io == "integer")


def test_the_command_refuses_sound_that_pcm_would_clip(cli, tmp_path):
    model = tmp_path / "m.safetensors"
    nnjax.export(Model.create(nn.Sequential(LAYER, nn.FullyConnected(2)), FLOATS), model)
    np.save(loud := tmp_path / "x.npy", FLOATS * 100)
    flags = "--format", "int8", "--io", "integer", "--calibration", loud
    assert "stands for -1 to 1" in cli("export", model, tmp_path / "m.tflite", *flags, status=2).err
    assert not (tmp_path / "m.tflite").exists()


def test_a_frame_is_real_once_its_last_sample_is(small):
    (samples,), (frames,) = length_masks(small).ops["log_mel",]
    np.testing.assert_array_equal(samples.real.ravel(), range(90))
    np.testing.assert_array_equal(frames.real.ravel(), range(23, 90, 10))


def test_sound_is_never_quantised_or_clipped():
    x = FLOATS[..., None]
    filtered = Model.create(nn.Sequential(nn.Conv(1, 2), LAYER, nn.FullyConnected(2)), x)
    layers = unwrapped_layers(nnjax.quantize(filtered, "int8", calibration=x).network).values()
    assert [type(layer) for layer in layers] == [nn.Conv, nn.LogMel, nn.Quantized]
    model = Model.create(nn.Sequential(LAYER, nn.FullyConnected(2)), x)
    with pytest.raises(NnjaxError, match="stands for -1 to 1"):
        nnjax.quantize(model, "int8", calibration=x * 100, io="integer")


def test_a_loop_is_not_believed_for_its_name():
    program = to_program(Model.create(LAYER, FLOATS), "tflm")
    tensors = (dataclasses.replace(t, name=t.name.replace("e-06", "e-05")) for t in program.tensors)
    renamed = dataclasses.replace(program, tensors=tuple(tensors))
    found = [[op.name for op in fuse_log_mel(own).operators] for own in (program, renamed)]
    assert [LOG_MEL in names for names in found] == [True, False]
