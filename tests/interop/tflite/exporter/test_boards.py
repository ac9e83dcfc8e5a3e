"""Files avoid the forms that tflite-micro gets wrong on boards, and stay exact in the runtimes.

No registry has the boards' builds, so their faults are imitated or their causes looked for.
"""

import dataclasses
import os

import numpy as np
import optax
import pytest

import nnjax
from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.formats.registry import from_arrays
from nnjax.interop.tflite import interpreters
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.exporter.files import export_for_runtime
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.reading import read_program
from nnjax.interop.tflite.writing import write_program
from tests.interop.tflite.random_networks import filled, random_model
from tests.support import assert_close, assert_identical, fit, normal
from tests.targets.runners import require_runtime, run_files

X = normal(64, 3, 16)
BOTH = ("litert", "tflm")


@pytest.fixture(scope="module")
def floats():
    layers = nn.FullyConnected(32, activation="relu", name="a"), nn.FullyConnected(16, name="b")
    return filled(nn.Sequential(*layers), X.shape[1:])


@pytest.fixture
def written(tmp_path):
    def program(model, **options):
        nnjax.export(model, tmp_path / "m.tflite", **options)
        return read_program((tmp_path / "m.tflite").read_bytes())

    return program


def operands(program, *names):
    """For each operator with one of these names, its input tensors."""
    found = [operator for operator in program.operators if operator.name in names]
    return [[program.tensors[place] for place in operator.inputs] for operator in found]


def outputs(program, x, target):
    job = verification.one_by_one(write_program(program, "tflite"), [x])
    ((y,),) = run_files(target, [job], 2**20)
    return y[:, 0]


def assert_exact(program, model, x, targets=BOTH):
    for target in targets:
        assert_identical(outputs(program, x, target), model(x, target=target))


def as_old_boards_read_it(program):
    """They give every unit of a FULLY_CONNECTED the first unit's scale."""
    dense = [tensor for own in operands(program, "FULLY_CONNECTED") for tensor in own[1:]]
    tensors = (
        dataclasses.replace(t, scales=t.scales[:1], zero_points=None) if t in dense else t
        for t in program.tensors
    )
    return dataclasses.replace(program, tensors=tuple(tensors))


def assert_dense_layers_suit_boards(program):
    dense = operands(program, "FULLY_CONNECTED")
    assert len(dense) == 2
    for x, weight, _ in dense:
        assert (len(x.shape), len(weight.scales)) == (2, 1)
        assert x.scales[0] * weight.scales[0] == np.float64(x.scales[0]) * weight.scales[0].item()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "int16", "int4"])
def test_dense_layers_have_two_axes_and_one_scale_whose_product_is_exact(floats, written, format):
    model = nnjax.quantize(floats, format, calibration=X)
    program = written(model)
    assert_dense_layers_suit_boards(program)
    for_tflm = nnjax.quantize(floats, format, calibration=X, target="tflm")
    assert_dense_layers_suit_boards(written(for_tflm))
    assert_exact(program, model, X)


@pytest.mark.slow
def test_quantisation_aware_training_keeps_that_form(floats, written):
    start = nnjax.quantize(floats, "int8", calibration=X, target="tflm")
    model = fit(start, (X, X[..., :4].argmax(-1)), optimizer=optax.adam(0.03), epochs=3).model
    assert model.params["a"]["weight"].scale != start.params["a"]["weight"].scale
    assert_dense_layers_suit_boards(written(model))


def test_litert_and_convolutions_keep_a_scale_for_each_unit(floats, written):
    program = written(nnjax.quantize(floats, "int8", calibration=X, target="litert"))
    assert [len(own[1].scales) for own in operands(program, "FULLY_CONNECTED")] == [32, 16]
    program = written(nnjax.quantize(filled(nn.Conv(5, 2), X.shape[1:]), "int8", calibration=X))
    assert [len(own[1].scales) for own in operands(program, "CONV_2D")] == [5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "target"), [("int8", None), ("int8", "tflm"), ("int16", "tflm")]
)
def test_a_scale_for_each_unit_is_right_on_old_boards(floats, written, tmp_path, format, target):
    model = nnjax.quantize(floats, format, calibration=X, scales="per_unit")
    program = written(model, target=target)
    assert [len(own[1].scales) for own in operands(program, "CONV_2D")] == [32, 16]
    assert_exact(as_old_boards_read_it(program), model, X, [target] if target else BOTH)
    assert_identical(nnjax.load(tmp_path / "m.tflite")(X, target="tflm"), model(X, target="tflm"))

    misread = as_old_boards_read_it(written(model, target="litert"))
    assert (outputs(misread, X, "tflm") != model(X, target="tflm")).mean() > 0.5


