import dataclasses

import jax
import numpy as np
import pytest

import nnjax
from nnjax.config.job import build_training_job
from nnjax.config.load import read_config

CONFIG = """
[data]
train = "t.csv"
label = ["b", "a"]
window = 4
horizon = 2
[model]
layers = [{ type = "flatten" }, { type = "fully_connected", units = 4 }]
[train]
loss = "mse"
"""


ROWS = np.random.default_rng(0).normal(1, 1, (30, 3)).cumsum(0) * [1, 5, 100]


def job_of(folder, *overrides):
    np.savetxt(folder / "t.csv", ROWS, delimiter=",", header="a,other,b", comments="")
    (folder / "c.toml").write_text(CONFIG)
    return build_training_job(read_config(folder / "c.toml", overrides))


def without_weights(model):
    return dataclasses.replace(model, params=jax.tree.map(np.zeros_like, model.params))


@pytest.mark.slow
def test_layers_that_predict_no_change_repeat_the_last_value_and_any_stream(tmp_path):
    job = job_of(tmp_path)
    model, (windows,) = job.stored_model(), job.data.examples.inputs
    np.testing.assert_allclose(without_weights(model)(windows), ROWS[3:-2, [2, 0, 2, 0]], 1e-4)
    step, state = nnjax.streaming(model)
    for row in np.float32(ROWS[:6]):
        forecast, *state = step(row[None, None], *state)
    np.testing.assert_allclose(forecast, model(windows)[2:3], 1e-4)
    small = nnjax.quantize(without_weights(model), "int8", calibration=windows[:8])
    np.testing.assert_allclose(small(windows), ROWS[3:-2, [2, 0, 2, 0]], 1e-4)


@pytest.mark.slow
def test_a_forecast_for_each_step_must_not_see_its_target(tmp_path):
    layers = 'model.layers=[{ type = "conv", filters = 2, kernel_size = 5, padding = "same" }]'
    with pytest.raises(nnjax.NnjaxError, match="depend on later steps"):
        job_of(tmp_path, layers)
    job = job_of(tmp_path, layers.replace("same", "causal"))
    (windows,) = job.data.examples.inputs
    still = without_weights(job.stored_model())
    np.testing.assert_allclose(still(windows), windows[..., [2, 0]], 1e-4, 1e-4)
