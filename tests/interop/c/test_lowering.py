"""Every layer, and the forms that only imported files have, give the model's numbers in C."""

import dataclasses

import jax
import numpy as np
import pytest

import nnjax
from nnjax import NnjaxError, nn
from nnjax.interop.c import boards
from nnjax.interop.c.export import to_c
from nnjax.interop.c.harness import ModelCalls
from nnjax.nn.layer import traits
from nnjax.nn.task import Task
from nnjax.ops.activations import ACTIVATIONS
from tests.interop.c.networks import cases_of, mismatches
from tests.interop.c.toolchains import needs
from tests.interop.tflite.random_networks import filled
from tests.nn.test_contract import CASES, X
from tests.support import quick_jit

pytestmark = needs("host")


@pytest.mark.slow
def test_each_layer_and_activation():
    def model_of(case):
        if traits(case.layer).is_constant:
            network = nn.Graph(case.layer, nn.Node(nn.Add(), ["input", "constant"]))
            return nnjax.Model.create(network, *case.inputs)
        return case.model()

    nodes = {f"{name}_of_x": nn.Activation(name) for name in ACTIVATIONS}
    every = nn.Graph(
        *(nn.Node(f, "input", name=name) for name, f in nodes.items()), outputs=list(nodes)
    )
    models = [*map(model_of, CASES), filled(every, X.shape[1:])]
    inputs = [*(case.inputs for case in CASES), (X,)]
    run = quick_jit(lambda *pairs: [model(*x, target="tflm") for model, x in pairs])
    outputs = run(*zip(models, inputs, strict=True))
    cases = []
    for number, (model, x, y) in enumerate(zip(models, inputs, outputs, strict=True)):
        generated = to_c(model, f"{model.network.type_name}_{number}")
        expected = [np.asarray(own)[:, None] for own in jax.tree.leaves(y)]
        cases.append((ModelCalls(generated, x), expected))
    assert mismatches(cases, "host", ["-O0"]) == {}


@pytest.mark.slow
def test_an_imported_integer_lstm(reference):
    model = nnjax.load(reference / "reference/tflite/trained_lstm_int8.tflite")
    assert mismatches(cases_of({"lstm": model}), "host", ["-O0"]) == {}


@pytest.mark.slow
def test_a_loop_over_the_first_steps_stops_at_their_end_if_the_length_goes_on():
    rnn = nn.RNN(2, bidirectional=True, return_sequences=True)
    model = filled(nn.Sequential(nn.Slice(0, 3, axis=1), rnn), (6, 2))
    cases = cases_of({"m": dataclasses.replace(model, task=Task(lengths="lengths"))})
    assert mismatches(cases, "host", [*boards.SANITIZERS, "-O0"]) == {}


@pytest.mark.slow
def test_int4_embeddings_stay_packed():
    tokens = np.arange(120, dtype=np.int32).reshape(4, 30)
    model = nnjax.Model.create(nn.Embedding(120, 33), tokens)
    models = {
        "floats": nnjax.quantize(model, "int4"),
        "integers": nnjax.quantize(model, "int4", calibration=tokens[:1], target="tflm"),
    }
    cases = cases_of(models)
    assert all(job.model.layers[0].constant_bytes == 120 * (17 + 4) for job, _ in cases)
    assert mismatches(cases, "host", [*boards.SANITIZERS, "-O0"]) == {}


@pytest.mark.slow
def test_fast_math_does_not_move_an_input_to_another_step():
    x = np.linspace(-1.7, 1.7, 256, dtype=np.float32).reshape(1, -1, 1)
    model = nnjax.Model.create(nn.DepthwiseConv(1), x)
    model = nnjax.quantize(model, "int8", calibration=x, target="tflm")
    generated = to_c(model, "m")
    scale = next(own.scales[0] for own in generated.program.tensors if own.scales is not None)
    ties = (np.arange(-128, 128, dtype=np.float32).reshape(x.shape) + 0.5) * scale
    assert (ties / scale != ties * (1 / scale)).any()
    case = ModelCalls(generated, [ties]), [np.asarray(model(ties, target="tflm"))[:, None]]
    assert mismatches([case], "host", ["-Ofast"]) == {}


def test_types_that_tflite_micro_lacks_are_refused():
    model = nnjax.quantize(filled(nn.FullyConnected(2), (4,)), "hybrid_int8")
    with pytest.raises(NnjaxError, match=r"(?s)fully_connected: .*hybrid_int8.*Plain C computes"):
        to_c(model, "m")