def with_uneven_units(floats):
    """As after a batch norm is folded in, one unit has a huge weight, here on an input of zeros."""
    weight = floats.params["a"]["weight"].at[:, 0].set(0).at[0, 0].set(100)
    params = floats.params | {"a": floats.params["a"] | {"weight": weight}}
    return dataclasses.replace(floats, params=params), X * (np.arange(16) > 0).astype(np.float32)


@pytest.mark.slow
def test_a_layer_that_one_scale_would_spoil_keeps_its_accuracy(floats, written):
    uneven, x = with_uneven_units(floats)
    model = nnjax.quantize(uneven, "int8", calibration=x)
    assert [model.params[name]["weight"].per_tensor for name in "ab"] == [False, True]
    assert_close(outputs(as_old_boards_read_it(written(model)), x, "tflm"), uneven(x), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, "tflm"])
def test_an_int4_layer_that_one_scale_would_spoil_becomes_int8(floats, written, target):
    uneven, x = with_uneven_units(floats)
    with pytest.warns(UserWarning, match="a: the units differ too much in size"):
        model = nnjax.quantize(uneven, "int4", calibration=x, target=target)
    assert [model.params[name]["weight"].format for name in "ab"] == ["int8", "int4"]
    found, expected = outputs(as_old_boards_read_it(written(model)), x, "tflm"), uneven(x)
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


def test_scales_whose_float32_product_would_change_an_output_go_to_a_convolution(written):
    """Such scales come with imported models. Builds of CONV_2D all multiply them in float64."""
    x = np.float32([[-1], [1]])
    model = nnjax.quantize(filled(nn.FullyConnected(1), (1,)), "int8", calibration=x)

    def operator(scale):
        weight = from_arrays("int8", (1, 1), {"codes": np.int8([[1]]), "scale": np.float32(scale)})
        program = written(dataclasses.replace(model, params=model.params | {"weight": weight}))
        return bool(operands(program, "FULLY_CONNECTED")), bool(operands(program, "CONV_2D"))

    def steps(product):
        """gemmlowp's rounding of every sum whose output is not clipped, in Python's terms."""
        fraction, exponent = np.frexp(np.float64(product) / float(model.state["result"]["scale"]))
        reach = np.array([-128, 127]) - int(model.state["result"]["zero_point"])
        sums = np.arange(*(reach / fraction / 2.0**exponent).astype(np.int64))
        high = (sums * round(fraction * 2**31) + 2**30) >> 31
        return np.sign(high) * ((np.abs(high) + 2 ** (-exponent - 1)) >> -exponent)

    scale = np.float32(model.state["input_0"]["scale"])
    candidates = np.float32(np.random.default_rng(0).uniform(3e-4, 6e-4, 12))
    pairs = [(steps(scale * w), steps(float(scale) * float(w))) for w in candidates]
    differ = [bool((a != b).any()) for a, b in pairs]
    assert len(set(differ)) == 2
    assert list(map(operator, candidates)) == [(not d, d) for d in differ]


@pytest.mark.slow
@pytest.mark.parametrize(("multiplier", "target"), [(1, "tflm"), (2, "tflm"), (2, None)])
def test_int4_depthwise_weights_are_stored_in_bytes(written, multiplier, target):
    x = normal(64, 6, 3)
    model = filled(nn.DepthwiseConv(3, multiplier=multiplier), x.shape[1:])
    model = nnjax.quantize(model, "int4", calibration=x, target=target)
    program = written(model)
    ((_, weight, _),) = operands(program, "DEPTHWISE_CONV_2D")
    assert (weight.type, np.abs(weight.data).max()) == ("int8", 7)
    assert_exact(program, model, x, [target] if target else BOTH)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "pool", "shape"),
    [
        ("int8", nn.MaxPool(3, stride=2, padding="same"), (3, 7, 2)),
        ("int8", nn.AveragePool((2, 2)), (3, 4, 5, 2)),
        ("int8", nn.MaxPool((2, 2)), (3, 5, 4, 2)),
        ("int16", nn.AveragePool((3, 3), stride=2, padding=1), (2, 6, 6, 3)),
    ],
)
def test_integer_pools_get_a_batch_of_one(written, tmp_path, format, pool, shape):
    x = normal(32, *shape)
    network = nn.Sequential(nn.FullyConnected(3), nn.TimeDistributed(pool))
    model = nnjax.quantize(filled(network, shape), format, calibration=x)
    program = written(model)
    assert {own[0].shape[0] for own in operands(program, "MAX_POOL_2D", "AVERAGE_POOL_2D")} == {1}
    assert_exact(program, model, x)
    assert_identical(nnjax.load(tmp_path / "m.tflite")(x, target="tflm"), model(x, target="tflm"))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["float16", "int8", "int4", "uint8", "weights", "1x4", "16x1"])
def test_with_no_target_stored_weights_are_right_in_both_runtimes(floats, written, format):
    if "float" in format or "int" in format:
        model = nnjax.quantize(floats, format)
    else:
        model = nnjax.prune(floats, 0.75, structure=format)
    with pytest.warns(UserWarning, match="in float32.*name the target litert"):
        program = written(model)
    for target in BOTH:
        assert_close(outputs(program, X, target), model(X))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hybrid_int8", "uint8"])
def test_with_no_target_what_tflite_micro_cannot_run_does_not_load(floats, tmp_path, format):
    require_runtime("tflm")
    require_runtime("litert")
    model, path = nnjax.quantize(floats, format, calibration=X), tmp_path / "m.tflite"
    file = export_for_runtime(model, path, verify=X)
    assert file.targets == file.verified_in == ("litert",)
    with pytest.raises(NnjaxError, match="tflm exited"):
        interpreters.run_files("tflm", [verification.one_by_one(file.content, [X])], 2**20)
    # Copies that do not check a weight's type lack this operator too.
    assert read_program(file.content).operators[0].name == "RANK"
    path.write_bytes(file.content)
    assert_close(nnjax.load(path)(X, target="litert"), model(X, target="litert"))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "sparse"])
def test_a_file_for_litert_that_tflite_micro_would_misread_does_not_load(floats, written, format):
    model = nnjax.prune(floats, 0.75) if format == "sparse" else nnjax.quantize(floats, format)
    program = written(model, target="litert")
    assert_close(outputs(program, X, "litert"), model(X))
    with pytest.raises(NnjaxError, match="tflm exited"):
        outputs(program, X, "tflm")


def test_the_target_of_quantised_weights_is_the_default_for_export(floats, written, tmp_path):
    nnjax.export(nnjax.quantize(floats, "float16", target="litert"), tmp_path / "m.safetensors")
    model = nnjax.load(tmp_path / "m.safetensors")
    assert {t.type for t in written(model).tensors if t.name.endswith("weight")} == {"float16"}
    with pytest.warns(UserWarning, match="tflm does not run these float16 weights"):
        assert export_for_runtime(model, tmp_path / "m.h").targets == ("tflm",)
    assert (
        export_for_runtime(nnjax.quantize(model, "float32"), tmp_path / "m.tflite").targets == BOTH
    )


@pytest.mark.slow
def test_with_no_target_a_layer_that_no_one_form_suits_is_for_litert(floats, written):
    model = nnjax.quantize(floats, "int16", calibration=X, scales="per_unit")
    with pytest.warns(UserWarning, match="a, b: boards need .* name the target tflm"):
        program = written(model)
    assert program.operators[0].name == "RANK"
    assert_exact(program, model, X, ["litert"])


@pytest.mark.slow
def test_with_no_target_verifying_runs_each_installed_runtime(floats, tmp_path, monkeypatch):
    for target in BOTH:
        require_runtime(target)
    path, expected = tmp_path / "m.tflite", verification.expected_outputs
    assert export_for_runtime(floats, path, verify=X).verified_in == BOTH
    monkeypatch.setattr(
        verification, "expected_outputs", lambda *a: [y + (a[-1] == "tflm") for y in expected(*a)]
    )
    with pytest.raises(verification.MismatchError, match="differ between tflm and"):
        nnjax.export(floats, path, verify=X)
    monkeypatch.setattr(interpreters, "is_installed", lambda target: target == "litert")
    with pytest.warns(UserWarning, match="verified in litert, but not in tflm"):
        nnjax.export(floats, path, verify=X)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:(?s).*(in float32|keeps its format|compute in floats)")
@pytest.mark.parametrize("format", ["int8", "int16", "float16", "sparse"])
def test_with_no_target_random_networks_are_right_in_both_runtimes(format):
    seeds = range(int(os.environ.get("NNJAX_NETWORKS", 1)))
    models = [random_model(seed, format, "tflm", 4) for seed in seeds]
    programs = [to_program(model, None) for model in models]
    inputs = [verification.random_inputs(model, 32) for model in models]
    jobs = list(
        map(verification.one_by_one, (write_program(p, "tflite") for p in programs), inputs)
    )
    for target in BOTH:
        results = run_files(target, jobs, 2**22)
        for model, program, x, found in zip(models, programs, inputs, results, strict=True):
            expected = verification.expected_outputs(model, x, target)
            verification.require_match(found, expected, verification.tolerance_of(program), target)
